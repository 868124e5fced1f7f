"""Built-in models on dense arrays, against scikit-learn, glum and NumPy."""

from functools import partial

import numpy as np

import jaxroot
from benchmarks.problems import reads, regression, within
from benchmarks.racing import OUR_TOLERANCES, PEER_TOLERANCES, REPEATED, Peer, Race, repeated
from benchmarks.tables import Table
from jaxroot import models

DENSE = Table(
    __name__,
    "dense",
    f"""{REPEATED} Each side gets the loosest tolerance that gives θ to 1e-6 of its largest entry,
    with the columns standardised.""",
    repeated,
)
MODELS = {
    "logistic": models.logistic(),
    "Poisson": models.poisson(),
    "softmax": models.softmax(10),
    "least squares": models.least_squares(),
}


def by_sklearn(kind: str, solver: str, linear_model, X, y, tol):
    options = {"solver": solver, "fit_intercept": False, "tol": tol, "max_iter": 100}
    if kind == "Poisson":
        return linear_model.PoissonRegressor(alpha=0, **options).fit(X, y).coef_
    weights = linear_model.LogisticRegression(C=np.inf, **options).fit(X, y).coef_
    return weights[0] if kind == "logistic" else (weights[1:] - weights[0]).T


def by_glum(kind: str, glum, X, y, tol):
    options = {"family": "binomial" if kind == "logistic" else "poisson", "fit_intercept": False}
    return glum.GeneralizedLinearRegressor(alpha=0, gradient_tol=tol, **options).fit(X, y).coef_


def by_numpy(linalg, X, y):
    return linalg.cho_solve(linalg.cho_factor(X.T @ X), y @ X)


def peers(kind: str) -> list[Peer]:
    if kind == "least squares":
        return [Peer("NumPy, XᵀX", "scipy.linalg", by_numpy)]
    newton, lbfgs = (
        Peer(f"`{name}`", "sklearn.linear_model", partial(by_sklearn, kind, name), PEER_TOLERANCES)
        for name in ("newton-cholesky", "lbfgs")
    )
    glum = Peer("glum", "glum", partial(by_glum, kind), PEER_TOLERANCES)
    return [newton, lbfgs] if kind == "softmax" else [newton, glum, lbfgs]


def built_in(kind: str, n: int, d: int) -> Race:
    def ours(*data, tol=None):
        return jaxroot.solve(MODELS[kind], data, tol=tol)

    X, y = regression(kind, n, d)
    return Race((X, y), ours, peers(kind), within(1e-6, X), OUR_TOLERANCES, reads(X))


TALL, WIDE = (800_000, 37), (80_000, 400)
DENSE.add("logistic", partial(built_in, "logistic"), TALL, (1_000_000, 28), WIDE)
DENSE.add("Poisson", partial(built_in, "Poisson"), TALL, WIDE)
DENSE.add("softmax, 10 classes", partial(built_in, "softmax"), (50_000, 28))
DENSE.add("least squares", partial(built_in, "least squares"), TALL, WIDE)
