"""A mean Jacobian A, factored once, that answers questions free of units."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import repeat
from jaxroot.core.floats import all_finite, epsilon, or_one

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
        eps = eps or epsilon(matrix)
        rows, columns = equilibrate(matrix)
        scaled = rows[:, None] * matrix * columns
        inverse = xp.linalg.inv(scaled)
        condition = _unit_free_condition(scaled, inverse)
        full_rank = condition * eps < _RANK_MARGIN
        sign = xp.where(xp.trace(scaled) > 0, -1, 1).astype(matrix.dtype)
        symmetric = xp.max(xp.abs(scaled - scaled.T)) <= eps**0.5
        bowl = xp.linalg.cholesky(-sign * scaled)
        inverse = xp.where(full_rank, inverse, xp.diag(-sign * xp.ones_like(rows)))
        return cls(
            matrix=matrix,
            inverse=columns[:, None] * inverse * rows,
            units=columns,
            condition=condition,
            full_rank=full_rank,
            sign=sign,
            symmetric=symmetric,
            definite=full_rank & symmetric & all_finite(bowl),
        )

    def newton(self, value: Array) -> Array:
        """The step −A⁻¹G, for each G along the last axis."""
        return -value @ self.inverse.T

    def downhill(self, value: Array) -> Array:
        """P·G for a positive definite P that is as near to −sign·A⁻¹ as is known to be safe."""
        return xp.where(self.definite, self.sign * self.newton(value), self.units**2 * value)

    def bound(self, size: Array) -> Array:
        """|A|·size: how far G can move when each parameter moves by its `size`."""
        return xp.abs(self.matrix) @ size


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


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """Row and column factors that bring the largest entries near 1, and keep symmetry (Ruiz)."""
    both = xp.abs(matrix), xp.abs(matrix.T)

    def balance(_: int, factors: Array) -> Array:
        largest = xp.stack(
            [(size * other).max(axis=1) for size, other in zip(both, factors[::-1], strict=True)]
        )
        return factors / xp.sqrt(or_one(factors * largest))

    start = 1 / xp.sqrt(or_one(xp.diagonal(both[0])))
    rows, columns = repeat(4, balance, xp.stack([start, start]))
    return rows, columns


def _unit_free_condition(matrix: Array, inverse: Array) -> Array:
    """The spectral radius of |A⁻¹||A|: the least condition number in any units (Bauer)."""
    forward, backward = xp.abs(matrix), xp.abs(inverse)

    def power(_: int, vector: Array) -> Array:
        return backward @ (forward @ (vector / or_one(vector.max())))

    radius = repeat(5, power, xp.ones_like(matrix[0])).max()
    return xp.where(xp.isnan(radius), np.inf, radius)
