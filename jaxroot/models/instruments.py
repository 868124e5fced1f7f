"""Two-stage least squares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.core.checks import refuse_wide
from jaxroot.core.pytrees import settings
from jaxroot.equations.base import Likelihood, Model
from jaxroot.equations.parts import Selectable
from jaxroot.models.first_stage import Recoding, first_stage
from jaxroot.models.forms import Form
from jaxroot.models.regression import LeastSquares


@settings
@dataclass(frozen=True)
class TwoStage(Selectable):
    """H = x̂·(y − x·θ), where x̂ is the projection of x on the instruments."""

    linear: LeastSquares
    first: Recoding | None = None

    form = Form(has_instruments=True)

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, None]:
        if self.first is None:
            raise TypeError("The first stage needs all the rows, so pass this model to `solve`.")
        error = self._error(row, theta)
        return self.first.of(self.instruments(row, error.dtype)) * error, None

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        if not isinstance(rows, tuple | list) or len(rows) != 3:
            raise TypeError("Two-stage least squares takes its data as (X, y, Z).")
        if rows[2].ndim > 2:
            raise ValueError(f"Z must be a matrix, but has shape {rows[2].shape}.")
        parts = [*self.linear.prepare(tuple(rows[:2]), whole), rows[2]]
        kind: Any = type(rows)
        return getattr(kind, "_make", kind)(parts)

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        theta = self.linear.complete(row, theta)
        x, _, z = row
        if z.size < x.size:
            raise ValueError(
                f"X has {x.size} columns, so Z needs at least as many, not {z.size}. Z holds the "
                "exogenous columns of X as well as the instruments."
            )
        refuse_wide(z.size, z.dtype, "The first stage", "Use fewer instruments.")
        return theta

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        def read(row: PyTree) -> tuple[Array, Array]:
            dtype = jnp.result_type(*row, 1.0)
            return self._padded(row[2], dtype), self._padded(row[0], dtype)

        return replace(self, first=first_stage(moments, read, self.linear.intercept))

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        return self.linear.names(row, columns)

    def predict(self, theta: PyTree, X: Array) -> Array:
        """The structural prediction x·θ for each row of X."""
        return self.linear.predict(theta, X)

    def moments(self, row: PyTree, theta: Array) -> Array:
        """z·(y − x·θ), for `gmm` to weight."""
        error = self._error(row, theta)
        return self.instruments(row, error.dtype) * error

    def instruments(self, row: PyTree, dtype: DType) -> Array:
        return self._padded(row[2], dtype)

    def side_by_side(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """[X y Z] for some rows on the host, with any intercept."""
        (X, y, Z), ones = rows, np.ones((len(rows[0]), int(self.linear.intercept)))
        return np.column_stack([ones, X, y, ones, Z])

    def likelihood(self) -> Likelihood:
        return Likelihood(dispersion=Partial(TwoStage.dispersion, self))

    def dispersion(self, row: PyTree, theta: Array) -> Array:
        return self._error(row, theta) ** 2

    def _error(self, row: PyTree, theta: Array) -> Array:
        return row[1] - self.linear._eta(row[:2], theta)

    def _padded(self, vector: Array, dtype: DType) -> Array:
        """The vector, after the intercept's 1."""
        vector = jnp.atleast_1d(vector).astype(dtype)
        return jnp.pad(vector, (int(self.linear.intercept), 0), constant_values=1)


def two_stage_least_squares(intercept: bool = False) -> TwoStage:
    """Instrumental-variable regression on data (X, y, Z).

    Z holds the instruments and every exogenous column of X. An `intercept` is added to both, and
    comes first in θ. Covariances treat the first stage as fixed, as is the convention.
    """
    return TwoStage(LeastSquares(intercept=bool(intercept)))
