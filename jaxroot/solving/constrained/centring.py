"""A regression whose far columns, such as a year, are moved to zero.

Beside an intercept, such a column leaves B too few digits to step by. Moving it changes only the
intercept, so the penalties and the bounds of the slopes stay as they are.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from jaxroot.core.arrays import Array
from jaxroot.data.memory import Arrays, table_of
from jaxroot.data.table import row_dtype
from jaxroot.equations.penalty import Shrinkable
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.solving.constrained.region import Region

_FAR = 16  # standard deviations from zero
_SAMPLE = 256  # rows to judge that by


class Centred(NamedTuple):
    problem: Problem
    shift: Array = None  # of each column, if any was moved
    slopes: slice = slice(0)

    @classmethod
    def of(cls, setup: Setup, problem: Problem, region: Region) -> "Centred":
        model, source = setup.model, problem.source
        if not (isinstance(model, Shrinkable) and isinstance(source, Arrays)):
            return cls(problem)
        slopes, table = model.slopes(setup.layout), table_of(source)
        limits = region.lower[: slopes.start], region.upper[: slopes.start]
        X, *rest = table.leaves
        if not slopes.start or np.isfinite(limits).any() or not (shift := _far(X)).any():
            return cls(problem)
        if scipy.sparse.issparse(X):
            X = X.astype(shift.dtype)
            X.data -= shift[X.indices]
        else:
            X = np.asarray(X) - shift
        moved = Arrays(replace(table, leaves=[X, *rest]), setup.layout.dtype)
        return cls(replace(problem, source=moved), shift, slopes)

    def inward(self, theta: Array) -> Array:
        return self._moved(theta, 1)

    def outward(self, theta: Array) -> Array:
        return self._moved(theta, -1)

    def _moved(self, theta: Array, sign: int) -> Array:
        if self.shift is None:
            return theta
        moved, outputs = np.array(theta, float), self.slopes.start
        moved[:outputs] += sign * (self.shift @ moved[self.slopes].reshape(-1, outputs))
        return moved.astype(theta.dtype)


def _far(X: Array) -> np.ndarray:
    """A typical value of each far column, and zero for the others."""
    n, some = X.shape[0], X[:: max(X.shape[0] // _SAMPLE, 1)]
    shift, columns = np.zeros(X.shape[1:] or 1, row_dtype(X.dtype)), slice(None)
    if scipy.sparse.issparse(X):  # only a full column can move and leave X as sparse
        columns = np.flatnonzero(np.bincount(X.indices) == n)  # type: ignore[assignment]
        some = some[:, columns].toarray()
    if X.dtype != bool:
        some = np.array(some, float).reshape(len(some), -1)
        middle = np.median(some, axis=0)
        shift[columns] = np.where(np.abs(middle) > _FAR * some.std(axis=0), middle, 0)
    return shift
