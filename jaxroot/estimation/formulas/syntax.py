"""A formula's text as terms, each a product of expressions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas.expression import Expression

Term: TypeAlias = tuple[str, ...]  # the intercept is the empty product

_ONE_BAR = 'Absorbed effects follow one `|`, and instruments go before it: "y ~ [x ~ z] | a + b:c".'


@dataclass(frozen=True)
class Parsed:
    outcomes: tuple[str, ...]
    terms: tuple[Term, ...]
    instruments: tuple[Term, ...] | None  # with the exogenous terms
    expressions: Mapping[str, Expression]
    effects: tuple[Term, ...]  # as names of columns


def parse(
    text: str, available: Sequence[str], spare: Sequence[str], scope: Mapping[str, PyTree]
) -> Parsed:
    """`spare` are the columns that a dot stands for."""
    formula = _formula(text, spare)
    if not hasattr(formula, "lhs"):
        raise ValueError(f'The formula needs an outcome, as in "y ~ {text.strip(" ~")}".')
    right = formula.rhs
    effects: tuple[Term, ...] = ()
    if isinstance(formula.lhs, tuple) or (isinstance(right, tuple) and len(right) > 2):
        raise ValueError(_ONE_BAR)
    if isinstance(right, tuple):
        effects = _effects(right[1], available, scope)
        others = [name for name in spare if not any(name in term for term in effects)]
        right = _formula(text, others).rhs[0]
    expressions: dict[str, Expression] = {}

    def read(terms: Iterable[PyTree]) -> tuple[Term, ...]:
        found = dict.fromkeys(_read(term, expressions, available, scope) for term in terms)
        return tuple(sorted(found, key=len))

    outcomes = read(formula.lhs)
    if {len(term) for term in outcomes} != {1}:
        raise ValueError("The left of `~` must be the outcome: a column, or an expression in I().")
    instruments = None
    if stages := getattr(right, "deps", ()):
        terms = read(_unstaged(right.root, stages))
        excluded = [term for stage in stages for term in stage.rhs if term.degree]
        instruments = read([*(term for term in right.root if not term.origin), *excluded])
    elif not (terms := read(right)):
        raise ValueError('The formula has no terms. For an intercept alone, write "y ~ 1".')
    if both := set(outcomes) & set(terms):
        raise ValueError(f"`{both.pop()[0]}` is on both sides of the formula.")
    return Parsed(tuple(text for (text,) in outcomes), terms, instruments, expressions, effects)


def term_named(text: str) -> set[frozenset[str]]:
    """The terms in some text, in formulaic's spelling and whatever the order of their factors."""
    terms = _formula(f"0 + {text}", ())
    return {frozenset(factor.expr for factor in term.factors) - {"1"} for term in terms}


def _effects(
    terms: PyTree, available: Sequence[str], scope: Mapping[str, PyTree]
) -> tuple[Term, ...]:
    if getattr(terms, "deps", ()):
        raise ValueError(_ONE_BAR)
    expressions: dict[str, Expression] = {}
    found = [_read(term, expressions, available, scope) for term in terms]
    columns = {text: one.labelled_column for text, one in expressions.items()}
    for text in (text for text, column in columns.items() if column is None):
        raise ValueError(f"An absorbed effect is a column, or a:b. Add `{text}` as a column.")
    return tuple(dict.fromkeys(tuple(str(columns[text]) for text in t) for t in found if t))


def _formula(text: str, spare: Sequence[str]) -> PyTree:
    if not isinstance(text, str):
        raise TypeError(f'`formula` must be text such as "y ~ x", not a {type(text).__name__}.')
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.ALL)
    context = {"__formulaic_variables_available__": spare}
    try:
        return formulaic.Formula.from_spec(text, parser=parser, context=context)
    except (FormulaicError, SyntaxError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0]
        cure = "Put `backticks` round a name with spaces or signs, and I(...) round arithmetic."
        cure += f" {_ONE_BAR}" * ("|" in text)
        raise ValueError(f"The formula {text!r} cannot be read: {cause} {cure}") from error


def _read(
    term: PyTree,
    expressions: dict[str, Expression],
    available: Sequence[str],
    scope: Mapping[str, PyTree],
) -> Term:
    factors = [factor for factor in term.factors if factor.expr != "1"]
    for factor in factors:
        if factor.eval_method.value == "literal":
            raise ValueError(f"The term `{term}` has a number as a factor. Put it inside I(...).")
        if factor.expr in expressions:
            continue
        if factor.eval_method.value == "lookup":
            expressions[factor.expr] = Expression.of_column(factor.expr, available)
        else:
            expressions[factor.expr] = Expression.of_code(factor.expr, available, scope)
    return tuple(factor.expr for factor in factors)


def _unstaged(terms: Iterable[PyTree], stages: Sequence[PyTree]) -> Iterable[PyTree]:
    """formulaic writes `x_hat` for an endogenous `x`."""
    fitted = {f"{term}_hat" for stage in stages for term in stage.lhs}
    for term in terms:
        if not term.origin and fitted & {factor.expr for factor in term.factors}:
            raise ValueError(
                "An interaction with an endogenous term goes inside the brackets, with an "
                "instrument of its own: [x + x:w ~ z + z:w]."
            )
        yield term.origin or term
