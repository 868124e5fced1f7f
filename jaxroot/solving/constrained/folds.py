"""The folds of a cross-validation."""

from typing import Any

import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.checks import check_count
from jaxroot.data.source import Rows
from jaxroot.equations.setup import Setup


def read_folds(setup: Setup, folds: Array, seed: int) -> dict[Any, np.ndarray]:
    """The rows of each fold. Those of weight zero are in none."""
    setup.nuisance.check_rows("`folds`")
    if not isinstance(source := setup.problem.source, Rows):
        raise ValueError("`folds` needs the data in memory on one device, not a Stream or a mesh.")
    present = np.ones(source.rows, bool) if source.count is None else np.asarray(source.count) > 0
    if np.ndim(folds) == 0:
        check_count(folds, "folds", least=2)
        if folds > present.sum():
            raise ValueError(f"There are {folds:,} folds, but only {present.sum():,} rows.")
        count, folds = folds, np.zeros(source.rows, int)
        folds[present] = np.random.default_rng(seed).permutation(present.sum()) % count
    if (folds := np.asarray(folds)).shape != (source.rows,):
        raise ValueError(f"`folds` has shape {folds.shape}, but there are {source.rows:,} rows.")
    if (missing := present & ((folds != folds) | np.array([fold is None for fold in folds]))).any():
        raise ValueError(f"`folds` is missing in row {missing.argmax()}. Give every row a fold.")
    if len(labels := np.unique(folds[present]).tolist()) < 2:
        raise ValueError("`folds` must name at least two folds.")
    return {label: present & (folds == label) for label in labels}
