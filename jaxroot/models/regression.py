"""Least squares, linear and nonlinear."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.pytrees import Layout, settings, theta_of
from jaxroot.data.tables.frames import check_same_index
from jaxroot.data.tables.table import as_array, is_typed_out
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.estimable import LogLikelihood, MeanForm
from jaxroot.equations.parts import Selectable
from jaxroot.models.families import Family, Gaussian
from jaxroot.models.instruments import TwoStage
from jaxroot.models.linear import LinearModel


@settings
@dataclass(frozen=True)
class LeastSquares(LinearModel):
    @property
    def density(self) -> Family:
        return Gaussian()

    def score(self, eta: Array, y: Array) -> Array:
        return y - eta

    def loss(self, eta: Array, y: Array) -> Array:
        return (y - eta) ** 2 / 2

    def with_instruments(self, are_given: bool) -> Model:
        if are_given and not self.is_penalised:
            return TwoStage(intercept=self.intercept)
        return super().with_instruments(are_given)

    def structure(self, layout: Layout) -> Structure:
        regression = Partial(LeastSquares._regression, self)
        return Structure(regression=regression, unique=self.has_unique_root())

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2, Partial(LeastSquares._squared_error, self))

    def _squared_error(self, row: PyTree, theta: Array) -> Array:
        return (row[1] - self.eta(row, theta)) ** 2

    def _regression(self, row: PyTree, theta: Array) -> tuple[Array, Array, Array]:
        """A row's design and target, and the penalty on each parameter."""
        x, y, *offset = row
        x = jnp.atleast_1d(x).astype(theta.dtype)
        pad = (int(self.intercept), 0)
        penalties = jnp.pad(jnp.full_like(x, self.l2), pad)
        return jnp.pad(x, pad, constant_values=1), y - sum(offset), penalties


def least_squares(
    l2: ArrayLike = 0.0, intercept: bool = False, *, l1: Scalar = 0.0
) -> LeastSquares:
    """Linear regression on data (X, y) or (X, y, offset), with the loss (y − x·θ)²/2.

    The penalties add (l2/2)·‖θ‖² + l1·‖θ‖₁ to the mean loss. An `intercept` comes first in θ and is
    not penalised.

    >>> X, y = np.array([[0.0], [1.0], [2.0]]), np.array([1.0, 3.0, 5.0])
    >>> model = jaxroot.models.least_squares(intercept=True)
    >>> print(model.predict(jaxroot.solve(model, (X, y)), np.array([[3.0]])).round(6))
    [7.]
    """
    return LeastSquares(l1=l1, l2=l2, intercept=intercept)


@settings
@dataclass(frozen=True)
class NonlinearLeastSquares(Selectable):
    curve: Callable[[PyTree, PyTree], Array]  # f(x, θ)

    takes, has_start = (), True

    def with_loss(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array]:
        error, pull_back = jax.vjp(lambda theta: self._error(row, theta), theta)
        return pull_back(-error)[0], jnp.sum(error**2) / 2

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        if not isinstance(rows, tuple | list) or len(rows) != 2:
            raise TypeError("Nonlinear least squares takes its data as (X, y).")
        return rows

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        if row is None or theta is None:
            raise TypeError("Nonlinear least squares needs data (X, y) and a start, theta0.")
        return theta

    def structure(self, layout: Layout) -> Structure:
        return Structure(gauss_newton=Partial(NonlinearLeastSquares._gauss_newton, self))

    def likelihood(self) -> Likelihood:
        kind = NonlinearLeastSquares
        return Likelihood(0.0, Partial(kind.dispersion, self), Partial(kind.information, self))

    def predict(self, theta: PyTree, X: ArrayLike) -> Array:
        """f(x, θ) for each row of X. `theta` may be a `Solution`."""
        theta = theta_of(theta)
        theta = np.asarray(theta) if is_typed_out(theta) else theta
        check_same_index(jax.tree.leaves(X, is_leaf=is_typed_out))
        X = jax.tree.map(lambda leaf: as_array(leaf, "X"), X, is_leaf=is_typed_out)
        return jax.vmap(lambda x: self.curve(x, theta))(X)

    def by_name(self, rows: PyTree) -> Mapping[str, Array]:
        """Empty unless x is one array, and y one number."""
        X, y = rows
        is_array = jax.tree_util.all_leaves([X], is_typed_out)
        return {"X": X, "y": y} if is_array and np.shape(y)[1:] in [(), (1,)] else {}

    def mean_form(self, theta: PyTree, names: Sequence[str], columns: Sequence[str]) -> MeanForm:
        return MeanForm(np.arange(len(names))[:, None], "identity", curve=self.curve)

    def log_likelihood(self, *fit: PyTree) -> LogLikelihood | None:  # type: ignore[override]
        return LeastSquares().log_likelihood(*fit)

    def dispersion(self, row: PyTree, theta: PyTree) -> Array:
        return jnp.mean(self._error(row, theta) ** 2)

    def information(self, row: PyTree, theta: PyTree) -> PyTree:
        """H, with the gradient of f held still, so that its Jacobian is −JᵀJ."""
        _, pull_back = jax.vjp(lambda theta: self._error(row, theta), lax.stop_gradient(theta))
        return pull_back(-self._error(row, theta))[0]

    def _gauss_newton(self, row: PyTree, theta: PyTree) -> tuple[Array, Array]:
        value = ravel_pytree(self.information(row, theta))[0]
        return value, (jnp.sum(self._error(row, theta) ** 2) / 2).astype(value.dtype)

    def _error(self, row: PyTree, theta: PyTree) -> Array:
        x, y = row
        fitted, y = jnp.squeeze(jnp.asarray(self.curve(x, theta))), jnp.squeeze(y)
        if fitted.shape != y.shape:
            raise ValueError(
                f"f(x, θ) must predict one row of y, of shape {y.shape}, not {fitted.shape}."
            )
        return y - fitted


def nonlinear_least_squares(f: Callable[[PyTree, PyTree], Array]) -> NonlinearLeastSquares:
    """Fit y ≈ f(x, θ) on data (X, y), with the loss ‖y − f(x, θ)‖²/2.

    `f` predicts one row. θ is any pytree, and needs a start. By default it is found by Levenberg
    and Marquardt's method, which reaches the nearest minimum rather than the lowest.

    >>> model = jaxroot.models.nonlinear_least_squares(lambda x, rate: jnp.exp(rate * x))
    >>> x = np.arange(4.0)
    >>> print(jaxroot.solve(model, (x, np.exp(x / 2)), 1.0).theta.round(6))
    0.5
    """
    if not callable(f):
        raise TypeError(f"nonlinear_least_squares needs a function, not {type(f).__name__}.")
    return NonlinearLeastSquares(f)
