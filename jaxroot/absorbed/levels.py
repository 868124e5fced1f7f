"""Each row's level in each effect, and the rows that tell nothing about the slopes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.data.tables.frames import column_names, column_values
from jaxroot.inference.clusters import numbered


@dataclass(frozen=True)
class Factor:
    name: str
    labels: np.ndarray
    codes: np.ndarray  # each row's place among the labels

    @classmethod
    def of(cls, name: str, ids: np.ndarray, present: np.ndarray) -> "Factor":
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

    def used(self, kept: np.ndarray) -> np.ndarray:
        """Whether each level has one of these rows."""
        return np.bincount(self.codes[kept], minlength=len(self)) > 0

    def is_within(self, clusters: np.ndarray, kept: np.ndarray) -> bool:
        """Whether each level lies in a single cluster."""
        codes, clusters, homes = self.codes[kept], clusters[kept], np.empty(len(self), int)
        homes[codes] = clusters
        return bool(np.all(homes[codes] == clusters))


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
    return {name: _as_ids(ids, name) for name, ids in named.items()}


def _as_ids(given: Any, name: str) -> np.ndarray:
    # NumPy would turn a NaN among strings into text, and read through a mask.
    is_listed = isinstance(given, list | tuple) or np.ma.is_masked(given)
    ids = np.array(np.ma.array(given, object).tolist(), object) if is_listed else given
    if (ids := np.array(column_values(ids))).ndim != 1:
        raise ValueError(
            f"`{name}` needs an id for each row, like frame['firm'], but has shape {ids.shape}."
        )
    return ids


def coded(ids: np.ndarray, name: str) -> np.ndarray:
    """A code from zero for each different id. Small integers need no sorting."""
    if ids.dtype.kind != "i" or int(ids.max()) - int(ids.min()) > 4 * len(ids):
        return numbered(ids, name).astype(np.int32)
    shifted = np.subtract(ids, ids.min(), dtype=np.intp)
    return (np.cumsum(np.bincount(shifted) > 0, dtype=np.int32) - 1)[shifted]


def informative(
    factors: Sequence[Factor], kept: np.ndarray, count: Array, edges: Array
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay; and which of the others went as the only observation of a level.

    A level also goes if all its rows have `edges` of +1, or all −1: its effect is then infinite.
    Dropping a level of one effect can leave a level of another in either state.
    """
    kept, alone = kept.copy(), np.zeros_like(kept)
    sizes = kept * (np.int8(1) if count is None else np.int8(1) + (count > 1))

    def tally(factor: Factor, rows: Array) -> np.ndarray:
        """For each level, the observations at the lower edge, at neither, and at the upper."""
        cells = factor.codes[rows] + len(factor) * (edges[rows].astype(np.intp) + 1)
        return np.bincount(cells, sizes[rows], 3 * len(factor)).reshape(3, -1)

    tallies = [tally(factor, slice(None)) for factor in factors]
    while True:
        going = np.zeros_like(kept)
        for factor, (low, middle, high) in zip(factors, tallies, strict=True):
            total = low + middle + high
            if (idle := (total == 1) | ((total > 0) & (total == np.maximum(low, high)))).any():
                going |= kept & idle[factor.codes]
                alone |= kept & (total == 1)[factor.codes]
        if not (rows := np.flatnonzero(going)).size:
            return kept, alone
        kept[rows] = False
        tallies = [old - tally(factor, rows) for factor, old in zip(factors, tallies, strict=True)]
