"""What the effects leave of the regressors, and whether that determines their coefficients."""

from collections.abc import Sequence

import numpy as np

from jaxroot.absorbed.dummies import blocks, over_rows
from jaxroot.absorbed.projection import Projection
from jaxroot.core.arrays import DType
from jaxroot.core.control import add_up
from jaxroot.core.floats import or_one
from jaxroot.equations.parameters import listed


class Columns:
    """A matrix in float64, from which the effects are removed in place."""

    def __init__(self, values: np.ndarray, names: Sequence[str], dtype: DType) -> None:
        self.values, self.names = values, names
        self._rounding = max(4 * float(np.finfo(dtype).eps), 1e-13)
        self._noise = np.zeros(len(names))

    def absorb(self, projection: Projection) -> np.ndarray:
        """Remove the effects, and say which columns have nothing left but rounding."""
        before, after = projection.remove(self.values)
        self._noise = np.maximum(self._noise, self._rounding * before)
        return after <= self._noise

    def undetermined(self, projection: Projection, penalised: bool) -> str | None:
        """Absorb the effects, and describe any columns that they leave without a coefficient."""
        if (empty := self.absorb(projection)).any():
            return listed(self.names, 1.0 * empty)
        if penalised:
            return None
        R = triangle(self.values, projection.weight)
        norms = np.linalg.norm(R, axis=0)
        _, sizes, axes = np.linalg.svd(R / norms)
        if sizes[-1] > max(1e-4, np.max(self._noise / norms)):
            return None
        # The weakest combination may be nothing but the errors of separate projections.
        shares = axes[-1] / norms
        left = projection.remove(self.values @ shares[:, None])[1]
        is_lost = left[0] <= np.linalg.norm(shares * self._noise)
        return f"a combination of {listed(self.names, axes[-1] ** 2)}" if is_lost else None


def triangle(X: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """R with RᵀR = XᵀWX: from that matrix if it is well conditioned, and otherwise by QR."""
    width = X.shape[1]

    def scaled(rows: slice) -> np.ndarray:
        return X[rows] * np.sqrt(weight[rows, None])

    def part(run: slice) -> np.ndarray:
        return add_up(block.T @ block for block in map(scaled, blocks(run)))

    gram = add_up(over_rows(part, len(X), width))
    norms = np.sqrt(or_one(gram.diagonal()))
    if np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > 1e-10:
        return np.linalg.cholesky(gram).T
    R = np.zeros((width, width))
    for rows in blocks(slice(0, len(X))):
        R = np.linalg.qr(np.vstack([R, scaled(rows)]), "r")
    return R
