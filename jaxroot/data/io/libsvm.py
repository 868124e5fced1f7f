"""LIBSVM files, read whole or a block of lines at a time, with Arrow's string kernels."""

import bz2
import gzip
import io
import lzma
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy

from jaxroot.core.checks import check_count
from jaxroot.extras import require

Batch = tuple["scipy.sparse.csr_array", np.ndarray]
Strings = Any  # A pyarrow array of strings; pyarrow is optional, so its types cannot be named.

MAX_WIDTH = 2**31 - 1  # columns are indexed in int32, the widest integer that JAX has by default
# Characters parsed at a time. With smaller blocks the threads spend their time waiting in Python.
BLOCK_SIZE = 2**20
# Each thread holds a block, so the cap also bounds memory on a machine with many cores.
MAX_THREADS = 8

_CHUNK = 2**16  # compressed bytes that are read at a time
_DECOMPRESSORS = {".bz2": bz2.BZ2Decompressor, ".xz": lzma.LZMADecompressor}


def read_libsvm(
    path: str | PathLike[str], *, n_features: int | None = None, zero_based: bool = False
) -> Batch:
    """Read a LIBSVM (SVMlight) file into a SciPy CSR array and its labels, both float64.

    Each line is `label index:value index:value ...`, with the indices in any order. Blank lines,
    `#` comments and `qid:` entries are skipped. Needs pyarrow.

    Args:
        path: A UTF-8 text file, decompressed on the way if it ends in `.bz2`, `.gz` or `.xz`.
        n_features: The number of columns; by default, just enough for the largest index. Give a
            test set the width of its training set, since it may lack the last features.
        zero_based: Whether the first feature has index 0 rather than 1. It is never guessed.

    Raises:
        ValueError: The file is empty or malformed. The message gives the line and the cause.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "tiny.svm")
    ...     _ = path.write_text("+1 1:0.5 3:2\\n-1 2:4\\n")
    ...     X, y = jaxroot.read_libsvm(path)
    >>> X.toarray().tolist(), y.tolist()
    ([[0.5, 0.0, 2.0], [0.0, 4.0, 0.0]], [1.0, -1.0])
    """
    blocks, labels = zip(*libsvm_batches(path, n_features, zero_based), strict=True)
    width = max(block.shape[1] for block in blocks)
    for block in blocks:
        block.resize(block.shape[0], width)
    return scipy.sparse.vstack(blocks, format="csr"), np.concatenate(labels)


def libsvm_batches(
    path: str | PathLike[str],
    n_features: int | None = None,
    zero_based: bool = False,
    block_size: int = BLOCK_SIZE,
) -> Iterator[Batch]:
    """The rows of `read_libsvm` in order and in flat memory, as batches that are never empty.

    A batch holds the whole lines of about `block_size` characters. With no `n_features`, each is
    as wide as it needs to be.
    """
    if n_features is not None:
        check_count(n_features, "n_features")
        if n_features > MAX_WIDTH:
            raise ValueError(f"`n_features` must be at most {MAX_WIDTH:,}, not {n_features:,}.")
    # Any truthy value would shift every column, and scikit-learn's users will try "auto".
    if zero_based not in (True, False):
        raise TypeError(
            f"`zero_based` must be True or False, not {zero_based!r}: the base is never guessed."
        )
    pa, pc = require("pyarrow", "io"), require("pyarrow.compute", "io")

    def rows(lines: Strings) -> Batch:
        return _rows(lines, n_features, 0 if zero_based else 1)

    def parse(text: str, first_line: int) -> Batch:
        lines = pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
        if "#" in text:
            lines = pc.list_element(pc.split_pattern(lines, "#", max_splits=1), 0)
        try:
            return rows(lines)
        except ValueError:
            # Searching for the line afterwards spares sound files all the bookkeeping.
            offset, cause = _first_failure(rows, lines)
            raise ValueError(f"{path}, line {first_line + offset}: {cause}") from None

    empty, threads = True, min(pa.cpu_count(), MAX_THREADS)
    for X, y in _parse_ahead(parse, _text_blocks(Path(path), block_size), threads):
        if len(y):
            empty = False
            yield X, y
    if empty:
        raise ValueError(f"{path} has no rows.")


