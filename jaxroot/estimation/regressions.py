"""What the front door needs to know of the built-in models."""

from dataclasses import replace

from jaxroot.core.arrays import PyTree
from jaxroot.models import families
from jaxroot.models.classifiers import Logistic, Softmax
from jaxroot.models.generalised import GLM
from jaxroot.models.instruments import TwoStage
from jaxroot.models.linear import LinearModel
from jaxroot.models.robust import WithScale


def linear_part(H: PyTree) -> LinearModel | None:
    inner = H.linear if isinstance(H, TwoStage) else H.model if isinstance(H, WithScale) else H
    return inner if isinstance(inner, LinearModel) else None


def with_intercept(H: PyTree, intercept: bool) -> PyTree:
    if isinstance(H, TwoStage):
        return replace(H, linear=with_intercept(H.linear, intercept))
    if isinstance(H, WithScale):
        return replace(H, model=with_intercept(H.model, intercept))
    return replace(H, intercept=intercept) if isinstance(H, LinearModel) else H


def as_glm(H: PyTree) -> PyTree:
    """Logistic regression in the form that takes shares of successes too."""
    if not isinstance(H, Logistic):
        return H
    return GLM(families.Binomial, "logit", l2=H.l2, intercept=H.intercept)


def is_binomial(H: PyTree) -> bool:
    return isinstance(H, Logistic) or (isinstance(H, GLM) and H.family is families.Binomial)


def link_of(model: LinearModel) -> str:
    if isinstance(model, Softmax):
        return "softmax" if model.reference else "full_softmax"
    model = as_glm(model)
    return model.link if isinstance(model, GLM) else "identity"
