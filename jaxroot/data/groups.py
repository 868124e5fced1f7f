"""Rows that belong together, and are one unit."""

import contextlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, DType, PyTree, pick
from jaxroot.core.checks import RowError, check_finite
from jaxroot.core.control import known
from jaxroot.core.devices import fused
from jaxroot.data.tables.frames import check_same_index, column_values
from jaxroot.data.tables.table import (
    Table,
    as_array,
    check_length,
    checked_weights,
    is_typed_out,
    read_table,
)
from jaxroot.data.weighted import Weighted, weights_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grouped:
    """Data whose unit is a group of rows. `H((rows, mask), θ)` sees one group at a time.

    `rows` is like `data`, and holds the group's rows in their order, padded with copies of its
    first. `mask` is true for the real ones. H must work for any length of padding.

    The groups are the observations, in the order of their sorted ids: `n`, `influence`, `clusters`
    and the weights of `Weighted(Grouped(...))` all count groups.

    >>> def mean_of_means(group, theta):
    ...     y, mask = group
    ...     return jnp.mean(y, where=mask) - theta
    >>> data = jaxroot.Grouped(np.array([1.0, 8.0, 3.0]), ["a", "b", "a"])
    >>> print(jaxroot.solve(mean_of_means, data, 0.0).theta)
    5.0
    """

    data: PyTree
    ids: ArrayLike

    @property
    def labels(self) -> np.ndarray:
        """Each group's id."""
        return Groups.of(self.ids).labels

    def per_group(self, values: ArrayLike) -> np.ndarray:
        """One value for each group, from one for each row that is the same within groups."""
        check_same_index([self.ids, values])
        return Groups.of(self.ids).shared(np.asarray(as_array(values, "values")), "The values")


class Groups(NamedTuple):
    labels: np.ndarray
    codes: np.ndarray  # each row's group
    members: np.ndarray  # the rows that count, group by group
    times: Array | None = None  # the rows' entry "time", before any of its digits are cut

    @classmethod
    def of(cls, ids: ArrayLike) -> "Groups":
        if known(ids) is None:
            raise TypeError(
                "The ids of `Grouped` decide the shapes that H sees, so they cannot be traced. "
                "Make it inside the function, from ids that are not an argument."
            )
        labels, codes = factorize(as_ids(ids, "`Grouped`"), "`ids`", sort=True)
        return cls(labels, codes, np.argsort(codes, kind="stable"))

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes[self.members], minlength=len(self.labels))

    def name(self, row: int) -> str:
        """The group of a row, for a message."""
        return repr(self.labels[[self.codes[row]]].tolist()[0])

    def shared(self, values: np.ndarray, what: str) -> np.ndarray:
        """Each group's value. A group with no members gets zero."""
        check_length(values, what, len(self.codes), "`ids`")
        found = np.zeros_like(values, shape=(len(self.labels), *values.shape[1:]))
        own, codes = values[self.members], self.codes[self.members]
        found[codes[::-1]] = own[::-1]
        differs = ((found[codes] != own) & (own == own)).reshape(len(own), -1).any(axis=1)
        if differs.any():
            row = self.members[differs.argmax()]
            rule = f"{what} must be the same throughout a group, which is one observation"
            raise RowError(f"{rule}, but group {self.name(row)} has another", row, ".")
        return found

    def padded(self, leaves: list[Array]) -> tuple[list[Array], np.ndarray]:
        """The leaves with a row for each group, as long as the largest; and the mask."""
        sizes = self.sizes
        mask = np.arange(sizes.max()) < sizes[:, None]
        places = (np.cumsum(sizes) - sizes)[:, None] + mask * np.arange(sizes.max())
        rows = self.members.take(places, mode="clip")
        return [fused(pick)(leaf, rows) for leaf in leaves], mask


def is_grouped(data: PyTree) -> bool:
    return isinstance(data.data if isinstance(data, Weighted) else data, Grouped)


