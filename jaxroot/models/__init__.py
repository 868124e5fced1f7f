"""Ready-made equations, usable wherever H is."""

from jaxroot.models.censored import aft, tobit
from jaxroot.models.classifiers import logistic, ordered, softmax
from jaxroot.models.counts import negative_binomial, zero_inflated
from jaxroot.models.effects import aipw, g_formula, ipw
from jaxroot.models.generalised import glm, poisson
from jaxroot.models.grouped import conditional_logistic
from jaxroot.models.instruments import two_stage_least_squares
from jaxroot.models.marginal import gee
from jaxroot.models.parametric import beta
from jaxroot.models.product_limit import kaplan_meier
from jaxroot.models.regression import least_squares, nonlinear_least_squares
from jaxroot.models.robust import huber, quantile, tukey
from jaxroot.models.survival import cox

__all__ = [
    "aft",
    "aipw",
    "beta",
    "conditional_logistic",
    "cox",
    "g_formula",
    "gee",
    "glm",
    "huber",
    "ipw",
    "kaplan_meier",
    "least_squares",
    "logistic",
    "negative_binomial",
    "nonlinear_least_squares",
    "ordered",
    "poisson",
    "quantile",
    "softmax",
    "tobit",
    "tukey",
    "two_stage_least_squares",
    "zero_inflated",
]
