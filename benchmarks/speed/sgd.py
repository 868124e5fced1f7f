"""Epochs of SGD, against scikit-learn's, and against the full batch."""

from functools import partial

import numpy as np

import jaxroot
from benchmarks.problems import logistic_H, logistic_loss, standardised
from benchmarks.racing import REPEATED, Peer, Race, repeated, seconds
from benchmarks.tables import Table

EPOCH = Table(
    __name__,
    "sgd_epoch",
    f"""One epoch with a hand-written logistic H. {REPEATED} Both sides take the rows in the same
    kind of order, take the same step for each sample, and end at losses within 0.001.""",
    repeated,
)
BATCHES = Table(
    __name__,
    "batch_sizes",
    """The distance from the root of least squares, as epochs go by. Summed blocks all take one step
    for each sample, and the full batch takes its best step.""",
    quick_cases=1,
)
STEP = 1e-3


def epoch(order: str, block: int, n: int, d: int) -> Race:
    def ours(*data):
        method = jaxroot.SGD(STEP, batch_size=block, reduction="sum", order=order)
        return jaxroot.iterate(logistic_H, data, np.zeros(d), method, n // block, every=n // block)

    def theirs(linear_model, X, y):
        options = {"penalty": None, "fit_intercept": False, "max_iter": 1, "tol": None}
        options |= {"learning_rate": "constant", "eta0": STEP, "shuffle": order == "shuffle"}
        return linear_model.SGDClassifier("log_loss", random_state=0, **options).fit(X, y).coef_

    def agrees(theta, exact):
        return abs(logistic_loss(X, y, theta) - logistic_loss(X, y, exact)) < 0.001

    X, y = standardised("logistic", n, d)
    X /= d**0.25
    return Race((X, y), ours, [Peer("`SGDClassifier`", "sklearn.linear_model", theirs)], agrees)


def errors(block: int | None, n: int, d: int) -> dict:
    def path():
        return jaxroot.iterate(model, data, None, method, 4 * updates, every=updates).theta

    rng, model = np.random.default_rng(0), jaxroot.models.least_squares()
    X = rng.normal(size=(n, d)) + 0.3 * rng.normal(size=(n, 1))
    data = X, X @ rng.normal(size=d) + rng.normal(size=n)
    root = jaxroot.solve(model, data)
    if block:
        method, updates = jaxroot.SGD(2e-4, batch_size=block, reduction="sum"), n // block
    else:
        method, updates = jaxroot.FixedPoint(jaxroot.stability(model, data, root).best_step), 1
    gaps = np.linalg.norm(np.asarray(path()) - np.asarray(root.theta), axis=1)
    figures = {f"Error after {epochs}": gaps[epochs - 1] for epochs in (1, 2, 4)}
    return figures | {"Seconds an epoch": seconds(path) / 4}


SHAPES = (800_000, 37), (100_000, 200)
EPOCH.add("one row a step, in the order given", partial(epoch, "cycle", 1), *SHAPES)
EPOCH.add("blocks of 32, in the order given", partial(epoch, "cycle", 32), *SHAPES)
EPOCH.add("one row a step, shuffled", partial(epoch, "shuffle", 1), (1_000_000, 28))
EPOCH.add("blocks of 32, shuffled", partial(epoch, "shuffle", 32), (1_000_000, 28))
for size in (1, 64, 512):
    BATCHES.add(f"blocks of {size}", partial(errors, size), (2**18, 28))
BATCHES.add("the full batch", partial(errors, None), (2**18, 28))
