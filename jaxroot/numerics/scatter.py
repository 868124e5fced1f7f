"""Σ = E[HHᵀ], factored once: the yardstick that turns G into standard errors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxroot.numerics.floats import all_finite, epsilon, or_one, ratio


class Scatter(NamedTuple):
    spread: Array  # each equation's root mean square
    factor: Array | None  # Cholesky factor of the correlations; None if only `spread` is known
    degenerate: Array  # some combination of the equations has no noise to measure by

    @classmethod
    def of(cls, second_moments: Array, eps: float | None = None) -> "Scatter":
        """Factor Σ, given whole or as its diagonal, whose entries have relative error `eps`."""
        if second_moments.ndim == 1:
            return cls(jnp.sqrt(second_moments), None, jnp.bool_(False))
        ridge = 100 * (eps or epsilon(second_moments))
        spread = jnp.sqrt(jnp.diagonal(second_moments))
        identity = jnp.eye(len(spread), dtype=spread.dtype)
        correlation = second_moments / or_one(spread) / or_one(spread)[:, None]
        factor = lax.linalg.cholesky(correlation + ridge * identity, symmetrize_input=False)
        factor = jnp.where(all_finite(factor), factor, ridge**0.5 * identity)
        return cls(spread, factor, jnp.min(jnp.diagonal(factor)) ** 2 < 10 * ridge)

    def length(self, value: Array) -> Array:
        """√(GᵀΣ⁻¹G)."""
        # A spread that overflowed must not make G look small.
        standard = ratio(value, jnp.where(jnp.isfinite(self.spread), self.spread, 0))
        if self.factor is not None:
            standard = solve_triangular(self.factor, standard, lower=True)
        length = jnp.linalg.norm(standard)
        return jnp.where(jnp.isnan(length), jnp.inf, length)
