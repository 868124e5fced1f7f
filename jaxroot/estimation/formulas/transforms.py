"""What a formula may call without being given it, and how those calls differ from formulaic's.

Transforms learn from weighted rows, shifts stay within a unit, and integers do not wrap round.
"""

import builtins
import contextlib
import datetime
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree
from jaxroot.estimation.formulas.columns import any_in_row, has_order
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.inference.dependence import number_periods

_MOST_REPEATED = 2**25  # rows that a function of the user's may be shown in place of their counts
_UNIT, _PERIOD = "`lag's unit`", "`lag's period`"
_DATES = pd.DatetimeIndex, pd.PeriodIndex
_CURE = "Name the units with `groups=` and the periods with `time=`. One series needs only `time=`."


def cbind(*columns: ArrayLike) -> np.ndarray:
    return np.column_stack(columns)


def Surv(*columns: ArrayLike) -> np.ndarray:
    if len(columns) not in (2, 3):
        raise ValueError("write Surv(time, event) or Surv(start, stop, event).")
    if any(np.asarray(column).dtype.kind not in "biuf" for column in columns):
        raise ValueError('times are numbers, and an event is 0 or 1, or like status == "dead".')
    return np.column_stack(columns)


_SHIFTS = "lag", "lead", "diff"
_LEARNERS = "bs cc cr cs center scale standardize poly"
_FORMULAIC = f"{_LEARNERS} C hashed I log log2 log10 exp exp2 Treatment Poly Sum Helmert Diff"
_CONTRASTS = "treatment SAS sum helmert diff poly custom"
_NUMPY = """abs absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh array cbrt ceil clip
    cos cosh digitize e exp exp2 expm1 float32 float64 floor hypot inf int32 int64 isfinite isin
    isnan log log10 log1p log2 logical_and logical_not logical_or maximum mean median minimum nan
    nan_to_num pi power reciprocal round sign sin sinh sqrt square std tan tanh trunc where"""

KNOWN: dict[str, PyTree] = {
    "cbind": cbind,
    "Surv": Surv,
    "sqrt": np.sqrt,
    **{name: lambda: None for name in _SHIFTS},  # stand-ins for `shifted`, which sees the table
    **{name: TRANSFORMS[name] for name in _FORMULAIC.split()},
    **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTRASTS.split()},
    **{f"{np_}.{name}": getattr(np, name) for np_ in ("np", "numpy") for name in _NUMPY.split()},
    **{f"pd.{name}": getattr(pd, name) for name in ("isna", "notna", "Timestamp", "Timedelta")},
    **{name: vars(builtins)[name] for name in ("abs", "bool", "float", "int", "round", "str")},
}
_FORMULAICS_LEARNERS = [KNOWN[name] for name in _LEARNERS.split()]

# By the last part of their names: functions with no step or threshold; those that read a missing
# value on purpose; and those that read the neighbouring rows.
SMOOTH = frozenset(f"{_LEARNERS} I log log2 log10 log1p exp exp2 expm1 sqrt square power".split())
FILLING = frozenset(
    """fillna ffill bfill interpolate combine_first nan_to_num isna isnull notna notnull isnan
    isfinite""".split()  # noqa: SIM905
)
SHIFTING = frozenset({"lag", "shift", "pct_change"})


def is_stateful(function: object) -> bool:
    return getattr(function, "__is_stateful_transform__", False)


def apply_stateful(
    function: PyTree, frame: Frame, text: str, /, *args: PyTree, _state: PyTree, **options: PyTree
) -> PyTree:
    """A transform such as `center`. It learns as if each row were there as often as it counts."""
    x, *rest = args
    if not is_column(x, frame):
        return function(*args, **options, _state=_state)
    is_formulaics = function in _FORMULAICS_LEARNERS and x.dtype.kind in "biuf"
    x = np.asarray(x.astype(float)) if is_formulaics else x
    if frame.counts is not None and not _state:
        counts = frame.counts * ~(any_in_row(pd.isna(x)) if is_formulaics else np.False_)
        rows = np.flatnonzero(counts) if is_formulaics else repeated(counts, text)

        def picked(value: PyTree) -> PyTree:
            return value.take(rows, axis=0) if is_column(value, frame) else value

        some, named = list(map(picked, (x, *rest))), {k: picked(v) for k, v in options.items()}
        frame.take(rows).refuse_infinite(text, some[0])
        result = function(*some, **named, _state=_state)
        if (counts == 1).all():
            return result
        if is_formulaics and (counts[rows] != 1).any():
            _weigh(function, some, named, _state, counts[rows].astype(float))
    is_bounded = function is KNOWN["bs"] and is_formulaics and frame.counts is not None
    if is_bounded and _arguments(function, args, options)["extrapolation"] == "raise":
        # A row that the knots were not learnt from may lie beyond them, and then has no value.
        x = np.where((x < _state["lower_bound"]) | (x > _state["upper_bound"]), np.nan, x)
    return function(x, *rest, **options, _state=_state)


