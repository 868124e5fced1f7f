"""A formula as plain data, and back again without trusting it."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import scipy.sparse

from jaxroot.core.arrays import PyTree
from jaxroot.data.io.archive import Refusal
from jaxroot.estimation.formulas.design import Block, Design
from jaxroot.estimation.formulas.expression import Expression
from jaxroot.estimation.formulas.factor import Coding, Factor
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.outcome import Outcome
from jaxroot.estimation.formulas.transforms import first_unknown
from jaxroot.estimation.saving.packing import packed

_PLAIN = "text", "adds_intercept", "offset", "weights", "effects", "strata"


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
    blocks = (Block(one["term"], tuple(map(_coding, one["codings"]))) for one in saved["blocks"])
    return Formula(
        outcome=Outcome(outcomes, saved["outcome_kind"], saved["trials"]),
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
    kept = {name: getattr(expression, name) for name in ("text", "columns", "is_column", "state")}
    kept |= {"constants": constants, "functions": sorted(expression.outside.keys() - constants)}
    return kept | {"levels": factor.levels, "by_row": factor.by_row}


def _factor(saved: Mapping[str, PyTree], transforms: Mapping[str, PyTree]) -> Factor:
    text, constants = saved["text"], saved["constants"]
    expression = Expression(text, saved["columns"], saved["is_column"], constants, saved["state"])
    if not expression.is_column:
        expression = replace(expression, outside={**constants, **transforms})
        # A function of the user's that hid a built-in transform must not give way to it.
        hidden = [name for name in saved["functions"] if name not in transforms]
        if unknown := first_unknown(expression.tree, expression.names) or next(iter(hidden), None):
            raise Refusal(
                f"The saved formula's `{text}` uses `{unknown}`, which is not a known transform, "
                "and `load` runs no code from a file. Give a function of yours as "
                "`transforms={name: function}`; otherwise, fit again with that term as a column."
            )
    return Factor(expression, saved["levels"], saved["by_row"])


def _describe_coding(coding: Coding) -> dict[str, PyTree]:
    matrix = coding.matrix.tocoo()
    entries = {"values": matrix.data, "rows": matrix.row, "columns": matrix.col}
    return {"factor": coding.factor, "labels": coding.labels, "shape": matrix.shape} | entries


def _coding(saved: Mapping[str, PyTree]) -> Coding:
    entries = saved["values"], (saved["rows"], saved["columns"])
    return Coding(saved["factor"], saved["labels"], scipy.sparse.csr_array(entries, saved["shape"]))
