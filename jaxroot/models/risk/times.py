"""Survival times: checking them, and deciding which are tied."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, Flag, xp
from jaxroot.core.checks import RowError

_TIED = 1.5e-8  # R's tolerance, the square root of float64's precision


class Times(NamedTuple):
    """A row is at risk on (start, stop]."""

    stop: Array
    event: Array
    start: Array | None
    strata: Array | None

    @property
    def all(self) -> Array:
        return self.stop if self.start is None else xp.concatenate([self.stop, self.start])

    @property
    def codes(self) -> Array:
        """The strata, of which there is one if none were given."""
        return xp.zeros_like(self.stop, np.int32) if self.strata is None else self.strata


def check_times(times: Times) -> None:
    for name, values in {"start": times.start, "time": times.stop}.items():
        if values is None:
            continue
        if values.dtype.kind not in "biuf":
            raise TypeError(f"The {name} must be a number, such as days, not {values.dtype}.")
        refuse(~np.isfinite(values), f"The {name} is {{}}", "Drop the row, or fill it in.", values)
        refuse(
            values < 0, f"The {name} is negative, {{}},", "Count from an earlier origin.", values
        )
    cure = "It must be 1 for an event, and 0 for a censored time."
    refuse((times.event != 0) & (times.event != 1), "The event is {}", cure, times.event)
    if times.strata is not None:
        refuse(times.strata != times.strata, "The stratum is missing", "Drop that row.")


def check_intervals(times: Times, ranked: Times) -> None:
    if ranked.start is not None:
        fault = "The start, {}, is not before the stop, {},"
        cure = "A row covers (start, stop], so drop it or correct its times."
        refuse(ranked.start >= ranked.stop, fault, cure, times.start, times.stop)


def refuse(faulty: np.ndarray, fault: str, cure: str, *shown: np.ndarray) -> None:
    if faulty.any():
        row = int(faulty.argmax())
        raise RowError(fault.format(*(values[row] for values in shown)), row, f". {cure}")


def as_ranks(times: Times) -> Times:
    """Checked times as whole numbers in the same order."""
    check_times(times)
    values, codes = np.unique(times.all, return_inverse=True)
    ranked = with_times(times, ranks_of(values)[codes])
    check_intervals(times, ranked)
    return ranked


def with_times(times: Times, values: Array) -> Times:
    """`values` stand in for `times.all`."""
    rows = len(times.stop)
    return times._replace(stop=values[:rows], start=None if times.start is None else values[rows:])


def ranks_of(ordered: Array, breaks: Flag = False) -> Array:
    """A number from zero for each sorted time. Those that differ only by rounding share one."""
    later, near = ordered[1:], 0
    if ordered.dtype.kind == "f":
        # Measured against the times themselves, so that a few huge ones tie no small ones.
        near = _TIED * xp.minimum(later, xp.ptp(ordered))
        near = xp.maximum(near, np.finfo(ordered.dtype).eps * later) * xp.any(ordered % 1 != 0)
    apart = (later > ordered[:-1] + near) | breaks
    return xp.cumsum(xp.pad(apart, (1, 0)), dtype=np.int32)
