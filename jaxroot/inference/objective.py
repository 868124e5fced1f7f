"""The GMM objective ½·ḡᵀWḡ as a `Problem`, so that it is minimised and checked like any loss."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Means, Problem
from jaxroot.inference.root import measured
from jaxroot.numerics.arrays import xp
from jaxroot.numerics.control import on_host


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective(Problem):
    """`equation` gives a row's moments g, and a loss of zero that marks this as a minimisation."""

    whiten: Any = None  # R, with W = RᵀR
    mass: Any = None  # the total weight

    def measure(self, theta: Array, *parts: str) -> Means:
        """The means for H = −DᵀWg, where D = ∂ḡ/∂θ."""
        # On the host, one program for every request saves more in compiling than it wastes.
        extra = ("scatter",) if self.hosted or "scatter" in parts else ()
        moments = Problem.measure(self, theta, "value", "jacobian", *extra)
        whiten, mass = on_host((self.whiten, self.mass))
        value, slopes = whiten @ moments.value, whiten @ moments.jacobian
        jacobian = scatter = None
        if "jacobian" in parts:
            width = self.equation.rows_width * self.size
            bend = self.source.total(_curvature, self.equation, theta, value @ whiten, width=width)
            jacobian = -slopes.T @ slopes - on_host(bend) / mass
        if "scatter" in parts:
            scatter = slopes.T @ (whiten @ moments.scatter @ whiten.T) @ slopes
            scatter = scatter - 2 * xp.diag(xp.minimum(xp.diagonal(scatter), 0))  # by rounding
        return Means(moments.n, -value @ slopes, value @ value / 2, jacobian, scatter)


def measure_moments(objective: Objective, theta: Array) -> Means:
    """ḡ, D and the second moments of g."""
    return measured(objective, theta, "value", "jacobian", "scatter")


def _curvature(batch: Batch, equation: Equation, theta: Array, multiplier: Array) -> Array:
    return jax.jacfwd(jax.jacfwd(lambda at: multiplier @ equation.value(batch, at)))(theta)
