"""The root of an H that jumps, as the limit of smooth roots while the bandwidth shrinks."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, Scalar, all_finite, epsilon, or_one, ratio, xp
from jaxroot.core.control import choose, loop
from jaxroot.equations.jumps.preprocessing import preprocessed
from jaxroot.equations.jumps.smoothing import (
    Spread,
    barrier,
    first_stride,
    smoothed,
    survey,
    with_bandwidths,
)
from jaxroot.equations.problem import EVERYTHING, Problem
from jaxroot.methods.base import FullBatch
from jaxroot.methods.newton import Newton
from jaxroot.solving.certify import near_a_root
from jaxroot.solving.nearness import default_tol, judge
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import Task, drive
from jaxroot.solving.status import Outcome, Run, recorded
from jaxroot.solving.strategy import run_method

_SHRINK = 10
_ROUGH = 1e-4  # the residual that is enough on the way
_FEW_STEPS = 150  # after which a search on few of the rows is given up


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


@dataclass(frozen=True)
class Continuation:
    """What the stages share."""

    smooth: Problem
    surveyed: Problem  # H itself, on one row in every `stride`
    method: FullBatch
    limits: Limits
    widest: Array
    rough: Array  # the tolerance on the way
    fine: Array
    stride: int = 1
    share: float = 1.0  # of all the rows, that `smooth` has

    def on(self, smooth: Problem) -> "Continuation":
        """The same on some of the rows."""
        share = smooth.source.rows / self.smooth.source.rows  # type: ignore[operator]
        return replace(self, smooth=smooth, share=share)

    def survey(self, theta: Array, unit: Array) -> Spread:
        spread = survey(self.surveyed, theta, unit)
        return spread._replace(n=spread.n * self.stride, size=spread.size * self.smooth.noise)

    def set_out(self, start: Array) -> Stage:
        outcome = run_method(self.method, self.smooth, start, self.limits._replace(tol=self.rough))
        outcome = outcome._replace(passes=outcome.passes * np.float32(self.share))
        spread = self.survey(outcome.theta, self.widest)
        return _plan(outcome, self.widest, outcome.theta, spread, self.widest)

    def advance(self, stage: Stage) -> Stage:
        # Only a full A can follow the root once few rows are left inside the band.
        method = self.method if self.smooth.diagonal or self.smooth.region else Newton()
        # A root need only be well inside the next band.
        loose = xp.maximum(self.rough, 0.1 * xp.min(ratio(stage.wanted, self.widest)))
        tol = xp.where(stage.last, self.fine, loose)
        limits = self.limits.spending(stage.outcome.steps)._replace(tol=tol)
        task = Task.of(method, stage.guess.astype(self.widest.dtype), limits)
        run = drive(with_bandwidths(self.smooth, stage.wanted), task, self.limits.observer)
        spread = self.survey(run.view.point.theta, stage.wanted)
        return _after(stage, run, spread, self.widest, self.share)

    def follow(self, stage: Stage, until: Scalar = -1) -> Stage:
        """To the end, or `until` the bandwidths are that narrow."""
        return loop(lambda now: now.going & xp.any(now.bandwidths > until), self.advance, stage)


def narrow(
    problem: Problem, jumps: Array, start: Array, method: FullBatch, limits: Limits
) -> Outcome:
    """`jumps` says which indicators to smooth. Only the first root has its rank checked."""
    smooth, spent = smoothed(problem, np.zeros(len(jumps), start.dtype), barrier), np.float32(0)

    def state(stride: int, limits: Limits) -> Continuation:
        surveyed = problem.thinned(stride) if stride > 1 else problem
        spread = survey(surveyed, start, np.ones(len(jumps), start.dtype))
        widest, rough, fine = _first(spread._replace(n=spread.n * stride), jumps, limits.tol)
        return Continuation(
            with_bandwidths(smooth, widest), surveyed, method, limits, widest, rough, fine, stride
        )

    if (stride := first_stride(problem)) > 1 and limits.max_steps is None:
        quick = _on_few_rows(problem, state(stride, limits._replace(max_steps=_FEW_STEPS)), start)
        if quick.ok:
            return quick
        spent = quick.passes
    whole = state(1, limits)
    return whole.follow(whole.set_out(start)).outcome.after(spent)


def _on_few_rows(problem: Problem, state: Continuation, start: Array) -> Outcome:
    """The wide stages on a subsample, the rest on the rows in doubt, and the last again on all."""
    sample = state.on(replace(state.smooth, source=state.surveyed.source))
    stage = sample.set_out(start)
    if not stage.outcome.ok:
        return stage.outcome
    spread = state.survey(stage.outcome.theta, state.widest)
    error = spread.quantile(0.95) * xp.sqrt(start.size * state.stride / spread.n)
    stage = sample.follow(stage, until=error)
    theta, last = stage.outcome.theta, with_bandwidths(sample.smooth, stage.bandwidths)
    check = judge(last, last.measure(theta, *EVERYTHING), theta, start)
    root_of_cov = xp.linalg.cholesky(check.cov / check.n)
    if not (stage.going and check.view.jacobian.full_rank and all_finite(root_of_cov)):
        return Outcome.unmade(start).after(stage.outcome.passes)
    few = state.on(preprocessed(problem, state.smooth, theta, root_of_cov, state.widest))
    stage = few.follow(stage._replace(outcome=stage.outcome.after(2), guess=theta))
    if not stage.outcome.ok:
        return stage.outcome
    stage = stage._replace(guess=stage.outcome.theta, wanted=stage.bandwidths)
    return state.advance(stage._replace(last=np.True_, enough=np.False_)).outcome


def _first(spread: Spread, jumps: Array, tol: Scalar | None) -> tuple[Array, Array, Array]:
    widest = xp.where(spread.share_within(1e-6 * spread.mean) < 0.9, spread.quantile(0.95), 0)
    widest = xp.where(widest > 0, widest, or_one(xp.maximum(spread.mean, 1e-3 * spread.size)))
    fine = default_tol(spread.n, epsilon(widest)) if tol is None else tol
    fine = xp.asarray(fine, widest.dtype)
    return xp.where(jumps, widest, 0), xp.maximum(fine, _ROUGH), fine


def _plan(
    outcome: Outcome, bandwidths: Array, before: Array, spread: Spread, widest: Array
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


def _after(stage: Stage, run: Run, spread: Spread, widest: Array, share: float) -> Stage:
    old = stage.outcome
    found = run.found
    passes = old.passes + (run.passes + 1) * np.float32(share)
    outcome = old._replace(
        status=xp.where(stage.enough, old.status, near_a_root(run)),
        steps=old.steps + run.view.steps,
        passes=passes,
        history=recorded(old.history, passes, run.residual),
        blame=xp.abs(run.view.point.value / or_one(run.view.meat.spread)),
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
