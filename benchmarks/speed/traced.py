"""Solves inside `jit`, `vmap` and `grad`, against optimistix's Newton on the mean of the same H."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.problems import logistic_H, regression
from benchmarks.racing import FIRST_CALLS, Peer, Race, fastest, first_call_timings, versus
from benchmarks.tables import Case, Table
from benchmarks.workers import Session


def first_and_later(case: Case, session: Session) -> dict:
    def later(call, _):
        return 1e3 * min(call().seconds for _ in range(9))

    ours, theirs = first_call_timings(case, session, later)
    best = fastest(theirs)
    times = {"Later ms": ours.later, "Its later ms": best and theirs[best].later}
    return {"First call s": ours.seconds} | versus(ours, theirs) | times


TRACED = Table(
    __name__,
    "traced",
    f"""Each job is one jitted function, and the peer is optimistix's Newton on the mean of the same
    H. {FIRST_CALLS} A later call is the best of nine.""",
    first_and_later,
)


def by_jaxroot(H, data, start):
    return jaxroot.solve(H, data, start).theta


def by_optimistix(optx, H, data, start):
    def G(theta, data):
        return H(theta) if data is None else jax.vmap(H, (0, None))(data, theta).mean(axis=0)

    return optx.root_find(G, optx.Newton(1e-9, 1e-9), start, data, throw=False).value


def race(job: Callable, *data) -> Race:
    """`job(root)` is the function to compile, where `root(H, data, start)` solves."""

    @functools.cache
    def theirs(optx):
        return jax.jit(job(functools.partial(by_optimistix, optx)))

    peer = Peer("optimistix", "optimistix", lambda optx, *data: theirs(optx)(*data))
    return Race(jax.device_put(data), jax.jit(job(by_jaxroot)), [peer])


def tuning(n: int, d: int) -> Race:
    def loss(root, l2, X, y):
        def H(row, theta):
            return logistic_H(row, theta) - l2 * theta

        eta = X[::3] @ root(H, (X[1::3], y[1::3]), jnp.zeros(d))
        return jnp.mean(jax.nn.softplus(eta) - y[::3] * eta)

    X, y = regression("logistic", n, d)
    return race(lambda root: jax.grad(functools.partial(loss, root)), 0.1, X, y)


def studies(count: int, n: int, d: int) -> Race:
    def study(root, *data):
        theta = root(logistic_H, data, jnp.zeros(d))
        if root is by_jaxroot:
            return jaxroot.sandwich(logistic_H, data, theta).stderr
        rows = jax.vmap(logistic_H, (0, None))
        bread = jnp.linalg.inv(jax.jacfwd(lambda at: rows(data, at).sum(axis=0))(theta))
        return jnp.linalg.norm(rows(data, theta) @ bread.T, axis=0)

    X, y = regression("logistic", count * n, d)
    data = X.reshape(count, n, d), y.reshape(count, n)
    return race(lambda root: jax.vmap(functools.partial(study, root)), *data)


def layer(count: int, units: int) -> Race:
    def loss(root, W, U):
        def one(u):
            return root(lambda z: jnp.tanh(W @ z + u) - z, None, jnp.zeros(units))

        return jnp.sum(jax.vmap(one)(U) ** 2)

    rng = np.random.default_rng(0)
    W, U = rng.normal(size=(units, units)) / (2 * units**0.5), rng.normal(size=(count, units))
    return race(lambda root: jax.grad(functools.partial(loss, root)), W, U)


TRACED.add("the gradient of a validation loss in `l2`", tuning, (3000, 12))
TRACED.add(
    "logistic regressions with errors, by `vmap`", studies, (1000, 200, 5), quick=(4, 200, 5)
)
TRACED.add("the gradient through fixed points z = tanh(Wz + u)", layer, (100, 32), quick=(4, 3))
