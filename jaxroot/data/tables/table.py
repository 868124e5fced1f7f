"""From data as users hold it to checked arrays of equal length."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, DType, PyTree, xp
from jaxroot.core.checks import RowError
from jaxroot.core.control import as_numbers, insist, known, on_host, on_tracers, select
from jaxroot.core.devices import on_cpu
from jaxroot.core.shuffle import is_key
from jaxroot.data.sparse import CSR, Sparse, is_sparse
from jaxroot.data.tables.frames import (
    Coded,
    Computed,
    check_same_index,
    column_names,
    frame_values,
    is_coded,
)
from jaxroot.data.weighted import Weighted, has_weight, overwritten, stand_in, weights_of


@dataclass(frozen=True)
class Schema:
    """What one row looks like, and what its parts are called."""

    tree: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    sparse: tuple[bool, ...]
    labels: tuple[str, ...]
    columns: tuple[tuple[str, ...] | None, ...]
    weights: tuple[str, ...] = ()  # the kinds that were given
    # The types that the leaves came in. Only random keys and short floats ever get theirs back.
    stored: tuple[DType, ...] = field(default=(), compare=False)

    @property
    def row(self) -> PyTree:
        return self.tree.unflatten(self.shapes[: self.tree.num_leaves])

    @property
    def is_numbered(self) -> bool:
        """Whether a last leaf, which is no part of the user's row, holds the row's number."""
        return len(self.shapes) > self.tree.num_leaves

    def is_like(self, other: "Schema") -> bool:
        """H may well run on rows of another shape, or on columns in another order."""
        if [leaf.shape for leaf in self.shapes] != [leaf.shape for leaf in other.shapes]:
            return False
        pairs = zip(self.shapes, self.columns, other.columns, strict=True)
        return all(a == b for leaf, a, b in pairs if a and b and leaf.size > 1)

    def described(self) -> str:
        leaves = zip(self.shapes[: self.tree.num_leaves], self.columns, strict=False)
        return ", ".join(str(list(names) if names else leaf.shape) for leaf, names in leaves)

    def unflatten(self, leaves: list[Array], as_stored: tuple[DType, ...] = ()) -> PyTree:
        """The user's row, from traced leaves. Those of a type in `as_stored` get it back."""
        leaves = leaves[: self.tree.num_leaves]
        for place, dtype in enumerate(self.stored):
            if is_key(dtype):
                impl = jax.random.key_impl(jnp.zeros((), dtype))
                leaves[place] = jax.random.wrap_key_data(leaves[place].astype(np.uint32), impl=impl)
            elif dtype in as_stored:
                leaves[place] = leaves[place].astype(dtype)
        return self.tree.unflatten(leaves)


NO_ROW = Schema(jax.tree.structure(None), (), (), (), ())


