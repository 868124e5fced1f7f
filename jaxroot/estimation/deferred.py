"""Parts of a result that take a pass over the rows, and so wait until they are used."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from jaxroot.absorbed.effects import Effects
from jaxroot.core.arrays import PyTree
from jaxroot.estimation.sample import Sample
from jaxroot.models.survival import BaselineHazard

T = TypeVar("T")


@dataclass(eq=False)
class Deferred(Generic[T]):
    value: T | None = None
    pending: Callable[[], T | None] | None = None

    @classmethod
    def of(cls, function: Callable[..., T | None], *args: PyTree) -> "Deferred[T]":
        return cls(pending=functools.partial(function, *args))

    def __call__(self) -> T | None:
        if self.pending:
            self.value, self.pending = self.pending(), None
        return self.value


def baseline_of(sample: Sample, theta: PyTree) -> BaselineHazard:
    return sample.H.baseline_hazard(theta, sample.prepared())


def effects_of(sample: Sample, theta: PyTree, dropped: Mapping[str, np.ndarray]) -> Effects:
    """`dropped` holds the ids of the rows left out. A level that has no others gets NaN."""
    found = sample.prepared(lazily=True).effects(sample.H, theta)
    for name, ids in dropped.items():
        idle = set(ids.tolist()).difference(found.levels[name].tolist()) if len(ids) else set()
        firsts = {one: row for row, one in enumerate(ids.tolist()) if one in idle}
        found.levels[name] = np.concatenate([found.levels[name], ids[list(firsts.values())]])
        found.values[name] = np.pad(found.values[name], (0, len(idle)), constant_values=np.nan)
        found.free[name] = np.pad(found.free[name], (0, len(idle)), constant_values=np.nan)
    return found
