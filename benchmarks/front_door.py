"""From a DataFrame to a printed table with clustered errors, against statsmodels' formulas.

Each fit is the first in a fresh process. Importing the package and making the frame are outside the
clock, though loading formulaic is inside it. Peak memory is the whole process's, frame included.
"""

import concurrent.futures
import multiprocessing
import time

import numpy as np

from benchmarks.memory import peak_megabytes

# Each has 40 columns: the model, and the numeric columns beside the factors.
JOBS = [("logistic", 20), ("logistic", 39), ("least squares", 20)]


def survey(n: int, numbers: int):
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((numbers, n)).T, copy=False).add_prefix("x")
    terms, eta = list(frame), frame.to_numpy() @ rng.standard_normal(numbers) / numbers**0.5
    if numbers < 39:
        frame["region"] = np.array([f"r{i:02}" for i in range(37 - numbers)], object)[
            rng.integers(37 - numbers, size=n)
        ]
        frame["sex"] = np.array(["f", "m"], object)[rng.integers(2, size=n)]
        terms += ["region", "sex", "x0:sex", "I(x1 ** 2)"]
    frame["firm"] = rng.integers(2000, size=n)
    frame["y"] = 1.0 * (rng.logistic(size=n) < eta)
    return frame, "y ~ " + " + ".join(terms)


def ours(kind: str):
    import jax

    import jaxroot

    jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")
    jax.config.update("jax_enable_compilation_cache", False)
    model = jaxroot.models.logistic() if kind == "logistic" else jaxroot.models.least_squares()

    def fit(frame, formula):
        found = jaxroot.estimate(model, frame, formula=formula, clusters="firm", correction="HC1")
        found.summary()
        return found.to_frame()["stderr"]

    return fit


def peer(kind: str):
    import statsmodels.formula.api as smf

    def fit(frame, formula):
        options = {"cov_type": "cluster", "cov_kwds": {"groups": frame["firm"]}}
        if kind == "logistic":
            found = smf.logit(formula, frame).fit(disp=0, **options)
        else:
            found = smf.ols(formula, frame).fit(**options)
        str(found.summary())
        return found.bse

    return fit


def first_call(side, kind: str, n: int, numbers: int) -> tuple[dict, np.ndarray]:
    fit, (frame, formula) = side(kind), survey(n, numbers)
    began, used = time.perf_counter(), time.process_time()
    stderr = fit(frame, formula)
    taken = {"s": time.perf_counter() - began, "CPU s": time.process_time() - used}
    assert len(stderr) == 40
    return taken | {"peak MB": peak_megabytes()}, stderr.sort_index().to_numpy()


def run(quick: bool) -> list[dict]:
    spawn, rows, n = multiprocessing.get_context("spawn"), [], 5000 if quick else 1_000_000
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for kind, numbers in JOBS[:1] if quick else JOBS:
            (mine, stderr), (theirs, expected) = (
                pool.submit(first_call, side, kind, n, numbers).result() for side in (ours, peer)
            )
            np.testing.assert_allclose(stderr, expected, 1e-5)
            rows.append(
                {"model": kind, "rows": n, "numeric columns": numbers, **mine}
                | {f"statsmodels {name}": value for name, value in theirs.items()}
                | {"speedup": theirs["s"] / mine["s"]}
            )
    return rows
