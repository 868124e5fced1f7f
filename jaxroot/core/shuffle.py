"""Random keys, and permutations that are computed one position at a time and never stored.

`jax.random.permutation` sorts all n positions, which on a CPU takes longer than an epoch of SGD.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, amend, xp
from jaxroot.core.control import known, loop, on_host

ORDERS = ("cycle", "shuffle", "replace")

_ROUNDS = 6
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def shuffled(position: Array, n: Array, seed: Array) -> Array:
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
    if known((position, n, seed)) is not None and seed.size == 1 and position.size > side:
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


def as_key(key: Array) -> Array:
    """A typed key, from one, a raw key, a seed or None."""
    if isinstance(key, int | np.integer) and 0 <= key < 2**32:
        key = np.uint32(key)  # with x64 off, int32 would overflow
    key = jnp.asarray(0 if key is None else key)
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    return jax.random.wrap_key_data(key) if key.ndim else jax.random.key(key)


def key_words(key: Array) -> Array:
    """The uint32 words of `as_key(key)`."""
    key = 0 if key is None else key
    if isinstance(key, int | np.integer) and 0 <= key < 2**32:
        return np.array([0, key], np.uint32)
    return on_host(jax.random.key_data(as_key(key)))


def random_words(key: Array, fold: int = 0) -> Array:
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


def check_key(key: Array) -> None:
    if key is None:
        return
    array = key if isinstance(key, jax.Array) else np.asarray(key)
    is_raw = array.dtype == np.uint32 and array.shape == (2,)
    kinds = jax.dtypes.prng_key, jnp.integer
    if not is_raw and (array.ndim or not any(jnp.issubdtype(array.dtype, k) for k in kinds)):
        raise TypeError(f"`key` must be one jax.random.key or an integer seed, not {key!r}.")
