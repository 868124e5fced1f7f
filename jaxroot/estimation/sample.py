"""The rows of a fit, however they were given, and the account of those left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from jaxroot.core.arrays import Array, PyTree

ID_ROLES = "clusters", "groups", "time", "strata"
_BLOCK = 2**15


class Encoded(NamedTuple):
    """Some rows as numbers. A built-in model's X has no column for its intercept."""

    X: Array
    y: Array = None  # of classes, each row's place among them; of successes, their share
    offset: Array = None
    weights: Array = None
    frequency: Array = None
    trials: Array = None
    Z: Array = None
    strata: Array = None

    def shifted(self, more: np.ndarray) -> "Encoded":
        return self._replace(offset=more if self.offset is None else self.offset + more)

    def blocks(self) -> Iterator["Encoded"]:
        """The rows in runs that stay in cache, less the instruments."""
        for start in range(0, self.X.shape[0], _BLOCK):
            parts = self._replace(Z=None)
            yield Encoded(*(x if x is None else x[start : start + _BLOCK] for x in parts))


@dataclass(eq=False)
class MissingRows:
    """The rows that lack a value."""

    allowed: bool
    by_column: Counter[str] = field(default_factory=Counter)
    labels: list[np.ndarray] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)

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
        lost = np.concatenate([np.zeros(0, int), *self.positions])
        return row + int(np.searchsorted(lost - np.arange(len(lost)), row, side="right"))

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


class Sample(Protocol):
    @property
    def H(self) -> PyTree:
        """The equation, fitted to the data's intercept and classes."""

    @property
    def ids(self) -> Mapping[str, PyTree]:
        """Those of `ID_ROLES` that were given, as `sandwich` takes them."""

    @property
    def missing_rows(self) -> MissingRows: ...

    def prepared(self, lazily: bool = False) -> PyTree:
        """As `solve` takes it. `lazily`, a large design is encoded a block at a time."""

    def batches(self) -> Iterable[Encoded] | None:
        """The same rows, if they are a regression's."""

    def owned(self) -> "Sample":
        """The same rows, safe from later changes to the user's arrays."""


def ways_of(ids: PyTree, columns: Iterable[str], rows: int | None) -> list[PyTree]:
    """Each way of clustering on its own: a column's name, or an array."""
    if len(getattr(ids, "shape", ())) == 2:
        if isinstance(ids, np.ndarray) or not hasattr(ids, "columns"):
            return list(ids.T)
        return [ids[name] for name in getattr(ids, "column_names", ids.columns)]
    if not isinstance(ids, list | tuple):
        return [ids]
    if any(np.ndim(one) for one in ids[:6]):
        return list(ids)
    are_names = all(isinstance(one, str) for one in ids)
    return list(ids) if are_names and (len(ids) != rows or set(ids) <= set(columns)) else [ids]
