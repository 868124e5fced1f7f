"""The Polyak–Ruppert average of the iterates, and how far it has wandered on the way."""

from typing import NamedTuple

import jax.numpy as jnp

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

    def including(self, iterates: Array, counted: Array) -> "Average":
        """After the rows of `iterates` that are `counted`."""
        dtype, counted = iterates.dtype, counted[:, None]
        t = self.count.real(dtype)
        count = self.count.plus(jnp.sum(counted))
        mean = jnp.where(t == 0, iterates[jnp.argmax(counted)], self.mean)
        sums = jnp.cumsum(jnp.where(counted, iterates - mean + self.error, 0), axis=0)
        shift = sums[-1] / jnp.maximum(count.real(dtype), 1)
        s = t + jnp.cumsum(counted, axis=0, dtype=dtype)
        R = jnp.where(counted, sums - s * shift, 0)
        # Moving the mean changes every earlier Rₛ by −s·shift, and so the moment by this.
        change = shift * t * (t + 1) * (2 * t + 1) / 6
        return Average(
            count,
            *add_compensated((mean, self.error), shift),
            moment=self.moment - change + jnp.sum(s * R, axis=0),
            squares=self.squares + shift * (change - 2 * self.moment) + jnp.sum(R**2, axis=0),
        )

    def along(self, iterates: Array, counted: Array) -> Array:
        """The mean as it stands after each row of `iterates`; the iterate, while there is none."""
        t, counted = self.count.real(iterates.dtype), counted[:, None]
        s = t + jnp.cumsum(counted, axis=0, dtype=iterates.dtype)
        mean = jnp.where(t == 0, iterates[jnp.argmax(counted)], self.mean)
        sums = jnp.cumsum(jnp.where(counted, iterates - mean + self.error, 0), axis=0)
        return jnp.where(s > 0, mean + (sums / jnp.maximum(s, 1) - self.error), iterates)

    def random_scale(self) -> Array:
        """√(V̂ⱼⱼ/t), where V̂ = t⁻² Σ RₛRₛᵀ. It is not a standard error."""
        t = self.count.real(self.mean.dtype)
        return xp.sqrt(xp.maximum(self.squares, 0) / t) / t
