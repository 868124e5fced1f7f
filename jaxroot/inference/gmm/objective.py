"""The GMM objective ½·ḡᵀWḡ as a `Problem`, so that it is minimised and checked like any loss."""

from dataclasses import dataclass

import jax

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import in_float64
from jaxroot.data.slab import Batch
from jaxroot.equations.equation import Equation, Means
from jaxroot.equations.problem import EVERYTHING, Problem


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective(Problem):
    """`equation` gives a row's moments g, and a loss of zero that marks this as a minimisation."""

    whiten: Array = None  # R, with W = RᵀR
    mass: Array = None  # the total weight

    def measure(self, theta: Array, *parts: str, once: bool = False) -> Means:
        """The means for H = −DᵀWg, where D = ∂ḡ/∂θ."""
        moments = Problem.measure(self, theta, "jacobian", *{"scatter"}.intersection(parts))
        value, slopes = self.whiten @ moments.value, self.whiten @ moments.jacobian
        jacobian = scatter = None
        if "jacobian" in parts:
            width, multiplier = self.equation.rows_width * self.size, value @ self.whiten
            bend = self.source.total(_curvature, self.equation, theta, multiplier, width=width)
            jacobian = -slopes.T @ slopes - bend / self.mass
        if moments.scatter is not None:
            scatter = slopes.T @ (self.whiten @ moments.scatter @ self.whiten.T) @ slopes
            scatter = scatter - 2 * xp.diag(xp.minimum(xp.diagonal(scatter), 0))  # by rounding
        return Means(moments.n, -value @ slopes, value @ value / 2, jacobian, scatter)


def measure_moments(objective: Objective, theta: Array) -> Means:
    """ḡ, D and the second moments of g."""
    return in_float64(Problem.measure(objective, theta, *EVERYTHING))


def _curvature(batch: Batch, equation: Equation, theta: Array, multiplier: Array) -> Array:
    return jax.jacfwd(jax.jacfwd(lambda at: multiplier @ equation.value(batch, at)))(theta)
