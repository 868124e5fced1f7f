"""The source behind a `Stream`: its batches, checked and cut again into slabs of one size."""

import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.core.checks import RowError
from jaxroot.core.control import Driver
from jaxroot.core.shuffle import scrambled
from jaxroot.data.memory import Arrays, slab_rows
from jaxroot.data.numbering import with_numbers
from jaxroot.data.sharded import Sharded
from jaxroot.data.slab import Batch, Kernel, on_cpu
from jaxroot.data.source import Source
from jaxroot.data.sparse import Room, SparseRows, is_sparse
from jaxroot.data.tables.table import Schema, Table, read_table, weightless_rows
from jaxroot.data.weighted import stand_in

T = TypeVar("T")

# Told (rows so far, rows in a pass if known) after each part. Progress bars listen here.
on_read: ContextVar[Callable[[int, int | None], None] | None] = ContextVar("on_read", default=None)

FRESH = "`make_batches` must return a fresh iterable on each call, not one that has been used."
# How many rows are kept for each vector, each with a least value that no other batch had.
_WITNESSES = 3


class Reader:
    """Reading starts at once, to learn the schema. The first pass carries on from there.

    The user's code runs on the caller's thread, to which database cursors and the like are tied.
    """

    def __init__(
        self, batches: Iterable[Any], prepare: Callable[[PyTree], PyTree], number: int | None = None
    ) -> None:
        """`number` is that of the first row, if the rows are to be numbered."""
        self._batches, self._prepare, self._number = batches, prepare, number
        self.sample: Table | None = None  # a row of the first batch; None if there is none
        self._witnesses: dict[tuple[int, Any], Any] = {}
        tables = self._read()
        first = next(tables, None)
        self._begun = None if first is None else _resumed([first], tables)

    def tables(self) -> Generator[Table, None, None]:
        """One pass. A table may share its memory with the next, and is never empty."""
        begun, self._begun = self._begun, None
        return begun or self._read()

    def _read(self) -> Generator[Table, None, None]:
        seen, batches = 0, iter(self._batches)
        waiting: list[int] = []  # batches with no weight, until there is a row to fill them with
        # A generator is closed now, and not when a traceback lets go of it.
        with closing(batches) if isinstance(batches, Generator) else nullcontext():
            for number, batch in enumerate(batches):
                try:
                    absent = weightless_rows(batch)
                    table = None if absent else self._checked(batch, seen)
                except (TypeError, ValueError) as error:
                    raise _located(error, number, seen) from error
                seen += absent or len(table or ())
                waiting += [absent] if absent else []
                while waiting and self.sample:
                    yield _weightless(self.sample, waiting.pop())
                if table:
                    yield table

    def _checked(self, batch: PyTree, seen: int) -> Table:
        raw = []

        def prepare(rows: PyTree) -> PyTree:
            raw.append(rows)
            return self._prepare(rows)

        table = read_table(batch, prepare, warn=self.sample is None).on_host()
        if not len(table):
            return table
        table = with_numbers(table, None if self._number is None else self._number + seen)
        if self.sample is None:
            self.sample = table[np.array([stand_in(table.leaves, np.arange(len(table)))])]
        schema = self.sample.schema
        if difference := differ(table, self.sample):
            raise ValueError("The data has {}, but the first batch had {}.".format(*difference))
        leaves = [_cast(leaf, schema, place) for place, leaf in enumerate(table.leaves)]
        self._check_across(raw[0])
        return replace(table, leaves=leaves, schema=schema)

    def _check_across(self, rows: PyTree) -> None:
        """Show the model rows from different batches together.

        Labels {0, 1} in one batch and {−1, 1} in another pass in each, yet are three classes.
        """
        before = len(self._witnesses)
        for place, leaf in enumerate(jax.tree.leaves(rows)):
            is_vector = leaf.shape[1:] in [(), (1,)] and not is_sparse(leaf)
            has_room = sum(kept == place for kept, _ in self._witnesses) < _WITNESSES
            if is_vector and leaf.dtype.kind in "if" and has_room:
                row = np.argmin(values := np.ravel(leaf), keepdims=True)
                if (key := (place, values[row].item())) not in self._witnesses:
                    self._witnesses[key] = jax.tree.map(operator.itemgetter(row), rows)
        if len(self._witnesses) > max(before, 1):
            self._prepare(jax.tree.map(_stacked, *self._witnesses.values()))