def _parse_ahead(
    parse: Callable[[str, int], Batch], blocks: Iterator[str], threads: int
) -> Iterator[Batch]:
    """Parse a few blocks at once, and yield them in order. Arrow's kernels release the GIL."""
    pending: deque[Future[Batch]] = deque()
    line = 1
    with ThreadPoolExecutor(threads) as pool:
        for text in blocks:
            pending.append(pool.submit(parse, text, line))
            line += text.count("\n")
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _text_blocks(path: Path, block_size: int) -> Iterator[str]:
    """The file's text in runs of whole lines, with every kind of line ending made "\\n"."""
    # Bytes that are not UTF-8 are harmless in a comment, and anywhere else fail with their line.
    with io.TextIOWrapper(_opened(path), encoding="utf-8-sig", errors="replace") as file:
        try:
            while text := file.read(block_size):
                yield text + file.readline()
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # The disk is at fault, not the file's contents.
            raise ValueError(
                f"{path} is cut short, damaged or not a {path.suffix} file: {error}"
            ) from error


def _opened(path: Path) -> Any:
    if (suffix := path.suffix.lower()) in _DECOMPRESSORS:
        return io.BufferedReader(_JoinedStreams(path.open("rb"), suffix))
    return gzip.open(path) if suffix == ".gz" else path.open("rb")


class _JoinedStreams(io.RawIOBase):
    """Every stream of a compressed file, as parallel compressors write them.

    `bz2.open` and `lzma.open` take a stream that starts badly for the end of the file.
    """

    def __init__(self, file: IO[bytes], suffix: str) -> None:
        self._file, self._new = file, _DECOMPRESSORS[suffix]
        self._padding = b"\0" * (suffix == ".xz")  # which that format allows after a stream
        self._stream: Any = self._new()

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        found = b""
        while not found:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(self._padding)
                while not data:
                    if not (data := self._file.read(_CHUNK)):
                        return 0
                    data = data.lstrip(self._padding)
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._file.read(_CHUNK)):
                raise EOFError("it ends within a stream")
            found = self._stream.decompress(data, len(buffer))
        buffer[: len(found)] = found
        return len(found)


def _rows(lines: Strings, width: int | None, first_index: int) -> Batch:
    pc = require("pyarrow.compute", "io")
    lines = pc.ascii_trim_whitespace(lines)
    rows = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
    words, starts = rows.flatten(), rows.offsets.to_numpy()
    labels = _numbers(words.take(starts[:-1]), "float64", _bad_label)

    is_query_id = pc.starts_with(words, "qid:")
    if is_query_id.true_count:
        # A second colon means that an entry is stuck to the id, and would be dropped with it.
        is_query_id = pc.and_(is_query_id, pc.equal(pc.count_substring(words, ":"), 1))
    is_entry = ~is_query_id.to_numpy(zero_copy_only=False)
    is_entry[starts[:-1]] = False
    indptr = starts - np.searchsorted(np.flatnonzero(~is_entry), starts).astype(np.int32)
    indices, values = _entries(words.filter(is_entry))

    if indices.min(initial=1) < first_index:
        raise ValueError(
            "found index 0, but indices start at 1. If this file counts from 0, "
            "pass zero_based=True."
        )
    largest = int(indices.max(initial=first_index - 1))
    if (needed := largest + 1 - first_index) > MAX_WIDTH:
        raise ValueError(_index_too_large(str(largest)))
    if width and needed > width:
        raise ValueError(
            f"index {largest} does not fit in n_features={width}. Read all the files of "
            "a data set with the same n_features, the width of the widest."
        )
    columns = (indices - first_index).astype(np.int32)
    X = scipy.sparse.csr_array((values, columns, indptr), shape=(len(labels), width or needed))
    X.sort_indices()
    if not X.has_canonical_format:
        seen, counts = np.unique(indices, return_counts=True)
        raise ValueError(f"index {seen[counts.argmax()]} appears more than once.")
    return X, labels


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
