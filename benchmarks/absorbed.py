"""Ten slopes and two absorbed effects, with errors clustered by the larger, against pyfixest.

Each fit is the first in a fresh process, and starts from the same DataFrame. Importing the package
and making the frame are outside the clock. Peak memory is the whole process's, frame included.
"""

import concurrent.futures
import multiprocessing
import time

import numpy as np

from benchmarks.memory import peak_megabytes

COLUMNS = [f"x{i}" for i in range(10)]
# With "random" links every level is near every other. With "few", 2% of the rows join a worker to
# another firm, one of the next 20, which is what slows alternating projections.
JOBS = [("random", 5_000_000), ("few", 500_000)]


def panel(kind: str, links: str, n: int):
    import pandas as pd

    rng = np.random.default_rng(0)
    worker = rng.integers(n // 10, size=n)
    if links == "random":
        firm = rng.integers(1000, size=n)
    else:
        firm = (worker // 10 + (rng.random(n) < 0.02) * rng.integers(1, 21, size=n)) % (n // 100)
    effect = rng.normal(size=n // 10)[worker] + rng.normal(size=firm.max() + 1)[firm]
    X = rng.standard_normal((len(COLUMNS), n))
    X += 0.3 * effect
    eta = np.linspace(-0.2, 0.2, len(COLUMNS)) @ X + effect / 2
    y = 1.0 * rng.poisson(np.exp(eta)) if kind == "poisson" else eta + rng.normal(size=n)
    return pd.DataFrame(X.T, columns=COLUMNS, copy=False).assign(y=y, worker=worker, firm=firm)


def ours(kind: str):
    import jax

    import jaxroot

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    model = getattr(jaxroot.models, kind)()

    def fit(frame):
        data = jaxroot.Absorbed((frame[COLUMNS], frame["y"]), frame[["worker", "firm"]])
        root = jaxroot.solve(model, data)
        found = jaxroot.sandwich(model, data, root, clusters=frame["worker"], correction="HC1")
        return np.array([found.theta, found.stderr])

    return fit


def peer(kind: str):
    import pyfixest

    function = pyfixest.fepois if kind == "poisson" else pyfixest.feols
    formula = f"y ~ {' + '.join(COLUMNS)} | worker + firm"

    def fit(frame):
        found = function(formula, frame, vcov={"CRV1": "worker"}, lean=True, copy_data=False)
        return np.array([found.coef(), found.se()])

    return fit


def first_call(side, kind: str, links: str, n: int) -> tuple[dict, np.ndarray]:
    fit, frame = side(kind), panel(kind, links, n)
    began = time.perf_counter()
    found = fit(frame)
    return {"s": time.perf_counter() - began, "peak MB": peak_megabytes()}, found


def run(quick: bool) -> list[dict]:
    spawn, rows = multiprocessing.get_context("spawn"), []
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for links, n in [("random", 20_000)] if quick else JOBS:
            for kind in ("least_squares", "poisson"):
                (theirs, expected), (mine, found) = (
                    pool.submit(first_call, side, kind, links, n).result() for side in (peer, ours)
                )
                slopes, errors = np.abs((found - expected) / expected[1]).max(axis=1)
                rows.append(
                    {"model": kind, "links": links, "rows": n, **mine}
                    | {f"pyfixest {name}": value for name, value in theirs.items()}
                    | {"speedup": theirs["s"] / mine["s"]}
                    | {"gap in slopes, in errors": slopes, "relative gap in errors": errors}
                )
    return rows
