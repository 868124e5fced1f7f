"""A table's columns: by name or as arrays, checked, and as a formula's design."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.sparse import is_sparse
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import column_names
from jaxroot.data.tables.table import as_array
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import Frame, count_rows, frames_of, names_in
from jaxroot.estimation.sample import NameOrArray, ways_of


def as_table(table: PyTree) -> PyTree:
    """A pandas frame or a dict of columns, which shares its values with the user's."""
    if isinstance(table, Stream) or not (isinstance(table, Mapping) or column_names(table)):
        raise TypeError(
            "This needs a table in memory: a pandas or polars DataFrame, an Arrow table or a dict "
            f"of columns, not a {type(table).__name__}."
        )
    if isinstance(table, pd.DataFrame):
        return table.copy(deep=False)
    return {
        name: table[name] for name in (table if isinstance(table, Mapping) else names_in(table))
    }


def joined(table: PyTree, columns: Mapping[str, Array]) -> PyTree:
    """With these columns added or replaced, by position."""
    if not isinstance(table, pd.DataFrame):
        return {**table, **columns}
    table = table.copy(deep=False)
    for name, column in columns.items():
        table[name] = getattr(column, "array", column)
    return table


def frame_of(
    table: PyTree, given: Mapping[str, NameOrArray | None]
) -> tuple[Frame, dict[str, str]]:
    """The columns that some arguments name or hold, and each argument's name in that frame."""
    given = {role: value for role, value in given.items() if value is not None}
    for role, value in given.items():
        if len(ways_of(value, names_in(table), count_rows(table))) > 1:
            raise ValueError(
                f"`{role}` takes one column. For combinations of several, make a column of them; "
                "and of a survey's stages, give the first."
            )
    names = {role: x if isinstance(x, str) else f"`{role}`" for role, x in given.items()}
    arrays = {names[role]: x for role, x in given.items() if not isinstance(x, str)}
    return next(frames_of(table, [x for x in names.values() if x not in arrays], arrays)), names


def column(table: PyTree, role: str, value: NameOrArray) -> pd.Series:
    frame, names = frame_of(table, {role: value})
    return frame[names[role]]


def complete(frame: Frame, name: str) -> pd.Series:
    if (missing := np.flatnonzero(frame[name].isna())).size:
        raise ValueError(f"`{name.strip('`')}` is missing in row {frame.label(missing[0])!r}.")
    return frame[name]


def flags(table: PyTree, role: str, value: NameOrArray) -> np.ndarray:
    """A missing one is false."""
    values = column(table, role, value).astype(object)
    if len(others := values[values.notna() & ~values.isin([0, 1])]):
        raise ValueError(f"`{role}` must be true or false in each row, not {others.iloc[0]!r}.")
    return values.isin([1]).to_numpy()


def dense(leaf: ArrayLike) -> np.ndarray:
    return leaf.toarray() if is_sparse(leaf) else np.asarray(as_array(leaf, "A column"))


def design_at_all_rows(formula: Formula, table: PyTree) -> np.ndarray:
    """With NaN in the rows that lack a covariate. An outcome is not needed."""
    (frame,) = formula.read(table, None)
    X = np.full((count_rows(table), len(formula.design.names)), np.nan)
    X[frame.rows] = dense(formula.encode(frame).X)
    return X
