"""A stochastic method's samples, in slabs of whole batches."""

import functools
import math
from collections.abc import Generator
from dataclasses import dataclass

import jax
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from jaxroot.core.arrays import Array, xp
from jaxroot.data.flat import Flat
from jaxroot.data.memory import Arrays
from jaxroot.data.row_order import ArrayOrder, Cursor, RowOrder, row_order_over, row_orders_over
from jaxroot.data.slab import Slab, on_cpu
from jaxroot.data.tables.table import Table
from jaxroot.equations.problem import Problem
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.stochastic import layers

_LINE = 64  # JAX shares a buffer that starts on a line of so many bytes
# Fewer numbers do not repay a program of their own, and more may be too many to convert at once.
_FEW, _IN_PLACE = 2**20, 2**28
_PICKED = 2**16  # samples in a slab that holds only their places


def samples_for(problem: Problem, method: Stochastic) -> "Samples":
    if (row_order := row_order_over(problem.source, method.order, method.key)) is None:
        return StreamedSamples(problem, method)
    rows, equation = problem.source, problem.equation
    if isinstance(rows, Arrays) and on_cpu() and layers.is_network(equation):
        numbers = sum(leaf.size for leaf in rows.arrays.leaves)
        if layers.suits(equation) and _FEW < numbers <= _IN_PLACE:
            return SamplesInPlace(row_order, method.batch_size)
    return Samples(row_order, method.batch_size)


