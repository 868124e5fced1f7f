"""Data that is read afresh on every pass."""

import functools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import PyTree
from jaxroot.data.io.libsvm import libsvm_batches
from jaxroot.data.sparse import is_sparse
from jaxroot.data.tables.table import check_length, is_typed_out
from jaxroot.extras import require

BATCH_NUMBERS = 2**20  # in a batch of arrays on disk, or of a Parquet file


@dataclass(frozen=True, eq=False)
class Stream:
    """Data too large for memory, usable wherever data is.

    `make_batches()` is called once for each pass, and returns a fresh iterable of batches. A batch
    is anything that `solve` takes as data, with any number of rows. Every pass must give the same
    rows, in any order and any batches; one that does not is an error.

    >>> stream = jaxroot.Stream(lambda: (np.arange(start, start + 5.0) for start in (0, 5)))
    >>> print(jaxroot.solve(lambda x, theta: x - theta, stream, 0.0).theta)
    4.5
    """

    make_batches: Callable[[], Iterable[Any]]

    def __post_init__(self) -> None:
        if not callable(self.make_batches):
            raise TypeError(
                "Stream needs a function that returns fresh batches for each pass, not a "
                f"{type(self.make_batches).__name__}: write Stream(lambda: ...)."
            )

    def __iter__(self) -> Iterator[Any]:
        """The batches of one pass, as `make_batches` gives them."""
        return iter(self.make_batches())

    @classmethod
    def from_arrays(cls, data: PyTree) -> "Stream":
        """Stream a pytree of arrays that stay on disk, such as `np.load(path, mmap_mode="r")`.

        Anything with a `shape` whose rows can be sliced will do, and `data` may be `Weighted`.
        """

        def kept(leaf: PyTree) -> PyTree:
            # Files are kept by name, so that a pickled Stream does not hold their contents.
            return os.path.abspath(leaf) if isinstance(leaf, str | PathLike) else _sliceable(leaf)

        data = jax.tree.map(kept, data, is_leaf=_is_array)
        found = jax.tree.leaves_with_path(data)
        if not (arrays := {"data" + jax.tree_util.keystr(k): _sliceable(x) for k, x in found}):
            raise ValueError("The data holds no arrays.")
        first, numbers = next(iter(arrays)), 0
        for label, array in arrays.items():
            if not getattr(array, "shape", None):
                raise TypeError(f"{label} is not an array of rows, nor a .npy file of one.")
            check_length(array, label, rows := arrays[first].shape[0], first)
            numbers += array.nnz if is_sparse(array) else math.prod(array.shape)
        step = max(BATCH_NUMBERS * rows // max(numbers, 1), 1)
        return cls(functools.partial(_slices, data, step))

    @classmethod
    def from_parquet(cls, path: str | PathLike[str] | Sequence[Any], columns: Any) -> "Stream":
        """Stream a Parquet file, a folder of them or a list of them. Needs pyarrow.

        `columns` has the structure of the data, with a name for each vector and a list of names
        for each matrix: `(["age", "income"], "bought")` gives batches `(X, y)`. It may be
        `Weighted(columns, frequency="name")`. A column of equal-length lists is a matrix too.

        A folder is read in natural order (part.2 before part.10), and a list in its own. Folders
        named like `year=2020` give their files a column.
        """
        require("pyarrow", "io")
        from jaxroot.data.io.parquet import parquet_batches

        return cls(parquet_batches(path, columns, BATCH_NUMBERS))

    @classmethod
    def from_libsvm(
        cls, path: str | PathLike[str], *, n_features: int | None = None, zero_based: bool = False
    ) -> "Stream":
        """Stream the `(X, y)` that `read_libsvm` would return. Needs pyarrow.

        With x64 off they are float32. Without `n_features`, the file is read once now to find its
        width.
        """
        os.stat(path)  # a wrong path is reported now, not at the first pass
        if n_features is None:
            n_features = max(X.shape[1] for X, _ in libsvm_batches(path, None, zero_based))
        return cls(functools.partial(_libsvm_pass, path, n_features, zero_based))


def _is_array(value: PyTree) -> bool:
    """Files' names stand for arrays, and are not the entries of one."""
    return is_typed_out(value) and not any(isinstance(one, str) for one in value)


def _sliceable(leaf: PyTree) -> Any:
    if isinstance(leaf, str | PathLike):
        return np.load(leaf, mmap_mode="r")
    if is_sparse(leaf):
        return leaf.tocsr()
    return leaf if hasattr(leaf, "shape") else np.asarray(leaf)


def _slices(data: PyTree, step: int) -> Iterator[PyTree]:
    data = jax.tree.map(_sliceable, data)
    by_position = jax.tree.map(lambda array: getattr(array, "iloc", array), data)
    for start in range(0, jax.tree.leaves(data)[0].shape[0], step):
        yield jax.tree.map(operator.itemgetter(slice(start, start + step)), by_position)


def _libsvm_pass(path: str | PathLike[str], width: int, zero_based: bool) -> Iterator[PyTree]:
    dtype = jnp.result_type(float)  # text has no precision of its own to lose
    for X, y in libsvm_batches(path, width, zero_based):
        yield X.astype(dtype, copy=False), y.astype(dtype, copy=False)
