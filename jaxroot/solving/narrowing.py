"""The root of an H that jumps, as the limit of smooth roots while the bandwidth shrinks."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import choose, loop
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.status import Status
from jaxroot.equations.jumps.smoothing import Survey, barrier, smoothed, survey, with_bandwidths
from jaxroot.equations.problem import Problem
from jaxroot.methods.base import FullBatch
from jaxroot.methods.newton import Newton
from jaxroot.solving.drivers import drive
from jaxroot.solving.progress import Limits
from jaxroot.solving.roots import default_tol
from jaxroot.solving.run import SPENT, Run, Task
from jaxroot.solving.status import Outcome, recorded
from jaxroot.solving.strategy import run_method

_SHRINK = 10
_ROUGH = 1e-4  # the residual that is enough on the way


class Stage(NamedTuple):
    """The last smooth root, and the next one to look for."""

    outcome: Outcome
    bandwidths: Array
    guess: Array
    wanted: Array  # the next bandwidths
    last: Array  # whether those are narrow enough to end with
    enough: Array  # whether `outcome` will do, should the next stage fail
    going: Array
    number: Array


def narrow(
    problem: Problem, jumps: Array, start: Array, method: FullBatch, limits: Limits
) -> Outcome:
    """`jumps` says which switches to smooth. Only the first root has its rank checked."""
    spread = survey(problem, start, np.ones(len(jumps), start.dtype))
    widest, rough, fine = _first(spread, jumps, limits.tol)
    smooth = smoothed(problem, widest, barrier)
    outcome = run_method(method, smooth, start, limits._replace(tol=rough))
    # Only a full A can follow the root once few rows are left inside the band.
    method = method if problem.diagonal else Newton()

    def advance(stage: Stage) -> Stage:
        tol, steps = _limits(stage, rough, fine, limits.max_steps, method.max_steps)
        task = Task(method, stage.guess.astype(start.dtype), tol, steps)
        run = drive(with_bandwidths(smooth, stage.wanted), task, limits.watch)
        spread = survey(problem, run.view.point.theta, stage.wanted)
        return _after(stage, run, spread, widest)

    stage = _plan(outcome, widest, outcome.theta, survey(problem, outcome.theta, widest), widest)
    return loop(lambda stage: stage.going, advance, stage).outcome


def _first(spread: Survey, jumps: Array, tol: Array) -> tuple[Array, Array, Array]:
    widest = xp.where(spread.share_within(1e-6 * spread.mean) < 0.9, spread.quantile(0.95), 0)
    widest = xp.where(widest > 0, widest, or_one(xp.maximum(spread.mean, 1e-3 * spread.size)))
    fine = default_tol(spread.n, epsilon(widest)) if tol is None else tol
    fine = xp.asarray(fine, widest.dtype)
    return xp.where(jumps, widest, 0), xp.maximum(fine, _ROUGH), fine


def _limits(
    stage: Stage, rough: Array, fine: Array, budget: Array, each: int
) -> tuple[Array, PyTree]:
    steps = each if budget is None else budget - stage.outcome.steps
    return xp.where(stage.last, fine, rough), steps


def _plan(
    outcome: Outcome, bandwidths: Array, before: Array, spread: Survey, widest: Array
) -> Stage:
    typical, eps = spread.quantile(0.5), epsilon(widest)
    # If most rows are tied at the root, `typical` shrinks with the bandwidth; this does not.
    floor = eps * (4 * spread.size + spread.quantile(0.95) + eps * widest)
    # The root is then about √(bandwidth/typical) standard errors from its limit, or nearer. With
    # few rows it is cheap to go on to many digits.
    goal = xp.maximum(xp.clip(1e-10 * spread.n, 1e-8, 1e-5) * typical, floor)
    wanted = xp.where(bandwidths > goal, bandwidths / _SHRINK, bandwidths)
    return Stage(
        outcome,
        bandwidths,
        # In the end the root moves in proportion to the bandwidth.
        guess=outcome.theta + (outcome.theta - before) / _SHRINK,
        wanted=wanted,
        last=xp.all(wanted <= goal),
        enough=xp.all(bandwidths <= xp.maximum(1e-4 * typical, _SHRINK * floor)),
        going=outcome.ok,
        number=np.int32(0),
    )


def _after(stage: Stage, run: Run, spread: Survey, widest: Array) -> Stage:
    old = stage.outcome
    # A may lose its rank here, as between the two middle values of an even number of rows.
    found = run.found
    failure = xp.where(run.halt == SPENT, int(Status.MAX_STEPS), int(Status.NO_ROOT))
    passes = old.passes + run.passes + 1
    outcome = old._replace(
        status=xp.where(found | stage.enough, old.status, failure).astype(np.int32),
        steps=old.steps + run.view.steps,
        passes=passes,
        history=recorded(old.history, passes, run.residual),
        blame=xp.abs(run.view.point.value / or_one(run.view.scatter.spread)),
    )
    moved = outcome._replace(theta=run.view.point.theta, residual=run.residual)
    outcome = choose(found | ~stage.enough, moved, outcome)
    # The first root is too far from the limit to extrapolate from.
    before = xp.where(stage.number > 0, old.theta, outcome.theta)
    new = _plan(outcome, stage.wanted, before, spread, widest)
    new = new._replace(going=found & ~stage.last & (stage.number < 40), number=stage.number + 1)
    # A guess can overshoot, even to where H is undefined. Then try again from the last root.
    overshot = ~found & ~stage.enough & xp.any(stage.guess != old.theta)
    spent = old._replace(steps=outcome.steps, passes=passes)
    return choose(overshot, stage._replace(outcome=spent, guess=old.theta), new)
