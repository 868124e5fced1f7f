"""Fits under bounds or an l1 penalty, which may rest where no standard error holds."""

from collections.abc import Mapping

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import PyTree
from jaxroot.core.control import on_device
from jaxroot.equations.penalty import split_l1
from jaxroot.equations.setup import set_up
from jaxroot.estimation.reading import Reading
from jaxroot.inference.hypotheses.naming import positions
from jaxroot.inference.result import Inference
from jaxroot.solving.solution import Solution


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
