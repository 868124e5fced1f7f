"""Batches of any sizes, cut again into pieces of one size, so that one program serves them all."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import scipy

from jaxroot.data.borrowed import aligned_empty
from jaxroot.data.table import Table

# Numbers in a piece for one device: enough to hide the cost of a call.
CPU_PIECE = 2**21
ACCELERATOR_PIECE = 2**24
# A row is counted as this many numbers at least, for those that H makes from it.
_LEAST_ROW = 16


def cut(tables: Iterable[Table], devices: int = 1) -> Iterator[tuple[Table, int]]:
    """Padded pieces that own their memory, each with its number of real rows.

    Lengths are powers of two, and do not depend on the batches. They only change if sparse rows
    become far longer than the first ones were.
    """
    held: list[Table] = []
    size = limit = rows = entries = 0
    begun = False
    for table in tables:
        if not size:
            size, limit = _first_size(table, devices)
        held.append(table)
        rows, entries = rows + len(table), entries + _entries(table, len(table))
        while rows >= size or entries > limit:
            while size > 1 and _leading_entries(held, size) > limit:
                size //= 2
            parts, held = _split(held, size)
            rows, entries = rows - size, entries - _leading_entries(parts, size)
            limit, begun = limit if begun else 4 * limit, True
            yield join(parts, size), size
        if held:
            held[-1] = held[-1].copy()  # the reader may be about to fill its buffer again
    if held:
        snug = 2 ** (rows - 1).bit_length()
        shortest = min(int(part.lengths().min()) for part in held)
        yield join(held, size if begun and size * shortest <= limit else snug), rows


def join(parts: list[Table], length: int) -> Table:
    """A copy of `parts` end to end, made up to `length` with repeats of their shortest row."""
    if missing := length - sum(map(len, parts)):
        part = min(parts, key=lambda part: part.lengths().min())
        parts = [*parts, part.repeated(int(part.lengths().argmin()), missing)]

    def stack(*arrays: Any) -> Any:
        if scipy.sparse.issparse(arrays[0]):
            return scipy.sparse.vstack(arrays, format="csr") if arrays[1:] else arrays[0].copy()
        whole = aligned_empty((length, *arrays[0].shape[1:]), arrays[0].dtype)
        return np.concatenate(arrays, out=whole)

    return parts[0].map(stack, *parts[1:])


def _first_size(table: Table, devices: int) -> tuple[int, int]:
    """The most rows, and the most sparse entries, in the first piece."""
    budget = CPU_PIECE if jax.default_backend() == "cpu" else ACCELERATOR_PIECE
    rows = list(zip(table.schema.shapes, table.schema.sparse, strict=True))
    # Each piece costs O(d) as well, which enough entries make up for.
    budget = devices * max(budget, sum(row.size for row, _ in rows))
    width = max(sum(row.size for row, sparse in rows if not sparse), _LEAST_ROW)
    return 2 ** (max(budget // width, 1).bit_length() - 1), budget


def _entries(table: Table, rows: int) -> int:
    return sum(int(leaf.indptr[rows]) for leaf in table.leaves if scipy.sparse.issparse(leaf))


def _leading_entries(tables: list[Table], rows: int) -> int:
    entries = 0
    for table in tables:
        entries += _entries(table, taken := min(rows, len(table)))
        rows -= taken
    return entries


def _split(tables: list[Table], rows: int) -> tuple[list[Table], list[Table]]:
    for place, table in enumerate(tables):
        if rows < len(table):
            head = [table[:rows]] if rows else []
            return [*tables[:place], *head], [table[rows:], *tables[place + 1 :]]
        rows -= len(table)
    return tables, []
