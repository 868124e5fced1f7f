"""`xp`: `jax.numpy` on JAX arrays, and NumPy on the rest.

A solver's own algebra is a few hundred small operations, which XLA takes seconds to compile.
Written with `xp`, the same code runs at once in NumPy, and is traced under `jit`.
"""

import functools
from collections.abc import Callable
from types import ModuleType, NoneType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxroot.core import lapack, special

Array: TypeAlias = jax.Array  # or NumPy's, which has the same methods
Scalar: TypeAlias = Array | float
Flag: TypeAlias = Array | bool
Index: TypeAlias = Array | slice | tuple[Array | slice, ...]
PyTree: TypeAlias = Any  # nested containers of those
DType: TypeAlias = Any

_HOST_TYPES = np.ndarray, np.generic, int, float, type, np.dtype, str, slice, NoneType


class _Namespace:
    """`host` is called on first use, because SciPy's submodules are slow to import."""

    def __init__(self, host: Callable[[], ModuleType], device: ModuleType) -> None:
        self._host, self._device = host, device

    def __getattr__(self, name: str) -> Callable[..., Array]:
        host = getattr(self._host(), name)

        def call(*args: Array, **kwargs: object) -> Array:
            if _on_device(args):
                return getattr(self._device, name)(*args, **kwargs)
            try:
                return host(*args, **kwargs)
            except np.linalg.LinAlgError:
                return np.full_like(args[-1], np.nan)  # as JAX answers

        setattr(self, name, call)
        return call


def _on_device(args: PyTree) -> bool:
    for arg in args:
        if not isinstance(arg, _HOST_TYPES) and (
            not isinstance(arg, list | tuple) or _on_device(arg)
        ):
            return True
    return False


def is_numpy(*arrays: PyTree) -> bool:
    """Whether `xp` would do its work on these in NumPy."""
    return not _on_device(arrays)


def _diagonal(matrix: Array) -> Array:
    """As a slice, since `jnp.diagonal` is a gather, which XLA compiles apart."""
    if is_numpy(matrix):
        return matrix.diagonal()
    return matrix.ravel()[:: matrix.shape[1] + 1][: min(matrix.shape)]


xp: Any = _Namespace(lambda: np, jnp)
xp.diagonal = _diagonal
xp.linalg = _Namespace(lambda: np.linalg, lapack)
xp.special = _Namespace(lambda: scipy.special, special)


def solve_lower(factor: Array, target: Array) -> Array:
    if _on_device((factor, target)):
        return lapack.solve_lower(factor, target)
    return scipy.linalg.solve_triangular(factor, target, lower=True, check_finite=False)


def solve_upper(factor: Array, target: Array) -> Array:
    # Read backwards, it is lower triangular.
    return solve_lower(factor[::-1, ::-1], target[::-1])[::-1]


def solve_definite(matrix: Array, target: Array) -> Array:
    """NaN unless `matrix` is positive definite."""
    factor = xp.linalg.cholesky(matrix)
    return solve_upper(factor.T, solve_lower(factor, target))


def matvec(matrix: Array, vectors: Array) -> Array:
    """The product with each vector. XLA fuses a short sum with its neighbours, but never a dot."""
    if vectors.ndim == 1 and len(vectors) <= lapack.SMALL and _on_device((matrix, vectors)):
        return (matrix * vectors).sum(axis=1)
    return vectors @ matrix.T


def untouched(like: Array, shape: tuple[int, ...]) -> Array:
    """Zeros that on the host take no time or memory until they are written."""
    return (jnp if _on_device((like,)) else np).zeros(shape, like.dtype)


def put(array: Array, index: Index, value: Scalar) -> Array:
    """`array.at[index].set(value)`."""
    return overwrite(array if _on_device((array,)) else array.copy(), index, value)


def overwrite(array: Array, index: Index, value: Scalar) -> Array:
    """`put`, for a large array that the caller has done with, and that may be changed in place."""
    if _on_device((array, index, value)):
        return jnp.asarray(array).at[index].set(value)
    array[index] = value
    return array


def pick(array: Array, index: Array) -> Array:
    """`array[index]`, where only the index may be traced."""
    return (jnp.asarray(array) if _on_device((index,)) else array)[index]


def add_at(totals: Array, index: Array, rows: Array) -> Array:
    """Add each of `rows` to the row of `totals` at its index. `totals` may be changed in place."""
    if _on_device((totals, index, rows)):
        return jnp.asarray(totals, rows.dtype) + sum_by(index, jnp.asarray(rows), len(totals))
    if rows.ndim == 1 or len(totals) <= 2 * len(rows):  # so a sum for every index is no waste
        return totals + sum_by(index, rows, len(totals))
    present, slots = np.unique(index, return_inverse=True)
    totals[present] += sum_by(slots, rows, len(present))
    return totals


def sum_by(index: Array, rows: Array, size: int, weights: Array | None = None) -> Array:
    """The sum of the `rows`, times any `weights`, that have each index below `size`."""
    if _on_device((index, rows, weights)):
        rows = rows if weights is None else (rows.T * weights).T
        return jnp.zeros((size, *rows.shape[1:]), rows.dtype).at[index].add(rows)
    if rows.ndim == 1:
        return np.bincount(index, rows if weights is None else rows * weights, size)
    entries = np.ones(len(index)) if weights is None else weights, index, np.arange(len(index) + 1)
    return scipy.sparse.csc_array(entries, (size, len(index))) @ rows


def raise_at(largest: Array, index: Array, values: Array) -> Array:
    """`largest.at[index].max(values)`. `largest` may be changed in place."""
    if _on_device((largest, index, values)):
        return jnp.asarray(largest).at[index].max(values)
    np.maximum.at(largest, index, values)
    return largest


def amend(mask: Array, function: Callable[..., Array], array: Array, *others: Array) -> Array:
    """`array`, with `function(array, *others)` where `mask` holds. NumPy computes only those."""
    if _on_device((mask, array, others)):
        return jnp.where(mask, function(array, *others), array)
    chosen = (np.broadcast_to(x, mask.shape)[mask] for x in (array, *others))
    return put(array, mask, function(*chosen))


def epsilon(like: Array) -> float:
    return float(np.finfo(like.dtype).eps)


def or_one(scale: Array) -> Array:
    """A scale that can be divided by."""
    return xp.where((scale > 0) & xp.isfinite(scale), scale, 1)


def ratio(top: Array, bottom: Array) -> Array:
    """Division in which 0/0 is 0."""
    return xp.where(top == 0, 0, top / bottom)


def all_finite(array: Array) -> Array:
    return xp.isfinite(array).all()


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """`einsum` of a large array, at full precision.

    A CPU always multiplies in full, and XLA takes a path four times slower if it is told to.
    """
    cpu, other = (
        functools.partial(jnp.einsum, subscripts, precision=precision)
        for precision in ("default", "highest")
    )
    if max(left.size, right.size) < 2**11:  # too small to matter
        return other(left, right)
    return lax.platform_dependent(left, right, cpu=cpu, default=other)


def irregular(like: Array) -> Array:
    """A fixed vector with sizes in [1, 2] that no design is likely to be orthogonal to."""
    wave = xp.cos(2.4 * xp.cumsum(xp.ones_like(like, np.int32)).astype(like.dtype) - 2.4)
    return wave + xp.sign(wave)
