"""Stochastic methods under `iterate`."""

import contextlib
from dataclasses import replace

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import Driver, frozen, insist
from jaxroot.core.counter import Counter
from jaxroot.core.status import Status
from jaxroot.data.row_order import LONGEST_EPOCH, Cursor
from jaxroot.data.sampler import Draws
from jaxroot.data.slab import power_of_two
from jaxroot.equations.problem import Problem
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.stochastic import scan
from jaxroot.solving.stochastic.checking import affordable
from jaxroot.solving.stochastic.scan import State, Trail
from jaxroot.solving.stochastic.tuning import tune
from jaxroot.solving.stochastic.updates import ENDLESS, Updater

_TRAIL_NUMBERS = 2**16  # that are fetched to the host at a time
_WORTH_A_STOP = 2**20  # numbers in the iterates between two that are kept


def stochastic_path(
    method: Stochastic, problem: Problem, start: Array, kept: int, every: int
) -> Array:
    """The (kept, d) flat estimates. They are NaN after the run has left the floats."""
    endless = problem
    if isinstance(draws := problem.source, Draws):
        endless = replace(problem, source=draws.first(LONGEST_EPOCH, method.key))
        problem = replace(problem, source=draws.first(draws.wanted, method.key))
    on_the_host = problem.driver is Driver.HOST
    most = ENDLESS if on_the_host else kept * every
    with contextlib.closing(Updater(endless, method, most)) as updater:
        if isinstance(method, SGD) and method.tunes_itself:
            method, start = _tuned(*frozen((method, problem, start)), updater)
        follow = _in_stretches if on_the_host else _as_one_scan
        return follow(updater, method, scan.begin(method, start), kept, every)


def _in_stretches(
    updater: Updater, method: Stochastic, state: State, kept: int, every: int
) -> Array:
    path, cursor = _blank(state, kept), Cursor()
    # Lazy updates never form θ, and keeping every iterate costs more than a few stops do.
    stops = updater.lazy_form(method) is not None or every * state.theta.size >= _WORTH_A_STOP
    stops |= kept == 1
    size = 1 if stops else power_of_two(_TRAIL_NUMBERS // state.theta.size)
    for first in range(0, kept, size):
        last = min(first + size, kept)
        trail = None if stops else Trail(_blank(state, size), np.int64(every), state.count)
        budget = Counter.of(last * every)
        state, cursor = updater.run(method, state._replace(trail=trail), cursor, ENDLESS, budget)
        if state.trail:
            path[first:last] = state.trail.estimates[: last - first]
        elif state.sound:
            path[first] = scan.shown(state)
    return path


def _as_one_scan(
    updater: Updater, method: Stochastic, state: State, kept: int, every: int
) -> Array:
    """A loop of fixed length, which can be differentiated."""
    size, steps = updater.size, kept * every

    def advance(number: Array, carry: tuple[State, Cursor]) -> tuple[State, Cursor]:
        updates = xp.minimum(steps - number * size, size).astype(np.int32)
        slab, cursor = updater.samples.take(carry[1], updates, size * method.batch_size)
        return updater.update(method, slab, carry[0], updates), cursor

    first = state._replace(trail=Trail(_blank(state, kept), every, state.count)), Cursor()
    trail = Driver.TRACED.repeat(-(-steps // size), advance, first)[0].trail
    assert trail
    return trail.estimates


def _blank(state: State, rows: int) -> np.ndarray:
    return xp.full_like(state.theta, np.nan, shape=(rows, state.theta.size))


def _tuned(method: SGD, problem: Problem, start: Array, updater: Updater) -> tuple[SGD, Array]:
    """The first epoch's recursion, and the pilot's root, from which it starts."""
    tuning = tune(method, affordable(problem), start, updater)
    status = Status.CONVERGED if tuning.pilot is None else tuning.pilot.status
    solved = insist(
        status == Status.CONVERGED,
        lambda: ValueError(
            f"SGD cannot choose its own step, since no root was found ({Status(int(status))}). "
            "Give it a step, or call `solve` to learn more."
        ),
    )
    return tuning.method, xp.where(solved, tuning.start, np.nan)
