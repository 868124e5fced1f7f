"""Each row's level in an effect, any covariate that the effect multiplies, and their rank."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxroot.absorbed.projection import AnyDummies, Projection, dummies_of
from jaxroot.core.arrays import Array, Scalar, or_one, pick, sum_by
from jaxroot.data.groups import as_ids, factorize
from jaxroot.inference.clusters import split

_FACTORED = 1500  # levels of the second and later effects, up to which the rank of three is exact
_ROUNDING = 1e-12  # the share of a covariate's size below which it does not vary within a level


def read_effects(effects: Any) -> dict[str, np.ndarray]:
    """Copies of the ids, by name. Slopes come last, as records of an id and a covariate."""
    if not (named := split(effects, "effects")):
        raise ValueError("`effects` needs at least one array of ids.")

    def read(name: str, given: Any) -> np.ndarray:
        if not (isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0])):
            return (given if is_slope(given) else as_ids(given, f"`{name}`")).copy()
        ids, values = as_ids(given[0], f"`{name}`"), np.ravel(given[1])
        if values.dtype.kind not in "biuf" or len(values) != len(ids):
            raise ValueError(f"The slopes `{name}` need a number for each of their ids.")
        return with_covariate(ids, values)

    found = ((name, read(name, given)) for name, given in named.items())
    return dict(sorted(found, key=lambda item: is_slope(item[1])))


def with_covariate(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.rec.fromarrays([ids, values.astype(float)], names="id,covariate"))


def is_slope(ids: Any) -> bool:
    return getattr(getattr(ids, "dtype", None), "names", None) == ("id", "covariate")


def labels_in(ids: np.ndarray) -> np.ndarray:
    return ids["id"] if is_slope(ids) else ids


class Slope(NamedTuple):
    """In each level, covariate = scale·entries + Σ loading·(an earlier effect's entries)."""

    parent: str  # the effect that gives the same levels their intercepts
    covariate: np.ndarray
    entries: Array
    scale: Scalar = 1.0
    loadings: Mapping[str, np.ndarray] = {}


@dataclass(frozen=True)
class Levels:
    name: str
    labels: np.ndarray
    codes: np.ndarray  # each row's place among the labels
    slope: Slope | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def entries(self) -> Scalar:
        """What each row holds in its level's column of the dummies."""
        return self.slope.entries if self.slope else 1

    def totals(self, values: Array) -> Array:
        return sum_by(self.codes, values, len(self))

    def used(self, kept: Array) -> Array:
        """Whether each level has one of these rows."""
        return self.totals(kept.astype(np.int32)) > 0

    def columns(self, kept: Array) -> Array:
        """How many of its dummies are not zero on these rows."""
        return self.used(kept & (self.entries != 0)).sum()

    def shares(self, weight: Array) -> Array:
        """Each row's, of its level's weight."""
        weight = weight * self.entries**2 if self.slope else weight
        return weight / or_one(pick(self.totals(weight), self.codes))

    def joined(self, other: "Levels", rows: np.ndarray) -> "Levels":
        """The sets of levels of two effects that these rows connect."""
        size, ends = len(self) + len(other), (self.codes[rows], other.codes[rows] + len(self))
        graph = scipy.sparse.csr_array((np.ones(len(ends[0]), bool), ends), (size, size))
        count, sets = scipy.sparse.csgraph.connected_components(graph, directed=False)
        return Levels("", np.arange(count), sets[self.codes])

    def shared(self, earlier: "Levels", rows: np.ndarray) -> int:
        """The parameters that an effect with no slope has in common with this one."""
        if self.slope:  # a trend that all the units share may be among the periods' effects
            codes, values = earlier.codes[rows], self.slope.covariate[rows]
            examples = np.empty(len(earlier))
            examples[codes] = values
            if not np.array_equal(examples[codes], values):
                return 0
        return int(earlier.joined(self, rows).used(rows & (self.entries != 0)).sum())


def factors_of(effects: Mapping[str, np.ndarray], present: np.ndarray) -> list[Levels]:
    """From what `read_effects` gives. Only the rows that are `present` need valid ids."""
    found: list[Levels] = []
    for name, ids in effects.items():
        if len(ids) != len(present):
            raise ValueError(
                f"`{name}` has {len(ids):,} ids, but the data has {len(present):,} rows."
            )
        ids = (
            ids if present.all() else ids[np.where(present, np.arange(len(ids)), present.argmax())]
        )
        levels = Levels(name, *factorize(labels_in(ids), f"`{name}`", dtype=np.int32))
        if is_slope(ids):
            parents = [x.name for x in found if np.array_equal(x.codes, levels.codes)]
            if not parents:
                raise ValueError(f"The slopes `{name}` need an effect with the same ids too.")
            for row in np.flatnonzero(~np.isfinite(ids["covariate"]) & present)[:1]:
                raise ValueError(
                    f"`{name}` has the covariate {ids['covariate'][row]} in row {row}."
                )
            levels = replace(levels, slope=Slope(parents[0], ids["covariate"], ids["covariate"]))
        found.append(levels)
    return orthonormal(found, present)


def orthonormal(factors: Sequence[Levels], rows: np.ndarray) -> list[Levels]:
    """With slopes that are so within each level, on some rows. A year then loses no digits."""
    found: list[Levels] = []
    for factor in factors:
        if slope := factor.slope:
            family = [x for x in found if slope.parent == (x.slope.parent if x.slope else x.name)]
            counts, left = or_one(factor.totals(1.0 * rows)), slope.covariate * rows
            size, loadings = factor.totals(left**2), {x.name: np.zeros(len(x)) for x in family}
            for other in family * 2:  # the second round removes the rounding of the first
                loading = factor.totals(left * other.entries) / counts
                left = left - loading[factor.codes] * other.entries * rows
                loadings[other.name] += loading
            varies = (squares := factor.totals(left**2)) > _ROUNDING**2 * size
            scale = np.where(varies, np.sqrt(squares / counts), 1)
            entries = left * (varies / scale)[factor.codes]
            slope = slope._replace(entries=entries, scale=scale, loadings=loadings)
        found.append(replace(factor, slope=slope))
    return found


def dummies_for(factors: Sequence[Levels], like: Scalar = 0.0) -> AnyDummies:
    slopes = [x.slope.entries for x in factors if x.slope]
    return dummies_of([x.codes for x in factors], [*map(len, factors)], slopes, like)


def largest_first(factors: Sequence[Levels]) -> list[Levels]:
    """With slopes last."""
    return sorted(factors, key=lambda factor: (bool(factor.slope), -len(factor)))


def rank(factors: Sequence[Levels], rows: np.ndarray) -> int:
    """The rank of the effects' dummies on some rows."""
    factors = largest_first(factors)
    # Two effects share one parameter for each set of levels that their rows connect.
    own = [
        factor.columns(rows)
        - max((factor.shared(x, rows) for x in factors[:j] if not x.slope), default=0)
        for j, factor in enumerate(factors)
    ]
    rest = list(itertools.compress(factors[1:], own[1:]))
    if len(rest) < 2 or sum(map(len, rest)) > _FACTORED or factors[0].slope:
        return int(sum(own))
    dummies = dummies_for([factors[0], *rest])
    schur = Projection(dummies, 1.0 * rows).schur.matrix().toarray()  # type: ignore[union-attr]
    spread = np.sqrt(or_one(dummies.masses(1.0 * rows)[dummies.first :]))
    return int(own[0] + np.sum(np.linalg.eigvalsh(schur / spread / spread[:, None]) > 1e-10))
