"""SGD's step, from the data: the one that `SGD()` gives itself, and the largest that is safe."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar, irregular, or_one, xp
from jaxroot.core.control import choose
from jaxroot.core.preconditioner import Preconditioner, largest_eigenvalue, times_Q
from jaxroot.core.pytrees import settings
from jaxroot.core.shuffle import LONGEST_EPOCH
from jaxroot.core.status import Status
from jaxroot.data.row_order import is_streamed
from jaxroot.data.sampler import drawn
from jaxroot.equations.differences import differenced
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.methods.base import Point, View
from jaxroot.methods.newton import Newton
from jaxroot.methods.recursion import Schedule
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import BatchSums
from jaxroot.solving.nearness import Check, inspect
from jaxroot.solving.progress import Limits
from jaxroot.solving.search import find_root, warm_up
from jaxroot.solving.stochastic.checking import Checker, SimulatorChecker, takes_differences
from jaxroot.solving.stochastic.pilot import Pilot, Prefix, find_pilot, pilot_rows
from jaxroot.solving.stochastic.updates import Updater
from jaxroot.theory.noise import Noise
from jaxroot.theory.spectrum import Linearised

# A pilot is large enough once this many of its samples inform every direction of θ.
_INFORMATIVE = 4
# Where QA = −I, the step after t samples is _GAIN·ρ^(−1/3)·t^(−2/3), with ρ the pilot's rarity.
# That balances the bias of a large step against the lag of the average behind a small one.
_GAIN = 2.0
# The exact safe step is found for this many parameters, from about this many numbers of the data.
_EXACT, _NUMBERS = 256, 2**20
# Differences reach this share of the error that one sample would give θ. A search for that makes
# so many tries of so many steps, and after a failure changes the widths by this factor.
_HALF_WIDTH, _TRIES, _STEPS, _WIDER = 0.25, 8, 30, 16


@settings
@dataclass(frozen=True)
class Decay:
    """The schedule first·(1 + t/knee)^(−2/3), but at most `most`. Its numbers are traced."""

    first: Array
    knee: Array
    most: Array

    def __call__(self, count: Array) -> Array:
        return xp.minimum(self.first * (1 + count / self.knee) ** (-2 / 3), self.most)


@settings
@dataclass(frozen=True, kw_only=True)
class SVRG(SGD):
    """SGD on H(θ) − H(θₐ) + G(θₐ), whose noise fades as the anchor θₐ nears the root."""

    anchor: Point

    def move(
        self, theta: Array, memory: PyTree, sums: BatchSums, rate: Array
    ) -> tuple[Array, PyTree]:
        shift = self.batch_size * self.anchor.value - sums(self.anchor.theta)[0]
        value, loss = sums(theta)
        return super().move(theta, memory, lambda _: (value + shift, loss), rate)


class _Widths(NamedTuple):
    theta: Array
    widths: Array
    tries: Array  # that are left


class Tuning(NamedTuple):
    first: SGD  # the method for the first epoch
    start: Array
    later: Callable[[Check, Array], SGD]  # for one from a checked point, with a step multiplier
    pilot: Pilot | None = None
    passes: Scalar = 1  # besides the pilot's


def checker_for(problem: Problem, start: Array, is_tuned: bool) -> Checker:
    """With the problem as checks and pilots are to see it, and where to start.

    The half-widths of differences come from a pilot's root, which is found with earlier ones.
    """
    if not takes_differences(problem, is_tuned):
        return Checker(problem, start)
    theta, widths = start, _HALF_WIDTH * or_one(abs(start))

    def refined(state: _Widths) -> _Widths:
        part = differenced(replace(problem, source=first), state.theta, state.widths)
        root = find_root(part, state.theta, Newton(), Limits(0.25, _STEPS))
        spread = xp.sqrt(xp.diagonal(inspect(part, root.theta, start).cov))
        # Too narrow a width sees no slope in an H that counts. Too wide a one sees the wrong slope.
        retry = state.widths * xp.where(root.status == Status.SINGULAR, _WIDER, 1 / _WIDER)
        widths = xp.where(root.ok, _HALF_WIDTH * spread, retry).astype(start.dtype)
        is_steady = root.ok & xp.all((widths < 2 * state.widths) & (state.widths < 2 * widths))
        tries = xp.where(is_steady, 0, state.tries - 1)
        return _Widths(choose(root.ok, root.theta, state.theta), widths, tries)

    if is_tuned and not problem.diagonal:
        first = drawn(problem.source, problem.source.key, pilot_rows(None, problem.size))  # type: ignore[attr-defined]
        state = _Widths(theta, widths, np.int32(_TRIES))
        theta, widths, _ = problem.driver.loop(lambda state: state.tries > 0, refined, state)
    return SimulatorChecker(differenced(problem, theta, widths), theta)


def tune(method: SGD, problem: Problem, start: Array, updater: Updater) -> Tuning:
    if problem.diagonal:
        return _from_diagonal(method, problem, start, updater)
    with contextlib.closing(Prefix(problem.source, method.key)) as prefix:
        pilot, passes = find_pilot(problem, prefix, start, None, _INFORMATIVE), np.float32(0)
    if prefix.is_full and not pilot.ok:  # as on a long stream that is sorted
        pilot = find_pilot(problem, prefix, start, LONGEST_EPOCH, _INFORMATIVE, whole=True)
        passes = np.float32(pilot.read) / prefix.samples
    if is_streamed(problem.source):  # what was held was read once, however often it was summed
        pilot = pilot._replace(read=np.float32(prefix.samples))
    return _from_pilot(method, pilot)._replace(passes=passes)


def _from_pilot(method: SGD, pilot: Pilot) -> Tuning:
    """An averaged epoch that goes on from the pilot's samples, and then epochs of SVRG."""
    k, rarity, theta = method.batch_size, pilot.rarity, pilot.check.theta

    def later(check: Check, multiplier: Array) -> SGD:
        (Q, scale), step = _preconditioner(method, check.view), xp.minimum(0.25 / rarity, 0.5 / k)
        if method.Q is None and method.projection is None:
            # An epoch shrinks the error by e^(−step·n), and adds a share √(step·rarity) of noise.
            step = xp.minimum(step, xp.maximum(0.7 * xp.log(check.n / rarity), 2) / check.n)
        plain = _with_step(replace(method, average=False, burn_in=0), multiplier * scale * step, Q)
        chosen = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return SVRG(**chosen, anchor=check.view.point._replace(loss=None))

    Q, scale = _preconditioner(method, pilot.check.view)
    samples = xp.maximum(pilot.samples, 4 * rarity)
    first, most = _GAIN * rarity ** (-1 / 3) * samples ** (-2 / 3), 0.5 / xp.maximum(rarity, k)
    averaged = _with_step(method, Decay(scale * first, samples / k, scale * most), Q)
    return Tuning(averaged, method.projection(theta) if method.projection else theta, later, pilot)


