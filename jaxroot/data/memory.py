"""Rows in memory: on the host, cut into slabs of one size; or on a device, in one piece."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core import devices
from jaxroot.core.arrays import Array, DType, PyTree, xp
from jaxroot.core.control import Driver, add_up
from jaxroot.core.devices import on_cpu
from jaxroot.core.tracing.programs import compiled
from jaxroot.data import slab as sizes
from jaxroot.data.cpu import in_parallel, shares, sum_in_numpy
from jaxroot.data.flat import Flat, can_view
from jaxroot.data.slab import Halved, Kernel, Leaf, Slab, power_of_two, sum_over
from jaxroot.data.source import Rows, Source
from jaxroot.data.sparse import Room, Sparse, is_sparse, round_up
from jaxroot.data.tables.table import Table, rows_of

T = TypeVar("T")

# A dense array that cannot be read in place is copied once if it has at most this many numbers.
_KEPT = 2**22
_REACH = 2**12  # the most rows in a chunk, and so the padding that is written
_LEAST_SLAB = 2**17  # numbers, on an accelerator
_COPIES = 12  # of the rows, that such work as summing over risk sets may hold at once
_TAKEN = 2**16  # rows that an accelerator is sent at a time, in a new order


class Arrays(Rows):
    """NumPy and SciPy arrays. Kernels depend on the width of their rows, and not on how many."""

    def __init__(self, table: Table, dtype: DType, room: Room | None = None) -> None:
        self._table, self.dtype, self._room = table, dtype, room or Room()
        self._size = slab_rows(table)
        if not on_cpu():  # there padding costs as much as rows do
            least = min(power_of_two(_LEAST_SLAB // max(table.row_size, 1)), _REACH)
            self._size = min(self._size, max(2 * power_of_two(len(table) - 1), least))
            self._spare = devices.device_room()
        # For each of the arrays, its part of each slab, by number.
        self._kept: list[dict[int, Leaf]] = [{} for _ in jax.tree.leaves(table.arrays)]

    @classmethod
    def joined(cls, tables: list[Table], dtype: DType, room: Room, capacity: int = 0) -> "Arrays":
        """A copy of `tables` end to end. Dense rows go straight into the memory of one slab."""
        rows, flats = sum(map(len, tables)), {}
        size = capacity or slab_rows(tables[0])

        def join(place: int, *parts: Array) -> Array:
            if is_sparse(parts[0]):
                return scipy.sparse.vstack(parts, format="csr") if parts[1:] else parts[0].copy()
            flats[place] = flat = Flat.of(parts, max(size, rows))
            return flat.array[:rows]

        whole = cls(_numbered_map(join, *tables), dtype, room)
        whole._size = capacity or whole._size
        for place, flat in flats.items():
            if flat.shape[0] == whole._size and on_cpu():
                whole._kept[place][0] = _padded(flat, rows, whole._padding, whole._filler)
        return whole

    @property
    def table(self) -> Table:
        return self._table

    def map(self, function: Callable[[Table], Table]) -> "Arrays":
        """Any array that `function` leaves as it is keeps its place on the device."""
        new = Arrays(function(self.table), self.dtype, self._room)
        if new.rows == self.rows and not on_cpu():  # where a slab need not fit in a cache
            new._size = self._size
        if (new._size, new._padding, new._filler) == (self._size, self._padding, self._filler):
            kept = dict(zip(map(id, jax.tree.leaves(self.table.arrays)), self._kept, strict=True))
            new._kept = [kept.get(id(array), {}) for array in jax.tree.leaves(new.table.arrays)]
        return new

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        largest = max(self.table.leaves, key=lambda leaf: leaf.size)
        is_ready = not is_sparse(largest) and self._keeps(largest)
        return iter([self.table]) if on_cpu() and not (is_ready and largest.size >= below) else None

    def slabs(self) -> Iterator[Slab]:
        return self._slabs(range(self.rows))

    def total(self, kernel: Kernel[T], *args: PyTree, width: int = 1) -> T:
        found = sum_in_numpy(self.table, self.dtype, kernel, args, width) if on_cpu() else None
        return super().total(kernel, *args, width=width) if found is None else found

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        def sums(run: range) -> Iterator[T]:
            return (sum_over(s, *args, kernel=kernel, width=width) for s in self._slabs(run))

        runs = shares(self.rows, max(width, self.table.row_size, sizes.LEAST_ROW))
        if len(runs) == 1 or not on_cpu():
            return sums(range(self.rows))
        if any(map(is_sparse, self.table.leaves)):
            list(self.slabs())  # in order, so that they get the same room on every run
        return iter(in_parallel(lambda run: add_up(sums(run)), runs))

    def subset(self, index: Array) -> "Arrays":
        return Arrays(self.table[index], self.dtype, self._room)

    def copy(self) -> "Arrays":
        return Arrays(self.table.copy(), self.dtype, self._room)

    def capacity(self, least: int) -> int:
        if not on_cpu():
            return max(min(self._size, _TAKEN), least)
        # Very wide sparse rows have long slabs, which are padded, and need hold only an epoch.
        usual = power_of_two(sizes.CPU_SLAB // max(self.table.row_size, sizes.LEAST_ROW))
        return max(min(slab_rows(self.table), 2 * power_of_two(self.rows - 1)), usual, least)

    def picked(self, index: Array, count: Array | None) -> Table:
        return replace(replace(self.table, count=None)[index], count=count)

    def take(self, index: Array, count: Array | None, used: Array, capacity: int) -> Slab:
        if not on_cpu() or any(map(is_sparse, self.table.leaves)):
            return self.slab_of([self.picked(index, count)], capacity)
        reach = min(capacity, _REACH)
        first, table = int(index[0]), replace(self.table, count=None)
        may_be_run = first + capacity <= self.rows and index[-1] - first == len(index) - 1
        is_run = may_be_run and np.all(np.diff(index) == 1)
        index = np.pad(index, (0, min(reach, capacity - len(index))), "edge")

        def picked_from(array: Array) -> Flat:
            if is_run and can_view(array, capacity):  # rows in their own order need no copy
                return Flat.view(array, first, capacity)
            flat = Flat.empty(array, capacity)
            # A core waits on memory for each row, so several gather faster than one.
            in_parallel(
                lambda run: flat.write_taken(run.start, array, index[run.start : run.stop]),
                shares(len(index), array[0].size),
            )
            return flat

        picked, counts = table.map(picked_from), None
        if count is not None:
            counts = Flat.of([np.pad(count, (0, len(index) - len(count)), "edge")], capacity)
        span = np.array([0, used], np.int32)
        return Slab(picked.leaves, counts, picked.sampling, capacity, self.dtype, span, reach)

    def slab_of(self, tables: list[Table], capacity: int) -> Slab:
        """Rows like these, as one slab."""
        return next(Arrays.joined(tables, self.dtype, self._room, capacity).slabs())

    def _slabs(self, run: range) -> Iterator[Slab]:
        size = self._size
        for number in range(run.start // size, -(-run.stop // size)):
            # The last slab overlaps the one before, so that it too can be a view.
            start = max(min(number * size, self.rows - size), 0)
            span = np.clip([run.start, run.stop], number * size, (number + 1) * size) - start
            table = _numbered_map(functools.partial(self._leaf, number, start), self.table)
            reach = self._padding if on_cpu() else None
            arrays = table.leaves, table.count, table.sampling
            yield Slab(*arrays, size, self.dtype, span.astype(np.int32), reach)

    def _leaf(self, number: int, start: int, place: int, array: Array) -> Leaf:
        if (leaf := self._kept[place].get(number)) is not None:
            return leaf
        size, used = self._size, min(self._size, self.rows)
        if is_sparse(array):
            part = rows_of(array, slice(start, start + size))
            if padding := min(self._padding, size - used):
                part = scipy.sparse.vstack([part, array[np.full(padding, self._filler)]], "csr")
            leaf = Sparse.of(part, size, self._room.grant(place, part))
        elif isinstance(array, jax.Array):
            leaf = array if size == self.rows else _cut(array, np.int32(start), size=size)
        elif not on_cpu():
            leaf = array[start : start + size]
            leaf = leaf if used == size else array[np.r_[:used, np.full(size - used, self._filler)]]
            leaf = Halved.if_exact(leaf)
        elif can_view(array, size):
            leaf = Flat.view(array, start, size)
        else:
            leaf = Flat.of([array[start : start + size]], size)
            leaf = _padded(leaf, used, self._padding, self._filler)
        if not on_cpu():
            # What the card has no room for is sent on each pass, while it works on the slab before.
            leaf = jax.device_put(leaf)
            self._spare -= (size := sum(x.nbytes for x in jax.tree.leaves(leaf)))
            if self._spare < 0:
                self._spare += size
                return leaf
        if self._keeps(array):
            self._kept[place][number] = leaf
        return leaf

    def _keeps(self, array: Array) -> bool:
        if is_sparse(array) or not on_cpu():
            return True
        return array.size <= _KEPT or can_view(array, self._size)

    @functools.cached_property
    def _padding(self) -> int:
        """A chunk of sparse rows costs O(d) as well, which enough rows make up for."""
        columns = sum(x.shape[1] for x in self.table.leaves if is_sparse(x))
        return min(self._size, max(_REACH, power_of_two(columns))) if on_cpu() else self._size

    @functools.cached_property
    def _filler(self) -> int:
        return self.table.shortest_row()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Whole(Rows):
    """All the rows as one slab, for a traced program."""

    slab: Slab

    driver = Driver.TRACED
    is_numpy = False

    @classmethod
    def of(cls, table: Table, dtype: DType) -> Self:
        def place(leaf: Array) -> Leaf:
            if isinstance(leaf, jax.Array):
                return leaf
            return jax.device_put(Sparse.of(leaf) if is_sparse(leaf) else leaf)

        placed = table.map(place)
        return cls(Slab(placed.leaves, placed.count, placed.sampling, len(table), dtype))

    @property
    def table(self) -> Table:
        return Table(*self.slab.arrays)

    @property
    def rows(self) -> int:
        return self.slab.rows

    def map(self, function: Callable[[Table], Table]) -> Self:
        return self.of(function(self.table), self.slab.dtype)

    def slabs(self) -> Iterator[Slab]:
        yield self.slab

    def subset(self, index: Array) -> Self:
        return replace(self, slab=_gathered(self.slab, index))

    def capacity(self, least: int) -> int:
        return least

    def take(self, index: Array, count: Array | None, used: Array, capacity: int) -> Slab:
        index, count = jax.tree.map(lambda x: xp.pad(x, (0, capacity - len(x))), (index, count))
        slab = _gathered(replace(self.slab, count=None), index)
        return replace(slab, count=count, span=xp.array([0, used], np.int32))

    def for_host(self) -> Rows:
        if not self.slab.leaves or not on_cpu():
            return Resident(self.slab)
        return Arrays(self.table.on_host(), self.slab.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Resident(Whole):
    """Rows that stay on an accelerator, while the host drives the passes over them."""

    driver = Driver.HOST

    def map(self, function: Callable[[Table], Table]) -> Self:
        new = super().map(function)
        if slabs := vars(self).get("_in_slabs"):
            vars(new)["_in_slabs"] = slabs.map(lambda _: new.table)
        return new

    def slabs(self) -> Iterator[Slab]:
        return self._in_slabs.slabs() if self._in_slabs else super().slabs()

    @functools.cached_property
    def _in_slabs(self) -> Arrays | None:
        """An accelerator copies rows far sooner than it compiles a kernel for their number."""
        is_dense = self.slab.leaves and not any(isinstance(x, Sparse) for x in self.slab.leaves)
        return Arrays(self.table, self.slab.dtype) if is_dense and not on_cpu() else None

    @functools.cached_property
    def padded(self) -> "Resident | None":
        """With rows of no weight, for a program on all the rows that is to serve other numbers."""
        if not self._in_slabs:
            return None
        count = np.ones((), self.slab.dtype) if self.count is None else self.count
        return Resident(_weightless_rest(self.slab, count, size=round_up(self.rows)))

    def with_first(self, leaves: list[Array]) -> "Resident":
        """With the start of each of these in place of its own leaves."""
        leaves = [_cut(leaf, np.int32(0), size=self.rows) for leaf in leaves]
        return Resident(replace(self.slab, leaves=leaves))

    def capacity(self, least: int) -> int:
        return max(power_of_two(sizes.CPU_SLAB // self.slab.row_size(1)), least)


WHOLE = {kind.driver: kind for kind in (Whole, Resident)}


def place(table: Table, dtype: DType, driver: Driver) -> Rows:
    """Rows that are on an accelerator stay there, if the rest has room to join them."""
    on_accelerator = not on_cpu() and any(isinstance(x, jax.Array) for x in table.leaves)
    if driver is Driver.TRACED or (on_accelerator and _host_bytes(table) <= devices.device_room()):
        return WHOLE[driver].of(table, dtype)
    return Arrays(table.on_host(), dtype)


def in_one_piece(source: Source, copies: int = _COPIES) -> Source:
    """For work on all the rows at once, which an accelerator can do if it has the room."""
    if isinstance(source, Arrays) and fits_in_one_piece(source.table, copies):
        return Resident.of(source.table, source.dtype)
    return source


def fits_in_one_piece(table: Table, copies: int = _COPIES) -> bool:
    if on_cpu() or any(map(is_sparse, table.leaves)):
        return False
    return copies * _host_bytes(table) <= devices.device_room()


def _host_bytes(table: Table) -> int:
    """With 4 for the column of each sparse entry."""
    leaves = (leaf for leaf in table.leaves if not isinstance(leaf, jax.Array))
    return sum(x.size * (x.dtype.itemsize + 4 * is_sparse(x)) for x in leaves)


def slab_rows(table: Table) -> int:
    """A power of two. Each slab costs O(d) as well, which enough sparse entries make up for."""
    budget = sizes.CPU_SLAB if on_cpu() else sizes.ACCELERATOR_SLAB
    budget = max(budget, 4 * sum(x.shape[1] for x in table.leaves if is_sparse(x)))
    return power_of_two(budget // max(table.row_size, sizes.LEAST_ROW))


@compiled
def _gathered(slab: Slab, index: Array) -> Slab:
    def take(leaf: Leaf) -> Leaf:
        return leaf.take(index) if isinstance(leaf, Sparse) else jnp.asarray(leaf)[index]

    count, sampling = jax.tree.map(take, (slab.count, slab.sampling))
    return Slab([take(leaf) for leaf in slab.leaves], count, sampling, len(index), slab.dtype)


@compiled
def _weightless_rest(slab: Slab, count: Array, *, size: int) -> Slab:
    count = jnp.pad(jnp.broadcast_to(count, slab.rows), (0, size - slab.rows))
    return replace(_gathered(slab, jnp.minimum(jnp.arange(size), slab.rows - 1)), count=count)


@compiled
def _cut(array: Array, start: Array, *, size: int) -> Array:
    """Any rows beyond the end are copies of the first."""
    if size <= len(array):
        return jax.lax.dynamic_slice_in_dim(array, start, size)
    return jnp.concatenate(
        [array, jnp.broadcast_to(array[0], (size - len(array), *array.shape[1:]))]
    )


def _numbered_map(function: Callable[..., Leaf], *tables: Table) -> Table:
    """`Table.map`, which also tells `function` which of the arrays it has."""
    places = iter(range(len(tables[0].leaves) + 2))
    return tables[0].map(lambda *arrays: function(next(places), *arrays), *tables[1:])


def _padded(flat: Flat, used: int, padding: int, filler: int) -> Flat:
    if used < flat.shape[0]:
        flat.array[used : used + padding] = flat.array[filler].copy()
    return flat
