"""A survey's design as a `Dependence`: strata of primary units, or replicate weights.

Each is given to `sandwich` or `gmm` in place of `clusters`. A row outside the domain has no weight,
and one with a missing value is gone, but their units still count in their strata.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import in_float64
from jaxroot.data.slab import Batch
from jaxroot.data.tables.table import Table
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import correlations, runs
from jaxroot.inference.clusters import Grouping, read_clusters
from jaxroot.inference.dependence import Dependence, Term, sums_by
from jaxroot.inference.influence import Influence
from jaxroot.inference.remarks import Remarks

_BLOCK = 2**14  # rows of replicate weights that are put side by side
_DEPENDENT = 1e-10  # an eigenvalue of their correlations; R's qr() has the same tolerance


@dataclass(frozen=True, eq=False, kw_only=True)
class Design(Dependence):
    ids: Array = field(default_factory=lambda: np.zeros(0, int))  # the unit of each row of the fit

    is_independent, is_centred = False, True
    name = "design-based"

    def _counted(self, setup: Setup) -> np.ndarray:
        """The units of the rows that have any weight."""
        (rows,) = setup.problem.source.parts()
        return self.ids[np.asarray(rows.table.count) > 0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Stratified(Design):
    """V = Σₕ (1 − nₕ/Nₕ)·nₕ/(nₕ − 1)·Σⱼ (Tₕⱼ − T̄ₕ)(Tₕⱼ − T̄ₕ)ᵀ, for the units' sums T."""

    stratum: np.ndarray  # of each unit
    fractions: np.ndarray  # nₕ/Nₕ
    labels: np.ndarray | None  # of the units; None if they are the rows
    weighted: int = 0  # units that have any weight, though a stratum taken whole adds no variance

    def on(self, setup: Setup, data: PyTree, mesh: Mesh | None) -> Self:
        ways = []
        if self.labels is not None:
            (way,) = read_clusters(self.ids, setup, data, mesh)
            ways = [replace(way, ids=(self.labels[self.ids],))]
        units = np.flatnonzero(np.bincount(self._counted(setup)))
        strata = len(np.unique(self.stratum[units]))
        text = f"Survey: {len(units):,} primary unit{'s' * (len(units) > 1)} in "
        text += f"{strata:,} strata" if strata > 1 else "1 stratum"
        text += ", from a finite population." if self.fractions.any() else "."
        df, remarks = max(float(len(units) - strata), 1.0), Remarks([text])
        return replace(self, groupings=ways, weighted=len(units), own_df=df, remarks=remarks)

    def terms(
        self, influence: Influence, apart: bool = False, rows: Iterator[Batch] | None = None
    ) -> list[Term]:
        """Each stratum's factor goes into its rows' weights, so that only sums are needed."""
        sizes, codes = np.bincount(self.stratum), self.stratum[self.ids]
        factors = (1 - self.fractions) * sizes / np.maximum(sizes - 1, 1)
        scaled = _reweighted(influence, np.sqrt(factors)[codes])
        (units,) = (
            sums_by(self.groupings, scaled, apart) if self.groupings else Dependence().terms(scaled)
        )
        strata = Grouping(codes, len(sizes), len(sizes), (codes,), ())
        totals = in_float64(sums_by([strata], scaled)[0].sums)
        squares = units.squares - totals.T / sizes @ totals
        squares -= np.diag(np.minimum(squares.diagonal(), 0))
        return [units._replace(squares=squares, units=self.weighted)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Replicated(Design):
    """V = Σᵣ scaleᵣ·(θ̂ᵣ − θ̂)(θ̂ᵣ − θ̂)ᵀ. Its units are the rows of the table."""

    weights: np.ndarray
    replicates: Mapping[str, np.ndarray]
    scales: np.ndarray

    name = "replicate"

    def on(self, setup: Setup, data: PyTree, mesh: Mesh | None) -> Self:
        rows, products = self._counted(setup), np.zeros((len(self.scales),) * 2)
        for some in runs(len(rows), _BLOCK):
            block = np.array([x[rows[some]] for x in self.replicates.values()], float)
            products += block @ block.T
        sizes = np.linalg.eigvalsh(correlations(products)[0])
        rank = int(np.sum(sizes > _DEPENDENT))
        text = f"Survey: {len(self.scales):,} sets of replicate weights."
        return replace(self, own_df=max(rank - 1.0, 1.0), remarks=Remarks([text]))

    def factors(self, rows: Array | slice = slice(None)) -> Iterator[tuple[str, np.ndarray]]:
        """Each replicate's name, and what it multiplies the rows' weights by."""
        whole = self.weights[ids := self.ids[rows]]
        for name, weights in self.replicates.items():
            yield name, np.divide(weights[ids], whole, np.zeros(len(whole)), where=whole > 0)

    def squares(self, errors: Sequence[Array]) -> Array:
        return np.transpose(errors) * self.scales @ np.array(errors)

    def terms(
        self, influence: Influence, apart: bool = False, rows: Iterator[Batch] | None = None
    ) -> list[Term]:
        """To first order, for where a replicate cannot be fitted again. One pass serves all."""
        sums = np.zeros((1 + len(self.scales), 1 + len(influence.bread)))
        for block in influence.rows():
            both = np.column_stack([block.weight, block.leaves[0] * block.count[:, None]])
            for some in runs(len(both), _BLOCK):
                factors = [own for _, own in self.factors(block.index[some])]
                sums += np.array([np.ones(len(both[some])), *factors]) @ both[some]
        whole, *each = sums[:, 1:] / sums[:, :1] * influence.mass
        return [Term(self.squares(each - whole))]


def _reweighted(influence: Influence, factors: np.ndarray) -> Influence:
    def change(table: Table) -> Table:
        return replace(table, sampling=table.sampling * factors.astype(influence.theta.dtype))

    problem = influence.problem
    return replace(influence, problem=replace(problem, source=problem.source.map(change)))
