"""The step μ and the matrix Q of the recursion θ ← θ + μ·Q·H."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, Scalar, xp
from jaxroot.core.checks import number
from jaxroot.core.control import is_traced, on_host
from jaxroot.core.preconditioner import Preconditioner, flat_Q
from jaxroot.core.pytrees import Layout
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.core.tracing.interpreter import interpreted
from jaxroot.methods.base import Method

Schedule: TypeAlias = Callable[[Array], Scalar]


@dataclass(frozen=True)
class Recursion(Method):
    """A method with a `step`, a number or a schedule, and a `Q`."""

    step: Scalar | Schedule | None = None
    Q: Preconditioner = None

    def __post_init__(self) -> None:
        if callable(self.step) or (step := number(self.step, "step")) is None:
            return
        if not 0 < abs(step) < np.inf:
            raise ValueError(f"`step` must be finite and not zero, but is {step}.")

    def bind(self, layout: Layout) -> Self:
        step = self.step
        if callable(step):
            step = _schedule(step)
        elif step is not None:
            step = xp.asarray(on_host(step), layout.dtype)
        return replace(self, step=step, Q=flat_Q(self.Q, layout))

    def step_at(self, count: Array, dtype: DType) -> Array:
        """μ for the update that follows `count` others."""
        step = (
            self.step(xp.asarray(count, jnp.result_type(int))) if callable(self.step) else self.step
        )
        return xp.asarray(step, dtype)

    @property
    def direction(self) -> int:
        """−1 if the steps are negative, which suits a QA whose eigenvalues lie to the right."""
        first = self.step_at(np.int32(0), float) or self.step_at(np.int32(1), float)  # of a warm-up
        return -1 if first < 0 else 1


def _schedule(step: Schedule) -> Traced:
    zero = np.zeros((), jnp.result_type(int))
    try:
        schedule = trace(step, zero)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "A `step` schedule is traced, so must use jax.numpy: jnp.where for `if`, jnp.maximum "
            "for `max`, and jnp.sqrt for math.sqrt or np.sqrt."
        ) from error
    if not is_traced(schedule):
        with jax.core.eval_context():
            first = interpreted(Traced.inline)(schedule, zero)
        if not np.all(np.isfinite(first)):
            raise ValueError(
                f"The `step` schedule gives {first} at t = 0. It counts the updates already made, "
                "and must be finite: write 0.1 / (t + 1) for 0.1 / t."
            )
    return schedule
