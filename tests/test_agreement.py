"""One problem, held in every way: each method and each covariance gives the same answer."""

import functools
import itertools

import jax
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import jaxroot
from jaxroot import Stream, models
from jaxroot.data import slab

N = 403
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3)) * (rng.random((N, 3)) < 0.7)
y = X @ [1.0, -2.0, 0.5] + rng.normal(size=N) * (1 + X[:, 0] ** 2)
CLUSTERS = rng.integers(60, size=N)
OLS = sm.OLS(y, X)
EXACT = OLS.fit(cov_type="HC0")
MODEL = models.least_squares()
MESH = jax.make_mesh((2, 2), ("a", "b"))


def streamed(X):
    ends = list(itertools.pairwise([0, 7, 7, 300, N]))
    return Stream(lambda: ((X[start:stop], y[start:stop]) for start, stop in ends))


S = scipy.sparse.csr_array(X)
WAYS = {
    "dense": ((X, y), None),
    "sparse": ((S, y), None),
    "streamed": (streamed(X), None),
    "sharded": ((X, y), MESH),
    "sparse, streamed and sharded": (streamed(S), MESH),
}
METHODS = {
    "Newton": jaxroot.Newton(),
    "NormalEquations": jaxroot.NormalEquations(),
    "Anderson": jaxroot.Anderson(),
    "LBFGS": jaxroot.LBFGS(),
    "FixedPoint": jaxroot.FixedPoint(1.0),
}
STOCHASTIC = {
    "SGD": jaxroot.SGD(),
    "EpochGD": jaxroot.EpochGD(0.5, lambda theta: theta.clip(-5, 5), batch_size=8),
    "OnePass": jaxroot.OnePass(),
}
every_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(slab, "CPU_SLAB", 2**10)


def standard_errors_off(theta):
    return np.max(np.abs(theta - EXACT.params) / EXACT.bse)


@every_way
@pytest.mark.parametrize("method", METHODS)
def test_root(way, method):
    data, mesh = WAYS[way]
    assert (
        standard_errors_off(jaxroot.solve(MODEL, data, None, METHODS[method], mesh=mesh).theta)
        < 1e-7
    )


@pytest.mark.parametrize("way", ["sparse", "streamed", "sharded"])
@pytest.mark.parametrize("method", STOCHASTIC)
def test_root_of_a_stochastic_method(way, method):
    data, mesh = WAYS[way]
    fit = jaxroot.solve(MODEL, data, None, STOCHASTIC[method], mesh=mesh)
    # The residual is a root mean square over the three parameters, and is at most 1.
    assert fit.ok and standard_errors_off(fit.theta) < 3**0.5


@pytest.mark.parametrize("way", ["dense", "sparse", "streamed"])
def test_sgd_in_order_takes_the_same_path(way):
    theta, expected = np.zeros(3), []
    for rows in np.arange(120 * 5).reshape(120, 5) % N:
        expected.append(theta := theta + 0.05 * (y[rows] - X[rows] @ theta) @ X[rows] / 5)
    method = jaxroot.SGD(0.05, batch_size=5, order="cycle")
    path = jaxroot.iterate(MODEL, WAYS[way][0], None, method, 120)
    np.testing.assert_allclose(path.theta, expected, atol=1e-12)


@every_way
def test_covariance(way):
    data, mesh = WAYS[way]
    found = jaxroot.sandwich(MODEL, data, EXACT.params, mesh=mesh)
    np.testing.assert_allclose(found.cov, EXACT.cov_params(), rtol=1e-9)
    found = jaxroot.sandwich(
        MODEL, data, EXACT.params, clusters=CLUSTERS, correction="HC1", mesh=mesh
    )
    expected = OLS.fit(cov_type="cluster", cov_kwds={"groups": CLUSTERS})
    np.testing.assert_allclose(found.cov, expected.cov_params(), rtol=1e-9)
    found = jaxroot.sandwich(MODEL, data, EXACT.params, lags=3, mesh=mesh)
    expected = OLS.fit(cov_type="HAC", cov_kwds={"maxlags": 3})
    np.testing.assert_allclose(found.cov, expected.cov_params(), rtol=1e-9)


@every_way
def test_stability(way):
    data, mesh = WAYS[way]
    found = jaxroot.stability(MODEL, data, EXACT.params, mesh=mesh)
    np.testing.assert_allclose(found.jacobian, -X.T @ X / N, rtol=1e-10)
    assert found.max_step == pytest.approx(2 / np.linalg.eigvalsh(X.T @ X / N)[-1])


def test_hand_written_product_never_makes_sparse_rows_dense():
    # Dense, these rows would take 80 GB.
    n = d = 100_000
    matrix = scipy.sparse.diags_array(np.linspace(1, 2, d), format="csr")
    target = rng.normal(size=n)

    def H(row, theta):
        x, y = row
        return (y - x @ theta) * x - theta / n

    scale = matrix.diagonal()
    fit = jaxroot.solve(H, (matrix, target), np.zeros(d))
    np.testing.assert_allclose(fit.theta, scale * target / (scale**2 + 1), atol=1e-6)


def objective(probabilities, labels, slopes, l2):
    return log_loss(labels, probabilities) + l2 / 2 * np.sum(np.square(slopes))


@functools.cache
def peer(path):
    X, y = jaxroot.read_libsvm(path)
    fit = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    return X, y, fit, objective(fit.predict_proba(X), y, fit.coef_, 1 / len(y))


def test_softmax_on_vehicle_matches_scikit_learn(shared):
    X, y, theirs, best = peer(shared / "libsvm" / "vehicle.scale")
    model = models.softmax([1, 2, 3, 4], l2=1 / len(y), intercept=True, reference=False)
    fit = jaxroot.solve(model, (X, y))
    assert abs(objective(model.predict_proba(fit, X), y, fit.theta[1:], model.l2) - best) < 1e-8
    np.testing.assert_array_equal(model.predict(fit, X), theirs.predict(X))


@pytest.mark.parametrize("stream", [False, True])
def test_logistic_on_a9a_matches_scikit_learn(shared, monkeypatch, stream):
    monkeypatch.setattr(slab, "CPU_SLAB", 2**18)
    X, y, theirs, best = peer(path := shared / "libsvm" / "a9a")
    model = models.logistic(l2=1 / len(y), intercept=True, classes=(-1, 1))
    fit = jaxroot.solve(model, Stream.from_libsvm(path) if stream else (X, y))
    assert abs(objective(model.predict_proba(fit, X), y, fit.theta[1:], model.l2) - best) < 1e-8
    X, y = jaxroot.read_libsvm(shared / "libsvm" / "a9a.t", n_features=X.shape[1])
    assert np.mean(model.predict(fit, X) == y) == theirs.score(X, y) > 0.84