def _from_diagonal(method: SGD, problem: Problem, start: Array, updater: Updater) -> Tuning:
    """For a wide problem, from the diagonal of A alone.

    Q stays a number, so that a penalty shrinks every parameter alike and sparse updates are cheap.
    """
    diagonal, k = problem.measure(start, "jacobian").jacobian, method.batch_size
    if problem.equation.has_loss:  # H points downhill, even where the loss is not convex
        diagonal = -abs(diagonal)
    sign = xp.where(xp.sum(xp.sign(diagonal)) > 0, -1, 1).astype(diagonal.dtype)
    form = updater.separable if method.Q is None else None
    penalty = np.abs(np.asarray(form.decay if form else 0, start.dtype))  # it is in every entry
    # The trace is the mean curvature of one row, and bounds that of G.
    trace = or_one(xp.sum(xp.maximum(xp.abs(times_Q(method.Q, diagonal)) - penalty, 0)) + penalty)
    knee = trace / xp.maximum(trace / diagonal.size, penalty)

    def scaled(method: SGD, multiplier: Array) -> SGD:
        step = Decay(multiplier * 0.5 / trace, knee / k, multiplier / (k * trace))
        return _with_step(method, step, sign if method.Q is None else method.Q)

    first, plain = scaled(method, np.ones((), start.dtype)), replace(method, burn_in=0)
    return Tuning(first, start, lambda _, multiplier: scaled(plain, multiplier))


def _with_step(method: SGD, step: Scalar | Schedule, Q: Preconditioner) -> SGD:
    average = method.averages_from is not None
    return replace(method, step=step, Q=Q, reduction="sum", average=average)


def _preconditioner(method: SGD, view: View) -> tuple[Preconditioner, Scalar]:
    """Q, and the factor that brings the largest eigenvalue of QA to size 1."""
    jacobian = view.jacobian
    if method.Q is None and method.projection is None:
        return -jacobian.inverse, 1.0
    # A Euclidean projection has the right fixed point only if Q is a multiple of the identity.
    Q = jacobian.sign if method.Q is None else method.Q
    return Q, 1 / or_one(largest_eigenvalue(Q, jacobian.matrix, irregular(view.point.theta)))


def safe_step(setup: Setup, method: SGD) -> float | None:
    """The mean-square limit: the lesser of those at the start and at a sample's root."""
    problem = replace(setup.problem, source=drawn(setup.problem.source, method.key))
    k = method.batch_size
    start = warm_up(problem, setup.theta, Limits()).theta
    if problem.size > _EXACT:
        # For one sample the limit is about 2/trace, and summing k of them divides it by k at most.
        diagonal = problem.by_diagonal().measure(start, "jacobian").jacobian
        trace = np.abs(times_Q(method.Q, diagonal)).sum()
        return 2 * method.divisor / (k * trace) if trace > 0 else None
    with contextlib.closing(Prefix(problem.source, method.key)) as prefix:
        part = replace(problem, source=prefix.split(np.int32(_NUMBERS // problem.size))[0])
    root, limits = find_root(part, start, Newton(), Limits(0.1, 50)), []
    for theta in [start, root.theta] if root.ok else [start]:
        # Where H is not finite, the solve has a failure of its own to report.
        with contextlib.suppress(ValueError):
            there = replace(setup, problem=part, theta=theta)
            linear = Linearised.of(there, part, method.Q)
            linear = replace(linear, Q=method.direction * linear.Q)
            if rightmost := linear.eigenvalues.real.max():
                limits.append(Noise(there, part, linear).max_step(k) if rightmost < 0 else 0.0)
    return method.divisor * min(limits) if limits else None
