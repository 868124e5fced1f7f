"""The Jacobian of a simulator's mean, by central differences on the same random numbers."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array, DType, epsilon, irregular, or_one, xp
from jaxroot.core.tracing.graph import Graph
from jaxroot.data.slab import Batch
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Differenced(Equation):
    """An equation that is only ever evaluated, so it may count, round or call back to Python."""

    half_widths: Array

    form = None

    @property
    def differentiated(self) -> Graph:
        """Nothing, so no jump needs smoothing."""
        return self.function.graph.with_outputs([])

    def jacobian(self, batch: Batch, theta: Array, dtype: DType = None) -> Array:
        changes = jax.vmap(functools.partial(self._change, batch, theta))
        return changes(jnp.diag(self.half_widths)).T / self.half_widths

    def jacobian_diagonal(self, batch: Batch, theta: Array) -> Array:
        move = jnp.sign(irregular(theta)) * self.half_widths
        return jnp.full_like(theta, jnp.mean(self._change(batch, theta, move) / move))

    def _change(self, batch: Batch, theta: Array, move: Array) -> Array:
        return (self.value(batch, theta + move) - self.value(batch, theta - move)) / 2


def differenced(problem: Problem, theta: Array, half_widths: Array) -> Problem:
    """For use near `theta`, whose rounding sets the least of the `half_widths`."""
    half_widths = or_one(xp.maximum(half_widths, epsilon(theta) ** 0.5 * abs(theta)))
    given, half_widths = problem.equation, half_widths.astype(theta.dtype)
    return replace(
        problem, equation=Differenced(given.function, given.sparse, half_widths=half_widths)
    )
