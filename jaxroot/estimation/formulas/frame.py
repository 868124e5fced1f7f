"""Some columns of a table, at some of its rows."""

import difflib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import Named, check_same_index, column_names
from jaxroot.estimation.formulas.columns import Values, as_series, refuse_numbers_as_text

_CHUNK = 2**16


@dataclass(frozen=True)
class Frame:
    """Rows are picked from a column only when it is read, so that no table is copied whole."""

    columns: Mapping[str, pd.Series]
    index: pd.Index  # the labels of all the rows
    rows: np.ndarray | slice = field(default_factory=lambda: slice(None))
    computed: dict[str, Values] = field(default_factory=dict)  # expressions, at `rows`
    counts: Array | None = None  # the observations in each row, if the fit learns from them

    @classmethod
    def read(cls, table: PyTree, names: Iterable[str], first_row: int = 0) -> Self:
        """Rows keep pandas' labels, and are otherwise numbered from `first_row`."""
        available, rows, columns = names_in(table), count_rows(table), {}
        for name in names:
            if name not in available:
                raise no_column(name, available)
            if available.count(name) > 1:
                raise ValueError(f"The data has several columns named {name!r}. Rename them.")
            columns[name] = as_series(_column(table, name, available), f"Column {name!r}")
            columns[name].name = name
            if len(columns[name]) != rows:
                raise ValueError(f"Column {name!r} has {len(columns[name]):,} rows, not {rows:,}.")
        is_pandas = isinstance(table, pd.DataFrame)
        return cls(columns, table.index if is_pandas else pd.RangeIndex(rows) + first_row)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, name: str) -> pd.Series:
        column = self.columns[name]
        if len(self) < len(self.index) or not isinstance(self.rows, slice) or column.name != name:
            column = pd.Series(column.array[self.rows], dtype=column.dtype, name=name, copy=False)
        if isinstance(column.dtype, np.dtype) or column.dtype.kind not in "biuf":
            return column
        # Transforms are written for NumPy's types, not for those that pandas masks.
        if column.dtype.kind == "f" or not column.hasnans:
            return column.astype(column.dtype.numpy_dtype)
        is_exact = column.dtype.kind != "b" and not (column.abs() > 2**53).any()
        return column.astype(float) if is_exact else column

    @property
    def labels(self) -> pd.Index:
        return self.index[self.rows]

    @property
    def positions(self) -> np.ndarray | range:
        return range(len(self.index))[self.rows] if isinstance(self.rows, slice) else self.rows

    @property
    def counted(self) -> np.ndarray:
        return np.ones(len(self), bool) if self.counts is None else self.counts > 0

    def codes(self, names: Sequence[str]) -> np.ndarray:
        """A number from zero for each combination of some columns' values."""
        codes = pd.factorize(self[names[0]])[0]
        for own, labels in (pd.factorize(self[name]) for name in names[1:]):
            codes = pd.factorize(codes * len(labels) + own)[0]
        return codes

    def label(self, row: int | np.integer) -> PyTree:
        return self.labels[row : row + 1].tolist()[0]

    def numbers(self, name: str, dtype: DType = float) -> np.ndarray:
        column, bare = self[name], name.strip("`")
        if getattr(column.dtype, "categories", column).dtype.kind not in "biuf":
            refuse_numbers_as_text(name, column)
            cure = f" Say which level is 1, as in table[{bare!r}] == {column.iloc[0]!r}."
            cure *= column.nunique() == 2
            raise TypeError(f"`{bare}` must hold numbers, not {column.iloc[0]!r}.{cure}")
        self.refuse_infinite(bare, values := column.to_numpy(dtype))
        return values

    def weights(self, name: str, dtype: DType = float) -> np.ndarray:
        weights = self.numbers(name, dtype)
        if (negative := np.flatnonzero(weights < 0)).size:
            raise ValueError(
                f"A weight cannot be negative, but `{name.strip('`')}` is {weights[negative[0]]:g} "
                f"in row {self.label(negative[0])!r}."
            )
        return weights

    def refuse_infinite(self, text: str, numbers: Array) -> None:
        if numbers.dtype.kind == "f" and (infinite := np.isinf(numbers)).any():
            row = self.label(np.nonzero(infinite)[0][0])
            raise ValueError(f"`{text}` is infinite in row {row!r}. Change or leave out such rows.")

    def take(self, rows: np.ndarray | slice) -> "Frame":
        """Some of these rows, by position."""
        computed = {text: values.take(rows) for text, values in self.computed.items()}
        counts = None if self.counts is None else self.counts[rows]
        return Frame(self.columns, self.index, self.places(rows), computed, counts)

    def chunks(self) -> Iterator["Frame"]:
        for start in range(0, len(self), _CHUNK):
            yield self.take(slice(start, start + _CHUNK)).copy()

    def places(self, rows: np.ndarray | slice) -> np.ndarray | slice:
        """Where some of these rows are in `columns`."""
        if isinstance(own := self.positions, np.ndarray):
            return own[rows]
        if isinstance(rows, slice):
            return slice(own[rows].start, own[rows].stop, own[rows].step)
        return own.start + own.step * rows

    def without(self, mask: np.ndarray) -> "Frame":
        return self.take(np.flatnonzero(~mask)) if mask.any() else self

    def copy(self) -> "Frame":
        """These rows alone, sharing no memory with the user's table."""
        columns = {name: self[name].copy() for name in self.columns}
        computed = {text: v._replace(data=v.data.copy()) for text, v in self.computed.items()}
        return Frame(columns, self.labels, computed=computed)

    def joined(self, columns: Mapping[str, pd.Series]) -> "Frame":
        return replace(self, columns={**self.columns, **columns})


