"""Incremental Newton over growing batches, which reads each row once.

Each batch is summed at the θ of its day and stands in by its linearisation from then on. What that
leaves out is estimated on the pilot, which is kept: the equation that is solved is

    G(θ) ≈ Gₚ(θ) + Σ_b (mass_b/mass)·[(G_b − Gₚ)(θ_b) + (A_b − Aₚ)(θ_b)·(θ − θ_b)].
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.checks import check_count, refuse_wide
from jaxroot.core.matrices import Jacobian
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.core.shuffle import Key, check_key
from jaxroot.methods.base import Method

# The `Sums` of an equation: n, mass, value, jacobian and meat.
Sums: TypeAlias = Any


class OnePassState(NamedTuple):
    theta: Array
    plain: Sums  # over every row so far, linearised to θ
    proxy: Sums  # the same, with the pilot standing in for each batch
    steps: Array


@settings
@dataclass(frozen=True)
class OnePass(Method):
    """Newton steps over growing batches. It reads the data once, and brings its covariance.

    A pilot of the first rows is held and solved, and is enlarged until it determines every
    parameter well. Each later batch is a quarter of the rows seen. Arrays are read in a shuffled
    order; a stream should come in a random one. H must be smooth. The solution has `cov`, `stderr`
    and `interval()`.

    Args:
        pilot: The rows in the first pilot; by default 64 for each parameter, and at least 1,024.
        key: A `jax.random.key` or a seed, for the order and for a `Sampler`. The default is 0.

    >>> fit = jaxroot.solve(lambda x, theta: x - theta, np.arange(5001.0), 0.0, jaxroot.OnePass())
    >>> print(fit.theta.round(6), fit.passes)
    2500.0 1.0
    """

    _: KW_ONLY
    pilot: int | None = static(None)
    key: Key = None

    stochastic = True

    def __post_init__(self) -> None:
        if self.pilot is not None:
            check_count(self.pilot, "pilot")
        check_key(self.key)

    def bind(self, layout: Layout) -> Method:
        refuse_wide(layout.size, layout.dtype, self.name, "SGD() and LBFGS() need none.")
        return self

    def init(self, theta: Array, pilot: Sums) -> OnePassState:
        """Here and below, sums are at the state's θ."""
        return OnePassState(theta, pilot, pilot, np.int32(0))

    def update(
        self, state: OnePassState, batch: Sums, pilot: Sums, max_steps: Array | int
    ) -> OnePassState:
        """Take in a batch, and make a Newton step."""
        plain = jax.tree.map(xp.add, state.plain, batch)
        proxy = jax.tree.map(xp.add, state.proxy, _scaled(pilot, batch.mass))
        sums = self.result(state._replace(plain=plain, proxy=proxy), pilot)
        jacobian = Jacobian.of(sums.jacobian)
        moves = (state.steps < max_steps) & jacobian.full_rank
        theta = state.theta + xp.where(moves, jacobian.newton(sums.value), 0)
        shift = theta - state.theta
        return OnePassState(theta, _moved(plain, shift), _moved(proxy, shift), state.steps + moves)

    def result(self, state: OnePassState, pilot: Sums) -> Sums:
        """The sums that a second pass would find."""
        plain, now = state.plain, _scaled(pilot, state.plain.mass)
        sums = jax.tree.map(lambda plain, now, then: plain + (now - then), plain, now, state.proxy)
        return sums._replace(n=plain.n, mass=plain.mass)


def _moved(sums: Sums, shift: Array) -> Sums:
    return sums._replace(value=sums.value + sums.jacobian @ shift)


def _scaled(sums: Sums, mass: Array) -> Sums:
    return jax.tree.map(lambda total: total * (mass / sums.mass), sums)
