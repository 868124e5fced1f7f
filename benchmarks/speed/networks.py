"""Adam on a small network, against the two loops that an optax user would write."""

import itertools
from functools import partial

import jax
import numpy as np
import optax

import jaxroot
from benchmarks.racing import REPEATED, Peer, Race, repeated
from benchmarks.tables import Table

NETWORKS = Table(
    __name__,
    "networks",
    f"""Adam on a ReLU network with one hidden layer, in float32, from NumPy's arrays. {REPEATED}
    One optax loop scans each epoch, and the other calls a jitted step. All end at about the same
    loss. `solve` also checks where it ends.""",
    repeated,
    size="Rows × inputs × units × outputs",
    quick=(640, 5, 4, 3),
    x64=False,
)
ADAM = optax.adam(1e-3)


def predict(theta: list, x: jax.Array) -> jax.Array:
    (W, b), (V, c) = theta
    return jax.nn.relu(x @ W + b) @ V + c


def loss(row: tuple, theta: list) -> jax.Array:
    """Of one row, or the mean over a batch."""
    return optax.softmax_cross_entropy_with_integer_labels(predict(theta, row[0]), row[1]).mean()


@jax.jit
def step(carry: tuple, batch: tuple) -> tuple:
    theta, state = carry
    move, state = ADAM.update(jax.grad(loss, argnums=1)(batch, theta), state, theta)
    return optax.apply_updates(theta, move), state


@jax.jit
def scanned_epoch(carry: tuple, X: jax.Array, y: jax.Array, batches: jax.Array) -> tuple:
    return jax.lax.scan(lambda c, rows: (step(c, (X[rows], y[rows])), None), carry, batches)[0]


def stepped_epoch(carry: tuple, X: np.ndarray, y: np.ndarray, batches: np.ndarray) -> tuple:
    for rows in batches:
        carry = step(carry, (X[rows], y[rows]))
    return carry


def random_network(widths: tuple[int, ...], seed: int) -> list:
    rng = np.random.default_rng(seed)
    shapes = itertools.pairwise(widths)
    return [(rng.standard_normal(s, "f4") / s[0] ** 0.5, np.zeros(s[1], "f4")) for s in shapes]


def training(is_checked: bool, batch: int, epochs: int, n: int, *widths: int) -> Race:
    """The labels are those of another network."""

    def ours(*data):
        if is_checked:
            return jaxroot.solve(H, data, start, method)
        steps = epochs * n // batch
        return jaxroot.iterate(H, data, start, method, steps, every=steps).last

    def looped(epoch, place, _, *data):
        rng, carry, data = np.random.default_rng(0), (start, ADAM.init(start)), place(data)
        for _ in range(epochs):
            carry = epoch(carry, *data, rng.permutation(n)[: n // batch * batch].reshape(-1, batch))
        return carry[0]

    def agrees(theta, exact):
        return 0.8 < jax.jit(loss)((X, y), theta) / jax.jit(loss)((X, y), exact) < 1.25

    X = np.random.default_rng(0).standard_normal((n, widths[0]), "f4")
    y = np.asarray(jax.jit(predict)(random_network(widths, 1), X)).argmax(axis=1)
    H, start = jaxroot.from_loss(loss), random_network(widths, 0)
    method = jaxroot.SGD(optimizer=ADAM, batch_size=batch, epochs=epochs)
    peers = [
        Peer(
            "optax, scanned", "optax", partial(looped, scanned_epoch, jax.device_put), compiles=True
        ),
        Peer("optax, by steps", "optax", partial(looped, stepped_epoch, tuple), compiles=True),
    ]
    return Race((X, y), ours, peers, agrees)


def arriving(batch: int, n: int, *widths: int) -> Race:
    def fed(update, state, X, y):
        for first in range(0, n, batch):
            state = update(state, (X[first : first + batch], y[first : first + batch]))
        return state

    def theirs(_, *data):
        return fed(step, (start, ADAM.init(start)), *data)[0]

    start, race = random_network(widths, 0), training(False, batch, 1, n, *widths)
    learner = jaxroot.Online(jaxroot.from_loss(loss), jaxroot.SGD(optimizer=ADAM))
    return race._replace(
        ours=partial(fed, learner.update, learner.init(start)),
        peers=[Peer("optax, by steps", "optax", theirs, compiles=True)],
    )


SMALL, LARGE = ((32_000, 20, 32, 3), (32_000, 123, 16, 2)), (30_000, 784, 256, 10)
NETWORKS.add("`iterate`, 1,000 steps of 32 rows", partial(training, False, 32, 1), *SMALL)
NETWORKS.add("`iterate`, 2 epochs in batches of 128", partial(training, False, 128, 2), LARGE)
NETWORKS.add("`solve`, the same", partial(training, True, 128, 2), LARGE)
NETWORKS.add("`Online`, an epoch in batches of 128", partial(arriving, 128), SMALL[0], LARGE)
