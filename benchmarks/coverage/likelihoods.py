"""How often 95% intervals cover the truth, for the regressions that have a log density."""

from functools import partial

import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.special import expit

import jaxroot
from benchmarks.coverage import compiled, simulate, simulations
from jaxroot import models

ROWS, COEF = 1000, np.array([0.5, 0.5, -0.4])
THRESHOLDS = np.array([-1.0, 0.2, 1.2])


def counts(rng, eta, dispersion=0.5):
    return rng.poisson(np.exp(eta) * rng.gamma(1 / dispersion, dispersion, ROWS))


def lifetimes(rng, eta, noise):
    time, end = np.exp(eta + 0.7 * noise), rng.exponential(5, ROWS)
    return np.column_stack([np.minimum(time, end), time < end])


def grades(eta, noise):
    return np.digitize(eta - COEF[0] + noise, THRESHOLDS)


def cases() -> dict:
    """Each model, its true parameters, and how to draw y."""
    found = {
        "negative binomial": (models.negative_binomial(intercept=True), [*COEF, 0.5], counts),
        "zero-inflated Poisson": (
            models.zero_inflated(intercept=True),
            [*COEF, -1],
            lambda rng, eta: rng.poisson(np.exp(eta)) * (rng.random(ROWS) > expit(-1)),
        ),
        "zero-inflated negative binomial": (
            models.zero_inflated("negative_binomial", intercept=True),
            [COEF[0] + 1.5, *COEF[1:], 0.5, -1],
            lambda rng, eta: counts(rng, eta + 1.5) * (rng.random(ROWS) > expit(-1)),
        ),
        "tobit": (
            models.tobit(0, intercept=True),
            [*COEF, 1],
            lambda rng, eta: np.maximum(rng.normal(eta), 0),
        ),
        "beta": (
            models.beta(intercept=True),
            [*COEF, 10],
            lambda rng, eta: rng.beta(10 * expit(eta), 10 * expit(-eta)),
        ),
    }
    for link, law in [("logit", "logistic"), ("probit", "normal")]:
        found[f"ordered {link}"] = (
            models.ordered(link, classes=range(4)),
            [*COEF[1:], *THRESHOLDS],
            lambda rng, eta, law=law: grades(eta, getattr(rng, law)(size=ROWS)),
        )
    laws = [("weibull", "gumbel"), ("lognormal", "normal"), ("loglogistic", "logistic")]
    for name, law in laws:
        found[name] = (
            models.aft(name, intercept=True),
            [*COEF, 0.7],
            lambda rng, eta, law=law: lifetimes(rng, eta, -getattr(rng, law)(size=ROWS)),
        )
    return found


def measure(model, truth: list, draw, correction: str, replications: int) -> dict:
    def ends(*data):
        found = jaxroot.sandwich(model, data, jaxroot.solve(model, data), correction=correction)
        return [ravel_pytree(end)[0] for end in found.interval()]

    def interval(rng):
        X = rng.normal(size=(ROWS, 2))
        return fit(X, draw(rng, COEF[0] + X @ COEF[1:]))

    fit = compiled(ends, replications)
    return simulate(interval, np.array(truth), replications)


LIKELIHOODS = simulations(__name__, "likelihoods", "95% intervals from `sandwich`, on 1,000 rows.")
for name, case in cases().items():
    LIKELIHOODS.add(f"{name}, robust", partial(measure, *case, "HC0"), (1000,))
    LIKELIHOODS.add(f"{name}, model-based", partial(measure, *case, "model"), (1000,))
