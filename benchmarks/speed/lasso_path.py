"""A path of lasso penalties for logistic regression, against skglm and glum."""

from functools import partial

import numpy as np
import scipy.sparse
from scipy.special import expit

import jaxroot
from benchmarks.problems import as_low, logistic_loss
from benchmarks.racing import FIRST_CALLS, Peer, Race, first_calls
from benchmarks.tables import Table

LASSO = Table(
    __name__,
    "lasso_path",
    f"""Logistic regression along 50 penalties. {FIRST_CALLS} skglm compiles with Numba. Sparse rows
    have 50 entries. glum forms a dense d×d Hessian, so it is raced only on dense columns.""",
    first_calls,
    quick=(300, 200),
)
SMALLEST = {"dense": 1e-3, "text": 1e-2, "uniform": 1e-1}  # of the least l1 that keeps no column
SLACK = 1e-2  # a peer may miss the optimality conditions by this share of the smallest penalty


def draw(kind: str, n: int, d: int) -> tuple:
    """Correlated columns; or sparse ones, with Zipf's frequencies or equal ones."""
    rng = np.random.default_rng(0)
    if kind == "dense":
        X = rng.standard_normal((n, d))
        X += rng.standard_normal((n, 1)) / 2
    else:
        spots = rng.random(50 * n)
        columns = (d**spots - 1 if kind == "text" else d * spots).astype(np.int32)
        rows = np.arange(n, dtype=np.int32).repeat(50)
        X = scipy.sparse.csr_matrix((rng.standard_normal(50 * n), (rows, columns)), (n, d))
    beta, used = np.zeros(d), min(1000, d) if kind == "text" else d // 10
    beta[:used] = rng.standard_normal(used) * (0.3 if kind == "dense" else 1)
    return X, 1.0 * (rng.random(n) < expit(X @ beta))


# Each gives the last fit of the path, with its intercept first.


def ours(X, y, l1s):
    path = jaxroot.lasso_path(jaxroot.models.logistic(intercept=True), (X, y), l1s)
    return scipy.sparse.csr_array(path.thetas)[[-1]].toarray()[0]


def by_skglm(skglm, X, y, l1s):
    X = X.tocsc() if scipy.sparse.issparse(X) else np.asfortranarray(X)
    solver, w = skglm.solvers.ProxNewton(tol=SLACK * l1s[-1]), np.zeros(X.shape[1] + 1)
    for l1 in l1s:
        problem = skglm.datafits.Logistic(), skglm.penalties.L1(l1)
        w = solver.solve(X, 2 * y - 1, *problem, w.copy(), X @ w[:-1] + w[-1])[0]
    return np.roll(w, 1)


def by_glum(glum, X, y, l1s):
    options = {"l1_ratio": 1, "alpha_search": True, "gradient_tol": SLACK * l1s[-1]}
    model = glum.GeneralizedLinearRegressor(family="binomial", alpha=list(l1s), **options).fit(X, y)
    return np.append(model.intercept_path_[-1], model.coef_path_[-1])


def path(kind: str, n: int, d: int) -> Race:
    def objective(theta):
        eta = theta[0] + X @ theta[1:]
        return logistic_loss(eta[:, None], y, 1) + l1s[-1] * np.abs(theta[1:]).sum()

    X, y = draw(kind, n, d)
    l1s = np.abs(X.T @ (y - y.mean())).max() / n * np.geomspace(1, SMALLEST[kind], 50)
    peers = [Peer("skglm", "skglm", by_skglm), *[Peer("glum", "glum", by_glum)] * (kind == "dense")]
    return Race((X, y, l1s), ours, peers, as_low(objective, 1e-4))


LASSO.add("dense", partial(path, "dense"), (20_000, 300), quick=(1000, 10))
LASSO.add(
    "sparse, Zipf's frequencies", partial(path, "text"), (20_000, 1_000_000), quick=(1000, 50)
)
LASSO.add("sparse, equal frequencies", partial(path, "uniform"), (5000, 250_000), quick=(1000, 50))
