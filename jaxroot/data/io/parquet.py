"""Parquet files, a batch at a time."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.data.io.files import BATCH_NUMBERS, MakeBatches
from jaxroot.data.tables.frames import Named, column_values, side_by_side
from jaxroot.extras import require

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def parquet_batches(path: Any, columns: Any) -> MakeBatches:
    tree: Any
    groups, tree = jax.tree.flatten(columns, is_leaf=_is_matrix)
    names = jax.tree.leaves(groups)
    if not names or [] in groups or not all(isinstance(name, str) for name in names):
        raise TypeError(f'`columns` must hold names, as in (["a", "b"], "y"), not {columns!r}.')
    if isinstance(path, list | tuple) and not path:
        return functools.partial(iter, ())  # one process's share of the files may be none
    source = os.fspath(path) if isinstance(path, str | os.PathLike) else list(map(os.fspath, path))
    # Given a schema, Arrow only lists the files and opens none.
    unread = require("pyarrow", "io").schema([])
    dataset = require("pyarrow.dataset", "io").dataset(source, unread, format="parquet")
    if not dataset.files:
        raise ValueError(f"There are no Parquet files in {source}.")
    paths = dataset.files if isinstance(source, list) else sorted(dataset.files, key=_natural)
    with _opened(paths[0], dataset.filesystem) as file:
        _stored(names, file, paths[0], _partitions(paths[:1])[0])
    return functools.partial(_batches, paths, dataset.filesystem, tree, groups)


def _batches(paths: list[str], filesystem: Any, tree: Any, groups: list[Any]) -> Iterator[Any]:
    names = list(dict.fromkeys(jax.tree.leaves(groups)))
    for path, keys in zip(paths, _partitions(paths), strict=True):  # at this pass's precision
        with _opened(path, filesystem) as file:
            stored = _stored(names, file, path, keys)
            for batch in file.iter_batches(_batch_rows(file.metadata), columns=stored):
                columns = {
                    name: _column(batch, name) if name in stored else keys[name].repeat(len(batch))
                    for name in names
                }
                yield tree.unflatten([_leaf(columns, group) for group in groups])


@contextlib.contextmanager
def _opened(path: str, filesystem: Any) -> Iterator[Any]:
    """One file at a time, through a small buffer: Arrow's scanner reads far ahead."""
    try:
        with require("pyarrow.parquet", "io").ParquetFile(
            path, buffer_size=2**16, pre_buffer=False, filesystem=filesystem
        ) as file:
            yield file
    except (require("pyarrow", "io").ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # The disk is at fault, not the file's contents.
        raise ValueError(f"{path} is empty, cut short or not a Parquet file: {error}") from error


def _natural(path: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def _partitions(paths: list[str]) -> list[dict[str, np.ndarray]]:
    """The columns that Hive's `name=value` folders give each file, in one type for all files."""
    found = [
        {unquote(name): unquote(text) for name, text in re.findall(r"([^/=]+)=([^/]*)/", path)}
        for path in paths
    ]
    names = {name for keys in found for name in keys}
    columns = {name: _typed([keys.get(name, _HIVE_NULL) for keys in found]) for name in names}
    return [{name: columns[name][i : i + 1] for name in keys} for i, keys in enumerate(found)]


def _typed(texts: list[str]) -> np.ndarray:
    values = np.array([np.nan if text == _HIVE_NULL else text for text in texts], object)
    for dtype in (int, jnp.result_type(float)):
        with contextlib.suppress(ValueError, OverflowError):
            return values.astype(dtype)
    return values


def _is_matrix(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _stored(wanted: list[str], file: Any, path: str, keys: dict[str, Any]) -> list[str]:
    """Those of the `wanted` columns that are in the file itself, and not in its path."""
    inside = file.schema_arrow.names
    present = list(dict.fromkeys([*inside, *keys]))
    if missing := [name for name in wanted if name not in present]:
        raise ValueError(f"{path} has no column {missing[0]!r}. Its columns are {present}.")
    return [name for name in wanted if name in inside]


def _batch_rows(metadata: Any) -> int:
    if not metadata.num_rows:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    return max(BATCH_NUMBERS * group.num_rows // max(values, 1), 256)


def _leaf(columns: dict[str, np.ndarray], group: str | list[str]) -> Any:
    if isinstance(group, str):
        values = columns[group]
        return Named(values, (group,)) if values.ndim == 1 else values
    parts = [columns[name] for name in group]
    names = [
        label
        for name, part in zip(group, parts, strict=True)
        for label in ([name] if part.ndim == 1 else [f"{name}[{i}]" for i in range(part.shape[1])])
    ]
    return Named(side_by_side(parts, group, "the file"), tuple(names))


def _column(batch: Any, name: str) -> np.ndarray:
    column = batch.column(name)
    if not hasattr(column, "value_lengths"):
        return column_values(column)
    if column.null_count or len(column.value_lengths().unique()) > 1:
        raise ValueError(f"Column {name!r} holds lists that are missing or differ in length.")
    return column_values(column.flatten()).reshape(len(column), -1)
