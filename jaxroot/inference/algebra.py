"""Small-matrix algebra that is NumPy's on concrete values, so that it compiles nothing."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.equations.problem import precisely
from jaxroot.numerics.control import is_traced

T = TypeVar("T")


def namespace(*trees: Any) -> Any:
    return jnp if is_traced(trees) else np


def fetched(tree: T) -> T:
    """Concrete arrays as float64 on the host; traced ones as they are."""
    return tree if is_traced(tree) else jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def placed(array: Any, dtype: Any) -> Any:
    return array.astype(dtype) if is_traced(array) else jax.device_put(np.asarray(array, dtype))


def like_jax(function: Callable[..., T]) -> Callable[..., T]:
    """Run with full-precision products, and with NumPy as quiet about NaN as JAX is."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        with np.errstate(all="ignore"):
            return precisely(function)(*args, **kwargs)

    return call


def usable(scale: Any) -> Any:
    """A scale that can be divided by."""
    xp = namespace(scale)
    return xp.where((scale > 0) & xp.isfinite(scale), scale, 1)


def inverted(matrix: Any) -> Any:
    """The inverse, which is not finite if there is none."""
    try:
        return namespace(matrix).linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


class Inverse(NamedTuple):
    matrix: Any
    units: Any  # a natural size for each parameter, up to one common factor
    error: Any  # the relative error that rounding in the sums leaves in `matrix`

    @classmethod
    def of(cls, matrix: Any, eps: float) -> "Inverse":
        """Scaled and judged as in `Jacobian.of`, so that `solve` and `sandwich` agree on rank."""
        xp = namespace(matrix)
        size = xp.abs(jax.lax.stop_gradient(matrix) if xp is jnp else matrix)
        rows = columns = usable(xp.diagonal(size)) ** -0.5
        for _ in range(3):
            scaled = rows[:, None] * size * columns
            rows = rows * usable(scaled.max(1)) ** -0.5
            columns = columns * usable(scaled.max(0)) ** -0.5
        scaled = rows[:, None] * matrix * columns
        inverse, vector = inverted(scaled), xp.ones_like(rows)
        for _ in range(3):
            vector = xp.abs(inverse) @ (xp.abs(scaled) @ (vector / vector.max()))
        error = xp.where(xp.isnan(vector).any(), xp.inf, eps * vector.max())
        return cls(columns[:, None] * inverse * rows, columns, error)

    @property
    def exists(self) -> Any:
        return self.error < 0.01


def transformed(matrix: Any, cov: Any, eps: float) -> Any:
    """M·cov·Mᵀ, exactly symmetric, and with no variance that rounding has taken below zero."""
    xp = namespace(matrix, cov)
    product = matrix @ cov @ matrix.T
    product = (product + product.T) / 2
    noise = 30 * eps * (xp.abs(matrix) @ xp.sqrt(xp.abs(xp.diagonal(cov)))) ** 2
    lost = (xp.diagonal(product) < 0) & (-xp.diagonal(product) <= noise)
    return xp.where(lost | lost[:, None], 0, product)
