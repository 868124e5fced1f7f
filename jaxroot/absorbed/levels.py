"""Each row's level in each effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxroot.core.arrays import Array, raise_at, sum_by, xp
from jaxroot.data.groups import as_ids, factorize
from jaxroot.data.tables.frames import column_names


@dataclass(frozen=True)
class Levels:
    name: str
    labels: np.ndarray
    codes: np.ndarray  # each row's place among the labels

    @classmethod
    def of(cls, name: str, ids: np.ndarray, present: np.ndarray) -> "Levels":
        if len(ids) != len(present):
            raise ValueError(
                f"`{name}` has {len(ids):,} ids, but the data has {len(present):,} rows."
            )
        codes = coded(ids if present.all() else np.where(present, ids, ids[present.argmax()]), name)
        examples = np.empty(codes.max() + 1, int)
        examples[codes[present]] = np.flatnonzero(present)
        return cls(name, ids[examples], codes)

    def __len__(self) -> int:
        return len(self.labels)

    def used(self, kept: Array) -> Array:
        """Whether each level has one of these rows."""
        return sum_by(self.codes, kept.astype(np.int32), len(self)) > 0

    def is_within(self, clusters: Array, kept: Array) -> Array:
        """Whether the kept rows of each level lie in a single cluster."""
        own = xp.where(kept, clusters, -1)
        homes = raise_at(np.full(len(self), -1, own.dtype), self.codes, own)  # quick in one type
        return xp.all(~kept | (homes[self.codes] == clusters))


def read_effects(effects: Any) -> dict[str, np.ndarray]:
    """Copies of the ids, by name: from one array, or a tuple, dict or frame of them."""
    if isinstance(effects, Mapping):
        named = {str(name): ids for name, ids in effects.items()}
    elif hasattr(effects, "columns"):
        named = {
            str(name): effects[name] for name in getattr(effects, "column_names", effects.columns)
        }
    else:
        if isinstance(effects, tuple | list):
            parts = effects if not effects or np.ndim(effects[0]) else [effects]
        else:
            parts = effects.T if np.ndim(effects) == 2 else [effects]
        names = [(column_names(ids) or [f"effects[{i}]"])[0] for i, ids in enumerate(parts)]
        if len(set(names)) < len(names):
            names = [f"effects[{i}]" for i in range(len(parts))]
        named = dict(zip(names, parts, strict=True))
    if not named:
        raise ValueError("`effects` needs at least one array of ids.")
    return {name: as_ids(ids, f"`{name}`").copy() for name, ids in named.items()}


def coded(ids: np.ndarray, name: str) -> np.ndarray:
    return factorize(ids, f"`{name}`", dtype=np.int32)[1]
