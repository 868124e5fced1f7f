"""The compiled loop that runs every stochastic method.

Whatever does not depend on θ (the order, the rows, the steps, the average) is done for a chunk of
updates at once, so that the inner scan holds little more than H.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxroot.data.batch import Batch
from jaxroot.data.walk import Cursor, Walk
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import precisely
from jaxroot.methods.averaging import Average
from jaxroot.methods.stochastic import Stochastic
from jaxroot.numerics.control import choose
from jaxroot.numerics.counter import Counter
from jaxroot.numerics.floats import all_finite, or_one

# A chunk stays in a CPU's cache. An accelerator gains from fewer, larger ones.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS, _CHUNK_UPDATES = 2**15, 2**22, 1024


class State(NamedTuple):
    theta: Array
    memory: Any
    count: Counter  # type: ignore[assignment]  # updates made
    average: Average | None
    cursor: Cursor
    sound: Any  # false once an update has left the floats


@jax.jit
def begin(method: Stochastic, theta: Array) -> State:
    theta, memory = method.init(theta)
    average = None if method.averages_from is None else Average.empty(theta)
    return State(theta, memory, Counter(), average, Cursor(), jnp.bool_(True))


@jax.jit
def estimate(method: Stochastic, state: State) -> Array:
    return reported(state._replace(theta=method.answer(state.theta, state.memory)))


def chunk_updates(method: Stochastic, equation: Equation, most: int = _CHUNK_UPDATES) -> int:
    """How many updates are prepared at once."""
    numbers = _CPU_NUMBERS if jax.default_backend() == "cpu" else _ACCELERATOR_NUMBERS
    fitting = numbers // (method.batch_size * equation.rows_width)
    return max(1, min(fitting, most, _CHUNK_UPDATES))


@functools.partial(jax.jit, static_argnames="size")
@precisely
def advance(
    method: Stochastic,
    equation: Equation,
    walk: Walk,
    state: State,
    updates: Any,
    size: int,
) -> State:
    """Make `updates` updates, or stop before a chunk that ends in NaN or infinity."""

    def visit(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, left = carry
        new = chunk(method, equation, walk, state, jnp.minimum(left, size), size)[0]
        return guard(new, state), left - size

    start = state, jnp.asarray(updates, jnp.int32)
    return lax.while_loop(lambda carry: carry[0].sound & (carry[1] > 0), visit, start)[0]


def guard(new: State, old: State) -> State:
    return choose(all_finite(new.theta), new, old._replace(sound=jnp.bool_(False)))


def chunk(
    method: Stochastic, equation: Equation, walk: Walk, state: State, updates: Any, size: int
) -> tuple[State, Array]:
    """Make `updates` of `size` updates, and return the iterates too."""
    k = method.batch_size
    if any(equation.sparse):  # a batch of sparse rows is not a slice of a larger one
        batches: Any = walk.index(state.cursor, size * k)
    else:
        batches = walk.take(state.cursor, size * k)
    batches = jax.tree.map(lambda leaf: leaf.reshape(size, k, *leaf.shape[1:]), batches)

    def total(batch: Any, theta: Array) -> Array:
        batch = batch if isinstance(batch, Batch) else walk.share_out(walk.rows.take(batch))
        return batch_total(equation, walk, batch, theta)

    state, iterates = scan_updates(method, total, batches, state, updates, size)
    return state._replace(cursor=state.cursor.plus(updates * k, walk.length)), iterates


def scan_updates(
    method: Stochastic, total: Any, batches: Any, state: State, updates: Any, size: int
) -> tuple[State, Array]:
    """Update with `total(batch, θ)` for each of the first `updates` of `size` batches."""
    dtype = state.theta.dtype
    counts = state.count.plus(jnp.arange(size))
    rates = jax.vmap(lambda count: method.rate(count, dtype))(counts)
    live = jnp.arange(size) < updates

    def update(carry: tuple[Array, Any], inputs: Any) -> tuple[Any, Array]:
        batch, rate, live = inputs
        carry = choose(live, method.update(*carry, functools.partial(total, batch), rate), carry)
        return carry, carry[0]

    (theta, memory), iterates = lax.scan(update, state[:2], (batches, rates, live))
    average = state.average
    if average is not None:
        counted = live & (counts.minus(Counter.of(method.averages_from), dtype) >= 0)
        average = average.including(iterates, counted)
    count = state.count.plus(updates)
    return state._replace(theta=theta, memory=memory, count=count, average=average), iterates


def batch_total(equation: Equation, walk: Walk, batch: Batch, theta: Array) -> Array:
    """The sum of H over a batch, with weights that average 1 over an epoch."""
    weight = weights(walk, batch)
    if len(weight) == 1 and not any(equation.sparse):
        return weight[0] * equation([leaf[0] for leaf in batch.leaves], theta)
    return equation.value(batch._replace(count=weight, sampling=None), theta)


def weights(walk: Walk, batch: Batch) -> Array:
    if walk.mean_weight is None:
        return jnp.ones_like(batch.count)  # a constant, which the compiler drops
    return (batch.weight / or_one(walk.mean_weight)).astype(batch.count.dtype)


@jax.jit
@precisely
def straddle(
    method: Stochastic, equation: Equation, parts: list[tuple[Walk, Cursor, Any]], state: State
) -> State:
    """One update, from a batch that is made of some samples of each of several walks."""

    def total(_: None, theta: Array) -> Array:
        value = jnp.zeros_like(theta)
        for walk, cursor, samples in parts:
            batch = walk.take(cursor, method.batch_size)
            weight = jnp.where(jnp.arange(method.batch_size) < samples, weights(walk, batch), 0)
            value += equation.value(batch._replace(count=weight, sampling=None), theta)
        return value

    return guard(scan_updates(method, total, None, state, 1, 1)[0], state)


@functools.partial(jax.jit, static_argnames=("kept", "every"))
@precisely
def path(
    method: Stochastic, equation: Equation, walk: Walk, start: Array, kept: int, every: int
) -> Array:
    """Every `every`-th estimate, by scans of fixed length, which can be differentiated."""
    step = functools.partial(chunk, method, equation, walk)
    size = chunk_updates(method, equation, max(kept, 1) * every)
    if every <= size and method.averages_from is None:
        size -= size % every

        def several(state: State, left: Array) -> tuple[State, Array]:
            state, iterates = step(state, jnp.minimum(left, size // every) * every, size)
            return state, iterates[every - 1 :: every]

        found = lax.scan(several, begin(method, start), jnp.arange(kept, 0, -size // every))[1]
        return found.reshape(-1, start.size)[:kept]
    size = min(size, every)

    def one(state: State, _: None) -> tuple[State, Array]:
        lengths = jnp.minimum(jnp.arange(every, 0, -size), size)
        state = lax.scan(lambda state, n: (step(state, n, size)[0], None), state, lengths)[0]
        return state, reported(state)

    return lax.scan(one, begin(method, start), length=kept)[1]


@jax.jit
def reported(state: State) -> Array:
    """What a path shows: the iterate, or the average once there is one."""
    if state.average is None:
        return state.theta
    return jnp.where(state.average.count.whole() > 0, state.average.mean, state.theta)
