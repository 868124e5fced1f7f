"""What `SGD()` learns from the data before its first update."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.status import Status
from jaxroot.data.row_order import LONGEST_EPOCH, row_orders_over
from jaxroot.equations.problem import Problem
from jaxroot.methods import tuned
from jaxroot.methods.base import View
from jaxroot.methods.sgd import SGD
from jaxroot.solving.stochastic.pilot import Pilot, Prefix, find_pilot
from jaxroot.solving.stochastic.updates import Updater

# A pilot is large enough once this many of its samples inform every direction of θ.
_INFORMATIVE = 4


class Tuning(NamedTuple):
    method: SGD  # for the first epoch
    start: Array
    pilot: Pilot | None  # None on a wide problem, which has `diagonal` instead
    diagonal: Array
    penalty: Array
    passes: Array  # besides the pilot's


def tune(method: SGD, problem: Problem, start: Array, updater: Updater) -> Tuning:
    if problem.diagonal:
        diagonal = problem.measure(start, "jacobian").jacobian
        if problem.equation.has_loss:  # H points downhill, even where the loss is not convex
            diagonal = -abs(diagonal)
        form = updater.separable if method.Q is None else None
        penalty = np.abs(np.asarray(form.decay if form else 0, start.dtype))
        first = tuned.from_diagonal(method, diagonal, penalty, np.ones((), start.dtype))
        return Tuning(first, start, None, diagonal, penalty, 1)
    with contextlib.closing(row_orders_over(problem.source, "shuffle", method.key)) as row_orders:
        prefix = Prefix(row_orders)
        pilot = find_pilot(problem, prefix, start, None, _INFORMATIVE)
    passes: Array = 0
    if prefix.full and pilot.status != Status.CONVERGED:  # as on a long stream that is sorted
        pilot = find_pilot(problem, prefix, start, LONGEST_EPOCH, _INFORMATIVE, whole=True)
        passes = np.float32(pilot.read) / prefix.samples
    if updater.row_order is None:  # what was held was read once, however often it was summed
        pilot = pilot._replace(read=np.float32(prefix.samples))
    first = tuned.from_pilot(method, pilot.check.view, pilot.rarity, pilot.samples)
    theta = pilot.check.theta
    return Tuning(
        first, method.projection(theta) if method.projection else theta, pilot, None, None, passes
    )


def later(method: SGD, tuning: Tuning, view: View, samples: Array, step_multiplier: Array) -> SGD:
    """The method for an epoch after the first, which starts at the point of `view`."""
    if tuning.pilot is None:
        plain = replace(method, burn_in=0)
        return tuned.from_diagonal(plain, tuning.diagonal, tuning.penalty, step_multiplier)
    return tuned.svrg(method, view, tuning.pilot.rarity, samples, step_multiplier)
