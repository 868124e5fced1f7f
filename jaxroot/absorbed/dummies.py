"""The dummies D of some effects, held only as each row's levels."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, is_numpy, sum_by
from jaxroot.core.pytrees import static
from jaxroot.data import cores
from jaxroot.data.tables.table import sparse_view

T = TypeVar("T")

_BLOCK = 2**13  # rows that stay in cache


def over_rows(work: Callable[[slice], T], rows: int, width: int = 4) -> list[T]:
    """`work` on a run of the rows for each core."""
    runs = cores.shares(rows, width)
    return cores.in_parallel(lambda run: work(slice(run.start, run.stop)), runs)


def blocks(run: slice, size: int = _BLOCK) -> Iterator[slice]:
    return (slice(at, min(at + size, run.stop)) for at in range(run.start, run.stop, size))


def like_kept(rows: Array, kept: Array) -> Array:
    """The others as copies of a row that is kept, so that H is finite there. `rows` is used up."""
    if not is_numpy(rows):
        return jnp.where(kept, rows.T, rows[kept.argmax()][..., None]).T
    rows[np.flatnonzero(~kept)] = rows[kept.argmax()].copy()
    return rows


def dummies_of(levels: Sequence[Array], sizes: Sequence[int]) -> "AnyDummies":
    """From each row's level in each effect, and the numbers of levels."""
    if is_numpy(*levels):
        return Dummies(levels, sizes)
    order, spans = _spans(sizes)
    return DeviceDummies([levels[i] + spans[i].start for i in order], max(sizes), sum(sizes))


def _spans(sizes: Sequence[int]) -> tuple[list[int], list[slice]]:
    """The effects from the largest down, and each one's columns of D."""
    order = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    ends = dict(zip(order, np.cumsum([sizes[i] for i in order]).tolist(), strict=True))
    return order, [slice(ends[i] - size, ends[i]) for i, size in enumerate(sizes)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceDummies:
    """Like `Dummies`, by gathers and scatters."""

    columns: list[Array]
    first: int = static()
    size: int = static()

    def totals(self, values: Array, weight: Array = None) -> Array:
        return sum(sum_by(column, values, self.size, weight) for column in self.columns)

    def add(self, effects: Array, to: Array) -> Array:
        return sum((effects[column] for column in self.columns), to)

    def split(self) -> tuple["DeviceDummies", "DeviceDummies"]:
        """D₁ and D₂."""
        others = [column - self.first for column in self.columns[1:]]
        return DeviceDummies(self.columns[:1], 0, self.first), DeviceDummies(
            others, 0, self.size - self.first
        )


class Dummies:
    """D = [D₁ D₂]: the `first` columns are the largest effect's, and D₂ has the others'."""

    def __init__(self, levels: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        order, self.spans = _spans(sizes)
        self.rows, self.first, self.size = len(levels[0]), max(sizes), sum(sizes)
        index = np.int32 if self.rows * len(levels) < 2**31 else np.int64
        self.columns = [np.add(levels[i], self.spans[i].start, dtype=index) for i in order]
        self._steps = np.arange(self.rows + 1, dtype=index)
        self.is_loose = False  # whether its levels were found to have few links between them

    def totals(self, values: np.ndarray, weight: Array = None) -> np.ndarray:
        """DᵀW·values."""
        weight = self._ones if weight is None else weight

        def part(run: slice) -> Array:
            turned = (self._turned(weight[run], column[run]) for column in self.columns)
            return functools.reduce(_added, (matrix @ values[run] for matrix in turned))

        return functools.reduce(_added, over_rows(part, self.rows, values[0].size))

    def add(self, effects: np.ndarray, to: np.ndarray) -> np.ndarray:
        """Add D·effects in place."""

        def part(run: slice) -> None:
            for rows in blocks(run):
                for column in self.columns:
                    to[rows] += effects.take(column[rows], axis=0)

        over_rows(part, self.rows, to[0].size)
        return to

    def links(self, weight: np.ndarray) -> Array:
        """D₁ᵀWD₂, as a sparse matrix."""
        pattern, members = self._cells
        parts = members @ weight, pattern.indices, pattern.indptr
        return sparse_view(scipy.sparse.csr_array, parts, pattern.shape)

    def others(self, weight: np.ndarray) -> Array:
        """D₂ᵀWD₂, as a sparse matrix."""
        turned: Array = sum(self._turned(self._ones, column) for column in self.columns[1:])
        return (turned[self.first :] * weight).tocsr() @ turned[self.first :].T

    @functools.cached_property
    def _cells(self) -> tuple[Array, Array]:
        """Where D₁ᵀD₂ is not zero, and a matrix that sums the rows of each such cell."""
        members = self._turned(self._steps[:-1], self.columns[0]).tocsr()[: self.first]
        rows, each = members.data, len(self.columns) - 1
        levels = np.stack([column[rows] for column in self.columns[1:]], axis=1) - self.first
        parts = np.repeat(rows, each), levels.ravel(), members.indptr * each
        pairs = scipy.sparse.csr_array(parts, shape=(self.first, self.size - self.first))
        pairs.sort_indices()
        is_new = np.append(np.diff(pairs.indices, prepend=-1) != 0, True)
        is_new[pairs.indptr] = True
        starts = np.flatnonzero(is_new).astype(rows.dtype)
        sums = np.ones(pairs.nnz) if each > 1 else self._ones, pairs.data.copy(), starts
        pairs.sum_duplicates()
        return pairs, sparse_view(scipy.sparse.csr_array, sums, (pairs.nnz, self.rows))

    @functools.cached_property
    def _ones(self) -> np.ndarray:
        return np.ones(self.rows)

    def _turned(self, entries: np.ndarray, column: np.ndarray) -> Array:
        """One factor's part of Dᵀ for some rows, with these entries for its ones."""
        parts = entries, column, self._steps[: len(column) + 1]
        return sparse_view(scipy.sparse.csc_array, parts, (self.size, len(column)))


AnyDummies: TypeAlias = Dummies | DeviceDummies


def _added(total: np.ndarray, part: np.ndarray) -> np.ndarray:
    return np.add(total, part, out=total)
