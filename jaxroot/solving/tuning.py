"""What `SGD()` learns from the data before its first update."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxroot.data.walk import LONGEST_EPOCH, walks_over
from jaxroot.equations.problem import Problem
from jaxroot.methods import tuned
from jaxroot.methods.sgd import SGD
from jaxroot.numerics.control import is_traced
from jaxroot.solving.feeds import Feed
from jaxroot.solving.pilot import Pilot, Prefix, find_pilot
from jaxroot.solving.status import Status

# A pilot is large enough once this many of its samples inform every direction of θ.
_INFORMATIVE = 4


class Tuning(NamedTuple):
    method: SGD  # for the first epoch
    start: Array
    pilot: Pilot | None  # None on a wide problem, which has `diagonal` instead
    diagonal: Any
    penalty: Any
    passes: Any  # besides the pilot's


def tune(method: SGD, problem: Problem, start: Array, feed: Feed, walk: Any = None) -> Tuning:
    """`walk` stands for the rows of a problem whose source has none to walk over."""
    if problem.diagonal:
        diagonal = problem.measure(start, "jacobian").jacobian
        form = None if is_traced((method, start)) or method.Q is not None else feed.form
        penalty = np.abs(np.asarray(form.decay if form else 0, start.dtype))
        first = tuned.from_diagonal(method, diagonal, penalty, np.ones((), start.dtype))
        return Tuning(first, start, None, diagonal, penalty, 1)
    with contextlib.closing(walks_over(problem.source, "shuffle", method.key)) as walks:
        prefix = Prefix(iter([walk]) if walk else walks)
        pilot = find_pilot(problem, prefix, start, None, _INFORMATIVE)
    passes: Any = 0
    if prefix.full and pilot.status != Status.CONVERGED:  # as on a long stream that is sorted
        pilot = find_pilot(problem, prefix, start, LONGEST_EPOCH, _INFORMATIVE, whole=True)
        passes = np.float32(pilot.read) / prefix.samples
    if not problem.source.compiled:  # what was held was read once, however often it was summed
        pilot = pilot._replace(read=np.float32(prefix.samples))
    first = tuned.from_pilot(method, pilot.check.view, pilot.rarity, pilot.samples)
    theta = pilot.check.theta
    return Tuning(first, _project(method, theta), pilot, None, None, passes)


@jax.jit
def _project(method: SGD, theta: Array) -> Array:
    return method.projection(theta) if method.projection else theta


def later(method: SGD, tuning: Tuning, view: Any, samples: Array, caution: Array) -> SGD:
    """The method for an epoch after the first, which starts at the point of `view`."""
    if tuning.pilot is None:
        plain = replace(method, burn_in=0)
        return tuned.from_diagonal(plain, tuning.diagonal, tuning.penalty, caution)
    return tuned.anchored(method, view, tuning.pilot.rarity, samples, caution)
