"""`OnePass` on batches that arrive one at a time, with its pilot held in a state of fixed size.

Until the pilot is full, the estimate is its root. Later rows are read as `solve` reads them.
"""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, DType, all_finite, pick, xp
from jaxroot.core.control import choose, typed_as, when
from jaxroot.core.shuffle import LONGEST_EPOCH
from jaxroot.core.status import Status
from jaxroot.data.memory import place
from jaxroot.data.row_order import ArrayOrder, Span
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table
from jaxroot.equations.equation import Equation, Sums
from jaxroot.equations.problem import Problem
from jaxroot.methods.one_pass import OnePass, OnePassState
from jaxroot.solving.progress import Limits
from jaxroot.solving.stochastic import single_pass
from jaxroot.solving.stochastic.pilot import Prefix, find_pilot, pilot_rows

# A row's width is not known when the state is made. There is room for so many numbers besides one
# for each parameter, and the pilot holds fewer rows if they are wider.
_SPARE, _MOST_NUMBERS = 8, 2**24


class Renewal(NamedTuple):
    words: Array  # the pilot's rows, as 32 bits at a time, so that they may be of any type
    held: Array  # how many
    pilot_status: Array
    start: Array
    state: OnePassState
    status: Array
    residual: Array
    cov: Array

    @classmethod
    def empty(cls, method: OnePass, theta: Array) -> "Renewal":
        d, dtype, unsolved = theta.size, theta.dtype, np.int32(Status.SINGULAR)
        numbers = pilot_rows(method.pilot, d) * (d + _SPARE)
        numbers = numbers if method.pilot else min(numbers, _MOST_NUMBERS)
        zero, matrix = np.zeros((), dtype), np.zeros((d, d), dtype)
        state = method.init(theta, Sums(zero, zero, np.zeros(d, dtype), None, matrix, matrix))
        words = np.zeros(numbers * dtype.itemsize // 4, np.uint32)
        return cls(
            words, np.int32(0), unsolved, theta, state, unsolved, zero + np.inf, matrix * np.nan
        )


def renewed(method: OnePass, problem: Problem, rows: Table, old: Renewal) -> tuple[Renewal, Array]:
    """After the `rows`, on which `problem` is posed; and whether all the sums stayed finite."""
    dtype, n = problem.equation.dtype, len(rows)
    given = rows.count, rows.sampling
    count, sampling = (np.ones(n, dtype) if x is None else x.astype(dtype) for x in given)
    words, held, pilot = _with_more_rows(method, problem, [*rows.leaves, count, sampling], old)

    def solved() -> tuple[Array, OnePassState]:
        with contextlib.closing(Prefix(pilot.source, None)) as prefix:
            found = find_pilot(pilot, prefix, old.start, LONGEST_EPOCH, 1, whole=True)
        sums = single_pass.sums_at(pilot, found.start)
        return found.status, method.init(found.start, sums)._replace(
            proxy=_as_proxy(found.status, sums)
        )

    pilot_status, state = when(held > old.held, solved, (old.pilot_status, old.state))
    is_smooth = single_pass.insist_on_smooth(pilot, state.theta)
    rest = Table(rows.leaves, count * (np.arange(n) >= held - old.held), sampling)
    order = ArrayOrder.of(place(rest, dtype, problem.driver), "cycle", None, 0)
    # Steps would only run off after a root that the rows so far do not have.
    has_root = (pilot_status == Status.CONVERGED) | (order.length > 0)
    limits = Limits(max_steps=xp.where(has_root, LONGEST_EPOCH, 0))
    spans = [Span(order, np.int32(0), order.length)]

    def proxy(theta: Array) -> Sums:
        return _as_proxy(pilot_status, single_pass.sums_at(pilot, theta))

    state, sums = single_pass.read(method, proxy, problem, spans, state, limits)

    outcome = single_pass.outcome_of(problem, state, sums, is_smooth, old.start, None)
    assert outcome.intervals
    status = choose(
        outcome.ok & ~_is_proxy(pilot_status), np.int32(Status.MAX_STEPS), outcome.status
    )
    status = choose(has_root, status, pilot_status)
    cov = xp.where(status == Status.CONVERGED, outcome.intervals.cov, np.nan)
    new = Renewal(words, held, pilot_status, old.start, state, status, outcome.residual, cov)
    return typed_as(new, old), all_finite(sums.value) & all_finite(sums.jacobian + sums.meat)


def _is_proxy(status: Array) -> Array:
    """A pilot that is separated would drag θ off with it, so cannot stand in for later rows."""
    return (status == Status.CONVERGED) | (status == Status.SINGULAR)


def _as_proxy(status: Array, sums: Sums) -> Sums:
    nothing = jax.tree.map(xp.zeros_like, sums)._replace(n=sums.n, mass=sums.mass)
    return choose(_is_proxy(status), sums, nothing)


def _with_more_rows(
    method: OnePass, problem: Problem, arrays: list[Array], old: Renewal
) -> tuple[Array, Array, Problem]:
    """The pilot with as many more rows as fit: its words, its length, and the problem on it."""
    dtype, (shapes, _) = problem.equation.dtype, problem.equation.arguments
    most = pilot_rows(method.pilot, problem.size)
    types = [*(shape.dtype for shape in shapes), dtype, dtype]
    parts = [_as_words(array[:most], kind) for array, kind in zip(arrays, types, strict=True)]
    new = xp.concatenate(parts, axis=1)
    room = min(most, old.words.size // new.shape[1])
    if room < min(most, 4 * problem.size):
        raise ValueError(
            f"The state has room for only {room} rows as wide as these. Start again with a larger "
            f"pilot, such as OnePass(pilot={most * -(-most // max(room, 1))})."
        )
    # The last row also fills the places that are still empty, where it has no weight.
    index, used = np.arange(room) - old.held, room * new.shape[1]
    fresh = pick(new, xp.clip(index, 0, len(new) - 1))
    matrix = xp.where((index >= 0)[:, None], fresh, old.words[:used].reshape(room, -1))
    held = xp.minimum(old.held + min(len(new), room), room).astype(np.int32)

    columns = xp.split(matrix, np.cumsum([part.shape[1] for part in parts[:-1]]), axis=1)
    *leaves, count, sampling = (
        _from_words(column, kind).reshape(room, *array.shape[1:])
        for column, kind, array in zip(columns, types, arrays, strict=True)
    )
    source = place(Table(leaves, count * (np.arange(room) < held), sampling), dtype, problem.driver)
    equation = Equation(problem.equation.function, (False,) * len(leaves))
    words = xp.concatenate([matrix.ravel(), old.words[used:]])
    return words, held, replace(problem, equation=equation, source=source)


def _as_words(array: Array, dtype: DType) -> Array:
    return dense(array).astype(_stored(dtype)).ravel().view(np.uint32).reshape(array.shape[0], -1)


def _from_words(words: Array, dtype: DType) -> Array:
    return words.ravel().view(_stored(dtype)).astype(dtype)


def _stored(dtype: DType) -> DType:
    return np.int32 if dtype == np.bool_ else dtype
