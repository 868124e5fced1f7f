"""Float64 for a caller who has left JAX's x64 flag off.

The flag is turned on for one thread and one call. Outside that call JAX would round a float64
array of its own at the first use, so the caller gets NumPy's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import jax.extend.core
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.devices import enable_x64
from jaxroot.data.sampler import Sampler

T = TypeVar("T")
P = ParamSpec("P")

# It tells of a tracer that H closes over too. Older versions of JAX have it in `jax.core`.
_core: PyTree = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
_trace_state = _core.get_opaque_trace_state


@contextlib.contextmanager
def with_x64() -> Iterator[None]:
    """Turn x64 on, unless the device lacks float64 or a transformation has fixed the types."""
    with jax.core.eval_context():
        outermost = _trace_state()
    is_free = _trace_state() == outermost and jax.default_backend() != "tpu"
    try:
        with enable_x64(is_free or jax.config.jax_enable_x64):
            yield
    except Exception as error:
        vars(error).update(for_caller(vars(error)))  # a failed solve holds its last θ
        raise


def precision_for(data: PyTree, formula: str | None) -> contextlib.AbstractContextManager[None]:
    """`with_x64`, unless `data` is simulated, or is arrays whose floats all have 32 bits or fewer.

    A frame, a stream or a list of numbers has no `dtype`, and counts as float64. So does the design
    of a formula, whose products and powers may need more digits than their columns have.
    """
    dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(data)]
    sizes = [d.itemsize if isinstance(d, np.dtype) else 8 for d in dtypes if not _is_whole(d)]
    is_short = isinstance(data, Sampler) or max(sizes, default=8) <= 4
    return contextlib.nullcontext() if is_short and formula is None else with_x64()


def for_caller(result: T) -> T:
    """With NumPy's arrays in place of any JAX arrays that are too wide for the current flag."""

    def kept(leaf: Array) -> Array:
        is_wide = isinstance(leaf, jax.Array) and not _fits(leaf)
        return np.asarray(leaf)[()] if is_wide else leaf

    return result if jax.config.jax_enable_x64 else jax.tree.map(kept, result)


def at_own_precision(method: Callable[P, T]) -> Callable[P, T]:
    """For a method of a result, which computes in the type of its `cov`."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _fits(args[0].cov):  # type: ignore[attr-defined]
            return method(*args, **kwargs)
        with with_x64():
            result = method(*args, **kwargs)
        return for_caller(result)

    return call


def _is_whole(dtype: PyTree) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def _fits(array: Array) -> bool:
    return jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True) == array.dtype
