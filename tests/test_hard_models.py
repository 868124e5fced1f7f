"""Ordinary data that is hard on a model: the answer, or the true cause."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from sklearn.linear_model import QuantileRegressor

import jaxroot
from jaxroot import Grouped, SolveError, Status, Weighted, models, solve


def instrumented(Z):
    """x and y for instruments that are centred, and the estimate by NumPy."""
    rng = np.random.default_rng(1)
    hidden, Z = rng.normal(size=len(Z)), sm.add_constant(Z / Z.std(0))
    x = Z.sum(1) + hidden + rng.normal(size=len(Z))
    y = 2 * x + hidden + Z[:, -1]
    return x, y, np.linalg.lstsq(Z @ np.linalg.lstsq(Z, sm.add_constant(x))[0], y)[0]


@pytest.mark.long
def test_an_instrument_far_from_zero_is_kept():
    Z = np.random.default_rng(0).integers(-30, 30, (300, 2)).astype(float)
    x, y, expected = instrumented(Z)
    Z[:, 1] += 1.7e9
    model = models.two_stage_least_squares(intercept=True)
    for given in (Z, np.column_stack([Z, Z @ [0.3, 0.7], np.full(300, 0.1), 0 * x])):
        assert_allclose(solve(model, (x, y, given)).theta, expected, rtol=1e-7)
    own_ones = sm.add_constant(x), y, sm.add_constant(Z)
    assert_allclose(solve(models.two_stage_least_squares(), own_ones).theta, expected, rtol=1e-7)

    # One plain step from zero shows the traced first stage, without compiling a whole solve.
    centred, step = sm.add_constant(Z - Z[0]), jaxroot.FixedPoint(1.0)
    x_hat = centred @ np.linalg.lstsq(centred, sm.add_constant(x))[0]
    traced = jax.jit(lambda Z: jaxroot.iterate(model, (x, y, Z), None, step, 1).theta[0])
    assert_allclose(traced(Z), x_hat.T @ y / 300, rtol=1e-7)


def test_years_as_instruments_in_float32(float32):
    year = np.random.default_rng(0).integers(1990, 2021, 300).astype(np.float32)
    x, y, expected = instrumented(np.column_stack([year - 2005, (year - 2005) ** 2]).astype(float))
    x, y, model = np.float32(x), np.float32(y), models.two_stage_least_squares(intercept=True)
    for Z in ([year, year**2], [year, year**2, 2 * year]):
        assert_allclose(solve(model, (x, y, np.column_stack(Z))).theta, expected, atol=1e-3)
    with pytest.raises(ValueError, match="Centre the columns of Z"):
        solve(model, (x, y, np.column_stack([year, np.float32(1.7e9) + 50 * (x - x.mean())])))


def negative_binomial(y, theta):
    size, mean = jnp.exp(-theta["dispersion"]), jnp.exp(theta["mean"])
    powers = size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))
    return gammaln(size) - gammaln(y + size) - powers


def negative_binomial_score(y, theta):
    return jax.grad(lambda theta: -negative_binomial(y, theta))(theta)


@pytest.mark.long
@pytest.mark.parametrize("H", [jaxroot.from_loss(negative_binomial), negative_binomial_score])
def test_a_dispersion_that_fades_into_rounding_is_no_root(H):
    start = {"dispersion": 0.0, "mean": 0.0}
    for seed in (0, 1, 2, 5, 23):
        y = np.random.default_rng(seed).binomial(6, 0.5, 200).astype(float)
        fit = solve(H, y, start, throw=False)
        assert fit.status == Status.SEPARATION and "infinity in dispersion." in fit.message, seed
    y = np.random.default_rng(0).negative_binomial(5, 0.6, 200).astype(float)
    peer = sm.NegativeBinomial(y, np.ones(200)).fit(disp=False, gtol=1e-7)
    assert_allclose(np.exp(solve(H, y, start).theta["dispersion"]), peer.params[1], rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["negative binomial", "tweedie", "poisson GEE", "binomial GEE"])
def test_a_group_of_zeros_is_soon_found_to_be_separated(kind, dtype):
    """A GEE's working correlation often leaves such data a root, which means nothing."""
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = np.column_stack([rng.normal(size=200), np.arange(200) % 7 == 0]).astype(dtype)
        y = rng.poisson(np.exp(X[:, 0] / 2) * rng.gamma(1, size=200)) * (1 - X[:, 1])
        data = X, (y > 0 if kind == "binomial GEE" else y).astype(dtype)
        if kind.endswith("GEE"):
            model, data = models.gee(kind[:-4], intercept=True), Grouped(data, np.arange(200) // 5)
        elif kind == "tweedie":
            model = models.glm("tweedie", power=1.5, intercept=True)
        else:
            model = models.negative_binomial(intercept=True)
        fit = solve(model, data, throw=False)
        assert "runs to infinity in x[1]." in fit.message and fit.passes < 50


def test_predictions_check_the_index():
    X = pd.DataFrame({"x": [1.0, 2.0, 3.0]})
    offset = pd.Series([10.0, 20.0, 30.0])
    assert_allclose(models.least_squares().predict([2.0], X, offset), [12, 24, 36])
    with pytest.raises(ValueError, match="different indexes"):
        models.least_squares().predict([2.0], X, offset[::-1])


def counts():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 200)
    return x, rng.poisson(np.exp(1 + x / 2)).astype(float)


