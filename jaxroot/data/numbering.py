"""Rows that carry their own numbers, from which a keyed H makes each one's random key.

The number is one more leaf, so it goes wherever its row does: into a shuffle, a fold or a mesh.
"""

from dataclasses import replace

import jax
import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.counter import Counter
from jaxroot.data.tables.table import Schema, Table, row_dtype


def numbers(first: Counter, rows: int) -> Array:
    """Two words for each of so many `rows`, counting from `first`."""
    return xp.stack(first.plus(np.arange(rows)), axis=1)


def with_numbers(table: Table, first: int | None) -> Table:
    """Numbered from `first`, unless that is None."""
    if first is None:
        return table
    if "frequency" in table.schema.weights:
        raise ValueError(
            "A keyed H takes no frequency weights, since the copies of a row would share one key. "
            "Repeat the rows instead."
        )
    leaves = [*table.leaves, numbers(Counter.of(first), len(table))]
    return replace(table, leaves=leaves, schema=numbered(table.schema))


def numbered(schema: Schema) -> Schema:
    return replace(
        schema,
        shapes=(*schema.shapes, jax.ShapeDtypeStruct((2,), row_dtype(np.int32))),
        sparse=(*schema.sparse, False),
        labels=(*schema.labels, "the rows' numbers"),
        columns=(*schema.columns, None),
    )
