"""Linear regression."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.layout import Layout
from jaxroot.core.pytrees import settings
from jaxroot.equations.base import Likelihood, Structure
from jaxroot.models.linear import LinearModel


@settings
@dataclass(frozen=True)
class LeastSquares(LinearModel):
    def score(self, eta: Array, y: Array) -> Array:
        return y - eta

    def loss(self, eta: Array, y: Array) -> Array:
        return (y - eta) ** 2 / 2

    def predict(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """The fitted value for each row of X."""
        return self.linear_predictor(theta, X, offset)

    def structure(self, layout: Layout) -> Structure:
        regression = Partial(LeastSquares._regression, self)
        return Structure(regression=regression, unique=self.has_unique_root())

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2, Partial(LeastSquares._squared_error, self))

    def _squared_error(self, row: PyTree, theta: Array) -> Array:
        return (row[1] - self._eta(row, theta)) ** 2

    def _regression(self, row: PyTree, theta: Array) -> tuple[Array, Array, Array]:
        """A row's design and target, and the penalty on each parameter."""
        x, y, *offset = row
        x = jnp.atleast_1d(x).astype(theta.dtype)
        pad = (int(self.intercept), 0)
        penalties = jnp.pad(jnp.full_like(x, self.l2), pad)
        return jnp.pad(x, pad, constant_values=1), y - sum(offset), penalties


def least_squares(l2: float = 0.0, intercept: bool = False, *, l1: float = 0.0) -> LeastSquares:
    """Linear regression on data (X, y) or (X, y, offset), with the loss (y − x·θ)²/2.

    The penalties add (l2/2)·‖θ‖² + l1·‖θ‖₁ to the mean loss. An `intercept` comes first in θ and is
    not penalised.

    >>> X, y = np.array([[0.0], [1.0], [2.0]]), np.array([1.0, 3.0, 5.0])
    >>> model = jaxroot.models.least_squares(intercept=True)
    >>> print(model.predict(jaxroot.solve(model, (X, y)), np.array([[3.0]])).round(6))
    [7.]
    """
    return LeastSquares(l1=l1, l2=l2, intercept=bool(intercept))
