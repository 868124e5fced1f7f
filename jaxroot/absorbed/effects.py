"""The fitted effects, and their sum for new rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxroot.absorbed.counting import Levels
from jaxroot.absorbed.projection import Dummies, Projection
from jaxroot.core.checks import RowError
from jaxroot.data.groups import as_ids, factorize
from jaxroot.inference.clusters import split


def read_effects(effects: Any) -> dict[str, np.ndarray]:
    """Copies of the ids, by name."""
    if not (named := split(effects, "effects")):
        raise ValueError("`effects` needs at least one array of ids.")
    return {name: as_ids(ids, f"`{name}`").copy() for name, ids in named.items()}


@dataclass(frozen=True, eq=False)
class Effects:
    """The value of each level. In every effect but the first, the first level's value is zero.

    Attributes:
        levels: For each effect's name, its labels. Levels whose rows were all dropped are left out.
        values: For each effect's name, the values of those levels.
        free: The same for a random change of the values that alters no fitted row.
    """

    levels: dict[str, np.ndarray]
    values: dict[str, np.ndarray]
    free: dict[str, np.ndarray]

    @classmethod
    def of(cls, factors: Sequence[Levels], kept: np.ndarray, sums: np.ndarray) -> "Effects":
        """From the sum of the effects in each row that was kept."""
        dummies = Dummies([factor.codes for factor in factors], list(map(len, factors)))
        projection, noise = Projection(dummies, 1.0 * kept), np.zeros(dummies.size)
        if factors[1:]:
            noise = np.random.default_rng(0).normal(size=dummies.size)
        rows = np.column_stack([np.where(kept, sums, 0), dummies.add(noise, np.zeros(len(kept)))])
        totals = dummies.totals(rows, projection.weight)
        values, explained = projection.fit(totals, projection.squares(rows)).T
        used = {factor.name: factor.used(kept) for factor in factors}

        def by_name(flat: np.ndarray) -> dict[str, np.ndarray]:
            pairs = zip(used.items(), dummies.spans, strict=True)
            return {name: flat[span][own] for (name, own), span in pairs}

        found = by_name(values)
        first, *others = found.values()
        for other in others:
            first += other[0]
            other -= other[0]
        levels = {factor.name: factor.labels[used[factor.name]] for factor in factors}
        return cls(levels, found, by_name(noise - explained))

    def at(self, effects: Any) -> np.ndarray:
        """Their sum in new rows, for the offset of `model.predict`. Ids go as in `Absorbed`."""
        given = read_effects(effects)
        if given.keys() != self.levels.keys():
            if len(given) != len(self.levels) or given.keys() & self.levels.keys():
                raise ValueError(f"The effects are {list(self.levels)}, not {list(given)}.")
            given = dict(zip(self.levels, given.values(), strict=True))
        if len(lengths := {len(ids) for ids in given.values()}) > 1:
            raise ValueError(f"The effects' ids differ in length: {sorted(lengths)}.")
        places = {name: self._places(name, ids) for name, ids in given.items()}
        total, free = (sum(x[k][places[k]] for k in places) for x in (self.values, self.free))
        if (loose := np.abs(free) > 1e-5).any():
            raise RowError(
                "The fit does not determine the sum of the effects",
                loose.argmax(),
                ", since no chain of its rows links those levels.",
            )
        return np.asarray(total)

    def _places(self, name: str, ids: np.ndarray) -> np.ndarray:
        levels = self.levels[name]
        kind = None if ids.dtype.kind == levels.dtype.kind else object
        codes = factorize(np.concatenate([ids, levels], dtype=kind), f"`{name}`")[1]
        places = np.full(codes.max() + 1, -1)
        places[codes[len(ids) :]] = np.arange(len(levels))
        if (unseen := (places := places[codes[: len(ids)]]) < 0).any():
            label = ids[unseen][:1].tolist()[0]
            cause = ", a level that the fit lacked or dropped, so has no effect for."
            raise RowError(f"`{name}` is {label!r}", unseen.argmax(), cause)
        return places

    def __repr__(self) -> str:
        return f"Effects({', '.join(f'{k}: {len(v):,} levels' for k, v in self.levels.items())})"
