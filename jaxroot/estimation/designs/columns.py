"""A table's columns: by name, as an H reads them, and as a formula's rows among all the rows."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.groups import Grouped
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import column_names
from jaxroot.data.tables.table import as_array
from jaxroot.data.weighted import Weighted
from jaxroot.equations.setup import set_up
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import Frame, count_rows, frames_of, names_in
from jaxroot.estimation.reading import Reading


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


def frame_of(table: PyTree, given: Mapping[str, Array]) -> tuple[Frame, dict[str, str]]:
    """The columns that some arguments name or hold, and each argument's name in that frame."""
    given = {role: value for role, value in given.items() if value is not None}
    names = {role: x if isinstance(x, str) else f"`{role}`" for role, x in given.items()}
    arrays = {names[role]: x for role, x in given.items() if not isinstance(x, str)}
    return next(frames_of(table, [x for x in names.values() if x not in arrays], arrays)), names


def column(table: PyTree, role: str, value: Array) -> pd.Series:
    frame, names = frame_of(table, {role: value})
    return frame[names[role]]


def complete(frame: Frame, name: str) -> pd.Series:
    if (missing := np.flatnonzero(frame[name].isna())).size:
        raise ValueError(f"`{name.strip('`')}` is missing in row {frame.label(missing[0])!r}.")
    return frame[name]


def flags(table: PyTree, role: str, value: Array) -> np.ndarray:
    """A missing one is false."""
    values = column(table, role, value).astype(object)
    if len(others := values[values.notna() & ~values.isin([0, 1])]):
        raise ValueError(f"`{role}` must be true or false in each row, not {others.iloc[0]!r}.")
    return values.isin([1]).to_numpy()


def dense(leaf: Array) -> np.ndarray:
    return leaf.toarray() if scipy.sparse.issparse(leaf) else np.asarray(as_array(leaf, "A column"))


def design_at_all_rows(formula: Formula, table: PyTree) -> np.ndarray:
    """With NaN in the rows that lack a covariate. An outcome is not needed."""
    (frame,) = formula.read(table, None)
    X = np.full((count_rows(table), len(formula.design.names)), np.nan)
    X[frame.rows] = dense(formula.encode(frame).X)
    return X


class Spread(NamedTuple):
    """A reading's rows among more rows, as a block of a stack takes them."""

    H: PyTree
    rows: PyTree  # one that the reading lacks is a copy of one that it has
    weights: np.ndarray  # its sampling weights, which are zero for such a row
    names: tuple[str, ...]
    start: PyTree

    @classmethod
    def of(cls, reading: Reading, theta0: PyTree, places: np.ndarray, what: str) -> "Spread":
        """`places` are the positions in the table of all the rows that are wanted."""
        H, data = reading.sample.H, reading.sample.prepared()
        given = data if isinstance(data, Weighted) else Weighted(data)
        if isinstance(given.data, Absorbed | Grouped):
            raise ValueError(
                f"{what} takes no absorbed effects or `groups`. Give each level a coefficient with "
                "+ C(name), and allow for dependence with `clusters=`."
            )
        with reading.counting_rows():
            setup = set_up(H, data, reading.start(theta0))
        rows = jax.tree.map(dense, given.data)
        own = reading.sample.missing_rows.kept(len(jax.tree.leaves(rows)[0]))
        weights = np.ones(len(own)) if given.sampling is None else np.ravel(given.sampling)
        weights = weights * (1 if given.frequency is None else np.ravel(given.frequency) > 0)
        index = np.searchsorted(own, places).clip(max=len(own) - 1)
        spread = np.where(own[index] == places, weights[index], 0)
        index = np.where(spread > 0, index, weights.argmax())

        # The rows of a stack are numbers, since each block recodes its own row by row.
        classes = H.classes if any(isinstance(one, str) for one in H.classes or ()) else None

        def numbers(leaf: np.ndarray) -> np.ndarray:
            if leaf.dtype.kind not in "biuf":
                leaf = pd.Index(classes or pd.unique(leaf)).get_indexer(leaf)
            return leaf[index]

        H = H.for_outcome("labels", tuple(range(len(classes)))) if classes else H
        names, start = reading.names(setup.names, theta0), setup.layout.unflatten(setup.theta)
        return cls(H, jax.tree.map(numbers, rows), spread, tuple(names), start)
