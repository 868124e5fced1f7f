"""What the training rows show of an expression, by which any later rows are encoded."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import scipy.sparse
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.frame import Frame, Values

_PROBES = 6


@dataclass(frozen=True, eq=False)
class Coding:
    """A factor's columns in a design: `matrix` has a row for each level or field."""

    factor: str
    labels: tuple[str, ...]
    matrix: scipy.sparse.csr_array


@dataclass(frozen=True, eq=False)
class Factor:
    expression: Expression
    levels: tuple[str | float, ...] | None  # None for numbers
    by_row: bool = True  # False if, like lag(x), it looks at other rows

    def encode(self, frame: Frame) -> np.ndarray:
        """Each row's place among the levels; or the numbers, as a matrix."""
        text = self.expression.text
        if not self.by_row and text not in frame.computed:
            raise depends_on_other_rows(text)
        values = self.expression.values(frame)
        if self.levels is None:
            if values.is_categorical:
                raise TypeError(f"`{text}` was fitted as numbers, but holds {values.data[0]!r}.")
            return values.data.reshape(len(frame), -1)
        labels = values.data if values.is_categorical else pd.Categorical(values.data)
        places = {level: place for place, level in enumerate(self.levels)}
        known = [places.get(label, -1) for label in labels.categories]
        codes = np.array([*known, -1], np.intp)[labels.codes]
        if (unseen := np.flatnonzero(codes < 0)).size:
            raise ValueError(
                f"`{text}` is {labels[unseen[:1]].tolist()[0]!r} in row {frame.label(unseen[0])!r}"
                f", a level that the fit has not seen. Its levels are {listing(self.levels)}. "
                "Recode those rows, or leave them out."
            )
        return codes

    def reader(self, frame: Frame) -> Callable[[slice | np.ndarray], np.ndarray]:
        """`encode` for some of the rows. A column of numbers is read where it lies."""
        column = frame.columns[self.expression.text] if self.expression.is_column else None
        if self.levels or column is None or column.dtype not in (np.float64, np.float32, np.int64):
            return self.encode(frame).__getitem__
        values = column.to_numpy()[:, None]
        return lambda rows: values[frame.places(rows)]


@dataclass(eq=False)
class Survey:
    """Gathers, batch by batch, what makes an expression a `Factor`."""

    expression: Expression
    by_row: bool = True
    first: Values | None = None
    seen: dict[str | float, None] = field(default_factory=dict)
    order: list[str | float] | None = None  # the user's, if every batch has the same
    varies: bool = False

    def add(self, frame: Frame) -> None:
        text, values = self.expression.text, self.expression.values(frame)
        if self.first is None:
            self.first = values._replace(data=values.data[:1].copy())
            self.order = list(values.data.categories) if values.ordered else None
        if values.is_categorical != self.first.is_categorical:
            raise TypeError(f"`{text}` holds text in some batches, and numbers in others.")
        if values.is_categorical:
            labels = values.data.categories
            self.seen |= dict.fromkeys(labels[np.flatnonzero(np.bincount(values.data.codes))])
            self.order = self.order if self.order == list(labels) else None
            self.varies = len(self.seen) > 1
        else:
            refuse_infinite(text, values.data, frame)
            self.varies = self.varies or bool(np.any(values.data != self.first.data))

    @property
    def spans_intercept(self) -> bool:
        return self.first is not None and self.first.spans_intercept

    @property
    def is_flag(self) -> bool:
        return self.first is not None and self.first.data.dtype == bool

    def factor(self) -> Factor:
        if not self.seen:
            return Factor(self.expression, None, self.by_row)
        order = self.order or sorted(self.seen, key=lambda level: (isinstance(level, str), level))
        return Factor(self.expression, tuple(x for x in order if x in self.seen), self.by_row)

    def coding(self, reduced: bool) -> Coding:
        """With one column fewer if `reduced`, since other terms span its sum."""
        assert self.first is not None
        text, levels = self.expression.text, self.factor().levels
        if levels is None:
            fields = self.first.fields
            labels = tuple(f"{text}[{name}]" for name in fields) if fields else (text,)
            matrix = scipy.sparse.eye_array(len(labels), format="csr")
            return Coding(text, labels[reduced:], matrix[:, int(reduced) :])
        try:
            contrasts, given = _contrasts(self.first.contrasts), list(levels)
            matrix = contrasts.get_coding_matrix(given, reduced, sparse=True)
        except (ValueError, TypeError) as error:
            raise ValueError(f"`{text}` has the levels {listing(levels)}. {error}") from error
        name = contrasts.get_factor_format(given, reduced).format
        fields = contrasts.get_coding_column_names(given, reduced)
        labels = tuple(name(name=text, field=one) for one in fields)
        return Coding(text, labels, scipy.sparse.csr_array(matrix, dtype=float))


def is_by_row(expression: Expression, frame: Frame) -> bool:
    """Whether a few rows, each on its own, get the values that they have among the others."""
    values = expression.values(frame)
    size = values.data.codes if values.is_categorical else values.data.reshape(len(frame), -1)[:, 0]
    spread = np.linspace(0, len(frame) - 1, _PROBES).astype(int)
    for row in {*spread, np.argmin(size), np.argmax(size)}:
        try:
            alone = expression.values(replace(frame.take(np.array([row])), computed={}))
        except ValueError:
            return False
        expected = values.data[[row]]
        if values.is_categorical or alone.is_categorical:
            if list(map(str, alone.data)) != list(map(str, expected)):
                return False
        elif not np.allclose(alone.data, expected, rtol=1e-6, atol=1e-12, equal_nan=True):
            return False
    return True


def depends_on_other_rows(text: str) -> ValueError:
    return ValueError(
        f"`{text}` depends on other rows, so new rows, changed rows and batches cannot be encoded "
        "as the whole table is. Use center(), scale() or fixed numbers, or add it as a column."
    )


def refuse_infinite(text: str, numbers: np.ndarray, frame: Frame) -> None:
    if numbers.dtype.kind == "f" and (infinite := np.isinf(numbers)).any():
        row = frame.label(np.nonzero(infinite)[0][0])
        raise ValueError(f"`{text}` is infinite in row {row!r}. Change or leave out such rows.")


def listing(levels: tuple[str | float, ...]) -> str:
    return ", ".join(map(repr, levels[:8])) + f" and {len(levels) - 8:,} more" * (len(levels) > 8)


def _contrasts(given: PyTree) -> Contrasts:
    given = given() if isinstance(given, type) else given
    if given is None:
        return TreatmentContrasts()
    return given if isinstance(given, Contrasts) else CustomContrasts(given)
