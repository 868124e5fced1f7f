"""LIBSVM files, read whole or block by block. `libsvm_parser` knows what the lines mean."""

import bz2
import gzip
import io
import lzma
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy

from jaxroot.data.io.libsvm_parser import MAX_WIDTH, Batch, Parser
from jaxroot.extras import require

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
    if n_features is not None:
        _check_count("n_features", n_features)
    blocks, labels = zip(*_batches(Path(path), n_features, zero_based, BLOCK_SIZE), strict=True)
    width = max(block.shape[1] for block in blocks)
    for block in blocks:
        block.resize(block.shape[0], width)
    return scipy.sparse.vstack(blocks, format="csr"), np.concatenate(labels)


def libsvm_batches(
    path: str | PathLike[str],
    *,
    n_features: int,
    zero_based: bool = False,
    block_size: int = BLOCK_SIZE,
) -> Iterator[Batch]:
    """Yield the rows of `read_libsvm` in order, as (CSR, labels) batches, in flat memory.

    A batch holds the whole lines of about `block_size` characters of text, so its number of rows
    varies, but is never zero. `libsvm_width` finds `n_features` where it is not known.
    """
    _check_count("n_features", n_features)
    _check_count("block_size", block_size)
    return _batches(Path(path), n_features, zero_based, block_size)


def libsvm_width(path: str | PathLike[str], *, zero_based: bool = False) -> int:
    """The number of columns that `read_libsvm` would return, from one pass in flat memory."""
    return max(X.shape[1] for X, _ in _batches(Path(path), None, zero_based, BLOCK_SIZE))


def _check_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not 1 <= value <= MAX_WIDTH:
        raise ValueError(f"{name} must be between 1 and {MAX_WIDTH:,}, not {value:,}.")


def _batches(path: Path, width: int | None, zero_based: bool, block_size: int) -> Iterator[Batch]:
    """The batches that have rows. With no width given, each is as wide as it needs to be."""
    # Any truthy value would shift every column, and scikit-learn's users will try "auto".
    if zero_based not in (True, False):
        raise TypeError(
            f"zero_based must be True or False, not {zero_based!r}: the base is never guessed."
        )
    parser = Parser(str(path), width, first_index=0 if zero_based else 1)
    empty = True
    for X, y in _parse_ahead(parser, _text_blocks(path, block_size)):
        if len(y):
            empty = False
            yield X, y
    if empty:
        raise ValueError(f"{path} has no rows.")


def _parse_ahead(parser: Parser, blocks: Iterator[str]) -> Iterator[Batch]:
    """Parse a few blocks at once, and yield them in order. Arrow's kernels release the GIL."""
    threads = min(require("pyarrow", "io").cpu_count(), MAX_THREADS)
    pending: deque[Future[Batch]] = deque()
    line = 1
    with ThreadPoolExecutor(threads) as pool:
        for text in blocks:
            pending.append(pool.submit(parser.parse, text, line))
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
