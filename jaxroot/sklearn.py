"""Estimators for scikit-learn's pipelines and searches, with checked roots and standard errors."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import jax
import numpy as np
import scipy
from numpy.typing import ArrayLike

from jaxroot import extras, models
from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.checks import WIDE, check_choice
from jaxroot.core.control import on_host
from jaxroot.core.status import Status
from jaxroot.data.precision import for_caller, with_x64
from jaxroot.data.sparse import dense, is_sparse
from jaxroot.data.weighted import Weighted
from jaxroot.equations.base import Model
from jaxroot.equations.setup import set_up
from jaxroot.inference.result import Inference
from jaxroot.inference.root import why_no_errors
from jaxroot.inference.sandwich import sandwich
from jaxroot.methods.base import Method
from jaxroot.models.linear import Penalised
from jaxroot.solving.solution import SolveError
from jaxroot.solving.solve import solve

extras.require("sklearn", "sklearn", distribution="scikit-learn")

from sklearn import base, exceptions, metrics, utils  # noqa: E402
from sklearn.utils import metaestimators, multiclass, validation  # noqa: E402

__all__ = ["Classifier", "Estimator", "Regressor"]

_Rows = tuple[Array, Array, Array | None]  # X, y and any weights

_NUMERIC = "numbers", "shares"
_MEASURED = 0.75  # a column with more distinct values than this share of the rows is no table's
_CURED_BY_A_PENALTY = Status.SINGULAR, Status.SEPARATION, Status.NO_ROOT


@dataclass(eq=False, repr=False, kw_only=True)
class _Solved(base.BaseEstimator):
    """What the three share: weights, the solve, and its covariance."""

    correction: str | None = "HC0"
    weighting: str = "auto"
    method: Method | None = None

    @property
    def inference_(self) -> Inference:
        """The table, intervals and tests."""
        validation.check_is_fitted(self)
        if isinstance(self._inference, str):
            raise AttributeError(f"There are no standard errors. {self._inference}")
        return self._inference

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_inference")

    def _read(self, X: ArrayLike, y: ArrayLike = "no_validation", **options: object) -> PyTree:
        options.setdefault("dtype", [np.float64, np.float32])
        return validation.validate_data(self, X, y, accept_sparse="csr", **options)

    def _weighted(self, rows: PyTree, weights: Array | None) -> PyTree:
        check_choice(self.weighting, "weighting", ("auto", "frequency", "sampling"))
        if weights is None:
            return rows
        kind = self.weighting
        if kind == "auto":
            kind = "frequency" if _are_counts(weights, rows) else "sampling"
        return Weighted(rows, **{kind: weights})

    def _errors(self, H: PyTree, data: PyTree, clusters: ArrayLike | None) -> Inference | str:
        """The inference for `solution_`, or why there is none."""
        if self.correction is None:
            if clusters is not None:
                raise ValueError("`clusters` needs a `correction`.")
            return "`correction` is None."
        if len(self.solution_.names) > WIDE:
            return f"Above {WIDE:,} parameters, call jaxroot.sandwich with `parameters=`."
        if reason := why_no_errors(H, self.solution_):
            return reason
        return sandwich(H, data, self.solution_, correction=self.correction, clusters=clusters)


@dataclass(eq=False, repr=False, kw_only=True)
class _Linear(_Solved):
    l2: float | str = "auto"
    fit_intercept: bool = True

    @property
    def stderr_(self) -> Array:
        """The standard errors of `coef_`."""
        return self._split(_coefficients(self.inference_.stderr))[0]

    @property
    def intercept_stderr_(self) -> Array:
        """The standard errors of `intercept_`."""
        return self._split(_coefficients(self.inference_.stderr))[1]

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> Self:
        """`clusters` is as for `sandwich`."""
        if isinstance(self.l2, str) and self.l2 != "auto":
            raise ValueError(f'`l2` must be a number or "auto", not {self.l2!r}.')
        self.__dict__.pop("_inference", None)
        X, y, weights = self._rows(X, y, sample_weight)
        data = self._weighted((X, y), weights)
        model = self._model(0.0 if isinstance(self.l2, str) else self.l2)
        with with_x64():
            try:
                solution = solve(model, data, method=self.method)
            except SolveError as error:
                if self.l2 != "auto" or error.solution.status not in _CURED_BY_A_PENALTY:
                    raise
                model = self._model(l2 := 1 / (len(y) if weights is None else weights.sum()))
                solution = solve(model, data, method=self.method)
                warnings.warn(
                    f"With no penalty there is no single finite root, so l2={l2:.3g} was "
                    f"used. Set `l2` to choose for yourself. {error}",
                    exceptions.ConvergenceWarning,
                    stacklevel=2,
                )
            self.model_, self.solution_ = model, on_host(solution)
            self.l2_ = np.asarray(model.l2, float)[()]
            found = self._errors(model, data, clusters)
        self.coef_, self.intercept_ = self._split(_coefficients(self.solution_.theta))
        if isinstance(found, Inference):
            columns = tuple(getattr(self, "feature_names_in_", ()))
            names = model.names([np.empty(self.n_features_in_)], [columns])
            found = for_caller(replace(found, names=names))
        self._inference = found
        return self

    def _rows(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> _Rows:
        raise NotImplementedError

    def _model(self, l2: Scalar) -> Penalised:
        raise NotImplementedError

    def _split(self, theta: Array) -> tuple[Array, Array]:
        """Slopes and intercepts, in scikit-learn's shapes."""
        if self.model_.intercept:
            return theta[1:], theta[0]
        return theta, np.zeros_like(theta[0])


