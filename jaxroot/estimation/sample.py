"""The rows of a fit, however they were given, and the account of those left out."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.groups import Grouped, factorize
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import columns_of
from jaxroot.data.weighted import Weighted
from jaxroot.equations.base import Model
from jaxroot.equations.estimable import Encoded
from jaxroot.inference.result import Inference
from jaxroot.inference.survey import Design

T = TypeVar("T", bound=Inference)
NameOrArray: TypeAlias = str | ArrayLike  # a column's name, or a value for each row

ID_ROLES = "clusters", "groups", "time", "strata"
_COVARIANCE_ROLES, _MODEL_ROLES = ID_ROLES[:3], ("strata", "treatment", "observed")


class Annotated:
    """A table with what `estimate` must know of how it came about: see `designs/`."""


@dataclass(frozen=True)
class Assembly:
    """From rows and the columns beside them to the data that `solve` takes."""

    taken: tuple[str, ...]  # the roles whose columns go into the data, and not to `sandwich`
    design: Design | None = None  # a survey's, whose units the clusters are

    @classmethod
    def of(cls, H: Model, roles: Collection[str], has_lags: bool, is_raw: bool) -> Self:
        """Data that `is_raw` has not been put together by the user."""
        if has_lags and "groups" in H.needs:
            raise ValueError("This model allows any dependence within groups, so takes no `lags`.")
        for role in (role for role in H.needs if is_raw and role not in roles):
            raise ValueError(f"This model needs `{role}=`, the name of a column or an array.")
        for role in (role for role in _MODEL_ROLES if role in roles and role not in H.takes):
            raise ValueError(
                f"This model takes no `{role}`. To allow for that column, put it in the formula: "
                "as + C(name) or | name for an intercept at each of its values."
            )
        taken = (role for role in H.takes if not (has_lags and role in _COVARIANCE_ROLES))
        return cls(tuple(role for role in taken if role in roles))

    @property
    def is_grouped(self) -> bool:
        return "groups" in self.taken

    def data(
        self, H: Model, rows: PyTree, roles: Mapping[str, Array], effects: PyTree = None
    ) -> PyTree:
        """`rows` are a tuple such as (X, y), unless none of `roles` goes into a row."""
        own = {role: roles[role] for role in ("offset", *self.taken) if role in roles}
        groups = own.pop("groups", None)
        if "time" in own:
            own["time"] = _in_order(own["time"])
        if own or not isinstance(rows, Grouped | Stream):
            rows = H.joined(rows, own)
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
        if self.design:
            ids["clusters"] = replace(self.design, ids=np.ravel(ids["clusters"]))
        return ids


@dataclass(eq=False)
class MissingRows:
    """The rows that lack a value."""

    allowed: bool
    by_column: Counter[str] = field(default_factory=Counter)
    labels: list[np.ndarray] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)
    index: PyTree = None  # pandas' labels of all the rows, where no frame keeps them

    def count(self, name: str, missing: np.ndarray, label: Callable[[int], PyTree]) -> None:
        if not missing.any():
            return
        if not self.allowed:
            raise ValueError(
                f"`{name}` is missing in row {label(int(missing.argmax()))!r}. Fill it in, or "
                'leave such rows out with missing="drop".'
            )
        self.by_column[name] += int(missing.sum())

    def add(self, labels: np.ndarray, positions: np.ndarray) -> None:
        self.labels.append(labels)
        self.positions.append(positions)

    @property
    def dropped(self) -> np.ndarray:
        if not self.labels:
            return np.zeros(0, int)
        return np.concatenate(self.labels)[np.argsort(np.concatenate(self.positions))]

    @property
    def notes(self) -> tuple[str, ...]:
        if not (rows := len(self.dropped)):
            return ()
        return (f"{rows:,} row{'s' * (rows > 1)} dropped for missing values: {self._listed}.",)

    def original_row(self, row: int) -> int:
        """The position in the user's data of a row that was kept."""
        lost = np.sort(np.concatenate([np.zeros(0, int), *self.positions]))
        return row + int(np.searchsorted(lost - np.arange(len(lost)), row, side="right"))

    def kept(self, count: int) -> np.ndarray:
        """The positions in the user's data of the rows that were kept, or of the first so many."""
        lost = np.concatenate([np.zeros(0, int), *self.positions])
        places = np.arange(count + len(lost))
        return places[~np.isin(places, lost)][:count]

    def nothing_left(self) -> ValueError:
        if not self.by_column:
            return ValueError("The data has no rows.")
        name, count = self.by_column.most_common(1)[0]
        if count == len(self.dropped):
            return ValueError(f"`{name}` is missing in every row. Leave it out, or fill it in.")
        return ValueError(f"Every row has a missing value: {self._listed}. Leave out a column.")

    @property
    def _listed(self) -> str:
        return ", ".join(f"{name} ({count:,})" for name, count in self.by_column.most_common())


