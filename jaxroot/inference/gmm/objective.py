"""GMM's objective ½·ḡᵀWḡ, its weights W = RᵀR, and the moments that they leave out."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import (
    as_numbers,
    frozen,
    in_float64,
    insist,
    known,
    possibly,
    repeat,
    surely,
    when,
)
from jaxroot.core.floats import epsilon, or_one
from jaxroot.data.slab import Batch
from jaxroot.equations.equation import Equation, Means
from jaxroot.equations.parameters import listed
from jaxroot.equations.problem import EVERYTHING, Problem
from jaxroot.inference.algebra import correlations
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.influence import Influence


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective(Problem):
    """`equation` gives a row's moments g, and a loss of zero that marks this as a minimisation."""

    whiten: Array = None  # R, with W = RᵀR
    mass: Array = None  # the total weight

    def measure(self, theta: Array, *parts: str, once: bool = False) -> Means:
        """The means for H = −DᵀWg, where D = ∂ḡ/∂θ."""
        moments = Problem.measure(self, theta, "jacobian", *{"meat"}.intersection(parts))
        value, slopes = self.whiten @ moments.value, self.whiten @ moments.jacobian
        jacobian = meat = None
        if "jacobian" in parts:
            width, multiplier = self.equation.rows_width * self.size, value @ self.whiten
            bend = self.source.total(_curvature, self.equation, theta, multiplier, width=width)
            jacobian = -slopes.T @ slopes - bend / self.mass
        if moments.meat is not None:
            meat = slopes.T @ (self.whiten @ moments.meat @ self.whiten.T) @ slopes
            meat = meat - 2 * xp.diag(xp.minimum(xp.diagonal(meat), 0))  # by rounding
        return Means(moments.n, -value @ slopes, value @ value / 2, jacobian, meat)


def measure_moments(objective: Objective, theta: Array) -> Means:
    """ḡ, D and the second moments of g."""
    return in_float64(Problem.measure(objective, theta, *EVERYTHING))


def _curvature(batch: Batch, equation: Equation, theta: Array, multiplier: Array) -> Array:
    return jax.jacfwd(jax.jacfwd(lambda at: multiplier @ equation.value(batch, at)))(theta)


def given_weight(weight: Array, size: int) -> PyTree:
    """The root of the user's W. It may be singular, if what it keeps determines θ."""
    weight = as_numbers(weight).astype(float)
    if weight.shape != (size, size):
        raise ValueError(
            f"There are {size} moments, so `weight` must have shape {(size, size)}, not "
            f"{weight.shape}."
        )
    matrix, scale = correlations(weight)
    symmetric = xp.nan_to_num(matrix + matrix.T) / 2
    sizes, axes = xp.linalg.eigh(frozen(symmetric))
    valid = (xp.abs(matrix - matrix.T).max() < 1e-3) & (sizes[0] > -1e-6) & (sizes[-1] > 0)
    insist(
        valid, lambda: ValueError("`weight` must be finite, symmetric and positive semidefinite.")
    )
    # Eigenvectors have no derivative where eigenvalues repeat, so they only turn the axes. What is
    # left is then the identity on W's range, whose Cholesky factor carries the derivative.
    roots = xp.sqrt(xp.maximum(sizes, 0))
    inverse = axes / xp.where(sizes > 1e-12, roots, np.inf)
    rest = np.eye(size) + inverse.T @ (symmetric - frozen(symmetric)) @ inverse
    return xp.where(valid, xp.linalg.cholesky(rest).T @ (axes * roots).T * scale, np.nan)


def moment_names(size: int) -> list[str]:
    return [f"moment {i}" for i in range(size)]


def inverse_root(S: Array, kept: Array, eps: float) -> PyTree:
    """The root of S⁻¹ for the `kept` moments, from correlations so that units do not matter."""
    S = xp.where(kept & kept[:, None], S, np.eye(len(S), dtype=S.dtype))
    matrix, scale = correlations(S)
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(frozen(matrix)))
    flat = ~(sizes > 20 * eps * sizes[-1])
    if surely(flat.any()):
        names = moment_names(len(S))
        raise ValueError(
            "The moments' covariance is not positive definite, so gives no weight: see "
            f"{listed(names, np.sqrt(axes**2 @ flat))}. Drop moments that never vary. "
            "There must also be more rows, and more clusters, than moments."
        )
    root = xp.linalg.inv(xp.linalg.cholesky(matrix)) / scale * kept
    return xp.where(flat.any() | ~xp.isfinite(S).all(), np.nan, root)


class KeptMoments(NamedTuple):
    kept: Array
    remainders: Array  # each row takes from a moment its regression on those kept before it

    @classmethod
    def of(cls, means: Means, eps: float) -> "KeptMoments":
        """A moment with no noise is kept if it has a slope of its own, since it constrains θ."""
        size, spread = len(means.value), or_one(xp.sqrt(xp.diagonal(means.meat)))
        slopes = means.jacobian / spread[:, None]
        slopes = spread[:, None] * slopes / or_one(xp.linalg.norm(slopes, axis=0))
        gram, scale = correlations(means.meat + slopes @ slopes.T)
        whole = cls(np.ones(size, bool), np.eye(size, dtype=gram.dtype))
        if size == slopes.shape[1]:
            return whole

        def eliminate(j: Array, state: tuple[Array, KeptMoments]) -> tuple[Array, KeptMoments]:
            rest, (kept, mix) = state
            new, places = rest[j, j] > 20 * eps * xp.abs(mix[j]).sum() ** 2, np.arange(size)
            shares = xp.where(new & (places > j), rest[:, j] / rest[j, j], 0)[:, None]
            return rest - shares * rest[j], cls(kept & (new | (places != j)), mix - shares * mix[j])

        sizes = xp.linalg.eigvalsh(xp.nan_to_num(gram))
        flat = (sizes[0] <= 20 * eps * sizes[-1]) & xp.isfinite(gram).all()
        kept, mix = when(flat, lambda: repeat(size, eliminate, (gram, whole))[1], whole)
        return cls(kept, mix / scale)

    def confirm(self, objective: Objective, theta: Array, means: Means) -> Array:
        """Look at the rows, since Σ cannot tell an uncentred moment from a repeated one."""
        if not possibly(~self.kept.all()):
            return np.True_
        mix = self.remainders.astype(theta.dtype)
        rows = Influence(objective.equation, theta, mix, objective.mass)
        S = means.n * Dependence().variance(objective.source, rows, [])
        left = xp.diagonal(S) - S**2 @ (self.kept / or_one(xp.diagonal(S)))
        sizes = xp.sqrt(xp.diagonal(means.meat)) + xp.abs(means.jacobian) @ abs(in_float64(theta))
        nothing = left <= (8 * epsilon(theta) * xp.abs(mix) @ sizes) ** 2
        doubtful = ~self.kept & ~(nothing & (means.n > self.kept.sum()))
        return insist(
            ~doubtful.any(),
            lambda: ValueError(
                "The moments' covariance is not positive definite to this precision, though "
                f"{_listed(doubtful)} may hold something that the others do not. Centre the "
                "instruments, or use float64. There must also be more rows than moments."
            ),
        )

    def remarks(self) -> tuple[str, ...]:
        if known(self.kept) is None or self.kept.all():
            return ()
        return (f"Left out as a combination of earlier moments: {_listed(~self.kept)}.",)


def _listed(flags: Array) -> str:
    return listed(moment_names(len(flags)), 1.0 * flags)
