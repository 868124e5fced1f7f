"""Reference distributions: what a t or Wald statistic is compared with.

Satterthwaite's degrees of freedom are for leverage-corrected errors. Unit g has the influence ψ_g,
and leaves ψ_g − M_g·Σψ in the residuals. For contrasts C, the estimated variance is Σ t_g·t_gᵀ,
where t_g = R_g(ψ_g − M_g·Σψ) and R_g = C(I − M_g)⁻ᵖ. If the ψ_g are independent with the working
covariances W_g, whose sum is W, then

    Cov(t_g, t_h) = δ_gh·R_g W_g R_gᵀ − U_g S_hᵀ − S_g U_hᵀ,

with S_g = R_g M_g and U_g = R_g W_g − S_g W/2. The degrees of freedom are those of the Wishart
distribution with the same mean and total variance (Pustejovsky and Tipton).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree, Scalar, or_one, pick, xp
from jaxroot.core.checks import check_level
from jaxroot.core.control import in_float64, insist, largest, on_host
from jaxroot.core.devices import fused
from jaxroot.inference.algebra import correlations, matmul, times
from jaxroot.inference.leverage import Units

# Standard errors from the estimate, between which an interval's end is looked for.
_SEARCHED = np.concatenate([np.arange(0, 8, 0.125), np.geomspace(8, 1e8, 160)])

# The p values of a true value that is each of so many standard errors above the estimate.
Curve = Callable[[np.ndarray], np.ndarray]


class JointTest(NamedTuple):
    pvalue: Array
    f_statistic: Array | None = None  # these two, if the p value is from an F distribution
    f_df: Scalar | None = None


@dataclass(frozen=True)
class Student:
    """t and F, or with no `df` the normal and χ². Estimates may each have a `df` of their own."""

    df: Scalar | None = None

    @property
    def name(self) -> str:
        """For a table's title."""
        if self.df is None:
            return "normal"
        df = "each row's" if np.ndim(self.df) else f"{round(float(self.df), 1):,.12g}"
        return f"t with {df} degrees of freedom"

    def least_df(self) -> Scalar | None:
        """One number that is safe for every estimate."""
        return None if self.df is None else xp.nanmin(self.df)

    def df_of(self, matrix: Array) -> Scalar | None:
        """Degrees of freedom that are safe for each of many linear combinations."""
        if not np.ndim(df := in_float64(self.df)):
            return df
        return xp.min(xp.where(matrix != 0, df, xp.nanmax(df)), axis=1)

    def of(self, matrix: Array) -> "Student":
        """The distribution for these linear combinations of the estimates."""
        return Student(self.df_of(matrix))

    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        """For each being zero."""
        found = upper_tail((estimate / stderr) ** 2, 1, self.df)
        for i, curve in self.curves(stderr):
            found[i] = curve(-estimate[i : i + 1] / stderr[i])[0]
        return found

    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        """How far each interval goes below and above its estimate."""
        critical = critical_value(level, self.df)
        below, above = critical * stderr, critical * stderr
        for i, curve in self.curves(stderr):
            below[i], above[i] = (stderr[i] * _last_accepted(curve, x, level) for x in (-1, 1))
        return below, above

    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        """For the Wald `statistic` of a hypothesis that is `gap` below the estimates."""
        df = xp.min(self.df) if np.ndim(self.df) else self.df
        pvalue = upper_tail(statistic, len(gap), df)
        return JointTest(pvalue) if df is None else JointTest(pvalue, statistic / len(gap), df)

    def curves(self, stderr: Array) -> Iterable[tuple[int, Curve]]:
        """The estimates that have a test of their own. Their intervals hold what it accepts."""
        return ()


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
class Satterthwaite(Student):
    """With the `terms` of few clusters it is exact for any contrast. If not, two matrices bound it.

    A unit of leverage h has at most the share h of any contrast's variance, so the contrast c has
    at least cᵀWc / cᵀBc degrees of freedom, where B = Σ W_g·h/(1 − h). That is loose where
    many regressors share the leverage, and the least among c's parameters is then a better guide.
    """

    W: Array | None = None
    B: Array | None = None
    terms: UnitTerms | None = None
    basis: Array | None = None  # from the coordinates of those three to the estimates, if others

    name = "t with Satterthwaite's degrees of freedom"

    def of(self, matrix: Array) -> "Satterthwaite":
        basis, terms = self._through(matrix), in_float64(self.terms)
        return replace(
            self, df=terms.of(basis).each_df() if terms else self.df_of(matrix), basis=basis
        )

    def df_of(self, matrix: Array) -> Scalar | None:
        least, rows = super().df_of(matrix), self._through(matrix)
        if self.W is None:
            return least
        top, bottom = (xp.sum(rows @ x * rows, axis=1) for x in in_float64((self.W, self.B)))
        is_mixed = (xp.sum(matrix != 0, axis=1) > 1) & (bottom > 0)
        return xp.maximum(least, xp.where(is_mixed, top / or_one(bottom), 0))

    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        if (terms := in_float64(self.terms)) is None:
            return super().joint_test(gap, statistic)
        if self.basis is not None:
            # Only the span of the contrasts matters, and an orthogonal one keeps its digits.
            scale = correlations(xp.nan_to_num(terms.own.sum(axis=0)))[1]
            terms = terms.of(xp.linalg.qr((in_float64(self.basis) * scale).T)[0].T / scale)
        rank, eta = len(gap), terms.joint_df()
        df = eta - rank + 1
        message = f"There are too few clusters to test {rank} restrictions at once."
        insist(~((df <= 0) & xp.isfinite(statistic)), lambda: ValueError(message))
        return Student(df).joint_test(gap, statistic * df / eta)

    def _through(self, matrix: Array) -> Array:
        return matrix if self.basis is None else matrix @ in_float64(self.basis)


