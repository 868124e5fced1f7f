"""Out-of-fold predictions, for the columns of `CrossFitted` and for a model that has learners."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from jaxroot.core.arrays import Array, Flag, PyTree
from jaxroot.core.checks import check_count
from jaxroot.data.weighted import Weighted
from jaxroot.equations.base import Model
from jaxroot.estimation.designs.columns import complete, design_at_all_rows, flags, frame_of
from jaxroot.estimation.formulas.frame import count_rows, names_in
from jaxroot.estimation.formulas.learning import read_formula
from jaxroot.estimation.sample import Assembly, NameOrArray
from jaxroot.extras import require
from jaxroot.solving.solve import solve

_EXAMINED, _WIDEST = 2**15, 40  # rows and covariates that are kept for the test of orthogonality


class Column(NamedTuple):
    """A learnt column and what it was made from, in the rows that are examined."""

    values: np.ndarray
    covariates: np.ndarray
    residuals: np.ndarray  # NaN in a row that was not learnt from
    reads: frozenset[str]

    def at(self, rows: np.ndarray) -> "Column":
        return Column(self.values[rows], self.covariates[rows], self.residuals[rows], self.reads)


class Learnt(NamedTuple):
    columns: dict[str, np.ndarray]
    examined: np.ndarray
    sources: dict[str, Column]
    folds: np.ndarray


class _Learner(Model):
    constant = "own"  # so that a formula gives it no column of ones


@dataclass(frozen=True, eq=False)
class Learners:
    folds: int | Array = 5  # how many, or each row's
    seed: int = 0
    clusters: NameOrArray | None = None  # as the user gave them
    units: Array | None = None  # their codes
    tasks: Mapping[str, tuple[PyTree, ...]] = field(default_factory=dict)
    scope: Mapping[str, PyTree] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        table: PyTree,
        folds: int | NameOrArray,
        seed: int,
        clusters: NameOrArray | None,
        tasks: Mapping[str, tuple[PyTree, ...]],
        scope: Mapping[str, PyTree],
    ) -> Self:
        for name, task in tasks.items():
            is_pair = isinstance(task, tuple | list) and len(task) in (2, 3)
            if not (is_pair and hasattr(task[0], "fit") and isinstance(task[1], str)):
                raise TypeError(f'A learnt column is written {name}=(learner, "y ~ a + b").')
            if name in names_in(table):
                raise ValueError(f"The table has a column {name!r} already. Choose another name.")
        if np.ndim(folds) == 0 and not isinstance(folds, str):
            check_count(folds, "folds", least=2)
        given = {"folds": None if isinstance(folds, Integral) else folds, "clusters": clusters}
        frame, names = frame_of(table, given)
        codes = {role: pd.factorize(complete(frame, name))[0] for role, name in names.items()}
        return cls(codes.get("folds", folds), seed, clusters, codes.get("clusters"), tasks, scope)

    def drawn(self, rows: int, units: Array | None = None) -> np.ndarray:
        """Each row's fold. The rows of a unit share one."""
        units = self.units if units is None else units
        if np.ndim(folds := self.folds) == 0:
            count = rows if units is None else units.max() + 1
            if count < folds:
                raise ValueError(f"There are {folds} folds, but only {count} rows or clusters.")
            folds = np.random.default_rng(self.seed).permutation(count) % folds
            folds = folds if units is None else folds[units]
        if splits(folds, units) or splits(folds, self.units):
            raise ValueError(
                "Some cluster has rows in several folds, so a learner would see the noise that it "
                "is to predict. Give each cluster one fold, or give `folds` as a number."
            )
        return folds

    def fit(
        self, table: PyTree, units: Array | None = None, weights: Array | None = None
    ) -> Learnt:
        rows = count_rows(table)
        examined = np.sort(np.random.default_rng(0).permutation(rows)[:_EXAMINED])
        found = Learnt({}, examined, {}, self.drawn(rows, units))
        for name, (learner, text, *among) in self.tasks.items():
            own = np.ones(rows) if weights is None else weights
            own = own * flags(table, name, *among) if among else own
            sample = read_formula(_Learner(), table, text, {}, Assembly(()), True, self.scope)[0]
            formula, (frame,) = sample.formula, sample.frames
            if formula.effects or sample.instruments or not formula.design.names:
                raise ValueError(f'The formula for `{name}` must be like "y ~ a + C(b)".')
            if (outcome := formula.responses(frame)).ndim > 1:
                raise ValueError(f"The formula for `{name}` must have one outcome.")
            X, y = design_at_all_rows(formula, table), np.full(rows, np.nan)
            y[frame.rows] = outcome
            own = own * ~np.isnan(y)
            found.columns[name] = values = self.predict(found.folds, learner, X, y, own, name)
            residuals, reads = np.where(own > 0, y - values, np.nan), frozenset(formula.variables)
            found.sources[name] = Column(values, X[:, :_WIDEST], residuals, reads).at(examined)
        return found

    def predict(
        self, folds: np.ndarray, learner: PyTree, X: Array, y: Array, weights: Array, what: str
    ) -> np.ndarray:
        """Each row's mean of y, as learnt from the rows of other folds that have any weight."""
        found, is_complete = np.full(len(y), np.nan), ~np.isnan(X).any(axis=1)
        if isinstance(learner, type):
            raise TypeError(f"The learner of `{what}` is a class. Call it: {learner.__name__}().")
        is_classifier = hasattr(learner, "predict_proba")
        classes = np.unique(y[weights > 0]) if is_classifier else ()
        if np.any(np.mod(classes, 1)):
            raise TypeError(f"`{what}` is not a class, so needs a regressor, not {learner!r}.")
        for fold in np.unique(folds[is_complete]):
            train, test = (folds != fold) & (weights > 0), (folds == fold) & is_complete
            if len(lacking := np.setdiff1d(classes, y[train])) or not train.any():
                fault = f"has the class {lacking[0]:g}" if len(lacking) else "is left"
                raise ValueError(
                    f"Outside the fold of row {test.argmax()}, no row {fault} to learn `{what}` "
                    "from. Use more folds, or folds that each have every class."
                )
            found[test] = self._predictions(learner, X[train], y[train], weights[train], X[test])
        return found

    def _predictions(
        self, learner: PyTree, X: Array, y: Array, weights: Array, new: Array
    ) -> Array:
        if isinstance(learner, Model):
            theta = solve(learner, Weighted((X, y), sampling=weights))
            return learner.expected(learner.linear_predictor(theta, new))  # type: ignore[attr-defined]
        learner = require("sklearn.base", "sklearn", "scikit-learn").clone(learner, safe=False)
        for name, value in getattr(learner, "get_params", dict)().items():
            if name.endswith("random_state") and value is None:
                learner.set_params(**{name: self.seed})
        option = _weights_option(learner) if np.ptp(weights) else None
        learner.fit(X, y, **({option: weights / weights.mean()} if option else {}))
        if not hasattr(learner, "classes_"):
            return np.ravel(learner.predict(new))
        if not hasattr(learner, "predict_proba"):
            raise TypeError(f"{learner!r} gives classes, not their probabilities. Calibrate it.")
        return learner.predict_proba(new) @ learner.classes_


def _weights_option(learner: PyTree) -> str | None:
    """The argument of `fit` that takes weights, if any does. A pipeline's are its last step's."""
    if steps := getattr(learner, "steps", None):
        return (inner := _weights_option(steps[-1][1])) and f"{steps[-1][0]}__{inner}"
    return "sample_weight" if "sample_weight" in inspect.signature(learner.fit).parameters else None


def splits(folds: np.ndarray, units: Array | None) -> Flag:
    """Whether the rows of some unit are in different folds."""
    return units is not None and len(np.unique(units * (folds.max() + 1) + folds)) > units.max() + 1
