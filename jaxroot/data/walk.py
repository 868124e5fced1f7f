"""Rows as the endless sequence of samples that a stochastic method consumes."""

import functools
import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.data.resident import Resident
from jaxroot.data.sharded import Sharded
from jaxroot.data.sparse import Sparse
from jaxroot.numerics.shuffle import scrambled, shuffled

ORDERS = ("cycle", "shuffle", "replace")

# Positions are 32-bit, with room to look ahead.
LONGEST_EPOCH = 2**30


class Cursor(NamedTuple):
    epoch: Any = np.int32(0)
    position: Any = np.int32(0)

    def plus(self, samples: Any, length: Any) -> "Cursor":
        position, length = self.position + jnp.asarray(samples, jnp.int32), jnp.maximum(length, 1)
        return Cursor(self.epoch + position // length, position % length)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Walk:
    """Epochs of `length` samples, in some order.

    A row of frequency f is ⌈f⌉ samples, so whole frequencies walk exactly as repeated rows do, and
    padding is never visited.
    """

    rows: Resident
    length: Any
    ends: Any  # the samples up to the end of each row; None if every row is one
    mean_weight: Any  # None if there are no weights
    key: Array
    seeds: Array  # two words of the key's bits, so that a shuffle compiles no generator
    order: str = field(metadata={"static": True})

    @property
    def row_size(self) -> int:
        """How many numbers `take` holds for each sample."""
        return sum(
            leaf.capacities[0] if isinstance(leaf, Sparse) else math.prod(leaf.shape[1:])
            for leaf in self.rows.leaves
        )

    def take(self, cursor: Cursor, size: int) -> Batch:
        """The next `size` samples."""
        return self.share_out(self.rows.take(self.index(cursor, size)))

    def index(self, cursor: Cursor, size: int) -> Array:
        """The row of each of the next `size` samples."""
        epoch, position = cursor.plus(jnp.arange(size), self.length)
        length = jnp.maximum(self.length, 1)
        if self.order == "shuffle":
            first, second = self.seeds
            seed = scrambled(scrambled(first + epoch.astype(jnp.uint32)) ^ second)
            position = shuffled(position, length, seed)
        elif self.order == "replace":
            keys = keys_at(self.key, Cursor(epoch, position))
            position = jax.vmap(lambda key: jax.random.randint(key, (), 0, length, jnp.int32))(keys)
        if self.ends is None:
            return position
        return jnp.minimum(jnp.searchsorted(self.ends, position, "right"), len(self.ends) - 1)

    def share_out(self, batch: Batch) -> Batch:
        """Divide each row's frequency among its samples."""
        if self.ends is None:
            return batch
        before = jnp.where(batch.index > 0, self.ends[batch.index - 1], 0)
        return batch._replace(count=batch.count / jnp.maximum(self.ends[batch.index] - before, 1))


def keys_at(key: Array, cursors: Cursor) -> Array:
    """A key for each sample, which does not depend on how samples are grouped into batches."""
    return jax.vmap(lambda *place: functools.reduce(jax.random.fold_in, place, key))(*cursors)


def as_key(key: Any) -> Array:
    """A typed key, from one, a raw key, a seed or None."""
    key = jnp.asarray(0 if key is None else key)
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    return jax.random.wrap_key_data(key) if key.ndim else jax.random.key(key)


@functools.singledispatch
def walk_over(source: Any, order: str, key: Any) -> Any:
    """A walk over all of a source, or None if it has to be read piece by piece."""
    return None


@walk_over.register
def _walk_resident(source: Resident, order: str, key: Any) -> Walk:
    return _walk(source, order, key, None)


@walk_over.register
def _walk_sharded(source: Sharded, order: str, key: Any) -> Walk | None:
    """Dense shares lie end to end as one table, from which the compiler can gather any rows."""
    shares = source.shares
    explicit = not jax.sharding.get_abstract_mesh().empty
    if explicit or any(isinstance(leaf, Sparse) for leaf in shares.leaves):
        return None
    length, filled = shares.length * source.mesh.size, np.int32(source.length)
    return _walk(replace(shares, length=length, filled=filled), order, key, None)


def walks_over(source: Any, order: str, key: Any) -> Generator[Any, None, None]:
    """One pass, as a walk over each piece. Only rows of the same piece are shuffled together."""
    if (whole := walk_over(source, order, key)) is not None:
        yield whole
        return
    for number, piece in enumerate(source.pieces()):
        yield _walk(piece, order, key, number or None)


def _walk(rows: Resident, order: str, key: Any, number: int | None) -> Walk:
    filled = rows.length if rows.filled is None else rows.filled
    key, seeds = _keys(key, number)
    length, ends, mean_weight = _survey(rows.count, rows.sampling, filled)
    return Walk(rows, length, ends, mean_weight, key, seeds, order)


@jax.jit
def _keys(key: Any, number: Any) -> tuple[Array, Array]:
    key = as_key(key) if number is None else jax.random.fold_in(as_key(key), number)
    return key, jax.random.bits(key, (2,), jnp.uint32)


@jax.jit
def _survey(count: Any, sampling: Any, filled: Any) -> tuple[Any, Any, Any]:
    length, ends = jnp.asarray(filled, jnp.int32), None
    if count is None and sampling is None:
        return length, ends, None
    rows = len(sampling if count is None else count)
    weight = jnp.where(jnp.arange(rows) < filled, 1.0 if count is None else count, 0)
    if count is not None:
        unit = jnp.maximum(jnp.sum(weight) / max(LONGEST_EPOCH - rows, rows), 1)
        ends = jnp.cumsum(jnp.ceil(weight / unit), dtype=jnp.int32)
        length = ends[-1]
    weight = weight if sampling is None else weight * sampling
    return length, ends, jnp.sum(weight) / jnp.maximum(length, 1)
