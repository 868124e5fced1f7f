"""The variance of a root with each row's or cluster's influence corrected for its leverage."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, put, xp
from jaxroot.core.control import possibly
from jaxroot.core.floats import epsilon, irregular, or_one
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.dependence import ClusterSums
from jaxroot.inference.influence import Influence, influence_blocks
from jaxroot.inference.leverage import Leverage, LeverageOne, Screened
from jaxroot.inference.root import Root
from jaxroot.inference.satterthwaite import Satterthwaite, Tally
from jaxroot.inference.shares import Shares

# A leverage below this moves no standard error by 0.2%, and no t quantile by 0.5%.
NEGLIGIBLE = 0.004
_FIRST_ROWS = 64  # in which Ω's symmetry is looked at


class Effort(NamedTuple):
    """How much is spent on a correction."""

    floor: float | None  # the leverage below which a unit is taken to be average, if there is one
    units: int  # the most whose residuals' correlations count in the degrees of freedom
    room: int  # the most numbers that a result keeps of its clusters


ECONOMICAL, EXHAUSTIVE = Effort(NEGLIGIBLE, 512, 2**20), Effort(None, 2**25, 2**25)


class Corrected(NamedTuple):
    squares: Array  # Σ ψψᵀ
    leverage_one: LeverageOne
    reference: Satterthwaite
    is_average: bool  # whether every unit's leverage was negligible


class _Rest(NamedTuple):
    """The units of negligible leverage."""

    squares: Array = 0
    df: Array = 1


def corrected(
    root: Root,
    leverage: Leverage,
    way: Grouping | None,
    sums: ClusterSums | None,
    readout: Array,
    power: float,
    effort: Effort,
) -> Corrected:
    """For the clusters of a `way`, whose `sums` are all kept apart; or else for the rows."""
    size, is_score = root.theta.size, _is_score(root, leverage)
    sign = root.jacobian.sign
    complete = _with_squares if possibly(~is_score) else _with_information
    leverage = leverage._replace(rows=leverage.rows.then(complete, is_score, sign))
    screened = effort.floor and leverage.screened(way, effort.floor, root.means.n)
    readout = leverage.widened(readout)
    most = min(effort.units, max(4 * effort.room // readout.size, 1))
    tally, lone = Tally(readout, power, most), LeverageOne()
    plain = squares = np.zeros((size, size), leverage.bread.dtype)
    for units in leverage.of_units(way, screened.chosen if screened else None):
        (influence,) = units.corrected(power, units.influence[:, None])
        before, after = units.influence[:, :size], influence[:, 0, :size]
        plain = plain + before.T * units.copies @ before if screened else plain
        squares = squares + after.T * units.copies @ after
        lone = lone.joined(LeverageOne.among(units, leverage, readout, way))
        tally.add(units)
    rest, working = _Rest(), 0 * leverage.bread
    if screened:
        if sums:
            rest = _of_clusters(leverage, screened, sums, power)
        else:
            rest = _of_rows(root, leverage, screened, plain, xp.trace(tally.M + working))
        working = (np.eye(size) - tally.M) @ leverage.bread * sign * screened.sampling
        working = xp.where(is_score, (working + working.T) / 2 / leverage.mass, rest.squares)
    room = effort.room if way and not screened else 0
    reference = tally.reference(working, rest.df, room)
    return Corrected(squares + rest.squares, lone, reference, not tally.count)


def _of_rows(
    root: Root, leverage: Leverage, screened: Screened, chosen: Array, used: Array
) -> _Rest:
    """HC1, given the `chosen` rows' Σ ψψᵀ and the part of the parameters that they have `used`."""
    copies = put(screened.copies, screened.chosen, 0)
    squares, n = root.check.cov / root.means.n - chosen, copies.sum()
    if leverage.absorbed is not None:
        weights, n = copies / (1 - leverage.absorbed), copies @ (1 - leverage.absorbed)
        blocks = influence_blocks(root.problem.source, Influence.at(root))
        squares = sum(x.values.T * weights[span] @ x.values for span, x in blocks)
    df = xp.maximum(n - root.theta.size + used, 1)
    return _Rest(squares * n / df, df)


def _of_clusters(leverage: Leverage, screened: Screened, sums: ClusterSums, power: float) -> _Rest:
    """Each has M = s·I, where s is its share of the weight."""
    is_light = put(xp.ones_like(screened.weight), screened.chosen, 0)
    share = is_light * screened.weight / leverage.mass
    left = 1 - share if leverage.absorbed is None else (1 - share) * (1 - leverage.absorbed)
    odds = share**2 / (1 - share)
    variance = xp.sum(share**2 - odds**2) + xp.sum(odds) ** 2
    df = xp.maximum(xp.sum(share) ** 2 / or_one(variance), 1)
    return _Rest(sums.sums.T * (is_light / or_one(left) ** (2 * power)) @ sums.sums, df=df)


def _is_score(root: Root, leverage: Leverage) -> Array:
    """Whether each row's Ω is symmetric and A is definite, as for the slope of a loss."""
    if root.smooth.equation.has_loss:
        return np.True_
    rows = leverage.rows._replace(steps=())
    _, first = next(rows.of_rows(np.arange(min(rows.source.rows or _FIRST_ROWS, _FIRST_ROWS))))
    a = irregular(np.ones(2 * root.theta.size)).reshape(2, -1) * root.jacobian.units
    left, right = (x @ a.T.astype(x.dtype) for x in (first.U, first.V))
    gaps = xp.sum(left[:, :, 0] * right[:, :, 1] - left[:, :, 1] * right[:, :, 0], axis=1)
    slack = epsilon(root.theta) ** 0.5 * xp.abs(left).max() * xp.abs(right).max()
    return root.jacobian.definite & (xp.abs(gaps).max() <= slack)


def _with_information(is_score: Array, sign: Array, places: Array, rows: Shares) -> Shares:
    """The working model of a score: a row's variance is proportional to its information."""
    return rows._replace(N=xp.where(sign > 0, -rows.N, rows.N))


def _with_squares(is_score: Array, sign: Array, places: Array, rows: Shares) -> Shares:
    """That of another H, in one more line: a row's variance is HHᵀ."""
    value, U, V, N, *_ = rows = _with_information(is_score, sign, places, rows)
    line = xp.where(is_score, 0, value[:, None])
    lines = (U, line), (V, xp.zeros_like(V[:, :1])), (xp.where(is_score, N, 0), line)
    U, V, N = (xp.concatenate(pair, axis=1) for pair in lines)
    return rows._replace(U=U, V=V, N=N)
