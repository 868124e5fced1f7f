"""Newey and West's variance: of one series, within the groups of a panel, or across them."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, add_at, pick, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import known, surely
from jaxroot.data.source import Source
from jaxroot.data.table import is_typed_out
from jaxroot.equations.setup import Setup
from jaxroot.inference.rows import Block, Influence, check_order
from jaxroot.inference.variances.clusters import Grouping, numbered, read_ids, wrong_length
from jaxroot.inference.variances.dependence import checked_blocks, of_rows
from jaxroot.inference.variances.leverage import Leverage
from jaxroot.inference.variances.periods import number_periods

_TIMES = "date", "period", "timedelta"  # how pandas' names for kinds of time begin


@dataclass(frozen=True)
class Lags:
    """Rows in time order. A subclass places them in time by other means."""

    count: int
    cells: Grouping | None = None  # the rows that share a group and a period, if any do
    df: float | None = None
    remarks: tuple[str, ...] = ()

    def variance(self, source: Source, influence: Influence | Leverage) -> Array:
        if not self.count:
            return of_rows(source, influence)
        check_order(source, influence, "`lags`")
        return _in_order(checked_blocks(source, influence), self.count)


@dataclass(frozen=True, kw_only=True)
class PanelLags(Lags):
    """Groups laid end to end on one line of time, too far apart for any lag to join them."""

    codes: np.ndarray  # each row's cell
    places: np.ndarray  # each cell's place on the line, in increasing order
    option: str  # the argument to blame if the rows do not match
    timed: bool  # whether the places come from times, or only from the rows' order

    def variance(self, source: Source, influence: Influence | Leverage) -> Array:
        """A window's sum changes only when a cell enters or leaves it."""
        check_order(source, influence, f"`{self.option}`")
        sums = self._sums(checked_blocks(source, influence))
        running = xp.cumsum(xp.pad(sums, [(1, 0), (0, 0)]), axis=0)
        leaving = self.places + self.count + 1
        events = np.union1d(self.places, leaving)
        entered, left = (np.searchsorted(x, events[:-1], "right") for x in (self.places, leaving))
        windows = running[entered] - running[left]
        return (windows.T * np.diff(events).astype(sums.dtype)) @ windows / (self.count + 1)

    def _sums(self, blocks: Iterable[Block]) -> Array:
        sums, rows = None, 0
        for values, count, _ in blocks:
            codes = self.codes[rows : (rows := rows + len(values))]
            if len(codes) < len(values):
                raise wrong_length(len(self.codes), "more", self.option)
            if not self.timed:
                values = _once_each(values, count)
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
        _check_time_order(data, groups)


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


def _check_time_order(data: PyTree, groups: Array) -> None:
    """Refuse pandas objects whose index shows that neighbouring rows are not neighbours in time."""
    for leaf in jax.tree.leaves(data, is_leaf=is_typed_out):
        if not hasattr(leaf, "iloc"):
            continue
        levels = [leaf.index.get_level_values(i) for i in range(leaf.index.nlevels)]
        varying = [level for level in levels if len(levels) == 1 or level.nunique() > 1]
        if len(varying) > 1 and groups is None:
            raise ValueError(
                f"`lags` is for one time series, but the index has levels {list(leaf.index.names)}"
                ", as a panel does, so lags would run from one unit into the next. Give `time=` "
                "and `groups=`, or use `clusters=` with each row's unit. If the rows are one "
                "series in time order, drop the index with `.reset_index(drop=True)`."
            )
        for index in varying:
            # Unnamed numbers are only old positions, which sorting by a column leaves in any order.
            named = index.name is not None and index.dtype.kind in "iuf"
            if (named or index.inferred_type.startswith(_TIMES)) and not _is_sorted(index, groups):
                raise ValueError(
                    "`lags` needs the rows in time order, but the index is not sorted. Give "
                    "`time=`, or use `.sort_index()`; for a panel, add `groups=`. If the index is "
                    "not time, drop it with `.reset_index(drop=True)`."
                )


def _is_sorted(index: PyTree, groups: Array) -> bool:
    if groups is not None and known(groups) is not None and np.shape(groups) == index.shape:
        index = index.to_series().groupby(np.asarray(groups), sort=False)
    return bool(np.all(index.is_monotonic_increasing | index.is_monotonic_decreasing))


def _once_each(values: Array, count: Array) -> Array:
    single = (count == 0) | (count == 1)
    if surely(~single.all()):
        raise ValueError(
            "`lags` needs `time=` with frequency weights: repeated rows have no order in time."
        )
    return xp.where(single[:, None], values, np.nan)


def _in_order(blocks: Iterable[Block], lags: int) -> Array:
    """Bartlett's weights count the windows of lags + 1 rows that two rows share.

    So this is a sum of squares of moving sums, and costs the same whatever the lags. Rows of weight
    zero take up no time.
    """

    def squares(rows: PyTree, used: Array) -> PyTree:
        running = xp.cumsum(xp.pad(rows, [(1, 0), (0, 0)]), axis=0)
        windows = running[lags + 1 :] - running[: -lags - 1]
        windows = xp.where((np.arange(len(windows)) < used)[:, None], windows, 0)
        return windows.T @ windows

    total, tail = 0, None
    for values, count, _ in blocks:
        tail = xp.zeros((lags, values.shape[1]), values.dtype) if tail is None else tail
        values = pick(_once_each(values, count), xp.argsort(count == 0, stable=True))
        rows, used = xp.concatenate([tail, values]), xp.sum(count != 0)
        total, tail = total + squares(rows, used), pick(rows, used + np.arange(lags))
    return (total + squares(xp.pad(tail, [(0, lags), (0, 0)]), lags)) / (lags + 1)
