"""Fits under bounds or an l1 penalty, whose optimum may have no standard errors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import on_device
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.precision import precision_for
from jaxroot.equations.penalty import split_l1
from jaxroot.equations.setup import set_up
from jaxroot.estimation.forms import form_of
from jaxroot.estimation.reading import Reading, callers_scope
from jaxroot.inference.contrasts import positions
from jaxroot.inference.result import Inference
from jaxroot.solving import lasso_path as path
from jaxroot.solving.solution import Solution


def lasso_path(
    model: PyTree,
    data: PyTree,
    l1: int | Sequence[float] = 50,
    *,
    ratio: float | None = None,
    folds: Array = None,
    seed: int = 0,
    bounds: PyTree = None,
    tol: float = 1e-4,
    mesh: Mesh | None = None,
    formula: str | None = None,
    weights: Array = None,
    frequency: Array = None,
    offset: Array = None,
    groups: Array = None,
    strata: Array = None,
    missing: str | None = None,
) -> path.LassoPath:
    """Fit a built-in regression under each of many l1 penalties. Its `l2` is the same for all.

    `formula`, `weights`, `frequency`, `offset`, `groups` and `strata` are as for `estimate`.

    Args:
        model: A regression with a loss, and with no `l1` of its own.
        data: As for `estimate`.
        l1: The penalties; or how many, evenly spaced in logs from the least that keeps no slope.
        ratio: The last of those over the first. By default 0.001, or 0.01 with fewer rows than
            parameters.
        folds: To cross-validate, a number of random folds; or each row's fold, or their column.
        seed: For the random folds.
        bounds: As for `estimate`.
        tol: The largest residual to accept, in standard errors.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.
        missing: "drop" or "raise". By default, rows are dropped only if there is a formula.

    >>> X, y = np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([4.0, 1.0])
    >>> path = jaxroot.lasso_path(jaxroot.models.least_squares(), (X, y), [1.0, 0.25])
    >>> print(path.thetas.toarray().round(6))
    [[2.  0. ]
     [3.5 0.5]]
    """
    roles = {"weights": weights, "frequency": frequency, "offset": offset}
    roles |= {"groups": groups, "strata": strata}
    options: dict[str, PyTree] = {"ratio": ratio, "seed": seed, "tol": tol, "mesh": mesh}
    if groups is not None and "groups" not in form_of(model).needs:
        raise ValueError("This model takes no `groups`. To hold out whole groups, use `folds`.")
    with precision_for(data, formula):
        if all(one is None for one in (formula, missing, *roles.values())):
            return path.lasso_path(model, data, l1, folds=folds, bounds=bounds, **options)

        # As clusters do, the rows' folds go with the rows that are dropped, and with their groups.
        roles["clusters"] = folds if isinstance(folds, str) or np.ndim(folds) else None
        missing = missing or ("raise" if formula is None else "drop")
        reading = Reading.of(model, data, formula, roles, missing, None, mesh, callers_scope())
        sample, folds = reading.sample, reading.sample.ids.get("clusters", folds)
        folds = folds[0] if isinstance(folds, tuple) and len(folds) == 1 else folds
        with reading.counting_rows():
            rows = sample.prepared()
            bounds = bounds_by_name(bounds, reading, rows, None, mesh)
            found = path.lasso_path(sample.H, rows, l1, folds=folds, bounds=bounds, **options)
    return replace(found, names=reading.names(found.names, None), _notes=sample.missing_rows.notes)


def bounds_by_name(
    bounds: PyTree, reading: Reading, rows: PyTree, theta0: PyTree, mesh: Mesh | None
) -> PyTree:
    """As `solve` takes them, where a side may be a dict such as {"age": 0}."""
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not (is_pair and reading.formula and any(isinstance(side, Mapping) for side in bounds)):
        return bounds
    setup = set_up(split_l1(reading.sample.H)[0], rows, reading.start(theta0), mesh)
    names, theta = reading.names(setup.names, theta0), setup.layout.unflatten(setup.theta)

    def like_theta(side: PyTree, far: float) -> PyTree:
        if not isinstance(side, Mapping) or (
            isinstance(theta, dict) and side.keys() <= theta.keys()
        ):
            return side
        values = np.full(len(names), far)
        values[positions(list(side), names)] = [far if x is None else x for x in side.values()]
        return setup.layout.unflatten(values)

    return tuple(map(like_theta, bounds, (-np.inf, np.inf)))


@precisely
def without_errors(
    H: PyTree,
    rows: PyTree,
    solution: Solution,
    reason: str,
    chosen: Mapping[str, list[int]],
    mesh: Mesh | None,
) -> Inference:
    """The estimates, or those of the `chosen` parameters, with a covariance of NaN."""
    setup = set_up(split_l1(H)[0], rows, solution.theta, mesh)
    some = setup.theta[chosen.get("parameters", slice(None))]
    return Inference(
        theta=on_device(some, some.dtype) if chosen else solution.theta,
        cov=on_device(np.full((len(some), len(some)), np.nan), some.dtype),
        n=setup.problem.measure(setup.theta, once=True).n,
        names=solution.names,
        correction="no",
        remarks=(*setup.nuisance.remarks, reason),
    )
