"""Which rows a formula uses, and what its expressions learn from them."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from jaxroot.data.stream import Stream
from jaxroot.estimation.formulas.columns import Level, Values, any_in_row, levels_of
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.transforms import repeated
from jaxroot.estimation.sample import MissingRows

_TRIED = 500  # rows on which an expression is tested for reading other rows


@dataclass(eq=False)
class DroppedRows(MissingRows):
    uncounted: int = 0  # those that count for nothing, and that the fit cannot encode

    @property
    def notes(self) -> tuple[str, ...]:
        causes = {
            f"for missing values: {self._listed}": len(self.dropped) - self.uncounted,
            "for having no weight in the fit, and a level or value outside it": self.uncounted,
        }
        return tuple(f"{n:,} row{'s' * (n > 1)} dropped {why}." for why, n in causes.items() if n)


@dataclass(frozen=True)
class Selection:
    """The rule that picks the usable rows of a table, or of each batch.

    A row that counts for nothing stays in its place, unless it cannot be encoded.

    Attributes:
        beside: Other columns, in which every row needs a value.
        counts: How many observations each row stands for. None for new rows.
        kept: Which of those that count the fit will not leave out by itself.
        levels: Those that the fit has, for any factor whose uncounted rows have others.
    """

    expressions: Sequence[Expression]
    beside: Sequence[str]
    counts: Callable[[Frame], np.ndarray] | None = None
    kept: Callable[[Frame], np.ndarray] = operator.attrgetter("counted")
    levels: Mapping[str, Collection[Level]] = field(default_factory=dict)

    def complete(self, frame: Frame, dropped: DroppedRows | None = None) -> Frame:
        dropped = dropped or DroppedRows(True)
        return self._with_values(self._with_columns(frame, dropped), dropped)

    def first_pass(self, source: Stream | Frame, dropped: DroppedRows) -> Iterator[Frame]:
        """`complete`, for all the rows of a fit. The expressions learn from those that are left."""
        if isinstance(source, Frame):
            yield self._settled(replace(source, computed={}), dropped)
            return
        self._check_by_row()
        self._learn(source)
        for batch in source:
            frame = self.complete(batch, dropped)
            for expression in self.expressions if len(frame) else ():
                _find_what_it_reads(expression, frame)
            self._check_by_row()
            yield frame

    def _check_by_row(self) -> None:
        for expression in (one for one in self.expressions if one.reads != "row"):
            raise depends_on_other_rows(expression.text)

    def _settled(self, whole: Frame, dropped: DroppedRows) -> Frame:
        for expression in self.expressions:
            expression.state.clear()
        frame = self._with_columns(whole, dropped)
        for expression in self.expressions if (counted := frame.counted.sum()) else ():
            _find_what_it_reads(expression, frame)
        if not len(frame := self._with_values(frame, dropped)):
            return frame
        frame = replace(frame, counts=frame.counts * self.kept(frame))
        if not 0 < frame.counted.sum() < counted:
            return frame
        for expression in (one for one in self.expressions if one.learns):
            expression.state.clear()
            del frame.computed[expression.text]
        return self._with_values(frame, dropped)

    def _learn(self, batches: Stream) -> None:
        """A spline's knots or a mean need all of a Stream's rows, so their columns are gathered."""
        learners = [expression for expression in self.expressions if expression.learns]
        others = replace(self, expressions=[one for one in self.expressions if not one.learns])
        parts: dict[str, list[pd.Series]] = {name: [] for e in learners for name in e.columns}
        counts = []
        for frame in filter(len, map(others.complete, batches if learners else ())):
            counts.append(frame.counts)
            for name in parts:
                parts[name].append(frame[name].set_axis(frame.labels).copy())
        if counts:
            table = pd.DataFrame({name: pd.concat(some) for name, some in parts.items()})
            gathered = Selection(learners, (), lambda frame: np.concatenate(counts)[frame.rows])
            gathered._settled(Frame.read(table, parts), DroppedRows(True))

    def _with_columns(self, frame: Frame, dropped: DroppedRows) -> Frame:
        needed = [name for e in self.expressions for name in e.columns if name not in e.optional]
        lost = np.zeros(len(frame), bool)
        for name in dict.fromkeys([*needed, *self.beside]):
            missing = frame.columns[name].isna().to_numpy()
            dropped.count(name.strip("`"), missing, frame.label)
            lost |= missing
        frame = frame.without(lost)
        return replace(frame, counts=self.counts(frame)) if self.counts and len(frame) else frame

    def _with_values(self, frame: Frame, dropped: DroppedRows) -> Frame:
        """The rows where every expression has a value, as log(−1) has not."""
        counted = frame.counted
        lacking, lost = np.zeros(len(frame), bool), np.full(len(frame), not counted.any())
        has_others = not counted.all()
        for expression in self.expressions if counted.any() else ():
            if expression.is_column and not has_others:
                continue
            values = _values(expression, frame)
            missing = values.missing()
            dropped.count(expression.text, missing & counted, frame.label)
            lacking, lost = lacking | missing & counted, lost | missing
            if values.data.dtype.kind == "f":
                lost |= any_in_row(np.isinf(values.data)) & ~counted
            elif (levels := self.levels.get(expression.text)) is not None:
                known = [level in levels for level in levels_of(values.data.categories)]
                lost |= ~np.array([*known, False])[values.data.codes]
        dropped.uncounted += int(np.sum(lost & ~lacking))
        return frame.without(lost)


def _values(expression: Expression, frame: Frame) -> Values:
    if expression.reads == "row" or expression.text in frame.computed:
        return expression.values(frame)
    if frame.counts is None:
        raise depends_on_other_rows(expression.text)
    if expression.reads == "order":  # a lag must see the rows that are dropped too
        counts = np.zeros(len(frame.index))
        counts[frame.rows] = frame.counts
        values = expression.values(Frame(frame.columns, frame.index, counts=counts))
        values = values.take(frame.rows)
    else:  # a statistic is that of the rows that count, each as often as it does
        rows = repeated(frame.counts, expression.text)
        values = expression.values(Frame(frame.columns, frame.index, frame.places(rows)))
        values = values.take(np.searchsorted(rows, np.arange(len(frame))).clip(max=len(rows) - 1))
        values = values._replace(undefined=values.missing() | ~frame.counted)
    frame.computed[expression.text] = values
    return values


def _find_what_it_reads(expression: Expression, frame: Frame) -> None:
    """Settle `reads`, by whether rows keep their values in other company and in another order."""
    if expression.is_column or expression.reads != "row" or expression.is_elementwise:
        return
    values = expression.values(frame)

    def is_same_in(rows: np.ndarray) -> bool:
        try:
            found = expression.values(Frame(frame.columns, frame.index, frame.places(rows)))
        except ValueError:
            return False
        return _is_same(found, values.take(rows))

    usable = np.flatnonzero(frame.counted & ~values.missing())
    subsets = _unlike_the_whole(expression, frame, usable) if usable.size else ()
    if expression.reads == "row" and all(map(is_same_in, subsets)):
        return
    shuffled = np.random.default_rng(0).permutation(len(frame))
    expression.reads = "rows" if is_same_in(shuffled) else "order"
    expression.state.clear()
    del frame.computed[expression.text]


def _unlike_the_whole(expression: Expression, frame: Frame, rows: np.ndarray) -> list[np.ndarray]:
    """Some sets of `rows` whose statistics are far from those of all, for each column."""
    spread = rows[:: len(rows) // _TRIED + 1]
    subsets = [spread[::-1]]
    for name in expression.columns:
        column = frame[name]
        size = column if column.dtype.kind in "iuf" else pd.Series(pd.factorize(column)[0])
        size = size.to_numpy(float, na_value=np.nan)[rows]
        # The least, the greatest, and a missing one.
        places = [f(np.nan_to_num(size)) for f in (np.argmin, np.argmax)]
        ends = rows[[*places, np.isnan(size).argmax()]]
        order = spread[np.argsort(size[:: len(rows) // _TRIED + 1])]
        subsets += [*ends[:, None], *(np.append(half, ends) for half in np.array_split(order, 2))]
        subsets.append(np.append(np.full(_TRIED, order[len(order) // 2]), ends))
    return subsets


def _is_same(found: Values, expected: Values) -> bool:
    if found.is_categorical or expected.is_categorical:
        return list(map(str, found.data)) == list(map(str, expected.data))
    a, b = (np.asarray(values.data, float) for values in (found, expected))
    finite = np.append(b[np.isfinite(b)], 0)
    typical = np.median(abs(finite))
    return a.shape == b.shape and np.allclose(a, b, 1e-6, 1e-6 * typical, equal_nan=True)


def depends_on_other_rows(text: str) -> ValueError:
    return ValueError(
        f"`{text}` depends on other rows, so new rows, changed rows and batches cannot be encoded "
        "as the whole table is. Use center(), scale() or fixed numbers, or add it as a column."
    )
