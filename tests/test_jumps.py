import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxroot
from jaxroot import models
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.jumps.smoothing import differentiable
from jaxroot.equations.setup import set_up

N = 235
NORMAL = stats.norm.ppf((np.arange(4001) + 0.5) / 4001)


def regression(seed, noise="normal"):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(N), 1e4 * rng.lognormal(0, 0.4, N)])
    errors = {
        "normal": rng.normal(size=N),
        "cauchy": rng.standard_cauchy(N),
        "spreading": X[:, 1] / 1e4 * rng.normal(size=N),
    }
    return X, X @ [1e3, 1e-4] + errors[noise]


def exact_quantile(X, y, tau):
    return -optimize.linprog(-y, A_eq=X.T, b_eq=(1 - tau) * X.sum(0), bounds=(0, 1)).eqlin.marginals


def slope_of(H, theta=0.0):
    """The estimate of A for standard normal rows."""
    setup = set_up(H, NORMAL, theta)
    return (
        differentiable(setup.problem, setup.theta).measure(setup.theta, "jacobian").jacobian[0, 0]
    )


def test_engel_quantiles_match_r(shared):
    folder = shared / "reference" / "median_engel"
    frame = pd.read_csv(folder / "data.csv")
    data = np.column_stack([np.ones(N), frame["income"]]), frame["foodexp"]
    for case in json.loads((folder / "expected.json").read_text())["models"].values():
        fit = jaxroot.solve(models.quantile(case["tau"]), data)
        np.testing.assert_allclose(fit.theta, case["estimates"], rtol=1e-6)


@pytest.mark.long_except("spreading")
@pytest.mark.parametrize("noise", ["normal", "cauchy", "spreading"])
def test_quantiles_match_a_linear_programme(noise):
    for seed, tau in enumerate([0.03, 0.25, 0.5, 0.9]):
        model, data = models.quantile(tau), regression(seed, noise)
        fit = jaxroot.solve(model, data)
        error = fit.theta - exact_quantile(*data, tau)
        assert np.all(np.abs(error) < 0.002 * jaxroot.sandwich(model, data, fit).stderr)


@pytest.mark.long
def test_intervals_for_a_quantile_cover():
    model, hits = models.quantile(0.25), []
    truth = np.array([1e3, 1e-4 * (1 + stats.norm.ppf(0.25))])
    for seed in range(180):
        data = regression(seed, "spreading")
        theta = exact_quantile(*data, 0.25)
        hits.append(np.abs(theta - truth) < 1.96 * jaxroot.sandwich(model, data, theta).stderr)
    assert 0.9 < np.mean(hits) < 0.99


@pytest.mark.long
def test_rows_with_almost_no_noise_sharpen_the_intercept():
    thetas, errors = [], []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 3, 2000)
        data = np.column_stack([np.ones(2000), x]), x * rng.normal(size=2000)
        thetas.append(exact_quantile(*data, 0.5))
        errors.append(jaxroot.sandwich(models.quantile(0.5), data, thetas[-1]).stderr)
    np.testing.assert_allclose(np.median(errors, axis=0), np.std(thetas, axis=0), 0.15)


def test_standard_errors_do_not_depend_on_units():
    model, (X, y) = models.quantile(0.5), regression(0)
    small, large = (
        jaxroot.sandwich(model, (X, unit * y), jaxroot.solve(model, (X, unit * y))).stderr
        for unit in (1, 1234.5)
    )
    np.testing.assert_allclose(1234.5 * small, large, rtol=1e-5)


def test_ties_are_solved_and_warned_of():
    X, _ = regression(0)
    model, y = models.quantile(0.5), np.random.default_rng(0).poisson(3, N).astype(float)
    fit = jaxroot.solve(model, (X, y))
    np.testing.assert_allclose(X @ fit.theta, 3, rtol=1e-6)
    with pytest.warns(UserWarning, match="jitter"):
        differentiable(set_up(model, (X, y), fit).problem, fit.theta)
    np.testing.assert_allclose(jaxroot.solve(model, (X, X @ [2, 3])).theta, [2, 3], rtol=1e-6)


def test_a_start_far_from_the_scale_of_the_data():
    X, y = regression(0)
    fit = jaxroot.solve(models.quantile(0.5), (X, 1e-7 * y), np.ones(2))
    np.testing.assert_allclose(1e7 * fit.theta, exact_quantile(X, y, 0.5), rtol=1e-6)


@pytest.mark.parametrize("x", [[1, 2, 9], [0, 0, 0], [4, 4, 4], [0, 0, 5], [4e8, 5e8, 6e8]])
def test_medians_of_three(x):
    fit = jaxroot.solve(lambda x, theta: 0.5 - (x <= theta), np.array(x, float), 0.0)
    assert fit.theta == pytest.approx(np.median(x))


def test_collinear_columns_are_still_singular():
    _, y = regression(0)
    fit = jaxroot.solve(models.quantile(0.5), (np.ones((N, 2)), y), throw=False)
    assert fit.status == jaxroot.Status.SINGULAR


@pytest.mark.long
def test_quantiles_under_vmap_and_their_derivative():
    def root(tau):
        return jaxroot.solve(lambda x, theta: tau - (x <= theta), NORMAL, 5.0).theta

    taus = np.array([0.1, 0.5])
    roots, slopes = jax.vmap(jax.value_and_grad(root))(taus)
    np.testing.assert_allclose(roots, np.quantile(NORMAL, taus, method="inverted_cdf"), atol=1e-5)
    np.testing.assert_allclose(slopes, 1 / stats.norm.pdf(roots), rtol=0.03)


