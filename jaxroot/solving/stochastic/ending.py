"""The status of a stochastic run, from a check of all the rows at its end."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import choose, when
from jaxroot.core.floats import all_finite, ratio
from jaxroot.core.status import Status
from jaxroot.equations.problem import Problem
from jaxroot.methods.newton import Newton
from jaxroot.solving.progress import Limits
from jaxroot.solving.roots import Check, inspect, is_reached
from jaxroot.solving.search import find_root
from jaxroot.solving.strategy import Automatic

# G, in its spreads at the start, has grown this much in a run that is called diverged.
_GROWTH = 1e3


class Finding(NamedTuple):
    status: Array
    blame: Array
    passes: Array  # spent on finding it


def conclude(problem: Problem, check: Check, sound: Array, start: Array) -> Finding:
    """For a run that ended at `check`, and is `sound` if it stayed finite."""
    within, full_rank = check.within & sound, check.view.jacobian.full_rank
    converged = Finding(np.int32(Status.CONVERGED), xp.zeros_like(start), np.float32(0))
    finding = when(~within, lambda: _shortfall(problem, check, sound, start), converged)

    # Separated data also has residuals below 1, so it takes more to show that a root is near.
    testable = within & ~check.certain & full_rank & ~check.exact
    reached, steps = when(testable, lambda: is_reached(problem, check), (np.False_, np.int32(0)))
    finding = finding._replace(passes=finding.passes + steps.astype(np.float32))

    def settle() -> Finding:
        """By a full solve. If there is a root, a run that ended where A has no rank is lost."""
        limits = Limits(None if problem.deterministic else 0.1)
        method = Automatic() if problem.diagonal else Newton()
        found = find_root(problem, choose(within, check.theta, start), method, limits)
        lost = xp.where(within, int(Status.SINGULAR), int(Status.DIVERGED))
        status = xp.where(found.ok & ~full_rank, lost, found.status).astype(np.int32)
        return Finding(
            status, choose(found.ok, _unsolved(check), found.blame), finding.passes + found.passes
        )

    spent = finding.status == Status.MAX_STEPS
    return when((within & ~check.certain & ~reached) | (spent & ~full_rank), settle, finding)


def _shortfall(problem: Problem, check: Check, sound: Array, start: Array) -> Finding:
    """A run that fell short is compared with its start."""
    first, value = inspect(problem, start, start).view, check.view.point.value
    broken, spread = ~xp.isfinite(first.point.value), first.scatter.spread
    growth = xp.where(spread > 0, xp.abs(value) / spread, 0)
    diverged = ~sound | ~all_finite(value) | (xp.max(growth) > _GROWTH)
    status = xp.where(diverged, int(Status.DIVERGED), int(Status.MAX_STEPS))
    status = xp.where(broken.any(), int(Status.NONFINITE), status).astype(np.int32)
    blame = xp.where(broken.any(), broken, choose(diverged, growth, _unsolved(check)))
    return Finding(status, blame, np.float32(1))


def _unsolved(check: Check) -> Array:
    return xp.abs(ratio(check.view.point.value, check.view.scatter.spread))