@pytest.mark.long
def test_an_offset_that_overflows_at_zero():
    x, y = counts()
    X, offsets = sm.add_constant(x), np.array([0.0, 700, 1000, -1000])
    expected = sm.Poisson(y, X).fit(disp=False, tol=1e-12).params - np.outer(offsets, [1, 0])

    def fit(offset):
        return solve(models.poisson(), (X, y, offset * np.ones(200))).theta

    assert_allclose([fit(offset) for offset in offsets], expected, atol=1e-8)
    assert_allclose(jax.vmap(fit)(offsets), expected, atol=1e-8)


def test_a_cubic_in_years():
    x, y = counts()
    year = np.round(2005 + 15 * x)
    X, centred = (np.vander(t, 4) for t in (year, (year - 2005) / 15))
    peer = sm.GLM(y, centred, sm.families.Poisson()).fit(tol=1e-12)
    fit = solve(models.poisson(), (X, y))
    assert_allclose(models.poisson().predict(fit, X), peer.fittedvalues, rtol=1e-7)


@pytest.mark.long
def test_huber_with_a_tiny_scale_is_the_median_regression():
    rng = np.random.default_rng(0)
    X = sm.add_constant(rng.normal(size=(501, 10)))
    y = 50 * X.sum(1) + 100 * rng.normal(size=501)
    peer = QuantileRegressor(alpha=0, fit_intercept=False).fit(X, y)
    assert_allclose(solve(models.huber(scale=1e-4), (X, y)).theta, peer.coef_, atol=2e-3)


@pytest.mark.long
def test_a_scale_of_zero_is_named():
    x = np.arange(20.0)
    y = 1 + 2 * x + 30 * np.isin(x, [3, 11])
    exact = {"coef": np.array([1.0, 2.0]), "scale": 0.0}
    fit = solve(models.tukey(intercept=True), (x, y), exact, throw=False)
    assert not fit.ok and "scale is 0: 90% of the rows" in fit.message
    assert_allclose(fit.theta["coef"], [1, 2])


@pytest.mark.parametrize("make", [models.ipw, models.aipw])
def test_covariates_that_decide_the_treatment(make):
    for seed in range(2):
        W = np.random.default_rng(seed).normal(size=(200, 2))
        with pytest.raises(SolveError, match=r"in propensity\..*separation"):
            solve(make(), (W, 1.0 * (W @ [1, seed] > 0), W[:, 1]))


def test_a_class_with_no_weight_is_named():
    x, y = counts()
    y = np.array(["a", "b", "c"])[y.astype(int) % 3]
    data = Weighted((x, y), sampling=1.0 * (y != "b"))
    with pytest.raises((SolveError, ValueError), match="class 'b'"):
        solve(models.softmax(["a", "b", "c"], l2=0.1, intercept=True), data)


@pytest.mark.parametrize("make", [models.ipw, models.g_formula, models.aipw])
def test_treatment_effects_can_be_pickled(make):
    # With one binary covariate, each estimator is the mean of the differences within its levels.
    x, y = counts()
    w, a = 1.0 * (x > 0), 1.0 * (np.arange(200) % 3 == 0)
    means = pd.Series(y).groupby([w, a]).mean().unstack()
    expected = np.mean((means[1.0] - means[0.0])[w])
    model = pickle.loads(pickle.dumps(make()))
    assert_allclose(solve(model, (w, a, y)).theta["ate"], expected, rtol=1e-7)


def test_a_categorical_on_its_own_can_be_y_but_not_x():
    x, y = counts()
    levels = pd.Series(y % 3, dtype="category")
    assert_allclose(*(solve(models.softmax(3), (x, v)).theta for v in (levels, y % 3)))
    with pytest.raises(TypeError, match="X is categorical"):
        solve(models.least_squares(), (levels, x))


def test_large_residuals_cost_no_digits():
    # Sixth differences are orthogonal to every quintic, so each coefficient is exactly 1.
    X = np.vander(np.arange(21.0), 6)
    noise = np.diff(np.eye(21), 6) @ np.random.default_rng(0).integers(-(10**6), 10**6, 15)
    assert_allclose(solve(models.least_squares(), (X, X.sum(1) + noise)).theta, 1, rtol=1e-8)


def test_a_slight_ridge_on_every_dummy_of_some_factors_in_float32(float32):
    rng, l2 = np.random.default_rng(0), 1e-6
    X = np.hstack([np.eye(5, dtype="f4")[rng.integers(5, size=4000)] for _ in range(8)])
    y = rng.logistic(size=4000) < X @ rng.normal(size=40) / 2
    design, exact, penalty = sm.add_constant(X.astype(float)), np.zeros(41), l2 * np.sign(range(41))
    for _ in range(20):
        p = 1 / (1 + np.exp(-design @ exact))
        slope = design.T * (p * (1 - p)) @ design / 4000 + np.diag(penalty)
        exact += np.linalg.solve(slope, (y - p) @ design / 4000 - penalty * exact)
    fit = solve(models.logistic(l2=l2, intercept=True), (scipy.sparse.csr_array(X), y))
    assert_allclose(design @ fit.theta, design @ exact, atol=1e-4)
    assert_allclose(fit.theta, exact, atol=0.01)
