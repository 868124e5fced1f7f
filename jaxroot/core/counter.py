"""A count that stays exact past 2³¹ when JAX has only 32-bit numbers."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, xp
from jaxroot.core.control import is_traced

_HALF, _BASE = 2**10, 2**20


class Counter(NamedTuple):
    high: Array = np.int32(0)
    low: Array = np.int32(0)

    @classmethod
    def of(cls, count: Array | int) -> "Counter":
        return cls(*(xp.asarray(part, np.int32) for part in divmod(count, _BASE)))

    def plus(self, more: Array | int) -> "Counter":
        low = self.low + xp.asarray(more, np.int32)
        return Counter(self.high + low // _BASE, low % _BASE)

    def times(self, factor: int) -> "Counter":
        """In halves of ten bits, so that no product overflows."""
        high, low = divmod(factor, _HALF)
        middle = self.low * high
        total = Counter(self.high * factor + middle // _HALF, middle % _HALF * _HALF)
        return total.plus(self.low * low)

    def minus(self, other: "Counter", dtype: DType) -> Array:
        return Counter(self.high - other.high, self.low - other.low).real(dtype)

    def real(self, dtype: DType) -> Array:
        return xp.asarray(self.high, dtype) * _BASE + xp.asarray(self.low, dtype)

    def whole(self) -> Array:
        """As an integer. In a compiled program it stops near the largest that JAX has."""
        if not is_traced(self):
            return np.int64(self.high) * _BASE + np.int64(self.low)
        most = jnp.iinfo(jnp.result_type(int)).max // _BASE
        high = jnp.asarray(self.high, int)
        return jnp.where(high > most, most * _BASE + _BASE - 1, high * _BASE + self.low)
