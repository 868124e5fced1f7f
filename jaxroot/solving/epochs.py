"""Stochastic methods under `solve`: epochs, with a check on all the rows between them."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.sampler import Draws
from jaxroot.data.walk import walk_over
from jaxroot.equations.problem import Problem, precisely
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.numerics.control import choose, is_traced, on_host, when
from jaxroot.numerics.counter import Counter
from jaxroot.numerics.floats import all_finite
from jaxroot.solving import history, sweep
from jaxroot.solving.feeds import ENDLESS, Feed, open_feed
from jaxroot.solving.inspection import Check, Finding, affordable, conclude, inspect
from jaxroot.solving.online import interval_notes
from jaxroot.solving.pilot import repeat
from jaxroot.solving.plans import run_method
from jaxroot.solving.progress import Limits
from jaxroot.solving.routes import easier_equations, warm_up
from jaxroot.solving.safe_step import safe_step
from jaxroot.solving.status import Outcome, Status
from jaxroot.solving.sweep import State
from jaxroot.solving.tuning import Tuning, later, tune

# With no `epochs` or `max_steps`, a run gives up after this many epochs and this many updates.
_EPOCHS, _UPDATES = 100, 100_000
_TUNED_EPOCHS = 40
# With fewer samples than this on some direction of θ, an averaged epoch would end too far off.
_AVERAGEABLE = 300


class Budget(NamedTuple):
    updates: Counter
    epochs: Any  # None leaves it to the size of the data
    fixed: Any  # whether to run them all, even if the residual is within the tolerance sooner
    tol: Any


class Round(NamedTuple):
    """Where a run stands after a check."""

    state: State
    epoch: Any  # the one at which the next check is due
    checks: Any
    history: Any
    caution: Any = None  # what a self-tuned step is multiplied by
    check: Check = None  # type: ignore[assignment]
    go_on: Any = None


@dataclass
class Course:
    """What does not change during a run."""

    problem: Problem
    feed: Feed
    start: Array
    budget: Budget
    limits: Limits
    laps: int  # the epochs of the walk in one pass

    def inspect(self, theta: Array) -> Check:
        return inspect(self.problem, theta, self.start, self.budget.tol)

    def run(self, method: Stochastic, now: Round, updates: Any = None) -> tuple[State, Check]:
        def report(method: Stochastic, state: State, new: Check | None = None) -> None:
            check = new or now.check
            residual, n = (check.residual, check.n) if check else (np.inf, self.problem.source.rows)
            passes = self.passes(state) + on_host(now.checks) + bool(new)
            theta = sweep.estimate(method, state)
            self.limits.watch.update(theta, state.count.whole(), passes, residual, n)

        self.feed.report = report
        state = self.feed.run(method, now.state, now.epoch, updates or self.budget.updates)
        check = self.inspect(sweep.estimate(method, state))
        if not is_traced((state, check)):
            report(method, state, check)
        return state, check

    def passes(self, state: State) -> Any:
        return on_host(self.feed.passes(state)) / np.float32(self.laps)


@run_method.register
def _run_stochastic(method: Stochastic, problem: Problem, start: Array, limits: Limits) -> Outcome:
    problem, epochs, walk, laps = affordable(problem), getattr(method, "epochs", None), None, 1
    if isinstance(draws := problem.source, Draws):
        rows = draws.wanted * (1 if epochs is None else epochs)
        rows = rows if limits.max_steps is None else limits.max_steps * method.batch_size
        walk, laps, source = walk_over(draws, method.order, method.key).first(rows)
        problem, epochs = replace(problem, source=source), laps
    fixed = epochs is not None
    if limits.max_steps is None:
        updates = Counter(np.int32(ENDLESS))
    else:
        updates, epochs = Counter.of(limits.max_steps), epochs if fixed else ENDLESS
    budget = Budget(updates, epochs, fixed, limits.tol)
    has_pilot = isinstance(method, SGD) and method.tunes_itself and not problem.diagonal
    start, spent = (start, 0) if has_pilot else warm_up(problem, start, limits)
    with contextlib.closing(open_feed(problem, method, walk)) as feed:
        course = Course(problem, feed, start, budget, limits, laps)
        if isinstance(method, SGD) and method.tunes_itself:
            tuning = tune(method, problem, start, feed, walk)
            if easier_equations(problem):  # H may be undefined at the zeros that the pilot replaced
                course = replace(course, start=tuning.start)
            return _self_tuned(course, method, tuning._replace(passes=tuning.passes + spent))
        end = _as_given(course, method)
    return _outcome(course, method, end, spent)


def _as_given(course: Course, method: Stochastic) -> Round:
    def turn(now: Round) -> Round:
        state, check = course.run(method, now)
        now = now._replace(state=state, check=check)
        return _plan(now, course.budget, method.batch_size, course.passes(state))

    epoch = course.budget.epochs if course.budget.fixed else 1
    first = Round(sweep.begin(method, course.start), epoch, np.int32(0), history.empty())
    return repeat(turn, lambda now: now.go_on, first, (course.problem, method, course.budget))


@jax.jit
def _plan(now: Round, budget: Budget, k: int, passes: Array) -> Round:
    """Checks cost a pass each, so they grow apart."""
    last = budget.epochs
    if last is None:
        last = jnp.clip(jnp.ceil(_UPDATES * (k / now.check.n)), _EPOCHS, ENDLESS)
    done = jnp.maximum(now.epoch, now.state.cursor.epoch)
    go_on = _can_go_on(now, budget, done, last) & now.state.sound & ~now.check.within
    epoch = jnp.minimum(done + jnp.maximum(done // 2, 1), last).astype(jnp.int32)
    return _recorded(now, passes)._replace(
        epoch=epoch, go_on=go_on & all_finite(now.check.view.point.value)
    )


def _can_go_on(now: Round, budget: Budget, done: Array, last: Any) -> Array:
    return (done < last) & (budget.updates.minus(now.state.count, jnp.float32) > 0)


def _recorded(now: Round, passes: Array) -> Round:
    checks = now.checks + 1
    record = history.record(now.history, now.checks, passes + checks, now.check.residual)
    return now._replace(checks=checks, history=record)


def _self_tuned(course: Course, method: SGD, tuning: Tuning) -> Outcome:
    """An averaged epoch, and if that is not enough, more from the best point so far."""
    problem, pilot = course.problem, tuning.pilot
    state = sweep.begin(tuning.method, tuning.start)
    one = np.ones((), course.start.dtype)
    first = Round(state, np.int32(course.laps), np.int32(0), history.empty(), one)

    def run() -> Outcome:
        skip = np.False_
        if pilot is not None and course.budget.epochs is None and course.feed.walk is not None:
            skip = _is_short(course.feed.walk.length, pilot)
        updates = _unless(skip, course.budget.updates)
        state, check = course.run(tuning.method, first, updates)
        single = first._replace(state=state, check=check)
        worse = on_host(_is_poor(single, pilot))
        retreat = when(worse, lambda: course.inspect(tuning.start), check)
        now = single._replace(checks=worse.astype(np.int32), check=retreat)
        now = _review(now, check, course.budget, course.passes(state), False)
        now = now._replace(epoch=on_host(now.epoch) - skip, go_on=on_host(now.go_on) | skip)
        extra = tuning.passes + (0 if pilot is None else on_host(pilot.read) / on_host(check.n))

        def turn(now: Round) -> Round:
            again = later(method, tuning, now.check.view, now.check.n, now.caution)
            state = sweep.begin(again, now.check.theta)
            state = state._replace(count=now.state.count, cursor=now.state.cursor)
            state, check = course.run(again, now._replace(state=state))
            now = now._replace(state=state._replace(average=now.state.average))
            # On the edge of a projection's set G is not zero, so its size shows no progress.
            trusted = on_host(state.sound) & (method.projection is not None)
            return _review(now, check, course.budget, course.passes(state), trusted)

        if is_traced(course.budget.epochs) or course.budget.epochs != course.laps:
            now = when(now.go_on, lambda: repeat(turn, lambda now: now.go_on, now, problem), now)
        # The estimate is the best point that was checked, whatever became of the last epoch.
        now = now._replace(state=now.state._replace(sound=np.True_))
        return _outcome(course, tuning.method, now, extra, advise=False)

    if pilot is None:
        return run()
    status = on_host(pilot.status)
    if not is_traced(status) and status == Status.CONVERGED:
        return run()
    # The pilot has grown to all the rows, so its verdict stands.
    check = pilot.check
    passes = (on_host(pilot.read) / on_host(check.n) + tuning.passes).astype(np.float32)
    notes = interval_notes(tuning.method, state, check, np.False_, np.False_)
    failed = Outcome(
        check.theta, status, check.residual, 0, passes, first.history, pilot.blame, notes
    )
    return choose(status == Status.CONVERGED, run(), failed) if is_traced(status) else failed


@jax.jit
def _is_short(length: Array, pilot: Any) -> Array:
    """Whether an averaged epoch would gain too little on the pilot, so anchoring starts at once."""
    return length < jnp.maximum(_AVERAGEABLE * pilot.rarity, 8.0 * pilot.samples)


@jax.jit
def _unless(skip: Array, updates: Counter) -> Counter:
    return choose(skip, Counter(), updates)


@jax.jit
def _is_poor(now: Round, pilot: Any) -> Array:
    """Whether the first epoch may have ended farther from the root than it began."""
    check = now.check
    expected = jnp.inf if pilot is None else 3 * jnp.sqrt(check.n / pilot.check.n) + 1
    return ~(now.state.sound & check.view.jacobian.full_rank & (check.residual < expected))


@jax.jit
@precisely
def _review(now: Round, new: Check, budget: Budget, passes: Array, trusted: Any) -> Round:
    """Keep the better of the best point and a `new` one, and take more care after a setback."""
    scatter = now.check.view.scatter
    nearer = scatter.length(new.view.point.value) <= scatter.length(now.check.view.point.value)
    better = (nearer | new.within | trusted) & new.view.jacobian.full_rank
    check = choose(better, new, now.check)
    caution = jnp.where(better, jnp.minimum(2 * now.caution, 1), now.caution / 4)
    now = _recorded(now._replace(check=check, caution=caution), passes)

    close = check.within
    if check.cov is not None:  # the residual is a mean over the parameters, and could hide one
        gap = jnp.abs(check.view.jacobian.newton(check.view.point.value))
        stderr = jnp.sqrt(jnp.diagonal(check.cov) / check.n)
        tol = 1.0 if budget.tol is None else budget.tol
        close &= check.certain | jnp.all(gap <= 0.8 * tol * stderr) | (now.checks > 3)
    last = _TUNED_EPOCHS if budget.epochs is None else budget.epochs
    go_on = _can_go_on(now, budget, now.epoch, last) & (budget.fixed | ~close)
    usable = all_finite(check.view.point.value) & (caution > 1e-6)
    return now._replace(epoch=now.epoch + 1, go_on=go_on & usable)


def _outcome(
    course: Course, method: Stochastic, end: Round, extra: Any, advise: bool = True
) -> Outcome:
    problem, check, state = course.problem, end.check, end.state
    course.feed.close()
    finding: Finding = conclude(problem, check, state.sound, course.start)
    read = course.passes(state)
    passes = read + on_host(end.checks) + on_host(finding.passes) + extra
    fresh = isinstance(walk := course.feed.walk, Draws)
    once = (on_host(end.checks) == 1) & (fresh or method.order != "replace")
    once = once & (read - course.feed.weighings <= 1)
    status = on_host(finding.status)
    notes = interval_notes(method, state, check, once, status == Status.CONVERGED)
    theta = check.theta
    if not is_traced(status):
        theta = course.start if status == Status.NONFINITE else theta
        if advise and status == Status.DIVERGED:
            notes |= safe_step(method, problem, course.start, walk if fresh else None)
    steps, passes = state.count.whole(), passes.astype(np.float32)
    return Outcome(theta, status, check.residual, steps, passes, end.history, finding.blame, notes)
