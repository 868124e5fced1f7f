"""A hand-written H, against delicatessen, statsmodels, optimistix and the built-in models."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import jaxroot
from benchmarks import racing
from jaxroot import models


def logistic_H(row, theta):
    x, y = row
    return (y - jax.nn.sigmoid(x @ theta)) * x


def aipw_H(row, theta):
    w, a, y = row
    x = jnp.append(1.0, w)
    chance = jax.nn.sigmoid(x @ theta["propensity"])
    high, low = x @ theta["high"], x @ theta["low"]
    effect = high + a * (y - high) / chance - low - (1 - a) * (y - low) / (1 - chance)
    return {
        "ate": effect - theta["ate"],
        "propensity": (a - chance) * x,
        "high": a * (y - high) * x,
        "low": (1 - a) * (y - low) * x,
    }


def with_errors(H, data, start, tol=None) -> jaxroot.Inference:
    return jaxroot.sandwich(H, data, jaxroot.solve(H, data, start, tol=tol))


def peers(X: np.ndarray, y: np.ndarray) -> dict:
    """Functions from a tolerance to θ. All but optimistix also compute the sandwich."""
    start = np.zeros(X.shape[1])

    def delicatessen(tol):
        from delicatessen import MEstimator

        estimator = MEstimator(lambda theta: X.T * (y - scipy.special.expit(X @ theta)), start)
        estimator.estimate(tolerance=tol)
        return estimator.theta

    def statsmodels(tol):
        from statsmodels.api import Logit

        return Logit(y, X).fit(disp=False, tol=tol, cov_type="HC0").params

    def G(theta, data):
        return jax.vmap(logistic_H, (0, None))(data, theta).mean(axis=0)

    def optimistix(tol):
        import optimistix as optx

        return optx.root_find(G, optx.Newton(tol, tol), jnp.asarray(start), (X, y)).value

    return {peer.__name__: peer for peer in (delicatessen, statsmodels, optimistix)}


def logistic(peer: str, n: int, d: int, seed: int) -> dict:
    data = X, y = racing.regression("logistic", n, d, seed)
    call = jaxroot.solve if peer == "optimistix" else with_errors
    first, _ = racing.once(lambda: call(logistic_H, data, np.zeros(d)))
    accurate = racing.within(np.asarray(jaxroot.solve(models.logistic(), data).theta), X)
    ours, fit = racing.race(
        lambda tol: call(logistic_H, data, np.zeros(d), tol=tol), racing.OUR_TOLERANCES, accurate
    )
    theirs = {}
    if racing.installed(peer):
        theirs[peer] = racing.race(peers(X, y)[peer], racing.PEER_TOLERANCES, accurate)[0]
    work = "root" if peer == "optimistix" else "root and sandwich"
    row = {"work": f"{work}, {n:,}×{d}", **racing.versus(ours, theirs, first)}
    row |= {"passes": float(fit.passes)} if peer == "optimistix" else {}
    read = racing.seconds(lambda: X @ np.ones(d))
    return row | {"reads of X": ours / read}


def aipw(n: int, d: int) -> dict:
    X, a = racing.regression("logistic", n, d)
    y = X @ (1 / np.abs(X).mean(axis=0)) / d + a + np.random.default_rng(1).standard_normal(n)
    data = np.ascontiguousarray(X[:, 1:]), a, y
    start = {"ate": 0.0, **dict.fromkeys(["propensity", "high", "low"], np.zeros(d))}
    runs = [
        lambda: with_errors(aipw_H, data, start),
        lambda: with_errors(models.aipw(), data, None),
    ]
    np.testing.assert_allclose(*(run().stderr["ate"] for run in runs), rtol=1e-5)
    ours, built_in = map(racing.seconds, runs)
    return {"work": f"AIPW, {n:,}×{d}", "jaxroot s": ours, "time over built-in": ours / built_in}


def many_fits(count: int) -> dict:
    X, y = racing.regression("logistic", count * 500, 5)
    X, y = X.reshape(count, 500, 5), y.reshape(count, 500)
    fit_all = jax.jit(
        jax.vmap(lambda *data: with_errors(logistic_H, data, np.zeros(5), 1e-6).stderr)
    )
    (first, errors), theirs = racing.once(lambda: fit_all(X, y)), {}
    if racing.installed("statsmodels"):
        from statsmodels.api import Logit

        def loop():
            options = {"disp": False, "cov_type": "HC0", "tol": 1e-3}
            return [Logit(b, a).fit(**options).bse for a, b in zip(X, y, strict=True)]

        np.testing.assert_allclose(errors, loop(), rtol=1e-5)
        theirs["statsmodels"] = racing.seconds(loop)
    ours = racing.seconds(lambda: fit_all(X, y))
    return {"work": f"{count:,} fits of 500×5", **racing.versus(ours, theirs, first)}


def bootstrap(draws: int) -> dict:
    data = X, y = racing.regression("logistic", 500, 5)

    def ours() -> jax.Array:
        fit = jaxroot.solve(logistic_H, data, np.zeros(5))
        return jaxroot.bootstrap(logistic_H, data, fit, draws=draws).stderr

    (first, errors), theirs = racing.once(ours), {}
    if racing.installed("statsmodels"):
        from statsmodels.api import Logit

        def loop() -> np.ndarray:
            start = Logit(y, X).fit(disp=False).params
            resamples = np.random.default_rng(0).integers(500, size=(draws, 500))
            fits = (Logit(y[i], X[i]).fit(start, disp=False, tol=1e-3) for i in resamples)
            return np.std([fit.params for fit in fits], axis=0)

        np.testing.assert_allclose(errors, loop(), rtol=5 / draws**0.5)
        theirs["statsmodels"] = racing.seconds(loop)
    work = f"{draws:,} refits of 500×5"
    return {"work": work, **racing.versus(racing.seconds(ours), theirs, first)}


def median(n: int, d: int, seed: int) -> dict:
    """scikit-learn's linear program takes minutes at these sizes, so only statsmodels is raced."""
    data = X, y = racing.regression("least squares", n, d, seed)

    def ours() -> jaxroot.Inference:
        return with_errors(models.quantile(), data, None)

    (first, fit), theirs = racing.once(ours), {}
    if racing.installed("statsmodels"):
        from statsmodels.api import QuantReg

        peer = QuantReg(y, X).fit()
        assert np.abs(y - X @ np.asarray(fit.theta)).sum() <= np.abs(peer.resid).sum() * (1 + 1e-8)
        theirs["statsmodels"] = racing.seconds(lambda: QuantReg(y, X).fit().bse)
    row = {"work": f"median, {n:,}×{d}", **racing.versus(racing.seconds(ours), theirs, first)}
    return row | {"passes": float(jaxroot.solve(models.quantile(), data).passes)}


def run(quick: bool) -> list[dict]:
    jobs = [
        (logistic, "delicatessen", 150_000, 24, 0),
        (logistic, "delicatessen", 100_000, 30, 1),
        (logistic, "statsmodels", 60_000, 300, 0),
        (logistic, "statsmodels", 100_000, 200, 1),
        (logistic, "optimistix", 150_000, 24, 0),
        (aipw, 150_000, 24),
        (many_fits, 2000),
        (bootstrap, 2000),
        (median, 200_000, 12, 0),
        (median, 300_000, 8, 1),
    ]
    if quick:
        jobs = [(logistic, peer, 1000, 5, 0) for peer in peers(np.ones((1, 1)), np.ones(1))]
        jobs += [(aipw, 1000, 5), (many_fits, 10), (bootstrap, 50), (median, 1000, 5, 0)]
    return [racing.afresh(quick, *job) for job in jobs]
