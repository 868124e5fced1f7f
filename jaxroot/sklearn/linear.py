"""The classifier and the regressor."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
import scipy
from sklearn import base, exceptions
from sklearn.utils import multiclass, validation

from jaxroot import models
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import on_host
from jaxroot.core.status import Status
from jaxroot.data.precision import for_caller, with_x64
from jaxroot.equations.base import Model
from jaxroot.estimation.forms import form_of, linear_part, with_linear
from jaxroot.inference.result import Inference
from jaxroot.methods.base import Method
from jaxroot.models.linear import LinearModel
from jaxroot.sklearn.solved import Solved, checked_weights
from jaxroot.solving.solution import SolveError
from jaxroot.solving.solve import solve

_CURED_BY_A_PENALTY = Status.SINGULAR, Status.SEPARATION, Status.NO_ROOT


class _Linear(Solved):
    l2: float | str
    fit_intercept: bool
    model_: PyTree

    @property
    def stderr_(self) -> Array:
        """The standard errors of `coef_`."""
        return self._split(_coefficients(self.inference_.stderr))[0]

    @property
    def intercept_stderr_(self) -> Array:
        """The standard errors of `intercept_`."""
        return self._split(_coefficients(self.inference_.stderr))[1]

    def _split(self, theta: Array) -> tuple[Array, Array]:
        """Slopes and intercepts, in scikit-learn's shapes."""
        if linear_part(self.model_).intercept:
            return theta[1:], theta[0]
        return theta, np.zeros_like(theta[0])

    def _fit(
        self, build: Callable[[float], PyTree], X: Array, y: Array, weights: Array, ids: Array
    ) -> Self:
        if isinstance(self.l2, str) and self.l2 != "auto":
            raise ValueError(f'`l2` must be a number or "auto", not {self.l2!r}.')
        self.__dict__.pop("_inference", None)
        data, model = (
            self._weighted((X, y), weights),
            build(0.0 if isinstance(self.l2, str) else self.l2),
        )
        with with_x64():
            try:
                solution = solve(model, data, method=self.method)
            except SolveError as error:
                if self.l2 != "auto" or error.solution.status not in _CURED_BY_A_PENALTY:
                    raise
                model = build(l2 := 1 / (len(y) if weights is None else weights.sum()))
                solution = solve(model, data, method=self.method)
                warnings.warn(
                    f"With no penalty there is no single finite root, so l2={l2:.3g} was "
                    f"used. Set `l2` to choose for yourself. {error}",
                    exceptions.ConvergenceWarning,
                    stacklevel=3,
                )
            self.model_, self.solution_ = model, on_host(solution)
            self.l2_ = np.asarray(linear_part(model).l2, float)[()]
            found = self._errors(model, data, ids)
        self.coef_, self.intercept_ = self._split(_coefficients(self.solution_.theta))
        if isinstance(found, Inference):
            columns = tuple(getattr(self, "feature_names_in_", ()))
            names = model.names([np.empty(self.n_features_in_)], [columns])
            found = for_caller(replace(found, names=names))
        self._inference = found
        return self


