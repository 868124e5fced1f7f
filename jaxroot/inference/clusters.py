"""From cluster ids as users hold them to consecutive numbers."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, put, xp
from jaxroot.core.control import known
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.data.groups import as_ids, factorize
from jaxroot.data.processes import Cluster
from jaxroot.data.slab import Batch
from jaxroot.data.sparse import dense
from jaxroot.data.tables.frames import check_same_index
from jaxroot.data.tables.table import is_typed_out
from jaxroot.equations.setup import Setup

_MOST_WAYS = 6


@dataclass(frozen=True)
class Grouping:
    """One term of a multiway covariance: a way of clustering, or an intersection of some."""

    codes: Array  # each row's cluster. Those with several rows come first.
    size: int  # the number of codes; if they are traced, a bound
    shared: int  # how many clusters may have several rows
    ids: tuple[Array, ...]  # the user's, for each way that is intersected
    is_complete: Array = True  # whether no id is missing, which traced ones may be

    @property
    def sign(self) -> int:
        return 1 if len(self.ids) % 2 else -1

    def slots(self, chosen: Array) -> Array:
        """Each cluster's place among the `chosen`; or their number, if it is not one of them."""
        return put(np.full(self.size, len(chosen)), chosen, np.arange(len(chosen)))

    def label(self, code: int) -> str:
        row = np.argmax(self.codes == code)
        return " × ".join(repr(ids[row : row + 1].tolist()[0]) for ids in self.ids)


def read_clusters(clusters: Any, setup: Setup, data: PyTree, mesh: Mesh | None) -> list[Grouping]:
    """The terms of the inclusion–exclusion sum (Cameron, Gelbach and Miller), single ways first."""
    if clusters is None:
        return []
    given = _from_rows(clusters, setup) if callable(clusters) else _split(clusters)
    if not 1 <= len(given) <= _MOST_WAYS:
        raise ValueError(f"`clusters` takes 1 to {_MOST_WAYS} arrays of ids, not {len(given):,}.")
    ways = read_ids(given, "clusters", setup, data, None if callable(clusters) else mesh)
    coded = [(numbered(ids, "clusters"), ids) for ids in ways]
    groupings = [
        _intersect(*zip(*some, strict=True))
        for size in range(1, len(ways) + 1)
        for some in itertools.combinations(coded, size)
    ]
    if any(grouping.size < 2 for grouping in groupings):
        raise one_cluster()
    return groupings


def read_ids(
    given: list[Array], option: str, setup: Setup, data: PyTree, mesh: Mesh | None
) -> list[Array]:
    """Arrays with an entry for each row of the data, from the argument named `option`."""
    check_same_index([*jax.tree.leaves(data, is_leaf=is_typed_out), *given])
    ways = [_as_ids(way, option) for way in given]
    if mesh is not None and len(Cluster(mesh).processes) > 1:
        ways = [np.concatenate(way) for way in zip(*Cluster(mesh).exchange(ways), strict=True)]
    rows = setup.problem.source.rows or len(ways[0])
    for ids in ways:
        if len(ids) != rows:
            raise wrong_length(len(ids), f"{rows:,}", option)
    return ways


def wrong_length(ids: int, rows: str, option: str = "clusters") -> ValueError:
    return ValueError(f"`{option}` has {ids:,} ids, but the data has {rows} rows.")


def one_cluster() -> ValueError:
    return ValueError(
        "All the rows are in one cluster, whose sum is zero at a root, so it says nothing of the "
        "variance. `clusters` needs at least two, and is reliable with 30 or more."
    )


def _split(clusters: Any) -> list[Array]:
    if hasattr(clusters, "schema") and hasattr(clusters, "column_names"):  # Arrow
        return list(clusters.columns)
    if hasattr(clusters, "columns"):
        return [clusters[name] for name in clusters.columns]
    if isinstance(clusters, tuple | list):
        return list(clusters) if clusters and np.ndim(clusters[0]) else [clusters]
    return list(clusters.T) if np.ndim(clusters) == 2 else [clusters]


def _as_ids(way: Any, option: str) -> PyTree:
    if isinstance(way, str):
        raise TypeError(f"`{option}` takes the ids themselves, such as frame[{way!r}].")
    if known(way) is not None:
        return as_ids(way, f"`{option}`")
    if not (ids := jnp.asarray(way)).ndim or ids.size != len(ids):
        raise ValueError(f"`{option}` needs one id for each row, but has shape {ids.shape}.")
    return ids.reshape(-1)


def _from_rows(function: Any, setup: Setup) -> list[Array]:
    setup.nuisance.check_rows("A function as `clusters`")
    schema = setup.data.schema
    traced = trace(lambda leaves: function(schema.tree.unflatten(leaves)), list(schema.shapes))
    reader, width = jax.tree_util.Partial(_each_row, traced), setup.problem.equation.rows_width
    parts = [jax.tree.leaves(ids) for _, ids in setup.problem.source.each_row(reader, width)]
    return [xp.concatenate(way) for way in zip(*parts, strict=True)]


def _each_row(function: Traced, batch: Batch) -> PyTree:
    return jax.vmap(function)([dense(leaf) for leaf in batch.leaves])


def numbered(ids: Array, option: str) -> Array:
    """A code from zero for each different id."""
    if known(ids) is None:
        return jnp.unique(ids, return_inverse=True, size=len(ids))[1]
    return factorize(ids, f"`{option}`")[1]


def _intersect(ways: tuple[Array, ...], ids: tuple[Array, ...]) -> Grouping:
    codes, rows = ways[0], len(ways[0])
    if known(ways) is None:
        if len(ways) > 1:
            pairs = jnp.stack(ways, axis=1)
            codes = jnp.unique(pairs, axis=0, return_inverse=True, size=rows)[1].reshape(-1)
        is_complete = jnp.array([jnp.isfinite(x).all() for x in ids if known(x) is None]).all()
        return Grouping(codes, rows, rows, ids, is_complete)
    for other in ways[1:]:
        codes = np.unique(codes * (other.max() + 1) + other, return_inverse=True)[1]
    alone = np.bincount(codes) == 1
    places = np.argsort(np.argsort(alone, kind="stable"))
    return Grouping(places[codes], len(alone), int(np.sum(~alone)), ids)
