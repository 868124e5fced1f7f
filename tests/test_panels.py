"""Lags on panels, against statsmodels and against the kernel written out."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from problems import design, linear_H

from jaxroot import Stream, Weighted, gmm, sandwich

RNG = np.random.default_rng(2)
FIRM, YEAR = np.arange(200) // 20, np.arange(200) % 20
X = design(RNG)
Y = X.sum(axis=1) + RNG.normal(size=20)[YEAR] + np.convolve(RNG.normal(size=202), [1] * 3, "valid")


def errors(X=X, y=Y, **options):
    return sandwich(linear_H, (X, y), np.linalg.lstsq(X, y)[0], **options)


def by_kernel(time, groups, lags, power=0):
    leverage = np.diagonal(X @ np.linalg.pinv(X))
    moves = np.linalg.pinv(X) * (Y - X @ np.linalg.lstsq(X, Y)[0]) / (1 - leverage) ** power
    kernel = np.maximum(1 - np.abs(np.subtract.outer(time, time)) / (lags + 1), 0)
    return moves @ (kernel * np.equal.outer(groups, groups)) @ moves.T


@pytest.mark.parametrize(("correction", "factor"), [("HC0", False), ("HC1", "hac")])
def test_against_statsmodels_in_any_order(correction, factor):
    def theirs(kind, **ids):
        options = {"maxlags": 3, "use_correction": factor, **ids}
        return sm.OLS(Y, X).fit(cov_type=kind, cov_kwds=options).cov_params()

    rows, options = RNG.permutation(200), {"lags": 3, "correction": correction}
    within = errors(X[rows], Y[rows], time=YEAR[rows], groups=FIRM[rows].astype(str), **options)
    np.testing.assert_allclose(within.cov, theirs("hac-panel", groups=FIRM), 1e-9)
    rows = np.lexsort((FIRM, YEAR))
    np.testing.assert_allclose(
        errors(X[rows], Y[rows], groups=FIRM[rows], **options).cov, within.cov
    )
    across = errors(X[rows], Y[rows], time=YEAR[rows], **options)
    np.testing.assert_allclose(across.cov, theirs("hac-groupsum", time=YEAR), 1e-9)
    assert across.df == 19 and "Driscoll–Kraay" in across.summary()


@pytest.mark.parametrize("seed", range(4))
def test_gaps_and_repeats(seed):
    rng = np.random.default_rng(seed)
    time, lags = rng.choice(np.delete(np.arange(30), [7, 8]), 200), int(rng.integers(0, 9))
    found = errors(time=time, groups=FIRM, lags=lags)
    np.testing.assert_allclose(found.cov, by_kernel(time, FIRM, lags), 1e-9)
    found = errors(time=time, lags=lags, correction="HC3")
    np.testing.assert_allclose(found.cov, by_kernel(time, 0 * FIRM, lags, power=1), 1e-9)
    assert "Periods with no rows" in found.summary()


def test_any_kind_of_time():
    steps = np.where(YEAR > 11, YEAR + 1, YEAR)
    ranges = [
        pd.date_range("2020-03-01", periods=21, freq=f)
        for f in ["D", "B", "W", "4W", "ME", "QS", "YE", "h"]
    ]
    ranges += [
        pd.date_range("2020-03-20", periods=21, tz="Europe/London"),
        pd.date_range("2020-10-24 15:00", periods=21, freq="h", tz="Europe/London"),
        pd.period_range("2020-01", periods=21, freq="Q"),
        ranges[4].date,
        1900 + 5 * np.arange(21),
        np.round(2000 + np.arange(21) / 12, 3),
    ]
    for times in ranges:
        found = errors(time=pd.Series(times[steps]), lags=2)
        np.testing.assert_allclose(found.cov, by_kernel(steps, 0 * FIRM, 2), 1e-9, err_msg=times)
    uneven = errors(time=202001 + YEAR // 12 * 100 + YEAR % 12, lags=2)
    np.testing.assert_allclose(uneven.cov, by_kernel(YEAR, 0 * FIRM, 2), 1e-9)
    assert "not evenly spaced" in uneven.summary()
    assert "lags do little" in errors(time=RNG.random(200), groups=FIRM, lags=2).summary()


def test_an_effect_for_each_period_has_no_variance_across_groups():
    half = YEAR % 2
    found = errors(np.column_stack([X[:, 1:], YEAR == 3]), time=YEAR, lags=2)
    assert np.isnan(found.stderr).tolist() == [False, False, False, True]
    assert np.isfinite(errors(np.column_stack([X[:, 1:], half]), time=YEAR, lags=2).stderr).all()


def test_streams_frequencies_jit_and_gmm():
    theta, options = np.linalg.lstsq(X, Y)[0], {"time": YEAR, "groups": FIRM, "lags": 2}
    expected = by_kernel(YEAR, FIRM, 2)
    halves = Stream(lambda: zip(np.split(X, [70]), np.split(Y, [70]), strict=True))
    for data in (halves, Weighted((X, Y), frequency=np.full(200, 2))):
        np.testing.assert_allclose(sandwich(linear_H, data, theta, **options).cov, expected, 1e-9)
    traced = jax.jit(lambda y: sandwich(linear_H, (X, y), theta, **options).cov)
    np.testing.assert_allclose(traced(Y), expected, 1e-9)
    np.testing.assert_allclose(gmm(linear_H, (X, Y), theta, **options).cov, expected, 1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": YEAR, "lags": None}, "are for `lags=`"),
        ({"time": YEAR, "lags": 20}, "less than the 20 periods"),
        ({"time": np.where(FIRM == 1, np.nan, YEAR)}, "`time` holds nan in row 20"),
        ({"time": YEAR.astype(str)}, "to_datetime"),
        ({"time": "year"}, r"frame\['year'\]"),
        ({"time": 0 * YEAR}, "same in every row"),
        ({"groups": FIRM[1:]}, "`groups` has 199"),
        ({"groups": FIRM, "y": pd.Series(Y, pd.Index(YEAR * 7 % 20, name="year"))}, "not sorted"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        errors(**{"lags": 2} | options)
