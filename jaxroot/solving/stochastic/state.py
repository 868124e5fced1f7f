"""The state of a run in epochs: how it goes on, is shown to an observer, and is taken up again."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import Driver, choose
from jaxroot.core.counter import Counter
from jaxroot.core.floats import epsilon
from jaxroot.data.row_order import Cursor
from jaxroot.equations.problem import Problem
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.checkpoint import Saved, restored
from jaxroot.solving.nearness import Check, inspect
from jaxroot.solving.progress import Moment, Observer
from jaxroot.solving.status import no_history, recorded
from jaxroot.solving.stochastic import scan
from jaxroot.solving.stochastic.checking import inspect_cheaply, inspect_roughly
from jaxroot.solving.stochastic.scan import State
from jaxroot.solving.stochastic.updates import Updater


class Budget(NamedTuple):
    """Counted from the very start of a run, however often it has been resumed."""

    updates: Counter
    epochs: Array  # None leaves it to the size of the data
    fixed: bool  # whether to run them all, even if the residual is within the tolerance sooner
    asked: bool  # whether the user set either limit
    tol: Array
    begun: int  # the epochs that earlier calls ran


class EpochState(NamedTuple):
    """Where a run stands between epochs."""

    state: State
    cursor: Cursor = Cursor()
    epoch: Array = np.int32(0)  # how many are done
    checks: Array = np.int32(0)
    step_multiplier: Array = None  # what a self-tuned step is multiplied by
    history: Array = no_history()
    check: Check = None  # type: ignore[assignment]  # the latest, or of a self-tuned run the best
    go_on: Array = None

    def to_save(self) -> PyTree:
        """A and Σ can be formed again. G stays, to tell this equation from another."""
        check: PyTree = self.check and {"theta": self.check.theta, "G": self.check.means.value}
        return self._replace(history=None, check=check, go_on=None)


@dataclass
class RunConfig:
    """What does not change during a run."""

    problem: Problem
    updater: Updater
    start: Array
    budget: Budget
    observer: Observer
    epochs_per_pass: int  # the epochs of the order in one pass
    needs_matrices: bool  # at every check, to tune the next epoch by
    can_converge: bool  # false where no check that it can afford would show a root

    def begin(self, first: EpochState) -> EpochState:
        """`first`, unless a run is resumed."""
        if (saved := self.observer.resumed) is None:
            return first
        now = restored(first.to_save(), saved)
        if "check.theta" in saved:
            now = now._replace(check=self._verified(saved), checks=now.checks + 1)
        self.updater.samples.seek(now.cursor)
        return now._replace(history=first.history)

    def inspect(self, theta: Array) -> Check:
        look = inspect if self.needs_matrices else inspect_cheaply
        look = look if self.can_converge else inspect_roughly
        return look(self.problem, theta, self.start, self.budget.tol)

    def run(
        self, method: Stochastic, now: EpochState, until: Array, most: Counter | None = None
    ) -> EpochState:
        """Until so many epochs are done, or the `most` updates."""
        most = most or self.budget.updates
        self.updater.report = lambda state, cursor: self._report(
            now._replace(state=state, cursor=cursor), scan.estimate(method, state)
        )
        state, cursor = self.updater.run(method, now.state, now.cursor, until, most)
        is_cut = most.minus(state.count, np.float32) <= 0
        epoch = xp.maximum(choose(is_cut, now.epoch, until), cursor.epoch).astype(np.int32)
        return now._replace(state=state, cursor=cursor, epoch=epoch)

    def checked(self, now: EpochState, check: Check) -> EpochState:
        now = now._replace(check=check, checks=now.checks + 1)
        row = self.passes(now), check.residual, now.checks - 1, check.loss
        self._report(now, check.theta)
        return now._replace(history=recorded(now.history, *row))

    def pause(self, now: EpochState, theta: Array, residual: Array, loss: Array) -> None:
        """Show the observer the end of an epoch. It may stop the run by raising."""
        if self.problem.driver is Driver.HOST and now.state.sound:
            counts = now.state.count.whole(), self.passes(now)
            self.observer.pause(Moment(theta, *counts, residual, loss), now.to_save())

    def can_go_on(self, now: EpochState, last: Array) -> Array:
        return (now.epoch < last) & (self.budget.updates.minus(now.state.count, np.float32) > 0)

    def read(self, cursor: Cursor) -> Array:
        """The passes that went into updates."""
        return self.updater.samples.passes(cursor) / np.float32(self.epochs_per_pass)

    def passes(self, now: EpochState) -> Array:
        return self.read(now.cursor) + now.checks

    def _report(self, now: EpochState, theta: Array) -> None:
        check = now.check
        residual, n = (check.residual, check.n) if check else (np.inf, self.problem.source.rows)
        self.observer.update(theta, now.state.count.whole(), self.passes(now), residual, n)

    def _verified(self, saved: Saved) -> Check:
        check = self.inspect(saved["check.theta"])
        gap = np.linalg.norm(check.means.value - saved["check.G"])
        if not gap <= epsilon(check.theta) ** 0.5 * np.linalg.norm(check.view.meat.spread):
            raise ValueError(
                "`resume` holds a run of another equation, or on other data: the mean of H is not "
                "what that run found at the same θ. To start a new run from its θ, pass its "
                "solution as theta0."
            )
        return check
