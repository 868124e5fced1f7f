"""The lasso, its path and its cross-validation, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import (
    ElasticNet,
    ElasticNetCV,
    LogisticRegression,
    QuantileRegressor,
    enet_path,
)

import jaxroot
from jaxroot import Weighted, lasso_path, models, solve

RNG, N, D = np.random.default_rng(0), 200, 12
X = RNG.normal(size=(N, D)) + RNG.normal(size=(N, 1))
Y = 1 + X[:, :3] @ [1, -1, 0.5] + RNG.normal(size=N)
LABELS = 1.0 * (Y > 1)
SPARSE = scipy.sparse.random_array((N, 5000), density=0.005, format="csr", rng=RNG)
PLAIN = models.least_squares(intercept=True)


def net(l1, l2=0.0):
    return ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-13, max_iter=10**6)


def assert_same(theta, peer, atol=1e-7):
    expected = np.r_[peer.intercept_, peer.coef_]
    np.testing.assert_allclose(theta, expected, atol=atol)
    np.testing.assert_array_equal(theta == 0, expected == 0)


def assert_optimal(theta, design, score, l1, l2=0.0):
    slope, beta = (design.T @ score / len(score) - l2 * theta[1:]) / l1, theta[1:]
    assert abs(score.sum(axis=0)).max() < 1e-6 * abs(score).sum()
    assert np.where(beta == 0, abs(slope) - 1, abs(slope - np.sign(beta))).max() < 1e-4


@pytest.mark.parametrize("l2", [0, 0.01])
@pytest.mark.parametrize(
    "design, l1",
    [
        (X, 0.1),
        (scipy.sparse.csr_array(X), 0.1),
        (SPARSE, 0.008),
        (SPARSE[:, :600].toarray(), 0.003),
    ],
    ids=["dense", "sparse", "wide sparse", "wide dense"],
)
def test_elastic_net_with_weights_and_an_offset(design, l1, l2):
    weights, offset = np.arange(N) % 4, np.sin(np.arange(N))
    data = Weighted((design, Y, offset), sampling=weights)
    fit = solve(models.least_squares(l2, True, l1=l1), data)
    dense = design.toarray() if scipy.sparse.issparse(design) else design
    assert_same(fit.theta, net(l1, l2).fit(dense, Y - offset, sample_weight=weights), 1e-6)
    assert 1 < np.count_nonzero(fit.theta) < fit.theta.size


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_logistic():
    penalty = {} if LogisticRegression().get_params().get("penalty") != "l2" else {"penalty": "l1"}
    peer = LogisticRegression(
        C=1 / (0.03 * N), l1_ratio=1, solver="saga", tol=1e-12, max_iter=10**5, **penalty
    ).fit(X, LABELS)
    peer.coef_ = peer.coef_[0]
    assert_same(solve(models.logistic(intercept=True, l1=0.03), (X, LABELS)).theta, peer)


@pytest.mark.parametrize("seed", range(5))
def test_optimal_in_any_units_and_with_repeated_columns(seed):
    rng = np.random.default_rng(seed)
    design = (X[:, rng.integers(D, size=D)] + 30) * 10.0 ** rng.integers(-1, 2, D)
    rows, l1 = rng.choice([9, N]), 10 ** rng.uniform(-3, -1)
    design, y = design[:rows], LABELS[:rows]
    theta = np.asarray(solve(models.logistic(intercept=True, l1=l1), (design, y)).theta)
    assert_optimal(theta, design, y - expit(theta[0] + design @ theta[1:]), l1)


def test_softmax_leaves_every_intercept_free():
    model, y = models.softmax(3, intercept=True, l1=0.05), np.digitize(Y, [0, 2])
    fit = solve(model, (X, y))
    assert_optimal(fit.theta, X, (np.eye(3)[y] - model.predict_proba(fit, X))[:, 1:], 0.05)
    assert (fit.theta == 0).any()


def test_many_rows_reuse_one_jacobian():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(25_000, 100))
    y = 1.0 * (design[:, :20].sum(axis=1) / 4 > rng.logistic(size=25_000))
    theta = np.asarray(solve(models.logistic(intercept=True, l1=0.003), (design, y)).theta)
    assert_optimal(theta, design, y - expit(theta[0] + design @ theta[1:]), 0.003)


def test_a_stream_gives_the_same_fit():
    stream = jaxroot.Stream(lambda: ((X[i : i + 64], Y[i : i + 64]) for i in range(0, N, 64)))
    assert_same(solve(models.least_squares(0, True, l1=0.1), stream).theta, net(0.1).fit(X, Y))
    with pytest.raises(ValueError, match="`folds` needs the data in memory"):
        lasso_path(PLAIN, stream, folds=3)


def test_float32(float32):
    for design, l1 in [(X, 0.1), (SPARSE, 0.008)]:
        data = design.astype(np.float32), np.float32(Y)
        fit = solve(models.least_squares(0, True, l1=l1), data, tol=1e-5)
        assert fit.theta.dtype == np.float32
        assert_same(fit.theta, net(l1).fit(scipy.sparse.csr_array(design).toarray(), Y), 1e-3)


@pytest.mark.long
def test_a_year_among_very_many_columns_in_float32(float32):
    wave = np.arange(N) % 10
    y, model = np.float32(Y + 0.3 * wave), models.least_squares(0, True, l1=0.008)
    near, far = (
        scipy.sparse.hstack([wave[:, None] + first, SPARSE], "csr", np.float32)
        for first in (0, 2010)
    )
    expected = net(0.008).fit(near.toarray().astype(float), y).coef_
    stream = jaxroot.Stream(lambda: ((far[i : i + 64], y[i : i + 64]) for i in range(0, N, 64)))
    np.testing.assert_allclose(solve(model, stream).theta[1:], expected, atol=5e-3)
    # A bound on the intercept rules out centring. The year's standard error is 0.04.
    bounded = solve(model, (far, y), bounds=(-1e5, None))
    assert bounded.theta[1] == pytest.approx(expected[0], abs=2e-3)


def test_quantile():
    peer = QuantileRegressor(quantile=0.3, alpha=0.05).fit(X, Y)
    assert_same(solve(models.quantile(0.3, intercept=True, l1=0.05), (X, Y)).theta, peer, 1e-5)
    path = lasso_path(models.quantile(0.3, intercept=True), (X, Y), [0.2, 0.05])
    assert_same(path[1], peer, 1e-5)


@pytest.mark.parametrize("rows", [N, 10])
def test_an_elastic_net_on_a_likelihood(rows):
    design, y, l1, l2 = X[:rows] + np.eye(D)[0] * 100, np.maximum(Y[:rows], 0), 0.1, 2.0
    model = models.tobit(0, intercept=True, l1=l1, l2=l2)
    fit = solve(model, (design, y))
    theta, scale = np.asarray(fit.theta["coef"]), float(fit.theta["scale"])
    z = (y - theta[0] - design @ theta[1:]) / scale
    pull = np.where(y > 0, z, -norm.pdf(z) / norm.cdf(z))
    assert_optimal(theta, design, pull / scale, l1, l2)
    assert np.mean(pull * z - (y > 0)) == pytest.approx(0, abs=1e-7) and (theta == 0).any()
    logs = np.where(y > 0, norm.logpdf(z) - np.log(scale), norm.logcdf(z))
    assert model.loglik(fit, (design, y)) == pytest.approx(logs.sum())


def test_a_path_from_a_formula():
    frame = pd.DataFrame(X, columns=list("abcdefghijkl"))
    frame = frame.assign(y=np.where(np.arange(N) == 7, np.nan, Y), fold=np.arange(N) % 4)
    options = {"formula": "y ~ " + "+".join("abcdefghijkl"), "folds": "fold"}
    path, kept = lasso_path(models.least_squares(), frame, 3, **options), np.arange(N) != 7
    expected = lasso_path(PLAIN, (X[kept], Y[kept]), 3, folds=frame.fold[kept])
    np.testing.assert_allclose(path.thetas.toarray(), expected.thetas.toarray(), atol=1e-9)
    np.testing.assert_allclose(path.loss, expected.loss)
    assert path.names[:2] == ("Intercept", "a") and "1 row dropped" in repr(path)


@pytest.mark.parametrize("design", [X, SPARSE], ids=["dense", "sparse"])
def test_the_path_starts_where_the_first_column_enters(design):
    path = lasso_path(models.least_squares(), (design, Y), 8, ratio=0.2, tol=1e-8)
    dense = scipy.sparse.csr_array(design).toarray()
    alphas = abs(dense.T @ Y).max() / N * np.geomspace(1, 0.2, 8)
    coefs = enet_path(dense, Y, l1_ratio=1, alphas=alphas, tol=1e-13, max_iter=10**6)[1]
    np.testing.assert_allclose(path.l1, alphas)
    np.testing.assert_allclose(path.thetas.toarray(), coefs.T, atol=1e-6)
    assert path.kept[0] == 0 and path.kept[-1] == np.count_nonzero(path[-1]) > 0


def test_cross_validation():
    folds, l1s = np.arange(N) % 4, np.geomspace(1, 0.003, 12)
    path = lasso_path(PLAIN, (X, Y), l1s, folds=folds, tol=1e-8)
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(4)]
    peer = ElasticNetCV(l1_ratio=1, alphas=l1s, cv=splits, tol=1e-13, max_iter=10**6).fit(X, Y)
    np.testing.assert_allclose(2 * path.loss, peer.mse_path_.mean(axis=1), rtol=1e-7)
    np.testing.assert_allclose(2 * path.stderr, peer.mse_path_.std(axis=1, ddof=1) / 2, rtol=1e-5)
    assert_same(path[path.best], peer)
    assert path.simplest < path.best


def test_held_out_loss_has_no_ridge_and_ignores_rows_of_weight_zero():
    model, counts, folds = models.least_squares(0.5, True), np.arange(N) % 3, np.arange(N) % 2
    path = lasso_path(model, Weighted((X, Y), frequency=counts), [0.1], folds=folds, tol=1e-8)
    errors = np.empty(N)
    for own in (folds == 0, folds == 1):
        peer = net(0.1, 0.5).fit(X[~own], Y[~own], sample_weight=counts[~own])
        errors[own] = Y[own] - peer.predict(X[own])
    assert path.loss[0] == pytest.approx(np.average(errors**2 / 2, weights=counts))
    weighted = lasso_path(model, Weighted((X, Y), sampling=counts > 0), 3, folds=3)
    dropped = lasso_path(model, (X[counts > 0], Y[counts > 0]), 3, folds=3)
    np.testing.assert_allclose(weighted.loss, dropped.loss)


@pytest.mark.parametrize("errors", [jaxroot.sandwich, jaxroot.influence, jaxroot.bootstrap])
def test_no_errors_for_what_a_penalty_chose(errors):
    model = models.least_squares(intercept=True, l1=1e-4)
    fit = solve(model, (X, Y))
    for H, theta in [(model, fit.theta), (PLAIN, fit)]:
        with pytest.raises(ValueError, match=r"`l1` penalty chose .* on the other part"):
            errors(H, (X, Y), theta)


LASSO = models.least_squares(l1=0.1)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: models.logistic(l1=-1), "`l1` must be finite and not negative"),
        (lambda: solve(LASSO, (X, Y), method=jaxroot.SGD()), "`l1` .* leave `method` out"),
        (lambda: solve(jaxroot.stack(fit=LASSO), (X, Y)), "`solve` by itself"),
        (lambda: solve(jaxroot.stack(fit=models.tobit(0, l1=1)), (X, Y)), "`solve` by itself"),
        (lambda: solve(LASSO, (SPARSE, np.where(np.arange(N) == 7, np.nan, Y))), "nan in row 7"),
        (lambda: lasso_path(PLAIN, (X, Y * np.nan)), "nan in row 0.* fit with no slopes"),
        (lambda: lasso_path(LASSO, (X, Y)), "leave the model's `l1` out"),
        (lambda: lasso_path(PLAIN, (X, Y), [0.1, 0]), "positive and finite"),
        (lambda: lasso_path(PLAIN, (X, Y), folds=[0, 1]), "there are 200 rows"),
        (lambda: lasso_path(PLAIN, (X, Y), 2).best, "pass `folds=5`"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("columns", [2, 40])
def test_a_lasso_far_from_its_start_is_judged_by_the_noise_at_its_optimum(columns, float32):
    rng = np.random.default_rng(columns)
    X = rng.normal(size=(150_000, columns)).astype(np.float32)
    y = (X[:, 0] / 5 + X[:, 1] / 2 + rng.normal(size=len(X))).astype(np.float32)
    model = models.least_squares(intercept=True, l1=0.01)
    near, far = (jaxroot.solve(model, (X, y + level)).theta for level in (0, 1e4))
    np.testing.assert_allclose(far[1:], near[1:], atol=0.1 / len(X) ** 0.5)
