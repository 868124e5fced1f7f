import json

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxroot
from jaxroot import models


def reference(shared, name):
    folder = shared / "reference" / name
    cases = json.loads((folder / "expected.json").read_text())["models"]
    return pd.read_csv(folder / "data.csv").astype(float), cases


def contaminated(seed, size):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(21, 3)) * [1, 1e4, 1e-2]
    y = 500 + X @ [1, 1e-4, 1e2] + rng.normal(size=21)
    y[:3] += size
    return X, y


def test_huber_matches_r(shared):
    frame, cases = reference(shared, "huber_stackloss")
    case = cases["plain"]
    data = frame[case["regressors"]], frame["stack_loss"]
    fit = jaxroot.solve(models.huber(intercept=True), data)
    np.testing.assert_allclose(fit.theta["coef"], case["estimates"], rtol=1e-6)
    assert fit.theta["scale"] == pytest.approx(case["scale"], rel=1e-6)
    assert list(fit.names) == [*case["parameters"], "scale"]

    known = models.huber(scale=case["scale"], intercept=True)
    result = jaxroot.sandwich(known, data, jaxroot.solve(known, data))
    np.testing.assert_allclose(result.cov, case["covariances"]["HC0"]["matrix"], rtol=1e-6)


@pytest.mark.long_except("huber-norm0-0", "huber-norm0-10")
@pytest.mark.parametrize("size", [0, 10, 1e5])
@pytest.mark.parametrize(
    ("make", "norm"),
    [(models.huber, sm.robust.norms.HuberT()), (models.tukey, sm.robust.norms.TukeyBiweight())],
)
def test_outliers_of_any_size_match_statsmodels(make, norm, size):
    X, y = contaminated(1, size)
    model = make(intercept=True)
    fit = jaxroot.solve(model, (X, y))
    start = sm.RLM(y, sm.add_constant(X)).fit(maxiter=500).params
    expected = sm.RLM(y, sm.add_constant(X), norm).fit(
        maxiter=200, tol=1e-12, conv="coefs", start_params=start
    )
    # statsmodels divides the median by 0.67449, not 0.6745.
    assert fit.theta["scale"] == pytest.approx(expected.scale, rel=1e-3)
    np.testing.assert_allclose(model.predict(fit, X), expected.fittedvalues, atol=1e-3)


def test_the_second_proposal_is_consistent_for_normal_errors():
    y = 7 + 3 * stats.norm.ppf((np.arange(2001) + 0.5) / 2001)
    fit = jaxroot.solve(models.tukey(scale="huber"), (np.ones(2001), y))
    assert fit.theta["coef"] == pytest.approx(7)
    assert fit.theta["scale"] == pytest.approx(3, rel=1e-4)


def test_tukey_with_a_known_scale_ignores_outliers():
    X, y = contaminated(0, 1e5)
    fit = jaxroot.solve(models.tukey(scale=1e3, intercept=True), (X, y))
    clean = np.linalg.lstsq(sm.add_constant(X)[3:], y[3:])[0]
    np.testing.assert_allclose(fit.theta, clean, rtol=1e-5)


@pytest.mark.parametrize("name", ["just_identified", "over_identified"])
def test_two_stage_least_squares_matches_r(shared, name):
    frame, cases = reference(shared, "iv_mroz")
    case, model = cases[name], models.two_stage_least_squares(intercept=True)
    data = frame[case["regressors"]], frame["log_wage"], frame[case["instruments"]]
    fit = jaxroot.solve(model, data)
    np.testing.assert_allclose(fit.theta, case["estimates"], rtol=1e-6)
    assert list(fit.names) == case["parameters"]
    for correction, key in [("HC0", "HC0"), ("HC1", "HC1"), ("model", "model_based")]:
        result = jaxroot.sandwich(model, data, fit, correction=correction)
        np.testing.assert_allclose(result.cov, case["covariances"][key]["matrix"], rtol=1e-6)


def test_the_first_stage_follows_weights_and_ignores_redundant_instruments():
    rng = np.random.default_rng(0)
    Z, counts = rng.normal(size=(50, 3)), rng.integers(0, 4, 50)
    X = Z[:, :2] + Z[:, 1:] + rng.normal(size=(50, 2))
    y = X.sum(1) + rng.normal(size=50)
    data = jaxroot.Weighted((X, y, np.column_stack([Z, Z.sum(1)])), frequency=counts)
    X, y, Z = (np.repeat(array, counts, axis=0) for array in (X, y, Z))
    expected = np.linalg.lstsq(Z @ np.linalg.lstsq(Z, X)[0], y)[0]
    np.testing.assert_allclose(
        jaxroot.solve(models.two_stage_least_squares(), data).theta, expected
    )


def test_bad_input_is_refused():
    X, y = contaminated(0, 0)
    with pytest.raises(ValueError, match="at least as many"):
        jaxroot.solve(models.two_stage_least_squares(), (X, y, X[:, :2]))
    with pytest.raises(ValueError, match=r"dict with the shapes.*'coef'.*'scale'"):
        jaxroot.solve(models.huber(), (X, y), np.zeros(3))
    for options in [{"scale": "sd"}, {"scale": 0}, {"k": -1}]:
        with pytest.raises(ValueError, match="positive"):
            models.huber(**options)


def test_a_single_pass_warms_up_on_its_pilot():
    rng, reads = np.random.default_rng(0), []
    X = rng.normal(size=(5000, 2))
    y = X @ [1.0, 2.0] + rng.normal(size=5000)
    stream = jaxroot.Stream(lambda: reads.append(1) or [(X, y)])
    fit = jaxroot.solve(models.huber(scale="huber"), stream, method=jaxroot.OnePass())
    assert len(reads) == fit.passes == 1
    np.testing.assert_allclose([*fit.theta["coef"], fit.theta["scale"]], [1, 2, 1], atol=0.06)


@pytest.mark.long
def test_an_estimated_scale_on_simulated_rows():
    def draw(key):
        x, noise = jax.random.normal(key, (2,))
        return x, 2 * x + noise

    fit = jaxroot.solve(models.huber(scale="huber"), jaxroot.Sampler(draw, rows=5000))
    np.testing.assert_allclose([*fit.theta["coef"], fit.theta["scale"]], [2, 1], atol=0.06)
