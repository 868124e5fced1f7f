"""Small-matrix algebra that is NumPy's on concrete values, so that it compiles nothing."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.numerics.control import is_traced
from jaxroot.numerics.jacobian import Jacobian

T = TypeVar("T")


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if anything is traced. Otherwise NumPy, and a failure can be raised."""
    return jnp if is_traced(trees) else np


def fetched(tree: T) -> T:
    """Concrete arrays as float64 on the host; traced ones as they are."""
    return tree if is_traced(tree) else jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def placed(array: Any, dtype: Any) -> Any:
    return array.astype(dtype) if is_traced(array) else jax.device_put(np.asarray(array, dtype))


class Inverse(NamedTuple):
    matrix: Any  # meaningless unless it `exists`
    exists: Any
    units: Any  # a natural size for each parameter, up to one common factor
    error: Any  # the relative error that rounding in the sums leaves in `matrix`

    @classmethod
    def of(cls, matrix: Any, eps: float) -> "Inverse":
        factored = Jacobian.of(matrix, eps)
        return cls(factored.inverse, factored.full_rank, factored.units, factored.condition * eps)


def transformed(matrix: Any, cov: Any, eps: float) -> Any:
    """M·cov·Mᵀ, exactly symmetric, and with no variance that rounding has taken below zero."""
    xp = namespace(matrix, cov)
    product = matrix @ cov @ matrix.T
    product = (product + product.T) / 2
    noise = 30 * eps * (xp.abs(matrix) @ xp.sqrt(xp.abs(xp.diagonal(cov)))) ** 2
    lost = (xp.diagonal(product) < 0) & (-xp.diagonal(product) <= noise)
    return xp.where(lost | lost[:, None], 0, product)
