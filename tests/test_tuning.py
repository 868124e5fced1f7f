"""Tuning a penalty through the root, and a penalty for each column."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose
from problems import numpy_logistic

import jaxroot
from jaxroot import models, solve

rng = np.random.default_rng(0)
DENSE = rng.normal(size=(300, 6)) * (rng.random((300, 6)) < 0.5)
SPARSE = scipy.sparse.csr_array(DENSE)
Y = (rng.random(300) < scipy.special.expit(DENSE @ rng.normal(size=6))).astype(float)
L2 = np.array([0.0, 0.3, 0.01, 2.0, 0.1, 0.05])


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def reference(l2, rows=slice(None)):
    return numpy_logistic(with_ones(DENSE[rows]), Y[rows], np.append(0, l2 * np.ones(6)))


def test_predictions_from_sparse_rows_can_be_mapped_and_differentiated():
    model, thetas = models.softmax(3, intercept=True), rng.normal(size=(4, 7, 2))
    etas = jax.vmap(lambda theta: model.linear_predictor(theta, SPARSE))(thetas)
    assert_allclose(etas, with_ones(DENSE) @ thetas, atol=1e-12)
    flags = scipy.sparse.coo_matrix(DENSE > 0)
    slope = jax.jit(jax.grad(lambda theta: models.poisson().predict(theta, flags).sum()))(L2)
    assert_allclose(slope, np.exp((DENSE > 0) @ L2) @ (DENSE > 0))
    labels = jax.vmap(lambda theta: models.logistic().predict(theta, SPARSE))(thetas[:, 1:, 0])
    assert_allclose(labels, thetas[:, 1:, 0] @ DENSE.T > 0)


def test_the_gradient_of_a_validation_loss_matches_differences():
    def loss(eta):
        return jnp.mean(jax.nn.softplus(eta) - Y[200:] * eta)

    def validation(l2):
        model = models.logistic(l2, intercept=True)
        return loss(model.linear_predictor(solve(model, (SPARSE[:200], Y[:200])), SPARSE[200:]))

    def by_hand(l2):
        return loss(with_ones(DENSE[200:]) @ reference(l2, slice(200)))

    l2 = L2 + 0.01
    differences = [(by_hand(l2 + h) - by_hand(l2 - h)) / 2e-6 for h in 1e-6 * np.eye(6)]
    assert_allclose(jax.grad(validation)(l2), differences, rtol=1e-5)


def test_large_members_of_a_batch_are_solved_in_turn_and_fail_alone(caplog):
    X = scipy.sparse.random_array((2500, 100), density=0.05, format="csr", rng=rng)
    y = (rng.random(2500) < 0.4).astype(float)
    l2s = np.array([[1e-3, -1.0], [1e-2, 1e-1]])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fits = jax.vmap(jax.vmap(lambda l2: solve(models.logistic(l2), (X, y))))(l2s)
    assert "_find" not in caplog.text
    assert_allclose(fits.ok, l2s > 0)
    for l2, theta in zip(l2s[l2s > 0], fits.theta[l2s > 0], strict=True):
        assert_allclose(theta, numpy_logistic(X.toarray(), y, l2), atol=1e-7)


@pytest.mark.parametrize("X", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_a_penalty_for_each_column(X):
    assert_allclose(solve(models.logistic(list(L2), True), (X, Y)).theta, reference(L2), atol=1e-8)
    expected = np.linalg.solve(DENSE.T @ DENSE + 300 * np.diag(L2), DENSE.T @ Y)
    assert_allclose(solve(models.least_squares(L2), (X, Y)).theta, expected)


def test_a_penalty_for_each_column_in_float32(float32):
    data = DENSE.astype(np.float32), Y.astype(np.float32)
    assert_allclose(solve(models.logistic(L2, True), data).theta, reference(L2), atol=1e-4)


def test_a_penalty_for_each_of_many_columns():
    X = scipy.sparse.random_array((40, 9000), density=0.002, format="csr", rng=rng)
    y, l2 = rng.normal(size=40), rng.uniform(0.01, 1, 9000)
    scaled = X.toarray() / l2
    expected = scaled.T @ np.linalg.solve(X @ scaled.T + 40 * np.eye(40), y)
    assert_allclose(solve(models.least_squares(l2), (X, y)).theta, expected, atol=1e-7)


def test_each_class_takes_its_columns_penalty():
    y, l2 = rng.integers(0, 6, 300), L2 + 0.01  # θ is square, so the wrong axis would fit too
    theta = solve(models.softmax(6, l2, reference=False), (DENSE, y)).theta
    errors = np.eye(6)[y] - scipy.special.softmax(DENSE @ theta, axis=1)
    assert_allclose(DENSE.T @ errors / 300, l2[:, None] * theta, atol=1e-9)


@pytest.mark.parametrize("columns", [6, 400])
def test_a_penalty_for_each_column_beside_l1(columns):
    X, l2 = rng.normal(size=(300, columns)), np.resize(L2, columns)
    y = X[:, :4].sum(axis=1) + rng.normal(size=300)
    theta = np.asarray(solve(models.least_squares(l2, True, l1=0.2), (X, y)).theta)
    pull, used = X.T @ (y - with_ones(X) @ theta) / 300 - l2 * theta[1:], theta[1:] != 0
    assert 0 < used.sum() < columns and np.all(np.abs(pull[~used]) <= 0.2)
    assert_allclose(pull[used], 0.2 * np.sign(theta[1:][used]), atol=1e-7)


def test_a_penalty_for_each_column_of_a_formula():
    frame = pd.DataFrame(DENSE, columns=list("abcdef")).assign(y=Y)
    fit = jaxroot.estimate(
        models.logistic(L2), frame, formula="y ~ a + b + c + d + e + f", correction="HC0"
    )
    X, theta, ridge = with_ones(DENSE), reference(L2), np.append(0, L2)
    p = scipy.special.expit(X @ theta)
    H = X * (Y - p)[:, None] - ridge * theta
    bread = np.linalg.inv((X.T * p * (1 - p)) @ X + 300 * np.diag(ridge))
    assert_allclose(fit.cov, bread @ H.T @ H @ bread, rtol=1e-6)
    assert fit.loglik is None


@pytest.mark.parametrize(
    ("l2", "message"),
    [
        (np.ones(7), "7 entries, but X has 6 columns.*intercept takes none"),
        ([1.0], "1 entries, but X has 6"),
        ([1, 1, -2, 1, 1, 1], "entry 2 is -2"),
        ([1, np.nan, 1, 1, 1, 1], "entry 1 is nan"),
        (np.ones((6, 2)), "one for each column"),
        ("auto", "one number"),
        (pd.Series(L2), "by position"),
    ],
)
def test_a_bad_penalty_is_refused(l2, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(models.logistic(l2, intercept=True), (DENSE, Y))