def repeated(counts: np.ndarray, what: str) -> np.ndarray:
    """Each row's position, as often as it counts."""
    if (counts % 1).any() or counts.sum() > max(_MOST_REPEATED, len(counts)):
        raise ValueError(
            f"`{what}` must see each row as often as it counts, but the counts are fractions or "
            "too large. Use center(), scale() or fixed numbers, or add it as a column."
        )
    return np.repeat(np.arange(len(counts)), counts.astype(int))


def is_column(value: PyTree, frame: Frame) -> bool:
    return isinstance(value, pd.Series | np.ndarray) and value.shape[:1] == (len(frame),)


def _arguments(function: Callable[..., PyTree], args: PyTree, options: PyTree) -> dict[str, PyTree]:
    bound = inspect.signature(function).bind(*args, **options)
    bound.apply_defaults()
    return bound.arguments


def _weigh(
    function: Callable[..., PyTree],
    args: list[PyTree],
    options: Mapping[str, PyTree],
    state: dict[str, PyTree],
    counts: np.ndarray,
) -> None:
    """Correct the constants that formulaic learnt from one copy of each row."""
    x, given = args[0], _arguments(function, args, options)
    if "center" in state:
        if given.get("center", True) is True:
            state["center"] = np.average(x, 0, counts)
        if given.get("scale", given.get("rescale")) is True:
            deviations = x if state["center"] is None else x - state["center"]
            state["scale"] = np.sqrt(counts @ deviations**2 / (counts.sum() - state["ddof"]))
    elif "alpha" in state:  # the three-term recurrence of orthogonal polynomials
        before, now, last = np.zeros(len(x)), np.ones(len(x)), 1.0
        for k in range(given["degree"] + 1):
            norm = state["norms2"][k] = counts @ now**2
            alpha = state["alpha"][k] = counts @ (x * now**2) / norm
            before, now, last = now, (x - alpha) * now - norm / last * before, norm
    elif isinstance(given.get("constraints"), str):  # a cubic spline's mean is zero
        free = function(*args, **options, _state=state | {"constraints": None})
        state["constraints"] = np.array([[np.average(one, 0, counts) for one in free.values()]])
    elif function is KNOWN["bs"] and given["df"]:  # its inner knots are quantiles
        order = np.argsort(x)
        order = order[(x[order] >= state["lower_bound"]) & (x[order] <= state["upper_bound"])]
        ends, inner = np.cumsum(counts[order]), slice(given["degree"] + 1, -given["degree"] - 1)
        ranks = np.linspace(0, ends[-1] - 1, len(state["knots"][inner]) + 2)[1:-1]
        low, high = (
            x[order][np.searchsorted(ends, f(ranks), "right")] for f in (np.floor, np.ceil)
        )
        state["knots"][inner] = (low + ranks % 1 * (high - low)).tolist()


def _kind(value: PyTree) -> str:
    return getattr(getattr(value, "dtype", None), "kind", "O")


def widened(value: PyTree, kinds: str = "bf") -> PyTree:
    return value.astype(float) if _kind(value) in kinds else value


def operate(function: Callable[..., PyTree], *operands: PyTree) -> PyTree:
    """An operator as in mathematics: flags add up, and integers do not wrap round."""
    has_times = "M" in map(_kind, operands)

    def plain(value: PyTree) -> PyTree:
        if has_times and isinstance(value, datetime.date):
            return pd.Timestamp(value)
        if _kind(value) == "b" and function in (operator.add, operator.sub, operator.neg):
            return value * 1
        return (float if value % 1 else int)(value) if isinstance(value, Decimal) else value

    if function is operator.pow and np.any(np.less(operands[1], 0)):
        operands = widened(operands[0], "biu"), operands[1]
    return without_overflow(function, *map(plain, operands))


def without_overflow(function: PyTree, /, *args: PyTree, **options: PyTree) -> PyTree:
    """The function's result; or the same in floats, if its integers have wrapped round."""
    result = function(*args, **options)
    if _kind(result) not in "iu" or not np.size(result):
        return result
    with contextlib.suppress(Exception):  # it takes only integers, as indexing does
        if isinstance(owner := getattr(function, "__self__", None), pd.Series):
            function = getattr(widened(owner, "iu"), function.__name__)
        floats = function(*(widened(one, "iu") for one in args), **options)
        limits = np.iinfo(getattr(result.dtype, "numpy_dtype", result.dtype))
        if np.nanmin(floats) < limits.min or np.nanmax(floats) > limits.max:
            return floats
    return result


