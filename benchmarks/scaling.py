"""Time and peak memory as the rows grow tenfold, and on a million sparse parameters.

Each case runs in a process of its own, since a process's peak memory never falls.
"""

import concurrent.futures
import multiprocessing

import jax

import jaxroot
from benchmarks import racing
from benchmarks.memory import peak_megabytes


def measure(kind: str, n: int, d: int) -> dict:
    jax.config.update("jax_enable_x64", True)
    X, y = racing.clicks(n, d) if kind == "sparse" else racing.regression("logistic", n, d)
    stored = X.data.nbytes + X.indices.nbytes if kind == "sparse" else X.nbytes
    model = jaxroot.models.logistic(1 / n if kind == "sparse" else 0.0)
    fit = jaxroot.solve(model, (X, y))
    return {
        "data": f"{kind} {n:,}×{d:,}",
        "seconds": racing.seconds(lambda: jaxroot.solve(model, (X, y)), repeats=2),
        "passes": float(fit.passes),
        "X MB": round(stored / 1e6),
        "peak MB of the process": peak_megabytes(),
    }


def run(quick: bool) -> list[dict]:
    cases = [("dense", 1_000_000, 28), ("dense", 10_000_000, 28), ("sparse", 1_000_000, 1_000_000)]
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        cases = [("dense", 1000, 5)] if quick else cases
        return [pool.submit(measure, *case).result() for case in cases]
