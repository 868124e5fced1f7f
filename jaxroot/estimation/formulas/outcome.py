"""The left of a formula as a model takes it: numbers, an event, classes, or successes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from formulaic.transforms.contrasts import TreatmentContrasts

from jaxroot.core.arrays import Array
from jaxroot.equations.base import Model
from jaxroot.estimation.formulas.code import columns_in, spelt
from jaxroot.estimation.formulas.columns import listing
from jaxroot.estimation.formulas.design import Factor, FactorSummary
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.syntax import Parsed

_MOST_RANKS = 100


@dataclass(frozen=True, eq=False)
class Response:
    """`kind` is "numbers", "labels", "events" (1, against all else), "successes" or "times"."""

    factors: tuple[Factor, ...]
    kind: str
    trials: str | None = None  # their column, unless there is one of failures
    notes: tuple[str, ...] = ()  # what the table should say of it

    def encode(self, frame: Frame) -> tuple[Array, Array | None]:
        """y, and the number of trials if it is a share of them."""
        y = np.column_stack([factor.encode(frame) for factor in self.factors]).astype(float)
        if self.kind != "successes":
            return y[:, 0] if y.shape[1] == 1 else y, None
        successes = y[:, 0]
        trials = frame[self.trials].to_numpy(float) if self.trials else y.sum(axis=1)
        if (bad := np.flatnonzero((successes < 0) | (successes > trials))).size:
            raise ValueError(
                f"Row {frame.label(bad[0])!r} has {successes[bad[0]]:g} successes in "
                f"{trials[bad[0]]:g} trials. Successes must be from 0 to the number of trials."
            )
        return successes / np.where(trials > 0, trials, 1), trials


def as_labels(expression: Expression, H: Model) -> Expression:
    """For a model with classes, numbers are labels too."""
    has_classes = H.classes or H.outcome == "ranks"
    if not has_classes or expression.text.startswith(("C(", "Surv(")):
        return expression
    text = f"C({spelt(expression.text) if expression.is_column else expression.text})"
    return replace(expression, text=text, is_column=False)


def read_outcome(
    H: Model, texts: Sequence[str], summaries: Mapping[str, FactorSummary], trials: str | None
) -> tuple[Response, Model]:
    """The outcome, and the model that takes it."""
    factors = tuple(summaries[text].factor for text in texts)
    name = factors[0].expression.labelled_column or texts[0]
    is_timed = len(texts) == 1 and name.startswith("Surv(")
    if H.outcome == "times" and (trials or not is_timed):
        raise ValueError('The outcome of a survival model is written "Surv(time, event) ~ x".')
    if is_timed:
        if H.outcome not in ("times", "any"):
            raise ValueError("Surv(...) needs a survival model: models.cox or models.aft.")
        return Response(factors, "times"), H
    if any(factor.levels for factor in factors):
        if len(factors) > 1 or trials:
            raise ValueError(f"`{name}` must be numbers, to count successes or be one of several.")
        if H.outcome == "ranks":
            _check_ranks(H, summaries[texts[0]], name)
        return _of_labels(H, _base_first(summaries[texts[0]], H), name)
    width = sum(len(summaries[text].coding(False).labels) for text in texts)
    if trials or (width == 2 and H.is_binomial):
        if width + bool(trials) != 2 or (H.is_built_in and not H.is_binomial):
            raise ValueError(
                "Successes out of trials need models.logistic or a binomial glm, and `trials=` "
                'or a formula like "cbind(successes, failures) ~ x".'
            )
        note = "The outcome is the share of successes, and each row is weighted by its trials."
        return Response(factors, "successes", trials, (note,)), H.for_outcome("successes")
    if width > 1 and H.is_built_in:
        raise ValueError(
            f"This model has one outcome, but the left of the formula has {width} columns. To add "
            "them up, write I(a + b)."
        )
    is_flag = width == 1 and summaries[texts[0]].first.data.dtype == bool
    notes = (f"The event is {name} = True.",) * is_flag
    return Response(factors, "events" if H.outcome == "events" else "numbers", notes=notes), H


def refuse_times_as_terms(parsed: Parsed, frame: Frame) -> None:
    """A row's own time of exit is not known while it is at risk, unless it spans no event."""
    outcome = parsed.expressions[parsed.outcomes[0]]
    *start, stop, event = outcome.values(frame).data.T
    events = np.unique(stop[event == 1])
    is_split = start and all(events.searchsorted(start[0], "right") >= events.searchsorted(stop))
    unknown = getattr(outcome.tree.body, "args", [])[-1 if is_split else -2 :]
    for columns in map(columns_in, unknown):
        for term in (one for one in parsed.terms if columns and columns <= parsed.columns_of(one)):
            raise ValueError(
                f"`{':'.join(term)}` uses `{min(columns)}`, which is part of the outcome. For an "
                "effect that changes over time, split each subject into rows of (start, stop], "
                'cut at the times of events, and write "Surv(start, stop, event) ~ x + x:start".'
            )


def _of_labels(H: Model, factor: Factor, name: str) -> tuple[Response, Model]:
    levels, classes = factor.levels or (), H.classes
    found = f"The outcome `{name}` has {len(levels):,} levels: {listing(levels)}."
    if classes and set(classes) == set(levels):
        levels = classes
    elif classes and not (H.outcome == "classes" and classes == tuple(range(len(levels)))):
        raise ValueError(f"{found} But the model's `classes` are {listing(classes)}.")
    if H.outcome == "classes":
        notes = [f"The reference class is {name} = {levels[0]!r}."] * (
            len(H.outputs or ()) < len(levels)
        )
    elif H.outcome == "ranks":
        notes = [f"The classes of {name} are in the order {' < '.join(map(str, levels))}."]
    elif len(levels) == 2:
        notes = [f"The event is {name} = {levels[1]!r}, against {levels[0]!r}."]
    else:
        raise ValueError(
            f"{found} This model takes numbers or two levels. Use models.softmax({len(levels)}), "
            f"or make one level the event, as in I({name} == {levels[-1]!r})."
        )
    outcome = Response((replace(factor, levels=levels),), "labels", notes=tuple(notes))
    return outcome, H.for_outcome("labels", levels)


def _base_first(summary: FactorSummary, H: Model) -> Factor:
    """The level that C() names as the base is the one that the others are set against."""
    factor, levels = summary.factor, summary.factor.levels or ()
    if summary.first.contrasts is None:
        return factor
    is_fixed = H.outcome == "ranks" or set(H.classes or ()) == set(levels)
    if is_fixed or not isinstance(summary.contrasts, TreatmentContrasts):
        raise ValueError(
            f"The contrasts in `{factor.expression.text}` cannot apply to this outcome. Give its "
            "levels in order, with the base first: C(..., levels=[...]), or the model's `classes`."
        )
    base = levels[int(summary.coding(True).matrix.sum(axis=1).argmin())]
    return replace(factor, levels=(base, *(level for level in levels if level != base)))


def _check_ranks(H: Model, summary: FactorSummary, name: str) -> None:
    levels = summary.factor.levels or ()
    if len(levels) > _MOST_RANKS and not H.classes:
        raise ValueError(f"`{name}` has {len(levels):,} values, too many for classes. Group them.")
    is_text = any(isinstance(one, str) for one in summary.seen.values())
    if is_text and not (H.classes or summary.order):
        raise ValueError(
            f"`{name}` holds text, whose order is unknown: {listing(levels)}. List them from the "
            "lowest, as in ordered(classes=[...]), or make the column an ordered Categorical."
        )
