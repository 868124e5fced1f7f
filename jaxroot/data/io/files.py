"""Ready-made `make_batches` functions for data on disk."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import PyTree
from jaxroot.data.frames import Named, side_by_side
from jaxroot.data.io.libsvm import libsvm_batches, libsvm_width
from jaxroot.data.table import check_length, is_typed_out
from jaxroot.extras import require

MakeBatches = Callable[[], Iterator[Any]]

_BATCH_NUMBERS = 2**20


def array_batches(data: PyTree) -> MakeBatches:
    tree: Any
    found, tree = jax.tree.flatten_with_path(data, is_leaf=is_typed_out)
    labels = ["data" + jax.tree_util.keystr(path) for path, _ in found]
    arrays = [_sliceable(leaf, label) for (_, leaf), label in zip(found, labels, strict=True)]
    if not arrays:
        raise ValueError("The data holds no arrays.")
    n = arrays[0].shape[0]
    for array, label in zip(arrays, labels, strict=True):
        check_length(array, label, n, labels[0])
    numbers = sum(a.nnz if scipy.sparse.issparse(a) else math.prod(a.shape) for a in arrays)
    step = max(_BATCH_NUMBERS * n // max(numbers, 1), 1)

    def batches() -> Iterator[Any]:
        for start in range(0, n, step):
            yield tree.unflatten([getattr(a, "iloc", a)[start : start + step] for a in arrays])

    return batches


def svm_batches(path: Any, n_features: int | None, zero_based: bool) -> MakeBatches:
    os.stat(path)  # a wrong path is reported now, not at the first pass
    width = libsvm_width(path, zero_based=zero_based) if n_features is None else n_features

    def batches() -> Iterator[Any]:
        dtype = jnp.result_type(float)  # text has no precision of its own to lose
        for X, y in libsvm_batches(path, n_features=width, zero_based=zero_based):
            yield X.astype(dtype, copy=False), y.astype(dtype, copy=False)

    return batches


def parquet_batches(path: Any, columns: Any) -> MakeBatches:
    tree: Any
    groups, tree = jax.tree.flatten(columns, is_leaf=_is_matrix)
    names = list(dict.fromkeys(jax.tree.leaves(groups)))
    if not names or [] in groups or not all(isinstance(name, str) for name in names):
        raise TypeError(f'`columns` must hold names, as in (["a", "b"], "y"), not {columns!r}.')
    if isinstance(path, list | tuple) and not path:
        return lambda: iter(())  # one process's share of the files may be none
    source = os.fspath(path) if isinstance(path, str | os.PathLike) else list(map(os.fspath, path))
    dataset = require("pyarrow.dataset", "io").dataset(source, format="parquet")
    parquet = require("pyarrow.parquet", "io")

    def batches() -> Iterator[Any]:
        # One file at a time, through a small buffer: Arrow's scanner reads far ahead.
        for name in dataset.files:
            with parquet.ParquetFile(
                name, buffer_size=2**16, pre_buffer=False, filesystem=dataset.filesystem
            ) as file:
                _check_columns(names, file.schema_arrow.names, name)
                for batch in file.iter_batches(_batch_rows(file.metadata), columns=names):
                    yield tree.unflatten([_leaf(batch, group) for group in groups])

    if not dataset.files:
        raise ValueError(f"There are no Parquet files in {source}.")
    _check_columns(names, dataset.schema.names, dataset.files[0])
    return batches


def _sliceable(leaf: PyTree, label: str) -> Any:
    if isinstance(leaf, str | os.PathLike):
        return np.load(leaf, mmap_mode="r")
    if scipy.sparse.issparse(leaf):
        return leaf.tocsr()
    array = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
    if not array.shape:
        raise TypeError(f"{label} is a single {type(leaf).__name__}, not an array of rows.")
    return array


def _is_matrix(value: PyTree) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _check_columns(wanted: list[str], present: list[str], path: str) -> None:
    if missing := [name for name in wanted if name not in present]:
        raise ValueError(f"{path} has no column {missing[0]!r}. Its columns are {present}.")


def _batch_rows(metadata: Any) -> int:
    if not metadata.num_rows:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    return max(_BATCH_NUMBERS * group.num_rows // max(values, 1), 256)


def _leaf(batch: PyTree, group: str | list[str]) -> Any:
    if isinstance(group, str):
        values = _column(batch, group)
        return Named(values, (group,)) if values.ndim == 1 else values
    parts = [_column(batch, name) for name in group]
    names = [
        label
        for name, part in zip(group, parts, strict=True)
        for label in ([name] if part.ndim == 1 else [f"{name}[{i}]" for i in range(part.shape[1])])
    ]
    return Named(side_by_side(parts, group, "the file"), tuple(names))


def _column(batch: PyTree, name: str) -> np.ndarray:
    column = batch.column(name)
    if not hasattr(column, "value_lengths"):
        return column.to_numpy(zero_copy_only=False)
    if column.null_count or len(column.value_lengths().unique()) > 1:
        raise ValueError(f"Column {name!r} holds lists that are missing or differ in length.")
    return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
