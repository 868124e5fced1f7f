"""What the estimators share."""

import numpy as np
from sklearn import base, utils
from sklearn.utils import validation

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import WIDE, check_choice
from jaxroot.data.weighted import Weighted
from jaxroot.inference.result import Inference
from jaxroot.inference.root import why_no_errors
from jaxroot.inference.sandwich import sandwich
from jaxroot.methods.base import Method


class Solved(base.BaseEstimator):
    """What the three share: weights, the solve, and its covariance."""

    correction: str | None
    weighting: str
    method: Method | None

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

    def _read(self, X: Array, y: Array = "no_validation", **options: PyTree) -> PyTree:
        options.setdefault("dtype", [np.float64, np.float32])
        return validation.validate_data(self, X, y, accept_sparse="csr", **options)

    def _weighted(self, rows: PyTree, weights: Array) -> PyTree:
        check_choice(self.weighting, "weighting", ("auto", "frequency", "sampling"))
        if weights is None:
            return rows
        kind = "sampling" if np.any(weights % 1) else "frequency"
        return Weighted(rows, **{kind if self.weighting == "auto" else self.weighting: weights})

    def _errors(self, H: PyTree, data: PyTree, clusters: Array) -> Inference | str:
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


def checked_weights(weights: Array, X: Array) -> Array:
    if weights is None:
        return None
    weights = np.full(X.shape[0], weights) if np.isscalar(weights) else weights
    weights = utils.check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != X.shape[:1]:
        raise ValueError(f"`sample_weight` has shape {weights.shape}, but X has {X.shape[0]} rows.")
    if (weights < 0).any() or not weights.any():
        raise ValueError("`sample_weight` must not be negative, and must not be all zero.")
    return weights