@dataclass(frozen=True)
class Table:
    """Rows that are not yet on a device. A leaf may also be a matrix that `is_sparse`."""

    leaves: list[Array]
    count: Array | None = None  # zero for a row that has a weight of zero, of either kind
    sampling: Array | None = None
    schema: Schema = NO_ROW

    @property
    def arrays(self) -> PyTree:
        return self.leaves, self.count, self.sampling

    @property
    def weight(self) -> Array | None:
        """What multiplies H in a sum; None for ones."""
        if self.count is None or self.sampling is None:
            return self.sampling if self.count is None else self.count
        return self.count * self.sampling

    def __len__(self) -> int:
        return self.leaves[0].shape[0]

    def __getitem__(self, rows: PyTree) -> "Table":
        return self.map(lambda leaf: rows_of(leaf, rows))

    def map(self, function: Callable[..., Any], *others: "Table") -> "Table":
        """Apply `function` to each array, weights included."""
        leaves, count, sampling = jax.tree.map(function, *(x.arrays for x in (self, *others)))
        return Table(leaves, count, sampling, self.schema)

    def copy(self) -> "Table":
        return self.map(lambda leaf: leaf.copy())

    def on_host(self) -> "Table":
        leaves = [x.to_scipy() if isinstance(x, Sparse) else x for x in self.leaves]
        table = Table(leaves, self.count, self.sampling, self.schema)
        return table.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf)

    @property
    def row_size(self) -> int:
        """The numbers in a row. Sparse ones are counted roughly, so that other rows agree."""
        return sum(
            2 ** (leaf.nnz // len(self)).bit_length()
            if is_sparse(leaf)
            else math.prod(leaf.shape[1:])
            for leaf in self.leaves
        )

    def shortest_row(self) -> int:
        """The one with the fewest sparse entries, which makes the cheapest padding."""
        lengths = [np.diff(leaf.indptr) for leaf in self.leaves if is_sparse(leaf)]
        return int(np.argmin(sum(lengths)))


def read_table(
    data: PyTree, prepare: Callable[[PyTree], PyTree] = lambda rows: rows, warn: bool = True
) -> Table:
    """Check `data`, letting a model `prepare` it first. It may have no rows."""
    weights = data if isinstance(data, Weighted) else Weighted(data)
    if isinstance(data, Weighted) and not weights_of(data):
        raise TypeError("Weighted needs `sampling=` or `frequency=` weights.")
    tree: Any
    found, tree = jax.tree.flatten_with_path(weights.data, is_leaf=_is_one_array)
    if not found:
        raise ValueError("The data holds no arrays.")
    labels = tuple("data" + jax.tree_util.keystr(path) for path, _ in found)
    originals = [leaf for _, leaf in found]
    check_same_index([*originals, weights.sampling, weights.frequency])
    arrays = [as_array(leaf, label) for leaf, label in zip(originals, labels, strict=True)]
    arrays = [a.view(Coded) if is_coded(x) else a for x, a in zip(originals, arrays, strict=True)]
    stored = tuple(array.dtype for array in arrays)
    arrays = [jax.random.key_data(a) if is_key(a.dtype) else a for a in arrays]
    columns = tuple(map(_names_for, originals, arrays))
    n = arrays[0].shape[0]
    for array, label in zip(arrays, labels, strict=True):
        check_length(array, label, n, labels[0])
    count, sampling = _read_weights(weights, n)

    def prepared(arrays: list[Array]) -> list[Array]:
        if n:
            arrays = tree.flatten_up_to(prepare(tree.unflatten(arrays)))
        else:  # the types of an empty batch mean nothing
            arrays = [np.empty(array.shape, np.float32) for array in arrays]
        if warn and not jax.config.jax_enable_x64 and any(a.dtype == np.float64 for a in arrays):
            warnings.warn(
                "float64 data is cut to float32. To keep its precision, first call "
                'jax.config.update("jax_enable_x64", True); to accept this, pass float32.',
                stacklevel=3,
            )
        return list(map(_numeric, arrays, labels, columns))

    leaves = prepared(arrays) if count is None else _with_stand_ins(prepared, arrays, count)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape[1:], row_dtype(leaf.dtype)) for leaf in leaves)
    sparse = tuple(is_sparse(leaf) for leaf in leaves)
    schema = Schema(tree, shapes, sparse, labels, columns, (*weights_of(weights),), stored)
    return Table(leaves, count, sampling, schema)


def weightless_rows(data: PyTree) -> int:
    """How many rows `data` has if every one has a weight of zero, and otherwise 0."""
    if not isinstance(data, Weighted):
        return 0
    first = jax.tree.leaves(data.data, is_leaf=_is_one_array)[:1]
    shape = getattr(first[0], "shape", None) or np.shape(first[0]) if first else ()
    count = _read_weights(data, shape[0])[0] if shape else None
    return len(count) if count is not None and not count.any() else 0


def _with_stand_ins(
    prepare: Callable[[list[Array]], list[Array]], arrays: list[Array], count: Array
) -> list[Array]:
    """`prepare(arrays)`, with a row that counts in place of each that has no weight."""
    present, is_concrete = has_weight(count), [known(array) is not None for array in arrays]
    fill = functools.partial(overwritten, present=present)
    if known(present) is None:  # so concrete arrays are left whole, for the model to check
        leaves = zip(prepare(on_tracers(fill, arrays)), is_concrete, strict=True)
        return [fill(x) if left and not is_sparse(x) else x for x, left in leaves]
    if present.all() or not present.any():
        return prepare(arrays)
    arrays, rows = list(map(on_host, arrays)) if on_cpu() else arrays, np.flatnonzero(present)
    chosen = stand_in(arrays, rows) if all(is_concrete) else rows[0]  # as `overwritten` chooses
    index = np.where(present, np.arange(len(present)), chosen)
    pairs = zip(arrays, is_concrete, strict=True)
    try:
        return prepare([rows_of(x, index) if concrete else fill(x) for x, concrete in pairs])
    except RowError as error:
        before, row, after = error.args
        error.args = before, index[row], after  # the row, not its copy
        raise


