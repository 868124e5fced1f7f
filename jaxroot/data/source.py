"""What every kind of data offers, and how to open one."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.data.cluster import Cluster
from jaxroot.data.distributed import Distributed, own_rows
from jaxroot.data.reader import FRESH, Reader, differ
from jaxroot.data.resident import Resident
from jaxroot.data.sharded import Sharded
from jaxroot.data.sparse import Room
from jaxroot.data.stream import Stream
from jaxroot.data.streamed import Streamed
from jaxroot.data.table import Schema, Table, is_typed_out, read_table
from jaxroot.numerics.control import is_traced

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
    return _open(data, prepare, _check_mesh(mesh) or _mesh_of(data))


def _open(data: Any, prepare: Callable[[Any, bool], Any], mesh: Mesh | None) -> Opened:
    if mesh and (cluster := Cluster(mesh)).processes != [jax.process_index()]:
        return _open_across(data, prepare, cluster)
    first, place = _read(data, prepare, mesh, whole=True)
    if first is None:
        raise _no_rows(data)
    if isinstance(data, Stream):
        return Opened(first.schema, place)
    weights = [w for w in (first.count, first.sampling) if w is not None]
    if weights and not is_traced(weights) and not np.any(np.all(weights, axis=0)):
        raise ValueError("Every row has a weight of zero.")
    return Opened(first.schema, place, first)


def _read(
    data: Any, prepare: Callable[[Any, bool], Any], mesh: Mesh | None, whole: bool
) -> tuple[Table | None, Callable[[Any], Source]]:
    """Some of this process's rows, if it has any, and how to place them all."""
    if isinstance(data, Stream):
        reader = Reader(data, lambda rows: prepare(rows, False))
        return reader.sample, lambda dtype: Streamed(reader, dtype, mesh)
    table = read_table(data, lambda rows: prepare(rows, whole))

    def place(dtype: Any) -> Source:
        return Sharded.of(table, dtype, mesh) if mesh else Resident.of(table, dtype)

    return table if len(table) else None, place


def _open_across(data: Any, prepare: Callable[[Any, bool], Any], cluster: Cluster) -> Opened:
    if jax.process_index() not in cluster.processes:
        raise ValueError(f"`mesh` has no device of this process, number {jax.process_index()}.")
    if not jax.sharding.get_abstract_mesh().empty:
        raise ValueError("Over several processes, pass `mesh=` from outside `jax.set_mesh`.")
    devices = cluster.mesh.local_devices
    local = Mesh(np.array(devices), ("rows",)) if len(devices) > 1 else None
    mine, place = cluster.together(lambda: _read(own_rows(data), prepare, local, whole=False))
    samples = cluster.exchange(mine and mine.on_host()[np.arange(1)])
    held = [(process, row) for process, row in zip(cluster.processes, samples, strict=True) if row]
    if not held:
        raise _no_rows(data)
    for process, row in held:
        if (difference := differ(row, held[0][1], types=True)) is not None:
            raise ValueError(
                f"The data has {difference[0]} on process {process}, but {difference[1]} on "
                f"process {held[0][0]}."
            )
    sample = held[0][1]

    def place_part(dtype: Any) -> Source:
        # A process with no rows borrows one, which counts for nothing.
        part = place(dtype) if mine else Resident.piece(sample, 0, dtype, Room())
        return Distributed(part, cluster)

    return Opened(sample.schema, place_part)


def _check_mesh(mesh: Any) -> Mesh | None:
    if mesh is not None and not (isinstance(mesh, Mesh) and mesh.axis_names):
        raise TypeError(
            '`mesh` must be a jax.sharding.Mesh, such as Mesh(jax.devices(), ("rows",)), '
            f"not {mesh!r}."
        )
    return mesh


def _mesh_of(data: Any) -> Mesh | None:
    """The mesh that the data's arrays are already spread over, if any."""
    for leaf in jax.tree.leaves(data, is_leaf=is_typed_out):
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and len(leaf.devices()) > 1:
            return getattr(leaf.sharding, "mesh", None)
    return None


def _no_rows(data: Any) -> ValueError:
    if isinstance(data, Stream):
        return ValueError(f"The Stream is empty: it has no rows. {FRESH}")
    return ValueError("The data has no rows.")
