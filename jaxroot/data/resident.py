"""Rows held on one device, visited in chunks inside a compiled loop."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxroot.data import lanes
from jaxroot.data.batch import Batch
from jaxroot.data.borrowed import Borrowed
from jaxroot.data.sparse import Room, Sparse, least_capacities
from jaxroot.data.table import Table, row_dtype
from jaxroot.numerics.control import is_traced, is_tracing

T = TypeVar("T")

# Numbers in a chunk: enough to share among a CPU's cores and stay in cache, or to fill a GPU.
_CPU_CHUNK = 2**20
_LANE_CHUNK = 2**16  # for one core by itself
_ACCELERATOR_CHUNK = 2**27
# Products and scatters add rows one after another, so float32 only keeps its digits over this many.
_BLOCK = 2**10


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Resident:
    leaves: list[Any]  # arrays, `Borrowed` or `Sparse`
    count: Any
    sampling: Any
    length: int = field(metadata={"static": True})
    dtype: Any = field(metadata={"static": True})  # of weights and sums
    stride: int = field(default=1, metadata={"static": True})  # one row in this many is visited
    filled: Any = None  # the rows from this one on are padding
    lane: Any = None  # (k, count): only the k-th of so many equal runs of chunks is visited

    @classmethod
    def of(cls, table: Table, dtype: Any) -> "Resident":
        def place(leaf: Any) -> Any:
            if scipy.sparse.issparse(leaf):
                return jax.device_put(Sparse.of(leaf))
            return Borrowed.of(leaf) if Borrowed.suits(leaf) else _to_device(leaf)

        count, sampling = jax.tree.map(_to_device, (table.count, table.sampling))
        return cls([place(leaf) for leaf in table.leaves], count, sampling, len(table), dtype)

    @classmethod
    def piece(cls, table: Table, filled: int, dtype: Any, room: Room) -> "Resident":
        """One of a series of padded tables, which all get the same type."""
        leaves = [
            Sparse.of(leaf, room.grant(place, least_capacities(leaf)))
            if scipy.sparse.issparse(leaf)
            else leaf
            for place, leaf in enumerate(table.leaves)
        ]
        piece = cls(leaves, table.count, table.sampling, len(table), dtype, 1, np.int32(filled))
        return jax.device_put(piece)

    @property
    def compiled(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self.length // self.stride

    @property
    def real_rows(self) -> int:
        """The number of rows, without any padding at the end."""
        if self.filled is None:
            return self.length
        return self.filled if is_traced(self.filled) else int(self.filled)

    def thinned(self, stride: int) -> "Resident":
        """A subsample that is spread over all the rows, so sorted data is no harm."""
        return replace(self, stride=stride)

    def pieces(self) -> Iterator["Resident"]:
        yield self

    def take(self, index: Array) -> Batch:
        """The rows at `index`."""
        return self._batch(lambda leaf: _take(leaf, index), index)

    def window(self, start: Any, size: int) -> Batch:
        """`size` neighbouring rows of those that are visited."""
        index = start + jnp.arange(size)
        if self.stride > 1:
            # A varying offset, so that a period in the data cannot fall in step with the stride.
            offset = (index.astype(jnp.uint32) * np.uint32(2654435761) >> 8) % self.stride
            return self.take(index * self.stride + offset.astype(index.dtype))
        return self._batch(lambda leaf: _window(leaf, start, size), index)

    def chunk_rows(self, width: int, carried: int = 0) -> int:
        """Rows in a chunk, for work that holds `width` numbers a row and `carried` in all."""
        budget = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
        budget = budget if self.lane is None else _LANE_CHUNK
        size = 2 ** int(math.log2(max(max(budget, 8 * carried) // self._row_size(width), 1)))
        return self.rows if self.rows <= 2 * size else size

    def fold(self, step: Callable[[T, Batch], T], carry: T, width: int = 1) -> T:
        """Pass `carry` through the chunks in order. The last starts with uncounted repeats."""
        return self._fold(step, carry, self.chunk_rows(width, _size(carry)))

    def _fold(self, step: Callable[[T, Batch], T], carry: T, size: int) -> T:
        def visit(number: Any, carry: T) -> T:
            start = jnp.minimum(number * size, self.rows - size)
            batch = self.window(start, size)
            is_new = start + jnp.arange(size) >= number * size
            return step(carry, batch._replace(count=jnp.where(is_new, batch.count, 0)))

        chunks = math.ceil(self.rows / size)
        if self.lane is not None:
            k, count = self.lane
            return lax.fori_loop(chunks * k // count, chunks * (k + 1) // count, visit, carry)
        if size == self.rows:
            return step(carry, self.window(0, size))
        return lax.fori_loop(0, chunks, visit, carry)

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        """The sum of `function(batch, *args)` over the chunks. `function` must be hashable."""
        count = lanes.worthwhile(self.rows * self._row_size(width))
        if count == 1 or is_traced((self, args)) or is_tracing():
            return _total(self, function, args, width)
        return lanes.add_up(
            lambda k: _total(replace(self, lane=(k, count)), function, args, width), count
        )

    def _row_size(self, width: int) -> int:
        return max(width, sum(map(_stored, self.leaves)) // self.length, 16)

    def _blocks(self, batch: Batch, block: int) -> Batch:
        """A chunk as a stack of smaller batches."""

        def split(array: Array) -> Array:
            return array.reshape(len(array) // block, block, *array.shape[1:])

        index = split(batch.index)
        leaves: list[Any] = []
        for whole, leaf in zip(self.leaves, batch.leaves, strict=True):
            if not isinstance(whole, Sparse):
                leaves.append(split(leaf))
            elif self.stride > 1:
                leaves.append(jax.vmap(whole.take)(index))
            else:
                leaves.append(jax.vmap(functools.partial(whole.window, size=block))(index[:, 0]))
        return Batch(leaves, *jax.tree.map(split, (batch.count, batch.sampling, batch.index)))

    def _batch(self, read: Callable[[Any], Any], index: Array) -> Batch:
        count, sampling = (
            None if weights is None else read(weights).astype(self.dtype)
            for weights in (self.count, self.sampling)
        )
        count = jnp.ones(len(index), self.dtype) if count is None else count
        count = count if self.filled is None else jnp.where(index < self.filled, count, 0)
        leaves = [read(leaf) for leaf in self.leaves]
        leaves = [x.astype(row_dtype(x.dtype)) if isinstance(x, Array) else x for x in leaves]
        return Batch(leaves, count, sampling, index)


def weigh(batch: Batch) -> tuple[Array, Array]:
    """The number of observations, and their total weight."""
    return jnp.sum(batch.count), jnp.sum(batch.weight)


def add_compensated(running: tuple[T, T], part: T) -> tuple[T, T]:
    """Kahan's sum, as (total, error): it keeps float32 accurate over any number of chunks."""
    total, error = running
    part = jax.tree.map(jnp.subtract, part, error)
    new = jax.tree.map(jnp.add, total, part)
    return new, jax.tree.map(lambda new, old, part: (new - old) - part, new, total, part)


