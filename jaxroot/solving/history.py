"""The residual against passes, for a run of any length, in a fixed space."""

import jax.numpy as jnp
from jax import Array

_EVERY_TURN, _PER_DOUBLING, _SLOTS = 48, 6, 128


def empty() -> Array:
    return jnp.full((_SLOTS, 2), jnp.nan, jnp.float32)


def record(history: Array, turn: Array, passes: Array, residual: Array) -> Array:
    """Every early turn has a slot. Later ones share slots that are evenly spaced in log(turn)."""
    late = _EVERY_TURN + _PER_DOUBLING * jnp.log2(jnp.maximum(turn / _EVERY_TURN, 1))
    slot = jnp.minimum(jnp.minimum(turn, late), _SLOTS - 1).astype(jnp.int32)
    return history.at[slot].set(jnp.stack([passes, residual]).astype(jnp.float32))
