"""Stochastic methods under `solve`: epochs, with checks on all the rows between them."""

import contextlib
from dataclasses import replace

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import Driver, choose, loop, possibly, select, surely, when
from jaxroot.core.counter import Counter
from jaxroot.core.floats import all_finite
from jaxroot.core.status import Status
from jaxroot.data.sampler import Draws
from jaxroot.equations.problem import Problem
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.nearness import Check
from jaxroot.solving.progress import Limits
from jaxroot.solving.search import warm_up
from jaxroot.solving.status import Outcome
from jaxroot.solving.stochastic import layers, scan
from jaxroot.solving.stochastic.checking import affordable, conclude, fall_short
from jaxroot.solving.stochastic.intervals import from_average
from jaxroot.solving.stochastic.pilot import Pilot
from jaxroot.solving.stochastic.state import Budget, EpochState, RunConfig
from jaxroot.solving.stochastic.tuning import Tuning, later, tune
from jaxroot.solving.stochastic.updates import ENDLESS, Updater

# With no `epochs` or `max_steps`, a run gives up after this many epochs and this many updates.
_EPOCHS, _UPDATES = 100, 100_000
_TUNED_EPOCHS = 40
# A run that nobody watches stops after each epoch only up to here, since on few rows that is slow.
_SINGLY = 128
# With fewer samples than this on some direction of θ, an averaged epoch would end too far off.
_AVERAGEABLE = 300


def solve_in_epochs(problem: Problem, start: Array, method: Stochastic, limits: Limits) -> Outcome:
    problem, epochs, epochs_per_pass = affordable(problem), getattr(method, "epochs", None), 1
    asked = epochs is not None or limits.max_steps is not None
    if isinstance(draws := problem.source, Draws):
        rows = float(draws.wanted) * (1 if epochs is None else epochs)
        rows = rows if limits.max_steps is None else limits.max_steps * float(method.batch_size)
        problem = replace(problem, source=(source := draws.first(rows, method.key)))
        epochs = epochs_per_pass = len(source.sources)
    is_tuned = isinstance(method, SGD) and method.tunes_itself
    has_pilot = is_tuned and not problem.diagonal
    start, spent = (start, 0) if has_pilot else warm_up(problem, start, limits)
    with contextlib.closing(Updater(problem, method)) as updater:
        budget = _budget(epochs, asked, limits)
        can_converge = not layers.is_network(problem.equation)
        config = RunConfig(
            problem,
            updater,
            start,
            budget,
            limits.observer,
            epochs_per_pass,
            has_pilot,
            can_converge,
        )
        if not (isinstance(method, SGD) and is_tuned):
            return _outcome(config, method, _as_given(config, method)).after(spent)
        tuning = tune(method, problem, start, updater)
        if asked and _has_no_single_root(problem, tuning.pilot):
            config = replace(config, problem=problem.by_diagonal(), can_converge=False)
            tuning = tune(method, config.problem, start, updater)
        if problem.structure.starts:  # H may be undefined at the zeros that the pilot replaced
            config = replace(config, start=tuning.start)
        return _self_tuned(config, method, tuning).after(tuning.passes + spent)


def _budget(epochs: Array, asked: bool, limits: Limits) -> Budget:
    """For a resumed run, `epochs` and `max_steps` are so many more."""
    saved, fixed = limits.observer.resumed or {}, epochs is not None
    begun, updates = int(saved.get("epoch", 0)), Counter(np.int32(ENDLESS))
    if limits.max_steps is not None:
        updates = Counter.of(limits.max_steps + int(saved.get("steps", 0)))
    last = begun + epochs if fixed else ENDLESS if asked else None
    return Budget(updates, last, fixed, asked, limits.tol, begun)


