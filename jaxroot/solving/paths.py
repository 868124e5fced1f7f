"""Stochastic methods under `iterate`."""

import contextlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxroot.data.sampler import Draws
from jaxroot.data.walk import walk_over
from jaxroot.equations.problem import Problem
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.numerics.control import is_traced
from jaxroot.numerics.counter import Counter
from jaxroot.solving import sweep
from jaxroot.solving.feeds import ENDLESS, Feed, open_feed
from jaxroot.solving.inspection import affordable
from jaxroot.solving.iterate import run_path
from jaxroot.solving.status import Status
from jaxroot.solving.tuning import tune


@run_path.register
def _path(method: Stochastic, problem: Problem, start: Array, kept: int, every: int) -> Array:
    walk = walk_over(problem.source, method.order, method.key)
    with contextlib.closing(open_feed(problem, method, walk, every)) as feed:
        if isinstance(method, SGD) and method.tunes_itself:
            method, start = _tuned(method, problem, start, feed)
        if walk is not None and not feed.is_lazy(method, start):
            return sweep.path(method, problem.equation, walk, start, kept, every)
        state = sweep.begin(method, start)
        path = np.full((kept, start.size), np.nan, start.dtype)
        for number in range(kept):
            state = feed.run(method, state, ENDLESS, Counter.of((number + 1) * every))
            if not state.sound:
                break
            path[number] = sweep.reported(state)
    return jax.device_put(path)


def _tuned(method: SGD, problem: Problem, start: Array, feed: Feed) -> tuple[SGD, Array]:
    """The first epoch's recursion, and the pilot's root, from which it starts."""
    walk = None
    if isinstance(draws := problem.source, Draws):
        walk, _, source = walk_over(draws, method.order, method.key).first(draws.wanted)
        problem = replace(problem, source=source)
    if is_traced((method, problem, start)):
        method, problem, start = lax.stop_gradient((method, problem, start))
    tuning = tune(method, affordable(problem), start, feed, walk)
    status = Status.CONVERGED if tuning.pilot is None else tuning.pilot.status
    if is_traced(status):
        return tuning.method, jnp.where(status == Status.CONVERGED, tuning.start, jnp.nan)
    if status != Status.CONVERGED:
        raise ValueError(
            f"SGD cannot choose its own step, since no root was found ({Status(int(status))}). "
            "Give it a step, or call `solve` to learn more."
        )
    return tuning.method, tuning.start
