"""Score tests and their intervals, and the rows that overturn a result."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.stats import chi2

import jaxroot
from jaxroot import estimate, models

OLS = models.least_squares()


def instrumented(strength, seed=0, n=300):
    z, z2, w, u, v = np.random.default_rng(seed).normal(size=(5, n))
    x = strength * z + 0.5 * w + u + 0.5 * v
    table = {"z": z, "z2": z2, "w": w, "x": x, "y": 1 + 0.5 * x - w + u * (1 + abs(w))}
    return pd.DataFrame(table | {"g": np.arange(n) // 6}, index=np.arange(n) + 1000)


def anderson_rubin(table, b, instruments=("z",), clusters=None, lags=0):
    W, both = (
        np.c_[np.ones(len(table)), table.w],
        np.c_[table.y - b * table.x, table[[*instruments]]],
    )
    left = both - W @ np.linalg.lstsq(W, both)[0]
    terms = left[:, 1:] * left[:, :1]
    terms = (
        terms if clusters is None else pd.DataFrame(terms).groupby(table.g.to_numpy()).sum().values
    )
    V = terms.T @ terms
    for lag in range(1, lags + 1):
        V += (1 - lag / (lags + 1)) * ((cross := terms[lag:].T @ terms[:-lag]) + cross.T)
    return terms.sum(axis=0) @ np.linalg.solve(V, terms.sum(axis=0))


def moments(row, theta):
    z = jnp.array([1, row["w"], row["z"]])
    return z * (row["y"] - theta[0] - theta[1] * row["w"] - theta[2] * row["x"])


@pytest.mark.parametrize("dependence", [{}, {"clusters": "g"}, {"lags": 3}])
def test_with_instruments_it_is_anderson_and_rubins(dependence):
    table = instrumented(0.1)
    for fit in estimate, jaxroot.gmm:
        for instruments in ["z"], ["z", "z2"]:
            formula = f"y ~ w + [x ~ {' + '.join(instruments)}]"
            expected = anderson_rubin(table, 2, instruments, **dependence)
            found = fit(OLS, table, formula=formula, **dependence).score_test("x = 2")
            assert_allclose(
                found, [expected, len(instruments), chi2.sf(expected, len(instruments))]
            )
        found = fit(moments, dict(table), np.zeros(3), **dependence).score_test([2], 2)
        assert_allclose(found.statistic, anderson_rubin(table, 2, **dependence))


def test_the_set_may_be_an_interval_two_rays_or_the_line():
    kinds = set()
    for strength, seed in (0.5, 0), *((0.05, seed) for seed in range(3)):
        table = instrumented(strength, seed)
        pieces = estimate(OLS, table, formula="y ~ w + [x ~ z]").score_interval("x", 0.9)
        kinds.add((len(pieces), np.isinf(pieces).sum()))
        for end in np.ravel(pieces)[np.isfinite(pieces).ravel()]:
            assert_allclose(anderson_rubin(table, end), chi2.ppf(0.9, 1))
        for b in np.tan(np.linspace(-1.57, 1.57, 40)):
            is_inside = any(lower <= b <= upper for lower, upper in pieces)
            assert is_inside == (anderson_rubin(table, b) <= chi2.ppf(0.9, 1))
    assert kinds == {(1, 0), (2, 2), (1, 2)}


def test_equations_in_another_order_than_their_parameters_still_hold():
    table = instrumented(0.0)
    fit = estimate(lambda row, theta: moments(row, theta)[::-1], dict(table), np.zeros(3))
    assert_allclose(fit.score_test([2], 0.5).statistic, anderson_rubin(table, 0.5), rtol=0.1)


def test_a_logistic_regression_is_refitted_under_the_hypothesis():
    table = instrumented(1.0).assign(y=lambda t: 1.0 * (t.y > 1))
    W = np.c_[np.ones(300), table.w]

    def statistic(b):
        p = sm.GLM(table.y, W, sm.families.Binomial(), offset=b * table.x).fit(tol=1e-12).mu
        terms = sm.WLS(table.x, W, p * (1 - p)).fit().resid * (table.y - p)
        return terms.sum() ** 2 / (terms @ terms)

    fit = estimate(models.logistic(), table, formula="y ~ x + w")
    assert_allclose(fit.score_test("x = 0.5").statistic, statistic(0.5), rtol=1e-6)
    (ends,) = fit.score_interval("x")
    assert_allclose([*map(statistic, ends)], chi2.ppf(0.95, 1), rtol=1e-5)


def test_gmm_notices_that_its_data_have_changed():
    both = np.random.default_rng(0).normal(size=(50, 2))
    fit = jaxroot.gmm(lambda row, mean: row - mean, both, 0.0)
    total = both.sum(axis=0)
    assert_allclose(fit.score_test([0]).statistic, total @ np.linalg.solve(both.T @ both, total))
    both += 1
    with pytest.raises(ValueError, match="changed since the fit"):
        fit.score_test([0])


def test_a_mean_changes_sign_without_its_largest_values():
    y = pd.Series(np.random.default_rng(0).normal(0.2, size=200), np.arange(200) * 3)
    y[6] = np.nan
    order = y.dropna().sort_values(ascending=False)
    count = np.argmax(order.sum() - order.cumsum() <= 0) + 1
    found = estimate(lambda row, mean: row["y"] - mean, {"y": y}, 0.0).fragility(0)
    assert found.rows.tolist() == sorted(order.index[:count])
    assert (
        estimate(OLS, {"y": y.dropna() ** 2}, formula="y ~ 1").fragility("Intercept").rows is None
    )


@pytest.mark.parametrize("clusters", [None, "g"])
@pytest.mark.parametrize("term", ["z", "z2"])
def test_a_fit_without_those_rows_has_changed_its_significance(term, clusters):
    table = instrumented(1.0)
    options = {"formula": "y ~ w + z + z2", "clusters": clusters}
    fit = estimate(OLS, table, **options)
    found = fit.fragility(term, change="significance")
    refit = estimate(OLS, table.drop(found.rows), **options)
    assert (fit[term].pvalue < 0.05) != (refit[term].pvalue < 0.05)
    assert_allclose(found.refit.to_frame(), refit.to_frame(), rtol=1e-6)
    assert len(found.rows) == found.count * (6 if clusters else 1)
    assert not clusters or set(table.g[found.rows]) == set(found.clusters)
