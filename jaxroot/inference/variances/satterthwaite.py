"""Degrees of freedom for CR2 and CR3: Satterthwaite's, and Hotelling's for a joint test.

Cluster g has the influence ψ_g, and leaves ψ_g − M_g·Σψ in the residuals. For contrasts C, the
estimated variance is Σ t_g·t_gᵀ, where t_g = R_g(ψ_g − M_g·Σψ) and R_g = C(I − M_g)⁻ᵖ. If the ψ_g
are independent with the working covariances W_g, whose sum is W, then

    Cov(t_g, t_h) = δ_gh·R_g W_g R_gᵀ − U_g S_hᵀ − S_g U_hᵀ,

with S_g = R_g M_g and U_g = R_g W_g − S_g W/2. The degrees of freedom are those of the Wishart law
with the same mean and total variance (Pustejovsky and Tipton).
"""

import functools
from dataclasses import dataclass

import jax
import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import in_float64, surely
from jaxroot.core.floats import epsilon
from jaxroot.inference.algebra import correlations
from jaxroot.inference.hypotheses.distributions import upper_tail
from jaxroot.inference.hypotheses.laws import Law, Student
from jaxroot.inference.root import Root
from jaxroot.inference.variances import shares
from jaxroot.inference.variances.clusters import Grouping
from jaxroot.inference.variances.leverage import Adjustment


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Satterthwaite(Law):
    """Each array has the clusters on its first axis and the estimates on its second."""

    own: Array  # R W Rᵀ
    U: Array
    S: Array

    name = "t with Satterthwaite's degrees of freedom"

    @functools.cached_property
    def df(self) -> Array:
        each = (slice(i, i + 1) for i in range(self.own.shape[1]))
        return xp.stack(
            [Satterthwaite(self.own[:, i, i], self.U[:, i], self.S[:, i])._wishart() for i in each]
        )

    def of(self, matrix: Array) -> "Satterthwaite":
        own, U, S = in_float64((self.own, self.U, self.S))
        return Satterthwaite(matrix @ own @ matrix.T, matrix @ U, matrix @ S)

    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        return Student(self.df).pvalues(estimate, stderr)

    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        return Student(self.df).reach(level, stderr)

    def joint_pvalue(self, gap: Array, statistic: Array) -> Array:
        rank, eta = len(gap), self._wishart()
        df = eta - rank + 1
        if surely((df <= 0) & xp.isfinite(statistic)):
            raise ValueError(f"There are too few clusters to test {rank} restrictions at once.")
        return upper_tail(statistic * df / eta, rank, df)

    def _wishart(self) -> Array:
        mean, spread = correlations(self._within().sum(axis=0))
        white = self.of(xp.linalg.inv(xp.linalg.cholesky(mean)) / spread)
        within = white._within()
        left = xp.concatenate([white.U, white.S], axis=2)
        right = xp.concatenate([white.S, white.U], axis=2)
        # The sum over all pairs of clusters misses the δ term where g is h.
        variance = _over_pairs(left, right) + _spread(within) - _spread(white.own - within)
        return len(mean) * (len(mean) + 1) / variance

    def _within(self) -> Array:
        """Cov(t_g, t_g)."""
        cross = self.U @ self.S.mT
        return self.own - cross - cross.mT


class Tally:
    """Notes what the law for readout·θ needs of the adjustments, as they pass by."""

    def __init__(self, root: Root, readout: Array) -> None:
        self._root, self._readout = root, readout
        self._parts: list[tuple[Array, Array]] = []
        self._is_score = bool(root.jacobian.definite)

    def __call__(self, adjustment: Adjustment) -> Adjustment:
        self._is_score = self._is_score and _is_information(self._root, adjustment.slopes)
        R = self._readout @ adjustment.K
        self._parts.append((R, R @ adjustment.M))
        return adjustment

    def law(self, grouping: Grouping) -> Satterthwaite:
        """The working model has independent rows.

        Their variance is proportional to their information if H is like a score, and is otherwise
        estimated by HHᵀ.
        """
        root, count, inverse = self._root, grouping.size, self._root.jacobian.inverse
        R, S = (np.concatenate(part)[:count] for part in zip(*self._parts, strict=True))
        term, problem, sign = (
            (shares.information, root.smooth, root.jacobian.sign)
            if self._is_score
            else (shares.scatter, root.problem, 1)
        )
        given = problem.source, term, problem.equation, root.theta, grouping.codes, count
        RW, total, first = np.empty_like(R), 0, 0
        for sums in shares.by_cluster(*given):
            W = sign * inverse @ sums[: count - first] @ inverse.T
            span = slice(first, first := first + len(W))
            RW[span], total = R[span] @ W, total + W.sum(axis=0)
        return Satterthwaite(RW @ R.mT, RW - S @ total / 2, S)


def _is_information(root: Root, slopes: Array) -> bool:
    """Whether each cluster's part of A is symmetric and semidefinite, as A is."""
    units = root.jacobian.units
    parts = -root.jacobian.sign * slopes * units * units[:, None]
    slack = epsilon(root.theta) ** 0.5 * np.abs(parts).max()
    return np.abs(parts - parts.mT).max() <= slack and np.linalg.eigvalsh(parts).min() >= -slack


def _spread(P: Array) -> Array:
    """Σ tr(P²) + (tr P)² over a stack of matrices."""
    return xp.sum(P * P.mT) + xp.sum(xp.trace(P, axis1=-2, axis2=-1) ** 2)


def _over_pairs(left: Array, right: Array) -> Array:
    """The `_spread` of left_g·right_hᵀ over all g and h, by whichever product is the smaller."""
    count, rank, width = left.shape
    if count <= rank * width:
        products = left.reshape(-1, width) @ right.reshape(-1, width).T
        return _spread(products.reshape(count, rank, count, rank).transpose(0, 2, 1, 3))
    flat = (x.reshape(count, -1) for x in (left, right))
    first, second = ((x.T @ x).reshape(rank, width, rank, width) for x in flat)
    return xp.sum(first * (second + second.transpose(2, 1, 0, 3)))
