"""From times as users hold them to whole numbers of periods."""

import datetime

import numpy as np

_FULL = 0.5  # the least share of a grid's points that must be used, for it to be the calendar


def number_periods(distinct: np.ndarray) -> tuple[np.ndarray, str]:
    """The period of each of some different times, from zero; and a remark on any gaps."""
    if len(distinct) < 2:
        raise ValueError("`time` is the same in every row, so there is nothing to lag.")
    times = _as_numbers(distinct)
    periods = _on_grid(times - times.min())
    if periods is None or len(times) < _FULL * (periods.max() + 1):
        return np.unique(times, return_inverse=True)[1], (
            "The times are not evenly spaced, so each distinct time is one period after the last."
        )
    empty = int(periods.max()) + 1 - len(np.unique(periods))
    return periods, f"Periods with no rows, which lags count too: {empty:,}." if empty else ""


def _on_grid(times: np.ndarray) -> np.ndarray | None:
    if times.dtype.kind != "f" or (np.all(times % 1 == 0) and times.max() < 2**62):
        whole = times.astype(np.int64)
        return whole // max(np.gcd.reduce(whole), 1)
    # Fractions such as 2001.083 are rounded, so each gap is counted by itself.
    ordered, places = np.unique(times, return_inverse=True)
    steps = np.diff(ordered) / np.diff(ordered).min()
    if np.abs(steps - steps.round()).max() > 0.1 or steps.sum() > 2**62:
        return None
    return np.cumsum([0, *steps.round()]).astype(np.int64)[places]


def _as_numbers(times: np.ndarray) -> np.ndarray:
    if times.dtype.kind == "O":
        times = _from_objects(times.tolist())
    if times.dtype.kind == "M":
        return _by_calendar(times)
    if times.dtype.kind not in "iufm":
        raise TypeError(
            f"`time` must hold numbers, dates or periods, not {times[:1].tolist()[0]!r}. Convert "
            "text with pandas.to_datetime."
        )
    return times.astype(float if times.dtype.kind == "f" else np.int64)


def _from_objects(times: list) -> np.ndarray:
    if all(hasattr(time, "ordinal") for time in times):  # pandas' periods
        return np.array([time.ordinal for time in times])
    if all(isinstance(time, datetime.datetime) for time in times):
        # Over a change of the clocks, days are even by the wall and hours by UTC.
        by_wall = len({time.time() for time in times}) == 1 or times[0].tzinfo is None
        times = [(t if by_wall else t.astimezone(datetime.UTC)).replace(tzinfo=None) for t in times]
    return np.array(times, "M8[us]" if all(isinstance(t, datetime.date) for t in times) else None)


def _by_calendar(times: np.ndarray) -> np.ndarray:
    """Months differ in length, and data with no weekends has a week of five days."""
    months, days = times.astype("M8[M]"), times.astype("M8[D]")
    if len(np.unique(days)) < len(days):
        return times.astype(np.int64)
    if len(np.unique(months)) == len(months) and np.diff(np.sort(days)).min().astype(int) > 20:
        is_weeks = np.ptp(np.diff(np.sort(days))).astype(int) == 0
        return (days if is_weeks else months).astype(np.int64)
    if np.is_busday(days).all() and np.diff(np.sort(days)).min().astype(int) == 1:
        return np.busday_count(days.min(), days)
    return days.astype(np.int64)
