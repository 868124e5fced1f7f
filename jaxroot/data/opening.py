"""From data as users pass it to a source."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import DType, PyTree
from jaxroot.core.control import Driver, insist, known
from jaxroot.data.memory import WHOLE, Arrays, place
from jaxroot.data.numbering import with_numbers
from jaxroot.data.processes import Cluster, Distributed, own_rows
from jaxroot.data.sampler import Draws, Sampler, traced_draw
from jaxroot.data.sharded import Sharded
from jaxroot.data.slab import Slab
from jaxroot.data.source import Rows, Source
from jaxroot.data.stream import Stream
from jaxroot.data.streamed import FRESH, Reader, Streamed, differ
from jaxroot.data.tables.table import NO_ROW, Schema, Table, is_typed_out, read_table

# `prepare(rows, whole)` is the model's check of all the rows, or of one batch.
Prepare: TypeAlias = Callable[[PyTree, bool], PyTree]
Place: TypeAlias = Callable[[DType, Driver], Source]

_ROWS_OF_A_PROCESS = 2**36  # at most, so that the numbers of different ones stay apart


class NoRows(ValueError):
    """No row has any weight."""


@dataclass(frozen=True)
class Opened:
    """Checked data. It is placed once the precision of the sums and their driver are known."""

    schema: Schema
    place: Place
    inputs: PyTree = None  # whatever of it may be traced


def open_data(
    data: PyTree, prepare: Prepare, mesh: Mesh | None = None, numbered: bool = False
) -> Opened:
    """Rows are `numbered` for an H that takes a key. With no data, keys are then the samples."""
    if data is None and not numbered:
        # A deterministic G is an H that reads nothing from its one row.
        return Opened(NO_ROW, lambda dtype, driver: WHOLE[driver](Slab([], None, None, 1, dtype)))
    if data is None or isinstance(data, Sampler):
        return _open_sampler(data or Sampler(lambda key: None), prepare, mesh, numbered)
    mesh = check_mesh(mesh) or _mesh_of(data)
    if mesh and (cluster := Cluster(mesh)).processes != [jax.process_index()]:
        return _open_across(data, prepare, cluster, numbered)
    first, place = _read(data, prepare, mesh, whole=True, number=0 if numbered else None)
    if first is None:
        raise _no_rows(data)
    if first.count is not None and not isinstance(data, Stream):
        insist(first.count.any(), lambda: NoRows("Every row has a weight of zero."))
    return Opened(first.schema, place, first.arrays)


def _read(
    data: PyTree, prepare: Prepare, mesh: Mesh | None, whole: bool, number: int | None
) -> tuple[Table | None, Place]:
    """Some of this process's rows, if it has any, and how to place them all.

    `number` is that of its first row, if they are to be numbered.
    """
    if isinstance(data, Stream):
        reader = Reader(data, lambda rows: prepare(rows, False), number)
        return reader.sample, _on_host_only(lambda dtype: Streamed(reader, dtype, mesh))
    table = with_numbers(read_table(data, lambda rows: prepare(rows, whole)), number)

    def place_table(dtype: DType, driver: Driver) -> Source:
        return Sharded.of(table, dtype, driver, mesh) if mesh else place(table, dtype, driver)

    return table if len(table) else None, place_table


def _open_sampler(data: Sampler, prepare: Prepare, mesh: Mesh | None, numbered: bool) -> Opened:
    if mesh is not None:
        raise ValueError("A Sampler has no stored rows to share out, so it takes no `mesh`.")
    draw, schema = traced_draw(data, lambda rows: prepare(rows, False), numbered)
    return Opened(schema, lambda dtype, driver: Draws(draw, data.rows, dtype, driver), draw)


def _open_across(data: PyTree, prepare: Prepare, cluster: Cluster, numbered: bool) -> Opened:
    if len(cluster.processes) < jax.process_count():
        raise ValueError("`mesh` must have devices of this process alone, or of every process.")
    if not jax.sharding.get_abstract_mesh().empty:
        raise ValueError("Over several processes, pass `mesh=` from outside `jax.set_mesh`.")
    if Driver.for_inputs(data) is Driver.TRACED:
        raise _not_traceable()
    devices = cluster.mesh.local_devices
    local = Mesh(np.array(devices), ("rows",)) if len(devices) > 1 else None
    number = jax.process_index() * _ROWS_OF_A_PROCESS if numbered else None
    mine, place = cluster.together(lambda: _read(own_rows(data), prepare, local, False, number))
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

    def place_part(dtype: DType) -> Source:
        like: Rows = Arrays(sample, dtype)
        return Distributed(place(dtype, Driver.HOST) if mine else None, like, dtype, cluster)

    return Opened(sample.schema, _on_host_only(place_part))


def _on_host_only(place: Callable[[DType], Source]) -> Place:
    def checked(dtype: DType, driver: Driver) -> Source:
        if driver is Driver.TRACED:
            raise _not_traceable()
        return place(dtype)

    return checked


def _not_traceable() -> TypeError:
    return TypeError(
        "Python drives the passes over a Stream, and over data on several processes, so they "
        "cannot be used under jit, vmap or grad."
    )


def check_mesh(mesh: object) -> Mesh | None:
    if mesh is not None and not (isinstance(mesh, Mesh) and mesh.axis_names):
        raise TypeError(
            '`mesh` must be a jax.sharding.Mesh, such as Mesh(jax.devices(), ("rows",)), '
            f"not {mesh!r}."
        )
    return mesh


def _mesh_of(data: PyTree) -> Mesh | None:
    """The mesh that the data's arrays are already spread over, if any."""
    for leaf in map(known, jax.tree.leaves(data, is_leaf=is_typed_out)):
        if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1:
            return getattr(leaf.sharding, "mesh", None)
    return None


def _no_rows(data: PyTree) -> ValueError:
    if isinstance(data, Stream):
        return ValueError(f"The Stream is empty: it has no rows with any weight. {FRESH}")
    return NoRows("The data has no rows.")
