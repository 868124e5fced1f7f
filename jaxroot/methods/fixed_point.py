"""The recursion θ ← θ + μ·Q·G on all the rows."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, all_finite, epsilon, irregular, or_one, xp
from jaxroot.core.control import when
from jaxroot.core.preconditioner import largest_eigenvalue, times_Q
from jaxroot.core.pytrees import Layout, settings
from jaxroot.methods.anderson import Anderson
from jaxroot.methods.base import FullBatch, Method, Point, Review, View
from jaxroot.methods.recursion import Recursion


class FixedPointState(NamedTuple):
    step: Array  # a tuned μ, or 0 before there is one
    least: Array  # the smallest ‖QG‖ so far


@settings
@dataclass(frozen=True)
class FixedPoint(Recursion, FullBatch):
    """θ ← θ + step·Q·G(θ), which is gradient descent if H comes from a loss.

    `step` is a number of either sign, or an optax schedule. `Q` is a matrix, a diagonal or a
    function, and by default the identity. With no `step` it is set from the largest eigenvalue of
    QA. With neither, Q = −A⁻¹, which is formed again only when progress slows.

    >>> path = jaxroot.iterate(lambda theta: -theta, None, 1.0, jaxroot.FixedPoint(0.5), 3)
    >>> print(path.theta)
    [0.5   0.25  0.125]
    """

    max_steps: ClassVar[int] = 100_000

    def bind(self, layout: Layout) -> Method:  # type: ignore[override]
        return Anderson(memory=0) if self.step is None and self.Q is None else super().bind(layout)

    def update(self, theta: Array, value: Array, count: Array) -> Array:
        return theta + self.step_at(count, theta.dtype) * times_Q(self.Q, value)

    def start(self, view: View) -> FixedPointState:
        zero = xp.zeros((), view.point.theta.dtype)
        return FixedPointState(zero, zero + np.inf)

    def propose(self, memory: FixedPointState, view: View) -> tuple[FixedPointState, Array]:
        theta, value, _ = view.point
        push = times_Q(self.Q, value)
        least = xp.minimum(memory.least, xp.linalg.norm(push))
        if self.step is not None:
            return FixedPointState(memory.step, least), self.update(theta, value, view.steps)

        def first_step() -> Array:
            return 1 / or_one(largest_eigenvalue(self.Q, view.jacobian.matrix, irregular(theta)))

        step = when(memory.step == 0, first_step, memory.step)
        return FixedPointState(step, least), theta + step * push

    def review(
        self, memory: FixedPointState, view: View, trial: Point
    ) -> tuple[FixedPointState, Review]:
        growth = xp.linalg.norm(times_Q(self.Q, trial.value)) / memory.least
        if self.step is not None:
            # A stable recursion can amplify errors for a while, but not until no digit is left.
            diverged = ~all_finite(trial.value) | (growth * epsilon(growth) > 1)
            return memory, Review(~diverged, diverged=diverged & (memory.least > 0))
        moved = (trial.value - view.point.value) * view.jacobian.units
        before = view.point.value * view.jacobian.units
        # A step that is too long sends G back past its opposite.
        accept = all_finite(trial.value) & (moved @ moved <= -1.9 * (moved @ before))
        accept |= xp.linalg.norm(moved) < 0.5 * xp.linalg.norm(before)
        step = xp.where(accept, memory.step, memory.step / 2)
        return memory._replace(step=step), Review(accept, diverged=accept & (growth > 1e6))
