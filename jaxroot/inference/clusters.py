"""From ids as users hold them to clusters with consecutive numbers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, Flag, PyTree, put, xp
from jaxroot.core.control import is_traced
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.data.groups import as_ids, factorize
from jaxroot.data.processes import Cluster
from jaxroot.data.slab import Batch
from jaxroot.data.tables.frames import check_same_index, column_names, columns_of
from jaxroot.data.tables.table import is_typed_out
from jaxroot.equations.setup import Setup

# Ids for each row, for one way of clustering or several; or a function that gives one row's.
Clusters: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Callable[[PyTree], PyTree] | None

_MOST_WAYS = 6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grouping:
    """Rows that are summed together: by a way of clustering, or by an intersection of some."""

    codes: Array  # each row's cluster. Those with several rows come first.
    size: int = field(metadata={"static": True})  # the number of codes; if they are traced, a bound
    shared: int = field(metadata={"static": True})  # how many clusters may have several rows
    ids: tuple[Array, ...]  # the user's, for each way that is intersected
    nested: tuple[Array, ...]  # for each absorbed effect, whether no level spans two clusters
    option: str = static("clusters")  # the argument to blame if the ids do not match the rows
    is_complete: Flag = True  # whether no id is missing, which traced ones may be

    @property
    def sign(self) -> int:
        return 1 if len(self.ids) % 2 else -1

    def slots(self, chosen: Array) -> Array:
        """Each cluster's place among the `chosen`; or their number, if it is not one of them."""
        return put(np.full(self.size, len(chosen)), chosen, np.arange(len(chosen)))

    def label(self, code: Array | int) -> str:
        row = np.argmax(self.codes == code)
        return " × ".join(repr(ids[row : row + 1].tolist()[0]) for ids in self.ids)


def read_clusters(
    clusters: Clusters, setup: Setup, data: PyTree, mesh: Mesh | None
) -> list[Grouping]:
    """The terms of the inclusion–exclusion sum (Cameron, Gelbach and Miller), single ways first."""
    if clusters is None:
        return []
    given = _from_rows(clusters, setup) if callable(clusters) else [*split(clusters, "").values()]
    if not 1 <= len(given) <= _MOST_WAYS:
        raise ValueError(f"`clusters` takes 1 to {_MOST_WAYS} arrays of ids, not {len(given):,}.")
    ways = read_ids(given, "clusters", setup, data, None if callable(clusters) else mesh)
    coded = [(ids, ids if is_traced(ids) else factorize(ids, "`clusters`")[1]) for ids in ways]
    sizes = range(1, len(ways) + 1)
    terms = (some for size in sizes for some in itertools.combinations(coded, size))
    return [_intersection(setup, *zip(*some, strict=True)) for some in terms]


def split(given: ArrayLike, option: str) -> dict[str, ArrayLike]:
    """Each array of ids by name: from one array, or from a tuple, dict, matrix or frame of them."""
    if isinstance(given, Mapping):
        return {str(name): ids for name, ids in given.items()}
    if columns := columns_of(given):
        return dict(columns)
    if isinstance(given, tuple | list):
        parts = given if not given or np.ndim(given[0]) else [given]
    else:
        parts = list(given.T) if np.ndim(given) == 2 else [given]
    plain = [f"{option}[{i}]" for i in range(len(parts))]
    names = [(column_names(ids) or [name])[0] for name, ids in zip(plain, parts, strict=True)]
    return dict(zip(names if len(set(names)) == len(names) else plain, parts, strict=True))


def read_ids(
    given: list[ArrayLike], option: str, setup: Setup, data: PyTree, mesh: Mesh | None
) -> list[Array]:
    """Arrays with an entry for each row of the data, from the argument named `option`."""
    for name in (way for way in given if isinstance(way, str)):
        raise TypeError(f"`{option}` takes the ids themselves, such as frame[{name!r}].")
    check_same_index([*jax.tree.leaves(data, is_leaf=is_typed_out), *given])
    ways = [jnp.ravel(jnp.asarray(x)) if is_traced(x) else as_ids(x, f"`{option}`") for x in given]
    if mesh is not None and len(Cluster(mesh).processes) > 1:
        ways = [np.concatenate(way) for way in zip(*Cluster(mesh).exchange(ways), strict=True)]
    rows = setup.problem.source.rows or len(ways[0])
    for ids in ways:
        if len(ids) != rows:
            raise wrong_length(len(ids), f"{rows:,}", option)
    return ways


def cells_of(*keys: Array) -> Array:
    """A code from zero for each different combination of some numbers."""
    order = xp.lexsort(keys[::-1])
    changes = xp.stack([xp.diff(xp.take(key, order)) != 0 for key in keys]).any(axis=0)
    return put(order, order, xp.cumsum(xp.pad(changes, (1, 0))))


def ranks_within(codes: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same code."""
    order = np.argsort(codes, kind="stable")
    return put(order, order, np.arange(len(codes)) - np.searchsorted(codes[order], codes[order]))


def wrong_length(ids: int, rows: str, option: str) -> ValueError:
    return ValueError(f"`{option}` has {ids:,} ids, but the data has {rows} rows.")


def one_cluster() -> ValueError:
    return ValueError(
        "All the rows are in one cluster, whose sum is zero at a root, so it says nothing of the "
        "variance. `clusters` needs at least two, and is reliable with 30 or more."
    )


def _from_rows(function: Callable[[PyTree], PyTree], setup: Setup) -> list[Array]:
    setup.nuisance.check_rows("A function as `clusters`")
    schema = setup.data.schema
    traced = trace(lambda leaves: function(schema.unflatten(leaves)), list(schema.shapes))
    reader, width = jax.tree_util.Partial(_each_row, traced), setup.problem.equation.rows_width
    parts = [jax.tree.leaves(ids) for _, ids in setup.problem.source.each_row(reader, width)]
    return [xp.concatenate(way) for way in zip(*parts, strict=True)]


def _each_row(function: Traced, batch: Batch) -> PyTree:
    return jax.vmap(function)(batch.dense)


def _intersection(setup: Setup, ids: tuple[Array, ...], keys: Sequence[Array]) -> Grouping:
    if is_traced(keys):
        codes, is_whole = cells_of(*keys), jnp.array([jnp.isfinite(x).all() for x in keys]).all()
        nested = setup.nuisance.nested(codes)
        return Grouping(codes, len(codes), len(codes), ids, nested, is_complete=is_whole)
    codes = cells_of(*keys) if keys[1:] else keys[0]
    if len(alone := np.bincount(codes) == 1) < 2:
        raise one_cluster()
    codes = np.argsort(np.argsort(alone, kind="stable"))[codes]
    return Grouping(codes, len(alone), int(np.sum(~alone)), ids, setup.nuisance.nested(codes))
