"""How the processes of one `jax.distributed` job talk. All of them must make the same calls."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxroot.core.arrays import PyTree
from jaxroot.data.sharded import assemble

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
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
        message = pickle.dumps(value)
        words = np.frombuffer(message + bytes(-len(message) % 4), np.int32)
        place = self.processes.index(jax.process_index())
        sizes = np.zeros(len(self.processes), np.int32)
        sizes[place] = len(words)
        ends = np.cumsum(self.add_up(sizes), dtype=int)
        # Lengths are powers of two, so that few programs are compiled.
        board = np.zeros(max(2 ** int(ends[-1]).bit_length(), 256), np.int32)
        board[ends[place] - len(words) : ends[place]] = words
        return [pickle.loads(part.tobytes()) for part in np.split(self.add_up(board), ends)[:-1]]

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
    def add(tree: Any) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.sum(axis=0, dtype=leaf.dtype), tree)

    return jax.jit(add, out_shardings=NamedSharding(mesh, PartitionSpec()))
