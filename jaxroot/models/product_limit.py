"""Kaplan and Meier's curve, from the risk sets of a Cox model that has no covariates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxroot.core.arrays import Array, PyTree, or_one, sum_by
from jaxroot.core.pytrees import settings, static
from jaxroot.equations.estimable import Explicit
from jaxroot.models.survival import BaselineHazard, Cox, Steps

_HELD = 2**21  # numbers in the influences of all the rows on some of the times
_ROUNDING = 1e-12  # of a running sum of weights, as a share of the last events'


class _Curves:
    """Each step multiplies S by R/(R + W), where W has its event and R survives it."""

    def __init__(self, model: Cox, data: PyTree) -> None:
        parts, self.hazards = model._at(None, data)
        ((self.rows, self.cohort),), self.steps = parts(), Steps.of(parts(), self.hazards)
        self.W, R = (x[self.steps.slots] for x in (self.hazards.totals.W, self.hazards.totals.R))
        self.R = R * (R > _ROUNDING * self.W)

    def baseline(self, with_errors: bool) -> BaselineHazard:
        _, codes, time, strata = self.steps

        def running(terms: np.ndarray) -> np.ndarray:
            return np.hstack([*map(np.cumsum, np.split(terms, np.flatnonzero(np.diff(codes)) + 1))])

        cumulative = running(np.log1p(self.W / self.R))
        greenwood = running(self.W / self.R / (self.R + self.W))
        logs = np.log([cumulative, np.sqrt(greenwood) / cumulative])
        if strata is not None:  # one that has no event stays at 1
            quiet = [label for label in self.last_times() if not (strata == label).any()]
            strata = np.append(strata, np.array(quiet, strata.dtype))
            time = np.pad(time, (0, len(quiet)), "edge")
            logs = np.pad(logs, [(0, 0), (0, len(quiet))], constant_values=-np.inf)
        return BaselineHazard(time.astype(float), logs[0], strata, logs[1] if with_errors else None)

    def last_times(self) -> dict[Any, float]:
        """For each stratum, in order."""
        counts = self.cohort.weight > 0
        time, strata = self.rows.given["time"][counts], self.rows.given.get("strata")
        if strata is None:
            return {None: time.max()}
        codes: Any = self.cohort.sets.strata[counts]  # type: ignore[attr-defined]
        order = np.lexsort([time, codes])
        lasts = order[np.diff(codes[order], append=-1) != 0]
        return dict(zip(strata[counts][lasts].tolist(), time[lasts], strict=True))

    def influences(self, times: np.ndarray, label: Any, clusters: Array) -> np.ndarray:
        """Of each row or cluster, on −log S at some times in one stratum."""
        is_in = (self.steps.time[:, None] <= times).T & (
            label is None or self.steps.strata == label
        )
        shares = np.zeros((self.cohort.sets.size, len(times)))
        shares[self.steps.slots] = (is_in * self.W / or_one(self.R)).T
        each = np.subtract(*self.cohort.parts_in(self.hazards, shares))
        if clusters is not None:
            return sum_by(clusters, each, clusters.max() + 1, self.cohort.weight)
        count = 1 if self.rows.table.count is None else or_one(self.rows.table.count)
        return (each.T * self.cohort.weight / np.sqrt(count)).T  # each copy of a row is a unit


@settings
@dataclass(frozen=True)
class KaplanMeier(Cox):
    times: tuple[float, ...] = static(())

    is_explicit = True

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array]:
        raise TypeError(
            "A Kaplan–Meier curve has no equation to solve. Pass it to `estimate`, with a formula "
            'such as "Surv(time, event) ~ 1".'
        )

    def complete(self, unit: PyTree, theta: PyTree) -> PyTree:
        return np.zeros(self.n_columns(unit))

    def log_likelihood(self, *_: PyTree) -> Any:  # type: ignore[override]
        return None

    def explicit(self, data: PyTree, clusters: Array) -> Explicit:
        curves = _Curves(self, data)
        is_robust = clusters is not None or curves.rows.table.sampling is not None
        baseline, lasts = curves.baseline(not is_robust), curves.last_times()
        times = np.array(self.times) if self.times else _round_times(min(lasts.values()))
        strata = None if baseline.strata is None else np.array([*lasts], baseline.strata.dtype)
        cumulative = np.exp(baseline.logs(np.zeros(len(lasts)), times, strata)).ravel()
        if is_robust:
            moves = np.hstack([curves.influences(times, label, clusters) for label in lasts])
            cov = moves.T @ moves
        else:  # the steps are uncorrelated, so two times share the earlier one's variance
            variances = (baseline.stderr(len(lasts), times, strata).ravel() * cumulative) ** 2
            codes = np.repeat(np.arange(len(lasts)), len(times))
            cov = np.minimum.outer(variances, variances) * (codes[:, None] == codes)
        S = np.exp(-cumulative)
        ends = ["" if label is None else f"[{label}]" for label in lasts]
        names = tuple(f"S({time:.12g}){end}" for end in ends for time in times)
        cov = np.where(np.outer(S, S) > 0, np.outer(S, S) * cov, np.nan)
        remarks = ("A curve that has fallen to zero has no standard error.",) * (not S.all())
        return Explicit(names, S, cov, "HC0" if is_robust else "Greenwood's", baseline, remarks)

    def curve_errors(
        self, theta: PyTree, data: PyTree, cov: np.ndarray, clusters: Array, robust: bool
    ) -> Callable[[Array, np.ndarray, Array], np.ndarray]:
        curves = _Curves(self, data)
        baseline = curves.baseline(with_errors=False)

        def stderr(X: Array, times: np.ndarray, strata: Array) -> np.ndarray:
            found = np.exp(baseline.logs(np.zeros(len(X)), times, strata))
            blocks = np.array_split(times, len(times) * len(curves.cohort.weight) // _HELD + 1)
            for label in [None] if strata is None else set(strata.tolist()):
                sizes = [
                    np.linalg.norm(curves.influences(t, label, clusters), axis=0) for t in blocks
                ]
                own = slice(None) if label is None else np.asarray(strata == label)
                found[own] = np.hstack(sizes) / or_one(found[own])
            return found

        return stderr


def kaplan_meier(times: Sequence[float] | None = None) -> KaplanMeier:
    """The Kaplan–Meier curve, for `estimate` with "Surv(time, event) ~ 1" or "~ group".

    θ is the chance of outliving some `times`, by default a few round ones. The result's `survival`
    gives it at any others. The errors are Greenwood's; or with `weights` or `clusters`, the
    sandwich's.

    >>> table = {"years": [1, 2, 3, 4, 5], "died": [1, 0, 1, 1, 0]}
    >>> model = jaxroot.models.kaplan_meier(times=[1, 3])
    >>> print(jaxroot.estimate(model, table, formula="Surv(years, died) ~ 1").theta.round(3))
    [0.8   0.533]
    """
    given = np.unique(np.asarray(() if times is None else times, float))
    if not np.all((given >= 0) & np.isfinite(given)):
        raise ValueError(f"`times` must be finite and not negative, not {times!r}.")
    return KaplanMeier(ties="breslow", times=tuple(given.tolist()))


def _round_times(end: float) -> np.ndarray:
    """From four to seven multiples of a round number, up to the `end`."""
    if not end > 0:
        return np.zeros(1)
    unit = 10 ** np.floor(np.log10(end / 4))
    step = end / 4 // unit * unit
    return np.array([float(f"{k * step:.12g}") for k in range(1, int(end / step) + 1)])