@dataclass(eq=False, repr=False)
class Classifier(base.ClassifierMixin, _Linear):
    """Logistic regression, or softmax regression for more than two classes.

    Args:
        l2: Adds (l2/2)·‖coef‖² to the mean loss. "auto" is no penalty, unless the classes are
            separable or the columns collinear: it is then 1/n, as with C=1, with a warning.
        fit_intercept: Whether there is an intercept, which is not penalised.
        correction: As for `sandwich`, or None to skip the standard errors.
        weighting: Whether `sample_weight` holds "frequency" or "sampling" weights, which differ in
            their standard errors. "auto" takes whole numbers for frequencies if some are 1, or if
            the rows are the distinct cells of a table.
        method: As for `solve`.

    Attributes:
        coef_, intercept_: As in scikit-learn. With no penalty and more than two classes, those of
            the first class are fixed at zero.
        stderr_, intercept_stderr_, inference_: Their standard errors, and the `Inference`.
        l2_, model_, solution_: The penalty and the model that were used, and the `Solution`.
    """

    l2: float | str = "auto"

    def _rows(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> _Rows:
        X, y = self._read(X, y, dtype=np.float64)
        multiclass.check_classification_targets(y)
        weights = _checked_weights(weights, X)
        self.classes_ = np.unique(y if weights is None else y[weights > 0])
        if len(labels := self.classes_.tolist()) < 2:
            raise ValueError(f"y holds only one class with any weight, {labels[0]!r}.")
        return X, np.where(np.isin(y, self.classes_), y, self.classes_[0]), weights

    def _model(self, l2: Scalar) -> Penalised:
        if len(labels := self.classes_.tolist()) == 2:
            return models.logistic(l2, self.fit_intercept, classes=labels)
        return models.softmax(labels, l2, self.fit_intercept, reference=not np.min(l2) > 0)

    def decision_function(self, X: ArrayLike) -> Array:
        """The log odds of the second class, or each class's logit if there are more."""
        logits = self._linear(X)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_log_proba(self, X: ArrayLike) -> Array:
        logits = self._linear(X)
        logits = np.pad(logits, [(0, 0), (len(self.classes_) - logits.shape[1], 0)])
        return scipy.special.log_softmax(logits, axis=1)

    def predict_proba(self, X: ArrayLike) -> Array:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> Array:
        likeliest = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _linear(self, X: ArrayLike) -> Array:
        validation.check_is_fitted(self)
        return self._read(X, reset=False) @ self.coef_.T + self.intercept_

    def _split(self, theta: Array) -> tuple[Array, Array]:
        if theta.ndim == 2:
            theta = np.pad(theta, [(0, 0), (len(self.classes_) - theta.shape[1], 0)])
        slopes, intercepts = super()._split(theta.reshape(len(theta), -1))
        return slopes.T, intercepts


@dataclass(eq=False, repr=False)
class Regressor(base.RegressorMixin, _Linear):
    """Least squares, or another built-in regression.

    Args:
        model: Such as `models.poisson()` or `models.huber()`, with no penalty of its own.

    The other arguments and the attributes are as for `Classifier`.
    """

    model: Model | None = None

    def _rows(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> _Rows:
        X, y = self._read(X, y, dtype=np.float64, y_numeric=True)
        return X, y.astype(float), _checked_weights(weights, X)

    def _model(self, l2: Scalar) -> Penalised:
        model = models.least_squares() if self.model is None else self.model
        if not isinstance(model, Penalised) or model.is_keyed or model.outcome not in _NUMERIC:
            raise TypeError(f"`model` must be a built-in regression, not {model!r}. See Estimator.")
        if np.any(model.l2) or (model.intercept and not self.fit_intercept):
            raise ValueError("Give `l2` and `fit_intercept` to the Regressor, not to its model.")
        return replace(model, l2=l2, intercept=self.fit_intercept)

    def predict(self, X: ArrayLike) -> Array:
        validation.check_is_fitted(self)
        X = self._read(X, reset=False)
        with with_x64():
            return np.array(self.model_.predict(self.solution_.theta, X))


@dataclass(eq=False, repr=False)
class Estimator(_Solved):
    """The root of any `H(row, θ)`, where a row is (x, y), or x if `fit` is given no y.

    Args:
        H: An equation or a model.
        theta0: Where to start, or a function that gives this for a number of columns.
        predictor: `predictor(x, θ)` for one row, which makes the estimator a regressor.
        correction, weighting, method: As for `Classifier`.

    Attributes:
        theta_, stderr_: The root and its standard errors, with the structure of θ₀.
        inference_, solution_: The `Inference` and the `Solution`.
    """

    H: PyTree
    theta0: PyTree = None
    _: KW_ONLY
    predictor: Callable[[Array, PyTree], Array] | None = None

    @property
    def stderr_(self) -> PyTree:
        return on_host(self.inference_.stderr)

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        if self.predictor is not None:
            tags.estimator_type, tags.regressor_tags = "regressor", utils.RegressorTags()
            tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> Self:
        """`clusters` is as for `sandwich`."""
        self.__dict__.pop("_inference", None)
        data = self._data(X, y, sample_weight, reset=True)
        start = self.theta0(self.n_features_in_) if callable(self.theta0) else self.theta0
        self.solution_ = solve(self.H, data, start, self.method)
        self.theta_ = on_host(self.solution_.theta)
        self._inference = self._errors(self.H, data, clusters)
        return self

    @metaestimators.available_if(lambda self: self.predictor is not None)
    def predict(self, X: ArrayLike) -> Array:
        validation.check_is_fitted(self)
        X = self._read(X, reset=False)
        assert self.predictor is not None
        each = jax.vmap(self.predictor, (0, None))
        parts = (X[rows] for rows in utils.gen_batches(X.shape[0], max(2**22 // X.shape[1], 1)))
        return np.concatenate([each(dense(part), self.solution_.theta) for part in parts])

    def score(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """R² if there is a `predictor`. Otherwise −GᵀΣ⁻¹G on these rows, which is 0 at a root."""
        validation.check_is_fitted(self)
        if self.predictor is not None:
            return metrics.r2_score(y, self.predict(X), sample_weight=sample_weight)
        setup = set_up(self.H, self._data(X, y, sample_weight, reset=False), self.solution_)
        means = setup.problem.measure(setup.theta, "meat")
        return -float(setup.problem.factor_meat(means.meat).length(means.value) ** 2)

    def _data(self, given: ArrayLike, y: ArrayLike, weights: ArrayLike, reset: bool) -> PyTree:
        if y is None:
            X = self._read(given, reset=reset)
        else:
            X, y = self._read(given, y, reset=reset, y_numeric=True, multi_output=True)
        weights = _checked_weights(weights, X)
        if hasattr(given, "iloc") and not is_sparse(X):
            X = type(given)(X, columns=given.columns)  # which name the parameters
        return self._weighted(X if y is None else (X, y), weights)


def _checked_weights(weights: ArrayLike | None, X: Array) -> Array | None:
    if weights is None:
        return None
    weights = np.full(X.shape[0], weights) if np.isscalar(weights) else weights
    weights = utils.check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != X.shape[:1]:
        raise ValueError(f"`sample_weight` has shape {weights.shape}, but X has {X.shape[0]} rows.")
    if (weights < 0).any() or not weights.any():
        raise ValueError("`sample_weight` must not be negative, and must not be all zero.")
    return weights


def _are_counts(weights: np.ndarray, rows: PyTree) -> bool:
    """Whether the weights can have come from counting equal rows, as a survey's do not.

    If no row was seen just once, they must make a table: of rows that differ, in values that recur.
    """
    if np.any(weights % 1) or np.any(weights == 1):
        return not np.any(weights % 1)
    parts = jax.tree.leaves(rows)
    if any(map(is_sparse, parts)):  # whose columns may be too many to go through
        parts[0] = parts[0] @ np.random.default_rng(0).random(parts[0].shape[1])
    cells = np.zeros(len(weights), int)
    for column in (x for part in parts for x in np.reshape(np.asarray(part), (len(cells), -1)).T):
        values, codes = np.unique(column, return_inverse=True)
        if len(values) > _MEASURED * len(cells):
            return False
        cells = np.unique(cells * len(values) + codes, return_inverse=True)[1]
    return cells.max() + 1 == len(cells)


def _coefficients(theta: PyTree) -> np.ndarray:
    """A copy of the intercept and slopes. A model with a scale, say, has more in a dict."""
    return np.array(theta["coef"] if isinstance(theta, dict) else theta, float)
