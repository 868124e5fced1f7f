"""What jaxroot's checks and conveniences cost, beside the same work without them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.problems import logistic_H, regression, standardised, with_errors
from benchmarks.racing import REPEATED, Peer, Race, close, repeated
from benchmarks.speed.crossover import descend, factorise
from benchmarks.tables import Table
from jaxroot import models

OVERHEAD = Table(
    __name__,
    "overhead",
    f"{REPEATED} The races against bare JAX are on JAX arrays, and the peer is one jitted program.",
    repeated,
)


def normal_equations(n: int, d: int) -> Race:
    def ours(*data):
        return jaxroot.solve(models.least_squares(), data, None, jaxroot.NormalEquations())

    peer = Peer("a jitted Cholesky solve", "jax", lambda _, X, y: factorise(X, y), compiles=True)
    return Race(jax.device_put(standardised("least squares", n, d)), ours, [peer])


def descent(n: int, d: int) -> Race:
    def ours(*data):
        method = jaxroot.FixedPoint(1 / d)
        return jaxroot.iterate(models.least_squares(), data, None, method, 20, every=20).last

    peer = Peer(
        "a hand-written `scan`", "jax", lambda _, X, y: descend(X, y, 1 / d, 20), compiles=True
    )
    return Race(jax.device_put(standardised("least squares", n, d)), ours, [peer])


def default_errors(n: int, d: int) -> Race:
    def ours(*data, **options):
        return jaxroot.estimate(models.logistic(), data, **options).stderr

    peer = Peer(
        "the same with HC0",
        "jaxroot",
        lambda _, *data: ours(*data, correction="HC0"),
        compiles=True,
    )
    return Race(regression("logistic", n, d), ours, [peer], close(0.05))


def aipw_H(row, theta):
    w, a, y = row
    x = jnp.append(1.0, w)
    chance = jax.nn.sigmoid(x @ theta["propensity"])
    high, low = x @ theta["high"], x @ theta["low"]
    effect = high + a * (y - high) / chance - low - (1 - a) * (y - low) / (1 - chance)
    return {
        "ate": effect - theta["ate"],
        "propensity": logistic_H((x, a), theta["propensity"]),
        "high": a * (y - high) * x,
        "low": (1 - a) * (y - low) * x,
    }


def aipw(n: int, d: int) -> Race:
    def built_in(_, *data):
        return with_errors(models.aipw(), data).stderr["ate"]

    X, a = regression("logistic", n, d)
    y = X @ (1 / np.abs(X).mean(axis=0)) / d + a + np.random.default_rng(1).standard_normal(n)
    start = {"ate": 0.0, **dict.fromkeys(["propensity", "high", "low"], np.zeros(d))}
    return Race(
        (np.ascontiguousarray(X[:, 1:]), a, y),
        lambda *data: with_errors(aipw_H, data, start).stderr["ate"],
        [Peer("`models.aipw`", "jaxroot", built_in, compiles=True)],
    )


def penalties(count: int, n: int, d: int) -> Race:
    def fit(l2, *data):
        return jaxroot.solve(models.logistic(l2), data).theta

    def loop(_, *data):
        return np.array([fit(l2, *data) for l2 in l2s])

    l2s = np.geomspace(1e-4, 1e-1, count)
    ours = partial(jax.vmap(fit, (0, None, None)), l2s)
    return Race(
        standardised("logistic", n, d),
        ours,
        [Peer("a loop", "jaxroot", loop, compiles=True)],
        close(1e-3),
    )


SHAPES = (280_000, 40), (24_000, 400)
OVERHEAD.add("`NormalEquations`, checked", normal_equations, *SHAPES)
OVERHEAD.add("20 steps of gradient descent", descent, *SHAPES)
OVERHEAD.add("`estimate` with its default errors", default_errors, (500_000, 40))
OVERHEAD.add("AIPW written by hand", aipw, (150_000, 24))
OVERHEAD.add("values of `l2`, by `vmap`", penalties, (8, 30_000, 100), quick=(2, 1000, 5))
