"""Ready-made equations, usable wherever H is."""

from jaxroot.models.classifiers import logistic, softmax
from jaxroot.models.effects import aipw, g_formula, ipw
from jaxroot.models.generalised import glm, poisson
from jaxroot.models.instruments import two_stage_least_squares
from jaxroot.models.nonlinear import nonlinear_least_squares
from jaxroot.models.quantiles import quantile
from jaxroot.models.regression import least_squares
from jaxroot.models.robust import huber, tukey

__all__ = [
    "aipw",
    "g_formula",
    "glm",
    "huber",
    "ipw",
    "least_squares",
    "logistic",
    "nonlinear_least_squares",
    "poisson",
    "quantile",
    "softmax",
    "tukey",
    "two_stage_least_squares",
]
