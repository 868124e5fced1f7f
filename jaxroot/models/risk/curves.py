"""The sampling error of a Cox model's log cumulative hazard, log Λ(t) + x·β."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, Scalar, sum_by
from jaxroot.models.risk.hazards import Cohort, Hazards

_HELD = 2**21  # numbers in the influences of all the rows on some of the times


class Terms(NamedTuple):
    """For each time. At x the variance is own + 2·(x − centre)·shared + that of (x − centre)·β."""

    own: np.ndarray
    shared: np.ndarray
    centre: np.ndarray


class CurveErrors(NamedTuple):
    """Each unit moves the baseline's steps, and moves them again through β.

    Attributes:
        X: Less some one row, to keep digits. So must the X of `variances` be.
        units: The unit of each row, as a code; None to trust the model.
        loading: What each row counts for in its unit.
        cov: Of β. The whole variance takes the small-sample factor that this has.
        ridge: The penalty's part of the information.
    """

    cohort: Cohort
    hazards: Hazards
    X: np.ndarray
    units: Array | None
    loading: np.ndarray
    cov: np.ndarray
    ridge: Scalar

    def variances(self, slots: np.ndarray, counts: np.ndarray, X: np.ndarray) -> np.ndarray:
        """For each row of X, and each Λ that is the sum of the first `counts` of the `slots`."""
        distinct, back = np.unique(counts, return_inverse=True)
        count = min(len(distinct) * len(self.X) // _HELD + 1, len(distinct))
        moves = None if self.units is None else self._moves_of_beta(self.units)
        parts = [self._terms(slots, block, moves) for block in np.array_split(distinct, count)]
        own, shared, centre = map(np.concatenate, zip(*parts, strict=True))
        pulled = shared - centre @ self.cov
        at_zero = own - np.sum(centre * (shared + pulled), axis=1)
        found = at_zero + 2 * X @ pulled.T + np.sum(X @ self.cov * X, axis=1, keepdims=True)
        return found[:, back]

    def _terms(self, slots: np.ndarray, counts: np.ndarray, moves: Array | None) -> Terms:
        logs = self.hazards.log_steps[slots]
        totals = np.append(np.nan, np.logaddexp.accumulate(logs))[counts]
        shares = np.zeros((len(self.hazards.log_steps), len(counts)))
        is_in = np.arange(len(slots))[:, None] < counts
        shares[slots] = np.exp(np.where(is_in, logs[:, None] - totals, -np.inf))
        observed, expected = self.cohort.parts_in(self.hazards, shares)
        centre = (expected.T * self.cohort.weight) @ self.X
        if self.units is None or moves is None:
            return Terms(self.hazards.step_variances @ shares**2, 0 * centre, centre)
        own = sum_by(self.units, observed - expected, len(moves), self.loading)
        factor = np.trace(self.cov) / np.sum(moves**2)
        return Terms(factor * np.sum(own**2, axis=0), factor * own.T @ moves, centre)

    def _moves_of_beta(self, units: Array) -> np.ndarray:
        cohort, X, weight = self.cohort, self.X, self.cohort.weight
        scores, exposed, _ = cohort.scores(Hazards.of(cohort.totals(X), cohort), X)
        scores -= weight @ scores / weight.sum()  # which is the penalty's slope
        information = (exposed.T * weight) @ X + self.ridge * np.eye(len(self.cov))
        sums = sum_by(units, scores, int(units.max()) + 1, self.loading)
        return np.linalg.solve(information, sums.T).T
