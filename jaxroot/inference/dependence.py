"""The variance of a sum of influences: of independent rows, of clusters, or over time."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, add_at, pick, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import in_float64, insist, is_traced, on_host
from jaxroot.core.devices import fused, stays
from jaxroot.data.cpu import one_blas_thread
from jaxroot.data.groups import factorize
from jaxroot.data.slab import Batch
from jaxroot.data.tables.series import check_time_order, long_run_squares, once_each
from jaxroot.equations.host.host_groups import sums_by_group
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import sum_of_squares
from jaxroot.inference.clusters import (
    Clusters,
    Grouping,
    one_cluster,
    ranks_within,
    read_clusters,
    read_ids,
    wrong_length,
)
from jaxroot.inference.influence import Influence
from jaxroot.inference.remarks import Remarks, warning

_FULL = 0.5  # the least share of a grid's points that must be used, for it to be the calendar


class Term(NamedTuple):
    """One term of a variance, from the influences s of some units."""

    squares: Array  # Σ ssᵀ
    sums: Array = np.zeros((0, 0))  # s, for each cluster that is kept apart
    weights: Array = np.zeros(0)  # of those clusters
    units: Scalar = 0  # how many clusters have any weight


@dataclass(frozen=True)
class Lags:
    """Newey and West's. A panel's groups lie end to end in time, too far apart for any lag."""

    count: int
    cells: Grouping | None = None  # of one group and period; None for one series in order
    places: Array | None = None  # each cell's on that line of time, in increasing order
    is_timed: bool = False  # whether those come from times, or only from the rows' order

    @property
    def shared_cells(self) -> Grouping | None:
        return self.cells if self.cells and self.cells.size < len(self.cells.codes) else None

    def squares(self, rows: Iterable[Batch]) -> Array:
        """Bartlett's weights count the windows of lags + 1 periods that two cells share."""
        if self.cells is None or self.places is None:
            return long_run_squares(((x.leaves[0], x.count) for x in rows), self.count)
        if not self.is_timed:
            rows = (x._replace(leaves=[once_each(x.leaves[0], x.count)]) for x in rows)
        (cells,) = sum_by([self.cells], rows)
        # A window's sum changes only when a cell enters or leaves it.
        running = xp.cumsum(xp.pad(cells.sums, [(1, 0), (0, 0)]), axis=0)
        leaving = self.places + self.count + 1
        events = np.union1d(self.places, leaving)
        entered, left = (np.searchsorted(x, events[:-1], "right") for x in (self.places, leaving))
        windows = running[entered] - running[left]
        return sum_of_squares(windows, np.diff(events).astype(windows.dtype)) / (self.count + 1)


@dataclass(frozen=True, eq=False)
class Dependence:
    """Which rows may share noise. By default none do."""

    groupings: Sequence[Grouping] = ()
    lags: Lags | None = None
    own_df: float | None = None  # if its periods or its design set the degrees of freedom
    remarks: Remarks = Remarks()

    is_centred = False  # whether the units' sums are taken about their mean
    name = ""  # of its covariance, if that takes no correction

    def on(self, setup: Setup, data: PyTree, mesh: Mesh | None) -> "Dependence":
        """With all that it needs of the rows."""
        return self

    @property
    def ways(self) -> list[Grouping]:
        """The single ways of clustering."""
        return [way for way in self.groupings if len(way.ids) == 1]

    @property
    def units(self) -> Sequence[Grouping | None]:
        """The kinds of unit whose rows are summed before any are multiplied. None is the rows."""
        return self.ways or [self.lags.shared_cells if self.lags else None]

    @property
    def is_independent(self) -> bool:
        return not (self.groupings or (self.lags and (self.lags.count or self.lags.cells)))

    def terms(
        self, influence: Influence, apart: bool = False, rows: Iterator[Batch] | None = None
    ) -> list[Term]:
        """One for each grouping, or else a single one. `rows` may stand in for the influence's.

        Clusters of one row take no room, unless they are kept `apart`.
        """
        rows = rows or influence.blocks()
        if self.is_independent:
            return [Term(sum((sum_of_squares(x.leaves[0], x.count) for x in rows), np.float32(0)))]
        _check_order(influence, "lags" if self.lags else "clusters")
        if self.lags:
            return [Term(self.lags.squares(rows))]
        terms = sums_by(self.groupings, influence, apart)
        for term in terms:
            insist(term.units >= 2, one_cluster)
        return terms

    def counts(self, terms: Sequence[Term]) -> tuple[Scalar, ...]:
        """How many clusters each way has."""
        return tuple(term.units for term in terms[: len(self.ways)])

    def df(self, counts: Sequence[Scalar], otherwise: Scalar | None = None) -> Scalar | None:
        """Its own, or one less than the fewest clusters, if there are any."""
        return self.own_df or (xp.min(xp.array(counts)) - 1.0 if counts else otherwise)

    def variance(
        self, terms: Sequence[Term], adjust: bool = False, by_fewest: bool = False
    ) -> Array:
        """By inclusion and exclusion. To `adjust` is to multiply a term by G/(G − 1)."""
        if not self.groupings:
            return terms[0].squares
        total, fewest = np.float32(0), xp.min(xp.array([term.units for term in terms]))
        for way, term in zip(self.groupings, terms, strict=True):
            count = fewest if by_fewest else term.units
            factor = xp.where(count > 1, count / (count - 1) if adjust else 1, np.nan)
            total = total + way.sign * factor.astype(term.squares.dtype) * term.squares
        return total


