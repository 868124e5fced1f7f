"""The wild cluster bootstrap by scores, with each hypothesis imposed in turn.

One Newton step from θ gives the fit on which Cθ is lower by λ. There cluster g has the influence
ψ_g + M_g·bλ, with b = BCᵀ(CBCᵀ)⁻¹. A draw multiplies each by a random v_g, takes their sum δ as its
estimate's error, and studentises with what is left of each once M_g·δ is taken away. For least
squares no step is approximate, and this is the restricted wild cluster bootstrap.
"""

import itertools
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.checks import check_level
from jaxroot.core.control import in_float64
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.leverage import Leverage
from jaxroot.inference.reference import JointTest, Reference
from jaxroot.inference.root import Root

WEIGHTS = {
    "rademacher": np.array([1.0, -1.0]),
    "webb": np.outer(np.sqrt([1, 0.5, 1.5]), [1, -1]).ravel(),
}
_HELD = 2**22  # numbers for the draws that are worked on at once
_KEPT = 2**25  # numbers in an array that a result keeps
_FEW = 12  # clusters, for weights of ±1
_TIED = 1 - 1e-9  # draws whose weights are all alike repeat the sample's statistic
_SEARCHED = np.append(0, np.geomspace(0.5, 1e4, 45))  # for an interval's end, in standard errors


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Wild(Reference):
    influences: Array  # ψ
    shares: Array  # M
    metric: Array  # B
    readout: Array  # C
    weights: Array  # a row for each draw. The first is all ones, and so is the sample itself.

    name = "bootstrap-t"

    @property
    def df(self) -> Array:
        return np.float64(len(self.influences) - 1)

    def least_df(self) -> Array:
        raise ValueError('The wild bootstrap has no `band`. correction="auto" in `sandwich` does.')

    def remarks(self) -> tuple[str, ...]:
        if len(self.influences) >= _FEW or np.any(np.abs(self.weights) != 1):
            return ()
        return (
            f"Warning: with {len(self.influences)} clusters these weights allow few draws, "
            'so p values are coarse and intervals may be infinite. Use wild="webb".',
        )

    def of(self, matrix: Array) -> "Wild":
        return replace(self, readout=matrix @ self.readout)

    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        found = np.full(len(estimate), np.nan)
        for i in np.flatnonzero(stderr > 0).tolist():
            found[i] = self._curve(i).pvalue(estimate[i])
        return found

    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        check_level(level)
        found = np.stack([stderr, stderr])
        for i in np.flatnonzero(stderr > 0).tolist():
            curve = self._curve(i)
            found[:, i] *= [curve.last_accepted(sign * stderr[i], level) for sign in (1, -1)]
        return found[0], found[1]

    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        if not np.isfinite(statistic):
            return JointTest(np.nan)
        self = in_float64(self)
        size = np.sqrt(np.diagonal(self.readout @ self.metric @ self.readout.T))
        readout, found = self.readout / size[:, None], []
        scores = self.influences + self._pull(readout) @ (gap / size)
        for weights in np.array_split(self.weights, 1 + self.weights.size * len(gap) // _HELD):
            errors, left = self._draw(weights, scores, readout)
            inverses = np.linalg.pinv(left.mT @ left, hermitian=True)
            found.append(np.einsum("bi,bij,bj->b", errors, inverses, errors))
        return JointTest(_rank(np.concatenate(found)))

    def _pull(self, readout: Array) -> Array:
        """M_g·b for each cluster."""
        towards = readout @ self.metric
        return self.shares @ np.linalg.solve(towards @ readout.T, towards).T

    def _draw(self, weights: Array, scores: Array, readout: Array) -> tuple[Array, Array]:
        """Each draw's Cδ, and each cluster's part in its variance. Both are linear in `scores`."""
        errors = weights @ scores
        fitted = np.tensordot(errors, readout @ self.shares, (1, 2))
        return errors @ readout.T, weights[:, :, None] * (scores @ readout.T) - fitted

    def _curve(self, place: int) -> "_Curve":
        self = in_float64(self)
        readout = self.readout[place : place + 1]
        parts = self.influences, self._pull(readout)[:, :, 0]
        errors, left = zip(*(self._draw(self.weights, x, readout) for x in parts), strict=True)
        both = np.concatenate(left, axis=2)
        return _Curve(np.concatenate(errors, axis=1), both.mT @ both)


@dataclass(frozen=True)
class _Curve:
    """One estimate's t statistics as functions of λ: a line over the root of a quadratic."""

    errors: Array
    variances: Array

    def pvalue(self, gap: float) -> float:
        at = np.array([1, gap])
        variances = self.variances.reshape(-1, 4) @ np.outer(at, at).ravel()
        return _rank((self.errors @ at) ** 2 / np.abs(variances))

    def last_accepted(self, unit: float, level: float) -> float:
        """The largest λ/unit that is not rejected."""

        def is_accepted(size: float) -> bool:
            return size == 0 or self.pvalue(size * unit) > 1 - level + 1e-12

        last = max(i for i, size in enumerate(_SEARCHED) if is_accepted(size))
        if last == len(_SEARCHED) - 1:
            return np.inf
        low, high = _SEARCHED[last : last + 2]
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (middle, high) if is_accepted(middle) else (low, middle)
        return low


def wild_reference(
    root: Root,
    leverage: Leverage,
    grouping: Grouping,
    sums: Array,
    choices: Array,
    draws: int,
    generator: np.random.Generator,
) -> Wild:
    """`sums` holds each cluster's influence. With few clusters, every draw is made once."""
    count, jacobian, size = grouping.size, root.jacobian, root.theta.size
    if count * (each := max(size**2, draws)) > _KEPT:
        raise ValueError(
            f"The wild bootstrap keeps arrays of {each:,} numbers for each of {count:,} clusters, "
            f'and the limit is {_KEPT:,} in all. With so many, correction="auto" is as good.'
        )
    M = np.empty((count, size, size))
    for units in leverage.of_units(grouping):
        M[units.places] = units.L.mT @ units.R
    used = M.any(axis=(1, 2)) | sums.any(axis=1)  # not those whose rows all have weight 0
    M, sums = M[used], sums[used]
    if len(M) * np.log(len(choices)) <= np.log(draws) + 1e-9:
        weights = np.array([*itertools.product(choices, repeat=len(M))])
    else:
        weights = np.vstack([np.ones(len(M)), generator.choice(choices, (draws - 1, len(M)))])
    # A minimiser moves along A⁻¹ to meet a restriction. For another H, V gives the nearest θ.
    metric = -jacobian.sign * jacobian.inverse if jacobian.definite else root.check.cov
    readout = np.eye(size) if root.basis is None else root.basis
    return Wild(sums - M @ sums.sum(axis=0), M, metric, readout, weights)


def _rank(statistics: Array) -> float:
    """The share of the draws that are at least as extreme as the first."""
    return float(np.mean(~(statistics < _TIED * statistics[0])))
