"""Cox regression and GEE with robust errors, against statsmodels and lifelines.

Each fit is the first in a fresh process, with imports and the making of data outside the clock.
lifelines is timed without robust errors, whose cost grows with the square of the rows.
"""

import concurrent.futures
import importlib.util
import multiprocessing
import time

import numpy as np
import scipy.sparse  # noqa: F401 (every peer imports it too)


def survival_times(n: int, d: int = 20):
    """Whole days within a year, with a third of them censored."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    death = rng.exponential(150, n) / np.exp(X @ rng.standard_normal(d) / (2 * d**0.5))
    last_seen = np.minimum(rng.exponential(400, n), 365)
    return X, np.ceil(np.minimum(death, last_seen)), 1.0 * (death <= last_seen)


def repeated_outcomes(groups: int, d: int = 10):
    """Groups of 2 to 8 binary outcomes, which share an intercept."""
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(groups), rng.integers(2, 9, groups))
    X = np.column_stack([np.ones(len(ids)), rng.standard_normal((len(ids), d - 1))])
    eta = X @ rng.standard_normal(d) / d**0.5 + rng.standard_normal(groups)[ids]
    return X, 1.0 * (rng.logistic(size=len(ids)) < eta), ids


def ours(job: str):
    import jax

    import jaxroot

    jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")
    jax.config.update("jax_enable_compilation_cache", False)

    def fit(X, *rest):
        model, data = jaxroot.models.cox(), (X, *rest)
        if job == "GEE":
            model, data = jaxroot.models.gee("binomial"), jaxroot.Grouped((X, rest[0]), rest[1])
        found = jaxroot.sandwich(model, data, jaxroot.solve(model, data))
        np.asarray(found.stderr)
        return np.asarray(found.theta)[: X.shape[1]]

    return fit


def statsmodels(job: str):
    import statsmodels.api as sm

    def cox(X, times, event):
        return sm.PHReg(times, X, event, ties="efron").fit(groups=np.arange(len(X))).params

    def gee(X, y, ids):
        family, correlation = sm.families.Binomial(), sm.cov_struct.Exchangeable()
        return sm.GEE(y, X, ids, family=family, cov_struct=correlation).fit().params

    return gee if job == "GEE" else cox


def lifelines(job: str):
    import pandas as pd
    from lifelines import CoxPHFitter

    def fit(X, times, event):
        frame = pd.DataFrame(X).add_prefix("x").assign(time=times, event=event)
        return CoxPHFitter().fit(frame, "time", "event").params_.to_numpy()

    return fit


def first_call(side, job: str, size: int) -> tuple[float, np.ndarray]:
    fit, data = side(job), (repeated_outcomes if job == "GEE" else survival_times)(size)
    began = time.perf_counter()
    theta = fit(*data)
    return time.perf_counter() - began, theta


def run(quick: bool) -> list[dict]:
    spawn, rows = multiprocessing.get_context("spawn"), []
    cox_peers = [statsmodels] + [lifelines] * bool(importlib.util.find_spec("lifelines"))
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for job, size, peers in [("Cox", 500_000, cox_peers), ("GEE", 100_000, [statsmodels])]:
            size = size // 200 if quick else size
            mine, theta = pool.submit(first_call, ours, job, size).result()
            for peer in peers:
                theirs, expected = pool.submit(first_call, peer, job, size).result()
                np.testing.assert_allclose(theta, expected, atol=1e-3)
                row = {"job": job, "size": size, "s": mine, "peer": peer.__name__}
                rows.append(row | {"peer s": theirs, "speedup": theirs / mine})
    return rows
