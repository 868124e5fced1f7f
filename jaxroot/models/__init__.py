"""Ready-made equations, usable wherever H is."""

from jaxroot.models.classifiers import logistic, softmax
from jaxroot.models.regression import least_squares

__all__ = ["least_squares", "logistic", "softmax"]
