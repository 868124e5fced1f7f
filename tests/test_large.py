"""The plans that `method=None` picks for tall and for wide problems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import scipy.special
from numpy.testing import assert_allclose
from problems import logistic_data, logistic_H, numpy_logistic

from jaxroot import SGD, Newton, Status, Weighted, iterate, models, solve

TALL = {"n": 60_000, "d": 20}
WIDE = 5000


def test_tall_data_takes_few_passes_sorted_or_not():
    X, y = logistic_data(**TALL)
    X *= np.logspace(-3, 5, 20)
    expected = numpy_logistic(X, y)
    for order in (np.arange(len(y)), np.lexsort([X[:, 1], y])):
        fit = solve(logistic_H, (X[order], y[order]), np.zeros(20))
        assert_allclose(fit.theta, expected, rtol=1e-6)
        assert fit.method == "Anderson" and fit.passes < 16


def test_what_a_subsample_misses_is_not_missed():
    X, y = logistic_data(**TALL)
    X[:, 7] = 0
    X[[11, 30_001, 50_002], 7], y[[11, 30_001, 50_002]] = 1, [1, 0, 1]
    assert_allclose(solve(logistic_H, (X, y), np.zeros(20)).theta, numpy_logistic(X, y), atol=1e-7)
    y[30_001] = 1
    fit = solve(logistic_H, (X, y), np.zeros(20), throw=False)
    assert fit.status == Status.SEPARATION and "theta[7]" in fit.message
    X[40_003, 2] = np.nan
    with pytest.raises(ValueError, match="row 40003, column 2"):
        solve(logistic_H, (X, y), np.zeros(20))


def test_too_few_rows_for_a_subsample():
    X, y = logistic_data(n=6000, d=70)
    fit = solve(logistic_H, (X, y), np.full(70, 3.0))
    assert fit.method == "Anderson"
    assert_allclose(fit.theta, numpy_logistic(X, y), atol=1e-7)
    assert solve(logistic_H, (X, 1.0 * (X[:, 3] > 0)), fit, throw=False).status == Status.SEPARATION
    X[:, 5] = X[:, 6] - X[:, 7]
    assert solve(logistic_H, (X, y), fit, throw=False).status == Status.SINGULAR


@pytest.mark.long_except("5")
@pytest.mark.parametrize("rare", [0, 5, 150])
def test_many_rows_and_columns_with_a_rare_dummy(rare):
    # Large enough for a float32 pilot, a first look at a quarter of it, and a thread for each core.
    X, y = logistic_data(n=132_000, d=64)
    if rare:
        rows = np.random.default_rng(rare).choice(len(y), rare, replace=False)
        X[:, 7] = 0
        X[rows, 7], y[rows] = 1, np.arange(rare) % 2
    fit = solve(logistic_H, (X, y), np.zeros(64))
    assert_allclose(fit.theta, numpy_logistic(X, y), atol=1e-7)
    assert fit.passes < (40 if rare else 16)


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((3000, WIDE), density=0.003, rng=rng, format="csr")
    X = X @ scipy.sparse.diags_array(10 ** rng.uniform(-1, 1, WIDE))
    return X.tocsr(), (rng.random(3000) < scipy.special.expit(X @ rng.normal(size=WIDE))) * 1.0


@pytest.mark.parametrize(
    "H", [models.logistic(1e-3), lambda row, theta: logistic_H(row, theta) - 1e-3 * theta]
)
def test_wide_logistic(wide, H):
    X, y = wide
    fit = solve(H, wide, np.zeros(WIDE))
    theta = np.asarray(fit.theta)
    assert_allclose(X.T @ (y - scipy.special.expit(X @ theta)) / 3000, 1e-3 * theta, atol=1e-9)
    assert fit.method == "LBFGS" and fit.passes < 100


@pytest.mark.long
def test_wide_without_symmetry_and_its_derivative(wide):
    X, y = wide

    def root(y):
        def H(row, theta):
            x, y = row
            return x * (y - x @ theta) - 0.01 * theta + 0.003 * jnp.roll(theta, 1)

        return solve(H, (X, y), np.zeros(WIDE)).theta

    shift = scipy.sparse.eye_array(WIDE, k=-1) + scipy.sparse.eye_array(WIDE, k=WIDE - 1)
    matrix = X.T @ X / 3000 + 0.01 * scipy.sparse.eye_array(WIDE) - 0.003 * shift
    expected = scipy.sparse.linalg.gmres(matrix, X.T @ y / 3000, rtol=1e-13)[0]
    theta, tangent = jax.jvp(root, (y,), (y,))
    assert_allclose(theta, expected, atol=1e-8)
    assert_allclose(tangent, expected, atol=1e-8)  # θ is linear in y


@pytest.mark.long
def test_wide_refusals(wide):
    fit = solve(models.least_squares(), wide, throw=False, max_steps=5)
    assert fit.status == Status.MAX_STEPS and fit.steps == 5
    X, y = wide  # 300 rows cannot determine 5,000 parameters
    assert solve(models.least_squares(), (X[:300], y[:300]), throw=False).status == Status.SINGULAR
    with pytest.raises(ValueError, match=r"0\.20 GB.*LBFGS"):
        solve(models.logistic(1e-3), wide, method=Newton())


def test_the_default_method_goes_by_cost():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((8000, 2000), density=4e-3, rng=0, format="csr")
    y = rng.normal(size=8000)
    fit = solve(models.least_squares(), (X, y))
    assert fit.method == "LBFGS"
    expected = scipy.sparse.linalg.lsqr(X, y, atol=1e-14, btol=1e-14)[0]
    np.testing.assert_allclose(fit.theta, expected, atol=1e-6)


def test_softmax_with_many_classes():
    X, y = np.random.default_rng(0).normal(size=(900, 5)), np.arange(900) % 300
    theta = np.asarray(solve(models.softmax(300, l2=0.01, reference=False), (X, y)).theta)
    errors = np.eye(300)[y] - scipy.special.softmax(X @ theta, axis=1)
    np.testing.assert_allclose(X.T @ errors / 900, 0.01 * theta, atol=1e-9)


@pytest.mark.parametrize("rows", [60, 1500])
def test_ridge_on_few_rows_and_many_empty_columns(rows):
    X = scipy.sparse.random_array((rows, 100_000), density=2e-4, rng=0, format="csr")
    X, rng = scipy.sparse.vstack([X[:-2], X[:1], 0 * X[:1]], "csr"), np.random.default_rng(0)
    y, weights = rng.normal(size=rows), rng.integers(3, size=rows)
    fit = solve(models.least_squares(1e-3, intercept=True), Weighted((X, y), frequency=weights))
    errors = weights * (y - fit.theta[0] - X @ np.asarray(fit.theta[1:])) / weights.sum()
    assert_allclose(
        [errors.sum(), *(X.T @ errors)], [0, *(1e-3 * np.asarray(fit.theta[1:]))], atol=1e-9
    )
    assert fit.passes == 1 or rows > 1024


@pytest.mark.long
def test_empty_columns_do_not_change_a_recursion():
    X = scipy.sparse.random_array((300, 20_000), density=5e-4, rng=0, format="csr")
    data, model = (X, np.arange(300) % 3), models.softmax(3, l2=0.01, intercept=True)
    start = np.zeros((20_001, 2))
    start[::1000] = 1
    fit = solve(model, data, start, SGD(0.1, epochs=1), tol=1e-3)
    assert_allclose(
        fit.theta, iterate(model, data, start, SGD(0.1), 300, every=300).theta[0], atol=1e-12
    )


def test_a_path_that_cannot_be_held_is_refused():
    with pytest.raises(ValueError, match="Raise `every`"):
        iterate(lambda t: -t, None, np.ones(10**6), SGD(0.1), 10**9)
