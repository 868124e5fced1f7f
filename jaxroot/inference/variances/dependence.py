"""The variance of a sum of influences: of independent rows, of clusters, or of a time series."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, add_at, pick, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import insist, known, surely
from jaxroot.data.source import Source
from jaxroot.data.table import is_typed_out
from jaxroot.inference.rows import Block, Influence, influence_blocks
from jaxroot.inference.variances.clusters import Grouping, one_cluster, wrong_length
from jaxroot.inference.variances.leverage import Leverage, first_undefined, undefined

_TIMES = "date", "period", "timedelta"  # how pandas' names for kinds of time begin


class ClusterSums(NamedTuple):
    sums: PyTree  # for each cluster that is kept apart
    rest: Array  # Σ ssᵀ over the other clusters, which are single rows
    count: Array  # the clusters that have any weight

    @property
    def squares(self) -> Array:
        return self.sums.T @ self.sums + self.rest


def check_lags(lags: Any, clusters: Any, data: PyTree) -> None:
    if lags is None:
        return
    if clusters is not None:
        raise ValueError(
            "Give `clusters` or `lags`, not both. Clusters already allow any dependence over time "
            "within each; for shocks that they share, cluster two ways, by unit and by period."
        )
    if not isinstance(lags, str):
        check_count(lags, "lags", least=0)
    elif lags != "auto":
        raise ValueError(f'`lags` must be a whole number or "auto", not {lags!r}.')
    if lags:
        _check_time_order(data)


def _check_time_order(data: PyTree) -> None:
    """Refuse pandas objects whose index shows that neighbouring rows are not neighbours in time."""
    for leaf in jax.tree.leaves(data, is_leaf=is_typed_out):
        if not hasattr(leaf, "iloc"):
            continue
        levels = [leaf.index.get_level_values(i) for i in range(leaf.index.nlevels)]
        varying = [level for level in levels if len(levels) == 1 or level.nunique() > 1]
        if len(varying) > 1:
            raise ValueError(
                f"`lags` is for one time series, but the index has levels {list(leaf.index.names)}"
                ", as a panel does, so lags would run from one unit into the next. Use `clusters=` "
                "with each row's unit. If the rows are one series in time order, drop the index "
                "with `.reset_index(drop=True)`."
            )
        for index in varying:
            # Unnamed numbers are only old positions, which sorting by a column leaves in any order.
            named = index.name is not None and index.dtype.kind in "iuf"
            ordered = index.is_monotonic_increasing or index.is_monotonic_decreasing
            if not ordered and (named or index.inferred_type.startswith(_TIMES)):
                raise ValueError(
                    "`lags` needs the rows in time order, but the index is not sorted. Use "
                    "`.sort_index()`; for a panel, use `clusters=` with each row's unit. If the "
                    "index is not time, drop it with `.reset_index(drop=True)`."
                )


def choose_lags(lags: Any, source: Source, n: Array) -> int | None:
    """Newey and West's rule of thumb, if `lags` is "auto"."""
    if lags is None:
        return None
    rows = source.rows if known(n) is None else round(float(n))
    assert rows is not None
    lags = min(int(4 * (rows / 100) ** (2 / 9)), rows - 1) if isinstance(lags, str) else int(lags)
    if lags >= rows:
        raise ValueError(f"`lags` must be less than the {rows:,} rows, not {lags:,}.")
    return lags


def of_rows(source: Source, influence: Influence | Leverage, lags: int | None = None) -> PyTree:
    blocks = checked_blocks(source, influence)
    if lags:
        return _newey_west(blocks, lags)
    return sum((block.values.T * block.count) @ block.values for block in blocks)


def checked_blocks(source: Source, influence: Influence | Leverage) -> Iterable[Block]:
    for span, block in influence_blocks(source, influence):  # type: ignore[arg-type]
        if isinstance(influence, Leverage) and (row := first_undefined(block.values)) is not None:
            raise undefined(f"Row {span.start + row}")
        yield block


def _newey_west(blocks: Iterable[Block], lags: int) -> PyTree:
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
        absent, single = count == 0, (count == 0) | (count == 1)
        if surely(~single.all()):
            raise ValueError(
                "`lags` cannot be used with frequency weights: repeated rows have no order in time."
            )
        tail = xp.zeros((lags, values.shape[1]), values.dtype) if tail is None else tail
        values = pick(xp.where(single[:, None], values, np.nan), xp.argsort(absent, stable=True))
        rows, used = xp.concatenate([tail, values]), xp.sum(~absent)
        total, tail = total + squares(rows, used), pick(rows, used + np.arange(lags))
    return (total + squares(xp.pad(tail, [(0, lags), (0, 0)]), lags)) / (lags + 1)


def of_clusters(
    source: Source,
    groupings: list[Grouping],
    found: list[ClusterSums],
    leverage: Leverage | None = None,
    adjust: bool = False,
) -> tuple[Array, tuple[Array, ...]]:
    """The variance, with G/(G − 1) on each term if `adjust`; and each way's number of clusters."""
    total, counts = 0, []
    for grouping, (sums, rest, count) in zip(groupings, found, strict=True):
        if leverage:
            sums = leverage.of_clusters(source, grouping.codes, sums)
            if (code := first_undefined(sums)) is not None:
                raise undefined(f"Cluster {grouping.label(code)}")
        factor = count / (count - 1) if adjust else 1
        factor = xp.where(count > 1, factor, np.nan)
        total = total + grouping.sign * factor * (sums.T @ sums + rest)
        counts += [count] * (len(grouping.ids) == 1)
    return total, tuple(counts)


def cluster_sums(
    source: Source, influence: Influence, groupings: list[Grouping], apart: bool
) -> list[ClusterSums]:
    """One pass for all the groupings. Single rows take no room, unless all are kept `apart`."""
    width, ids, rows = len(influence.bread), len(groupings[0].codes), 0
    sums = [np.zeros((g.size if apart else g.shared, width)) for g in groupings]
    weights = [np.zeros((g.size, 1)) for g in groupings]
    rests: list[Array] = [0] * len(groupings)
    for span, block in influence_blocks(source, influence):
        if (rows := span.stop) > ids:
            raise wrong_length(ids, "more")
        values = block.values * block.count[:, None]
        for i, grouping in enumerate(groupings):
            codes, kept = grouping.codes[span], len(sums[i])
            weights[i] = add_at(weights[i], codes, block.weight[:, None])
            if known(codes) is None:
                sums[i] = add_at(sums[i], codes, values + _nan_if_missing(grouping, span))
                continue
            alone = codes >= kept
            sums[i] = add_at(sums[i], codes[~alone], values[~alone])
            rests[i] = rests[i] + values[alone].T @ values[alone]
    if rows < ids:
        raise wrong_length(ids, f"{rows:,}")
    counts = [(weight > 0).sum() for weight in weights]
    insist(xp.min(xp.array(counts)) >= 2, one_cluster)
    return list(map(ClusterSums, sums, rests, counts))


def _nan_if_missing(grouping: Grouping, span: slice) -> PyTree:
    """Traced ids could not be refused."""
    finite = [jnp.isfinite(ids[span]) for ids in grouping.ids if known(ids) is None]
    return jnp.where(jnp.all(jnp.array(finite)), 0, jnp.nan)
