"""Sparse matrices as pytrees: CSR for the whole data, coordinates for one batch."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows:
    """A batch's entries in row order, padded with zeros to a fixed length."""

    values: Array
    rows: Array
    columns: Array
    shape: tuple[int, int] = field(metadata={"static": True})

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


def dense(leaf: Any) -> Array:
    """One batch's leaf as an array."""
    if not isinstance(leaf, SparseRows):
        return leaf
    return jnp.zeros(leaf.shape, leaf.values.dtype).at[leaf.rows, leaf.columns].add(leaf.values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """A whole CSR matrix, in O(nonzeros + rows) memory however uneven its rows are."""

    values: Any
    columns: Any
    rows: Any  # the row of each entry
    starts: Any
    shape: tuple[int, int] = field(metadata={"static": True})
    # No 2ᵏ neighbouring rows hold more than capacities[k] entries.
    capacities: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Any, capacities: tuple[int, ...] | None = None) -> "Sparse":
        """From canonical SciPy CSR, its entries padded to the last of `capacities`."""
        n, starts = matrix.shape[0], matrix.indptr.astype(np.int32, copy=False)
        if max(matrix.nnz, *matrix.shape) >= 2**31:
            raise ValueError(
                "A sparse matrix must have under 2³¹ columns, and under 2³¹ rows and entries "
                "unless it comes in a Stream."
            )
        capacities = capacities or least_capacities(matrix)
        rows = np.repeat(np.arange(n, dtype=np.int32), np.diff(starts))
        entries = [matrix.data, matrix.indices.astype(np.int32, copy=False), rows]
        if padding := capacities[-1] - matrix.nnz:
            entries = [np.pad(array, (0, padding)) for array in entries]
        return cls(entries[0], entries[1], entries[2], starts, matrix.shape, capacities)

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def window(self, start: Any, size: int) -> SparseRows:
        shape = (size, self.shape[1])
        if size == self.shape[0]:
            return SparseRows(self.values, self.rows, self.columns, shape)
        capacity = self.capacities[(size - 1).bit_length()]
        values, rows, columns = (
            lax.dynamic_slice_in_dim(entries, self.starts[start], capacity)
            for entries in (self.values, self.rows, self.columns)
        )
        inside = (rows >= start) & (rows < start + size)
        rows = jnp.clip(rows - start, 0, size - 1).astype(jnp.int32)
        return SparseRows(jnp.where(inside, values, 0), rows, columns, shape)

    def take(self, index: Array) -> SparseRows:
        """Any rows, each padded to the length of the longest."""
        positions = self.starts[index, None] + jnp.arange(self.capacities[0], dtype=jnp.int32)
        inside = positions < self.starts[index + 1, None]
        positions = jnp.where(inside, positions, 0)
        rows = jnp.broadcast_to(jnp.arange(len(index), dtype=jnp.int32)[:, None], inside.shape)
        values = jnp.where(inside, self.values[positions], 0)
        shape = (len(index), self.shape[1])
        return SparseRows(values.ravel(), rows.ravel(), self.columns[positions].ravel(), shape)


def least_capacities(matrix: Any) -> tuple[int, ...]:
    n, starts = matrix.shape[0], matrix.indptr
    spans = [min(2**k, n) for k in range((n - 1).bit_length() + 1)]
    return tuple(max(int(np.max(starts[span:] - starts[:-span])), 1) for span in spans)


class Room:
    """Capacities for a series of matrices. They seldom grow, since each change is a compile."""

    def __init__(self) -> None:
        self._granted: dict[Any, tuple[int, ...]] = {}

    def grant(self, leaf: int, needed: tuple[int, ...]) -> tuple[int, ...]:
        granted = self._granted.get((leaf, len(needed)), (0,) * len(needed))
        if any(need > have for need, have in zip(needed, granted, strict=True)):
            longest = max(2 ** (needed[0] - 1).bit_length(), granted[0])
            granted = self._granted[leaf, len(needed)] = tuple(
                max(have, min(longest << k, _round_up(need + need // 16 + 2 * longest)))
                for k, (need, have) in enumerate(zip(needed, granted, strict=True))
            )
        return granted


def _round_up(count: int) -> int:
    """To three binary digits."""
    shift = max(count.bit_length() - 3, 0)
    return -(-count >> shift) << shift
