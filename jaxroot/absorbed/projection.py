"""Weighted least squares on the levels of some effects, whose dummies D are held only as codes.

The effect with the most levels has a diagonal block N of DᵀWD, so is eliminated exactly. That
leaves S = B − CᵀN⁻¹C for the others, which conjugate gradients solve without reading a row.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import scipy

from jaxroot.absorbed.levels import Factor
from jaxroot.core.arrays import Array
from jaxroot.core.control import add_up
from jaxroot.core.floats import or_one
from jaxroot.data import cores
from jaxroot.data.table import sparse_view

T = TypeVar("T")

TIGHT = 1e-10
_BLOCK = 2**13  # rows that stay in cache
_PATIENCE, _MOST_STEPS = 25, 100_000  # before S is factored, and in all
_PRODUCTS, _FACTORING = 5e8, 3e10  # the most multiplications spent to form S, and to factor it


class Unsettled(ArithmeticError):
    """Conjugate gradients found no minimum."""


def over_rows(work: Callable[[slice], T], rows: int, width: int = 4) -> list[T]:
    """`work` on a run of the rows for each core."""
    runs = cores.shares(rows, width)
    return cores.in_parallel(lambda run: work(slice(run.start, run.stop)), runs)


def blocks(run: slice, size: int = _BLOCK) -> Iterator[slice]:
    return (slice(at, min(at + size, run.stop)) for at in range(run.start, run.stop, size))


class Dummies:
    """D. Its columns are the levels of each factor in turn, the largest factor's first."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        order = sorted(range(len(factors)), key=lambda i: -len(factors[i]))
        ends = np.cumsum([len(factors[i]) for i in order]).tolist()
        spans = {i: slice(end - len(factors[i]), end) for i, end in zip(order, ends, strict=True)}
        self.spans = [spans[i] for i in range(len(factors))]
        self.rows, self.first, self.size = len(factors[0].codes), ends[0], ends[-1]
        self._index = np.int32 if self.rows * len(factors) < 2**31 else np.int64
        columns = [factors[i].codes + spans[i].start for i in order]
        self.columns = np.stack(columns, axis=1, dtype=self._index)
        self.is_loose = False  # found to link its levels so weakly that S is worth factoring

    def totals(self, values: np.ndarray, weight: Array = None) -> np.ndarray:
        """DᵀW·values."""

        def part(run: slice) -> np.ndarray:
            return (
                self._matrix(self.columns[run], None if weight is None else weight[run], True)
                @ values[run]
            )

        return functools.reduce(np.add, over_rows(part, self.rows, values[0].size))

    def add(self, effects: np.ndarray, to: np.ndarray) -> np.ndarray:
        """Add D·effects in place."""

        def part(run: slice) -> None:
            for rows in blocks(run):
                for column in self.columns[rows].T:
                    to[rows] += effects.take(column, axis=0)

        over_rows(part, self.rows, to[0].size)
        return to

    def others(self, weight: Array = None) -> Array:
        """W·D without the first factor's columns, as a sparse matrix."""
        return self._matrix(self._other_columns, weight, False, self.size - self.first)

    @functools.cached_property
    def members(self) -> Array:
        """The first factor's rows of Dᵀ."""
        return self._matrix(self.columns[:, :1], None, True, self.first).tocsr()

    @functools.cached_property
    def _other_columns(self) -> np.ndarray:
        return self.columns[:, 1:] - self.first

    def _matrix(self, columns: np.ndarray, weight: Array, turned: bool, size: int = 0) -> Array:
        (rows, each), size = columns.shape, size or self.size
        entries = np.ones(columns.size) if weight is None else np.repeat(weight, each)
        parts = entries, columns.ravel(), np.arange(0, columns.size + 1, each, self._index)
        if turned:
            return sparse_view(scipy.sparse.csc_array, parts, (size, rows))
        return sparse_view(scipy.sparse.csr_array, parts, (rows, size))


