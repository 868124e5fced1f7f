"""The regression of each endogenous column on the instruments, and a test of the spare ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxroot.core.arrays import Array, epsilon
from jaxroot.core.control import in_float64
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import dependent_columns, transformed
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.instruments import Projected
from jaxroot.inference.result import Inference
from jaxroot.inference.root import Root


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FirstStage(Inference):
    """An `Inference` for the regression of one endogenous column on all the instruments.

    Attributes:
        robust_f: The Wald statistic of the excluded instruments, over their number.
        effective_f: Montiel Olea and Pflueger's F, which is the better guide to the bias of
            two-stage least squares. With one excluded instrument the two are the same.
    """

    robust_f: Array
    effective_f: Array

    def _notes(self) -> list[str]:
        both = f"Robust F = {self.robust_f:,.2f}, and effective F = {self.effective_f:,.2f}."
        return [both, *super()._notes()]


def examined(
    setup: Setup, root: Root, dependence: Dependence, options: dict[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    """As plain data: the "stages" by column, and Hansen's "j" with its degrees of freedom."""
    model: Any = setup.model
    rows, size, eps = Projected.of(setup, root, dependence), root.theta.size, epsilon(root.theta)
    Z, fitted = rows.Z, rows.fitted
    own = setup.data.schema.columns[2] or [f"z[{i}]" for i in range(len(Z.T) - model.intercept)]
    labels = np.array([*names[: model.intercept], *own])
    redundant = dependent_columns(Z, eps**0.7 * np.linalg.norm(Z, axis=0))
    kept = np.delete(np.arange(len(labels)), [*redundant])
    Q, T = np.linalg.qr(Z[:, kept])
    inverse = np.linalg.solve(T, Q.T @ rows.span)  # from the orthonormal instruments to those kept
    excluded = _complement(fitted[:, :size][:, ~rows.is_endogenous])
    # A first stage has no likelihood to trust, and `gmm` makes no correction.
    correction = options.get("correction", "HC0").replace("model", "auto")
    adjust, chosen = options.get("cluster_adjust"), np.r_[inverse, excluded]
    stages, count = {}, len(kept)
    for place in np.flatnonzero(rows.is_endogenous).tolist():
        at, column = fitted[:, place], np.eye(size + 1)[place]
        found = rows.regressed(column, np.eye(len(at)), at, correction, chosen, adjust)
        cov = found.leverage_one.hide(transformed(chosen, in_float64(found.matrix), eps))
        p, V = excluded @ at, cov[count:, count:]
        stages[names[place]] = {
            "names": tuple(labels[kept].tolist()),
            "theta": inverse @ at,
            "cov": cov[:count, :count],
            "df": np.asarray(found.df)[:count] if np.ndim(found.df) else found.df,
            "correction": found.correction,
            "robust_f": _wald(p, V, eps) / len(p),
            "effective_f": p @ p / np.trace(V),
        }
    if not len(spare := _complement(fitted[:, :size])):
        return {"stages": stages, "j": None}
    # The moments that the fit leaves free, with their covariance at its own residuals.
    V = rows.regressed(rows.residual, spare.T, np.zeros(len(spare)), "HC0").matrix
    return {"stages": stages, "j": (_wald(spare @ fitted @ rows.residual, V, eps), len(spare))}


def _complement(columns: np.ndarray) -> np.ndarray:
    """Orthonormal rows for all the directions that some independent columns lack."""
    return np.linalg.qr(columns, mode="complete")[0][:, columns.shape[1] :].T


def _wald(value: np.ndarray, cov: np.ndarray, eps: float) -> float:
    """NaN if there are too few clusters to test so many."""
    if not np.isfinite(cov).all() or np.linalg.eigvalsh(cov)[0] <= 100 * eps * np.trace(cov):
        return np.nan
    return float(value @ np.linalg.solve(cov, value))
