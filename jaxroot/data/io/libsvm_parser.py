"""LIBSVM text to sparse rows, a block of lines at a time, with Arrow's string kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jaxroot.extras import require

# Columns are indexed in int32, the widest integer that JAX has by default.
MAX_WIDTH = 2**31 - 1

Batch = tuple["scipy.sparse.csr_array", np.ndarray]
Strings = Any  # A pyarrow array of strings; pyarrow is optional, so its types cannot be named.


@dataclass(frozen=True)
class Parser:
    """The rules for one file. With no `width`, a batch is as wide as its largest index needs."""

    name: str
    width: int | None
    first_index: int

    def parse(self, text: str, first_line: int) -> Batch:
        """The rows of `text`, which starts at line `first_line` of the file."""
        pa, pc = require("pyarrow", "io"), require("pyarrow.compute", "io")
        lines = pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
        if "#" in text:
            lines = pc.list_element(pc.split_pattern(lines, "#", max_splits=1), 0)
        try:
            return self._rows(lines)
        except ValueError:
            # Searching for the line afterwards spares sound files all the bookkeeping.
            offset, cause = _first_failure(self._rows, lines)
            raise ValueError(f"{self.name}, line {first_line + offset}: {cause}") from None

    def _rows(self, lines: Strings) -> Batch:
        pc = require("pyarrow.compute", "io")
        lines = pc.ascii_trim_whitespace(lines)
        rows = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
        words, starts = rows.flatten(), rows.offsets.to_numpy()
        labels = _numbers(words.take(starts[:-1]), "float64", _bad_label)

        is_entry = ~_is_query_id(words)
        is_entry[starts[:-1]] = False
        indptr = starts - np.searchsorted(np.flatnonzero(~is_entry), starts).astype(np.int32)
        indices, values = _entries(words.filter(is_entry))

        columns = self._columns(indices)
        width = self.width or int(columns.max(initial=-1)) + 1
        X = scipy.sparse.csr_array((values, columns, indptr), shape=(len(labels), width))
        X.sort_indices()
        if not X.has_canonical_format:
            seen, counts = np.unique(indices, return_counts=True)
            raise ValueError(f"index {seen[counts.argmax()]} appears more than once.")
        return X, labels

    def _columns(self, indices: np.ndarray) -> np.ndarray:
        if indices.min(initial=1) < self.first_index:
            raise ValueError(
                "found index 0, but indices start at 1. If this file counts from 0, "
                "pass zero_based=True."
            )
        largest = int(indices.max(initial=0))
        needed = largest + 1 - self.first_index
        if needed > MAX_WIDTH:
            raise ValueError(_index_too_large(str(largest)))
        if self.width is not None and needed > self.width:
            raise ValueError(
                f"index {largest} does not fit in n_features={self.width}. Read all the files of "
                "a data set with the same n_features, the width of the widest."
            )
        return (indices - self.first_index).astype(np.int32)


def _is_query_id(words: Strings) -> np.ndarray:
    pc = require("pyarrow.compute", "io")
    found = pc.starts_with(words, "qid:")
    if found.true_count:
        # A second colon means that an entry is stuck to the id, and would be dropped with it.
        found = pc.and_(found, pc.equal(pc.count_substring(words, ":"), 1))
    return found.to_numpy(zero_copy_only=False)


def _entries(words: Strings) -> tuple[np.ndarray, np.ndarray]:
    """The indices and values of `index:value` words."""
    pc = require("pyarrow.compute", "io")
    colons = pc.find_substring(words, ":").to_numpy()
    if colons.min(initial=0) < 0:
        word = words[int(colons.argmin())].as_py()
        raise ValueError(f"expected index:value, but found {_quote(word)}.")

    indices, values = _cut(words, colons)
    # The cast alone would take signs and hexadecimal.
    is_decimal = pc.ascii_is_decimal(indices)
    if is_decimal.false_count:
        word = words[pc.index(is_decimal, False).as_py()].as_py()
        raise ValueError(f"the index of {_quote(word)} must be written in digits only.")
    return _numbers(indices, "int64", _index_too_large), _numbers(values, "float64", _bad_value)


def _cut(words: Strings, positions: np.ndarray) -> tuple[Strings, Strings]:
    """What comes before and after one byte of each word.

    An Arrow array is one run of bytes and the offsets that divide it, so cutting each word in
    three takes only more offsets. That is about twice as fast as `split_pattern`.
    """
    pa = require("pyarrow", "io")
    _, offsets, text = words.buffers()
    edges = np.frombuffer(offsets, np.int32, len(words) + 1, offset=4 * words.offset)
    cuts = np.empty(3 * len(words) + 1, np.int32)
    cuts[0::3] = edges
    cuts[1::3] = edges[:-1] + positions
    cuts[2::3] = edges[:-1] + positions + 1
    thirds = pa.StringArray.from_buffers(3 * len(words), pa.py_buffer(cuts), text)
    before = np.arange(0, len(thirds), 3, dtype=np.int32)
    return thirds.take(before), thirds.take(before + 2)


def _numbers(words: Strings, dtype: str, explain: Callable[[str], str]) -> np.ndarray:
    try:
        # Copied, because a view of Arrow's memory is read-only.
        return words.cast(dtype).to_numpy().copy()
    except ValueError:
        position, _ = _first_failure(lambda some: some.cast(dtype), words)
        raise ValueError(explain(words[position].as_py())) from None


def _first_failure(
    attempt: Callable[[Strings], object], items: Strings, offset: int = 0
) -> tuple[int, ValueError | None]:
    """Bisect for the first item that `attempt` refuses: its position and the error, if any."""
    try:
        attempt(items)
    except ValueError as error:
        if len(items) <= 1:
            return offset, error
        half = len(items) // 2
        position, cause = _first_failure(attempt, items[:half], offset)
        return (position, cause) if cause else _first_failure(attempt, items[half:], offset + half)
    return offset, None


def _bad_label(word: str) -> str:
    if "\0" in word or "\N{REPLACEMENT CHARACTER}" in word:
        return (
            "this is not UTF-8 text. Save the file as UTF-8 or, if it is compressed, "
            "end its name in .bz2, .gz or .xz."
        )
    problem = f"the line must start with a numeric label, but starts with {_quote(word)}."
    if "," in word:
        return f"{problem} Decimal commas, multiple labels and CSV files are not supported."
    return problem


def _bad_value(word: str) -> str:
    problem = f"the value {_quote(word)} is not a number."
    if "," in word:
        return f"{problem} Write decimals with a point, and separate entries with spaces."
    return problem


def _index_too_large(word: str) -> str:
    return f"index {word[:40]} is too large: there can be at most {MAX_WIDTH:,} features."


def _quote(word: str) -> str:
    """A word for a message. In a file of some other format it may be megabytes long."""
    return repr(word if len(word) <= 40 else word[:40] + "...")
