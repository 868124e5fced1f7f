"""Hazan and Kale's EPOCH-GD, for strongly convex losses on a bounded set."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, Scalar, xp
from jaxroot.core.checks import check_positive
from jaxroot.core.control import choose
from jaxroot.core.counter import Counter
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.core.shuffle import Key
from jaxroot.methods.base import Method
from jaxroot.methods.stochastic import BatchSums, Projection, Stochastic, flat_projection

_FIRST_LENGTH, _LONGEST = 4, 2**30


class EpochGDState(NamedTuple):
    mean: Array  # of the last whole epoch
    offsets: Array  # the sum of this epoch's points less `mean`, which keeps digits in float32
    done: Array
    length: Array


@settings
@dataclass(frozen=True)
class EpochGD(Stochastic):
    """Projected SGD in epochs of 4, 8, 16, … updates, with steps of 1/lam, 1/(2·lam), ….

    Each epoch restarts from the mean of the points at which the one before took its gradients, and
    the last such mean is the estimate, of `solve` and of `iterate`. Rows are drawn with
    replacement. After T updates the expected excess risk is at most 16Γ²/(lam·T), which
    `jaxroot.theory.epoch_gd_bound` gives.

    Args:
        lam: λ, such that the excess risk is at least (λ/2)·‖θ − θ*‖² on the set.
        projection: A function of θ that projects on a bounded convex set, such as
            `optax.projections.projection_l2_ball`. Without a bound the first steps can overflow.
        batch_size: The samples that each gradient is the mean of.
        key: A `jax.random.key` or a seed. The default is 0.

    >>> method = jaxroot.EpochGD(1.0, lambda theta: jnp.clip(theta, -1, 1))
    >>> print(jaxroot.iterate(lambda theta: -theta, None, 1.0, method, 12, every=4).theta * 4096)
    [1024. 1024.  255.]
    """

    lam: Scalar
    projection: Projection
    _: KW_ONLY
    batch_size: int = static(1)
    key: Key = None

    order = "replace"

    def __post_init__(self) -> None:
        if self.lam is None or self.projection is None:
            raise TypeError("EpochGD needs `lam`, and a `projection` on a bounded convex set.")
        check_positive(self.lam, "lam")
        self.check()

    def bind(self, layout: Layout) -> Method:
        return replace(self, projection=flat_projection(self.projection, layout))

    def start(self, theta: Array) -> tuple[Array, EpochGDState]:
        theta, zeros = self.projection(theta), xp.zeros_like(theta)
        return theta, EpochGDState(theta, zeros, np.int32(0), np.int32(_FIRST_LENGTH))

    def rate(self, count: Counter, dtype: DType) -> Array:
        return jnp.asarray(_FIRST_LENGTH / (self.lam * self.batch_size), dtype)

    def move(
        self, theta: Array, memory: EpochGDState, sums: BatchSums, rate: Array
    ) -> tuple[Array, EpochGDState]:
        length = memory.length.astype(theta.dtype)
        offsets, done = memory.offsets + (theta - memory.mean), memory.done + 1
        moved = self.projection(theta + rate / length * sums(theta)[0])
        mean = memory.mean + offsets / length
        longer = 2 * jnp.minimum(memory.length, _LONGEST // 2)
        restart = mean, EpochGDState(mean, jnp.zeros_like(theta), jnp.int32(0), longer)
        go_on = moved, memory._replace(offsets=offsets, done=done)
        return choose(done == memory.length, restart, go_on)

    def answer(self, theta: Array, memory: EpochGDState) -> Array:
        return memory.mean
