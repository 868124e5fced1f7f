"""The rows' influences on a root, and their leverage."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import in_float64, on_device, possibly
from jaxroot.core.floats import epsilon
from jaxroot.inference.root import Root
from jaxroot.inference.rows import Influence, total_weight
from jaxroot.inference.variances import dependence
from jaxroot.inference.variances.blind import (
    NEARLY,
    Blind,
    Probe,
    halves_clear,
    may_be_blind,
    scales,
)
from jaxroot.inference.variances.clusters import Grouping
from jaxroot.inference.variances.leverage import POWERS, Leverage
from jaxroot.solving.nearness import margin


def influence_at(root: Root, bread: Array = None) -> Influence:
    """Each row's influence on θ; on a wide problem, on the contrasts that `bread` is for."""
    problem = root.problem
    bread = on_device(-root.jacobian.inverse if bread is None else bread, root.theta.dtype)
    mass = total_weight(problem.source)
    return Influence(problem.equation, root.theta, bread, mass, wide=problem.diagonal)


def leverage_at(
    root: Root, influence: Influence, correction: str, excused: Array = np.False_
) -> Leverage | None:
    if correction not in POWERS:
        return None
    units, nearest = scales(root.jacobian, root.theta.dtype)
    return Leverage(influence, root.smooth.equation, units, nearest, excused, POWERS[correction])


def blind_at(
    root: Root,
    clustered: Iterable[tuple[Grouping, dependence.ClusterSums]] = (),
    chosen: Array = None,
    jackknife: bool = False,
) -> Blind:
    """Which entries of θ, or of chosen·θ, rest on a single row or cluster.

    A penalty holds leverages below 1, but if it is slight only a `jackknife` sees the noise.
    """
    problem, means, eps = root.problem, root.means, epsilon(root.theta)
    inverse, rounding = root.jacobian.inverse, margin(root.check)
    suspects: list[tuple[Grouping | None, Array]] = [
        (way, may_be_blind(sums.squares, inverse @ means.value, xp.abs(inverse) @ rounding, eps))
        for way, sums in clustered
        if len(way.ids) == 1
    ]
    if not suspects:
        # With no rows to spare the fit is exact, which has a remark of its own.
        suspected = may_be_blind(means.scatter / means.n, means.value, rounding, eps)
        suspects = [(None, suspected & (means.n > root.theta.size))]
    units, nearest = scales(root.jacobian, root.theta.dtype)
    if nearly := problem.structure.unique and not jackknife:
        suspects, nearest = [(way, np.True_) for way, _ in suspects], np.array(NEARLY, units.dtype)
    suspects = [
        (way, flag)
        for way, flag in suspects
        if possibly(flag) and not halves_clear(root, way, in_float64(nearest))
    ]
    probe = Probe(replace(influence_at(root), equation=root.smooth.equation), units, nearest)
    if root.basis is None:
        return probe.search(problem.source, suspects, chosen)._replace(nearly=nearly)
    readout = root.basis if chosen is None else chosen @ root.basis
    blind = probe.search(problem.source, suspects, readout)._replace(nearly=nearly)
    if not (nearly and blind.found):
        return blind
    # The basis stretches the directions that only the penalty holds, until they hide the others.
    # They carry no noise, so a result that barely varies beside them is in doubt too.
    variances = np.sum(readout @ root.check.cov * readout, axis=1)
    typical = np.trace(root.check.cov / np.outer(units, units)) / len(units)
    faint = variances < NEARLY**2 * typical * np.sum((readout * units) ** 2, axis=1)
    return blind._replace(touched=blind.touched | faint)
