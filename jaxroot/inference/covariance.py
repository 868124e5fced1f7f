"""The covariance of a root: the variance of Σψ, where ψ = −A⁻¹H/n is a row's influence."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar, epsilon, irregular, or_one, put, xp
from jaxroot.core.control import in_float64, insist, largest, on_host
from jaxroot.core.tracing.graph import Traced
from jaxroot.data.slab import Batch
from jaxroot.equations.base import Likelihood, RowFunction
from jaxroot.equations.basis import in_basis
from jaxroot.equations.setup import Setup, trace_on_rows
from jaxroot.inference.algebra import sum_of_squares, transformed
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.dependence import Dependence, Lags, Term
from jaxroot.inference.jacobians import Shares
from jaxroot.inference.leverage import (
    NEARLY,
    NEGLIGIBLE,
    Leverage,
    LeverageOne,
    Screened,
    is_suspect,
    joined,
    search,
    search_wide,
)
from jaxroot.inference.reference import Satterthwaite, Student, Tally
from jaxroot.inference.root import Root
from jaxroot.solving.nearness import margin

_FEW_EFFECTS = 0.02  # for each observation. They move HC0's errors by 1%, and are not counted.
_FIRST_ROWS = 64  # in which Ω's symmetry is looked at


class Correction(NamedTuple):
    name: str
    power: float = 0  # the p of (I − M)⁻ᵖψ
    kept: int = 0  # the most units that count exactly in Satterthwaite's df; 0 if it is not used
    room: int = 0  # the most numbers that a result keeps of its clusters
    floor: float = 0  # the leverage below which a unit is taken to be average


CORRECTIONS = {
    "HC0": Correction("HC0"),
    "HC1": Correction("HC1"),
    "HC2": Correction("HC2", 0.5),
    "HC3": Correction("HC3", 1),
    "CR2": Correction("CR2", 0.5, 2**25, 2**25),
    "CR3": Correction("CR3", 1, 2**25, 2**25),
}


# The terms of the variance, any leverage of 1, and Satterthwaite's distribution for each way.
_Squares = tuple[list[Term], LeverageOne, list[Satterthwaite]]


class Covariance(NamedTuple):
    """In the root's basis; on a wide problem, of the contrasts that its bread is for."""

    matrix: Array
    correction: str  # the one that was used
    df: Scalar | None = None
    leverage_one: LeverageOne = LeverageOne()
    counts: tuple[Scalar, ...] = ()  # of the clusters of each way
    reference: Student | None = None  # if it is no plain t


def covariance(
    setup: Setup,
    root: Root,
    dependence: Dependence,
    correction: str,
    chosen: Array | None = None,
    adjust: bool | None = None,
) -> Covariance:
    """`chosen` holds the combinations of θ that will be reported, if not θ itself.

    To `adjust` is to multiply by G/(G − 1). Left to itself, only HC1 does.
    """
    is_default, n, readout = correction == "auto", root.means.n, root.readout(chosen)
    rule = _default(root, dependence) if is_default else CORRECTIONS[correction]
    effects = setup.nuisance.count(dependence.ways)
    spare = None if correction == "HC0" else _spare(root, effects, correction)

    squares = _by_leverage if rule.power and not dependence.lags else _by_sums
    terms, lone, references = squares(setup, root, dependence, rule, readout)
    adjust = rule.name == "HC1" if adjust is None else adjust
    matrix = dependence.variance(terms, adjust, setup.nuisance.by_fewest_clusters)
    if not rule.power:
        matrix = matrix * spent(n, effects, root.theta.size * (rule.name == "HC1"), dependence)
    if spare is not None:
        matrix = matrix * (1 + 0 * spare)  # NaN if there is none

    counts, lone = dependence.counts(terms), _with_faint(lone, root, readout)
    df = dependence.df(counts, spare)
    if references:
        df = xp.where(lone.touched, np.nan, xp.stack([x.df for x in references]).min(axis=0))
    elif is_default:
        matrix, df = _with_noisy_parts(matrix, df, root, dependence.lags)
    name = "HC1" if rule.kept and not references else rule.name
    reference = references[0] if references and len(terms) == 1 else None
    return Covariance(matrix, name, df, lone, counts, reference)


