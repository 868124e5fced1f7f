"""Equations that know more about themselves than a bare function does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


class Model:
    """An H with optional extras. Subclasses are pytrees, so that their numbers are traced.

    A subclass defines `with_loss`. With no data, it is called without the row.
    """

    def __call__(self, *args: Any) -> Any:
        return self.with_loss(*args)[0]

    def with_loss(self, row: Any, theta: Any) -> tuple[Any, Array | None]:
        """H, and the loss that it is the negative gradient of, if there is one."""
        raise NotImplementedError

    def prepare(self, rows: Any, whole: bool) -> Any:
        """Check and recode data before any work. `whole` is false for one batch of a stream.

        Leaves are NumPy arrays (of text too), SciPy matrices, or JAX arrays that may be traced.
        """
        return rows

    def complete(self, row: Any, theta: Any) -> Any:
        """Check the user's θ against the shapes of one row, or supply a start if it is None."""
        if theta is None:
            raise TypeError("A starting point theta0 is needed: only built-in models have one.")
        return theta

    def calibrated(self, moments: Callable[..., Array]) -> "Model":
        """The model with any constants that it takes from all the rows.

        `moments(f)` reads the data once and gives the weighted mean of u·vᵀ, for (u, v) = f(row).
        """
        return self

    def names(self, row: Any, columns: Sequence[Sequence[str] | None]) -> Sequence[str] | None:
        """Hashable parameter names in flat order, given the column names of each leaf."""
        return None

    def relabel(self, names: Sequence[str], layout: Any, row: Any, columns: Any) -> Sequence[str]:
        """Improve on the names that come from θ's structure, where `names` gave None."""
        return names

    def on(self, *parts: Any, weight: Any = None) -> "Model":
        """This model on some parts of a larger row, as in `logistic().on("W", "treated")`.

        Each part is a key or a position in the row, or a function of one row. `weight` is
        another such part, which multiplies the row's equation.
        """
        from jaxroot.equations.parts import OnParts  # which is itself a Model

        return OnParts.of(self, parts, weight)

    def companions(self) -> dict[str, Callable[..., Any]]:
        """Other functions of (row, θ), as pytrees, that a method or a covariance can use.

        Those named "start 1", "start 2", … are easier equations, solved in turn to replace a start
        of zeros. Each returns what `with_loss` does, or `(H,)`. A name that ends in "/" is a block
        of H itself, and is traced as H is.
        """
        return {}

    def default_method(self) -> Any:
        """The method to use if the user names none; None leaves the choice to `solve`."""
        return None

    def has_unique_root(self) -> bool:
        """Whether the Jacobian has full rank by construction, which saves checking a wide one."""
        return False


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Plain(Model):
    function: Callable[..., Any]

    def with_loss(self, *args: Any) -> tuple[Any, None]:  # type: ignore[override]
        return self.function(*args), None


def as_model(H: Any) -> Model:
    if isinstance(H, Model):
        return H
    if not callable(H):
        raise TypeError(f"H must be a function or a model, not {type(H).__name__}.")
    named = isinstance(H, FunctionType) and H.__qualname__.isidentifier()
    if named and str(H.__module__).startswith("jaxroot.models"):
        raise TypeError(f"Call {H.__name__}() to make the model, then pass the result.")
    return _Plain(H)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Loss(Model):
    loss: Callable[..., Array]

    def with_loss(self, *args: Any) -> tuple[Any, Array]:  # type: ignore[override]
        def scalar(theta: Any) -> Array:
            value = jnp.asarray(self.loss(*args[:-1], theta))
            if value.size != 1:
                raise ValueError(f"The loss must be one number, but has shape {value.shape}.")
            return value.reshape(())

        value, gradient = jax.value_and_grad(scalar)(args[-1])
        return jax.tree.map(jnp.negative, gradient), value


def is_hand_written(model: Model) -> bool:
    return isinstance(model, _Plain | _Loss)


def from_loss(loss: Callable[..., Array]) -> Model:
    """The equation H = −∇loss of one row's `loss(row, θ)`, or of `loss(θ)` with no data.

    Solvers also use the loss itself, to make sure that each step goes downhill.

    >>> H = jaxroot.from_loss(lambda x, theta: (x - theta) ** 2 / 2)
    >>> print(jaxroot.solve(H, np.array([1.0, 2.0, 6.0]), 0.0).theta)
    3.0
    """
    if not callable(loss):
        raise TypeError(f"from_loss needs a function, not {type(loss).__name__}.")
    return _Loss(loss)