class _Kept(NamedTuple):
    """Some units of large leverage."""

    size: Array  # a bound on that
    copies: Array
    left: Array
    parts: Array  # in each result's working variance
    own: Array
    RW: Array
    S: Array


class Tally:
    """What the degrees of freedom for basis·readout·θ need of the units, as they pass by.

    The `most` units of largest leverage are kept. The others count as if their residuals were
    correlated only by having one sum.
    """

    def __init__(self, readout: Array, basis: Array | None, power: float, most: int) -> None:
        self._readout, self._basis, self._power, self._most = readout, basis, power, most
        self._results = readout if basis is None else basis @ readout
        self._kept: _Kept | None = None
        self.count = 0
        self.M = self._W = self._B = self._squares = np.float32(0)  # sums over the units

    def add(self, units: Units) -> None:
        units, kept = units._replace(places=np.zeros(0, int)), self._kept
        size, parts, sums = _tallied(units, self._results)
        M, W, B, squares = in_float64(sums)
        self.count, self.M, self._W = self.count + len(size), self.M + M, self._W + W
        self._B, self._squares = self._B + B, self._squares + squares

        floor = kept.size.min() if kept and len(kept.size) == self._most else -1
        if not len(top := largest(on_host(size), floor, self._most)):
            return
        *fields, size, parts = in_float64(_picked((*units[1:], size, parts), top))
        units = Units(top, *fields)
        L, N = (times(x, self._readout.T) for x in units.corrected(self._power, units.L, units.N))
        own = L.mT @ N * units.left[:, None, None]
        new = _Kept(size, units.copies, units.left, parts, own, L.mT @ units.N, L.mT @ units.R)
        if kept:
            new = _Kept(*map(xp.concatenate, zip(kept, new, strict=True)))
        if len(new.size) > self._most:
            top = largest(new.size, -1, self._most)
            new = _Kept(*(pick(x, top) for x in new))
        self._kept = new

    def reference(self, rest: Array, rest_df: Scalar, room: int) -> Satterthwaite:
        """Units that were not added have the working covariance `rest`, with `rest_df`.

        The result keeps the terms if they are of all the units, and have `room`.
        """
        W, results = self._W + rest, self._results
        mean, average = (xp.sum(matmul(results, x) * results, axis=1) for x in (W, rest))
        others, spread, terms = self._squares, np.float32(0), None
        if kept := self._kept:
            terms = UnitTerms(kept.own, kept.RW - times(kept.S, W) / 2, kept.S)
            own, U, S = terms if self._basis is None else terms.of(self._basis)
            exact, spread = _moments(own.diagonal(axis1=1, axis2=2), U, S, kept.copies, kept.left)
            mean = mean - kept.copies @ kept.parts + exact
            others = xp.maximum(others - kept.copies / kept.left @ kept.parts**2, 0)
        is_whole = self.count <= self._most
        others = 0 if is_whole else others / (1 - xp.minimum(others / or_one(mean**2), 0.5))
        # A variance of zero has no noise to count by.
        df = xp.maximum(mean**2 / or_one(others + spread + average**2 / rest_df), 1)
        readout, is_whole = self._readout, is_whole and sum(x.size for x in terms or ()) <= room
        W, B = (matmul(matmul(readout, x), readout.T) for x in (W, self._B + rest / rest_df))
        return Satterthwaite(df, W, B, terms if is_whole else None, self._basis)