@pytest.mark.long
def test_a_jump_beside_a_slope_enters_the_variance():
    def H(x, theta):
        return (x - theta) + jnp.sign(x - theta)

    fit = jaxroot.solve(H, NORMAL + 7, 0.0)
    assert fit.theta == pytest.approx(7, abs=1e-6)
    variance = len(NORMAL) * jaxroot.sandwich(H, NORMAL + 7, fit).cov
    assert float(variance.item()) == pytest.approx(1.112, rel=0.01)


SPELLINGS = {
    "where": lambda x, t: jnp.where(x < t, -0.5, 0.5),
    "integers": lambda x, t: (2 * (x > t) - 1) / 2,
    "heaviside": lambda x, t: jnp.heaviside(x - t, 0.5) - 0.5,
    "cond": lambda x, t: jax.lax.cond(x < t, lambda: -0.5, lambda: 0.5),
    "select": lambda x, t: jnp.select([x < t, x >= t], [-0.5, 0.5]),
    "loss": jaxroot.from_loss(lambda x, t: jnp.maximum(x - t, t - x) / 2),
    "array": lambda x, t: jnp.mean(0.5 - (jnp.stack([x, 2 * x]) < jnp.stack([t, 2 * t]))),
}


@pytest.mark.long_except("select", "loss")
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_median_has_its_density(name):
    assert slope_of(SPELLINGS[name]) == pytest.approx(-stats.norm.pdf(0), rel=0.01)


@pytest.mark.long_except("<lambda>0")
@pytest.mark.parametrize(
    "H",
    [
        lambda x, t: jnp.where(jnp.abs(x - t) < 1.3, x - t, 1.3 * jnp.sign(x - t)),
        lambda x, t: jnp.abs(0.3 - (x < t)) * (x - t),
        lambda x, t: jnp.interp(x - t, jnp.array([-1.0, 0, 2]), jnp.array([-1.0, 0, 1])),
    ],
)
def test_continuous_pieces_keep_the_exact_jacobian(H):
    setup = set_up(H, NORMAL, 0.1)
    assert differentiable(setup.problem, setup.theta) is setup.problem


@pytest.mark.parametrize(
    "H",
    [
        lambda x, t: jnp.clip(x - t, -1, 1) + jnp.abs(t) + jax.nn.relu(x - t) + (x > 0) * t,
        lambda x, t: jax.nn.softplus(x - t) + jax.scipy.special.log_ndtr(x * t),
        jaxroot.from_loss(lambda x, t: jax.nn.softplus(x * t)),
        *[models.logistic(), models.softmax(2), models.glm("binomial", "probit")],
        models.glm("negative_binomial", alpha=1.0),
    ],
)
def test_smooth_graphs_are_not_even_probed(H):
    data, theta = ((np.ones((2, 2)), np.arange(2)), None) if hasattr(H, "l2") else (NORMAL, 0.0)
    switches = indicators_of(set_up(H, data, theta).problem.equation)
    assert not switches.steps and not switches.hidden


def test_jumps_that_cannot_be_smoothed_are_refused():
    def stairs(x, theta):
        return (x - theta) + jnp.round(x - theta)

    def inside(x, theta):
        return (x - theta) + jax.checkpoint(jnp.sign)(x - theta)

    for H in (stairs, inside):
        with pytest.raises(ValueError, match="cannot smooth"):
            jaxroot.sandwich(H, NORMAL, 0.0)
    assert np.isnan(jax.jit(lambda theta: slope_of(stairs, theta))(0.0))


def test_a_stream_gives_the_same_quantile():
    X, y = regression(1)
    stream = jaxroot.Stream(lambda: [(X[:100], y[:100]), (X[100:], y[100:])])
    fit = jaxroot.solve(models.quantile(0.3), stream)
    np.testing.assert_allclose(fit.theta, exact_quantile(X, y, 0.3), rtol=1e-6)


def test_float32(float32):
    X, y = (array.astype(np.float32) for array in regression(2))
    fit = jaxroot.solve(models.quantile(0.7), (X, y))
    error = fit.theta - exact_quantile(X.astype(float), y.astype(float), 0.7)
    assert np.all(np.abs(error) < 0.02 * jaxroot.sandwich(models.quantile(0.7), (X, y), fit).stderr)


@pytest.mark.parametrize("tau", [0, 1, 50, np.nan, [0.1, 0.9]])
def test_tau_is_checked(tau):
    with pytest.raises(ValueError, match="tau"):
        models.quantile(tau)


@pytest.mark.long_except("plain")
@pytest.mark.parametrize("case", ["plain", "weighted", "rare level", "heavy tails"])
def test_many_rows_reach_the_linear_programs_optimum_in_few_passes(case):
    rng, n, tau = np.random.default_rng(5), 16_000, 0.3
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    if case == "rare level":  # which the first subsample may lack
        X[:, 2] = np.arange(n) % 4000 == 1
    if case == "heavy tails":
        X[:, 1] = rng.standard_t(2, n)
    y = X @ [1.0, 2.0, -1.0] + rng.normal(size=n) * (1 + np.abs(X[:, 1]))
    w = rng.integers(0, 4, n) if case == "weighted" else np.ones(n)
    data = jaxroot.Weighted((X, y), frequency=w) if case == "weighted" else (X, y)
    fit = jaxroot.solve(models.quantile(tau), data)
    dual = optimize.linprog(-y * w, A_eq=X.T * w, b_eq=np.zeros(3), bounds=(tau - 1, tau))
    np.testing.assert_allclose(fit.theta, -dual.eqlin.marginals, atol=2e-4)
    assert fit.passes < (150 if case == "rare level" else 30)
