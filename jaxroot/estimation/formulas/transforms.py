"""What a formula may call without being given it, which is all that a saved one may."""

import ast
import builtins
from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxroot.core.arrays import Array, PyTree


class Labels(NamedTuple):
    """`C(...)`, with formulaic's arguments: values that are labels, even if they are numbers."""

    data: Array
    contrasts: PyTree = None
    levels: Iterable[object] | None = None
    spans_intercept: bool = True


def cbind(*columns: Array) -> np.ndarray:
    return np.column_stack(columns)


def Surv(*columns: Array) -> np.ndarray:
    if len(columns) not in (2, 3):
        raise ValueError("write Surv(time, event) or Surv(start, stop, event).")
    if any(np.asarray(column).dtype.kind not in "biuf" for column in columns):
        raise ValueError('times are numbers, and an event is 0 or 1, or like status == "dead".')
    return np.column_stack(columns)


_FORMULAIC = """bs cc cr cs center scale standardize poly lag hashed I log log2 log10 exp exp2
    Treatment Poly Sum Helmert Diff"""
_CONTRASTS = "treatment SAS sum helmert diff poly custom"
_NUMPY = """abs absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh array cbrt ceil clip
    cos cosh digitize e exp exp2 expm1 float32 float64 floor hypot inf int32 int64 isin log log10
    log1p log2 logical_and logical_not logical_or maximum mean median minimum nan pi power
    reciprocal round sign sin sinh sqrt square std tan tanh trunc where"""

KNOWN: dict[str, PyTree] = {
    "C": Labels,
    "cbind": cbind,
    "Surv": Surv,
    "sqrt": np.sqrt,
    **{name: TRANSFORMS[name] for name in _FORMULAIC.split()},
    **{f"contr.{name}": getattr(TRANSFORMS["contr"], name) for name in _CONTRASTS.split()},
    **{f"{np_}.{name}": getattr(np, name) for np_ in ("np", "numpy") for name in _NUMPY.split()},
    **{name: vars(builtins)[name] for name in ("abs", "bool", "float", "int", "round", "str")},
}

# Of a column. None reads a file, or calls a function that a string names, as `agg` does.
_ATTRIBUTES = """abs astype between clip isin round max mean median min std
    str lower upper strip startswith endswith len dt year quarter month day dayofweek hour"""
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.keyword, ast.Attribute),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
    *(ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Slice),
)


def first_unknown(tree: ast.AST, names: Container[str]) -> str | None:
    """The first part of an expression that is not arithmetic on known transforms and `names`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id not in KNOWN and node.id not in names:
            return node.id
        if isinstance(node, ast.Attribute) and node.attr not in _ATTRIBUTES.split():
            return f".{node.attr}"
        if isinstance(node, ast.keyword) and (node.arg or "_").startswith("_"):
            return ast.unparse(node)
        if not isinstance(node, _SYNTAX):
            return ast.unparse(node) or type(node).__name__
    return None
