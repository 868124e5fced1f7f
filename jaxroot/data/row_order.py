"""Rows as the endless sequence of samples that a stochastic method consumes."""

import functools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, pick, xp
from jaxroot.core.control import Driver, on_host
from jaxroot.core.pytrees import static
from jaxroot.core.shuffle import LONGEST_EPOCH, Cursor, order_key, positions
from jaxroot.data.memory import Arrays
from jaxroot.data.slab import CPU_CHUNK, Kernel, Slab, power_of_two, sum_over
from jaxroot.data.source import Rows, Source
from jaxroot.data.tables.table import Table

T = TypeVar("T")

_CHUNK_ROWS = 512
_KEPT_SLABS = 4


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

    def epochs(self) -> Iterator["RowOrder"]:
        """For a source that is its own order: the order from each epoch of one pass on."""
        yield self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ArrayOrder(RowOrder):
    """A row of frequency f is ⌈f⌉ samples, so whole frequencies are drawn as repeated rows do."""

    rows: Any  # `Rows`
    length: Array
    ends: Array  # the samples up to the end of each row; None if every row is one
    mean_weight: Array
    key: Array
    order: str = static()

    @classmethod
    def of(cls, rows: Rows, order: str, key: Array, number: int) -> "ArrayOrder":
        """Each `number` gives another order."""
        count, sampling = on_host((rows.count, rows.sampling))
        length, ends, weights = np.int32(rows.rows), None, sampling
        if count is not None:
            unit = xp.maximum(xp.sum(count) / max(LONGEST_EPOCH - rows.rows, rows.rows), 1)
            ends = xp.cumsum(xp.ceil(count / unit).astype(np.int32), dtype=np.int32)
            length, weights = ends[-1], count if sampling is None else count * sampling
        mean_weight = None if weights is None else xp.sum(weights) / xp.maximum(length, 1)
        return cls(rows, length, ends, mean_weight, order_key(order, key, number), order)

    @property
    def driver(self) -> Driver:  # type: ignore[override]
        return self.rows.driver

    def capacity(self, least: int) -> int:
        return self.rows.capacity(least)

    def take(self, cursor: Cursor, samples: Array, capacity: int) -> Slab:
        slab = self.rows.take(*self.choose(cursor, samples, capacity), samples, capacity)
        return replace(slab, span=xp.array([0, samples], np.int32))

    def table(self, epoch: int, position: int, samples: int) -> Table:
        """The same, of rows on the host, as NumPy's and SciPy's arrays."""
        cursor = Cursor(np.int32(epoch), np.int32(position))
        return self.rows.picked(*self.choose(cursor, samples, samples))

    def choose(self, cursor: Cursor, samples: Array, capacity: int) -> tuple[Array, Array]:
        """The row of each sample, and its share of that row's frequency."""
        position = positions(self.order, self.key, self.length, cursor, samples, capacity)
        if self.ends is None:
            return position, None
        index = xp.minimum(xp.searchsorted(self.ends, position, "right"), len(self.ends) - 1)
        copies = pick(self.ends, index) - xp.where(index > 0, pick(self.ends, index - 1), 0)
        count = pick(on_host(self.rows.count), index)
        return index, count / xp.maximum(copies, 1).astype(count.dtype)


def row_orders_over(source: Source, order: str, key: Array) -> Generator[Any, None, None]:
    """One pass, as an order over each part. Only rows of the same part are shuffled together."""
    if isinstance(source, RowOrder):
        yield from source.epochs()
    for number, part in enumerate(source.parts()):
        yield ArrayOrder.of(part, order, key, number)


def is_streamed(source: Source) -> bool:
    """Whether a sample can be reached only by reading those before it."""
    return source.rows is None and not isinstance(source, RowOrder)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span(Source):
    """The samples from `first` up to `last` of a first epoch, to be solved like any other data."""

    row_order: RowOrder
    first: Array
    last: Array

    @property
    def driver(self) -> Driver:  # type: ignore[override]
        return self.row_order.driver

    def parts(self) -> Iterator[Rows]:
        """None is stored, so a search for a faulty row finds none."""
        return iter(())

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        order = self.row_order
        if not isinstance(order, ArrayOrder) or not order.rows.tables():
            return None
        table, count = self._parts("tables", order.capacity(1), functools.partial(order.table, 0))
        return map(table, range(count))

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        order, total = self.row_order, functools.partial(sum_over, kernel=kernel, width=width)
        size = order.capacity(min(power_of_two(CPU_CHUNK // width), _CHUNK_ROWS))
        slab, count = self._parts(
            "slabs", size, lambda start, samples: order.take(Cursor(position=start), samples, size)
        )
        yield self.driver.add_up(lambda number: total(slab(number), *args), count)

    def _parts(self, kind: str, size: int, read: Callable[..., T]) -> tuple[Any, Array]:
        """Each run of `size` samples by its number, as `read(start, samples)`; and how many."""
        first, last = (
            self.first,
            self.last,
        )  # a cache that held the span itself would delay its freeing
        count = (last - first + size - 1) // size

        def part(number: Array) -> T:
            start = xp.asarray(first + number * size, np.int32)
            return read(start, xp.clip(last - start, 0, size))

        # A pilot is summed many times over, and copying its rows costs more than that does.
        if isinstance(getattr(self.row_order, "rows", None), Arrays) and count <= _KEPT_SLABS:
            return self.memory.setdefault((kind, size), functools.cache(part)), count
        return part, count
