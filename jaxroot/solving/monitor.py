"""What happens between epochs, or between steps: validation, a checkpoint and a callback."""

from dataclasses import replace

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.status import Status
from jaxroot.equations.setup import Setup
from jaxroot.equations.subspace import Subspace
from jaxroot.methods.base import Method
from jaxroot.solving import checkpoint
from jaxroot.solving.progress import Moment, Progress
from jaxroot.solving.solution import Solution, solution_of
from jaxroot.solving.status import Outcome, history_of
from jaxroot.solving.stochastic.checking import affordable, inspect_cheaply, mean_loss
from jaxroot.solving.training import Training, Validation


class Stopped(Exception):
    """The callback or the validation loss ends the run, for the reason given."""


class Failed(Exception):
    """The callback or the checkpoint raised, which is the cause of this."""


class Monitor(Progress):
    """Keeps the history of a run on the host, and all that it takes to resume it."""

    def __init__(
        self,
        progress: bool | None,
        training: Training,
        validation: Validation | None,
        setup: Setup,
        narrow: Subspace,
        method: Method,
    ) -> None:
        self._training, self._validation, self._method = training, validation, method
        self._setup, self._narrow = setup, narrow
        self.pauses, self.resumed = training.pauses, training.resume
        saved = self.resumed or {}
        self._history: list[Array] = list(saved.get("history", ()))
        self._now = Moment(narrow.setup.theta, int(saved.get("steps", 0)), 0.0, np.inf, None)
        self._run: PyTree = None
        self._earlier = 0.0  # the passes of a full-batch solve's earlier runs
        self._best, self._lowest, self._waited = self._now, np.inf, 0
        if validation and "best.theta" in saved:
            self._best = Moment(saved["best.theta"], saved["best.steps"], 0.0, np.nan, None)
            self._waited = int(saved["best.waited"])
            self._lowest = validation.loss(narrow.widen(self._best.theta))
        super().__init__(progress)

    @property
    def wants_check(self) -> bool:  # type: ignore[override]
        """A callback is shown the residual. A checkpoint needs one G to know its equation by."""
        training = self._training
        return bool(training.callback or (training.checkpoint and self._run is None))

    def update(
        self, theta: Array, steps: Array, passes: Array, residual: Array, rows: Array
    ) -> None:
        if self.last and passes < self.last[2]:
            self._earlier += float(self.last[2])
        super().update(theta, steps, passes, residual, rows)
        # A trial that is turned down leaves θ as it was.
        if (
            self.pauses
            and not self._method.stochastic
            and steps
            and (theta != self._now.theta).any()
        ):
            problem = self._narrow.setup.problem
            # The method may be at work on a subsample, or on a smoother equation.
            loss = mean_loss(problem, theta) if problem.equation.has_loss else None
            self.pause(Moment(theta, self._now.steps + 1, self._earlier + passes, residual, loss))

    def pause(self, now: Moment, run: PyTree = None) -> None:
        training, is_new = self._training, now.steps > self._now.steps
        score = self._score(now) if is_new else np.nan
        self._now, self._run = now, run
        if is_new:
            self._history.append(
                (now.passes, now.residual, np.nan if now.loss is None else now.loss, score)
            )
        if training.checkpoint:
            try:
                checkpoint.write(training.checkpoint, self._saved())
            except OSError as error:
                raise Failed("The checkpoint could not be written") from error
        if is_new and training.callback:
            solution = self.unfinished(now, "The run is under way.")
            try:
                answer = training.callback(solution)
            except Exception as error:
                raise Failed("The callback raised") from error
            # A callback that logs may well return a count of bytes.
            if getattr(answer, "dtype", type(answer)) == np.dtype(bool) and answer:
                raise Stopped("The callback stopped the run.")
        if is_new and self._waited >= training.patience:
            units = "epochs" if self._method.stochastic else "steps"
            raise Stopped(
                f"Stopped early: the validation loss has not fallen for {self._waited} {units}."
            )

    def unfinished(self, now: Moment, message: str) -> Solution:
        outcome = Outcome.unmade(self._narrow.widen(now.theta), Status.INTERRUPTED)
        outcome = outcome.after(now.passes, now.steps)._replace(residual=now.residual)
        solution = solution_of(self._setup, self._method.name, outcome)
        return self.completed(replace(solution, _detail=message))

    def cut_off(self, cause: str) -> Solution:
        """With the last iterate, which may be from the middle of an epoch."""
        now = Moment(*self.last, None) if self.last else self._now
        how = "`resume`" if self._run or self.resumed else "theta0"
        return self.unfinished(
            now, f"{cause}. To go on, pass this error's `.solution` to `solve` as {how}."
        )

    def stopped(self, reason: str) -> Solution:
        if not self._validation:
            return self.unfinished(self._now, reason)
        best = self._best._replace(steps=self._now.steps, passes=self._now.passes)
        if np.isnan(best.residual):
            problem, start = affordable(self._narrow.setup.problem), self._narrow.setup.theta
            residual = inspect_cheaply(problem, best.theta, start, None).residual
            best = best._replace(residual=residual, passes=best.passes + 1)
        about = f"θ is from step {self._best.steps:,}, where the validation loss was lowest"
        return self.unfinished(best, f"{reason} {about}: {self._lowest:.6g}.")

    @property
    def has_reader(self) -> bool:
        setups = [self._setup, *([self._validation.setup] if self._validation else [])]
        return any(setup.problem.source.rows is None for setup in setups)

    @property
    def has_better(self) -> bool:
        """Whether an earlier iterate did better on the validation data than the last."""
        return self._waited > 0

    def completed(self, solution: Solution) -> Solution:
        """With the history that was kept here, and the state to resume from."""
        if self._history:
            solution = replace(solution, history=history_of(self._history))
        return replace(solution, _run=self._saved() if self._run else self.resumed)

    def _score(self, now: Moment) -> float:
        if not self._validation:
            return np.nan
        score = self._validation.loss(self._narrow.widen(now.theta))
        self._waited += 1
        if score < self._lowest:
            self._best, self._lowest, self._waited = now, score, 0
        return score

    def _saved(self) -> checkpoint.Saved:
        best = {"theta": self._best.theta, "steps": self._best.steps, "waited": self._waited}
        own = {
            "origin": self._setup.theta,
            "steps": self._now.steps,
            "history": np.array(self._history, np.float32).reshape(-1, 4),
            "best": best if self._validation else None,
        }
        return checkpoint.saved(self._run._asdict() | own, self._setup.layout, self._method)
