"""The steps that `estimate`, `gmm` and `lasso_path` share, with a formula or without one."""

import contextlib
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import RowError, check_choice
from jaxroot.core.control import known
from jaxroot.data.tables.frames import column_names
from jaxroot.equations.model import as_model, split_l1
from jaxroot.equations.setup import set_up
from jaxroot.estimation.arrays import read_arrays, without_unread
from jaxroot.estimation.fitted import Fitted
from jaxroot.estimation.prediction import Predictor
from jaxroot.estimation.sample import Assembly, Sample
from jaxroot.inference.contrasts import positions
from jaxroot.inference.dependence import check_lags
from jaxroot.inference.remarks import Remarks
from jaxroot.solving.solution import SolveError

if TYPE_CHECKING:
    from jaxroot.estimation.formulas.formula import Formula

_RENUMBERED = "Rows are numbered here as they are after those with missing values are dropped."
_SHIFT = re.compile(r"(?<![\w.])(lag|lead|diff)\(")
_FOR_LAG = {"groups": "unit", "time": "period"}
_ONE_GROUP = (
    "With `groups=`, H sees a group as ((X, y), mask). If it takes one row, give the ids as "
    "`clusters=` instead."
)


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments that say what to fit."""

    H: PyTree
    table: PyTree
    theta0: PyTree
    formula: str | None
    roles: Mapping[str, PyTree]  # the weights, offset and ids: each a name, an array or None
    missing: str
    lags: int | str | None
    mesh: Mesh | None
    scope: Mapping[str, PyTree]
    may_group: bool = True

    def without_unread(self) -> Self:
        """So that text or gaps in a column of a dict do no harm unless H reads it."""
        if self.formula is not None:
            return self
        is_grouped = self.may_group and self.roles["groups"] is not None and self.lags is None
        table = without_unread(as_model(self.H), self.table, self.theta0, self.roles, is_grouped)
        return replace(self, table=table)

    def read(self, unused: Array | None = None) -> "Reading":
        """`unused` rows are dropped."""
        check_choice(self.missing, "missing", ("drop", "raise"))
        H, data, formula, lags = as_model(self.H), self.table, self.formula, self.lags
        roles = {role: x for role, x in self.roles.items() if x is not None}
        assembly = Assembly.of(H, roles, lags is not None, formula is not None)
        assembly = assembly if self.may_group else Assembly(())
        if lags is None and isinstance(formula, str) and _SHIFT.search(formula):
            # These ids are only for the formula's shifts, and not for the covariance.
            renamed = {k: v for k, v in _FOR_LAG.items() if k not in assembly.taken}
            roles = {renamed.get(role, role): value for role, value in roles.items()}
        ids = {role: value for role, value in roles.items() if role not in assembly.taken}
        groups = ids.get("groups")
        if isinstance(groups, str) and groups in (column_names(data) or ()):
            groups = data[groups]
        check_lags(lags, ids.get("clusters"), ids.get("time"), groups, data)
        drop, on_mesh = self.missing == "drop", self.mesh is not None
        if formula is None:
            sample = read_arrays(H, data, roles, assembly, drop, on_mesh, unused)
            return Reading(sample, self.theta0)
        if on_mesh and jax.process_count() > 1:
            raise ValueError("A formula is read by one process. Pass each process its own arrays.")
        from jaxroot.estimation.formulas.learning import read_formula

        found, notes = read_formula(H, data, formula, roles, assembly, drop, self.scope)
        return Reading(found, self.theta0, Remarks(notes))


@dataclass(frozen=True)
class Reading:
    sample: PyTree  # a `Sample`, which with a formula has its frames
    theta0: PyTree = None
    notes: Remarks = Remarks()
    blocks: Mapping[str, Fitted] = field(default_factory=dict)  # of a stack, with formulas
    covariates: Sample | None = None  # as it was read, if learners have replaced its columns

    @property
    def formula(self) -> "Formula | None":
        return getattr(self.sample, "formula", None)

    @property
    def start(self) -> PyTree:
        if not (self.formula and self._has_plain_coefficients) or self.formula.effects:
            return self.theta0
        return np.zeros(len(self.formula.names), jax.numpy.result_type(float))

    def names(self, found: Sequence[str]) -> Sequence[str]:
        """In formulaic's spelling."""
        if self.formula is None:
            return found
        if self._has_plain_coefficients:
            return self.formula.names
        if not self.sample.H.is_built_in:
            return tuple(found)
        outputs = len(self.sample.H.outputs or [None])
        first = outputs * self.formula.adds_intercept
        names = [re.sub("^i(?=ntercept)", "I", name) for name in found[:first]] + [*found[first:]]
        # A column may be called "scale" too.
        size, columns = outputs * len(self.formula.names), set(self.formula.names)
        return (*names[:size], *(f"({name})" if name in columns else name for name in names[size:]))

    def bounds(self, bounds: PyTree, rows: PyTree, mesh: Mesh | None) -> PyTree:
        """As `solve` takes them, where a side may be a dict such as {"age": 0}."""
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not (is_pair and self.formula and any(isinstance(side, Mapping) for side in bounds)):
            return bounds
        setup = set_up(split_l1(self.sample.H)[0], rows, self.start, mesh)
        names, theta = self.names(setup.names), setup.layout.unflatten(setup.theta)

        def like_theta(side: PyTree, far: float) -> PyTree:
            if not isinstance(side, Mapping) or (
                isinstance(theta, dict) and side.keys() <= theta.keys()
            ):
                return side
            values = np.full(len(names), far)
            values[positions(list(side), names)] = [far if x is None else x for x in side.values()]
            return setup.layout.unflatten(values)

        return tuple(map(like_theta, bounds, (-np.inf, np.inf)))

    def predictor(self, theta: PyTree, names: Sequence[str]) -> Predictor:
        if not self.sample.shape.has_design:
            return Predictor(None)
        columns = self.formula.names if self.formula else ()
        return Predictor(**vars(self.sample.H.mean_form(theta, names, columns)))

    def fitted(self, predictor: Predictor, left_out: Array | None = None) -> Fitted:
        """`left_out` are rows that the fit itself dropped."""
        sample, notes = self.sample, self.notes + self.sample.missing_rows.notes
        if self.sample.assembly.is_grouped:
            notes += ("Each observation is a group of rows.",)
        if left_out is not None and len(left_out):
            sample = sample.without(left_out)
        kept = None if known((sample.H, self.formula or sample.data)) is None else sample.owned()
        if kept and self.formula:
            self.sample.check_rounding()
        _, columns, has_offset, is_sampled = self.sample.shape
        fitted = Fitted(predictor, self.formula, columns, has_offset, is_sampled, kept)
        return replace(fitted, dropped=sample.missing_rows.dropped, notes=notes, blocks=self.blocks)

    @contextlib.contextmanager
    def counting_rows(self) -> Iterator[None]:
        """So that an error gives a row's place in the user's data."""
        missing_rows = self.sample.missing_rows
        try:
            yield
        except RowError as error:
            before, row, after = error.args
            error.args = before, missing_rows.original_row(row), after
            raise
        except SolveError as error:
            if empty := self.formula and self.sample.empty_columns():
                raise ValueError(
                    f"No row has {', '.join(empty[:5])}{', …' * (len(empty) > 5)}, so nothing "
                    "determines that coefficient. Merge rare levels, drop the interaction, or make "
                    "one factor of the combinations that occur."
                ) from error
            raise
        except ValueError as error:
            if missing_rows.notes and re.search(r"\b[Rr]ows? \d", str(error)):
                error.add_note(_RENUMBERED)
            raise
        except (TypeError, AttributeError) as error:
            if self.sample.assembly.is_grouped and not self.sample.H.is_built_in:
                error.add_note(_ONE_GROUP)
            raise

    @property
    def _has_plain_coefficients(self) -> bool:
        return self.theta0 is None and not self.sample.H.has_start


def callers_scope() -> Mapping[str, PyTree]:
    """The variables where the function that asks was called, which its formula may use."""
    frame = sys._getframe(2)
    return ChainMap(dict(frame.f_locals), frame.f_globals)
