"""Rows as the endless sequence of samples that a stochastic method consumes."""

import functools
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, pick, xp
from jaxroot.core.control import Driver, known, on_host, surely
from jaxroot.core.pytrees import static
from jaxroot.core.shuffle import as_key, random_words, scrambled, shuffled
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.slab import CPU_CHUNK, Kernel, Slab, power_of_two, sum_over
from jaxroot.data.source import Chain, Rows, Source
from jaxroot.data.tables.table import Table

T = TypeVar("T")

# Positions are 32-bit, with room to look ahead.
LONGEST_EPOCH = 2**30
_CHUNK_ROWS = 512
_KEPT_SLABS = 4
_REPLACED = 2**12  # positions that one compiled call draws


class Cursor(NamedTuple):
    epoch: Array = np.int32(0)
    position: Array = np.int32(0)

    def plus(self, samples: Array, length: Array) -> "Cursor":
        position, length = self.position + xp.asarray(samples, np.int32), xp.maximum(length, 1)
        epochs_per_pass = position // length
        return Cursor(self.epoch + epochs_per_pass, position - epochs_per_pass * length)


class RowOrder:
    """Epochs of `length` samples, in some order."""

    driver: Driver
    length: Array
    mean_weight: Array  # None if there are no weights

    def capacity(self, least: int) -> int:
        """The samples that one `take` should hold, to suit work on `least` of them at a time."""
        raise NotImplementedError

    def take(self, cursor: Cursor, samples: Array, capacity: int) -> Slab:
        """The next `samples`."""
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ArrayOrder(RowOrder):
    """A row of frequency f is ⌈f⌉ samples, so whole frequencies are drawn as repeated rows do."""

    rows: Rows
    length: Array
    ends: Array  # the samples up to the end of each row; None if every row is one
    mean_weight: Array
    key: Array  # for "shuffle", two random words
    order: str = static()

    @classmethod
    def of(cls, rows: Rows, order: str, key: Array, number: int = 0) -> "ArrayOrder":
        """Each `number` gives another order."""
        count, sampling = on_host((rows.count, rows.sampling))
        length, ends, weights = np.int32(rows.rows), None, sampling
        if count is not None:
            unit = xp.maximum(xp.sum(count) / max(LONGEST_EPOCH - rows.rows, rows.rows), 1)
            ends = xp.cumsum(xp.ceil(count / unit).astype(np.int32), dtype=np.int32)
            length, weights = ends[-1], count if sampling is None else count * sampling
        mean_weight = None if weights is None else xp.sum(weights) / xp.maximum(length, 1)
        if order == "replace":
            key = jax.random.fold_in(as_key(key), number) if number else as_key(key)
        else:
            key = random_words(key, number)
        return cls(rows, length, ends, mean_weight, key, order)

    @property
    def driver(self) -> Driver:  # type: ignore[override]
        return self.rows.driver

    def capacity(self, least: int) -> int:
        return self.rows.capacity(least)

    def take(self, cursor: Cursor, samples: Array, capacity: int) -> Slab:
        size = capacity if self.driver is Driver.TRACED else max(int(samples), 1)
        slab = self.rows.take(*self.choose(cursor, size), samples, capacity)
        return replace(slab, span=xp.array([0, samples], np.int32))

    def choose(self, cursor: Cursor, size: int) -> tuple[Array, Array]:
        """The row of each of the next `size` samples, and its share of that row's frequency."""
        steps, length = np.arange(size, dtype=np.int32), xp.maximum(self.length, 1)
        if surely(cursor.position + size <= length):  # one epoch, and so one seed
            epoch, position = cursor.epoch, cursor.position + steps
        else:
            epoch, position = cursor.plus(steps, length)
        if self.order == "shuffle":
            seed = scrambled(scrambled(self.key[:1] + epoch.astype(np.uint32)) ^ self.key[1:])
            position = shuffled(position, length, seed)
        elif self.order == "replace":
            step = size if self.driver is Driver.TRACED else _REPLACED
            starts = (cursor.plus(first, length) for first in range(0, size, step))
            drawn = [_replaced(self.key, start, length, size=step) for start in starts]
            position = xp.concatenate(on_host(drawn))[:size]
        if self.ends is None:
            return position, None
        index = xp.minimum(xp.searchsorted(self.ends, position, "right"), len(self.ends) - 1)
        samples = pick(self.ends, index) - xp.where(index > 0, pick(self.ends, index - 1), 0)
        count = pick(on_host(self.rows.count), index)
        return index, count / xp.maximum(samples, 1).astype(count.dtype)


