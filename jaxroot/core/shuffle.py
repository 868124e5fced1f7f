"""Random keys, and orders of samples that are computed one position at a time and never stored.

`jax.random.permutation` sorts all n positions, which on a CPU takes longer than an epoch of SGD.
Checkpoints rely on the order that each key gives.
"""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, amend, xp
from jaxroot.core.control import is_traced, loop, on_host
from jaxroot.core.tracing.programs import compiled

Key: TypeAlias = Array | int | None  # typed or raw, or a seed; None stands for 0

ORDERS = ("cycle", "shuffle", "replace")
LONGEST_EPOCH = 2**30  # positions are 32-bit, with room to look ahead

_ROUNDS = 6
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_REPLACED = 2**12  # positions that one compiled call draws


class Cursor(NamedTuple):
    """A place in an endless sequence of epochs."""

    epoch: Array = np.int32(0)
    position: Array = np.int32(0)

    def plus(self, samples: Array | int, length: Array | int) -> "Cursor":
        position, length = self.position + xp.asarray(samples, np.int32), xp.maximum(length, 1)
        epochs = position // length
        return Cursor(self.epoch + epochs, position - epochs * length)


def order_key(order: str, key: Key, number: int) -> Array:
    """The user's `key` as `positions` takes it. Each `number` gives another order."""
    if order != "replace":
        return random_words(key, number)
    return jax.random.fold_in(as_key(key), number) if number else as_key(key)


def positions(
    order: str, key: Array, length: Array, cursor: Cursor, samples: Array | int, capacity: int
) -> Array:
    """Which of `length` each of the next `samples` is. A trace works out a whole `capacity`."""
    traced, length = is_traced((key, length, cursor, samples)), xp.maximum(length, 1)
    size = capacity if traced else max(int(samples), 1)
    if order == "replace":
        step = size if traced else _REPLACED
        starts = (cursor.plus(first, length) for first in range(0, size, step))
        drawn = [_replaced(key, start, length, size=step) for start in starts]
        return xp.concatenate(on_host(drawn))[:size]
    steps = (jnp if traced else np).arange(size, dtype=np.int32)
    if not traced and cursor.position + size <= length:  # one epoch, and so one seed
        epoch, position = cursor.epoch, cursor.position + steps
    else:
        epoch, position = cursor.plus(steps, length)
    if order == "cycle":
        return position
    seed = scrambled(scrambled(key[:1] + epoch.astype(np.uint32)) ^ key[1:])
    return _shuffled(position, length, seed)


def keys_at(key: Array, cursors: Cursor) -> Array:
    """A key for each sample, which does not depend on how samples are grouped into batches."""
    return jax.vmap(lambda *place: functools.reduce(jax.random.fold_in, place, key))(*cursors)


@compiled
def _replaced(key: Array, cursor: Cursor, length: Array, *, size: int) -> Array:
    keys = keys_at(key, cursor.plus(jnp.arange(size), length))
    return jax.vmap(lambda key: jax.random.randint(key, (), 0, length, jnp.int32))(keys)


def _shuffled(position: Array, n: Array, seed: Array) -> Array:
    """Where the permutation of range(n) that the uint32 `seed` names sends each position.

    A Feistel network permutes the cells of a square. Cells past n are sent on until they land.
    """
    n = xp.asarray(n, np.uint32)
    side = xp.sqrt(n.astype(np.float32)).astype(np.uint32) + 1

    def shift(turn: int, right: Array, seed: Array) -> Array:
        noise = scrambled(seed + np.uint32(0x9E3779B9 * turn % 2**32) ^ right)
        return (noise >> 16) * side >> 16

    tables = None
    # With one seed there are only `side` shifts in a round, and NumPy looks them up far faster.
    if not is_traced((position, n, seed)) and seed.size == 1 and position.size > side:
        tables = [shift(turn, np.arange(side, dtype=np.uint32), seed) for turn in range(_ROUNDS)]

    def send(cell: Array, seed: Array) -> Array:
        left = cell // side
        right = cell - left * side
        for turn in range(_ROUNDS):
            moved = left + (tables[turn].take(right) if tables else shift(turn, right, seed))
            left, right = right, xp.minimum(moved, moved - side)  # which wraps round below 0
        return left * side + right

    first = send(position.astype(np.uint32), seed)
    last = loop(lambda cell: xp.any(cell >= n), lambda c: amend(c >= n, send, c, seed), first)
    return last.astype(np.int32)


def scrambled(word: Array) -> Array:
    """MurmurHash3's finaliser: each bit of the result depends on every bit of `word`."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16


def is_key(dtype: DType) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def as_key(key: Key) -> Array:
    """A typed key, from one, a raw key, a seed or None."""
    if isinstance(key, int | np.integer) and 0 <= key < 2**32:
        key = np.uint32(key)  # with x64 off, int32 would overflow
    key = jnp.asarray(0 if key is None else key)
    if is_key(key.dtype):
        return key
    return jax.random.wrap_key_data(key) if key.ndim else jax.random.key(key)


def key_words(key: Key) -> Array:
    """The uint32 words of `as_key(key)`."""
    key = 0 if key is None else key
    if isinstance(key, int | np.integer) and 0 <= key < 2**32:
        return np.array([0, key], np.uint32)
    return on_host(jax.random.key_data(as_key(key)))


def random_words(key: Key, fold: int = 0) -> Array:
    """`jax.random.bits(key, (2,))`, after `fold_in` unless `fold` is 0.

    XLA takes 0.4 s to compile its generator, which is longer than most epochs.
    """
    words = key_words(key)
    if fold:
        words = xp.concatenate(_threefry(words, np.array([fold], np.uint32)))
    high, low = _threefry(words, np.arange(2, dtype=np.uint32))
    return high ^ low


def _threefry(key: Array, counter: Array) -> tuple[Array, Array]:
    """Salmon and others' Threefry-2×32, on the blocks (0, counter)."""
    keys = key[:1], key[1:2], key[:1] ^ key[1:2] ^ np.uint32(0x1BD11BDA)
    x, y = keys[0], counter + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[1 - group % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + np.uint32(group)
    return x, y


def check_key(key: Key) -> None:
    if key is None:
        return
    array = key if isinstance(key, jax.Array) else np.asarray(key)
    is_raw = array.dtype == np.uint32 and array.shape == (2,)
    if not is_raw and (array.ndim or not (is_key(array.dtype) or array.dtype.kind in "iu")):
        raise TypeError(f"`key` must be one jax.random.key or an integer seed, not {key!r}.")
