"""Sums between rows and the slots of time at which they are at risk, with no subtraction.

A difference of two running sums loses every digit when hazards vary widely, and exp(η) overflows.
So each class here is the matrix K with K[s, i] = exp(ηᵢ − top[s]) if row i covers the slot s, and 0
if not, where top[s] is at least the largest η there. Row i covers `first[i]` to `last[i]`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, add_at, pick, raise_at, sum_by, xp
from jaxroot.core.control import repeat

_Links = Callable[[Array], tuple[Array, Array]]  # at a level of a tree, some nodes and factors


class Risks(Protocol):
    @property
    def top(self) -> Array: ...

    def over_rows(self, weights: Array, X: Array | None = None) -> Array:
        """K·w, or K·diag(w)·X."""

    def over_slots(self, table: Array) -> Array:
        """Kᵀ·table."""


class _Pieces(NamedTuple):
    """Parts of ranges that run from one edge of their block to `ends`."""

    rows: Array | slice
    ends: np.ndarray  # counted from the start of `span`
    span: slice
    block: int
    direction: int  # 1 from the left edge, and −1 from the right


def cut_into_pieces(first: np.ndarray, last: np.ndarray, whole: np.ndarray) -> list[_Pieces]:
    """Each range as the end of one aligned block of 2ᵏ slots and the start of the next.

    `whole[i]` is k if the range is known to be the start of such a block, and otherwise −1.
    """
    pieces, is_cut = [], (whole < 0) & (first < last)
    levels = np.where(is_cut, np.frexp(first ^ last)[1] - 1, np.maximum(whole, 0))
    for direction, ends, used in [(1, last, first <= last), (-1, first, is_cut)]:
        for level in np.flatnonzero(np.bincount(levels[used])).tolist():
            chosen = used & (levels == level)
            rows = slice(None) if chosen.all() else np.flatnonzero(chosen)
            low, high = ends[rows].min() >> level, (ends[rows].max() >> level) + 1
            span = slice(low << level, high << level)
            pieces.append(_Pieces(rows, ends[rows] - span.start, span, 1 << level, direction))
    return pieces


class RunningSums(NamedTuple):
    """In NumPy, for one `top` at every slot. Each size of block costs one running sum."""

    pieces: list[_Pieces]
    risk: np.ndarray  # exp(η − top)
    top: np.ndarray

    def over_rows(self, weights: Array, X: Array | None = None) -> Array:
        totals, weights = np.zeros((len(self.top), *np.shape(X)[1:])), weights * self.risk
        for rows, ends, span, block, direction in self.pieces:
            values, factors = (weights[rows], None) if X is None else (X[rows], weights[rows])
            found = sum_by(ends, values, span.stop - span.start, factors)
            totals[span] += _running(found, block, -direction)
        return totals

    def over_slots(self, table: Array) -> Array:
        totals = np.zeros((len(self.risk), *table.shape[1:]))
        for number, (rows, ends, span, block, direction) in enumerate(self.pieces):
            found = _running(table[span], block, direction).take(ends, axis=0)
            if number == 0 and len(found) == len(totals):  # which saves a copy the size of X
                totals = found
            else:
                totals[rows] += found
        return np.multiply(totals.T, self.risk, out=totals.T).T


def _running(table: np.ndarray, block: int, direction: int) -> np.ndarray:
    blocks = table.reshape(-1, block, *table.shape[1:])
    sums = np.empty_like(blocks)
    np.cumsum(blocks[:, ::direction], axis=1, out=sums[:, ::direction])
    return sums.reshape(table.shape)


class Suffixes:
    """On a device, for ranges that each begin where their stratum does: a scan by doubling.

    `floor` is the largest η among each slot's own events, and `strata` is each slot's stratum.
    """

    def __init__(self, first: Array, last: Array, eta: Array, floor: Array, strata: Array) -> None:
        self._strata, self._last, covers = strata, jnp.maximum(last, 0), first <= last
        own = raise_at(floor, self._last, jnp.where(covers, eta, -jnp.inf))
        self.top = self._scan(own, lambda top, later, _: jnp.maximum(top, top[later]))
        self._risk = jnp.where(covers, jnp.exp(jnp.minimum(eta - self.top[self._last], 0)), 0)

    def over_rows(self, weights: Array, X: Array | None = None) -> Array:
        def add(sums: Array, later: Array, counts: Array) -> Array:
            return sums + _scaled(sums[later], counts * jnp.exp(self.top[later] - self.top))

        values = weights if X is None else _scaled(X, weights)
        return self._scan(sum_by(self._last, values, len(self.top), self._risk), add)

    def over_slots(self, table: Array) -> Array:
        rows = jnp.zeros((len(self._risk), *table.shape[1:]), table.dtype)
        product = functools.partial(self.over_rows, jnp.ones_like(self._risk))
        return jax.vjp(product if table.ndim > 1 else self.over_rows, rows)[1](table)[0]

    def _scan(self, values: Array, combine: Callable[[Array, Array, Array], Array]) -> Array:
        slots = jnp.arange(len(values), dtype=np.int32)

        def step(level: Array, values: Array) -> Array:
            later = slots + (1 << level)
            counts = (later < len(slots)) & (
                self._strata.at[later].get(mode="clip") == self._strata
            )
            return combine(values, jnp.where(counts, later, slots), counts)

        return jax.lax.fori_loop(0, len(slots).bit_length(), step, values)


class SegmentTree:
    """For any ranges and any η. A range is at most two nodes of each level of a binary tree.

    Node j has the children 2j and 2j + 1, the slots are the leaves, and node 0 stands for none.
    """

    def __init__(self, first: Array, last: Array, eta: Array, floor: Array) -> None:
        self._leaves = 1 << (len(floor) - 1).bit_length()
        self._levels, self._eta = self._leaves.bit_length(), xp.concatenate([eta, eta])
        self._ends = first + self._leaves, last + 1 + self._leaves
        self._slots = np.arange(len(floor), dtype=np.int32) + self._leaves
        lowest = xp.full_like(floor, np.finfo(floor.dtype).min, shape=2 * self._leaves)
        self._tops = repeat(
            self._levels, lambda k, tops: raise_at(tops, self._nodes(k), self._eta), lowest
        )
        self.top = repeat(
            self._levels, lambda k, top: xp.maximum(top, pick(self._tops, self._slots >> k)), floor
        )

    def over_rows(self, weights: Array, X: Array | None = None) -> Array:
        values = weights if X is None else _scaled(X, weights)
        twice = xp.concatenate([values, values])
        return self._through_tree(twice, self._risks, self._scales, len(self.top))

    def over_slots(self, table: Array) -> Array:
        both_ends = self._through_tree(table, self._scales, self._risks, len(self._eta))
        return xp.add(*xp.split(both_ends, 2))

    def _through_tree(self, values: Array, up: _Links, down: _Links, size: int) -> Array:
        def gather(level: Array, tree: Array) -> Array:
            nodes, factors = up(level)
            return add_at(tree, nodes, _scaled(values, factors))

        def spread(level: Array, totals: Array) -> Array:
            nodes, factors = down(level)
            return totals + _scaled(tree[nodes], factors)

        tree = repeat(self._levels, gather, _zeros(2 * self._leaves, values))
        return repeat(self._levels, spread, _zeros(size, values))

    def _nodes(self, level: Array) -> Array:
        """Each range's left node at this level, and then each one's right."""
        left, right = -(-self._ends[0] >> level), self._ends[1] >> level
        nodes = xp.concatenate([left * (left & 1), (right - 1) * (right & 1)])
        return nodes * xp.tile(left < right, 2)

    def _risks(self, level: Array) -> tuple[Array, Array]:
        nodes = self._nodes(level)
        return nodes, (nodes > 0) * xp.exp(xp.minimum(self._eta - pick(self._tops, nodes), 0))

    def _scales(self, level: Array) -> tuple[Array, Array]:
        nodes = self._slots >> level
        return nodes, xp.exp(pick(self._tops, nodes) - self.top)


def _scaled(rows: Array, factors: Array) -> Array:
    return (rows.T * factors).T


def _zeros(length: int, like: Array) -> Array:
    return xp.zeros_like(like, shape=(length, *like.shape[1:]))