def row_dtype(stored: DType) -> DType:
    """The type that H sees. Short integers widen, since `2 * y - 1` wraps round in uint8."""
    if jnp.issubdtype(stored, jnp.integer):
        unsigned = jax.dtypes.canonicalize_dtype(np.uint64)  # which no signed type can hold
        return unsigned if stored == unsigned else jnp.result_type(int)
    if jnp.issubdtype(stored, jnp.floating):
        return jax.dtypes.canonicalize_dtype(jnp.promote_types(stored, np.float32))
    return stored


def is_typed_out(value: PyTree) -> bool:
    """Whether this is an array written as a list, rather than a pytree of arrays."""
    if not isinstance(value, list | tuple):
        return False
    if not value or isinstance(value[0], Number | np.bool_ | str):
        return True
    return isinstance(value, list) and is_typed_out(value[0])


def as_array(leaf: PyTree, label: str) -> PyTree:
    if isinstance(leaf, Computed):
        return leaf
    leaf = getattr(leaf, "__wrapped__", leaf)  # formulaic's matrices are proxies
    if _is_jax_sparse(leaf):
        raise TypeError(f"{label} is a JAX sparse array. Pass a SciPy sparse matrix instead.")
    if is_sparse(leaf) and leaf.ndim > 1:
        return _as_csr(leaf, label)
    leaf = leaf.toarray() if is_sparse(leaf) else frame_values(leaf, label)
    if np.ma.isMaskedArray(leaf):
        leaf = np.ma.filled(leaf.astype(float), np.nan)
    try:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    except ValueError as error:
        raise ValueError(f"{label} is not an array: its rows differ in length.") from error
    if array.ndim == 0:
        raise TypeError(
            f"{label} is a single {type(leaf).__name__}, not an array with a row for each sample. "
            "Give constants to H with jax.tree_util.Partial. Batches go in a jaxroot.Stream, which "
            "must be the whole of the data, with any weights inside its batches."
        )
    if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.itemsize > 8:
        return array.astype(np.float64)
    is_swapped = isinstance(array, np.ndarray) and not array.dtype.isnative
    return array.astype(array.dtype.newbyteorder()) if is_swapped else array


def _is_one_array(value: PyTree) -> bool:
    return is_typed_out(value) or _is_jax_sparse(value)  # those are pytrees


def _is_jax_sparse(value: PyTree) -> bool:
    return hasattr(type(value), "nse")  # a frame has its columns as attributes, but its type not


def _as_csr(leaf: PyTree, label: str) -> PyTree:
    if leaf.ndim != 2:
        raise ValueError(f"{label} is sparse, so must be a matrix, but has shape {leaf.shape}.")
    matrix = scipy.sparse.csr_array(leaf)
    # Products promise the compiler that these are in bounds.
    if matrix.nnz and not 0 <= matrix.indices.min() <= matrix.indices.max() < matrix.shape[1]:
        raise ValueError(f"{label} has entries outside its {matrix.shape[1]} columns.")
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix if matrix.dtype.kind in "fc" else matrix.astype(jnp.result_type(float))


def _names_for(leaf: PyTree, array: Array) -> tuple[str, ...] | None:
    names = column_names(leaf)
    return names if names and len(names) == math.prod(array.shape[1:]) else None


def rows_of(leaf: PyTree, rows: PyTree) -> PyTree:
    if isinstance(leaf, np.ndarray) and isinstance(rows, np.ndarray) and leaf.flags.c_contiguous:
        return leaf.take(rows, axis=0)  # twice as fast as indexing
    if not (is_sparse(leaf) and isinstance(rows, slice) and rows.step is None):
        return leaf[rows]
    # SciPy's slices copy their entries one by one.
    start, stop, _ = rows.indices(leaf.shape[0])
    starts = leaf.indptr[start : max(start, stop) + 1]
    entries = slice(starts[0], starts[-1])
    parts = leaf.data[entries], leaf.indices[entries], starts - starts[0]
    return sparse_view(scipy.sparse.csr_array, parts, (len(starts) - 1, leaf.shape[1]))


