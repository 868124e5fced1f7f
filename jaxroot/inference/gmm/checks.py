"""What `gmm` makes sure of before it answers."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import Driver, in_float64, insist, on_device, surely
from jaxroot.core.floats import epsilon
from jaxroot.core.jacobian import Jacobian
from jaxroot.equations.equation import Means
from jaxroot.equations.jumps.probing import jumping, jumps_anywhere, switches_of
from jaxroot.equations.parameters import listed
from jaxroot.inference.gmm.objective import Objective
from jaxroot.inference.gmm.steps import Plan, State
from jaxroot.inference.rows import Influence
from jaxroot.inference.variances.blind import Blind, Probe, Suspects, may_be_blind, scales
from jaxroot.inference.variances.clusters import Grouping
from jaxroot.solving.nearness import centred_residual, judge, margin
from jaxroot.solving.solution import SolveError

_ROOT = 0.01  # the largest residual of a just-identified estimate


def is_smooth(objective: Objective, theta: Array) -> PyTree:
    """Autodiff sees no jump, so would give the wrong D."""
    switches = switches_of(objective.equation)
    jumps: Array = np.False_
    if switches.steps:
        jumps = jumping(objective, theta).any()
    if switches.hidden:
        jumps = jumps | jumps_anywhere(objective, theta)
    if surely(jumps):
        raise ValueError(
            "The moments jump as θ moves, and `gmm` needs their derivative. Replace each step with "
            "a sigmoid; or keep as many moments as parameters, and use `solve` and `sandwich`, "
            "which allow jumps."
        )
    return ~jumps


def blind(plan: Plan, end: State, cov: Array, bread: Array, information: Jacobian) -> Blind:
    """Which parameters rest on a single row or cluster. `cov` is that of ḡ."""
    means, eps, ways = end.means, epsilon(end.theta), _ways(plan)
    rounding = 128 * eps * xp.abs(means.jacobian) @ xp.abs(in_float64(end.theta))
    cov = cov if len(ways) == 1 else means.scatter / means.n
    suspected = may_be_blind(cov, means.value, rounding, eps) | (len(ways) > 1)
    units: list[Grouping | None] = [*ways] or [None]
    suspects = [(way, suspected & (means.n > len(bread))) for way in units]
    return _search(plan, end.theta, bread, information, suspects)


def is_root(objective: Objective, end: State, kept: Array) -> Array:
    """With no spare moments, a minimum above zero is no answer."""
    some, means = xp.argsort(~kept, stable=True)[: end.theta.size], end.means
    means = means._replace(
        value=means.value[some], jacobian=means.jacobian[some], scatter=means.scatter[some][:, some]
    )
    check = judge(objective, means, end.theta, end.theta)
    return insist(
        (centred_residual(check, means.value) <= _ROOT) | (abs(means.value) <= margin(check)).all(),
        lambda: ValueError(
            "There are as many moments as parameters, but their mean is not zero at the minimum "
            "that was found. There may be no root. If there is one, try another theta0."
        ),
    )


@contextlib.contextmanager
def blaming_lone_rows(plan: Plan, start: Array, means: Means) -> Iterator[None]:
    """A row that has a parameter to itself fits it exactly, and then gets an unbounded weight."""
    try:
        yield
    except (ValueError, SolveError) as error:
        if plan.objective.driver is Driver.HOST and plan.objective.source.rows is not None:
            whiten = replace(plan, first=None).first_weight(means, np.True_)
            slopes = whiten @ means.jacobian
            information = Jacobian.of(slopes.T @ slopes, epsilon(start))
            if information.full_rank and len(slopes) > start.size:
                bread = -information.inverse @ slopes.T @ whiten
                suspects = [(way, np.True_) for way in [None, *_ways(plan)]]
                if (lone := _search(plan, start, bread, information, suspects)).found:
                    raise ValueError(
                        f"{lone.culprit} alone determines "
                        f"{listed(plan.setup.names, 1.0 * lone.touched)}, as with a dummy that "
                        "nothing else has. It is fitted exactly, so a moment has no variance to "
                        "weight it by. Drop it together with that parameter and moment."
                    ) from error
        raise


def _ways(plan: Plan) -> list[Grouping]:
    cells = [plan.lags.cells] if plan.lags and plan.lags.cells else []
    return [way for way in plan.groupings if len(way.ids) == 1] + cells


def _search(
    plan: Plan, theta: Array, bread: Array, information: Jacobian, suspects: Suspects
) -> Blind:
    objective = plan.objective
    rows = Influence(objective.equation, theta, on_device(bread, theta.dtype), objective.mass)
    return Probe(rows, *scales(information, theta.dtype)).search(objective.source, suspects)
