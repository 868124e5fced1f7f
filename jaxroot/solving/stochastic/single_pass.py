"""Running `OnePass`. It has no epochs, and its batches grow."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

import jax
import numpy as np

from jaxroot.core.arrays import Array, Flag, Scalar, all_finite, ratio, xp
from jaxroot.core.control import choose, insist, loop, select, when
from jaxroot.core.shuffle import LONGEST_EPOCH
from jaxroot.core.status import Status
from jaxroot.data.row_order import Span
from jaxroot.data.sampler import drawn
from jaxroot.equations.equation import Sums
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.jumps.probing import jumping
from jaxroot.equations.problem import Problem
from jaxroot.methods.one_pass import OnePass, OnePassState
from jaxroot.solving.certify import certify_single_pass
from jaxroot.solving.nearness import judge
from jaxroot.solving.progress import Limits, Moment
from jaxroot.solving.status import Intervals, Outcome, no_history, recorded
from jaxroot.solving.stochastic.pilot import Prefix, find_pilot

# A pilot is large enough once this many of its samples inform every direction of θ.
_INFORMATIVE = 16
# A batch is this share of the rows seen.
_GROWTH = 0.25
_Reading = tuple[Array, OnePassState, Sums]  # the next sample, and the unfinished batch


def solve_in_one_pass(problem: Problem, start: Array, method: OnePass, limits: Limits) -> Outcome:
    if problem.deterministic:
        raise ValueError("OnePass needs data. For a deterministic G, use Newton().")
    with contextlib.closing(Prefix(drawn(problem.source, method.key), method.key)) as prefix:
        pilot = find_pilot(problem, prefix, start, method.pilot, _INFORMATIVE)
        held, rest = prefix.split(pilot.samples)
        part, theta = replace(problem, source=held), pilot.check.theta
        is_smooth = insist_on_smooth(part, theta)

        def read_all() -> Outcome:
            state = method.init(theta, sums_at(part, theta))
            state, sums = read(
                method, functools.partial(sums_at, part), problem, rest, state, limits
            )
            return outcome_of(problem, state, sums, is_smooth, start, limits.tol)

        failed = pilot.failure(Intervals(np.True_, pilot.check.cov * np.nan)).after(1)
        return select(pilot.ok, read_all, failed)


def insist_on_smooth(pilot: Problem, theta: Array) -> Flag:
    return insist(
        not indicators_of(pilot.equation).steps or ~jumping(pilot, theta).any(),
        lambda: ValueError("H jumps, and OnePass needs it smooth. Use SGD() or method=None."),
    )


def sums_at(problem: Problem, theta: Array) -> Sums:
    return problem.sums(theta, "jacobian", "meat")._replace(loss=None)


def read(
    method: OnePass,
    pilot: Callable[[Array], Sums],
    problem: Problem,
    spans: Iterable[Span],
    state: OnePassState,
    limits: Limits,
) -> tuple[OnePassState, Sums]:
    """The state after these `spans` of the problem's rows, and its result.

    `pilot` gives the pilot's sums at a θ.
    """
    batch = nothing = jax.tree.map(xp.zeros_like, state.plain)
    max_steps = LONGEST_EPOCH if limits.max_steps is None else limits.max_steps

    def update(state: OnePassState, batch: Sums) -> tuple[OnePassState, Sums]:
        state = method.update(state, batch, pilot(state.theta), max_steps)
        limits.observer.update(Moment(state.theta, state.steps, 1.0, np.inf), state.plain.n)
        return state, nothing

    def absorb(span: Span, carry: _Reading) -> _Reading:
        """Add to the batch until it is full, or the span ends."""
        first, state, batch = carry
        wanted = xp.nan_to_num(_GROWTH * state.plain.n - batch.n)
        wanted, left = xp.clip(wanted, 1, LONGEST_EPOCH).astype(np.int32), span.last - first
        last = first + xp.minimum(wanted, left)
        part = replace(problem, source=Span(span.row_order, first, last))
        batch = jax.tree.map(xp.add, batch, sums_at(part, state.theta))
        return last, *when(wanted <= left, lambda: update(state, batch), (state, batch))

    for span in spans:
        is_open = functools.partial(lambda last, carry: carry[0] < last, span.last)
        _, state, batch = loop(is_open, functools.partial(absorb, span), (span.first, state, batch))
    state, _ = update(*update(state, batch))
    return state, method.result(state, pilot(state.theta))


def outcome_of(
    problem: Problem,
    state: OnePassState,
    sums: Sums,
    is_smooth: Flag,
    start: Array,
    tol: Scalar | None,
) -> Outcome:
    """With no second pass to check on, the residual is the size of the pilot's correction."""
    theta, plain = state.theta, state.plain
    doubt = xp.where(xp.abs(sums.value) <= xp.abs(plain.value), plain.value, sums.value)
    check = judge(problem, sums._replace(value=doubt).means(), theta, start, tol)
    drift = xp.abs(ratio(xp.diagonal(sums.meat - plain.meat), xp.diagonal(plain.meat)))
    status, blame, _ = certify_single_pass(check._replace(within=check.within & is_smooth), drift)
    cov = xp.where(status == Status.CONVERGED, check.cov / check.n, np.nan)
    counts = state.steps, np.float32(1), recorded(no_history(), np.float32(1), check.residual)
    theta, intervals = choose(all_finite(theta), theta, start), Intervals(np.True_, cov)
    return Outcome(theta, status, check.residual, *counts, blame, intervals=intervals)
