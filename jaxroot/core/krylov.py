"""Linear solves and eigenvalues from products alone, for matrices too large to form.

`jax.scipy.sparse.linalg` traces its products, so it cannot take one that reads a stream.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import loop, repeat
from jaxroot.core.floats import epsilon, or_one, ratio

_MAX_STEPS = 2000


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


def dominant(product: Callable[[Array], Array], start: Array, steps: int) -> Array:
    """The size of the largest eigenvalue, by the power method."""

    def power(_: Array, vector: Array) -> Array:
        return product(vector / or_one(xp.max(xp.abs(vector))))

    vector = repeat(steps - 1, power, start)
    vector = vector / or_one(xp.max(xp.abs(vector)))
    return xp.linalg.norm(product(vector)) / or_one(xp.linalg.norm(vector))
