"""Small guards against rounding, overflow and division by zero."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, xp


def epsilon(like: Array) -> float:
    return float(np.finfo(like.dtype).eps)


def or_one(scale: Array) -> Array:
    """A scale that can be divided by."""
    return xp.where((scale > 0) & xp.isfinite(scale), scale, 1)


def ratio(top: Array, bottom: Array) -> Array:
    """Division in which 0/0 is 0."""
    return xp.where(top == 0, 0, top / bottom)


def all_finite(array: Array) -> Array:
    return xp.isfinite(array).all()


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """`einsum` of a large array, at full precision.

    A CPU always multiplies in full, and XLA takes a path four times slower if it is told to.
    """
    cpu, other = (
        functools.partial(jnp.einsum, subscripts, precision=precision)
        for precision in ("default", "highest")
    )
    if max(left.size, right.size) < 2**11:  # too small to matter
        return other(left, right)
    return lax.platform_dependent(left, right, cpu=cpu, default=other)


def irregular(like: Array) -> Array:
    """A fixed vector with sizes in [1, 2] that no design is likely to be orthogonal to."""
    wave = xp.cos(2.4 * xp.cumsum(xp.ones_like(like, np.int32)).astype(like.dtype) - 2.4)
    return wave + xp.sign(wave)
