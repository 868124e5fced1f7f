"""Weighted least squares on the dummies D of some effects.

The effect with the most levels has a diagonal block N of DᵀWD, so is eliminated exactly. That
leaves S = B − CᵀN⁻¹C for the others, which conjugate gradients solve without reading a row.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy

from jaxroot.absorbed.dummies import Dummies, blocks, over_rows
from jaxroot.core.control import add_up
from jaxroot.core.floats import or_one
from jaxroot.data import cores
from jaxroot.data.table import sparse_view

TIGHT = 1e-10
_PATIENCE, _MOST_STEPS = 25, 100_000  # before S is factored, and in all
_PRODUCTS, _FACTORING = 5e8, 3e10  # the most multiplications spent to form S, and to factor it


class Unsettled(ArithmeticError):
    """Conjugate gradients found no minimum."""


class Projection:
    """For one weighting of the rows. A level with no weight has an effect of zero."""

    def __init__(self, dummies: Dummies, weight: np.ndarray) -> None:
        self.dummies, self.weight = dummies, weight
        mass = dummies.totals(weight)
        first, rest = np.split(mass, [dummies.first])
        self._inverse = _inverted(first, first > 0)[:, None]
        if not rest.size:
            return
        self._mass = np.abs(rest)[:, None]
        self._C = C = dummies.links(weight)
        is_single = len(dummies.spans) == 2
        self._B = scipy.sparse.diags_array(rest) if is_single else dummies.others(weight)
        squares = sparse_view(type(C), (C.data**2, C.indices, C.indptr), C.shape)
        diagonal = rest - (squares.T @ self._inverse)[:, 0]
        # A level that is a union of the first factor's has nothing left but rounding.
        self._scales = _inverted(diagonal, diagonal > 1e-12 * np.abs(rest))[:, None]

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
        goal, found = tol**2 * np.sum(self._scales * target**2, axis=0), np.zeros_like(target)
        per_mass = (self._scales > 0) / or_one(self._mass)

        def run(times: Callable, inverse: Callable, steps: int) -> bool:
            def part(own: range) -> bool:
                def is_met(residual: np.ndarray, found: np.ndarray) -> np.ndarray:
                    # S is singular, so going on to fit the rounding of its products would diverge.
                    rounding = 1e-28 * (squares[own] + self._mass.T @ found**2)
                    sizes = residual**2
                    return (self._scales.T @ sizes <= goal[own]) | (per_mass.T @ sizes <= rounding)

                given = target[:, own], found[:, own]
                found[:, own], done = _conjugate_gradients(times, inverse, is_met, *given, steps)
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
        ridged = S + scipy.sparse.diags_array(1e-13 * or_one(self._mass[:, 0]))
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
    is_met: Callable,
    target: np.ndarray,
    found: np.ndarray,
    steps: int,
) -> tuple[np.ndarray, bool]:
    """For each column by itself, until `is_met(residual, found)`."""
    residual = target - times(found) if found.any() else target
    direction, last = np.zeros_like(target), np.ones(target.shape[1])
    for _ in range(steps):
        if not (going := ~is_met(residual, found)[0]).any():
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
