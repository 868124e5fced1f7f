"""`xp`: `jax.numpy` on JAX arrays, and NumPy on the rest.

A solver's own algebra is a few hundred small operations, which XLA takes two seconds to compile.
Written with `xp`, the same code is compiled under `jit` and on accelerators, and runs at once in
NumPy for a small problem or a stream.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy

# An array or a scalar of either library.
Array: TypeAlias = Any


class _Namespace:
    def __init__(self, host: Any, device: Any) -> None:
        self._modules = host, device

    def __getattr__(self, name: str) -> Callable[..., Any]:
        host, device = (getattr(module, name) for module in self._modules)

        def call(*args: Any, **kwargs: Any) -> Any:
            if _on_device(args):
                return device(*args, **kwargs)
            try:
                return host(*args, **kwargs)
            except np.linalg.LinAlgError:
                return np.full_like(args[-1], np.nan)  # as JAX answers

        setattr(self, name, call)
        return call


def _on_device(args: Any) -> bool:
    for arg in args:
        if isinstance(arg, list | tuple):
            if _on_device(arg):
                return True
        elif not isinstance(arg, _HOST_TYPES):
            return True
    return False


_HOST_TYPES = np.ndarray, np.generic, int, float, type, np.dtype

xp: Any = _Namespace(np, jnp)
xp.linalg = _Namespace(np.linalg, jnp.linalg)


def solve_lower(factor: Any, target: Any) -> Any:
    if _on_device((factor, target)):
        return jax.scipy.linalg.solve_triangular(factor, target, lower=True)
    return scipy.linalg.solve_triangular(factor, target, lower=True, check_finite=False)


def put(array: Any, index: Any, value: Any) -> Any:
    """`array.at[index].set(value)`."""
    if _on_device((array, index, value)):
        return jnp.asarray(array).at[index].set(value)
    array = array.copy()
    array[index] = value
    return array
