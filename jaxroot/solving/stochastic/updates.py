"""Handing a stochastic method its samples, a slab at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import Driver, loop, on_host, select
from jaxroot.core.counter import Counter
from jaxroot.data.row_order import Cursor
from jaxroot.data.slab import Slab
from jaxroot.equations.problem import Problem
from jaxroot.equations.separable import Separable
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.stochastic import lazy, scan
from jaxroot.solving.stochastic.samples import StreamedSamples, samples_for
from jaxroot.solving.stochastic.scan import State

ENDLESS = 2**30


class _Place(NamedTuple):
    state: State
    cursor: Cursor
    count: Counter  # type: ignore[assignment]  # the updates that have been handed out
    due: Array  # the updates in the next slab


class Updater:
    """Makes updates. On the host, a slab is picked while the device works on the one before."""

    def __init__(self, problem: Problem, method: Stochastic, most: int = ENDLESS) -> None:
        """`most` is a bound on the updates of a traced run, if one is known."""
        self.problem, self.samples = problem, samples_for(problem, method)
        self.row_order = (
            None if isinstance(self.samples, StreamedSamples) else self.samples.row_order
        )
        self.size = scan.chunk_updates(method, problem.equation, most)
        self.report: Callable[[State, Cursor], None] = lambda *_: None

    def run(
        self, method: Stochastic, state: State, cursor: Cursor, epoch: Array, budget: Counter
    ) -> tuple[State, Cursor]:
        """Go on to the last whole batch before `epoch`, or until there are `budget` updates in all.

        If it can, a run makes at least one update, since a batch may be longer than an epoch.
        """
        least = self.size * method.batch_size

        def due(sound: Array, cursor: Cursor, count: Counter) -> Array:
            begun = (count.high > 0) | (count.low > 0)
            left = xp.clip(budget.minus(count, np.float32), 0, ENDLESS).astype(np.int32)
            ahead = select(
                sound & (left > 0), lambda: self.samples.ahead(cursor, epoch, begun, least), 0
            )
            return xp.minimum(ahead, left).astype(np.int32)

        def advance(place: _Place) -> _Place:
            slab, cursor = self.samples.take(place.cursor, place.due, least)
            before = on_host(place.state)
            state, count = self.update(method, slab, before, place.due), place.count.plus(place.due)
            self.report(before, place.cursor)
            return _Place(state, cursor, count, due(before.sound, cursor, count))

        first = _Place(state, cursor, state.count, due(state.sound, cursor, state.count))
        end = loop(lambda place: place.due > 0, advance, first)
        return on_host(end.state), self.samples.rest(end.cursor)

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
