"""Large float32 fits on the accelerator, beside the peers that are installed."""

import time
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks import problems
from benchmarks.accelerator.bandwidth import bandwidth, pass_seconds
from benchmarks.accelerator.peers import JAX, by_cuml, minimisers
from benchmarks.racing import REPEATED, Peer, Race, close, repeated, seconds
from benchmarks.speed import crossover
from benchmarks.tables import Case, Table
from benchmarks.workers import Session
from jaxroot import models


def within_its_share(case: Case, session: Session) -> dict:
    """One race may take 75 s, so that its slow peers leave time for the others."""
    return repeated(case, replace(session, deadline=min(session.deadline, time.monotonic() + 75)))


RACES = Table(
    __name__,
    "accelerator_races",
    f"""Generated data in float32, which lies on the device, but for jaxroot's sparse rows and ids.
    {REPEATED} Each side gets the loosest tolerance that gives θ to 3e-3 of its largest entry, or on
    sparse rows the objective to 1e-4. optax, optimistix and PyTorch run L-BFGS. Only "With errors"
    includes a covariance. "GB/s" is the fastest plain read of as many bytes as X has. A share is
    the rate at which X is read, once for each pass, over that.""",
    within_its_share,
    x64=False,
    budget=220,
)
CROSSOVER = Table(__name__, "accelerator_crossover", crossover.METHOD, x64=False, budget=40)
TOLERANCES, NEAR = [10.0**-k for k in range(4)], 3e-3


def race(H, data, start, X, peers: list[Peer], agrees, **covariance) -> Race:
    def extra(taken: float, passes: float) -> dict:
        is_dense = isinstance(X, jax.Array)
        size = X.nbytes if is_dense else X.data.nbytes + X.indices.nbytes
        read = size / bandwidth(size)
        figures = {"GB/s": size / read / 1e9, "Share, whole fit": passes * read / taken}
        if H is problems.logistic_H:
            figures["Share, gradient pass"] = read / pass_seconds(*data)
        if is_dense:
            (fit := partial(problems.with_errors, H, data, start, **covariance))()
            figures["With errors s"] = seconds(fit)
        return figures

    def ours(tol=None):
        return jaxroot.solve(H, data, start, tol=tol, progress=False)

    jax.block_until_ready(X)
    return Race((), ours, peers, agrees, TOLERANCES, extra)


def logistic(n: int, d: int) -> Race:
    @jax.jit
    def draw(keys):
        X = jax.random.normal(keys[0], (n, d)) + jax.random.normal(keys[1], (n, 1))
        chance = jax.nn.sigmoid(X @ jax.random.normal(keys[2], (d,)) / np.sqrt(2 * d))
        scales = 10 ** jax.random.uniform(keys[3], (d,), minval=-0.5, maxval=0.5)
        return X * scales, jax.random.bernoulli(keys[4], chance).astype(X.dtype)

    def loss(xp, theta, X, y):
        eta = xp.matmul(X, theta)
        return (xp.softplus(eta) - y * eta).mean()

    X, y = draw(jax.random.split(jax.random.key(0), 5))
    peers = [*minimisers(loss, d, X, y), by_cuml(X, y)]
    return race(problems.logistic_H, (X, y), jnp.zeros(d), X, peers, problems.within(NEAR, X))


def sparse(n: int, d: int) -> Race:
    def loss(xp, theta, values, rows, columns, y):
        eta = xp.sum_by(values * xp.take(theta, columns), rows, n)
        return (xp.softplus(eta) - y * eta).mean() + (theta**2).sum() / (2 * n)

    X, y = (part.astype("f4") for part in problems.clicks(n, d))
    entries = X.tocoo()
    peers = [*minimisers(loss, d, entries.data, *entries.coords, y), by_cuml(X, y, 1 / n)]
    agrees = problems.as_low(partial(problems.logistic_loss, X, y, l2=1 / n), 1e-4)
    return race(models.logistic(1 / n), (X, y), None, X, peers, agrees)


def cox(n: int, d: int) -> Race:
    def loss(xp, theta, X, event, place, deaths):
        """Breslow's partial likelihood. A time's `place` counts from the latest."""
        eta = xp.matmul(X, theta)
        at_risk = xp.sum_by(xp.exp(eta), place, len(deaths)).cumsum(0)
        return ((deaths * xp.log(at_risk / n)).sum() - (event * eta).sum()) / n

    X, times, event = (part.astype("f4") for part in problems.survival_times(n, d))
    place = np.unique(-times, return_inverse=True)[1]
    data = jax.device_put((X, times, event))
    peers = minimisers(loss, d, data[0], event, place, np.bincount(place, event))
    return race(models.cox("breslow"), data, None, data[0], peers, close(NEAR))


@partial(jax.jit, static_argnums=0)
def by_projections(counts: tuple, X, y, ids: tuple, sweeps: int) -> jax.Array:
    """Least squares, after taking each effect's means out in turn."""

    def sweep(_, Z):
        for level, size in zip(ids, sizes, strict=True):
            Z -= (JAX.sum_by(Z, level, len(size)) / jnp.maximum(size, 1)[:, None])[level]
        return Z

    sizes = [jnp.bincount(level, length=count) for level, count in zip(ids, counts, strict=True)]
    Z = jax.lax.fori_loop(0, sweeps, sweep, jnp.column_stack([X, y]))
    sums = JAX.matmul(Z.T, Z)[:-1]
    return jnp.linalg.solve(sums[:, :-1], sums[:, -1])


def absorbed(n: int, d: int) -> Race:
    def loss(xp, theta, X, y, worker, firm):
        """In the slopes and the effects, which are scaled to about the same curvature."""
        eta = xp.matmul(X, theta[:d]) + counts[0] ** 0.5 * xp.take(theta[d:], worker)
        eta = eta + counts[1] ** 0.5 * xp.take(theta[d + counts[0] :], firm)
        return ((y - eta) ** 2).mean() / 2

    def projected(_, tol):
        return by_projections(counts, X, y, placed, tol)

    X, y, *ids = problems.panel("least_squares", n, d)
    X, y, *placed = jax.device_put((X.astype("f4", order="C"), y.astype("f4"), *ids))
    counts = tuple(int(level.max()) + 1 for level in ids)
    peers = [
        Peer(
            "alternating projections in JAX", "jax", projected, [1, 2, 4, 8, 16, 32], compiles=True
        )
    ]
    peers += minimisers(loss, d + sum(counts), X, y, *placed)
    model, data = models.least_squares(), jaxroot.Absorbed((X, y), tuple(ids))

    def agrees(theta, exact):
        return close(NEAR)(theta[:d], exact)

    return race(model, data, None, X, peers, agrees, clusters=ids[0])


RACES.add("logistic, like HIGGS and epsilon", logistic, (11_000_000, 28), (400_000, 2000))
RACES.add("Cox", cox, (2_000_000, 20))
RACES.add("absorbed workers and firms", absorbed, (5_000_000, 10))
RACES.add("sparse logistic, like avazu", sparse, (4_000_000, 1_000_000), quick=(1000, 3000))
CROSSOVER.add("least squares", crossover.measure, (1_000_000, 64), (50_000, 1024))
