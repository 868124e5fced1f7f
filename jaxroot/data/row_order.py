"""Rows as the endless sequence of samples that a stochastic method consumes, batch by batch."""

import functools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, PyTree, or_one, pick, xp
from jaxroot.core.control import Driver, on_host
from jaxroot.core.devices import fused, on_cpu
from jaxroot.core.pytrees import static
from jaxroot.core.shuffle import LONGEST_EPOCH, Cursor, Key, order_key, positions
from jaxroot.data.cpu import sum_in_numpy
from jaxroot.data.flat import Flat
from jaxroot.data.memory import Arrays, Whole
from jaxroot.data.slab import CPU_CHUNK, Batch, Kernel, Slab, power_of_two, sum_over
from jaxroot.data.source import Rows, Source
from jaxroot.data.tables.table import Table

T = TypeVar("T")

_CHUNK_ROWS = 512
_KEPT_SLABS = 4
_PICKED = 2**16  # samples in a slab that holds only their places


class RowOrder:
    """Epochs of `length` samples, in some order."""

    driver: Driver
    length: Array
    mean_weight: Array | None  # None if there are no weights

    def capacity(self, least: int) -> int:
        """The samples that one `take` should hold, to suit work on `least` of them at a time."""
        raise NotImplementedError

    def take(self, cursor: Cursor, samples: Array | int, capacity: int) -> Slab:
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
    ends: Array | None  # the samples up to the end of each row; None if every row is one
    mean_weight: Array | None
    key: Array
    order: str = static()

    @classmethod
    def of(cls, rows: Rows, order: str, key: Key, number: int) -> "ArrayOrder":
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

    def take(self, cursor: Cursor, samples: Array | int, capacity: int) -> Slab:
        """An accelerator that holds the rows works out their order too, so is sent no index."""
        take = fused(_take) if isinstance(self.rows, Whole) and not on_cpu() else _take
        return take(self, cursor, samples, capacity=capacity)

    def table(self, epoch: int, position: int, samples: int) -> Table:
        """The same, of rows on the host, as NumPy's and SciPy's arrays."""
        cursor = Cursor(np.int32(epoch), np.int32(position))
        return self.rows.picked(*self.choose(cursor, samples, samples))

    def choose(
        self, cursor: Cursor, samples: Array | int, capacity: int
    ) -> tuple[Array, Array | None]:
        """The row of each sample, and its share of that row's frequency."""
        position = positions(self.order, self.key, self.length, cursor, samples, capacity)
        if self.ends is None:
            return position, None
        index = xp.minimum(xp.searchsorted(self.ends, position, "right"), len(self.ends) - 1)
        copies = pick(self.ends, index) - xp.where(index > 0, pick(self.ends, index - 1), 0)
        count = pick(on_host(self.rows.count), index)
        return index, count / xp.maximum(copies, 1).astype(count.dtype)


def _take(order: ArrayOrder, cursor: Cursor, samples: Array | int, *, capacity: int) -> Slab:
    slab = order.rows.take(*order.choose(cursor, samples, capacity), samples, capacity)
    return replace(slab, span=xp.array([0, samples], np.int32))


