"""Σ = E[HHᵀ], factored once: the meat of the sandwich, which turns G into standard errors."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, solve_lower, xp
from jaxroot.core.floats import all_finite, epsilon, or_one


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
        identity = xp.diag(xp.ones_like(spread))
        correlation = second_moments / or_one(spread) / or_one(spread)[:, None]
        factor = xp.linalg.cholesky(correlation + ridge * identity)
        factor = xp.where(all_finite(factor), factor, ridge**0.5 * identity)
        return cls(spread, factor, _divisor(spread), xp.min(xp.diagonal(factor)) ** 2 < 10 * ridge)

    def length(self, value: Array) -> Array:
        """√(GᵀΣ⁻¹G)."""
        standard = value / self.divisor
        if self.factor is not None:
            standard = solve_lower(self.factor, standard)
        length = xp.linalg.norm(standard)
        return xp.where(xp.isnan(length), np.inf, length)


def _divisor(spread: Array) -> Array:
    # A spread that overflowed must not make G look small.
    return xp.maximum(xp.where(xp.isfinite(spread), spread, 0), np.finfo(spread.dtype).tiny)
