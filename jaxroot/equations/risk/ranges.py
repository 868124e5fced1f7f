"""Sums between rows and the ranges of slots that they cover, with no subtraction.

A difference of two running sums loses every digit when hazards vary widely. So each range is cut
into the end of one aligned block of 2ᵏ slots and the start of the next, as in a disjoint sparse
table. Each k that occurs costs one running sum, so all of them cost O(n + slots·log slots).
"""

from typing import NamedTuple

import numpy as np
import scipy

from jaxroot.core.arrays import Array


class _Pieces(NamedTuple):
    """Parts of ranges that run from one edge of their block to `ends`."""

    rows: Array  # an index, or a slice for all
    ends: np.ndarray  # counted from the start of `span`
    span: slice
    block: int
    direction: int  # 1 from the left edge, and −1 from the right


class Ranges:
    def __init__(self, first: np.ndarray, last: np.ndarray, whole: np.ndarray, slots: int) -> None:
        """Row i covers the slots from `first[i]` to `last[i]`, which may be none.

        `whole[i]` is k if the range is known to be the start of a block of 2ᵏ, and otherwise −1.
        """
        self.rows, self.slots, self._pieces = len(first), slots, []
        is_cut = (whole < 0) & (first < last)
        levels = np.where(is_cut, np.frexp(first ^ last)[1] - 1, np.maximum(whole, 0))
        for direction, ends, used in [(1, last, first <= last), (-1, first, is_cut)]:
            for level in np.flatnonzero(np.bincount(levels[used])).tolist():
                chosen = used & (levels == level)
                rows = slice(None) if chosen.all() else np.flatnonzero(chosen)
                low, high = ends[rows].min() >> level, (ends[rows].max() >> level) + 1
                span = slice(low << level, high << level)
                self._pieces.append(
                    _Pieces(rows, ends[rows] - span.start, span, 1 << level, direction)
                )

    def over_slots(self, table: np.ndarray) -> np.ndarray:
        """For each row, the sum of `table` over its slots."""
        totals = None
        for rows, ends, span, block, direction in self._pieces:
            part = _running(table[span], block, direction).take(ends, axis=0)
            if totals is None and isinstance(rows, slice):
                totals = part
                continue
            totals = np.zeros((self.rows, *table.shape[1:])) if totals is None else totals
            totals[rows] += part
        return np.zeros((self.rows, *table.shape[1:])) if totals is None else totals

    def over_rows(self, weights: np.ndarray, X: Array = None) -> np.ndarray:
        """For each slot, Σ w or Σ w·x over the rows that cover it."""
        totals = np.zeros((self.slots, *(() if X is None else X.shape[1:])))
        for rows, ends, span, block, direction in self._pieces:
            found = binned(ends, span.stop - span.start, weights[rows], rows, X)
            totals[span] += _running(found, block, -direction)
        return totals


def binned(bins: np.ndarray, size: int, weights: np.ndarray, rows: Array, X: Array) -> np.ndarray:
    """Σ w, or Σ w·X[rows], in each bin."""
    if X is None:
        return np.bincount(bins, weights, size)
    return scipy.sparse.coo_array((weights, (bins, np.arange(len(X))[rows])), (size, len(X))) @ X


def _running(table: np.ndarray, block: int, direction: int) -> np.ndarray:
    blocks = table.reshape(-1, block, *table.shape[1:])
    sums = np.empty_like(blocks)
    np.cumsum(blocks[:, ::direction], axis=1, out=sums[:, ::direction])
    return sums.reshape(table.shape)
