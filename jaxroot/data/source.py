"""What every kind of data offers."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import Driver, in_float64, on_host
from jaxroot.core.devices import on_cpu, total_of
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.slab import Batch, Kernel, Slab, map_over, power_of_two, sum_over
from jaxroot.data.tables.table import Table

T = TypeVar("T")

_BLOCK_NUMBERS = 2**18  # in what one call gives for a run of rows


class Source:
    """Rows that can be read in slabs, and summed over. A subclass gives `parts` or `subtotals`.

    A source for the traced driver is a pytree.
    """

    driver = Driver.HOST
    has_changed = False  # whether two passes have given different values

    def allow_changes(self) -> None:
        """Let the values differ from pass to pass, as in a stream that augments its rows."""

    @property
    def rows(self) -> int | None:
        """The number of rows, if they are all at hand. If not, each pass reads them afresh."""
        return None

    def parts(self) -> Iterator["Rows"]:
        """One pass, in order, as parts that each fit in memory. None, if no row is stored."""
        return iter(())

    def slabs(self) -> Iterator[Slab]:
        """One pass, in order."""
        for part in self.parts():
            yield from part.slabs()

    def total(self, kernel: Kernel[T], *args: PyTree, width: int = 1) -> T:
        """The sum of `kernel(batch, *args)`, which holds `width` numbers for each row."""
        return total_of(self.subtotals(kernel, args, width))

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        """The terms of `total`. A device may still be at work on one when it is yielded."""
        for slab in self.slabs():
            yield sum_over(slab, *args, kernel=kernel, width=width)

    def each_row(self, function: Callable[[Batch], T], width: int) -> Iterator[tuple[slice, T]]:
        """`function(batch)` for all the rows in order, a block at a time, with their places.

        `function` is a pytree, and gives an entry for each row.
        """
        for places, own, found in self.blocks(function, width):
            yield places, jax.tree.map(operator.itemgetter(own), on_host(found))

    def blocks(
        self, function: Callable[[Batch], T], width: int
    ) -> Iterator[tuple[slice, slice, T]]:
        """The same, padded and left on the device. The second slice picks the rows that count."""
        for slab, places in self.placed_slabs():
            (first, last), rows = map(int, slab.bounds), slab.rows
            if self.driver is Driver.HOST:
                rows = min(rows, max(power_of_two(_BLOCK_NUMBERS // width), slab.chunk_rows(width)))
            for start in range(first, last, rows):
                begin, stop = min(start, slab.rows - rows), min(start + rows, last)
                found = map_over(slab, function, np.int32(begin), rows=rows, width=width)
                shift = places.start - first
                yield slice(start + shift, stop + shift), slice(start - begin, stop - begin), found

    def placed_slabs(self) -> Iterator[tuple[Slab, slice]]:
        """Each slab, and where the rows that count in it lie among all the rows."""
        start = 0
        for slab in self.slabs():
            first, last = slab.bounds
            yield slab, slice(start, start := start + int(last - first))

    def thinned(self, stride: int) -> "Source":
        """One row in every `stride`, so that sorted data is no harm. `rows` must be known."""
        (whole,) = self.parts()
        return whole.subset(one_in(stride, whole.rows))

    def map(self, function: Callable[[Table], Table]) -> "Source":
        """The rows that `function` makes of each part, stored and shared out as these are."""
        return _Mapped(self, function)

    def restricted(self, kept: np.ndarray) -> "Source":
        """Only the `kept` rows. An accelerator gives the others no weight, and so copies none."""

        def of_table(table: Table) -> Table:
            if on_cpu():
                return table[np.flatnonzero(kept)]
            return replace(table, count=kept if table.count is None else kept * table.count)

        return self.map(of_table)

    @property
    def is_numpy(self) -> bool:
        """Whether the `table` of a part is on the host."""
        return True

    @functools.cached_property
    def memory(self) -> dict[Hashable, Any]:
        """What equations have worked out from these rows, and can use again."""
        return {}

    def for_host(self) -> "Source":
        """The same rows for the host driver, if they are concrete and it can read them."""
        return self

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        """One pass as NumPy's and SciPy's arrays, if the CPU is to do the sums.

        Rows that kernels need not copy on each pass are only given `below` so many numbers.
        """
        return None


class Rows(Source):
    """Rows in memory, of which any can be picked."""

    @property
    def table(self) -> Table:
        """The rows where they lie: on the host, or on a device."""
        raise NotImplementedError

    @property
    def rows(self) -> int:
        return len(self.table)

    @property
    def count(self) -> Array | None:
        return self.table.count

    @property
    def sampling(self) -> Array | None:
        return self.table.sampling

    def parts(self) -> Iterator["Rows"]:
        yield self

    def map(self, function: Callable[[Table], Table]) -> "Rows":
        raise NotImplementedError

    def subset(self, index: Array) -> "Rows":
        raise NotImplementedError

    def capacity(self, least: int) -> int:
        """The rows that `take` should have room for, to suit work on `least` of them at a time."""
        raise NotImplementedError

    def take(self, index: Array, count: Array | None, used: Array, capacity: int) -> Slab:
        """The first `used` of the rows at `index`, with `count` for their frequencies."""
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain(Source):
    """Sources that store no rows, one after another."""

    sources: list[Source]

    @property
    def driver(self) -> Driver:  # type: ignore[override]
        return self.sources[0].driver

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        found = [source.tables(below) for source in self.sources]
        return itertools.chain.from_iterable(found) if all(found) else None  # type: ignore[arg-type]

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        for source in self.sources:
            yield from source.subtotals(kernel, args, width)


class _Mapped(Source):
    def __init__(self, source: Source, function: Callable[[Table], Table]) -> None:
        self._source, self._function = source, function

    def parts(self) -> Iterator[Rows]:
        return (part.map(self._function) for part in self._source.parts())

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        return (part.table for part in self.parts()) if on_cpu() else None


def fold_with(
    source: Source, step: PyTree, column: Array, shapes: PyTree, width: int
) -> list[Array]:
    """Totals, where the rows lie, by `step(totals, batch, the batch's part of column)`.

    The batch's `index` is among all the rows.
    """

    def of_slab(slab: Slab, places: slice) -> list[Array]:
        own = xp.pad(column[places], (slab.bounds[0], slab.rows - slab.bounds[1]))
        shift = np.int32(places.start - slab.bounds[0])
        return _fold_slab(slab, step, own, shift, shapes=shapes, width=width)

    return in_float64(total_of(of_slab(*placed) for placed in source.placed_slabs()))


@compiled
def _fold_slab(
    slab: Slab, step: PyTree, column: Array, shift: Array, *, shapes: PyTree, width: int
) -> PyTree:
    def add(totals: list[Array], batch: Batch) -> list[Array]:
        return step(totals, batch._replace(index=batch.index + shift), column[batch.index])

    zeros = [jnp.zeros(shape, slab.dtype) for shape in shapes]
    return slab.fold(add, zeros, slab.chunk_rows(width, shapes[0][-1]))


def one_in(stride: int, rows: int) -> Array:
    """The offset varies, so that a period in the data cannot fall in step with the stride."""
    index = np.arange(rows // stride)
    return index * stride + (index.astype(np.uint32) * np.uint32(2654435761) >> 8) % stride
