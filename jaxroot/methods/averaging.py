"""The Polyak–Ruppert average of the iterates, and how far it has wandered on the way."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxroot.core.arrays import Array, PyTree, ratio, xp
from jaxroot.core.control import add_compensated
from jaxroot.core.counter import Counter

# The recent mean moves so many times as fast as the mean, so reaches back over 1/16 of the path.
_RECENCY = 16
# Prewhitening in full would restore all of memory²·variance. Its estimate is noisy, and in
# simulations of memories from 0.4% to 10% of the path this share covered nearest to 95%.
_RESTORED = 0.6
# A longer memory is often underestimated, but then the mean lags far behind the root. This share of
# the lag kept the simulated coverage, and seldom widened an interval that had no need of it.
_LAG_SHARE = 0.8
# Half of all random walks show a memory below 0.4. So with no lag to go by, a memory this long is
# charged this share of an iterate's variance. More would over-cover under the usual decaying steps.
_LONG, _CHARGED = 0.3, 0.2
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

    def including(
        self, iterates: Array, first: Array, last: Array | int
    ) -> tuple["Average", Array]:
        """After the rows of `iterates` from `first` up to `last`; and the mean after each row.

        While there is no mean, the iterate stands for it.
        """
        dtype, rows = iterates.dtype, jnp.arange(len(iterates), dtype=np.int32)
        t, count = self.count.real(dtype), self.count.plus(jnp.maximum(last - first, 0))
        mean = jnp.where(t == 0, iterates[jnp.maximum(last - 1, 0)], self.mean)

        def add(sums: tuple[Array, ...], given: tuple[Array, Array]) -> tuple[PyTree, Array]:
            """The chunk's own sums, about `mean`. One small loop is quick to compile."""
            (total, moment, squares, recent, far, near), (row, theta) = sums, given
            s = jnp.maximum(t + (jnp.minimum(row + 1, last) - first).astype(dtype), 1)
            counts = ((row >= first) & (row < last)).astype(dtype)
            term = theta - mean + self.error
            total, weight = total + counts * term, counts * s
            recent += counts * _RECENCY / (s + (_RECENCY - 1)) * (term - recent)
            moment, squares = moment + weight * total, squares + counts * total**2
            far, near = (
                far + weight * (term - total * (1 / s)) ** 2,
                near + weight * (term - recent) ** 2,
            )
            shown = jnp.where((t > 0) | (row >= first), mean + (total / s - self.error), theta)
            return (total, moment, squares, recent, far, near), shown

        zeros = jnp.zeros_like(mean)
        start = zeros, zeros, zeros, self.recent + zeros, zeros, zeros
        (total, moment, squares, recent, far, near), means = lax.scan(add, start, (rows, iterates))
        # Moving the mean changes every Rₛ by −s·shift, and so the moment by `change`.
        t, moment = count.real(dtype), self.moment + moment
        shift = total / jnp.maximum(t, 1)
        change = shift * t * (t + 1) * (2 * t + 1) / 6
        return Average(
            count,
            *add_compensated((mean, self.error), shift),
            moment=moment - change,
            squares=self.squares + (squares + shift * (change - 2 * moment)),
            recent=recent - shift,
            far=self.far + far,
            near=self.near + near,
        ), means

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

    def random_scale(self, lag: Array | None = None) -> Array:
        """√(V̂ⱼⱼ/t), where V̂ = t⁻² Σ RₛRₛᵀ, corrected for memory. It is not a standard error.

        The quantiles take R for a Brownian bridge. Iterates that remember their errors make a
        smoother path, whose squares fall short of the bridge's by about memory²·variance.
        `lag` is the distance from the mean to the root of the same samples, if that is known.
        """
        t, memory = self.count.real(self.mean.dtype), xp.minimum(self.memory, _DRIFTING)
        bridge = xp.maximum(self.squares, 0) / t / t / t
        charged = _CHARGED * xp.minimum(memory / _LONG, 1) ** 3 if lag is None else 0
        scale = xp.sqrt(bridge + xp.maximum(_RESTORED * memory**2, charged) * self.variance)
        return scale if lag is None else xp.maximum(scale, _LAG_SHARE * abs(lag))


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
