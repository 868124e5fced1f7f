"""Rows that follow each other in time."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar, pick, xp
from jaxroot.core.control import in_float64, insist, known
from jaxroot.core.devices import fused
from jaxroot.data.tables.table import is_typed_out

_TIMES = "date", "period", "timedelta"  # how pandas' names for kinds of time begin


def check_time_order(data: PyTree, groups: Array | None) -> None:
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


def _is_sorted(index: PyTree, groups: Array | None) -> bool:
    if groups is not None and known(groups) is not None and np.shape(groups) == index.shape:
        index = index.to_series().groupby(np.asarray(groups), sort=False)
    return bool(np.all(index.is_monotonic_increasing | index.is_monotonic_decreasing))


def once_each(values: Array, count: Array) -> Array:
    single = (count == 0) | (count == 1)
    why = "`lags` needs `time=` with frequency weights: repeated rows have no order in time."
    insist(single.all(), lambda: ValueError(why))
    return xp.where(single[:, None], values, np.nan)


def long_run_squares(blocks: Iterable[Sequence[Array]], lags: int) -> Array:
    """Bartlett's weights count the windows of lags + 1 rows that two rows share.

    So this is a sum of squares of moving sums, and costs the same whatever the lags. Rows of weight
    zero take up no time.
    """
    total: Scalar = 0
    tail = None
    for values, count, *_ in blocks:
        tail = xp.zeros((lags, values.shape[1]), values.dtype) if tail is None else tail
        squares, tail = _of_block(tail, once_each(values, count), count)
        total = total + in_float64(squares)
    last = xp.pad(in_float64(tail), [(0, lags), (0, 0)])
    return (total + _of_windows(last, lags, lags)) / (lags + 1)


@fused
def _of_block(tail: Array, values: Array, count: Array) -> tuple[Array, Array]:
    """The squares of the windows that end in a block, and the `tail` of rows for the next."""
    lags, used = len(tail), xp.sum(count != 0)
    rows = xp.concatenate([tail, pick(values, xp.argsort(count == 0, stable=True))])
    return _of_windows(rows, lags, used), pick(rows, used + np.arange(lags))


def _of_windows(rows: Array, lags: int, used: Array | int) -> Array:
    running = xp.cumsum(xp.pad(rows, [(1, 0), (0, 0)]), axis=0)
    windows = running[lags + 1 :] - running[: -lags - 1]
    windows = xp.where((xp.cumsum(xp.ones_like(windows[:, :1], int)) <= used)[:, None], windows, 0)
    return windows.T @ windows