def _as_given(config: RunConfig, method: Stochastic) -> EpochState:
    budget, k, on_the_host = config.budget, method.batch_size, config.problem.driver is Driver.HOST
    is_lazy = config.updater.lazy_form(method) is not None
    # Adding up the loss of each batch costs far less than a check would.
    has_loss = on_the_host and config.problem.equation.has_loss and not is_lazy
    nothing = np.zeros((), config.start.dtype) if has_loss else None
    # Where an average or a lazy θ is brought up to date changes its last bits.
    is_even = method.averages_from is None and not is_lazy

    def last(now: EpochState) -> Array:
        if budget.epochs is not None or now.check is None:
            return ENDLESS if budget.epochs is None else budget.epochs
        return budget.begun + xp.clip(xp.ceil(_UPDATES * (k / now.check.n)), _EPOCHS, ENDLESS)

    def next_stop(now: EpochState) -> Array:
        if config.observer.pauses:
            stride = 1
        elif not budget.fixed:  # checks cost a pass each, so they grow apart
            stride = xp.maximum(now.epoch // 2, 1)
        elif on_the_host:
            stride = now.epoch // 8 if is_even and now.epoch >= _SINGLY else 1
        else:
            stride = ENDLESS
        return xp.minimum(now.epoch + stride, last(now)).astype(np.int32)

    def epoch(old: EpochState) -> EpochState:
        now = config.run(
            method, old._replace(state=old.state._replace(loss=nothing)), next_stop(old)
        )
        loss, samples = now.state.loss, k * now.state.count.minus(old.state.count, np.float32)
        theta = scan.estimate(method, now.state)
        now = now._replace(state=now.state._replace(loss=None))
        go_on = config.can_go_on(now, last(now)) & now.state.sound
        if budget.fixed and on_the_host and go_on and not config.observer.wants_check:
            config.pause(now, theta, np.nan, loss / samples if has_loss else None)
            return now._replace(go_on=go_on)
        now = config.checked(now, check := config.inspect(theta))
        config.pause(now, theta, check.residual, check.loss)
        return now._replace(
            go_on=go_on & all_finite(check.means.value) & (budget.fixed | ~check.within)
        )

    first = config.begin(EpochState(scan.begin(method, config.start)))
    return config.problem.driver.do_while(epoch, lambda now: now.go_on, first)


def _has_no_single_root(problem: Problem, pilot: Pilot | None) -> bool:
    """Whether the pilot failed in a way that is no reason to refuse some epochs."""
    if pilot is None or not layers.is_layered(problem.equation):
        return pilot is not None and surely(pilot.status == Status.SINGULAR)
    return surely((pilot.status != Status.CONVERGED) & (pilot.status != Status.NONFINITE))


def _self_tuned(config: RunConfig, method: SGD, tuning: Tuning) -> Outcome:
    """An averaged epoch, and if that is not enough, more from the best point so far."""
    pilot, budget, row_order = tuning.pilot, config.budget, config.updater.row_order
    state = scan.begin(tuning.method, tuning.start)

    def first_epoch(now: EpochState) -> EpochState:
        skip = np.False_
        if pilot is not None and budget.epochs is None and row_order is not None:
            skip = _is_short(row_order.length, pilot)
        most = choose(skip, Counter(), budget.updates)
        now = config.run(tuning.method, now, np.int32(config.epochs_per_pass), most)
        check = config.inspect(scan.estimate(tuning.method, now.state))
        worse = _is_poor(now.state.sound, check, pilot) | (not config.can_converge)
        retreat = when(worse, lambda: config.inspect(tuning.start), check)
        now = _review(config, now._replace(checks=worse.astype(np.int32), check=retreat), check)
        return now._replace(go_on=now.go_on | skip)

    def epoch(now: EpochState) -> EpochState:
        again = later(method, tuning, now.check.view, now.check.n, now.step_multiplier)
        state = scan.begin(again, now.check.theta)._replace(count=now.state.count)
        new = config.run(again, now._replace(state=state), now.epoch + 1)
        check = config.inspect(scan.estimate(again, new.state))
        # On the edge of a projection's set G is not zero, so its size shows no progress.
        trusted = new.state.sound & (method.projection is not None)
        new = new._replace(state=new.state._replace(average=now.state.average))
        return _review(config, new, check, trusted)

    def run() -> Outcome:
        now = config.begin(EpochState(state, step_multiplier=np.ones((), config.start.dtype)))
        now = epoch(now) if now.check else first_epoch(now)
        if possibly(budget.epochs != config.epochs_per_pass):
            now = loop(lambda now: now.go_on, epoch, now)
        return _outcome(config, tuning.method, now).after(pilot.read / now.check.n if pilot else 0)

    if pilot is None:
        return run()
    # If the pilot has no root it has grown to all the rows, so its verdict stands.
    check = pilot.check
    failed = Outcome.unmade(check.theta).after(pilot.read / check.n)
    failed = failed._replace(
        status=pilot.status,
        residual=check.residual,
        blame=pilot.blame,
        intervals=from_average(state.average, method, check, np.False_, np.False_),
    )
    return select(pilot.status == Status.CONVERGED, run, failed)


def _is_short(length: Array, pilot: Pilot) -> Array:
    """Whether an averaged epoch would gain too little on the pilot, so anchoring starts at once."""
    return length < xp.maximum(_AVERAGEABLE * pilot.rarity, 8.0 * pilot.samples)


def _is_poor(sound: Array, check: Check, pilot: Pilot | None) -> Array:
    """Whether the first epoch may have ended farther from the root than it began."""
    expected = np.inf if pilot is None else 3 * xp.sqrt(check.n / pilot.check.n) + 1
    return ~(sound & check.view.jacobian.full_rank & (check.residual < expected))


def _review(config: RunConfig, now: EpochState, new: Check, trusted: Array = False) -> EpochState:
    """Keep the better of the best point and a `new` one, and take more care after a setback."""
    meat, budget = now.check.view.meat, config.budget
    nearer = meat.length(new.view.point.value) <= meat.length(now.check.view.point.value)
    if new.loss is not None and not config.can_converge:  # a network's G grows as it learns
        nearer = new.loss <= now.check.loss
    better = (nearer | new.within | trusted) & new.view.jacobian.full_rank
    check = choose(better, new, now.check)
    step_multiplier = xp.where(
        better, xp.minimum(2 * now.step_multiplier, 1), now.step_multiplier / 4
    )
    # The estimate is the best point that was checked, whatever became of this epoch.
    now = now._replace(state=now.state._replace(sound=np.True_), step_multiplier=step_multiplier)
    now = config.checked(now, check)
    config.pause(now, check.theta, check.residual, check.loss)

    close = check.within
    # The residual is a mean over the parameters, and could hide one.
    if (V := check.cov) is not None:
        gap = xp.abs(check.view.jacobian.newton(check.view.point.value))
        stderr = xp.sqrt(xp.diagonal(V) / check.n)
        tol = 1.0 if budget.tol is None else budget.tol
        close &= check.certain | xp.all(gap <= 0.8 * tol * stderr) | (now.checks > 3)
    last = budget.begun + _TUNED_EPOCHS if budget.epochs is None else budget.epochs
    usable = all_finite(check.view.point.value) & (step_multiplier > 1e-6)
    return now._replace(go_on=config.can_go_on(now, last) & (budget.fixed | ~close) & usable)


def _outcome(config: RunConfig, method: Stochastic, end: EpochState) -> Outcome:
    check, state = end.check, end.state
    config.updater.close()
    ending = config.problem, check, state.sound, config.start
    status, blame, passes = (
        conclude(*ending, config.budget.asked) if config.can_converge else fall_short(*ending)
    )
    once = isinstance(config.updater.row_order, Draws) or method.order != "replace"
    once &= (end.checks == 1) & (config.read(end.cursor) - config.updater.samples.weighings <= 1)
    intervals = from_average(state.average, method, check, once, status == Status.CONVERGED)
    theta = choose(status == Status.NONFINITE, config.start, check.theta)
    counts = state.count.whole(), config.passes(end), end.history
    return Outcome(theta, status, check.residual, *counts, blame, intervals=intervals).after(passes)
