"""What a result keeps of its fit, beside the numbers in its table."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from jaxroot.absorbed.counting import Levels, rank
from jaxroot.absorbed.effects import Effects, read_effects
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import RowError
from jaxroot.core.control import on_host
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import Grouped
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import check_same_index, column_names
from jaxroot.data.tables.table import as_array, check_length
from jaxroot.data.weighted import Weighted
from jaxroot.data.windows import by_rows
from jaxroot.estimation.forms import as_glm, form_of
from jaxroot.estimation.prediction import Predictor, flat
from jaxroot.estimation.sample import Encoded, Sample
from jaxroot.models.families import DensitySums, Family
from jaxroot.models.survival import BaselineHazard

if TYPE_CHECKING:
    from jaxroot.estimation.formulas.formula import Formula
    from jaxroot.estimation.formulas.frame import Frame


T = TypeVar("T")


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


class LogLikelihood(NamedTuple):
    """With all its constants, as R's `logLik` gives it."""

    loglik: float
    free: int | None  # the parameters that AIC counts; None under sampling weights
    events: float | None = None  # which BIC takes for n, after a partial likelihood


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
    sample: Sample | None = None  # a file does not hold it
    dropped: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    notes: tuple[str, ...] = ()
    is_whole: bool = True  # false if the result is for some parameters or contrasts only
    likelihood: Deferred[LogLikelihood] = field(default_factory=Deferred)
    effects: Deferred[Effects] = field(default_factory=Deferred)
    baseline: Deferred[BaselineHazard] = field(default_factory=Deferred)

    @property
    def is_absorbed(self) -> bool:
        return bool(self.formula and self.formula.effects)

    def at(self, theta: PyTree, dropped_ids: Mapping[str, np.ndarray] | None) -> "Fitted":
        """With the parts that depend on θ. `dropped_ids` are of rows that effects left out."""
        if not (sample := self.sample):
            return self
        theta, effects, baseline = on_host(theta), self.effects, self.baseline
        if dropped_ids:
            effects = Deferred.of(_effects, sample, theta, dropped_ids)
        if hasattr(sample.H, "baseline_hazard"):
            baseline = Deferred.of(_baseline, sample, theta)
        likelihood = Deferred.of(_likelihood, sample, theta, self.predictor, effects)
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

    def frames(self, method: str, new: PyTree, offset: Array, *also: str) -> Iterable["Frame"]:
        """The complete rows of `new`, with the columns that the design and `also` need."""
        formula = self.needs_formula(f"`{method}`")
        if new is not None:
            return formula.read(new, offset, *also)
        return self.training(method, "Pass it the table.").frames  # type: ignore[attr-defined]

    def segments(self, method: str, new: PyTree, offset: Array, *also: str) -> Iterator[Segment]:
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

    def _matrix(self, X: PyTree, offset: Array) -> Segment:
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


def _baseline(sample: Sample, theta: PyTree) -> BaselineHazard:
    return sample.H.baseline_hazard(theta, sample.prepared())


def _effects(sample: Sample, theta: PyTree, dropped: Mapping[str, np.ndarray]) -> Effects:
    """`dropped` holds the ids of the rows left out. A level that has no others gets NaN."""
    found = sample.prepared(lazily=True).effects(sample.H, theta)
    for name, ids in dropped.items():
        idle = set(ids.tolist()).difference(found.levels[name].tolist()) if len(ids) else set()
        firsts = {one: row for row, one in enumerate(ids.tolist()) if one in idle}
        found.levels[name] = np.concatenate([found.levels[name], ids[list(firsts.values())]])
        found.values[name] = np.pad(found.values[name], (0, len(idle)), constant_values=np.nan)
        found.free[name] = np.pad(found.free[name], (0, len(idle)), constant_values=np.nan)
    return found


@precisely
def _likelihood(
    sample: Sample, theta: PyTree, predictor: Predictor, effects: Callable[[], Effects | None]
) -> LogLikelihood | None:
    H, free = sample.H, flat(theta).size
    if any(np.any(getattr(H, penalty, np.zeros(()))) for penalty in ("l1", "l2")):
        return None
    if hasattr(H, "loglik"):
        data = sample.prepared()
        events = _events(H, data) if predictor.is_relative else None
        counted = None if _is_sampled(data) else free
        return LogLikelihood(float(H.loglik(theta, data)), counted, events)
    family = getattr(as_glm(H), "density", None)
    if not isinstance(family, Family) or (batches := sample.batches()) is None:
        return None
    if absorbed := effects():
        (rows,), (frame,) = batches, sample.frames  # type: ignore[attr-defined]
        ids = read_effects(sample.formula.effect_ids(frame))  # type: ignore[attr-defined]
        batches, every = [rows.shifted(absorbed.at(ids))], np.ones(len(frame), bool)
        free += rank([Levels.of(name, own, every) for name, own in ids.items()], every)
    blocks = (block for rows in batches for block in rows.blocks())
    parts = [_sums(as_glm(H), predictor.eta(theta, rows), rows) for rows in blocks]
    *sums, sampled = np.sum(parts, axis=0)
    if np.isnan(value := family.loglik(DensitySums(*sums))):
        return None
    return LogLikelihood(float(value), None if sampled else free + family.free_dispersion)


def _is_sampled(data: PyTree) -> bool:
    batch = next(iter(data)) if isinstance(data, Stream) else data
    return isinstance(batch, Weighted) and batch.sampling is not None


def _events(H: PyTree, data: PyTree) -> float | None:
    if isinstance(data, Stream):
        return sum(_events(H, batch) or 0 for batch in data)
    given = data if isinstance(data, Weighted) else Weighted(data)
    rows = given.data.data if isinstance(given.data, Grouped) else given.data
    parts = form_of(H).keyed(rows)  # type: ignore[misc]
    events = np.ravel(as_array(parts.get("event", parts.get("y")), "events")).astype(float)
    count = 1 if given.frequency is None else np.asarray(given.frequency)
    count = count if given.sampling is None else count * (np.asarray(given.sampling) > 0)
    return float(np.nansum(events * count)) if np.size(count) in (1, len(events)) else None


def _sums(model: PyTree, eta: np.ndarray, rows: Encoded) -> np.ndarray:
    """Their `DensitySums`, and whether they have sampling weights."""
    ones, y = np.ones(len(eta)), np.asarray(rows.y, float).reshape(-1)
    given = rows.weights, rows.frequency, rows.trials
    weight, count, trials = (ones if x is None else np.asarray(x, float) for x in given)
    losses = by_rows(_loss, model, (eta if model.outputs else eta[:, 0], y))
    # R reads a binomial's weights as its trials, unless those are given.
    sizes = weight if rows.trials is None else trials
    constant = model.density.constant(y, sizes)
    weight = weight * trials
    terms = ones, np.log(weight), weight, weight * losses, weight * constant, weight * np.log(y)
    used = (weight > 0) & (count > 0)
    sums = (np.sum(count * term, where=used) for term in terms)
    return np.array([*sums, rows.weights is not None])


def _loss(model: PyTree, row: tuple[Array, Array]) -> Array:
    return model.loss(*row)
