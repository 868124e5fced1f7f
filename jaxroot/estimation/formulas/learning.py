"""The first reading of the data, which settles the rows, the levels and the columns."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
import pandas as pd

from jaxroot.absorbed.projection import dummies_of
from jaxroot.absorbed.rows import informative
from jaxroot.core.arrays import DType, PyTree
from jaxroot.data.stream import Stream
from jaxroot.equations.base import Model
from jaxroot.estimation.formulas.columns import ColumnType, as_series, type_of
from jaxroot.estimation.formulas.design import Design, Factor, FactorSummary
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import (
    Frame,
    count_rows,
    frames_of,
    names_in,
    shared_columns,
)
from jaxroot.estimation.formulas.outcome import as_labels, read_outcome, refuse_times_as_terms
from jaxroot.estimation.formulas.rows import DroppedRows, Selection
from jaxroot.estimation.formulas.sample import FormulaSample, StreamedFrames
from jaxroot.estimation.formulas.syntax import Parsed, Term, parse
from jaxroot.estimation.formulas.transforms import shift_name, with_periods
from jaxroot.estimation.sample import ID_ROLES, Assembly, ways_of
from jaxroot.inference.remarks import Remarks
from jaxroot.models.families import UNBOUNDED

Roles = Mapping[str, Sequence[str]]


def read_formula(
    H: PyTree,
    data: PyTree,
    text: str,
    given: Mapping[str, PyTree],
    assembly: Assembly,
    drop: bool,
    scope: Mapping[str, PyTree],
) -> tuple[FormulaSample, tuple[str, ...]]:
    """The sample, and notes on it. `given` are the weights, offset and ids, as names or arrays."""
    is_stream = isinstance(data, Stream)
    if (table := next(iter(data), None) if is_stream else data) is None and is_stream:
        raise ValueError("The Stream is empty.")
    available = names_in(table)
    roles, arrays = _roles(given, available, None if is_stream else count_rows(table))
    beside = [name for names in roles.values() for name in names]
    columns = available[: getattr(table, "shape", (0, None))[1]]  # less the index
    parsed = parse(text, available, [name for name in columns if name not in beside], scope)
    if H.has_curves:
        parsed, roles = _as_strata(parsed, roles, is_stream)
        assembly = replace(assembly, taken=(*roles.keys() & H.takes,))
        beside += roles.get("strata", ())
    _check_combination(H, parsed, roles, assembly, is_stream)
    absorbed = [name for term in parsed.effects for name in term]
    absorbed += [name for _, name in parsed.slopes]
    H = H.with_instruments(parsed.instruments is not None)
    outcomes = [as_labels(parsed.expressions[one], H) for one in parsed.outcomes]
    used = dict.fromkeys(one for term in parsed.terms + (parsed.instruments or ()) for one in term)
    expressions = [*outcomes, *(parsed.expressions[one] for one in used)]
    _refuse_series(table, expressions)
    names = [*(name for e in expressions for name in e.columns), *beside, *absorbed]
    names = [name for name in dict.fromkeys(names) if name not in arrays]
    shared = shared_columns(data, names)

    counts = functools.partial(_counts, roles, outcomes if H.is_binomial else ())
    kept = functools.partial(_informative, H, parsed.effects, expressions)
    selection = Selection(expressions, beside + absorbed, counts, kept)
    batches = Stream(functools.partial(_batches, data, names, arrays, roles, outcomes))
    source: Stream | Frame = batches if is_stream else next(iter(batches))
    notes: tuple[str, ...] = ()
    if isinstance(source, Frame) and (shifts := _shifts_in(expressions)):
        source, note = with_periods(source, roles, parsed.effects, shifts)
        notes += (note,)
    id_names = [name for role in ID_ROLES for name in roles.get(role, ())]
    frame, summaries, ids, dropped = _first_pass(source, selection, id_names, drop)
    if known := {text: s.seen for text, s in summaries.items() if s.uncounted - s.seen.keys()}:
        selection = replace(selection, levels=known)
        frame, summaries, ids, dropped = _first_pass(source, selection, id_names, drop)

    # Where effects or a baseline stand for the intercept, factors lose a level all the same.
    kind = "none" if parsed.effects else H.constant
    if kind == "none" and not (
        any(parsed.terms) or H.has_curves or (parsed.effects and H.is_built_in)
    ):
        cure = " Give one effect coefficients, as in y ~ C(a) | b." * bool(parsed.effects)
        raise ValueError(
            f"This fit has no intercept, so the formula needs at least one term.{cure}"
        )
    has_intercept = kind == "none" or () in parsed.terms
    may_omit = H.is_built_in and not H.is_penalised  # a constant is then one more collinear column
    _refuse_constants(summaries, [one.text for one in outcomes], has_intercept and not may_omit)
    trials, offset, strata = (roles.get(r, [None])[0] for r in ("trials", "offset", "strata"))
    weights = (*roles.get("weights", ()), *roles.get("frequency", ()))
    outcome, H = read_outcome(H, [one.text for one in outcomes], summaries, trials)
    if outcome.kind == "times":
        refuse_times_as_terms(parsed, frame)
    if H.has_curves:
        rows = frame.without(~frame.counted)
        H = H.for_curves(outcome.encode(rows)[0][:, -2], strata and np.asarray(rows[strata]))
    if strata and is_stream:
        H = H.with_strata(np.asarray(ids[strata]))
    adds_intercept = has_intercept and kind == "own"

    def design_of(terms: Sequence[Term]) -> tuple[Design, dict[str, Factor]]:
        spanned = [()] * (has_intercept and kind != "column")
        design = Design.of(terms, summaries, spanned + _absorbed(terms, parsed, summaries, frame))
        return design, {text: summaries[text].factor for text in design.factors}

    design, factors = design_of(parsed.terms)
    types = _types(frame, summaries.values(), [*absorbed, *roles.get("strata", ())])
    beside_design = offset, weights, parsed.effects, strata, types, parsed.slopes
    formula = Formula(text, outcome, factors, design, adds_intercept, *beside_design)
    sample = FormulaSample(
        H.with_intercept(adds_intercept),
        formula,
        design_of(parsed.instruments) if parsed.instruments is not None else None,
        StreamedFrames(batches, selection, ids) if is_stream else [frame],
        roles,
        ids,
        dropped,
        shared,
        _precision(frame, [name for name in names if name not in (*ids, *absorbed)]),
        assembly,
        [name for name in formula.variables if _is_rounded(frame.columns[name])],
    )
    if sample.instruments and len(sample.instruments[0].names) < len(design.names):
        raise ValueError("The formula has fewer instruments than endogenous columns. Add some.")
    for name in (name for name, count in Counter(formula.names).items() if count > 1):
        raise ValueError(f"Two coefficients would be named {name!r}. Rename that column.")
    return sample, Remarks.on("outcome", *outcome.notes) + notes


def _shifts_in(expressions: Iterable[Expression]) -> list[str]:
    names = (shift_name(function) for one in expressions for function in one.functions)
    return list(dict.fromkeys(filter(None, names)))


def _roles(
    given: Mapping[str, PyTree], available: Sequence[str], rows: int | None
) -> tuple[dict[str, list[str]], dict[str, PyTree]]:
    """The columns for each role. An array becomes a column, named after its role."""
    roles: dict[str, list[str]] = {role: [] for role in given}
    arrays: dict[str, PyTree] = {}
    for role, value in given.items():
        if callable(value):
            raise TypeError(f"With a formula, `{role}` is a column's name or an array.")
        ways = ways_of(value, available, rows) if role == "clusters" else [value]
        if not ways:
            raise ValueError("`clusters` is empty. Give a column's name, or leave it out.")
        if role != "clusters" and ways_of(value, available, rows)[1:]:
            raise ValueError(f"`{role}` is one column. Add a column of the combinations.")
        for place, way in enumerate(ways):
            is_unknown = isinstance(way, str) and way not in available
            parts = re.split(r"\s*[+:*^,]\s*", way) if is_unknown else []
            if role == "clusters" and parts and set(parts) <= set(available):
                raise ValueError(
                    f"`clusters` takes no formula. To cluster in each way, give a list: {parts}. "
                    "For one cluster of each combination, add a column of the combinations."
                )
            name = way if isinstance(way, str) else f"`{role}{f'[{place}]' * (len(ways) > 1)}`"
            arrays |= {} if isinstance(way, str) else {name: way}
            roles[role].append(name)
    return roles, arrays


def _as_strata(parsed: Parsed, roles: Roles, is_stream: bool) -> tuple[Parsed, dict[str, PyTree]]:
    """A model that has no coefficients is fitted to each value of its one term."""
    if is_stream or "offset" in roles:
        raise TypeError("This model needs a table in memory, and takes no Stream or `offset`.")
    names = [parsed.expressions[text].labelled_column for term in parsed.terms for text in term]
    names += roles.get("strata", ())
    if names[1:] or None in names:
        raise ValueError(
            'This model takes "~ 1", or one column whose values each get a curve. For other '
            "groups, add a column of their labels."
        )
    return replace(parsed, terms=((),)), {**roles, **({"strata": names} if names else {})}


def _check_combination(
    H: Model, parsed: Parsed, roles: Roles, assembly: Assembly, is_stream: bool
) -> None:
    for name in roles.get("treatment", ()):
        if any(name in parsed.columns_of(term) for term in parsed.terms):
            raise ValueError(f"`{name}` is the treatment, so it cannot be among the confounders.")
    if parsed.effects and (assembly.taken or H.is_keyed):
        raise ValueError(
            "Effects cannot be absorbed in a fit with groups, survival times or a treatment. Give "
            "each level a coefficient with + C(name); or in a Cox model, use `strata=`."
        )
    if is_stream and (parsed.effects or set(assembly.taken) - {"treatment", "strata"}):
        what = "Absorbing effects" if parsed.effects else f"`{assembly.taken[-1]}`"
        raise TypeError(f"{what} needs a table in memory, not a Stream.")


def _batches(
    data: PyTree,
    names: Sequence[str],
    arrays: Mapping[str, PyTree],
    roles: Roles,
    outcomes: Sequence[Expression],
) -> Iterator[Frame]:
    """An outcome that is flagged as censored is not missing. It gets a value that no one reads."""
    for frame in frames_of(data, names, arrays):
        for name in (name for one in outcomes for name in one.columns if "observed" in roles):
            is_censored = frame[roles["observed"][0]] == 0
            if len(seen := frame[name][~is_censored].dropna()):
                frame = frame.joined({name: frame[name].mask(is_censored, seen.iloc[0])})
        yield frame


def _counts(roles: Roles, binomial: Sequence[Expression], frame: Frame) -> np.ndarray:
    """The observations that each row stands for. A sampling weight only says whether it counts."""
    counts = np.ones(len(frame), np.int8)
    for name in roles.get("weights", ()):
        counts = counts * (frame.weights(name) > 0)
    for name in (*roles.get("frequency", ()), *roles.get("trials", ())):
        counts = counts * frame.weights(name)
    parts = [one.values(replace(frame, computed={})) for one in binomial if not one.learns]
    if not any(part.is_categorical for part in parts) and parts:
        y = np.column_stack([part.data for part in parts]).astype(float)
        counts = counts * np.nan_to_num(np.abs(y).sum(axis=1), nan=1) if y.shape[1] == 2 else counts
    return counts


def _informative(
    H: Model, effects: Sequence[Term], expressions: Sequence[Expression], frame: Frame
) -> np.ndarray:
    """The rows that absorbing the effects will keep, if anything is to be learnt from them."""
    learns = (e.learns or e.values(frame).is_categorical for e in expressions)
    if not (effects and any(learns)) or H.is_penalised:
        return frame.counted
    y, edges = expressions[0].values(frame).data, np.zeros(len(frame), np.int8)
    y = y.codes if isinstance(y, pd.Categorical) else y
    if y.ndim == 1 and H.link in ("log", *UNBOUNDED):  # a level of zeros has an infinite effect
        is_binary = H.link in UNBOUNDED and len(np.unique(y)) == 2
        edges = 1 * (is_binary & (y == y.max())) - (y == (y.min() if is_binary else 0))
    codes = list(map(frame.codes, effects))
    dummies = dummies_of(codes, [int(one.max()) + 1 for one in codes])
    kept = informative(dummies, frame.counted, frame.counts, edges)[0]
    return kept if kept.any() else frame.counted


def _first_pass(
    source: Stream | Frame,
    selection: Selection,
    id_names: Sequence[str],
    drop: bool,
) -> tuple[Frame, dict[str, FactorSummary], dict[str, pd.Series], DroppedRows]:
    """The last frame that has rows, what the expressions hold, the ids, and the rows left out."""
    summaries = {expression.text: FactorSummary(expression) for expression in selection.expressions}
    ids: dict[str, list[pd.Series]] = {name: [] for name in id_names}
    dropped, first_row, last = DroppedRows(drop), 0, None
    for frame in selection.first_pass(source, dropped):
        lost = np.ones(len(frame.index), bool)
        lost[frame.rows] = False
        dropped.add(frame.index[lost].to_numpy(), first_row + np.flatnonzero(lost))
        first_row += len(lost)
        if not len(frame):
            continue
        last, counted = frame, frame.counted
        for summary in summaries.values() if counted.any() else ():
            summary.add(frame, slice(None) if counted.all() else counted)
        for name, parts in ids.items():
            parts.append(frame[name].copy())
    if last is None:
        weightless = ValueError("Every row has a weight of zero, or a missing value.")
        raise weightless if dropped.uncounted else dropped.nothing_left()
    columns = {name: as_series(pd.concat(parts), f"`{name}`") for name, parts in ids.items()}
    return last, summaries, columns, dropped


def _refuse_series(table: PyTree, expressions: Iterable[Expression]) -> None:
    """Expressions number their rows from zero, so pandas would match other labels wrongly."""
    if isinstance(table, pd.DataFrame) and not table.index.equals(pd.RangeIndex(len(table))):
        for name, value in (item for one in expressions for item in one.outside.items()):
            if isinstance(value, pd.Series) and len(value) == len(table):
                raise ValueError(f"`{name}` has a value for each row. Add it as a column.")


def _refuse_constants(
    summaries: Mapping[str, FactorSummary], outcomes: Sequence[str], has_intercept: bool
) -> None:
    """With no intercept, a constant number may stand for one."""
    for text, summary in summaries.items():
        if summary.varies or not (summary.seen or text in outcomes or has_intercept):
            continue
        value = np.ravel(summary.first.data).tolist()[0]
        cure = "There is nothing to explain." if text in outcomes else "Take it out of the formula."
        raise ValueError(f"`{text}` is constant: it is {value!r} in every row that is used. {cure}")


def _absorbed(
    terms: Sequence[Term], parsed: Parsed, summaries: Mapping[str, FactorSummary], frame: Frame
) -> list[Term]:
    """The parts of interactions that an effect absorbs, as a unit's does a flag for treatment."""
    crossed = [t for t in terms if t[1:] and any(summaries[text].seen for text in t)]
    found: dict[frozenset[str], Term] = {}
    frame = frame.without(~frame.counted) if crossed and parsed.effects else frame
    for effect in parsed.effects if crossed else ():
        codes = frame.codes(effect)
        examples = np.empty(codes.max() + 1, int)
        examples[codes] = np.arange(len(codes))
        for term in crossed:
            values = ((text, summaries[text].factor.encode(frame)) for text in term)
            part = tuple(text for text, one in values if np.array_equal(one, one[examples][codes]))
            found.setdefault(frozenset(part), part)
    written = set(map(frozenset, [(), *terms]))
    return sorted((part for key, part in found.items() if key not in written), key=len)


