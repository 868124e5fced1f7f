"""What a formula may call without being given it, and what those transforms learn from the rows."""

import builtins
import inspect
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxroot.core.arrays import Array, PyTree
from jaxroot.estimation.formulas.frame import Frame, any_in_row

_MOST_REPEATED = 2**25  # rows that a function of the user's may be shown in place of their counts


def cbind(*columns: Array) -> np.ndarray:
    return np.column_stack(columns)


def Surv(*columns: Array) -> np.ndarray:
    if len(columns) not in (2, 3):
        raise ValueError("write Surv(time, event) or Surv(start, stop, event).")
    if any(np.asarray(column).dtype.kind not in "biuf" for column in columns):
        raise ValueError('times are numbers, and an event is 0 or 1, or like status == "dead".')
    return np.column_stack(columns)


_LEARNERS = "bs cc cr cs center scale standardize poly"
_FORMULAIC = f"{_LEARNERS} C lag hashed I log log2 log10 exp exp2 Treatment Poly Sum Helmert Diff"
_CONTRASTS = "treatment SAS sum helmert diff poly custom"
_NUMPY = """abs absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh array cbrt ceil clip
    cos cosh digitize e exp exp2 expm1 float32 float64 floor hypot inf int32 int64 isfinite isin
    isnan log log10 log1p log2 logical_and logical_not logical_or maximum mean median minimum nan
    nan_to_num pi power reciprocal round sign sin sinh sqrt square std tan tanh trunc where"""

KNOWN: dict[str, PyTree] = {
    "cbind": cbind,
    "Surv": Surv,
    "sqrt": np.sqrt,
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
    function: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    options: Mapping[str, PyTree],
    state: dict[str, PyTree],
    frame: Frame,
    text: str,
) -> PyTree:
    """A transform such as `center`. It learns as if each row were there as often as it counts."""
    x, *rest = args
    if not is_column(x, frame):
        return function(*args, **options, _state=state)
    is_formulaics = function in _FORMULAICS_LEARNERS and x.dtype.kind in "biuf"
    x = np.asarray(x.astype(float)) if is_formulaics else x
    if frame.counts is not None and not state:
        counts = frame.counts * ~(any_in_row(pd.isna(x)) if is_formulaics else np.False_)
        rows = np.flatnonzero(counts) if is_formulaics else repeated(counts, text)
        some = [_pick(one, rows) if is_column(one, frame) else one for one in (x, *rest)]
        named = {
            k: _pick(one, rows) if is_column(one, frame) else one for k, one in options.items()
        }
        frame.take(rows).refuse_infinite(text, some[0])
        result = function(*some, **named, _state=state)
        if (counts == 1).all():
            return result
        if is_formulaics and (counts[rows] != 1).any():
            _weigh(function, some, named, state, counts[rows].astype(float))
    is_bounded = function is KNOWN["bs"] and is_formulaics and frame.counts is not None
    if is_bounded and _arguments(function, args, options)["extrapolation"] == "raise":
        # A row that the knots were not learnt from may lie beyond them, and then has no value.
        x = np.where((x < state["lower_bound"]) | (x > state["upper_bound"]), np.nan, x)
    return function(x, *rest, **options, _state=state)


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


def _pick(column: PyTree, rows: np.ndarray) -> PyTree:
    return column.take(rows, axis=0)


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
