"""The variance of a sum of influences: of independent rows, of clusters, or with lags."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree, add_at, xp
from jaxroot.core.control import in_float64, insist, known
from jaxroot.data.memory import Arrays
from jaxroot.data.source import Source
from jaxroot.equations.host.host_groups import sums_by_group
from jaxroot.inference.clusters import Grouping, one_cluster, wrong_length
from jaxroot.inference.influence import Influence, Influences, check_order, influence_blocks
from jaxroot.inference.lags import Lags


class ClusterSums(NamedTuple):
    sums: PyTree  # for each cluster that is kept apart
    rest: Array  # Σ ssᵀ over the other clusters, which are single rows
    count: Array  # the clusters that have any weight

    @property
    def squares(self) -> Array:
        return self.sums.T @ self.sums + self.rest


class Dependence(NamedTuple):
    """Which rows may share noise. By default none do."""

    groupings: Sequence[Grouping] = ()
    lags: Lags | None = None
    adjust: bool = False  # whether G clusters get the factor G/(G − 1)
    by_fewest: bool = False  # whether all the terms take that of the smallest way

    @property
    def ways(self) -> list[Grouping]:
        """The single ways of clustering."""
        return [way for way in self.groupings if len(way.ids) == 1]

    @property
    def cells(self) -> Sequence[Grouping]:
        """The groupings whose rows are summed before any are multiplied."""
        return [self.lags.cells] if self.lags and self.lags.cells else self.groupings

    def sums(self, source: Source, influence: Influence, apart: bool = False) -> list[ClusterSums]:
        """For each of `cells`, in one pass. Single rows take no room, unless kept `apart`."""
        if self.groupings or (self.lags and self.lags.uses_order):
            check_order(source, influence, self.lags.option if self.lags else "clusters")
        if not self.cells:
            return []
        found = _by_products(source, influence, self.cells)
        found = found or _by_blocks(source, influence, self.cells, apart)
        insist(xp.min(xp.array([one.count for one in found])) >= 2, one_cluster)
        return found

    def variance(self, source: Source, influence: Influence, sums: list[ClusterSums]) -> Array:
        """Of the sum of the influences, given what `sums` found."""
        if self.groupings:
            return self.across_ways([one.squares for one in sums], sums)
        return self.along_rows(block for _, block in influence_blocks(source, influence))

    def along_rows(self, blocks: Iterable[Influences]) -> Array:
        """The same without clusters, from all the rows in order."""
        if self.lags and self.lags.uses_order:
            return self.lags.variance(blocks)
        return sum((block.values.T * block.count) @ block.values for block in blocks)

    def across_ways(self, squares: Sequence[Array], sums: list[ClusterSums]) -> Array:
        """Inclusion and exclusion, over each grouping's sum of squares."""
        total, fewest = 0, xp.min(xp.array([one.count for one in sums]))
        for way, own, one in zip(self.groupings, squares, sums, strict=True):
            count = fewest if self.by_fewest else one.count
            factor = xp.where(count > 1, count / (count - 1) if self.adjust else 1, np.nan)
            total = total + way.sign * factor.astype(own.dtype) * own
        return total

    def counts(self, sums: list[ClusterSums]) -> tuple[Array, ...]:
        """How many clusters each way has."""
        return tuple(one.count for one in sums[: len(self.ways)])


def _by_blocks(
    source: Source, influence: Influence, groupings: Sequence[Grouping], apart: bool
) -> list[ClusterSums]:
    width, ids, rows = len(influence.bread), len(groupings[0].codes), 0
    sums = [np.zeros((g.size if apart else g.shared, width)) for g in groupings]
    weights = [np.zeros(g.size) for g in groupings]
    rests: list[Array] = [0] * len(groupings)
    for span, block in influence_blocks(source, influence):
        if (rows := span.stop) > ids:
            raise wrong_length(ids, "more")
        values = block.values * block.count[:, None]
        for i, grouping in enumerate(groupings):
            codes, shared = grouping.codes[span], slice(None)
            weights[i] = _tallied(weights[i], codes, block.weight)
            if len(sums[i]) < grouping.size:
                shared = codes < len(sums[i])
                rests[i] = rests[i] + values[~shared].T @ values[~shared]
            sums[i] = add_at(sums[i], codes[shared], values[shared])
    if rows < ids:
        raise wrong_length(ids, f"{rows:,}")
    counts = [(w > 0).sum() * g.is_complete for w, g in zip(weights, groupings, strict=True)]
    return list(map(ClusterSums, sums, rests, counts))


def _by_products(
    source: Source, influence: Influence, groupings: Sequence[Grouping]
) -> list[ClusterSums] | None:
    """The same with no row of H formed, where H allows it."""
    ways = [(way.codes, way.size) for way in groupings]
    if influence.wide or not isinstance(source, Arrays) or known((ways, influence)) is None:
        return None
    tables, theta = source.tables(), np.asarray(influence.theta)
    if not (found := tables and sums_by_group(influence.equation, next(tables), theta, ways)):
        return None
    bread, centre, mass = in_float64((influence.bread, influence.centre, influence.mass))
    return [
        ClusterSums((sums @ bread.T - weight[:, None] * centre) / mass, 0, (weight > 0).sum())
        for weight, sums in found
    ]


def _tallied(totals: Array, codes: Array, weight: Array) -> Array:
    if known((totals, codes, weight)) is None:
        return add_at(totals, codes, weight)
    np.add.at(totals, codes, weight)  # a count over all the clusters would cost more than a block
    return totals
