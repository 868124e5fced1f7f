"""Handing a stochastic method its batches: a slab at a time, to a compiled loop."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import Driver, loop, on_host, repeat, select
from jaxroot.core.counter import Counter
from jaxroot.core.shuffle import Cursor
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.memory import Arrays
from jaxroot.data.numbering import numbers
from jaxroot.data.row_order import (
    Batches,
    BatchesInPlace,
    StreamedBatches,
    is_streamed,
    relative_weights,
)
from jaxroot.data.sampler import Draws
from jaxroot.data.sharded import share_of, shared_out, specs_of
from jaxroot.data.slab import Batch, Slab, on_cpu, power_of_two
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.equations.separable import Separable
from jaxroot.methods.stochastic import BatchSums, State, Stochastic
from jaxroot.solving.stochastic import layers, lazy

ENDLESS = 2**30
# A chunk stays in a CPU's cache. An accelerator gains from fewer, larger ones.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS, _CHUNK_UPDATES = 2**15, 2**22, 1024
_NETWORK_NUMBERS = 2**22
# Fewer numbers do not repay a program of their own, and more may be too many to convert at once.
_FEW, _IN_PLACE = 2**20, 2**28


class Samples(NamedTuple):
    """What a slab's updates need to know besides its rows."""

    mean_weight: Array | None = None
    # For a keyed H, the number of the first sample; and how many keep their rows' own numbers. So
    # a single pass meets the very equation that checks it, and any later sample has a new key.
    first: Counter | None = None
    unseen: Array = np.int32(0)


class _Place(NamedTuple):
    state: State
    cursor: Cursor
    count: Counter  # type: ignore[assignment]  # the updates that have been handed out
    due: Array  # the updates in the next slab


