"""Stochastic methods under `solve`: epochs, with a check on all the rows between them."""

import contextlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import choose, loop, possibly, select, when
from jaxroot.core.counter import Counter
from jaxroot.core.floats import all_finite
from jaxroot.core.status import Status
from jaxroot.data.sampler import Draws
from jaxroot.data.walk import Cursor
from jaxroot.equations.problem import Problem
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.roots import Check, inspect
from jaxroot.solving.search import warm_up
from jaxroot.solving.status import Outcome, no_history, recorded
from jaxroot.solving.stochastic import scan
from jaxroot.solving.stochastic.ending import conclude
from jaxroot.solving.stochastic.intervals import from_average
from jaxroot.solving.stochastic.pilot import Pilot
from jaxroot.solving.stochastic.scan import State
from jaxroot.solving.stochastic.tuning import Tuning, affordable, later, tune
from jaxroot.solving.stochastic.updates import ENDLESS, Updater

# With no `epochs` or `max_steps`, a run gives up after this many epochs and this many updates.
_EPOCHS, _UPDATES = 100, 100_000
_TUNED_EPOCHS = 40
# With fewer samples than this on some direction of θ, an averaged epoch would end too far off.
_AVERAGEABLE = 300


class Budget(NamedTuple):
    updates: Counter
    epochs: Array  # None leaves it to the size of the data
    fixed: Array  # whether to run them all, even if the residual is within the tolerance sooner
    tol: Array


class Round(NamedTuple):
    """Where a run stands after a check."""

    state: State
    cursor: Cursor
    epoch: Array  # the one at which the next check is due
    checks: Array
    history: Array
    caution: Array = None  # what a self-tuned step is multiplied by
    check: Check = None  # type: ignore[assignment]
    go_on: Array = None


@dataclass
class Course:
    """What does not change during a run."""

    problem: Problem
    updater: Updater
    start: Array
    budget: Budget
    watch: Watch
    laps: int  # the epochs of the walk in one pass

    def inspect(self, theta: Array) -> Check:
        return inspect(self.problem, theta, self.start, self.budget.tol)

    def run(self, method: Stochastic, now: Round, updates: Counter | None = None) -> Round:
        """Up to the next check, and that check."""

        def report(
            method: Stochastic, state: State, cursor: Cursor, new: Check | None = None
        ) -> None:
            check = new or now.check
            residual, n = (check.residual, check.n) if check else (np.inf, self.problem.source.rows)
            passes = self.passes(cursor) + now.checks + bool(new)
            self.watch.update(
                scan.estimate(method, state), state.count.whole(), passes, residual, n
            )

        self.updater.report = report
        state, cursor = self.updater.run(method, *now[:3], updates or self.budget.updates)
        check = self.inspect(scan.estimate(method, state))
        report(method, state, cursor, check)
        return now._replace(state=state, cursor=cursor, check=check)

    def passes(self, cursor: Cursor) -> Array:
        return self.updater.samples.passes(cursor) / np.float32(self.laps)


def solve_in_epochs(problem: Problem, start: Array, method: Stochastic, limits: Limits) -> Outcome:
    problem, epochs, laps = affordable(problem), getattr(method, "epochs", None), 1
    if isinstance(draws := problem.source, Draws):
        rows = float(draws.wanted) * (1 if epochs is None else epochs)
        rows = rows if limits.max_steps is None else limits.max_steps * float(method.batch_size)
        problem = replace(problem, source=(source := draws.first(rows, method.key)))
        epochs = laps = len(source.sources)
    fixed = epochs is not None
    if limits.max_steps is None:
        updates = Counter(np.int32(ENDLESS))
    else:
        updates, epochs = Counter.of(limits.max_steps), epochs if fixed else ENDLESS
    budget = Budget(updates, epochs, fixed, limits.tol)
    has_pilot = isinstance(method, SGD) and method.tunes_itself and not problem.diagonal
    start, spent = (start, 0) if has_pilot else warm_up(problem, start, limits)
    with contextlib.closing(Updater(problem, method)) as updater:
        course = Course(problem, updater, start, budget, limits.watch, laps)
        if not (isinstance(method, SGD) and method.tunes_itself):
            return _outcome(course, method, _as_given(course, method)).after(spent)
        tuning = tune(method, problem, start, updater)
        if problem.structure.starts:  # H may be undefined at the zeros that the pilot replaced
            course = replace(course, start=tuning.start)
        return _self_tuned(course, method, tuning).after(tuning.passes + spent)


def _as_given(course: Course, method: Stochastic) -> Round:
    def turn(now: Round) -> Round:
        now = course.run(method, now)
        return _plan(now, course.budget, method.batch_size, course.passes(now.cursor))

    epoch = xp.asarray(course.budget.epochs if course.budget.fixed else 1, np.int32)
    first = Round(scan.begin(method, course.start), Cursor(), epoch, np.int32(0), no_history())
    return course.problem.driver.do_while(turn, lambda now: now.go_on, first)