def read_groups(data: PyTree) -> tuple[Table, Groups, dict[str, Array]]:
    """The checked rows, their groups, and each kind of weight with an entry for each group."""
    grouped, kinds = (data.data, weights_of(data)) if isinstance(data, Weighted) else (data, {})
    if isinstance(grouped.data, Weighted):
        raise TypeError("Weights are for whole groups: write Weighted(Grouped(data, ids), ...).")
    leaves = jax.tree.leaves(grouped.data, is_leaf=is_typed_out)
    check_same_index([*leaves, grouped.ids, *kinds.values()])
    table, groups = read_table(grouped.data), Groups.of(grouped.ids)
    groups = groups._replace(times=_times_in(grouped.data))
    if not len(table):
        raise ValueError("The data has no rows.")
    if any(table.schema.sparse):
        raise TypeError("`Grouped` cannot pad a sparse matrix. Pass `.toarray()`.")
    check_length(groups.codes, "`ids`", len(table), "the data")

    weights = {kind: as_array(w, f"`{kind}`") for kind, w in kinds.items()}
    by_row = [kind for kind, given in weights.items() if len(given) == len(table)]
    for kind, given in weights.items():
        if known(given) is None:
            if kind in by_row:
                raise TypeError("Traced weights must have an entry for each group, not each row.")
        elif kind in by_row or given.shape == groups.labels.shape:
            count = checked_weights(given, kind, len(given))
            count = count if kind in by_row else count[groups.codes]
            groups = groups._replace(members=groups.members[count[groups.members] != 0])
    if not len(groups.members):
        raise ValueError("Every row has a weight of zero.")
    for kind in by_row:
        weights[kind] = groups.shared(np.asarray(weights[kind]).ravel(), f"The `{kind}` weight")

    def remark(row: int) -> str:
        return f", which is in group {groups.name(row)}"

    def checked(leaf: Array, label: str, names: tuple[str, ...] | None) -> Array:
        if known(leaf) is None:
            return leaf
        return check_finite(leaf, label, names, present, remark)

    schema, present = table.schema, np.bincount(groups.members, minlength=len(table)) > 0
    leaves = list(map(checked, table.leaves, schema.labels, schema.columns))
    return replace(table, leaves=leaves), groups, weights


def _times_in(rows: PyTree) -> Array | None:
    for path, leaf in jax.tree.leaves_with_path(rows, is_leaf=is_typed_out):
        if path[-1:] == (jax.tree_util.DictKey("time"),):
            return as_array(leaf, "time")
    return None


def as_ids(given: PyTree, what: str) -> np.ndarray:
    """A vector of ids, from a list, an array or a column of any library."""
    if isinstance(given, list | tuple) or np.ma.is_masked(given):
        # NumPy would turn a NaN among strings into text, and read through a mask.
        given = np.array(np.ma.array(given, object).tolist(), object)
    if not (ids := column_values(given)).ndim or ids.size != len(ids):
        name = given if isinstance(given, str) else "firm"
        raise ValueError(
            f"{what} needs an id for each row, like frame[{name!r}], but has shape {ids.shape}."
        )
    return ids.reshape(-1)


def factorize(
    ids: np.ndarray, what: str, sort: bool = False, dtype: DType = int
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids, and each row's place among them.

    They are in order, except that Python's objects are left as they come unless `sort`.
    """
    if ids.dtype.kind == "i" and len(ids) and int(ids.max()) - int(ids.min()) <= 4 * len(ids):
        shifted = np.subtract(ids, least := ids.min(), dtype=np.intp)  # which need no sorting
        used = np.bincount(shifted) > 0
        labels = (np.flatnonzero(used) + least).astype(ids.dtype)
        return labels, (np.cumsum(used, dtype=dtype) - 1)[shifted]
    if ids.dtype.kind in "OT":
        found: dict[object, int] = {}
        codes = np.array([found.setdefault(one, len(found)) for one in ids.tolist()], dtype)
        labels = np.fromiter(found, object, len(found))
        # pandas' NA is neither equal nor unequal to itself.
        missing = np.array([x is None or str(x != x) != "False" for x in found], bool)
    else:
        labels, codes = np.unique(ids, return_inverse=True)
        missing = ~np.isfinite(labels) if ids.dtype.kind in "fmM" else np.zeros(0, bool)
    if missing.any():
        row, cure = int(missing[codes].argmax()), ". Drop the rows with no id, or give them one."
        raise RowError(f"{what} holds {ids[row]}", row, cure)
    if sort and labels.dtype == object:
        with contextlib.suppress(TypeError):  # numbers and text have no order
            order = np.argsort(labels)
            labels, codes = labels[order], np.argsort(order)[codes]
    return labels, codes.astype(dtype, copy=False)
