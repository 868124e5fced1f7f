"""How fast the device reads its memory, and what share of that a gradient pass reaches."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.problems import logistic_H
from benchmarks.racing import seconds

WIDTH = 1024
# Each takes in v, which changes with every turn, so that no compiler can read A only once.
READERS = [
    lambda A, v: jnp.matmul(A, v, precision="highest").max(),
    lambda A, v: (A * v).sum(axis=1).max(),
    lambda A, v: (A * v).sum(axis=0).max(),
]


@cache
def bandwidth(size: int) -> float:
    """Bytes a second, by the fastest of several ways to read an array of `size` bytes.

    A probe of the data's own size meets the same caches as the data. It reads many times in one
    program, so that the time is not that of a launch.
    """

    @partial(jax.jit, static_argnums=0)
    def read(reader, A):
        return jax.lax.fori_loop(0, turns, lambda _, v: v + 1e-9 * reader(A, v), A[0])

    rows = max(size // (4 * WIDTH), 1)
    # Not a constant, which a card may store compressed.
    A = jnp.sin(jnp.arange(rows, dtype="f4")[:, None] + jnp.arange(WIDTH, dtype="f4"))
    turns = int(np.clip(1e10 // A.nbytes, 10, 200))
    times = [_warm_seconds(partial(read, reader, A)) for reader in READERS]
    if next(iter(A.devices())).platform == "cpu":  # there, jaxroot may read by BLAS
        on_host = np.asarray(A)
        times.append(seconds(lambda: [on_host @ on_host[0] for _ in range(turns)][-1]))
    return turns * A.nbytes / min(times)


def pass_seconds(X: jax.Array, y: jax.Array, steps: int = 200) -> float:
    """Of a step of gradient descent, with its share of the time that a call takes to start."""
    given = logistic_H, (X, y), jnp.zeros(X.shape[1]), jaxroot.FixedPoint(1e-3), steps
    return _warm_seconds(lambda: jaxroot.iterate(*given, every=steps).theta) / steps


def _warm_seconds(work) -> float:
    jax.block_until_ready(work())
    return seconds(work)
