"""Newey and West's variance: of one series, within the groups of a panel, or across them."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, add_at, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import known
from jaxroot.data.tables.series import check_time_order, long_run_squares, once_each
from jaxroot.equations.setup import Setup
from jaxroot.inference.clusters import Grouping, numbered, read_ids, wrong_length
from jaxroot.inference.influence import Influences


@dataclass(frozen=True)
class Lags:
    """Rows in time order. A subclass places them in time by other means."""

    count: int
    cells: Grouping | None = None  # the rows that share a group and a period, if any do
    df: float | None = None
    remarks: tuple[str, ...] = ()
    option: str = "lags"  # the argument to blame if the rows do not match

    @property
    def uses_order(self) -> bool:
        return self.count > 0

    @property
    def periods(self) -> int | None:
        """How many sums of rows are lagged, unless that is the number of rows."""
        return None

    def variance(self, blocks: Iterable[Influences]) -> Array:
        return long_run_squares(blocks, self.count)


@dataclass(frozen=True, kw_only=True)
class PanelLags(Lags):
    """Groups laid end to end on one line of time, too far apart for any lag to join them."""

    codes: np.ndarray  # each row's cell
    places: np.ndarray  # each cell's place on the line, in increasing order
    timed: bool  # whether the places come from times, or only from the rows' order

    @property
    def uses_order(self) -> bool:
        return True

    @property
    def periods(self) -> int:
        return len(self.places)

    def variance(self, blocks: Iterable[Influences]) -> Array:
        """A window's sum changes only when a cell enters or leaves it."""
        sums = self._sums(blocks)
        running = xp.cumsum(xp.pad(sums, [(1, 0), (0, 0)]), axis=0)
        leaving = self.places + self.count + 1
        events = np.union1d(self.places, leaving)
        entered, left = (np.searchsorted(x, events[:-1], "right") for x in (self.places, leaving))
        windows = running[entered] - running[left]
        return (windows.T * np.diff(events).astype(sums.dtype)) @ windows / (self.count + 1)

    def _sums(self, blocks: Iterable[Influences]) -> Array:
        sums, rows = None, 0
        for values, count, _ in blocks:
            codes = self.codes[rows : (rows := rows + len(values))]
            if len(codes) < len(values):
                raise wrong_length(len(self.codes), "more", self.option)
            if not self.timed:
                values = once_each(values, count)
            sums = np.zeros((len(self.places), values.shape[1])) if sums is None else sums
            sums = add_at(sums, codes, values * count[:, None])
        if rows < len(self.codes):
            raise wrong_length(len(self.codes), f"{rows:,}", self.option)
        return sums


def check_lags(
    lags: int | str | None, clusters: PyTree, time: Array, groups: Array, data: PyTree
) -> None:
    if lags is None:
        if time is not None or groups is not None:
            raise ValueError(
                '`time` and `groups` are for `lags=`, which may be "auto". To allow any dependence '
                "within groups, use `clusters=`."
            )
        return
    if clusters is not None:
        raise ValueError(
            "Give `clusters` or `lags`, not both. Clusters already allow any dependence over time "
            "within each; for shocks that they share, use `lags` with `time=`."
        )
    if not isinstance(lags, str):
        check_count(lags, "lags", least=0)
    elif lags != "auto":
        raise ValueError(f'`lags` must be a whole number or "auto", not {lags!r}.')
    if lags and time is None:
        check_time_order(data, groups)


def read_lags(
    lags: int | str | None,
    time: Array,
    groups: Array,
    setup: Setup,
    data: PyTree,
    mesh: Mesh | None,
    n: Array,
) -> Lags | None:
    if lags is None:
        return None
    if time is None and groups is None:
        rows = setup.problem.source.rows if known(n) is None else round(float(n))
        return Lags(_chosen(lags, rows or 0, "rows"))
    given = {name: way for name, way in (("groups", groups), ("time", time)) if way is not None}
    if known(given) is None:
        raise TypeError("`time` and `groups` cannot be traced. Close over them as NumPy arrays.")
    ids = {name: read_ids([way], name, setup, data, mesh)[0] for name, way in given.items()}
    if len({len(way) for way in ids.values()}) > 1:
        raise ValueError("`time` and `groups` have different lengths.")
    return _panel(lags, ids)


def _panel(asked: int | str, ids: dict[str, np.ndarray]) -> PanelLags:
    timed, remarks = "time" in ids, []
    units: Array = numbered(ids["groups"], "groups") if "groups" in ids else 0
    if timed:
        _, first, codes = np.unique(numbered(ids["time"], "time"), True, True)
        periods, remark = number_periods(ids["time"][first])
        periods = periods[codes]
        remarks += [remark] * bool(remark)
    else:
        order = np.argsort(units, kind="stable")
        periods = np.empty_like(order)
        periods[order] = np.arange(len(order)) - np.searchsorted(units[order], units[order])
    span = int(periods.max()) + 1
    lags = _chosen(asked, span, "periods")
    places, codes = np.unique(units * (span + lags) + periods, return_inverse=True)
    shared, df = len(places) < len(codes), None
    if "groups" in ids:
        remarks.append(f"Lags run within each of {np.max(units) + 1:,} groups.")
        if lags and 2 * np.sum(np.diff(places) <= lags) < len(places) - np.max(units) - 1:
            remarks.append(
                f"Warning: most rows are more than {lags} periods from the next of their group, so "
                "the lags do little. Number the periods, or use `clusters=`."
            )
    elif shared:
        remarks.append(f"Driscoll–Kraay: the rows are summed in each of {len(places):,} periods.")
        df = len(places) - 1.0
    # One way, however it is labelled.
    labels = ids["time"] if len(ids) == 1 and timed else codes
    cells = Grouping(codes, len(places), len(places), (labels,)) if shared else None
    return PanelLags(
        lags, cells, df, tuple(remarks), codes=codes, places=places, option=[*ids][-1], timed=timed
    )


def _chosen(lags: int | str, length: int, units: str) -> int:
    """Newey and West's rule of thumb, if `lags` is "auto"."""
    if isinstance(lags, str):
        return min(int(4 * (length / 100) ** (2 / 9)), length - 1)
    if lags >= length:
        raise ValueError(f"`lags` must be less than the {length:,} {units}, not {lags:,}.")
    return int(lags)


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
