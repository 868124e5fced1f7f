"""The steps that `estimate` and `gmm` share, with a formula or without one."""

import contextlib
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import RowError, check_choice
from jaxroot.core.control import known
from jaxroot.data.tables.frames import column_names
from jaxroot.estimation.arrays import read_arrays
from jaxroot.estimation.assembly import Assembly
from jaxroot.estimation.fitted import Fitted
from jaxroot.estimation.forms import form_of
from jaxroot.estimation.prediction import Predictor
from jaxroot.estimation.sample import Sample
from jaxroot.inference.dependence import check_lags
from jaxroot.models.instruments import TwoStage
from jaxroot.solving.solution import SolveError

if TYPE_CHECKING:
    from jaxroot.estimation.formulas.formula import Formula

_RENUMBERED = "Rows are numbered here as they are after those with missing values are dropped."
_FOR_LAG = {"groups": "unit", "time": "period"}
_LARGEST_LOG = 50  # no count or rate is e to this power
_ONE_GROUP = (
    "With `groups=`, H sees a group as ((X, y), mask). If it takes one row, give the ids as "
    "`clusters=` instead."
)


@dataclass(frozen=True)
class Reading:
    sample: Sample
    assembly: Assembly
    formula: "Formula | None" = None
    notes: tuple[str, ...] = ()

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
    ) -> Self:
        """`roles` are the weights, offset and ids: each a name, an array or None."""
        check_choice(missing, "missing", ("drop", "raise"))
        roles = {role: value for role, value in roles.items() if value is not None}
        assembly = Assembly.of(H, roles, lags is not None, formula is not None)
        assembly = assembly if may_group else Assembly(())
        if lags is None and isinstance(formula, str) and re.search(r"\blag\(", formula):
            # These ids are only for the formula's `lag`, and not for the covariance.
            renamed = {k: v for k, v in _FOR_LAG.items() if k not in assembly.taken}
            roles = {renamed.get(role, role): value for role, value in roles.items()}
        ids = {role: value for role, value in roles.items() if role not in assembly.taken}
        groups = ids.get("groups")
        if isinstance(groups, str) and groups in (column_names(data) or ()):
            groups = data[groups]
        check_lags(lags, ids.get("clusters"), ids.get("time"), groups, data)
        if formula is None:
            sample = read_arrays(H, data, roles, assembly, missing == "drop", mesh is not None)
            return cls(sample, assembly)
        if mesh is not None and jax.process_count() > 1:
            raise ValueError("A formula is read by one process. Pass each process its own arrays.")
        from jaxroot.estimation.formulas.learning import read_formula

        found, notes = read_formula(H, data, formula, roles, assembly, missing == "drop", scope)
        return cls(found, assembly, found.formula, notes)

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
        outputs = len(getattr(self.sample.H, "outputs", None) or [None])
        first = outputs * self.formula.adds_intercept
        names = [*("I" + name[1:] for name in found[:first]), *found[first:]]
        if not form_of(self.sample.H).link:
            return tuple(found)
        # A column may be called "scale" too.
        size, columns = outputs * len(self.formula.names), set(self.formula.names)
        return (*names[:size], *(f"({name})" if name in columns else name for name in names[size:]))

    def predictor(self, theta: PyTree, names: Sequence[str]) -> Predictor:
        if getattr(self.sample, "is_absorbed", False):  # new rows would have no ids
            return Predictor(None)
        return Predictor.of(
            self.sample.H, theta, names, self.formula.names if self.formula else None
        )

    def fitted(
        self, predictor: Predictor, remarks: Sequence[str], left_out: Array = None
    ) -> Fitted:
        """`left_out` are rows that the fit itself dropped."""
        sample, missing_rows = self.sample, self.sample.missing_rows
        notes = self.notes + missing_rows.notes
        if self.assembly.is_grouped:
            notes += ("Each observation is a group of rows.",)
        if missing_rows.notes and re.search(r"\brows? \d", " ".join(remarks)):
            notes += (_RENUMBERED,)
        if left_out is not None and len(left_out):
            sample = sample.without(left_out)  # type: ignore[attr-defined]
        columns, has_offset = None, False
        parts, keyed = getattr(sample, "parts", None), form_of(sample.H).keyed
        if keyed and parts is not None:
            parts = keyed(parts)
            columns, has_offset = column_names(parts["X"]), parts.get("offset") is not None
        elif predictor.places is not None and isinstance(parts, tuple | list):
            columns = column_names(parts[0])
            has_offset = len(parts) == 3 and not isinstance(sample.H, TwoStage)
        kept = None if known((sample.H, parts)) is None else sample.owned()
        if kept and self.formula:
            self.sample.check_rounding()  # type: ignore[attr-defined]
        dropped = sample.missing_rows.dropped
        return Fitted(predictor, self.formula, columns, has_offset, kept, dropped, notes)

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
            if empty := self.formula and self.sample.empty_columns():  # type: ignore[attr-defined]
                raise ValueError(
                    f"No row has {', '.join(empty[:5])}{', …' * (len(empty) > 5)}, so nothing "
                    "determines that coefficient. Merge rare levels, drop the interaction, or make "
                    "one factor of the combinations that occur."
                ) from error
            self._check_offset(error)
            raise
        except ValueError as error:
            if missing_rows.notes and re.search(r"\brows? \d", str(error)):
                error.add_note(_RENUMBERED)
            raise
        except (TypeError, AttributeError) as error:
            if self.assembly.is_grouped and not form_of(self.sample.H).is_built_in:
                error.add_note(_ONE_GROUP)
            raise

    def _check_offset(self, error: Exception) -> None:
        if not (self.formula and self.formula.offset):
            return
        link, batches = form_of(self.sample.H).link, self.sample.batches() or ()
        largest = max(np.max(rows.offset) for rows in batches)
        if link and link(self.sample.H) in ("log", "relative") and largest > _LARGEST_LOG:
            raise ValueError(
                f"No root was found, and the offset reaches {largest:,.6g}. It is added to the "
                "log of the mean, so give the log of an exposure as `offset`."
            ) from error

    def _has_plain_coefficients(self, theta0: PyTree) -> bool:
        has_own = form_of(self.sample.H).has_start
        return self.formula is not None and theta0 is None and not has_own


def callers_scope() -> Mapping[str, PyTree]:
    """The variables where the function that asks was called, which its formula may use."""
    frame = sys._getframe(2)
    return ChainMap(dict(frame.f_locals), frame.f_globals)
