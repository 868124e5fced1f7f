"""The estimator for any H."""

from collections.abc import Callable
from typing import Self

import jax
import numpy as np
import scipy
from sklearn import metrics, utils
from sklearn.utils import metaestimators, validation

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import on_host
from jaxroot.equations.setup import set_up
from jaxroot.methods.base import Method
from jaxroot.sklearn.solved import Solved, checked_weights
from jaxroot.solving.solve import solve


class Estimator(Solved):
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

    def __init__(
        self,
        H: PyTree,
        theta0: PyTree = None,
        *,
        predictor: Callable[[Array, PyTree], Array] | None = None,
        correction: str | None = "HC0",
        weighting: str = "auto",
        method: Method | None = None,
    ) -> None:
        self.H, self.theta0, self.predictor = H, theta0, predictor
        self.correction, self.weighting, self.method = correction, weighting, method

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
        self, X: Array, y: Array = None, sample_weight: Array = None, clusters: Array = None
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
    def predict(self, X: Array) -> Array:
        validation.check_is_fitted(self)
        X = self._read(X, reset=False)
        assert self.predictor is not None
        each = jax.vmap(self.predictor, (0, None))
        parts = (X[rows] for rows in utils.gen_batches(X.shape[0], max(2**22 // X.shape[1], 1)))
        dense = (part.toarray() if scipy.sparse.issparse(part) else part for part in parts)
        return np.concatenate([each(part, self.solution_.theta) for part in dense])

    def score(self, X: Array, y: Array = None, sample_weight: Array = None) -> float:
        """R² if there is a `predictor`. Otherwise −GᵀΣ⁻¹G on these rows, which is 0 at a root."""
        validation.check_is_fitted(self)
        if self.predictor is not None:
            return metrics.r2_score(y, self.predict(X), sample_weight=sample_weight)
        setup = set_up(self.H, self._data(X, y, sample_weight, reset=False), self.solution_)
        means = setup.problem.measure(setup.theta, "meat")
        return -float(setup.problem.factor_meat(means.meat).length(means.value) ** 2)

    def _data(self, given: Array, y: Array, weights: Array, reset: bool) -> PyTree:
        if y is None:
            X = self._read(given, reset=reset)
        else:
            X, y = self._read(given, y, reset=reset, y_numeric=True, multi_output=True)
        weights = checked_weights(weights, X)
        if hasattr(given, "iloc") and not scipy.sparse.issparse(X):
            X = type(given)(X, columns=given.columns)  # which name the parameters
        return self._weighted(X if y is None else (X, y), weights)
