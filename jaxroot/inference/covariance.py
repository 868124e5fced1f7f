"""The covariance of a root: A⁻¹ΣA⁻ᵀ/n, with Σ as the dependence between the rows requires."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import in_float64, insist, on_host, possibly
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.tracing.graph import Traced
from jaxroot.data.slab import Batch
from jaxroot.data.source import Rows
from jaxroot.data.sparse import dense
from jaxroot.equations.base import Likelihood, RowFunction
from jaxroot.equations.orthogonal import in_basis
from jaxroot.equations.setup import Setup, trace_on_rows
from jaxroot.inference.algebra import transformed
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.corrected import ECONOMICAL, EXHAUSTIVE, corrected
from jaxroot.inference.dependence import ClusterSums, Dependence
from jaxroot.inference.influence import Influence, Influences, total_weight
from jaxroot.inference.lags import Lags
from jaxroot.inference.leverage import (
    NEARLY,
    POWERS,
    Leverage,
    LeverageOne,
    is_suspect,
    joined,
    search,
)
from jaxroot.inference.reference import Reference
from jaxroot.inference.root import Root
from jaxroot.inference.shares import Jacobians
from jaxroot.inference.wide import leverage_one_in_contrasts
from jaxroot.solving.nearness import margin

WITH_OWN_DF = "auto", "CR2", "CR3"
_FEW_EFFECTS = 0.02  # for each observation. They move HC0's errors by 1%, and are not counted.


class Covariance(NamedTuple):
    """In the root's basis; on a wide problem, of the contrasts that its bread is for."""

    matrix: Array
    correction: str  # the one that was used
    df: Array = None
    leverage_one: LeverageOne = LeverageOne()
    sums: list[ClusterSums] = []  # noqa: RUF012
    reference: Reference | None = None  # if it is no plain t


def covariance(
    setup: Setup,
    root: Root,
    dependence: Dependence,
    correction: str,
    chosen: Array = None,
    apart: bool = False,
) -> Covariance:
    """`chosen` holds the combinations of θ that will be reported, if not θ itself.

    Clusters of one row have no place in the result's `sums`, unless they are kept `apart`.
    """
    n, effects = root.means.n, setup.nuisance.count([way.codes for way in dependence.ways])
    spare = n - root.theta.size - effects
    dependence = dependence._replace(by_fewest=setup.nuisance.by_fewest_clusters)
    if correction == "model":
        likelihood = checked_likelihood(setup)
        df = _checked_spare(root, spare, correction) if likelihood.dispersion else None
        return Covariance(model_based(setup, root, likelihood) * _unless_nan(df), correction, df)

    df = None if correction == "HC0" else _checked_spare(root, spare, correction)
    # A quantile's Ω is a density, which is too noisy in one row to be a leverage.
    is_quantile = root.jumps and root.problem.equation.has_loss
    has_leverage = not (root.problem.diagonal or dependence.lags or is_quantile)
    if correction in POWERS or (correction == "auto" and has_leverage):
        found = _with_leverage(setup, root, dependence, correction, chosen)
    else:
        found = _plain(setup, root, dependence, correction, chosen, apart)
        factor = spent(setup, root, dependence, root.theta.size * (correction != "HC0"))
        found = found._replace(matrix=found.matrix * factor)

    if found.df is not None:
        found = found._replace(df=xp.where(found.leverage_one.touched, np.nan, found.df))
    elif counts := dependence.counts(found.sums):
        found = found._replace(df=xp.min(xp.array(counts)) - 1.0)
    elif lags := dependence.lags:
        found = _with_lags(found._replace(df=lags.df or df), n, lags, correction)
    else:
        found = found._replace(df=df)
    return found._replace(matrix=found.matrix * _unless_nan(df))


def spent(setup: Setup, root: Root, dependence: Dependence, parameters: int) -> Array:
    """The factor for the degrees of freedom that so many `parameters` and any effects use up."""
    n, ways = root.means.n, [way.codes for way in dependence.ways]
    used = parameters + setup.nuisance.count(ways)
    if not parameters:
        # Effects with few rows a level take their part of each residual however large n is.
        return xp.where(used > _FEW_EFFECTS * n, (n - bool(ways)) / (n - used), 1)
    return (n - bool(ways)) / (n - used)


def leverage_at(setup: Setup, root: Root, way: Grouping | None, power: float = 0) -> Leverage:
    """A penalty holds leverages below 1, but if it is slight only a jackknife sees the noise."""
    problem = root.problem
    rows = Jacobians.of(problem.source, problem.equation, root.smooth.equation, root.theta)
    leverage = Leverage.of(rows, Influence.at(root), root.jacobian, lambda: root.check.cov)
    if problem.structure.unique and power < 1:
        leverage = leverage._replace(margin=NEARLY)

    def design() -> Array:
        table = next(problem.source.parts()).table
        X = next(leaf for leaf in table.leaves if leaf.ndim == 2)
        return X if root.basis is None else X @ root.basis

    # Columns need every row's place, and an H that is a multiple of its row of the design.
    may_add_columns = isinstance(problem.source, Rows) and not problem.structure.unique
    if not (nuisance := setup.nuisance.leverage(root.reported, design, way, may_add_columns)):
        return leverage
    if (
        nuisance.each is not None
        and not way
        and (count := next(problem.source.parts()).table.count) is not None
    ):
        nuisance = nuisance._replace(each=nuisance.each / or_one(count))
    return leverage.with_nuisance(nuisance, design(), root.jacobian.sign)


