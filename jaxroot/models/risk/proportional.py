"""Schoenfeld's residuals, and Grambsch and Therneau's score test of proportional hazards.

The test is of further columns x·g(t), where g is 1 less the Kaplan–Meier curve just before t.
"""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, or_one, put, sum_by
from jaxroot.models.risk.hazards import Cohort, Hazards
from jaxroot.models.risk.times import Times


class Schoenfeld(NamedTuple):
    """The first four have an entry for each event, in order of time."""

    time: np.ndarray
    g: np.ndarray
    weight: np.ndarray
    residuals: np.ndarray
    information: np.ndarray
    score: np.ndarray  # of the further columns
    variance: np.ndarray  # of that score, given that β was estimated

    @classmethod
    def of(
        cls, cohort: Cohort, X: Array, ranks: Times, time: Array, count: Array, units: Array | None
    ) -> "Schoenfeld":
        """With a code for each row's unit, the variance is the sandwich's and not the model's."""
        sets, weight, g = cohort.sets, cohort.weight, _failed_before(ranks, count)
        _, leaders, strata = np.unique(ranks.codes, return_index=True, return_inverse=True)
        X, events = X - X[leaders[strata]], np.flatnonzero(sets.event & (weight > 0))
        hazards = Hazards.of(cohort.totals(X), cohort)
        scores, exposed, _ = cohort.scores(hazards, X)
        at_slots = put(np.zeros(sets.size), sets.slot[events], g[events])

        def exposure(power: int) -> np.ndarray:
            """∫gᵖ·(x − x̄)·exp(η)dΛ in each row."""
            tables = (at_slots**power * table for table in hazards[1:])
            return cohort.scores(Hazards(hazards.totals, *tables), X)[1]

        residuals, timed = scores + exposed, exposure(1)
        information, cross, own = (x.T * weight @ X for x in (exposed, timed, exposure(2)))
        slopes = np.linalg.solve(information, cross)
        variance = own - cross.T @ slopes
        if units is not None:
            parts = g[:, None] * residuals - timed - scores @ slopes
            sums = sum_by(units, parts, int(units.max()) + 1, weight)
            variance = sums.T @ sums
        score = (weight * g) @ residuals - weight @ scores @ slopes
        events = events[np.argsort(ranks.stop[events], kind="stable")]
        each = (x[events] for x in (time, g, weight, residuals))
        return cls(*each, information, score, variance)  # type: ignore[call-arg]

    def statistic(self, places: list[int]) -> float:
        """χ² for some columns. It is NaN if the events have too few times to show a trend."""
        scale = np.sqrt(self.information.diagonal()[places])
        score = self.score[places] / scale
        variance = self.variance[np.ix_(places, places)] / np.outer(scale, scale)
        if np.linalg.eigvalsh(variance)[0] <= 1e3 * np.finfo(float).eps:
            return np.nan
        return float(score @ np.linalg.solve(variance, score))


def _failed_before(ranks: Times, count: np.ndarray) -> np.ndarray:
    """g at each row's time. As in R, the curve takes no account of strata or sampling weights."""
    size = ranks.stop.max() + 1
    leaving = np.bincount(ranks.stop, count, size)
    leaving -= 0 if ranks.start is None else np.bincount(ranks.start, count, size)
    at_risk = np.cumsum(leaving[::-1])[::-1]
    hazard = np.bincount(ranks.stop, count * ranks.event, size) / or_one(at_risk)
    return 1 - np.append(1, np.cumprod(1 - hazard))[ranks.stop]
