"""`jax.scipy.special`, with the quantile of Student's t, which JAX lacks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

# Fisher's series for a t quantile in powers of 1/df. Each term is z times a polynomial in z².
_FISHER = (
    np.array([1, 1]) / 4,
    np.array([5, 16, 3]) / 96,
    np.array([3, 19, 17, -15]) / 384,
    np.array([79, 776, 1482, -1920, -945]) / 92160,
)


def __getattr__(name: str) -> Callable[..., jax.Array]:
    return getattr(jax.scipy.special, name)


def stdtrit(df: jax.Array, tail: jax.Array) -> jax.Array:
    """The t with P(T < t) = tail, for a tail below ½. It has no derivative."""
    df, tail = jax.lax.stop_gradient(jnp.broadcast_arrays(1.0 * df, tail))
    z = -jax.scipy.special.ndtri(tail)
    series = z + z * sum(
        jnp.polyval(c.astype(z.dtype), z**2) / df**k for k, c in enumerate(_FISHER, 1)
    )
    # Beyond these, the series is more exact than the incomplete beta function.
    few = jnp.minimum(df, most := 2000 if series.dtype == np.float64 else 40)

    def excess(u: jax.Array) -> jax.Array:
        beyond = jax.scipy.special.betainc(few / 2, 0.5, few / (few + jnp.exp(2 * u)))
        return jnp.log(beyond / 2 / tail)

    def newton(_: int, u: jax.Array) -> jax.Array:
        """On u = log t, in which the log of the tail is concave."""
        value, slope = jax.jvp(excess, (u,), (jnp.ones_like(u),))
        return u - value / slope

    start = jnp.log(z + (z**3 + z) / (4 * few))
    return -jnp.where(df < most, jnp.exp(jax.lax.fori_loop(0, 8, newton, start)), series)
