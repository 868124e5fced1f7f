"""The options of `solve` that watch, save and continue a run, between its epochs or steps."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.checks import check_limit
from jaxroot.core.control import Driver, known
from jaxroot.core.status import Status
from jaxroot.data.groups import is_grouped
from jaxroot.data.sampler import Draws, Sampler
from jaxroot.equations.basis import Subspace
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.model import keeping_loss
from jaxroot.equations.nuisance import Reducible
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.methods.base import Method
from jaxroot.methods.one_pass import OnePass
from jaxroot.solving import checkpoint
from jaxroot.solving.progress import Moment, Progress
from jaxroot.solving.solution import Solution, solution_of
from jaxroot.solving.status import Outcome, history_of
from jaxroot.solving.stochastic.checking import Checker, affordable, mean_loss

_PATIENCE = 5


class Training(NamedTuple):
    """The options, checked before any work."""

    callback: Callable[[Solution], object] | None
    validation: PyTree
    patience: int
    resume: checkpoint.Saved | None
    checkpoint: Path | None

    @classmethod
    def of(
        cls, callback: Any, validation: PyTree, patience: int | None, resume: Any, path: Any
    ) -> "Training":
        if callback is not None and not callable(callback):
            raise TypeError(f"`callback` must be a function of a Solution, not {callback!r}.")
        check_limit(patience, "patience")
        if patience is not None and validation is None:
            raise ValueError(
                "`patience` counts how long the loss on `validation` may fail to fall."
            )
        patience = _PATIENCE if patience is None else patience
        return cls(callback, validation, patience, _earlier_run(resume), _writable(path))

    def suited(self, setup: Setup, method: Method) -> Setup:
        """Refuse what cannot be honoured. A resumed run gets the θ₀ that it began with."""
        option = self.given("callback", "validation", "resume", "checkpoint")
        if option and setup.problem.driver is Driver.TRACED:
            raise _not_traceable(option)
        if option and (isinstance(method, OnePass) or isinstance(setup.problem.source, Draws)):
            raise ValueError(
                f"{option} works between epochs, and OnePass and a Sampler make only one. Use SGD, "
                "on arrays or a Stream."
            )
        if (option := self.given("resume", "checkpoint")) and not method.stochastic:
            raise ValueError(
                f"{option} is for SGD and EpochGD. A full-batch method needs only θ to go on: pass "
                "its solution as theta0, and save that from a `callback`."
            )
        if self.resume is None:
            return setup
        checkpoint.check_layout(self.resume, setup.layout)
        checkpoint.check_optimizer(self.resume, method)
        return replace(setup, theta=self.resume["origin"])

    @property
    def steps_made(self) -> int:
        """By the run that is resumed."""
        return int(self.resume["steps"]) if self.resume else 0

    def given(self, *names: str) -> str | None:
        """The first of these options that is set."""
        return next((f"`{name}`" for name in names if getattr(self, name) is not None), None)


def held_out(H: Any, rows: PyTree, setup: Setup, mesh: Mesh | None) -> Problem:
    """The `validation` rows, which a run is judged on and does not learn from."""
    reported, own = keeping_loss(H), setup.data.schema
    if (reported is H and not setup.problem.equation.has_loss) or setup.problem.deterministic:
        raise ValueError(
            "`validation` needs a loss for each row: make H with jaxroot.from_loss, or use a "
            "built-in model that has one."
        )
    if isinstance(rows, Sampler | Reducible):
        raise TypeError("`validation` must be arrays or a Stream, with no absorbed effects.")
    unlike = (
        f"`validation` must have rows like those of the data, whose parts are {own.described()}."
    )
    try:
        held = set_up(
            reported, rows, setup.layout.parameters(setup.theta), mesh, bool(setup.layout.types)
        )
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{unlike} With it: {error}") from error
    if held.problem.driver is Driver.TRACED:
        raise _not_traceable("`validation`")
    if not is_grouped(rows) and not held.data.schema.is_like(own):
        raise ValueError(f"{unlike} Its own are {held.data.schema.described()}.")
    is_broken = not np.isfinite(mean_loss(held.problem, setup.theta))
    if is_broken and (fault := find_bad_row(held, held.theta)) and fault.in_data:
        raise ValueError(f"In `validation`, {fault.message}")
    return held.problem


class Stopped(Exception):
    """The callback or the validation loss ends the run, for the reason given."""


class Failed(Exception):
    """The callback or the checkpoint raised, which is the cause of this."""


class Monitor(Progress):
    """Keeps the history of a run on the host, and all that it takes to resume it."""

    keeps_history = True

    def __init__(
        self,
        progress: bool | None,
        training: Training,
        validation: Problem | None,
        setup: Setup,
        narrow: Subspace,
        method: Method,
    ) -> None:
        self._training, self._validation, self._method = training, validation, method
        self._setup, self._narrow = setup, narrow
        self.pauses = bool(training.given("callback", "validation", "checkpoint"))
        self.resumed = training.resume
        saved = self.resumed or {}
        self._history: list[Array] = list(saved.get("history", ()))
        self._now = Moment(narrow.setup.theta, training.steps_made, 0.0, np.inf)
        self._run: PyTree = None
        self._earlier = 0.0  # the passes of a full-batch solve's earlier runs
        self._best, self._lowest, self._waited = self._now, np.inf, 0
        if validation and "best.theta" in saved:
            self._best = Moment(saved["best.theta"], saved["best.steps"], 0.0, np.nan)
            self._waited = int(saved["best.waited"])
            self._lowest = mean_loss(validation, narrow.widen(self._best.theta))
        super().__init__(progress)

    @property
    def wants_check(self) -> bool:  # type: ignore[override]
        """A callback is shown the residual. A checkpoint needs one G to know its equation by."""
        training = self._training
        return bool(training.callback or (training.checkpoint and self._run is None))

    def update(self, now: Moment, rows: Scalar | None) -> None:
        if self.last and now.passes < self.last.passes:
            self._earlier += float(self.last.passes)
        super().update(now, rows)
        is_step = self.pauses and not self._method.stochastic and now.steps
        if is_step and (now.theta != self._now.theta).any():  # a trial may have been turned down
            problem, passes = self._narrow.setup.problem, self._earlier + now.passes
            # The method may be at work on a subsample, or on a smoother equation.
            loss = mean_loss(problem, now.theta) if problem.equation.has_loss else None
            self.pause(now._replace(steps=self._now.steps + 1, passes=passes, loss=loss))

    def pause(self, now: Moment, run: PyTree = None) -> None:
        training, is_new = self._training, now.steps > self._now.steps
        if is_new:
            loss = np.nan if now.loss is None else now.loss
            self._history.append(np.array([now.passes, now.residual, loss, self._score(now)]))
        self._now, self._run = now, run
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
        now = self.last or self._now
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
            residual = Checker(problem, start).inspect(best.theta).residual
            best = best._replace(residual=residual, passes=best.passes + 1)
        about = f"θ is from step {self._best.steps:,}, where the validation loss was lowest"
        return self.unfinished(best, f"{reason} {about}: {self._lowest:.6g}.")

    @property
    def has_reader(self) -> bool:
        return any(x and x.source.rows is None for x in (self._setup.problem, self._validation))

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
        score = mean_loss(self._validation, self._narrow.widen(now.theta))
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
        return checkpoint.saved(self._run | own, self._setup.layout, self._method)


def _earlier_run(resume: Any) -> checkpoint.Saved | None:
    if isinstance(resume, str | os.PathLike):
        return checkpoint.read(Path(resume))
    if resume is None:
        return None
    if not isinstance(resume, Solution):
        raise TypeError(
            f"`resume` must be a Solution or a checkpoint's path, not a {type(resume).__name__}. "
            "To start afresh from a θ or a Path, pass it as theta0."
        )
    if known(resume) is None:
        raise _not_traceable("`resume`")
    if resume._run is None:
        raise ValueError(
            "This solution keeps no run to `resume`: only SGD and EpochGD do, once an epoch has "
            "ended, outside jit, vmap and grad. To start afresh from its θ, pass it as theta0."
        )
    return {name: np.asarray(array) for name, array in resume._run.items()}


def _writable(path: Any) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`checkpoint` must be the path of a file, not {path!r}.")
    path = Path(path).resolve()
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(
            f"`checkpoint` must be a file in a folder that can be written to, not {path}."
        )
    return path


def _not_traceable(option: str) -> TypeError:
    return TypeError(f"{option} needs Python's loop, so cannot be used under jit, vmap or grad.")
