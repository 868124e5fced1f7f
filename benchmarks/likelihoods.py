"""How often 95% intervals cover the truth, for the regressions that have a log density."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.special import expit

import jaxroot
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


@jax.jit
def intervals(model, data) -> dict:
    """A fit that fails gives NaN, which covers nothing."""
    fit = jaxroot.solve(model, data)
    found = {c: jaxroot.sandwich(model, data, fit, correction=c) for c in ("HC0", "model")}
    return {c: [ravel_pytree(end)[0] for end in found[c].interval()] for c in found}


def run(quick: bool) -> list[dict]:
    replications, rows = 20 if quick else 1000, []
    for name, (model, truth, draw) in list(cases().items())[: 1 if quick else None]:
        rng = np.random.default_rng(0)
        designs = (rng.normal(size=(ROWS, 2)) for _ in range(replications))
        found = [intervals(model, (X, draw(rng, COEF[0] + X @ COEF[1:]))) for X in designs]
        row = {"model": name, "replications": replications}
        for correction in found[0]:
            lower, upper = np.array([one[correction] for one in found]).transpose(1, 0, 2)
            each = 100 * np.mean((lower < truth) & (upper > truth), axis=0)
            row[f"{correction} %"] = f"{each.mean():.1f} ({each.min():.1f} to {each.max():.1f})"
        rows.append(row | {"with no interval": int(np.isnan(lower).any(axis=1).sum())})
    return rows
