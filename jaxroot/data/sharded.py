"""Rows shared out over this process's devices. Each device adds up one slab."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxroot.core.arrays import Array, DType, PyTree, xp
from jaxroot.core.control import Driver, known
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.flat import Stored
from jaxroot.data.memory import Whole, place
from jaxroot.data.slab import Kernel, Leaf, Slab, sum_over
from jaxroot.data.source import Rows, Source
from jaxroot.data.sparse import Room, Sparse, is_sparse, round_up
from jaxroot.data.tables.table import Table

T = TypeVar("T")

_LEAST_SHARE = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sharded(Source):
    shares: Slab  # one device's sizes, but every device's arrays, end to end
    whole: Rows  # for work that needs the rows in order
    mesh: Mesh = static()

    @classmethod
    def of(
        cls, table: Table, dtype: DType, driver: Driver, mesh: Mesh, room: Room | None = None
    ) -> "Sharded":
        """Each device gets a run of neighbouring rows."""
        if jax.sharding.get_abstract_mesh().empty:
            # Explicit axes would pass their rules on to every result.
            mesh = _automatic(mesh)
            table = table.map(_on_automatic_mesh) if driver is Driver.HOST else table
        n, room, filler = len(table), room or Room(), table.shortest_row()
        size = used = -(-n // mesh.size)
        if driver is Driver.HOST and not any(isinstance(x, jax.Array) for x in table.leaves):
            size = round_up(max(used, _LEAST_SHARE))  # so that other numbers of rows fit too
        starts = np.arange(mesh.size) * used

        def share(leaf: Array, start: int) -> Leaf:
            if start + size <= n:
                return leaf[start : start + size]
            rows = np.arange(start, start + size)
            return leaf[np.where(rows < n, rows, filler)]

        def spread(leaf: Array, number: int = 0) -> Leaf:
            if known(leaf) is None or (isinstance(leaf, jax.Array) and size * mesh.size == n):
                return _resharded(leaf, mesh, size * mesh.size - n, filler)
            leaf = np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf
            parts = [share(leaf, start) for start in starts.tolist()]
            if is_sparse(leaf):
                *_, bounds = (room.grant(number, part) for part in parts)
                parts = [Sparse.of(part, size, bounds) for part in parts]
            return jax.tree.map(lambda *arrays: assemble(arrays, mesh), *parts)

        leaves = [spread(leaf, number) for number, leaf in enumerate(table.leaves)]
        count, sampling = jax.tree.map(spread, (table.count, table.sampling))
        spans = np.outer(np.clip(n - starts, 0, used), [0, 1]).astype(np.int32)
        shares = Slab(leaves, count, sampling, size, dtype, assemble(spans, mesh))
        return cls(shares, _unsharded(table, dtype, driver, mesh), mesh)

    @property
    def driver(self) -> Driver:  # type: ignore[override]
        return self.whole.driver

    @property
    def rows(self) -> int:
        return self.whole.rows

    def parts(self) -> Iterator[Rows]:
        yield self.whole

    @property
    def is_numpy(self) -> bool:
        return self.whole.is_numpy

    def map(self, function: Callable[[Table], Table]) -> "Sharded":
        return Sharded.of(function(self.whole.table), self.shares.dtype, self.driver, self.mesh)

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        yield _sum_over_devices(self.shares, args, mesh=self.mesh, kernel=kernel, width=width)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Shares(Stored):
    """Batches along the first axis of `values`, and their devices' shares along the second."""

    batch_size: int = static(1)

    def window(self, start: Array | int, size: int) -> Array:
        """On one device, whose share is all that it asks for."""
        return self.values[start // self.batch_size]


def share_of(batch_size: int, mesh: Mesh, device: Array | int) -> tuple[Array, int]:
    """A device's first row in a batch, and how many it has. The last shares may overlap."""
    rows = -(-batch_size // mesh.size)
    return xp.minimum(rows * device, batch_size - rows), rows


def shared_out(slab: Slab, batch_size: int, mesh: Mesh) -> Slab:
    """A slab of batches, of whose dense rows each device is sent only its own shares."""
    starts, rows = share_of(batch_size, mesh, np.arange(mesh.size))
    batches = _by_batch(slab, (starts[:, None] + np.arange(rows)).ravel(), size=batch_size)
    batches = jax.device_put(batches, NamedSharding(mesh, PartitionSpec(None, mesh.axis_names)))
    leaves = [
        leaf if values is None else _Shares(values, leaf.shape, batch_size)
        for leaf, values in zip(slab.leaves, batches, strict=True)
    ]
    return replace(slab, leaves=leaves)


def specs_of(slab: Slab, mesh: Mesh) -> PyTree:
    """For `shard_map`. Every device holds all that was not `shared_out`."""
    whole, shared = PartitionSpec(), PartitionSpec(None, mesh.axis_names)
    specs = [shared if isinstance(leaf, _Shares) else whole for leaf in slab.leaves]
    return replace(jax.tree.map(lambda _: whole, slab), leaves=specs)


@compiled
def _by_batch(slab: Slab, places: Array, *, size: int) -> list[Array | None]:
    index = size * jnp.arange(slab.rows // size)[:, None] + places
    pairs = zip(slab.leaves, slab.window(0, slab.rows).leaves, strict=True)
    return [None if isinstance(leaf, Sparse) else rows[index] for leaf, rows in pairs]


def assemble(parts: PyTree, mesh: Mesh) -> Array:
    """Equal `parts` end to end, one on each device. Only this process's are looked at."""
    size, *row = parts[0].shape

    def part(index: PyTree) -> np.ndarray:
        return parts[(index[0].start or 0) // size]

    return jax.make_array_from_callback((size * mesh.size, *row), _by_rows(mesh), part)


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names)


def _on_automatic_mesh(leaf: Array) -> Array:
    """No row moves."""
    if not isinstance(sharding := getattr(leaf, "sharding", None), NamedSharding):
        return leaf
    return jax.device_put(leaf, NamedSharding(_automatic(sharding.mesh), sharding.spec))  # type: ignore[arg-type]


def _by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def _resharded(leaf: Array, mesh: Mesh, missing: int, filler: int) -> Array:
    if missing:
        leaf = jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))
        leaf = jnp.concatenate([leaf, jnp.broadcast_to(leaf[filler], (missing, *leaf.shape[1:]))])
    return jax.device_put(leaf, _by_rows(mesh))


def _unsharded(table: Table, dtype: DType, driver: Driver, mesh: Mesh) -> Rows:
    if driver is Driver.HOST:
        return place(table, dtype, driver)
    # The compiler drops these copies unless something reads them.
    everywhere = NamedSharding(mesh, PartitionSpec())
    whole = Whole.of(table, dtype)
    return jax.device_put(whole, everywhere)


@compiled
def _sum_over_devices(
    shares: Slab, args: PyTree, *, mesh: Mesh, kernel: Kernel[T], width: int
) -> T:
    def on_device(share: Slab, args: PyTree) -> T:
        return lax.psum(sum_over(share, *args, kernel=kernel, width=width), mesh.axis_names)

    # With `check_vma`, a gradient inside the kernel would already be summed over the devices.
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(PartitionSpec(mesh.axis_names), PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(shares, args)
