"""A formula's text as terms, each a product of expressions."""

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas.code import COLUMN, spelt, with_aliases, without_aliases
from jaxroot.estimation.formulas.expression import Expression

Term: TypeAlias = tuple[str, ...]  # the intercept is the empty product

_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.ALL)
_ONE_BAR = 'Absorbed effects follow one `|`, and instruments go before it: "y ~ [x ~ z] | a + b:c".'
_ONE_OUTCOME = "The left of `~` must be the outcome: a column, or arithmetic inside I(...)."
_ANY = "`"  # stands for the columns of a dot, until they are known


@dataclass(frozen=True)
class Parsed:
    outcomes: tuple[str, ...]
    terms: tuple[Term, ...]
    instruments: tuple[Term, ...] | None  # with the exogenous terms
    expressions: Mapping[str, Expression]
    effects: tuple[Term, ...]  # as names of columns
    slopes: tuple[tuple[Term, str], ...]  # an effect, and a column on which its levels have slopes

    def columns_of(self, term: Term) -> set[str]:
        """Those that a term reads in its own row."""
        return {name for text in term for name in self.expressions[text].own_row_columns}


def parse(
    text: str, available: Sequence[str], spare: Sequence[str], scope: Mapping[str, PyTree]
) -> Parsed:
    """`spare` are the columns that a dot may stand for."""
    if not isinstance(text, str):
        raise TypeError(f'`formula` must be text such as "y ~ x", not a {type(text).__name__}.')
    with _explained(text):
        tree = _tree(text)
        formula = _terms(tree, [_ANY])
    if not hasattr(formula, "lhs"):
        raise ValueError(f'The formula needs an outcome, as in "y ~ {text.strip(" ~")}".')
    right, *absorbed = formula.rhs if isinstance(formula.rhs, tuple) else [formula.rhs]
    if isinstance(formula.lhs, tuple) or absorbed[1:] or any(map(_stages, absorbed)):
        raise ValueError(_ONE_BAR)
    if any(_stages(stage.rhs) for stage in _stages(right)):
        raise ValueError("Brackets cannot be nested. List all the instruments: [x + w ~ z + v].")
    if absorbed and "." in _symbols(tree.args[1].args[1]):
        raise ValueError("A dot cannot stand for absorbed effects. Name each of them.")
    _check_operators(*tree.args)
    expressions: dict[str, Expression] = {}

    def expression(alias: str) -> Expression:
        name, is_column = _text(alias), alias.startswith("column")
        if name not in available and name.partition(".")[0] in available:  # as is day.dt.month
            is_column = False
        if name not in expressions:
            expressions[name] = Expression.of(name, is_column, available, scope)
        elif expressions[name].is_column != is_column:
            raise ValueError(f"`{name}` is both a column and an expression. Rename the column.")
        return expressions[name]

    def read(terms: Iterable[PyTree]) -> tuple[Term, ...]:
        found = (tuple(expression(alias).text for alias in _factors(term)) for term in terms)
        return tuple(sorted(dict.fromkeys(found), key=len))

    for token in _nodes(tree):  # so that a slip in a term that is taken away is noticed too
        if isinstance(token, Token) and token.kind is Token.Kind.NAME:
            expression(token.token)
    outcomes = read(formula.lhs)
    if {len(term) for term in outcomes} != {1}:
        raise ValueError(_ONE_OUTCOME)
    parts = [_effect(term, expressions) for term in read(*absorbed or [()]) if term]
    effects = tuple(term for term, _ in parts)
    slopes = tuple(dict.fromkeys((term, name) for term, names in parts for name in names))
    # A dot leaves out every column that has another part in the formula.
    staged = read(term for stage in _stages(right) for term in (*stage.lhs, *stage.rhs))
    taken = {
        name for term in outcomes + staged for one in term for name in expressions[one].columns
    }
    taken |= {name for term, names in parts for name in (*term, *names)}
    with _explained(text):
        right = _terms(tree, [name for name in spare if name not in taken]).rhs
    right = right[0] if absorbed else right

    terms, instruments = read(_unstaged(right)), None
    if stages := _stages(right):
        exogenous = read(term for term in right.root if not term.origin)
        excluded = read(term for stage in stages for term in stage.rhs if term.degree)
        instruments = tuple(sorted(dict.fromkeys(exogenous + excluded), key=len))
    elif not (terms or effects):
        raise ValueError('The formula has no terms. For an intercept alone, write "y ~ 1".')
    for (outcome,) in outcomes:
        if any(outcome in term for term in terms + (instruments or ())):
            raise ValueError(f"`{outcome}` is on both sides of the formula.")
    outcome_texts, effects = tuple(one for (one,) in outcomes), tuple(dict.fromkeys(effects))
    parsed = Parsed(outcome_texts, terms, instruments, expressions, effects, slopes)
    for endogenous in read(term for stage in stages for term in stage.lhs if term.degree):
        _check_endogenous(parsed, endogenous, exogenous, excluded)
    return parsed


def term_named(text: str) -> set[frozenset[str]]:
    """The terms in some text, in formulaic's spelling and whatever the order of their factors."""
    with _explained(text):
        return {frozenset(map(_text, _factors(t))) for t in _terms(_tree(f"0 + {text}"), ()).root}


@contextlib.contextmanager
def _explained(text: str) -> Iterator[None]:
    try:
        yield
    except (FormulaicError, SyntaxError, NotImplementedError) as error:
        cause = str(error).partition("\n")[0]
        cure = "Put `backticks` round a name with spaces or signs, and I(...) round arithmetic."
        cure += f" {_ONE_BAR}" * ("|" in text)
        raise ValueError(f"The formula {text!r} cannot be read: {cause} {cure}") from error


