"""Cox's proportional hazards model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import check_choice
from jaxroot.core.control import known, surely
from jaxroot.core.layout import Estimate, Layout
from jaxroot.core.programs import precisely
from jaxroot.core.pytrees import settings, static
from jaxroot.data.frames import Coded, check_same_index, only_labels
from jaxroot.data.groups import factorised
from jaxroot.data.table import as_array, read_table
from jaxroot.equations import blas
from jaxroot.equations.base import Likelihood, Structure
from jaxroot.equations.parts import Selectable
from jaxroot.equations.risk.hazards import Hazards
from jaxroot.equations.risk.marker import Inputs, partial_score
from jaxroot.equations.risk.times import RiskSets, checked_ranks, refuse
from jaxroot.models.linear import LinearModel

_TUPLES = {3: ("X", "time", "event"), 4: ("X", "start", "time", "event")}
_KEYS = {"X", "time", "event", "start", "strata", "offset"}


class BaselineHazard(NamedTuple):
    """The cumulative hazard for X = 0 at each time of an event, by stratum and then by time."""

    time: np.ndarray
    log_cumulative: np.ndarray
    strata: Array  # None without strata

    @property
    def cumulative(self) -> np.ndarray:
        return np.exp(self.log_cumulative)

    def survival(self, eta: Array, times: Array = None, strata: Array = None) -> np.ndarray:
        """exp(−Λ(t)·exp(η)), with a row for each η and a column for each of `times`."""
        eta = np.asarray(eta, float).reshape(-1)
        times = np.unique(self.time) if times is None else np.asarray(times, float).reshape(-1)
        if (strata is None) != (self.strata is None):
            raise ValueError("Give `strata` for the new rows if, and only if, the fit had them.")
        own = np.zeros(len(self.time)) if strata is None else self.strata
        wanted = np.broadcast_to(0 if strata is None else np.asarray(strata), eta.shape)
        logs = np.empty((len(eta), len(times)))
        for label in set(wanted.tolist()):
            if not (steps := own == label).any():
                raise ValueError(f"The fit has no event in the stratum {label!r}, so no curve.")
            passed = np.searchsorted(self.time[steps], times, side="right")
            logs[wanted == label] = np.append(-np.inf, self.log_cumulative[steps])[passed]
        return np.where(np.isnan(times), np.nan, np.exp(-np.exp(logs + eta[:, None])))


@settings
@dataclass(frozen=True)
class Cox(Selectable):
    ties: str = static("efron")
    l2: float = static(0.0)

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array]:
        parts, theta = by_key(row), jnp.atleast_1d(theta)
        x = jnp.ravel(parts.pop("X")).astype(theta.dtype)
        if x.shape != theta.shape:
            raise ValueError(f"X has {x.size} columns, so θ must have shape {x.shape}.")
        parts = {key: jnp.reshape(value, ()) for key, value in parts.items()}
        rest = map(parts.get, ("time", "event", "start", "strata", "offset"))
        score, loss = partial_score(Inputs(x, theta, *rest), self.ties)
        if not self.l2:
            return score, loss
        return score - self.l2 * theta, loss + self.l2 / 2 * theta @ theta

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        """Times become ranks, so that ties are decided before any digits are cut."""
        parts = by_key(rows)
        if isinstance(parts["X"], Coded):
            raise only_labels("X")
        rest = {key: value for key, value in parts.items() if key != "X"}
        if not whole or known(rest) is None:
            return rows
        parts |= {key: _column(value, key) for key, value in rest.items()}
        start, parts["time"] = checked_ranks(parts.get("start"), parts["time"], parts["event"])
        parts |= {} if start is None else {"start": start}
        if "strata" in parts:
            parts["strata"] = factorised(parts["strata"], "`strata`")[1].astype(np.int32)
        if isinstance(rows, Mapping):
            return {key: parts.get(key) for key in rows}
        return getattr(rows, "_make", type(rows))(parts.values())

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        return LinearModel().complete((by_key(row)["X"],), theta)

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        return LinearModel().names((by_key(row)["X"],), columns)

    def structure(self, layout: Layout) -> Structure:
        return Structure(unique=surely(self.l2 > 0), jumps=False)

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    def linear_predictor(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """η = x·θ + offset for each row of X, which is not centred."""
        return LinearModel().linear_predictor(theta, X, offset)

    @precisely
    def loglik(self, theta: PyTree, data: PyTree) -> float:
        """The log partial likelihood."""
        _, _, weight, hazards = self._at(theta, data)
        return float(-weight @ hazards.loss)

    @precisely
    def residuals(self, theta: PyTree, data: PyTree) -> np.ndarray:
        """Each row's event less its expected number of them: the martingale residuals."""
        _, _, weight, hazards = self._at(theta, data)
        return np.where(weight > 0, hazards.residual, np.nan)

    @precisely
    def baseline_hazard(self, theta: PyTree, data: PyTree) -> BaselineHazard:
        """Breslow's estimate of the cumulative hazard, or Efron's if ties are handled his way."""
        given, sets, _, hazards = self._at(theta, data)
        order = np.lexsort((given["time"][sets.events], sets.strata[sets.events]))
        slots, rows = sets.slots[order], sets.events[order]
        is_first = (np.diff(slots, prepend=-1) != 0) & (hazards.log_steps[slots] > -np.inf)
        slots, rows = slots[is_first], rows[is_first]
        parts = np.split(hazards.log_steps[slots], np.flatnonzero(np.diff(sets.strata[rows])) + 1)
        logs = np.concatenate([np.logaddexp.accumulate(part) for part in parts])
        strata = given["strata"][rows] if "strata" in given else None
        return BaselineHazard(given["time"][rows].astype(float), logs, strata)

    def survival(
        self,
        theta: PyTree,
        data: PyTree,
        X: Array,
        times: Array = None,
        *,
        strata: Array = None,
        offset: Array = None,
    ) -> np.ndarray:
        """The chance of outliving each of `times` (columns) for each row of X.

        `data` is what the model was fitted to. By default, `times` are those of its events.
        """
        check_same_index([X, strata])
        eta = self.linear_predictor(theta, X, offset)
        return self.baseline_hazard(theta, data).survival(eta, times, strata)

    def _at(self, theta: PyTree, data: PyTree) -> tuple[dict[str, Array], RiskSets, Array, Hazards]:
        given: dict[str, Array] = {}

        def prepare(rows: PyTree) -> PyTree:
            given.update((k, _column(x, k)) for k, x in by_key(rows).items() if k != "X")
            return self.prepare(rows, True)

        table = read_table(data, prepare, warn=False).on_host()
        parts = by_key(table.schema.tree.unflatten(table.leaves))
        X = parts["X"] if scipy.sparse.issparse(parts["X"]) else np.asarray(parts["X"])
        theta = theta.theta if isinstance(theta, Estimate) else theta
        theta = np.asarray(self.complete(table.schema.row, theta), float)
        eta = X.reshape(len(table), -1) @ theta + parts.get("offset", 0)
        refuse(~np.isfinite(eta), "The linear predictor is {}", "Drop that row.", eta)
        sets = RiskSets(parts.get("start"), parts["time"], parts["event"], parts.get("strata"))
        weight = blas.product(np.ones(len(table)), blas.product(table.count, table.sampling))
        return given, sets, weight, Hazards(sets, eta, weight, table.count, self.ties)


