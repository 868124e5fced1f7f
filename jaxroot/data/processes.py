"""Rows that several processes hold between them.

Each process adds up its own part on its own devices, and they meet once a pass. So the parts may
differ in length, in sparsity and in their number of batches, and none is padded to match another.
"""

import functools
import itertools
import pickle
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxroot.core.arrays import DType, PyTree
from jaxroot.core.control import on_host
from jaxroot.data.memory import Arrays
from jaxroot.data.sharded import assemble
from jaxroot.data.slab import Kernel, sum_over
from jaxroot.data.source import Rows, Source
from jaxroot.data.streamed import Streamed, cut, digest
from jaxroot.data.tables.table import Table

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    """How the processes of a `jax.distributed` job talk. All must make the same calls."""

    mesh: Mesh

    @property
    def processes(self) -> list[int]:
        return sorted({device.process_index for device in self.mesh.devices.flat})

    def add_up(self, tree: T) -> T:
        """The sum of every process's `tree`, on the host."""
        first = self.mesh.local_devices[0]

        def spread(leaf: PyTree) -> jax.Array:
            mine = np.asarray(leaf)[None]
            zeros = np.zeros_like(mine)
            return assemble([mine if d == first else zeros for d in self.mesh.devices.flat], mesh)

        mesh = Mesh(self.mesh.devices.ravel(), ("rows",))
        with jax.set_mesh(mesh):
            summed = _summer(mesh)(jax.tree.map(spread, tree))
            return jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), summed)

    def exchange(self, value: T) -> list[T]:
        """Every process's `value`, in order."""
        message = np.frombuffer(pickle.dumps(value), np.uint8)
        # Lengths are powers of two, so that few programs are compiled. `loads` ignores the padding.
        bits = process_allgather(np.int32(max(len(message).bit_length(), 10))).max()
        padded = np.pad(message, (0, 2 ** int(bits) - len(message)))
        return list(map(pickle.loads, process_allgather(padded)))

    def together(self, work: Callable[[], T]) -> T:
        """`work()`. If it fails on one process it fails on all, or they would wait for ever."""
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        if not self.add_up(np.int32(failure is not None)):
            return result
        report = None if failure is None else (isinstance(failure, ValueError), repr(failure))
        reports = zip(self.processes, self.exchange(report), strict=True)
        if failure is not None:
            raise failure
        process, bad_value, text = next((number, *found) for number, found in reports if found)
        raise (ValueError if bad_value else RuntimeError)(f"Process {process} failed: {text}")


@functools.lru_cache(maxsize=8)
def _summer(mesh: Mesh) -> Callable[[PyTree], PyTree]:
    def add(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.sum(axis=0, dtype=leaf.dtype), tree)

    return jax.jit(add, out_shardings=NamedSharding(mesh, PartitionSpec()))


class Distributed(Source):
    """`own` is None if this process has no rows. `like` has some row of any process."""

    def __init__(self, own: Source | None, like: Rows, dtype: DType, cluster: Cluster) -> None:
        self._own, self._like, self._dtype, self._cluster = own, like, dtype, cluster
        self._compared = False

    def subtotals(self, kernel: Kernel[T], args: PyTree, width: int) -> Iterator[T]:
        def add_own() -> T:
            if self._own:
                return self._own.total(kernel, *args, width=width)
            nothing = replace(next(self._like.slabs()), span=np.zeros(2, np.int32))
            return on_host(sum_over(nothing, *args, kernel=kernel, width=width))

        mine = self._cluster.together(add_own)
        self._warn_of_copies()
        yield self._cluster.add_up(mine)

    def parts(self) -> Iterator[Arrays]:
        """Every process sees every row: the first process's, then the second's, and so on."""
        cluster = self._cluster
        for place, process in enumerate(cluster.processes):
            mine = self._own.parts() if self._own and process == jax.process_index() else ()
            outgoing = itertools.chain.from_iterable(cut([part.table.on_host()]) for part in mine)

            def following(outgoing: Iterator[list[Table]] = outgoing) -> list[Table] | None:
                return next(outgoing, None)

            while tables := cluster.exchange(cluster.together(following))[place]:
                yield Arrays(tables[0], self._dtype)
        self._warn_of_copies()

    def _warn_of_copies(self) -> None:
        if self._compared:
            return
        self._compared, own = True, self._own
        checksum = own.checksum if isinstance(own, Streamed) else own and int(own.total(digest))
        checksums = [found for found in self._cluster.exchange(checksum) if found]
        if len(set(checksums)) < len(checksums):
            warnings.warn(
                "Two processes hold the same rows, which are counted twice, so standard errors "
                "will be too small. Give each process only its own part of the data.",
                stacklevel=2,
            )


def own_rows(data: PyTree) -> PyTree:
    """`data`, with arrays that span processes cut down to the rows that this one holds."""
    spans: set[object] = set()

    def cut_down(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            spans.add(None)
            return leaf
        if leaf.sharding.shard_shape(leaf.shape)[1:] != leaf.shape[1:]:
            raise ValueError("An array that spans processes must be sharded by its rows alone.")
        shards = {
            s.index[0].start or 0: s.data for s in leaf.addressable_shards if not s.replica_id
        }
        spans.add(tuple((start, len(shards[start])) for start in sorted(shards)))
        none = np.empty((0, *leaf.shape[1:]), leaf.dtype)
        return np.concatenate([none, *(shards[start] for start in sorted(shards))])

    data = jax.tree.map(cut_down, data)
    if len(spans) > 1:
        raise ValueError("If one array of the data spans processes, all must be sharded as it is.")
    return data
