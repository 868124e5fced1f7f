"""A count that stays exact past 2³¹ when JAX has only 32-bit numbers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.numerics.control import is_traced

_BASE = 2**20


class Counter(NamedTuple):
    high: Any = np.int32(0)
    low: Any = np.int32(0)

    @classmethod
    def of(cls, count: Any) -> "Counter":
        cast: Any = jnp.int32 if is_traced(count) else np.int32
        return cls(cast(count // _BASE), cast(count % _BASE))

    def plus(self, more: Any) -> "Counter":
        low = self.low + jnp.asarray(more, jnp.int32)
        return Counter(self.high + low // _BASE, low % _BASE)

    def minus(self, other: "Counter", dtype: Any) -> Array:
        return Counter(self.high - other.high, self.low - other.low).real(dtype)

    def real(self, dtype: Any) -> Array:
        return jnp.asarray(self.high, dtype) * _BASE + jnp.asarray(self.low, dtype)

    def whole(self) -> Any:
        """As an integer. In a compiled program it stops near the largest that JAX has."""
        if not is_traced(self):
            return np.int64(self.high) * _BASE + np.int64(self.low)
        most = jnp.iinfo(jnp.result_type(int)).max // _BASE
        high = jnp.asarray(self.high, int)
        return jnp.where(high > most, most * _BASE + _BASE - 1, high * _BASE + self.low)
