"""What a compiled kernel reads: a slab of rows, visited in chunks that stay in cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.core.control import add_compensated
from jaxroot.core.devices import on_cpu
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.flat import Stored
from jaxroot.data.sparse import Sparse, dense
from jaxroot.data.tables.table import row_dtype

T = TypeVar("T")

# Numbers in a slab: on a CPU, enough to hide the cost of a call.
CPU_SLAB, ACCELERATOR_SLAB = 2**21, 2**26
# Numbers in a chunk: for one core's cache, for all of a CPU's cores, and to fill an accelerator.
CORE_CHUNK, CPU_CHUNK, ACCELERATOR_CHUNK = 2**16, 2**20, 2**25
# A row is counted as this many numbers at least, for those that H makes from it.
LEAST_ROW = 16
# Products and scatters add rows one after another, so float32 only keeps its digits over this many.
_BLOCK = 2**10


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Halved(Stored):
    """Float64 rows that float32 holds exactly, which halves what a card is sent and must read."""

    @classmethod
    def if_exact(cls, rows: np.ndarray) -> "Halved | np.ndarray":
        is_likely = rows.dtype == np.float64 and (rows[:64] == rows[:64].astype(np.float32)).all()
        return (
            cls(short, rows.shape)
            if is_likely and ((short := rows.astype(np.float32)) == rows).all()
            else rows
        )

    def window(self, start: Array | int, size: int) -> Array:
        return lax.dynamic_slice_in_dim(self.values, start, size).astype(row_dtype(np.float64))


Leaf: TypeAlias = Array | Stored | Sparse
# `kernel(batch, *args)` gives sums over the batch's rows. It must be hashable.
Kernel: TypeAlias = Callable[..., T]


class Batch(NamedTuple):
    """One chunk. Padding repeats real rows at a count of zero: a masked NaN would still spread."""

    leaves: list[Array]  # or `SparseRows`, in the order of the data's pytree
    count: Array  # type: ignore[assignment]  # how many observations each row stands for
    sampling: Array | None  # sampling weights
    index: Array  # type: ignore[assignment]  # each row's place in its slab

    @property
    def dense(self) -> list[Array]:
        return [dense(leaf) for leaf in self.leaves]

    @property
    def weight(self) -> Array:
        """What multiplies H in a sum."""
        return self.count if self.sampling is None else self.count * self.sampling

    @property
    def variance_weight(self) -> Array:
        """What multiplies HHᵀ in a sum."""
        return self.count if self.sampling is None else self.count * self.sampling**2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slab:
    """Room for `rows` rows, of which those from `span[0]` up to `span[1]` count.

    With a `reach`, a loop visits only that span, and no more than `reach` rows after it are read.
    So one program serves any number of rows at their own cost. With none, the loop has a fixed
    length, as derivatives in reverse mode and accelerators need.
    """

    leaves: Sequence[Leaf]
    count: Leaf | None
    sampling: Leaf | None
    rows: int = static()
    dtype: DType = static()  # of weights and sums
    span: Array | None = None  # None for all the rows
    reach: int | None = static(None)

    @property
    def arrays(self) -> PyTree:
        return self.leaves, self.count, self.sampling

    @property
    def bounds(self) -> tuple[Array | int, Array | int]:
        return (0, self.rows) if self.span is None else (self.span[0], self.span[1])

    def window(self, start: Array | int, size: int) -> Batch:
        """`size` neighbouring rows."""

        def read(leaf: Leaf) -> PyTree:
            if isinstance(leaf, Sparse):
                return leaf.window(start, size)
            cut = (
                leaf.window if isinstance(leaf, Stored) else partial(lax.dynamic_slice_in_dim, leaf)
            )
            return (rows := cut(start, size)).astype(row_dtype(rows.dtype))

        index = start + jnp.arange(size, dtype=np.int32)
        count, sampling = (
            None if weights is None else read(weights).astype(self.dtype)
            for weights in (self.count, self.sampling)
        )
        count = jnp.ones(size, self.dtype) if count is None else count
        return Batch([read(leaf) for leaf in self.leaves], count, sampling, index)

    def chunk_rows(self, width: int, carried: int = 0) -> int:
        """Rows in a chunk, for work that holds `width` numbers a row and `carried` in all."""
        budget = CORE_CHUNK if self.reach else CPU_CHUNK if on_cpu() else ACCELERATOR_CHUNK
        # A card has no cache to stay in, so only what the work holds counts, and not the data.
        reads_in_place = not on_cpu() and not any(isinstance(x, Sparse) for x in self.leaves)
        row = max(width, 4) if reads_in_place else self.row_size(width)
        size = power_of_two(max(budget, 8 * carried) // row)
        if self.reach:
            return min(size, self.reach)
        return self.rows if self.rows <= (2 if on_cpu() else 1) * size else size

    def row_size(self, width: int) -> int:
        shapes = ([x.bounds.usual] if isinstance(x, Sparse) else x.shape[1:] for x in self.leaves)
        return max(width, sum(map(math.prod, shapes)), LEAST_ROW)

    def fold(self, step: Callable[[T, Batch], T], carry: T, size: int) -> T:
        """Pass `carry` through chunks of `size` rows, in order."""
        first, last = self.bounds
        begin, end = (first, last) if self.reach else (0, self.rows)

        def visit(number: Array | int, carry: T) -> T:
            start = begin + number * size
            batch = self.window(jnp.minimum(start, self.rows - size), size)
            counted = (batch.index >= jnp.maximum(start, first)) & (batch.index < last)
            return step(carry, batch._replace(count=jnp.where(counted, batch.count, 0)))

        if size < self.rows:
            return lax.fori_loop(0, (end - begin + size - 1) // size, visit, carry)
        return step(carry, self.window(0, size)) if self.span is None else visit(0, carry)


@compiled
def sum_over(slab: Slab, *args: PyTree, kernel: Kernel[T], width: int) -> T:
    """The sum of `kernel(batch, *args)` over the chunks, unless the kernel has its own way."""
    if hasattr(kernel, "over_slab") and (sums := kernel.over_slab(slab, *args)) is not None:
        return sums
    part = jax.jit(lambda batch: kernel(batch, *args), inline=True)  # so it is traced only once
    chunk = jax.eval_shape(lambda slab: slab.window(np.int32(0), slab.chunk_rows(width)), slab)
    zeros = jax.tree.map(jnp.zeros_like, part.eval_shape(chunk))
    size = slab.chunk_rows(width, _size(zeros))
    if size < slab.rows and not (on_cpu() or any(isinstance(x, Sparse) for x in slab.leaves)):
        # Even chunks, since the last is moved back, and reads some rows again.
        size = min(size, _BLOCK * math.ceil(slab.rows / math.ceil(slab.rows / size) / _BLOCK))
    if slab.dtype == np.float64:
        return slab.fold(lambda sums, batch: jax.tree.map(jnp.add, sums, part(batch)), zeros, size)

    # Short blocks side by side within a chunk, and Kahan's sum from one chunk to the next. The
    # blocks' sums must not take more memory than their rows do.
    block = max(_BLOCK, 2 ** (_size(zeros) // slab.row_size(width)).bit_length())
    if slab.reach and size < 8 * block:
        size = min(size, 2 * block)
    if (blocked := size >= 4 * block) and size % block:
        size = -(-size // (2 * block)) * block

    def step(running: tuple[T, T], batch: Batch) -> tuple[T, T]:
        if not blocked:
            return add_compensated(running, part(batch))
        sums = jax.vmap(part)(_blocks(slab, batch, block))
        return add_compensated(running, jax.tree.map(lambda x: x.sum(0, x.dtype), sums))

    return slab.fold(step, (zeros, zeros), size)[0]


@compiled
def map_over(
    slab: Slab, function: Callable[[Batch], T], start: Array, *, rows: int, width: int
) -> T:
    """`function(batch)`, which has an entry for each row, for `rows` rows from `start` on."""
    size = min(slab.chunk_rows(width), rows)
    part = jax.jit(lambda batch: function(batch), inline=True)
    if size == rows:
        return part(slab.window(start, size))

    def visit(number: Array, found: T) -> T:
        offset = jnp.minimum(number * size, rows - size)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
        return jax.tree.map(write, found, part(slab.window(start + offset, size)))

    shapes = part.eval_shape(jax.eval_shape(lambda slab: slab.window(np.int32(0), size), slab))
    zeros = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), shapes)
    wanted = jnp.minimum(slab.bounds[1] - start, rows) if slab.reach else rows
    return lax.fori_loop(0, (wanted + size - 1) // size, visit, zeros)


def weigh(batch: Batch) -> tuple[Array, Array]:
    """The number of observations, and their total weight."""
    return jnp.sum(batch.count), jnp.sum(batch.weight)


def power_of_two(count: int) -> int:
    """The largest that is at most `count`, or else 1."""
    return 1 << max(int(count), 1).bit_length() - 1


def _blocks(slab: Slab, batch: Batch, block: int) -> Batch:
    """A chunk as a stack of smaller batches."""

    def split(array: Array) -> Array:
        return array.reshape(len(array) // block, block, *array.shape[1:])

    leaves = [
        jax.vmap(partial(whole.window, size=block))(batch.index[::block])
        if isinstance(whole, Sparse)
        else split(leaf)
        for whole, leaf in zip(slab.leaves, batch.leaves, strict=True)
    ]
    return Batch._make([leaves, *jax.tree.map(split, batch[1:])])


def _size(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
