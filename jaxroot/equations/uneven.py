"""Groups of very different sizes, at a cost in proportion to their rows.

The rows stay as they are, among H's constants, and the data is each group's rank by size. H is
traced for a few lengths of padding. A batch of groups is sorted by length, and each length works
through its own groups a block at a time. To a solver this is an ordinary equation on ordinary rows.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, pick
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.core.tracing.derivatives import jvp_along, moves_of
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.groups import Groups
from jaxroot.data.tables.table import row_dtype
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.model import OfGroups, anchored
from jaxroot.equations.nuisance import Nuisance

_GROWTH = 10  # from one length to the next: each costs a trace, and padding costs rows
_BLOCK = 256  # rows that are worked on at a time


@settings
@dataclass(frozen=True)
class Uneven(OfGroups):
    model: Model
    rows: PyTree  # group by group
    starts: Array  # of the groups among those, by rank
    sizes: Array
    ends: Array  # the first rank that is too large for each length
    lengths: tuple[int, ...] = static()
    columns: Any = static()  # the names of those of each leaf

    @classmethod
    def of(cls, model: Model, rows: PyTree, groups: Groups, columns: Any) -> tuple[Model, Array]:
        """The model, and its data."""
        order = np.argsort(sizes := groups.sizes, kind="stable").astype(np.int32)
        starts, sizes = (np.cumsum(sizes) - sizes)[order], sizes[order]
        lengths = [int(sizes[-1])]
        while (shorter := sizes[sizes * _GROWTH <= lengths[0]]).any() and lengths[0] > 2 * _GROWTH:
            lengths.insert(0, int(shorter[-1]))
        rows = jax.tree.map(lambda x: pick(x, groups.members).astype(row_dtype(x.dtype)), rows)
        ends = np.searchsorted(sizes, lengths, side="right")
        starts, sizes, ends = (jax.device_put(x.astype(np.int32)) for x in (starts, sizes, ends))
        uneven = cls(model, jax.device_put(rows), starts, sizes, ends, tuple(lengths), columns)
        return uneven, np.argsort(order).astype(np.int32)

    def with_loss(self, rank: Array, theta: PyTree) -> tuple[PyTree, Array | None]:
        return self._through(self.model.with_loss, rank, theta)

    def anchored(self, theta: PyTree) -> Model:
        model = anchored(self.model, theta)
        return self if model is self.model else replace(self, model=model)

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        return self.model.complete(self._shapes(self.lengths[-1]), theta)

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        return replace(self, model=self.model.calibrated(functools.partial(self._moments, moments)))

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        return self.model.cause(theta, blame, functools.partial(self._moments, moments))

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str] | None:
        return self.model.names(self._shapes(self.lengths[-1]), self.columns)

    def relabel(
        self, names: Sequence[str], layout: Layout, row: PyTree, columns: Any
    ) -> Sequence[str]:
        return self.model.relabel(names, layout, self._shapes(self.lengths[-1]), self.columns)

    def structure(self, layout: Layout) -> Structure:
        own = _plain(self.model.structure(layout))
        return own.map(lambda function: Partial(Uneven._through, self, function))

    def slopes(self, layout: Layout) -> slice:
        return self.model.slopes(layout)  # type: ignore[attr-defined]

    def likelihood(self) -> Likelihood | None:
        own = self.model.likelihood()
        return None if own is None or own.dispersion or own.information else own

    def _moments(self, moments: Callable[..., Array], function: Callable[..., PyTree]) -> Array:
        return moments(functools.partial(self._through, function))

    def _shapes(self, length: int) -> PyTree:
        def shape(leaf: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((length, *leaf.shape[1:]), leaf.dtype)

        return jax.tree.map(shape, self.rows), jax.ShapeDtypeStruct((length,), bool)

    def _through(self, function: Callable[..., Any], rank: Array, *args: PyTree) -> PyTree:
        # Each trace keeps only the parts of θ that it reads, by which a stack orders its blocks.
        traces = [
            trace(
                lambda group: function(group, *args), self._shapes(length), unblock_gradients=True
            )
            for length in self.lengths
        ]
        arrays = self.rows, self.starts, self.sizes
        return _on_group(traces, arrays, self.ends, rank, lengths=self.lengths)


class OnlyRanks(Nuisance):
    def check_rows(self, option: str) -> None:
        raise ValueError(
            f"{option} cannot read groups of such different sizes. Pass an id for each group, "
            "which `Grouped.per_group` makes from one for each row."
        )


def _plain(structure: Structure) -> Structure:
    """Without the shortcuts that rely on seeing into H."""
    blocks = tuple(replace(b, structure=_plain(b.structure)) for b in structure.blocks)
    jumps = False if structure.jumps is False else None
    return replace(structure, regression=None, gauss_newton=None, blocks=blocks, jumps=jumps)


@compiled  # which keeps the rule for vmap, so that the next trace of H is equal to this one
def _on_group(
    traces: list[Traced], arrays: PyTree, ends: Array, rank: Array, *, lengths: tuple[int, ...]
) -> PyTree:
    def padded(k: int, rank: Array, given: PyTree) -> PyTree:
        traces, (rows, starts, sizes) = given
        steps = jnp.arange(lengths[k], dtype=starts.dtype)
        mask = steps < sizes[rank]
        places = starts[rank] + mask * steps
        group = jax.tree.map(lambda leaf: leaf.at[places].get(mode="clip"), rows), mask
        return traces[k].inline(group)

    functions = [functools.partial(padded, k) for k in range(len(lengths))]
    return _switch(functions, lengths)(ends, rank, (traces, arrays))


def _switch(functions: Sequence[Callable[..., PyTree]], lengths: tuple[int, ...]) -> Any:
    """`lax.switch` on a rank. Under vmap that would run every function on every group."""

    @jax.custom_batching.custom_vmap
    def call(ends: Array, rank: Array, given: PyTree) -> PyTree:
        return lax.switch(jnp.sum(rank >= ends), functions, rank, given)

    @call.def_vmap
    def batched(count: int, varies: PyTree, ends: Array, rank: Array, given: PyTree) -> PyTree:
        axes = tuple(jax.tree.map(lambda flag: 0 if flag else None, varies[1:]))
        if varies[1]:
            mapped = [jax.vmap(function, axes) for function in functions]
            work = functools.partial(_in_blocks, mapped, lengths, varies=varies[2])
            found = (work if any(jax.tree.leaves(varies[2])) else _joining(work))(ends, rank, given)
        else:  # over directions in θ, say, and perhaps later over groups
            mapped = [jax.vmap(function, axes, axis_size=count) for function in functions]
            found = _switch(mapped, lengths)(ends, rank, given)
        return found, jax.tree.map(lambda _: True, found)

    # JAX's derivative of a rule for vmap does not outlast a vmap over the directions alone.
    differentiable = jax.custom_jvp(lambda *args: call(*args))

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def slopes(primals: PyTree, tangents: PyTree) -> PyTree:
        ends, rank, given = primals
        moving = moves_of(tangents[2])
        along = [functools.partial(_along, function) for function in functions]
        return differentiable(*primals), _switch(along, lengths)(ends, rank, (given, moving))

    return differentiable


def _joining(work: Callable[..., PyTree]) -> Any:
    """Several batches of groups as one. Side by side, each would take as long as the slowest."""
    call = jax.custom_batching.custom_vmap(lambda *args: work(*args))

    @call.def_vmap
    def batched(count: int, varies: PyTree, ends: Array, ranks: Array, given: PyTree) -> PyTree:
        axes = tuple(jax.tree.map(lambda flag: 0 if flag else None, varies))
        if not varies[1]:
            found = _joining(jax.vmap(work, axes, 1, axis_size=count))(ends, ranks, given)
            found = jax.tree.map(lambda x: x.swapaxes(0, 1), found)
        elif any(jax.tree.leaves(varies[2])):
            found = jax.vmap(work, axes)(ends, ranks, given)
        else:
            found = call(ends, ranks.ravel(), given)
            found = jax.tree.map(lambda x: x.reshape(*ranks.shape, *x.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return call


def _along(function: Callable[..., PyTree], rank: Array, given: PyTree) -> PyTree:
    """The derivative, where some of the leaves that are given move."""
    return jvp_along(functools.partial(function, rank), given[:1], given[1])[1]


def _in_blocks(
    functions: list[Callable[..., PyTree]],
    lengths: tuple[int, ...],
    ends: Array,
    ranks: Array,
    given: PyTree,
    varies: PyTree,
) -> PyTree:
    count = len(ranks)
    if any(jax.tree.leaves(varies)):
        order = jnp.argsort(ranks)
        distinct, back = ranks[order], jnp.argsort(order)
    else:  # a batch is padded with copies of one group, which may be the largest
        distinct, order, back = jnp.unique(ranks, True, True, size=count, fill_value=ends[-1])
    bounds = [0, *jnp.sum(distinct < ends[:, None], axis=1)]
    # With one group to pick from, XLA would take each length's work out of its loop, and do it all.
    distinct = jnp.append(distinct, ends[-1:])

    def work(k: int, size: int, number: Array, found: PyTree) -> PyTree:
        slots = jnp.minimum(bounds[k] + number * size + jnp.arange(size), bounds[k + 1] - 1)
        own = jax.tree.map(lambda x, flag: x[order[slots]] if flag else x, given, varies)
        results = functions[k](distinct[slots], own)
        return jax.tree.map(lambda whole, part: whole.at[slots].set(part), found, results)

    found = jax.tree.map(jnp.zeros_like, jax.eval_shape(functions[0], ranks, given))
    for k, length in enumerate(lengths):
        size = min(max(_BLOCK // length, 1), count)
        blocks = (bounds[k + 1] - bounds[k] + size - 1) // size
        found = lax.fori_loop(0, blocks, functools.partial(work, k, size), found)
    return jax.tree.map(lambda whole: whole[back], found)
