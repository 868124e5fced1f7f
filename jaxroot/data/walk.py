"""Rows as the endless sequence of samples that a stochastic method consumes."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.data.resident import Resident
from jaxroot.numerics.floats import or_one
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
    mean_weight: Any
    key: Array
    order: str = field(metadata={"static": True})

    @property
    def weighted(self) -> bool:
        return self.ends is not None or self.rows.sampling is not None

    def take(self, cursor: Cursor, size: int) -> Batch:
        """The next `size` samples."""
        index = self.index(cursor, size)
        return self.share_out(self.rows.take(index))

    def index(self, cursor: Cursor, size: int) -> Array:
        """The row of each of the next `size` samples."""
        epoch, position = cursor.plus(jnp.arange(size), self.length)
        length = jnp.maximum(self.length, 1)
        if self.order == "shuffle":
            first, second = jax.random.bits(self.key, (2,), jnp.uint32)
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
    return Walk(source, *_survey(source.count, source.sampling, key, source.length), order)


@functools.partial(jax.jit, static_argnums=3)
def _survey(count: Any, sampling: Any, key: Any, rows: int) -> tuple[Any, ...]:
    length, ends, weight = jnp.int32(rows), None, 1.0 if sampling is None else sampling
    if count is not None:
        most = jnp.maximum(jnp.sum(count) / max(LONGEST_EPOCH - rows, rows), 1)
        ends = jnp.cumsum(jnp.ceil(count / most).astype(jnp.int32))
        length, weight = ends[-1], weight * count
    mean = or_one(jnp.sum(weight) / length) if jnp.ndim(weight) else None
    return length, ends, mean, as_key(key)