def shift_name(function: object) -> str | None:
    """Its name, if it is one of the transforms that read another period of a unit."""
    return next((name for name in _SHIFTS if function is KNOWN[name]), None)


def shifted(
    name: str, frame: Frame, gaps: Array, column: PyTree, offset: int = 1, *, k: int | None = None
) -> PyTree:
    if (k := offset if k is None else k) % 1:
        raise ValueError(f"{name}() takes a whole number of periods, not {k}.")
    other = _lag(frame, gaps, column, -k if name == "lead" else k)
    return np.asarray(column, float) - np.asarray(other.astype(float)) if name == "diff" else other


def _lag(frame: Frame, gaps: Array, column: PyTree, k: int) -> PyTree:
    """The value so many periods earlier in its unit; NaN if that row is absent, or in `gaps`."""
    units, periods = frame[_UNIT], frame[_PERIOD]
    wanted = pd.MultiIndex.from_arrays([units, periods - k])
    rows = pd.MultiIndex.from_arrays([units, periods]).get_indexer(wanted)
    rows = np.where(np.broadcast_to(gaps, rows.shape)[rows], -1, rows)
    if np.ndim(column) == 2:
        return np.where(rows[:, None] < 0, np.nan, np.asarray(column)[rows])
    column = pd.Series(column)
    # pandas' masked types keep flags and long integers whole beside a missing value.
    column = column.convert_dtypes() if column.dtype.kind == "b" else column
    return pd.Series(column.array.take(rows, allow_fill=True)).infer_objects()


def with_periods(
    frame: Frame,
    roles: Mapping[str, Sequence[str]],
    effects: Sequence[Sequence[str]],
    used: Sequence[str],
) -> tuple[Frame, str]:
    """The whole table with what the shifts that are `used` need, and a note on how they run."""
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
            f"`{used[0]}` could run from one unit into the next, since the rows are grouped by "
            f"`{next(iter(units))}`. {_CURE}"
        )
    if time is None:
        name = next(iter(units), None)
        unit = pd.factorize(units[name])[0] if name else np.zeros(len(frame), int)
        period = pd.Series(unit).groupby(unit).cumcount().to_numpy()
    else:
        period, series = _periods(time), {} if groups else {None: pd.Series(0, range(len(frame)))}
        name, unit = _unit(series | units, period, time, used[0])
    # A row with no unit or no period follows no other.
    unit = np.where((unit < 0) | (period < 0), -1 - np.arange(len(unit)), unit)
    within = f" within each {name.strip('`')}" if name else ""
    order = "in the order of the rows" if time is None else f"by {time.name or 'the index'}"
    columns = {_UNIT: pd.Series(unit), _PERIOD: pd.Series(period)}
    *others, last = (f"{name}()" for name in used)
    runs = f"{', '.join(others)} and {last} run" if others else f"{last} runs"
    return frame.joined(columns), f"{runs}{within} {order.replace('`', '')}."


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
    units: Mapping[str | None, pd.Series], period: np.ndarray, time: pd.Series, shift: str
) -> tuple[str | None, np.ndarray]:
    """The one way of grouping the rows under which no period is repeated."""
    found: dict[bytes, PyTree] = {}
    codes = {name: pd.factorize(ids)[0] for name, ids in units.items()}
    repeats: dict[str | None, np.ndarray] = {}
    for name, unit in codes.items():
        again = pd.MultiIndex.from_arrays([unit, period]).duplicated() & (unit >= 0) & (period >= 0)
        repeats |= {name: np.flatnonzero(again)} if again.any() else {}
        if name is None and not again.any():
            return name, unit
        if not again.any() and not np.array_equal(unit, pd.factorize(time)[0]):
            found.setdefault(unit.tobytes(), name)
    if len(found) == 1:
        return (name := found.popitem()[1]), codes[name]
    if found:
        raise ValueError(f"`{shift}` could run within {' or '.join(found.values())}. {_CURE}")
    name = min(repeats, key=lambda name: (len(repeats[name]), name is None))  # the likeliest unit
    row, cure = repeats[name][0], "Drop or merge one of the rows." if None not in codes else _CURE
    within = f" within `{name}`, for {units[name].iloc[[row]].tolist()[0]!r}" if name else ""
    raise ValueError(
        f"`{shift}` needs one row for each period of a unit, but {time.iloc[[row]].tolist()[0]!r} "
        f"is repeated{within}. {cure}"
    )
