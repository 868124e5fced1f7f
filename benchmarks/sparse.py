"""Sparse l2 logistic regression against LIBLINEAR, and wide ridge against scikit-learn."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.sparse

import jaxroot
from benchmarks import DATA, racing
from jaxroot import models


def measure(model: object, data: tuple, loss: Callable, peers: dict) -> dict:
    """Each side must reach the least objective to 1e-8. The penalty is scikit-learn's default."""
    X, y = data

    def objective(result: object) -> float:
        theta = np.asarray(getattr(result, "theta", result))
        return loss(X @ theta).mean() + theta @ theta / (2 * len(y))

    def ours(tol: float) -> jaxroot.Solution:
        return jaxroot.solve(model, data, tol=tol)

    def accurate(result: object) -> bool:
        return objective(result) <= least * (1 + 1e-8)

    first, exact = racing.once(lambda: ours(None))
    least, theirs = objective(exact), {}
    taken, fit = racing.race(ours, [0.1, *racing.OUR_TOLERANCES[4:]], accurate)
    for name, (peer, loosest) in peers.items() if racing.installed("sklearn") else ():
        tolerances, best = loosest / 10.0 ** np.arange(7), min(theirs.values(), default=np.inf)
        theirs[name] = racing.race(peer, tolerances, accurate, best)[0]
    read = racing.seconds(lambda: X @ np.ones(X.shape[1]))
    row = racing.versus(taken, theirs, first)
    return row | {"passes": float(fit.passes), "reads of X": taken / read}


def logistic(X: object, y: np.ndarray) -> dict:
    def liblinear(dual: bool, tol: float) -> np.ndarray:
        from sklearn.linear_model import LogisticRegression

        options = {"dual": dual, "tol": tol, "fit_intercept": False, "max_iter": 1000}
        return LogisticRegression(solver="liblinear", **options).fit(X, y).coef_[0]

    peers = {
        "LIBLINEAR dual": (functools.partial(liblinear, True), 0.1),
        "LIBLINEAR primal": (functools.partial(liblinear, False), 1e-4),
    }

    def loss(eta: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, np.where(y > 0, -eta, eta))

    return measure(models.logistic(1 / len(y)), (X, y), loss, peers)


def clicks(n: int, d: int, per_row: int, seed: int, even: bool) -> dict:
    name = f"{n:,}×{d:,}, {per_row} a row, {'even' if even else 'power-law'} columns"
    return {"data": name, **logistic(*racing.clicks(n, d, per_row, seed, even))}


def a9a() -> dict:
    return {"data": "a9a", **logistic(*jaxroot.read_libsvm(DATA / "libsvm" / "a9a"))}


def ridge(n: int, d: int, per_row: int) -> dict:
    X = scipy.sparse.random_array((n, d), density=per_row / d, format="csr", rng=0)
    y = np.random.default_rng(0).normal(size=n)

    def sklearn(tol: float) -> np.ndarray:
        from sklearn.linear_model import Ridge

        return Ridge(fit_intercept=False, tol=tol).fit(X, y).coef_

    model, peers = models.least_squares(l2=1 / n), {"scikit-learn": (sklearn, 1e-3)}
    row = measure(model, (X, y), lambda eta: (y - eta) ** 2 / 2, peers)
    return {"data": f"ridge, {n:,}×{d:,}, {per_row:,} a row", **row}


def run(quick: bool) -> list[dict]:
    if quick:
        return [clicks(3000, 5000, 15, 0, False), ridge(20, 20_000, 50)]
    kinds = [(15, 0, False), (40, 1, False), (20, 2, True)]
    jobs = [(clicks, 400_000, 1_000_000, *kind) for kind in kinds]
    jobs += [(a9a,)] * (DATA / "libsvm" / "a9a").is_file()
    jobs += [(ridge, 200, 2_000_000, per_row) for per_row in (1000, 20_000)]
    return [racing.afresh(quick, *job) for job in jobs]
