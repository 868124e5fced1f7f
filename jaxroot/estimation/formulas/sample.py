"""The training rows behind a formula: a table in memory, or a Stream that is encoded each pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.data.computed import Computed
from jaxroot.data.stream import Stream
from jaxroot.data.weighted import Weighted
from jaxroot.estimation.arrays import named
from jaxroot.estimation.formulas.design import Design
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.factor import Factor
from jaxroot.estimation.formulas.formula import Formula, frames_of
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.rows import complete_rows, numbers, weights_in
from jaxroot.estimation.sample import ID_ROLES, Encoded, Losses, Prepared
from jaxroot.models.classifiers import Softmax

_HELD = 2**24  # numbers in a dense design, beyond which its rows are encoded as they are read


@dataclass(frozen=True, eq=False)
class StreamedFrames:
    """The complete rows of a Stream's batches."""

    stream: Stream
    names: Sequence[str]
    expressions: Sequence[Expression]
    ids: Mapping[str, pd.Series]  # as the first pass gave them

    def __iter__(self) -> Iterator[Frame]:
        seen = 0
        for frame in frames_of(self.stream, self.names):
            if not len(frame := complete_rows(frame, self.expressions, Losses(True))):
                continue
            for name, ids in self.ids.items():
                if not np.array_equal(ids.iloc[seen : seen + len(frame)], frame[name]):
                    raise ValueError(
                        f"The Stream gave other values of {name!r} on a later pass. With clusters, "
                        "groups or time, every pass must give the same rows in the same order."
                    )
            seen += len(frame)
            yield frame


@dataclass(frozen=True, eq=False)
class FormulaSample:
    H: PyTree
    formula: Formula
    instruments: tuple[Design, Mapping[str, Factor]] | None
    frames: list[Frame] | StreamedFrames
    roles: Mapping[str, Sequence[str]]  # the columns of the weights, the ids and so on
    id_columns: Mapping[str, pd.Series]
    losses: Losses
    is_owned: bool
    dtype: DType

    @property
    def ids(self) -> dict[str, PyTree]:
        ways = {
            role: tuple(self.id_columns[name] for name in self.roles[role])
            for role in ID_ROLES
            if role in self.roles
        }
        return {role: some if some[1:] else some[0] for role, some in ways.items()}

    def prepared(self, lazily: bool = False) -> Prepared:
        if isinstance(self.frames, list):
            whole = self._encoded(self.frames[0], lazily)
            return Prepared(self._as_data(whole), lambda: [whole])

        def batches() -> Iterator[Encoded]:
            return map(self._encoded, self.frames)

        return Prepared(Stream(lambda: map(self._as_data, batches())), batches)

    def owned(self) -> "FormulaSample":
        if self.is_owned:
            return self
        return replace(self, frames=[frame.copy() for frame in self.frames], is_owned=True)

    def empty_columns(self) -> list[str]:
        """Those of the design that are zero in every row, as an interaction's can be."""
        design, factors = self.formula.design, self.formula.factors
        matrices = (design.matrix(factors, part, bool) for f in self.frames for part in f.chunks())
        used = sum(np.ravel(matrix.sum(axis=0)) for matrix in matrices)
        return [design.names[place] for place in np.flatnonzero(used == 0)]

    def _encoded(self, frame: Frame, lazily: bool = False) -> Encoded:
        y, trials = self.formula.outcome.encode(frame)
        weights = {
            role: weights_in(frame, self.roles[role][0], self.dtype)
            for role in ("weights", "frequency")
            if role in self.roles
        }
        formula = self.formula
        offset = numbers(frame, formula.offset, self.dtype) if formula.offset else None
        X = self._matrix(formula.design, formula.factors, frame, lazily)
        Z = self._matrix(*self.instruments, frame, lazily) if self.instruments else None
        return Encoded(X, y.astype(self.dtype, copy=False), offset, trials=trials, Z=Z, **weights)

    def _matrix(
        self, design: Design, factors: Mapping[str, Factor], frame: Frame, lazily: bool
    ) -> Array:
        if not lazily or len(frame) * len(design.names) <= _HELD or design.is_sparse(factors):
            return design.matrix(factors, frame, self.dtype)
        make = design.row_maker(factors, frame, self.dtype)
        return Computed(make, len(frame), design.names, self.dtype)

    def _as_data(self, rows: Encoded) -> PyTree:
        y, sampling = rows.y, rows.weights
        if isinstance(self.H, Softmax):
            y = np.array(self.H.classes)[y.astype(int)]
        if rows.trials is not None:
            sampling = rows.trials if sampling is None else sampling * rows.trials
        Z = named(rows.Z, self.instruments[0].names) if self.instruments else None
        parts = named(rows.X, self.formula.design.names), y, Z, rows.offset
        data = tuple(part for part in parts if part is not None)
        if sampling is None and rows.frequency is None:
            return data
        return Weighted(data, sampling=sampling, frequency=rows.frequency)
