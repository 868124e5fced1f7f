"""Peak memory over many solves in one process, each of which needs a program of its own."""

import concurrent.futures
import multiprocessing

import jax
import numpy as np

import jaxroot
from benchmarks.memory import peak_megabytes


def megabytes_after(solves: int) -> list[float]:
    """The peak halfway and at the end, with a new n and a new closed-over number in each solve."""
    jax.config.update("jax_enable_x64", True)
    x, peaks = np.random.default_rng(0).normal(size=solves + 10), []
    for k in range(solves):
        jaxroot.solve(lambda x, theta, k=k: x + k / 7 - theta, x[: k + 10], 0.0)
        peaks += [peak_megabytes()] * (k + 1 in (solves // 2, solves))
    return peaks


def run(quick: bool) -> list[dict]:
    solves = 4 if quick else 400
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        halfway, end = pool.submit(megabytes_after, solves).result()
    return [{"solves": solves, "peak MB halfway": halfway, "peak MB at the end": end}]
