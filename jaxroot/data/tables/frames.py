"""Matrices with named columns. Those of other libraries are known by their attributes alone."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import DType, PyTree

# After so many passes, making the rows again has cost more than keeping them would.
_PASSES = 16


@dataclass(frozen=True)
class Named:
    """An array with names for its columns, from a reader that has no frame to give."""

    values: np.ndarray
    column_names: tuple[str, ...]

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


class Computed:
    """A large matrix whose rows are made when they are read, so that it is never held whole.

    It stands for a NumPy array on the host. Any use but picking rows builds that array.
    """

    ndim = 2

    def __init__(
        self,
        make: Callable[[slice | np.ndarray], np.ndarray],
        rows: int,
        column_names: tuple[str, ...],
        dtype: DType,
    ) -> None:
        self.column_names, self.dtype = column_names, np.dtype(dtype)
        self.shape, self.size = (rows, len(column_names)), rows * len(column_names)
        self._make, self._made = make, 0
        self._whole: np.ndarray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: PyTree) -> np.ndarray:
        are_rows = isinstance(rows, slice) or (isinstance(rows, np.ndarray) and rows.ndim == 1)
        if self._whole is not None or not are_rows or self._made > _PASSES * len(self):
            return np.asarray(self)[rows]
        block = self._make(rows)
        self._made += len(block)
        return block

    def astype(self, dtype: DType) -> "Computed":
        return Computed(lambda rows: self[rows].astype(dtype), len(self), self.column_names, dtype)

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> np.ndarray:
        if self._whole is None:
            self._whole = self._make(slice(None))
        return np.array(self._whole, dtype, copy=copy)

    def __getattr__(self, name: str) -> PyTree:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


class Coded(np.ndarray):
    """A categorical column on its own, as a model's `prepare` sees it. It may be y, but not X."""


def column_names(leaf: PyTree) -> tuple[str, ...] | None:
    for holder in (_attribute(leaf, "model_spec"), _attribute(leaf, "design_info"), leaf):
        if (names := _attribute(holder, "column_names")) is not None:  # formulaic, patsy, Arrow
            return tuple(map(str, names))
    if (names := _attribute(leaf, "columns")) is not None:
        return tuple(map(str, names))
    return (name,) if isinstance(name := getattr(leaf, "name", None), str) and name else None


def columns_of(table: PyTree) -> list[tuple[str, PyTree]]:
    """Those of a pandas, polars or Arrow table, with their names; and none of anything else."""
    if _attribute(table, "columns") is None or not hasattr(table, "shape"):
        return []
    if hasattr(table, "iloc"):  # whose names may be repeated, or not be text
        return [(str(name), column) for name, column in table.items()]
    return [(name, table[name]) for name in column_names(table) or ()]


def _attribute(holder: Any, name: str) -> Any:
    """Not a column or a row of that name, which pandas offers as an attribute too."""
    return None if inspect.getattr_static(holder, name, None) is None else getattr(holder, name)


def frame_values(leaf: PyTree, label: str) -> PyTree:
    """A frame as a matrix, a column as a vector, and anything else as it is.

    Left to themselves, frames of mixed types turn into Python objects, or dates into numbers.
    """
    dtypes = set(leaf.dtypes) if hasattr(leaf, "iloc") and leaf.ndim == 2 else ()
    if len(dtypes) == 1 and all(isinstance(x, np.dtype) and x.kind in "biuf" for x in dtypes):
        return leaf  # which needs no copy
    if not (columns := columns_of(leaf)):
        return column_values(leaf) if hasattr(leaf, "to_numpy") else leaf
    for name in (name for name, column in columns if is_coded(column)):
        raise only_labels(f"Column {name!r} of {label}")
    return side_by_side([column_values(x) for _, x in columns], [x for x, _ in columns], label)


def column_values(column: Any) -> np.ndarray:
    """A column of pandas, polars or Arrow, with NaN for each missing number, flag or label."""
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = getattr(column, "array", column).__arrow_array__()
    if hasattr(kind := _attribute(column, "type"), "index_type"):
        column = column.cast(kind.value_type)  # Arrow's own conversion gives nulls a category
    values = np.asarray(column)
    if values.dtype != object:
        return values
    kinds = set(map(type, values.flat))
    if str in kinds and len(kinds) > 1:
        check_one_spelling(
            values, f"Column {names[0]!r}" if (names := column_names(column)) else "A column"
        )
    if not (nulls := {kind for kind in kinds if kind.__name__ in ("NoneType", "NAType")}):
        return values
    missing = np.reshape([type(value) in nulls for value in values.flat], values.shape)
    values = np.where(missing, np.nan, values)
    return values.astype(jnp.result_type(float)) if kinds - nulls <= {bool, np.bool_} else values


def check_one_spelling(values: np.ndarray, what: str) -> None:
    """Refuse 7 beside "7", as a spreadsheet gives. They would be two levels or two clusters."""
    distinct = set(values.flat)
    texts = {one.strip(): one for one in distinct if isinstance(one, str)}
    for number in (one for one in distinct if isinstance(one, Real) and one == one):
        for text in texts.keys() & {str(number), str(number).removesuffix(".0"), f"{number}.0"}:
            raise TypeError(
                f"{what} holds both the number {number} and the text {texts[text]!r}. Make them "
                "all numbers with pandas.to_numeric, or all text with `.astype(str)`."
            )


def is_coded(column: Any) -> bool:
    """Whether this is a categorical column whose levels are numbers."""
    levels = getattr(getattr(column, "dtype", None), "categories", None)
    return getattr(getattr(levels, "dtype", None), "kind", "O") in "iuf"


def only_labels(what: str) -> TypeError:
    return TypeError(
        f"{what} is categorical, so its numbers are only labels. Give each level a column, with "
        "pandas.get_dummies or a formula; or to use them as numbers, call `.astype(float)`."
    )


def side_by_side(columns: list[np.ndarray], names: Sequence[str], label: str) -> np.ndarray:
    """One matrix. If some column is text it holds objects, for a model to recode or refuse."""
    for column, name in zip(columns, names, strict=True):
        if column.dtype.kind in "mMcV":
            raise TypeError(
                f"Column {name!r} of {label} holds {column.dtype} values, not real numbers."
            )
    dtypes = {column.dtype for column in columns}
    dtype = np.result_type(*dtypes) if all(d.kind in "biuf" for d in dtypes) else np.dtype(object)
    if dtype == np.float64 and dtype not in dtypes and all(map(_fits_float32, columns)):
        dtype = jnp.result_type(float)  # nobody asked for float64, so none is lost
    return np.vstack([column.T for column in columns], dtype=dtype, casting="unsafe").T


def _fits_float32(column: np.ndarray) -> bool:
    is_whole = column.dtype.kind in "iu"
    return not is_whole or -(2**24) <= column.min(initial=0) <= column.max(initial=0) <= 2**24


def check_same_index(leaves: list[Any]) -> None:
    indexes = [leaf.index for leaf in leaves if hasattr(leaf, "iloc")]
    if any(len(index) == len(indexes[0]) and not index.equals(indexes[0]) for index in indexes):
        raise ValueError(
            "The pandas objects in the data have different indexes, so their rows may not match. "
            "Align them, or pass `.to_numpy()` to match rows by position."
        )
