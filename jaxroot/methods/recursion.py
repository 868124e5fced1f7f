"""The step μ and the matrix Q of the recursion θ ← θ + μ·Q·H."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.equations.graph import Traced, trace
from jaxroot.equations.parameters import Layout
from jaxroot.methods.base import Method, check_positive
from jaxroot.numerics.control import is_traced


@dataclass(frozen=True)
class Recursion(Method):
    """A method with a `step`, a number or a schedule, and a `Q`."""

    step: Any = None
    Q: Any = None

    def __post_init__(self) -> None:
        if not callable(self.step):
            check_positive(self.step, "step")

    def bind(self, layout: Layout) -> Method:
        step = self.step
        if callable(step):
            step = trace(step, jax.ShapeDtypeStruct((), jnp.result_type(int)))
        elif step is not None and not is_traced(step):
            step = np.asarray(step, layout.dtype)
        return replace(self, step=step, Q=flat_Q(self.Q, layout))

    def step_at(self, count: Array, dtype: Any) -> Array:
        """μ for the update that follows `count` others."""
        step = self.step(jnp.asarray(count, int)) if callable(self.step) else self.step
        return jnp.asarray(step, dtype)


def flat_Q(Q: Any, layout: Layout) -> Any:
    """Q for a flat θ: None, a number, a diagonal, a matrix or a traced function.

    A user's function, and a diagonal, may have the structure of θ.
    """
    if Q is None or isinstance(Q, Traced):
        return Q
    d = layout.size
    if callable(Q):

        def flat(Q: Any, value: Array) -> Array:
            return layout.flatten_equations(Q(layout.unflatten(value)))

        return trace(jax.tree_util.Partial(flat, Q), jax.ShapeDtypeStruct((d,), layout.dtype))
    if Layout.of(Q, layout.dtype) == layout:
        Q = layout.flatten(Q)
    Q = (jnp if is_traced(Q) else np).asarray(Q, layout.dtype)
    if Q.shape not in [(), (d,), (d, d)]:
        raise ValueError(f"Q must have shape {(d, d)}, or {(d,)} for a diagonal, not {Q.shape}.")
    if not is_traced(Q) and not _invertible(Q):
        raise ValueError("Q must be finite and invertible, or the recursion stops short of a root.")
    return Q


def times_Q(Q: Any, value: Array) -> Array:
    if Q is None:
        return value
    if callable(Q):
        return Q(value)
    return Q @ value if Q.ndim == 2 else Q * value


def _invertible(Q: np.ndarray) -> bool:
    if not np.all(np.isfinite(Q)):
        return False
    if Q.ndim < 2:
        return bool(np.all(Q != 0))
    for axis in (0, 1):  # rank in any units
        largest = np.abs(Q).max(axis, keepdims=True)
        Q = Q / np.where(largest > 0, largest, 1)
    return bool(np.linalg.matrix_rank(Q, rtol=np.finfo(Q.dtype).eps) == len(Q))