def read_dependence(
    clusters: Clusters | Dependence, setup: Setup, data: PyTree, mesh: Mesh | None
) -> Dependence:
    """From the argument `clusters`, which `estimate` makes a survey's design."""
    if isinstance(clusters, Dependence):
        return clusters.on(setup, data, mesh)
    return Dependence(read_clusters(clusters, setup, data, mesh))


def sums_by(groupings: Sequence[Grouping], influence: Influence, apart: bool = True) -> list[Term]:
    """Each cluster's sum of influences."""
    return _by_products(influence, groupings) or sum_by(groupings, influence.blocks(), apart)


def sum_by(groupings: Sequence[Grouping], rows: Iterable[Batch], apart: bool = True) -> list[Term]:
    """Each cluster's sum of count·values, for several groupings in one pass."""
    sizes, ids = [x.size if apart else x.shared for x in groupings], len(groupings[0].codes)
    seen = 0
    totals: list[_Totals] = []
    with one_blas_thread():
        for block in rows:
            if (seen := seen + int(np.sum(block.index >= 0))) > ids:
                raise wrong_length(ids, "more", groupings[0].option)
            width = 1 + block.leaves[0].shape[1]
            totals = totals or [_Totals(np.zeros((size + 1, width))) for size in sizes]
            for i, way in enumerate(groupings):
                coded = block._replace(index=pick(way.codes, block.index))
                totals[i] = _added(totals[i], coded, has_singles=sizes[i] < way.size)
    if seen < ids:
        raise wrong_length(ids, f"{seen:,}", groupings[0].option)
    return [_term(way, x.kept[:-1], *x[1:]) for way, x in zip(groupings, totals, strict=True)]


class _Totals(NamedTuple):
    kept: Array  # each cluster's weight, and then its sums. The last row takes those not kept.
    squares: Scalar = 0.0  # of those others
    singles: Scalar = 0  # how many they are


@fused
def _added(totals: _Totals, block: Batch, *, has_singles: bool) -> _Totals:
    """The block's `index` is each row's cluster."""
    (kept, squares, singles), spare, codes = totals, len(totals.kept) - 1, block.index
    both = xp.column_stack([block.weight, block.leaves[0] * block.count[:, None]])
    if has_singles:
        rest = both * (codes >= spare)[:, None]
        squares, singles = squares + rest[:, 1:].T @ rest[:, 1:], singles + xp.sum(rest[:, 0] > 0)
    return _Totals(add_at(kept, xp.minimum(codes, spare), both), squares, singles)


def _term(grouping: Grouping, totals: Array, squares: Scalar = 0, singles: Scalar = 0) -> Term:
    totals = totals if stays(totals) else in_float64(totals)
    weights, sums = in_float64(totals[:, 0]), totals[:, 1:]
    units = (xp.sum(weights > 0) + on_host(singles)) * grouping.is_complete
    return Term(in_float64(sums.T @ sums + squares), sums, weights, units)