def model_based(setup: Setup, root: Root) -> Covariance:
    """φ·(−Σ w·Ω)⁻¹, which holds if the likelihood is the true one."""
    problem, jacobian, likelihood = setup.problem, root.jacobian, checked_likelihood(setup)
    df = None
    on_rows = functools.partial(trace_on_rows, schema=setup.data.schema, layout=setup.layout)
    if likelihood.information:

        def flat(function: RowFunction, *args: PyTree) -> tuple[Array]:
            return (setup.layout.flatten_equations(function(*args)),)

        expected = problem.with_function(on_rows(likelihood.information, call=flat))
        if root.basis is not None:
            expected = in_basis(expected, root.basis.astype(root.theta.dtype))
        slopes = in_float64(expected.measure(root.theta, "jacobian").jacobian)
        jacobian = problem.factor_jacobian(slopes)
    cov = -(jacobian.inverse + jacobian.inverse.T) / 2 / root.mass
    if likelihood.dispersion:
        df = _spare(root, setup.nuisance.count(()), "model")
        pearson = problem.with_function(on_rows(likelihood.dispersion)).held(root.reported, False)
        given = pearson.equation.function, root.reported
        squares = pearson.source.total(_weighted_sum, *given, width=problem.equation.rows_width)
        cov = cov * in_float64(squares) / df
    message = "The expected information is singular at this θ."
    holds = insist(jacobian.full_rank, lambda: ValueError(message))
    holds &= xp.all(on_host(likelihood.penalty == 0))
    return Covariance(cov * xp.where(holds, 1, np.nan), "model", df)


def checked_likelihood(setup: Setup) -> Likelihood:
    if (likelihood := setup.model.likelihood()) is None:
        raise ValueError(
            'correction="model" needs a built-in likelihood: nothing says on what scale another H '
            'is written. correction="HC0" holds for any H.'
        )
    message = 'correction="model" does not hold with a penalty `l2`. Use correction="HC0".'
    insist(xp.all(likelihood.penalty == 0), lambda: ValueError(message))
    return likelihood


def spent(n: Scalar, effects: Scalar, parameters: int, dependence: Dependence) -> Array:
    """The factor for the degrees of freedom that so many effects and parameters use up."""
    # Effects with few rows a level take their part of each residual however large n is.
    counts = (effects > _FEW_EFFECTS * n) | (parameters > 0)
    return xp.where(counts, (n - bool(dependence.ways)) / (n - effects - parameters), 1)


def leverage_at(
    setup: Setup, root: Root, way: Grouping | None, power: float = 0, rough: bool = False
) -> Leverage:
    """A penalty holds leverages below 1, but if it is slight only a jackknife sees the noise."""
    leverage = Leverage.of(root.influence, root.jacobian, root.metric)
    leverage = leverage._replace(nearly=root.problem.structure.unique and power < 1)
    return setup.nuisance.added_to(leverage, root, way, rough)


def corrected_rows(leverage: Leverage, power: float) -> Iterator[tuple[Batch, LeverageOne]]:
    """All the rows' influences in order, and which of them have leverage 1."""
    readout = leverage.widened(np.eye(size := leverage.rows.influence.theta.size))
    for units in leverage.of_units(None):
        (values,) = units.corrected(power, units.influence[:, None])
        block = Batch([values[:, 0, :size]], units.copies, None, units.places)
        yield block, leverage.ones(units, readout)


def _default(root: Root, dependence: Dependence) -> Correction:
    if dependence.name:  # a survey's design, which has its own factors
        return Correction(dependence.name)
    # A quantile's Ω is a density, which is too noisy in one row to be a leverage.
    is_quantile = root.jumps and root.problem.equation.has_loss
    if root.problem.diagonal or dependence.lags or is_quantile:
        return CORRECTIONS["HC1"]
    # Several ways need the jackknife, since their intersection's term is taken away.
    name = ("HC2", "CR2", "CR3")[min(len(dependence.ways), 2)]
    return CORRECTIONS[name]._replace(kept=512, room=2**20, floor=NEGLIGIBLE)


def _spare(root: Root, effects: Scalar, correction: str) -> Array:
    """The degrees of freedom that are left. Where there are none, the default gives NaN."""
    n, size = root.means.n, root.theta.size
    spare = n - size - effects
    message = f"correction={correction!r} needs more observations than parameters, but there are"
    holds = (spare > 0) | (correction == "auto")
    insist(holds, lambda: ValueError(f"{message} {n:,.12g} and {size:,}."))
    return xp.where(spare > 0, spare, np.nan)[()]


def _with_noisy_parts(
    matrix: Array, df: Scalar | None, root: Root, lags: Lags | None
) -> tuple[Array, Scalar | None]:
    """Allow for a Σ that rests on few windows of time, and for an A that rests on few rows."""
    n = root.means.n
    if lags:
        periods, width = lags.cells.size if lags.cells else n, lags.count + 1
        # The squares of Bartlett's weights add up to this, and a mean takes one window's variance.
        df = xp.minimum(periods * 3 * width / (2 * width**2 + 1), df)
        matrix = matrix * (periods - (not lags.shared_cells)) / xp.maximum(periods - width, 1)
    if root.jumps:  # A is a density, which is found from about twice so many rows near the jump
        rows = xp.sqrt(root.beyond * xp.abs(1 - root.beyond / n))
        spare = xp.maximum(1 - (root.theta.size - 1) / root.beyond, 0.5)  # slopes put some on it
        df = xp.minimum(df, 2 * rows * spare)
    return matrix, df