class Updater:
    """Makes updates. On the host, a slab is picked while the device works on the one before."""

    def __init__(self, problem: Problem, method: Stochastic, most: int = ENDLESS) -> None:
        """A trace makes no room for more than the `most` updates that will be asked for."""
        self._equation = problem.equation
        # Sparse updates need concrete numbers, and in a trace the compiler places the rows.
        self.on_host = problem.driver is Driver.HOST
        most = ENDLESS if self.on_host else max(most, 1)
        self._chunk = min(_chunk_updates(method, problem.equation), most)
        given = problem.source, method.order, method.key, method.batch_size, self._chunk
        self.batches = _kind_of_batches(problem)(*given)
        self._renumbers = problem.structure.keyed and not isinstance(problem.source, Draws)
        mesh = getattr(problem.source, "mesh", None)
        self._mesh = mesh if mesh and method.batch_size >= mesh.size > 1 else None
        problem.source.allow_changes()

    def run(
        self,
        method: Stochastic,
        state: State,
        cursor: Cursor,
        budget: Counter,
        epoch: Array | int = ENDLESS,
        report: Callable[[State, Cursor], None] = lambda state, cursor: None,
        exactly: int | None = None,
    ) -> tuple[State, Cursor]:
        """Go on to the last whole batch before `epoch`, or until there are `budget` updates in all.

        If it can, a run makes at least one update, since a batch may be longer than an epoch. One
        that is known to make `exactly` so many has a fixed length, so can be differentiated.
        """

        def due(sound: Array, cursor: Cursor, count: Counter) -> Array:
            begun = (count.high > 0) | (count.low > 0)
            left = xp.clip(budget.minus(count, np.float32), 0, ENDLESS).astype(np.int32)
            ahead = functools.partial(self.batches.ahead, cursor, epoch, begun)
            return xp.minimum(select(sound & (left > 0), ahead, np.int32(0)), left).astype(np.int32)

        def next_slab(place: _Place) -> _Place:
            samples = Samples(self.batches.mean_weight)
            if self._renumbers:
                first = place.count.times(method.batch_size)
                samples = samples._replace(first=first, unseen=self.batches.unseen(place.cursor))
            slab, cursor = self.batches.take(place.cursor, place.due)
            # The device is given its next work before the host waits for the last. A state that
            # lay on a mesh would be compiled for again.
            start = on_host(place.state) if self._mesh else place.state
            if form := self.lazy_form(method):
                state = lazy.advance(method, form, slab, samples.mean_weight, start, place.due)
            else:
                if self._mesh and self.on_host and not on_cpu():  # whose devices share memory
                    slab = shared_out(slab, method.batch_size, self._mesh)
                given = method, self._equation, slab, samples, start, place.due
                state = _advance(*given, size=self._chunk, mesh=self._mesh)
            before, count = on_host(start), place.count.plus(place.due)
            report(before, place.cursor)
            return _Place(state, cursor, count, due(before.sound, cursor, count))

        place = _Place(state, cursor, state.count, due(state.sound, cursor, state.count))
        if exactly is None:
            place = loop(lambda place: place.due > 0, next_slab, place)
        else:
            place = repeat(-(-exactly // self._chunk), lambda _, place: next_slab(place), place)
        return on_host(place.state), self.batches.rest(place.cursor)

    def lazy_form(self, method: Stochastic) -> Separable | None:
        """The form of H, if it lets this method touch only the columns of each batch."""
        if not lazy.suits(method) or self._renumbers or not (form := self.separable):
            return None
        return form if lazy.shrinks_evenly(method, form) else None

    @functools.cached_property
    def separable(self) -> Separable | None:
        return Separable.of(self._equation) if self.on_host else None


def _kind_of_batches(problem: Problem) -> type[Batches]:
    rows, equation = problem.source, problem.equation
    if isinstance(rows, Arrays) and on_cpu() and layers.is_network(equation):
        numbers = sum(leaf.size for leaf in rows.table.leaves)
        if layers.suits(equation) and _FEW < numbers <= _IN_PLACE:
            return BatchesInPlace
    return StreamedBatches if is_streamed(rows) else Batches


def _chunk_updates(method: Stochastic, equation: Equation) -> int:
    """How many updates are prepared at once."""
    numbers = _CPU_NUMBERS if on_cpu() else _ACCELERATOR_NUMBERS
    each = method.batch_size * equation.rows_width
    if layers.suits(equation):  # a chunk holds its rows and its iterates, but no row's H
        row = sum(leaf.size for leaf in equation.arguments[0])
        numbers, each = max(numbers, _NETWORK_NUMBERS), max(method.batch_size * row, equation.size)
    return min(power_of_two(numbers // each), _CHUNK_UPDATES)


def batch_at(
    equation: Equation,
    slab: Slab,
    samples: Samples,
    first: Array | int,
    size: int,
    mesh: Mesh | None,
) -> BatchSums:
    """The `size` samples from `first` on. With a `mesh`, one of its devices sums its own share."""
    device = lax.axis_index(mesh.axis_names) if mesh else 0
    offset, share = share_of(size, mesh, device) if mesh else (0, size)
    rows = slab.window(start := first + offset, share)
    rows = rows._replace(count=relative_weights(rows, samples.mean_weight), sampling=None)
    if samples.first:
        is_unseen, new = rows.index < samples.unseen, numbers(samples.first.plus(start), share)
        rows.leaves[-1] = jnp.where(is_unseen[:, None], rows.leaves[-1], new)
    if not mesh:
        return functools.partial(_sums, equation, rows)
    own = first + share * device  # earlier rows are another device's
    rows = rows._replace(count=jnp.where(rows.index >= own, rows.count, 0))
    return lambda theta: lax.psum(_sums(equation, rows, theta), mesh.axis_names)


@compiled
def _advance(
    method: Stochastic,
    equation: Equation,
    slab: Slab,
    samples: Samples,
    state: State,
    updates: Array,
    *,
    size: int,
    mesh: Mesh | None,
) -> State:
    """Make `updates` updates, `size` to a chunk, or stop before a chunk that leaves the floats."""
    k, pieces = method.batch_size, layers.leaves(equation) if layers.suits(equation) else None

    def run(method: Stochastic, *given: PyTree) -> State:
        equation, slab, samples, state, updates = given

        def chunk(carry: tuple[State, Array]) -> tuple[State, Array]:
            (state, done), left = carry, jnp.minimum(updates - carry[1], size)
            new = method.update(
                state,
                lambda i: batch_at(equation, slab, samples, (done + i) * k, k, mesh),
                left,
                size,
                pieces,
            )
            return state.moved_to(new), done + size

        start = state, jnp.int32(0)
        if slab.rows < 2 * size * k:  # and with no loop, it can be differentiated
            return chunk(start)[0]
        return lax.while_loop(lambda now: now[0].sound & (now[1] < updates), chunk, start)[0]

    if mesh:  # every device holds the state
        specs = PartitionSpec(), PartitionSpec(), specs_of(slab, mesh), *[PartitionSpec()] * 3
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return run(method, equation, slab, samples, state, updates)


def _sums(equation: Equation, batch: Batch, theta: Array) -> tuple[Array, Array]:
    """H and the loss, over a batch. The second means nothing where there is no loss."""
    if len(batch.count) == 1 and not any(equation.sparse):
        found = equation.function([leaf[0] for leaf in batch.leaves], theta)
        return batch.count[0] * found[0], batch.count[0] * found[-1]
    if not layers.suits(equation):
        return equation.value(batch, theta), equation.loss(batch, theta)
    # A product that was traced with no precision would take any that is set when it is batched.
    with jax.default_matmul_precision(None):
        network = layers.Layers(equation, batch, theta)
        return network.value(), network.loss()
