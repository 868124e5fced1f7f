"""Handing a stochastic method its samples, from data that is held whole or read in pieces."""

import functools
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.walk import Cursor, Walk, walk_over, walks_over
from jaxroot.equations.problem import Problem
from jaxroot.equations.sparse_form import SparseForm
from jaxroot.methods.stochastic import Stochastic
from jaxroot.numerics.control import is_traced, loop
from jaxroot.numerics.counter import Counter
from jaxroot.solving import lazy, sweep
from jaxroot.solving.sweep import State

ENDLESS = 2**30

# The samples in one compiled call. Between calls Python can report progress and hear Ctrl-C.
_STRETCH, _STRETCH_NUMBERS = 2**21, 2**28


class Feed:
    """`run` goes on to the last whole batch before an epoch, or until `budget` updates in all.

    If it can, it makes at least one update, since a batch may be longer than an epoch.
    """

    walk: Any = None  # over all the data, or over the piece in hand
    weighings = 0  # passes that were spent on the weights

    def __init__(self, problem: Problem, most: int) -> None:
        self.problem, self.most = problem, most
        self.report: Callable[[Stochastic, State], None] = lambda method, state: None

    def run(self, method: Stochastic, state: State, epoch: Any, budget: Counter) -> State:
        raise NotImplementedError

    def passes(self, state: State) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        pass

    @functools.cached_property
    def form(self) -> SparseForm | None:
        if is_traced(self.problem):
            return None
        return SparseForm.of(self.problem.equation)

    def is_lazy(self, method: Stochastic, *others: Any) -> bool:
        """Whether an update touches only the columns of its batch."""
        if is_traced((method, others)) or not lazy.suits(method):
            return False
        return self.form is not None and lazy.shrinks_evenly(method, self.form)

    def _advance(self, method: Stochastic, walk: Walk, state: State, updates: Any) -> State:
        if self.is_lazy(method, state):
            state = lazy.advance(method, self.form, walk, state, updates)
        else:
            size = sweep.chunk_updates(method, self.problem.equation, self.most)
            state = sweep.advance(method, self.problem.equation, walk, state, updates, size)
        if not is_traced(state):
            self.report(method, state)
        return state


def open_feed(problem: Problem, method: Stochastic, walk: Any = None, most: int = ENDLESS) -> Feed:
    """`most` is a bound on the updates in one `run`, if one is known."""
    walk = walk or walk_over(problem.source, method.order, method.key)
    return _InPieces(problem, method, most) if walk is None else _Whole(problem, walk, most)


class _Whole(Feed):
    def __init__(self, problem: Problem, walk: Walk, most: int) -> None:
        super().__init__(problem, most)
        self.walk = walk

    def run(self, method: Stochastic, state: State, epoch: Any, budget: Counter) -> State:
        k, first = method.batch_size, state.count
        work = 1 if self.is_lazy(method, state) else self.problem.size
        stretch = max(min(_STRETCH, _STRETCH_NUMBERS // work), 2 * k)

        def due(state: State) -> Array:
            progress = state.cursor, state.count, state.sound
            return _due(*progress, first, epoch, budget, self.walk.length, k, stretch)

        def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
            state = self._advance(method, self.walk, *carry)
            return state, due(state)

        return loop(lambda carry: carry[1] > 0, advance, (state, due(state)))[0]

    def passes(self, state: State) -> Any:
        return _epochs(state.cursor, self.walk.length)


@jax.jit
def _epochs(cursor: Cursor, length: Any) -> Array:
    return (cursor.epoch + cursor.position / jnp.maximum(length, 1)).astype(jnp.float32)


@jax.jit
def _due(
    cursor: Cursor,
    count: Counter,
    sound: Array,
    first: Counter,
    epoch: Any,
    budget: Counter,
    length: Any,
    k: int,
    stretch: int,
) -> Array:
    """How many updates the next stretch makes."""
    laps = jnp.minimum(epoch - cursor.epoch, stretch // jnp.maximum(length, 1) + 2)
    ahead = (laps - 1) * length + jnp.minimum(length - cursor.position, stretch)
    updates = jnp.minimum(ahead, stretch) // k
    updates = jnp.maximum(updates, count.minus(first, jnp.float32) == 0)
    return jnp.where(sound, jnp.minimum(updates, budget.minus(count, jnp.float32)), 0).astype("i4")


class _InPieces(Feed):
    """Python reads a piece while the device works on the one before."""

    def __init__(self, problem: Problem, method: Stochastic, most: int) -> None:
        super().__init__(problem, most)
        self.open = functools.partial(walks_over, problem.source, method.order, method.key)
        self.walks: Generator[Walk, None, None] | None = None
        self.epoch = self.position = self.length = self.read = 0
        self.epoch_length: int | None = None
        self.mean_weight: Any = None
        self.waiting: list[tuple[Walk, Cursor, int]] = []  # the start of an unfinished batch

    def run(self, method: Stochastic, state: State, epoch: Any, budget: Counter) -> State:
        if is_traced((method, self.problem, state)):
            raise TypeError(f"Python drives {method.name} over this data, so jit and vmap cannot.")
        k, left = method.batch_size, int(budget.whole() - state.count.whole())
        allowed = left
        while left > 0:
            if self.position == self.length:
                if self.walks is None and self.epoch >= epoch and left < allowed:
                    break
                self._read_on()
                continue
            if not state.sound:  # this also waits for the work on the piece before
                break
            cursor, ahead = self._cursor(), self.length - self.position
            if self.waiting or ahead < k:
                missing = k - sum(samples for *_, samples in self.waiting)
                self.waiting.append((self.walk, cursor, min(missing, ahead)))
                self.position += min(missing, ahead)
                if ahead >= missing:
                    state = sweep.straddle(method, self.problem.equation, self.waiting, state)
                    self.waiting, left = [], left - 1
            else:
                updates = min(ahead // k, left)
                state = state._replace(cursor=cursor)
                state = self._advance(method, self.walk, state, np.int32(updates))
                self.position, left = self.position + updates * k, left - updates
        return state._replace(cursor=self._cursor())

    def passes(self, state: State) -> Any:
        # Until a pass has ended its length is unknown, and it counts as whole.
        used = self.read - self.length + self.position
        part = used / self.epoch_length if self.epoch_length else float(used > 0)
        return np.float32(self.weighings + self.epoch + part)

    def close(self) -> None:
        if self.walks is not None:
            self.walks.close()

    def _cursor(self) -> Cursor:
        return Cursor(np.int32(self.epoch), np.int32(self.position))

    def _read_on(self) -> None:
        self.walks = self.walks or self.open()
        walk, self.position, self.length = next(self.walks, None), 0, 0
        if walk is None:
            if not self.read:
                raise ValueError("The data has no rows that count.")
            self.walks, self.epoch, self.epoch_length, self.read = (
                None,
                self.epoch + 1,
                self.read,
                0,
            )
        elif walk.mean_weight is not None and self.mean_weight is None:
            self._weigh(walk)
        else:
            self.walk, self.length = replace(walk, mean_weight=self.mean_weight), int(walk.length)
            self.read += self.length

    def _weigh(self, first: Walk) -> None:
        """Spend a pass on the mean weight, which sets the scale of every step."""
        assert self.walks is not None
        sums = [(int(first.length), float(first.mean_weight))]
        sums += [(int(walk.length), float(walk.mean_weight)) for walk in self.walks]
        lengths, means = np.transpose(sums)
        self.mean_weight = np.asarray(lengths @ means / max(lengths.sum(), 1), first.rows.dtype)
        self.walks, self.weighings = None, 1