def corrected_rows(leverage: Leverage, power: float) -> Iterator[tuple[Influences, LeverageOne]]:
    """All the rows in order, and which of them have leverage 1."""
    size = leverage.rows.theta.size
    for units in leverage.of_units(None):
        (values,) = units.corrected(power, units.influence[:, None])
        lone = LeverageOne.among(units, leverage, np.eye(size, len(leverage.bread)), None)
        yield Influences(values[:, 0, :size], units.copies, units.copies), lone


def _plain(
    setup: Setup, root: Root, dependence: Dependence, correction: str, chosen: Array, apart: bool
) -> Covariance:
    """The variance of Σψ, where ψ = −A⁻¹H/n is a row's influence."""
    problem, means, sums = root.problem, root.means, []
    if problem.diagonal or dependence.groupings or dependence.lags:
        dependence = dependence._replace(adjust=dependence.adjust or correction == "auto")
        influence = Influence.at(root)
        sums = dependence.sums(problem.source, influence, apart)
        matrix = dependence.variance(problem.source, influence, sums)
    else:
        matrix = transformed(root.jacobian.inverse, means.meat / means.n, epsilon(root.theta))
    lone = _leverage_one(setup, root, dependence, sums, chosen)
    return Covariance(matrix, "HC0" if correction == "HC0" else "HC1", None, lone, sums)


def _with_leverage(
    setup: Setup, root: Root, dependence: Dependence, correction: str, chosen: Array
) -> Covariance:
    effort = ECONOMICAL if correction == "auto" else EXHAUSTIVE
    if correction == "auto" and dependence.groupings:
        # Several ways need the jackknife, since their intersection's term is taken away.
        correction = "CR3" if dependence.groupings[1:] else "CR2"
    source, power, sums = root.problem.source, POWERS.get(correction, 0.5), []
    if dependence.groupings or dependence.lags:
        sums = dependence.sums(source, Influence.at(root), apart=True)
    if dependence.lags:
        rows = corrected_rows(leverage_at(setup, root, None, power), power)
        matrix = dependence.along_rows(block for block, _ in rows)
        lone = _leverage_one(setup, root, dependence, sums, chosen, power)
        return Covariance(matrix, correction, None, lone, sums)

    effort = effort if correction in WITH_OWN_DF else effort._replace(units=1)
    readout, terms = root.readout(chosen), []
    for way, own in zip(dependence.groupings, sums, strict=True) if sums else [(None, None)]:
        leverage = leverage_at(setup, root, way, power)
        terms.append(corrected(root, leverage, way, own, readout, power, effort))
        if not way or len(way.ids) == 1:
            lone = _in_theta(terms[-1].leverage_one, root, leverage, readout)
            terms[-1] = terms[-1]._replace(leverage_one=lone)
    singles, squares = terms[: len(dependence.ways) or 1], [term.squares for term in terms]
    matrix = dependence.across_ways(squares, sums) if sums else squares[0]
    lone = joined(term.leverage_one for term in singles)
    if correction not in WITH_OWN_DF:
        return Covariance(matrix, correction, None, lone, sums)
    if not sums and terms[0].is_average:
        return Covariance(matrix, "HC1", None, lone)
    df = xp.min(xp.stack([term.reference.df for term in singles]), axis=0)
    name = "HC2" if correction == "auto" else correction
    return Covariance(matrix, name, df, lone, sums, None if terms[1:] else terms[0].reference)


def _leverage_one(
    setup: Setup,
    root: Root,
    dependence: Dependence,
    sums: list[ClusterSums],
    chosen: Array,
    power: float = 0,
) -> LeverageOne:
    """Which entries of θ, or of chosen·θ, rest on a single row, cluster or period."""
    ways = [way for way in dependence.cells if len(way.ids) == 1]
    if root.problem.diagonal:
        return leverage_one_in_contrasts(root, ways)
    means, inverse, eps = root.means, root.jacobian.inverse, epsilon(root.theta)
    rounding, readout = margin(root.check), root.readout(chosen)
    suspects: list[tuple[Grouping | None, Array]] = [
        (way, is_suspect(own.squares, inverse @ means.value, xp.abs(inverse) @ rounding, eps))
        for way, own in zip(ways, sums, strict=False)
    ]
    if not suspects:
        # With no rows to spare the fit is exact, which has a remark of its own.
        suspect = is_suspect(means.meat / means.n, means.value, rounding, eps)
        suspects = [(None, suspect & (means.n > root.theta.size))]
    findings = []
    for way, suspect in suspects:
        # A penalty leaves residuals, and effects spread one unit's over others.
        effects = setup.nuisance.count([way.codes] if way else [])
        suspect = suspect | (root.problem.structure.unique and power < 1) | (effects > 1)
        if possibly(suspect):
            leverage = leverage_at(setup, root, way, power)
            findings.append(
                _in_theta(search(leverage, way, suspect, readout), root, leverage, readout)
            )
    return joined([LeverageOne(), *findings])


