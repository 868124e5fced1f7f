"""Asking any H, built in or not, what the front door needs to know of it."""

from dataclasses import replace

import jax

from jaxroot.core.arrays import PyTree
from jaxroot.models.forms import HAND_WRITTEN, Form
from jaxroot.models.linear import LinearModel


def form_of(H: PyTree) -> Form:
    form = getattr(H, "form", None)
    return form if isinstance(form, Form) else HAND_WRITTEN


def linear_part(H: PyTree) -> PyTree:
    """The regression that a built-in model holds, or is; or None."""
    return next(filter(_is_linear, jax.tree.leaves(H, is_leaf=_is_linear)), None)


def with_linear(H: PyTree, **changes: PyTree) -> PyTree:
    """With other settings, such as `l2`, in each of its regressions."""

    def changed(part: PyTree) -> PyTree:
        return replace(part, **changes) if _is_linear(part) else part

    return jax.tree.map(changed, H, is_leaf=_is_linear)


def with_intercept(H: PyTree, intercept: bool) -> PyTree:
    return with_linear(H, intercept=intercept) if form_of(H).is_built_in else H


def as_glm(H: PyTree) -> PyTree:
    """The generalised linear model with the same loss, if there is one, or else H."""
    return getattr(H, "glm", H)


def is_binomial(H: PyTree) -> bool:
    return getattr(as_glm(H), "is_binomial", False)


def _is_linear(part: PyTree) -> bool:
    return isinstance(part, LinearModel)
