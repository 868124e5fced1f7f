"""Rows that several processes hold between them.

Each process adds up its own part on its own devices, and they meet once a pass. So the parts may
differ in length, in sparsity and in their number of batches, and none is padded to match another.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxroot.data.cluster import Cluster
from jaxroot.data.digest import digest
from jaxroot.data.resident import Resident
from jaxroot.data.streamed import Driven, Streamed, under_jit
from jaxroot.numerics.control import is_traced

T = TypeVar("T")


@jax.tree_util.register_pytree_node_class
class Distributed(Driven):
    def __init__(self, part: Any, cluster: Cluster) -> None:
        super().__init__()
        self._part, self._cluster, self._compared = part, cluster, False

    def total(self, function: Callable[..., T], *args: Any, width: int = 1) -> T:
        if is_traced(args):
            raise under_jit()
        mine = self._cluster.together(
            lambda: jax.device_get(self._part.total(function, *args, width=width))
        )
        self._warn_of_copies()
        return jax.device_put(self._cluster.add_up(mine))

    def pieces(self) -> Iterator[Resident]:
        """Every process sees every row: the first process's, then the second's, and so on."""
        cluster = self._cluster
        for place, process in enumerate(cluster.processes):
            mine = self._part.pieces() if process == jax.process_index() else ()
            outgoing = (jax.device_get(piece) for piece in mine if piece.real_rows)

            def following(outgoing: Iterator[Resident] = outgoing) -> Resident | None:
                return next(outgoing, None)

            while piece := cluster.exchange(cluster.together(following))[place]:
                yield jax.device_put(piece)
        self._warn_of_copies()

    def _warn_of_copies(self) -> None:
        if self._compared:
            return
        self._compared, part = True, self._part
        checksum = part.checksum if isinstance(part, Streamed) else int(part.total(digest))
        checksums = [found for found in self._cluster.exchange(checksum) if found]
        if len(set(checksums)) < len(checksums):
            warnings.warn(
                "Two processes hold the same rows, which are counted twice, so standard errors "
                "will be too small. Give each process only its own part of the data.",
                stacklevel=2,
            )


def own_rows(data: Any) -> Any:
    """`data`, with arrays that span processes cut down to the rows that this one holds."""
    spans: set[Any] = set()

    def cut_down(leaf: Any) -> Any:
        if is_traced(leaf):
            raise under_jit()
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
