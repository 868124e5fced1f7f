"""Ready-made equations, usable wherever H is."""

from jaxroot.models.classifiers import logistic, softmax
from jaxroot.models.generalised import glm, poisson
from jaxroot.models.quantiles import quantile
from jaxroot.models.regression import least_squares

__all__ = ["glm", "least_squares", "logistic", "poisson", "quantile", "softmax"]
