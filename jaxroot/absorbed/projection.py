"""Weighted least squares on the dummies D of some effects.

The effect with the most levels has a diagonal block N of DᵀWD, so is eliminated exactly. That
leaves the Schur complement S = B − CᵀN⁻¹C for the others, which conjugate gradients solve.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, Scalar, epsilon, is_numpy, or_one, sum_by, xp
from jaxroot.core.control import add_up, differentiable_root, following, frozen, loop, on_tracers
from jaxroot.core.krylov import conjugate_gradients
from jaxroot.core.pytrees import static
from jaxroot.data.cpu import in_parallel, shares
from jaxroot.data.sparse import CSR
from jaxroot.data.tables.table import rows_of, sparse_view

T = TypeVar("T")

_BLOCK = 2**13  # rows that stay in cache
TIGHT = 1e-10
_PATIENCE, _MOST_STEPS = 25, 100_000  # before S is factored, and in all
_RIDGE, _ROUNDING = 450, 45  # in multiples of eps
_ROUNDS = 20
_PRODUCTS, _FACTORING = 5e8, 3e10  # the most multiplications spent to form S, and to factor it


def over_rows(work: Callable[[slice], T], rows: int, width: int = 4) -> list[T]:
    """`work` on a run of the rows for each core."""
    runs = shares(rows, width)
    return in_parallel(lambda run: work(slice(run.start, run.stop)), runs)


def blocks(run: slice, size: int = _BLOCK) -> Iterator[slice]:
    return (slice(at, min(at + size, run.stop)) for at in range(run.start, run.stop, size))


def dummies_of(
    levels: Sequence[Array], sizes: Sequence[int], slopes: Sequence[Array] = (), like: Scalar = 0.0
) -> "AnyDummies":
    """From each row's level in each effect, and the numbers of levels. It works where `like` lies.

    The last effects have `slopes` in place of ones. Each follows an effect that is no smaller.
    """
    order, spans = _spans(sizes)
    entries = [([None] * (len(sizes) - len(slopes)) + [*slopes])[i] for i in order]
    if is_numpy(like):
        return Dummies(levels, sizes, entries)
    columns = [jnp.asarray(levels[i]) + spans[i].start for i in order]
    entries = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(like)), entries)
    return DeviceDummies(columns, entries, max(sizes), sum(sizes))


def _times(rows: Array, entries: Array | None) -> Array:
    """Each row times its entry. None stands for ones."""
    return rows if entries is None else (rows.T * entries).T


def _sum(parts: Iterable[Array]) -> Array:
    """NumPy adds the others to the first in place."""
    return functools.reduce(operator.iadd, parts)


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
    entries: list[Array | None]
    first: int = static()
    size: int = static()

    def totals(self, values: Array, weight: Array | None = None) -> Array:
        values, pairs = _times(values, weight), zip(self.columns, self.entries, strict=True)
        return _sum(sum_by(column, values, self.size, x) for column, x in pairs)

    def masses(self, weight: Array) -> Array:
        pairs = zip(self.columns, self.entries, strict=True)
        return _sum(sum_by(column, _times(weight, x), self.size, x) for column, x in pairs)

    def add(self, effects: Array, to: Scalar = 0) -> Array:
        pairs = zip(self.columns, self.entries, strict=True)
        return to + _sum(_times(effects[column], x) for column, x in pairs)

    def schur(self, weight: Array, inverse: Array, rest: Array) -> "_RowSchur":
        return _RowSchur(self, weight, inverse, rest)


class Dummies:
    """D = [D₁ D₂]: the `first` columns are the largest effect's, and D₂ has the others'."""

    def __init__(
        self, levels: Sequence[Array], sizes: Sequence[int], entries: list[Array | None]
    ) -> None:
        (order, self.spans), self.entries = _spans(sizes), entries
        self.rows, self.first, self.size = len(levels[0]), max(sizes), sum(sizes)
        index = np.int32 if self.rows * len(levels) < 2**31 else np.int64
        self.columns = [np.add(levels[i], self.spans[i].start, dtype=index) for i in order]
        self._steps = np.arange(self.rows + 1, dtype=index)
        self.is_loose = False  # whether its levels were found to have few links between them

    def totals(self, values: np.ndarray, weight: Array | None = None, power: int = 1) -> np.ndarray:
        """DᵀW·values, with D's entries to some `power`."""
        weight = self._ones if weight is None else weight

        def part(run: slice) -> Array:
            turned = (
                self._turned(weight[run] if x is None else weight[run] * x[run] ** power, own[run])
                for own, x in zip(self.columns, self.entries, strict=True)
            )
            return _sum(matrix @ values[run] for matrix in turned)

        return _sum(over_rows(part, self.rows, values[0].size))

    def masses(self, weight: np.ndarray) -> np.ndarray:
        """The diagonal of DᵀWD."""
        return self.totals(weight, power=2)

    def add(self, effects: np.ndarray, to: np.ndarray) -> np.ndarray:
        """Add D·effects in place."""

        def part(run: slice) -> None:
            for rows in blocks(run):
                for column, x in zip(self.columns, self.entries, strict=True):
                    own = effects.take(column[rows], axis=0)
                    to[rows] += own if x is None else _times(own, x[rows])

        over_rows(part, self.rows, to[0].size)
        return to

    def schur(self, weight: Array, inverse: Array, rest: Array) -> "_SparseSchur":
        return _SparseSchur(self, weight, inverse, rest)

    def links(self, weight: np.ndarray) -> CSR:
        """D₁ᵀWD₂."""
        pattern, members = self._cells
        parts = members @ weight, pattern.indices, pattern.indptr
        return sparse_view(scipy.sparse.csr_array, parts, pattern.shape)

    def others(self, weight: np.ndarray) -> CSR:
        """D₂ᵀWD₂."""
        pairs = zip(self.columns[1:], self.entries[1:], strict=True)
        turned: CSR = sum(self._turned(_times(self._ones, x), column) for column, x in pairs)
        return (turned[self.first :] * weight).tocsr() @ turned[self.first :].T

    @functools.cached_property
    def _cells(self) -> tuple[CSR, CSR]:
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
        for column, x in zip(self.columns, self.entries, strict=True):
            if x is not None:
                is_own = column[pairs.data] == pairs.indices + self.first
                sums = np.where(is_own, x[pairs.data], sums[0]), *sums[1:]
        pairs.sum_duplicates()
        return pairs, sparse_view(scipy.sparse.csr_array, sums, (pairs.nnz, self.rows))

    @functools.cached_property
    def _ones(self) -> np.ndarray:
        return np.ones(self.rows)

    def _turned(self, entries: np.ndarray, column: np.ndarray) -> "scipy.sparse.csc_array":
        """One factor's part of Dᵀ for some rows, with these entries for its ones."""
        parts = entries, column, self._steps[: len(column) + 1]
        return sparse_view(scipy.sparse.csc_array, parts, (self.size, len(column)))


