"""The one epoch loop: updates, then a check on all the rows, until a root or the end of a budget.

`Epochs` runs a recursion as it was given. `SelfTuned` differs only in how it plans each epoch, and
in what it makes of the check that follows.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, Flag, PyTree, all_finite, epsilon, xp
from jaxroot.core.control import choose, loop, select, when
from jaxroot.core.counter import Counter
from jaxroot.core.shuffle import Cursor
from jaxroot.core.status import Status
from jaxroot.data.row_order import is_streamed
from jaxroot.data.sampler import drawn
from jaxroot.equations.problem import Problem
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import State, Stochastic
from jaxroot.solving.checkpoint import restored
from jaxroot.solving.nearness import Check, inspect
from jaxroot.solving.progress import Limits, Moment, Observer
from jaxroot.solving.search import warm_up
from jaxroot.solving.status import Intervals, Outcome, no_history, recorded
from jaxroot.solving.stochastic import layers
from jaxroot.solving.stochastic.checking import Checker, affordable
from jaxroot.solving.stochastic.pilot import Pilot
from jaxroot.solving.stochastic.tuning import Tuning, checker_for, tune
from jaxroot.solving.stochastic.updates import ENDLESS, Updater

# With no `epochs` or `max_steps`, a run gives up after this many epochs and this many updates.
_EPOCHS, _UPDATES = 100, 100_000
_TUNED_EPOCHS = 40
# A run that nobody watches stops after each epoch only up to here, since on few rows that is slow.
_SINGLY = 128
# With fewer samples than this on some direction of θ, an averaged epoch would end too far off.
_AVERAGEABLE = 300
# Ever new keys average away the noise that a check, with one key for each row, still has. So the
# two roots differ by up to a standard error, and the tolerance is that of `sandwich`.
_KEYED_TOL = 2.0
# A pass over a stream that augments its rows may move G by so many standard errors.
_AUGMENTED = 6.0


def solve_in_epochs(problem: Problem, start: Array, method: Stochastic, limits: Limits) -> Outcome:
    problem, budget = _budget(affordable(problem), method, limits)
    is_tuned = isinstance(method, SGD) and method.tunes_itself
    has_pilot = is_tuned and not problem.diagonal
    warm = Outcome.unmade(start) if has_pilot else warm_up(problem, start, limits)
    start, spent = warm.theta, warm.passes
    updater = Updater(problem, method)
    is_eager = updater.on_host  # a trace would compile every fallback, used or not
    checker = replace(checker_for(problem, start, is_tuned), tol=limits.tol, screens=is_eager)
    problem, start = checker.problem, checker.start
    if problem.structure.keyed and not (is_tuned or budget.is_fresh) and limits.tol is None:
        checker = replace(checker, tol=_KEYED_TOL)
    with contextlib.closing(updater.batches):
        if not (isinstance(method, SGD) and is_tuned):
            return Epochs(method, checker, updater, budget, limits.observer).solve().after(spent)
        tuning = tune(method, problem, start, updater)
        if is_eager and budget.asked and _has_no_single_root(problem, tuning.pilot):
            checker = replace(checker, problem=problem.by_diagonal(), is_singular=True)
            tuning = tune(method, checker.problem, start, updater)
        if problem.structure.starts:  # H may be undefined at the zeros that the pilot replaced
            checker = replace(checker, start=tuning.start)
        run = SelfTuned(tuning.first, checker, updater, budget, limits.observer, tuning)
        return run.solve().after(tuning.passes + spent)


class Budget(NamedTuple):
    """Counted from the very start of a run, however often it has been resumed."""

    updates: Counter
    epochs: Array | int | None  # None leaves it to the run
    fixed: bool  # whether to run them all, even if the residual is within the tolerance sooner
    asked: bool  # whether the user set either limit
    begun: int  # the epochs that earlier calls ran
    is_fresh: bool  # the rows are a Sampler's, so that all the epochs are one pass


def _budget(problem: Problem, method: Stochastic, limits: Limits) -> tuple[Problem, Budget]:
    """With any rows drawn that it takes. For a resumed run, the limits are so many more."""
    epochs, steps, saved = method.epochs, limits.max_steps, limits.observer.resumed
    begun, made = (int(saved["epoch"]), int(saved["steps"])) if saved else (0, 0)
    asked = epochs is not None or steps is not None
    samples = None if steps is None else steps * float(method.batch_size)
    fixed = replace(problem, source=drawn(problem.source, method.key, samples, epochs))
    if is_fresh := fixed.source is not problem.source:
        epochs = fixed.source.epochs_per_pass  # type: ignore[attr-defined]
    updates = Counter(np.int32(ENDLESS)) if steps is None else Counter.of(made + steps)
    last = begun + epochs if epochs is not None else ENDLESS if asked else None
    return fixed, Budget(updates, last, epochs is not None, asked, begun, is_fresh)


def _has_no_single_root(problem: Problem, pilot: Pilot | None) -> Flag:
    """Whether the pilot failed in a way that is no reason to refuse some epochs."""
    if pilot is None or not layers.is_layered(problem.equation):
        return pilot is not None and pilot.status == Status.SINGULAR
    return pilot.status not in (Status.CONVERGED, Status.NONFINITE)


class EpochState(NamedTuple):
    """Where a run stands between epochs. Checkpoints store these fields by name."""

    state: State
    cursor: Cursor = Cursor()
    epoch: Array = np.int32(0)  # how many are done
    checks: Array = np.int32(0)
    step_multiplier: Array = np.float32(1)  # what a self-tuned step is multiplied by
    history: Array = no_history()
    check: Check = None  # type: ignore[assignment]  # the latest, or of a self-tuned run the best
    go_on: Array = np.True_


class Plan(NamedTuple):
    """The updates before the next check."""

    method: Stochastic
    state: State
    epoch: Array  # they end when so many epochs are done
    updates: Counter  # or so many updates


@dataclass
class Epochs:
    method: Stochastic
    checker: Checker
    updater: Updater
    budget: Budget
    observer: Observer

    saved_fields: ClassVar[tuple[str, ...]] = "state", "cursor", "epoch", "checks"

    def solve(self) -> Outcome:
        first = self._resumed(EpochState(self.method.init(self.checker.start)))
        driver = self.checker.problem.driver
        return self._outcome(driver.do_while(self._epoch, lambda now: now.go_on, first))

    def _epoch(self, old: EpochState) -> EpochState:
        method, state, until, most = self._plan(old)

        def report(state: State, cursor: Cursor) -> None:
            self._report(old._replace(state=state, cursor=cursor), method.result(state))

        state, cursor = self.updater.run(method, state, old.cursor, most, until, report)
        is_cut = most.minus(state.count, np.float32) <= 0
        epoch = xp.maximum(choose(is_cut, old.epoch, until), cursor.epoch).astype(np.int32)
        now = old._replace(state=state._replace(loss=None), cursor=cursor, epoch=epoch)
        if self._can_skip_check(now):
            samples = method.batch_size * state.count.minus(old.state.count, np.float32)
            loss = None if state.loss is None else state.loss / samples
            self._pause(now, method.result(state), np.nan, loss)
            return now._replace(go_on=np.True_)

        now = self._review(old, now, self._inspect(method.result(state), state))
        now, check = now._replace(checks=now.checks + 1), now.check
        self._report(now, check.theta)
        self._pause(now, check.theta, check.residual, check.loss)
        row = self._passes(now), check.residual, now.checks - 1, check.loss
        go_on = now.go_on & all_finite(check.means.value) & self._has_budget(now)
        return now._replace(history=recorded(now.history, *row), go_on=go_on)

    def _plan(self, now: EpochState) -> Plan:
        method, state, is_lazy = self.method, now.state, bool(self.updater.lazy_form(self.method))
        stride: Array | int
        if self.observer.pauses:
            stride = 1
        elif not self.budget.fixed:  # checks cost a pass each, so they grow apart
            stride = xp.maximum(now.epoch // 2, 1)
        elif self.observer.keeps_history:
            # Where an average or a lazy θ is brought up to date changes its last bits.
            is_even = method.averages_from is None and not is_lazy
            stride = now.epoch // 8 if is_even and now.epoch >= _SINGLY else 1
        else:
            stride = ENDLESS
        # Adding up the loss of each batch costs far less than a check would.
        if self.observer.keeps_history and self.checker.problem.equation.has_loss and not is_lazy:
            state = state._replace(loss=np.zeros((), state.theta.dtype))
        until = xp.minimum(now.epoch + stride, self._last_epoch(now)).astype(np.int32)
        return Plan(method, state, until, self.budget.updates)

    def _can_skip_check(self, now: EpochState) -> Flag:
        """Whether this stop is only for an entry in the history."""
        is_idle = self.observer.keeps_history and not self.observer.wants_check
        return is_idle and self.budget.fixed and now.state.sound and self._has_budget(now)

    def _inspect(self, theta: Array, state: State | None = None) -> Check:
        checker = self.checker.around(theta, state.average) if state else self.checker
        return checker.inspect(theta)

    def _review(self, old: EpochState, now: EpochState, check: Check) -> EpochState:
        """With the check to keep, and whether another epoch is called for."""
        go_on = now.state.sound & (self.budget.fixed | ~check.within)
        return now._replace(check=check, go_on=go_on)

    def _last_epoch(self, now: EpochState) -> Array | int:
        if self.budget.epochs is not None or now.check is None:
            return ENDLESS if self.budget.epochs is None else self.budget.epochs
        epochs = xp.ceil(_UPDATES * (self.method.batch_size / now.check.n))
        return self.budget.begun + xp.clip(epochs, _EPOCHS, ENDLESS)

    def _has_budget(self, now: EpochState) -> Array:
        updates = self.budget.updates.minus(now.state.count, np.float32)
        return (now.epoch < self._last_epoch(now)) & (updates > 0)

    def _passes(self, now: EpochState) -> Array:
        return self.updater.batches.passes(now.cursor) + now.checks

    def _report(self, now: EpochState, theta: Array) -> None:
        check, source = now.check, self.checker.problem.source
        residual, rows = (check.residual, check.n) if check else (np.inf, source.rows)
        counts = now.state.count.whole(), self._passes(now)
        self.observer.update(Moment(theta, *counts, residual), rows)

    def _pause(self, now: EpochState, theta: Array, residual: Array, loss: Array | None) -> None:
        """Show the observer the end of an epoch. It may stop the run by raising."""
        if self.observer.keeps_history and now.state.sound:
            counts = now.state.count.whole(), self._passes(now)
            self.observer.pause(Moment(theta, *counts, residual, loss), self._to_save(now))

    def _to_save(self, now: EpochState) -> dict[str, PyTree]:
        """A and Σ can be formed again. G stays, to tell this equation from another."""
        check = now.check and {"theta": now.check.theta, "G": now.check.means.value}
        return {name: getattr(now, name) for name in self.saved_fields} | {"check": check}

    def _resumed(self, first: EpochState) -> EpochState:
        """`first`, unless a saved run is to go on."""
        if (saved := self.observer.resumed) is None:
            return first
        now = first._replace(**restored(self._to_save(first), saved))
        if "check.theta" in saved:
            check = self._inspect(saved["check.theta"])
            if not self._is_same_equation(check, saved["check.G"]):
                raise ValueError(
                    "`resume` holds a run of another equation, or on other data: the mean of H is "
                    "not what that run found at the same θ. To start a new run from its θ, pass "
                    "its solution as theta0."
                )
            now = now._replace(check=check, checks=now.checks + 1)
        self.updater.batches.seek(now.cursor)
        return now

    def _is_same_equation(self, check: Check, value: Array) -> bool:
        """Whether an earlier run could have found this G at the same θ."""
        problem, gap = self.checker.problem, np.linalg.norm(check.means.value - value)
        spread = np.linalg.norm(check.view.meat.spread)
        if gap <= epsilon(check.theta) ** 0.5 * spread:
            return True
        if is_streamed(problem.source):
            problem.value(check.theta)  # only a second pass shows that its rows change
        return problem.source.has_changed and gap <= _AUGMENTED * spread / np.sqrt(check.n)

    def _outcome(self, end: EpochState) -> Outcome:
        check, state, batches = end.check, end.state, self.updater.batches
        batches.close()
        status, blame, passes = self.checker.verdict(check, state.sound, self.budget.asked)
        once = np.bool_(self.budget.is_fresh or self.method.order != "replace")
        once &= (end.checks == 1) & (batches.passes(end.cursor) - batches.weighings <= 1)
        theta = choose(status == Status.NONFINITE, self.checker.start, check.theta)
        counts = state.count.whole(), self._passes(end), end.history
        outcome = Outcome(theta, status, check.residual, *counts, blame).after(passes)
        return outcome._replace(intervals=self._intervals(state, check, once, status))

    def _intervals(
        self, state: State, check: Check, once: Array, status: Array
    ) -> Intervals | None:
        """The run read its rows `once`, or else none is valid."""
        if (average := state.average) is None:
            return None
        updates = average.count.real(average.mean.dtype)
        ok = has_path = status == Status.CONVERGED
        in_order = self.method.order == "cycle"
        cov = lag = None
        if (V := check.cov) is not None:
            samples = xp.minimum(self.method.batch_size * updates, check.n)
            # `cov` allows for rows that were not averaged. The rest of the gap to the root is lag.
            allowed = xp.sqrt(xp.abs(xp.diagonal(V) * (1 / samples - 1 / check.n)))
            gap = check.view.jacobian.newton(check.means.value)
            lag = gap - xp.clip(gap, -allowed, allowed)
            cov = self.checker.plug_in(xp.where(once & ok & (updates > 1), V / samples, np.nan))
            if (in_order or cov is None) and not self.method.projection:
                # The residual takes the rows for independent, and G for smooth. The path does not.
                is_steady = check.view.jacobian.full_rank & average.has_settled
                has_path = ok | ((status == Status.MAX_STEPS) & is_steady)
        scale = xp.where(once & has_path & (updates > 1), average.random_scale(lag), np.nan)
        return Intervals(once, cov, scale, np.True_ if in_order else None, lag)


@dataclass
class SelfTuned(Epochs):
    """An averaged epoch, and if that is not enough, more from the best point so far."""

    method: SGD
    tuning: Tuning

    saved_fields = *Epochs.saved_fields, "step_multiplier"

    def solve(self) -> Outcome:
        pilot, state = self.tuning.pilot, self.method.init(self.tuning.start)

        def run() -> Outcome:
            first = EpochState(state, step_multiplier=np.ones((), state.theta.dtype))
            now = self._epoch(self._resumed(first))  # its method is not that of the others
            if not self.budget.is_fresh:
                now = loop(lambda now: now.go_on, self._epoch, now)
            return self._outcome(now).after(pilot.read / now.check.n if pilot else 0)

        if pilot is None:
            return run()
        failed = pilot.failure(self._intervals(state, pilot.check, np.False_, pilot.status))
        return select(pilot.ok, run, failed.after(pilot.read / pilot.check.n))

    def _plan(self, now: EpochState) -> Plan:
        budget = self.budget
        if now.check is None:
            until = np.int32(budget.epochs if budget.is_fresh else 1)
            updates = choose(self._is_short(), Counter(), budget.updates)
            return Plan(self.method, now.state, until, updates)
        method = self.tuning.later(now.check, now.step_multiplier)
        state = method.init(now.check.theta)._replace(count=now.state.count)
        return Plan(method, state, now.epoch + 1, budget.updates)

    def _is_short(self) -> Array:
        """Whether an averaged epoch would gain too little on the pilot, so SVRG starts at once."""
        pilot, is_free = self.tuning.pilot, self.budget.epochs is None
        if pilot is None or not is_free or is_streamed(self.checker.problem.source):
            return np.False_
        enough = xp.maximum(_AVERAGEABLE * pilot.rarity, 8.0 * pilot.samples)
        return self.updater.batches.length < enough

    def _can_skip_check(self, now: EpochState) -> Flag:
        return False

    def _inspect(self, theta: Array, state: State | None = None) -> Check:
        """After a pilot, each epoch is tuned by A."""
        checker = self.checker
        if self.tuning.pilot is None:
            return checker.inspect(theta)
        return inspect(checker.problem, theta, checker.start, checker.tol)

    def _review(self, old: EpochState, now: EpochState, check: Check) -> EpochState:
        """Keep the better of the best point and the new one, and take care after a setback."""
        sound, state, best = now.state.sound, now.state._replace(sound=np.True_), old.check
        if is_first := best is None:
            is_poor = self._is_poor(sound, check)
            best = when(is_poor, lambda: self._inspect(self.tuning.start), check)
            now, trusted = now._replace(checks=is_poor.astype(np.int32)), False
        else:  # on the edge of a projection's set G is not zero, so its size shows no progress
            trusted = sound & (self.method.projection is not None)
            state = state._replace(average=old.state.average)
        nearer = best.view.meat.length(check.means.value) <= best.view.meat.length(best.means.value)
        if check.loss is not None and not self.checker.can_converge:
            nearer = check.loss <= best.loss  # a network's G grows as it learns
        better = (nearer | check.within | trusted) & check.view.jacobian.full_rank
        best, multiplier = choose(better, check, best), old.step_multiplier
        multiplier = xp.where(better, xp.minimum(2 * multiplier, 1), multiplier / 4)
        go_on = (self.budget.fixed | ~self._is_close(best, now.checks)) & (multiplier > 1e-6)
        go_on |= is_first and self._is_short()
        return now._replace(state=state, check=best, step_multiplier=multiplier, go_on=go_on)

    def _is_poor(self, sound: Array, check: Check) -> Array:
        """Whether the first epoch may have ended farther from the root than it began."""
        pilot, can_converge = self.tuning.pilot, self.checker.can_converge
        expected = np.inf if pilot is None else 3 * xp.sqrt(check.n / pilot.check.n) + 1
        return ~(sound & check.view.jacobian.full_rank & (check.residual < expected) & can_converge)

    def _is_close(self, check: Check, checks: Array) -> Array:
        """The residual is a mean over the parameters, and could hide one."""
        if (V := check.cov) is None:
            return check.within
        gap = xp.abs(check.view.jacobian.newton(check.means.value))
        tol = 1.0 if self.checker.tol is None else self.checker.tol
        is_each_near = xp.all(gap <= 0.8 * tol * xp.sqrt(xp.diagonal(V) / check.n))
        return check.within & (check.certain | is_each_near | (checks >= 3))

    def _last_epoch(self, now: EpochState) -> Array | int:
        epochs = self.budget.epochs
        return self.budget.begun + _TUNED_EPOCHS if epochs is None else epochs
