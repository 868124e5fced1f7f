"""Checking a stochastic run on all the rows for less than the run costs, and finding its status.

A and Σ take n·d² products, and an epoch only n·d. So each equation is first measured by itself,
and the matrices are formed only for a θ that may be a root.
"""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import Driver, choose, when
from jaxroot.core.floats import all_finite, ratio
from jaxroot.core.status import Status
from jaxroot.data.slab import Batch, weigh
from jaxroot.equations.equation import Equation, Means, Sums
from jaxroot.equations.problem import Problem
from jaxroot.methods.newton import Newton
from jaxroot.solving.certify import flat_directions
from jaxroot.solving.nearness import Check, inspect, is_reached, judge
from jaxroot.solving.progress import Limits
from jaxroot.solving.search import find_root
from jaxroot.solving.stochastic import layers
from jaxroot.solving.strategy import Automatic

# Up to this many parameters, A and Σ cost a regression about what G does.
_NARROW = 32
# With more than this, a sparse A costs far more than many epochs.
_SPARSE_WIDE = 1024
# Correlated equations can look so many times farther from a root by themselves than together.
_NEAR = 3
# G, in its spreads at the start, has grown this much in a run that is called diverged.
_GROWTH = 1e3
_SAMPLE = 2048  # rows that are enough to tell those spreads


def affordable(problem: Problem) -> Problem:
    """The problem with no matrices, if a stochastic run could never afford them."""
    is_wide = any(problem.equation.sparse) and problem.size > _SPARSE_WIDE
    return problem.by_diagonal() if is_wide or layers.is_network(problem.equation) else problem


def inspect_cheaply(problem: Problem, theta: Array, start: Array, tol: Array) -> Check:
    """`inspect`, unless a rough look shows that θ is far from a root."""
    if layers.is_network(problem.equation):
        return inspect_roughly(problem, theta, start, tol)
    is_costly = problem.size > _NARROW or layers.is_layered(problem.equation)
    if (
        is_costly
        and problem.driver is Driver.HOST
        and not (problem.diagonal or problem.deterministic)
    ):
        rough = inspect_roughly(problem, theta, start, tol)
        if not rough.residual <= _NEAR * (1 if tol is None else tol):
            return rough
    return inspect(problem, theta, start, tol)


def inspect_roughly(problem: Problem, theta: Array, start: Array, tol: Array = None) -> Check:
    """Each equation in its own standard errors. This can never show that θ is a root."""
    return judge(problem.by_diagonal(), _rough_means(problem, theta), theta, start, tol)


def mean_loss(problem: Problem, theta: Array) -> float:
    if layers.is_layered(problem.equation):  # by the kernel that checks the run
        return float(_rough_means(problem, theta).loss)
    return float(problem.measure(theta, "loss", once=True).loss)


def _rough_means(problem: Problem, theta: Array) -> Means:
    equation = problem.equation
    if not layers.is_layered(equation):
        means = problem.by_diagonal().measure(theta, "loss", "meat", once=True)
    else:
        width = layers.width(equation) if layers.suits(equation) else equation.value_width
        theta = xp.asarray(theta, equation.dtype)
        means = problem.source.total(_rough_sums, equation, theta, width=width).means()
    return means._replace(jacobian=xp.zeros_like(means.value))


def _rough_sums(batch: Batch, equation: Equation, theta: Array) -> Sums:
    if layers.suits(equation):
        network = layers.Layers(equation, batch, theta)
        value, loss, squares = network.value(), network.loss(), network.squares()
    else:
        sums = equation.value, equation.loss, equation.meat_diagonal
        value, loss, squares = (total(batch, theta) for total in sums)
    return Sums(*weigh(batch), value, loss if equation.has_loss else None, meat=squares)


class Finding(NamedTuple):
    status: Array
    blame: Array
    passes: Array  # spent on finding it


def conclude(problem: Problem, check: Check, sound: Array, start: Array, asked: bool) -> Finding:
    """For a run that ended at `check`, and is `sound` if it stayed finite.

    One that was `asked` for so many epochs or steps need not have a root to go to.
    """
    within, full_rank = check.within & sound, check.view.jacobian.full_rank
    converged = Finding(np.int32(Status.CONVERGED), xp.zeros_like(start), np.float32(0))
    finding = when(~within, lambda: fall_short(problem, check, sound, start), converged)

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

    doubtful = within & ~check.certain & ~reached
    if not asked:
        return when(doubtful | ((finding.status == Status.MAX_STEPS) & ~full_rank), settle, finding)
    if layers.is_layered(problem.equation):
        spent = Finding(np.int32(Status.MAX_STEPS), _unsolved(check), finding.passes)
        return choose(doubtful, spent, finding)

    def flat() -> Finding:
        blame = flat_directions(check.view.jacobian.matrix)
        return Finding(np.int32(Status.SINGULAR), blame, finding.passes)

    return when(doubtful & full_rank, settle, when(doubtful & ~full_rank, flat, finding))


def fall_short(problem: Problem, check: Check, sound: Array, start: Array) -> Finding:
    """A run that found no root is compared with its start."""
    is_rough = check.means.meat.ndim == 1
    stride = (problem.source.rows or 0) // _SAMPLE if problem.driver is Driver.HOST else 0
    if is_rough and stride > 1:
        first = inspect_roughly(problem.thinned(stride), start, start)
        if (finding := _compared(problem, first, check, sound)).status == Status.MAX_STEPS:
            return finding._replace(passes=np.float32(1 / stride))
    first = (inspect_roughly if is_rough else inspect)(problem, start, start)
    return _compared(problem, first, check, sound)


def _compared(problem: Problem, first: Check, check: Check, sound: Array) -> Finding:
    value, spread = check.means.value, first.view.meat.spread
    if layers.is_layered(problem.equation):  # a unit may be all but idle at the start
        spread = xp.max(spread)
    broken, growth = ~xp.isfinite(first.means.value), xp.where(spread > 0, abs(value) / spread, 0)
    diverged = ~sound | ~all_finite(value) | (xp.max(growth) > _GROWTH)
    status = xp.where(diverged, int(Status.DIVERGED), int(Status.MAX_STEPS))
    status = xp.where(broken.any(), int(Status.NONFINITE), status).astype(np.int32)
    blame = xp.where(broken.any(), broken, choose(diverged, growth, _unsolved(check)))
    return Finding(status, blame, np.float32(1))


def _unsolved(check: Check) -> Array:
    return xp.abs(ratio(check.view.point.value, check.view.meat.spread))
