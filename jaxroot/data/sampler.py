"""Rows that are simulated rather than stored."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, PyTree, Scalar, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import Driver, known
from jaxroot.core.pytrees import static
from jaxroot.core.shuffle import LONGEST_EPOCH, Cursor, Key, as_key, keys_at
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.numbering import numbered
from jaxroot.data.row_order import RowOrder, Span
from jaxroot.data.slab import Kernel, Slab, power_of_two
from jaxroot.data.source import Source
from jaxroot.data.tables.table import Schema, Table, read_table
from jaxroot.data.weighted import Weighted

# The most rows and numbers that one call from the host draws.
_ROWS, _NUMBERS = 2**13, 2**18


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

    draw: Callable[[Array], PyTree]
    _: KW_ONLY
    rows: int = 100_000

    def __post_init__(self) -> None:
        if not callable(self.draw):
            raise TypeError(f"Sampler needs a function draw(key), not {type(self.draw).__name__}.")
        check_count(self.rows, "rows")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draws(Source, RowOrder):
    """A Sampler's source, which is its own order. No epoch repeats another."""

    draw: Traced
    wanted: int = static()  # the rows that `solve` draws
    dtype: DType = static()
    driver: Driver = static()
    epochs_per_pass: int = static(0)  # none, until `first` has fixed the rows
    key: Key = None
    length: Array = np.int32(LONGEST_EPOCH)
    first_epoch: Array = np.int32(0)

    mean_weight = None

    def first(self, samples: Scalar, key: Key) -> "Draws":
        """So many rows, as data with a fixed root."""
        epochs = max(-(-int(known(samples) or 1) // LONGEST_EPOCH), 1)
        length = xp.clip(samples // epochs, 1, LONGEST_EPOCH).astype(np.int32)
        return replace(self, epochs_per_pass=epochs, key=key, length=length)

    def epochs(self) -> Iterator[RowOrder]:
        return (replace(self, first_epoch=np.int32(n)) for n in range(self.epochs_per_pass))

    def capacity(self, least: int) -> int:
        if self.driver is Driver.TRACED:
            return least
        row_size = sum(node.size for node in self.draw.graph.outputs)
        return max(min(power_of_two(_NUMBERS // max(row_size, 1)), _ROWS), least)

    def take(self, cursor: Cursor, samples: Array | int, capacity: int) -> Slab:
        return _drawn(self, cursor, samples, capacity=capacity)

    def subtotals(self, kernel: Kernel[PyTree], args: PyTree, width: int) -> Iterator[PyTree]:
        if not self.epochs_per_pass:
            raise TypeError(
                "A Sampler has no fixed rows to sum over, and nor has a keyed H with no data. "
                "Solve with SGD(), EpochGD(...) or OnePass(), whose solution has its own "
                "`.interval()`. For other methods, `sandwich` or the derivative of a root, draw "
                "arrays first: jax.vmap(draw)(jax.random.split(key, n))."
            )
        for epoch in self.epochs():
            yield from Span(epoch, np.int32(0), self.length).subtotals(kernel, args, width)

    def for_host(self) -> "Draws":
        return replace(self, driver=Driver.HOST)


@compiled
def _drawn(draws: Draws, cursor: Cursor, samples: Array | int, *, capacity: int) -> Slab:
    epoch, position = cursor.plus(jnp.arange(capacity), draws.length)
    keys = keys_at(as_key(draws.key), Cursor(draws.first_epoch + epoch, position))
    span = jnp.array([0, samples], np.int32)
    return Slab(jax.vmap(draws.draw)(keys), None, None, capacity, draws.dtype, span)


def drawn(
    source: Source, key: Key, samples: Scalar | None = None, epochs: Scalar | None = None
) -> Source:
    """With a Sampler's rows fixed: so many `samples`, or `epochs` times as many as it gives."""
    if not isinstance(source, Draws):
        return source
    if samples is None:
        samples = float(source.wanted) * (1 if epochs is None else epochs)
    return source.first(samples, key)


def traced_draw(
    sampler: Sampler, prepare: Callable[[PyTree], PyTree], is_numbered: bool
) -> tuple[Traced, Schema]:
    """A function from a key to the checked leaves of one row, and what that row looks like.

    The words of that key serve as the row's number.
    """
    schemas = []

    def leaves(draw: Callable[[Array], PyTree], key: Array) -> list[Array]:
        if isinstance(row := draw(key), Weighted):
            raise TypeError("A Sampler's rows cannot be Weighted: multiply H by the weight.")
        table = Table([])
        if row is not None or not is_numbered:
            table = read_table(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row), prepare)
        schemas.append(schema := numbered(table.schema) if is_numbered else table.schema)
        found = [*(leaf[0] for leaf in table.leaves), jax.random.key_data(key)[:2]]
        return [jnp.asarray(x, shape.dtype) for x, shape in zip(found, schema.shapes, strict=False)]

    draw = trace(jax.tree_util.Partial(leaves, sampler.draw), jax.eval_shape(jax.random.key, 0))
    return draw, schemas[0]
