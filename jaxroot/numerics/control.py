"""Control flow that is Python's on concrete values and JAX's on traced ones.

Code written with these runs unchanged under `jit` and `vmap`, and over a stream that only Python
can read. Called eagerly, a branch that is not taken is never compiled.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

T = TypeVar("T")


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Whether this runs under `jit` or in a loop's body, where even constants are traced."""
    return is_traced(jax.device_put(0))


def on_host(tree: T) -> T:
    """Concrete arrays as NumPy's, on which small arithmetic compiles nothing."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def frozen(tree: T) -> T:
    """`lax.stop_gradient`, which leaves concrete values as they are."""
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def loop(go_on: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    while not is_traced(flag := go_on(state)):
        if not flag:
            return state
        state = body(state)
    return lax.while_loop(go_on, body, state)


def repeat(times: int, body: Callable[[Any, T], T], state: T) -> T:
    if is_traced(state):
        return lax.fori_loop(0, times, body, state)
    for count in range(times):
        state = body(count, state)
    return state


def when(flag: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `flag`, else `otherwise`. Not differentiable in reverse mode."""
    if not is_traced(flag):
        return compute() if flag else otherwise
    # Under vmap `lax.cond` always runs both sides; a loop runs only if some member needs it.
    _, result = lax.while_loop(
        lambda state: state[0], lambda _: (jnp.bool_(False), compute()), (flag, otherwise)
    )
    return result


def choose(flag: Any, yes: T, no: T) -> T:
    """`jnp.where` over two pytrees."""
    if not is_traced(flag):
        return yes if flag else no
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), yes, no)
