"""Cox's proportional hazards model."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, or_one
from jaxroot.core.checks import check_choice, refuse_wide
from jaxroot.core.control import known
from jaxroot.core.pytrees import settings, static, theta_of
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import factorize
from jaxroot.data.sparse import dense, is_sparse
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import Coded, check_same_index, only_labels
from jaxroot.data.tables.table import Table, as_array, read_table
from jaxroot.equations.host import blas
from jaxroot.models.censored import ERRORS
from jaxroot.models.checks import as_vector, like
from jaxroot.models.parametric import Relative
from jaxroot.models.risk.curves import CurveErrors
from jaxroot.models.risk.hazards import Cohort, Hazards, Totals
from jaxroot.models.risk.proportional import Schoenfeld
from jaxroot.models.risk.score import PartialScore, Subject
from jaxroot.models.risk.sets import HostRiskSets, Timeline
from jaxroot.models.risk.times import Times, as_ranks, refuse

_TIMES = "time", "event", "start"  # the keys of the first fields of `Times`


class BaselineHazard(NamedTuple):
    """The cumulative hazard for X = 0 at each time of an event, by stratum and then by time."""

    time: np.ndarray
    log_cumulative: np.ndarray
    strata: Array | None
    log_stderr: Array | None = None  # of log Λ, where that is the same for every row

    @property
    def cumulative(self) -> np.ndarray:
        return np.exp(self.log_cumulative)

    def survival(
        self, eta: ArrayLike, times: ArrayLike | None = None, strata: ArrayLike | None = None
    ) -> np.ndarray:
        """exp(−Λ(t)·exp(η)), with a row for each η and a column for each of `times`."""
        return np.exp(-np.exp(self.logs(eta, times, strata)))

    def logs(
        self, eta: ArrayLike, times: ArrayLike | None = None, strata: ArrayLike | None = None
    ) -> np.ndarray:
        """log Λ(t) + η, likewise."""
        eta = np.asarray(eta, float).reshape(-1)
        times = np.unique(self.time) if times is None else np.asarray(times, float).reshape(-1)
        if (strata is None) != (self.strata is None):
            raise ValueError("Give `strata` for the new rows if, and only if, the fit had them.")
        logs = np.empty((len(eta), len(times)))
        strata = None if strata is None else np.broadcast_to(np.asarray(strata), eta.shape)
        for steps, wanted in _by_stratum(self.strata, strata):
            passed = np.searchsorted(self.time[steps], times, side="right")
            logs[wanted] = np.append(-np.inf, self.log_cumulative[steps])[passed]
        return np.where(np.isnan(times), np.nan, logs + eta[:, None])

    def stderr(self, rows: int, times: ArrayLike, strata: Array | None) -> np.ndarray:
        """Of log Λ, for so many rows. It is zero before the first event."""
        return np.exp(self._replace(log_cumulative=self.log_stderr).logs([0] * rows, times, strata))


class _Rows(NamedTuple):
    """Some rows at one θ."""

    given: dict[str, Array]  # the times and strata, before they became ranks
    X: Array | None
    table: Table
    times: Times
    eta: np.ndarray

    @property
    def count(self) -> np.ndarray:  # type: ignore[override]
        return blas.product(np.ones(len(self.table)), self.table.count)

    def units(self, weight: np.ndarray, clusters: Array | None) -> tuple[Array, np.ndarray]:
        """Each row's independent unit, and what it counts for there. Each copy of a row is one."""
        if clusters is not None:
            return clusters, weight
        return np.arange(len(weight)), weight / np.sqrt(or_one(self.count))