def _plan(now: Round, budget: Budget, k: int, passes: Array) -> Round:
    """Checks cost a pass each, so they grow apart."""
    last = budget.epochs
    if last is None:
        last = xp.clip(xp.ceil(_UPDATES * (k / now.check.n)), _EPOCHS, ENDLESS)
    done = xp.maximum(now.epoch, now.cursor.epoch)
    go_on = _can_go_on(now, budget, done, last) & now.state.sound & ~now.check.within
    epoch = xp.minimum(done + xp.maximum(done // 2, 1), last).astype(np.int32)
    return _recorded(now, passes)._replace(
        epoch=epoch, go_on=go_on & all_finite(now.check.view.point.value)
    )


def _can_go_on(now: Round, budget: Budget, done: Array, last: Array) -> Array:
    return (done < last) & (budget.updates.minus(now.state.count, np.float32) > 0)


def _recorded(now: Round, passes: Array) -> Round:
    checks = now.checks + 1
    record = recorded(now.history, passes + checks, now.check.residual, now.checks)
    return now._replace(checks=checks, history=record)


def _self_tuned(course: Course, method: SGD, tuning: Tuning) -> Outcome:
    """An averaged epoch, and if that is not enough, more from the best point so far."""
    pilot, budget, walk = tuning.pilot, course.budget, course.updater.walk
    one, state = np.ones((), course.start.dtype), scan.begin(tuning.method, tuning.start)
    first = Round(state, Cursor(), np.int32(course.laps), np.int32(0), no_history(), one)

    def turn(now: Round) -> Round:
        again = later(method, tuning, now.check.view, now.check.n, now.caution)
        state = scan.begin(again, now.check.theta)._replace(count=now.state.count)
        new = course.run(again, now._replace(state=state))
        # On the edge of a projection's set G is not zero, so its size shows no progress.
        trusted = new.state.sound & (method.projection is not None)
        now = now._replace(state=new.state._replace(average=now.state.average), cursor=new.cursor)
        return _review(now, new.check, budget, course.passes(now.cursor), trusted)

    def run() -> Outcome:
        skip = np.False_
        if pilot is not None and budget.epochs is None and walk is not None:
            skip = _is_short(walk.length, pilot)
        now = course.run(tuning.method, first, choose(skip, Counter(), budget.updates))
        check, worse = now.check, _is_poor(now, pilot)
        retreat = when(worse, lambda: course.inspect(tuning.start), check)
        now = now._replace(checks=worse.astype(np.int32), check=retreat)
        now = _review(now, check, budget, course.passes(now.cursor), False)
        now = now._replace(epoch=now.epoch - skip, go_on=now.go_on | skip)
        if possibly(budget.epochs != course.laps):
            now = loop(lambda now: now.go_on, turn, now)
        # The estimate is the best point that was checked, whatever became of the last epoch.
        now = now._replace(state=now.state._replace(sound=np.True_))
        return _outcome(course, tuning.method, now).after(pilot.read / check.n if pilot else 0)

    if pilot is None:
        return run()
    # If the pilot has no root it has grown to all the rows, so its verdict stands.
    check = pilot.check
    failed = Outcome.unmade(check.theta).after(pilot.read / check.n)
    failed = failed._replace(
        status=pilot.status,
        residual=check.residual,
        blame=pilot.blame,
        intervals=from_average(state.average, method.batch_size, check, np.False_, np.False_),
    )
    return select(pilot.status == Status.CONVERGED, run, failed)


def _is_short(length: Array, pilot: Pilot) -> Array:
    """Whether an averaged epoch would gain too little on the pilot, so anchoring starts at once."""
    return length < xp.maximum(_AVERAGEABLE * pilot.rarity, 8.0 * pilot.samples)


def _is_poor(now: Round, pilot: Pilot | None) -> Array:
    """Whether the first epoch may have ended farther from the root than it began."""
    check = now.check
    expected = np.inf if pilot is None else 3 * xp.sqrt(check.n / pilot.check.n) + 1
    return ~(now.state.sound & check.view.jacobian.full_rank & (check.residual < expected))


def _review(now: Round, new: Check, budget: Budget, passes: Array, trusted: Array) -> Round:
    """Keep the better of the best point and a `new` one, and take more care after a setback."""
    scatter = now.check.view.scatter
    nearer = scatter.length(new.view.point.value) <= scatter.length(now.check.view.point.value)
    better = (nearer | new.within | trusted) & new.view.jacobian.full_rank
    check = choose(better, new, now.check)
    caution = xp.where(better, xp.minimum(2 * now.caution, 1), now.caution / 4)
    now = _recorded(now._replace(check=check, caution=caution), passes)

    close = check.within
    if (
        V := check.cov
    ) is not None:  # the residual is a mean over the parameters, and could hide one
        gap = xp.abs(check.view.jacobian.newton(check.view.point.value))
        stderr = xp.sqrt(xp.diagonal(V) / check.n)
        tol = 1.0 if budget.tol is None else budget.tol
        close &= check.certain | xp.all(gap <= 0.8 * tol * stderr) | (now.checks > 3)
    last = _TUNED_EPOCHS if budget.epochs is None else budget.epochs
    go_on = _can_go_on(now, budget, now.epoch, last) & (budget.fixed | ~close)
    usable = all_finite(check.view.point.value) & (caution > 1e-6)
    return now._replace(epoch=now.epoch + 1, go_on=go_on & usable)


def _outcome(course: Course, method: Stochastic, end: Round) -> Outcome:
    check, state = end.check, end.state
    course.updater.close()
    status, blame, passes = conclude(course.problem, check, state.sound, course.start)
    read = course.passes(end.cursor)
    once = (end.checks == 1) & (isinstance(course.updater.walk, Draws) or method.order != "replace")
    once &= read - course.updater.samples.weighings <= 1
    intervals = from_average(
        state.average, method.batch_size, check, once, status == Status.CONVERGED
    )
    theta = choose(status == Status.NONFINITE, course.start, check.theta)
    counts = state.count.whole(), read + end.checks, end.history
    return Outcome(theta, status, check.residual, *counts, blame, intervals=intervals).after(passes)
