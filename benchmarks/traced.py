"""Solves inside `jit`, `vmap` and `grad`, against optimistix's Newton on the mean of the same H."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.racing import afresh, installed, once, regression, seconds


def by_jaxroot(H, data, start):
    return jaxroot.solve(H, data, start).theta


def by_optimistix(H, data, start):
    import optimistix

    def G(theta, data):
        return H(theta) if data is None else jax.vmap(H, (0, None))(data, theta).mean(axis=0)

    return optimistix.root_find(G, optimistix.Newton(1e-9, 1e-9), start, data, throw=False).value


def logistic(row, theta):
    return row[0] * (row[1] - jax.nn.sigmoid(row[0] @ theta))


def tuning(root, quick):
    """The gradient of a validation loss in l2."""
    X, y = regression("logistic", 300 if quick else 3000, 12)

    def loss(l2, X, y):
        def H(row, theta):
            return logistic(row, theta) - l2 * theta

        eta = X[::3] @ root(H, (X[1::3], y[1::3]), jnp.zeros(12))
        return jnp.mean(jax.nn.softplus(eta) - y[::3] * eta)

    return jax.grad(loss), (0.1, X, y)


def studies(root, quick):
    """Many logistic regressions of 200 × 5, each with its standard errors."""
    X, y = regression("logistic", (10 if quick else 1000) * 200, 5)

    def study(*data):
        theta = root(logistic, data, jnp.zeros(5))
        if root is by_jaxroot:
            return jaxroot.sandwich(logistic, data, theta).stderr
        rows = jax.vmap(logistic, (0, None))
        bread = jnp.linalg.inv(jax.jacfwd(lambda at: rows(data, at).sum(axis=0))(theta))
        return jnp.linalg.norm(rows(data, theta) @ bread.T, axis=0)

    return jax.vmap(study), (X.reshape(-1, 200, 5), y.reshape(-1, 200))


def layer(root, quick):
    """The gradient through z = tanh(Wz + u), for a batch of u."""
    rng, units = np.random.default_rng(0), 4 if quick else 32
    W, U = rng.normal(size=(units, units)) / (2 * units**0.5), rng.normal(size=(100, units))

    def loss(W, U):
        def one(u):
            return root(lambda z: jnp.tanh(W @ z + u) - z, None, jnp.zeros(units))

        return jnp.sum(jax.vmap(one)(U) ** 2)

    return jax.grad(loss), (W, U)


def timed(job, root, quick):
    if root is by_optimistix:
        importlib.import_module("optimistix")  # outside the clock, as jaxroot is
    function, arguments = job(root, quick)
    function, arguments = jax.jit(function), jax.device_put(arguments)
    first, result = once(lambda: function(*arguments))
    return first, seconds(lambda: function(*arguments), repeats=9), np.asarray(result)


def run(quick: bool) -> list[dict]:
    rows = []
    for job in (tuning, studies, layer):
        first, later, ours = afresh(quick, timed, job, by_jaxroot, quick)
        rows.append({"job": job.__name__, "first call s": first, "later ms": 1e3 * later})
        if installed("optimistix"):
            first, later, theirs = afresh(quick, timed, job, by_optimistix, quick)
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-7)
            rows[-1] |= {"optimistix first s": first, "optimistix later ms": 1e3 * later}
    return rows