def _by_sums(
    setup: Setup, root: Root, dependence: Dependence, rule: Correction, readout: Array
) -> _Squares:
    """With no unit's sum corrected. Under lags, the rows may be before they are summed."""
    influence = root.influence
    leverage_of = functools.partial(leverage_at, setup, root, power=rule.power)
    if root.problem.diagonal:
        return dependence.terms(influence), search_wide(root, dependence.units), []
    if rule.power:
        rows = (block for block, _ in corrected_rows(leverage_of(None), rule.power))
        terms = dependence.terms(influence, rows=rows)
    elif dependence.is_independent:  # A⁻¹ΣA⁻ᵀ/n
        terms = [
            Term(transformed(influence.bread, root.means.meat / root.means.n, epsilon(root.theta)))
        ]
    else:
        terms = dependence.terms(influence)
    # An equation such as a contrast's has no noise, and that is no row's doing.
    is_exact = root.problem.reads_no_row & (root.basis is None)
    means, suspects = root.means._replace(meat=root.means.meat + np.diag(is_exact)), []
    for way, term in zip(dependence.units, terms, strict=False):
        # A penalty or a correction leaves residuals, and effects spread one unit's over others.
        is_hidden = (root.problem.structure.unique and rule.power < 1) or bool(rule.power and way)
        is_spread = ~xp.array(way.nested).all() if way else setup.nuisance.count(()) > 1
        is_plain = is_suspect(way, term.squares, influence, means, margin(root.check))
        suspects.append(is_plain | is_hidden | is_spread)
    return terms, search(dependence.units, suspects, leverage_of, readout), []


def _by_leverage(
    setup: Setup, root: Root, dependence: Dependence, rule: Correction, readout: Array
) -> _Squares:
    """With each row's or cluster's influence corrected. An intersection only adds a term."""
    of_rows = [Term(np.float32(0))]
    plain = dependence.terms(root.influence, apart=True) if dependence.groupings else of_rows
    terms, findings, references = [], [], []
    ways = dependence.groupings or dependence.units
    for kind, (way, own) in enumerate(zip(ways, plain, strict=True)):
        is_single = kind < len(dependence.units)
        leverage = leverage_at(setup, root, way, rule.power)
        asked = rule if is_single else rule._replace(kept=0)
        squares, lone, reference = _corrected(root, leverage, way, own.sums, readout, asked)
        terms.append(own._replace(squares=squares))
        findings += [lone._replace(kind=kind)] * is_single
        references += [reference] if reference else []
    return terms, joined(findings), references


def _with_faint(lone: LeverageOne, root: Root, readout: Array) -> LeverageOne:
    """A basis stretches the directions that only a penalty holds, until they hide the others.

    They carry no noise, so a result that barely varies beside them is in doubt too.
    """
    if root.basis is None or not lone.nearly:
        return lone
    units, variances = root.jacobian.units, xp.sum(readout @ root.check.cov * readout, axis=1)
    typical = xp.trace(root.check.cov / xp.outer(units, units)) / len(units)
    faint = variances < NEARLY**2 * typical * xp.sum((readout * units) ** 2, axis=1)
    return lone._replace(touched=lone.touched | faint)


