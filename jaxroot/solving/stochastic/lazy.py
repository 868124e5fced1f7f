"""SGD on sparse rows, at a cost of the nonzeros in each batch.

W is held as scale·V, so a penalty that shrinks all of W changes one number. The sum of its iterates
is held as U + scales·V, where `scales` adds up the scales so far.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, PyTree, epsilon
from jaxroot.core.control import add_compensated
from jaxroot.core.counter import Counter
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.row_order import relative_weights
from jaxroot.data.slab import Slab
from jaxroot.data.sparse import Sparse
from jaxroot.equations.separable import Separable
from jaxroot.methods.averaging import Average
from jaxroot.methods.base import Method
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import State

T = TypeVar("T")

_CHUNK_ENTRIES, _CHUNK_UPDATES = 2**16, 512
_UNCHECKED: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class _Scaled(NamedTuple):
    V: Array
    U: Array | None  # None if nothing is averaged
    rest: Array
    scale: Array
    # The sums of the scales and of `rest`. Those of this chunk are kept apart, to save digits.
    sums: tuple[Array, Array]
    recent: tuple[Array, Array]
    done: Array  # updates in this chunk


class _Entries(NamedTuple):
    values: Array
    columns: Array
    rows: Array  # within the batch


class _Batch(NamedTuple):
    leaves: list[Array]  # the dense ones
    weight: Array
    rate: Array
    factor: Array  # what the penalty multiplies W by
    counted: Array  # in the average
    first_row: Array
    entries: _Entries  # the first segment of them
    segments: Array


def suits(method: Method) -> TypeGuard[SGD]:
    """Whether an update is linear in H, and treats each parameter by itself."""
    if type(method) is not SGD or method.optimizer or method.projection:
        return False
    return method.Q is None or (not callable(method.Q) and method.Q.ndim < 2)


def shrinks_evenly(method: SGD, form: Separable) -> bool:
    return method.Q is None or not method.Q.ndim or not form.decay


@compiled
def advance(
    method: Any,
    form: Separable,
    slab: Slab,
    mean_weight: Array | None,
    state: State,
    updates: Array,
) -> State:
    """Make `updates` updates. They should be many, since the call as a whole costs O(d)."""
    run, dtype = _Run(method, form, slab, mean_weight, state), state.theta.dtype
    # A small scale would overflow V, and well before that would cancel U's digits.
    least = jnp.finfo(dtype).tiny ** 0.5 if state.average is None else epsilon(state.theta) ** 0.33

    def chunk(carry: tuple[_Scaled, Array]) -> tuple[_Scaled, Array]:
        now, done = carry
        first = jnp.minimum(done, slab.rows // method.batch_size - run.size)
        batches, length = run.prepare(first), jnp.minimum(updates - first, run.size)
        now = now._replace(done=(done - first).astype(np.int32))

        def update(now: _Scaled, unscale: bool = False) -> _Scaled:
            return run.update(now, jax.tree.map(lambda leaf: leaf[now.done], batches), unscale)

        def goes_on(now: _Scaled) -> Array:
            return (now.done < length) & (jnp.abs(now.scale * batches.factor[now.done]) >= least)

        now = lax.while_loop(goes_on, update, now)
        now = lax.while_loop(
            lambda carry: carry[1],
            lambda carry: (update(carry[0], unscale=True), jnp.bool_(False)),
            (now, now.done < length),
        )[0]
        sums = jax.tree.map(jnp.add, now.sums, now.recent)
        return now._replace(sums=sums, recent=zeros, done=jnp.int32(0)), first + now.done

    V, rest = form.split(state.theta)
    zeros = jnp.zeros((), dtype), jnp.zeros_like(rest)
    U = None if state.average is None else jnp.zeros_like(V)
    start = _Scaled(V, U, rest, jnp.ones((), dtype), zeros, zeros, jnp.int32(0))
    end, _ = lax.while_loop(
        lambda carry: (carry[1] < updates) & jnp.isfinite(carry[0].scale),
        chunk,
        (start, jnp.int32(0)),
    )
    count, average = state.count.plus(updates), state.average
    if average is not None and end.U is not None:
        after = count.minus(Counter.of(method.burn_in), dtype)
        total = form.join(end.U + end.sums[0] * end.V, end.sums[1])
        average = _merged(average, total, jnp.clip(after, 0, updates))
    theta = form.join(end.scale * end.V, end.rest)
    return state.moved_to(state._replace(theta=theta, count=count, average=average))


def _merged(average: Average, total: Array, more: Array) -> Average:
    """The average with `more` iterates. Their path is not known, so nor is the random scale."""
    count = average.count.plus(more)
    shift = (total - more * average.mean) / jnp.maximum(count.real(total.dtype), 1)
    mean, error = add_compensated((average.mean, average.error), shift)
    return average._replace(count=count, mean=mean, error=error, squares=average.squares * jnp.nan)


class _Run:
    def __init__(
        self, method: SGD, form: Separable, slab: Slab, mean_weight: Array | None, state: State
    ) -> None:
        self.method, self.form, self.state, self.mean_weight = method, form, state, mean_weight
        (self.matrix,) = (leaf for leaf in slab.leaves if isinstance(leaf, Sparse))
        self.dense = replace(slab, leaves=[x for x in slab.leaves if x is not self.matrix])
        # Most batches fit in one segment of entries. One with a very long row takes several.
        k, usual = method.batch_size, self.matrix.bounds.usual
        self.longest = k * self.matrix.bounds.longest
        self.segment = min(self.longest, int(usual * (k + k**0.5)))
        self.size = max(1, min(_CHUNK_ENTRIES // self.segment, _CHUNK_UPDATES, slab.rows // k))
        Q = jnp.asarray(1 if method.Q is None else method.Q, state.theta.dtype)
        parts: tuple[Array, Array] = form.split(Q) if Q.ndim else (Q, Q)
        self.Q, self.Q_rest = parts

    def prepare(self, done: Array) -> _Batch:
        """The chunk of batches that follows the slab's first `done`."""
        method, size, k = self.method, self.size, self.method.batch_size
        dtype = self.state.theta.dtype
        batch = self.dense.window(done * k, size * k)
        leaves, weight, index = jax.tree.map(
            lambda leaf: leaf.reshape(size, k, *leaf.shape[1:]),
            (batch.leaves, relative_weights(batch, self.mean_weight), batch.index),
        )
        counts = self.state.count.plus(done + jnp.arange(size))
        rates = jax.vmap(lambda count: method.rate(count, dtype))(counts)
        factors = 1 - rates * weight.sum(axis=1) * (0 if self.Q.ndim else self.Q * self.form.decay)
        counted = counts.minus(Counter.of(method.burn_in), dtype) >= 0
        entries, segments = jax.vmap(self._entries, (0, None))(index[:, 0], 0)
        return _Batch(leaves, weight, rates, factors, counted, index[:, 0], entries, segments)

    def update(self, now: _Scaled, batch: _Batch, unscale: bool) -> _Scaled:
        """One update. To `unscale` is to multiply the scale into V, at a cost of O(d)."""
        k, dtype = self.method.batch_size, now.V.dtype

        def gather(eta: Array, entries: _Entries) -> Array:
            products = entries.values[:, None] * now.V.at[entries.columns].get(**_UNCHECKED)
            if k == 1:
                return eta + jnp.sum(products, axis=0)
            return eta.at[entries.rows].add(products, **_UNCHECKED)

        eta = now.scale * self._fold(gather, jnp.zeros((k, now.V.shape[1]), dtype), batch)
        c, H_rest = self.form.sums(batch.leaves, batch.weight, eta, now.rest)
        V, U, scale = now.V, now.U, now.scale * batch.factor
        sums, (scales, rests) = now.sums, now.recent
        if unscale:
            U = None if U is None else U + (sums[0] + scales) * V
            V, scale, scales = scale * V, jnp.ones_like(scale), jnp.zeros_like(scale)
            sums = scales, sums[1]

        def scatter(carry: tuple[Array, PyTree], entries: _Entries) -> tuple[Array, PyTree]:
            Q = self.Q.at[entries.columns].get(**_UNCHECKED) if self.Q.ndim else self.Q
            move = Q * entries.values[:, None] * c.at[entries.rows].get(**_UNCHECKED)
            move *= batch.rate / scale
            V, U = carry
            if U is not None:
                U = U.at[entries.columns].add(-(sums[0] + scales) * move, **_UNCHECKED)
            return V.at[entries.columns].add(move, **_UNCHECKED), U

        V, U = self._fold(scatter, (V, U), batch)
        rest = now.rest + batch.rate * self.Q_rest * H_rest
        recent = scales + batch.counted * scale, rests + batch.counted * rest
        return _Scaled(V, U, rest, scale, sums, now.recent if U is None else recent, now.done + 1)

    def _fold(self, visit: Callable[[T, _Entries], T], carry: T, batch: _Batch) -> T:
        """Pass `carry` through each segment of the batch's entries."""
        carry = visit(carry, batch.entries)
        if self.segment == self.longest:
            return carry
        return lax.fori_loop(
            1,
            batch.segments,
            lambda number, carry: visit(carry, self._entries(batch.first_row, number)[0]),
            carry,
        )

    def _entries(self, first_row: Array, number: Array | int) -> tuple[_Entries, Array]:
        """One segment of the entries of a batch, and how many segments they fill."""
        matrix, segment, k = self.matrix, self.segment, self.method.batch_size
        first, last = matrix.starts[first_row], matrix.starts[first_row + k]
        places = (first + number * segment + jnp.arange(segment)).astype(first.dtype)
        inside = places < last
        values, columns, rows = (
            entries.at[jnp.where(inside, places, 0)].get(**_UNCHECKED)
            for entries in (matrix.values, matrix.columns, matrix.rows)
        )
        values = jnp.where(inside, values, 0).astype(self.state.theta.dtype)
        entries = _Entries(values, columns, jnp.where(inside, rows - first_row, 0))
        return entries, (last - first + segment - 1) // segment
