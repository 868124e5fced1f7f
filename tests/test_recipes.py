"""The recipes of docs/migrating.md, against closed forms, SciPy and statsmodels."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pages
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit


@pytest.fixture(scope="module")
def p():
    return SimpleNamespace(**pages.run(Path(__file__).parents[1] / "docs" / "migrating.md"))


def least(loss, start):
    return optimize.minimize(loss, start, jac="3-point", tol=1e-10).x


def regression(y, X, weights=1.0):
    return sm.WLS(y, X, weights).fit().params


def chances(y, X, rows=slice(None)):
    return sm.Logit(y[rows], X[rows]).fit(disp=0).predict(X)


def test_summaries(p):
    y, middle = p.y, np.median(p.y)
    expected = {"mean": y.mean(), "variance": y.var(), "log_geometric": np.log(stats.gmean(y))}
    expected |= {"median": middle, "deviation": 2 * np.mean((y - middle) * (y > middle))}
    assert p.summaries.theta == pytest.approx(expected)


def test_losses_and_meta_analysis(p):
    X, y = p.X, p.y
    expected = least(lambda b: np.abs(0.8 - (y < X @ b)) @ (y - X @ b) ** 2, [0, 0])
    assert_allclose(p.expectile.theta, expected, 1e-6)
    expected = least(lambda b: np.sum((y - X @ b) ** 2) / 2 + 20 / 3 * abs(b[1] - 0.5) ** 3, [0, 0])
    assert_allclose(p.bridge.theta, expected, 1e-6)
    weighted = sm.WLS(y, X, 1 / (p.variances + np.exp(float(p.meta.theta["log_tau2"])))).fit()
    assert_allclose([*p.meta.theta["beta"], 1], [*weighted.params, weighted.scale], 1e-7)


def test_causal_effects(p):
    X, a, y, e = p.X, p.a, p.y, chances(p.a, p.X)
    beta = regression(y, np.column_stack([X, a]))
    assert_allclose(p.plan.theta["planned"], X.mean(0) @ beta[:2] + beta[2])
    assert_allclose(p.msm.theta["msm"], regression(y, sm.add_constant(a), 1 / abs(1 - a - e)))
    balancing = expit(X @ np.asarray(p.balanced.theta["propensity"]))
    assert_allclose(a / balancing @ X, (1 - a) / (1 - balancing) @ X, 1e-6)
    instruments = X.T * (a - e)
    expected = np.linalg.solve(instruments * a @ X, instruments @ y)
    assert_allclose(p.snmm.theta["effect"], expected)


def test_missing_and_mismeasured_values(p):
    X, a, y, main = p.X, p.a, p.y, p.main == 1
    gamma = least(lambda g: a @ np.exp(-X @ g - 0.2 * y) + (1 - a) @ X @ g, [0, 0])
    assert_allclose(p.selected.theta["mean"], np.mean(a * y / expit(X @ gamma + 0.2 * y)), 1e-6)
    hit, false = (chances(p.test, X, ~main & (a == truth)) for truth in (1, 0))
    assert_allclose(
        p.corrected.theta["prevalence"], np.mean(((p.test - false) / (hit - false))[main])
    )
    design = np.column_stack([p.test, X])
    expected = regression(y, design, main)[0] / regression(a, design, ~main)[0]
    assert_allclose(p.calibrated.theta["effect"], expected)


def test_survival_times(p):
    def loss(t):
        law = stats.gompertz(np.exp(t[0]) / t[1], scale=1 / t[1])
        return -np.where(p.event, law.logpdf(p.time), law.logsf(p.time)).mean()

    assert_allclose([p.ageing.theta[k] for k in ("log_rate", "ageing")], least(loss, [-3, 1]), 1e-6)
    subject, period = np.nonzero(p.periods <= p.last[:, None])
    events = p.event[subject] * (p.periods[period] == p.last[subject])
    options = {"cov_type": "cluster", "cov_kwds": {"groups": subject, "use_correction": False}}
    long = sm.Logit(events, np.column_stack([np.eye(4)[period], p.X[subject, 1]]))
    plain = p.estimate(p.pooled, (p.X[:, 1], p.last, p.event), p.hazards.theta, correction="HC0")
    assert_allclose(plain.cov, long.fit(disp=0, **options).cov_params(), 1e-6)


def test_the_effective_dose_gives_nine_tenths_of_the_response(p):
    t = p.fit.theta
    assert_allclose(p.curve(p.ed90.theta, t), 0.1 * t["zero"] + 0.9 * t["most"])
    assert abs(p.ed90.theta - 9) < 3 * p.ed90.stderr
