"""The rows at which a curve is drawn: one variable moves, and the others are held still."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.margins import choices_in
from jaxroot.estimation.result import Estimate
from jaxroot.plot.drawing import MOST_LINES, fits_of, shown


@dataclass(frozen=True)
class Grid:
    """The fits of one picture, with the values that their variables take in the data."""

    fits: dict[str, Estimate]
    columns: dict[str, tuple[pd.Series, np.ndarray]]  # the values, and their weights
    at: dict[str, list[Any]]

    @classmethod
    def of(cls, what: str, fits: Any, at: Mapping[str, PyTree] | None, data: PyTree) -> Self:
        found, columns = fits_of(fits, Estimate), {}
        for fit in reversed(found.values()):  # so that the first to have a variable decides
            formula = fit._fit.needs_formula(f"`plot.{what}`")
            frames = list(fit._fit.frames(what, data, None, "weights", "effects", "strata"))
            weight = np.concatenate([np.zeros(0), *map(formula.weight, frames)])
            if not weight.any():
                raise ValueError("`data` has no complete row.")
            for name in _needs(formula):
                column = pd.concat([frame[name] for frame in frames], ignore_index=True)
                columns[name] = column[weight > 0], weight[weight > 0]
        grid = cls(found, columns, {})
        grid.at.update(choices_in({} if at is None else at, grid._check))
        return grid

    def along(self, name: str, points: int) -> list[Any]:
        """Those of `at`; or else a factor's levels, or even steps over a number's range."""
        self._check(name)
        column = self.columns[name][0]
        formulas = (fit._fit.formula for fit in self.fits.values())
        factors = (f for one in formulas if one for f in one.factors.values() if f.levels)
        is_factor = any(factor.expression.labelled_column == name for factor in factors)
        if name in self.at:
            return self.at[name]
        if is_factor or column.dtype.kind not in "iuf" or column.nunique() <= 2:
            return column.drop_duplicates().sort_values().tolist()
        return np.linspace(float(column.min()), float(column.max()), points).tolist()

    def settings(self, moving: str | None) -> list[tuple[str, dict[str, Any]]]:
        """One for each combination in `at`, with the label of its curve."""
        at = {name: values for name, values in self.at.items() if name != moving}
        settings = [dict(zip(at, one, strict=True)) for one in itertools.product(*at.values())]
        if len(settings) > MOST_LINES:
            raise ValueError(f"`at` asks for {len(settings):,} curves. Ten are the most to read.")
        return [(listed({k: one[k] for k in at if at[k][1:]}), one) for one in settings]

    def held(self, moving: str | None) -> dict[str, Any]:
        """Each other variable at its one value in `at`, or else its median or commonest level."""
        names = [name for name in self.columns if name != moving and not self.at.get(name, [])[1:]]
        return {k: self.at[k][0] if k in self.at else _typical(*self.columns[k]) for k in names}

    @staticmethod
    def rows(fit: Estimate, values: Mapping[str, Any], count: int) -> tuple[pd.DataFrame, PyTree]:
        """A table of these values, and its offset if the fit was given that as an array."""
        table, name = pd.DataFrame(values, pd.RangeIndex(count)), fit._fit.needs_formula("").offset
        return table, table[name] if name and name.startswith("`") else None

    def _check(self, name: str) -> None:
        if not isinstance(name, str) or name not in self.columns:
            known = ", ".join(self.columns)
            raise ValueError(f"No term uses a column {name!r}. The variables are: {known}.")


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}{shown(x)}" for name, x in values.items()
    )


def _needs(formula: Formula) -> Iterator[str]:
    """The columns that a new row must have."""
    yield from formula.variables
    yield from formula.effect_columns
    yield from filter(None, [formula.offset, formula.strata])


def _typical(column: pd.Series, weight: np.ndarray) -> Any:
    """Always a value that the column holds, so that it serves a factor of numbers too."""
    totals = pd.Series(weight, column.index).groupby(column, observed=True).sum()
    if column.dtype.kind not in "iuf":
        return totals.idxmax()
    return totals.index[totals.cumsum() >= totals.sum() / 2].tolist()[0]