def cox(ties: str = "efron", *, l2: float = 0.0) -> Cox:
    """Cox's regression, on data (X, time, event) or (X, start, stop, event). It has no intercept.

    The data may also be a dict with "X", "time" and "event", and any of "start", "strata" and
    "offset". In a `stack`, whatever multiplies the model's equation weights its risk sets too.

    Args:
        ties: "efron" or "breslow", for events that share a time.
        l2: Adds (l2/2)·‖θ‖² to minus the log partial likelihood divided by n.

    >>> x, time, event = np.array([1.0, 0.0, 1.0, 0.0]), [2, 3, 5, 8], [1, 1, 1, 0]
    >>> print(jaxroot.solve(jaxroot.models.cox(), (x, time, event)).theta.round(4))
    [0.9406]
    """
    check_choice(ties, "ties", ("efron", "breslow"))
    return Cox(ties, float(LinearModel(l2=l2).l2))


def by_key(row: PyTree) -> dict[str, Any]:
    if isinstance(row, tuple | list) and len(row) in _TUPLES:
        return dict(zip(_TUPLES[len(row)], row, strict=True))
    if isinstance(row, Mapping) and set(_TUPLES[3]) <= row.keys() <= _KEYS:
        return {key: value for key, value in row.items() if value is not None}
    raise TypeError(
        "A Cox model takes its data as (X, time, event) or (X, start, stop, event); or as a dict "
        'with "X", "time" and "event", and any of "start", "strata" and "offset".'
    )


def _column(values: Array, name: str) -> np.ndarray:
    values = np.asarray(as_array(values, name))
    if values.size != len(values):
        raise ValueError(f"The {name} must be one value for each row, not shape {values.shape}.")
    return values.reshape(-1)
