"""From rows and the columns beside them to the data that `solve` takes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import known
from jaxroot.data.groups import Grouped
from jaxroot.data.stream import Stream
from jaxroot.data.weighted import Weighted
from jaxroot.estimation.forms import form_of
from jaxroot.estimation.sample import Encoded, Sample
from jaxroot.models.grouped import keeps_order

_COVARIANCE_ROLES = "clusters", "groups", "time"
_ONLY_FOR = {
    "strata": "`strata` is for models.cox. For an intercept in each, add + C(name) or | name.",
    "treatment": "`treatment` is for models.ipw, g_formula and aipw. Put it in the formula.",
    "observed": "`observed` is for models.ipw, g_formula and aipw.",
}


@dataclass(frozen=True)
class Assembly:
    taken: tuple[str, ...]  # the roles whose columns go into the data, and not to `sandwich`

    @classmethod
    def of(cls, H: PyTree, roles: Collection[str], has_lags: bool, is_raw: bool) -> Self:
        """Data that `is_raw` has not been put together by the user."""
        form = form_of(H)
        if has_lags and "groups" in form.needs:
            raise ValueError("This model allows any dependence within groups, so takes no `lags`.")
        taken = [r for r in form.takes if r in roles and not (has_lags and r in _COVARIANCE_ROLES)]
        for role in form.needs if is_raw else ():
            if role not in roles:
                raise ValueError(f"This model needs `{role}=`, the name of a column or an array.")
        if "offset" in roles and "treatment" in form.takes:
            raise ValueError("A treatment effect takes no `offset`.")
        for role, message in _ONLY_FOR.items():
            if role in roles and role not in taken:
                raise ValueError(message)
        return cls(tuple(taken))

    @property
    def is_grouped(self) -> bool:
        return "groups" in self.taken

    def data(
        self, H: PyTree, rows: PyTree, roles: Mapping[str, Array], effects: PyTree = None
    ) -> PyTree:
        """`rows` are a tuple such as (X, y), unless none of `roles` goes into a row."""
        own = {role: roles[role] for role in ("offset", *self.taken) if role in roles}
        groups = own.pop("groups", None)
        if "time" in own:
            own["time"] = _in_order(own["time"])
        if keyed := form_of(H).keyed:
            rows = rows if isinstance(rows, Grouped) and not own else {**keyed(rows), **own}
        elif own:
            X, *rest = rows
            after = (own[role] for role in ("observed", "offset") if role in own)
            rows = X, *[own.get("treatment")] * ("treatment" in own), *rest, *after
        data = Grouped(rows, groups) if self.is_grouped else rows
        if "weights" in roles or "frequency" in roles:
            data = Weighted(data, sampling=roles.get("weights"), frequency=roles.get("frequency"))
        return Absorbed(data, effects) if effects else data

    def for_covariance(self, roles: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """The ids that `sandwich` takes. Where groups are the observations, it has one for each."""
        ids = {r: roles[r] for r in _COVARIANCE_ROLES if r in roles and r not in self.taken}
        if self.is_grouped and "clusters" in ids:
            if callable(ways := ids["clusters"]):
                return ids
            each = Grouped(None, np.asarray(roles["groups"])).per_group
            ways = ways if isinstance(ways, tuple) else (ways,)
            ids["clusters"] = tuple(each(np.asarray(way)) for way in ways)
        return ids


class Trials(NamedTuple):
    """Binomial data with a row of successes and a row of failures for each of the user's `n`."""

    data: PyTree
    n: Array


def by_trial(sample: Sample, data: PyTree) -> Trials | None:
    """None unless the outcome is a share of trials. A few rows may hold very many."""
    if not getattr(sample.H, "is_binomial", False):
        return None
    if known((sample.H, getattr(sample, "data", None))) is None or sample.batches() is None:
        return None

    def batches() -> Iterable[Encoded]:
        return sample.batches() or ()

    if not (role := _role_of_trials(next(iter(batches())))):
        return None
    n = sum(_observations(rows, role) for rows in batches())
    if isinstance(data, Stream):
        return Trials(Stream(lambda: (_each_trial(rows, role) for rows in batches())), n)
    rows = _each_trial(next(iter(batches())), role)
    if isinstance(data, Absorbed):
        return Trials(Absorbed(rows, {name: np.tile(x, 2) for name, x in data.ids.items()}), n)
    return Trials(rows, n)


def _role_of_trials(rows: Encoded) -> str | None:
    """As in R, a share's weights are its trials, if that makes all the counts whole."""
    if rows.trials is not None:
        return "trials"
    y = np.ravel(rows.y)
    for role in ("weights", "frequency") if np.any(y % 1) else ():
        if (sizes := getattr(rows, role)) is not None:
            counts = np.array([sizes, sizes * y], float)
            if np.allclose(counts, counts.round(), 1e-6, 1e-6):
                return role
    return None


def _observations(rows: Encoded, role: str) -> np.float64:
    weights = (x for x in (rows.trials, rows.weights, rows.frequency) if x is not None)
    present = np.all([weight > 0 for weight in weights], axis=0)
    return np.sum(present * (1.0 if rows.frequency is None else rows.frequency), dtype=float)


def _each_trial(rows: Encoded, role: str) -> Weighted:
    """A row of one trial keeps its place, by which a message may name it."""
    trials, rows, y = getattr(rows, role), rows._replace(**{role: None}), np.ravel(rows.y)
    trials = trials if rows.frequency is None else trials * rows.frequency
    first = (y > 0).astype(y.dtype)
    shares = np.concatenate([np.where(y > 0, y, 1), np.where(y > 0, 1 - y, 0)])

    def twice(part: Array) -> Array:
        if scipy.sparse.issparse(part):
            return scipy.sparse.vstack([part, part], format="csr")
        return None if part is None else np.concatenate([np.asarray(part)] * 2)

    parts = twice(rows.X), np.concatenate([first, 1 - first]), twice(rows.offset)
    frequency = (twice(trials) * shares).astype(y.dtype)
    return Weighted(
        parts[: 2 + (rows.offset is not None)], sampling=twice(rows.weights), frequency=frequency
    )


def _in_order(time: Array) -> np.ndarray:
    """Times as numbers. Text has no order to go by: "week 10" sorts before "week 2"."""
    if hasattr(time, "cat"):
        return time.cat.codes.to_numpy()
    # Numbers such as Unix times are ranked before float32 can merge them.
    is_small = (values := np.asarray(time)).dtype.kind in "biuf" and not (abs(values) > 2**24).any()
    if is_small and keeps_order(np.unique(values)).all():
        return values
    if isinstance(values[0], str):
        raise TypeError(
            f"`time` holds text, such as {values[0]!r}, whose order is unknown. Make it numbers, "
            "dates or an ordered Categorical."
        )
    return np.unique(values, return_inverse=True)[1]
