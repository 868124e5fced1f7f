"""What differs on an accelerator: a copy to or from it is slow, and each wait for it costs time."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, all_finite
from jaxroot.core.control import add_compensated, add_up, is_traced, on_host
from jaxroot.core.tracing.programs import compiled

T = TypeVar("T")
P = ParamSpec("P")

_LARGE = 512  # rows and columns, from which a card factors a matrix sooner than the host does
_FEW_NUMBERS = 2**18  # that are fetched and worked on by NumPy sooner than a program is compiled

# Before jax 0.8 it is experimental.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # type: ignore[attr-defined]


def on_cpu() -> bool:
    device = jax.config.jax_default_device
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def device_room() -> float:
    """The bytes of an accelerator that data may take. Kernels and the caller need the rest."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return 0.7 * (memory.get("bytes_limit", math.inf) - memory.get("bytes_in_use", 0))


def fused(function: Callable[P, T]) -> Callable[P, T]:
    """For code in `xp`: as written on NumPy's arrays or in a trace; one program on a device's."""
    program = compiled(function)

    @functools.wraps(function)
    def call(*args: P.args, **static: P.kwargs) -> T:
        return (program if _lies_on_device(args) else function)(*args, **static)

    return call


def offloaded(function: Callable[P, T]) -> Callable[P, T]:
    """For algebra in `xp` on the host's matrices. An accelerator does it if they are large."""
    program = compiled(function)

    @functools.wraps(function)
    def call(*args: P.args, **static: P.kwargs) -> T:
        large = [] if on_cpu() else [x for x in jax.tree.leaves(args) if _is_large(x)]
        is_double = any(x.dtype == np.float64 for x in large)
        if not large or is_traced(args) or (is_double and jax.default_backend() == "tpu"):
            return function(*args, **static)
        with enable_x64(is_double or jax.config.jax_enable_x64):
            return on_host(program(*args, **static))

    return call


def stays(tree: PyTree) -> bool:
    """Whether these arrays lie on an accelerator, and are too large to be worth fetching."""
    size = sum(map(np.size, jax.tree.leaves(tree)))
    return not on_cpu() and size > _FEW_NUMBERS and _lies_on_device(tree)


def is_finite_on_device(array: Array) -> bool:
    """Whether an array that `stays` has no NaN or infinity, and so need not be fetched to look."""
    return stays(array) and bool(fused(all_finite)(array))


def total_of(parts: Iterable[T]) -> T:
    """`add_up`. An accelerator's parts are added where they lie, and the sum is fetched at once."""
    if on_cpu():
        return add_up(parts)
    parts = iter(parts)
    total, error = next(parts), None
    for part in parts:
        jax.block_until_ready(total)  # or a stream would queue more rows than there is room for
        total, error = fused(_plus)(total, error, part)
    if not _lies_on_device(total):
        return on_host(total)
    leaves, tree = jax.tree.flatten(total)
    kinds = [leaf.dtype.name for leaf in leaves]
    joined = {
        kind: iter(np.split(flat, np.cumsum([x.size for x in leaves if x.dtype.name == kind])))
        for kind, flat in on_host(_end_to_end(leaves)).items()
    }
    pairs = zip(leaves, kinds, strict=True)
    return jax.tree.unflatten(tree, [next(joined[kind]).reshape(x.shape)[()] for x, kind in pairs])


def _plus(total: T, error: T | None, part: T) -> tuple[T, T]:
    error = jax.tree.map(jnp.zeros_like, total) if error is None else error
    return add_compensated((total, error), part)


@compiled
def _end_to_end(leaves: list[Array]) -> dict[str, Array]:
    """One vector for each type."""
    return {
        kind: jnp.concatenate([x.ravel() for x in leaves if x.dtype.name == kind])
        for kind in {leaf.dtype.name for leaf in leaves}
    }


def _lies_on_device(tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree)
    return any(isinstance(leaf, jax.Array) for leaf in leaves) and not is_traced(leaves)


def _is_large(leaf: PyTree) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim == 2 and min(leaf.shape) >= _LARGE
