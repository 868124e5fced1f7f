"""Data frames, design matrices and Arrow tables, recognised by their attributes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import DType, PyTree


@dataclass(frozen=True)
class Named:
    """An array with names for its columns, from a reader that has no frame to give."""

    values: np.ndarray
    column_names: tuple[str, ...]

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)


def column_names(leaf: PyTree) -> tuple[str, ...] | None:
    for holder in (getattr(leaf, "model_spec", None), getattr(leaf, "design_info", None), leaf):
        if (names := getattr(holder, "column_names", None)) is not None:  # formulaic, patsy, Arrow
            return tuple(map(str, names))
    if hasattr(leaf, "columns"):
        return tuple(map(str, leaf.columns))
    return (name,) if isinstance(name := getattr(leaf, "name", None), str) and name else None


def frame_values(leaf: PyTree, label: str) -> PyTree:
    """A frame as a matrix, and anything else as it is.

    Left to themselves, frames of mixed types turn into Python objects, or dates into numbers.
    """
    if not hasattr(leaf, "columns") or not hasattr(leaf, "shape") or not leaf.shape[1]:
        return leaf
    if hasattr(leaf, "iloc"):
        (dtype, *others) = set(leaf.dtypes)
        if not others and isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            return leaf  # which needs no copy
        columns = [column for _, column in leaf.items()]
    else:
        columns = [leaf[name] for name in column_names(leaf) or ()]
    return side_by_side([np.asarray(c) for c in columns], column_names(leaf) or (), label)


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
