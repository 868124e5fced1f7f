"""Parquet files, a batch at a time."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from jaxroot.core.arrays import PyTree
from jaxroot.data.tables.frames import Named, column_values, side_by_side


def parquet_batches(path: Any, columns: PyTree, numbers: int) -> Callable[[], Iterator[PyTree]]:
    """A `make_batches` for `Stream.from_parquet`, with about so many `numbers` in a batch."""
    groups = jax.tree.leaves(columns, is_leaf=_is_matrix)
    names = jax.tree.leaves(groups)
    if not names or [] in groups or not all(isinstance(name, str) for name in names):
        raise TypeError(f'`columns` must hold names, as in (["a", "b"], "y"), not {columns!r}.')
    if isinstance(path, list | tuple) and not path:
        return functools.partial(iter, ())  # one process's share of the files may be none
    source = os.fspath(path) if isinstance(path, str | os.PathLike) else list(map(os.fspath, path))
    # Given a schema, Arrow only lists the files and opens none.
    dataset = ds.dataset(source, pa.schema([]), format="parquet")
    if not dataset.files:
        raise ValueError(f"There are no Parquet files in {source}.")
    paths = dataset.files if isinstance(source, list) else sorted(dataset.files, key=_natural)
    with _opened(paths[0], dataset.filesystem, names, _partitions(paths[:1], names)[0]):
        pass  # a wrong file or name is reported now, not at the first pass
    return functools.partial(_batches, paths, dataset.filesystem, copy.deepcopy(columns), numbers)


def _batches(paths: list[str], filesystem: Any, columns: PyTree, numbers: int) -> Iterator[PyTree]:
    names = list(dict.fromkeys(jax.tree.leaves(columns)))
    for path, keys in zip(paths, _partitions(paths, names), strict=True):
        with _opened(path, filesystem, names, keys) as file:
            stored = [name for name in names if name in file.schema_arrow.names]
            for batch in file.iter_batches(_batch_rows(file.metadata, numbers), columns=stored):
                values = {name: value.repeat(len(batch)) for name, value in keys.items()}
                values |= {name: _column(batch, name) for name in stored}
                yield jax.tree.map(functools.partial(_leaf, values), columns, is_leaf=_is_matrix)


@contextlib.contextmanager
def _opened(path: str, filesystem: Any, names: list[str], keys: dict[str, Any]) -> Iterator[Any]:
    """One file at a time, through a small buffer: Arrow's scanner reads far ahead."""
    try:
        file = pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False, filesystem=filesystem)
        with file:
            inside = file.schema_arrow.names
            if missing := [name for name in names if name not in inside and name not in keys]:
                raise ValueError(f"{path} has no column {missing[0]!r}. The file has {inside}.")
            yield file
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # The disk is at fault, not the file's contents.
        raise ValueError(f"{path} is empty, cut short or not a Parquet file: {error}") from error


def _natural(path: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def _partitions(paths: list[str], names: list[str]) -> list[dict[str, np.ndarray]]:
    """The columns that Hive's `name=value` folders give each file, in one type for all files."""
    # Left to infer their types, Arrow would take fractions and long integers for text.
    hive = ds.partitioning(pa.schema(dict.fromkeys(names, pa.string())), flavor="hive")
    # Of two folders with one name, the inner one counts.
    inwards = (reversed(path.split("/")[:-1]) for path in paths)
    found = [ds.get_partition_keys(hive.parse("/".join([*folders, ""]))) for folders in inwards]
    columns = {name: _typed([keys.get(name) for keys in found]) for name in set().union(*found)}
    return [{name: columns[name][i : i + 1] for name in keys} for i, keys in enumerate(found)]


def _typed(texts: list[str | None]) -> np.ndarray:
    flags = {"false": 0, "true": 1} if set(texts) <= {"false", "true", None} else {}
    values = np.array([np.nan if text is None else flags.get(text, text) for text in texts], object)
    for dtype in (int, jnp.result_type(float)):
        with contextlib.suppress(ValueError, OverflowError):
            return values.astype(dtype)
    return values


def _is_matrix(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _batch_rows(metadata: Any, numbers: int) -> int:
    if not metadata.num_rows:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    return max(numbers * group.num_rows // max(values, 1), 256)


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
