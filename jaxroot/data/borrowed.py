"""Reading a NumPy array in place on the CPU.

JAX shares a buffer only if it starts on a 64-byte boundary, and NumPy's large ones do not. The
copy would take longer than most solves. So we share the aligned middle and copy the rows at each
end. The offset is traced, so that where an array happens to lie never causes a compile.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ALIGNMENT = 64
_WORTHWHILE_BYTES = 2**21


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Borrowed:
    middle: Array  # flat
    skipped: Array  # how many numbers come before `middle`
    ends: Array  # the first and the last few rows
    shape: tuple[int, ...] = field(metadata={"static": True})
    by_columns: bool = field(metadata={"static": True})  # Fortran's order, which frames have

    @staticmethod
    def suits(array: Any) -> bool:
        return (
            isinstance(array, np.ndarray)
            and jax.default_backend() == "cpu"
            and array.nbytes >= _WORTHWHILE_BYTES
            and len(array) >= 2 * _ALIGNMENT
            and array.size < jnp.iinfo(jnp.result_type(int)).max
            and (array.flags.c_contiguous or (array.flags.f_contiguous and array.ndim == 2))
            and array.flags.aligned
            and array.dtype == jax.dtypes.canonicalize_dtype(array.dtype)
        )

    @classmethod
    def of(cls, array: np.ndarray) -> "Borrowed":
        by_columns = not array.flags.c_contiguous
        skipped = -array.ctypes.data % _ALIGNMENT // array.itemsize
        length = array.size - _ALIGNMENT // array.itemsize
        middle = array.ravel("K")[skipped : skipped + length]
        edge = math.ceil(_ALIGNMENT / (array.itemsize if by_columns else array[0].nbytes))
        ends = np.concatenate([array[:edge], array[-edge:]])
        placed = jax.device_put((middle, np.int32(skipped), ends))
        return cls(placed[0], placed[1], placed[2], array.shape, by_columns)

    @property
    def dtype(self) -> Any:
        return self.middle.dtype

    def window(self, start: Any, size: int) -> Array:
        edge = len(self.ends) // 2
        if size > self.shape[0] - 2 * edge:
            return self.take(start + jnp.arange(size))
        inside = (start >= edge) & (start + size <= self.shape[0] - edge)
        return lax.cond(
            inside, lambda: self._slice(start, size), lambda: self.take(start + jnp.arange(size))
        )

    def take(self, index: Array) -> Array:
        edge = len(self.ends) // 2
        from_end = index - (self.shape[0] - 2 * edge)
        at_end = (index < edge) | (from_end >= edge)
        ends = self.ends.at[jnp.where(index < edge, index, from_end)].get(mode="clip")
        rows = jax.vmap(lambda row: self._slice(row, 1)[0])(index)
        return jnp.where(at_end.reshape(-1, *[1] * (rows.ndim - 1)), ends, rows)

    def _slice(self, start: Any, size: int) -> Array:
        width = math.prod(self.shape[1:])
        start = jnp.asarray(start, int)
        if self.by_columns:
            firsts = start + self.shape[0] * jnp.arange(width)
            return jax.vmap(lambda first: self._run(first, size))(firsts).T
        return self._run(start * width, size * width).reshape(size, *self.shape[1:])

    def _run(self, first: Array, length: int) -> Array:
        return lax.dynamic_slice_in_dim(
            self.middle, first - self.skipped, length, allow_negative_indices=False
        )


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Like `np.empty`, but JAX can share all of it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
