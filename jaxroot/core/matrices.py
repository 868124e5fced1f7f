"""The mean Jacobian A and the meat Σ, each factored once to answer questions free of units."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, all_finite, epsilon, matvec, or_one, solve_lower, xp
from jaxroot.core.control import frozen, loop, repeat, when
from jaxroot.core.devices import offloaded

# Rounding in the sums leaves an exactly singular A with a condition near 0.1/eps or above.
_RANK_MARGIN = 0.01


class Jacobian(NamedTuple):
    matrix: Array
    inverse: Array  # a diagonal stand-in where there is none
    units: Array  # a natural size for each parameter, up to one common factor
    condition: Array
    full_rank: Array
    sign: Array  # −1 if H is written like a gradient, +1 if like a score
    symmetric: Array
    definite: Array  # −sign·A is positive definite: G is the slope of a convex bowl

    @classmethod
    def of(cls, matrix: Array, eps: float | None = None) -> "Jacobian":
        """Factor `matrix`, whose entries have relative error `eps`."""
        return _factored(matrix, eps or epsilon(matrix))._replace(matrix=matrix)

    def newton(self, value: Array) -> Array:
        """The step −A⁻¹G, for each G along the last axis."""
        return -matvec(self.inverse, value)

    def downhill(self, value: Array) -> Array:
        """P·G for a positive definite P that is as near to −sign·A⁻¹ as is known to be safe."""
        return xp.where(self.definite, self.sign * self.newton(value), self.units**2 * value)

    def bound(self, size: Array) -> Array:
        """|A|·size: how far G can move when each parameter moves by its `size`."""
        return matvec(xp.abs(self.matrix), size)


@offloaded
def _factored(matrix: Array, eps: float) -> Jacobian:
    rows, columns = equilibrate(matrix)
    scaled = rows[:, None] * matrix * columns
    inverse = xp.linalg.inv(scaled)
    condition = _unit_free_condition(scaled, inverse)
    full_rank = condition * eps < _RANK_MARGIN
    sign = xp.where(xp.trace(scaled) > 0, -1, 1).astype(matrix.dtype)
    symmetric = xp.max(xp.abs(scaled - scaled.T)) <= eps**0.5
    definite = when(
        full_rank & symmetric,
        lambda: all_finite(xp.linalg.cholesky(-sign * frozen(scaled))),
        np.False_,
    )
    inverse = xp.where(full_rank, inverse, xp.diag(-sign * xp.ones_like(rows)))
    return Jacobian(
        matrix=matrix[:0],  # which the caller has
        inverse=columns[:, None] * inverse * rows,
        units=columns,
        condition=condition,
        full_rank=full_rank,
        sign=sign,
        symmetric=symmetric,
        definite=definite,
    )


class DiagonalJacobian(NamedTuple):
    """The diagonal of A, standing in for it where d×d does not fit."""

    matrix: Array
    units: Array
    full_rank: Array  # as far as a diagonal can tell: the verdict checks the rest
    sign: Array
    gains: Array  # −1/A
    inverse_size: Array  # 1/|A|

    @classmethod
    def of(cls, diagonal: Array, eps: float | None = None) -> "DiagonalJacobian":
        sign = xp.where(xp.sum(xp.sign(diagonal)) > 0, -1, 1).astype(diagonal.dtype)
        inverse = 1 / or_one(xp.abs(diagonal))
        gains = xp.where(diagonal == 0, sign, -xp.sign(diagonal)) * inverse
        return cls(diagonal, xp.sqrt(inverse), all_finite(diagonal), sign, gains, inverse)

    def newton(self, value: Array) -> Array:
        return self.gains * value

    def downhill(self, value: Array) -> Array:
        return self.inverse_size * value

    def bound(self, size: Array) -> Array:
        return xp.abs(self.matrix) * size


class Unfactored(NamedTuple):
    """A or Σ, or its diagonal, where each step needs another part of it."""

    matrix: Array

    @property
    def full_rank(self) -> Array:
        """As far as is known."""
        return np.False_

    @property
    def spread(self) -> Array:
        return xp.sqrt(xp.abs(self.matrix if self.matrix.ndim == 1 else xp.diagonal(self.matrix)))

    @property
    def units(self) -> Array:
        return 1 / or_one(self.spread)

    def newton(self, value: Array) -> Array:
        if self.matrix.ndim == 1:
            return -value / self.matrix
        return -xp.linalg.solve(self.matrix, value)

    def bound(self, size: Array) -> Array:
        return xp.abs(self.matrix) * size if self.matrix.ndim == 1 else xp.abs(self.matrix) @ size


AnyJacobian = Jacobian | DiagonalJacobian


def distance(jacobian: AnyJacobian, value: Array) -> Array:
    """The length of the Newton step in natural units: a measure of progress."""
    return xp.linalg.norm(jacobian.newton(value) / jacobian.units)


class _Balance(NamedTuple):
    rows: Array
    columns: Array
    rounds: Array  # that are left


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """Row and column factors that bring the largest entries near 1, and keep symmetry (Ruiz)."""
    sizes = xp.abs(frozen(matrix))

    def balance(last: _Balance) -> _Balance:
        scaled = last.rows[:, None] * sizes * last.columns
        across, down = (or_one(scaled.max(axis=axis)) for axis in (1, 0))
        is_done = xp.all(abs(across - 1) + abs(down - 1) < 1e-3)  # at once, if it is definite
        rounds = xp.where(is_done, 0, last.rounds - 1)
        return _Balance(last.rows / xp.sqrt(across), last.columns / xp.sqrt(down), rounds)

    start = 1 / xp.sqrt(or_one(xp.diagonal(sizes)))
    return loop(lambda last: last.rounds > 0, balance, _Balance(start, start, np.int32(4)))[:2]


def _unit_free_condition(matrix: Array, inverse: Array) -> Array:
    """The spectral radius of |A⁻¹||A|: the least condition number in any units (Bauer)."""
    forward, backward = xp.abs(matrix), xp.abs(inverse)

    def power(_: Array, vector: Array) -> Array:
        return matvec(backward, matvec(forward, vector) / or_one(vector.max()))

    radius = repeat(5, power, xp.ones_like(matrix[0])).max()
    return xp.where(xp.isnan(radius), np.inf, radius)


class Meat(NamedTuple):
    spread: Array  # each equation's root mean square
    factor: Array | None  # Cholesky factor of the correlations; None if only `spread` is known
    divisor: Array  # the spread, but tiny where that is zero or has overflowed
    degenerate: Array  # some combination of the equations has no noise to measure by

    @classmethod
    def of(cls, second_moments: Array, eps: float | None = None) -> "Meat":
        """Factor Σ, given whole or as its diagonal, whose entries have relative error `eps`."""
        if second_moments.ndim == 1:
            spread = xp.sqrt(second_moments)
            return cls(spread, None, _divisor(spread), np.False_)
        ridge = 100 * (eps or epsilon(second_moments))
        spread = xp.sqrt(xp.diagonal(second_moments))
        factor = _of_correlations(second_moments, spread, ridge)
        return cls(spread, factor, _divisor(spread), xp.min(xp.diagonal(factor)) ** 2 < 10 * ridge)

    @property
    def whitener(self) -> Array:
        """W, for which WΣWᵀ = I."""
        scaling = xp.diag(1 / or_one(self.spread))
        return scaling if self.factor is None else solve_lower(self.factor, scaling)

    def length(self, value: Array) -> Array:
        """√(GᵀΣ⁻¹G)."""
        standard = value / self.divisor
        if self.factor is not None:
            standard = solve_lower(self.factor, standard)
        length = xp.linalg.norm(standard)
        return xp.where(xp.isnan(length), np.inf, length)


@offloaded
def _of_correlations(second_moments: Array, spread: Array, ridge: float) -> Array:
    identity = xp.diag(xp.ones_like(spread))
    correlation = second_moments / or_one(spread) / or_one(spread)[:, None]
    factor = xp.linalg.cholesky(correlation + ridge * identity)
    return xp.where(all_finite(factor), factor, ridge**0.5 * identity)


def _divisor(spread: Array) -> Array:
    # A spread that overflowed must not make G look small.
    return xp.maximum(xp.where(xp.isfinite(spread), spread, 0), np.finfo(spread.dtype).tiny)
