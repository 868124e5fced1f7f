"""The training rows behind a formula: a table in memory, or a Stream that is encoded each pass."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxroot.absorbed.data import can_absorb
from jaxroot.absorbed.levels import dummies_for, factors_of
from jaxroot.absorbed.projection import Projection
from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import Computed
from jaxroot.equations.estimable import Encoded
from jaxroot.estimation.arrays import named
from jaxroot.estimation.formulas.columns import has_order
from jaxroot.estimation.formulas.design import Design, Factor
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.rows import DroppedRows, Selection
from jaxroot.estimation.sample import ID_ROLES, Assembly, Sample

_HELD = 2**24  # numbers in a dense design, beyond which its rows are encoded as they are read
_MANY = 1024  # columns of a factor, beyond which their covariance takes far longer than the fit
_SAMPLED, _WIDEST_CHECKED = 2048, 512  # rows and columns, in the search for a rounded column


@dataclass(frozen=True, eq=False)
class StreamedFrames:
    """The complete rows of a Stream's batches."""

    batches: Stream  # of frames
    selection: Selection
    ids: Mapping[str, pd.Series]  # as the first pass gave them

    def __iter__(self) -> Iterator[Frame]:
        seen = 0
        for frame in filter(len, map(self.selection.complete, self.batches)):
            for name, ids in self.ids.items():
                if not np.array_equal(ids.iloc[seen : seen + len(frame)], frame[name]):
                    raise ValueError(
                        f"The Stream gave other values of {name!r} on a later pass. With clusters, "
                        "groups or time, every pass must give the same rows in the same order."
                    )
            seen += len(frame)
            yield frame


