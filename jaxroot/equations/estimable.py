"""What `estimate` asks of a model. The answers here are those of an H that is written by hand."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree

# "events" are 0 or 1, and "shares" anything between. "classes" and "ranks" are labels.
Outcome = Literal["any", "numbers", "events", "shares", "classes", "ranks", "times"]
ONLY_LEAST_SQUARES = (
    "Of the built-in models only least squares, with no penalty or offset, takes instruments. A "
    "hand-written H or `gmm` sees them in a row (x, y, z)."
)


class Encoded(NamedTuple):
    """Some rows as numbers. A built-in model's X has no column for its intercept."""

    X: Array
    y: Array | None = None  # of classes, each row's place among them; of successes, their share
    offset: Array | None = None
    weights: Array | None = None
    frequency: Array | None = None
    trials: Array | None = None
    Z: Array | None = None
    strata: Array | None = None

    def shifted(self, more: np.ndarray) -> "Encoded":
        return self._replace(offset=more if self.offset is None else self.offset + more)

    def blocks(self, size: int = 2**15) -> Iterable["Encoded"]:
        """The rows in runs that stay in cache, less the instruments."""
        for start in range(0, self.X.shape[0], size):
            parts = self._replace(Z=None)
            yield Encoded._make(x if x is None else x[start : start + size] for x in parts)


class LogLikelihood(NamedTuple):
    """With all its constants, as R's `logLik` gives it."""

    loglik: float
    free: int | None  # the parameters that AIC counts; None under sampling weights
    events: float | None = None  # which BIC takes for n, after a partial likelihood


@dataclass(frozen=True, eq=False)
class MeanForm:
    """η = x·β + offset, where β is the entries `places` of θ, with a column for each output.

    If the mean has parameters of its own, they are further outputs, whose constant terms are in a
    last row of `places`. A place of −1 stands for zero.
    """

    places: np.ndarray | None  # None if no one knows how H uses x
    link: str | None = None  # the name of the function that gives the mean from η
    intercept: bool = False  # whether β starts with one, that X has no column for
    classes: tuple[str | float, ...] = ()
    limits: tuple[float, ...] = ()  # at which y is censored
    curve: Callable[[PyTree, PyTree], Array] | None = None  # f(x, θ), which stands in for x·β


class Estimable:
    """The part of a `Model` that only the front door uses.

    Attributes:
        outcome: What it takes as y.
        constant: "own" if the model adds the intercept; "column" if x must hold a 1; "none" if
            something else stands for it, so that factors lose a level all the same.
        takes: The columns that go into its data, beside a formula's and the offset.
        needs: Those of them that it cannot do without.
        is_keyed: Whether those columns make its rows a dict.
        has_start: Whether it needs no θ₀.
        has_baseline: Whether it has `baseline_hazard`, `residuals`, `curve_errors`,
            `schoenfeld` and `with_strata`.
        has_curves: Whether it has strata in place of covariates, with `for_curves` and `amended`.
        has_formulas: Whether it is, or has as a block, a model `.on` a formula.
        has_learners: Whether it needs `cross_fitted` first.
        link: Between η and the mean.
        classes: The labels that y may hold.
    """

    outcome: Outcome = "any"
    constant: Literal["own", "column", "none"] = "column"
    takes: tuple[str, ...] = ("groups",)
    needs: tuple[str, ...] = ()
    is_keyed = False
    has_start = False
    has_baseline = False
    has_curves = False
    has_formulas = False
    has_learners = False
    link: str | None = None
    classes: tuple[Any, ...] | None = None

    @property
    def is_built_in(self) -> bool:
        return self.outcome != "any"

    @property
    def is_binomial(self) -> bool:
        return self.outcome in ("events", "shares")

    @property
    def is_discrete(self) -> bool:
        """Whether its likelihood, if it has one, is that of classes or counts."""
        return self.outcome in ("events", "shares", "classes", "ranks")

    @property
    def has_weights(self) -> bool:
        """Whether it has `weights` that balance two arms, on rows (W, treatment, ...)."""
        return False

    @property
    def is_penalised(self) -> bool:
        return False

    @property
    def outputs(self) -> tuple[Any, ...] | None:
        """Labels for the columns of θ, if η is a vector."""
        return None

    def with_intercept(self, intercept: bool) -> Self:
        return self

    def with_instruments(self, are_given: bool) -> PyTree:
        """The model for a formula that has instruments, or that has none."""
        if are_given and self.is_built_in:  # which would take them for an offset
            raise ValueError(ONLY_LEAST_SQUARES)
        return self

    def for_outcome(self, kind: str, values: ArrayLike = ()) -> PyTree:
        """The model for "successes" in trials, for an array of "numbers", or for some "labels"."""
        return self

    def joined(self, rows: PyTree, columns: Mapping[str, Array]) -> PyTree:
        """Its data, from rows such as (X, y), any offset, and the columns that it `takes`."""
        if self.is_keyed:
            return {**self.by_name(rows), **columns}
        return (*rows, columns["offset"]) if "offset" in columns else rows

    def cross_fitted(self, rows: PyTree, weights: Array, predict: Callable[..., Array]) -> PyTree:
        """The model and its rows, once `predict(learner, X, y, weights, name)` has served it."""
        raise NotImplementedError

    def uses(self, row: PyTree, theta: PyTree) -> dict[str, PyTree]:
        """For each of its blocks, values that depend on all that it reads of a row."""
        return {"": self(row, theta)}  # type: ignore[operator]

    def by_name(self, rows: PyTree) -> Mapping[str, Array]:
        """The parts of its data, among them "X" and any "offset". Empty if they are unknown."""
        return {}

    def mean_form(self, theta: PyTree, names: Sequence[str], columns: Sequence[str]) -> MeanForm:
        """`names` are θ's, and `columns` a formula's, if there is one."""
        # A coefficient is named "age", or "beta[age]" in a pytree.
        found = {name.partition("[")[2][:-1]: place for place, name in enumerate(names)}
        found |= {name: place for place, name in enumerate(names)}
        if not columns or not set(columns) <= set(found):
            return MeanForm(None)
        return MeanForm(np.array([[found[column]] for column in columns]))

    def log_likelihood(
        self, theta: PyTree, data: Callable[[], PyTree], blocks: Iterable[tuple[Array, Encoded]]
    ) -> LogLikelihood | None:
        """From `data()`, or from each block's η and rows. `free` counts only what is not in θ."""
        return None

    def diagnose(self, theta: PyTree, moments: Callable[..., Array], n: float) -> tuple[str, ...]:
        """Warnings of faults in a fit that only its model can see."""
        return ()


class BuiltIn(Estimable):
    """The answers of a plain regression."""

    outcome: Outcome = "numbers"
    constant: Literal["own", "column", "none"] = "own"
    takes: tuple[str, ...] = ()
    has_start = True