def _types(
    frame: Frame, summaries: Collection[FactorSummary], ids: Sequence[str]
) -> dict[str, ColumnType]:
    """The types on which a row's encoding depends. A factor's levels need no categories."""
    expressions = [summary.expression for summary in summaries]
    computed = [name for e in expressions if not e.labelled_column for name in e.columns]
    labels = [name for s in summaries if s.seen for name in s.expression.columns]
    labels = [name for name in (*labels, *ids) if not hasattr(frame.columns[name], "cat")]
    return {name: type_of(frame[name]) for name in dict.fromkeys(computed + labels)}


def _is_rounded(column: pd.Series) -> bool:
    is_short = column.dtype.kind == "f" and column.dtype.itemsize <= 4
    return is_short and bool((column[:: len(column) // 1000 + 1] % 1).any())


def _precision(frame: Frame, names: Iterable[str]) -> DType:
    """Float32 only if that loses nothing, so that `solve` can warn when it does."""

    def is_short(column: pd.Series) -> bool:
        if column.dtype.kind in "iu":
            return bool(column.abs().max() <= 2**24)
        return column.dtype.kind != "f" or column.dtype.itemsize <= 4

    short = not jax.config.jax_enable_x64 and all(is_short(frame[name]) for name in names)
    return np.float32 if short else np.float64
