"""Sparse matrices as pytrees: CSR for a slab, coordinates for one batch."""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxroot.core.arrays import Array, DType
from jaxroot.core.control import known
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.flat import aligned

CSR: TypeAlias = "scipy.sparse.csr_array"  # in quotes, since that module is slow to import

_LEAST_SLACK = 512


def is_sparse(value: object) -> TypeGuard[CSR]:
    """Whether it is one of SciPy's. None can exist until someone has imported those."""
    return "scipy.sparse" in sys.modules and scipy.sparse.issparse(value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows:
    """A batch's entries in row order, padded with zeros to a fixed length."""

    values: Array
    rows: Array
    columns: Array
    shape: tuple[int, int] = static()

    def __matmul__(self, other: Array) -> Array:
        picked = _pick(other, self.columns)
        return _add_up(self._times(picked), self.rows, self.shape[0])

    def transposed_times(self, other: Array) -> Array:
        if other.shape[1:] == (1,):
            return self.transposed_times(other[:, 0])[:, None]
        picked = _pick(other, self.rows)
        return _add_up(self._times(picked), self.columns, self.shape[1])

    def squared(self) -> "SparseRows":
        return replace(self, values=self.values**2)

    def _times(self, picked: Array) -> Array:
        return self.values.reshape(-1, *[1] * (picked.ndim - 1)) * picked


def _pick(table: Array, index: Array) -> Array:
    # Without the barrier XLA computes the table's entry, a sigmoid say, again for every nonzero.
    table = lax.optimization_barrier(table)
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_up(entries: Array, targets: Array, length: int) -> Array:
    zeros = jnp.zeros((length, *entries.shape[1:]), entries.dtype)
    return zeros.at[targets].add(entries, mode="promise_in_bounds", wrap_negative_indices=False)


def dense(leaf: "Array | CSR | Sparse | SparseRows") -> Array:
    """A leaf of a batch, or of a table, as an array."""
    if is_sparse(leaf):
        return leaf.toarray()
    leaf = leaf.window(0, leaf.shape[0]) if isinstance(leaf, Sparse) else leaf
    if not isinstance(leaf, SparseRows):
        return leaf
    return jnp.zeros(leaf.shape, leaf.values.dtype).at[leaf.rows, leaf.columns].add(leaf.values)


def times(matrix: CSR, other: Array) -> Array:
    """A SciPy CSR matrix times an array, which may be traced."""
    if known(other) is not None:
        return jnp.asarray(matrix @ np.asarray(other))
    rows = Sparse.of(matrix.astype(jnp.result_type(other, float), copy=False))
    return compiled(SparseRows.__matmul__)(rows.window(0, matrix.shape[0]), other)


class Bounds(NamedTuple):
    """No row has more than `longest` entries, and no k neighbouring rows than k·usual + slack."""

    longest: int
    usual: int
    slack: int

    @classmethod
    def of(cls, starts: np.ndarray, usual: int = 0) -> "Bounds":
        usual = usual or int(1.03 * starts[-1] / (len(starts) - 1)) + 1
        excess = starts - usual * np.arange(len(starts))
        slack = np.max(excess - np.minimum.accumulate(excess))
        return cls(max(int(np.max(np.diff(starts))), 1), usual, int(slack))

    def entries(self, rows: int) -> int:
        return min(rows * self.longest, rows * self.usual + self.slack)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """A CSR matrix, in O(nonzeros + rows) memory however uneven its rows are."""

    values: Array
    columns: Array
    rows: Array  # the row of each entry
    starts: Array
    shape: tuple[int, int] = static()
    bounds: Bounds = static()

    @classmethod
    def of(cls, matrix: CSR, rows: int = 0, bounds: Bounds | None = None) -> "Sparse":
        """From canonical SciPy CSR. With `bounds`, it has the shape of any that they hold for."""
        (n, d), starts = matrix.shape, matrix.indptr
        rows, length = rows or n, bounds.entries(rows) if bounds else max(matrix.nnz, 1)
        if max(length, rows, d) >= 2**31:
            raise ValueError(
                "A sparse matrix must have under 2³¹ columns, and under jit or on a mesh under 2³¹ "
                "rows and entries."
            )

        def padded(entries: np.ndarray, dtype: DType) -> np.ndarray:
            array = aligned(np.zeros, length, dtype)
            array[: matrix.nnz] = entries[: matrix.nnz]
            return array

        return cls(
            padded(matrix.data, matrix.dtype),
            padded(matrix.indices, np.int32),
            padded(np.repeat(np.arange(n, dtype=np.int32), np.diff(starts)), np.int32),
            np.pad(starts.astype(np.int32), (0, rows - n), "edge"),
            (rows, d),
            bounds or Bounds.of(starts),
        )

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def to_scipy(self) -> CSR:
        values, columns, starts = map(np.asarray, (self.values, self.columns, self.starts))
        parts = values[: starts[-1]], columns[: starts[-1]], starts
        return scipy.sparse.csr_array(parts, shape=self.shape)

    def window(self, start: Array | int, size: int) -> SparseRows:
        shape = (size, self.shape[1])
        if size == self.shape[0]:
            return SparseRows(self.values, self.rows, self.columns, shape)
        capacity = min(self.bounds.entries(size), len(self.values))
        values, rows, columns = (
            lax.dynamic_slice_in_dim(entries, self.starts[start], capacity)
            for entries in (self.values, self.rows, self.columns)
        )
        inside = (rows >= start) & (rows < start + size)
        rows = jnp.clip(rows - start, 0, size - 1).astype(jnp.int32)
        return SparseRows(jnp.where(inside, values, 0), rows, columns, shape)

    def take(self, index: Array) -> "Sparse":
        """Any rows, each padded with zeros to the length of the longest."""
        n, longest = len(index), self.bounds.longest
        positions = self.starts[index, None] + jnp.arange(longest, dtype=jnp.int32)
        inside = positions < self.starts[index + 1, None]
        positions = jnp.where(inside, positions, 0)
        return Sparse(
            jnp.where(inside, self.values[positions], 0).ravel(),
            self.columns[positions].ravel(),
            jnp.repeat(jnp.arange(n, dtype=jnp.int32), longest),
            longest * jnp.arange(n + 1, dtype=jnp.int32),
            (n, self.shape[1]),
            Bounds(longest, longest, 0),
        )


class Room:
    """Round bounds for a series of matrices. They seldom change, since each change is a compile."""

    def __init__(self) -> None:
        self._granted: dict[int, Bounds] = {}

    def grant(self, leaf: int, matrix: CSR) -> Bounds:
        usual = round_up(Bounds.of(matrix.indptr).usual)
        old = self._granted.get(leaf, Bounds(1, usual, _LEAST_SLACK))
        needed = Bounds.of(matrix.indptr, old.usual)
        if needed.slack > old.slack or 4 * usual < old.usual:
            needed, old = Bounds.of(matrix.indptr, usual), old._replace(slack=_LEAST_SLACK)
        longest, slack = (2 ** (x - 1).bit_length() for x in (needed.longest, needed.slack))
        new = Bounds(max(longest, old.longest), needed.usual, max(slack, old.slack))
        self._granted[leaf] = new
        return new


def round_up(count: int) -> int:
    """To three binary digits."""
    shift = max(count.bit_length() - 3, 0)
    return -(-count >> shift) << shift