def row_orders_over(source: Source, order: str, key: Key) -> Generator[Any, None, None]:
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

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        order = self.row_order
        if not isinstance(order, ArrayOrder) or not order.rows.tables():
            return None
        table, count = self._parts("tables", order.capacity(1), functools.partial(order.table, 0))
        return map(table, range(count))

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        order, total = self.row_order, functools.partial(sum_over, kernel=kernel, width=width)
        if (tables := self.tables()) and self.last - self.first <= order.capacity(1):
            dtype = order.rows.dtype  # type: ignore[attr-defined]
            found = [sum_in_numpy(table, dtype, kernel, args, width) for table in tables]
            if found and found[0] is not None:
                yield found[0]
                return
        size = order.capacity(min(power_of_two(CPU_CHUNK // width), _CHUNK_ROWS))
        slab, count = self._parts(
            "slabs", size, lambda start, samples: order.take(Cursor(position=start), samples, size)
        )
        yield self.driver.add_up(lambda number: total(slab(number), *args), count)

    def _parts(self, kind: str, size: int, read: Callable[..., T]) -> tuple[Any, Array]:
        """Each run of `size` samples by its number, as `read(start, samples)`; and how many."""
        first, last = self.first, self.last  # a cache that held `self` would delay its freeing
        count = (last - first + size - 1) // size

        def part(number: Array) -> T:
            start = xp.asarray(first + number * size, np.int32)
            return read(start, xp.clip(last - start, 0, size))

        # A pilot is summed many times over, and copying its rows costs more than that does.
        if isinstance(getattr(self.row_order, "rows", None), Arrays) and count <= _KEPT_SLABS:
            return self.memory.setdefault((kind, size), functools.cache(part)), count
        return part, count


def relative_weights(batch: Batch, mean_weight: Array | None) -> Array:
    """Scaled to average 1 over an epoch."""
    if mean_weight is None:
        return jnp.ones_like(batch.count)  # a constant, which the compiler drops
    return (batch.weight / or_one(mean_weight)).astype(batch.count.dtype)


class Batches:
    """Batches of `k` samples, in slabs of whole chunks of them. One may run into the next epoch."""

    weighings = 0  # passes that were spent on the weights

    def __init__(self, source: Source, order: str, key: Key, k: int, chunk: int) -> None:
        self._k, self._least, self._visits_all = k, chunk * k, order != "replace"
        self._order, *others = row_orders_over(source, order, key)
        self.length, self.mean_weight = self._order.length, self._order.mean_weight
        self._epochs_per_pass = 1 + len(others)

    def ahead(self, cursor: Cursor, epoch: Array | int, begun: Array) -> Array | int:
        """The whole batches in the next slab. It ends before `epoch`, once the run has `begun`."""
        length, most = self.length, self._capacity // self._least * self._least
        epochs = xp.minimum(epoch - cursor.epoch, most // xp.maximum(length, 1) + 2)
        samples = (epochs - 1) * length + xp.minimum(length - cursor.position, most)
        return xp.maximum(xp.minimum(samples, most) // self._k, ~begun)

    def take(self, cursor: Cursor, batches: Array | int) -> tuple[Slab, Cursor]:
        slab = self._order.take(cursor, batches * self._k, self._capacity)
        return slab, cursor.plus(batches * self._k, self.length)

    def unseen(self, cursor: Cursor) -> Array:
        """How many of the next samples are rows that come up for the first time."""
        return xp.where((cursor.epoch == 0) & self._visits_all, self.length - cursor.position, 0)

    def passes(self, cursor: Cursor) -> Array:
        epochs = cursor.epoch + cursor.position / xp.maximum(self.length, 1)
        return xp.asarray(epochs, np.float32) / np.float32(self._epochs_per_pass)

    def seek(self, cursor: Cursor) -> None:
        """Get ready to go on from where an earlier run ended."""

    def rest(self, cursor: Cursor) -> Cursor:
        """The same place, in the form that is quickest to `seek`."""
        return cursor

    def close(self) -> None:
        """Let go of any reader."""

    @property
    def _capacity(self) -> int:
        return self._order.capacity(self._least)


class BatchesInPlace(Batches):
    """The same, where the compiled loop picks each batch from the user's own arrays.

    A network keeps every core busy, so none is free to copy rows ahead of it. The price is a
    program for each shape of the data.
    """

    def take(self, cursor: Cursor, batches: Array | int) -> tuple[Slab, Cursor]:
        rows, samples, size = self._order.rows, int(batches) * self._k, self._capacity
        chosen = self._order.choose(cursor, samples, size)
        index, count = jax.tree.map(lambda x: np.pad(x, (0, size - samples), "edge"), chosen)
        leaves = [_Picked(**vars(x), index=index) for x in self._leaves]
        sampling = None if rows.sampling is None else rows.sampling[index]
        return Slab(leaves, count, sampling, size, rows.dtype), cursor.plus(samples, self.length)

    @property
    def _capacity(self) -> int:
        return max(_PICKED, self._least)

    @functools.cached_property
    def _leaves(self) -> list[Flat]:
        return [Flat.whole(leaf) for leaf in self._order.rows.table.leaves]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class _Picked(Flat):
    index: Array

    def window(self, start: Array | int, size: int) -> Array:
        width = math.prod(self.shape[1:])
        firsts = self.skipped + lax.dynamic_slice_in_dim(self.index, start, size) * width
        runs = lax.GatherDimensionNumbers((1,), (), (0,))
        rows = lax.gather(self.values, firsts[:, None], runs, (width,), mode="promise_in_bounds")
        return rows.reshape(size, *self.shape[1:])


class StreamedBatches(Batches):
    """The same for data that is read part by part, which keeps its own place."""

    def __init__(self, source: Source, order: str, key: Key, k: int, chunk: int) -> None:
        self._k, self._least, self._visits_all = k, chunk * k, order != "replace"
        self.mean_weight = None
        self._open = functools.partial(row_orders_over, source, order, key)
        self._parts: Generator[ArrayOrder, None, None] | None = None
        self._epoch = self._epoch_length = 0
        self._read = self._unused = 0  # the samples of this pass so far, and those left of them
        self._waiting: list[Table] = []  # the start of an unfinished batch

    def ahead(self, cursor: Cursor, epoch: Array | int, begun: Array) -> Array | int:
        while (held := sum(map(len, self._waiting)) + self._unused) < self._k:
            if self._unused:
                self._waiting.append(self._pick(self._unused))
            if self._parts is None and self._epoch >= epoch and begun:
                return 0
            self._read_on()
        return min(held, self._capacity // self._least * self._least) // self._k

    def take(self, cursor: Cursor, batches: Array | int) -> tuple[Slab, Cursor]:
        picked = self._pick(int(batches) * self._k - sum(map(len, self._waiting)))
        tables, self._waiting = [*self._waiting, picked], []
        slab = self._order.rows.slab_of(tables, self._capacity)
        return slab, Cursor(np.int32(self._epoch), np.int64(self._read - self._unused))

    def unseen(self, cursor: Cursor) -> Array:
        rows = sum(map(len, self._waiting)) if self._epoch else LONGEST_EPOCH
        return np.int64(rows if cursor.epoch == 0 and self._visits_all else 0)

    def passes(self, cursor: Cursor) -> Array:
        # Until a pass has ended its length is unknown, and it counts as whole.
        used = self._read - self._unused
        part = used / self._epoch_length if self._epoch_length else float(used > 0)
        return np.float32(self.weighings + self._epoch + part)

    def seek(self, cursor: Cursor) -> None:
        """By reading, which also brings back the rows that were left over from the last batch."""
        self._epoch = int(cursor.epoch)
        while self._read < cursor.position:
            self._read_on()
            if self._epoch > cursor.epoch:
                raise ValueError("`resume` holds a run on a longer Stream than this one.")
        self._unused = self._read - int(cursor.position)

    def rest(self, cursor: Cursor) -> Cursor:
        return cursor if self._parts or self._waiting else Cursor(np.int32(self._epoch))

    def close(self) -> None:
        if self._parts:
            self._parts.close()

    def _pick(self, samples: int) -> Table:
        position, self._unused = self._order.length - self._unused, self._unused - samples
        return self._order.table(self._epoch, position, samples)

    def _read_on(self) -> None:
        self._parts, self._unused = self._parts or self._open(), 0
        if (part := next(self._parts, None)) is None:
            if not self._read:
                raise ValueError("The data has no rows that count.")
            self._parts, self._epoch = None, self._epoch + 1
            self._epoch_length, self._read = self._read, 0
        elif part.mean_weight is not None and self.mean_weight is None:
            # A pass is spent on the mean weight, which sets the scale of every step.
            others = ((other.length, other.mean_weight) for other in self._parts)
            lengths, means = np.transpose([(part.length, part.mean_weight), *others])
            mean = lengths @ means / max(lengths.sum(), 1)
            self.mean_weight, self.weighings = mean.astype(part.mean_weight.dtype), 1
            self._parts = None
        else:
            self._order, self._unused = part, int(part.length)
            self._read += self._unused
