"""Linear solves and eigenvalues from products alone, for matrices too large to form.

`jax.scipy.sparse.linalg` traces its products, so it cannot take one that reads a stream.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, epsilon, or_one, ratio, xp
from jaxroot.core.control import loop, repeat

_MAX_STEPS = 2000
# A large matrix with eigenvalues of both signs is solved soon if few lie near zero, or else never.
_INDEFINITE_STEPS = 300


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    overlap: Array
    steps: Array


def solve(product: Callable[[Array], Array], target: Array, units: Array) -> tuple[Array, Array]:
    """Solve `product(x) = target` by BiCGSTAB, scaled by `units`. Also says if it converged."""
    first = units * target
    goal = epsilon(target) ** 0.65 * xp.linalg.norm(first)

    def scaled(vector: Array) -> Array:
        return units * product(units * vector)

    def step(state: _State) -> _State:
        image = scaled(state.direction)
        alpha = ratio(state.overlap, first @ image)
        half = state.residual - alpha * image
        half_image = scaled(half)
        omega = ratio(half_image @ half, half_image @ half_image)
        residual = half - omega * half_image
        overlap = first @ residual
        beta = ratio(overlap * alpha, state.overlap * omega)
        return _State(
            solution=state.solution + alpha * state.direction + omega * half,
            residual=residual,
            direction=residual + beta * (state.direction - omega * image),
            overlap=overlap,
            steps=state.steps + 1,
        )

    end = loop(
        lambda state: (xp.linalg.norm(state.residual) > goal) & (state.steps < _MAX_STEPS),
        step,
        _State(xp.zeros_like(first), first, first, first @ first, np.int32(0)),
    )
    return units * end.solution, xp.linalg.norm(end.residual) <= goal


def solve_symmetric(
    product: Callable[[Array], Array], target: Array, units: Array
) -> tuple[Array, Array]:
    """`solve` by conjugate residuals, for a symmetric matrix that need not be definite."""
    first = units * target
    goal = epsilon(target) ** 0.6 * xp.linalg.norm(first)

    def step(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        (state, along, most), image = carry, units * product(units * carry[0].residual)
        overlap = state.residual @ image
        beta = xp.where(state.steps > 0, ratio(overlap, state.overlap), 0)
        direction, along = state.residual + beta * state.direction, image + beta * along
        alpha = ratio(state.residual @ along, along @ along)
        moved = state.solution + alpha * direction, state.residual - alpha * along
        most = xp.where((beta < 0) & (target.size > _MAX_STEPS), _INDEFINITE_STEPS, most)
        return _State(*moved, direction, overlap, state.steps + 1), along, most

    zeros = xp.zeros_like(first)
    end, *_ = loop(
        lambda now: (xp.linalg.norm(now[0].residual) > goal) & (now[0].steps < now[2]),
        step,
        (_State(zeros, first, zeros, first @ first, np.int32(0)), zeros, np.int32(_MAX_STEPS)),
    )
    return units * end.solution, xp.linalg.norm(end.residual) <= goal


def conjugate_gradients(
    times: Callable[[Array], Array],
    target: Array,
    precondition: Callable[[Array], Array],
    is_met: Callable[[Array], Array],
    steps: int,
) -> tuple[Array, Array]:
    """Solve for each column by itself, until its residual `is_met`; and whether they all were.

    It stops early where the matrix is found not to be positive definite.
    """

    def step(state: _State) -> _State:
        going, guess = ~is_met(state.residual), precondition(state.residual)
        overlap = xp.sum(guess * state.residual, axis=0)
        direction = going * (guess + overlap / or_one(state.overlap) * state.direction)
        image = times(direction)
        curvature = xp.sum(direction * image, axis=0)
        length = (curvature > 0) * overlap / or_one(curvature)
        count = xp.where(xp.all(~going | (curvature > 0)), state.steps + 1, steps)
        moved = state.solution + length * direction, state.residual - length * image
        return _State(*moved, direction, overlap, count)

    zeros = xp.zeros_like(target)
    first = _State(zeros, target, zeros, zeros.sum(axis=0), np.int32(0))
    end = loop(lambda state: ~is_met(state.residual).all() & (state.steps < steps), step, first)
    return end.solution, is_met(end.residual).all()


def dominant(product: Callable[[Array], Array], start: Array, steps: int) -> Array:
    """The size of the largest eigenvalue, by the power method."""

    def power(_: Array, vector: Array) -> Array:
        return product(vector / or_one(xp.max(xp.abs(vector))))

    vector = repeat(steps - 1, power, start)
    vector = vector / or_one(xp.max(xp.abs(vector)))
    return xp.linalg.norm(product(vector)) / or_one(xp.linalg.norm(vector))