class Projection:
    """For one weighting of the rows. A level with no weight has an effect of zero."""

    def __init__(self, dummies: Dummies, weight: np.ndarray) -> None:
        self.dummies, self.weight = dummies, weight
        mass = dummies.totals(weight)
        first, rest = np.split(mass, [dummies.first])
        self._inverse = _inverted(first, first > 0)[:, None]
        if not rest.size:
            return
        weighted = dummies.others(weight)
        self._C = dummies.members @ weighted
        is_single = len(dummies.spans) == 2
        self._B = scipy.sparse.diags_array(rest) if is_single else dummies.others().T @ weighted
        C = self._C
        squares = sparse_view(type(C), (C.data**2, C.indices, C.indptr), C.shape)
        self._diagonal = rest - (squares.T @ self._inverse)[:, 0]
        # A level that is a union of the first factor's has nothing left but rounding.
        self._scales = _inverted(self._diagonal, self._diagonal > 1e-12 * np.abs(rest))[:, None]

    def fit(self, totals: np.ndarray, squares: np.ndarray, tol: float = TIGHT) -> np.ndarray:
        """The effects that solve DᵀWD·effects = totals, a column for each variable.

        `squares` is the variables' Σ w·x², which says how much of the totals is rounding.
        """
        first, rest = np.split(totals, [self.dummies.first])
        first = self._inverse * first
        if not rest.size:
            return first
        rest = self._solve(rest - self._C.T @ first, squares, tol)
        return np.vstack([first - self._inverse * (self._C @ rest), rest])

    def remove(self, X: np.ndarray, tol: float = TIGHT) -> tuple[np.ndarray, np.ndarray]:
        """Replace X by its residuals. Gives each column's norm before and after."""
        given = after = self.squares(X)
        for _ in range(3):
            before, totals = after, self.dummies.totals(X, self.weight)
            after = self.squares(self.dummies.add(-self.fit(totals, before, tol), to=X))
            # An error that is small beside a column may be large beside what is left of it.
            if np.all((after > 1e-6 * before) | (after <= 1e-28 * given)):
                break
        return np.sqrt(given), np.sqrt(after)

    def squares(self, X: np.ndarray) -> np.ndarray:
        def part(run: slice) -> np.ndarray:
            return add_up(np.abs(self.weight[rows]) @ X[rows] ** 2 for rows in blocks(run))

        return add_up(over_rows(part, len(X), X.shape[1]))

    def _times(self, V: np.ndarray) -> np.ndarray:
        return self._B @ V - self._C.T @ (self._inverse * (self._C @ V))

    def _solve(self, target: np.ndarray, squares: np.ndarray, tol: float) -> np.ndarray:
        """S⁻¹·target, with a share of its columns for each core."""
        goal = tol**2 * np.sum(self._scales * target**2, axis=0) + 1e-28 * squares
        found = np.zeros_like(target)

        def run(times: Callable, inverse: Callable, steps: int) -> bool:
            def part(own: range) -> bool:
                found[:, own], done = _conjugate_gradients(
                    times, inverse, self._scales, target[:, own], found[:, own], goal[own], steps
                )
                return done

            return all(cores.in_parallel(part, cores.shares(len(goal), self._C.nnz)))

        if self.dummies.is_loose or not run(self._times, self._scales.__mul__, _PATIENCE):
            self.dummies.is_loose = True
            if not run(*self._explicit, _MOST_STEPS):
                raise Unsettled
        return found

    @functools.cached_property
    def _explicit(self) -> tuple[Callable, Callable]:
        """Products with S, and with a rough inverse.

        Few links between levels, as with firms that few workers move between, are what slows
        conjugate gradients. They also make S and its factors sparse.
        """
        C, live = self._C, scipy.sparse.diags_array(1.0 * (self._scales[:, 0] > 0))
        if np.sum(np.diff(C.indptr) ** 2.0) > _PRODUCTS:
            return self._times, self._scales.__mul__
        S = (live @ (self._B - C.T @ (C * self._inverse).tocsr()) @ live).tocsr()
        # The ridge stands in for the levels that would otherwise have to be left out.
        ridged = S + scipy.sparse.diags_array(1e-10 / or_one(self._scales[:, 0]))
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(ridged, symmetric_mode=True)
        places = np.argsort(order)
        reach = places - np.minimum.reduceat(places[ridged.indices], ridged.indptr[:-1])
        if np.sum(reach**2.0) > _FACTORING:
            return S.__matmul__, self._scales.__mul__
        factors = scipy.sparse.linalg.splu(
            ridged.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}
        )
        return S.__matmul__, lambda V: live @ factors.solve(V)


def _conjugate_gradients(
    times: Callable,
    inverse: Callable,
    scales: np.ndarray,
    target: np.ndarray,
    found: np.ndarray,
    goal: np.ndarray,
    steps: int,
) -> tuple[np.ndarray, bool]:
    """For each column by itself, until Σ scales·residual² meets its goal."""
    residual = target - times(found) if found.any() else target
    direction, last = np.zeros_like(target), np.ones(len(goal))
    for _ in range(steps):
        if not (going := ~(np.sum(scales * residual**2, axis=0) <= goal)).any():
            return found, True
        guess = inverse(residual)
        size = np.sum(guess * residual, axis=0)
        direction, last = going * (guess + size / or_one(last) * direction), size
        change = times(direction)
        if not np.all((curvature := np.sum(direction * change, axis=0))[going] > 0):
            break
        length = size / or_one(curvature)
        found, residual = found + length * direction, residual - length * change
    return found, False


def _inverted(values: np.ndarray, usable: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=usable & (values > 1e-300))
