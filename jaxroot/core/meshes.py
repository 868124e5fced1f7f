"""Calls on traced arrays whose types say how they are spread over a mesh."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import on_tracers

T = TypeVar("T")


def on_any_mesh(function: Callable[[PyTree], T], inputs: PyTree) -> T:
    """`function(inputs)`, for code that was written for one device and closes over no tracer."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return _in_shard_map(function, inputs)
    # On explicit axes each product and loop would have to say where its result lies.
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in _tracers(inputs)]
    if not (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)):
        return function(inputs)
    results: list[T] = []

    def of_tracers(tracers: list[Array]) -> list[Array]:
        results.append(function(_with_tracers(inputs, tracers)))
        return _tracers(results)

    with jax.sharding.use_abstract_mesh(mesh):
        found = jax.sharding.auto_axes(of_tracers, out_sharding=jax.P())(_tracers(inputs))
    return _with_tracers(results[0], found)


def _tracers(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def _with_tracers(tree: T, tracers: list[Array]) -> T:
    others = iter(tracers)
    return on_tracers(lambda _: next(others), tree)


def _in_shard_map(function: Callable[[PyTree], T], inputs: PyTree) -> T:
    """There a type says whether a value differs among the devices.

    A loop's state would have to be cast to agree with the rows, and a gradient in θ would be summed
    over the devices. So `function` is shown types that say that nothing differs.
    """
    differs = _true_like(*_tracers(inputs))
    # After `where`, the derivative in an input that the devices share is summed over them.
    alike = on_tracers(lambda x: _retype.bind(jnp.where(differs, x, x), np.True_), inputs)
    return on_tracers(lambda x: _retype.bind(x, differs), function(alike))


def _true_like(*arrays: Array) -> Array:
    """True, typed to differ among the devices wherever one of these arrays does."""
    return jnp.array([jnp.ones_like(array, bool).all() for array in arrays]).all()


def _transposed(cotangent: Array, x: Any, _: Array) -> list[Array | None]:
    like = _true_like(ad.instantiate_zeros(ad.Zero(x.aval)))
    return [_retype.bind(ad.instantiate_zeros(cotangent), like), None]


def _batched(args: PyTree, axes: PyTree) -> tuple[Array, int | None]:
    return _retype.bind(args[0], args[1].all()), axes[0]


# Its first operand, typed to differ among the same devices as its second.
_retype = Primitive("retype")
_retype.def_abstract_eval(
    lambda x, like: like.update(
        shape=x.shape,
        dtype=x.dtype,
        weak_type=x.weak_type,
        sharding=like.sharding.update(spec=x.sharding.spec),
    )
)
_retype.def_impl(lambda x, _: x)
mlir.register_lowering(_retype, lambda _, x, like: [x])
ad.defjvp(_retype, lambda tangent, _, like: _retype.bind(tangent, like), None)
ad.primitive_transposes[_retype] = _transposed
batching.primitive_batchers[_retype] = _batched
