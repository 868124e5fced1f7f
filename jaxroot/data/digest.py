"""A checksum of rows that ignores their order, to tell whether two passes saw the same data."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxroot.data.batch import Batch
from jaxroot.data.sparse import SparseRows
from jaxroot.numerics.shuffle import scrambled


def digest(batch: Batch) -> Array:
    """The sum, modulo 2³², of a hash of each row that counts."""
    rows = jnp.zeros(len(batch.count), jnp.uint32)
    for leaf in [*batch.leaves, batch.count, batch.weight]:
        if isinstance(leaf, SparseRows):
            entries = jnp.where(leaf.values == 0, 0, _hash(leaf.values, leaf.columns))
            rows = rows.at[leaf.rows].add(entries)
        else:
            matrix = leaf.reshape(len(rows), -1)
            rows += _hash(matrix, jnp.arange(matrix.shape[1])).sum(axis=1, dtype=jnp.uint32)
        rows = scrambled(rows)
    return jnp.sum(jnp.where(batch.count > 0, rows, 0), dtype=jnp.uint32)


def _hash(values: Array, columns: Array) -> Array:
    salt = (columns.astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    if values.dtype.itemsize == 8:
        bits = lax.bitcast_convert_type(values, jnp.uint64)
        low, high = bits.astype(jnp.uint32), (bits >> 32).astype(jnp.uint32)
        return scrambled(scrambled(low + salt) + high)
    values = values if values.dtype.itemsize == 4 else values.astype(jnp.float32)
    return scrambled(lax.bitcast_convert_type(values, jnp.uint32) + salt)
