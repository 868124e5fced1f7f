"""How often the intervals of one-pass methods cover the truth, over replications under `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.coverage import covering, simulations
from benchmarks.problems import logistic_H, with_errors

TRUTH = np.array([0.5, 1.0, -1.0])
SAMPLES, DISCOUNT, REWARDS = 10_000, 0.7, np.array([1.0, 0.0, -1.0])
MOVES = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]])
VALUES = np.linalg.solve(np.eye(3) - DISCOUNT * MOVES, REWARDS)
SLOW = jaxroot.SGD(5 / SAMPLES, average=True)
# Replications in one call, which bounds the memory.
GROUP = 250


def draw(key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.split(key)
    X = jax.random.normal(first, (n, len(TRUTH))).at[:, 0].set(1)
    return X, jax.random.bernoulli(second, jax.nn.sigmoid(X @ TRUTH)).astype(X.dtype)


def on_rows(interval):
    return lambda key: interval(draw(key, SAMPLES))


def solved(method, **options):
    return on_rows(
        lambda data: jaxroot.solve(logistic_H, data, 0 * TRUTH, method).interval(**options)
    )


def learnt(data):
    def update(state, batch):
        return learner.update(state, batch), None

    method = jaxroot.SGD(lambda t: 2 * jnp.power(1.0 + t, -0.55), average=True)
    learner = jaxroot.Online(logistic_H, method)
    batches = jax.tree.map(lambda leaf: leaf.reshape(-1, 10, *leaf.shape[1:]), data)
    return learner.result(jax.lax.scan(update, learner.init(0 * TRUTH), batches)[0]).interval()


def temporal_difference(row, values):
    here, there, reward = row
    return (reward + DISCOUNT * there @ values - here @ values) * here


def along_a_chain(method, key):
    def move(state, chance):
        return jnp.sum(chance > jnp.cumsum(MOVES, axis=1)[state, :-1]), state

    first, second = jax.random.split(key)
    states = jax.lax.scan(move, 0, jax.random.uniform(first, (SAMPLES + 1,)))[1]
    features = jax.nn.one_hot(states, len(REWARDS))
    rewards = features[:-1] @ REWARDS + jax.random.normal(second, (SAMPLES,))
    data = features[:-1], features[1:], rewards
    return jaxroot.solve(temporal_difference, data, 0 * REWARDS, method).interval()


def robbins_monro(key):
    H = jaxroot.keyed(lambda theta, key: (jax.random.exponential(key) > theta) - 0.5, key)
    method = jaxroot.SGD(lambda t: jnp.power(1.0 + t, -0.6), average=True)
    return jaxroot.solve(H, None, 0.0, method, max_steps=SAMPLES).interval()


def about_zero(theta, key):
    return jax.random.normal(key) - theta


def slowly(key):
    """From the truth itself, so that no drift shows how slow the constant step is."""
    H = jaxroot.keyed(about_zero, key)
    return jaxroot.solve(H, None, 0.0, SLOW, max_steps=SAMPLES).interval()


def learnt_slowly(key):
    """The same by `Online`, which has no root to compare its path with."""
    learner = jaxroot.Online(jaxroot.keyed(about_zero, key), SLOW)
    state = jax.lax.fori_loop(0, SAMPLES, lambda _, state: learner.update(state), learner.init(0.0))
    return learner.result(state).interval()


def measure(interval, truth, replications: int) -> dict:
    def replicate(key):
        return jnp.stack(interval(key))

    keys = jax.random.split(jax.random.key(0), replications)
    if replications < GROUP:  # too few to repay compiling
        return covering([replicate(key) for key in keys], truth)
    return covering(jax.lax.map(replicate, keys, batch_size=GROUP), truth)


ONLINE = simulations(
    __name__,
    "online_coverage",
    """95% intervals from 10,000 samples: for a logistic regression with 3 parameters, for the
    values of a Markov chain's 3 states by TD learning in the order given, and for a mean or a
    median with no data. A run that fails its check gives no interval, and coverage is among the
    others.""",
)
BY_HAND = jaxroot.SGD(lambda t: 0.5 * jnp.power(1.0 + t, -0.505), average=True, epochs=1)
INTERVALS = {
    "`sandwich`": on_rows(lambda data: with_errors(logistic_H, data, 0 * TRUTH).interval()),
    "`OnePass()`": solved(jaxroot.OnePass()),
    "`SGD(epochs=1)`, plug-in": solved(jaxroot.SGD(epochs=1), kind="plug-in"),
    "`SGD(epochs=1)`, random scaling": solved(jaxroot.SGD(epochs=1), kind="random-scaling"),
    "step 0.5·t^−0.505, plug-in": solved(BY_HAND, kind="plug-in"),
    "step 0.5·t^−0.505, random scaling": solved(BY_HAND, kind="random-scaling"),
    "`Online`, batches of 10, step 2·t^−0.55": on_rows(learnt),
}
for name, interval in INTERVALS.items():
    ONLINE.add(name, partial(measure, interval, TRUTH), (2000,))
for name, step in {"`SGD(epochs=1)`": None, "step t^−0.505": lambda t: (1.0 + t) ** -0.505}.items():
    method = jaxroot.SGD(step, order="cycle", average=True, epochs=1)
    ONLINE.add(f"TD, {name}", partial(measure, partial(along_a_chain, method), VALUES), (2000,))
ONLINE.add("Robbins–Monro, a memory of a fifth", partial(measure, slowly, 0.0), (2000,))
ONLINE.add("the same by `Online`", partial(measure, learnt_slowly, 0.0), (2000,))
ONLINE.add("Robbins–Monro, step t^−0.6", partial(measure, robbins_monro, np.log(2)), (2000,))
