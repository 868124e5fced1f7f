"""Coverage with stacks of formulas, surveys, imputations, learners, guesses and weak instruments.

Each design draws a table, and gives a p value for the truth: from a built-in model on a formula, or
from an H that is written by hand.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxroot
from benchmarks.coverage import simulations
from jaxroot import estimate, models

OLS = models.least_squares()


def line(row, theta):
    return jnp.array([1, row["x"]]) * (row["y"] - theta[0] - theta[1] * row["x"])


def slope(data, by_hand: bool):
    return estimate(line, data, np.zeros(2)) if by_hand else estimate(OLS, data, formula="y ~ x")


def confounded(rng: np.random.Generator, n: int) -> dict:
    a, b, noise = rng.normal(size=(3, n))
    d = 1.0 * (rng.random(n) < expit(0.6 * a - 0.3 * b))
    return {"a": a, "b": b, "d": d, "y": d + a - b / 2 + noise}


def inverse_chance(row, theta):
    chance = jax.nn.sigmoid(row["chance.X"] @ theta["chance"])
    return row["d"] / chance + (1 - row["d"]) / (1 - chance)


def weighted_difference(row, theta):
    error = row["y"] - theta["effect"][0] - theta["effect"][1] * row["d"]
    return inverse_chance(row, theta) * jnp.array([1, row["d"]]) * error


def stacked(rng, by_hand):
    effect = weighted_difference if by_hand else OLS.on("y ~ d", weight=inverse_chance)
    H = jaxroot.stack(chance=models.logistic().on("d ~ a + b"), effect=effect)
    return estimate(H, confounded(rng, 500), {"effect": np.zeros(2)}).wald([4], 1)


def surveyed(rng, by_hand):
    """Eight strata of five units. The weights go with the noise, and a fifth is outside."""
    unit = np.arange(400) // 10
    x, noise = rng.normal(size=(2, 400)) + rng.normal(size=(2, 40))[:, unit] / 2
    y = x + noise + (unit // 5 - 3.5) / 2
    table = {"x": x, "y": y, "h": unit // 5, "j": unit % 5, "w": 1 + expit(noise)}
    survey = jaxroot.Survey(table, weights="w", strata="h", psu="j", subset=rng.random(400) < 0.8)
    return slope(survey, by_hand).wald([1], 1)


def replicated(rng, by_hand):
    """A jackknife that leaves out each of 12 groups of units in turn."""
    unit = np.arange(240) // 4
    x, noise = rng.normal(size=(2, 240)) + rng.normal(size=(2, 60))[:, unit] / 2
    w = 1 + expit(noise)
    columns = {f"r{k}": w * (unit % 12 != k) * 12 / 11 for k in range(12)}
    table = {"x": x, "y": x + noise, "w": w} | columns
    survey = jaxroot.Survey(table, weights="w", replicates=list(columns), scale=11 / 12)
    return slope(survey, by_hand).wald([1], 1)


def imputed(rng, by_hand):
    """A third of the outcomes are missing at random, and are drawn from their posterior."""
    x, noise = rng.normal(size=(2, 150))
    X, y, seen = np.c_[np.ones(150), x], x + noise, rng.random(150) < expit(1 + x / 2)
    beta, (squares,) = np.linalg.lstsq(X[seen], y[seen])[:2]

    def table():
        variance = squares / rng.chisquare(seen.sum() - 2)
        drawn = rng.multivariate_normal(beta, variance * np.linalg.inv(X[seen].T @ X[seen]))
        return {"x": x, "y": np.where(seen, y, rng.normal(X @ drawn, variance**0.5))}

    return jaxroot.pool(slope(table(), by_hand) for _ in range(3)).wald([1], 1)


def partialled(row, theta):
    left = row["d"] - row["md"]
    return left * (row["y"] - row["my"] - theta * left)


def learnt(rng, by_hand):
    from sklearn.linear_model import LinearRegression, LogisticRegression

    table, chance, mean = confounded(rng, 500), LogisticRegression(), LinearRegression()
    if by_hand:
        data = jaxroot.CrossFitted(table, folds=3, md=(chance, "d ~ a + b"), my=(mean, "y ~ a + b"))
        return estimate(partialled, data, 0.0).wald([0], 1)
    data, H = jaxroot.CrossFitted(table, folds=3), models.aipw(chance, mean)
    return estimate(H, data, formula="y ~ a + b", treatment="d").wald("ate = 1")


def guessed(rng, by_hand):
    """The guess is biased. It is of the outcome, or with a hand-written H of the regressor."""
    x, noise, error = rng.normal(size=(3, 1000))
    table, name = {"x": x, "y": x + noise}, "x" if by_hand else "y"
    table["guess"] = 0.5 + 0.7 * table[name] + 0.3 * error
    table[name] = np.where(np.arange(1000) < 150, table[name], np.nan)
    return slope(jaxroot.Predicted(table, **{name: "guess"}), by_hand).wald([1], 1)


def guessed_within_levels(rng, _):
    """Levels of 2 to 10 rows. The guess has a steeper slope in the larger ones."""
    level = np.repeat(np.arange(200), np.arange(200) % 9 + 2)
    x, noise, error = rng.normal(size=(3, len(level)))
    y = x + rng.normal(size=200)[level] + noise
    table = {"x": x, "level": level, "guess": 0.7 * y + 0.3 * error + x * (level % 9) / 20}
    table["y"] = np.where(rng.random(len(level)) < 0.4, y, np.nan)
    return estimate(OLS, jaxroot.Predicted(table, y="guess"), formula="y ~ x | level").wald([0], 1)


def guessed_with_spare_moments(rng, _):
    """The guess depends on an instrument, so its moments are at odds."""
    z, v, u, e, error = rng.normal(size=(5, 1000))
    x = z + v + u / 2 + e
    table = {"z": z, "v": v, "x": x, "guess": 0.7 * (x + u) + (error + z) / 3}
    table["y"] = np.where(np.arange(1000) < 300, x + u, np.nan)
    return jaxroot.gmm(moments, jaxroot.Predicted(table, y="guess"), np.zeros(2)).wald([1], 1)


def moments(row, theta):
    return jnp.array([1, row["z"], row["v"]]) * (row["y"] - theta[0] - theta[1] * row["x"])


def weak(rng, by_hand):
    """A first-stage F near 2: one instrument; or by hand two, in 60 clusters."""
    z, v, u, e = rng.normal(size=(4, 300))
    x = z / 17 + 0.9 * u + 0.4 * e
    table = {"z": z, "v": v, "x": x, "y": x + u * np.sqrt(1 + z**2), "g": np.arange(300) // 5}
    if by_hand:
        return jaxroot.gmm(moments, table, np.zeros(2), steps=1, clusters="g").score_test([1], 1)
    return estimate(OLS, table, formula="y ~ [x ~ z]", correction="HC0").score_test("x = 1")


def coverage(design: Callable, by_hand: bool, replications: int) -> dict:
    rng = np.random.default_rng(0)
    pvalues = np.array([design(rng, by_hand).pvalue for _ in range(replications)])
    given = pvalues[~np.isnan(pvalues)]
    return {
        "Coverage %": 100 * float(np.mean(given > 0.05)),
        "No interval": len(pvalues) - len(given),
    }


DESIGNS = simulations(
    __name__,
    "designs_coverage",
    """How often a 95% interval holds the true slope or effect, on 150 to 1,200 rows. With weak
    instruments it is the score interval.""",
)


def add(name: str, design: Callable, by_hand: bool, replications: int) -> None:
    label = f"{name}, {'own H' if by_hand else 'built in'}"
    DESIGNS.add(label, functools.partial(coverage, design, by_hand), (replications,))


BOTH_WAYS = {
    "`Survey`": surveyed,
    "`CrossFitted`": learnt,
    "`Predicted`": guessed,
    "a score test with weak instruments": weak,
    "`pool`": imputed,
    "a stack of formulas": stacked,
}
for name, design in BOTH_WAYS.items():
    add(name, design, False, 2000 if design is learnt else 1000)
    add(name, design, True, 1000)
add("`Predicted` with absorbed effects", guessed_within_levels, False, 500)
add("`Predicted` with `gmm`", guessed_with_spare_moments, True, 500)
add("`Survey` with replicate weights", replicated, False, 500)
add("`Survey` with replicate weights", replicated, True, 500)