def _tree(text: str) -> PyTree:
    """With an alias for each factor, since formulaic takes a column named 1 for the intercept."""
    plain, quoted = with_aliases(text)
    tokens: list[Token] = []
    for token in _PARSER.get_tokens(plain):
        match [one.kind and one.kind.value for one in (*tokens[-2:], token)]:
            case ["name", "operator", "value"] if tokens[-1].token in ("**", "^"):
                # To formulaic, x**2 is x crossed with itself, which is only x.
                base, tokens = tokens[-2].token, tokens[:-2]
                base = spelt(_text(base)) if base.startswith("column") else f"({_text(base)})"
                power, inner = with_aliases(f"I({base} ** {token.token})")
                alias = _alias(without_aliases(ast.unparse(ast.parse(power)), inner), False)
            case [*_, "name" | "python" as kind]:
                name = quoted.get(token.token) or without_aliases(token.token, quoted)
                alias = _alias(name, kind == "name" or token.token in quoted or name.isidentifier())
            case _:
                tokens.append(token)
                continue
        tokens.append(token.copy_with_attrs(token=alias, kind=Token.Kind.NAME))
    return _PARSER.get_ast_from_tokens(tokens, context={})


def _alias(text: str, is_column: bool = True) -> str:
    return f"{'column' if is_column else 'python'}{text.encode().hex()}"


def _text(alias: str) -> str:
    return bytes.fromhex(alias[len("column") :]).decode()


def _terms(tree: PyTree, spare: Sequence[str]) -> PyTree:
    context = {"__formulaic_variables_available__": list(map(_alias, spare))}
    context["__formulaic_variables_used_lhs__"] = []
    return _PARSER.get_terms_from_ast(tree, context=context)


def _factors(term: PyTree) -> list[str]:
    aliases = [one.expr for one in term.factors if one.expr not in ("1", _alias(_ANY))]
    for alias in aliases:
        if alias.endswith("_hat"):  # as formulaic writes an endogenous term
            raise ValueError(
                "An interaction with an endogenous term goes inside the brackets, with an "
                "instrument of its own: [x + x:w ~ z + z:w]."
            )
        if not alias.startswith(("column", "python")):
            raise ValueError(f"A term has the number {alias} as a factor. Put it inside I(...).")
    return aliases


def _stages(terms: PyTree) -> Sequence[PyTree]:
    return getattr(terms, "deps", ())


def _unstaged(terms: PyTree) -> list[PyTree]:
    """With each endogenous term in place of the `x_hat` that formulaic writes for it."""
    return [term.origin or term for term in (terms.root if _stages(terms) else terms)]


def _nodes(tree: PyTree) -> list[PyTree]:
    found = [tree]
    for node in found:
        found += node.args if isinstance(node, ASTNode) else ()
    return found


def _symbols(tree: PyTree) -> set[str]:
    return {node.operator.symbol for node in _nodes(tree) if isinstance(node, ASTNode)}


def _check_operators(left: PyTree, right: PyTree) -> None:
    """Refuse what looks like arithmetic, but in formulaic's grammar does nothing."""
    if _symbols(left) - {"+"}:
        raise ValueError(_ONE_OUTCOME)
    for node in (one for one in _nodes(right) if isinstance(one, ASTNode) and len(one.args) == 2):
        symbol = node.operator.symbol
        if symbol in ("+", "|", "~") or "." in _symbols(node):
            continue
        first, second = (
            {t for t in _unstaged(side.to_terms(context={})) if t.degree} for side in node.args
        )
        if symbol == "-" and second and not first & second:
            name = ":".join(_text(alias) for alias in _factors(min(second)))
            raise ValueError(
                f"`- {name}` takes a term out of the formula, but there is none such before it. "
                f"To subtract, write I(... - {name})."
            )
        if symbol != "-" and len(first) == 1 and (symbol in ("**", "^") or first == second):
            name = ":".join(_text(alias) for alias in _factors(min(first)))
            raise ValueError(
                f"In a formula, {symbol} crosses terms, and `{name}` crossed with itself is only "
                f"`{name}`. For a power, write I({name}**2)."
            )


def _effect(term: Term, expressions: Mapping[str, Expression]) -> tuple[Term, list[str]]:
    """The columns of its levels, and those on which each has a slope."""
    ids, slopes = [], []
    for one in map(expressions.__getitem__, term):
        match None if one.is_column else one.tree.body:
            case ast.Subscript(unit, inside):
                nodes = unit, *(inside.elts if isinstance(inside, ast.Tuple) else [inside])
                names = [getattr(node, "id", "") for node in nodes]
            case _:
                names = [COLUMN + one.labelled_column if one.labelled_column else ""]
        if not all(name.startswith(COLUMN) for name in names):
            raise ValueError(
                "An absorbed effect is a column, a:b, or a[x] for slopes on a column x. Add "
                f"`{one.text}` as a column."
            )
        ids.append(names[0][1:])
        slopes += [name[1:] for name in names[1:]]
    return tuple(ids), slopes


def _check_endogenous(
    parsed: Parsed, term: Term, exogenous: Sequence[Term], excluded: Sequence[Term]
) -> None:
    """A term outside the brackets is its own instrument, so it cannot hold an endogenous one."""
    name, columns = ":".join(term), parsed.columns_of(term)
    if any(set(term) == set(other) for other in excluded):
        raise ValueError(f"`{name}` is endogenous, so it cannot be its own instrument.")
    for other in exogenous:
        if set(term) <= set(other) or (columns and columns <= parsed.columns_of(other)):
            raise ValueError(
                f"`{name}` is endogenous, but `{':'.join(other)}` stands outside the brackets, as "
                "if it were not. Put each such term only inside them, with an instrument of its "
                "own: [x + x:w ~ z + z:w]."
            )
