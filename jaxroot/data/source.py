"""What every kind of data offers, and how to open one."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax

from jaxroot.data.reader import FRESH, Reader
from jaxroot.data.resident import Resident
from jaxroot.data.stream import Stream
from jaxroot.data.streamed import Streamed
from jaxroot.data.table import Schema, Table, read_table

T = TypeVar("T")


class Source(Protocol):
    """Rows that can be summed over. A source is a pytree."""

    @property
    def compiled(self) -> bool:
        """Whether a pass can run inside a compiled program. If not, Python drives it."""

    @property
    def rows(self) -> int | None:
        """The number of rows, if it is known without reading them."""

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        """The sum of `function(batch, *args)`, which holds `width` numbers for each row."""

    def pieces(self) -> Iterator[Resident]:
        """One pass, in order, as parts that each fit on a device.

        A part may end in padding, past its `real_rows`. Wait for the work on one part before
        starting that on the next, or JAX's queue of calls will hold many of them in memory.
        """

    def thinned(self, stride: int) -> "Source":
        """One row in every `stride`. Only needed where `rows` is known."""


@dataclass(frozen=True)
class Opened:
    """Checked data, not yet on a device: the precision to place it in depends on θ₀."""

    schema: Schema
    place: Callable[[Any], Source]  # from the dtype of the sums
    table: Table | None = None  # all the rows, if they are in memory


@functools.singledispatch
def open_data(data: Any, prepare: Callable[[Any, bool], Any], mesh: Any = None) -> Opened:
    """`prepare(rows, whole)` is the model's check of all the rows or of one batch.

    Other kinds of data register their own way to be opened.
    """
    if data is None:
        # A deterministic G is an H that reads nothing from its one row.
        schema = Schema(jax.tree.structure(None), (), (), (), ())
        return Opened(schema, lambda dtype: Resident([], None, None, 1, dtype))
    table = read_table(data, lambda rows: prepare(rows, True))
    if not len(table):
        raise ValueError("The data has no rows.")
    return Opened(table.schema, lambda dtype: Resident.of(table, dtype), table)


@open_data.register
def _open_stream(data: Stream, prepare: Callable[[Any, bool], Any], mesh: Any = None) -> Opened:
    reader = Reader(data, lambda rows: prepare(rows, False))
    if reader.sample is None:
        raise ValueError(f"The Stream is empty: it has no rows. {FRESH}")
    return Opened(reader.sample.schema, lambda dtype: Streamed(reader, dtype))
