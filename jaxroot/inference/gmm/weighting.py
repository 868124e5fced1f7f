"""GMM's weights W, held as a root R with W = RᵀR."""

import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import as_numbers, frozen, possibly, surely
from jaxroot.equations.parameters import listed
from jaxroot.inference.algebra import correlations


def given_weight(weight: Array, size: int) -> PyTree:
    """The root of the user's W. It may be singular, if what it keeps determines θ."""
    weight = as_numbers(weight).astype(float)
    if weight.shape != (size, size):
        raise ValueError(
            f"There are {size} moments, so `weight` must have shape {(size, size)}, not "
            f"{weight.shape}."
        )
    matrix, scale = correlations(weight)
    symmetric = xp.nan_to_num(matrix + matrix.T) / 2
    sizes, axes = xp.linalg.eigh(frozen(symmetric))
    valid = (xp.abs(matrix - matrix.T).max() < 1e-3) & (sizes[0] > -1e-6) & (sizes[-1] > 0)
    if not possibly(valid):
        raise ValueError("`weight` must be finite, symmetric and positive semidefinite.")
    # Eigenvectors have no derivative where eigenvalues repeat, so they only turn the axes. What is
    # left is then the identity on W's range, whose Cholesky factor carries the derivative.
    roots = xp.sqrt(xp.maximum(sizes, 0))
    inverse = axes / xp.where(sizes > 1e-12, roots, np.inf)
    rest = np.eye(size) + inverse.T @ (symmetric - frozen(symmetric)) @ inverse
    return xp.where(valid, xp.linalg.cholesky(rest).T @ (axes * roots).T * scale, np.nan)


def moment_names(size: int) -> list[str]:
    return [f"moment {i}" for i in range(size)]


def inverse_root(S: Array, kept: Array, eps: float) -> PyTree:
    """The root of S⁻¹ for the `kept` moments, from correlations so that units do not matter."""
    S = xp.where(kept & kept[:, None], S, np.eye(len(S), dtype=S.dtype))
    matrix, scale = correlations(S)
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(frozen(matrix)))
    flat = ~(sizes > 20 * eps * sizes[-1])
    if surely(flat.any()):
        names = moment_names(len(S))
        raise ValueError(
            "The moments' covariance is not positive definite, so gives no weight: see "
            f"{listed(names, np.sqrt(axes**2 @ flat))}. Drop moments that never vary. "
            "There must also be more rows, and more clusters, than moments."
        )
    root = xp.linalg.inv(xp.linalg.cholesky(matrix)) / scale * kept
    return xp.where(flat.any() | ~xp.isfinite(S).all(), np.nan, root)
