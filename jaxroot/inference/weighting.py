"""GMM's weights W, held as a root R with W = RᵀR."""

from typing import Any

import numpy as np

from jaxroot.inference.algebra import fetched, namespace
from jaxroot.inference.contrasts import correlations
from jaxroot.solving.messages import listed


def given_weight(weight: Any, size: int) -> Any:
    """The root of the user's W. It may be singular, if what it keeps determines θ."""
    xp = namespace(weight)
    weight = fetched(xp.asarray(weight, float))
    if weight.shape != (size, size):
        raise ValueError(
            f"There are {size} moments, so `weight` must have shape {(size, size)}, not "
            f"{weight.shape}."
        )
    matrix, scale = correlations(weight)
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(matrix + matrix.T) / 2)
    valid = (xp.abs(matrix - matrix.T).max() < 1e-3) & (sizes[0] > -1e-6) & (sizes[-1] > 0)
    if xp is np and not valid:
        raise ValueError("`weight` must be finite, symmetric and positive semidefinite.")
    return xp.where(valid, xp.sqrt(xp.maximum(sizes, 0))[:, None] * axes.T * scale, np.nan)


def inverse_root(S: Any, eps: float) -> Any:
    """The root of S⁻¹, found from the correlations so that the moments' units do not matter."""
    xp = namespace(S)
    matrix, scale = correlations(S)
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(matrix))
    flat = ~(sizes > 20 * eps * sizes[-1])
    if xp is np and flat.any():
        names = [f"moment {i}" for i in range(len(S))]
        raise ValueError(
            "The moments' covariance is not positive definite, so gives no weight: see "
            f"{listed(names, np.sqrt(axes**2 @ flat))}. Drop moments that repeat others or never "
            "vary. There must also be more rows, and more clusters, than moments."
        )
    return xp.where(flat.any() | ~xp.isfinite(S).all(), np.nan, (axes * sizes**-0.5).T / scale)