def frames_of(data: PyTree, names: Sequence[str], arrays: Mapping[str, PyTree]) -> Iterator[Frame]:
    """A table, or each batch of a Stream, with the `arrays` that were given beside it."""
    if arrays and isinstance(data, Stream):
        raise TypeError(
            f"With a Stream, {min(arrays)} must be the name of a column in its batches."
        )
    first_row = 0
    for table in data if isinstance(data, Stream) else [data]:
        frame = Frame.read(table, names, first_row)
        columns = {name: as_series(array, name).copy() for name, array in arrays.items()}
        for name, rows in ((k, len(x)) for k, x in columns.items() if len(x) != len(frame)):
            raise ValueError(f"{name} has {rows:,} values, but the data has {len(frame):,} rows.")
        check_same_index([table, *arrays.values()])
        yield frame.joined(columns)
        first_row += len(frame)


def shared_columns(table: PyTree, names: Sequence[str]) -> Sequence[str]:
    """Those whose memory the user could write to later. Ask before reading the table.

    pandas 3 copies before it writes, but a frame may lie over an array that the user still holds.
    So may a polars or Arrow table.
    """
    if not isinstance(table, pd.DataFrame) or int(pd.__version__.partition(".")[0]) < 3:
        return () if isinstance(table, Stream) else names
    places = {str(name): place for place, name in enumerate(table.columns)}
    alone = _references(pd.DataFrame([[0.0]]), 0)
    return [
        name for name in names if name not in places or _references(table, places[name]) > alone
    ]


def _references(table: pd.DataFrame, place: int) -> float:
    """To the array that owns a column's memory. Each view of it is one, as is each variable."""
    if not isinstance(table.iloc[:, place].dtype, np.dtype):
        return math.inf
    owner = table.iloc[:, place].to_numpy()
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return sys.getrefcount(owner) if owner.flags.owndata else math.inf


def names_in(table: PyTree) -> list[str]:
    """The columns, and then the named levels of a pandas index."""
    if isinstance(table, Mapping):
        return list(map(str, table))
    if hasattr(type(table), "collect"):
        raise TypeError("The table is lazy. Call `.collect()`, or pass a Stream of its batches.")
    is_table = len(getattr(table, "shape", ())) == 2 or isinstance(table, Named)
    if not is_table or (names := column_names(table)) is None:
        raise TypeError(
            "A formula needs a table: a pandas or polars DataFrame, an Arrow table, a dict of "
            f"columns or a Stream of them, not a {type(table).__name__}."
        )
    levels = table.index.names if isinstance(table, pd.DataFrame) else ()
    return [*names, *(name for name in levels if isinstance(name, str) and name not in names)]


def count_rows(table: PyTree) -> int:
    if isinstance(table, Mapping):
        return max((len(np.atleast_1d(column)) for column in table.values()), default=0)
    return len(table.values if isinstance(table, Named) else table)


def no_column(name: str, available: Sequence[str]) -> ValueError:
    folded = {other.strip().lower(): other for other in available}
    if near := difflib.get_close_matches(name.lower(), folded, n=1):
        cure = f"Did you mean {folded[near[0]]!r}?"
    else:
        cure = f"Its columns are {', '.join(map(repr, available[:20]))}."
    if not all(other.replace(".", "_").isidentifier() for other in available):
        cure += " In a formula, put `backticks` round a name with spaces or signs."
    return ValueError(f"The data has no column {name!r}. {cure}")


def _column(table: PyTree, name: str, available: list[str]) -> PyTree:
    place = available.index(name)
    if isinstance(table, pd.DataFrame):
        is_column = place < table.shape[1]
        return table.iloc[:, place] if is_column else table.index.get_level_values(name)
    if isinstance(table, Named):
        return table.values.reshape(len(table.values), -1)[:, place]
    if isinstance(table, Mapping):
        column = list(table.values())[place]
        return [column] * count_rows(table) if pd.api.types.is_scalar(column) else column
    return table[name]
