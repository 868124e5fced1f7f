"""Leverage for any H: a unit's influence ψ becomes (I − M)⁻ᵖψ, with p = ½ or 1.

M = A⁻¹Ω·w/Σw is the part of the Jacobian that a row or a cluster supplies. With p = 1 the result is
one Newton step towards the fit without it. In a GLM, ψ is an eigenvector of M and its eigenvalue is
the usual leverage. As M = LᵀR has a low rank, all is found from the small matrix m = RLᵀ.

If M has an eigenvalue of 1, the unit's noise moves θ along the eigenvector and leaves no residual,
so every sandwich and bootstrap misses it. An exact fit or an equation with no noise leaves no
residual either, but all the rows share its leverage.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import (
    Array,
    Flag,
    PyTree,
    Scalar,
    all_finite,
    epsilon,
    irregular,
    or_one,
    pick,
    solve_upper,
    sum_by,
    xp,
)
from jaxroot.core.control import choose, frozen, largest, on_host, repeat, when
from jaxroot.core.devices import fused, offloaded
from jaxroot.core.matrices import Jacobian
from jaxroot.data.slab import Batch
from jaxroot.equations.equation import Means
from jaxroot.equations.names import listed
from jaxroot.inference import dependence
from jaxroot.inference.algebra import inverses, matmul, square_roots, times, without
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.influence import Influence, fetched, sampling_of
from jaxroot.inference.jacobians import Jacobians, Shares
from jaxroot.inference.remarks import Remark, Remarks
from jaxroot.inference.root import Root

NEGLIGIBLE = 0.004  # a leverage that moves no standard error by 0.2%, and no t quantile by 0.5%
# With a penalty, or where a leverage is only approximate, one within this of 1 counts as 1.
NEARLY = 0.1
_SUSPECT = 0.1  # a leverage that screening puts below this is not 1
_PROBES = 8  # which take a leverage for a tenth of its size once in 10,000 rows
_SLIGHT, _AFFORDED = 2**28, 2**33  # multiplications that need no screening; and that are spent
_READ = 64  # what making a number of U or V costs, in multiplications


class Units(NamedTuple):
    """Some rows or clusters, in terms of θ. Their working covariances are LᵀN."""

    places: Array  # of rows, or the codes of clusters
    copies: Array
    influence: Array
    L: Array
    R: Array
    N: Array
    left: Array  # 1 less the leverage of absorbed effects
    m: Array
    alone: Array  # the projection on m's eigenvalue 1, if it has one

    def corrected(self, power: float, *stacks: Array) -> list[Array]:
        """(I − M)⁻ᵖ times each line of some stacks. A leverage of 1 is left as it is."""
        return _corrected(self._replace(places=np.zeros(0, int)), stacks, power=power)


@fused
def _corrected(units: Units, stacks: Sequence[Array], *, power: float) -> list[Array]:
    identity = np.eye(units.m.shape[1], dtype=units.m.dtype)
    rest = identity - units.alone
    B, left = identity - rest @ units.m, units.left[:, None, None]
    if power < 1:
        # With instruments a leverage can pass 1. Then there is no root, and p = 1 serves.
        root, exists = square_roots(B)
        B = B + xp.where(exists[:, None, None], root, 0)
    back = (inverses(B) @ rest).mT / left
    return [(x + x @ units.R.mT @ back @ units.L) / left**power for x in stacks]


class Screened(NamedTuple):
    """The units whose leverage is worth finding, and each unit's weight."""

    chosen: Array
    weight: Array
    copies: Array
    sampling: Array  # its mean over the total weight


class LeverageOne(NamedTuple):
    """The results whose variance the data cannot estimate, and the unit that is most to blame."""

    touched: Array = np.False_
    blame: Scalar = -1  # how many results that unit touches; −1 if no unit has leverage 1
    unit: Array | int = -1
    kind: int = 0  # its place among the kinds of unit that were searched
    nearly: Flag = False  # whether a leverage near 1 was enough

    def culprit(self, ways: Sequence[Grouping | None]) -> str:
        return f"Cluster {way.label(self.unit)}" if (way := ways[self.kind]) else f"Row {self.unit}"

    def hide(self, cov: Array) -> Array:
        return without(cov, self.touched | np.zeros(len(cov), bool))

    def remarks(self, names: Sequence[str], ways: Sequence[Grouping | None]) -> Remarks:
        if not np.any(self.touched):
            return Remarks()
        size = f"above {1 - NEARLY}: it almost" if self.nearly else "1: it"
        touched = listed(names, 1.0 * self.touched)
        text = f"Warning: the variance of {touched} cannot be estimated, and is NaN. "
        unit, row = (self.culprit(ways), None) if ways[self.kind] else ("Row ", int(self.unit))
        after = (
            f" has leverage {size} alone determines some combination of the parameters, so its "
            "residuals say nothing of its noise."
        )
        return Remarks([Remark(text + unit, ("warning",), row, after)])


