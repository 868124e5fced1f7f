"""`estimate` and `gmm` where the table says more than its columns, or H asks more of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import on_device
from jaxroot.data.stream import Stream
from jaxroot.data.weighted import Weighted, weights_of
from jaxroot.equations.base import Model
from jaxroot.equations.model import as_model
from jaxroot.equations.names import listed
from jaxroot.equations.parts import OnFormula
from jaxroot.estimation.arrays import ArraySample, read_arrays
from jaxroot.estimation.designs import blocks, orthogonality
from jaxroot.estimation.designs.columns import as_table, column, dense, joined
from jaxroot.estimation.designs.learning import Learners, Learnt, splits
from jaxroot.estimation.designs.predicted import Guesses
from jaxroot.estimation.designs.survey import Sampling
from jaxroot.estimation.designs.tables import Wrapper
from jaxroot.estimation.fitted import Deferred
from jaxroot.estimation.formulas.frame import count_rows, names_in
from jaxroot.estimation.omitting import T
from jaxroot.estimation.reading import Reading, Request
from jaxroot.estimation.sample import Assembly, Sample, ways_of
from jaxroot.inference.algebra import without
from jaxroot.inference.contrasts import as_matrix
from jaxroot.inference.remarks import Remarks, warning

_NOT_ORTHOGONAL = (
    "the equation for {} is not orthogonal to the learnt column {}, so a learner's bias "
    "passes into the estimate, and its standard error is NaN. Use a doubly robust or "
    "partialled-out equation, or fit that column's model as a block of a stack."
)


@dataclass(frozen=True, eq=False)
class Designed(Request):
    sampling: Sampling | None = None
    learners: Learners | None = None
    learnt: Learnt | None = None
    guesses: Guesses | None = None

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(**vars(request))._with_formula()._unwrapped()

    def fitted(self, fit: Callable[[Reading], T], covariance: dict[str, PyTree]) -> T:
        """`covariance` has the options that `fit` gives to `sandwich`. `gmm` has none."""
        correction = covariance.get("correction", "auto")
        if self.sampling:
            if correction not in ("auto", "HC0") or covariance.get("cluster_adjust"):
                raise ValueError("A Survey's design gives its errors, so takes no `correction`.")
            covariance |= {"correction": "auto", "cluster_adjust": None}
        if not (guesses := self.guesses):
            return self._checked(fit(self._reading()), covariance.get("contrasts"))
        for option in {"parameters", "contrasts", "mesh"} & covariance.keys():
            raise ValueError(f"`Predicted` takes no `{option}`.")
        if correction == "model":
            raise ValueError('Guesses follow no likelihood, so cannot have correction="model".')
        true = replace(self, missing="drop")
        if guesses.is_weighted:
            weights = self._numbers("weights") * guesses.weights
            true = replace(true, roles={**self.roles, "weights": weights})
        checked = true._checked(fit(true._reading()), None)
        H, table = guesses.model(self.H, checked), joined(self.table, guesses.columns)
        guessed = replace(self, H=H, table=table)
        return guesses.corrected(checked, lambda: fit(guessed._reading()), self._only_ids())

    def _reading(self) -> Reading:
        table, is_wrapped = self.table, self.sampling or self.learners or self.guesses
        H, roles = as_model(self.H), dict(self.roles)
        columns = blocks.Columns(self.H, table, self.theta0)
        if H.has_formulas:
            counts = np.nan_to_num(self._numbers("frequency")) * (self._numbers("weights") > 0)
            columns = blocks.by_block(H, table, self.theta0, counts, self.missing, self.scope)
        elif self.formula is None and is_wrapped:
            is_grouped = "groups" in roles and self.lags is None and self.may_group
            columns = blocks.by_name(H, table, self.theta0, is_grouped)
        if columns.data is not table:
            roles = {role: self._values(role) for role in roles}
        plain = replace(self, H=columns.H, table=columns.data, theta0=columns.theta0, roles=roles)
        reading = plain.read(columns.unused)
        sample, notes = self._with_design(reading.sample), reading.notes + columns.notes
        reading = replace(reading, sample=sample, notes=notes, blocks=columns.blocks)
        return self._cross_fitted(reading) if H.has_learners else reading

    def _with_design(self, sample: PyTree) -> PyTree:
        if not self.sampling:
            return sample
        if sample.assembly.is_grouped and self.sampling.units is None:
            raise ValueError("With `groups`, a Survey needs a `psu` that holds whole groups.")
        return replace(sample, assembly=replace(sample.assembly, design=self.sampling.design))

    def _only_ids(self) -> ArraySample:
        """The table's rows, with their frequencies and whatever says how they are dependent."""
        wanted = "frequency", "clusters", *("time", "groups") * (self.lags is not None)
        roles = {role: self._values(role) for role in wanted if role in self.roles}
        if self.lags is None and (units := self._units()) is not None:
            roles.setdefault("clusters", units)
        ones = pd.Series(np.ones(count_rows(self.table)), getattr(self.table, "index", None))
        roles["weights"] = ones
        found = read_arrays(Model(), ones, roles, Assembly(()), drop=True, on_mesh=False)
        return self._with_design(found)

    def _with_formula(self) -> Self:
        """A model on a formula, outside a stack, is the same as `formula=`."""
        H = as_model(self.H)
        if H.has_formulas and (self.formula or not self.may_group):
            raise ValueError(
                "This H has its own formulas, so is for `estimate` with no `formula=`."
            )
        if not isinstance(H, OnFormula):
            return self
        if H.generated or H.weight is not None:
            raise ValueError("`weight` and generated columns are for a block of a stack.")
        return replace(self, H=H.model, formula=H.text)

    def _unwrapped(self) -> Self:
        roles = {role: value for role, value in self.roles.items() if value is not None}
        if not isinstance(wrapper := self.table, Wrapper):
            table = as_table(self.table) if as_model(self.H).has_formulas else self.table
            return replace(self, table=table, roles=roles)
        if sampling := wrapper._sampling:
            given = {*roles, *["lags"] * (self.lags is not None)}
            for role in sorted(given & {"weights", "frequency", "clusters", "lags"}):
                raise ValueError(f"A Survey has its own weights and units, so takes no `{role}`.")
            roles |= sampling.roles
        learners, learnt, table = wrapper._learners, wrapper._learnt, wrapper._plain
        if learners and learners.clusters is not None and self.lags is None:
            roles.setdefault("clusters", learners.clusters)
        found = replace(self, table=table, roles=roles, sampling=sampling, learners=learners)
        found = replace(found, guesses=wrapper._guesses)
        if not (learners and learnt):
            return found
        if splits(learnt.folds, units := found._units()):
            learnt = learners.fit(table, units, sampling.weights if sampling else None)
        return replace(found, table=joined(table, learnt.columns), learnt=learnt)

    def _values(self, role: str) -> PyTree:
        """An argument's arrays, where it may name columns."""
        if callable(value := self.roles[role]) or isinstance(self.table, tuple | list | Weighted):
            return value
        ways = ways_of(value, names_in(self.table), count_rows(self.table))
        found = tuple(np.asarray(column(self.table, role, way)) for way in ways)
        return found if found[1:] else found[0]

    def _numbers(self, role: str) -> np.ndarray:
        is_given = role in self.roles
        return self._values(role).astype(float) if is_given else np.ones(count_rows(self.table))

    def _units(self) -> Array | None:
        """Codes for the rows that must share a fold: the first way of clustering, or the groups."""
        role = next((role for role in ("clusters", "groups") if role in self.roles), None)
        if role is None or callable(ids := self._values(role)):
            return None
        ids = np.asarray(ids[0] if isinstance(ids, tuple) else ids)
        return pd.factorize(ids, use_na_sentinel=False)[0]

    def _cross_fitted(self, reading: Reading) -> Reading:
        """The model's rows, with its learners' predictions in place of the covariates."""
        sample, data = reading.sample, reading.sample.prepared()
        if isinstance(data, Stream):
            raise TypeError("Learners need the rows in memory, not a Stream.")
        given = data if isinstance(data, Weighted) else Weighted(data)
        rows, lost = tuple(map(dense, given.data)), sample.missing_rows
        weights = np.prod([*weights_of(given).values()], axis=0)
        learners = self.learners or Learners()
        total = len(rows[0]) + len(lost.dropped)
        folds = self.learnt.folds if self.learnt else learners.drawn(total, self._units())
        predict = functools.partial(learners.predict, folds[lost.kept(len(rows[0]))])
        with reading.counting_rows():
            H, rows = sample.H.cross_fitted(rows, weights * np.ones(len(rows[0])), predict)
        data = replace(given, data=rows) if given is data else rows
        lost.index = getattr(self.table, "index", None) if reading.formula else lost.index
        note = f"The nuisance models are cross-fitted, in {len(np.unique(folds))} folds."
        sample = ArraySample(H, data, sample.id_roles, sample.assembly, lost, True)
        notes, covariates = reading.notes + Remarks([note]), reading.sample.owned()
        return replace(reading, sample=sample, notes=notes, covariates=covariates)

    def _checked(self, fit: T, contrasts: ArrayLike | None) -> T:
        """With the errors that replicates give, and with none that a learnt column spoils."""
        if not np.isfinite(fit.cov).any():
            return fit
        solved: PyTree = fit._fit.solved
        if self.sampling and fit.solution:
            if contrasts is None and not fit._fit.is_whole:
                contrasts = as_matrix(list(fit.names), fit.solution.names)
            fit = solved.by_replicates(fit, None, contrasts)
        if not (self.learnt and self.learnt.columns):
            return fit

        def read(columns: dict[str, Array]) -> Sample:
            return replace(self, table=joined(self.table, columns))._reading().sample

        failures = orthogonality.failures(solved, self.learnt, read)
        names, fails = (fit.solution or fit).names, np.any(list(failures.values()), axis=0)
        if not fails.any():
            return fit
        failing = {k: listed(names, 1.0 * x) for k, x in failures.items() if x.any()}
        remarks = warning(*(_NOT_ORTHOGONAL.format(x, k) for k, x in failing.items()))
        hidden = fails if fit._fit.is_whole else np.ones(len(fit.cov), bool)
        cov = on_device(without(np.asarray(fit.cov), hidden), fit.cov.dtype)
        fitted = replace(fit._fit, whole=Deferred(), is_biased=True)
        return replace(fit, cov=cov, remarks=fit.remarks + remarks, _fitted=fitted)
