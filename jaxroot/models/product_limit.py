"""Kaplan and Meier's curve, from the risk sets of a Cox model that has no covariates.

Each step multiplies S by R/(R + W), where W is the weight that has its event and R survives it. A
row's pseudo-value is S plus its influence on S, so θ = S is the mean of those.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, epsilon, or_one, raise_at, sum_by, xp
from jaxroot.core.checks import refuse_wide
from jaxroot.core.control import known, on_device, on_host
from jaxroot.core.pytrees import settings, static
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import factorize
from jaxroot.data.weighted import Weighted
from jaxroot.equations.estimable import MeanForm
from jaxroot.equations.holding import Part, Site
from jaxroot.models.risk.hazards import Cohort, Hazards
from jaxroot.models.risk.score import PartialScore, Subject
from jaxroot.models.risk.times import Times
from jaxroot.models.survival import BaselineHazard, Cox, Steps, checked_ranks, times_of

_HELD = 2**21  # numbers in the influences of all the rows on some of the times
_ENDED = "A curve that has fallen to zero has no standard error."


class _Curves:
    """S in each stratum at some times, which have a column each."""

    def __init__(
        self, parts: Iterable[tuple[Times, Cohort]], hazards: Hazards, at: Array, strata: int
    ) -> None:
        W, R = hazards.totals.W, hazards.totals.R
        earliest, codes = xp.full_like(W, -np.inf), xp.zeros_like(W, np.int32)
        self.mass = xp.zeros_like(W, shape=strata)
        for rows, cohort in parts:
            slot, dies = cohort.sets.slot, cohort.sets.event & (cohort.weight > 0)
            earliest = raise_at(earliest, slot, xp.where(dies, -1.0 * rows.stop, -np.inf))
            codes = raise_at(codes, slot, dies * rows.codes)
            self.mass += sum_by(rows.codes, cohort.weight, strata)
        passed, odds = -earliest[:, None] <= at, (W / or_one(R))[:, None]
        has_ended = sum_by(codes, passed * (W * (R == 0))[:, None], strata) > 0
        self.S = xp.where(has_ended, 0, xp.exp(-sum_by(codes, passed * xp.log1p(odds), strata)))
        self._hazards, self._shares = hazards, passed * odds

    def influences(self, cohort: Cohort) -> Array:
        """The slope of log S in each row's weight, for the row's own stratum."""
        observed, expected = cohort.parts_in(self._hazards, self._shares)
        return expected - observed


@dataclass(frozen=True)
class PseudoValues(PartialScore):
    at: tuple[float, ...]
    strata: int

    allows_subsample = False  # since one step finds the root

    def gather(self, site: Site, for_matrices: bool) -> Callable[[Part], Array]:
        if site.is_streamed:
            return self._of_parts(site, for_matrices)
        # The rows are the same object at each θ, unless that moves their weights.
        (part,), last = site.parts(), site.own_memory.get("values")
        if not (last and last[0] is part and last[1] >= for_matrices):
            last = part, for_matrices, self._of_parts(site, for_matrices)(part)
            site.own_memory["values"] = last
        return lambda _: last[2]

    def _of_parts(self, site: Site, for_matrices: bool) -> Callable[[Part], Array]:
        cohort, hazards = self.risk_sets(site, with_X=False)
        parts = ((part.rows.times, cohort(part)[0]) for part in site.parts())
        curves = _Curves(parts, hazards, np.array(self.at, site.shared.dtype), self.strata)

        def held(part: Part) -> Array:
            rows, codes = cohort(part)[0], part.rows.times.codes
            change = curves.mass[codes, None] * curves.influences(rows) if for_matrices else 0
            # η is zero, or NaN if traced times are invalid.
            return curves.S[codes] * (1 + change) + rows.eta[:, None]

        return held

    def row(self, now: Subject, beta: Array, held: Array, held_at: Array) -> list[Array]:  # type: ignore[override]
        return [held]


@settings
@dataclass(frozen=True)
class KaplanMeier(Cox):
    """Its rows hold each stratum as a place among the labels `strata`."""

    times: tuple[float, ...] = static(())

    has_curves = True
    tuples = ("time", "event"), ("start", "time", "event")
    optional = "start", "strata"

    def for_curves(self, stop: np.ndarray, strata: Array | None) -> Self:
        """By default the times are a few round ones, up to which every stratum was followed."""
        labels, codes = factorize(0 * stop if strata is None else strata, "The group", sort=True)
        end = raise_at(np.zeros(len(labels)), codes, stop).min()
        named = () if strata is None else tuple(labels)
        return replace(self, strata=named, times=self.times or _round_times(float(end)))

    def joined(self, rows: PyTree, columns: Mapping[str, Array]) -> PyTree:
        parts = super().joined(rows, columns)
        if "strata" in parts and self.strata:  # any other label is of a row that has no weight
            labels, codes = factorize(np.asarray(parts["strata"]), "The group")
            places = {label: place for place, label in enumerate(self.strata)}
            parts["strata"] = np.array([places.get(x, 0) for x in labels], np.int32)[codes]
        return parts

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        if "strata" in (parts := self._parts(rows)) and not self.strata:
            raise TypeError(
                'Several curves need a formula, as "Surv(time, event) ~ group". On arrays, give '
                "the other groups' rows a weight of zero."
            )
        if not self.times:
            raise TypeError("On arrays, give the times to estimate, as kaplan_meier([1, 5]).")
        if whole:
            checked_ranks(parts)
        return rows

    def complete(self, unit: PyTree, theta: PyTree) -> PyTree:
        """From zero, a curve that has fallen to zero stays there exactly."""
        shape = (self._count * len(self.times),)
        if theta is not None and np.shape(theta) != shape:
            raise ValueError(f"θ has an entry for each time, so must have shape {shape}.")
        return np.zeros(shape) if theta is None else theta

    def names(self, unit: PyTree, columns: PyTree) -> Sequence[str]:
        ends = [f"[{label}]" for label in self.strata] or [""]
        return tuple(f"S({time:.12g}){end}" for end in ends for time in self.times)

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, None]:
        refuse_wide(theta.size, theta.dtype, "A set of curves", "Use fewer groups or times.")
        rows = times_of({key: jnp.reshape(x, ()) for key, x in self._parts(row).items()})
        hold, zero = PseudoValues(self.ties, self.times, self._count), jnp.zeros(1, theta.dtype)
        like = jax.ShapeDtypeStruct((len(self.times),), theta.dtype)
        errors = hold(Subject(zero, None, rows), zero, like)[0] - theta.reshape(self._count, -1)
        return jnp.ravel(errors * (jnp.arange(self._count) == rows.codes)[:, None]), None

    def likelihood(self) -> None:
        return None

    def log_likelihood(self, *_: PyTree) -> None:  # type: ignore[override]
        return None

    def mean_form(self, theta: PyTree, names: Sequence[str], columns: Sequence[str]) -> MeanForm:
        return MeanForm(np.zeros((0, 1), int), self.mean_name)

    @precisely
    def baseline_hazard(self, theta: PyTree, data: PyTree) -> BaselineHazard:
        """−log S, with Greenwood's errors unless there are sampling weights."""
        parts, hazards = self._at(theta, data)
        slots, codes, time, strata = Steps.of(parts(), hazards)
        W, R = hazards.totals.W[slots], hazards.totals.R[slots]
        terms = np.split([np.log1p(W / R), W / R / (R + W)], np.flatnonzero(np.diff(codes)) + 1, 1)
        cumulative, greenwood = np.hstack([np.cumsum(stratum, axis=1) for stratum in terms])
        logs = np.log([cumulative, np.sqrt(greenwood) / cumulative])
        if self.strata:  # one that has no event stays at 1
            quiet = np.setdiff1d(np.arange(self._count), strata)
            strata = np.array(self.strata)[np.append(strata, quiet)]
            time = np.pad(time, (0, len(quiet)), "edge")
            logs = np.pad(logs, [(0, 0), (0, len(quiet))], constant_values=-np.inf)
        is_sampled = next(iter(parts()))[0].table.sampling is not None
        return BaselineHazard(time.astype(float), logs[0], strata, None if is_sampled else logs[1])

    @precisely
    def amended(self, found: PyTree, data: PyTree, are_independent: bool) -> PyTree:
        """The sandwich of independent rows is Greenwood's formula, but not with late entry."""
        S, cov = on_host((found.theta, found.cov))
        given = data if isinstance(data, Weighted) else Weighted(data)
        if are_independent and known(found) and given.sampling is None:
            found = replace(found, correction="Greenwood's")
            if isinstance(given.data, Mapping) and "start" in given.data:
                labels, codes = np.array(self.strata), np.arange(len(S)) // len(self.times)
                baseline = self.baseline_hazard(None, data)
                errors = baseline.stderr(self._count, self.times, labels if self.strata else None)
                # The steps are uncorrelated, so two times share the earlier one's variance.
                variances = (errors.ravel() * np.log(S)) ** 2
                cov = np.outer(S, S) * np.minimum.outer(variances, variances)
                cov *= codes[:, None] == codes
        is_flat = 1 - 4 * epsilon(S) < S  # but for the rounding of the solve
        cov = xp.where(is_flat | is_flat[:, None], 0, cov)
        has_ended = known(S) is not None and not (S > 0).all()
        cov = on_device(xp.where(xp.outer(S > 0, S > 0), cov, np.nan), found.cov.dtype)
        return replace(found, cov=cov, remarks=found.remarks + (_ENDED,) * has_ended)

    def curve_errors(
        self, theta: PyTree, data: PyTree, cov: np.ndarray, clusters: Array | None, robust: bool
    ) -> Callable[[Array, np.ndarray, Array | None], np.ndarray]:
        parts, hazards = self._at(theta, data)
        ((rows, cohort),), labels = parts(), np.array(self.strata)
        units, loading = rows.units(cohort.weight, clusters)
        cells, members = np.unique(units * self._count + rows.times.codes, return_inverse=True)

        def of_log(times: np.ndarray) -> np.ndarray:
            curves = _Curves([(rows.times, cohort)], hazards, times, self._count)
            moves = sum_by(members, curves.influences(cohort), len(cells), loading)
            squares = sum_by(cells % self._count, moves**2, self._count)
            return np.sqrt(squares) / or_one(-np.log(curves.S)) * np.where(curves.S > 0, 1, np.nan)

        def stderr(X: Array, times: np.ndarray, strata: Array | None) -> np.ndarray:
            blocks = np.array_split(times, len(times) * len(units) // _HELD + 1)
            codes = [0] * len(X) if strata is None else (np.c_[strata] == labels).argmax(axis=1)
            return np.hstack([*map(of_log, blocks)])[codes]

        return stderr

    @property
    def _count(self) -> int:
        return len(self.strata) or 1

    def _eta(self, theta: PyTree, row: PyTree, parts: Mapping[str, Array]) -> np.ndarray:
        return np.zeros(len(parts["time"]))


def kaplan_meier(times: Sequence[float] | None = None) -> KaplanMeier:
    """The Kaplan–Meier curve, on data (time, event) or (start, stop, event).

    θ is the chance of outliving each of `times`. `estimate` takes "Surv(time, event) ~ 1" or
    "~ group". The times are then by default a few round ones, the errors are Greenwood's unless
    there are `weights` or `clusters`, and the result's `survival` reads the curve at any time.

    >>> table = {"years": [1, 2, 3, 4, 5], "died": [1, 0, 1, 1, 0]}
    >>> model = jaxroot.models.kaplan_meier(times=[1, 3])
    >>> print(jaxroot.estimate(model, table, formula="Surv(years, died) ~ 1").theta.round(3))
    [0.8   0.533]
    """
    given = np.unique(np.asarray(() if times is None else times, float))
    if not np.all((given >= 0) & np.isfinite(given)):
        raise ValueError(f"`times` must be finite and not negative, not {times!r}.")
    return KaplanMeier(ties="breslow", times=tuple(given.tolist()))


def _round_times(end: float) -> tuple[float, ...]:
    """From four to seven multiples of a round number, up to the `end`."""
    if not 0 < end < np.inf:
        return (0.0,)
    unit = 10 ** np.floor(np.log10(end / 4))
    step = end / 4 // unit * unit
    return tuple(float(f"{k * step:.12g}") for k in range(1, int(end / step) + 1))
