"""Defaults that must hold on awkward input, and failures that must name their cause."""

import jax
import numpy as np
import pytest
from scipy import signal, stats

import jaxroot
from jaxroot import SGD, models, solve

pytestmark = pytest.mark.filterwarnings("ignore:No root within")

ROWS = np.random.default_rng(0).normal(size=(200, 2))


def mean(x, theta):
    return x - theta


def test_a_quantiles_errors_follow_noise_that_grows_with_x():
    """Against the sandwich with the true density. One bandwidth misses the rows of large x."""
    model, ratios = models.quantile(0.5), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.lognormal(sigma=1.5, size=1000)
        X = np.column_stack([np.ones_like(x), x])
        bread = np.linalg.inv(X.T * (stats.norm.pdf(0) / x) @ X)
        stderr = jaxroot.estimate(model, (X, x * rng.normal(size=1000))).stderr
        ratios.append(stderr / np.sqrt(np.diag(bread @ X.T @ X @ bread) / 4))
    assert np.sqrt(np.mean(np.log(ratios)[:, 1] ** 2)) < 0.4


def test_the_default_interval_allows_for_dependence_in_the_order_given():
    def fit(x, order="cycle"):
        method = SGD(lambda t: 0.5 * (t + 1.0) ** -0.6, order=order, average=True, epochs=1)
        return solve(mean, x, 0.0, method, tol=100)

    noise = np.random.default_rng(0).normal(size=(200, 5000))
    chains = signal.lfilter([1], [1, -0.9], noise)
    lower, upper = jax.jit(jax.vmap(fit))(chains).interval()
    assert 0.9 <= np.mean((lower < 0) & (upper > 0)) <= 0.99
    for order, kind in ("cycle", "random-scaling"), ("shuffle", "plug-in"):
        one = fit(chains[0], order)
        assert one.interval() == one.interval(kind=kind)