def _by_products(influence: Influence, groupings: Sequence[Grouping]) -> list[Term]:
    """The same with no row of H formed, where H allows it."""
    problem, ways = influence.problem, [(way.codes, way.size) for way in groupings]
    tables = problem.source.rows and not problem.diagonal and problem.source.tables()
    found = tables and sums_by_group(problem.equation, next(tables), influence.theta, ways)
    terms = []
    for way, (weight, sums) in zip(groupings, found or (), strict=False):
        sums = sums @ influence.bread.T / influence.mass
        if influence.centre is not None:
            sums -= np.outer(weight / influence.mass, influence.centre)
        terms.append(_term(way, np.column_stack([in_float64(weight), sums])))
    return terms


def _check_order(influence: Influence, option: str) -> None:
    """A Stream may shuffle its rows on each pass, which a use of their order cannot allow."""
    if influence.problem.source.rows is not None:
        return
    first, second = (next(influence.rows()).leaves[0] for _ in range(2))
    if not np.allclose(first[: len(second)], second[: len(first)], 1e-3, 1e-3 * abs(first).max()):
        raise ValueError(f"`{option}` needs a Stream that gives its rows in one order each pass.")


def check_lags(
    lags: int | str | None,
    clusters: Clusters,
    time: ArrayLike | None,
    groups: ArrayLike | None,
    data: PyTree,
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
    time: ArrayLike | None,
    groups: ArrayLike | None,
    setup: Setup,
    data: PyTree,
    mesh: Mesh | None,
    n: Scalar,
) -> Dependence | None:
    if lags is None:
        return None
    if time is None and groups is None:
        rows = setup.problem.source.rows if is_traced(n) else round(float(n))
        return Dependence(lags=Lags(_chosen(lags, rows or 0, "rows")))
    given = {name: way for name, way in (("groups", groups), ("time", time)) if way is not None}
    if is_traced(given):
        raise TypeError("`time` and `groups` cannot be traced. Close over them as NumPy arrays.")
    ids = {name: read_ids([way], name, setup, data, mesh)[0] for name, way in given.items()}
    if len({len(way) for way in ids.values()}) > 1:
        raise ValueError("`time` and `groups` have different lengths.")
    return _panel(lags, ids, setup)


def _panel(asked: int | str, ids: dict[str, np.ndarray], setup: Setup) -> Dependence:
    units = factorize(ids["groups"], "`groups`")[1] if "groups" in ids else np.int64(0)
    if is_timed := "time" in ids:
        times, codes = factorize(ids["time"], "`time`")
        periods, remark = number_periods(times)
        periods, remarks = periods[codes], Remarks([remark] * bool(remark))
    else:
        periods, remarks = ranks_within(units), Remarks()
    span = int(periods.max()) + 1
    lags = _chosen(asked, span, "periods")
    places, codes = np.unique(units * (span + lags) + periods, return_inverse=True)
    size, df = len(places), None
    if "groups" in ids:
        remarks += [f"Lags run within each of {np.max(units) + 1:,} groups."]
        if lags and 2 * np.sum(np.diff(places) <= lags) < size - np.max(units) - 1:
            remarks += warning(
                f"most rows are more than {lags} periods from the next of their group, so "
                "the lags do little. Number the periods, or use `clusters=`."
            )
    elif size < len(codes):
        remarks += [f"Driscoll–Kraay: the rows are summed in each of {size:,} periods."]
        df = size - 1.0
    labels = codes if "groups" in ids else ids["time"]
    cells = Grouping(codes, size, size, (labels,), setup.nuisance.nested(codes), [*ids][-1])
    return Dependence((), Lags(lags, cells, places, is_timed), df, remarks)


def _chosen(lags: int | str, length: int, units: str) -> int:
    """Newey and West's rule of thumb, if `lags` is "auto"."""
    if isinstance(lags, str):
        return min(int(4 * (length / 100) ** (2 / 9)), length - 1)
    if lags >= length:
        raise ValueError(f"`lags` must be less than the {length:,} {units}, not {lags:,}.")
    return int(lags)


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
