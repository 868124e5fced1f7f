import json

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jaxroot
from jaxroot import models
from jaxroot.equations.setup import set_up

pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")

F, L = sm.families, sm.families.links
rng = np.random.default_rng(0)
N = 236
X = np.column_stack([rng.uniform(20, 70, N), rng.lognormal(10, 0.5, N), rng.integers(0, 2, N)])
MEAN = np.exp(0.02 * X[:, 0] + 1e-5 * X[:, 1] - 0.3 * X[:, 2])
COUNTS = rng.poisson(MEAN * rng.gamma(4, 0.25, N)).astype(float)
AMOUNTS = 1e4 * MEAN * rng.gamma(5, 0.2, N)
EVENTS = (rng.random(N) < MEAN / (3 + MEAN)).astype(float)

CASES = {
    "probit": (("binomial", "probit"), {}, F.Binomial(L.Probit()), EVENTS),
    "cloglog": (("binomial", "cloglog"), {}, F.Binomial(L.CLogLog()), EVENTS),
    "negative binomial": (
        ("negative_binomial",),
        {"alpha": 0.3},
        F.NegativeBinomial(alpha=0.3),
        COUNTS,
    ),
    "tweedie": (("tweedie",), {"power": 1.5}, F.Tweedie(var_power=1.5), 1e3 * COUNTS),
    "gamma": (("gamma",), {}, F.Gamma(), AMOUNTS),
    "inverse gaussian": (
        ("inverse_gaussian", "log"),
        {},
        F.InverseGaussian(L.Log()),
        AMOUNTS,
    ),
}


def test_poisson_matches_r(shared):
    folder = shared / "reference" / "poisson_epil"
    frame = pd.read_csv(folder / "data.csv")
    cases = json.loads((folder / "expected.json").read_text())["models"]
    model = models.poisson(intercept=True)
    for name, offset in [("plain", 0 * frame["off"]), ("offset", frame["off"])]:
        fit = jaxroot.solve(model, (frame[cases[name]["regressors"]], 1.0 * frame["y"], offset))
        np.testing.assert_allclose(fit.theta, cases[name]["estimates"], rtol=1e-6)
        assert list(fit.names) == cases[name]["parameters"]


def test_poisson_takes_huge_counts_on_raw_columns():
    model, y = models.poisson(intercept=True), 1e7 * COUNTS
    fit = jaxroot.solve(model, (X, y, np.zeros(N)))
    expected = sm.GLM(y, sm.add_constant(X), F.Poisson()).fit()
    np.testing.assert_allclose(model.predict(fit, X), expected.mu, rtol=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_families_match_statsmodels(name):
    args, options, family, y = CASES[name]
    model = models.glm(*args, intercept=True, **options)
    expected = sm.GLM(y, sm.add_constant(X), family).fit(tol=1e-14, tol_criterion="params")
    assert set_up(model, (X, y), None).problem.equation.form
    fit = jaxroot.solve(model, (X, y))
    np.testing.assert_allclose(fit.theta, expected.params, rtol=1e-6)
    np.testing.assert_allclose(model.predict(fit, X), expected.mu, rtol=1e-6)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_binomial_scores_are_the_slopes_of_the_loss_far_into_the_tails(link):
    model = models.glm("binomial", link)
    eta, y = np.tile([-900.0, -25, -1, 0.5, 3, 25], 2), np.repeat([0.0, 1.0], 6)
    both = jax.jit(jax.vmap(lambda *row: (model.score(*row), -jax.grad(model.loss)(*row))))
    np.testing.assert_allclose(*both(eta, y), rtol=1e-6, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize(
    ("model", "bad"),
    [(models.poisson(), -1), (models.glm("gamma"), 0), (models.glm("binomial"), 2)],
)
def test_impossible_responses_are_refused(model, bad):
    with pytest.raises(ValueError, match=f"y is {bad} in row 1"):
        jaxroot.solve(model, (np.ones((3, 1)), np.array([1, bad, 1])))
    assert np.isnan(jax.jit(model)((np.ones(1), bad), np.ones(1)))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (("normal",), {}, "family"),
        (("poisson", "probit"), {}, "links"),
        (("tweedie",), {}, "power"),
        (("tweedie",), {"power": 0.5}, "at least 1"),
        (("poisson",), {"alpha": 1.0}, "alpha"),
        (("negative_binomial",), {"alpha": -1.0}, "positive"),
    ],
)
def test_bad_settings_are_refused(args, options, message):
    with pytest.raises(ValueError, match=message):
        models.glm(*args, **options)
