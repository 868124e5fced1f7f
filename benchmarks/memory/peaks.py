"""Peak memory on many rows, on many parameters, and over many solves."""

from functools import partial

import jax
import numpy as np
import scipy.sparse

import jaxroot
from benchmarks.problems import clicks, regression
from benchmarks.speed import large
from benchmarks.tables import Table
from benchmarks.workers import peak_megabytes
from jaxroot import models

PEAKS = Table(
    __name__,
    "peak_memory",
    "The peak of a whole process that runs one case, with JAX and the making of the data.",
)


def dense(n: int, d: int) -> dict:
    X, y = regression("logistic", n, d)
    jaxroot.solve(models.logistic(), (X, y))
    return {"X MB": round(X.nbytes / 1e6), "Peak MB": peak_megabytes()}


def sparse(n: int, d: int) -> dict:
    X, y = clicks(n, d)
    jaxroot.solve(models.logistic(1 / n), (X, y))
    return {"X MB": round((X.data.nbytes + X.indices.nbytes) / 1e6), "Peak MB": peak_megabytes()}


def absorbed(kind: str, n: int, d: int) -> dict:
    race = large.absorbed(kind, False, n, d)
    race.ours(*race.data)
    return {"X MB": round(8 * n * d / 1e6), "Peak MB": peak_megabytes()}


def replicated(n: int, replicates: int) -> dict:
    """Here X is the whole table: four covariates, an outcome, the weights and their replicates."""
    import pandas as pd

    rng, names = np.random.default_rng(0), [f"r{k}" for k in range(replicates)]
    columns = dict(zip("abcdy", rng.normal(size=(5, n)), strict=True), w=rng.uniform(1, 3, n))
    columns |= {name: columns["w"] * (0.5 + rng.integers(2, size=n)) for name in names}
    table = pd.DataFrame(columns, copy=False)
    survey = jaxroot.Survey(table, weights="w", replicates=names, scale=4 / replicates)
    jaxroot.estimate(models.least_squares(), survey, formula="y ~ a + b + c + d")
    return {"X MB": round(table.memory_usage().sum() / 1e6), "Peak MB": peak_megabytes()}


def many_solves(solves: int) -> dict:
    """Each has a new n, and closes over a new number."""
    x = np.random.default_rng(0).normal(size=solves + 10)
    for k in range(solves):
        jaxroot.solve(lambda x, theta, k=k: x + k / 7 - theta, x[: k + 10], 0.0)
    return {"Peak MB": peak_megabytes()}


def wide_sgd(is_checked: bool, n: int, d: int) -> dict:
    """Binary columns with power-law frequencies, 15 a row, as hashed click logs have."""
    jax.config.update("jax_enable_x64", False)
    rng, model = np.random.default_rng(0), models.logistic(l2=1e-5, intercept=True)
    columns = (d ** rng.random(15 * n) - 1).astype(np.int32)
    starts = 15 * np.arange(n + 1, dtype=np.int32)
    X = scipy.sparse.csr_array((np.ones(15 * n, "f4"), columns, starts), (n, d))
    X.sum_duplicates()
    y = (X @ rng.standard_normal(d, "f4") / 2 + rng.logistic(size=n) > 0).astype("f4")
    if is_checked:
        jaxroot.solve(model, (X, y), method=jaxroot.SGD(epochs=1))
    else:
        jaxroot.iterate(model, (X, y), None, jaxroot.SGD(0.02), n, every=n)
    return {"Peak MB": peak_megabytes()}


WIDE, PANEL = (1_000_000, 30_000_000), (5_000_000, 10)
PEAKS.add("logistic", dense, (1_000_000, 28), (10_000_000, 28))
PEAKS.add("sparse logistic", sparse, (1_000_000, 1_000_000), quick=(1000, 3000))
PEAKS.add("workers and firms, least squares", partial(absorbed, "least_squares"), PANEL)
PEAKS.add("workers and firms, Poisson", partial(absorbed, "poisson"), PANEL)
PEAKS.add("a survey's table, with replicate weights", replicated, (1_000_000, 80), quick=(500, 4))
PEAKS.add("solves that each need a program of their own", many_solves, (200,), (400,), quick=(2,))
PEAKS.add("an epoch of sparse SGD in float32", partial(wide_sgd, False), WIDE, quick=(1000, 3000))
PEAKS.add("the same by `solve`", partial(wide_sgd, True), WIDE, quick=(1000, 3000))
