"""A formula with all that it learnt from the training rows, by which it encodes any others."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxroot.absorbed.effects import Effects
from jaxroot.absorbed.levels import with_covariate
from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.stream import Stream
from jaxroot.equations.estimable import Encoded
from jaxroot.estimation.formulas.columns import ColumnType, as_fitted, listing
from jaxroot.estimation.formulas.design import Coding, Design, Factor, TermBlock
from jaxroot.estimation.formulas.frame import Frame, frames_of
from jaxroot.estimation.formulas.outcome import Response
from jaxroot.estimation.formulas.rows import Selection, depends_on_other_rows
from jaxroot.estimation.formulas.syntax import Term, term_named


class Aliasing(NamedTuple):
    """In the fitted rows, the whole design times `direction` is `constant` plus some effects.

    It mixes the relations of all the columns that were left out, on a scale where 1 is no rounding.
    """

    direction: np.ndarray
    constant: float
    terms: tuple[Term, ...]  # of the effects, which may be strata or groups
    effects: Effects | None


@dataclass(frozen=True, eq=False)
class Formula:
    """A column's name in `backticks` stands for an array that was given beside the table."""

    text: str
    outcome: Response
    factors: Mapping[str, Factor]  # those of the design
    design: Design  # of X, which lacks the intercept if the model adds it
    adds_intercept: bool
    offset: str | None
    weights: tuple[str, ...]  # the columns whose product a row counts for
    effects: tuple[Term, ...] = ()  # the columns of each that is absorbed
    strata: str | None = None
    types: Mapping[str, ColumnType] = field(default_factory=dict)  # which new rows are given
    slopes: tuple[tuple[Term, str], ...] = ()  # an effect, and a column that its levels multiply
    aliasing: Aliasing | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return ("Intercept",) * self.adds_intercept + self.design.names

    @functools.cached_property
    def variables(self) -> dict[str, list[Factor]]:
        """The columns that the terms use, each with its factors."""
        found: dict[str, list[Factor]] = {}
        for factor in self.factors.values():
            for name in factor.expression.columns:
                found.setdefault(name, []).append(factor)
        return found

    @functools.cached_property
    def terms(self) -> dict[Term, list[int]]:
        """The places in `names` of each term's columns."""
        places: dict[Term, list[int]] = {(): [0]} if self.adds_intercept else {}
        first, omitted = len(places), set(self.design.omitted)
        for block in self.design.blocks:
            count = sum(name not in omitted for name in block.names)
            places.setdefault(block.term, []).extend(range(first, first := first + count))
        return places

    @functools.cached_property
    def parts(self) -> dict[str, tuple[tuple[str, PyTree], ...]]:
        """What each column is a product of: a variable with a level, or a label with None."""

        def each(coding: Coding) -> list[tuple[str, PyTree]]:
            levels, matrix = self.factors[coding.factor].levels, coding.matrix.tocsc()
            if not (levels and (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all()):
                return [(label, None) for label in coding.labels]
            return [(self._plain(coding.factor), levels[row]) for row in matrix.indices]

        found = (parts for block in self.design.blocks for parts in block.crossed(each))
        return dict(zip(self.design.whole.names, found, strict=True))

    def gaps(self, frame: Frame) -> np.ndarray:
        """The whole design along the `aliasing`. No estimate tells of a change in this above 1."""
        assert self.aliasing
        whole, direction = self.design.whole, self.aliasing.direction
        return np.hstack([whole.matrix(self.factors, x, float) @ direction for x in frame.chunks()])

    def not_estimable(self, what: str) -> ValueError:
        return ValueError(
            f"{what} depends on a coefficient that the data do not determine. These columns were "
            f"left out as collinear: {listing(self.design.omitted)}."
        )

    def using(self, variable: str) -> list[Factor]:
        if variable not in self.variables:
            known = ", ".join(self.variables)
            raise ValueError(f"No term uses a column {variable!r}. The variables are: {known}.")
        return self.variables[variable]

    def part_using(self, variable: str) -> tuple[Design, list[int]]:
        """The columns of the design that depend on a variable, and their places in `names`."""
        blocks = self._blocks_using[variable]
        terms = dict.fromkeys(block.term for block in blocks)
        places = [place for term in terms for place in self.terms[term]]
        return Design(tuple(blocks), self.design.omitted), places

    def columns_of(self, terms: str | Sequence[str]) -> list[int]:
        """The places in `names` of some terms' columns. `g` will do for `C(g)`."""
        places = self.terms
        spelt = {frozenset(map(self._plain, term)): term for term in places}
        spelt |= {frozenset(term): term for term in places}
        chosen: list[int] = []
        for text in [terms] if isinstance(terms, str) else terms:
            whole = frozenset({text} - {"Intercept"})
            for factors in [whole] if whole in spelt else term_named(text):
                if factors not in spelt:
                    known = ", ".join(":".join(term) or "Intercept" for term in places)
                    raise ValueError(f"The formula has no term {text!r}. Its terms are {known}.")
                chosen += places[spelt[factors]]
        return sorted(set(chosen))

    def encode(self, frame: Frame) -> Encoded:
        """The design and the offset."""
        offset = frame.numbers(self.offset) if self.offset else None
        return Encoded(self.design.matrix(self.factors, frame, float), offset=offset)

    def effect_ids(self, frame: Frame) -> dict[str, np.ndarray]:
        """As `Absorbed` takes them."""
        ids = {":".join(term): _ids(frame, term) for term in self.effects}
        for unit, name in ((":".join(term), name) for term, name in self.slopes):
            ids[f"{unit}[{name}]"] = with_covariate(ids[unit], frame.numbers(name))
        return ids

    @property
    def effect_names(self) -> list[str]:
        return [*map(":".join, self.effects), *(f"{':'.join(k)}[{x}]" for k, x in self.slopes)]

    @property
    def effect_columns(self) -> list[str]:
        return [*(name for term in self.effects for name in term), *(x for _, x in self.slopes)]

    def responses(self, frame: Frame) -> Array:
        y = self.outcome.encode(frame)[0]
        return y == 1 if self.outcome.kind == "events" else y

    def weight(self, frame: Frame) -> np.ndarray:
        """What each row counts for in an average."""
        trials = self.outcome.encode(frame)[1] if self.outcome.kind == "successes" else 1
        return math.prod(map(frame.weights, self.weights), start=np.ones(len(frame))) * trials

    def setting(self, frame: Frame, variable: str, column: pd.Series) -> Frame:
        """A whole frame, with other values in one column."""
        stale = {factor.expression.text for factor in self.using(variable)}
        computed = {text: one for text, one in frame.computed.items() if text not in stale}
        return replace(frame.joined({variable: column}), computed=computed)

    def as_fitted(self, name: str, column: pd.Series) -> pd.Series:
        return as_fitted(column, self.types[name], name) if name in self.types else column

    def read(
        self, new: PyTree, offset: ArrayLike | None, *also: str, by: Sequence[str] = ()
    ) -> Stream:
        """The complete rows of a table, or of a Stream's.

        They have the design's columns, and `also` the "outcome", "weights", "effects" or "strata".
        """
        if offset is not None and not self.offset:
            raise ValueError("The fit has no offset, so takes none for new rows.")
        new = new.to_dict() if isinstance(new, pd.Series) else new  # one row
        weighs = "weights" in also
        with_outcome = "outcome" in also or (weighs and self.outcome.kind == "successes")
        factors = [*self.factors.values(), *self.outcome.factors * with_outcome]
        for factor in factors:
            if factor.expression.reads != "row":
                raise depends_on_other_rows(factor.expression.text)
        arrays = {self.offset: offset} if self.offset and offset is not None else {}
        names = [*by, *self.weights * weighs]
        names += [self.outcome.trials] if self.outcome.trials and with_outcome else []
        names += [self.offset] if self.offset and not arrays else []
        names += self.effect_columns * ("effects" in also)
        names += [self.strata] if self.strata and "strata" in also else []
        if lacking := [name for name in names if name.startswith("`")]:
            raise ValueError(
                f"The fit took {lacking[0]} as an array, which new rows lack. Fit with the name of "
                "a column instead. `predict` and `residuals` also take an array as `offset=`."
            )
        expressions = [factor.expression for factor in factors]
        selection = Selection(expressions, [*names, *arrays])
        names = list(dict.fromkeys([*(name for e in expressions for name in e.columns), *names]))

        def frames() -> Iterator[Frame]:
            for frame in frames_of(new, names, arrays):
                typed = {name: self.as_fitted(name, frame.columns[name]) for name in names}
                frame = selection.complete(frame.joined(typed))
                for expression in expressions if len(frame) else ():
                    frame.refuse_infinite(expression.text, expression.values(frame).data)
                if self.aliasing and len(frame):
                    self._check_estimable(frame, self.aliasing)
                yield frame

        return Stream(frames)

    def _check_estimable(self, frame: Frame, aliasing: Aliasing) -> None:
        """A row must keep the relations that made the fitted rows' columns collinear."""
        absorbing, gaps = replace(self, effects=aliasing.terms), self.gaps(frame)
        if not set(absorbing.effect_columns) <= set(frame.columns):
            return  # the result is relative to the rows of one level
        if aliasing.effects:
            gaps -= aliasing.effects.where_known(absorbing.effect_ids(frame))
        for row in np.flatnonzero(np.abs(gaps - aliasing.constant) > 1)[:1]:
            raise self.not_estimable(f"The prediction for row {frame.label(row)!r}")

    @functools.cached_property
    def _blocks_using(self) -> dict[str, list[TermBlock]]:
        found: dict[str, list[TermBlock]] = {name: [] for name in self.variables}
        for block in self.design.blocks:
            for name in {x for text in block.term for x in self.factors[text].expression.columns}:
                found[name].append(block)
        return found

    def _plain(self, text: str) -> str:
        return self.factors[text].expression.labelled_column or text


def _ids(frame: Frame, names: Sequence[str]) -> np.ndarray:
    """A label for each row: a column's own, or text such as "FR:2020" for several."""
    if len(columns := [frame[name] for name in names]) == 1:
        has_zone = isinstance(columns[0].dtype, pd.DatetimeTZDtype)
        return np.asarray(columns[0].dt.tz_convert(None) if has_zone else columns[0])
    codes = frame.codes(names)
    examples = np.empty(codes.max() + 1, int)
    examples[codes] = np.arange(len(codes))
    combinations = zip(*(column.iloc[examples].tolist() for column in columns), strict=True)

    def text(value: PyTree) -> str:
        # A column of whole numbers turns to floats when one is missing.
        whole = isinstance(value, float) and value.is_integer()
        return str(int(value) if whole else value).replace("\\", "\\\\").replace(":", "\\:")

    return np.array([":".join(map(text, some)) for some in combinations], object)[codes]