def keys_at(key: Array, cursors: Cursor) -> Array:
    """A key for each sample, which does not depend on how samples are grouped into batches."""
    return jax.vmap(lambda *place: functools.reduce(jax.random.fold_in, place, key))(*cursors)


@compiled
def _replaced(key: Array, cursor: Cursor, length: Array, *, size: int) -> Array:
    keys = keys_at(key, cursor.plus(jnp.arange(size), length))
    return jax.vmap(lambda key: jax.random.randint(key, (), 0, length, jnp.int32))(keys)


def row_orders_over(source: Source, order: str, key: Array) -> Generator[RowOrder, None, None]:
    """One pass, as an order over each part. Only rows of the same part are shuffled together."""
    if isinstance(source, FirstEpochs):
        yield from source.row_orders()
        return
    for number, part in enumerate(source.parts()):
        yield ArrayOrder.of(part, order, key, number)


def row_order_over(source: Source, order: str, key: Array) -> RowOrder | None:
    """An order over all of a source, or None if that has to be read part by part."""
    if isinstance(source, FirstEpochs):
        return source.row_order
    return None if source.rows is None else next(row_orders_over(source, order, key))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span(Source):
    """The samples from `first` up to `last` of one epoch, to be solved like any other data."""

    row_order: RowOrder
    first: Array
    last: Array
    epoch: Array = np.int32(0)

    @property
    def driver(self) -> Driver:  # type: ignore[override]
        return self.row_order.driver

    def parts(self) -> Iterator[Rows]:
        """None is stored, so a search for a faulty row finds none."""
        return iter(())

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        row_order = self.row_order
        if not isinstance(row_order, ArrayOrder) or not row_order.rows.tables():
            return None
        size = row_order.capacity(1)

        def table(start: int) -> Table:
            chosen = row_order.choose(
                Cursor(self.epoch, np.int32(start)), min(size, self.last - start)
            )
            return row_order.rows.picked(*chosen)  # type: ignore[attr-defined]

        # A pilot is summed many times over, and picking its rows costs more than that does.
        starts = range(self.first, self.last, size)
        return map(
            self._kept.setdefault(0, functools.cache(table))
            if len(starts) <= _KEPT_SLABS
            else table,
            starts,
        )

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        size = self.row_order.capacity(min(power_of_two(CPU_CHUNK // width), _CHUNK_ROWS))
        count = (self.last - self.first + size - 1) // size

        def slab(number: Array) -> Slab:
            start = xp.asarray(self.first + number * size, np.int32)
            samples = xp.clip(self.last - start, 0, size)
            return self.row_order.take(Cursor(self.epoch, start), samples, size)

        if self.driver is Driver.HOST and count <= _KEPT_SLABS:
            slab = self._kept.setdefault(size, functools.cache(slab))
        yield self.driver.add_up(
            lambda number: sum_over(slab(number), *args, kernel=kernel, width=width), count
        )

    @functools.cached_property
    def _kept(self) -> dict[int, PyTree]:
        return {}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FirstEpochs(Chain):
    """The first epochs of an order that never repeats a sample, as data with a fixed root."""

    @classmethod
    def of(cls, row_order: PyTree, samples: Array) -> "FirstEpochs":
        epochs_per_pass = max(-(-int(known(samples) or 1) // LONGEST_EPOCH), 1)
        row_order = replace(
            row_order, length=xp.clip(samples // epochs_per_pass, 1, LONGEST_EPOCH).astype(np.int32)
        )
        return cls(
            [
                Span(row_order, np.int32(0), row_order.length, np.int32(lap))
                for lap in range(epochs_per_pass)
            ]
        )

    @property
    def row_order(self) -> PyTree:
        return self.sources[0].row_order  # type: ignore[attr-defined]

    def row_orders(self) -> Iterator[RowOrder]:
        for lap in range(len(self.sources)):
            yield replace(self.row_order, first_epoch=np.int32(lap))
