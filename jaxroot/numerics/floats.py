"""Small guards against rounding, overflow and division by zero."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def epsilon(like: Any) -> float:
    return float(jnp.finfo(like.dtype).eps)


def or_one(scale: Array) -> Array:
    """A scale that can be divided by."""
    return jnp.where((scale > 0) & jnp.isfinite(scale), scale, 1)


def ratio(top: Array, bottom: Array) -> Array:
    """Division in which 0/0 is 0."""
    return jnp.where(top == 0, 0, top / bottom)


def all_finite(array: Array) -> Array:
    return jnp.all(jnp.isfinite(array))


def irregular(like: Array) -> Array:
    """A fixed vector with sizes in [1, 2] that no design is likely to be orthogonal to."""
    wave = jnp.cos(2.4 * jnp.arange(like.size, dtype=like.dtype))
    return wave + jnp.sign(wave)
