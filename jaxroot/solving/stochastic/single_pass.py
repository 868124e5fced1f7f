"""`OnePass` under `solve`."""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import Driver, choose, loop, select, when
from jaxroot.core.floats import all_finite, ratio
from jaxroot.core.status import Status
from jaxroot.data.row_order import LONGEST_EPOCH, Span, row_orders_over
from jaxroot.data.sampler import Draws
from jaxroot.data.source import Source
from jaxroot.equations.jumps.slope import differentiable
from jaxroot.equations.problem import Problem
from jaxroot.methods import one_pass
from jaxroot.methods.one_pass import OnePass, OnePassState, Sums
from jaxroot.solving.nearness import judge
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Intervals, Outcome, no_history, recorded
from jaxroot.solving.stochastic.pilot import Pilot, Prefix, find_pilot

# A pilot is large enough once this many of its samples inform every direction of θ.
_INFORMATIVE = 16
# A batch is this share of the rows seen.
_GROWTH = 0.25
# A variance that the pilot has to correct by more than this share is not trusted.
_DRIFT = 0.25


def solve_in_one_pass(problem: Problem, start: Array, method: OnePass, limits: Limits) -> Outcome:
    if problem.deterministic:
        raise ValueError("OnePass needs data. For a deterministic G, use Newton().")
    if isinstance(draws := problem.source, Draws):
        problem = replace(problem, source=draws.first(draws.wanted, method.key))
    with contextlib.closing(row_orders_over(problem.source, "shuffle", method.key)) as row_orders:
        prefix = Prefix(row_orders)
        pilot = find_pilot(problem, prefix, start, method.pilot, _INFORMATIVE)
        held, rest = prefix.split(pilot.samples)
        part, theta = replace(problem, source=held), pilot.check.theta
        if problem.driver is Driver.HOST and differentiable(part, theta) is not part:
            raise ValueError("H jumps, and OnePass needs it smooth. Use SGD() or method=None.")

        def read() -> Outcome:
            spans = itertools.chain(
                rest, (Span(row_order, np.int32(0), row_order.length) for row_order in row_orders)
            )
            return _outcome(problem, *_read(part, spans, theta, limits), start, limits.tol)

        return select(pilot.status == Status.CONVERGED, read, _failed(pilot))


def _read(
    pilot: Problem, spans: Iterable[Span], theta: Array, limits: Limits
) -> tuple[OnePassState, Sums]:
    """The memory after the pass, and the sums over the pilot at its θ."""

    def sums(source: Source, theta: Array) -> Sums:
        return replace(pilot, source=source).sums(theta, "jacobian", "meat")._replace(loss=None)

    first = sums(pilot.source, theta)
    nothing = jax.tree.map(xp.zeros_like, first)
    max_steps = LONGEST_EPOCH if limits.max_steps is None else limits.max_steps

    def update(memory: OnePassState, batch: Sums) -> OnePassState:
        memory = one_pass.update(memory, batch, sums(pilot.source, memory.theta), max_steps)
        limits.observer.update(memory.theta, memory.steps, 1.0, np.inf, memory.plain.n)
        return memory

    def absorb(
        span: Span, state: tuple[Array, OnePassState, Sums]
    ) -> tuple[Array, OnePassState, Sums]:
        position, memory, batch = state
        last, full = _batch_end(position, span.last, memory.plain.n, batch.n)
        more = sums(replace(span, first=position, last=last), memory.theta)
        batch = jax.tree.map(xp.add, batch, more)
        return last, *when(full, lambda: (update(memory, batch), nothing), (memory, batch))

    memory, batch = OnePassState(theta, first, first, np.int32(0)), nothing
    for span in spans:
        _, memory, batch = loop(
            functools.partial(lambda last, state: state[0] < last, span.last),
            functools.partial(absorb, span),
            (span.first, memory, batch),
        )
    memory = update(update(memory, batch), nothing)
    return memory, sums(pilot.source, memory.theta)


def _batch_end(position: Array, last: Array, seen: Array, taken: Array) -> tuple[Array, Array]:
    """Where the batch ends in this span, and whether it is full there."""
    wanted = xp.clip(xp.nan_to_num(_GROWTH * seen - taken), 1, LONGEST_EPOCH).astype(np.int32)
    return position + xp.minimum(wanted, last - position), wanted <= last - position


def _outcome(
    problem: Problem, memory: OnePassState, pilot: Sums, start: Array, tol: Array
) -> Outcome:
    """With no second pass to check on, the residual is the size of the pilot's correction."""
    theta, plain, sums = memory.theta, memory.plain, one_pass.corrected(memory, pilot)
    doubt = xp.where(xp.abs(sums.value) > xp.abs(plain.value), sums.value, plain.value)
    check = judge(problem, sums._replace(value=doubt).means(), theta, start, tol)
    drift = xp.abs(ratio(xp.diagonal(sums.meat - plain.meat), xp.diagonal(plain.meat)))
    steady = check.within & (check.exact | xp.all(drift <= _DRIFT))
    broken = ~xp.isfinite(sums.value)
    status = xp.select(
        [xp.any(broken), ~check.view.jacobian.full_rank, ~steady],
        [int(Status.NONFINITE), int(Status.SINGULAR), int(Status.MAX_STEPS)],
        int(Status.CONVERGED),
    ).astype(np.int32)
    unsolved = xp.abs(ratio(check.view.point.value, check.view.meat.spread))
    blame = xp.where(xp.any(broken), broken, unsolved)
    cov = xp.where(status == Status.CONVERGED, check.cov / check.n, np.nan)
    record = recorded(no_history(), 1.0, check.residual)
    theta = choose(all_finite(theta), theta, start)
    counts = memory.steps, np.float32(1), record
    return Outcome(
        theta, status, check.residual, *counts, blame, intervals=Intervals(np.True_, cov)
    )


def _failed(pilot: Pilot) -> Outcome:
    check = pilot.check
    return (
        Outcome.unmade(check.theta)
        .after(1)
        ._replace(
            status=pilot.status,
            residual=check.residual,
            blame=pilot.blame,
            intervals=Intervals(np.True_, check.cov * np.nan),
        )
    )
