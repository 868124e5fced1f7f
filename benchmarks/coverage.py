"""How often nominal 95% intervals cover the truth, over replications that run under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot

TRUTH = np.array([0.5, 1.0, -1.0])
# Replications in one call, which bounds the memory.
GROUP = 250


def H(row, theta):
    x, y = row
    return (y - jax.nn.sigmoid(x @ theta)) * x


def draw(key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.split(key)
    X = jax.random.normal(first, (n, len(TRUTH))).at[:, 0].set(1)
    return X, jax.random.bernoulli(second, jax.nn.sigmoid(X @ TRUTH)).astype(X.dtype)


def sandwich(data):
    return {"sandwich": jaxroot.sandwich(H, data, jaxroot.solve(H, data, 0 * TRUTH)).interval()}


def one_pass(data):
    return {"OnePass": jaxroot.solve(H, data, 0 * TRUTH, jaxroot.OnePass()).interval()}


def averaged(name: str, method: jaxroot.SGD):
    def intervals(data):
        fit = jaxroot.solve(H, data, 0 * TRUTH, method)
        kinds = "plug-in", "random-scaling"
        return {f"{kind}, {name}": fit.interval(kind=kind) for kind in kinds}

    return intervals


def measure(intervals, n: int, replications: int) -> list[dict]:
    """A run whose check fails gives no interval. Coverage is among the others."""
    keys = jax.random.split(jax.random.key(0), replications).reshape(-1, min(GROUP, replications))
    replicate = jax.jit(jax.vmap(lambda key: intervals(draw(key, n))))
    found = jax.tree.map(lambda *parts: np.concatenate(parts), *map(replicate, keys))
    rows = []
    for name, (lower, upper) in found.items():
        given = np.isfinite(lower).all(axis=1)
        covered = ((lower < TRUTH) & (upper > TRUTH))[given]
        rows.append(
            {"interval": name, "n": n, "replications": replications}
            | {"with no interval": int(np.sum(~given)), "coverage %": float(100 * covered.mean())}
            | {"worst parameter %": float(100 * covered.mean(axis=0).min())}
            | {"mean width": float(np.mean((upper - lower)[given]))}
        )
    return rows


def run(quick: bool) -> list[dict]:
    by_hand = jaxroot.SGD(lambda t: 0.5 * jnp.power(1.0 + t, -0.505), average=True, epochs=1)
    if quick:
        return measure(averaged("step 0.5·t^−0.505", by_hand), 10_000, 50)
    tuned = averaged("self-tuned", jaxroot.SGD(epochs=1))
    kinds = sandwich, one_pass, tuned, averaged("step 0.5·t^−0.505", by_hand)
    return [row for intervals in kinds for row in measure(intervals, 10_000, 2000)]
