"""The direct solution of a linear equation."""

from dataclasses import dataclass
from typing import ClassVar

from jaxroot.core.arrays import Array, xp
from jaxroot.core.pytrees import settings
from jaxroot.methods.base import Point, Review, View
from jaxroot.methods.newton import Newton, NewtonState


@settings
@dataclass(frozen=True)
class NormalEquations(Newton):
    """θ = (XᵀX)⁻¹Xᵀy in O(d²n + d³), for least squares or any other H that is linear in θ.

    Forming XᵀX loses digits, which further O(nd) steps with the same factors win back. If it loses
    them all, `models.least_squares` is solved in an orthogonal basis instead.
    """

    max_steps: ClassVar[int] = 30
    always_refreshes: ClassVar[bool] = False

    def review(self, memory: NewtonState, view: View, trial: Point) -> tuple[NewtonState, Review]:
        slow: Array = xp.abs(memory.line.remaining(view.point, trial)) > 0.1
        memory, review = super().review(memory, view, trial)
        return memory, review._replace(refresh=review.accept & slow)
