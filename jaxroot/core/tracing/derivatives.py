"""Making the derivatives of a traced function those that a root needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import primitives

from jaxroot.core.arrays import Array, PyTree

T = TypeVar("T")
Function = Callable[[Sequence[Array]], list[Array]]

_CUSTOM = "custom_jvp_call", "custom_vjp_call"


def inner_jaxprs(eqn: Any) -> list[Any]:
    """The bodies of a loop, a branch or a function with a custom derivative."""
    values = jax.tree.leaves(list(eqn.params.values()))
    return [getattr(value, "jaxpr", value) for value in values if _is_jaxpr(value)]


def without_stop_gradient(eqn: Any) -> Any:
    """The equation with every `stop_gradient` in it made a copy. A custom rule is left alone."""
    if eqn.primitive.name == "stop_gradient":
        return eqn.replace(primitive=primitives.copy_p)
    if eqn.primitive.name in _CUSTOM or not contains(eqn, "stop_gradient"):
        return eqn

    def unblock_gradients(value: PyTree) -> PyTree:
        if not _is_jaxpr(value):
            return tuple(map(unblock_gradients, value)) if type(value) is tuple else value
        jaxpr: Any = getattr(value, "jaxpr", value)
        new = jaxpr.replace(eqns=[without_stop_gradient(inner) for inner in jaxpr.eqns])
        return new if jaxpr is value else core.ClosedJaxpr(new, value.consts)

    return eqn.replace(
        params={name: unblock_gradients(value) for name, value in eqn.params.items()}
    )


def with_forward_mode(function: Function, values: Sequence[Array]) -> list[Array]:
    """`function(values)`, for one that has only a reverse rule. A is found in forward mode."""

    @jax.custom_jvp
    def forward(*values: Array) -> list[Array]:
        return function(values)

    @functools.partial(forward.defjvp, symbolic_zeros=True)
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        outputs = forward(*primals)
        moving = {i: x for i, x in _floats(primals).items() if i in moves_of(tangents)}
        slopes = jax.jacrev(lambda moved: _floats(function(_with(primals, moved))))(moving)

        def tangent(place: int, output: Array) -> Array:
            if place not in slopes:
                return jax.custom_derivatives.zero_from_primal(output)
            parts = (
                jnp.tensordot(x, tangents[i], moving[i].ndim) for i, x in slopes[place].items()
            )
            return sum(parts, jnp.zeros_like(output)).astype(output.dtype)

        return outputs, [tangent(*pair) for pair in enumerate(outputs)]

    return forward(*map(jnp.asarray, values))


def along_itself(function: Function, first: int, values: Sequence[Array]) -> PyTree:
    """The derivative of `function` in its float arguments from `first` on, along their values."""
    moving = {i: x for i, x in _floats(values).items() if i >= first}
    return jvp_along(lambda *values: _floats(function(values)), values, moving)[1]


def moves_of(tangents: PyTree) -> dict[int, Array]:
    """By their places, the leaves that are not known to be zero."""
    return {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if type(x) is not SymbolicZero}


def jvp_along(function: Callable[..., T], args: PyTree, moves: dict[int, Array]) -> tuple[T, T]:
    """`jax.jvp`, which is spared a tangent of zeros as large as the data."""
    leaves, tree = jax.tree.flatten(args)

    def moved(new: dict[int, Array]) -> T:
        return function(*jax.tree.unflatten(tree, _with(leaves, new)))

    return jax.jvp(moved, ({i: leaves[i] for i in moves},), (moves,))


def refuse_unsupported(jaxpr: Any) -> None:
    for eqn in jaxpr.eqns:
        if any(hasattr(var.aval, "inner_aval") for var in (*eqn.invars, *eqn.outvars)):
            raise TypeError(
                "The function uses a mutable array (jax.new_ref), whose writes would be lost when "
                "it is run in parts. Use `array.at[index].set(value)` instead."
            )
        if eqn.primitive.name in _CUSTOM:
            continue
        if eqn.primitive.name != "jit" and contains(eqn, "custom_vjp_call"):
            raise TypeError(
                f"The function has a custom_vjp, or an odeint, inside a {eqn.primitive.name}, "
                "where its Jacobian cannot be found. Move it out, or give it a custom_jvp instead."
            )
        for inner in inner_jaxprs(eqn):
            refuse_unsupported(inner)


def contains(eqn: Any, name: str) -> bool:
    return any(
        inner.primitive.name == name
        or (inner.primitive.name not in _CUSTOM and contains(inner, name))
        for jaxpr in inner_jaxprs(eqn)
        for inner in jaxpr.eqns
    )


def _is_jaxpr(value: object) -> bool:
    return isinstance(value, core.ClosedJaxpr | core.Jaxpr)


def _floats(values: Sequence[Array]) -> dict[int, Array]:
    return {i: x for i, x in enumerate(values) if jnp.issubdtype(x.dtype, jnp.floating)}


def _with(values: Sequence[Array], moved: dict[int, Array]) -> list[Array]:
    return [moved.get(i, value) for i, value in enumerate(values)]
