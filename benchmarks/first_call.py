"""What a person waits for: a first fit in a fresh process, and then one on a tenth fewer rows.

Every side has its default settings, and its imports outside the clock. There is no disk cache.
"""

import concurrent.futures
import multiprocessing
import time
import warnings

import jax
import numpy as np
import scipy.linalg  # noqa: F401 (every peer imports it too)

import jaxroot
from benchmarks import racing
from benchmarks.by_hand import logistic_H, with_errors
from jaxroot import models

JOBS = [
    ("own H with errors", 3000, 12),
    ("own H with errors", 70_000, 25),
    ("own H with errors", 900_000, 33),
    ("logistic", 900_000, 33),
    ("logistic", 90_000, 400),
    ("median with errors", 40_000, 12),
    ("sparse logistic", 300_000, 800_000),
    ("SGD", 300_000, 20),
    ("bootstrap", 2000, 8),
]


def ours(job: str):
    def bootstrap(X, y):
        return jaxroot.bootstrap(
            models.logistic(), (X, y), jaxroot.solve(models.logistic(), (X, y))
        )

    return {
        "own H with errors": lambda X, y: with_errors(logistic_H, (X, y), np.zeros(X.shape[1])),
        "logistic": lambda X, y: jaxroot.solve(models.logistic(), (X, y)),
        "median with errors": lambda X, y: with_errors(models.quantile(), (X, y), None),
        "sparse logistic": lambda X, y: jaxroot.solve(models.logistic(1 / len(y)), (X, y)),
        "SGD": lambda X, y: jaxroot.solve(models.logistic(), (X, y), method=jaxroot.SGD()),
        "bootstrap": bootstrap,
    }[job]


def peer(job: str):
    import statsmodels.api as sm
    from sklearn.linear_model import LogisticRegression, SGDClassifier

    def bootstrap(X, y):
        start, rng = sm.Logit(y, X).fit(disp=0).params, np.random.default_rng(0)
        for rows in rng.integers(len(y), size=(1000, len(y))):
            sm.Logit(y[rows], X[rows]).fit(start, disp=0)

    plain = {"fit_intercept": False}
    return {
        "own H with errors": lambda X, y: sm.Logit(y, X).fit(disp=0, cov_type="HC0").bse,
        "logistic": LogisticRegression(C=np.inf, solver="newton-cholesky", **plain).fit,
        "median with errors": lambda X, y: sm.QuantReg(y, X).fit().bse,
        "sparse logistic": LogisticRegression(solver="liblinear", dual=True, **plain).fit,
        "SGD": SGDClassifier("log_loss", **plain).fit,
        "bootstrap": bootstrap,
    }[job]


def two_calls(side, job: str, n: int, d: int) -> list[float]:
    jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")
    jax.config.update("jax_enable_compilation_cache", False)
    kind = "least squares" if "median" in job else "logistic"
    X, y = racing.clicks(n, d) if "sparse" in job else racing.regression(kind, n, d)
    fit, times = side(job), []
    for data in [(X, y), (X[: n * 9 // 10], y[: n * 9 // 10])][: 1 if side is peer else 2]:
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            jax.block_until_ready(fit(*data))
        times.append(time.perf_counter() - began)
    return times


def run(quick: bool) -> list[dict]:
    spawn, rows = multiprocessing.get_context("spawn"), []
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:

        def best(side, *job, tries=1 if quick else 2):
            return np.min([pool.submit(two_calls, side, *job).result() for _ in range(tries)], 0)

        for job, n, d in JOBS[:1] if quick else JOBS:
            (first, second), (theirs,) = best(ours, job, n, d), best(peer, job, n, d, tries=1)
            row = {"job": job, "shape": f"{n:,}×{d:,}", "first s": first, "other rows s": second}
            rows.append(row | {"peer s": theirs})
        for n in [] if quick else 10 ** np.arange(2, 8):
            first, second = best(ours, "own H with errors", n, 10, tries=1)
            rows.append({"growth": f"{n:,}×10", "first s": first, "other rows s": second})
    return rows