class Streamed(Source):
    """Python reads one part while the device works on the last."""

    def __init__(self, reader: Reader, dtype: DType, mesh: Mesh | None = None) -> None:
        self._reader, self._dtype, self.mesh = reader, dtype, mesh
        self._room, self._shared_room = Room(), Room()
        self.counted: int | None = None  # the rows in a pass, once one has ended
        self.checksum, self._may_change = 0, False

    def allow_changes(self) -> None:
        self._may_change = True

    def parts(self) -> Generator[Arrays, None, None]:
        rows = checksum = 0
        pending: list[Array] = []  # fetched late, so that reading need not wait
        with closing(self._reader.tables()) as tables:
            for held in cut(tables, self.mesh.size if self.mesh else 1):
                part = Arrays.joined(held, self._dtype, self._room)
                rows += part.rows
                if self.counted is not None and rows > self.counted:
                    raise _changed(f"{self.counted:,} rows at first, then more")
                checksum += sum(map(int, pending))
                pending = list(part.subtotals(digest, (), 1))
                yield part
                if listener := on_read.get():
                    listener(rows, self.counted)
        self._compare(rows, (checksum + sum(map(int, pending))) % 2**32)

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        return (part.table for part in self.parts()) if on_cpu() and not self.mesh else None

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        with closing(self.parts()) as parts:
            for part in parts:
                source: Source = part
                if mesh := self.mesh:
                    source = Sharded.of(
                        part.table, part.dtype, Driver.HOST, mesh, self._shared_room
                    )
                yield from source.subtotals(kernel, args, width)

    def _compare(self, rows: int, checksum: int) -> None:
        if self.counted is None:
            self.counted, self.checksum = rows, checksum
        elif not rows:
            raise ValueError(f"The Stream gave {self.counted:,} rows, then none. {FRESH}")
        elif rows != self.counted:
            raise _changed(f"{self.counted:,} rows at first, then {rows:,}")
        elif checksum != self.checksum:
            self.has_changed = True
            if not self._may_change:
                raise _changed("different values on two passes")


def cut(tables: Iterable[Table], slabs: int = 1) -> Iterator[list[Table]]:
    """The rows in runs that fill so many `slabs`, and then what is left."""
    held: list[Table] = []
    rows = size = 0
    for table in tables:
        # Sparse rows may be longer in one batch than in the next.
        size = min(size, slabs * slab_rows(table)) if held else slabs * slab_rows(table)
        held.append(table)
        rows += len(table)
        while rows >= size:
            (run, held), rows = _split(held, size), rows - size
            yield run
            size = slabs * slab_rows(table)
        if held:
            held[-1] = held[-1].copy()  # the reader may be about to fill its buffer again
    if held:
        yield held


def _split(tables: list[Table], rows: int) -> tuple[list[Table], list[Table]]:
    for place, table in enumerate(tables):
        if rows < len(table):
            head = [table[:rows]] if rows else []
            return [*tables[:place], *head], [table[rows:], *tables[place + 1 :]]
        rows -= len(table)
    return tables, []


def _changed(how: str) -> ValueError:
    return ValueError(
        f"The Stream gave {how}. Every pass must give the same rows, in any order (for a keyed H, "
        "in the same order): seed any random numbers inside `make_batches`. Only under SGD may "
        "their values change. For fresh draws, use a Sampler."
    )


def digest(batch: Batch) -> Array:
    """The sum, modulo 2³², of a hash of each row: it tells whether two passes saw the same."""
    rows = jnp.zeros(len(batch.count), jnp.uint32)
    for leaf in [*batch.leaves, batch.count, batch.weight]:
        if isinstance(leaf, SparseRows):
            entries = jnp.where(leaf.values == 0, 0, _hash(leaf.values, leaf.columns))
            rows = rows.at[leaf.rows].add(entries)
        else:
            matrix = leaf.reshape(len(rows), -1)
            rows += _hash(matrix, jnp.arange(matrix.shape[1])).sum(axis=1, dtype=jnp.uint32)
        rows = scrambled(rows)
    return jnp.sum(jnp.where(batch.count > 0, rows, 0), dtype=jnp.uint32)


