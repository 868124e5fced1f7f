"""Checking a stochastic run on all the rows, for less than the run costs.

A and Σ take n·d² products, and an epoch only n·d. So each equation is first measured by itself,
and the matrices are formed only for a θ that may be a root.
"""

from dataclasses import dataclass, replace

import numpy as np

from jaxroot.core.arrays import Array, Scalar, xp
from jaxroot.core.control import choose
from jaxroot.core.status import Status
from jaxroot.core.tracing.derivatives import contains
from jaxroot.data.slab import Batch, weigh
from jaxroot.equations.accelerated import Pass
from jaxroot.equations.differences import differenced
from jaxroot.equations.equation import Equation, Means, Sums, Wanted
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.problem import Problem
from jaxroot.methods.averaging import Average
from jaxroot.methods.newton import Newton
from jaxroot.solving.certify import Verdict, certify_estimate, diagnose_estimate
from jaxroot.solving.nearness import Check, inspect, judge
from jaxroot.solving.progress import Limits
from jaxroot.solving.search import find_root
from jaxroot.solving.status import Outcome
from jaxroot.solving.stochastic import layers
from jaxroot.solving.strategy import Automatic

# Up to this many parameters, A and Σ cost a regression about what G does.
_NARROW = 32
# With more than this, a sparse A costs far more than many epochs.
_SPARSE_WIDE = 1024
# Correlated equations can look so many times farther from a root by themselves than together.
_NEAR = 3
_SAMPLE = 2048  # rows that are enough to tell the spread of each equation
# With no derivative, A comes from differences over so many standard deviations of the iterates.
_HALF_WIDTH = 3.0
_CALLBACK = "pure_callback"


def affordable(problem: Problem) -> Problem:
    """The problem with no matrices, if a stochastic run could never afford them."""
    is_wide = any(problem.equation.sparse) and problem.size > _SPARSE_WIDE
    return problem.by_diagonal() if is_wide or layers.is_network(problem.equation) else problem


def has_only_keys(problem: Problem) -> bool:
    """Whether H is keyed, and there is no data."""
    return problem.structure.keyed and len(problem.equation.sparse) == 1


def takes_differences(problem: Problem, is_tuned: bool) -> bool:
    """Robbins–Monro asks only for noisy values, so H may be any simulator.

    Autodiff is faster on many parameters, and better to tune a step by, wherever it applies.
    """
    if not has_only_keys(problem) or layers.is_network(equation := problem.equation):
        return False
    steps = equation.function.graph.steps
    calls_back = any(step.name == _CALLBACK or contains(step.eqn, _CALLBACK) for step in steps)
    is_opaque = calls_back or indicators_of(equation).hidden
    return is_opaque or (not is_tuned and problem.size <= _NARROW)


@dataclass(frozen=True)
class Checker:
    problem: Problem
    start: Array
    tol: Scalar | None = None
    screens: bool = True  # whether to try a cheap look before a costly one
    is_singular: bool = False

    @property
    def can_converge(self) -> bool:
        """False where no check that the run can afford would show a root."""
        return not (self.is_singular or layers.is_network(self.problem.equation))

    def inspect(self, theta: Array) -> Check:
        """With A and Σ, unless a rough look shows that θ is far from a root."""
        problem, given = self.problem, (theta, self.start, self.tol)
        if not self.can_converge:
            return _inspect_roughly(problem, *given)
        is_costly = problem.size > _NARROW or layers.is_layered(problem.equation)
        if self.screens and is_costly and not (problem.diagonal or problem.deterministic):
            rough = _inspect_roughly(problem, *given)
            if not rough.residual <= _NEAR * (1 if self.tol is None else self.tol):
                return rough
        return inspect(problem, *given)

    def verdict(self, check: Check, sound: Array, asked: bool) -> Verdict:
        """For a run that ended at `check`, and is `sound` if it stayed finite.

        One that was `asked` for so many epochs or steps need not have a root to go to.
        """
        problem, check = self.problem, check._replace(within=check.within & sound)

        def shortfall() -> Verdict:
            stride = (problem.source.rows or 0) // _SAMPLE
            if self.screens and check.means.meat.ndim == 1 and stride > 1:
                verdict = self._beside_start(problem.thinned(stride), check, sound)
                if verdict.status == Status.MAX_STEPS:
                    return verdict._replace(passes=np.float32(1 / stride))
            return self._beside_start(problem, check, sound)._replace(passes=np.float32(1))

        def solve() -> Outcome:
            method = Automatic() if problem.diagonal else Newton()
            theta = choose(check.within, check.theta, self.start)
            return find_root(problem, theta, method, Limits(None if problem.deterministic else 0.1))

        if not self.can_converge:
            return shortfall()
        confirm = solve if self._can_solve(asked) else None
        return certify_estimate(problem, check, shortfall, confirm, not asked)

    def around(self, theta: Array, average: Average | None) -> "Checker":
        """For a run that has come to `theta`."""
        return self

    def plug_in(self, cov: Array) -> Array | None:
        """A check's covariance, if it is good enough to report."""
        return cov

    def _can_solve(self, asked: bool) -> bool:
        is_layered = layers.is_layered(self.problem.equation)
        return not ((asked and is_layered) or self.problem.source.has_changed)

    def _beside_start(self, problem: Problem, check: Check, sound: Array) -> Verdict:
        look = _inspect_roughly if check.means.meat.ndim == 1 else inspect
        first = look(problem, self.start, self.start, None)
        spread = first.view.meat.spread
        if layers.is_layered(problem.equation):  # a unit may be all but idle at the start
            spread = xp.max(spread)
        return diagnose_estimate(check, sound, first.means.value, spread)


class SimulatorChecker(Checker):
    """For a `Differenced` equation, whose A is good enough to steer by, and no more."""

    def around(self, theta: Array, average: Average | None) -> Checker:
        spread = abs(theta - self.start) / 100 if average is None else xp.sqrt(average.variance)
        return replace(self, problem=differenced(self.problem, theta, _HALF_WIDTH * spread))

    def plug_in(self, cov: Array) -> None:
        return None

    def _can_solve(self, asked: bool) -> bool:
        return False


def mean_loss(problem: Problem, theta: Array) -> float:
    if layers.is_layered(problem.equation):  # by the kernel that checks the run
        loss = _rough_means(problem, theta).loss
    else:
        loss = problem.measure(theta, "loss", once=True).loss
    return np.nan if loss is None else float(loss)


def _inspect_roughly(problem: Problem, theta: Array, start: Array, tol: Scalar | None) -> Check:
    """Each equation in its own standard errors. This can never show that θ is a root."""
    means = _rough_means(problem, theta)._replace(jacobian=xp.zeros_like(theta))
    return judge(problem.by_diagonal(), means, theta, start, tol)


def _rough_means(problem: Problem, theta: Array) -> Means:
    if not layers.is_layered(equation := problem.equation):
        return problem.by_diagonal().measure(theta, "loss", "meat", once=True)
    total, theta = problem.source.total, xp.asarray(theta, equation.dtype)
    if layers.suits(equation):
        return total(_by_layers, equation, theta, width=layers.width(equation)).means()
    kernel = Pass(Wanted(equation.has_loss, False, True, True, equation.dtype))
    return total(kernel, equation, theta, width=equation.value_width).means()


def _by_layers(batch: Batch, equation: Equation, theta: Array) -> Sums:
    network = layers.Layers(equation, batch, theta)
    value, loss = network.value(), network.loss() if equation.has_loss else None
    return Sums(*weigh(batch), value, loss, meat=network.squares())
