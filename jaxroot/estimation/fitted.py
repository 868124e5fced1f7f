"""What a result keeps of its fit, and what it makes of that for each row."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxroot.absorbed.effects import Effects
from jaxroot.absorbed.levels import factors_of, labels_in, rank
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import RowError, check_level
from jaxroot.core.control import in_float64, on_host
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.tables.frames import check_same_index, column_names
from jaxroot.data.tables.table import as_array, check_length
from jaxroot.equations.estimable import Encoded, LogLikelihood
from jaxroot.estimation.prediction import Function, Mean, Predictor, flat, intervals, means
from jaxroot.estimation.sample import Sample
from jaxroot.estimation.solved import Solved
from jaxroot.inference.reference import critical_value
from jaxroot.inference.remarks import Remarks
from jaxroot.inference.result import Inference

if TYPE_CHECKING:
    import pandas

    from jaxroot.estimation.formulas.formula import Formula
    from jaxroot.estimation.formulas.frame import Frame


T = TypeVar("T")
_OfRows: TypeAlias = Callable[[Encoded], Array]

_OUT_OF_RANGE = (
    "Some predictions are 0 or infinite, since they are relative to a row of zeros, which is far "
    'from these rows. Centre columns such as a year, or ask for their logs with kind="linear".'
)
_WITH_LIMITS = "estimate", "stderr", "lower", "upper"


@dataclass(eq=False)
class Deferred(Generic[T]):
    """A part of a result that takes a pass over the rows, and so waits until it is used."""

    value: T | None = None
    pending: Callable[[], T | None] | None = None

    @classmethod
    def of(cls, function: Callable[..., T | None], *args: PyTree) -> "Deferred[T]":
        return cls(pending=functools.partial(function, *args))

    def __call__(self) -> T | None:
        if self.pending:
            self.value, self.pending = self.pending(), None
        return self.value


class Segment(NamedTuple):
    """Some rows of a table. `blocks` encodes the complete ones, and gives their places."""

    size: int
    blocks: Iterable[tuple[np.ndarray | slice, Encoded]]
    labels: PyTree = None

    @classmethod
    def of(cls, rows: Encoded, labels: PyTree = None) -> "Segment":
        return cls(rows.X.shape[0], _placed(rows.blocks()), labels)


@dataclass(frozen=True, eq=False)
class Fitted:
    predictor: Predictor = field(default_factory=lambda: Predictor(None))
    formula: "Formula | None" = None
    columns: tuple[str, ...] | None = None  # the names of X's, where there is no formula
    has_offset: bool = False  # likewise
    is_sampled: bool = False  # whether there are sampling weights
    sample: Sample | None = None  # a file does not hold it
    dropped: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    notes: Remarks = Remarks()
    is_whole: bool = True  # false if the result is for some parameters or contrasts only
    whole: Deferred[PyTree] = field(default_factory=Deferred)  # then, perhaps, that for all
    likelihood: Deferred[LogLikelihood] = field(default_factory=Deferred)
    effects: Deferred[Effects] = field(default_factory=Deferred)
    baseline: Deferred[PyTree] = field(default_factory=Deferred)
    solved: Solved | None = None  # a file holds neither this nor the next
    blocks: Mapping[str, "Fitted"] = field(default_factory=dict)  # of a stack, with formulas
    is_biased: bool = False  # by a learnt column
    omitted: tuple[int, ...] = ()  # the result's places for collinear columns, which hold NaN
    reports: Mapping[str, Deferred[PyTree]] = field(default_factory=dict)

    def at(self, theta: PyTree, dropped_ids: Mapping[str, np.ndarray] | None) -> "Fitted":
        """With the parts that depend on θ. `dropped_ids` are of rows that effects left out."""
        if not (sample := self.sample):
            return self
        theta, effects, baseline = on_host(theta), self.effects, self.baseline
        if dropped_ids:
            effects = Deferred.of(_effects, sample, theta, dropped_ids)
        if sample.H.has_baseline:
            baseline = Deferred.of(_baseline, sample, theta)
        likelihood = Deferred.of(self._likelihood, sample, theta, effects)
        return replace(self, effects=effects, baseline=baseline, likelihood=likelihood)

    def complete(self) -> None:
        """Work out now the parts that would read H or the data again."""
        self.likelihood()
        self.effects()

    def training(self, method: str, cure: str) -> Sample:
        if self.sample is None:
            raise ValueError(f"`{method}` needs the data, which this fit does not hold. {cure}")
        return self.sample

    def needs_formula(self, what: str) -> "Formula":
        if self.formula is None:
            raise ValueError(f"{what} needs a fit that was made with `formula=`.")
        return self.formula

    def needs_coefficients(self) -> None:
        if self.formula and not self.formula.names and self.predictor.is_relative:
            raise ValueError("This fit has curves and no coefficients. Use `survival`.")

    def frames(
        self, method: str, new: PyTree, offset: ArrayLike | None, *also: str, by: Sequence[str] = ()
    ) -> Iterable["Frame"]:
        """The complete rows of `new`, with the columns that the design and `also` need."""
        formula = self.needs_formula(f"`{method}`")
        if new is not None:
            return formula.read(new, offset, *also, by=by)
        frames = self.training(method, "Pass it the table.").frames  # type: ignore[attr-defined]
        for name in (name for name in by if name not in next(iter(frames)).columns):
            raise ValueError(
                f"The fit did not use `{name}`, so lacks it. Pass the table as `data=`."
            )
        return frames

    def segments(
        self, method: str, new: PyTree, offset: ArrayLike | None, *also: str
    ) -> Iterator[Segment]:
        """The rows of `new`, or else those that were fitted. `also` is as for `Formula.read`."""
        if new is None and offset is not None:
            raise ValueError("`offset` goes with new rows. The fitted rows have their own.")
        if formula := self.formula:
            for frame in self.frames(method, new, offset, "effects", *also):
                blocks = self._blocks(formula, frame, also)
                if new is None:
                    yield Segment(len(frame), blocks, frame.labels)
                else:
                    placed = ((frame.places(some), rows) for some, rows in blocks)
                    yield Segment(len(frame.index), placed, frame.index)
        elif new is None:
            batches = self.training(method, "Pass it the rows.").batches()
            if batches is None:
                raise ValueError(f"`{method}` needs the data in memory on one device, or a Stream.")
            yield from map(Segment.of, batches)
        elif "outcome" in also:
            raise ValueError("With no formula, the residuals of new rows are y - fit.predict(X).")
        else:
            yield self._matrix(new, offset)

    def predictions(
        self, theta: PyTree, segments: Iterable[Segment], kind: str | Function
    ) -> np.ndarray:
        self.needs_coefficients()
        mean = self.predictor.mean(kind)
        values = self._by_class(mean, segments, lambda rows: self._means(theta, mean, rows))
        if self.predictor.is_relative and kind == "mean" and np.isin(values, (0, np.inf)).any():
            warnings.warn(_OUT_OF_RANGE, stacklevel=3)
        return values

    def with_intervals(
        self, whole: Inference, segments: Iterable[Segment], kind: str | Function, level: float
    ) -> "pandas.DataFrame":
        check_level(level)
        if self.formula and self.formula.effects:
            raise ValueError(
                "Absorbed effects have no standard errors, so a prediction has no interval. For "
                "one, give each level a coefficient with + C(name)."
            )
        predictor, mean = self.predictor, self.predictor.mean(kind)

        def compute(rows: Encoded) -> np.ndarray:
            eta, design = predictor.eta(whole.theta, rows), predictor.design(whole.theta, rows.X)
            spread = predictor.covariances(design, whole)
            each = (
                np.broadcast_to(critical_value(level, whole._reference.df_of(some)), len(some))
                for some in predictor.contrasts(design, len(whole.cov))
            )
            critical = np.concatenate(list(each)).reshape(len(eta), -1).max(axis=1, keepdims=True)
            return intervals(mean, eta, spread, critical)

        classes = predictor.outputs(predictor.width(mean))
        axes = [_WITH_LIMITS] + [classes] * bool(classes)
        return _as_frame(segments, compute, *axes)

    def residuals(
        self, theta: PyTree, new: PyTree, kind: str | Function, offset: ArrayLike | None
    ) -> np.ndarray:
        if self.predictor.model.errors:
            sample = self.sample if new is None and offset is None and kind == "mean" else None
            if not (sample and sample.H.has_baseline):
                raise ValueError(
                    "This outcome has no mean to take from it. Only the fitted rows of a Cox model "
                    "have residuals of another kind."
                )
            return sample.H.residuals(theta, sample.prepared())
        mean, classes = self.predictor.mean(kind), self.predictor.classes

        def compute(rows: Encoded) -> np.ndarray:
            y, expected = np.reshape(rows.y, (rows.X.shape[0], -1)), self._means(theta, mean, rows)
            if classes and y.shape[1] == 1:
                y = np.where(y == y, y == np.arange(len(classes)), np.nan)
            if y.shape != expected.shape:
                raise ValueError("The outcome and its mean differ in shape, so have no residuals.")
            return y - expected

        return self._by_class(mean, self.segments("residuals", new, offset, "outcome"), compute)

    def survival(
        self,
        theta: PyTree,
        segments: Iterable[Segment],
        times: ArrayLike | None,
        whole: Inference,
        level: float | None,
    ) -> "pandas.DataFrame":
        import pandas

        predictor, baseline, errors = self.predictor, self.baseline(), self.predictor.model.errors
        if baseline and (baseline.strata is not None or predictor.places is None):
            self.needs_formula("With strata or no covariates, `survival`")
        if not errors or (predictor.is_relative and not baseline):
            raise ValueError("`survival` needs a fit of models.cox, aft or kaplan_meier.")
        if times is None and not baseline:
            raise ValueError("Give the `times` at which to read each row's curve.")
        times = np.unique(baseline.time) if times is None else np.ravel(times).astype(float)  # type: ignore[union-attr]
        if not baseline and (times < 0).any():
            raise ValueError(f"A time cannot be negative, but `times` holds {times.min():g}.")
        if has_bands := level is not None:
            critical = critical_value(level, whole._reference.least_df())
        curve_errors = has_bands and baseline and self._curve_errors(theta, whole)

        def compute(rows: Encoded) -> np.ndarray:
            """A curve is the chance that an error exceeds some z. With a baseline, z is log Λ."""
            eta = predictor.eta(theta, rows)
            if baseline:
                z = baseline.logs(eta, times, rows.strata)
            else:
                z = (np.log(times) - eta[:, :1]) / eta[:, 1:]
            if not has_bands:
                return errors.survival(z)
            if curve_errors:
                stderr = curve_errors(rows.X, times, rows.strata)
            else:
                C = predictor.covariances(predictor.design(theta, rows.X), whole)[..., None]
                stderr = np.sqrt(C[:, 0, 0] + 2 * z * C[:, 0, 1] + z**2 * C[:, 1, 1]) / eta[:, 1:]
            stderr = np.where((times <= 0) & (z == -np.inf), 0, stderr)  # all start alive
            ends = (errors.survival(z + side * critical * stderr) for side in (1, -1))
            return np.hstack([errors.survival(z), errors.density(z) * stderr, *ends])

        axes = [_WITH_LIMITS] * has_bands + [pandas.Index(times, name="time")]
        return _as_frame(segments, compute, *axes)

    @precisely
    def _likelihood(
        self, sample: PyTree, theta: PyTree, effects: Callable[[], Effects | None]
    ) -> LogLikelihood | None:
        H, free = sample.H, flat(theta).size

        def blocks() -> Iterator[tuple[np.ndarray, Encoded]]:
            nonlocal free
            for rows in sample.batches() or ():
                if absorbed := effects():
                    ids = sample.formula.effect_ids(*sample.frames)
                    rows, every = rows.shifted(absorbed.at(ids)), np.ones(len(rows.y), bool)
                    free += rank(factors_of(ids, every), every)
                yield from ((self.predictor.eta(theta, block), block) for block in rows.blocks())

        if H.is_penalised or not (found := H.log_likelihood(theta, sample.prepared, blocks())):
            return None
        return found._replace(free=None if self.is_sampled else free + found.free)

    def _curve_errors(self, theta: PyTree, whole: Inference) -> Callable[..., np.ndarray]:
        baseline, has_lags, ways = self.baseline(), whole.lags is not None, len(whole.n_clusters)
        if baseline and baseline.log_stderr is not None and not (has_lags or ways):
            return lambda X, times, strata: baseline.stderr(len(X), times, strata)
        sample = self.training("level", "Find the bands before the fit is saved.")
        codes = sample.cluster_codes
        is_one_way = ways == (codes is not None) and not sample.assembly.design
        if has_lags or not is_one_way:
            raise ValueError(
                "The bands of these curves need independent rows, or one column of `clusters`."
            )
        cov, is_robust = in_float64(whole.cov), whole.correction != "model"
        return sample.H.curve_errors(theta, sample.prepared(), cov, codes, is_robust)

    def _means(self, theta: PyTree, mean: Mean, rows: Encoded) -> np.ndarray:
        return means(mean, self.predictor.eta(theta, rows))[0]

    def _by_class(self, mean: Mean, segments: Iterable[Segment], compute: _OfRows) -> np.ndarray:
        values = _gather(segments, compute, width := self.predictor.width(mean))[0]
        return values if self.predictor.outputs(width) else values[:, 0]

    def _blocks(
        self, formula: "Formula", frame: "Frame", also: tuple[str, ...]
    ) -> Iterator[tuple[slice, Encoded]]:
        def encoded(part: "Frame") -> Encoded:
            return formula.encode(part)._replace(
                y=formula.responses(part) if "outcome" in also else None,
                strata=part[formula.strata] if formula.strata and "strata" in also else None,
            )

        effects = self.effects() if len(frame) else None
        try:
            shift = effects.at(formula.effect_ids(frame)) if effects else None
        except RowError as error:
            before, row, after = error.args
            raise RowError(before, repr(frame.label(row)), after) from None
        for places, rows in _placed(map(encoded, frame.chunks())):
            yield places, rows if shift is None else rows.shifted(shift[places])

    def _matrix(self, X: ArrayLike, offset: ArrayLike | None) -> Segment:
        if offset is None and self.has_offset:
            raise ValueError("The fit has an offset, so give the new rows' too, as `offset=`.")
        check_same_index([X, offset])
        given = column_names(X) if len(getattr(X, "shape", ())) == 2 else None
        if given and self.columns and given != self.columns:
            raise ValueError(
                f"X has the columns {given}, but the fit has {self.columns}. To match them by "
                "position, pass an array."
            )
        labels, X = X.index if hasattr(X, "iloc") else None, as_array(X, "X")
        if offset is not None:
            check_length(offset := as_array(offset, "offset"), "The offset", X.shape[0], "X")
        return Segment.of(Encoded(X, offset=offset), labels)


def _placed(blocks: Iterable[Encoded]) -> Iterator[tuple[slice, Encoded]]:
    start = 0
    for rows in blocks:
        yield slice(start, start := start + rows.X.shape[0]), rows


def _gather(segments: Iterable[Segment], compute: _OfRows, width: int) -> tuple[Array, PyTree]:
    """The values of all the rows, with NaN for incomplete ones; and their labels, if any."""
    parts, labels = [np.empty((0, width))], []
    for segment in segments:
        parts.append(np.full((segment.size, width), np.nan))
        labels += [] if segment.labels is None else [segment.labels]
        for places, rows in segment.blocks:
            parts[-1][places] = compute(rows)
    return parts[1] if len(parts) == 2 else np.concatenate(parts), labels


def _as_frame(segments: Iterable[Segment], compute: _OfRows, *axes: PyTree) -> "pandas.DataFrame":
    """With a column for each combination of the labels along `axes`."""
    import pandas

    columns = pandas.MultiIndex.from_product(axes) if axes[1:] else pandas.Index(axes[0])
    values, labels = _gather(segments, compute, len(columns))
    index = labels[0].append(labels[1:]) if labels else None
    return pandas.DataFrame(values, index, columns, copy=False)


def _baseline(sample: Sample, theta: PyTree) -> PyTree:
    return sample.H.baseline_hazard(theta, sample.prepared())


def _effects(sample: Sample, theta: PyTree, dropped: Mapping[str, np.ndarray]) -> Effects:
    """`dropped` holds the ids of the rows left out. A level that has no others gets NaN."""
    found = sample.prepared(lazily=True).effects(sample.H, theta)
    for name, ids in ((name, labels_in(ids)) for name, ids in dropped.items()):
        idle = set(ids.tolist()).difference(found.levels[name].tolist()) if len(ids) else set()
        firsts = {one: row for row, one in enumerate(ids.tolist()) if one in idle}
        found.levels[name] = np.concatenate([found.levels[name], ids[list(firsts.values())]])
        found.values[name] = np.pad(found.values[name], (0, len(idle)), constant_values=np.nan)
        found.free[name] = np.pad(found.free[name], (0, len(idle)), constant_values=np.nan)
    return found