class Leverage(NamedTuple):
    rows: Jacobians  # whose bread is −A⁻¹, or for GMM its left inverse
    metric: Array  # a positive definite matrix in which θ's directions are of like size
    units: Array
    rounding: Array  # of a leverage
    nearly: bool = False  # whether one within `NEARLY` of 1 counts as 1
    absorbed: Array | None = None  # each unit's, from effects that are not among the columns

    @classmethod
    def of(cls, influence: Influence, jacobian: Jacobian, metric: Array) -> "Leverage":
        eps = epsilon(influence.theta)
        rounding = xp.maximum(eps**0.5, 3 * eps * jacobian.condition)
        return cls(Jacobians.of(influence), *frozen((metric, jacobian.units, rounding)))

    @property
    def margin(self) -> Scalar:
        return NEARLY if self.nearly else self.rounding

    def widened(self, readout: Array) -> Array:
        """With zeros for the columns of any effects."""
        return xp.pad(readout, [(0, 0), (0, len(self.units) - readout.shape[1])])

    def of_units(self, way: Grouping | None, chosen: Array | None = None) -> Iterator[Units]:
        """For the `chosen` clusters of a way, or rows; by default for all."""
        found = self.rows.of_clusters(way, chosen) if way else self.rows.of_rows(chosen)
        bread = self.rows.influence.bread.T / self.rows.influence.mass
        for places, shares in found:
            absorbed = None if self.absorbed is None else pick(self.absorbed, places)
            yield Units(places, *_in_theta(shares, bread, self.units, absorbed, self.margin))

    def ones(self, units: Units, readout: Array) -> LeverageOne:
        """Which of the results readout·θ an eigenvector of M for the eigenvalue 1 moves."""
        given = frozen((units.L, units.alone, readout))
        touched, blame, place = on_host(_moved(*given, self.units, self.margin))
        return LeverageOne(touched, blame, pick(units.places, place), nearly=self.nearly)

    def screened(
        self, way: Grouping | None, floor: float, n: Array | None = None
    ) -> Screened | None:
        """The units whose M may be more than `floor` from their share of I, the largest first.

        None if it is as quick to look at them all. `n` stands in for the rows of a stream.
        """
        influence, size, rank = self.rows.influence, len(self.units), self.rows.rank
        count, each = influence.problem.source.rows or n, rank * size * (_READ + 6 * size)
        if way:
            members = -(-len(way.codes) // way.size)
            count, each, rank = way.size, each * members, min(rank * members, size)
        each += 60 * (rank > 1) * (rank + 8) ** 3
        if (count and count * each <= _SLIGHT) or size > influence.theta.size:
            return None
        sizes, weight, copies, sampling = frozen(self)._probed(way)
        share = weight / frozen(influence.mass) / xp.maximum(copies, 1)
        # Large clusters differ from their share by chance, which changes no variance.
        sizes = sizes - xp.minimum(share, 0.02) / 2
        sizes = sizes if self.absorbed is None else sizes / (1 - self.absorbed)
        sizes = xp.where(share > 0.25, 1, sizes) * (weight > 0)
        # All that may have leverage 1 get a look, unless each row costs as much as a cluster.
        most = max(int(_AFFORDED / each), 2 * size if way or rank < size else 8)
        return Screened(largest(sizes, floor, most, 256 + 2 * size), weight, copies, sampling)

    def _probed(self, way: Grouping | None) -> tuple[Array, ...]:
        """The size of each unit's gᵀMg for some random g, in the metric's coordinates."""
        influence, metric, mass = self.rows.influence, self.metric, self.rows.influence.mass
        probes = np.random.default_rng(0).normal(size=(_PROBES, len(metric))).astype(metric.dtype)
        left, right = _in_metric(probes, metric, influence.bread, self.margin)
        blocks = influence.products(-left / mass, right)
        if way:
            ((_, sums, weight, _),) = dependence.sum_by([way], map(_weighted, blocks))
            parts = sums[:, 1:] - weight[:, None] / mass * (probes**2).sum(axis=1)
            sizes, sampling = on_host((_sizes(parts), sums[:, 0].sum()))
            return sizes, weight, 1.0 * (weight > 0), sampling / mass
        blocks = (fetched(x._replace(leaves=[_sizes(x.leaves[0])])) for x in blocks)
        columns = ((x.leaves[0], sampling_of(x), x.count) for x in blocks)
        found, sampling, copies = map(xp.concatenate, zip(*columns, strict=True))
        return found * sampling, copies * sampling, copies, xp.sum(copies * sampling**2) / mass


@fused
def _in_theta(
    shares: Shares, bread: Array, units: Array, absorbed: Array | None, margin: Scalar
) -> tuple[Array, ...]:
    """The fields of `Units`, after their places."""
    L = times(shares.U, bread)
    N = times(shares.N, bread) if bread.shape[0] == bread.shape[1] else L  # GMM needs none
    # Lines of one length keep m free of units.
    lengths = frozen(or_one(xp.abs(L / units).max(axis=2, keepdims=True)))
    L, R, N = L / lengths, -shares.V * lengths, N * lengths
    left = xp.ones_like(shares.copies) if absorbed is None else 1 - absorbed
    m = R @ L.mT * ((shares.copies > 0) / left)[:, None, None]
    large = xp.any(xp.abs(m).sum(axis=2) > 0.5)  # which bounds its eigenvalues
    alone = when(large, lambda: _projection(frozen(m), margin), xp.zeros_like(m))
    return shares.copies, shares.value @ bread, L, R, N, left, m, alone


@fused
def _moved(L: Array, alone: Array, readout: Array, units: Array, margin: Scalar) -> PyTree:
    """The results that some unit moves, the most that one does, and that unit's place."""
    mix = alone @ irregular(np.ones(alone.shape[1], alone.dtype))
    vectors, readout = xp.einsum("gk,gkd->gd", mix, L) / units, readout * units
    vectors, readout = (x / or_one(xp.abs(x).max(axis=1))[:, None] for x in (vectors, readout))
    moved = xp.abs(matmul(vectors, readout.T)) > xp.minimum(10 * margin, 0.1)
    blame = xp.where(xp.any(vectors != 0, axis=1), moved.sum(axis=1), -1)
    return moved.any(axis=0), blame.max(), blame.argmax()


@offloaded
def _in_metric(probes: Array, metric: Array, bread: Array, margin: Scalar) -> tuple[Array, Array]:
    """gᵀF⁻¹·bread and Fg for each probe g, where FFᵀ is the metric."""
    spread = or_one(xp.sqrt(xp.abs(xp.diagonal(metric))))
    identity = xp.diag(xp.ones_like(spread))
    factor = xp.linalg.cholesky(metric / spread / spread[:, None] + margin * identity)
    factor = spread[:, None] * xp.where(all_finite(factor), factor, identity)
    return solve_upper(factor.T, probes.T).T @ bread, probes @ factor.T


@fused
def _sizes(probed: Array) -> Array:
    return xp.sqrt(xp.einsum("np,np->n", probed, probed) / _PROBES)


def _weighted(block: Batch) -> Batch:
    """Times its sampling weight, which also comes first as a column."""
    own = sampling_of(block)[:, None]
    return block._replace(leaves=[xp.hstack([own, block.leaves[0]]) * own])


def joined(findings: Iterable[LeverageOne]) -> LeverageOne:
    worst = LeverageOne()
    for found in findings:
        rest = choose(found.blame > worst.blame, found[1:], worst[1:])
        worst = LeverageOne(worst.touched | found.touched, *rest)
    return worst


def is_suspect(
    way: Grouping | None, squares: Array, influence: Influence, means: Means, rounding: Array
) -> Array:
    """Whether some combination of a sum may come from one term, whose square is its variance.

    `squares` is the variance of the influence's sum, and `rounding` is G's. This needs no pass over
    the data, and clears nearly every fit.
    """
    cov, mean, bread = means.meat / means.n, means.value, influence.bread
    if way:
        cov, mean, rounding = squares, bread @ mean, xp.abs(bread) @ rounding
    is_noisy = _has_noise(*frozen((cov, mean, rounding)), epsilon(influence.theta))
    # With no rows to spare the fit is exact, which has a remark of its own.
    return ~is_noisy & (means.n > influence.theta.size * (not way))


@offloaded
def _has_noise(cov: Array, mean: Array, rounding: Array, eps: float) -> Array:
    """Whether every combination varies by more than its mean and its rounding account for."""
    spread = or_one(xp.sqrt(xp.diagonal(cov)))
    rest = (cov - xp.outer(mean, mean) - xp.diag(rounding**2)) / spread / spread[:, None]
    return all_finite(xp.linalg.cholesky(rest - 100 * eps * xp.diag(xp.ones_like(spread))))


def search(
    ways: Sequence[Grouping | None],
    suspects: Iterable[Array],
    leverage_of: Callable[..., Leverage],
    readout: Array,
) -> LeverageOne:
    """Look for leverage 1 among the units of each way that is suspect. None is the rows.

    A `rough` leverage may overstate what effects add to clusters, which is enough to screen by.
    """
    nothing = LeverageOne(np.zeros(len(readout), bool))

    def look(kind: int) -> LeverageOne:
        way = ways[kind]
        leverage = frozen(leverage_of(way, rough=True))
        screened = leverage.screened(way, _SUSPECT)
        if way and (not screened or len(screened.chosen)):
            leverage = frozen(leverage_of(way))
        found = leverage.of_units(way, screened and screened.chosen)
        results = leverage.widened(readout)
        return joined([nothing, *(leverage.ones(x, results) for x in found)])._replace(kind=kind)

    return joined(when(x, functools.partial(look, i), nothing) for i, x in enumerate(suspects))


def search_wide(root: Root, ways: Sequence[Grouping | None]) -> LeverageOne:
    """Which contrasts rest on a row or cluster of leverage near 1, where A cannot be formed."""
    root, findings = frozen(root), []
    for place, row in enumerate(root.wide_bread):
        for kind, way in enumerate(ways):
            unit, leverage = _dominant(root, row, way)
            is_one = xp.abs(leverage - 1) < NEARLY
            touched = is_one & (np.arange(len(root.wide_bread)) == place)
            findings.append(LeverageOne(touched, 2 * is_one - 1, unit, kind, nearly=True))
    return joined(findings)


def _dominant(root: Root, u: Array, way: Grouping | None) -> tuple[Array, Array]:
    """The unit on which a contrast c rests most, and the share of its noise that the fit absorbs.

    With u = A⁻ᵀc, a unit's part in the contrast is uᵀΩu. Its noise lies along z = Ωu, and the fit
    absorbs the share uᵀΩA⁻¹z / uᵀz of that, which takes one more solve with A.
    """
    influence, penalised = root.influence, root.problem.structure.unique
    blocks = map(fetched, influence.products(u[None], u[None]))
    columns = ((xp.abs(x.leaves[0][:, 0]), x.weight, x.count) for x in blocks)
    parts, weights, counts = map(xp.concatenate, zip(*columns, strict=True))
    # A penalty is in every row's Ω, but is no noise. The row with the least part has little else.
    rows, least = np.arange(len(parts)), xp.argmin(xp.where(weights > 0, parts, np.inf))
    # The copies of a row with a frequency are units of their own.
    codes, weights = (way.codes, weights) if way else (rows, weights / xp.maximum(counts, 1))
    unit = xp.argmax(sum_by(codes, parts - penalised * pick(parts, least), len(rows), weights))
    members = weights * (codes == unit)
    noise = influence.product(members - penalised * members.sum() * (rows == least), u)
    moved = root.smooth.invert(root.theta, noise, root.jacobian.units)[0]
    return unit, u @ influence.product(members, moved) / (u @ noise)


def _projection(m: Array, margin: Scalar) -> Array:
    """On the eigenvectors whose eigenvalues λ are within `margin` of 1."""
    identity = np.eye(m.shape[1], dtype=m.dtype)
    # Its eigenvalues are δ²/(δ² + (1 − λ)²), which McWeeny's iteration takes to 0 or 1.
    rough = xp.real(1j * margin * inverses((1 + 1j * margin) * identity - m)).astype(m.dtype)

    def sharpen(_: int, near: Array) -> Array:
        return near @ near @ (3 * identity - 2 * near)

    is_near = xp.trace(rough, axis1=1, axis2=2)[:, None, None] > 0.5
    found = when(is_near.any(), functools.partial(repeat, 8, sharpen, rough * is_near), 0 * rough)
    return xp.where(xp.abs(xp.trace(found, axis1=1, axis2=2))[:, None, None] > 0.5, found, 0)
