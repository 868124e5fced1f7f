"""Covariance algebra that does not depend on units."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy

from jaxroot.core import elimination
from jaxroot.core.arrays import Array, PyTree, epsilon, is_numpy, or_one, xp
from jaxroot.core.control import in_float64, repeat, when
from jaxroot.core.devices import fused, offloaded

_HALVINGS = 24  # enough for the root of a matrix whose eigenvalues are 10¹² apart
_LARGE, _SPARSE = 256, 0.02  # columns, and the share of entries that are not zero


class Factored(NamedTuple):
    """A covariance W·inner·Wᵀ. Multiplied out, a badly conditioned one loses its digits."""

    basis: Array  # W
    inner: Array

    def orthonormalising(self, matrix: Array) -> Array:
        """T for which T·matrix·W has orthonormal rows; or I, if some rows repeat others."""
        rows, identity = matrix @ self.basis, np.eye(len(matrix))
        if len(rows) > len(self.inner):
            return identity
        R = xp.linalg.qr(rows.T, mode="r")
        rounding = 1e3 * np.finfo(rows.dtype).eps * xp.linalg.norm(rows, axis=1)
        return xp.linalg.inv(xp.where(xp.all(xp.abs(xp.diagonal(R)) > rounding), R.T, identity))


@offloaded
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


def sum_of_squares(rows: Array, weights: Array) -> Array:
    """Σ weight·xxᵀ, which is formed where the rows lie."""
    return in_float64(_squares(rows, weights))


@fused
def _squares(rows: Array, weights: Array) -> Array:
    return rows.T * weights @ rows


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


def runs(count: int, step: int) -> Iterator[slice]:
    """Slices that take so many things a `step` at a time, or else one by one."""
    return (slice(start, start + max(step, 1)) for start in range(0, count, max(step, 1)))


def triangle(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """R with RᵀR = XᵀX, from X's rows in blocks. It keeps the digits that XᵀX loses."""
    found: list[np.ndarray] = []
    for block in blocks:
        found = [np.linalg.qr(np.vstack([*found, block]), "r")]
    return found[0]


def dependent_columns(R: np.ndarray, rounding: np.ndarray) -> dict[int, np.ndarray]:
    """For each column that earlier ones determine, the combination of them all that is zero.

    `rounding` is how far each column may be from its exact values.
    """
    size, found = R.shape[1], {}
    Q, T = np.zeros((size, len(R))), np.zeros((size, size))  # Qᵀ = R·Tᵀ, and is orthonormal
    for j in range(size):
        left, combination = R[:, j], 1.0 * (np.arange(size) == j)
        for _ in range(2):  # the second round removes the rounding of the first
            along = Q[:j] @ left
            left, combination = left - along @ Q[:j], combination - along @ T[:j]
        if (norm := np.linalg.norm(left)) <= np.abs(combination) @ rounding:
            found[j] = combination
        else:
            Q[j], T[j] = left / norm, combination / norm
    return found


def inverses(stack: Array) -> Array:
    """The inverse of each matrix in a stack. One that is singular gives NaN or infinity."""
    if stack.shape[-1] == 1:
        return 1 / stack
    if is_numpy(stack):
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.inv(stack)
        return np.array([xp.linalg.inv(matrix) for matrix in stack])
    return elimination.inverse(stack)


def square_roots(stack: Array) -> tuple[Array, Array]:
    """The principal root of each matrix in a stack, and whether it has one.

    This is the product form of Denman and Beavers' iteration, which needs no symmetry.
    """
    if stack.shape[-1] == 1:
        return xp.sqrt(xp.abs(stack)), stack[:, 0, 0] > 0
    identity = np.eye(stack.shape[-1], dtype=stack.dtype)

    def is_far(product: Array) -> Array:
        return xp.abs(product - identity).max(axis=(1, 2)) > epsilon(stack) ** 0.75

    def halve(product: Array, root: Array) -> tuple[Array, Array]:
        inverse = inverses(product)
        return identity / 2 + (product + inverse) / 4, root @ (identity + inverse) / 2

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        return when(is_far(state[0]).any(), lambda: halve(*state), state)

    # A fixed number of iterations, most of them idle, can be differentiated in reverse.
    product, root = repeat(_HALVINGS, step, (stack, stack))
    return root, ~is_far(product) & xp.isfinite(root).all(axis=(1, 2))


def times(stack: Array, matrix: Array) -> Array:
    """stack @ matrix as one product, where NumPy would make one for each matrix of the stack."""
    flat = matmul(stack.reshape(-1, stack.shape[2]), matrix)
    return flat.reshape(*stack.shape[:2], matrix.shape[1])


@offloaded
def matmul(left: Array, right: Array) -> Array:
    """left @ right. On the host a large matrix of mostly zeros, as dummies give, is quick."""
    if is_numpy(left, right) and right.shape[1] > _LARGE:
        if np.count_nonzero(left) < _SPARSE * left.size:
            return scipy.sparse.csr_array(left) @ right
        if np.count_nonzero(right) < _SPARSE * right.size:
            return left @ scipy.sparse.csc_array(right)
    return left @ right
