"""A stream's batches, checked against its first one."""

import contextlib
import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from jaxroot.data.table import Schema, Table, read_table

FRESH = "`make_batches` must return a fresh iterable on each call, not one that has been used."


class Reader:
    """Reading starts at once, to learn the schema. The first pass carries on from there.

    The user's code runs on the caller's thread, to which database cursors and the like are tied.
    """

    def __init__(self, batches: Iterable[Any], prepare: Callable[[Any], Any]) -> None:
        self._batches, self._prepare = batches, prepare
        self.sample: Table | None = None  # the first row; None if there is none
        tables = self._read()
        first = next(tables, None)
        self._begun = None if first is None else _resumed([first], tables)

    def tables(self) -> Generator[Table, None, None]:
        """One pass. A table may share its memory with the next, and is never empty."""
        begun, self._begun = self._begun, None
        return begun or self._read()

    def _read(self) -> Generator[Table, None, None]:
        seen, batches = 0, iter(self._batches)
        with contextlib.ExitStack() as stack:
            if isinstance(batches, Generator):
                stack.callback(batches.close)  # now, not when a traceback lets go of it
            for number, batch in enumerate(batches):
                try:
                    table = self._checked(batch)
                except (TypeError, ValueError) as error:
                    raise _located(error, number, seen) from error
                if len(table):
                    seen += len(table)
                    yield table

    def _checked(self, batch: Any) -> Table:
        table = read_table(batch, self._prepare, warn=self.sample is None).on_host()
        if not len(table):
            return table
        if self.sample is None:
            self.sample = table[np.arange(1)]
        schema = self.sample.schema
        if difference := differ(table, self.sample):
            raise ValueError("The data has {}, but the first batch had {}.".format(*difference))
        leaves = [_cast(leaf, schema, place) for place, leaf in enumerate(table.leaves)]
        return replace(table, leaves=leaves, schema=schema)


def differ(table: Table, other: Table, types: bool = False) -> tuple[str, str] | None:
    """The first way in which the rows of two tables are not alike, in words."""
    if table.schema == other.schema and _weights(table) == _weights(other):
        return None
    pairs = zip(_traits(table, types), _traits(other, types), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _traits(table: Table, types: bool) -> list[str]:
    schema = table.schema
    traits = [f"the structure {schema.tree}", _weights(table)]
    for label, row, sparse, columns in zip(
        schema.labels, schema.shapes, schema.sparse, schema.columns, strict=True
    ):
        kind = ("sparse" if sparse else "dense") + f" {row.dtype}" * types
        traits.append(f"{kind} rows of shape {row.shape} in {label}")
        traits.append(f"the columns {columns} in {label}" if columns else f"no names in {label}")
    return traits


def _weights(table: Table) -> str:
    kinds = {"frequency": table.count, "sampling": table.sampling}
    return (" and ".join(k for k, w in kinds.items() if w is not None) or "no") + " weights"


def _cast(leaf: Any, schema: Schema, place: int) -> Any:
    dtype = schema.shapes[place].dtype
    if np.can_cast(leaf.dtype, dtype) or (leaf.dtype.kind in "iu" and dtype.kind == "f"):
        return leaf.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = leaf.astype(dtype)
    before, after = (a.data if scipy.sparse.issparse(a) else a for a in (leaf, cast))
    if not np.array_equal(before, after, equal_nan=True):
        fault = "missing" if np.isnan(before).any() else leaf.dtype
        names = schema.columns[place]
        raise ValueError(
            f"{schema.labels[place]}{f' (columns {names})' if names else ''} holds {fault} values, "
            f"but was {dtype} in the first batch. Give it the same type throughout."
        )
    return cast


def _located(error: Exception, number: int, seen: int) -> Exception:
    """The error of a check that saw one batch, with its rows counted from the stream's start."""
    message = re.sub(r"(?<=\bin row )\d+", lambda row: str(seen + int(row[0])), str(error))
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"{message} (Batch {number} of the Stream, which starts at row {seen}.)")


def _resumed(read: list[Table], rest: Generator[Table, None, None]) -> Generator[Table]:
    with contextlib.closing(rest):
        yield read.pop()
        yield from rest
