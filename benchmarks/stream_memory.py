"""Peak memory of a streamed logistic regression as its file grows, and under a hard cap.

Each solve runs in a fresh process. The cap is `RLIMIT_DATA`, so this needs Linux.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.memory import peak_megabytes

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
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    import jax

    import jaxroot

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
    return {
        "status": str(fit.status),
        "passes": float(fit.passes),
        "largest error": float(np.abs(fit.theta - TRUTH).max()),
        "peak MB": peak_megabytes(),
    }


def measure(suffix: str, rows: int, cap: int = 0) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "rows" + suffix), rows)
        command = [sys.executable, "-m", "benchmarks.stream_memory", str(path), str(cap)]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        size = round(path.stat().st_size / 1e6)
    return {"format": suffix, "rows": rows, "file MB": size, "cap MB": cap // 10**6 or None} | found


def run(quick: bool) -> list[dict]:
    if quick:
        return [measure(".bin", rows) for rows in (100_000, 1_000_000)]
    sizes = (500_000, 5_000_000)
    growing = [measure(suffix, rows) for suffix in (".bin", ".parquet") for rows in sizes]
    return [*growing, measure(".bin", 4 * CAP // ROW_BYTES, CAP)]


if __name__ == "__main__":
    print(json.dumps(solve(Path(sys.argv[1]), int(sys.argv[2]))))
