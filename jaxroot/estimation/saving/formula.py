"""A formula as plain data, and back again without trusting it."""

import ast
import contextlib
from collections.abc import Container, Mapping
from dataclasses import replace

import scipy.sparse

from jaxroot.core.arrays import PyTree
from jaxroot.data.io.archive import Refusal
from jaxroot.estimation.formulas.code import COLUMN
from jaxroot.estimation.formulas.design import Coding, Design, Factor, TermBlock
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.outcome import Response
from jaxroot.estimation.formulas.transforms import KNOWN
from jaxroot.estimation.saving.packing import packed

_PLAIN = "text", "adds_intercept", "offset", "weights", "effects", "strata", "types"
_EXPRESSION = "text", "columns", "is_column", "state", "optional", "is_exact"

# Of a column. None reads a file, or calls a function that a string names, as `agg` does.
_ATTRIBUTES = """abs astype between clip fillna isin isna isnull notna notnull round max mean median
    min std str lower upper strip startswith endswith len cat codes
    dt year quarter month day dayofweek hour days total_seconds"""
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.keyword, ast.Attribute),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
    *(ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Slice),
)


def describe(formula: Formula) -> dict[str, PyTree]:
    outcome = formula.outcome
    return {name: getattr(formula, name) for name in _PLAIN} | {
        "outcome": [_describe_factor(factor) for factor in outcome.factors],
        "outcome_kind": outcome.kind,
        "trials": outcome.trials,
        "factors": [_describe_factor(factor) for factor in formula.factors.values()],
        "blocks": [
            {"term": block.term, "codings": list(map(_describe_coding, block.codings))}
            for block in formula.design.blocks
        ],
    }


def restore(saved: Mapping[str, PyTree], transforms: Mapping[str, PyTree]) -> Formula:
    outcomes = tuple(_factor(one, transforms) for one in saved["outcome"])
    blocks = (
        TermBlock(one["term"], tuple(map(_coding, one["codings"]))) for one in saved["blocks"]
    )
    return Formula(
        outcome=Response(outcomes, saved["outcome_kind"], saved["trials"]),
        factors={one["text"]: _factor(one, transforms) for one in saved["factors"]},
        design=Design(tuple(blocks)),
        **{name: saved[name] for name in _PLAIN if name in saved},
    )


def _describe_factor(factor: Factor) -> dict[str, PyTree]:
    expression, constants = factor.expression, {}
    for name, value in expression.outside.items():
        with contextlib.suppress(TypeError):  # a function, which `load` must be given again
            packed(value, {})
            constants[name] = value
    kept = {name: getattr(expression, name) for name in _EXPRESSION}
    kept |= {"constants": constants, "functions": sorted(expression.outside.keys() - constants)}
    return kept | {"levels": factor.levels, "by_row": expression.reads == "row"}


def _factor(saved: Mapping[str, PyTree], transforms: Mapping[str, PyTree]) -> Factor:
    text, constants = saved["text"], saved["constants"]
    # A file that does not say otherwise was fitted on columns that had been made floats.
    kept = {name: saved[name] for name in _EXPRESSION if name in saved}
    kept.setdefault("is_exact", False)
    expression = Expression(**kept, reads="row" if saved["by_row"] else "order")
    if not expression.is_column:
        expression = replace(expression, outside={**constants, **transforms})
        # A function of the user's that hid a built-in transform must not give way to it.
        hidden = [name for name in saved["functions"] if name not in transforms]
        names = {*KNOWN, *expression.outside, *(COLUMN + name for name in expression.columns)}
        if unknown := _first_unknown(expression.tree, names) or next(iter(hidden), None):
            raise Refusal(
                f"The saved formula's `{text}` uses `{unknown}`, which is not a known transform, "
                "and `load` runs no code from a file. Give a function of yours as "
                "`transforms={name: function}`; otherwise, fit again with that term as a column."
            )
    return Factor(expression, saved["levels"])


def _first_unknown(tree: ast.AST, names: Container[str]) -> str | None:
    """The first part of an expression that is not arithmetic on `names`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id not in names:
            return node.id
        if isinstance(node, ast.Attribute) and node.attr not in _ATTRIBUTES.split():
            return f".{node.attr}"
        if isinstance(node, ast.keyword) and (node.arg or "_").startswith("_"):
            return ast.unparse(node)
        if not isinstance(node, _SYNTAX):
            return ast.unparse(node) or type(node).__name__
    return None


def _describe_coding(coding: Coding) -> dict[str, PyTree]:
    matrix = coding.matrix.tocoo()
    entries = {"values": matrix.data, "rows": matrix.row, "columns": matrix.col}
    return {"factor": coding.factor, "labels": coding.labels, "shape": matrix.shape} | entries


def _coding(saved: Mapping[str, PyTree]) -> Coding:
    entries = saved["values"], (saved["rows"], saved["columns"])
    return Coding(saved["factor"], saved["labels"], scipy.sparse.csr_array(entries, saved["shape"]))
