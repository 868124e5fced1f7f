"""Data that is read afresh on every pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from jaxroot.core.arrays import PyTree
from jaxroot.data.io import files, parquet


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
        return cls(files.array_batches(data))

    @classmethod
    def from_parquet(cls, path: str | PathLike[str] | Sequence[Any], columns: Any) -> "Stream":
        """Stream a Parquet file, a folder of them or a list of them. Needs pyarrow.

        `columns` has the structure of the data, with a name for each vector and a list of names
        for each matrix: `(["age", "income"], "bought")` gives batches `(X, y)`. It may be
        `Weighted(columns, frequency="name")`. A column of equal-length lists is a matrix too.

        A folder is read in natural order (part.2 before part.10), and a list in its own. Folders
        named like `year=2020` give their files a column.
        """
        return cls(parquet.parquet_batches(path, columns))

    @classmethod
    def from_libsvm(
        cls, path: str | PathLike[str], *, n_features: int | None = None, zero_based: bool = False
    ) -> "Stream":
        """Stream the `(X, y)` that `read_libsvm` would return. Needs pyarrow.

        With x64 off they are float32. Without `n_features`, the file is read once now to find its
        width.
        """
        return cls(files.svm_batches(path, n_features, zero_based))