def sparse_view(kind: type, parts: tuple[Array, Array, Array], shape: tuple[int, ...]) -> CSR:
    """A CSR or CSC array on these very buffers. The constructor copies those that are views."""
    matrix = kind(shape, dtype=parts[0].dtype)
    matrix.data, matrix.indices, matrix.indptr = parts
    return matrix


def _numeric(array: Array, label: str, columns: tuple[str, ...] | None) -> PyTree:
    if isinstance(array, jax.Array) and not jnp.iscomplexobj(array):
        return array
    array = np.asarray(array) if isinstance(array, Coded) else array
    if array.dtype.kind in "OUT":  # find the text or the missing value, if there is one
        matrix = array.astype(object, copy=False).reshape(len(array), -1)
        names = columns or range(matrix.shape[1])
        parts = [
            _floats(c, f"Column {n!r} of {label}") for c, n in zip(matrix.T, names, strict=False)
        ]
        array = np.stack(parts, axis=1).reshape(array.shape)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"):
        what = f"{label} (column {columns[0]!r})" if columns else label
        raise TypeError(f"{what} holds {array.dtype} values, not real numbers.")
    if array.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, row_dtype(int)):
        least, most, signed = int(array.min()), int(array.max()), row_dtype(int)
        if row_dtype(array.dtype) == signed or most <= np.iinfo(signed).max:
            _check_narrowed(least, most, label)
            return array.astype(signed) if array.dtype.kind == "u" else array
    if array.dtype.kind == "f" and array.dtype != (kept := row_dtype(array.dtype)):
        return array.astype(kept)
    return array


def _check_narrowed(least: int, most: int, label: str) -> None:
    """For integers that H will see in fewer bits than they came in."""
    limits = np.iinfo(row_dtype(int))
    if least < limits.min or most > limits.max:
        raise ValueError(f"{label} holds integers beyond {limits.dtype}: convert it to floats.")
    if not jax.config.jax_enable_x64 and max(-least, most) ** 2 > limits.max:
        warnings.warn(
            f"{label} is cut to int32, in which the squares of its values would wrap round. "
            'Pass float32, or first call jax.config.update("jax_enable_x64", True); to accept '
            "this, pass int32.",
            stacklevel=2,
        )


def _floats(column: np.ndarray, what: str) -> np.ndarray:
    for row, value in enumerate(column):
        if not isinstance(value, Number | np.bool_):
            fault = "text" if isinstance(value, str) else "a missing or non-numeric value"
            raise RowError(f"{what} holds {fault}", row, f": {value!r}.")
    return column.astype(float)


def _read_weights(data: Weighted, n: int) -> tuple[Array | None, Array | None]:
    """Each row's count and sampling weight."""
    found = {kind: checked_weights(given, kind, n) for kind, given in weights_of(data).items()}
    count, sampling = found.get("frequency"), found.get("sampling")
    if sampling is None:
        return count, None
    sampled = has_weight(sampling).astype(sampling.dtype)
    return sampled if count is None else count * sampled, sampling


def checked_weights(weights: ArrayLike, kind: str, n: int) -> Array:
    label = f"`{kind}`"
    array = as_numbers(weights) if known(weights) is None else on_host(as_array(weights, label))
    if array.dtype.kind in "OUTcmM" and n:
        array = _numeric(array, label, None)
    check_length(array, label, n, "the data")
    if array.size != n:
        raise ValueError(f"{label} must be one weight a row, but has shape {array.shape}.")
    array = array.reshape(n).astype(jnp.result_type(float))
    valid = xp.isfinite(array) & (array >= 0)

    def refusal() -> RowError:
        row = int(valid.argmin())
        rule = "Weights must be finite and not negative"
        return RowError(f"{rule}, but {label} is {array[row]}", row, ".")

    is_spoilt = xp.logical_not(insist(valid.all(), refusal))
    return select(is_spoilt, lambda: xp.where(valid, array, np.nan), array)


def check_length(array: Array, label: str, n: int, other: str) -> None:
    if array.shape[0] != n:
        raise ValueError(f"{label} has {array.shape[0]} rows, but {other} has {n}.")
