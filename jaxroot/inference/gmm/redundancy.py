"""Moments that are combinations of earlier ones, and so add nothing."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import in_float64, insist, known, possibly, repeat, when
from jaxroot.core.floats import epsilon, or_one
from jaxroot.equations.equation import Means
from jaxroot.equations.parameters import listed
from jaxroot.inference.algebra import correlations
from jaxroot.inference.gmm.objective import Objective
from jaxroot.inference.gmm.weighting import moment_names
from jaxroot.inference.rows import Influence
from jaxroot.inference.variances import dependence


class Selection(NamedTuple):
    kept: Array
    remainders: Array  # each row takes from a moment its regression on those kept before it

    @classmethod
    def of(cls, means: Means, eps: float) -> "Selection":
        """A moment with no noise is kept if it has a slope of its own, since it constrains θ."""
        size, spread = len(means.value), or_one(xp.sqrt(xp.diagonal(means.scatter)))
        slopes = means.jacobian / spread[:, None]
        slopes = spread[:, None] * slopes / or_one(xp.linalg.norm(slopes, axis=0))
        gram, scale = correlations(means.scatter + slopes @ slopes.T)
        whole = cls(np.ones(size, bool), np.eye(size, dtype=gram.dtype))
        if size == slopes.shape[1]:
            return whole

        def eliminate(j: Array, state: tuple[Array, Selection]) -> tuple[Array, Selection]:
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
        S = means.n * dependence.of_rows(objective.source, rows)
        left = xp.diagonal(S) - S**2 @ (self.kept / or_one(xp.diagonal(S)))
        sizes = xp.sqrt(xp.diagonal(means.scatter)) + xp.abs(means.jacobian) @ abs(
            in_float64(theta)
        )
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
