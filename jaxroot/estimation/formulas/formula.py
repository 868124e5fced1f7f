"""A formula with all that it learnt from the training rows, by which it encodes any others."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.stream import Stream
from jaxroot.estimation.formulas.design import Design
from jaxroot.estimation.formulas.factor import Factor, depends_on_other_rows, refuse_infinite
from jaxroot.estimation.formulas.frame import Frame, count_rows
from jaxroot.estimation.formulas.outcome import Outcome
from jaxroot.estimation.formulas.rows import (
    complete_rows,
    joint_ids,
    numbers,
    weights_in,
    with_arrays,
)
from jaxroot.estimation.formulas.syntax import Term, term_named
from jaxroot.estimation.sample import Encoded, Losses


@dataclass(frozen=True, eq=False)
class Formula:
    """A column's name in `backticks` stands for an array that was given beside the table."""

    text: str
    outcome: Outcome
    factors: Mapping[str, Factor]  # those of the design
    design: Design  # of X, which lacks the intercept if the model adds it
    adds_intercept: bool
    offset: str | None
    weights: tuple[str, ...]  # the columns whose product a row counts for
    effects: tuple[Term, ...] = ()  # the columns of each that is absorbed
    strata: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return ("Intercept",) * self.adds_intercept + self.design.names

    @property
    def variables(self) -> list[str]:
        used = (name for factor in self.factors.values() for name in factor.expression.columns)
        return list(dict.fromkeys(used))

    @property
    def terms(self) -> dict[Term, list[int]]:
        """The places in `names` of each term's columns."""
        places: dict[Term, list[int]] = {(): [0]} if self.adds_intercept else {}
        for block in self.design.blocks:
            first = sum(map(len, places.values()))
            places.setdefault(block.term, []).extend(range(first, first + len(block.names)))
        return places

    def using(self, variable: str) -> list[Factor]:
        if variable not in self.variables:
            known = ", ".join(self.variables)
            raise ValueError(f"No term uses a column {variable!r}. The variables are: {known}.")
        return [f for f in self.factors.values() if variable in f.expression.columns]

    def part_using(self, variable: str) -> tuple[Design, list[int]]:
        """The columns of the design that depend on a variable, and their places in `names`."""
        texts = {factor.expression.text for factor in self.using(variable)}
        blocks = tuple(block for block in self.design.blocks if texts.intersection(block.term))
        terms = self.terms
        return Design(blocks), [
            i for term in terms if texts.intersection(term) for i in terms[term]
        ]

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
        offset = numbers(frame, self.offset, float) if self.offset else None
        return Encoded(self.design.matrix(self.factors, frame, float), offset=offset)

    def effect_ids(self, frame: Frame) -> dict[str, np.ndarray]:
        return {":".join(term): joint_ids([frame[name] for name in term]) for term in self.effects}

    def responses(self, frame: Frame) -> Array:
        y = self.outcome.encode(frame)[0]
        return y == 1 if self.outcome.kind == "events" else y

    def weight(self, frame: Frame) -> np.ndarray:
        """What each row counts for in an average."""
        trials = self.outcome.encode(frame)[1] if self.outcome.kind == "successes" else 1
        weights = (weights_in(frame, name, float) for name in self.weights)
        return math.prod(weights, start=np.ones(len(frame))) * trials

    def setting(self, frame: Frame, variable: str, values: PyTree) -> Frame:
        return frame.setting(variable, values, [f.expression.text for f in self.using(variable)])

    def read(self, new: PyTree, offset: Array, *also: str) -> Stream:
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
            if not factor.by_row:
                raise depends_on_other_rows(factor.expression.text)
        arrays = {self.offset: offset} if self.offset and offset is not None else {}
        names = [*self.variables, *self.outcome.columns * with_outcome, *self.weights * weighs]
        names += [self.offset] if self.offset and not arrays else []
        names += [name for term in self.effects for name in term] * ("effects" in also)
        names += [self.strata] if self.strata and "strata" in also else []
        if lacking := [name for name in names if name.startswith("`")]:
            raise ValueError(
                f"The fit took {lacking[0]} as an array, which new rows lack. Fit with the name of "
                "a column instead. `predict` and `residuals` also take an array as `offset=`."
            )
        expressions = [factor.expression for factor in factors]

        def frames() -> Iterator[Frame]:
            for frame in frames_of(new, names):
                frame = complete_rows(with_arrays(frame, new, arrays), expressions, Losses(True))
                for expression in expressions if len(frame) else ():
                    refuse_infinite(expression.text, expression.values(frame).data, frame)
                yield frame

        return Stream(frames)

    def _plain(self, text: str) -> str:
        return self.factors[text].expression.labelled_column or text


def frames_of(data: PyTree, names: Sequence[str]) -> Iterator[Frame]:
    first_row = 0
    for table in data if isinstance(data, Stream) else [data]:
        yield Frame.read(table, names, first_row)
        first_row += count_rows(table)
