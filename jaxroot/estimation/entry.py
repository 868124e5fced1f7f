"""`estimate`: from a table or arrays to an `Estimate`, by `solve` and `sandwich`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import WIDE
from jaxroot.core.control import known
from jaxroot.data.slab import on_cpu
from jaxroot.data.stream import Stream
from jaxroot.equations.model import as_model
from jaxroot.estimation.reading import Reading, callers_scope
from jaxroot.estimation.result import Estimate
from jaxroot.inference.hypotheses.naming import positions
from jaxroot.inference.sandwich import check_options, sandwich
from jaxroot.methods.base import Method
from jaxroot.solving.solution import Solution
from jaxroot.solving.solve import solve


def estimate(
    H: PyTree,
    data: PyTree,
    theta0: PyTree = None,
    *,
    formula: str | None = None,
    weights: Array = None,
    frequency: Array = None,
    offset: Array = None,
    groups: Array = None,
    strata: Array = None,
    time: Array = None,
    missing: str = "drop",
    method: Method | None = None,
    tol: float | None = None,
    trials: Array = None,
    **covariance: PyTree,
) -> Estimate:
    """Solve, check the root and find its covariance, for a result that prints as a table.

    `weights`, `frequency`, `offset`, `groups`, `time`, `trials` and `clusters` each take a column's
    name or an array. `clusters` also takes a list of them.

    Args:
        H: One row's equation, or a built-in model. With a formula, a row is (x, y), followed by
            the instruments z and by the offset if there are any.
        data: With a formula, a pandas, polars or Arrow table, or a `Stream` of them. Otherwise,
            whatever `solve` takes.
        theta0: Where to start. With a formula, by default a zero for each column of the design.
        formula: Such as "y ~ age + I(age**2) + C(region)", or "y ~ w + [x ~ z]" for instruments.
            It decides whether there is an intercept.
        weights: Sampling weights.
        frequency: How many observations each row stands for.
        offset: A term of the linear predictor whose coefficient is 1.
        groups: Each row's unit in a panel, for `lags`.
        strata: For survival models, of which there are none, so it is refused.
        time: Each row's period, for `lags`.
        missing: "drop" to leave out the rows that lack a value, or "raise" to refuse them.
        method: As for `solve`.
        tol: As for `solve`.
        trials: For a logistic or binomial model, the trials whose successes the outcome counts.
        **covariance: For `sandwich`: `correction`, `clusters`, `lags` and so on.

    >>> table = {"dose": [1, 2, 3, 4, 5], "response": [3.1, 4.9, None, 9.1, 10.9]}
    >>> fit = jaxroot.estimate(jaxroot.models.least_squares(), table, formula="response ~ dose")
    >>> print(fit.theta.round(2), fit.dropped, fit.predict({"dose": [6]}).round(2))
    [1.06 1.98] [2] [12.94]
    """
    if strata is not None:
        raise ValueError("`strata` is not supported. For an intercept in each, add + C(name).")
    if isinstance(H, str) or isinstance(theta0, str):
        raise TypeError('A formula is given by keyword: estimate(model, data, formula="y ~ x").')
    as_model(H)
    _check_covariance(covariance)
    roles = {"weights": weights, "frequency": frequency, "offset": offset, "trials": trials}
    roles |= {"clusters": covariance.pop("clusters", None), "groups": groups, "time": time}
    mesh, scope = covariance.get("mesh"), callers_scope()
    reading = Reading.of(H, data, formula, roles, missing, covariance.get("lags"), mesh, scope)
    in_blocks = method is None and mesh is None and on_cpu() and known((H, theta0)) is not None
    sample, rows = reading.sample, reading.sample.prepared(lazily=in_blocks).data

    with reading.counting_rows():
        found = solve(sample.H, rows, reading.start(theta0), method, tol=tol, mesh=mesh)
        solution = replace(found, names=reading.names(found.names, theta0))
        chosen, notes = _parameters(reading, solution, covariance)
        inference = sandwich(sample.H, rows, found, **sample.ids, **covariance | chosen)
    names, is_whole = solution.names, not chosen and covariance.get("contrasts") is None
    if not is_whole:
        names = tuple(names[i] for i in chosen["parameters"]) if chosen else inference.names

    del rows  # the design goes before the table's columns are copied
    fitted = reading.fitted(reading.predictor(solution.names), inference.remarks)
    if fitted.sample and known(solution) is not None and solution.ok:
        fitted.likelihood.pending = fitted.sample, solution.theta, fitted.predictor
    if isinstance(data, Stream):
        fitted.likelihood.found()  # now, since its files may be gone later
    return Estimate(
        **vars(replace(inference, names=names)),
        solution=solution,
        _fitted=replace(fitted, notes=fitted.notes + notes, is_whole=is_whole),
    )


def _check_covariance(options: Mapping[str, PyTree]) -> None:
    """Before the solve, which may be long."""
    known = inspect.signature(sandwich).parameters
    for name in options:
        if name not in known or known[name].kind is not inspect.Parameter.KEYWORD_ONLY:
            takes = ", ".join(list(known)[3:])
            raise TypeError(f"`estimate` has no argument `{name}`. Its covariance takes {takes}.")
    checked = "correction", "clusters", "lags", "cluster_adjust"
    check_options(*(options.get(name, known[name].default) for name in checked))


def _parameters(
    reading: Reading, solution: Solution, covariance: Mapping[str, PyTree]
) -> tuple[dict[str, PyTree], tuple[str, ...]]:
    """The parameters to find errors for, unless that is all of them; and a note if we chose."""
    if covariance.get("parameters") is not None:
        return {"parameters": positions(covariance["parameters"], solution.names)}, ()
    places = reading.predictor(solution.names).places
    if len(solution.names) <= WIDE or covariance.get("contrasts") is not None:
        return {}, ()
    if reading.formula is None or places is None:
        return {}, ()
    widest = max(reading.formula.terms.items(), key=lambda item: len(item[1]))
    if not (rest := np.setdiff1d(np.arange(len(solution.names)), places[widest[1]])).size:
        return {}, ()
    note = f"The {len(widest[1]):,} columns of {':'.join(widest[0])} are in `.solution` alone."
    return {"parameters": rest.tolist()}, (note,)
