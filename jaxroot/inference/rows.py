"""Each row's influence on θ, a block at a time, so that no source is ever held whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.control import in_float64
from jaxroot.core.pytrees import static
from jaxroot.data.memory import Arrays
from jaxroot.data.slab import Batch, weigh
from jaxroot.data.source import Source
from jaxroot.equations.equation import Equation


class Block(NamedTuple):
    """Neighbouring rows. The estimate's error is about the sum of count·values over all blocks."""

    values: Array
    count: Array
    weight: Array


class ByRow(Protocol):
    """An `Influence`, or a correction of one."""

    @property
    def width(self) -> int: ...

    def __call__(self, batch: Batch) -> Block: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Influence:
    """bread·H for each row, times its share of the total weight."""

    equation: Equation
    theta: Array
    bread: Array  # −A⁻¹, or some combinations of its rows
    mass: Array  # the total weight
    centre: Array = 0.0  # taken from bread·H
    wide: bool = static(False)

    @property
    def width(self) -> int:
        if self.wide:
            return self.equation.value_width * len(self.bread)
        return max(self.equation.rows_width, len(self.bread))

    def shares(self, batch: Batch) -> Array:
        """The part of the total weight that one observation of each row has."""
        present = (batch.count != 0).astype(batch.count.dtype)
        return (present if batch.sampling is None else present * batch.sampling) / self.mass

    def __call__(self, batch: Batch) -> Block:
        if self.wide:
            # H is the derivative of Σ w·H in its row's weight, which needs no dense row.
            def total(weight: Array) -> Array:
                return self.equation.value(batch._replace(count=weight, sampling=None), self.theta)

            _, pull_back = jax.vjp(total, jnp.ones_like(batch.count))
            (values,) = jax.vmap(pull_back, out_axes=1)(self.bread)
        else:
            values = self.equation.rows(batch, self.theta) @ self.bread.T
        return Block(
            (values - self.centre) * self.shares(batch)[:, None], batch.count, batch.weight
        )


def total_weight(source: Source) -> Array:
    if not isinstance(source, Arrays):
        return source.total(weigh)[1]
    # A pass would copy every row into a slab, only to read its weight.
    weights = [np.asarray(x, float) for x in (source.count, source.sampling) if x is not None]
    return np.asarray(np.prod(weights, axis=0).sum() if weights else source.rows, source.dtype)


def influence_blocks(source: Source, influence: ByRow) -> Iterator[tuple[slice, Block]]:
    return ((at, in_float64(block)) for at, block in source.each_row(influence, influence.width))


def check_order(source: Source, influence: ByRow, option: str) -> None:
    """A Stream may shuffle its rows on each pass, which a use of their order cannot allow."""
    if source.rows is not None:
        return
    first, second = (next(influence_blocks(source, influence))[1].values for _ in range(2))
    if not np.allclose(first[: len(second)], second[: len(first)], 1e-3, 1e-3 * abs(first).max()):
        raise ValueError(f"{option} needs a Stream that gives its rows in one order on every pass.")
