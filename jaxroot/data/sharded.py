"""Rows shared out over this process's devices. Each device adds up its own, as `Resident` does."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxroot.data.batch import Batch
from jaxroot.data.resident import Resident
from jaxroot.data.sparse import Room, Sparse, least_capacities
from jaxroot.data.table import Table
from jaxroot.numerics.control import is_traced

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sharded:
    # One device's sizes, but every device's arrays, end to end along their first axis.
    shares: Resident
    mesh: Mesh = field(metadata={"static": True})
    length: int = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        table: Table,
        dtype: Any,
        mesh: Mesh,
        filled: int | None = None,
        room: Room | None = None,
    ) -> "Sharded":
        """Each device gets a run of neighbouring rows. `filled` and `room` are for a series."""
        if jax.sharding.get_abstract_mesh().empty:
            # Explicit axes would pass their rules on to every result.
            mesh = Mesh(mesh.devices, mesh.axis_names)
        n, size = len(table), -(-len(table) // mesh.size)
        starts = np.arange(mesh.size) * size
        filler = int(table.lengths().argmin()) if any(table.schema.sparse) else 0

        def share(leaf: Any, start: int) -> Any:
            if start + size <= n:
                return leaf[start : start + size]
            rows = np.arange(start, start + size)
            return leaf[np.where(rows < n, rows, filler)]

        def place(leaf: Any, number: int = 0) -> Any:
            if isinstance(leaf, Array):
                return _spread(leaf, mesh, size * mesh.size - n, filler)
            parts = [share(leaf, start) for start in starts.tolist()]
            if scipy.sparse.issparse(leaf):
                needed = tuple(map(max, zip(*map(least_capacities, parts), strict=True)))
                capacities = room.grant(number, needed) if room else needed
                parts = [Sparse.of(part, capacities) for part in parts]
            return jax.tree.map(lambda *arrays: assemble(arrays, mesh), *parts)

        leaves = [place(leaf, number) for number, leaf in enumerate(table.leaves)]
        count, sampling = jax.tree.map(place, (table.count, table.sampling))
        real = np.clip((n if filled is None else filled) - starts, 0, size).astype(np.int32)
        shares = Resident(leaves, count, sampling, size, dtype, 1, assemble(real[:, None], mesh))
        return cls(shares, mesh, n)

    @property
    def compiled(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self.length // self.shares.stride

    def thinned(self, stride: int) -> "Sharded":
        return replace(self, shares=self.shares.thinned(min(stride, self.shares.length)))

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        return _total(self, function, args, width)

    def pieces(self) -> Iterator[Resident]:
        for number in range(-(-self.length // self.shares.length)):
            piece = _share(self, number)
            yield piece if is_traced(piece) else unplaced(piece)


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def assemble(parts: Any, mesh: Mesh) -> Array:
    """Equal `parts` end to end, one on each device. Only this process's are looked at."""
    size, *row = parts[0].shape

    def part(index: Any) -> Any:
        return parts[(index[0].start or 0) // size]

    return jax.make_array_from_callback((size * mesh.size, *row), by_rows(mesh), part)


def unplaced(tree: T) -> T:
    """Replicated arrays, tied to no device, so that they mix with any others."""
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), tree))


def _spread(leaf: Array, mesh: Mesh, missing: int, filler: int) -> Array:
    if missing:
        if not is_traced(leaf):
            return assemble(
                np.split(_padded(np, np.asarray(leaf), missing, filler), mesh.size), mesh
            )
        whole = jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))
        leaf = _padded(jnp, whole, missing, filler)
    return jax.device_put(leaf, by_rows(mesh))


def _padded(xp: Any, leaf: Any, missing: int, filler: int) -> Any:
    return xp.concatenate([leaf, xp.broadcast_to(leaf[filler], (missing, *leaf.shape[1:]))])


def _over_devices(source: Sharded, work: Callable[..., T], args: Any) -> T:
    """The sum over the devices of `work(their rows, their number, args)`."""
    axes = source.mesh.axis_names

    def on_device(shares: Resident, args: Any) -> T:
        share = replace(shares, filled=shares.filled[0])
        return lax.psum(work(share, lax.axis_index(axes), args), axes)

    # With `check_vma`, a gradient inside `work` would already be summed over the devices.
    return jax.shard_map(
        on_device,
        mesh=source.mesh,
        in_specs=(PartitionSpec(axes), PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(source.shares, args)


@functools.partial(jax.jit, static_argnames=("function", "width"))
def _total(source: Sharded, function: Callable[..., T], args: tuple[Any, ...], width: int) -> T:
    def work(share: Resident, number: Array, args: tuple[Any, ...]) -> T:
        def renumbered(batch: Batch, first: Array, *args: Any) -> T:
            index = jnp.minimum(batch.index + first, source.length - 1)
            return function(batch._replace(index=index), *args)

        return share.total(renumbered, number * share.length, *args, width=width)

    return _over_devices(source, work, args)


@jax.jit
def _share(source: Sharded, wanted: Array) -> Resident:
    def work(share: Resident, number: Array, wanted: Array) -> Resident:
        return jax.tree.map(lambda leaf: jnp.where(number == wanted, leaf, 0), share)

    summed = _over_devices(source, work, wanted)
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), summed, source.shares)
