"""The covariance of a root: A⁻¹ΣA⁻ᵀ/n, with Σ as the dependence between the rows requires."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import Driver, known, surely
from jaxroot.core.floats import epsilon
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import transformed
from jaxroot.inference.hypotheses.laws import Law
from jaxroot.inference.likelihood import checked_likelihood, model_based
from jaxroot.inference.root import Root
from jaxroot.inference.rows import check_order
from jaxroot.inference.variances import dependence as sums
from jaxroot.inference.variances.blind import Blind
from jaxroot.inference.variances.clusters import Grouping
from jaxroot.inference.variances.dominant import blind_contrasts
from jaxroot.inference.variances.lags import Lags
from jaxroot.inference.variances.leverage import POWERS
from jaxroot.inference.variances.rowwise import blind_at, influence_at, leverage_at
from jaxroot.inference.variances.satterthwaite import Tally
from jaxroot.inference.variances.shares import refuse_many

SMALL_SAMPLE = "CR2", "CR3"


class Dependence(NamedTuple):
    """Which rows may share noise. By default none do."""

    groupings: Sequence[Grouping] = ()
    lags: Lags | None = None
    adjust: bool = False  # whether G clusters get the factor G/(G − 1)

    @property
    def ways(self) -> list[Array]:
        """Each row's cluster, for each way of clustering."""
        return [way.codes for way in self.groupings if len(way.ids) == 1]


class Covariance(NamedTuple):
    """In the root's basis; on a wide problem, of the contrasts that its bread is for."""

    matrix: Array
    blind: Blind = Blind()
    clusters: tuple[Array, ...] = ()  # how many there are in each way
    law: Law | None = None  # if it is no plain t
    df: Array = None


def covariance(
    setup: Setup, root: Root, dependence: Dependence, correction: str, chosen: Array = None
) -> Covariance:
    """`chosen` holds the combinations of θ that will be reported, if not θ itself."""
    n, lags = root.means.n, dependence.lags
    spare = n - root.theta.size - setup.nuisance.count(dependence.ways)
    likelihood = checked_likelihood(setup) if correction == "model" else None
    uses_spare = bool(likelihood.dispersion) if likelihood else correction != "HC0"
    if uses_spare and surely(spare <= 0):
        raise ValueError(
            f"correction={correction!r} needs more observations than parameters, but there are "
            f"{n:,.12g} and {root.theta.size:,}."
        )

    if likelihood:
        found = Covariance(model_based(setup, root, likelihood))
    elif root.problem.diagonal or dependence.groupings or lags or correction in POWERS:
        found = _from_influences(setup, root, dependence, correction, chosen)
    else:
        found = Covariance(_sandwich(root), blind_at(root, chosen=chosen))

    factor = (n - bool(dependence.groupings)) / spare if correction == "HC1" else 1
    factor = xp.where(spare > 0, factor, np.nan) if uses_spare else factor
    df = xp.min(xp.array(found.clusters)) - 1 if found.clusters else spare if uses_spare else None
    df = lags.df if lags and lags.df else df
    if found.law:
        df = np.where(found.blind.touched, np.nan, found.law.df)
    return found._replace(matrix=found.matrix * factor, df=df if df is None else 1.0 * df)


def _sandwich(root: Root) -> Array:
    """A⁻¹ΣA⁻ᵀ/n."""
    bread, meat = root.jacobian.inverse, root.means.scatter
    return transformed(bread, meat / root.means.n, epsilon(root.theta))


def _from_influences(
    setup: Setup, root: Root, dependence: Dependence, correction: str, chosen: Array
) -> Covariance:
    """The variance of Σψ, where ψ = −A⁻¹H/n is a row's influence, corrected for its leverage."""
    groupings, lags = list(dependence.groupings), dependence.lags
    source, influence, found = root.problem.source, influence_at(root, root.wide_bread), []
    tally = _tally(root, chosen, correction, groupings) if correction in SMALL_SAMPLE else None
    if groupings:
        check_order(source, influence, "`clusters`")
    # A period of a panel can have leverage 1 just as a cluster can.
    if units := [lags.cells] if lags and lags.cells else groupings:
        found = sums.cluster_sums(source, influence, units, apart=correction in POWERS)
    if root.problem.diagonal:
        blind = blind_contrasts(root, root.wide_bread, units)
    else:
        blind = blind_at(root, zip(units, found, strict=True), chosen, POWERS.get(correction) == 1)

    leverage = leverage_at(root, influence, correction, blind.found)
    if not groupings:
        variance = lags.variance if lags else sums.of_rows
        return Covariance(variance(source, leverage or influence), blind)
    if leverage:
        for i, way in enumerate(groupings):
            adjustments = leverage.adjustments(source, way.codes, way.size)
            watched = map(tally, adjustments) if tally else adjustments
            found[i] = sums.corrected(found[i], way, watched)
    alike = dependence.adjust and len(groupings) > 1 and setup.nuisance.by_fewest_clusters
    matrix, counts = sums.of_clusters(groupings, found, dependence.adjust and not alike)
    matrix = matrix / (1 - 1 / xp.min(xp.array(counts))) if alike else matrix
    return Covariance(matrix, blind, counts, tally.law(groupings[0]) if tally else None)


def _tally(root: Root, chosen: Array, correction: str, groupings: list[Grouping]) -> Tally:
    what = f'correction="{correction}"'
    instead = f'"HC{correction[-1]}" gives the same covariance, with t(G − 1).'
    if len(groupings) > 1:
        raise ValueError(f"{what} takes one way of clustering. {instead}")
    if root.problem.driver is Driver.TRACED or known(groupings[0].codes) is None:
        raise TypeError(f"{what} cannot run under jit, vmap or grad. {instead}")
    readout = root.readout(chosen)
    refuse_many(what, groupings[0].size, readout.size, f"Ask for fewer `parameters=`. Or {instead}")
    return Tally(root, readout)
