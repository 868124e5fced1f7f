"""How often the intervals of one-pass methods cover the truth, over replications under `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.coverage import covering, simulations
from benchmarks.problems import logistic_H, with_errors

TRUTH = np.array([0.5, 1.0, -1.0])
# Replications in one call, which bounds the memory.
GROUP = 250


def draw(key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.split(key)
    X = jax.random.normal(first, (n, len(TRUTH))).at[:, 0].set(1)
    return X, jax.random.bernoulli(second, jax.nn.sigmoid(X @ TRUTH)).astype(X.dtype)


def solved(method, **options):
    return lambda data: jaxroot.solve(logistic_H, data, 0 * TRUTH, method).interval(**options)


def measure(interval, replications: int) -> dict:
    def replicate(key):
        return jnp.stack(interval(draw(key, 10_000)))

    keys = jax.random.split(jax.random.key(0), replications)
    if replications < GROUP:  # too few to repay compiling
        return covering([replicate(key) for key in keys], TRUTH)
    return covering(jax.lax.map(replicate, keys, batch_size=GROUP), TRUTH)


ONLINE = simulations(
    __name__,
    "online_coverage",
    """95% intervals for a logistic regression with 3 parameters and 10,000 rows. A run that fails
    its check gives no interval, and coverage is among the others.""",
)
BY_HAND = jaxroot.SGD(lambda t: 0.5 * jnp.power(1.0 + t, -0.505), average=True, epochs=1)
INTERVALS = {
    "`sandwich`": lambda data: with_errors(logistic_H, data, 0 * TRUTH).interval(),
    "`OnePass()`": solved(jaxroot.OnePass()),
    "`SGD(epochs=1)`, plug-in": solved(jaxroot.SGD(epochs=1), kind="plug-in"),
    "`SGD(epochs=1)`, random scaling": solved(jaxroot.SGD(epochs=1), kind="random-scaling"),
    "step 0.5·t^−0.505, plug-in": solved(BY_HAND, kind="plug-in"),
    "step 0.5·t^−0.505, random scaling": solved(BY_HAND, kind="random-scaling"),
}
for name, interval in INTERVALS.items():
    ONLINE.add(name, partial(measure, interval), (2000,))
