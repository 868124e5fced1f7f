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
from jaxroot.estimation.arrays import read_arrays
from jaxroot.estimation.fitted import Fitted
from jaxroot.estimation.prediction import Predictor
from jaxroot.estimation.sample import Assembly
from jaxroot.inference.contrasts import positions
from jaxroot.inference.dependence import check_lags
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


@dataclass(frozen=True)
class Reading:
    sample: PyTree  # a `Sample`, which with a formula has its frames
    formula: "Formula | None" = None
    notes: tuple[str, ...] = ()
    theta0: PyTree = None  # these two, from the blocks of a stack that have formulas
    blocks: Mapping[str, Fitted] = field(default_factory=dict)
    covariates: PyTree = None  # the `Sample` as it was read, if learners have replaced its columns

    @classmethod
    def of(
        cls,
        H: PyTree,
        data: PyTree,
        formula: str | None,
        roles: Mapping[str, PyTree],
        missing: str,
        lags: int | str | None,
        mesh: Mesh | None,
        scope: Mapping[str, PyTree],
        may_group: bool = True,
        unused: Array | None = None,
    ) -> Self:
        """`roles` are the weights, offset and ids: each a name, an array or None."""
        check_choice(missing, "missing", ("drop", "raise"))
        H, roles = as_model(H), {role: x for role, x in roles.items() if x is not None}
        assembly = Assembly.of(H, roles, lags is not None, formula is not None)
        assembly = assembly if may_group else Assembly(())
        if lags is None and isinstance(formula, str) and _SHIFT.search(formula):
            # These ids are only for the formula's shifts, and not for the covariance.
            renamed = {k: v for k, v in _FOR_LAG.items() if k not in assembly.taken}
            roles = {renamed.get(role, role): value for role, value in roles.items()}
        ids = {role: value for role, value in roles.items() if role not in assembly.taken}
        groups = ids.get("groups")
        if isinstance(groups, str) and groups in (column_names(data) or ()):
            groups = data[groups]
        check_lags(lags, ids.get("clusters"), ids.get("time"), groups, data)
        if formula is None:
            drop, on_mesh = missing == "drop", mesh is not None
            return cls(read_arrays(H, data, roles, assembly, drop, on_mesh, unused))
        if mesh is not None and jax.process_count() > 1:
            raise ValueError("A formula is read by one process. Pass each process its own arrays.")
        from jaxroot.estimation.formulas.learning import read_formula

        found, notes = read_formula(H, data, formula, roles, assembly, missing == "drop", scope)
        return cls(found, found.formula, notes)

    def start(self, theta0: PyTree) -> PyTree:
        if not (self.formula and self._has_plain_coefficients(theta0)) or self.formula.effects:
            return theta0
        return np.zeros(len(self.formula.names), jax.numpy.result_type(float))

    def names(self, found: Sequence[str], theta0: PyTree) -> Sequence[str]:
        """In formulaic's spelling."""
        if self.formula is None:
            return found
        if self._has_plain_coefficients(theta0):
            return self.formula.names
        if not self.sample.H.is_built_in:
            return tuple(found)
        outputs = len(self.sample.H.outputs or [None])
        first = outputs * self.formula.adds_intercept
        names = [re.sub("^i(?=ntercept)", "I", name) for name in found[:first]] + [*found[first:]]
        # A column may be called "scale" too.
        size, columns = outputs * len(self.formula.names), set(self.formula.names)
        return (*names[:size], *(f"({name})" if name in columns else name for name in names[size:]))

    def bounds(self, bounds: PyTree, rows: PyTree, theta0: PyTree, mesh: Mesh | None) -> PyTree:
        """As `solve` takes them, where a side may be a dict such as {"age": 0}."""
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not (is_pair and self.formula and any(isinstance(side, Mapping) for side in bounds)):
            return bounds
        setup = set_up(split_l1(self.sample.H)[0], rows, self.start(theta0), mesh)
        names, theta = self.names(setup.names, theta0), setup.layout.unflatten(setup.theta)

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

    def fitted(
        self, predictor: Predictor, remarks: Sequence[str], left_out: Array | None = None
    ) -> Fitted:
        """`left_out` are rows that the fit itself dropped."""
        sample, missing_rows = self.sample, self.sample.missing_rows
        notes = self.notes + missing_rows.notes
        if self.sample.assembly.is_grouped:
            notes += ("Each observation is a group of rows.",)
        if missing_rows.notes and re.search(r"\brows? \d", " ".join(remarks)):
            notes += (_RENUMBERED,)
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
            if missing_rows.notes and re.search(r"\brows? \d", str(error)):
                error.add_note(_RENUMBERED)
            raise
        except (TypeError, AttributeError) as error:
            if self.sample.assembly.is_grouped and not self.sample.H.is_built_in:
                error.add_note(_ONE_GROUP)
            raise

    def _has_plain_coefficients(self, theta0: PyTree) -> bool:
        return self.formula is not None and theta0 is None and not self.sample.H.has_start


def callers_scope() -> Mapping[str, PyTree]:
    """The variables where the function that asks was called, which its formula may use."""
    frame = sys._getframe(2)
    return ChainMap(dict(frame.f_locals), frame.f_globals)
