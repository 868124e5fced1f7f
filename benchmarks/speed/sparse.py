"""Sparse l2 logistic regression against LIBLINEAR, and wide ridge against scikit-learn."""

from functools import partial

import numpy as np
import scipy.sparse

import jaxroot
from benchmarks.problems import as_low, clicks, logistic_loss, public_file, reads
from benchmarks.racing import OUR_TOLERANCES, REPEATED, Peer, Race, repeated
from benchmarks.tables import Table
from jaxroot import models

SPARSE = Table(
    __name__,
    "sparse",
    f"""{REPEATED} Each side gets the loosest tolerance that gives the objective to 1e-8. The
    penalty is scikit-learn's default.""",
    repeated,
    quick=(1000, 3000),
)
TOLERANCES = [0.1, *OUR_TOLERANCES[4:]]


def by_liblinear(dual: bool, linear_model, X, y, tol):
    options = {"dual": dual, "tol": tol, "fit_intercept": False, "max_iter": 1000}
    return linear_model.LogisticRegression(solver="liblinear", **options).fit(X, y).coef_[0]


def by_ridge(linear_model, X, y, tol):
    return linear_model.Ridge(fit_intercept=False, tol=tol).fit(X, y).coef_


def peer(name: str, fit, loosest: float) -> Peer:
    return Peer(name, "sklearn.linear_model", fit, [loosest / 10**k for k in range(7)])


def penalised(model, X, y, objective, peers: list[Peer]) -> Race:
    def ours(*data, tol=None):
        return jaxroot.solve(model(l2=1 / len(y)), data, tol=tol)

    return Race((X, y), ours, peers, as_low(objective, 1e-8), TOLERANCES, reads(X))


def logistic(X, y) -> Race:
    dual = peer("LIBLINEAR, dual", partial(by_liblinear, True), 0.1)
    primal = peer("LIBLINEAR, primal", partial(by_liblinear, False), 1e-4)
    objective = partial(logistic_loss, X, y, l2=1 / len(y))
    return penalised(models.logistic, X, y, objective, [dual, primal])


def ridge(n: int, d: int) -> Race:
    def objective(theta):
        return np.sum((y - X @ theta) ** 2) + theta @ theta

    X = scipy.sparse.random_array((n, d), density=1000 / d, format="csr", rng=0)
    y = np.random.default_rng(0).normal(size=n)
    return penalised(models.least_squares, X, y, objective, [peer("scikit-learn", by_ridge, 1e-3)])


WIDE = 200_000, 500_000
SPARSE.add("logistic, power-law columns, 15 a row", lambda n, d: logistic(*clicks(n, d)), WIDE)
SPARSE.add(
    "logistic, even columns, 20 a row", lambda n, d: logistic(*clicks(n, d, 20, 2, True)), WIDE
)
SPARSE.add(
    "logistic, a9a",
    lambda n, d: logistic(*(part[:n] for part in jaxroot.read_libsvm(public_file("libsvm/a9a")))),
    (32_561, 123),
    quick=(1000, 123),
)
SPARSE.add("ridge, 1,000 a row", ridge, (200, 2_000_000), quick=(20, 20_000))