@fused
def _tallied(units: Units, results: Array) -> tuple[Array, Array, list[Array]]:
    """A bound on each unit's leverage, its parts in the results' variances, and `Tally`'s sums."""
    copies = units.copies
    parts = xp.sum(times(units.L, results.T) * times(units.N, results.T), axis=1)
    size = xp.sqrt(xp.abs(xp.sum(units.m * units.m.mT, axis=(1, 2))))
    odds = xp.minimum(size / xp.maximum(1 - size, 1e-3), 1)
    pairs = (units.R, copies), (units.N, copies), (units.N, copies * odds)
    return size, parts, [*(_summed(units.L, *x) for x in pairs), copies / units.left @ parts**2]


@fused
def _picked(tree: PyTree, places: Array) -> PyTree:
    return jax.tree.map(lambda x: pick(x, places), tree)


def critical_value(level: Scalar, df: Scalar | None) -> Array:
    """The q with P(|T| ≤ q) = level."""
    check_level(level)
    tail, df = in_float64(((1 - level) / 2, df))
    return -xp.special.ndtri(tail) if df is None else -xp.special.stdtrit(df, tail)


def upper_tail(chi_square: Scalar, rank: Scalar, df: Scalar | None) -> Array:
    """The p value of a Wald statistic: from χ²(rank), or from F(rank, df) at statistic/rank."""
    chi_square, df = in_float64((chi_square, df))
    if df is None:
        return xp.special.gammaincc(rank / 2, chi_square / 2)
    return xp.special.betainc(df / 2, rank / 2, df / (df + chi_square))


def _last_accepted(curve: Curve, side: int, level: float) -> float:
    """How many standard errors the values that a test does not reject reach on one side."""

    def excess(sizes: Array) -> Array:
        return curve(side * np.atleast_1d(sizes)) - (1 - level + 1e-12)

    accepted = np.flatnonzero(np.concatenate([*map(excess, np.array_split(_SEARCHED, 7))]) > 0)
    if not len(accepted) or accepted[-1] == len(_SEARCHED) - 1:
        return np.inf if len(accepted) else 0.0
    return scipy.optimize.brentq(lambda b: excess(b)[0], *_SEARCHED[accepted[-1] :][:2], xtol=1e-9)


def _summed(left: Array, right: Array, weights: Array) -> Array:
    """Σ weight·leftᵀ·right over a stack."""
    weighted = left * weights[:, None, None]
    return matmul(weighted.reshape(-1, left.shape[2]).T, right.reshape(-1, right.shape[2]))


def _moments(
    own: Array, U: Array, S: Array, copies: Array | None = None, left: Scalar = 1
) -> list[Array]:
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
