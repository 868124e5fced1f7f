"""The Polyak–Ruppert average of the iterates, and how far it has wandered on the way."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxroot.core.arrays import Array, ratio, xp
from jaxroot.core.control import add_compensated
from jaxroot.core.counter import Counter

# The recent mean weighs iterate s as s to this power, so it reaches back over 1/16 of the path.
_RECENCY = 16
# Prewhitening in full would restore all of memory²·variance. Its estimate is noisy, and in
# simulations of memories from 0.4% to 20% of the path this share covered nearest to 95%.
_RESTORED = 0.6
# A steady drift shows a memory of 4.4 times the path, and a random walk one of about 0.6.
_DRIFTING = 2.0


class Average(NamedTuple):
    """With θ̄ₛ the mean of the first s iterates, and Rₛ = s·(θ̄ₛ − θ̄ₜ).

    Sums are kept about the current mean: raw sums lose every digit in float32.
    """

    count: Counter  # type: ignore[assignment]  # t
    mean: Array  # θ̄ₜ
    error: Array  # the rounding in `mean`
    moment: Array  # Σ s·Rₛ
    squares: Array  # Σ Rₛ²
    recent: Array  # mₜ − θ̄ₜ, where mₛ is the mean of the recent iterates
    far: Array  # Σ s·(θₛ − θ̄ₛ)²
    near: Array  # Σ s·(θₛ − mₛ)²

    @classmethod
    def empty(cls, theta: Array) -> "Average":
        zeros = xp.zeros_like(theta)
        return cls(Counter(), theta, *[zeros] * 6)

    def including(self, iterates: Array, first: Array, last: Array) -> "Average":
        """After the rows of `iterates` from `first` up to `last`."""
        dtype, t = iterates.dtype, self.count.real(iterates.dtype)
        mean, terms, s, counted = self._about_mean(iterates, first, last)
        # With Wₛ = (s/t)¹⁶ at the new t, the recent mean is Σ (Wⱼ − Wⱼ₋₁)·θⱼ over Wₛ.
        before, W = ((x / jnp.maximum(s[-1], 1)) ** _RECENCY for x in (t, s))
        weights = -W * jnp.expm1(_RECENCY * jnp.log1p(-1 / jnp.maximum(s, 1)))
        sums, weighted = jnp.split(_running_sums(jnp.hstack([terms, weights * terms])), 2, axis=1)
        recent = (before * self.recent + weighted) / jnp.where(W > 0, W, 1)
        far, near = (
            jnp.sum(jnp.where(counted, s * (terms - centre) ** 2, 0), axis=0)
            for centre in (sums / jnp.maximum(s, 1), recent)
        )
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
            recent=recent[-1] - shift,
            far=self.far + far,
            near=self.near + near,
        )

    def along(self, iterates: Array, first: Array, last: Array) -> Array:
        """The mean as it stands after each of those rows; the iterate, while there is none."""
        mean, terms, s, _ = self._about_mean(iterates, first, last)
        offset = _running_sums(terms) / jnp.maximum(s, 1) - self.error
        return jnp.where(s > 0, mean + offset, iterates)

    @property
    def variance(self) -> Array:
        """That of one iterate, with the late ones counting most."""
        t = xp.maximum(self.count.real(self.mean.dtype), 1)
        return self.far / t / ((t + 1) / 2)

    @property
    def memory(self) -> Array:
        """For how long an iterate's error lasts, as a share of the path.

        If that is ρ, the variance about the recent mean is the whole variance over 1 + 16ρ.
        """
        return xp.maximum(ratio(self.far, self.near) - 1, 0) / _RECENCY

    @property
    def has_settled(self) -> Array:
        """Whether the iterates wander about a point, rather than head for one."""
        return xp.all(self.memory < _DRIFTING)

    def random_scale(self) -> Array:
        """√(V̂ⱼⱼ/t), where V̂ = t⁻² Σ RₛRₛᵀ, corrected for memory. It is not a standard error.

        The quantiles take R for a Brownian bridge. Iterates that remember their errors make a
        smoother path, whose squares fall short of the bridge's by about memory²·variance.
        """
        t, memory = self.count.real(self.mean.dtype), xp.minimum(self.memory, _DRIFTING)
        bridge = xp.maximum(self.squares, 0) / t / t / t
        return xp.sqrt(bridge + _RESTORED * memory**2 * self.variance)

    def _about_mean(self, iterates: Array, first: Array, last: Array) -> tuple[Array, ...]:
        """A point near the mean; each row less that; the count at each; and which count."""
        rows, t = jnp.arange(len(iterates))[:, None], self.count.real(iterates.dtype)
        counted = (rows >= first) & (rows < last)
        mean = jnp.where(
            t == 0, lax.dynamic_index_in_dim(iterates, first, keepdims=False), self.mean
        )
        s = t + jnp.maximum(jnp.minimum(rows + 1, last) - first, 0).astype(iterates.dtype)
        return mean, jnp.where(counted, iterates - mean + self.error, 0), s, counted


def _running_sums(terms: Array) -> Array:
    if len(terms) == 1:
        return terms
    return lax.platform_dependent(terms, cpu=_one_by_one, default=lambda x: jnp.cumsum(x, axis=0))


def _one_by_one(terms: Array) -> Array:
    """For a CPU, XLA makes `cumsum` into eight functions, all slow to compile."""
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
