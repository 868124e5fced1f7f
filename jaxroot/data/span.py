"""Parts of a walk as sources, so that a pilot sample can be solved like any other data."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxroot.data.resident import Resident, add_compensated
from jaxroot.data.walk import Cursor

T = TypeVar("T")

_CHUNK_NUMBERS, _CHUNK_ROWS = 2**20, 512


class _Part:
    rows = None

    def pieces(self) -> Iterator[Resident]:
        raise TypeError("A part of the data is only summed over.")

    def thinned(self, stride: int) -> Any:
        raise TypeError("A part of the data is only summed over.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span(_Part):
    """The samples from `first` up to `last` of one epoch. One program serves spans of any size."""

    walk: Any
    first: Any
    last: Any
    epoch: Any = 0
    compiled = True

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        return _total(self, function, args, width)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Joined(_Part):
    spans: list[Span]
    compiled = False

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        return functools.reduce(add, (s.total(function, *args, width=width) for s in self.spans))


def joined(spans: list[Span], traced: bool = True) -> Any:
    """Outside `jit` Python drives the passes, and then a solve takes all its sums on each one."""
    return _Joined(spans) if spans[1:] or not traced else spans[0]


@jax.jit
def add(first: T, second: T) -> T:
    return jax.tree.map(jnp.add, first, second)


@functools.partial(jax.jit, static_argnames=("function", "width"))
def _total(span: Span, function: Callable[..., T], args: tuple[Any, ...], width: int) -> T:
    fitting = max(_CHUNK_NUMBERS // max(width, span.walk.row_size), 1)
    size = min(2 ** int(math.log2(fitting)), _CHUNK_ROWS)

    def part(number: Any) -> T:
        start = jnp.asarray(span.first + number * size, jnp.int32)
        batch = span.walk.take(Cursor(span.epoch, start), size)
        count = jnp.where(start + jnp.arange(size) < span.last, batch.count, 0)
        return function(batch._replace(count=count), *args)

    with jax.default_matmul_precision("highest"):
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
        chunks = (span.last - span.first + size - 1) // size
        return lax.fori_loop(
            0, chunks, lambda number, sums: add_compensated(sums, part(number)), (zeros, zeros)
        )[0]
