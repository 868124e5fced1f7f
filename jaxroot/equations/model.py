"""Kinds of model: written by hand, of groups, and with an l1 penalty."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.pytrees import Layout
from jaxroot.data.groups import Groups
from jaxroot.equations.base import Model
from jaxroot.equations.parts import OnParts, Selectable
from jaxroot.equations.semigradient import is_semigradient


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Plain(Selectable):
    function: Callable[..., Any]

    def with_loss(self, *args: PyTree) -> tuple[PyTree, None]:  # type: ignore[override]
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
class _Loss(Selectable):
    loss: Callable[..., Array]

    def with_loss(self, *args: PyTree) -> tuple[PyTree, Array | None]:  # type: ignore[override]
        value, gradient = jax.value_and_grad(self.scalar, len(args) - 1)(*args)
        return jax.tree.map(jnp.negative, gradient), value

    def scalar(self, *args: PyTree) -> Array:
        value = jnp.asarray(self.loss(*args))
        if value.size != 1:
            raise ValueError(f"The loss must be one number, but has shape {value.shape}.")
        return value.reshape(())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _CheckedLoss(_Loss):
    """The root of a semi-gradient is no minimum of its loss, so solvers are not given that."""

    def __call__(self, *args: PyTree) -> PyTree:
        return super().with_loss(*args)[0]

    def with_loss(self, *args: PyTree) -> tuple[PyTree, Array | None]:  # type: ignore[override]
        H, value = super().with_loss(*args)
        return H, None if is_semigradient(partial(self.scalar, *args[:-1]), args[-1]) else value


def keeping_loss(H: Any) -> Any:
    """H with its loss even if it is a semi-gradient, for a caller that only reports the loss."""
    return _Loss(H.loss) if isinstance(H, _CheckedLoss) else H


def is_hand_written(model: Model) -> bool:
    return isinstance(model, _Plain | _Loss)


def with_function(model: Model, change: Callable[[Any], Any]) -> Model:
    """A hand-written model, with its H or its loss changed."""
    if isinstance(model, _Loss):
        return replace(model, loss=change(model.loss))
    return _Plain(change(model.function))  # type: ignore[attr-defined]


def from_loss(loss: Callable[..., Array]) -> Model:
    """The equation H = −∇loss of one row's `loss(row, θ)`, or of `loss(θ)` with no data.

    Solvers also use the loss itself, to make sure that each step goes downhill. If
    `stop_gradient` changes the gradient they do not, and find the root of that semi-gradient.

    >>> H = jaxroot.from_loss(lambda x, theta: (x - theta) ** 2 / 2)
    >>> print(jaxroot.solve(H, np.array([1.0, 2.0, 6.0]), 0.0).theta)
    3.0
    """
    if not callable(loss):
        raise TypeError(f"from_loss needs a function, not {type(loss).__name__}.")
    return _CheckedLoss(loss)


class OfGroups(Selectable):
    """A model that can take `Grouped` data."""

    def arranged(self, rows: PyTree, groups: Groups) -> Model:
        """The model for these groups, after checking their `rows`, which are not yet padded."""
        return self

    def anchored(self, theta: PyTree) -> Model:
        """With any working weights held at `theta`, as its covariance takes them; or itself."""
        return self


def arranged(model: Model, rows: PyTree, groups: Groups) -> Model:
    if isinstance(model, OfGroups):
        return model.arranged(rows, groups)
    if isinstance(model, OnParts) and model.parts:
        if not isinstance(model.model, OfGroups):
            return model
        own, _ = model._pick((rows, np.ones(len(groups.codes), bool)))  # as if of one large group
        return replace(model, model=model.model.arranged(own, groups))
    if isinstance(model, OnParts):
        return replace(model, model=arranged(model.model, rows, groups))
    if not is_hand_written(model):
        raise TypeError(
            "This model takes one row at a time, so not `Grouped` data. Pass the rows as they are, "
            "and give `sandwich` the ids as `clusters`; or use models.gee."
        )
    return model


def anchored(model: Model, theta: PyTree) -> Model:
    if isinstance(model, OnParts):
        inner = anchored(model.model, theta)
        return model if inner is model.model else replace(model, model=inner)
    return model.anchored(theta) if isinstance(model, OfGroups) else model


class Shrinkable(Selectable):
    """An l1 penalty has no slope at zero, so is no part of H, and `solve` takes it off.

    With it on, H refuses to be evaluated, so that nothing ignores it.
    """

    l1: Scalar | None

    def refuse_l1(self) -> None:
        if self.l1 is not None:
            raise ValueError(
                "A model with `l1` has no smooth equation, so works only when it is passed to "
                "`solve` by itself. Choose columns with it there, and use them here without `l1`."
            )

    def without_l1(self) -> Model:
        raise NotImplementedError

    def slopes(self, layout: Layout) -> slice:
        """The places in a flat θ that are penalised."""
        raise NotImplementedError

    def centrable(self, layout: Layout) -> slice | None:
        # Where x also enters the odds of an extra zero, a second intercept would have to move.
        slopes = self.slopes(layout)
        return slopes if slopes.start and getattr(self, "inflating", ()) == () else None


def split_l1(H: Model) -> tuple[Model, Scalar | None]:
    """A smooth model, and the penalty that was taken off it, if any."""
    return (H.without_l1(), H.l1) if isinstance(H, Shrinkable) and H.l1 is not None else (H, None)
