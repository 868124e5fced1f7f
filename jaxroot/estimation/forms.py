"""What each kind of model needs from a table. A new kind is one more line of `_FORMS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import jax
import numpy as np

from jaxroot.core.arrays import PyTree
from jaxroot.models import families, survival
from jaxroot.models.classifiers import Logistic, Softmax
from jaxroot.models.effects import Effect
from jaxroot.models.generalised import GLM
from jaxroot.models.grouped.marginal import GEE
from jaxroot.models.grouped.matched import ConditionalLogistic
from jaxroot.models.instruments import TwoStage
from jaxroot.models.likelihoods.base import Parametric
from jaxroot.models.likelihoods.censored import AFT, Tobit
from jaxroot.models.likelihoods.counts import ZeroInflated
from jaxroot.models.likelihoods.ordinal import Ordered
from jaxroot.models.likelihoods.shares import Beta
from jaxroot.models.linear import LinearModel
from jaxroot.models.nonlinear import NonlinearLeastSquares
from jaxroot.models.robust import WithScale
from jaxroot.models.stacks import Stack


def _link_of_regression(H: PyTree) -> str:
    model = as_glm(linear_part(H))
    return model.link if isinstance(model, GLM) else "identity"


@dataclass(frozen=True)
class Form:
    """The defaults describe a built-in regression on rows (x, y).

    Attributes:
        intercept: "own" if the model adds it; "column" if x must hold a 1; "none" if something
            else stands for it, so that factors lose a level all the same.
        outcome: "classes" and "ranks" are labels, and "times" are Surv(...).
        takes: The columns that it reads beside the formula's.
        needs: Those of them that it cannot do without.
        keyed: If its rows are a dict, makes that of a tuple.
        link: Names its mean among `means.MEANS`, if it has one.
        has_start: Whether it needs no θ₀.
    """

    intercept: Literal["own", "column", "none"] = "own"
    outcome: Literal["numbers", "classes", "ranks", "times", "any"] = "numbers"
    takes: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    keyed: Callable[[PyTree], Mapping[str, PyTree]] | None = None
    link: Callable[[PyTree], str] | None = _link_of_regression
    has_start: bool = True

    @property
    def is_built_in(self) -> bool:
        return self.outcome != "any"


def _regression_rows(rows: PyTree) -> Mapping[str, PyTree]:
    return (
        rows if isinstance(rows, Mapping) else dict(zip(("X", "y", "offset"), rows, strict=False))
    )


def _survival_rows(rows: PyTree) -> Mapping[str, PyTree]:
    is_joined = isinstance(rows, tuple) and len(rows) == 2 and getattr(rows[1], "ndim", 1) == 2
    if is_joined:  # as Surv(...) gives it. Its flags need no float64, which would draw a warning.
        *times, event = rows[1].T
        rows = rows[0], *times, event.astype(np.float32)
    return survival.by_key(rows)


HAND_WRITTEN = Form("column", "any", ("groups",), link=None, has_start=False)
_IN_GROUPS = Form(takes=("groups", "time"), needs=("groups",), keyed=_regression_rows)
_FORMS: dict[type, Form] = {
    **dict.fromkeys([LinearModel, TwoStage, WithScale, Parametric], Form()),
    Softmax: Form(outcome="classes", link=lambda H: "softmax" if H.reference else "full_softmax"),
    Ordered: Form("none", "ranks", link=lambda H: f"ordered_{H.link}"),
    Beta: Form(link=lambda H: "logit"),
    Tobit: Form(link=lambda H: "tobit"),
    ZeroInflated: Form(link=lambda H: "zero_inflated"),
    AFT: Form(outcome="times", link=lambda H: H.distribution),
    survival.Cox: Form("none", "times", ("strata",), (), _survival_rows, lambda H: "relative"),
    GEE: _IN_GROUPS,
    ConditionalLogistic: replace(
        _IN_GROUPS, intercept="none", takes=("groups",), link=lambda H: "relative"
    ),
    Effect: Form(takes=("treatment", "observed"), needs=("treatment",), link=None),
    Stack: replace(HAND_WRITTEN, has_start=True),
    NonlinearLeastSquares: replace(HAND_WRITTEN, takes=(), has_start=True),
}


def form_of(H: PyTree) -> Form:
    return next((_FORMS[kind] for kind in type(H).__mro__ if kind in _FORMS), HAND_WRITTEN)


def linear_part(H: PyTree) -> PyTree:
    """The regression that a built-in model holds, or is; or None."""
    return next(filter(_is_linear, jax.tree.leaves(H, is_leaf=_is_linear)), None)


def with_linear(H: PyTree, **changes: PyTree) -> PyTree:
    """With other settings, such as `l2`, in each of its regressions."""
    return jax.tree.map(
        lambda x: replace(x, **changes) if _is_linear(x) else x, H, is_leaf=_is_linear
    )


def with_intercept(H: PyTree, intercept: bool) -> PyTree:
    return with_linear(H, intercept=intercept) if form_of(H).is_built_in else H


def as_glm(H: PyTree) -> PyTree:
    """Logistic regression in the form that takes shares of successes too."""
    if not isinstance(H, Logistic):
        return H
    return GLM(families.Binomial, "logit", l2=H.l2, l1=H.l1, intercept=H.intercept)


def is_binomial(H: PyTree) -> bool:
    return isinstance(H, Logistic) or (isinstance(H, GLM) and H.family is families.Binomial)


def _is_linear(part: PyTree) -> bool:
    return isinstance(part, LinearModel)
