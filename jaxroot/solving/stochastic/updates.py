"""Handing a stochastic method its samples, a slab at a time."""

import functools
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import Driver, loop, on_host, select
from jaxroot.core.counter import Counter
from jaxroot.data.slab import Slab
from jaxroot.data.table import Table
from jaxroot.data.walk import Cursor, RowWalk, Walk, walk_over, walks_over
from jaxroot.equations.problem import Problem
from jaxroot.equations.separable import Separable
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.stochastic import lazy, scan
from jaxroot.solving.stochastic.scan import State

ENDLESS = 2**30


class Samples:
    """Batches of `k` samples, of data that is all at hand. One may run into the next epoch."""

    weighings = 0  # passes that were spent on the weights

    def __init__(self, walk: Walk, k: int) -> None:
        self.walk, self.k, self.mean_weight = walk, k, walk.mean_weight

    def ahead(self, cursor: Cursor, epoch: Array, begun: Array, least: int) -> Array:
        """The whole batches in the next slab. It ends before `epoch`, once the run has `begun`."""
        length, most = self.walk.length, self.walk.capacity(least) // least * least
        laps = xp.minimum(epoch - cursor.epoch, most // xp.maximum(length, 1) + 2)
        samples = (laps - 1) * length + xp.minimum(length - cursor.position, most)
        return xp.maximum(xp.minimum(samples, most) // self.k, ~begun)

    def take(self, cursor: Cursor, batches: Array, least: int) -> tuple[Slab, Cursor]:
        slab = self.walk.take(cursor, batches * self.k, self.walk.capacity(least))
        return slab, cursor.plus(batches * self.k, self.walk.length)

    def passes(self, cursor: Cursor) -> Array:
        return xp.asarray(
            cursor.epoch + cursor.position / xp.maximum(self.walk.length, 1), np.float32
        )

    def close(self) -> None:
        pass


class StreamedSamples(Samples):
    """The same for data that is read part by part, which keeps its own place."""

    walk: RowWalk

    def __init__(self, problem: Problem, method: Stochastic) -> None:
        self._open = functools.partial(walks_over, problem.source, method.order, method.key)
        self._walks: Generator[Walk, None, None] | None = None
        self._epoch = self._position = self._length = self._read = self._epoch_length = 0
        self._waiting: list[Table] = []  # the start of an unfinished batch
        self.k, self.mean_weight = method.batch_size, None

    def ahead(self, cursor: Cursor, epoch: Array, begun: Array, least: int) -> Array:
        while (held := sum(map(len, self._waiting)) + self._length - self._position) < self.k:
            if self._position < self._length:
                self._waiting.append(self._pick(self._length - self._position))
            if self._walks is None and self._epoch >= epoch and begun:
                return 0
            self._read_on()
        return min(held, self.walk.capacity(least) // least * least) // self.k

    def take(self, cursor: Cursor, batches: Array, least: int) -> tuple[Slab, Cursor]:
        picked = self._pick(int(batches) * self.k - sum(map(len, self._waiting)))
        tables, self._waiting = [*self._waiting, picked], []
        slab = self.walk.rows.slab_of(tables, self.walk.capacity(least))  # type: ignore[attr-defined]
        return slab, Cursor(np.int32(self._epoch), np.int32(self._position))

    def passes(self, cursor: Cursor) -> Array:
        # Until a pass has ended its length is unknown, and it counts as whole.
        used = self._read - self._length + self._position
        part = used / self._epoch_length if self._epoch_length else float(used > 0)
        return np.float32(self.weighings + self._epoch + part)

    def close(self) -> None:
        if self._walks is not None:
            self._walks.close()

    def _pick(self, samples: int) -> Table:
        chosen = self.walk.choose(Cursor(np.int32(self._epoch), np.int32(self._position)), samples)
        self._position += samples
        return self.walk.rows.picked(*chosen)  # type: ignore[attr-defined]

    def _read_on(self) -> None:
        self._walks = self._walks or self._open()
        walk, self._position, self._length = next(self._walks, None), 0, 0
        if walk is None:
            if not self._read:
                raise ValueError("The data has no rows that count.")
            self._walks, self._epoch = None, self._epoch + 1
            self._epoch_length, self._read = self._read, 0
        elif walk.mean_weight is not None and self.mean_weight is None:
            # A pass is spent on the mean weight, which sets the scale of every step.
            sums = [
                (walk.length, walk.mean_weight),
                *((w.length, w.mean_weight) for w in self._walks),
            ]
            lengths, means = np.transpose(sums)
            self.mean_weight = (lengths @ means / max(lengths.sum(), 1)).astype(
                walk.mean_weight.dtype
            )
            self._walks, self.weighings = None, 1
        else:
            self.walk, self._length = walk, int(walk.length)  # type: ignore[assignment]
            self._read += self._length


class _Place(NamedTuple):
    state: State
    cursor: Cursor
    count: Counter  # type: ignore[assignment]  # the updates that have been handed out
    due: Array  # the updates in the next slab


class Updater:
    """Makes updates. On the host, a slab is picked while the device works on the one before."""

    def __init__(self, problem: Problem, method: Stochastic, most: int = ENDLESS) -> None:
        """`most` is a bound on the updates of a traced run, if one is known."""
        walk = walk_over(problem.source, method.order, method.key)
        self.samples = (
            Samples(walk, method.batch_size) if walk else StreamedSamples(problem, method)
        )
        self.problem, self.walk = problem, walk
        self.size = scan.chunk_updates(method, problem.equation, most)
        self.report: Callable[[Stochastic, State, Cursor], None] = lambda *_: None

    def run(
        self, method: Stochastic, state: State, cursor: Cursor, epoch: Array, budget: Counter
    ) -> tuple[State, Cursor]:
        """Go on to the last whole batch before `epoch`, or until there are `budget` updates in all.

        If it can, this makes at least one update, since a batch may be longer than an epoch.
        """
        least = self.size * method.batch_size

        def due(sound: Array, cursor: Cursor, count: Counter, begun: Array) -> Array:
            left = xp.clip(budget.minus(count, np.float32), 0, ENDLESS).astype(np.int32)
            ahead = select(
                sound & (left > 0), lambda: self.samples.ahead(cursor, epoch, begun, least), 0
            )
            return xp.minimum(ahead, left).astype(np.int32)

        def advance(place: _Place) -> _Place:
            slab, cursor = self.samples.take(place.cursor, place.due, least)
            before = on_host(place.state)
            state, count = self.update(method, slab, before, place.due), place.count.plus(place.due)
            self.report(method, before, place.cursor)
            return _Place(state, cursor, count, due(before.sound, cursor, count, np.True_))

        first = _Place(state, cursor, state.count, due(state.sound, cursor, state.count, np.False_))
        end = loop(lambda place: place.due > 0, advance, first)
        return on_host(end.state), end.cursor

    def update(self, method: Stochastic, slab: Slab, state: State, updates: Array) -> State:
        given = slab, self.samples.mean_weight, state, updates
        if form := self.lazy_form(method):
            return lazy.advance(method, form, *given)
        return scan.advance(method, self.problem.equation, *given, size=self.size)

    def lazy_form(self, method: Stochastic) -> Separable | None:
        """The form of H, if it lets this method touch only the columns of each batch."""
        form = self.separable if lazy.suits(method) else None
        return form if form and lazy.shrinks_evenly(method, form) else None

    @functools.cached_property
    def separable(self) -> Separable | None:
        """Finding it takes concrete numbers."""
        return Separable.of(self.problem.equation) if self.problem.driver is Driver.HOST else None

    def close(self) -> None:
        self.samples.close()