class Samples:
    """Batches of `k` samples, of data that is all at hand. One may run into the next epoch."""

    weighings = 0  # passes that were spent on the weights

    def __init__(self, row_order: RowOrder, k: int) -> None:
        self.row_order, self.k, self.mean_weight = row_order, k, row_order.mean_weight

    def capacity(self, least: int) -> int:
        return self.row_order.capacity(least)

    def ahead(self, cursor: Cursor, epoch: Array, begun: Array, least: int) -> Array:
        """The whole batches in the next slab. It ends before `epoch`, once the run has `begun`."""
        length, most = self.row_order.length, self.capacity(least) // least * least
        epochs_per_pass = xp.minimum(epoch - cursor.epoch, most // xp.maximum(length, 1) + 2)
        samples = (epochs_per_pass - 1) * length + xp.minimum(length - cursor.position, most)
        return xp.maximum(xp.minimum(samples, most) // self.k, ~begun)

    def take(self, cursor: Cursor, batches: Array, least: int) -> tuple[Slab, Cursor]:
        slab = self.row_order.take(cursor, batches * self.k, self.row_order.capacity(least))
        return slab, cursor.plus(batches * self.k, self.row_order.length)

    def passes(self, cursor: Cursor) -> Array:
        return xp.asarray(
            cursor.epoch + cursor.position / xp.maximum(self.row_order.length, 1), np.float32
        )

    def seek(self, cursor: Cursor) -> None:
        """Get ready to go on from where an earlier run ended."""

    def rest(self, cursor: Cursor) -> Cursor:
        """The same place, in the form that is quickest to `seek`."""
        return cursor

    def close(self) -> None:
        pass


class SamplesInPlace(Samples):
    """The same, where the compiled loop picks each batch from the user's own arrays.

    A network keeps every core busy, so none is free to copy rows ahead of it. The price is a
    program for each shape of the data.
    """

    row_order: ArrayOrder

    def __init__(self, row_order: RowOrder, k: int) -> None:
        super().__init__(row_order, k)
        self._rows: Arrays = row_order.rows  # type: ignore[attr-defined]
        self._leaves = [_whole(leaf) for leaf in self._rows.arrays.leaves]

    def capacity(self, least: int) -> int:
        return max(_PICKED, least)

    def take(self, cursor: Cursor, batches: Array, least: int) -> tuple[Slab, Cursor]:
        samples, size = int(batches) * self.k, self.capacity(least)
        chosen = self.row_order.choose(cursor, samples)
        index, count = jax.tree.map(lambda x: np.pad(x, (0, size - samples), "edge"), chosen)
        leaves = [_Picked(x.values, x.skipped, x.shape, index) for x in self._leaves]
        sampling = None if self._rows.sampling is None else self._rows.sampling[index]
        slab = Slab(list(leaves), count, sampling, size, self._rows.dtype)
        return slab, cursor.plus(samples, self.row_order.length)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Picked(Flat):
    index: Array = None

    def window(self, start: Array, size: int) -> Array:
        width = math.prod(self.shape[1:])
        firsts = self.skipped + lax.dynamic_slice_in_dim(self.index, start, size) * width
        runs = lax.GatherDimensionNumbers((1,), (), (0,))
        rows = lax.gather(self.values, firsts[:, None], runs, (width,), mode="promise_in_bounds")
        return rows.reshape(size, *self.shape[1:])


def _whole(array: np.ndarray) -> Flat:
    """A view from the start of the line on which the array begins, which is on the same page."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype):
        (copy := Flat.empty(array.shape, dtype)).write(0, array)
        return copy
    skipped, size = array.ctypes.data % _LINE // array.itemsize, array.itemsize
    anchor = as_strided(array.reshape(-1), (2,), (-skipped * size,))[1:]
    values = as_strided(anchor, (skipped + array.size,), (size,), writeable=False)
    return Flat(values, np.int32(skipped), array.shape)


class StreamedSamples(Samples):
    """The same for data that is read part by part, which keeps its own place."""

    row_order: ArrayOrder

    def __init__(self, problem: Problem, method: Stochastic) -> None:
        self._open = functools.partial(row_orders_over, problem.source, method.order, method.key)
        self._row_orders: Generator[RowOrder, None, None] | None = None
        self._epoch = self._position = self._length = self._read = self._epoch_length = 0
        self._waiting: list[Table] = []  # the start of an unfinished batch
        self.k, self.mean_weight = method.batch_size, None

    def ahead(self, cursor: Cursor, epoch: Array, begun: Array, least: int) -> Array:
        while (held := sum(map(len, self._waiting)) + self._length - self._position) < self.k:
            if self._position < self._length:
                self._waiting.append(self._pick(self._length - self._position))
            if self._row_orders is None and self._epoch >= epoch and begun:
                return 0
            self._read_on()
        return min(held, self.row_order.capacity(least) // least * least) // self.k

    def take(self, cursor: Cursor, batches: Array, least: int) -> tuple[Slab, Cursor]:
        picked = self._pick(int(batches) * self.k - sum(map(len, self._waiting)))
        tables, self._waiting = [*self._waiting, picked], []
        slab = self.row_order.rows.slab_of(tables, self.row_order.capacity(least))  # type: ignore[attr-defined]
        return slab, Cursor(np.int32(self._epoch), np.int64(self._used))

    def passes(self, cursor: Cursor) -> Array:
        # Until a pass has ended its length is unknown, and it counts as whole.
        part = self._used / self._epoch_length if self._epoch_length else float(self._used > 0)
        return np.float32(self.weighings + self._epoch + part)

    def seek(self, cursor: Cursor) -> None:
        """By reading, which also brings back the rows that were left over from the last batch."""
        self._epoch = int(cursor.epoch)
        while self._read < cursor.position:
            self._read_on()
            if self._epoch > cursor.epoch:
                raise ValueError("`resume` holds a run on a longer Stream than this one.")
        self._position = self._length - (self._read - int(cursor.position))

    def rest(self, cursor: Cursor) -> Cursor:
        is_between = self._row_orders is None and not self._waiting
        return Cursor(np.int32(self._epoch)) if is_between else cursor

    def close(self) -> None:
        if self._row_orders is not None:
            self._row_orders.close()

    @property
    def _used(self) -> int:
        """The samples of this pass that have been picked."""
        return self._read - self._length + self._position

    def _pick(self, samples: int) -> Table:
        chosen = self.row_order.choose(
            Cursor(np.int32(self._epoch), np.int32(self._position)), samples
        )
        self._position += samples
        return self.row_order.rows.picked(*chosen)  # type: ignore[attr-defined]

    def _read_on(self) -> None:
        self._row_orders = self._row_orders or self._open()
        row_order, self._position, self._length = next(self._row_orders, None), 0, 0
        if row_order is None:
            if not self._read:
                raise ValueError("The data has no rows that count.")
            self._row_orders, self._epoch = None, self._epoch + 1
            self._epoch_length, self._read = self._read, 0
        elif row_order.mean_weight is not None and self.mean_weight is None:
            # A pass is spent on the mean weight, which sets the scale of every step.
            sums = [
                (row_order.length, row_order.mean_weight),
                *((w.length, w.mean_weight) for w in self._row_orders),
            ]
            lengths, means = np.transpose(sums)
            self.mean_weight = (lengths @ means / max(lengths.sum(), 1)).astype(
                row_order.mean_weight.dtype
            )
            self._row_orders, self.weighings = None, 1
        else:
            self.row_order, self._length = row_order, int(row_order.length)  # type: ignore[assignment]
            self._read += self._length
