"""Variances that the data cannot estimate, because one row or cluster alone fits a parameter.

A unit's part M of A⁻¹A then has an eigenvalue of 1. Its noise moves θ along that eigenvector and
leaves no residual, so every sandwich and bootstrap misses it. An exact fit or an equation with no
noise leaves no residual either, but all the rows share its leverage.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, pick, xp
from jaxroot.core.control import frozen, known, when
from jaxroot.core.floats import or_one
from jaxroot.equations.parameters import listed
from jaxroot.inference.algebra import without
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.leverage import NEARLY, Leverage, Units, lone_directions

_SUSPECT = 0.1  # a leverage that screening puts below this is not 1


class LeverageOne(NamedTuple):
    """The results whose variance is unknown, and the unit that is most to blame."""

    touched: Array = np.False_
    blame: Array = -1  # how many results that unit touches; −1 if no unit has leverage 1
    unit: Array = -1
    way: Grouping | None = None  # unless it is a row
    nearly: bool = False  # whether a leverage near 1 was enough

    @classmethod
    def among(
        cls, units: Units, leverage: Leverage, readout: Array, way: Grouping | None
    ) -> "LeverageOne":
        """The results are readout·θ."""
        vectors = lone_directions(units, leverage.units)
        readout = frozen(readout) * leverage.units
        readout = readout / or_one(xp.abs(readout).max(axis=1))[:, None]
        moved = xp.abs(vectors @ readout.T) > xp.minimum(10 * leverage.margin, 0.1)
        blame = xp.where(xp.any(vectors != 0, axis=1), moved.sum(axis=1), -1)
        return cls(moved.any(axis=0), blame.max(), pick(units.places, blame.argmax()), way)

    @property
    def found(self) -> Array:
        """Whether any unit has leverage 1, even if it touches no result."""
        return self.blame >= 0

    @property
    def culprit(self) -> str:
        return f"Cluster {self.way.label(self.unit)}" if self.way else f"Row {self.unit}"

    def joined(self, other: "LeverageOne") -> "LeverageOne":
        is_worse = other.blame > self.blame
        return LeverageOne(
            self.touched | other.touched,
            xp.maximum(self.blame, other.blame),
            xp.where(is_worse, other.unit, self.unit)[()],
            other.way if known(is_worse) else self.way,
            self.nearly or other.nearly,
        )

    def hide(self, cov: Array) -> Array:
        return without(cov, self.touched | np.zeros(len(cov), bool))

    def remarks(self, names: Sequence[str]) -> tuple[str, ...]:
        if not known(xp.any(self.touched)):
            return ()
        size = f"above {1 - NEARLY}: it almost" if self.nearly else "1: it"
        return (
            f"Warning: the variance of {listed(names, 1.0 * self.touched)} cannot be estimated, "
            f"and is NaN. {self.culprit} has leverage {size} alone determines some combination of "
            "the parameters, so its residuals say nothing of its noise.",
        )


def is_suspect(cov: Array, mean: Array, rounding: Array, eps: float) -> Array:
    """Whether some combination of a sum may come from one term, whose square is its variance.

    This needs no pass over the data, and clears nearly every fit.
    """
    cov, mean, rounding = frozen((cov, mean, rounding))
    spread = or_one(xp.sqrt(xp.diagonal(cov)))
    rest = (cov - xp.outer(mean, mean) - xp.diag(rounding**2)) / spread / spread[:, None]
    factor = xp.linalg.cholesky(rest - 100 * eps * np.eye(len(cov), dtype=rest.dtype))
    return ~xp.isfinite(factor).all()


def search(leverage: Leverage, way: Grouping | None, suspect: Array, readout: Array) -> LeverageOne:
    """Look at the clusters of a `way`, or at the rows, if they are `suspect`."""
    nothing, readout = LeverageOne(np.zeros(len(readout), bool)), leverage.widened(readout)

    def look() -> tuple[Array, ...]:
        screened = (fixed := leverage.frozen()).screened(way, _SUSPECT)
        found = fixed.of_units(way, screened and screened.chosen)
        return joined([nothing, *(LeverageOne.among(x, fixed, readout, way) for x in found)])[:3]

    return LeverageOne(*when(suspect, look, nothing[:3]), way)  # type: ignore[call-arg]


def joined(findings: Iterable[LeverageOne]) -> LeverageOne:
    return functools.reduce(LeverageOne.joined, findings)