@dataclass(frozen=True, eq=False)
class FormulaSample(Sample):
    H: PyTree
    formula: Formula
    instruments: tuple[Design, Mapping[str, Factor]] | None
    frames: list[Frame] | StreamedFrames
    roles: Mapping[str, Sequence[str]]  # the columns of the weights, the ids and so on
    id_columns: Mapping[str, pd.Series]
    missing_rows: DroppedRows
    shared: Sequence[str]  # the columns that the user could still write to
    dtype: DType
    assembly: Assembly
    rounded: Sequence[str]  # the variables that are fractions in float32

    @property
    def in_memory(self) -> bool:  # type: ignore[override]
        return isinstance(self.frames, list)

    def labels(self, rows: np.ndarray) -> np.ndarray:
        (frame,) = self.frames
        return frame.labels[rows].to_numpy()

    def prepared(self, lazily: bool = False) -> PyTree:
        if isinstance(self.frames, list):
            return self._as_data(self.frames[0], lazily and not self.H.is_keyed)
        return Stream(lambda: map(self._as_data, self.frames))

    def batches(self) -> Iterator[Encoded]:
        return (self._encoded(frame, lazily=True) for frame in self.frames)

    def without(self, rows: np.ndarray) -> "FormulaSample":
        """Less some rows, by their positions among those that are left."""
        (frame,), missing_rows = self.frames, copy.deepcopy(self.missing_rows)
        lost = np.bincount(rows, minlength=len(frame)) > 0
        missing_rows.add(frame.labels[lost].to_numpy(), np.asarray(frame.positions)[lost])
        ids = {name: ids[~lost].reset_index(drop=True) for name, ids in self.id_columns.items()}
        return replace(
            self, frames=[frame.without(lost)], id_columns=ids, missing_rows=missing_rows
        )

    def owned(self) -> "FormulaSample":
        if not self.shared:
            return self
        (frame,) = self.frames
        frame = frame.joined({name: frame.columns[name].copy() for name in self.shared})
        return replace(self, frames=[frame], shared=())

    def with_large_factors_absorbed(self) -> "FormulaSample | None":
        """The same model with no columns for them, if it can be so written and has few others."""
        formula, H = self.formula, self.H
        is_plain = not (
            formula.effects or self.instruments or self.assembly.taken or H.is_penalised
        )
        if not (is_plain and isinstance(self.frames, list) and can_absorb(H)):
            return None
        effects: dict[tuple[str, ...], tuple[str, ...]] = {}
        for term, places in formula.terms.items():
            if len(term) == 1 and len(places) > _MANY:
                factor = formula.factors[term[0]]
                spans_all = len(places) + (() in formula.terms) == len(factor.levels or ())
                if spans_all and (column := factor.expression.labelled_column):
                    effects[term] = (column,)
        blocks = tuple(one for one in formula.design.blocks if one.term not in effects)
        design = replace(formula.design, blocks=blocks)
        if not (effects and 0 < len(design.names) <= _MANY):
            return None
        formula = replace(
            formula, design=design, adds_intercept=False, effects=(*effects.values(),)
        )
        return replace(self, H=H.with_intercept(False), formula=formula)

    def empty_columns(self) -> list[str]:
        """Those of the design that are zero in every row, as an interaction's can be."""
        design, factors = self.formula.design, self.formula.factors
        frames = (frame.without(~frame.counted) for frame in self.frames)
        matrices = (design.matrix(factors, part, bool) for f in frames for part in f.chunks())
        used = sum(np.ravel(matrix.sum(axis=0)) for matrix in matrices)
        return [design.names[place] for place in np.flatnonzero(used == 0)]

    def check_rounding(self) -> None:
        """Refuse a column that the others determine, but for the rounding of float32."""
        names = self.formula.names
        places = [i for name in self.rounded for i in self.formula.part_using(name)[1]]
        is_checked = self.H.is_built_in and not self.H.is_penalised
        if not (places and is_checked) or len(names) > _WIDEST_CHECKED:
            return
        is_short = np.isin(np.arange(len(names)), places)
        for most_rows in _SAMPLED, np.inf:  # more rows can only determine a column better
            R: Array = np.zeros((len(names), len(names)))
            squares = np.zeros(len(names))
            for X, left in self._dense_blocks(most_rows):
                R, squares = np.linalg.qr(np.vstack([R, left]), "r"), squares + (X**2).sum(axis=0)
            # The largest column goes last, since its rounding is the largest too.
            order = np.lexsort([squares, is_short])
            own = np.linalg.qr(R[:, order], "r").diagonal() ** 2
            is_lost = is_short[order] & (own <= np.finfo(np.float32).eps ** 2 * squares[order])
            if not is_lost.any():
                return
        raise ValueError(
            f"No coefficient can be estimated for `{names[order[is_lost][0]]}`, which the other "
            "columns and any effects determine, but for its rounding in float32. Leave it out; or "
            "if its values are exact, convert it to float64."
        )

    def _dense_blocks(self, most_rows: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows of the design, and what the effects leave of them. A sample keeps levels whole."""
        formula, effects = self.formula, self.formula.effects
        for frame in self.frames:
            codes = frame.codes(effects[0]) if effects else np.arange(len(frame))
            frame = frame.without(~frame.counted | (codes % int(len(frame) / most_rows + 1) > 0))
            for part in [frame] if effects and len(frame) else frame.chunks():
                X = formula.design.row_maker(formula.factors, part, float)(slice(None))
                X = np.c_[np.ones((len(X), int(formula.adds_intercept))), X]
                ones = np.ones(len(X))
                factors = factors_of(formula.effect_ids(part), ones > 0)
                yield X, Projection(dummies_for(factors), ones).residuals(X) if effects else X

    @property
    def id_roles(self) -> dict[str, PyTree]:
        ways = {
            role: tuple(self.id_columns[name] for name in self.roles[role])
            for role in ID_ROLES
            if role in self.roles
        }
        if "time" in ways and not has_order(time := ways["time"][0]) and hasattr(time, "cat"):
            ways["time"] = (time.astype(time.cat.categories.dtype),)
        return {role: some if some[1:] else some[0] for role, some in ways.items()}

    def _encoded(self, frame: Frame, lazily: bool = False) -> Encoded:
        y, trials = self.formula.outcome.encode(frame)
        weights = {
            role: frame.weights(self.roles[role][0], self.dtype)
            for role in ("weights", "frequency")
            if role in self.roles
        }
        formula = self.formula
        offset = frame.numbers(formula.offset, self.dtype) if formula.offset else None
        X = self._matrix(formula.design, formula.factors, frame, lazily)
        Z = self._matrix(*self.instruments, frame, lazily) if self.instruments else None
        # Times that are only ranked keep their digits.
        y = y if formula.outcome.kind == "times" and self.H.is_keyed else y.astype(self.dtype)
        return Encoded(X, y, offset, trials=trials, Z=Z, **weights)

    def _matrix(
        self, design: Design, factors: Mapping[str, Factor], frame: Frame, lazily: bool
    ) -> ArrayLike:
        if self.assembly.is_grouped:  # which pads its rows, so needs them dense
            return design.row_maker(factors, frame, self.dtype)(slice(None))
        if not lazily or len(frame) * len(design.names) <= _HELD or design.is_sparse(factors):
            return design.matrix(factors, frame, self.dtype)
        make = design.row_maker(factors, frame, self.dtype)
        return Computed(make, len(frame), design.names, self.dtype)

    def _as_data(self, frame: Frame, lazily: bool = False) -> PyTree:
        rows = self._encoded(frame, lazily)
        y, sampling = rows.y, rows.weights
        if self.H.outcome in ("classes", "ranks"):
            y = np.array(self.H.classes)[np.asarray(y, int)]
        if rows.trials is not None:
            sampling = rows.trials if sampling is None else sampling * rows.trials
        Z = (
            (named(rows.Z, self.instruments[0].names),)
            if self.instruments and rows.Z is not None
            else ()
        )
        given = {"offset": rows.offset, "weights": sampling, "frequency": rows.frequency}
        roles = {role: value for role, value in given.items() if value is not None} | self.id_roles
        if "strata" in roles:  # of a stream, only this batch's
            roles["strata"] = frame[self.roles["strata"][0]]
        for role in {"treatment", "observed"} & self.roles.keys():
            roles[role] = frame.numbers(self.roles[role][0], self.dtype)
        parts = named(rows.X, self.formula.design.names), y, *Z
        return self.assembly.data(self.H, parts, roles, self.formula.effect_ids(frame))
