"""A slab's share of a NumPy array, read in place on the CPU.

JAX shares a buffer only if it starts on a 64-byte line, and NumPy's large ones do not. A copy would
take longer than most solves. So a slab holds whole lines, and is told where its first row begins.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from jaxroot.core.arrays import Array, DType
from jaxroot.core.pytrees import static

_LINE = 64
_TILE = 2**14  # numbers that stay in cache while their order is turned


@dataclass(frozen=True)
class Stored:
    """Dense rows of this `shape`, whose `values` lie in a way of their own."""

    values: Array
    shape: tuple[int, ...] = static()

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def window(self, start: Array | int, size: int) -> Array:
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat(Stored):
    skipped: Array = np.int32(0)  # traced, so that where an array lies never causes a compile

    @classmethod
    def empty(cls, like: np.ndarray, rows: int) -> "Flat":
        """Memory is only spent on the rows that are then written."""
        shape, dtype = (rows, *like.shape[1:]), jax.dtypes.canonicalize_dtype(like.dtype)
        return cls(aligned(np.empty, _length(shape, dtype), dtype), shape)

    @classmethod
    def of(cls, parts: Sequence[Array], rows: int) -> "Flat":
        """A copy of the `parts` end to end, with room for so many `rows`."""
        flat, start = cls.empty(parts[0], rows), 0
        for part in parts:
            flat.write(start, part)
            start += len(part)
        return flat

    @classmethod
    def view(cls, array: np.ndarray, start: int, rows: int) -> "Flat":
        """Some rows of an array that `can_view` allows.

        The view may stick out of the array, but not out of the lines in which that begins and
        ends. So it touches no other page of memory.
        """
        shape, size, begin = (rows, *array.shape[1:]), array.itemsize, array.ctypes.data
        length, row = _length(shape, array.dtype), begin + start * array.strides[0]
        end = -(-(begin + array.nbytes) // _LINE) * _LINE
        length = min(length, (end - begin // _LINE * _LINE) // size)
        first = min(row // _LINE * _LINE, end - length * size)
        anchor = as_strided(array.reshape(-1), (2,), (first - begin,))[1:]
        values = as_strided(anchor, (length,), (size,), writeable=False)
        return cls(values, shape, np.int32((row - first) // size))

    @classmethod
    def whole(cls, array: np.ndarray) -> "Flat":
        """A view if it can be, and otherwise a copy."""
        return cls.view(array, 0, len(array)) if can_view(array, 0) else cls.of([array], len(array))

    def write_taken(self, start: int, array: np.ndarray, index: np.ndarray) -> None:
        if array.flags.c_contiguous and array.dtype == self.dtype:
            target = self.array[start : start + len(index)]
            array.take(index, axis=0, out=target, mode="clip")  # with no buffer
        else:
            self.write(start, array[index])

    @property
    def array(self) -> Array:
        return self.values[self.skipped :][: math.prod(self.shape)].reshape(self.shape)

    def write(self, start: int, rows: np.ndarray) -> None:
        target = self.array[start : start + len(rows)]
        step = len(rows) if rows.flags.c_contiguous else _TILE // max(rows[:1].size, 1)
        for first in range(0, len(rows), step := max(step, 64)):
            target[first : first + step] = rows[first : first + step]

    def window(self, start: Array | int, size: int) -> Array:
        width = math.prod(self.shape[1:])
        first = self.skipped + jnp.asarray(start, np.int32) * width
        run = lax.dynamic_slice_in_dim(
            self.values, first, size * width, allow_negative_indices=False
        )
        return run.reshape(size, *self.shape[1:])


def can_view(array: object, rows: int) -> bool:
    """Whether `rows` at a time can be read in place."""
    return (
        isinstance(array, np.ndarray)
        and array.flags.c_contiguous
        and array.flags.aligned
        and array.dtype == jax.dtypes.canonicalize_dtype(array.dtype)
        and array.size >= _length((rows, *array.shape[1:]), array.dtype)
    )


def aligned(allocate: Callable[..., np.ndarray], length: int, dtype: DType) -> np.ndarray:
    """`allocate(length, dtype)`, placed so that JAX can share it."""
    size = length * np.dtype(dtype).itemsize
    memory = allocate(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size].view(dtype)


def _length(shape: tuple[int, ...], dtype: DType) -> int:
    """Whole lines, with one to spare for the numbers that are skipped."""
    per_line = _LINE // np.dtype(dtype).itemsize
    return (-(-math.prod(shape) // per_line) + 1) * per_line
