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

from jaxroot.core.arrays import PyTree
from jaxroot.core.checks import RowError, check_choice
from jaxroot.core.control import known
from jaxroot.data.frames import column_names
from jaxroot.data.weighted import Weighted
from jaxroot.estimation.arrays import read_arrays
from jaxroot.estimation.fitted import Fitted
from jaxroot.estimation.prediction import Predictor
from jaxroot.estimation.regressions import linear_part
from jaxroot.estimation.sample import Sample
from jaxroot.inference.variances.lags import check_lags
from jaxroot.models.instruments import TwoStage
from jaxroot.models.nonlinear import NonlinearLeastSquares
from jaxroot.solving.solution import SolveError

if TYPE_CHECKING:
    from jaxroot.estimation.formulas.formula import Formula

_RENUMBERED = "Rows are numbered here as they are after those with missing values are dropped."


@dataclass(frozen=True)
class Reading:
    sample: Sample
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
    ) -> Self:
        """`roles` are the weights, offset and ids: each a name, an array or None."""
        check_choice(missing, "missing", ("drop", "raise"))
        roles = {role: value for role, value in roles.items() if value is not None}
        groups = roles.get("groups")
        if isinstance(groups, str) and groups in (column_names(data) or ()):
            groups = data[groups]
        check_lags(lags, roles.get("clusters"), roles.get("time"), groups, data)
        if formula is None:
            return cls(read_arrays(H, data, roles, missing == "drop", mesh is not None))
        if mesh is not None and jax.process_count() > 1:
            raise ValueError("A formula is read by one process. Pass each process its own arrays.")
        from jaxroot.estimation.formulas.learning import read_formula

        sample, notes = read_formula(H, data, formula, roles, missing == "drop", scope)
        return cls(sample, sample.formula, notes)

    def start(self, theta0: PyTree) -> PyTree:
        if not self._has_plain_coefficients(theta0):
            return theta0
        assert self.formula is not None
        return np.zeros(len(self.formula.names), jax.numpy.result_type(float))

    def names(self, found: Sequence[str], theta0: PyTree) -> Sequence[str]:
        """In formulaic's spelling."""
        if self.formula is None:
            return found
        if self._has_plain_coefficients(theta0):
            return self.formula.names
        outputs = len(getattr(self.sample.H, "outputs", None) or [None])
        first = outputs * self.formula.adds_intercept
        return (*("I" + name[1:] for name in found[:first]), *found[first:])

    def predictor(self, names: Sequence[str]) -> Predictor:
        return Predictor.of(self.sample.H, names, self.formula.names if self.formula else None)

    def fitted(self, predictor: Predictor, remarks: Sequence[str]) -> Fitted:
        sample, losses = self.sample, self.sample.losses
        notes = self.notes + losses.notes
        if losses.notes and re.search(r"\brows? \d", " ".join(remarks)):
            notes += (_RENUMBERED,)
        columns, has_offset = None, False
        parts = getattr(sample, "data", None)
        if predictor.places is not None and isinstance(
            parts := parts.data if isinstance(parts, Weighted) else parts, tuple | list
        ):
            columns = column_names(parts[0])
            has_offset = len(parts) == 3 and not isinstance(sample.H, TwoStage)
        is_traced = known((sample.H, parts)) is None
        kept = None if is_traced else sample.owned()
        return Fitted(predictor, self.formula, columns, has_offset, kept, losses.dropped, notes)

    @contextlib.contextmanager
    def counting_rows(self) -> Iterator[None]:
        """So that an error gives a row's place in the user's data."""
        losses = self.sample.losses
        try:
            yield
        except RowError as error:
            before, row, after = error.args
            error.args = before, losses.original_row(row), after
            raise
        except SolveError as error:
            if empty := self.formula and self.sample.empty_columns():  # type: ignore[attr-defined]
                raise ValueError(
                    f"No row has {', '.join(empty[:5])}{', …' * (len(empty) > 5)}, so nothing "
                    "determines that coefficient. Merge rare levels, drop the interaction, or make "
                    "one factor of the combinations that occur."
                ) from error
            raise
        except ValueError as error:
            if losses.notes and re.search(r"\brows? \d", str(error)):
                error.add_note(_RENUMBERED)
            raise

    def _has_plain_coefficients(self, theta0: PyTree) -> bool:
        H = self.sample.H
        has_own = linear_part(H) or isinstance(H, NonlinearLeastSquares)
        return self.formula is not None and theta0 is None and not has_own


def callers_scope() -> Mapping[str, PyTree]:
    """The variables where the function that asks was called, which its formula may use."""
    frame = sys._getframe(2)
    return ChainMap(dict(frame.f_locals), frame.f_globals)
