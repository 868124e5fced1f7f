"""The private half of an `Estimate`: how its table relates to the parameters that were solved for.

The table may lack the levels of a large factor, and may have NaN for collinear columns.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.precision import at_own_precision
from jaxroot.equations.estimable import LogLikelihood
from jaxroot.estimation.fitted import Deferred, Fitted
from jaxroot.estimation.solved import Solved
from jaxroot.inference.contrasts import NotFinite, picking, positions
from jaxroot.inference.reference import upper_tail
from jaxroot.inference.remarks import Remark, Remarks
from jaxroot.inference.result import Inference
from jaxroot.solving.solution import Solution

_NOTHING = Fitted()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class WithFit(Inference):
    solution: Solution | None = None
    _fitted: Fitted | None = static(None)

    def __getitem__(self, name: str | list[str]) -> PyTree:
        return Inference.__getitem__(self._having(name if isinstance(name, list) else [name]), name)

    @property
    def _fit(self) -> Fitted:
        return self._fitted or _NOTHING

    @property
    def _root(self) -> PyTree:
        """All of θ, even where the table is for some of it."""
        return (self.solution or self._estimated()).theta

    @at_own_precision
    def _likelihood(self) -> LogLikelihood | None:
        return self._fit.likelihood()

    @at_own_precision
    def _completed(self) -> Self:
        """With the levels of large factors too, whose covariance is found on first use."""
        if not (self.solution and (whole := self._fit.whole())):
            return self
        notes = self._fit.notes.without("levels")
        fitted = replace(self._fit, is_whole=True, whole=Deferred(), notes=notes)
        return replace(self, **vars(replace(whole, names=self.solution.names)), _fitted=fitted)

    @precisely
    def _estimated(self) -> Self:
        """Without the places of collinear columns."""
        if not self._fit.omitted:
            return self
        kept = np.delete(np.arange(len(self.names)), self._fit.omitted).tolist()
        theta = self.solution.theta if self.solution else self._flat()[kept]
        names = tuple(self.names[place] for place in kept)
        found = self._linearised(theta, picking(kept, len(self.names)), names)
        return replace(self, **vars(found), _fitted=replace(self._fit, omitted=()))

    def _restrictions(self, restriction: ArrayLike, value: PyTree) -> tuple[Array, Scalar]:
        matrix, constant = super()._restrictions(restriction, value)
        for place in (place for place in self._fit.omitted if matrix[:, place].any()):
            raise ValueError(
                f"{self.names[place]} was left out as collinear, so has no estimate to test."
            )
        return matrix, constant

    def delta(self, function: Callable[[PyTree], PyTree]) -> Inference:
        try:
            return super().delta(function)
        except NotFinite as error:
            if self._fit.formula and self._fit.omitted:
                raise self._fit.formula.not_estimable("The function") from error
            raise

    def _solved_for(self, restriction: ArrayLike, value: PyTree = 0.0) -> tuple[Array, Scalar]:
        """`_restrictions`, with a column for each parameter of `_whole`."""
        matrix, constant = self._completed()._restrictions(restriction, value)
        return np.delete(matrix, self._fit.omitted, axis=1), constant

    def _place(self, name: str | int) -> int:
        """Of a parameter in `_whole`."""
        return int(self._solved_for(positions([name], self._completed().names))[0].argmax())

    def _having(self, names: Sequence[str]) -> Self:
        return self if all(name in self for name in names) else self._completed()

    def _whole(self, what: str) -> Self:
        if not (whole := self._completed())._fit.is_whole:
            raise ValueError(f"{what} needs the covariance of all of θ, and this fit has part.")
        return whole._single("margins")._estimated()

    def _solved(self, method: str) -> tuple[Self, Solved]:
        whole = self._single(method)._whole(f"`{method}`")
        if (solved := self._fit.solved) is None:
            raise ValueError(
                f"`{method}` needs the equations and the data, which this fit does not hold. Call "
                "it on what `estimate` or `gmm` returns, outside jit."
            )
        return whole, solved

    def _check_errors(self, places: Sequence[int]) -> None:
        for place in (place for place in places if not self._stderr()[place] > 0):
            raise ValueError(f"{self.names[place]} has no standard error. The table says why.")

    def _title(self) -> str:
        formula = self._fit.formula
        return f"{formula.text}\n{super()._title()}" if formula else super()._title()

    def _notes(self) -> Remarks:
        return self._fit.notes + super(WithFit, self._estimated())._notes() + self._reported()

    @precisely
    @at_own_precision
    def _report(self, name: str) -> PyTree:
        if (formula := self._fit.formula) and name in ("parts", "effect_names"):
            return getattr(formula, name)
        return self._fit.reports.get(name, Deferred())()

    def _needed(self, report: str, method: str, kind: str) -> PyTree:
        if (found := self._single(method)._report(report)) is None:
            raise ValueError(
                f"`{method}` needs {kind}, on rows that are in memory. After `pool`, call it on "
                "each fit."
            )
        return found

    @precisely
    @at_own_precision
    def _schoenfeld(self) -> PyTree:
        self._needed("hazards", "schoenfeld", "a fit of models.cox with no penalty")
        sample = self._fit.training("schoenfeld", "Call it on what `estimate` returns.")
        return sample.H.schoenfeld(self._root, sample.prepared(), sample.cluster_codes)

    def _reported(self) -> Iterator[str | Remark]:
        """The notes that some models' reports add to the table."""
        if found := self._report("instruments"):
            if not self.remarks.about("strength"):
                for name, stage in found["stages"].items():
                    text = f"First-stage F for {name}: {stage['effective_f']:,.1f}."
                    yield Remark(text, ("statistic",))
            if found["j"] and not hasattr(self, "j_statistic"):
                J, df = found["j"]
                pvalue = upper_tail(np.float64(J), df, None)
                text = f"Over-identification: Hansen's J = {J:.4g} on {df} df, p = {pvalue:.3g}."
                yield Remark(text, ("statistic",))
        if found := self._report("balance"):
            (low, high), sizes, effective = found["range"], found["sizes"], found["effective"]
            yield (
                f"The weights run from {low:.3g} to {high:.3g}. The effective sample size is "
                f"{effective[0]:,.0f} of {sizes[0]:,.0f} treated, and {effective[1]:,.0f} of "
                f"{sizes[1]:,.0f} untreated."
            )
