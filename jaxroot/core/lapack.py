"""`jax.numpy.linalg`, made safe under `vmap` on a CPU, and quicker to compile.

There each batched LAPACK call waits for other threads of a small pool, so two calls at once can
wait for ever. Calls on one matrix at a time use no other thread, and are hardly slower.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from jaxroot.core import elimination

SMALL = 16  # rows, up to which plain elimination is the quicker

norm = jnp.linalg.norm


def __getattr__(name: str) -> Callable[..., Any]:
    function = getattr(jnp.linalg, name)

    def call(*arrays: Any, **options: Any) -> Any:
        return _differentiable(functools.partial(function, **options))(*arrays)

    return call if callable(function) else function


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    call = jax.custom_batching.custom_vmap(lambda *arrays: function(*arrays))

    @call.def_vmap
    def batched(size: int, varies: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        pairs = zip(arrays, varies, strict=True)
        stacks = [x if flag else jnp.broadcast_to(x, (size, *x.shape)) for x, flag in pairs]
        found = _mapped(function)(*stacks)
        return found, jax.tree.map(lambda _: True, found)

    return call


def _mapped(function: Callable[..., Any]) -> Callable[..., Any]:
    def in_turn(*stacks: jax.Array) -> Any:
        return lax.map(lambda arrays: _one_at_a_time(function)(*arrays), stacks)

    return functools.partial(lax.platform_dependent, cpu=in_turn, default=jax.vmap(function))


def _differentiable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A rule for `vmap` has no derivative in reverse mode, so that comes from `function` itself."""
    call = jax.custom_jvp(_one_at_a_time(function))
    call.defjvp(lambda primals, tangents: (call(*primals), jax.jvp(function, primals, tangents)[1]))
    return lambda *arrays: call(*map(jnp.asarray, arrays))


@jax.custom_jvp
def inv(matrix: jax.Array) -> jax.Array:
    invert = elimination.inverse if matrix.shape[-1] <= SMALL else _one_at_a_time(jnp.linalg.inv)
    return invert(jnp.asarray(matrix, jnp.result_type(matrix, 1.0)))


@inv.defjvp
def _inv_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse = inv(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


def solve(matrix: jax.Array, target: jax.Array) -> jax.Array:
    if matrix.shape[-1] <= SMALL:
        return inv(matrix) @ target
    return _differentiable(jnp.linalg.solve)(matrix, target)


def cholesky(matrix: jax.Array) -> jax.Array:
    if matrix.shape[-1] <= SMALL:
        return elimination.cholesky(matrix)
    return _differentiable(jnp.linalg.cholesky)(matrix)


def solve_lower(factor: jax.Array, target: jax.Array) -> jax.Array:
    if len(factor) <= SMALL:
        columns = target.reshape(len(factor), -1)
        return elimination.solve_lower(factor, columns).reshape(target.shape)
    solve = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)
    return _differentiable(solve)(factor, target)