class Steps(NamedTuple):
    """The slots at which the baseline rises, by stratum and then by time."""

    slots: np.ndarray
    codes: np.ndarray  # of their strata
    time: np.ndarray
    strata: Array | None

    @classmethod
    def of(cls, parts: Iterable[tuple[_Rows, Cohort]], hazards: Hazards) -> "Steps":
        def of_part(rows: _Rows, cohort: Cohort) -> Steps:
            sets = cohort.sets
            every = cls(sets.slot, rows.times.codes, rows.given["time"], rows.given.get("strata"))
            return every.earliest(sets.event & (hazards.log_steps > -np.inf)[sets.slot])

        found = jax.tree.map(lambda *x: np.concatenate(x), *(of_part(*part) for part in parts))
        return found.earliest(found.slots >= 0)

    def earliest(self, counts: np.ndarray) -> "Steps":
        """The first of each slot, among the entries that count."""
        order = np.flatnonzero(counts)[np.lexsort((self.time[counts], self.codes[counts]))]
        order = order[np.diff(self.slots[order], prepend=-1) != 0]
        return jax.tree.map(lambda values: values[order], self)


@settings
@dataclass(frozen=True)
class Cox(Relative):
    ties: str = static("efron")
    strata: tuple[Any, ...] = static(())  # all the labels, which no one batch of a stream shows

    outcome, takes, has_baseline = "times", ("strata",), True
    errors = ERRORS["weibull"]  # log Λ(T) has the distribution of the log of a Weibull time
    tuples: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("X", "time", "event"),
        ("X", "start", "time", "event"),
    )
    optional: ClassVar[tuple[str, ...]] = "start", "strata", "offset"  # in a dict

    def by_name(self, rows: PyTree) -> Mapping[str, Array]:
        if isinstance(rows, tuple) and len(rows) == 2 and getattr(rows[1], "ndim", 1) == 2:
            # As Surv(...) gives it. Its flags need no float64, which would draw a warning.
            *times, event = rows[1].T
            design = rows[:1] if "X" in self.tuples[0] else ()
            rows = *design, *times, event.astype(np.float32)
        return self._parts(rows)

    def with_strata(self, labels: Array) -> "Cox":
        return replace(self, strata=tuple(factorize(labels, "`strata`", sort=True)[0].tolist()))

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array | None]:
        parts, theta = self._parts(row), jnp.atleast_1d(theta)
        x = jnp.ravel(parts.pop("X")).astype(theta.dtype)
        if x.shape != theta.shape:
            raise ValueError(f"X has {x.size} columns, so θ must have shape {x.shape}.")
        refuse_wide(x.size, x.dtype, "A Cox model", "Use fewer columns.")
        parts = {key: jnp.reshape(value, ()) for key, value in parts.items()}
        subject = Subject(x, parts.get("offset"), times_of(parts))
        return self.penalised(theta, *PartialScore(self.ties).of(subject, theta))

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        """Times become ranks, so that ties are decided before any digits are cut."""
        parts = self._parts(rows)
        if isinstance(parts["X"], Coded):
            raise only_labels("X")
        if not (whole or self.strata):
            return rows
        if "strata" in parts and known(parts["strata"]) is not None:
            labels, codes = factorize(_column(parts["strata"], "strata"), "`strata`", sort=True)
            if self.strata:
                places = {label: place for place, label in enumerate(self.strata)}
                codes = np.array([places[label] for label in labels.tolist()])[codes]
            parts["strata"] = codes.astype(np.int32)
        if whole:
            parts |= checked_ranks(parts)
        if isinstance(rows, Mapping):
            return {key: parts.get(key) for key in rows}
        return like(rows, list(parts.values()))

    @precisely
    def residuals(self, theta: PyTree, data: PyTree) -> np.ndarray:
        """Each row's event less its expected number of them: the martingale residuals."""
        parts, hazards = self._at(theta, data)
        found = (np.where(own.weight > 0, own.residuals(hazards), np.nan) for _, own in parts())
        return np.concatenate(list(found))

    @precisely
    def baseline_hazard(self, theta: PyTree, data: PyTree) -> BaselineHazard:
        """Breslow's estimate of the cumulative hazard, or Efron's if ties are handled his way."""
        parts, hazards = self._at(theta, data)
        slots, codes, time, strata = Steps.of(parts(), hazards)
        logs = np.split(hazards.log_steps[slots], np.flatnonzero(np.diff(codes)) + 1)
        cumulative = np.hstack([np.logaddexp.accumulate(stratum) for stratum in logs])
        return BaselineHazard(time.astype(float), cumulative, strata)

    @precisely
    def schoenfeld(self, theta: PyTree, data: PyTree, clusters: Array | None = None) -> Schoenfeld:
        """The residuals of the events. `clusters` are codes, which only sampling weights use."""
        ((rows, cohort),) = self._at(theta, data)[0]()
        units = None if rows.table.sampling is None else rows.units(cohort.weight, clusters)[0]
        return Schoenfeld.of(
            cohort, _dense(rows.X), rows.times, rows.given["time"], rows.count, units
        )

    def curve_errors(
        self, theta: PyTree, data: PyTree, cov: np.ndarray, clusters: Array | None, robust: bool
    ) -> Callable[[Array, np.ndarray, Array | None], np.ndarray]:
        """The standard errors of log Λ, as a function of new rows, times and the rows' strata."""
        if isinstance(data, Stream):
            raise ValueError("Bands need each row's influence at each time, so rows in memory.")
        parts, hazards = self._at(theta, data)
        ((rows, cohort),), (slots, _, time, labels) = parts(), Steps.of(parts(), hazards)
        X, weight = _dense(rows.X), cohort.weight
        origin, (units, loading) = X[weight.argmax()], rows.units(weight, clusters)
        own, ridge = units if robust else None, self.l2 * weight.sum()
        errors = CurveErrors(cohort, hazards, X - origin, own, loading, cov, ridge)

        def stderr(X: Array, times: np.ndarray, strata: Array | None) -> np.ndarray:
            X, found = _dense(X) - origin, np.empty((X.shape[0], len(times)))
            for steps, wanted in _by_stratum(labels, strata):
                counts = np.searchsorted(time[steps], times, side="right")
                variances = errors.variances(slots[steps], counts, X[wanted])
                found[wanted] = np.where(counts > 0, np.sqrt(np.abs(variances)), np.nan)
            return found

        return stderr

    def survival(
        self,
        theta: PyTree,
        data: PyTree,
        X: ArrayLike,
        times: ArrayLike | None = None,
        *,
        strata: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> np.ndarray:
        """The chance of outliving each of `times` (columns) for each row of X.

        `data` is what the model was fitted to. By default, `times` are those of its events.
        """
        check_same_index([X, strata])
        eta = self.linear_predictor(theta, X, offset)
        return self.baseline_hazard(theta, data).survival(eta, times, strata)

    def _at(
        self, theta: PyTree, data: PyTree
    ) -> tuple[Callable[[], Iterable[tuple[_Rows, Cohort]]], Hazards]:
        """A function that makes a pass over the rows, and the hazards that they all give."""
        is_stream = isinstance(data, Stream)
        whole = [] if is_stream else self._read(theta, data, True)

        def read() -> Iterable[_Rows]:
            return whole or (rows for batch in data for rows in self._read(theta, batch, False))

        def with_cohort(rows: _Rows) -> tuple[_Rows, Cohort]:
            sets, table = HostRiskSets(rows.times, timeline), rows.table
            weight = blas.product(rows.count, table.sampling)
            return rows, Cohort(sets, rows.eta, weight, table.count, self.ties)

        def parts() -> Iterable[tuple[_Rows, Cohort]]:
            return kept or map(with_cohort, read())

        timeline = Timeline(lambda: ((rows.times, rows.eta) for rows in read()))
        kept = list(map(with_cohort, whole))
        totals = functools.reduce(Totals.plus, (cohort.totals() for _, cohort in parts()))
        return parts, Hazards.of(totals, next(iter(parts()))[1])

    def _read(self, theta: PyTree, data: PyTree, whole: bool) -> list[_Rows]:
        """Nothing for a batch that has no rows."""
        given: dict[str, Array] = {}

        def prepare(rows: PyTree) -> PyTree:
            given.update((k, _column(x, k)) for k, x in self._parts(rows).items() if k != "X")
            return self.prepare(rows, whole)

        if not len(table := read_table(data, prepare, warn=False).on_host()):
            return []
        parts = self._parts(table.schema.tree.unflatten(table.leaves))
        eta = self._eta(theta, table.schema.row, parts)
        refuse(~np.isfinite(eta), "The linear predictor is {}", "Drop that row.", eta)
        return [_Rows(given, parts.get("X"), table, times_of(parts), eta)]

    def _eta(self, theta: PyTree, row: PyTree, parts: Mapping[str, Array]) -> np.ndarray:
        X, beta = parts["X"], np.asarray(self.complete(row, theta_of(theta)), float)
        X = X if is_sparse(X) else np.asarray(X)
        return X.reshape(X.shape[0], -1) @ beta + np.ravel(parts.get("offset", 0))

    def _parts(self, row: PyTree) -> dict[str, Any]:
        for keys in self.tuples:
            if isinstance(row, tuple | list) and len(row) == len(keys):
                return dict(zip(keys, row, strict=True))
        needed = self.tuples[0]
        if isinstance(row, Mapping) and {*needed} <= row.keys() <= {*needed, *self.optional}:
            return {key: value for key, value in row.items() if value is not None}
        forms = " or ".join(f"({', '.join(keys)})" for keys in self.tuples)
        raise TypeError(
            f"This model takes its data as {forms}; or as a dict with the keys {needed}, and any "
            f"of {self.optional}."
        )


def cox(ties: str = "efron", *, l2: ArrayLike = 0.0, l1: Scalar = 0.0) -> Cox:
    """Cox's regression, on data (X, time, event) or (X, start, stop, event). It has no intercept.

    The data may also be a dict with "X", "time" and "event", and any of "start", "strata" and
    "offset". In a `stack`, whatever multiplies the model's equation weights its risk sets too.

    Args:
        ties: "efron" or "breslow", for events that share a time.
        l2: Adds (l2/2)·‖θ‖² to minus the log partial likelihood divided by n.
        l1: Adds l1·‖θ‖₁ to that.

    >>> x, time, event = np.array([1.0, 0.0, 1.0, 0.0]), [2, 3, 5, 8], [1, 1, 1, 0]
    >>> print(jaxroot.solve(jaxroot.models.cox(), (x, time, event)).theta.round(4))
    [0.9406]
    """
    check_choice(ties, "ties", ("efron", "breslow"))
    return Cox(ties=ties, l1=l1, l2=l2)


def times_of(parts: Mapping[str, Array]) -> Times:
    return Times(parts["time"], parts["event"], parts.get("start"), parts.get("strata"))


def checked_ranks(parts: Mapping[str, Array]) -> dict[str, Array]:
    """The times of all the rows as ranks, with their events. Nothing if they are traced."""
    times = {key: parts[key] for key in _TIMES if key in parts}
    if known(times) is None:
        return {}
    ranked = as_ranks(times_of({key: _column(x, key) for key, x in times.items()}))
    if not ranked.event.any():
        raise ValueError("There are no events: every time is censored, so nothing can be compared.")
    return {key: x for key, x in zip(_TIMES, ranked, strict=False) if x is not None}


def _by_stratum(own: Array | None, wanted: ArrayLike | None) -> Iterator[tuple[Array | slice, ...]]:
    """An index of the baseline's steps, and one of the new rows, for each stratum of those."""
    if wanted is None:
        yield slice(None), slice(None)
        return
    for label in set((wanted := np.asarray(wanted)).tolist()):
        if not (steps := own == label).any():
            raise ValueError(f"The fit has no event in the stratum {label!r}, so no curve.")
        yield steps, wanted == label


def _dense(X: ArrayLike) -> np.ndarray:
    return np.asarray(dense(X), float).reshape(X.shape[0], -1)


def _column(values: Array, name: str) -> Array:
    return as_vector(np.asarray(as_array(values, name)), f"The {name}")
