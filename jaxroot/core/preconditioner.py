"""The Q of the recursion θ ← θ + μ·Q·H: None, a number, a diagonal, a matrix or a function."""

import contextlib
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import is_traced, on_host
from jaxroot.core.krylov import dominant
from jaxroot.core.pytrees import Layout
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.core.tracing.programs import compiled

Preconditioner: TypeAlias = Any


def flat_Q(Q: Preconditioner, layout: Layout) -> Preconditioner:
    """Q for a flat θ. A user's function, and a diagonal, may have the structure of θ."""
    if Q is None or isinstance(Q, Traced):
        return Q
    d = layout.size
    if callable(Q):

        def flat(Q: Preconditioner, value: Array) -> Array:
            return layout.flatten_equations(Q(layout.unflatten(value)))

        return trace(jax.tree_util.Partial(flat, Q), jax.ShapeDtypeStruct((d,), layout.dtype))
    Q = _as_array(on_host(Q), layout)
    if Q.shape not in [(), (d,), (d, d)]:
        raise ValueError(f"Q must have shape {(d, d)}, or {(d,)} for a diagonal, not {Q.shape}.")
    if not is_traced(Q) and not _invertible(Q):
        raise ValueError("Q must be finite and invertible, or the recursion stops short of a root.")
    return Q


def times_Q(Q: Preconditioner, value: Array) -> Array:
    if Q is None:
        return value
    if callable(Q):
        return Q(value)
    return Q @ value if Q.ndim == 2 else Q * value


def slope_times(Q: Preconditioner, vectors: Array) -> Array:
    """Q on each row of `vectors`. G is zero at a root, so a function acts through its slope."""
    if callable(Q):
        return on_host(_slope_times(Q, vectors))
    return vectors @ Q.T if np.ndim(Q) == 2 else times_Q(Q, vectors)


def largest_eigenvalue(Q: Preconditioner, jacobian: Array, start: Array) -> Array:
    """The size of QA's, for a matrix or a diagonal A."""
    return dominant(lambda vector: times_Q(Q, times_Q(jacobian, vector)), start, 20)


@compiled
def _slope_times(Q: Traced, vectors: Array) -> Array:
    return jax.vmap(lambda vector: jax.jvp(Q, (0 * vector,), (vector,))[1])(vectors)


def _as_array(Q: PyTree, layout: Layout) -> Array:
    """In a diagonal with the structure of θ, one number may stand for a whole part."""
    places = layout.tree.unflatten(range(len(layout.shapes)))
    if not jax.tree_util.all_leaves([Q]) or Layout.of(Q, layout.dtype) == layout:
        with contextlib.suppress(TypeError, ValueError):  # a list may be the rows of a matrix
            parts = zip(jax.tree.leaves(jax.tree.broadcast(Q, places)), layout.shapes, strict=True)
            return layout.flatten([xp.broadcast_to(part, shape) for part, shape in parts])
    try:
        return xp.asarray(Q, layout.dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"A Q with the structure of θ is a diagonal: each part is a number or has θ's shape, "
            f"{layout.tree.unflatten(layout.shapes)}, but Q has {jax.tree.map(np.shape, Q)}. For "
            f"blocks, give a function of H, or one matrix of shape {(layout.size, layout.size)}."
        ) from error


def _invertible(Q: np.ndarray) -> bool:
    if not np.all(np.isfinite(Q)):
        return False
    if Q.ndim < 2:
        return bool(np.all(Q != 0))
    for axis in (0, 1):  # rank in any units
        largest = np.abs(Q).max(axis, keepdims=True)
        Q = Q / np.where(largest > 0, largest, 1)
    return bool(np.linalg.matrix_rank(Q, rtol=np.finfo(Q.dtype).eps) == len(Q))
