"""How often 95% intervals cover the truth: absorbed effects, binomial links, treatment effects."""

import functools

import jax
import numpy as np
from scipy.special import expit, logit

import jaxroot
from benchmarks.coverage import covering, simulate, simulations
from jaxroot import Absorbed, models

SLOPES = np.array([0.3, -0.2])
FIRM, YEAR = np.divmod(np.arange(1800), 6)


def panel(rng: np.random.Generator, kind: str) -> tuple:
    """300 firms over 6 years. Regressors and noise both trend within a firm, so need clusters."""
    effect = rng.normal(size=300)[FIRM] / 2 + rng.normal(size=6)[YEAR] / 4
    trends = rng.normal(size=(300, 3))[FIRM] * (YEAR[:, None] - 2.5) / 3
    Z, noise = np.hsplit(trends + rng.normal(size=(1800, 3)), [2])
    X = Z / 2 + effect[:, None] + noise / 2 * (kind == "two_stage_least_squares")
    eta, noise = X @ SLOPES + effect, noise[:, 0]
    if kind == "poisson":  # the multiplier of the rate has a mean of 1
        return X, 1.0 * rng.poisson(np.exp(eta) * 2 * expit(noise))
    return (X, eta + noise) if kind == "least_squares" else (X, eta + noise, Z)


def absorbed(kind: str, replications: int) -> dict:
    def interval(rng):
        data = Absorbed(panel(rng, kind), (FIRM, YEAR))
        return interval_of(getattr(models, kind)(), data, clusters=FIRM, correction="HC1")

    return simulate(interval, SLOPES, replications)


def risk(w: np.ndarray, a: np.ndarray) -> np.ndarray:
    return 0.3 + 0.15 * w + a * (0.2 + 0.1 * w)


def study(rng: np.random.Generator, censored: bool, n: int = 1000) -> tuple:
    """The covariate drives the treatment, the outcome, the effect and the loss to follow-up."""
    w = rng.uniform(-1, 1, n)
    a = 1.0 * (rng.random(n) < expit(w))
    y, seen = rng.random(n) < risk(w, a), rng.random(n) < expit(1.5 + w - a / 2)
    rest = (np.where(seen, y, np.nan), 1.0 * seen) if censored else (1.0 * y,)
    return w[:, None], a, *rest


def treatment(name: str, among: str, contrast: str, censored: bool, replications: int) -> dict:
    options = {"censoring": True} if censored and name != "g_formula" else {}
    model = getattr(models, name)(among=among, contrast=contrast, **options)
    scale = {"difference": np.asarray, "ratio": np.log, "odds_ratio": logit}[contrast]
    w = np.linspace(-1, 1, 100_001)
    means = [np.average(risk(w, a), weights=expit(w) ** (among == "treated")) for a in (1, 0)]
    truth = scale(means[0]) - scale(means[1])
    entry = {"all": "ate", "treated": "att"}[among] if scale is np.asarray else f"log_{contrast}"
    interval = jax.jit(functools.partial(interval_of, model))
    return simulate(
        lambda rng: [e[entry] for e in interval(study(rng, censored))], truth, replications
    )


def binomial(link: str, replications: int) -> dict:
    model, rng = models.glm("binomial", link, intercept=True), np.random.default_rng(0)
    truth = np.array([-1.2, 0.4] if link == "log" else [0.4, 0.2])
    x = rng.uniform(-1, 1, (replications, 1000))
    eta = truth[0] + truth[1] * x
    y = 1.0 * (rng.random(x.shape) < (np.exp(eta) if link == "log" else eta))
    ends = jax.jit(jax.vmap(functools.partial(interval_of, model)))((x, y))
    return covering(np.stack(ends, axis=1), truth)


def interval_of(model, data: tuple, **options) -> tuple:
    return jaxroot.sandwich(model, data, jaxroot.solve(model, data), **options).interval()


EFFECTS = simulations(
    __name__,
    "effects_coverage",
    """95% intervals from `sandwich`. The panels have 300 firms over 6 years, and are clustered by
    firm. The other data sets have 1,000 rows.""",
)
for kind in ("least_squares", "two_stage_least_squares", "poisson"):
    EFFECTS.add(f"absorbed {kind}", functools.partial(absorbed, kind), (1000,))
for given in [
    ("aipw", "all", "difference", False),
    ("aipw", "treated", "difference", False),
    ("aipw", "all", "ratio", True),
    ("aipw", "treated", "odds_ratio", True),
    ("ipw", "all", "difference", True),
    ("ipw", "treated", "difference", True),
    ("g_formula", "treated", "odds_ratio", True),
]:
    name = "{}, among {}, {}".format(*given) + ", censored" * given[-1]
    EFFECTS.add(name, functools.partial(treatment, *given), (1000,))
for link in ("log", "identity"):
    EFFECTS.add(f"binomial, {link} link", functools.partial(binomial, link), (1000,))
