"""Built-in models on dense arrays, against scikit-learn, glum and NumPy."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg

import jaxroot
from benchmarks import racing
from jaxroot import models

SHAPES = [(1_000_000, 28), (800_000, 37), (80_000, 400), (100_000, 320)]
SOFTMAX_SHAPES = [(200_000, 28)]
MODELS = {
    "logistic": models.logistic(),
    "poisson": models.poisson(),
    "softmax": models.softmax(10),
    "least squares": models.least_squares(),
}


def peers(kind: str, X: np.ndarray, y: np.ndarray) -> dict[str, Callable]:
    """Functions from a tolerance to θ."""
    if kind == "least squares":
        return {"NumPy": lambda _: scipy.linalg.cho_solve(scipy.linalg.cho_factor(X.T @ X), y @ X)}
    found = {}
    if racing.installed("sklearn"):
        from sklearn.linear_model import LogisticRegression, PoissonRegressor

        def sklearn(solver: str, tol: float) -> np.ndarray:
            options = {"solver": solver, "fit_intercept": False, "tol": tol, "max_iter": 100}
            if kind == "poisson":
                return PoissonRegressor(alpha=0, **options).fit(X, y).coef_
            weights = LogisticRegression(C=np.inf, **options).fit(X, y).coef_
            return weights[0] if kind == "logistic" else (weights[1:] - weights[0]).T

        found = {name: functools.partial(sklearn, name) for name in ("newton-cholesky", "lbfgs")}
    if racing.installed("glum") and kind != "softmax":
        from glum import GeneralizedLinearRegressor as GLM

        options = {"family": "binomial" if kind == "logistic" else kind, "fit_intercept": False}
        found["glum"] = lambda tol: GLM(alpha=0, gradient_tol=tol, **options).fit(X, y).coef_
    return found


def measure(kind: str, n: int, d: int, seed: int) -> dict:
    X, y = racing.regression(kind, n, d, seed)

    def ours(tol: float) -> jaxroot.Solution:
        return jaxroot.solve(MODELS[kind], (X, y), tol=tol)

    first, exact = racing.once(lambda: ours(None))
    accurate = racing.within(np.asarray(exact.theta), X)
    taken, fit = racing.race(ours, racing.OUR_TOLERANCES, accurate)
    theirs = racing.race_all(peers(kind, X, y), racing.PEER_TOLERANCES, accurate)
    read = racing.seconds(lambda: X @ np.ones(d))
    return {
        "model": kind,
        "shape": f"{n:,}×{d}",
        **racing.versus(taken, theirs, first),
        "default tol s": racing.seconds(lambda: ours(None)),
        "passes": float(fit.passes),
        "reads of X": taken / read,
    }


def run(quick: bool) -> list[dict]:
    if quick:
        return [measure(kind, 2000, 8, 0) for kind in MODELS]
    return [
        racing.afresh(quick, measure, kind, n, d, seed)
        for kind in MODELS
        for seed, (n, d) in enumerate(SOFTMAX_SHAPES if kind == "softmax" else SHAPES)
    ]
