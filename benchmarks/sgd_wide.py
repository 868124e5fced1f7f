"""SGD with 30 million parameters: the time of an update, and the peak memory."""

import json
import subprocess
import sys
import time
import warnings

import numpy as np
import scipy.sparse

import jaxroot
from benchmarks.memory import peak_megabytes

NONZEROS = 15


def generate(rows: int, features: int) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Binary columns with power-law frequencies, as hashed click logs have."""
    rng = np.random.default_rng(0)
    columns = (features ** rng.random(rows * NONZEROS) - 1).astype(np.int32)
    starts = np.arange(rows + 1, dtype=np.int32) * NONZEROS
    X = scipy.sparse.csr_array((np.ones(len(columns), "f4"), columns, starts), (rows, features))
    X.sum_duplicates()
    margin = X @ rng.standard_normal(features, "f4") / 2
    return X, (margin + rng.logistic(size=rows) > 0).astype("f4")


def measure(rows: int, features: int) -> dict:
    X, y = generate(rows, features)
    model = jaxroot.models.logistic(l2=1e-5, intercept=True)

    def seconds(epochs: int) -> float:
        began, steps = time.perf_counter(), epochs * rows
        jaxroot.iterate(model, (X, y), None, jaxroot.SGD(0.02), steps, every=steps)
        return time.perf_counter() - began

    seconds(1)
    # The difference leaves out the work of O(d) that each call does once.
    update = (seconds(2) - seconds(1)) / rows
    iterate_peak = peak_megabytes()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the status is in the result
        fit = jaxroot.solve(model, (X, y), method=jaxroot.SGD(epochs=1))
    return {
        "rows": rows,
        "features": features,
        "microseconds an update": round(1e6 * update, 2),
        "peak MB, iterate": iterate_peak,
        "peak MB, solve": peak_megabytes(),
        "status": str(fit.status),
        "residual": round(float(fit.residual), 3),
        "training accuracy": round(float(np.mean(np.asarray(model.predict(fit, X)) == y)), 3),
    }


def run(quick: bool) -> list[dict]:
    """Each size runs in float32 in a process of its own, so that the peak is its own."""
    sizes = [(20_000, 100_000)] if quick else [(1_000_000, 100_000), (1_000_000, 30_000_000)]
    commands = [[sys.executable, "-m", "benchmarks.sgd_wide", *map(str, size)] for size in sizes]
    return [json.loads(subprocess.check_output(command)) for command in commands]


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
