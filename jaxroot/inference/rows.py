"""Each row's influence on θ, a block at a time, so that no source is ever held whole."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxroot.data.batch import Batch
from jaxroot.data.resident import Resident, weigh
from jaxroot.data.source import Source
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import precisely
from jaxroot.inference.algebra import fetched
from jaxroot.numerics.control import is_traced


class Block(NamedTuple):
    """Neighbouring rows. The estimate's error is about the sum of count·values over all blocks."""

    values: Any
    count: Any
    weight: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Influence:
    """bread·H for each row, times its share of the total weight."""

    equation: Equation
    theta: Array
    bread: Array  # −A⁻¹, or some combinations of its rows
    mass: Array  # the total weight
    centre: Any = 0.0  # taken from bread·H
    wide: bool = field(default=False, metadata={"static": True})

    @property
    def width(self) -> int:
        if self.wide:
            return self.equation.value_width * len(self.bread)
        return max(self.equation.rows_width, len(self.bread))

    def shares(self, batch: Batch) -> Array:
        """The part of the total weight that one observation of each row has."""
        return (
            jnp.ones_like(batch.count) if batch.sampling is None else batch.sampling
        ) / self.mass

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
    return source.total(weigh)[1]


def spans(source: Source) -> Iterator[tuple[Resident, slice]]:
    """Each piece of the source, and where its real rows lie among all the rows."""
    start = 0
    for piece in source.pieces():
        real = piece.real_rows if source.rows is None else min(piece.length, source.rows - start)
        yield piece, slice(start, start + real)
        start += real


def blocks(source: Source, function: Any, width: int | None = None) -> Iterator[tuple[slice, Any]]:
    """`function(batch)` for all the rows in order, with their places. `function` is a pytree.

    Concrete blocks are NumPy's and the size of a chunk. Traced, each piece is one block.
    """
    for piece, span in spans(source):
        size, real = piece.chunk_rows(width or function.width), span.stop - span.start
        for start in range(0, real, size):
            begin = min(start, piece.length - size)
            found = _window(piece, function, begin, size)
            if is_traced(found) and size < real:
                yield span, _cut(_all_windows(piece, function, size), 0, real)
                break
            stop = min(start + size, real)
            found = _cut(
                found if is_traced(found) else jax.device_get(found), start - begin, stop - begin
            )
            yield slice(span.start + start, span.start + stop), found


def influence_blocks(source: Source, influence: Any) -> Iterator[tuple[slice, Block]]:
    return ((span, fetched(block)) for span, block in blocks(source, influence))


def check_order(source: Source, influence: Influence, option: str) -> None:
    """A Stream may shuffle its rows on each pass, which a use of their order cannot allow."""
    if source.compiled:
        return
    first, second = (next(blocks(source, influence))[1].values for _ in range(2))
    if not np.allclose(first[: len(second)], second[: len(first)], 1e-3, 1e-3 * abs(first).max()):
        raise ValueError(f"{option} needs a Stream that gives its rows in one order on every pass.")


def _cut(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda rows: rows[start:stop], tree)


@functools.partial(jax.jit, static_argnames="size")
@precisely
def _window(piece: Resident, function: Callable[[Batch], Any], start: Any, size: int) -> Any:
    return function(piece.window(0 if size == piece.length else start, size))


def _all_windows(piece: Resident, function: Callable[[Batch], Any], size: int) -> Any:
    starts = np.minimum(np.arange(0, piece.length, size), piece.length - size)
    repeated = len(starts) * size - piece.length
    return jax.tree.map(
        lambda x: jnp.concatenate([x[:-1].reshape(-1, *x.shape[2:]), x[-1, repeated:]]),
        lax.map(lambda start: _window(piece, function, start, size), starts),
    )
