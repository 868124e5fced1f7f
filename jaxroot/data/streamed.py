"""The source behind a `Stream`: Python reads one piece while the device works on the last."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.data.cutting import cut
from jaxroot.data.digest import digest
from jaxroot.data.reader import FRESH, Reader
from jaxroot.data.resident import Resident, add_compensated
from jaxroot.data.sharded import Sharded, unplaced
from jaxroot.data.sparse import Room
from jaxroot.numerics.control import is_traced

T = TypeVar("T")

# Told (rows so far, rows in a pass if known) after each piece. Progress bars listen here.
on_read: ContextVar[Callable[[int, int | None], None] | None] = ContextVar("on_read", default=None)

_sources: "weakref.WeakValueDictionary[int, Driven]" = weakref.WeakValueDictionary()
_tickets = itertools.count()


@jax.tree_util.register_pytree_node_class
class Driven:
    """A source whose passes Python drives.

    As a pytree it is only a ticket. So `jit` sees every such source as the same type, and its
    caches hold on to none of them. A subclass calls `__init__`, and registers as a pytree.
    """

    compiled = False
    rows = None

    def __init__(self) -> None:
        self.ticket: Any = np.int32(next(_tickets))
        _sources[int(self.ticket)] = self

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        raise under_jit()

    def pieces(self) -> Iterator[Resident]:
        raise under_jit()

    def thinned(self, stride: int) -> "Driven":
        raise TypeError("A Stream cannot be thinned, since it can only be read in order.")

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.ticket,), None

    @staticmethod
    def tree_unflatten(_: None, leaves: tuple[Any]) -> "Driven":
        (ticket,) = leaves
        is_number = isinstance(ticket, np.integer | np.ndarray | jax.Array)
        if is_number and not is_traced(ticket) and not ticket.shape and int(ticket) in _sources:
            return _sources[int(ticket)]
        stand_in = Driven.__new__(Driven)
        stand_in.ticket = ticket
        return stand_in


@jax.tree_util.register_pytree_node_class
class Streamed(Driven):
    def __init__(self, reader: Reader, dtype: Any, mesh: Any = None) -> None:
        super().__init__()
        self._reader, self._dtype, self._mesh = reader, dtype, mesh
        self._room, self._shared_room = Room(), Room()
        self.counted: int | None = None  # the rows in a pass, once one has ended
        self.checksum = 0

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        running = None
        with contextlib.closing(self._pieces(self._mesh)) as pieces:
            for piece in pieces:
                part = piece.total(function, *args, width=width)
                if is_traced(part):
                    raise under_jit()
                # Calls return at once. Waiting for the one before keeps pieces from piling up.
                jax.block_until_ready(running)
                running = _start(part) if running is None else _add(running, part)
        assert running is not None
        return unplaced(running[0]) if self._mesh else running[0]

    def pieces(self) -> Generator[Resident, None, None]:
        return self._pieces(None)

    def _pieces(self, mesh: Any) -> Generator[Any, None, None]:
        rows = checksum = 0
        pending: Any = 0  # the last piece's checksum, fetched late so that reading need not wait
        with contextlib.closing(self._reader.tables()) as tables:
            for table, real in cut(tables, mesh.size if mesh else 1):
                rows += real
                if self.counted is not None and rows > self.counted:
                    raise _changed(f"{self.counted:,} rows at first, then more")
                piece = (
                    Sharded.of(table, self._dtype, mesh, real, self._shared_room)
                    if mesh
                    else Resident.piece(table, real, self._dtype, self._room)
                )
                checksum, pending = checksum + int(pending), piece.total(digest)
                if is_traced(pending):
                    raise under_jit()
                yield piece
                if listener := on_read.get():
                    listener(rows, self.counted)
        self._compare(rows, (checksum + int(pending)) % 2**32)

    def _compare(self, rows: int, checksum: int) -> None:
        if self.counted is None:
            self.counted, self.checksum = rows, checksum
        elif not rows:
            raise ValueError(f"The Stream gave {self.counted:,} rows, then none. {FRESH}")
        elif rows != self.counted:
            raise _changed(f"{self.counted:,} rows at first, then {rows:,}")
        elif checksum != self.checksum:
            raise _changed("different values on two passes")


_start = jax.jit(lambda part: (part, jax.tree.map(jnp.zeros_like, part)))
_add = jax.jit(add_compensated)


def _changed(how: str) -> ValueError:
    return ValueError(
        f"The Stream gave {how}. Every pass must give the same rows, in any order: seed any "
        "random numbers inside `make_batches`. For fresh draws, use a Sampler."
    )


def under_jit() -> TypeError:
    return TypeError(
        "Python drives the passes over a Stream, and over data on several processes, so they "
        "cannot be used under jit, vmap or grad."
    )