AnyDummies: TypeAlias = Dummies | DeviceDummies


class Projection:
    """For one weighting of the rows. A level with no weight has an effect of zero."""

    def __init__(self, dummies: AnyDummies, weight: Array) -> None:
        self.dummies, self.weight, weight = dummies, weight, frozen(weight)
        first, rest = xp.split(dummies.masses(weight), [dummies.first])
        self._inverse = _inverted(first, first > 0)[:, None]
        self._mass = or_one(xp.abs(rest))[:, None]
        if rest.size:
            self.schur = dummies.schur(weight, self._inverse, rest)

    def fit(
        self, totals: Array, squares: Scalar = 0, tol: float = TIGHT, must_converge: bool = True
    ) -> Array:
        """The effects that solve DᵀWD·effects = totals, a column for each variable; or NaN.

        `squares` is the variables' Σ w·x², which says how much of the totals is rounding.
        """
        first, rest = xp.split(totals, [self.dummies.first])
        if not len(rest):
            return self._inverse * first
        squares = squares + self._inverse.T @ first**2
        first = self._inverse * first
        rest, is_met = self._solve(rest - self.schur.down(first), squares, tol)
        rest = xp.where(is_met | (not must_converge), rest, np.nan)
        return xp.vstack([first - self._inverse * self.schur.up(rest), rest])

    def residuals(self, X: Array) -> Array:
        """What the regression leaves of each column."""
        return self.differentiable(self.remove(X)[0], X)

    def differentiable(self, left: Array, X: Array) -> Array:
        """What `remove` left of X, as a function of X and of the weights."""

        def attach(left: Array) -> Array:
            effects = differentiable_root(
                lambda effects: self.dummies.totals(self.dummies.add(effects, left), self.weight),
                xp.zeros_like(left, shape=(self.dummies.size, X.shape[1])),
                functools.partial(self.fit, must_converge=False),
            )
            return self.dummies.add(effects, to=left)

        return on_tracers(attach, following(left, X))

    def remove(self, X: Array) -> tuple[Array, Array, Array]:
        """The residuals with no derivative, and each column's norm before and after."""
        # A copy by rows, which products with the dummies then read in place.
        X = frozen(X).flatten().astype(self.weight.dtype, copy=False).reshape(X.shape)
        weight = frozen(self.weight)

        def again(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, X, _, before = state
            X = self.dummies.add(-self.fit(self.dummies.totals(X, weight), before), to=X)
            return count + 1, X, before, self.squares(X)

        def is_open(state: tuple[Array, ...]) -> Array:
            # An error that is small beside a column may be large beside what is left of it.
            count, _, before, after = state
            has_shrunk = (after <= 1e4 * xp.maximum(TIGHT, eps) * before) & (after > floor)
            return (count == 0) | ((count < 3) & has_shrunk.any())

        given, eps = self.squares(X), epsilon(X)
        floor = (_ROUNDING * eps) ** 2 * given
        first: tuple[Array, ...] = np.int32(0), X, given, given
        _, X, _, after = loop(is_open, again, first)
        return X, xp.sqrt(given), xp.sqrt(after)

    def squares(self, X: Array) -> Array:
        return xp.einsum("n,nd,nd->d", xp.abs(frozen(self.weight)), X, X)

    def _solve(self, target: Array, squares: Scalar, tol: float) -> tuple[Array, Array]:
        """S⁻¹·target. S is singular, so each round solves with a ridge for what is still left."""
        schur, eps = self.schur, epsilon(target)
        goal = max(tol, eps) ** 2 * schur.scales.T @ target**2
        per_mass = (schur.scales > 0) / self._mass

        def is_met(found: Array, residual: Array) -> Array:
            rounding = (_ROUNDING * eps) ** 2 * (squares + self._mass.T @ found**2)
            sizes = residual**2
            return ((schur.scales.T @ sizes <= goal) | (per_mass.T @ sizes <= rounding))[0]

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, found, residual = state
            ridge = _RIDGE * eps * self._mass
            found = found + schur.solve(ridge, residual, functools.partial(is_met, found))
            return count + 1, found, target - schur.times(found)

        def is_open(state: tuple[Array, Array, Array]) -> Array:
            return (state[0] < _ROUNDS) & xp.isfinite(state[2]).all() & ~is_met(*state[1:]).all()

        _, found, residual = loop(is_open, improve, (np.int32(0), xp.zeros_like(target), target))
        return found, is_met(found, residual)


class _RowSchur:
    """On a device, where each product reads the rows' levels."""

    def __init__(self, dummies: DeviceDummies, weight: Array, inverse: Array, rest: Array) -> None:
        (first, *others), size, self._weight = dummies.columns, dummies.first, weight
        self._inverse = inverse
        self._first = DeviceDummies([first], [None], 0, size)
        self._others = DeviceDummies([x - size for x in others], dummies.entries[1:], 0, len(rest))
        self.scales = _inverted(rest, rest > 0)[:, None]

    def up(self, V: Array) -> Array:
        """C·V."""
        return self._first.totals(self._others.add(V), self._weight)

    def down(self, U: Array) -> Array:
        """Cᵀ·U."""
        return self._others.totals(self._first.add(U), self._weight)

    def times(self, V: Array) -> Array:
        rows = self._others.add(V)
        means = self._inverse * self._first.totals(rows, self._weight)
        return self._others.totals(self._first.add(-means, to=rows), self._weight)

    def solve(self, ridge: Array, target: Array, is_met: Callable[[Array], Array]) -> Array:
        steps = min(4 * len(target) + _PATIENCE, _MOST_STEPS)
        times, inverse = lambda V: self.times(V) + ridge * V, lambda V: self.scales * V
        return conjugate_gradients(times, target, inverse, is_met, steps)[0]


class _SparseSchur:
    """On the host, where C is formed, so that a product reads no row."""

    def __init__(self, dummies: Dummies, weight: Array, inverse: Array, rest: Array) -> None:
        self._dummies, self._inverse = dummies, inverse
        self._C = C = dummies.links(weight)
        is_single = len(dummies.spans) == 2
        self._B = scipy.sparse.diags_array(rest) if is_single else dummies.others(weight)
        squares = sparse_view(type(C), (C.data**2, C.indices, C.indptr), C.shape)
        diagonal = rest - (squares.T @ inverse)[:, 0]
        # A level that is a union of the first factor's has nothing left but rounding.
        self.scales = _inverted(diagonal, diagonal > 1e-12 * np.abs(rest))[:, None]
        self._explicit: tuple[Callable, Callable] | None = None

    def up(self, V: Array) -> Array:
        return self._C @ V

    def down(self, U: Array) -> Array:
        return self._C.T @ U

    def times(self, V: Array) -> Array:
        def part(levels: slice) -> np.ndarray:
            C = rows_of(self._C, levels)  # a view, unlike SciPy's slice
            parts = C.data, C.indices, C.indptr
            turned = sparse_view(scipy.sparse.csc_array, parts, C.shape[::-1])
            return turned @ (self._inverse[levels] * (C @ V))

        width = V.shape[1] * self._C.nnz // self._dummies.first
        return self._B @ V - add_up(over_rows(part, self._dummies.first, width))

    def solve(self, ridge: Array, target: Array, is_met: Callable[[Array], Array]) -> Array:
        times, inverse, steps = self.times, self.scales.__mul__, _PATIENCE
        if self._dummies.is_loose:
            self._explicit = self._explicit or self._factored(ridge[:, 0])
            times, inverse, steps = *self._explicit, _MOST_STEPS
        found, done = conjugate_gradients(
            lambda V: times(V) + ridge * V, target, inverse, is_met, steps
        )
        if self._dummies.is_loose and not done:
            return found * np.nan
        self._dummies.is_loose |= not done
        return found

    def matrix(self) -> CSR:
        """S."""
        return self._B - self._C.T @ (self._C * self._inverse).tocsr()

    def _factored(self, ridge: Array) -> tuple[Callable, Callable]:
        """Products with S, and with a rough inverse.

        Few links between levels, as with firms that few workers move between, are what slows
        conjugate gradients. They also make S and its factors sparse.
        """
        live = scipy.sparse.diags_array(1.0 * (self.scales[:, 0] > 0))
        if np.sum(np.diff(self._C.indptr) ** 2.0) > _PRODUCTS:
            return self.times, self.scales.__mul__
        S = (live @ self.matrix() @ live).tocsr()
        ridged = S + scipy.sparse.diags_array(ridge)
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(ridged, symmetric_mode=True)
        places = np.argsort(order)
        reach = places - np.minimum.reduceat(places[ridged.indices], ridged.indptr[:-1])
        if np.sum(reach**2.0) > _FACTORING:
            return S.__matmul__, self.scales.__mul__
        factors = scipy.sparse.linalg.splu(
            ridged.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}
        )
        return S.__matmul__, lambda V: live @ factors.solve(V)


def _inverted(values: Array, usable: Array) -> Array:
    usable = usable & (values > 1e8 * np.finfo(values.dtype).tiny)
    return usable / xp.where(usable, values, 1)
