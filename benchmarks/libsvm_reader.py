"""The speed of `read_libsvm` against scikit-learn's reader, on one thread and on all."""

import gzip
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow
from sklearn.datasets import load_svmlight_file

from benchmarks import DATA
from jaxroot.data.io.libsvm import MAX_THREADS, read_libsvm

# name: (features, nonzeros a row, format of a value), after avazu, rcv1 and epsilon
SHAPES = {
    "sparse binary": (1_000_000, 15, "1"),
    "sparse real": (47_000, 75, "{:.7g}"),
    "dense real": (2_000, 2_000, "{:.6g}"),
}


def generate(features: int, nonzeros: int, value: str, size: int) -> bytes:
    """About `size` bytes of rows. A tenth are drawn, then repeated: neither reader caches."""
    rng = np.random.default_rng(0)
    text = bytearray()
    while len(text) < size / 10:
        indices = np.sort(rng.choice(features, nonzeros, replace=False)) + 1
        pairs = zip(indices.tolist(), rng.normal(size=nonzeros).tolist(), strict=True)
        entries = " ".join(f"{index}:{value.format(x)}" for index, x in pairs)
        text += f"{rng.choice([-1, 1])} {entries}\n".encode()
    return bytes(text) * 10


def best_seconds(read: Callable[[], object], threads: int, repeats: int) -> float:
    before = pyarrow.cpu_count()
    pyarrow.set_cpu_count(threads)
    try:
        return min(timeit.repeat(read, number=1, repeat=repeats))
    finally:
        pyarrow.set_cpu_count(before)


def measure(name: str, path: Path, size: int, repeats: int) -> dict:
    """One row of results. Speeds are in megabytes of uncompressed text a second."""
    X, y = read_libsvm(path)
    expected_X, expected_y = load_svmlight_file(str(path), zero_based=False)
    if (expected_X != X).nnz or not np.array_equal(y, expected_y):
        raise AssertionError(f"The two readers disagree on {name}.")

    threads = min(pyarrow.cpu_count(), MAX_THREADS)
    theirs = best_seconds(lambda: load_svmlight_file(str(path), zero_based=False), 1, repeats)
    serial = best_seconds(lambda: read_libsvm(path), 1, repeats)
    ours = best_seconds(lambda: read_libsvm(path), threads, repeats)
    megabytes = size / 1e6
    return {
        "file": name,
        "MB": round(megabytes, 1),
        "threads": threads,
        "scikit-learn MB/s": round(megabytes / theirs, 1),
        "jaxroot MB/s": round(megabytes / ours, 1),
        "speedup": round(theirs / ours, 1),
        "speedup, one thread": round(theirs / serial, 1),
    }


def run(quick: bool) -> list[dict]:
    size, repeats = (4_000_000, 1) if quick else (30_000_000, 3)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        plain, packed = Path(folder, "rows.svm"), Path(folder, "rows.svm.gz")
        for name, shape in SHAPES.items():
            text = generate(*shape, size)
            plain.write_bytes(text)
            rows.append(measure(name, plain, len(text), repeats))
        packed.write_bytes(gzip.compress(text, compresslevel=1))
        rows.append(measure(f"{name}, gzip", packed, len(text), repeats))
    if (a9a := DATA / "libsvm" / "a9a").is_file():
        rows.append(measure("a9a", a9a, a9a.stat().st_size, repeats))
    return rows