class Classifier(base.ClassifierMixin, _Linear):
    """Logistic regression, or softmax regression for more than two classes.

    Args:
        l2: Adds (l2/2)·‖coef‖² to the mean loss. "auto" is no penalty, unless the classes are
            separable or the columns collinear: it is then 1/n, as with C=1, with a warning.
        fit_intercept: Whether there is an intercept, which is not penalised.
        correction: As for `sandwich`, or None to skip the standard errors.
        weighting: Whether `sample_weight` holds "frequency" or "sampling" weights, which differ in
            their standard errors. "auto" takes whole numbers for frequencies.
        method: As for `solve`.

    Attributes:
        coef_, intercept_: As in scikit-learn. With no penalty and more than two classes, those of
            the first class are fixed at zero.
        stderr_, intercept_stderr_, inference_: Their standard errors, and the `Inference`.
        l2_, model_, solution_: The penalty and the model that were used, and the `Solution`.
    """

    def __init__(
        self,
        l2: float | str = "auto",
        *,
        fit_intercept: bool = True,
        correction: str | None = "HC0",
        weighting: str = "auto",
        method: Method | None = None,
    ) -> None:
        self.l2, self.fit_intercept = l2, fit_intercept
        self.correction, self.weighting, self.method = correction, weighting, method

    def fit(self, X: Array, y: Array, sample_weight: Array = None, clusters: Array = None) -> Self:
        """`clusters` is as for `sandwich`."""
        X, y = self._read(X, y, dtype=np.float64)
        multiclass.check_classification_targets(y)
        weights = checked_weights(sample_weight, X)
        self.classes_ = np.unique(y if weights is None else y[weights > 0])
        if len(labels := self.classes_.tolist()) < 2:
            raise ValueError(f"y holds only one class with any weight, {labels[0]!r}.")
        y = np.where(np.isin(y, self.classes_), y, self.classes_[0])

        def build(l2: float) -> LinearModel:
            if len(labels) == 2:
                return models.logistic(l2, self.fit_intercept, classes=labels)
            return models.softmax(labels, l2, self.fit_intercept, reference=not np.min(l2) > 0)

        return self._fit(build, X, y, weights, clusters)

    def decision_function(self, X: Array) -> Array:
        """The log odds of the second class, or each class's logit if there are more."""
        logits = self._linear(X)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_log_proba(self, X: Array) -> Array:
        logits = self._linear(X)
        logits = np.pad(logits, [(0, 0), (len(self.classes_) - logits.shape[1], 0)])
        return scipy.special.log_softmax(logits, axis=1)

    def predict_proba(self, X: Array) -> Array:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Array) -> Array:
        likeliest = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _linear(self, X: Array) -> Array:
        validation.check_is_fitted(self)
        return self._read(X, reset=False) @ self.coef_.T + self.intercept_

    def _split(self, theta: Array) -> tuple[Array, Array]:
        if theta.ndim == 2:
            theta = np.pad(theta, [(0, 0), (len(self.classes_) - theta.shape[1], 0)])
        slopes, intercepts = super()._split(theta.reshape(len(theta), -1))
        return slopes.T, intercepts


class Regressor(base.RegressorMixin, _Linear):
    """Least squares, or another built-in regression.

    Args:
        model: Such as `models.poisson()` or `models.huber()`, with no penalty of its own.

    The other arguments and the attributes are as for `Classifier`.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        l2: float | str = "auto",
        fit_intercept: bool = True,
        correction: str | None = "HC0",
        weighting: str = "auto",
        method: Method | None = None,
    ) -> None:
        self.model, self.l2, self.fit_intercept = model, l2, fit_intercept
        self.correction, self.weighting, self.method = correction, weighting, method

    def fit(self, X: Array, y: Array, sample_weight: Array = None, clusters: Array = None) -> Self:
        """`clusters` is as for `sandwich`."""
        model = models.least_squares() if self.model is None else self.model
        form, linear = form_of(model), linear_part(model)
        if form.outcome != "numbers" or form.takes or hasattr(model, "predict_proba"):
            raise TypeError(f"`model` must be a built-in regression, not {model!r}. See Estimator.")
        if np.any(linear.l2) or (linear.intercept and not self.fit_intercept):
            raise ValueError("Give `l2` and `fit_intercept` to the Regressor, not to its model.")
        X, y = self._read(X, y, dtype=np.float64, y_numeric=True)

        def build(l2: float) -> Model:
            return with_linear(model, l2=l2, intercept=bool(self.fit_intercept))

        return self._fit(build, X, y.astype(float), checked_weights(sample_weight, X), clusters)

    def predict(self, X: Array) -> Array:
        validation.check_is_fitted(self)
        X = self._read(X, reset=False)
        with with_x64():
            return np.array(self.model_.predict(self.solution_.theta, X))


def _coefficients(theta: PyTree) -> np.ndarray:
    """A copy of the intercept and slopes. A model with a scale, say, has more in a dict."""
    return np.array(theta["coef"] if isinstance(theta, dict) else theta, float)
