"""The residual against passes, for a run of any length, in a fixed space."""

import numpy as np

from jaxroot.numerics.arrays import Array, put, xp

_EVERY_TURN, _PER_DOUBLING, _SLOTS = 48, 6, 128


def empty() -> Array:
    return xp.full((_SLOTS, 2), np.nan, np.float32)


def record(history: Array, turn: Array, passes: Array, residual: Array) -> Array:
    """Every early turn has a slot. Later ones share slots that are evenly spaced in log(turn)."""
    late = _EVERY_TURN + _PER_DOUBLING * xp.log2(xp.maximum(turn / _EVERY_TURN, 1))
    slot = xp.minimum(xp.minimum(turn, late), _SLOTS - 1).astype(np.int32)
    return put(history, slot, xp.stack([passes, residual]).astype(np.float32))


def append(history: Array, passes: Array, residual: Array) -> Array:
    """`record`, for a run of runs that keeps no count of its turns."""
    return record(history, xp.sum(~xp.isnan(history[:, 0])), passes, residual)
