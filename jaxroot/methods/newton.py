"""Newton's method, made to work from far away."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, epsilon, matvec, or_one, xp
from jaxroot.core.checks import refuse_wide
from jaxroot.core.control import select, when
from jaxroot.core.matrices import DiagonalJacobian, distance
from jaxroot.core.pytrees import Layout, settings
from jaxroot.methods.base import FullBatch, Method, Point, Review, View
from jaxroot.methods.search import Line

# The directions that are searched from one point, in this order, until one gives a step.
_NEWTON, _DAMPED, _OPPOSITE = range(3)


class NewtonState(NamedTuple):
    line: Line
    searching: Array
    attempt: Array
    damping: Array  # λ, or 0 until it is first needed


@settings
@dataclass(frozen=True)
class Newton(FullBatch):
    """θ ← θ − t·A⁻¹G, with t from a line search. Each step costs O(nd² + d³).

    Where A is singular, or a loss is not convex, the step is damped as Levenberg's is.

    >>> fit = jaxroot.solve(jnp.arctan, None, 2.0, jaxroot.Newton())
    >>> bool(abs(fit.theta) < 1e-12)
    True
    """

    max_steps: ClassVar[int] = 200
    patience: ClassVar[int] = 2
    always_refreshes: ClassVar[bool] = True

    def bind(self, layout: Layout) -> Method:
        refuse_wide(layout.size, layout.dtype, self.name, "LBFGS() and Anderson() need none.")
        return self

    def start(self, view: View) -> NewtonState:
        zeros = xp.zeros_like(view.point.theta)
        return NewtonState(Line.along(zeros, zeros), np.bool_(False), np.int32(_NEWTON), zeros[0])

    def propose(self, memory: NewtonState, view: View) -> tuple[NewtonState, Array]:
        aim = _aim_by_diagonal if isinstance(view.jacobian, DiagonalJacobian) else _aim
        memory = select(~memory.searching, lambda: aim(memory, view), memory)
        return memory, memory.line.trial(view.point)

    def review(self, memory: NewtonState, view: View, trial: Point) -> tuple[NewtonState, Review]:
        line, accept, failed = memory.line.judge(view.point, trial, _worse(memory, view, trial))
        # A search that has to cut its step down to θ's last digits is following rounding in G.
        move, size = xp.abs(trial.theta - view.point.theta), xp.abs(trial.theta)
        is_idle = accept & (line.step < 1) & xp.all(move <= epsilon(size) ** 0.75 * size)
        accept, failed = accept & ~is_idle, failed | is_idle
        was_damped = accept & (memory.attempt > _NEWTON)
        damping = xp.where(was_damped, memory.damping / (4 * line.step), memory.damping)
        attempt = xp.where(accept, _NEWTON, memory.attempt + failed)
        memory = NewtonState(line, ~accept & ~failed, attempt, damping)
        return memory, Review(accept, refresh=accept, stuck=attempt > _OPPOSITE)


def _aim(memory: NewtonState, view: View) -> NewtonState:
    jacobian, value = view.jacobian, view.point.value
    usable = jacobian.full_rank
    if view.point.loss is not None:
        usable = jacobian.definite & (jacobian.sign > 0)
    attempt = xp.maximum(memory.attempt, ~usable)

    step = jacobian.newton(value)
    natural = step / jacobian.units
    covector = xp.where(
        jacobian.definite, step, matvec(jacobian.inverse.T, natural / jacobian.units)
    )
    # On an exponential, Newton's steps are all the same length. Double them while they are.
    change = xp.linalg.norm(natural - memory.line.direction / jacobian.units)
    marching = (change < 0.2 * xp.linalg.norm(natural)) & (memory.line.step >= 1)
    first = xp.where(marching & (attempt == _NEWTON), 2 * memory.line.step, 1)

    step, covector, damping = when(
        (attempt > _NEWTON) & ~memory.searching,
        lambda: _damped(view, memory.damping),
        (step, covector, memory.damping),
    )
    step = xp.where(attempt == _OPPOSITE, -step, step)
    return NewtonState(Line.along(step, covector, first), np.bool_(True), attempt, damping)


def _damped(view: View, damping: Array) -> tuple[Array, Array, Array]:
    """(|A| + λΣ)⁻¹G, its covector, and λ. Σ gives the step its units where A is zero."""
    jacobian, meat = view.jacobian, view.meat
    basis = xp.diag(1 / or_one(meat.spread))
    basis = xp.where(jacobian.symmetric & ~meat.degenerate, meat.whitener, basis)
    matrix = xp.nan_to_num(basis @ jacobian.matrix @ basis.T, posinf=0, neginf=0)
    value = basis @ view.point.value

    largest = xp.max(xp.abs(matrix))
    first = xp.where(largest > 0, 0.01 * largest, or_one(xp.linalg.norm(value)))
    damping = xp.maximum(xp.where(damping > 0, damping, first), epsilon(value) ** 0.5 * largest)

    sign = jacobian.sign if view.point.loss is None else 1
    curvatures, axes = xp.linalg.eigh(matrix)
    downhill = sign * axes @ (value @ axes / (xp.abs(curvatures) + damping))
    # Without symmetry there is no downhill: push each equation's own slope away from zero.
    signs = xp.where(xp.diagonal(matrix) == 0, sign, -xp.sign(xp.diagonal(matrix)))
    shifted = xp.linalg.solve(damping * xp.diag(signs) - matrix, value)
    is_gradient = jacobian.symmetric | (view.point.loss is not None)
    step = xp.where(is_gradient, downhill, shifted) @ basis
    return step, xp.where(is_gradient, step, value @ basis), damping


def _aim_by_diagonal(memory: NewtonState, view: View) -> NewtonState:
    """Jacobi's step, for methods that fall back on this one when A is too large to form."""
    step = view.jacobian.newton(view.point.value)
    step = xp.where(memory.attempt == _OPPOSITE, -step, step)
    line = Line.along(step, view.jacobian.downhill(view.point.value))
    return memory._replace(line=line, searching=np.bool_(True))


def _worse(memory: NewtonState, view: View, trial: Point) -> Array:
    """Whether a Newton step has not brought the root closer, as A promised."""
    jacobian = view.jacobian
    if isinstance(jacobian, DiagonalJacobian):
        return np.bool_(False)
    farther = distance(jacobian, trial.value) > distance(jacobian, view.point.value)
    steeper = memory.line.remaining(view.point, trial) > 1
    return (memory.attempt == _NEWTON) & xp.where(jacobian.definite, steeper, farther)
