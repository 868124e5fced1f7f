"""`estimate`: from a table or arrays to an `Estimate`, by `solve` and `sandwich`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import WIDE
from jaxroot.core.control import known
from jaxroot.data.precision import for_caller, precision_for
from jaxroot.data.slab import on_cpu
from jaxroot.data.stream import Stream
from jaxroot.data.weighted import Weighted
from jaxroot.equations.model import as_model
from jaxroot.estimation import constrained, diagnostics
from jaxroot.estimation.arrays import without_unread
from jaxroot.estimation.assembly import by_trial
from jaxroot.estimation.forms import form_of
from jaxroot.estimation.prediction import Predictor, flat
from jaxroot.estimation.reading import Reading, callers_scope
from jaxroot.estimation.result import Estimate
from jaxroot.inference.contrasts import positions
from jaxroot.inference.root import why_no_errors
from jaxroot.inference.sandwich import check_options, sandwich
from jaxroot.methods.base import Method
from jaxroot.solving.solution import Solution
from jaxroot.solving.solve import solve

_BY_TRIAL = (
    "Each trial counts as independent. If a row's trials may share noise, give `clusters=` an id "
    "for each row."
)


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
    treatment: Array = None,
    observed: Array = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    **covariance: PyTree,
) -> Estimate:
    """Solve, check the root and find its covariance, for a result that prints as a table.

    An argument with a value for each row, such as `weights` or `clusters`, takes a column's name
    or an array. `clusters` also takes a list of them.

    A formula is fitted in float64, and arrays at their own precision, whatever JAX's x64 flag says.
    With the flag off, float64 results are NumPy arrays. Under `jit`, `vmap` or `grad` it decides.

    Args:
        H: One row's equation, or a built-in model. With a formula, a row is (x, y), followed by
            the instruments z and by the offset if there are any.
        data: With a formula, a pandas, polars or Arrow table, or a `Stream` of them. Otherwise,
            whatever `solve` takes.
        theta0: Where to start. With a formula, by default a zero for each column of the design.
        formula: Such as "y ~ age + I(age**2) + C(region)", or "y ~ w + [x ~ z]" for instruments.
            "y ~ x | firm + year" absorbs effects, and "Surv(time, event) ~ x" is for survival
            times. It decides whether there is an intercept.
        weights: Sampling weights.
        frequency: How many observations each row stands for.
        offset: A term of the linear predictor whose coefficient is 1.
        groups: Each row's unit, for `lags`. Without `lags`, H sees a group at a time, as `Grouped`
            describes and as `models.gee` and `models.conditional_logistic` need.
        strata: For a Cox model, which then has a baseline hazard for each.
        time: Each row's period, for `lags` or `models.gee`.
        missing: "drop" to leave out the rows that lack a value, or "raise" to refuse them.
        method: As for `solve`.
        tol: As for `solve`.
        trials: For a logistic or binomial model, the trials whose successes the outcome counts.
        treatment: For a treatment effect, 1 in the treated rows and 0 in the others.
        observed: For a treatment effect, 0 in the rows whose outcome is censored.
        bounds: As for `solve`. With a formula, each side may also be a dict by parameters' names.
        **covariance: For `sandwich`: `correction`, `clusters`, `lags` and so on. Here the
            `correction` is by default "auto", which allows for leverage and for few clusters.

    >>> table = {"dose": [1, 2, 3, 4, 5], "response": [3.1, 4.9, None, 9.1, 10.9]}
    >>> fit = jaxroot.estimate(jaxroot.models.least_squares(), table, formula="response ~ dose")
    >>> print(fit.theta.round(2), fit.dropped, fit.predict({"dose": [6]}).round(2))
    [1.06 1.98] [2] [12.94]
    """
    if isinstance(H, str) or isinstance(theta0, str):
        raise TypeError('A formula is given by keyword: estimate(model, data, formula="y ~ x").')
    as_model(H)
    # `cluster_adjust` is a factor on the plain formula.
    covariance.setdefault(
        "correction", "auto" if covariance.get("cluster_adjust") is None else "HC0"
    )
    _check_covariance(covariance)
    roles = {"weights": weights, "frequency": frequency, "offset": offset, "trials": trials}
    roles |= {"clusters": covariance.pop("clusters", None), "groups": groups, "time": time}
    roles |= {"strata": strata, "treatment": treatment, "observed": observed}
    mesh, lags, scope = covariance.get("mesh"), covariance.get("lags"), callers_scope()
    with precision_for(data, formula):
        if formula is None:
            data = without_unread(H, data, theta0, roles, groups is not None and lags is None)
        reading = Reading.of(H, data, formula, roles, missing, lags, mesh, scope)
        fit = _fit(reading, theta0, method, tol, bounds, covariance)
        if isinstance(data, Stream) or not form_of(H).is_built_in:
            fit._fit.complete()  # now, since the files, or what H closes over, may change
    return for_caller(fit)


def _fit(
    reading: Reading,
    theta0: PyTree,
    method: Method | None,
    tol: float | None,
    bounds: PyTree,
    covariance: dict[str, PyTree],
) -> Estimate:
    H, ids, mesh = reading.sample.H, reading.sample.ids, covariance.get("mesh")
    in_blocks = method is None and mesh is None and on_cpu() and known((H, theta0)) is not None

    with reading.counting_rows():
        start, rows = reading.start(theta0), reading.sample.prepared(lazily=in_blocks)
        bounds = constrained.bounds_by_name(bounds, reading, rows, theta0, mesh)
        found = solve(H, rows, start, method, tol=tol, mesh=mesh, bounds=bounds)
        solution = replace(found, names=reading.names(found.names, theta0))
        predictor = reading.predictor(solution.theta, solution.names)
        chosen, notes = _parameters(reading, predictor, solution, covariance)
        is_plain = covariance["correction"] == "auto" and not ids and covariance.get("lags") is None
        if reason := why_no_errors(H, solution):
            inference = constrained.without_errors(H, rows, solution, reason, chosen, mesh)
        elif is_plain and (trials := by_trial(reading.sample, rows)):
            inference = sandwich(H, trials.data, found, **covariance | chosen)
            inference = replace(inference, n=trials.n, remarks=(*inference.remarks, _BY_TRIAL))
        else:
            inference = sandwich(H, rows, found, **ids, **covariance | chosen)
    names, is_whole = solution.names, not chosen and covariance.get("contrasts") is None
    if not is_whole:
        names = tuple(names[i] for i in chosen["parameters"]) if chosen else inference.names
    inference = replace(inference, names=names)

    is_solved = known(solution) is not None and solution.ok
    if is_solved:
        inference = diagnostics.reviewed(inference, reading, rows, solution, mesh)
    left_out = _left_out(H, rows) if reading.formula and isinstance(rows, Absorbed) else None
    del rows  # the design goes before the table's columns are copied
    fitted = reading.fitted(predictor, inference.remarks, left_out and left_out[0])
    if is_solved:
        fitted = fitted.at(solution.theta, left_out and left_out[1])
    return Estimate(
        **vars(inference),
        solution=solution,
        _fitted=replace(fitted, notes=fitted.notes + notes, is_whole=is_whole),
    )


def _left_out(H: PyTree, rows: Absorbed) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The rows that have no fitted effects, and their ids."""
    places = rows.dropped(H)
    if isinstance(rows.data, Weighted):
        weights = (w for w in (rows.data.sampling, rows.data.frequency) if w is not None)
        places = np.concatenate([places, *(np.flatnonzero(w == 0) for w in weights)])
    return places, {name: ids[places] for name, ids in rows.ids.items()}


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
    reading: Reading, predictor: Predictor, solution: Solution, covariance: Mapping[str, PyTree]
) -> tuple[dict[str, PyTree], tuple[str, ...]]:
    """The parameters to find errors for, unless that is all of them; and a note if we chose."""
    if covariance.get("parameters") is not None:
        return {"parameters": positions(covariance["parameters"], solution.names)}, ()
    places = predictor.places
    if len(solution.names) <= WIDE or covariance.get("contrasts") is not None:
        return {}, ()
    if why_no_errors(reading.sample.H, solution):
        kept = np.flatnonzero(flat(solution.theta))[:WIDE].tolist() or [0]
        note = (
            f"This shows {len(kept):,} of the parameters, and none that is zero. See `.solution`."
        )
        return {"parameters": kept}, (note,)
    if reading.formula is None or places is None:
        return {}, ()
    widest = max(reading.formula.terms.items(), key=lambda item: len(item[1]))
    if not (rest := np.setdiff1d(np.arange(len(solution.names)), places[widest[1]])).size:
        return {}, ()
    note = f"The {len(widest[1]):,} columns of {':'.join(widest[0])} are in `.solution` alone."
    return {"parameters": rest.tolist()}, (note,)
