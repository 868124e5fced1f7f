"""The speed of `read_libsvm` against scikit-learn's reader, on one thread and on all."""

import gzip
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import jaxroot
from benchmarks.problems import public_file
from benchmarks.racing import seconds
from benchmarks.tables import Table

READING = Table(
    __name__,
    "libsvm_reader",
    """Megabytes of uncompressed text read in a second, at the best of up to five calls. The
    generated files have the shapes of avazu, rcv1 and epsilon.""",
    size="kB",
    quick=(100,),
)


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


def measure(text: bytes, is_packed: bool = False) -> dict:
    import pyarrow
    from sklearn.datasets import load_svmlight_file

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.svm" + ".gz" * is_packed)
        path.write_bytes(gzip.compress(text, compresslevel=1) if is_packed else text)
        readers = (
            partial(jaxroot.read_libsvm, path),
            partial(load_svmlight_file, path, zero_based=False),
        )
        (X, y), (expected_X, expected_y) = (read() for read in readers)
        if (expected_X != X).nnz or not np.array_equal(y, expected_y):
            raise AssertionError("The two readers disagree.")
        ours, theirs = map(seconds, readers)
        threads = pyarrow.cpu_count()
        pyarrow.set_cpu_count(1)
        serial = seconds(readers[0])
        pyarrow.set_cpu_count(threads)
    speedups = {"Over scikit-learn": theirs / ours, "The same on one thread": theirs / serial}
    return {"MB/s": len(text) / 1e6 / ours} | speedups


def generated(features: int, nonzeros: int, value: str, is_packed: bool, kilobytes: int) -> dict:
    return measure(generate(features, nonzeros, value, 1000 * kilobytes), is_packed)


READING.add("sparse, binary values", partial(generated, 1_000_000, 15, "1", False), (30_000,))
READING.add("sparse, real values", partial(generated, 47_000, 75, "{:.7g}", False), (30_000,))
READING.add("dense, real values", partial(generated, 2000, 2000, "{:.6g}", False), (30_000,))
READING.add("the same, gzipped", partial(generated, 2000, 2000, "{:.6g}", True), (30_000,))
READING.add("a9a", lambda: measure(public_file("libsvm/a9a").read_bytes()))
