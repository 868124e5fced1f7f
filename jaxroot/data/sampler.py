"""Rows that are simulated rather than stored."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.data.resident import Resident
from jaxroot.data.source import Opened, open_data
from jaxroot.data.span import Span, joined
from jaxroot.data.table import read_table
from jaxroot.data.walk import LONGEST_EPOCH, Cursor, as_key, keys_at, walk_over
from jaxroot.data.weighted import Weighted
from jaxroot.equations.graph import Traced, trace
from jaxroot.methods.base import check_count
from jaxroot.numerics.control import is_traced


@dataclass(frozen=True, eq=False)
class Sampler:
    """Fresh rows from a distribution that can be simulated, for `SGD`, `EpochGD` and `OnePass`.

    `draw(key)` is a JAX function that returns one row. The method's `key` decides the draws.
    `solve` uses `rows` of them, once each, unless `max_steps` or `epochs` asks SGD for another
    number. Its residual is the distance from the root of those same rows.

    >>> coin = jaxroot.Sampler(lambda key: jax.random.bernoulli(key, 0.25))
    >>> print(jaxroot.solve(lambda x, p: x - p, coin, 0.5, jaxroot.OnePass()).theta.round(2))
    0.25
    """

    draw: Callable[[Array], Any]
    _: KW_ONLY
    rows: int = 100_000

    def __post_init__(self) -> None:
        if not callable(self.draw):
            raise TypeError(f"Sampler needs a function draw(key), not {type(self.draw).__name__}.")
        check_count(self.rows, "rows")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draws:
    """A Sampler's source, and once it has a key, its walk. No epoch repeats another."""

    draw: Traced
    wanted: Any  # the rows that `solve` draws
    dtype: Any = field(metadata={"static": True})
    key: Any = None
    length: Any = LONGEST_EPOCH

    compiled = True
    rows = mean_weight = None

    @property
    def row_size(self) -> int:
        return sum(node.size for node in self.draw.graph.outputs)

    def take(self, cursor: Cursor, size: int) -> Batch:
        cursors = cursor.plus(jnp.arange(size), self.length)
        leaves = jax.vmap(self.draw)(keys_at(as_key(self.key), cursors))
        return Batch(leaves, jnp.ones(size, self.dtype), None, cursors.position)

    def first(self, rows: Any) -> tuple["Draws", int, Any]:
        """A walk and a number of its epochs that hold `rows` rows, and those rows as a source."""
        epochs = 1 if is_traced(rows) else max(-(-int(rows) // LONGEST_EPOCH), 1)
        xp: Any = jnp if is_traced(rows) else np
        walk = replace(self, length=xp.clip(rows // epochs, 1, LONGEST_EPOCH).astype(np.int32))
        spans = [Span(walk, np.int32(0), walk.length, np.int32(epoch)) for epoch in range(epochs)]
        return walk, epochs, joined(spans)

    def total(self, function: Callable[..., Any], *args: Any, width: int = 1) -> Any:
        raise _no_total()

    def thinned(self, stride: int) -> "Draws":
        raise _no_total()

    def pieces(self) -> Iterator[Resident]:
        """No row is stored, so a search for a faulty one finds none."""
        return iter(())


def _no_total() -> TypeError:
    return TypeError(
        "A Sampler has no fixed rows to sum over. Solve with SGD(), EpochGD(...) or OnePass(), "
        "whose solution has its own `.interval()`. For other methods, `sandwich`, `stability` or "
        "the derivative of a root, draw arrays first: jax.vmap(draw)(jax.random.split(key, n))."
    )


@walk_over.register
def _walk(source: Draws, order: str, key: Any) -> Draws:
    return replace(source, key=key)


@open_data.register
def _open(data: Sampler, prepare: Callable[[Any, bool], Any], mesh: Any = None) -> Opened:
    if mesh is not None:
        raise ValueError("A Sampler has no stored rows to share out, so it takes no `mesh`.")
    schemas = []

    def leaves(draw: Callable[[Array], Any], key: Array) -> list[Array]:
        if isinstance(row := draw(key), Weighted):
            raise TypeError("A Sampler's rows cannot be Weighted: multiply H by the weight.")
        rows = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row)
        table = read_table(rows, lambda rows: prepare(rows, False))
        schemas.append(table.schema)
        shapes = zip(table.leaves, table.schema.shapes, strict=True)
        return [jnp.asarray(leaf[0], shape.dtype) for leaf, shape in shapes]

    draw = trace(jax.tree_util.Partial(leaves, data.draw), jax.eval_shape(jax.random.key, 0))
    return Opened(schemas[0], lambda dtype: Draws(draw, float(data.rows), dtype))
