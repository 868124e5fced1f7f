"""The options of `solve` that watch, save and continue a run: checked before any work."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import check_limit
from jaxroot.core.control import Driver, known
from jaxroot.data.groups import is_grouped
from jaxroot.data.sampler import Draws, Sampler
from jaxroot.data.tables.table import Schema
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.model import keeping_loss
from jaxroot.equations.nuisance import Reducible
from jaxroot.equations.setup import Setup, set_up
from jaxroot.methods.base import Method
from jaxroot.methods.one_pass import OnePass
from jaxroot.solving import checkpoint
from jaxroot.solving.solution import Solution
from jaxroot.solving.stochastic.checking import mean_loss

_PATIENCE = 5


class Training(NamedTuple):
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

    @property
    def pauses(self) -> bool:
        return bool(self._given("callback", "validation", "checkpoint"))

    def suited(self, setup: Setup, method: Method) -> Setup:
        """Refuse what cannot be honoured. A resumed run gets the θ₀ that it began with."""
        option = self._given("callback", "validation", "resume", "checkpoint")
        if option and setup.problem.driver is Driver.TRACED:
            raise _not_traceable(option)
        if option and (isinstance(method, OnePass) or isinstance(setup.problem.source, Draws)):
            raise ValueError(
                f"{option} works between epochs, and OnePass and a Sampler make only one. Use SGD, "
                "on arrays or a Stream."
            )
        if (option := self._given("resume", "checkpoint")) and not method.stochastic:
            raise ValueError(
                f"{option} is for SGD and EpochGD. A full-batch method needs only θ to go on: pass "
                "its solution as theta0, and save that from a `callback`."
            )
        if self.resume is None:
            return setup
        checkpoint.check_layout(self.resume, setup.layout)
        checkpoint.check_optimizer(self.resume, method)
        return replace(setup, theta=self.resume["origin"])

    def _given(self, *names: str) -> str | None:
        return next((f"`{name}`" for name in names if getattr(self, name) is not None), None)


@dataclass(frozen=True)
class Validation:
    """Rows that a run is judged on, and does not learn from."""

    setup: Setup

    @classmethod
    def of(cls, H: Any, rows: PyTree, setup: Setup, mesh: Mesh | None) -> "Validation":
        reported = keeping_loss(H)
        if (reported is H and not setup.problem.equation.has_loss) or setup.problem.deterministic:
            raise ValueError(
                "`validation` needs a loss for each row: make H with jaxroot.from_loss, or use a "
                "built-in model that has one."
            )
        if isinstance(rows, Sampler | Reducible):
            raise TypeError("`validation` must be arrays or a Stream, with no absorbed effects.")
        try:
            held = set_up(reported, rows, setup.layout.unflatten(setup.theta), mesh)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{_unlike(setup)} With it: {error}") from error
        if held.problem.driver is Driver.TRACED:
            raise _not_traceable("`validation`")
        if not is_grouped(rows) and not _are_alike(held.data.schema, setup.data.schema):
            raise ValueError(f"{_unlike(setup)} Its own are {_row(held.data.schema)}.")
        self = cls(held)
        if not np.isfinite(self.loss(setup.theta)):
            fault = find_bad_row(held, held.theta)
            if fault and fault.in_data:
                raise ValueError(f"In `validation`, {fault.message}")
        return self

    def loss(self, theta: Array) -> float:
        return mean_loss(self.setup.problem, theta)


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


def _are_alike(one: Schema, other: Schema) -> bool:
    """H may well run on rows of another shape, by broadcasting, or on columns in another order."""
    if [leaf.shape for leaf in one.shapes] != [leaf.shape for leaf in other.shapes]:
        return False
    pairs = zip(one.shapes, one.columns, other.columns, strict=True)
    return all(a == b for leaf, a, b in pairs if a and b and leaf.size > 1)


def _row(schema: Schema) -> str:
    leaves = zip(schema.shapes, schema.columns, strict=True)
    return ", ".join(str(list(names) if names else leaf.shape) for leaf, names in leaves)


def _unlike(setup: Setup) -> str:
    parts = _row(setup.data.schema)
    return f"`validation` must have rows like those of the data, whose parts are {parts}."