def _corrected(
    root: Root,
    leverage: Leverage,
    way: Grouping | None,
    sums: Array,
    readout: Array,
    rule: Correction,
) -> tuple[Array, LeverageOne, Satterthwaite | None]:
    """Σ ψψᵀ for the clusters of a `way`, which have these plain `sums`; or else for the rows.

    There are no degrees of freedom unless the rule asks for them, and some unit is not average.
    """
    size, sign, influence = root.theta.size, root.jacobian.sign, leverage.rows.influence
    is_score = _is_score(root, leverage) if rule.kept else np.True_
    line = largest(xp.ravel(~is_score), 0)  # a score needs no line for HHᵀ
    leverage = leverage._replace(rows=leverage.rows.then(_with_working_model, is_score, line, sign))
    screened = leverage.screened(way, rule.floor, root.means.n) if rule.floor else None
    results, lone = leverage.widened(readout), LeverageOne()
    # The terms stay in a basis that is well conditioned, where contrasts keep their digits.
    kept = results if root.basis is None else leverage.widened(np.eye(size))
    most = min(rule.kept, max(4 * rule.room // kept.size, 1))
    tally = Tally(kept, None if root.basis is None else readout, rule.power, most)
    before = after = np.zeros((size, size), influence.bread.dtype)
    for units in leverage.of_units(way, screened.chosen if screened else None):
        old = units.influence[:, :size]
        new = units.corrected(rule.power, units.influence[:, None])[0][:, 0, :size]
        before = before + sum_of_squares(old, units.copies) if screened else before
        after = after + sum_of_squares(new, units.copies)
        lone = joined([lone, leverage.ones(units, results)])
        if rule.kept:
            tally.add(units)

    rest, df, working = np.float32(0), np.float32(1), 0 * influence.bread
    if screened:
        if way:
            rest, df = _average_clusters(leverage, screened, sums, rule.power)
        else:
            rest, df = _average_rows(root, leverage, screened, before, xp.trace(tally.M + working))
        working = (np.eye(size) - tally.M) @ influence.bread * sign * screened.sampling
        working = xp.where(is_score, (working + working.T) / 2 / influence.mass, rest)
    room = rule.room if way and not screened else 0
    reference = tally.reference(working, df, room) if rule.kept and (way or tally.count) else None
    return after + rest, lone, reference


def _average_rows(
    root: Root, leverage: Leverage, screened: Screened, chosen: Array, used: Array
) -> tuple[Array, Array]:
    """HC1 and its df, given the `chosen` rows' Σ ψψᵀ and the parameters that they have `used`."""
    copies = put(screened.copies, screened.chosen, 0)
    squares, n = root.check.cov / root.means.n - chosen, copies.sum()
    if leverage.absorbed is not None:
        weights, n = copies / (1 - leverage.absorbed), copies @ (1 - leverage.absorbed)
        rows = ((x.leaves[0], weights[x.index] * (x.index >= 0)) for x in root.influence.blocks())
        squares = sum((sum_of_squares(*x) for x in rows), np.float32(0))
    df = xp.maximum(n - root.theta.size + used, 1)
    return squares * n / df, df


def _average_clusters(
    leverage: Leverage, screened: Screened, sums: Array, power: float
) -> tuple[Array, Array]:
    """The same for clusters. Each has M = s·I, where s is its share of the weight."""
    is_light = put(xp.ones_like(screened.weight), screened.chosen, 0)
    share = is_light * screened.weight / leverage.rows.influence.mass
    left = 1 - share if leverage.absorbed is None else (1 - share) * (1 - leverage.absorbed)
    odds = share**2 / (1 - share)
    variance = xp.sum(share**2 - odds**2) + xp.sum(odds) ** 2
    df = xp.maximum(xp.sum(share) ** 2 / or_one(variance), 1)
    return sum_of_squares(sums, is_light / or_one(left) ** (2 * power)), df


def _is_score(root: Root, leverage: Leverage) -> Array:
    """Whether each row's Ω is symmetric and A is definite, as for the slope of a loss."""
    if root.smooth.equation.has_loss:
        return np.True_
    chosen = np.arange(min(root.problem.source.rows or _FIRST_ROWS, _FIRST_ROWS))
    _, first = next(replace(leverage.rows, steps=()).of_rows(chosen))
    a = irregular(np.ones(2 * root.theta.size)).reshape(2, -1) * root.jacobian.units
    left, right = (x @ a.T.astype(x.dtype) for x in (first.U, first.V))
    gaps = xp.sum(left[:, :, 0] * right[:, :, 1] - left[:, :, 1] * right[:, :, 0], axis=1)
    slack = epsilon(root.theta) ** 0.5 * xp.abs(left).max() * xp.abs(right).max()
    return root.jacobian.definite & (xp.abs(gaps).max() <= slack)


def _with_working_model(
    is_score: Array, line: Array, sign: Array, places: Array, rows: Shares
) -> Shares:
    """A score's variance goes by its information. Another H's is HHᵀ, in one more line."""
    value, U, V, N, *_ = rows = rows._replace(N=xp.where(sign > 0, -rows.N, rows.N))
    if not len(line):
        return rows
    value = xp.where(is_score, 0, value[:, None])
    lines = (U, value), (V, xp.zeros_like(V[:, :1])), (xp.where(is_score, N, 0), value)
    U, V, N = (xp.concatenate(pair, axis=1) for pair in lines)
    return rows._replace(U=U, V=V, N=N)


def _weighted_sum(batch: Batch, function: Traced, theta: Array) -> Array:
    each = jax.vmap(function, (0, None))(batch.dense, theta)
    return batch.weight @ jnp.ravel(jax.tree.leaves(each)[0])
