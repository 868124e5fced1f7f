"""A variance that the data cannot estimate is never a small number."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from problems import linear_H

from jaxroot import Weighted, bootstrap, estimate, gmm, models, sandwich, solve, stack

RNG = np.random.default_rng(0)
ARM, AGE, NOISE = np.arange(120) % 2, RNG.normal(size=120), RNG.normal(size=120)
Y = 1 + ARM + AGE + NOISE
LEVELS = np.eye(3)[np.where(np.arange(120) == 7, 2, ARM)]  # one row has the last
ARMS = np.column_stack([np.ones(120), ARM, AGE])


def fit(X, y=Y):
    return (X, y), np.linalg.lstsq(X, y)[0]


def by_hand(X, ids, y=Y):
    influences = (np.linalg.pinv(X) * (y - X @ np.linalg.lstsq(X, y)[0])).T
    return np.linalg.norm(pd.DataFrame(influences).groupby(ids).sum(), axis=0)


METHODS = {
    "HC0": sandwich,
    "HC1": lambda *given, **options: sandwich(*given, correction="HC1", **options),
    "HC3": lambda *given, **options: sandwich(*given, correction="HC3", **options),
    "multipliers": lambda *given, **options: bootstrap(*given, refit=False, **options),
    "gmm": gmm,
}


@pytest.mark.parametrize("method", METHODS)
def test_two_clusters_that_are_the_two_arms(method):
    found = METHODS[method](linear_H, *fit(ARMS), clusters=ARM)
    assert np.isnan(found.stderr).tolist() == np.isnan(found.pvalue).tolist() == [True, True, False]
    assert "theta[0], theta[1] cannot be estimated" in found.summary()


@pytest.mark.parametrize("method", METHODS)
def test_a_level_that_one_row_has(method):
    found = METHODS[method](linear_H, *fit(LEVELS))
    assert np.isnan(found.stderr[2]) and "Row 7 has leverage 1" in found.summary()
    np.testing.assert_allclose(found.stderr[:2], by_hand(LEVELS, np.arange(120))[:2], 0.06)


def test_a_contrast_in_a_stack_neither_hides_that_row_nor_suggests_one(monkeypatch):
    def errors(X):
        H = stack(
            line=lambda row, theta: linear_H(row, theta["line"]),
            gap=lambda _, theta: theta["line"][1] - theta["line"][0] - theta["gap"],
        )
        return sandwich(H, (X, Y), solve(H, (X, Y), {"line": np.zeros(3)})).stderr

    assert np.isnan(errors(LEVELS)["line"]).tolist() == [False, False, True]
    monkeypatch.delattr("jaxroot.inference.leverage.Leverage.screened")
    np.testing.assert_allclose(errors(ARMS)["line"], by_hand(ARMS, np.arange(120)))


def test_that_row_is_numbered_as_in_a_table_that_has_gaps():
    table = {"y": np.where(np.arange(120) < 3, np.nan, Y), "level": LEVELS[:, 2]}
    found = estimate(models.least_squares(), table, formula="y ~ level")
    for one in found, found.bootstrap(refit=False):
        assert "Row 7 has leverage 1" in one.remarks[0]


@pytest.mark.long
def test_refits_do_not_vary_that_level_either():
    with pytest.warns(UserWarning, match="refits found no root"):
        found = bootstrap(linear_H, *fit(LEVELS), draws=24)
    assert np.isnan(found.stderr).tolist() == [False, False, True]
    assert np.isnan(found.percentile_interval()[0]).tolist() == [False, False, True]


@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e9)])
def test_units_and_a_rough_root_do_not_hide_it(unit, shift):
    data, theta = fit(LEVELS * [1, 1, unit], Y + shift)
    for options in ({}, {"lags": 2}, {"clusters": (np.arange(120) // 4, np.arange(120) % 15)}):
        for nudge in (0, 1e-3):
            found = sandwich(linear_H, data, theta + nudge / np.array([1, 1, unit]), **options)
            assert np.isnan(found.stderr).tolist() == [False, False, True]


def test_what_does_not_use_it_keeps_its_error():
    X = np.column_stack([np.ones(120), LEVELS[:, :2]])  # the lone row is the base level
    expected = np.hypot(*by_hand(LEVELS, np.arange(120))[:2])
    assert np.isnan(sandwich(linear_H, *fit(X)).stderr).all()
    found = sandwich(linear_H, *fit(X), contrasts=[[0, 1, -1], [0, 1, 0]])
    np.testing.assert_allclose(found.stderr, [expected, np.nan])
    found = sandwich(linear_H, *fit(LEVELS))
    np.testing.assert_allclose(found.delta(jnp.diff).stderr, [expected, np.nan])
    assert found.wald([[1, -1, 0]]).statistic == pytest.approx(
        (np.diff(found.theta)[0] / expected) ** 2
    )
    assert np.isnan(found.wald().pvalue)


def test_an_effect_for_each_cluster_leaves_the_slope():
    ids = np.arange(120) // 10
    X = np.column_stack([AGE + 1e5, np.eye(12)[ids]])  # which needs the orthogonal basis
    found = sandwich(models.least_squares(), *fit(X), clusters=ids)
    np.testing.assert_allclose(found.stderr, [by_hand(X, ids)[0], *[np.nan] * 12], 1e-6)


def test_a_variance_that_is_truly_zero_or_known_stays():
    assert np.all(sandwich(linear_H, *fit(ARMS, ARMS @ [1, 2, 3])).stderr < 1e-12)
    data, theta = fit(LEVELS)
    assert sandwich(linear_H, Weighted(data, frequency=np.full(120, 2)), theta).stderr[2] < 1e-12
    found = sandwich(models.least_squares(), data, theta, correction="model")
    assert found.stderr[2] == pytest.approx(np.linalg.norm(Y - LEVELS @ theta) / 117**0.5)


def test_a_slight_penalty_does_not_hide_it():
    def errors(l2, **options):
        theta = np.linalg.solve(LEVELS.T @ LEVELS + 120 * l2 * np.eye(3), LEVELS.T @ Y)
        return sandwich(models.least_squares(l2), (LEVELS, Y), theta, **options)

    for l2 in (1e-10, 1e-4):
        assert np.isnan(errors(l2).stderr).tolist() == [False, False, True]
        assert "Row 7 has leverage above 0.9" in errors(l2).summary()
    assert np.isfinite(errors(0.01).stderr).all()
    # Without row 7 the penalty takes its level to zero.
    assert errors(1e-4, correction="HC3").stderr[2] == pytest.approx(abs(Y[7]), 0.02)


@pytest.mark.parametrize("l2", [1e-8, 1e-5, 1e-2])
def test_a_ridge_that_interpolates(l2):
    X = np.random.default_rng(0).normal(size=(20, 60))
    theta = X.T @ np.linalg.solve(X @ X.T + 20 * l2 * np.eye(20), Y[:20])
    assert np.isnan(sandwich(models.least_squares(l2), (X, Y[:20]), theta).stderr).all()


@pytest.mark.long
@pytest.mark.parametrize("l2", [0, 1e-9])
def test_many_parameters_do_not_hide_it(l2):
    rng, firm = np.random.default_rng(0), np.append(np.arange(4200).repeat(4), 4200)
    effects = scipy.sparse.csr_array((np.ones(len(firm)), (np.arange(len(firm)), firm)))
    x, y = rng.normal(size=(2, len(firm)))
    model, data = models.least_squares(l2), (scipy.sparse.hstack([x[:, None], effects]).tocsr(), y)
    given = model, data, solve(model, data)
    found = sandwich(*given, parameters=[0, 1, -1])
    assert np.isnan(found.stderr).tolist() == [False, False, True]
    assert "Row 16800 has" in found.summary()
    found = sandwich(*given, parameters=[0, 1, -1], clusters=firm)
    assert np.isnan(found.stderr).tolist() == [False, True, True]


@pytest.mark.long
def test_under_jit_in_float32(float32):
    @jax.jit
    def errors(data, theta, ids):
        return [sandwich(linear_H, data, theta, clusters=c).stderr for c in (None, ids)]

    rows, ids = np.arange(120), np.arange(120) // 4
    expected = [by_hand(LEVELS, c) * [1, 1, np.nan] for c in (rows, ids)]
    np.testing.assert_allclose(errors(*fit(LEVELS), ids), expected, 1e-4)
    expected = by_hand(ARMS, rows), by_hand(ARMS, ARM) * [np.nan, np.nan, 1]
    np.testing.assert_allclose(errors(*fit(ARMS), ARM), expected, 1e-3)


@pytest.mark.long
def test_a_quantile_with_too_few_rows_beyond_it():
    def H(row, theta):
        return row[1] - (row[0] <= theta)

    def at(tau):
        return (x, np.full(500, tau)), np.quantile(x, tau, method="inverted_cdf")

    x = np.random.default_rng(0).normal(size=500)
    for tau in (0.001, 0.999):
        with pytest.warns(UserWarning, match="Too few rows lie beyond"):
            sandwich(H, *at(tau))
    with pytest.warns(UserWarning, match="Too few rows lie beyond"):
        bootstrap(H, *at(0.001), refit=False)
    traced = jax.jit(
        lambda x: sandwich(models.quantile(0.001), (x[:, None] ** 0, x), x.min()[None])
    )
    assert np.isnan(traced(x).stderr)


DAYS = pd.date_range("2020-01-01", periods=120)
SHUFFLED = RNG.permutation(120)


def with_lags(method, index):
    (X, y), theta = fit(ARMS)
    return method(linear_H, Weighted((X, pd.Series(y, index)), sampling=1 + 0 * y), theta, lags=2)


@pytest.mark.parametrize("method", [sandwich, gmm])
@pytest.mark.parametrize(
    ("index", "cure"),
    [
        (DAYS[SHUFFLED], "sort_index"),
        (DAYS.to_period()[SHUFFLED], "sort_index"),
        (pd.Index(DAYS.date[SHUFFLED]), "sort_index"),
        (pd.Index(np.tile(np.arange(2000, 2012), 10), name="year"), "sort_index"),
        (pd.MultiIndex.from_product([range(10), range(12)], names=["firm", "year"]), "clusters="),
    ],
)
def test_lags_need_one_series_in_order(method, index, cure):
    with pytest.raises(ValueError, match=cure):
        with_lags(method, index)


def test_lags_accept_an_index_that_shows_no_disorder():
    expected = sandwich(linear_H, *fit(ARMS), lags=2).cov
    for index in (DAYS, DAYS[::-1], SHUFFLED, pd.MultiIndex.from_product([["a"], DAYS])):
        np.testing.assert_allclose(with_lags(sandwich, index).cov, expected)


def test_arrow_clusters():
    ids, names = np.arange(120) // 4, [f"g{i % 15}" for i in range(120)]
    column = pa.chunked_array([names[:50], names[50:]]).dictionary_encode()
    for clusters in (column, pa.table({"firm": column})):
        found = sandwich(linear_H, *fit(ARMS), clusters=clusters)
        np.testing.assert_allclose(found.stderr, by_hand(ARMS, np.array(names)))
    both = sandwich(linear_H, *fit(ARMS), clusters=pa.table({"a": ids, "b": column}))
    np.testing.assert_allclose(both.cov, sandwich(linear_H, *fit(ARMS), clusters=(ids, names)).cov)
    missing = pa.chunked_array([[*names[:3], None, *names[4:]]]).dictionary_encode()
    with pytest.raises(ValueError, match="nan in row 3"):
        sandwich(linear_H, *fit(ARMS), clusters=pa.table({"firm": missing}))
