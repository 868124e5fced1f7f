"""Degrees of freedom for leverage-corrected errors: Satterthwaite's, and Hotelling's for a test.

Unit g has the influence ψ_g, and leaves ψ_g − M_g·Σψ in the residuals. For contrasts C, the
estimated variance is Σ t_g·t_gᵀ, where t_g = R_g(ψ_g − M_g·Σψ) and R_g = C(I − M_g)⁻ᵖ. If the ψ_g
are independent with the working covariances W_g, whose sum is W, then

    Cov(t_g, t_h) = δ_gh·R_g W_g R_gᵀ − U_g S_hᵀ − S_g U_hᵀ,

with S_g = R_g M_g and U_g = R_g W_g − S_g W/2. The degrees of freedom are those of the Wishart
distribution with the same mean and total variance (Pustejovsky and Tipton).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, pick, xp
from jaxroot.core.control import in_float64, insist, surely
from jaxroot.core.floats import or_one
from jaxroot.inference.algebra import correlations, matmul, times
from jaxroot.inference.leverage import Units
from jaxroot.inference.reference import JointTest, Reference, Student


class UnitTerms(NamedTuple):
    """Each array has the units on its first axis and the estimates on its second."""

    own: Array  # R W Rᵀ
    U: Array
    S: Array

    def of(self, matrix: Array) -> "UnitTerms":
        return UnitTerms(matrix @ self.own @ matrix.T, matrix @ self.U, matrix @ self.S)

    def each_df(self) -> Array:
        mean, variance = _moments(self.own.diagonal(axis1=1, axis2=2), self.U, self.S)
        return mean**2 / variance

    def joint_df(self) -> Array:
        mean, spread = correlations(self._within().sum(axis=0))
        white = self.of(xp.linalg.inv(xp.linalg.cholesky(mean)) / spread)
        within = white._within()
        left = xp.concatenate([white.U, white.S], axis=2)
        right = xp.concatenate([white.S, white.U], axis=2)
        # The sum over all pairs of units misses the δ term where g is h.
        variance = _over_pairs(left, right) + _spread(within) - _spread(white.own - within)
        return len(mean) * (len(mean) + 1) / variance

    def _within(self) -> Array:
        """Cov(t_g, t_g)."""
        cross = self.U @ self.S.mT
        return self.own - cross - cross.mT


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Satterthwaite(Reference):
    """With the `terms` of few clusters it is exact for any contrast. If not, two matrices bound it.

    A unit of leverage h has at most the share h of any contrast's variance, so the contrast c has
    at least cᵀWc / cᵀBc degrees of freedom, where B = Σ W_g·h/(1 − h). That is loose where
    many regressors share the leverage, and the least among c's parameters is then a better guide.
    """

    df: Array = None
    W: Array = None
    B: Array = None
    terms: UnitTerms | None = None

    name = "t with Satterthwaite's degrees of freedom"

    def of(self, matrix: Array) -> "Satterthwaite":
        W, B, terms = in_float64((self.W, self.B, self.terms))
        terms = terms and terms.of(matrix)
        df = terms.each_df() if terms else self.df_of(matrix)
        W, B = jax.tree.map(lambda x: matrix @ x @ matrix.T, (W, B))
        return Satterthwaite(df, W, B, terms)

    def df_of(self, matrix: Array) -> Array:
        least = Student(in_float64(self.df)).df_of(matrix)
        if self.W is None:
            return least
        top, bottom = (xp.sum(matrix @ x * matrix, axis=1) for x in in_float64((self.W, self.B)))
        is_mixed = (xp.sum(matrix != 0, axis=1) > 1) & (bottom > 0)
        return xp.maximum(least, xp.where(is_mixed, top / or_one(bottom), 0))

    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        return Student(self.df).pvalues(estimate, stderr)

    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        return Student(self.df).reach(level, stderr)

    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        if self.terms is None:
            return Student(self.df).joint_test(gap, statistic)
        rank, eta = len(gap), in_float64(self.terms).joint_df()
        df = eta - rank + 1
        message = f"There are too few clusters to test {rank} restrictions at once."
        insist(~((df <= 0) & xp.isfinite(statistic)), lambda: ValueError(message))
        return Student(df).joint_test(gap, statistic * df / eta)


class Tally:
    """What the degrees of freedom for readout·θ need of the units, as they pass by.

    The `most` units of largest leverage are kept. The others count as if their residuals were
    correlated only by having one sum.
    """

    def __init__(self, readout: Array, power: float, most: int) -> None:
        self._readout, self._power, self._most = readout, power, most
        self._kept: list[Array] = []
        self.count = 0
        self.M: Array = 0  # these are sums over the units
        self.W: Array = 0
        self._B: Array = 0
        self._squares: Array = 0

    def add(self, units: Units) -> None:
        copies, left = units.copies, units.left
        L, N = (times(x, self._readout.T) for x in (units.L, units.N))
        parts = xp.sum(L * N, axis=1)
        size = xp.sqrt(xp.abs(xp.sum(units.m * units.m.mT, axis=(1, 2))))  # bounds the eigenvalues
        odds = xp.minimum(size / xp.maximum(1 - size, 1e-3), 1)
        self.count += len(copies)
        self.M = self.M + _summed(units.L, units.R, copies)
        self.W = self.W + _summed(units.L, units.N, copies)
        self._B = self._B + _summed(L, N, copies * odds)
        self._squares = self._squares + copies / left @ parts**2

        top = xp.argsort(-size)[: self._most] if len(size) > self._most else np.arange(len(size))
        if self._kept and surely((size.max() <= 1.1 * self._kept[0].min()) & self._is_full):
            return
        units = jax.tree.map(lambda x: pick(x, top), units)
        T, other = (
            times(x, self._readout.T) for x in units.corrected(self._power, units.L, units.N)
        )
        own = T.mT @ other * units.left[:, None, None]
        new = [pick(size, top), units.copies, units.left, pick(parts, top)]
        new += [own, T.mT @ units.N, T.mT @ units.R]
        self._kept = [xp.concatenate(x) for x in zip(self._kept, new, strict=False)] or new
        if len(self._kept[0]) > self._most:
            top = xp.argsort(-self._kept[0])[: self._most]
            self._kept = [pick(x, top) for x in self._kept]

    @property
    def _is_full(self) -> bool:
        return len(self._kept[0]) == self._most

    def reference(self, rest: Array, rest_df: Array, room: int) -> Satterthwaite:
        """Units that were not added have the working covariance `rest`, with `rest_df`.

        The result keeps the terms if they are of all the units, and have `room`.
        """
        W, rest_own = (
            matmul(matmul(self._readout, x), self._readout.T) for x in (self.W + rest, rest)
        )
        mean, variance, terms = xp.diagonal(W), self._squares, None
        if self._kept:
            _, copies, left, parts, own, TN, S = self._kept
            terms = UnitTerms(own, TN - times(S, self.W + rest) / 2, S)
            given = own.diagonal(axis1=1, axis2=2), terms.U, S, copies, left
            exact, spread = _moments(*given)
            mean, variance = mean - copies @ parts + exact, variance - copies / left @ parts**2
        if self.count > self._most:
            variance = xp.maximum(variance, 0)
            variance = variance / (1 - xp.minimum(variance / or_one(mean**2), 0.5))
        variance = variance * (self.count > self._most) + (spread if self._kept else 0)
        variance = variance + xp.diagonal(rest_own) ** 2 / rest_df
        # A variance of zero has no noise to count by.
        df = xp.maximum(mean**2 / or_one(variance), 1)
        is_whole = terms and self.count <= self._most and sum(x.size for x in terms) <= room
        return Satterthwaite(df, W, self._B + rest_own / rest_df, terms if is_whole else None)


def _summed(left: Array, right: Array, weights: Array) -> Array:
    """Σ weight·leftᵀ·right over a stack."""
    weighted = left * weights[:, None, None]
    return matmul(weighted.reshape(-1, left.shape[2]).T, right.reshape(-1, right.shape[2]))


def _moments(own: Array, U: Array, S: Array, copies: Array = None, left: Array = 1) -> list[Array]:
    """The mean of each estimate's variance, and half its variance."""
    copies = xp.ones_like(own[:, 0]) if copies is None else copies
    cross = 2 * xp.sum(U * S, axis=2)
    U, S = (x.swapaxes(0, 1) * xp.sqrt(copies)[:, None] for x in (U, S))
    if len(own) <= U.shape[2]:
        products = U @ S.mT
        pairs = xp.sum((products + products.mT) ** 2, axis=(1, 2))
    else:
        mixed = U.mT @ S
        pairs = 2 * xp.sum((U.mT @ U) * (S.mT @ S) + mixed * mixed.mT, axis=(1, 2))
    within = own - cross
    return [copies @ within, copies / left @ within**2 - copies @ cross**2 + pairs]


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
