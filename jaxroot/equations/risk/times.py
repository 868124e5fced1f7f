"""Survival times: checking them, deciding which are tied, and finding who is at risk when."""

import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.checks import RowError
from jaxroot.equations.risk.ranges import Ranges

_TIED = 1.5e-8  # R's tolerance, the square root of float64's precision


def checked_ranks(start: Array, stop: np.ndarray, event: np.ndarray) -> tuple[Array, np.ndarray]:
    """`ranks`, for times that are possible. `start` may be None."""
    for name, times in {"start": start, "time": stop}.items():
        if times is None:
            continue
        if times.dtype.kind not in "biuf":
            raise TypeError(f"The {name} must be a number, such as days, not {times.dtype}.")
        refuse(~np.isfinite(times), f"The {name} is {{}}", "Drop the row, or fill it in.", times)
        refuse(times < 0, f"The {name} is negative, {{}},", "Count from an earlier origin.", times)
    cure = "It must be 1 for an event, and 0 for a censored time."
    refuse((event != 0) & (event != 1), "The event is {}", cure, event)
    begins, ends = ranks(start, stop)
    if start is not None:
        cure = "A row covers (start, stop], so drop it or correct its times."
        refuse(begins >= ends, "The start, {}, is not before the stop, {},", cure, start, stop)
    if not event.any():
        raise ValueError("There are no events: every time is censored, so nothing can be compared.")
    return begins, ends


def refuse(faulty: np.ndarray, fault: str, cure: str, *shown: np.ndarray) -> None:
    if faulty.any():
        row = int(faulty.argmax())
        raise RowError(fault.format(*(values[row] for values in shown)), row, f". {cure}")


def ranks(start: Array, stop: np.ndarray) -> tuple[Array, np.ndarray]:
    """Whole numbers in the order of the times. Those that differ only by rounding are tied."""
    times = stop if start is None else np.concatenate([start, stop])
    if times.dtype.kind == "f" or times.max() > 2 * len(times):
        values, codes = np.unique(times, return_inverse=True)
        apart = np.ones(len(values) - 1, bool)
        if (values % 1).any():
            # Measured against the times themselves, so that a few huge ones tie no small ones.
            near = _TIED * np.minimum(values[1:], values[-1] - values[0])
            apart = np.diff(values) > np.maximum(near, np.finfo(values.dtype).eps * values[1:])
        times = np.concatenate([[0], np.cumsum(apart)])[codes]
    times = times.astype(np.int32, copy=False)
    return None if start is None else times[: len(stop)], times[-len(stop) :]


class RiskSets:
    """A slot for each time at which a stratum has an event.

    A stratum has a block of 2ᵏ slots to itself, the first of which stays empty.

    Attributes:
        strata: Each row's stratum, from zero.
        events: The rows that end in an event.
        slots: The slot of each of those.
        survived: The slots at which each row is at risk and has no event.
    """

    def __init__(self, start: Array, stop: np.ndarray, event: np.ndarray, strata: Array) -> None:
        start, stop = ranks(start, stop)
        self.strata, self.leaders = np.zeros(len(stop), int), np.zeros(1, int)
        if strata is not None:
            _, self.leaders, self.strata = np.unique(strata, return_index=True, return_inverse=True)
        self.events, length = np.flatnonzero(event), int(stop.max()) + 1
        origins = np.arange(len(self.leaders) + 1) * length
        keys = np.unique((origins[self.strata] + stop)[self.events])
        before = np.searchsorted(keys, origins)

        levels = np.frexp(np.diff(before))[1].astype(int)
        order, sizes = np.argsort(-levels, kind="stable"), 1 << levels  # so that each is aligned
        bases = np.empty_like(sizes)
        bases[order] = np.cumsum(sizes[order]) - sizes[order]

        def slot_by(times: np.ndarray) -> np.ndarray:
            passed = np.searchsorted(keys, origins[self.strata] + times, side="right")
            return passed + (bases - before[:-1])[self.strata]

        first, last, whole = bases[self.strata], slot_by(stop), levels[self.strata]
        if start is not None:
            is_late = (entry := slot_by(start)) > first
            first, whole = entry + is_late, np.where(is_late, -1, whole)
        self.slots = last[self.events]
        last[self.events] -= 1
        self.survived = Ranges(first, last, whole, int(sizes.sum()))

    def centred(self, X: np.ndarray) -> np.ndarray:
        """X less one row of each stratum, which changes no comparison within a risk set."""
        leaders = X[self.leaders]
        leaders = leaders[self.strata] if len(leaders) > 1 else leaders
        return np.subtract(X, leaders, dtype=float, order="C")
