"""Peak memory of a streamed logistic regression as its file grows, and under a hard cap."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxroot
from benchmarks.tables import Table
from benchmarks.workers import Session, Worker, peak_megabytes

WIDTH = 31  # and a label, so a row is 256 bytes
ROW_BYTES = 8 * (WIDTH + 1)
BATCH = 20_000
CAP = 2**30
TRUTH = np.linspace(-0.3, 0.3, WIDTH)


def draw(rows: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for start in range(0, rows, BATCH):
        block = rng.random((min(BATCH, rows - start), WIDTH + 1)) * 2 - 1
        block[:, -1] = (block[:, -1] + 1) / 2 < 1 / (1 + np.exp(-block[:, :-1] @ TRUTH))
        yield block


def write(path: Path, rows: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        schema = pyarrow.schema([(str(i), pyarrow.float64()) for i in range(WIDTH + 1)])
        with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for block in draw(rows):
                writer.write_table(pyarrow.table(list(block.T), schema=schema))
    else:
        with path.open("wb") as file:
            for block in draw(rows):
                block.tofile(file)


def solve(path: Path, cap: int) -> dict:
    if cap:
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    def read() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with path.open("rb") as file:
            while (block := np.fromfile(file, count=BATCH * (WIDTH + 1))).size:
                block = block.reshape(-1, WIDTH + 1)
                yield block[:, :-1], block[:, -1]

    jax.config.update("jax_enable_x64", True)
    stream = jaxroot.Stream(read)
    if path.suffix == ".parquet":
        stream = jaxroot.Stream.from_parquet(path, ([str(i) for i in range(WIDTH)], str(WIDTH)))
    fit = jaxroot.solve(jaxroot.models.logistic(), stream)
    error = float(np.abs(fit.theta - TRUTH).max())
    return {"Passes": float(fit.passes), "Largest error": error, "Peak MB": peak_megabytes()}


def measure(suffix: str, cap: int, rows: int) -> dict:
    """Another process solves, so that writing the file does not count."""
    with tempfile.TemporaryDirectory() as folder, Worker(Session()) as worker:
        write(path := Path(folder, "rows" + suffix), rows)
        return {"File MB": round(path.stat().st_size / 1e6)} | worker(solve, path, cap)


STREAMS = Table(
    __name__,
    "stream_memory",
    "A logistic regression on 31 columns, streamed from a file. The cap is `RLIMIT_DATA`.",
    size="Rows",
    quick=(30_000,),
    quick_cases=1,
)
STREAMS.add("a binary file", partial(measure, ".bin", 0), (500_000,), (5_000_000,))
STREAMS.add("Parquet", partial(measure, ".parquet", 0), (500_000,), (5_000_000,))
STREAMS.add("under a cap of 1 GiB", partial(measure, ".bin", CAP), (4 * CAP // ROW_BYTES,))
