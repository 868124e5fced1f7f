"""Each row's unit and period, by which `lag` finds the row before it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxroot.core.arrays import Array, PyTree
from jaxroot.estimation.formulas.columns import has_order
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.inference.lags import number_periods

_UNIT, _PERIOD = "`lag's unit`", "`lag's period`"
_DATES = pd.DatetimeIndex, pd.PeriodIndex
_CURE = "Name the units with `groups=` and the periods with `time=`. One series needs only `time=`."


def lag(
    frame: Frame, gaps: Array, column: PyTree, offset: int = 1, *, k: int | None = None
) -> PyTree:
    """The value so many periods earlier in its unit; NaN if that row is absent, or in `gaps`."""
    units, periods = frame[_UNIT], frame[_PERIOD]
    wanted = pd.MultiIndex.from_arrays([units, periods - (offset if k is None else k)])
    rows = pd.MultiIndex.from_arrays([units, periods]).get_indexer(wanted)
    rows = np.where(np.broadcast_to(gaps, rows.shape)[rows], -1, rows)
    if np.ndim(column) == 2:
        return np.where(rows[:, None] < 0, np.nan, np.asarray(column)[rows])
    column = pd.Series(column)
    # pandas' masked types keep flags and long integers whole beside a missing value.
    column = column.convert_dtypes() if column.dtype.kind == "b" else column
    return pd.Series(column.array.take(rows, allow_fill=True)).infer_objects()


def with_periods(
    frame: Frame, roles: Mapping[str, Sequence[str]], effects: Sequence[Sequence[str]]
) -> tuple[Frame, str]:
    """The whole table with what `lag` needs, and a note that says how it is read."""
    groups = [*roles.get("groups", ()), *roles.get("unit", ())]
    timed = [*roles.get("time", ()), *roles.get("period", ())]
    absorbed = [name for term in effects for name in term]
    names = groups or [*absorbed, *roles.get("clusters", ()), *roles.get("strata", ())]
    units = {name: frame[name] for name in names if name not in timed}
    time = frame[timed[0]] if timed else _time_in(frame.index, names, bool(groups))
    if not groups and frame.index.nlevels > 1:
        levels = map(frame.index.get_level_values, range(frame.index.nlevels))
        units |= {one.name or f"index level {i}": pd.Series(one) for i, one in enumerate(levels)}
    if time is None and units and not groups:
        raise ValueError(
            f"`lag` could run from one unit into the next, since the rows are grouped by "
            f"`{next(iter(units))}`. {_CURE}"
        )
    codes = {name: pd.factorize(ids)[0] for name, ids in units.items()}
    series = np.zeros(len(frame), int)
    if time is None:
        name, unit = next(iter(codes.items()), (None, series))
        period = pd.Series(unit).groupby(unit).cumcount().to_numpy()
    else:
        period = _periods(time)
        name, unit = _unit(codes if groups else {None: series, **codes}, period, time)
    # A row with no unit or no period follows no other.
    unit = np.where((unit < 0) | (period < 0), -1 - np.arange(len(unit)), unit)
    within = f" within each {name.strip('`')}" if name else ""
    order = "in the order of the rows" if time is None else f"by {time.name or 'the index'}"
    columns = {_UNIT: pd.Series(unit), _PERIOD: pd.Series(period)}
    return frame.joined(columns), f"lag() runs{within} {order.replace('`', '')}."


def _time_in(index: pd.Index, units: Sequence[str], is_certain: bool) -> pd.Series | None:
    """The level of the index that holds periods, if that is clear."""
    if index.nlevels == 1:  # a series in order needs none
        is_in_order = index.is_monotonic_increasing and index.is_unique
        return pd.Series(index) if isinstance(index, _DATES) and not is_in_order else None
    levels = list(map(index.get_level_values, range(index.nlevels)))
    others = [level for level in levels if level.name not in units]
    if len(dates := [level for level in levels if isinstance(level, _DATES)]) == 1:
        return pd.Series(dates[0])
    is_clear = len(others) == 1 and (is_certain or others[0] is levels[-1])
    return pd.Series(others[0]) if is_clear else None


def _periods(time: pd.Series) -> np.ndarray:
    if has_order(time):
        return time.cat.codes.to_numpy(int)
    codes, distinct = pd.factorize(time)
    return np.append(number_periods(np.asarray(distinct))[0], -1)[codes]


def _unit(
    codes: Mapping[PyTree, np.ndarray], period: np.ndarray, time: pd.Series
) -> tuple[PyTree, np.ndarray]:
    """The one way of grouping the rows under which no period is repeated."""
    found: dict[bytes, PyTree] = {}
    for name, unit in codes.items():
        again = pd.MultiIndex.from_arrays([unit, period]).duplicated() & (unit >= 0) & (period >= 0)
        if name is None and not again.any():
            return name, unit
        if not again.any() and not np.array_equal(unit, pd.factorize(time)[0]):
            found.setdefault(unit.tobytes(), name)
    if len(found) == 1:
        return (name := found.popitem()[1]), codes[name]
    if found:
        raise ValueError(f"`lag` could run within {' or '.join(found.values())}. {_CURE}")
    raise ValueError(
        f"`lag` needs one row for each period of a unit, but {time[again].tolist()[0]!r} is "
        f"repeated{f' within `{name}`' if name else ''}. {_CURE}"
    )