@functools.partial(jax.jit, static_argnames=("function", "width"))
def _total(source: Resident, function: Callable[..., T], args: tuple[Any, ...], width: int) -> T:
    with jax.default_matmul_precision("highest"):
        single = source.dtype != np.float64
        whole = source.lane is None and source.chunk_rows(width) == source.rows
        if whole and not (single and source.rows >= 4 * _BLOCK):
            return function(source.window(0, source.rows), *args)
        shapes = jax.eval_shape(lambda: function(source.window(0, 1), *args))
        zeros = jax.tree.map(jnp.zeros_like, shapes)
        if single:
            return _careful_total(source, lambda batch: function(batch, *args), zeros, width)
        return source.fold(
            lambda total, batch: jax.tree.map(jnp.add, total, function(batch, *args)), zeros, width
        )


def _careful_total(source: Resident, function: Callable[[Batch], T], zeros: T, width: int) -> T:
    """Short blocks side by side within a chunk, and Kahan's sum from one chunk to the next."""
    size = source.chunk_rows(width, _size(zeros))
    # The blocks' sums must not take more memory than their rows do.
    block = max(_BLOCK, 2 ** (_size(zeros) // source._row_size(width)).bit_length())
    blocked = size >= 4 * block
    if blocked and size % block:
        size = -(-size // (2 * block)) * block

    def step(running: tuple[T, T], batch: Batch) -> tuple[T, T]:
        if not blocked:
            return add_compensated(running, function(batch))
        sums = jax.vmap(function)(source._blocks(batch, block))
        return add_compensated(running, jax.tree.map(lambda x: x.sum(0, x.dtype), sums))

    return source._fold(step, (zeros, zeros), size)[0]


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _to_device(leaf: Any) -> Array:
    return leaf if isinstance(leaf, Array) else jax.device_put(leaf)


def _stored(leaf: Any) -> int:
    return leaf.values.size if isinstance(leaf, Sparse) else math.prod(leaf.shape)


def _take(leaf: Any, index: Array) -> Any:
    return leaf[index] if isinstance(leaf, Array) else leaf.take(index)


def _window(leaf: Any, start: Any, size: int) -> Any:
    if isinstance(leaf, Array):
        return lax.dynamic_slice_in_dim(leaf, start, size)
    return leaf.window(start, size)
