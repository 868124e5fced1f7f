"""How often 95% intervals cover the truth for GEE, conditional logistic and Cox regression."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy

import jaxroot
from benchmarks.coverage import simulate, simulations
from jaxroot import Grouped, models

TRUTH = np.array([0.5, -0.3])
IDS = np.repeat(np.arange(400), np.arange(400) % 4 + 2)


def interval(H, data, theta0=None, **options):
    return jaxroot.sandwich(H, data, jaxroot.solve(H, data, theta0), **options).interval()


def related(rng, ids):
    """Uniform numbers that are correlated within groups."""
    shared = rng.standard_normal(ids.max() + 1)[ids]
    return scipy.special.ndtr((shared + rng.standard_normal(len(ids))) / 2**0.5)


def on_groups(model, draw):
    fit = jax.jit(lambda X, y: interval(model, Grouped((X, y), IDS)))

    def replicate(rng):
        X = rng.standard_normal((len(IDS), 2))
        return [end[:2] for end in fit(X, 1.0 * draw(rng, X @ TRUTH))]

    return replicate


def marginal(rng, eta):
    return related(rng, IDS) < scipy.special.expit(eta)


def conditional(rng, eta):
    return rng.logistic(size=len(IDS)) < eta + rng.standard_normal(400)[IDS]


def observed(rng, uniform, eta):
    """Times in fiftieths of the baseline's mean, so that most are tied; and events."""
    death, last_seen = -np.log(uniform) / np.exp(eta), rng.exponential(2, len(eta))
    return np.ceil(50 * np.minimum(death, last_seen)), death <= last_seen


def cox(rng):
    X = rng.standard_normal((1000, 2))
    return interval(models.cox(), (X, *observed(rng, rng.random(1000), X @ TRUTH)))


def clustered_cox(rng):
    X = np.column_stack([rng.standard_normal(400)[IDS], rng.standard_normal(len(IDS))])
    return interval(models.cox(), (X, *observed(rng, related(rng, IDS), X @ TRUTH)), clusters=IDS)


def hazard(row, theta):
    w, a, time, event = row
    chance = jax.nn.sigmoid(theta["propensity"] @ jnp.stack([1.0, w]))
    return (a / chance + (1 - a) / (1 - chance)) * models.cox()((a, time, event), theta["hazard"])


def weighted_cox(rng):
    w = rng.standard_normal(1000)
    a = 1.0 * (rng.logistic(size=1000) < 0.6 * w)
    uniform = scipy.special.ndtr(0.8 * w + 0.6 * rng.standard_normal(1000))
    H = jaxroot.stack(hazard=hazard, propensity=models.logistic(intercept=True).on(0, 1))
    ends = interval(H, (w, a, *observed(rng, uniform, TRUTH[0] * a)))
    return [end["hazard"][None] for end in ends]


GROUPS = simulations(
    __name__,
    "groups_coverage",
    "95% intervals from `sandwich`, on 1,000 subjects or on 400 groups of 2 to 5.",
)
GROUPS.add("Cox", partial(simulate, cox, TRUTH), (2000,))
GROUPS.add("Cox, clustered", partial(simulate, clustered_cox, TRUTH), (2000,))
GROUPS.add("Cox, estimated weights", partial(simulate, weighted_cox, TRUTH[0]), (1000,))
for kind in ("independence", "exchangeable", "ar1", "unstructured"):
    gee = on_groups(models.gee("binomial", correlation=kind), marginal)
    GROUPS.add(f"GEE, {kind}", partial(simulate, gee, TRUTH), (2000,))
matched = on_groups(models.conditional_logistic(), conditional)
GROUPS.add("conditional logistic", partial(simulate, matched, TRUTH), (2000,))
