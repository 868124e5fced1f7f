"""The GMM objective ½·ḡᵀWḡ as a `Problem`, so that it is minimised and checked like any loss."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Means, Problem, precisely, staged


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective(Problem):
    """`equation` gives a row's moments g, and a loss of zero that marks this as a minimisation."""

    whiten: Any = None  # R, with W = RᵀR
    mass: Any = None  # the total weight

    def moments(self, theta: Array) -> Means:
        """ḡ, D = ∂ḡ/∂θ and the second moments of g."""
        return Problem.measure(self, theta, "value", "jacobian", "scatter")

    def measure(self, theta: Array, *parts: str) -> Means:
        wanted = ("value", "jacobian", *(("scatter",) if "scatter" in parts else ()))
        means, multiplier = _first_order(Problem.measure(self, theta, *wanted), self.whiten)
        if "jacobian" not in parts:
            return means._replace(jacobian=None)
        width = self.equation.rows_width * self.size
        bend = self.source.total(_curvature, self.equation, theta, multiplier, width=width)
        return means._replace(jacobian=means.jacobian - bend / self.mass)


@staged
def measure_moments(objective: Objective, theta: Array) -> Means:
    return objective.moments(theta)


@jax.jit
@precisely
def _first_order(moments: Means, whiten: Array) -> tuple[Means, Array]:
    """H = −DᵀWg with Gauss and Newton's Jacobian, and Wḡ."""
    value, slopes = whiten @ moments.value, whiten @ moments.jacobian
    scatter = None
    if moments.scatter is not None:
        scatter = slopes.T @ (whiten @ moments.scatter @ whiten.T) @ slopes
        scatter = jnp.fill_diagonal(scatter, jnp.abs(jnp.diagonal(scatter)), inplace=False)
    means = Means(moments.n, -value @ slopes, value @ value / 2, -slopes.T @ slopes, scatter)
    return means, value @ whiten


def _curvature(batch: Batch, equation: Equation, theta: Array, multiplier: Array) -> Array:
    return jax.jacfwd(jax.jacfwd(lambda at: multiplier @ equation.value(batch, at)))(theta)