class Shape(NamedTuple):
    has_design: bool  # whether a row's mean follows from one matrix X and any offset
    columns: tuple[str, ...] | None  # the names of X's, where there is no formula
    has_offset: bool  # likewise
    is_sampled: bool


class Sample:
    """The rows of a fit, from arrays or from a formula."""

    H: PyTree  # the model, with the data's intercept and classes
    assembly: Assembly
    missing_rows: MissingRows
    roles: Mapping[str, PyTree]  # for each of the weights, ids and so on that were given
    in_memory: bool

    @property
    def ids(self) -> Mapping[str, PyTree]:
        """As `sandwich` takes them."""
        return self.assembly.for_covariance(self.id_roles)

    @property
    def id_roles(self) -> Mapping[str, PyTree]:
        """The arrays of the clusters, groups, times and strata."""
        return self.roles

    @property
    def cluster_codes(self) -> np.ndarray | None:
        """Of the first way of clustering, if that is an array."""
        ids = ids[0] if isinstance(ids := self.id_roles.get("clusters"), tuple) else ids
        return None if ids is None or callable(ids) else factorize(np.asarray(ids), "An id")[1]

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """Those of the rows at some increasing places: pandas' labels, or else positions."""
        lost = self.missing_rows
        places = lost.kept(rows[-1] + 1)[rows]
        return places if lost.index is None else np.asarray(lost.index[places])

    def renumbered(self, found: T) -> T:
        """With the rows that its remarks name at their positions in the user's data."""
        if self.assembly.is_grouped:  # they name groups
            return found
        return replace(found, remarks=found.remarks.renumbered(self.missing_rows.original_row))

    @property
    def shape(self) -> Shape:
        return Shape(True, None, False, "weights" in self.roles)

    def prepared(self, lazily: bool = False) -> PyTree:
        """As `solve` takes it. `lazily`, a large design is encoded a block at a time."""
        raise NotImplementedError

    def batches(self) -> Iterable[Encoded] | None:
        """A regression's rows, if they can be read on the host."""
        raise NotImplementedError

    def owned(self) -> "Sample":
        """The same rows, safe from later changes to the user's arrays."""
        raise NotImplementedError


def ways_of(ids: PyTree, columns: Iterable[str], rows: int | None) -> list[PyTree]:
    """Each way of clustering on its own: a column's name, or an array."""
    if len(getattr(ids, "shape", ())) == 2:
        return [column for _, column in columns_of(ids)] or list(ids.T)
    if not isinstance(ids, list | tuple):
        return [ids]
    if any(np.ndim(one) for one in ids[:6]):
        return list(ids)
    are_names = all(isinstance(one, str) for one in ids)
    return list(ids) if are_names and (len(ids) != rows or set(ids) <= set(columns)) else [ids]


def _in_order(time: ArrayLike) -> np.ndarray:
    """Times as numbers. Text has no order to go by: "week 10" sorts before "week 2"."""
    if hasattr(time, "cat"):
        return time.cat.codes.to_numpy()
    # Numbers such as Unix times are ranked before float32 can merge them.
    if (values := np.asarray(time)).dtype.kind in "biuf" and not (abs(values) > 2**24).any():
        cut = np.unique(values).astype(jax.dtypes.canonicalize_dtype(values.dtype))
        if np.all(cut[1:] > cut[:-1]):
            return values
    if isinstance(values[0], str):
        raise TypeError(
            f"`time` holds text, such as {values[0]!r}, whose order is unknown. Make it numbers, "
            "dates or an ordered Categorical."
        )
    return np.unique(values, return_inverse=True)[1]
