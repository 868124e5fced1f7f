"""Handing a stochastic method its batches: a slab at a time, to a compiled loop."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import loop, on_host, repeat, select
from jaxroot.core.counter import Counter
from jaxroot.core.shuffle import Cursor
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.memory import Arrays
from jaxroot.data.row_order import (
    Batches,
    BatchesInPlace,
    StreamedBatches,
    is_streamed,
    relative_weights,
)
from jaxroot.data.sampler import Draws
from jaxroot.data.slab import Batch, Slab, on_cpu, power_of_two
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.equations.separable import Separable
from jaxroot.methods.stochastic import BatchSums, State, Stochastic
from jaxroot.solving.stochastic import layers, lazy

ENDLESS = 2**30
# A chunk stays in a CPU's cache. An accelerator gains from fewer, larger ones.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS, _CHUNK_UPDATES = 2**15, 2**22, 1024
_NETWORK_NUMBERS = 2**22
# Fewer numbers do not repay a program of their own, and more may be too many to convert at once.
_FEW, _IN_PLACE = 2**20, 2**28


def drawn(problem: Problem, key: Array, samples: Array = None, epochs: Array = None) -> Problem:
    """With a Sampler's rows fixed: so many `samples`, or `epochs` times as many as it gives."""
    if not isinstance(draws := problem.source, Draws):
        return problem
    if samples is None:
        samples = float(draws.wanted) * (1 if epochs is None else epochs)
    return replace(problem, source=draws.first(samples, key))


class _Place(NamedTuple):
    state: State
    cursor: Cursor
    count: Counter  # type: ignore[assignment]  # the updates that have been handed out
    due: Array  # the updates in the next slab


class Updater:
    """Makes updates. On the host, a slab is picked while the device works on the one before."""

    def __init__(
        self, problem: Problem, method: Stochastic, lazily: bool, most: int = ENDLESS
    ) -> None:
        """`lazily` allows sparse updates. No more than the `most` updates will be asked for."""
        self._equation, self._lazily = problem.equation, lazily
        self._chunk = min(_chunk_updates(method, problem.equation), max(most, 1))
        given = problem.source, method.order, method.key, method.batch_size, self._chunk
        self.batches = _kind_of_batches(problem)(*given)

    def run(
        self,
        method: Stochastic,
        state: State,
        cursor: Cursor,
        budget: Counter,
        epoch: Array = ENDLESS,
        report: Callable[[State, Cursor], None] = lambda state, cursor: None,
        exactly: int | None = None,
    ) -> tuple[State, Cursor]:
        """Go on to the last whole batch before `epoch`, or until there are `budget` updates in all.

        If it can, a run makes at least one update, since a batch may be longer than an epoch. One
        that is known to make `exactly` so many has a fixed length, so can be differentiated.
        """

        def due(sound: Array, cursor: Cursor, count: Counter) -> Array:
            begun = (count.high > 0) | (count.low > 0)
            left = xp.clip(budget.minus(count, np.float32), 0, ENDLESS).astype(np.int32)
            ahead = select(sound & (left > 0), lambda: self.batches.ahead(cursor, epoch, begun), 0)
            return xp.minimum(ahead, left).astype(np.int32)

        def advance(place: _Place) -> _Place:
            slab, cursor = self.batches.take(place.cursor, place.due)
            before, count = on_host(place.state), place.count.plus(place.due)
            given = slab, self.batches.mean_weight, before, place.due
            if form := self.lazy_form(method):
                state = lazy.advance(method, form, *given)
            else:
                state = _advance(method, self._equation, *given, size=self._chunk)
            report(before, place.cursor)
            return _Place(state, cursor, count, due(before.sound, cursor, count))

        place = _Place(state, cursor, state.count, due(state.sound, cursor, state.count))
        if exactly is None:
            place = loop(lambda place: place.due > 0, advance, place)
        else:
            place = repeat(-(-exactly // self._chunk), lambda _, place: advance(place), place)
        return on_host(place.state), self.batches.rest(place.cursor)

    def lazy_form(self, method: Stochastic) -> Separable | None:
        """The form of H, if it lets this method touch only the columns of each batch."""
        form = self.separable if lazy.suits(method) else None
        return form if form and lazy.shrinks_evenly(method, form) else None

    @functools.cached_property
    def separable(self) -> Separable | None:
        return Separable.of(self._equation) if self._lazily else None


def _kind_of_batches(problem: Problem) -> type[Batches]:
    rows, equation = problem.source, problem.equation
    if isinstance(rows, Arrays) and on_cpu() and layers.is_network(equation):
        numbers = sum(leaf.size for leaf in rows.arrays.leaves)
        if layers.suits(equation) and _FEW < numbers <= _IN_PLACE:
            return BatchesInPlace
    return StreamedBatches if is_streamed(rows) else Batches


def _chunk_updates(method: Stochastic, equation: Equation) -> int:
    """How many updates are prepared at once."""
    numbers = _CPU_NUMBERS if on_cpu() else _ACCELERATOR_NUMBERS
    each = method.batch_size * equation.rows_width
    if layers.suits(equation):  # a chunk holds its rows and its iterates, but no row's H
        row = sum(leaf.size for leaf in equation.arguments[0])
        numbers, each = max(numbers, _NETWORK_NUMBERS), max(method.batch_size * row, equation.size)
    return min(power_of_two(numbers // each), _CHUNK_UPDATES)


@compiled
def _advance(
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
    k, pieces = method.batch_size, layers.leaves(equation) if layers.suits(equation) else None

    def chunk(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, done = carry

        def batch(number: Array) -> BatchSums:
            rows = slab.window((done + number) * k, k)
            rows = rows._replace(count=relative_weights(rows, mean_weight), sampling=None)
            return functools.partial(_sums, equation, rows)

        left = jnp.minimum(updates - done, size)
        return method.update(state, batch, left, size, pieces), done + size

    start = state, jnp.int32(0)
    if slab.rows < 2 * size * k:  # and with no loop, it can be differentiated
        return chunk(start)[0]
    return lax.while_loop(lambda carry: carry[0].sound & (carry[1] < updates), chunk, start)[0]


def _sums(equation: Equation, batch: Batch, theta: Array) -> tuple[Array, Array]:
    """H and the loss, over a batch. The second means nothing where there is no loss."""
    if len(batch.count) == 1 and not any(equation.sparse):
        found = equation.function([leaf[0] for leaf in batch.leaves], theta)
        return batch.count[0] * found[0], batch.count[0] * found[-1]
    if layers.suits(equation):
        network = layers.Layers(equation, batch, theta)
        return network.value(), network.loss()
    return equation.value(batch, theta), equation.loss(batch, theta)
