"""What a stochastic method is: a pure `init`, `update` and `result` on a state of fixed size.

`update` takes a chunk of batches. Their steps and their average are worked out at once, so that the
inner loop holds little more than H.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, DType, PyTree, all_finite
from jaxroot.core.checks import check_count
from jaxroot.core.control import choose
from jaxroot.core.counter import Counter
from jaxroot.core.pytrees import Layout
from jaxroot.core.shuffle import Key, check_key
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.methods.averaging import Average
from jaxroot.methods.base import Method

# All that a method knows of one batch: from θ, the sums of H and of the loss over it.
BatchSums: TypeAlias = Callable[[Array], tuple[Array, Array]]
Projection: TypeAlias = Callable[[PyTree], PyTree]


class Trail(NamedTuple):
    """Every `every`-th estimate, since `since` updates had been made."""

    estimates: Array
    every: Array
    since: Counter

    def including(self, estimates: Array, counts: Counter, made: Array) -> "Trail":
        """Each of `estimates` is from the update after `counts` others, if that was `made`."""
        number = counts.minus(self.since, jnp.result_type(int)) + 1
        is_due = made & (number % self.every == 0)
        places = jnp.where(is_due, number // self.every - 1, len(self.estimates))
        return self._replace(estimates=self.estimates.at[places].set(estimates, mode="drop"))


class State(NamedTuple):
    """Checkpoints store these fields by name."""

    theta: Array
    memory: PyTree
    count: Counter  # type: ignore[assignment]  # updates made
    average: Average | None
    sound: Array  # false once an update has left the floats
    trail: Trail | None = None
    loss: Array | None = None  # if not None, the total over the samples, each at the θ that met it

    def moved_to(self, new: "State") -> "State":
        """`new`, unless that has left the floats."""
        stopped = self._replace(sound=jnp.bool_(False), trail=new.trail)
        return choose(self.sound & all_finite(new.theta), new, stopped)


class Stochastic(Method):
    """A subclass gives `rate` and `move`; and `start` and `answer`, if it has a memory."""

    stochastic: ClassVar[bool] = True

    batch_size: int
    order: str
    key: Key
    epochs: Array | int | None = None
    projection: Projection | None

    def check(self) -> None:
        """Refuse bad values of those settings."""
        check_count(self.batch_size, "batch_size")
        check_key(self.key)
        if self.projection is not None and not callable(self.projection):
            raise TypeError(
                "`projection` must be a function of θ, such as "
                f"optax.projections.projection_non_negative, not {self.projection!r}."
            )

    @property
    def averages_from(self) -> Array | int | None:
        """How many iterates are left out of the average, or None if none is kept."""
        return None

    def start(self, theta: Array) -> tuple[Array, PyTree]:
        """The first iterate, and the method's memory."""
        return theta, None

    def rate(self, count: Counter, dtype: DType) -> Array:
        """A number for the update that follows `count` others."""
        raise NotImplementedError

    def move(
        self, theta: Array, memory: PyTree, sums: BatchSums, rate: Array
    ) -> tuple[Array, PyTree]:
        """The next iterate and memory, from one batch."""
        raise NotImplementedError

    def answer(self, theta: Array, memory: PyTree) -> Array:
        """The estimate, apart from any averaging."""
        return theta

    def init(self, theta: Array) -> State:
        theta, memory = self.start(theta)
        average = None if self.averages_from is None else Average.empty(theta)
        return State(theta, memory, Counter(), average, np.True_)

    def update(
        self,
        state: State,
        batch: Callable[[Array], BatchSums],
        updates: Array | int,
        size: int,
        layers: Layout | None = None,
    ) -> State:
        """After `batch(0)`, `batch(1)`, …, of which `size` exist and so many `updates` count.

        The caller decides whether to keep a state that has left the floats.
        """
        dtype, numbers = state.theta.dtype, jnp.arange(size, dtype=np.int32)
        counts, live = state.count.plus(numbers), numbers < updates
        # Without this much work outside its loops, JAX takes the program for a trifle, and keeps
        # the caller waiting for it instead of letting it pick the next slab.
        rates = jnp.where(live, jax.vmap(lambda count: self.rate(count, dtype))(counts), 0)

        def step(number: Array, carry: PyTree) -> PyTree:
            (theta, memory, loss), sums = carry, batch(number)
            loss = None if loss is None else loss + sums(theta)[1]
            return *self.move(theta, memory, sums, rates[number]), loss

        def keeping(carry: PyTree, number: Array) -> tuple[PyTree, Array]:
            carry = choose(number < updates, step(number, carry), carry)
            return carry, self.answer(*carry[:2])

        average, trail = state.average, state.trail
        carry = state.theta, state.memory, None if state.loss is None else jnp.zeros((), dtype)
        if average is None and trail is None:
            theta, memory, loss = _in_layers(updates, step, carry, layers)
        else:
            (theta, memory, loss), iterates = lax.scan(keeping, carry, numbers)
        if average is not None and (burn_in := self.averages_from) is not None:
            first = jnp.clip(Counter.of(burn_in).minus(state.count, dtype), 0, size)
            average, iterates = average.including(iterates, first.astype(np.int32), updates)
        trail = trail and trail.including(iterates, counts, live & state.sound)
        count, loss = state.count.plus(updates), None if loss is None else state.loss + loss
        return State(theta, memory, count, average, state.sound, trail, loss)

    def result(self, state: State) -> Array:
        """The estimate, if the run were to end here."""
        answer, average = self.answer(state.theta, state.memory), state.average
        return (
            answer if average is None else choose(average.count.whole() > 0, average.mean, answer)
        )


def _in_layers(
    times: Array | int,
    step: Callable[[Array, PyTree], PyTree],
    carry: PyTree,
    layers: Layout | None,
) -> PyTree:
    """`fori_loop`, with θ carried in pieces. XLA cancels the joins, and so copies no layer."""
    if layers is None:
        return lax.fori_loop(0, times, step, carry)

    def split(theta: Array, *rest: PyTree) -> PyTree:
        return layers.unflatten(theta), *rest

    def join(leaves: list[Array], *rest: PyTree) -> PyTree:
        return layers.flatten(leaves), *rest

    return join(*lax.fori_loop(0, times, lambda i, x: split(*step(i, join(*x))), split(*carry)))


def flat_projection(projection: Projection, layout: Layout) -> Traced:
    """A projection of the user's pytree, as one of a flat θ."""
    if isinstance(projection, Traced):
        return projection

    def flat(projection: Projection, theta: Array) -> Array:
        projected = projection(layout.unflatten(theta))
        if Layout.of(projected, layout.dtype) != layout:
            raise ValueError("`projection` must return the structure and the shapes of θ.")
        return layout.flatten(projected)

    theta = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    return trace(jax.tree_util.Partial(flat, projection), theta)
