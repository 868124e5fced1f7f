"""A hand-written H, and many fits at once, against the packages that users would otherwise take."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxroot
from benchmarks.problems import as_low, logistic_H, reads, regression, with_errors, within
from benchmarks.racing import OUR_TOLERANCES, PEER_TOLERANCES, REPEATED, Peer, Race, close, repeated
from benchmarks.tables import Table
from jaxroot import models

BY_HAND = Table(
    __name__,
    "by_hand",
    f"""{REPEATED} In the races of a logistic H, each side gets the loosest tolerance that gives θ
    to 1e-6 of its largest entry, with the columns standardised.""",
    repeated,
)


def by_delicatessen(delicatessen, X, y, tol):
    start = np.zeros(X.shape[1])
    estimator = delicatessen.MEstimator(lambda theta: X.T * (y - expit(X @ theta)), start)
    estimator.estimate(tolerance=tol)
    return estimator.theta


def by_statsmodels(sm, X, y, tol):
    return sm.Logit(y, X).fit(disp=False, tol=tol, cov_type="HC0").params


def G(theta, data):
    return jax.vmap(logistic_H, (0, None))(data, theta).mean(axis=0)


def by_optimistix(optx, X, y, tol):
    return optx.root_find(G, optx.Newton(tol, tol), jnp.zeros(X.shape[1]), (X, y)).value


DELICATESSEN = Peer("delicatessen", "delicatessen", by_delicatessen, PEER_TOLERANCES)
STATSMODELS = Peer("statsmodels, HC0", "statsmodels.api", by_statsmodels, PEER_TOLERANCES)
OPTIMISTIX = Peer("optimistix, Newton", "optimistix", by_optimistix, PEER_TOLERANCES, compiles=True)


def logistic(call, peer: Peer, n: int, d: int) -> Race:
    def ours(*data, tol=None):
        return call(logistic_H, data, np.zeros(d), tol=tol)

    X, y = regression("logistic", n, d)
    return Race((X, y), ours, [peer], within(1e-6, X), OUR_TOLERANCES, reads(X))


def median(n: int, d: int) -> Race:
    """scikit-learn's linear program takes minutes at these sizes, so only statsmodels is raced."""
    X, y = regression("least squares", n, d)
    peer = Peer("statsmodels", "statsmodels.api", lambda sm, X, y: sm.QuantReg(y, X).fit().params)
    agrees = as_low(lambda theta: np.abs(y - X @ theta).sum(), 1e-6)
    return Race((X, y), lambda *data: with_errors(models.quantile(), data), [peer], agrees)


def many_fits(count: int, n: int, d: int) -> Race:
    def loop(sm, X, y):
        options = {"disp": False, "cov_type": "HC0", "tol": 1e-3}
        return np.array([sm.Logit(b, a).fit(**options).bse for a, b in zip(X, y, strict=True)])

    X, y = regression("logistic", count * n, d)
    ours = jax.vmap(lambda *data: with_errors(logistic_H, data, np.zeros(d), 1e-6).stderr)
    peer = Peer("a statsmodels loop", "statsmodels.api", loop)
    return Race((X.reshape(count, n, d), y.reshape(count, n)), jax.jit(ours), [peer])


def bootstrap(draws: int, n: int, d: int) -> Race:
    def ours(*data):
        fit = jaxroot.solve(logistic_H, data, np.zeros(d))
        return jaxroot.bootstrap(logistic_H, data, fit, draws=draws).stderr

    def loop(sm, X, y):
        start = sm.Logit(y, X).fit(disp=False).params
        resamples = np.random.default_rng(0).integers(len(y), size=(draws, len(y)))
        fits = (sm.Logit(y[i], X[i]).fit(start, disp=False, tol=1e-3) for i in resamples)
        return np.std([fit.params for fit in fits], axis=0)

    peer = Peer("a statsmodels loop", "statsmodels.api", loop)
    return Race(regression("logistic", n, d), ours, [peer], close(5 / draws**0.5))


TALL = 150_000, 24
BY_HAND.add("own H with errors", partial(logistic, with_errors, DELICATESSEN), TALL, (100_000, 30))
BY_HAND.add("the same, wide", partial(logistic, with_errors, STATSMODELS), (60_000, 300))
BY_HAND.add("own H, root alone", partial(logistic, jaxroot.solve, OPTIMISTIX), TALL)
BY_HAND.add("median with errors", median, (200_000, 12))
BY_HAND.add("fits with errors, by `vmap`", many_fits, (2000, 500, 5), quick=(4, 200, 5))
BY_HAND.add("refits of a bootstrap", bootstrap, (2000, 500, 5), quick=(50, 1000, 5))
