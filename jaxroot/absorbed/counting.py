"""What absorbed effects use up of the data: degrees of freedom, and a part of each leverage."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxroot.absorbed.levels import Levels, dummies_for, largest_first, rank
from jaxroot.absorbed.profile import Profile
from jaxroot.absorbed.projection import Projection
from jaxroot.core.arrays import Array, Scalar, epsilon, or_one, pick, raise_at, sum_by, xp
from jaxroot.core.control import frozen, in_float64, largest, select, surely
from jaxroot.data.source import Rows
from jaxroot.equations.nuisance import Nuisance
from jaxroot.inference.clusters import Grouping, cells_of
from jaxroot.inference.jacobians import Shares
from jaxroot.inference.leverage import NEGLIGIBLE, Leverage
from jaxroot.inference.root import Root

# Effects become columns, which makes degrees of freedom exact, up to so many of each.
_COLUMNS, _PRODUCTS = 320, 2**27
_HELD = 2**24  # numbers of dense dummies, up to which each row's leverage is exact
_MOST_REDRAWN = 2**11  # levels that the wild bootstrap fits again in each draw
_MOST = 0.9  # for a leverage that is approximate


@dataclass(frozen=True, eq=False)
class Counted(Nuisance):
    factors: list[Levels]
    kept: Array
    possible: np.ndarray  # the same; or if that is traced, the rows that it may have
    weight: Array  # with a mean of 1 over the rows that are kept
    profile: Profile | None  # a linear model needs none
    remarks: tuple[str, ...] = ()

    by_fewest_clusters = True

    def nested(self, clusters: Array) -> tuple[Array, ...]:
        """Whether each effect's levels each lie in a single cluster."""
        own, found = xp.where(self.possible, clusters, -1), []
        for factor in self.factors:
            homes = raise_at(np.full(len(factor), -1, own.dtype), factor.codes, own)
            found.append(xp.all(~self.possible | (homes[factor.codes] == clusters)))
        return tuple(found)

    def count(self, ways: Sequence[Grouping]) -> Scalar:
        """Their rank. As in fixest, those that are nested in clusters count as one intercept."""
        if not ways:
            return self._rank
        nested, count = xp.array([way.nested for way in ways]).any(axis=0), self._rank
        # Traced ids may turn out to hold any set of the effects.
        for some in itertools.product([False, True], repeat=len(self.factors)):
            factors = [*itertools.compress(self.factors, some)]
            is_so = xp.all(nested == xp.array(some))
            own = (lambda: self._rank) if all(some) else functools.partial(self._rank_of, factors)
            count = count + 1 - select(any(some) and is_so, own, np.int32(1))
        return count

    def added_to(
        self, leverage: Leverage, root: Root, way: Grouping | None, rough: bool
    ) -> Leverage:
        crossed, nested = self._apart(way)
        if not crossed:
            return leverage
        X, weight = self._design(root)
        if way and rough:
            return leverage._replace(absorbed=xp.minimum(_bound(crossed, weight, way), _MOST))
        X = X if root.basis is None else X @ root.basis
        width = root.theta.size + sum(map(len, crossed))
        if _suits_columns(root) and width <= _COLUMNS and len(weight) * width**2 <= _PRODUCTS:
            return _with_columns(leverage, X, _basis(crossed, nested, weight), weight, root)
        if way:
            each, is_exact = _of_clusters(crossed, weight, frozen(X), way), False
        else:
            each, is_exact = _of_rows(crossed, weight, self._rank)
            count = next(root.problem.source.parts()).table.count
            each = each if count is None else each / or_one(count)
        # A row that the effects fit exactly has nothing left to correct.
        each = xp.where(each < 1 - epsilon(root.theta) ** 0.5, each, 0)
        return leverage._replace(absorbed=each, nearly=leverage.nearly or not is_exact)

    def as_columns(self, leverage: Leverage, root: Root, way: Grouping) -> Leverage:
        crossed, nested = self._apart(way)
        if not crossed:
            return leverage
        (X, weight), size = self._design(root), sum(map(len, crossed))
        if not _suits_columns(root) or size > _MOST_REDRAWN or len(weight) * size > _PRODUCTS:
            raise ValueError(
                f"Each draw would fit the {size:,} levels of {crossed[0].name} again, since they "
                "cross the clusters. That needs a dense column for each, on one device and with no "
                'penalty. Use correction="auto" instead.'
            )
        X = X if root.basis is None else X @ root.basis
        return _with_columns(leverage, X, _basis(crossed, nested, weight), weight, root)

    def check_rows(self, option: str) -> None:
        raise TypeError(
            f"{option} cannot be used with absorbed effects, which mix the rows of each level. "
            "Give the levels dummies in X; or for clusters, pass an array of ids."
        )

    def _apart(self, way: Grouping | None) -> tuple[list[Levels], list[Levels]]:
        """The effects that cross the clusters; and the others, which go with their clusters."""
        within = [bool(way and surely(way.nested[i])) for i in range(len(self.factors))]
        crossed = [x for x, own in zip(self.factors, within, strict=True) if not own]
        return crossed, list(itertools.compress(self.factors, within))

    def _design(self, root: Root) -> tuple[Array, Array]:
        """x̃, and each row's share of the curvature."""
        table, weight = next(root.problem.source.parts()).table, self.weight
        X = next(leaf for leaf in table.leaves if leaf.ndim == 2)
        if self.profile:  # what the rows hold ends with an offset
            weight = self.profile.at(X @ root.reported + table.leaves[-1]).curvature
        return X, frozen(in_float64(weight) / self.kept.sum())

    @functools.cached_property
    def _rank(self) -> Scalar:
        return self._rank_of(self.factors)

    def _rank_of(self, factors: Sequence[Levels]) -> Scalar:
        def dropped(levels: Levels) -> Array:
            return levels.columns(self.possible) - levels.columns(self.kept)

        def lost() -> Scalar:
            """A dropped level takes a parameter with it, unless its whole set went too."""
            plain = [factor for factor in factors if not factor.slope] or factors
            sets = plain[0].joined(plain[-1], self.possible)
            return sum(map(dropped, factors)) - dropped(sets) * (len(plain) - 1)

        has_dropped = xp.any(self.kept != self.possible)
        return rank(factors, self.possible) - select(has_dropped, lost, np.int32(0))


