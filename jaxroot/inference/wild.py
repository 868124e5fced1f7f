"""The wild cluster bootstrap by scores, with each hypothesis imposed in turn.

One Newton step from θ gives the fit on which Cθ is lower by λ. There cluster g has the influence
ψ_g + M_g·bλ, with b = BCᵀ(CBCᵀ)⁻¹. A draw multiplies each by a random v_g, takes their sum δ as its
estimate's error, and studentises with what is left of each once M_g·δ is taken away. For least
squares no step is approximate, and this is the restricted wild cluster bootstrap. Absorbed effects
that cross the clusters count as more entries of θ, since each draw fits them again.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.control import in_float64
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.leverage import Leverage
from jaxroot.inference.reference import Curve, JointTest, Student
from jaxroot.inference.remarks import Remarks, warning
from jaxroot.inference.root import Root

WEIGHTS = {
    "rademacher": np.array([1.0, -1.0]),
    "webb": np.outer(np.sqrt([1, 0.5, 1.5]), [1, -1]).ravel(),
}
_HELD = 2**22  # numbers for the draws that are worked on at once
_KEPT = 2**25  # numbers in an array that a result keeps
_FEW = 12  # clusters, for weights of ±1
_TIED = 1 - 1e-9  # draws whose weights are all alike repeat the sample's statistic


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Wild(Student):
    influences: Array  # ψ
    shares: Array  # M
    metric: Array  # B
    readout: Array  # C
    weights: Array  # a row for each draw. The first is all ones, and so is the sample itself.

    name = "bootstrap-t"

    @classmethod
    def drawn(
        cls,
        root: Root,
        leverage: Leverage,
        way: Grouping,
        choices: Array,
        draws: int,
        generator: np.random.Generator,
    ) -> "Wild":
        """With few clusters, every draw is made once."""
        size = len(leverage.units)
        if way.size * (each := max(size**2, draws)) > _KEPT:
            raise ValueError(
                f"The wild bootstrap keeps arrays of {each:,} numbers for each of {way.size:,} "
                f'clusters, and the limit is {_KEPT:,} in all. With so many, correction="auto" is '
                "as good."
            )
        M, sums = np.empty((way.size, size, size)), np.empty((way.size, size))
        for units in leverage.of_units(way):
            M[units.places], sums[units.places] = units.L.mT @ units.R, units.influence
        used = M.any(axis=(1, 2)) | sums.any(axis=1)  # not those whose rows all have weight 0
        M, sums = M[used], sums[used]
        if len(M) * np.log(len(choices)) <= np.log(draws) + 1e-9:
            v = np.array([*itertools.product(choices, repeat=len(M))])
        else:
            v = np.vstack([np.ones(len(M)), generator.choice(choices, (draws - 1, len(M)))])
        sums, df = sums - M @ sums.sum(axis=0), np.float64(len(M) - 1)
        C, B = leverage.widened(root.readout()), np.pad(root.metric, (0, size - root.theta.size))
        return cls(df, influences=sums, shares=M, metric=B, readout=C, weights=v)

    def least_df(self) -> Array:
        raise ValueError('The wild bootstrap has no `band`. correction="auto" in `sandwich` does.')

    def remarks(self) -> Remarks:
        if len(self.influences) >= _FEW or np.any(np.abs(self.weights) != 1):
            return Remarks()
        return warning(
            f"with {len(self.influences)} clusters these weights allow few draws, "
            'so p values are coarse and intervals may be infinite. Use wild="webb".'
        )

    def of(self, matrix: Array) -> "Wild":
        return replace(self, readout=matrix @ self.readout)

    def curves(self, stderr: Array) -> Iterator[tuple[int, Curve]]:
        self = in_float64(self)
        for i in np.flatnonzero(stderr > 0).tolist():
            readout = self.readout[i : i + 1]
            parts = self.influences, -stderr[i] * self._pull(readout)[:, :, 0]
            errors, left = zip(*(self._draw(self.weights, x, readout) for x in parts), strict=True)
            both = np.concatenate(left, axis=2)
            yield i, functools.partial(_pvalues, np.hstack(errors), both.mT @ both)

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


def _pvalues(errors: Array, variances: Array, sizes: Array) -> Array:
    """As functions of λ, the draws' t statistics are lines over the roots of quadratics."""
    at = sizes[:, None] ** np.array([0, 1, 1, 2])
    return _rank((at[:, :2] @ errors.T) ** 2 / np.abs(at @ variances.reshape(-1, 4).T))


def _rank(statistics: Array) -> Array:
    """The share of the draws that are at least as extreme as the first."""
    return np.mean(~(statistics < _TIED * statistics[..., :1]), axis=-1)