def _hash(values: Array, columns: Array) -> Array:
    salt = (columns.astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    if values.dtype.itemsize == 8:
        low, high = lax.platform_dependent(values, tpu=_emulated_halves, default=_halves)
        return scrambled(scrambled(low + salt) + high)
    values = values if values.dtype.itemsize == 4 else values.astype(jnp.float32)
    return scrambled(lax.bitcast_convert_type(values, jnp.uint32) + salt)


def _halves(values: Array) -> tuple[Array, Array]:
    is_whole = jnp.issubdtype(values.dtype, jnp.integer)
    bits = values.astype(jnp.uint64) if is_whole else lax.bitcast_convert_type(values, jnp.uint64)
    return bits.astype(jnp.uint32), (bits >> 32).astype(jnp.uint32)


def _emulated_halves(values: Array) -> tuple[Array, ...]:
    """A TPU holds a float64 as the sum of two float32s, so cannot give its bits."""
    if jnp.issubdtype(values.dtype, jnp.integer):
        return _halves(values)
    halves = values - values.astype(jnp.float32), values
    return tuple(lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) for x in halves)


def _weightless(sample: Table, rows: int) -> Table:
    table = sample[np.zeros(rows, int)]
    count, sampling = jax.tree.map(np.zeros_like, (table.count, table.sampling))
    return replace(table, count=count, sampling=sampling)


def _stacked(*rows: PyTree) -> PyTree:
    if is_sparse(rows[0]):
        return scipy.sparse.vstack(rows, format="csr")
    return np.concatenate(rows)


def differ(table: Table, other: Table, types: bool = False) -> tuple[str, str] | None:
    """The first way in which the rows of two tables are not alike, in words."""
    if table.schema == other.schema:
        return None
    pairs = zip(_traits(table, types), _traits(other, types), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _traits(table: Table, types: bool) -> list[str]:
    schema = table.schema
    traits = [f"the structure {schema.tree}", (" and ".join(schema.weights) or "no") + " weights"]
    for label, row, sparse, columns in zip(
        schema.labels, schema.shapes, schema.sparse, schema.columns, strict=True
    ):
        kind = ("sparse" if sparse else "dense") + f" {row.dtype}" * types
        traits.append(f"{kind} rows of shape {row.shape} in {label}")
        traits.append(f"the columns {columns} in {label}" if columns else f"no names in {label}")
    return traits


def _cast(leaf: PyTree, schema: Schema, place: int) -> PyTree:
    dtype = schema.shapes[place].dtype
    if np.can_cast(leaf.dtype, dtype) or (leaf.dtype.kind in "iu" and dtype.kind == "f"):
        return leaf.astype(dtype, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = leaf.astype(dtype)
    lost = cast != leaf
    if dtype.kind == "f" and not is_sparse(leaf):
        lost &= ~np.isnan(leaf)
    if (rows := lost.nonzero())[0].size:
        first = tuple(axis[0] for axis in rows)
        names = schema.columns[place]
        column = f", column {names[first[-1] if first[1:] else 0]!r}" if names else ""
        cure = "Fill in missing values" if np.isnan(leaf[first]) else "Use one type throughout"
        raise RowError(
            f"{schema.labels[place]} holds {leaf[first]}",
            first[0],
            f"{column}, but was {dtype} in the first batch. {cure}.",
        )
    return cast


def _located(error: Exception, number: int, seen: int) -> Exception:
    """The error of a check that saw one batch, with its rows counted from the stream's start."""
    remark = f" This is batch {number} of the Stream, which starts at row {seen}."
    if isinstance(error, RowError):
        return error.within(seen, remark)
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{error}{remark}")


def _resumed(read: list[Table], rest: Generator[Table, None, None]) -> Generator[Table]:
    with closing(rest):
        yield read.pop()
        yield from rest
