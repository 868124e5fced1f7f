"""How much of the data absorbed effects use up: their rank, and their part in each leverage."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy

from jaxroot.absorbed.dummies import dummies_of
from jaxroot.absorbed.levels import Levels
from jaxroot.absorbed.projection import Projection
from jaxroot.core.arrays import Array, pick, sum_by, xp
from jaxroot.core.control import surely
from jaxroot.core.floats import epsilon, or_one
from jaxroot.inference.clusters import numbered

_FACTORED = 1500  # levels of a third and later effects, up to which their rank is exact
_PRODUCTS, _HELD = 2**31, 2**24  # the most spent on dense dummies for each row's leverage
_MOST = 0.9  # for a leverage that is approximate
_SLIGHT = 0.004  # a cluster with no more of any level is not looked into


def rank(factors: Sequence[Levels], kept: np.ndarray) -> int:
    """The rank of the effects' dummies on the rows that are `kept`."""
    levels = [numbered(factor.codes[kept], factor.name) for factor in factors]
    levels.sort(key=lambda codes: -codes.max())
    sizes, pairs = [int(x.max()) + 1 for x in levels], itertools.combinations(range(len(levels)), 2)
    # Two effects share one parameter for each set of levels that their rows connect.
    shared = {(i, j): _components(levels[i], levels[j])[0] for i, j in pairs}
    own = [size - max((shared[i, j] for i in range(j)), default=0) for j, size in enumerate(sizes)]
    rest = [j for j in range(1, len(levels)) if own[j]]
    if len(rest) < 2 or sum(sizes[j] for j in rest) > _FACTORED:
        return sum(own)
    first, *others = (_dummies(levels[j], sizes[j]) for j in (0, *rest))
    others = scipy.sparse.hstack(others, format="csr")
    links = first.T @ others
    schur = (others.T @ others - links.T @ (links / first.sum(axis=0)[:, None])).toarray()
    spread = np.sqrt(others.sum(axis=0))
    found = np.count_nonzero(np.linalg.eigvalsh(schur / spread / spread[:, None]) > 1e-10)
    return sizes[0] + int(found)


def sets_of_levels(factors: Sequence[Levels]) -> tuple[int, np.ndarray]:
    """How many sets the rows fall into that share no level of two effects, and each row's."""
    count, labels = _components(factors[0].codes, factors[-1].codes)
    return count, labels[factors[0].codes]


def basis(factors: Sequence[Levels], given: Sequence[Levels], weight: Array) -> Array:
    """Columns Z with ZᵀWZ = I, or zeros, that span what some effects add to the `given` ones."""
    columns = [factor.codes[:, None] == np.arange(len(factor)) for factor in factors]
    D = xp.zeros_like(weight)[:, None] + np.hstack(columns)
    D = D / or_one(xp.sqrt(xp.abs(weight @ D)))
    if given:
        levels = [xp.zeros_like(weight, np.int32) + factor.codes for factor in given]
        D = Projection(dummies_of(levels, list(map(len, given))), weight).remove(D)[0]
    sizes, axes = xp.linalg.eigh(D.T * weight @ D)
    return D @ (axes * (sizes > epsilon(D) ** 0.55) / xp.sqrt(or_one(sizes)))


def of_rows(factors: Sequence[Levels], weight: Array, count: Array) -> tuple[Array, bool]:
    """The diagonal of the effects' hat matrix, whose trace is `count`; and whether it is exact."""
    first, *others = sorted(factors, key=lambda factor: -len(factor))
    own = _shares(first, weight)
    if not others:
        return own, True
    if len(weight) * (size := sum(map(len, others))) <= min(_HELD, _PRODUCTS / size):
        return own + weight * xp.sum(basis(others, [first], weight) ** 2, axis=1), True
    # As if the effects were balanced, and then scaled to their rank.
    more = (1 - own) * sum(_shares(factor, weight) for factor in others)
    more = more * (count - own.sum()) / or_one(more.sum())
    return own + xp.minimum(more, _MOST * (1 - own)), False


def of_clusters(
    factors: Sequence[Levels], weight: Array, design: Array, clusters: Array, size: int
) -> Array:
    """The share of each cluster's design that the effects would fit, were it the only outcome."""
    mass = sum_by(clusters, weight, size)
    found = xp.zeros_like(mass)
    for factor in factors:
        totals = sum_by(factor.codes, weight, len(factor))
        if surely(mass.max() < _SLIGHT * xp.where(totals > 0, totals, np.inf).min()):
            found = found + np.count_nonzero(totals) / np.count_nonzero(weight)
            continue
        cells = numbered(clusters * len(factor) + factor.codes, "clusters")
        scale = 1 / or_one(xp.einsum("n,nd,nd->d", weight, design, design))
        sums = sum_by(cells, design, len(cells), weight)
        # Each row takes an equal part of its cell's.
        members = or_one(sum_by(cells, xp.ones_like(weight), len(cells)))
        fitted = pick(sums**2 @ scale / members, cells)
        fitted = sum_by(clusters, fitted / or_one(pick(totals, factor.codes)), size)
        found = found + fitted / or_one(sum_by(clusters, weight * (design**2 @ scale), size))
    return xp.minimum(found, _MOST)


def _shares(factor: Levels, weight: Array) -> Array:
    return weight / or_one(pick(sum_by(factor.codes, weight, len(factor)), factor.codes))


def _dummies(codes: np.ndarray, size: int) -> Array:
    parts = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
    return scipy.sparse.csr_array(parts, (len(codes), size))


def _components(first: np.ndarray, second: np.ndarray) -> tuple[int, np.ndarray]:
    """Of the graph in which each row joins its two levels: their number, and each level's."""
    size = int(first.max()) + int(second.max()) + 2
    links = np.ones(len(first), bool), (first, second + first.max() + 1)
    graph = scipy.sparse.csr_array(links, (size, size))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)
