"""Levenberg and Marquardt's method, in Moré's form with a trust region."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.core.arrays import (
    Array,
    PyTree,
    all_finite,
    epsilon,
    or_one,
    solve_lower,
    solve_upper,
    xp,
)
from jaxroot.core.control import loop
from jaxroot.core.pytrees import settings
from jaxroot.methods.base import FullBatch, Point, Review, View

# The first step may change θ by this share of itself. A bolder one can send a rate off to where
# the curve no longer depends on it, and there is no way back from there.
_FIRST_RADIUS = 0.3


class LevenbergState(NamedTuple):
    scale: Array  # D: the most that the fit has responded to each parameter so far
    radius: Array  # bounds ‖D·step‖; 0 until the first step
    step: Array
    promised: Array  # the fall in the loss that the step should bring
    failures: Array


@settings
@dataclass(frozen=True)
class LevenbergMarquardt(FullBatch):
    """θ ← θ + (B + λD²)⁻¹G, for a problem with a loss whose Jacobian is −B = −JᵀJ."""

    max_steps: ClassVar[int] = 5000
    always_refreshes: ClassVar[bool] = True

    def start(self, view: View) -> LevenbergState:
        zeros = xp.zeros_like(view.point.theta)
        return LevenbergState(zeros, zeros[0], zeros, zeros[0], np.int32(0))

    def propose(self, memory: LevenbergState, view: View) -> tuple[LevenbergState, Array]:
        theta, value, loss = view.point
        curvature = -view.jacobian.matrix
        scale = xp.maximum(memory.scale, xp.sqrt(xp.abs(xp.diagonal(curvature))))
        first = xp.maximum(_FIRST_RADIUS * xp.linalg.norm(scale * theta), 1e-3 * xp.sqrt(loss))
        radius = xp.where(memory.radius > 0, memory.radius, first)
        step = _within(radius, curvature, value, scale)
        promised = step @ (value - curvature @ step / 2)
        return LevenbergState(scale, radius, step, promised, memory.failures), theta + step

    def review(
        self, memory: LevenbergState, view: View, trial: Point
    ) -> tuple[LevenbergState, Review]:
        origin = view.point
        assert origin.loss is not None
        gain = origin.loss - trial.loss
        # Near the minimum the loss has no digits left to show a gain, but its slopes do.
        by_slopes = memory.step @ (origin.value + trial.value) / 2
        gain = xp.where(xp.abs(gain) < epsilon(gain) ** 0.5 * origin.loss, by_slopes, gain)
        quality = xp.where(all_finite(trial.value), gain / memory.promised, -1)
        length = xp.linalg.norm(memory.scale * memory.step)
        kept = xp.where(quality > 0.75, xp.maximum(memory.radius, 2 * length), memory.radius)
        radius = xp.where(quality > 0.25, kept, xp.where(quality > 0, length / 2, length / 4))
        moved = xp.any(trial.theta != origin.theta)
        accept = (quality > 1e-4) & moved
        failures = xp.where(accept, 0, memory.failures + 1)
        memory = memory._replace(radius=radius, failures=failures)
        return memory, Review(accept, refresh=accept, stuck=~moved | (failures > 40))


def _within(radius: Array, curvature: Array, value: Array, scale: Array) -> Array:
    """The damped step with ‖D·step‖ ≤ about `radius`, by Hebden's iteration on λ."""
    ridge = 10 * len(value) * epsilon(value) * xp.diagonal(curvature)

    def attempt(state: PyTree) -> PyTree:
        count, damping, _, _ = state
        matrix = curvature + xp.diag(or_one(damping * scale**2 + ridge))
        units = 1 / xp.sqrt(xp.diagonal(matrix))
        factor = xp.linalg.cholesky(units[:, None] * matrix * units)
        step = units * solve_upper(factor.T, solve_lower(factor, units * value))
        length = xp.linalg.norm(scale * step)
        slope = solve_lower(factor, units * scale**2 * step / length)
        return count + 1, damping + (length / radius - 1) / (slope @ slope), step, length

    def too_long(state: PyTree) -> Array:
        return (state[0] < 12) & (state[3] > 1.1 * radius)

    return loop(too_long, attempt, (np.int32(0), 0 * radius, value, radius + np.inf))[2]
