"""One epoch of SGD with a hand-written H, against scikit-learn's SGDClassifier."""

import jax
import numpy as np

import jaxroot
from benchmarks.racing import afresh, installed, once, regression, seconds, versus

STEP = 1e-3


def H(row, theta):
    x, y = row
    return (y - jax.nn.sigmoid(x @ theta)) * x


def measure(n: int, d: int, seed: int) -> list[dict]:
    """Both sides shuffle and take the same step for each sample. The losses show equal work."""
    X, y = regression("logistic", n, d, seed)
    X = X / np.sqrt(np.mean(X**2, axis=0)) / d**0.25

    def loss(theta: np.ndarray) -> float:
        return float(np.mean(np.logaddexp(0, (1 - 2 * y) * (X @ np.asarray(theta)))))

    def ours(k: int) -> jax.Array:
        method = jaxroot.SGD(STEP, batch_size=k, reduction="sum")
        return jaxroot.iterate(H, (X, y), np.zeros(d), method, n // k, every=n // k).theta

    firsts, peers, losses = {k: once(lambda k=k: ours(k))[0] for k in (1, 32)}, {}, {}
    if installed("sklearn"):
        from sklearn.linear_model import SGDClassifier

        settings = {"penalty": None, "fit_intercept": False, "max_iter": 1, "tol": None}
        peer = SGDClassifier("log_loss", learning_rate="constant", eta0=STEP, **settings)
        losses = {"scikit-learn loss": loss(peer.fit(X, y).coef_[0])}
        peers = {"scikit-learn": seconds(lambda: peer.fit(X, y).coef_)}
    return [
        {"n": n, "d": d, "rows a step": k, "loss": loss(ours(k)[0]), **losses}
        | versus(seconds(lambda k=k: ours(k)), peers, firsts[k])
        for k in (1, 32)
    ]


def run(quick: bool) -> list[dict]:
    shapes = [(50_000, 28)] if quick else [(1_000_000, 10), (1_000_000, 28), (100_000, 500)]
    return [
        row for seed, shape in enumerate(shapes) for row in afresh(quick, measure, *shape, seed)
    ]
