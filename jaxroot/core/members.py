"""The members of a batch. Outside `jit`, `vmap` holds their values, which the host can work on."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, Flag, PyTree, Scalar, xp
from jaxroot.core.control import Driver, frozen, is_traced, on_host, surely

T = TypeVar("T")


def in_turn(function: Callable[[PyTree], T], tree: PyTree) -> T:
    """`function(tree)`, by a Python loop over any `vmap` whose members are at hand."""
    members, place = _members(tree)
    if place is None or not members:
        return function(tree)
    found = [in_turn(function, member) for member in members]
    stacked = jax.tree.map(lambda *parts: xp.stack(on_host(parts)), *found)
    return _batched(jax.device_put(stacked), place)


def surely_all(test: Callable[[Scalar], Flag], values: Scalar) -> bool:
    """Whether all the `values` are known now to pass, in every member."""
    if members := _members(frozen(values))[0]:  # `custom_vmap` has no derivative in reverse
        return all(surely_all(test, member) for member in members)
    return surely(xp.all(test(values)))


def _members(tree: PyTree) -> tuple[list[PyTree], Array | None]:
    """Each member's `tree` in the innermost `vmap`, if there is one, and the member's place."""
    structure: PyTree
    leaves, structure = jax.tree.flatten(tree)
    traced = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}
    members: list[PyTree] = []
    if not traced or Driver.for_inputs() is Driver.TRACED:
        return members, None
    place = jax.custom_batching.custom_vmap(lambda _: np.int32(0))

    @place.def_vmap
    def collect(size: int, batched: PyTree, values: dict[int, Array]) -> tuple[Array, bool]:
        values = on_host(values)
        for k in range(size):
            own = {i: value[k] if batched[0][i] else value for i, value in values.items()}
            members.append(structure.unflatten(own.get(i, x) for i, x in enumerate(leaves)))
        return jax.device_put(np.arange(size, dtype=np.int32)), True

    return members, place(traced)


def _batched(stacked: T, place: Array) -> T:
    """`stacked[place]`, with no gather to compile."""

    @jax.custom_batching.custom_vmap
    def own(_: Array) -> T:
        return jax.tree.map(lambda parts: jnp.zeros(parts.shape[1:], parts.dtype), stacked)

    own.def_vmap(lambda *_: (stacked, jax.tree.map(lambda _: True, stacked)))
    return own(place)
