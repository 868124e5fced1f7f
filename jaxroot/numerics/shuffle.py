"""Random permutations that are computed one position at a time, and never stored.

`jax.random.permutation` sorts all n positions, which on a CPU takes longer than an epoch of SGD.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROUNDS = 6


def shuffled(position: Array, n: Any, seed: Array) -> Array:
    """Where the permutation of range(n) that the uint32 `seed` names sends each position.

    A Feistel network permutes the cells of a square. Cells past n are sent on until they land.
    """
    n = jnp.asarray(n, jnp.uint32)
    side = jnp.sqrt(n.astype(jnp.float32)).astype(jnp.uint32) + 1

    def send(cell: Array) -> Array:
        left, right = lax.div(cell, side), lax.rem(cell, side)
        for turn in range(_ROUNDS):
            noise = scrambled(seed + np.uint32(0x9E3779B9 * turn % 2**32) ^ right)
            moved = left + ((noise >> 16) * side >> 16)
            left, right = right, jnp.where(moved < side, moved, moved - side)
        return left * side + right

    def send_strays(state: tuple[Array, Array]) -> tuple[Array, Array]:
        cell, stray = state
        cell = jnp.where(stray, send(cell), cell)
        return cell, cell >= n

    start = position.astype(jnp.uint32), jnp.ones(position.shape, bool)
    return lax.while_loop(lambda state: jnp.any(state[1]), send_strays, start)[0].astype(jnp.int32)


def scrambled(word: Array) -> Array:
    """MurmurHash3's finaliser: each bit of the result depends on every bit of `word`."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
