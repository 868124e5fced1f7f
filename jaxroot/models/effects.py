"""Average treatment effects, as stacks on data (W, a, y): covariates, treatment and outcome."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import RowError
from jaxroot.core.control import known
from jaxroot.core.pytrees import settings, static
from jaxroot.models.classifiers import Logistic
from jaxroot.models.generalised import GLM, glm
from jaxroot.models.regression import LeastSquares
from jaxroot.models.stacks import Stack, as_blocks


@settings
@dataclass(frozen=True)
class Effect(Stack):
    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        if not isinstance(rows, tuple | list) or len(rows) != 3:
            raise TypeError(
                "A treatment effect takes its data as (covariates, treatment, outcome)."
            )
        if known(rows[1]) is not None:
            treated = np.asarray(rows[1]).reshape(-1)
            if (bad := np.flatnonzero((treated != 0) & (treated != 1))).size:
                raise RowError(
                    f"The treatment must be 0 or 1, but is {treated[bad[0]]}", bad[0], "."
                )
            if whole and len(treated) and treated.min() == treated.max():
                raise ValueError(
                    "Every row has the same treatment, so there is nothing to compare."
                )
        return super().prepare(rows, whole)


def ipw(propensity: Any = None, *, normalise: bool = True) -> Effect:
    """The average treatment effect by inverse probability weighting, on data (W, a, y).

    θ has the entries "ate", "treated" and "untreated" (the mean outcomes), and "propensity".

    Args:
        propensity: A binomial model of a given W; by default logistic, with an intercept.
        normalise: Whether each arm's weights are scaled to sum to one (Hájek's estimator) or
            not (Horvitz and Thompson's).
    """
    return _effect(_weighted if normalise else _unnormalised, _propensity(propensity), None)


def g_formula(outcome: Any = None) -> Effect:
    """The average treatment effect by standardisation, on data (W, a, y).

    `outcome` is a GLM of y given W, by default linear with an intercept. It is fitted to each arm.
    θ has the entries "ate", "treated", "untreated", "treated_outcome" and "untreated_outcome".
    """
    return _effect(_predicted, None, _as_glm(outcome, "gaussian"))


def aipw(propensity: Any = None, outcome: Any = None) -> Effect:
    """The doubly robust combination of `ipw` and `g_formula`, with the entries of both."""
    return _effect(_augmented, _propensity(propensity), _as_glm(outcome, "gaussian"))


def _effect(equation: Array, propensity: GLM | None, outcome: GLM | None) -> Effect:
    blocks: dict[str, Any] = {"ate": _Difference()}
    if propensity:
        blocks["propensity"] = propensity.on(0, 1)
    for arm in ("treated", "untreated"):
        blocks[arm] = _Mean(propensity, outcome, _Member(arm), equation)
        if outcome:
            blocks[f"{arm}_outcome"] = outcome.on(0, 2, weight=_Member(arm))
    return Effect(as_blocks(blocks))


@settings
@dataclass(frozen=True)
class _Member:
    """1 for a row of this arm, and 0 for a row of the other."""

    arm: str = static()

    def __call__(self, row: PyTree) -> Array:
        a = jnp.reshape(row[1], ())
        return jnp.where((a == 0) | (a == 1), a == (self.arm == "treated"), jnp.nan)


@settings
@dataclass(frozen=True)
class _Mean:
    """The equation for one arm's mean outcome."""

    propensity: GLM | None
    outcome: GLM | None
    member: _Member
    equation: Callable[..., Array] = static()

    def __call__(self, row: PyTree, theta: PyTree) -> Array:
        arm, weight, fitted = self.member.arm, None, None
        if self.propensity:
            chance = self.propensity.mean((row[0], None), theta["propensity"])
            chance = chance if arm == "treated" else 1 - chance
            # A row of the other arm may have no chance at all of being in this one.
            weight = self.member(row) / (chance + (1 - self.member(row)))
        if self.outcome:
            fitted = self.outcome.mean((row[0], None), theta[f"{arm}_outcome"])
        return self.equation(jnp.reshape(row[2], ()), theta[arm], weight, fitted)


@settings
@dataclass(frozen=True)
class _Difference:
    def __call__(self, _: PyTree, theta: PyTree) -> Array:
        return theta["treated"] - theta["untreated"] - theta["ate"]


def _weighted(y: Array, mean: Array, weight: Array, _: None) -> Array:
    return weight * (y - mean)


def _unnormalised(y: Array, mean: Array, weight: Array, _: None) -> Array:
    return weight * y - mean


def _predicted(y: Array, mean: Array, _: None, fitted: Array) -> Array:
    return fitted - mean


def _augmented(y: Array, mean: Array, weight: Array, fitted: Array) -> Array:
    return fitted + weight * (y - fitted) - mean


def _propensity(model: Any) -> GLM:
    model = _as_glm(model, "binomial")
    if model.link not in ("logit", "probit", "cloglog"):
        raise ValueError("`propensity` must be logistic or another binomial model.")
    return model


def _as_glm(model: Any, default: str) -> GLM:
    if model is None:
        return glm(default, intercept=True)
    if isinstance(model, LeastSquares) or (isinstance(model, Logistic) and not model.classes):
        family = "gaussian" if isinstance(model, LeastSquares) else "binomial"
        return glm(family, l2=model.l2, intercept=model.intercept)
    if not isinstance(model, GLM):
        raise TypeError(
            "The models of a treatment effect come from least_squares(), logistic() without "
            f"`classes`, poisson() or glm(), not {model!r}. For others, use jaxroot.stack."
        )
    return model
