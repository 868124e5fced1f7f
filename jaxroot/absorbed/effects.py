"""The fitted effects, and their sum for new rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxroot.absorbed.levels import Levels, dummies_for, is_slope, labels_in, read_effects
from jaxroot.absorbed.projection import Projection
from jaxroot.core.checks import RowError
from jaxroot.data.groups import factorize

_LOOSE = 1e-5  # what a free change of order 1 may add to a sum that the rows determine


@dataclass(frozen=True, eq=False)
class Effects:
    """The value of each level. In every effect but the first, the first level's value is zero.

    Attributes:
        levels: For each effect's name, its labels. Levels whose rows were all dropped are left out.
        values: For each effect's name, the values of those levels.
        free: The same for a random change of the values that alters no fitted row.
        slopes: The names of the effects that multiply a covariate. No level of theirs is set to 0.
    """

    levels: dict[str, np.ndarray]
    values: dict[str, np.ndarray]
    free: dict[str, np.ndarray]
    slopes: tuple[str, ...] = ()

    @classmethod
    def of(cls, factors: Sequence[Levels], kept: np.ndarray, sums: np.ndarray) -> "Effects":
        """From the sum of the effects in each row that was kept."""
        dummies: Any = dummies_for(factors)
        projection, noise = Projection(dummies, 1.0 * kept), np.zeros(dummies.size)
        if factors[1:]:
            noise = np.random.default_rng(0).normal(size=dummies.size)
        rows = np.column_stack([np.where(kept, sums, 0), dummies.add(noise, np.zeros(len(kept)))])
        totals = dummies.totals(rows, projection.weight)
        values, explained = projection.fit(totals, projection.squares(rows)).T
        used = {factor.name: factor.used(kept) for factor in factors}
        slopes = {factor.name: factor.slope for factor in factors if factor.slope}

        def by_name(flat: np.ndarray) -> dict[str, np.ndarray]:
            own = {
                x.name: flat[span].copy() for x, span in zip(factors, dummies.spans, strict=True)
            }
            for name, slope in reversed(slopes.items()):  # in terms of the covariates as given
                own[name] /= slope.scale
                for earlier, loading in slope.loadings.items():
                    own[earlier] -= loading * own[name]
            return {name: own[name][used[name]] for name in own}

        found = by_name(values)
        first, *others = (found[name] for name in found if name not in slopes)
        for other in others:
            first += other[0]
            other -= other[0]
        levels = {factor.name: factor.labels[used[factor.name]] for factor in factors}
        return cls(levels, found, by_name(noise - explained), tuple(slopes))

    def at(self, effects: Any) -> np.ndarray:
        """Their sum in new rows, for the offset of `model.predict`. Ids go as in `Absorbed`."""
        given = read_effects(effects)
        if given.keys() != self.levels.keys():
            if len(given) != len(self.levels) or given.keys() & self.levels.keys():
                raise ValueError(f"The effects are {list(self.levels)}, not {list(given)}.")
            given = dict(zip(self.levels, given.values(), strict=True))
        if len(lengths := {len(ids) for ids in given.values()}) > 1:
            raise ValueError(f"The effects' ids differ in length: {sorted(lengths)}.")
        for name, ids in given.items():
            if is_slope(ids) != (name in self.slopes):
                raise ValueError(f"`{name}` takes {'ids alone' if is_slope(ids) else '(ids, x)'}.")
        places = {name: self._places(name, ids) for name, ids in given.items()}
        for name, own in places.items():
            for row in np.flatnonzero(own < 0)[:1]:
                label = labels_in(given[name])[row : row + 1].tolist()[0]
                cause = ", a level that the fit lacked or dropped, so has no effect for."
                raise RowError(f"`{name}` is {label!r}", row, cause)
        total, free = self._sums(given, places)
        if (loose := np.abs(free) > _LOOSE).any():
            raise RowError(
                "The fit does not determine the sum of the effects",
                loose.argmax(),
                ", since no chain of its rows links those levels.",
            )
        return np.asarray(total)

    def where_known(self, given: dict[str, np.ndarray]) -> np.ndarray:
        """`at`, for what `read_effects` gives, with NaN in place of a refusal."""
        total, free = self._sums(given, {k: self._places(k, ids) for k, ids in given.items()})
        return np.where(np.abs(free) > _LOOSE, np.nan, total)

    def _sums(self, given: dict[str, np.ndarray], places: dict[str, np.ndarray]) -> list[Any]:
        """Of the values, and of their free change."""
        times = {k: ids["covariate"] if is_slope(ids) else 1 for k, ids in given.items()}
        return [
            sum(np.append(x[k], np.nan)[places[k]] * times[k] for k in places)
            for x in (self.values, self.free)
        ]

    def _places(self, name: str, ids: np.ndarray) -> np.ndarray:
        """−1 for a level that the fit lacks."""
        levels, ids = self.levels[name], labels_in(ids)
        kind = None if ids.dtype.kind == levels.dtype.kind else object
        codes = factorize(np.concatenate([ids, levels], dtype=kind), f"`{name}`")[1]
        places = np.full(codes.max() + 1, -1)
        places[codes[len(ids) :]] = np.arange(len(levels))
        return places[codes[: len(ids)]]

    def __repr__(self) -> str:
        return f"Effects({', '.join(f'{k}: {len(v):,} levels' for k, v in self.levels.items())})"
