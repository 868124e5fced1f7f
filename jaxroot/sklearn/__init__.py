"""Estimators for scikit-learn's pipelines and searches, with checked roots and standard errors."""

from jaxroot import extras

extras.require("sklearn", "sklearn", distribution="scikit-learn")

from jaxroot.sklearn.any_equation import Estimator  # noqa: E402
from jaxroot.sklearn.linear import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Estimator", "Regressor"]
