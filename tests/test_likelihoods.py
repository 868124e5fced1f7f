"""Models from a log density, against statsmodels, SciPy's distributions and R."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.flatten_util import ravel_pytree
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import jaxroot
from jaxroot import models, sandwich, solve
from jaxroot.models.parametric import log_beta

RNG, N = np.random.default_rng(0), 400
X = RNG.normal(size=(N, 2))
X1, ETA = sm.add_constant(X), 0.5 + X @ [0.5, -0.4]
COUNTS = RNG.poisson(np.exp(ETA + 1) * RNG.gamma(3, 1 / 3, N))
INFLATED = COUNTS * (RNG.random(N) > special.expit(X[:, 1] - 1))
GRADES = np.digitize(ETA + RNG.logistic(size=N), [-1, 0.5, 2])
SHARES = RNG.beta(8 * special.expit(ETA), 8 * special.expit(-ETA))
LATENT = ETA + RNG.normal(size=N)
TIMES = np.column_stack([np.minimum(np.exp(LATENT), 4), np.exp(LATENT) < 4])
NEGATIVE_BINOMIAL = models.negative_binomial(intercept=True)


def flat(theta):
    return np.asarray(ravel_pytree(theta)[0])


def assert_maximum(model, data, each_row):
    """The fit is the maximum of a likelihood written elsewhere, with its two covariances."""
    fit = solve(model, data)
    theta = flat(fit.theta)
    scores = approx_fprime(theta, each_row, centered=True)
    bread = np.linalg.inv(-approx_hess(theta, lambda theta: each_row(theta).sum()))
    np.testing.assert_allclose(bread @ scores.sum(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(model.loglik(fit, data), each_row(theta).sum(), rtol=1e-11)
    for correction, cov in [("model", bread), ("HC0", bread @ scores.T @ scores @ bread)]:
        found = sandwich(model, data, fit, correction=correction).cov
        np.testing.assert_allclose(found, cov, rtol=1e-4, atol=1e-7)
    return fit


def test_from_likelihood_has_the_closed_forms_and_counts_weights():
    H, x = jaxroot.from_likelihood(lambda x, rate: jnp.log(rate) - rate * x), TIMES[:, 0]
    counts = np.arange(N) % 3
    data, repeated = jaxroot.Weighted(x, frequency=counts), x.repeat(counts)
    fit, rate, n = solve(H, data, 1.0), 1 / repeated.mean(), counts.sum()
    assert fit.theta == pytest.approx(rate)
    assert H.aic(fit, data) == pytest.approx(2 - 2 * n * (np.log(rate) - 1))
    assert sandwich(H, data, fit, correction="model").stderr == pytest.approx(rate / n**0.5)
    with pytest.raises(ValueError, match=r"one number for a row, but has shape \(2,\)"):
        solve(jaxroot.from_likelihood(lambda x, theta: x * theta), X, 1.0)


def test_negative_binomial():
    offset = X[:, 0] ** 2 / 5
    peer = sm.NegativeBinomialP(COUNTS, X1, offset=offset)
    fit = assert_maximum(NEGATIVE_BINOMIAL, (X, COUNTS, offset), peer.loglikeobs)
    assert fit.names == ("intercept", "x[0]", "x[1]", "dispersion")
    np.testing.assert_allclose(
        NEGATIVE_BINOMIAL.predict(fit, X, offset), peer.predict(flat(fit.theta))
    )


@pytest.mark.long_except("poisson-all-ZeroInflatedPoisson-Z0-order0")
@pytest.mark.parametrize(
    "family, inflation, kind, Z, order",
    [
        ("poisson", "all", sm.ZeroInflatedPoisson, X1, [3, 4, 5, 0, 1, 2]),
        (
            "negative_binomial",
            [1],
            sm.ZeroInflatedNegativeBinomialP,
            X1[:, ::2],
            [4, 5, 0, 1, 2, 3],
        ),
    ],
)
def test_zero_inflated(family, inflation, kind, Z, order):
    model = models.zero_inflated(family, inflation=inflation, intercept=True)
    peer = kind(INFLATED, X1, exog_infl=Z)
    fit = assert_maximum(model, (X, INFLATED), lambda theta: peer.loglikeobs(theta[order]))
    assert fit.names[-1] == "inflation.x[1]"
    np.testing.assert_allclose(model.predict(fit, X), peer.predict(flat(fit.theta)[order]))


@pytest.mark.long_except("logit")
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_ordered(link):
    labels, peer = np.array(["none", "mild", "bad", "dire"]), OrderedModel(GRADES, X, distr=link)
    model = models.ordered(link, classes=labels) if link == "logit" else models.ordered(link)

    def theirs(theta):
        return np.r_[theta[:3], np.log(np.diff(theta[2:]))]

    y = labels[GRADES] if model.classes else 10 * GRADES
    fit = assert_maximum(model, (X, y), lambda theta: peer.loglikeobs(theirs(theta)))
    chances = peer.predict(theirs(flat(fit.theta)))
    np.testing.assert_allclose(model.predict_proba(fit, X), chances)
    assert fit.names[-1] == ("threshold[bad|dire]" if model.classes else "threshold[2]")
    if model.classes:
        assert list(model.predict(fit, X)) == list(labels[chances.argmax(axis=1)])


def test_beta():
    peer = BetaModel(SHARES, X1, link_precision=sm.families.links.Identity())
    assert_maximum(models.beta(intercept=True), (X, SHARES), peer.loglikeobs)


@pytest.mark.long
def test_tobit_censors_what_lies_beyond_either_limit():
    def each_row(theta):
        law = stats.norm(X1 @ theta[:3], theta[3])
        return np.select(
            [LATENT <= 0, LATENT >= 2], [law.logcdf(0), law.logsf(2)], law.logpdf(LATENT)
        )

    model = models.tobit(0, 2, intercept=True)
    fit = assert_maximum(model, (X, LATENT), each_row)
    law = stats.norm(X1[0] @ fit.theta["coef"], float(fit.theta["scale"]))
    mean = law.expect(lambda y: y, lb=0, ub=2) + 2 * law.sf(2)
    assert model.predict(fit, X)[0] == pytest.approx(mean)


@pytest.mark.parametrize(
    "name, law, power",
    [
        ("weibull", stats.weibull_min, -1),
        ("lognormal", stats.lognorm, 1),
        ("loglogistic", stats.fisk, -1),
    ],
)
def test_aft(name, law, power):
    def at(theta):
        return law(theta[3] ** power, scale=np.exp(X1 @ theta[:3]))

    def each_row(theta):
        return np.where(TIMES[:, 1], at(theta).logpdf(TIMES[:, 0]), at(theta).logsf(TIMES[:, 0]))

    model = models.aft(name, intercept=True)
    fit = assert_maximum(model, (X, TIMES), each_row)
    np.testing.assert_allclose(model.predict(fit, X), at(flat(fit.theta)).mean())
    np.testing.assert_allclose(model.survival(fit, X, [0, 2])[:, 1], at(flat(fit.theta)).sf(2))


def test_weibull_agrees_with_r(shared):
    folder = shared / "formula" / "lung"
    table, expected = pd.read_csv(folder / "data.csv").dropna(), (folder / "expected.json")
    expected = json.loads(expected.read_text())["fits"]["aft_weibull"]
    model, data = (
        models.aft(intercept=True),
        (table[expected["names"][1:]], table[["time", "event"]]),
    )
    found = sandwich(model, data, solve(model, data))
    np.testing.assert_allclose(found.theta["coef"], expected["estimates"], rtol=1e-7)
    np.testing.assert_allclose(found.stderr["coef"], expected["stderr"], rtol=1e-7)
    assert model.loglik(found, data) == pytest.approx(expected["loglik"], rel=1e-10)


def test_the_start_suits_any_units():
    model = models.aft(intercept=True)
    plain = solve(model, (X, TIMES)).theta
    moved = solve(model, (X * [1e5, 1e-5] + [1e7, 0], TIMES * [1e9, 1])).theta
    np.testing.assert_allclose(moved["coef"][1:] * np.array([1e5, 1e-5]), plain["coef"][1:], 1e-6)
    assert moved["scale"] == pytest.approx(plain["scale"])


def test_log_beta_keeps_its_slope_for_a_large_argument():
    a, b = np.exp(np.random.default_rng(1).uniform(-8, 8, (2, 200)))
    np.testing.assert_allclose(jax.jit(jax.vmap(log_beta))(a, b), special.betaln(a, b), atol=1e-10)
    assert jax.jit(jax.grad(log_beta, 1))(2.0, 1e12) == pytest.approx(-2e-12, rel=1e-9, abs=0)


@pytest.mark.long
def test_float32_finds_a_dispersion_and_invents_none(float32):
    design, peer = np.float32(X), sm.NegativeBinomial(COUNTS, X1).fit(disp=0, method="newton")
    np.testing.assert_allclose(
        flat(solve(NEGATIVE_BINOMIAL, (design, COUNTS)).theta), peer.params, 1e-4
    )
    for seed in range(5):
        with pytest.raises(jaxroot.SolveError, match="vary no more than a Poisson's"):
            solve(NEGATIVE_BINOMIAL, (design, np.random.default_rng(seed).binomial(5, 0.5, N)))


def spoilt(values, value, column=...):
    values = values.astype(float)
    values[7, column] = value
    return values


@pytest.mark.parametrize(
    "model, y, message",
    [
        (models.negative_binomial(), spoilt(COUNTS, -1), "not negative, but y is -1.0 in row 7"),
        (models.zero_inflated(), spoilt(COUNTS, 0.5), "whole .* 0.5 in row 7"),
        (models.negative_binomial(), 0 * COUNTS, "Every count is 0"),
        (models.zero_inflated(), COUNTS + 1, "No count is 0"),
        (models.zero_inflated(inflation=[2]), COUNTS, "column 2, but X has 2"),
        (models.beta(), spoilt(SHARES, 1), "strictly between .* 1.0 in row 7"),
        (models.tobit(100), LATENT, "Every y is censored"),
        (models.aft(), spoilt(TIMES, -2, 0), "positive, but the time is -2.0 in row 7"),
        (models.aft(), spoilt(TIMES, 2, 1), "event is 2.0 in row 7"),
        (models.aft(), TIMES * [1, 0], "no events"),
        (models.aft(), LATENT, r"two columns \(time, event\)"),
        (models.ordered(), spoilt(GRADES, 0.5), "0.5 in row 7"),
        (models.ordered(), spoilt(GRADES, np.nan), "nan in row 7"),
        (models.ordered(), 0 * GRADES, "classes, not 1"),
        (models.ordered(), GRADES.astype(str), "order is unknown"),
        (models.ordered(classes=range(5)), GRADES, "No row of y has the class 4"),
    ],
)
def test_bad_responses_are_named(model, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(model, (X, y))