def _in_theta(lone: LeverageOne, root: Root, leverage: Leverage, readout: Array) -> LeverageOne:
    lone = lone._replace(nearly=leverage.margin is NEARLY)
    if root.basis is None or not lone.nearly:
        return lone
    # The basis stretches the directions that only the penalty holds, until they hide the others.
    # They carry no noise, so a result that barely varies beside them is in doubt too.
    units, variances = root.jacobian.units, xp.sum(readout @ root.check.cov * readout, axis=1)
    typical = xp.trace(root.check.cov / xp.outer(units, units)) / len(units)
    faint = variances < NEARLY**2 * typical * xp.sum((readout * units) ** 2, axis=1)
    return lone._replace(touched=lone.touched | faint & lone.found)


def _with_lags(found: Covariance, n: Array, lags: Lags, correction: str) -> Covariance:
    """By default, allow for how few windows of lags + 1 periods the data has."""
    if correction != "auto":
        return found
    periods, width = lags.periods or n, lags.count + 1
    # The squares of Bartlett's weights add up to this, and a mean takes one window's variance.
    df = xp.minimum(periods * 3 * width / (2 * width**2 + 1), found.df)
    factor = (periods - (not lags.cells)) / xp.maximum(periods - width, 1)
    return found._replace(matrix=found.matrix * factor, df=df)


def _checked_spare(root: Root, spare: Array, correction: str) -> Array:
    """The degrees of freedom that are left. Where there are none, the default gives NaN."""
    message = (
        "correction={!r} needs more observations than parameters, but there are {:,.12g} and {:,}."
    )
    given = correction, root.means.n, root.theta.size
    insist((spare > 0) | (correction == "auto"), lambda: ValueError(message.format(*given)))
    return xp.where(spare > 0, spare, np.nan)[()]


def _unless_nan(df: Array) -> Array:
    return 1 if df is None else 1 + 0 * df


def checked_likelihood(setup: Setup) -> Likelihood:
    if (likelihood := setup.model.likelihood()) is None:
        raise ValueError(
            'correction="model" needs a built-in likelihood: nothing says on what scale another H '
            'is written. correction="HC0" holds for any H.'
        )
    message = 'correction="model" does not hold with a penalty `l2`. Use correction="HC0".'
    insist(xp.all(likelihood.penalty == 0), lambda: ValueError(message))
    return likelihood


def model_based(setup: Setup, root: Root, likelihood: Likelihood) -> Array:
    """φ·(−Σ w·Ω)⁻¹, which holds if the likelihood is the true one."""
    problem, jacobian = setup.problem, root.jacobian
    on_rows = functools.partial(trace_on_rows, schema=setup.data.schema, layout=setup.layout)
    if likelihood.information:

        def flat(function: RowFunction, *args: PyTree) -> tuple[Array]:
            return (setup.layout.flatten_equations(function(*args)),)

        expected = problem.with_function(on_rows(likelihood.information, call=flat))
        if root.basis is not None:
            expected = in_basis(expected, root.basis.astype(root.theta.dtype))
        jacobian = problem.factor_jacobian(
            in_float64(expected.measure(root.theta, "jacobian").jacobian)
        )  # type: ignore[assignment]
    cov = -(jacobian.inverse + jacobian.inverse.T) / 2 / in_float64(total_weight(problem.source))
    if likelihood.dispersion:
        pearson = problem.with_function(on_rows(likelihood.dispersion)).held(root.reported, False)
        given = pearson.equation.function, root.reported
        squares = pearson.source.total(_weighted_sum, *given, width=problem.equation.rows_width)
        spare = root.means.n - root.theta.size - setup.nuisance.count(())
        cov = cov * in_float64(squares) / spare
    insist(
        jacobian.full_rank, lambda: ValueError("The expected information is singular at this θ.")
    )
    return cov * xp.where(jacobian.full_rank & xp.all(on_host(likelihood.penalty == 0)), 1, np.nan)


def _weighted_sum(batch: Batch, function: Traced, theta: Array) -> Array:
    each = jax.vmap(function, (0, None))([dense(leaf) for leaf in batch.leaves], theta)
    return batch.weight @ jnp.ravel(jax.tree.leaves(each)[0])
