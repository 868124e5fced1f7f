"""Anderson acceleration of θ ← θ − A⁻¹G, with one A kept for many steps."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, epsilon, or_one, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import select
from jaxroot.core.matrices import DiagonalJacobian, distance
from jaxroot.core.pytrees import settings, static
from jaxroot.methods import newton
from jaxroot.methods.base import FullBatch, Point, Review, View
from jaxroot.methods.search import loss_noise


class AndersonState(NamedTuple):
    moves: Array  # recent changes of θ; unused rows are zero
    changes: Array  # the changes of G that they caused
    rescue: newton.NewtonState
    rescuing: Array


@settings
@dataclass(frozen=True)
class Anderson(FullBatch):
    """Mixes the last `memory` steps so as to cancel the residual. A step costs one O(nd) pass.

    When a step does not help, it forms A again and takes one of Newton's. On wide problems the
    diagonal of A stands in for A.
    """

    memory: int = static(8)

    patience: ClassVar[int] = 3

    def __post_init__(self) -> None:
        check_count(self.memory, "memory", least=0)

    def start(self, view: View) -> AndersonState:
        zeros = xp.zeros_like(view.point.theta, shape=(self.memory, view.point.theta.size))
        return AndersonState(zeros, zeros, newton.Newton().start(view), np.bool_(_is_wide(view)))

    def propose(self, memory: AndersonState, view: View) -> tuple[AndersonState, Array]:
        rescuing = memory.rescuing | ~_trusted(view)
        rescue, safe = select(
            rescuing,
            lambda: newton.Newton().propose(memory.rescue, view),
            (memory.rescue, view.point.theta),
        )
        # A diagonal gives a direction but no length: keep the length that was last searched for.
        length = memory.rescue.line.step if _is_wide(view) else 1.0
        trial = select(
            ~rescuing, lambda: view.point.theta + _extrapolate(memory, view, length), safe
        )
        return memory._replace(rescue=rescue, rescuing=rescuing), trial

    def review(
        self, memory: AndersonState, view: View, trial: Point
    ) -> tuple[AndersonState, Review]:
        point = view.point
        rate = distance(view.jacobian, trial.value) / distance(view.jacobian, point.value)
        # With only a diagonal, progress is neither fast nor steady.
        helped, slow = (rate < 3, False) if _is_wide(view) else (rate < 1, rate > 0.6)
        if not _is_wide(view):
            helped &= _descends(view, trial)
        rescue, review = select(
            memory.rescuing,
            lambda: newton.Newton().review(memory.rescue, view, trial),
            (memory.rescue, Review(helped, ~helped | slow, np.False_, np.False_)),
        )

        def remember(past: Array, new: Array) -> Array:
            kept = xp.where(review.refresh, 0, past)
            return xp.concatenate([xp.where(review.accept, new, 0)[None], kept])[:-1]

        return AndersonState(
            remember(memory.moves, trial.theta - point.theta),
            remember(memory.changes, trial.value - point.value),
            rescue,
            rescuing=xp.logical_not(review.accept),
        ), review


def _extrapolate(memory: AndersonState, view: View, length: Array | float) -> Array:
    """Move to the mix of recent points with the least residual, and take a plain step from it."""
    jacobian, value = view.jacobian, view.point.value
    if not len(memory.moves):
        return length * jacobian.newton(value)
    effects = jacobian.newton(memory.changes) / jacobian.units
    sizes = or_one(xp.linalg.norm(effects, axis=1))
    effects = effects / sizes[:, None]
    ridge = epsilon(value) ** 0.7 * xp.eye(len(sizes), dtype=value.dtype)
    target = effects @ (jacobian.newton(value) / jacobian.units)
    mix = xp.linalg.solve(effects @ effects.T + ridge, target) / sizes
    return length * jacobian.newton(value - mix @ memory.changes) - mix @ memory.moves


def _descends(view: View, trial: Point) -> Array:
    """Where G is a gradient, a smaller G is not enough: far up a gentle slope it is small too."""
    point = view.point
    if point.loss is not None:
        return trial.loss <= point.loss + loss_noise(point.loss)
    move = view.jacobian.sign * (trial.theta - point.theta)
    return ~view.jacobian.definite | (2 * move @ trial.value > -xp.abs(move @ point.value))


def _is_wide(view: View) -> bool:
    return isinstance(view.jacobian, DiagonalJacobian)


def _trusted(view: View) -> Array:
    if view.point.loss is None or _is_wide(view):
        return view.jacobian.full_rank
    return view.jacobian.definite & (view.jacobian.sign > 0)