def _suits_columns(root: Root) -> bool:
    """Columns need every row's place, and an H that is a multiple of its row of the design."""
    return isinstance(root.problem.source, Rows) and not root.problem.structure.unique


def _with_columns(leverage: Leverage, X: Array, Z: Array, weight: Array, root: Root) -> Leverage:
    """With the effects as more columns Z of the design, where ZᵀWZ = I."""
    influence, extra, sign = leverage.rows.influence, Z.shape[1], root.jacobian.sign
    is_extra = np.repeat([0, 1], [len(leverage.units), extra]).astype(Z.dtype)
    bread = xp.pad(influence.bread, (0, extra)) + sign * np.diag(is_extra)
    rows = replace(leverage.rows, influence=replace(influence, bread=bread))
    rows = rows.then(_widened, in_float64(X), Z, sign * weight * influence.mass)
    return leverage._replace(rows=rows, units=xp.pad(leverage.units, (0, extra)) + is_extra)


def _widened(X: Array, Z: Array, weight: Array, places: Array, rows: Shares) -> Shares:
    """Each row's H = x̂·s gains Z·s. So its Ω = −w·x̂x̃ᵀ is first factored in that very way."""
    x, z = pick(X, places), pick(Z, places)
    curvature = (pick(weight, places) / or_one(rows.copies))[:, None]

    def along(vectors: Array, directions: Array) -> Array:
        return (xp.sum(vectors * directions, -1) / or_one(xp.sum(directions**2, -1)))[..., None]

    left = -xp.sum(along(rows.V, x[:, None]) * rows.U, axis=1)
    value = xp.hstack([rows.value, along(rows.value, left) * curvature * z])
    U, V = xp.hstack([left, curvature * z])[:, None], -xp.hstack([x, z])[:, None]
    return rows._replace(value=value, U=U, V=V, N=V * rows.sampling[:, None, None])


def _basis(factors: Sequence[Levels], given: Sequence[Levels], weight: Array) -> Array:
    """Columns Z with ZᵀWZ = I, or zeros, that span what some effects add to the `given` ones."""
    columns = [((np.arange(len(x))[:, None] == x.codes) * x.entries).T for x in factors]
    D = xp.zeros_like(weight)[:, None] + np.hstack(columns, dtype=weight.dtype)
    D = D / or_one(xp.sqrt(xp.abs(weight @ D**2)))
    if given:
        D = Projection(dummies_for(given, weight), weight).remove(D)[0]
    sizes, axes = xp.linalg.eigh(D.T * weight @ D)
    return D @ (axes * (sizes > epsilon(D) ** 0.55) / xp.sqrt(or_one(sizes)))


def _of_rows(factors: Sequence[Levels], weight: Array, count: Scalar) -> tuple[Array, bool]:
    """The diagonal of the effects' hat matrix, whose trace is `count`; and whether it is exact."""
    first, *others = largest_first(factors)
    own = first.shares(weight)
    if not others:
        return own, True
    if len(weight) * (size := sum(map(len, others))) <= min(_HELD, 128 * _HELD / size):
        return own + weight * xp.sum(_basis(others, [first], weight) ** 2, axis=1), True
    # As if the effects were balanced, and then scaled to their rank.
    more = (1 - own) * sum(factor.shares(weight) for factor in others)
    more = more * (count - own.sum()) / or_one(more.sum())
    return own + xp.minimum(more, _MOST * (1 - own)), False


def _bound(factors: Sequence[Levels], weight: Array, way: Grouping) -> Array:
    """No cluster has more of the effects' leverage than its rows have between them."""
    first, *others = (factor.shares(weight) for factor in factors)
    return sum_by(way.codes, sum(others, first), way.size)


def _of_clusters(factors: Sequence[Levels], weight: Array, X: Array, way: Grouping) -> Array:
    """The share of each cluster's design that the effects would fit, were it the only outcome."""
    bound = _bound(factors, weight, way)
    average = sum(factor.columns(weight != 0) for factor in factors) / xp.sum(weight != 0)
    if not len(rows := largest(pick(bound, way.codes), NEGLIGIBLE)):
        return xp.minimum(bound, average)
    scale = 1 / or_one(xp.einsum("n,nd,nd->d", weight, X, X))
    clusters, X, own, fitted = way.codes[rows], X[rows], weight[rows], xp.zeros_like(bound)
    for factor in factors:
        cells = cells_of(clusters, levels := factor.codes[rows])
        size = min(len(rows), way.size * len(factor))
        # Each row takes an equal part of its cell's.
        members = or_one(sum_by(cells, xp.ones_like(own), size))
        entries = factor.slope.entries[rows] if factor.slope else 1
        parts = pick(sum_by(cells, X, size, own * entries) ** 2 @ scale / members, cells)
        masses = factor.totals(weight * factor.entries**2)
        fitted += sum_by(clusters, parts / or_one(pick(masses, levels)), way.size)
    whole = sum_by(clusters, xp.einsum("nd,nd,d->n", X, X, scale), way.size, own)
    return xp.where(
        bound > NEGLIGIBLE, xp.minimum(fitted / or_one(whole), _MOST), xp.minimum(bound, average)
    )
