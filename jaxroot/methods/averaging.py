"""The Polyak–Ruppert average of the iterates, and how far it has wandered on the way."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import add_compensated
from jaxroot.core.counter import Counter


class Average(NamedTuple):
    """With θ̄ₛ the mean of the first s iterates, and Rₛ = s·(θ̄ₛ − θ̄ₜ).

    Sums are kept about the current mean: raw sums lose every digit in float32.
    """

    count: Counter  # type: ignore[assignment]  # t
    mean: Array  # θ̄ₜ
    error: Array  # the rounding in `mean`
    moment: Array  # Σ s·Rₛ
    squares: Array  # Σ Rₛ²

    @classmethod
    def empty(cls, theta: Array) -> "Average":
        zeros = xp.zeros_like(theta)
        return cls(Counter(), theta, zeros, zeros, zeros)

    def including(self, iterates: Array, first: Array, last: Array) -> "Average":
        """After the rows of `iterates` from `first` up to `last`."""
        dtype, t = iterates.dtype, self.count.real(iterates.dtype)
        mean, sums, s, counted = self._running(iterates, first, last)
        count = self.count.plus(jnp.maximum(last - first, 0))
        shift = sums[-1] / jnp.maximum(count.real(dtype), 1)
        R = jnp.where(counted, sums - s * shift, 0)
        # Moving the mean changes every earlier Rₛ by −s·shift, and so the moment by this.
        change = shift * t * (t + 1) * (2 * t + 1) / 6
        return Average(
            count,
            *add_compensated((mean, self.error), shift),
            moment=self.moment - change + jnp.sum(s * R, axis=0),
            squares=self.squares + shift * (change - 2 * self.moment) + jnp.sum(R**2, axis=0),
        )

    def along(self, iterates: Array, first: Array, last: Array) -> Array:
        """The mean as it stands after each of those rows; the iterate, while there is none."""
        mean, sums, s, _ = self._running(iterates, first, last)
        return jnp.where(s > 0, mean + (sums / jnp.maximum(s, 1) - self.error), iterates)

    def random_scale(self) -> Array:
        """√(V̂ⱼⱼ/t), where V̂ = t⁻² Σ RₛRₛᵀ. It is not a standard error."""
        t = self.count.real(self.mean.dtype)
        return xp.sqrt(xp.maximum(self.squares, 0) / t) / t

    def _running(self, iterates: Array, first: Array, last: Array) -> tuple[Array, ...]:
        """A point near the mean; for each row, the sum about it and the count; and which count."""
        rows, t = jnp.arange(len(iterates))[:, None], self.count.real(iterates.dtype)
        counted = (rows >= first) & (rows < last)
        mean = jnp.where(
            t == 0, lax.dynamic_index_in_dim(iterates, first, keepdims=False), self.mean
        )
        terms = jnp.where(counted, iterates - mean + self.error, 0)
        sums = lax.platform_dependent(
            terms, cpu=_one_by_one, default=lambda x: jnp.cumsum(x, axis=0)
        )
        s = t + jnp.maximum(jnp.minimum(rows + 1, last) - first, 0).astype(iterates.dtype)
        return mean, sums, s, counted


def _one_by_one(terms: Array) -> Array:
    """Running sums. For a CPU, XLA makes `cumsum` into eight functions, all slow to compile."""
    return lax.scan(lambda total, term: (total + term,) * 2, jnp.zeros_like(terms[0]), terms)[1]


@functools.lru_cache
def random_scaling_quantile(level: float) -> float:
    """The q that the error over `random_scale` exceeds in size with probability 1 − level.

    That probability is (2/π)·∫ √(u/sinh u) dφ from 0 to π/2, with u = q/sin φ.
    """
    nodes, weights = np.polynomial.legendre.leggauss(400)
    sines = np.sin((nodes + 1) * math.pi / 4)

    def tail(q: float) -> float:
        u = q / sines
        return weights @ (np.sqrt(2 * u / -np.expm1(-2 * u)) * np.exp(-u / 2)) / 2

    return scipy.optimize.brentq(lambda q: tail(q) - (1 - level), 1e-100, 100)
