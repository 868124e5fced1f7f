"""Rows in memory: on the host, cut into slabs of one size; or on a device, in one piece."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core import devices
from jaxroot.core.arrays import Array, DType, PyTree, xp
from jaxroot.core.control import Driver, add_up
from jaxroot.core.devices import on_cpu
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import compiled
from jaxroot.data import slab as sizes
from jaxroot.data.cpu import in_parallel, shares, sum_in_numpy
from jaxroot.data.flat import Flat, can_view
from jaxroot.data.slab import Halved, Kernel, Leaf, Slab, power_of_two, sum_over
from jaxroot.data.source import Rows, Source
from jaxroot.data.sparse import Room, Sparse, round_up
from jaxroot.data.tables.table import Table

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
        self.arrays, self.dtype, self._room = table, dtype, room or Room()
        self.count, self.sampling = table.count, table.sampling
        self._size = slab_rows(table)
        if not on_cpu():  # there padding costs as much as rows do
            least = min(power_of_two(_LEAST_SLAB // max(table.row_size, 1)), _REACH)
            self._size = min(self._size, max(2 * power_of_two(len(table) - 1), least))
            self._spare = devices.device_room()
        # For each of the arrays, its part of each slab, by number.
        self._kept: list[dict[int, Leaf]] = [{} for _ in _arrays_of(table)]

    @classmethod
    def joined(cls, tables: list[Table], dtype: DType, room: Room, capacity: int = 0) -> "Arrays":
        """A copy of `tables` end to end. Dense rows go straight into the memory of one slab."""
        rows, flats = sum(map(len, tables)), {}
        size = capacity or slab_rows(tables[0])

        def join(place: int, *parts: Array) -> Array:
            if scipy.sparse.issparse(parts[0]):
                return scipy.sparse.vstack(parts, format="csr") if parts[1:] else parts[0].copy()
            flats[place] = flat = _packed(parts, max(size, rows))
            return flat.array[:rows]

        whole = cls(_numbered_map(join, *tables), dtype, room)
        whole._size = capacity or whole._size
        for place, flat in flats.items():
            if flat.shape[0] == whole._size and on_cpu():
                whole._kept[place][0] = _padded(flat, rows, whole._padding, whole._filler)
        return whole

    @property
    def rows(self) -> int:
        return len(self.arrays)

    @property
    def table(self) -> Table:
        return self.arrays

    def map(self, function: Callable[[Table], Table]) -> "Arrays":
        """Any array that `function` leaves as it is keeps its place on the device."""
        new = Arrays(function(self.arrays), self.dtype, self._room)
        if new.rows == self.rows and not on_cpu():  # where a slab need not fit in a cache
            new._size = self._size
        if (new._size, new._padding, new._filler) == (self._size, self._padding, self._filler):
            kept = dict(zip(map(id, _arrays_of(self.arrays)), self._kept, strict=True))
            new._kept = [kept.get(id(array), {}) for array in _arrays_of(new.arrays)]
        return new

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        largest = max(self.arrays.leaves, key=lambda leaf: leaf.size)
        is_ready = not scipy.sparse.issparse(largest) and self._keeps(largest)
        return (
            iter([self.arrays]) if on_cpu() and not (is_ready and largest.size >= below) else None
        )

    def slabs(self) -> Iterator[Slab]:
        return self._slabs(range(self.rows))

    def total(self, kernel: Kernel[T], *args: PyTree, width: int = 1) -> T:
        found = sum_in_numpy(self.arrays, self.dtype, kernel, args, width) if on_cpu() else None
        return super().total(kernel, *args, width=width) if found is None else found

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        def sums(run: range) -> Iterator[T]:
            return (sum_over(s, *args, kernel=kernel, width=width) for s in self._slabs(run))

        runs = shares(self.rows, max(width, self.arrays.row_size, sizes.LEAST_ROW))
        if len(runs) == 1 or not on_cpu():
            return sums(range(self.rows))
        if any(map(scipy.sparse.issparse, self.arrays.leaves)):
            list(self.slabs())  # in order, so that they get the same room on every run
        return iter(in_parallel(lambda run: add_up(sums(run)), runs))

    def subset(self, index: Array) -> "Arrays":
        return Arrays(self.arrays[index], self.dtype, self._room)

    def copy(self) -> "Arrays":
        return Arrays(self.arrays.copy(), self.dtype, self._room)

    def capacity(self, least: int) -> int:
        if not on_cpu():
            return max(min(self._size, _TAKEN), least)
        # Very wide sparse rows have long slabs, which are padded, and need hold only an epoch.
        usual = power_of_two(sizes.CPU_SLAB // max(self.arrays.row_size, sizes.LEAST_ROW))
        return max(min(slab_rows(self.arrays), 2 * power_of_two(self.rows - 1)), usual, least)

    def picked(self, index: Array, count: Array) -> Table:
        return replace(replace(self.arrays, count=None)[index], count=count)

    def take(self, index: Array, count: Array, used: Array, capacity: int) -> Slab:
        if not on_cpu() or any(map(scipy.sparse.issparse, self.arrays.leaves)):
            return self.slab_of([self.picked(index, count)], capacity)
        reach = min(capacity, _REACH)
        first, table = int(index[0]), replace(self.arrays, count=None)
        is_run = first + capacity <= self.rows and index[-1] - first == len(index) - 1
        is_run = is_run and bool(np.all(np.diff(index) == 1))
        index = np.pad(index, (0, min(reach, capacity - len(index))), "edge")

        def picked_from(array: Array) -> Flat:
            if is_run and can_view(array, capacity):  # rows in their own order need no copy
                return Flat.view(array, first, capacity)
            flat = _room_for(array, capacity)
            # A core waits on memory for each row, so several gather faster than one.
            in_parallel(
                lambda run: flat.write_taken(run.start, array, index[run.start : run.stop]),
                shares(len(index), array[0].size),
            )
            return flat

        picked = table.map(picked_from)
        if count is not None:
            count = _packed([np.pad(count, (0, len(index) - len(count)), "edge")], capacity)
        span = np.array([0, used], np.int32)
        return Slab(picked.leaves, count, picked.sampling, capacity, self.dtype, span, reach)

    def slab_of(self, tables: list[Table], capacity: int) -> Slab:
        """Rows like these, as one slab."""
        return next(Arrays.joined(tables, self.dtype, self._room, capacity).slabs())

    def _slabs(self, run: range) -> Iterator[Slab]:
        size = self._size
        for number in range(run.start // size, -(-run.stop // size)):
            # The last slab overlaps the one before, so that it too can be a view.
            start = max(min(number * size, self.rows - size), 0)
            span = np.clip([run.start, run.stop], number * size, (number + 1) * size) - start
            table = _numbered_map(functools.partial(self._leaf, number, start), self.arrays)
            reach = self._padding if on_cpu() else None
            arrays = table.leaves, table.count, table.sampling
            yield Slab(*arrays, size, self.dtype, span.astype(np.int32), reach)

    def _leaf(self, number: int, start: int, place: int, array: Array) -> Leaf:
        if (leaf := self._kept[place].get(number)) is not None:
            return leaf
        size, used = self._size, min(self._size, self.rows)
        if scipy.sparse.issparse(array):
            part = Table([array], None, None)[start : start + size].leaves[0]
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
            leaf = _packed([array[start : start + size]], size)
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
        if scipy.sparse.issparse(array) or not on_cpu():
            return True
        return array.size <= _KEPT or can_view(array, self._size)

    @functools.cached_property
    def _padding(self) -> int:
        """A chunk of sparse rows costs O(d) as well, which enough rows make up for."""
        columns = sum(x.shape[1] for x in self.arrays.leaves if scipy.sparse.issparse(x))
        return min(self._size, max(_REACH, power_of_two(columns))) if on_cpu() else self._size

    @functools.cached_property
    def _filler(self) -> int:
        return self.arrays.shortest_row()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Whole(Rows):
    """Rows that are traced, or that are already on an accelerator."""

    slab: Slab
    driver: Driver = static(Driver.TRACED)

    @classmethod
    def of(cls, table: Table, dtype: DType, driver: Driver) -> "Whole":
        def place(leaf: Array) -> Leaf:
            if isinstance(leaf, jax.Array):
                return leaf
            return jax.device_put(Sparse.of(leaf) if scipy.sparse.issparse(leaf) else leaf)

        placed = table.map(place)
        return cls(Slab(placed.leaves, placed.count, placed.sampling, len(table), dtype), driver)

    @property
    def rows(self) -> int:
        return self.slab.rows

    @property
    def count(self) -> Array:  # type: ignore[override]
        return self.slab.count

    @property
    def sampling(self) -> Array:  # type: ignore[override]
        return self.slab.sampling

    @property
    def table(self) -> Table:
        return Table(self.slab.leaves, self.count, self.sampling)

    @property
    def is_numpy(self) -> bool:
        return False

    def map(self, function: Callable[[Table], Table]) -> "Whole":
        new = Whole.of(function(self.table), self.slab.dtype, self.driver)
        if vars(self).get("_in_slabs"):
            vars(new)["_in_slabs"] = self._in_slabs.map(lambda _: new.table)  # type: ignore[union-attr]
        return new

    def slabs(self) -> Iterator[Slab]:
        return self._in_slabs.slabs() if self._in_slabs else iter([self.slab])

    @functools.cached_property
    def _in_slabs(self) -> Arrays | None:
        """An accelerator copies rows far sooner than it compiles a kernel for their number."""
        is_dense = self.slab.leaves and not any(isinstance(x, Sparse) for x in self.slab.leaves)
        is_cut = is_dense and self.driver is Driver.HOST and not on_cpu()
        return Arrays(self.table, self.slab.dtype) if is_cut else None

    @functools.cached_property
    def padded(self) -> "Whole | None":
        """With rows of no weight, for a program on all the rows that is to serve other numbers."""
        if not self._in_slabs:
            return None
        count = np.ones((), self.slab.dtype) if self.count is None else self.count
        return replace(self, slab=_weightless_rest(self.slab, count, size=round_up(self.rows)))

    def with_first(self, leaves: list[Array]) -> "Whole":
        """With the start of each of these in place of its own leaves."""
        leaves = [_cut(leaf, np.int32(0), size=self.rows) for leaf in leaves]
        return replace(self, slab=replace(self.slab, leaves=leaves))

    def subset(self, index: Array) -> "Whole":
        return replace(self, slab=_gathered(self.slab, index))

    def capacity(self, least: int) -> int:
        if self.driver is Driver.TRACED:
            return least
        return max(power_of_two(sizes.CPU_SLAB // self.slab.row_size(1)), least)

    def take(self, index: Array, count: Array, used: Array, capacity: int) -> Slab:
        index, count = jax.tree.map(lambda x: xp.pad(x, (0, capacity - len(x))), (index, count))
        slab = _gathered(replace(self.slab, count=None), index)
        return replace(slab, count=count, span=xp.array([0, used], np.int32))

    def for_host(self) -> Rows:
        if not self.slab.leaves or not on_cpu():
            return replace(self, driver=Driver.HOST)
        return Arrays(self.to_table(), self.slab.dtype)

    def to_table(self) -> Table:
        leaves = [x.to_scipy() if isinstance(x, Sparse) else x for x in self.slab.leaves]
        return Table(leaves, self.count, self.sampling).on_host()


def place(table: Table, dtype: DType, driver: Driver) -> Rows:
    """Rows that are on an accelerator stay there, if the rest has room to join them."""
    on_accelerator = not on_cpu() and any(isinstance(x, jax.Array) for x in table.leaves)
    if driver is Driver.TRACED or (on_accelerator and _host_bytes(table) <= devices.device_room()):
        return Whole.of(table, dtype, driver)
    return Arrays(table.on_host(), dtype)


def in_one_piece(source: Source, copies: int = _COPIES) -> Source:
    """For work on all the rows at once, which an accelerator can do if it has the room."""
    if isinstance(source, Arrays) and fits_in_one_piece(source.table, copies):
        return Whole.of(source.table, source.dtype, Driver.HOST)
    return source


def fits_in_one_piece(table: Table, copies: int = _COPIES) -> bool:
    if on_cpu() or any(map(scipy.sparse.issparse, table.leaves)):
        return False
    return copies * _host_bytes(table) <= devices.device_room()


def _host_bytes(table: Table) -> int:
    """With 4 for the column of each sparse entry."""
    leaves = (leaf for leaf in table.leaves if not isinstance(leaf, jax.Array))
    return sum(x.size * (x.dtype.itemsize + 4 * scipy.sparse.issparse(x)) for x in leaves)


def table_of(rows: Rows) -> Table:
    return rows.arrays if isinstance(rows, Arrays) else rows.to_table()  # type: ignore[attr-defined]


def slab_rows(table: Table) -> int:
    """A power of two. Each slab costs O(d) as well, which enough sparse entries make up for."""
    budget = sizes.CPU_SLAB if on_cpu() else sizes.ACCELERATOR_SLAB
    budget = max(budget, 4 * sum(x.shape[1] for x in table.leaves if scipy.sparse.issparse(x)))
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


def _arrays_of(table: Table) -> list[Array]:
    return jax.tree.leaves((table.leaves, table.count, table.sampling))


def _numbered_map(function: PyTree, *tables: Table) -> Table:
    """`Table.map`, which also tells `function` which of the arrays it has."""
    places = iter(range(len(tables[0].leaves) + 2))
    return tables[0].map(lambda *arrays: function(next(places), *arrays), *tables[1:])


def _room_for(array: Array, rows: int) -> Flat:
    return Flat.empty((rows, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))


def _packed(parts: PyTree, rows: int) -> Flat:
    flat, start = _room_for(parts[0], rows), 0
    for part in parts:
        flat.write(start, part)
        start += len(part)
    return flat


def _padded(flat: Flat, used: int, padding: int, filler: int) -> Flat:
    if used < flat.shape[0]:
        flat.array[used : used + padding] = flat.array[filler].copy()
    return flat
