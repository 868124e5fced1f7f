"""The compiled loop that makes a stochastic method's updates, on one slab of samples.

Whatever does not depend on θ (the rows, the steps, the average) is done for a chunk of updates at
once, so that the inner scan holds little more than H.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import choose
from jaxroot.core.counter import Counter
from jaxroot.core.floats import all_finite, or_one
from jaxroot.core.programs import compiled
from jaxroot.data.slab import Batch, Slab, on_cpu, power_of_two
from jaxroot.equations.equation import Equation
from jaxroot.methods.averaging import Average
from jaxroot.methods.stochastic import Stochastic

# A chunk stays in a CPU's cache. An accelerator gains from fewer, larger ones.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS, _CHUNK_UPDATES = 2**15, 2**22, 1024


class Trail(NamedTuple):
    """Every `every`-th estimate, since `since` updates had been made."""

    estimates: Array
    every: Array
    since: Counter


class State(NamedTuple):
    theta: Array
    memory: PyTree
    count: Counter  # type: ignore[assignment]  # updates made
    average: Average | None
    sound: Array  # false once an update has left the floats
    trail: Trail | None = None


def begin(method: Stochastic, theta: Array) -> State:
    theta, memory = method.init(theta)
    average = None if method.averages_from is None else Average.empty(theta)
    return State(theta, memory, Counter(), average, np.True_)


def estimate(method: Stochastic, state: State) -> Array:
    """The answer, if the run were to end here."""
    return shown(state._replace(theta=method.answer(state.theta, state.memory)))


def shown(state: State) -> Array:
    """What a path shows: the iterate, or the average once there is one."""
    if state.average is None:
        return state.theta
    return choose(state.average.count.whole() > 0, state.average.mean, state.theta)


def chunk_updates(method: Stochastic, equation: Equation, most: int = _CHUNK_UPDATES) -> int:
    """How many updates are prepared at once, if no more than `most` will be asked for."""
    numbers = _CPU_NUMBERS if on_cpu() else _ACCELERATOR_NUMBERS
    fitting = power_of_two(numbers // (method.batch_size * equation.rows_width))
    return max(1, min(fitting, most, _CHUNK_UPDATES))


@compiled
def advance(
    method: Stochastic,
    equation: Equation,
    slab: Slab,
    mean_weight: Array,
    state: State,
    updates: Array,
    *,
    size: int,
) -> State:
    """Make `updates` updates, `size` to a chunk, or stop before a chunk that leaves the floats."""

    def visit(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, done = carry
        left = jnp.minimum(updates - done, size)
        new = _chunk(method, equation, slab, mean_weight, state, done, left, size)
        return guard(new, state)._replace(trail=new.trail), done + size

    start = state, jnp.int32(0)
    if slab.rows < 2 * size * method.batch_size:  # and with no loop, it can be differentiated
        return visit(start)[0]
    return lax.while_loop(lambda carry: carry[0].sound & (carry[1] < updates), visit, start)[0]


def guard(new: State, old: State) -> State:
    return choose(old.sound & all_finite(new.theta), new, old._replace(sound=jnp.bool_(False)))


def weights(batch: Batch, mean_weight: Array) -> Array:
    """Scaled to average 1 over an epoch."""
    if mean_weight is None:
        return jnp.ones_like(batch.count)  # a constant, which the compiler drops
    return (batch.weight / or_one(mean_weight)).astype(batch.count.dtype)


def _chunk(
    method: Stochastic,
    equation: Equation,
    slab: Slab,
    mean_weight: Array,
    state: State,
    done: Array,
    updates: Array,
    size: int,
) -> State:
    """Make `updates` of the `size` updates that follow the slab's first `done`."""
    k, dtype, sparse = method.batch_size, state.theta.dtype, any(equation.sparse)
    numbers = jnp.arange(size, dtype=np.int32)
    batches = (done + numbers) * k  # a batch of sparse rows is not a slice of a larger one
    if not sparse:
        batches = slab.window(done * k, size * k)
        batches = jax.tree.map(lambda leaf: leaf.reshape(size, k, *leaf.shape[1:]), batches)
    counts, live = state.count.plus(numbers), numbers < updates
    rates = jax.vmap(lambda count: method.rate(count, dtype))(counts)

    def update(carry: tuple[Array, PyTree], inputs: PyTree) -> tuple[PyTree, Array]:
        batch, rate, live = inputs
        batch = slab.window(batch, k) if sparse else batch
        weight = weights(batch, mean_weight)

        def total(theta: Array) -> Array:
            if k == 1 and not sparse:
                return weight[0] * equation([leaf[0] for leaf in batch.leaves], theta)
            return equation.value(batch._replace(count=weight, sampling=None), theta)

        carry = choose(live, method.update(*carry, total, rate), carry)
        return carry, carry[0]

    (theta, memory), iterates = lax.scan(update, state[:2], (batches, rates, live))
    average, trail, estimates = state.average, state.trail, iterates
    if average is not None:
        first = jnp.clip(Counter.of(method.averages_from).minus(state.count, dtype), 0, size)
        counted = iterates, first.astype(np.int32), updates
        estimates = average.along(*counted) if trail else estimates
        average = average.including(*counted)
    if trail:
        made = counts.minus(trail.since, jnp.result_type(int)) + 1
        due = live & state.sound & (made % trail.every == 0)
        places = jnp.where(due, made // trail.every - 1, len(trail.estimates))
        trail = trail._replace(estimates=trail.estimates.at[places].set(estimates, mode="drop"))
    return State(theta, memory, state.count.plus(updates), average, state.sound, trail)
