"""Covariance algebra that does not depend on units."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.floats import or_one


class Factored(NamedTuple):
    """A covariance W·inner·Wᵀ. Multiplied out, a badly conditioned one loses its digits."""

    basis: Array  # W
    inner: Array


def transformed(matrix: Array, cov: Array, eps: float) -> PyTree:
    """M·cov·Mᵀ, exactly symmetric, and with no variance that rounding has taken below zero.

    A variance that is NaN spoils only the rows of M that use it.
    """
    unknown = xp.isnan(xp.diagonal(cov))
    cov = xp.where(unknown | unknown[:, None], 0, cov)
    product = matrix @ cov @ matrix.T
    product = (product + product.T) / 2
    noise = 30 * eps * (xp.abs(matrix) @ xp.sqrt(xp.abs(xp.diagonal(cov)))) ** 2
    lost = (xp.diagonal(product) < 0) & (-xp.diagonal(product) <= noise)
    product = xp.where(lost | lost[:, None], 0, product)
    return without(product, xp.any((matrix != 0) & unknown, axis=1) | unknown.all())


def without(cov: Array, unknown: Array) -> PyTree:
    """NaN in the `unknown` rows and columns."""
    return xp.where(unknown | unknown[:, None], np.nan, cov)


def correlations(cov: Array) -> tuple[PyTree, PyTree]:
    """The correlation matrix, and the standard deviations."""
    spread = or_one(xp.sqrt(xp.diagonal(cov)))
    return cov / spread / spread[:, None], spread


def least_eigenvalue(cov: Array) -> PyTree:
    """Of the correlations, so that units do not matter."""
    return xp.linalg.eigvalsh(xp.nan_to_num(correlations(cov)[0]))[0]
