"""Data with no formula: whatever `solve` takes, with its weights, ids and missing values."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import known, on_host
from jaxroot.core.devices import is_finite_on_device
from jaxroot.core.pytrees import theta_of
from jaxroot.core.tracing.graph import trace
from jaxroot.data.groups import Grouped
from jaxroot.data.sampler import Sampler
from jaxroot.data.sparse import is_sparse
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import (
    Named,
    check_same_index,
    column_names,
    column_values,
    side_by_side,
)
from jaxroot.data.tables.table import as_array, check_length, is_typed_out, read_table, row_dtype
from jaxroot.data.weighted import Weighted
from jaxroot.equations.base import Model
from jaxroot.equations.estimable import Encoded
from jaxroot.estimation.sample import ID_ROLES, Assembly, MissingRows, Sample, Shape, ways_of


@dataclass(frozen=True, eq=False)
class ArraySample(Sample):
    H: PyTree
    data: PyTree
    roles: Mapping[str, PyTree]  # the ids alone: the others are in the data
    assembly: Assembly
    missing_rows: MissingRows
    in_memory: bool

    @functools.cached_property
    def shape(self) -> Shape:
        batch = next(iter(self.data)) if isinstance(self.data, Stream) else self.data
        parts = {} if isinstance(batch, Sampler) else self.H.by_name(_bare(batch))
        is_sampled = isinstance(batch, Weighted) and batch.sampling is not None
        has_design = "X" in parts and not isinstance(batch, Absorbed)  # new rows have no ids
        has_offset = parts.get("offset") is not None
        return Shape(has_design, column_names(parts.get("X")), has_offset, is_sampled)

    def prepared(self, lazily: bool = False) -> PyTree:
        return self.data

    def batches(self) -> Iterator[Encoded] | None:
        if not (self.in_memory or isinstance(self.data, Stream)) or not self.shape.has_design:
            return None
        batches = self.data if isinstance(self.data, Stream) else [self.data]
        return (rows for rows in map(self._encoded, batches) if rows.X.shape[0])

    def owned(self) -> "ArraySample":
        # JAX's arrays cannot change, `Absorbed` has its own copy, and a stream is read again.
        def is_whole(part: PyTree) -> bool:
            return isinstance(part, jax.Array | Absorbed | Stream | Sampler) or callable(part)

        def copied(part: PyTree) -> PyTree:
            return part if is_whole(part) else copy.deepcopy(part)

        parts = self.data, self.roles
        data, ids = jax.tree.map(copied, parts, is_leaf=lambda x: is_whole(x) or is_typed_out(x))
        return replace(self, data=data, roles=ids)

    def _encoded(self, batch: PyTree) -> Encoded:
        given = self.H.by_name(_bare(batch))
        parts = {k: as_array(given[k], k) for k in ("X", "y", "offset") if given.get(k) is not None}
        X, offset = on_host((parts["X"], parts.get("offset")))
        if self.H.is_keyed:
            return Encoded(X, *(x if x is None else np.ravel(x) for x in (parts.get("y"), offset)))
        table = read_table(batch, lambda rows: self.H.prepare(rows, self.in_memory), warn=False)
        table = table.on_host()
        own = self.H.by_name(table.schema.tree.unflatten(table.leaves))
        y = own["y"] == 1 if self.H.outcome == "events" else own["y"]
        if table.count is None or table.count.all():
            X, offset = own["X"], own.get("offset")
        else:  # the table holds copies of other rows in place of those of weight zero
            y = np.where(table.count > 0, y.T, np.nan).T
            offset = offset if offset is None else offset.reshape(own["offset"].shape)
        return Encoded(X, y, offset, table.sampling, table.count)


def _bare(data: PyTree) -> PyTree:
    """The rows, without their weights, groups and effects."""
    return _bare(data.data) if isinstance(data, Weighted | Grouped | Absorbed) else data


def read_arrays(
    H: Model,
    data: PyTree,
    roles: Mapping[str, PyTree],
    assembly: Assembly,
    drop: bool,
    on_mesh: bool,
    unused: Array | None = None,
) -> ArraySample:
    """`roles` are the weights, offset and ids, as names or arrays. `unused` rows are dropped."""
    if "trials" in roles:
        raise ValueError("`trials` needs a formula. Or make y the share, with trials as `weights`.")
    effects = None
    if isinstance(data, Absorbed):
        if assembly.taken or H.is_keyed:
            raise TypeError(
                "Effects cannot be absorbed in a fit with groups, survival times or a treatment. "
                'Give the levels dummies in X; or in a Cox model, make them the "strata".'
            )
        if roles.keys() & {"weights", "frequency", "offset"}:  # which go inside the effects
            data, effects = data.data, data.ids
    given = data if isinstance(data, Weighted) else Weighted(data)
    data, roles = _with_named_columns(given.data, roles)
    for role, inner in ("weights", given.sampling), ("frequency", given.frequency):
        if inner is not None and roles.setdefault(role, inner) is not inner:
            raise ValueError(f"The data is Weighted already, so takes no `{role}`.")
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    for role in {"offset", "treatment", "observed"} & roles.keys():
        if not (is_pair or H.is_keyed):
            raise TypeError(f"With no formula, `{role}` needs the data to be a pair (X, y).")

    missing_rows = MissingRows(drop)
    has_rows = not (data is None or isinstance(data, Stream | Sampler))
    in_memory = has_rows and not on_mesh and _is_on_host((H, data, roles))
    if in_memory and not (effects or isinstance(data, Grouped | Absorbed)):
        if "observed" in H.takes:
            data = _with_censored_filled(data, roles.get("observed"))
        data, roles = _complete_rows(data, roles, missing_rows, unused)
        if H.outcome == "ranks" and isinstance(data, tuple | list):
            H = H.for_outcome("numbers", np.ravel(data[1]))  # to label predictions
    ids = {role: roles[role] for role in ID_ROLES if role in roles}
    data = assembly.data(H, data, roles, effects)
    return ArraySample(H, data, ids, assembly, missing_rows, in_memory)


def without_unread(
    H: Model, data: PyTree, theta0: PyTree, roles: Mapping[str, PyTree], is_grouped: bool
) -> PyTree:
    """A dict of columns, with zeros for those that hold text or gaps and that nothing reads."""
    if isinstance(data, Weighted):
        return replace(data, data=without_unread(H, data.data, theta0, roles, is_grouped))
    if not isinstance(data, dict) or H.is_built_in:
        return data
    if not (faulty := [name for name, part in data.items() if _has_text_or_gaps(part)]):
        return data
    read = set().union(*columns_read(H, data, theta0, is_grouped)[1].values())
    read |= {way for way in jax.tree.leaves(dict(roles)) if isinstance(way, str)}
    unread = (name for name in faulty if name not in read)
    return data | {name: np.zeros(np.shape(data[name]), np.int32) for name in unread}


def columns_read(
    H: Model, data: Mapping[str, PyTree], theta0: PyTree, is_grouped: bool
) -> tuple[set[str], dict[str, set[str]]]:
    """The columns that H looks up; and for each of its blocks, those that it depends on."""
    seen: set[str] = set()

    def example(leaf: PyTree) -> jax.ShapeDtypeStruct:
        array = as_array(leaf, "The data")
        dtype = row_dtype(array.dtype if array.dtype.kind in "biuf" else np.int32)
        return jax.ShapeDtypeStruct((2,) * is_grouped + array.shape[1:], dtype)

    def unit(row: PyTree) -> PyTree:
        return (row, np.ones(2, bool)) if is_grouped else row

    row = jax.tree.map(example, dict(data), is_leaf=is_typed_out)
    theta = H.complete(unit(row), theta_of(theta0))
    theta = jax.tree.map(lambda part: np.zeros(np.shape(part)), theta, is_leaf=is_typed_out)
    traced = trace(lambda theta, row: H.uses(unit(_Noting(row, seen.add)), theta), theta, row)
    graph = traced.graph
    tree: PyTree = jax.tree.structure(row)
    inputs, outputs = tree.unflatten(graph.inputs[-tree.num_leaves :]), graph.outputs
    needs = {
        k: graph.needs(jax.tree.leaves(x)) for k, x in traced.result.unflatten(outputs).items()
    }
    reads = {
        block: {name for name, nodes in inputs.items() if needed & {*jax.tree.leaves(nodes)}}
        for block, needed in needs.items()
    }
    # To JAX a number is never equal to a string, so such a comparison would be false in every row.
    for name in sorted(seen.difference(*reads.values()) & data.keys()):
        if _is_column(data[name]) and as_array(data[name], name).dtype.kind in "OUST":
            raise TypeError(
                f"H looks up {name!r}, which holds text, but it can compute only with numbers. "
                "Make a column of flags or codes for it to read."
            )
    return seen, reads


@jax.tree_util.register_pytree_node_class
class _Noting(dict[str, PyTree]):
    """A row that notes the names that are looked up in it."""

    def __init__(self, row: Mapping[str, PyTree], note: Callable[[str], None]) -> None:
        super().__init__(row)
        self._note = note

    def __getitem__(self, name: str) -> PyTree:
        self._note(name)
        return super().__getitem__(name)

    def tree_flatten(self) -> tuple[PyTree, PyTree]:
        return [dict(self.items())], self._note

    @classmethod
    def tree_unflatten(cls, note: Callable[[str], None], rows: PyTree) -> "_Noting":
        return cls(rows[0], note)


def _is_column(part: PyTree) -> bool:
    has_rows = is_typed_out(part) or getattr(part, "shape", None)
    return bool(has_rows) and not isinstance(part, jax.Array)


def _has_text_or_gaps(part: PyTree) -> bool:
    if not _is_column(part):
        return False
    values = as_array(part, "The data")
    return values.dtype.kind not in "biuf" or (values != values).sum() > 0


def _with_named_columns(data: PyTree, roles: Mapping[str, PyTree]) -> tuple[PyTree, dict]:
    """H still sees the named columns, so those of text become numbers."""
    is_table = len(getattr(data, "shape", ())) == 2 and column_names(data)
    names = list(data) if isinstance(data, dict) else list(is_table or ())
    first = jax.tree.leaves(data, is_leaf=is_typed_out)[:1]
    rows = next(iter(getattr(first[0], "shape", None) or np.shape(first[0])), 0) if first else 0
    codes = {}

    def column(role: str, way: PyTree) -> PyTree:
        if not isinstance(way, str):
            return way
        if way not in names:
            has = f"has the columns {names}" if names else "is not a table or a dict"
            raise TypeError(f"`{role}` names {way!r}, but the data {has}. Pass the values.")
        if (values := column_values(data[way])).dtype.kind not in "biuf":
            codes[way] = np.unique(values.astype(str), return_inverse=True)[1].astype(np.int32)
        return data[way]

    found = {}
    for role, value in roles.items():
        ways = ways_of(value, names, rows) if role == "clusters" else [value]
        found[role] = tuple(column(role, way) for way in ways) if ways[1:] else column(role, *ways)
    if codes and is_table:
        columns = [codes[name] if name in codes else column_values(data[name]) for name in names]
        return Named(side_by_side(columns, names, "the data"), tuple(names)), found
    return data | codes if codes else data, found


def _with_censored_filled(data: PyTree, observed: ArrayLike | None) -> PyTree:
    """An outcome that is flagged as censored is not missing, so its row stays."""
    if isinstance(data, tuple | list) and len(data) == 4:
        W, treated, y, observed = data
        return W, treated, _with_censored_filled((W, y), observed)[1], observed
    if observed is None:
        return data
    check_same_index([*data, observed])
    y, observed = (np.ravel(as_array(x, "y or `observed`")) for x in (data[1], observed))
    check_length(observed, "`observed`", len(y), "y")
    return data[0], np.where(observed == 0, 0, y)


def _is_on_host(tree: PyTree) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return known(arrays) is not None and all(len(array.devices()) == 1 for array in arrays)


def _complete_rows(
    data: PyTree, roles: dict[str, PyTree], missing_rows: MissingRows, unused: Array | None
) -> tuple[PyTree, dict]:
    functions = {role: roles.pop(role) for role in list(roles) if callable(roles[role])}
    tree: PyTree
    found, tree = jax.tree.flatten_with_path({"data": data, **roles}, is_leaf=is_typed_out)
    leaves = [leaf for _, leaf in found]
    labels = [path[0].key + jax.tree_util.keystr(path[1:]) for path, _ in found]
    check_same_index(leaves)
    missing_rows.index = index = next((x.index for x in leaves if hasattr(x, "iloc")), None)
    arrays = [
        _as_ids(leaf) if label.startswith(ID_ROLES) else as_array(leaf, label)
        for leaf, label in zip(leaves, labels, strict=True)
    ]
    rows = next((a.shape[0] for a, x in zip(arrays, labels, strict=True) if x[:4] == "data"), 0)
    row_labels = np.arange(rows) if index is None else np.asarray(index)
    lost = np.zeros(rows, bool) if unused is None else unused.copy()
    missing_rows.count("every block", lost, row_labels.item)
    for leaf, array, label in zip(leaves, arrays, labels, strict=True):
        check_length(array, label, rows, "the data")
        names = column_names(leaf)
        for place, missing in _missing_by_column(array):
            missing_rows.count(names[place] if names else label, missing, row_labels.item)
            lost |= missing
    missing_rows.add(row_labels[lost], np.flatnonzero(lost))
    if lost.all():
        raise missing_rows.nothing_left()

    def kept(leaf: PyTree, array: Array, label: str) -> PyTree:
        array = array[np.flatnonzero(~lost)] if lost.any() else array
        names = column_names(leaf) if label.startswith("data") else None
        return named(array, names) if names else array

    parts = tree.unflatten(map(kept, leaves, arrays, labels))
    return parts.pop("data"), parts | functions


def named(matrix: Array, names: tuple[str, ...]) -> PyTree:
    """The matrix, with the names that the solver's messages will use."""
    if isinstance(matrix, np.ndarray | jax.Array):
        return Named(matrix, names)
    matrix.column_names = names
    return matrix


def _as_ids(ids: PyTree) -> np.ndarray:
    return column_values(np.array(ids, object) if isinstance(ids, list | tuple) else ids)


def _missing_by_column(array: Array) -> Iterator[tuple[int, np.ndarray]]:
    if is_finite_on_device(array):
        return
    array = array if is_sparse(array) else np.asarray(array).reshape(len(array), -1)
    rows, columns = (array != array).nonzero()
    for place in np.unique(columns):
        yield place, np.bincount(rows[columns == place], minlength=array.shape[0]) > 0
