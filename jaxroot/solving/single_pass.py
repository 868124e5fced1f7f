"""`OnePass` under `solve`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.data.resident import weigh
from jaxroot.data.sampler import Draws
from jaxroot.data.span import Span, add
from jaxroot.data.walk import LONGEST_EPOCH, as_key, walk_over, walks_over
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem, precisely
from jaxroot.methods import one_pass
from jaxroot.methods.one_pass import Memory, OnePass, Sums
from jaxroot.numerics.control import choose, is_traced, loop, on_host, when
from jaxroot.numerics.floats import all_finite, ratio
from jaxroot.solving import history
from jaxroot.solving.inspection import judge
from jaxroot.solving.pilot import Pilot, Prefix, find_pilot
from jaxroot.solving.plans import run_method
from jaxroot.solving.progress import Limits
from jaxroot.solving.routes import differentiable
from jaxroot.solving.status import Outcome, Status

# A pilot is large enough once this many of its samples inform every direction of θ.
_INFORMATIVE = 16
# A batch is this share of the rows seen.
_GROWTH = 0.25
# A variance that the pilot has to correct by more than this share is not trusted.
_DRIFT = 0.25


@run_method.register
def _run_one_pass(method: OnePass, problem: Problem, start: Array, limits: Limits) -> Outcome:
    if problem.deterministic:
        raise ValueError("OnePass needs data. For a deterministic G, use Newton().")
    with contextlib.closing(_walks(problem.source, method.key)) as walks:
        prefix = Prefix(walks)
        pilot = find_pilot(problem, prefix, start, method.pilot, _INFORMATIVE)
        held, rest = prefix.split(pilot.samples)
        theta, status = pilot.check.theta, on_host(pilot.status)
        if not is_traced((problem, theta)):
            part = replace(problem, source=held)
            if differentiable(part, theta) is not part:
                raise ValueError("H jumps, and OnePass needs it smooth. Use SGD() or method=None.")
            if status != Status.CONVERGED:
                return _failed(pilot)
        spans = itertools.chain(rest, (Span(walk, np.int32(0), walk.length) for walk in walks))
        sums = functools.partial(_sums, problem.equation)
        memory, kept = _read(spans, sums, held, theta, limits)
    problem = replace(problem, source=None)  # type: ignore[arg-type]
    outcome = _outcome(problem, memory, kept, start, limits.tol)
    return (
        choose(status == Status.CONVERGED, outcome, _failed(pilot))
        if is_traced(status)
        else outcome
    )


def _walks(source: Any, key: Any) -> Generator[Any, None, None]:
    if not isinstance(source, Draws):
        yield from walks_over(source, "shuffle", key)
        return
    draws, laps, _ = walk_over(source, "shuffle", key).first(source.wanted)
    yield draws
    for lap in range(1, laps):
        yield replace(draws, key=jax.random.fold_in(as_key(key), lap))


def _read(
    spans: Iterable[Span], sums: Callable[..., Sums], held: Any, theta: Array, limits: Limits
) -> tuple[Memory, Sums]:
    """The memory after the pass, and the sums over the `held` pilot at its θ."""
    first = sums(held, theta)
    nothing = _zeros(first)
    max_steps = LONGEST_EPOCH if limits.max_steps is None else limits.max_steps

    def update(memory: Memory, batch: Sums) -> Memory:
        memory = one_pass.update(memory, batch, sums(held, memory.theta), max_steps)
        if not is_traced(memory):
            limits.watch.update(memory.theta, memory.steps, 1.0, np.inf, memory.plain.n)
        return memory

    def absorb(span: Span, state: tuple[Any, ...]) -> tuple[Any, ...]:
        position, memory, batch = state
        last, full = _batch_end(position, span.last, memory.plain.n, batch.n)
        batch = add(batch, sums(replace(span, first=position, last=last), memory.theta))
        return last, *when(full, lambda: (update(memory, batch), nothing), (memory, batch))

    memory, batch = Memory(theta, first, first, np.int32(0)), nothing
    for span in spans:
        _, memory, batch = loop(
            functools.partial(lambda last, state: on_host(state[0]) < on_host(last), span.last),
            functools.partial(absorb, span),
            (span.first, memory, batch),
        )
    memory = update(update(memory, batch), nothing)
    return memory, sums(held, memory.theta)


def _sums(equation: Equation, source: Any, theta: Array) -> Sums:
    width = max(equation.value_width, equation.jacobian_width, equation.rows_width)
    return source.total(_batch_sums, equation, theta, width=width)


def _batch_sums(batch: Batch, equation: Equation, theta: Array) -> Sums:
    parts = equation.value, equation.jacobian, equation.scatter
    return Sums(*weigh(batch), *(part(batch, theta) for part in parts))


_zeros = jax.jit(functools.partial(jax.tree.map, jnp.zeros_like))


@jax.jit
def _batch_end(position: Array, last: Array, seen: Array, taken: Array) -> tuple[Array, Array]:
    """Where the batch ends in this span, and whether it is full there."""
    wanted = jnp.clip(jnp.nan_to_num(_GROWTH * seen - taken), 1, LONGEST_EPOCH).astype(jnp.int32)
    return position + jnp.minimum(wanted, last - position), wanted <= last - position


@jax.jit
@precisely
def _outcome(problem: Problem, memory: Memory, pilot: Sums, start: Array, tol: Any) -> Outcome:
    """With no second pass to check on, the residual is the size of the pilot's correction."""
    theta, plain, sums = memory.theta, memory.plain, one_pass.corrected(memory, pilot)
    doubt = jnp.where(jnp.abs(sums.value) > jnp.abs(plain.value), sums.value, plain.value)
    check = judge(problem, sums._replace(value=doubt).means(), theta, start, tol)
    drift = jnp.abs(ratio(jnp.diagonal(sums.scatter - plain.scatter), jnp.diagonal(plain.scatter)))
    steady = check.within & (check.exact | jnp.all(drift <= _DRIFT))
    broken = ~jnp.isfinite(sums.value)
    status = jnp.select(
        [jnp.any(broken), ~check.view.jacobian.full_rank, ~steady],
        [int(Status.NONFINITE), int(Status.SINGULAR), int(Status.MAX_STEPS)],
        int(Status.CONVERGED),
    ).astype(jnp.int32)
    unsolved = jnp.abs(ratio(check.view.point.value, check.view.scatter.spread))
    blame = jnp.where(jnp.any(broken), broken, unsolved)
    cov = jnp.where(status == Status.CONVERGED, check.cov / check.n, jnp.nan)
    record = history.record(history.empty(), 0, 1.0, check.residual)
    theta = jnp.where(all_finite(theta), theta, start)
    notes = {"cov": cov, "single_pass": jnp.bool_(True)}
    return Outcome(
        theta, status, check.residual, memory.steps, jnp.float32(1), record, blame, notes
    )


@jax.jit
def _failed(pilot: Pilot) -> Outcome:
    check = pilot.check
    notes = {"cov": check.cov * jnp.nan, "single_pass": jnp.bool_(True)}
    counts = jnp.int32(0), jnp.float32(1), history.empty()
    return Outcome(check.theta, pilot.status, check.residual, *counts, pilot.blame, notes)
