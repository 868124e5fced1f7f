"""Weighted least squares on the dummies D of some effects.

The effect with the most levels has a diagonal block N of DᵀWD, so is eliminated exactly. That
leaves the Schur complement S = B − CᵀN⁻¹C for the others, which conjugate gradients solve.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy

from jaxroot.absorbed.dummies import AnyDummies, DeviceDummies, Dummies, over_rows
from jaxroot.core.arrays import Array, is_numpy, xp
from jaxroot.core.control import add_up, differentiable_root, frozen, loop
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.krylov import conjugate_gradients
from jaxroot.data.tables.table import Table, sparse_view

TIGHT = 1e-10
_PATIENCE, _MOST_STEPS = 25, 100_000  # before S is factored, and in all
_RIDGE, _ROUNDING = 450, 45  # in multiples of eps
_ROUNDS = 20
_PRODUCTS, _FACTORING = 5e8, 3e10  # the most multiplications spent to form S, and to factor it


class Projection:
    """For one weighting of the rows. A level with no weight has an effect of zero."""

    def __init__(self, dummies: AnyDummies, weight: Array) -> None:
        self.dummies, self.weight, weight = dummies, weight, frozen(weight)
        first, rest = xp.split(dummies.totals(weight), [dummies.first])
        self._inverse, self._mass = (
            _inverted(first, first > 0)[:, None],
            or_one(xp.abs(rest))[:, None],
        )
        if rest.size:
            kind = _SparseSchur if isinstance(dummies, Dummies) else _RowSchur
            self._schur = kind(dummies, weight, self._inverse, rest)  # type: ignore[arg-type]

    def fit(
        self, totals: Array, squares: Array = 0, tol: float = TIGHT, must_converge: bool = True
    ) -> Array:
        """The effects that solve DᵀWD·effects = totals, a column for each variable; or NaN.

        `squares` is the variables' Σ w·x², which says how much of the totals is rounding.
        """
        first, rest = xp.split(totals, [self.dummies.first])
        if not rest.size:
            return self._inverse * first
        squares = squares + self._inverse.T @ first**2
        first = self._inverse * first
        rest, is_met = self._solve(rest - self._schur.down(first), squares, tol)
        rest = xp.where(is_met | (not must_converge), rest, np.nan)
        return xp.vstack([first - self._inverse * self._schur.up(rest), rest])

    def residuals(self, X: Array) -> Array:
        """What the regression leaves of each column."""
        dummies, left = self.dummies, self.remove(frozen(X).astype(self.weight.dtype))[0]
        if is_numpy(left):
            return left
        left = X + (left - frozen(X))
        effects = differentiable_root(
            lambda effects: dummies.totals(dummies.add(effects, to=left), self.weight),
            xp.zeros_like(X, shape=(dummies.size, X.shape[1])),
            functools.partial(self.fit, must_converge=False),
        )
        return dummies.add(effects, to=left)

    def remove(self, X: Array) -> tuple[Array, Array, Array]:
        """The same with no derivative, and each column's norm before and after. X is used up."""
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
        _, X, _, after = loop(is_open, again, (np.int32(0), X, given, given))
        return X, xp.sqrt(given), xp.sqrt(after)

    def squares(self, X: Array) -> Array:
        return xp.einsum("n,nd,nd->d", xp.abs(frozen(self.weight)), X, X)

    def _solve(self, target: Array, squares: Array, tol: float) -> tuple[Array, Array]:
        """S⁻¹·target. S is singular, so each round solves with a ridge for what is still left."""
        schur, eps = self._schur, epsilon(target)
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
        self._dummies, self._weight, self._inverse = dummies, weight, inverse
        self._first, self._others = dummies.split()
        self.scales = _inverted(rest, rest > 0)[:, None]

    def up(self, V: Array) -> Array:
        """C·V."""
        return self._first.totals(self._others.add(V, to=0), self._weight)

    def down(self, U: Array) -> Array:
        """Cᵀ·U."""
        return self._others.totals(self._first.add(U, to=0), self._weight)

    def times(self, V: Array) -> Array:
        rows = self._others.add(V, to=0)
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
            C = Table([self._C], None, None)[levels].leaves[0]  # a view, unlike SciPy's slice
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

    def _factored(self, ridge: Array) -> tuple[Callable, Callable]:
        """Products with S, and with a rough inverse.

        Few links between levels, as with firms that few workers move between, are what slows
        conjugate gradients. They also make S and its factors sparse.
        """
        C, live = self._C, scipy.sparse.diags_array(1.0 * (self.scales[:, 0] > 0))
        if np.sum(np.diff(C.indptr) ** 2.0) > _PRODUCTS:
            return self.times, self.scales.__mul__
        S = (live @ (self._B - C.T @ (C * self._inverse).tocsr()) @ live).tocsr()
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
