"""The Python inside a formula, as a syntax tree: which names, columns and calls it has."""

import ast
import functools
import keyword
import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping

from jaxroot.core.arrays import PyTree

COLUMN = "`"  # before a column's name in a syntax tree, where it sets it apart from a function's
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")

# What a saved formula may use. None reads a file, or calls a function by name as `agg` does.
_ATTRIBUTES = """abs astype between clip fillna isin isna isnull notna notnull round max mean median
    min std str lower upper strip startswith endswith len cat codes
    dt year quarter month day dayofweek hour days total_seconds"""
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.keyword, ast.Attribute),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
    *(ast.List, ast.Tuple, ast.Dict, ast.Subscript, ast.Slice),
)


def with_aliases(text: str) -> tuple[str, dict[str, str]]:
    """The text with an identifier for each name in backticks, and the names that those replace."""
    aliases: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        return match[1] or aliases.setdefault(match[2], f"_quoted_{len(aliases)}_")

    return _QUOTED.sub(alias, text), {alias: name for name, alias in aliases.items()}


def without_aliases(text: str, quoted: Mapping[str, str]) -> str:
    return re.sub(r"_quoted_\d+_", lambda match: spelt(quoted.get(match[0], match[0])), text)


def spelt(name: str) -> str:
    """A column's name as it is written in code. Python would rewrite µ or º in an identifier."""
    is_plain = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    return name if is_plain and not keyword.iskeyword(name) else f"`{name}`"


def tree_of(text: str, columns: Iterable[str]) -> ast.Expression:
    """In which `np.log` is one name, and the names of columns are marked."""
    plain, quoted = with_aliases(text)
    names = {unicodedata.normalize("NFKC", name): name for name in columns}
    names |= {name: name for name in columns} | quoted

    def named(local: set[str], node: PyTree) -> PyTree:
        dotted = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else None
        if dotted and dotted.partition(".")[0] in local:
            return node
        if dotted in names:  # which may be like R's Sepal.Length
            return ast.Name(COLUMN + names[dotted], node.ctx)
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return ast.Name(COLUMN + name, ast.Load())
            case ast.Lambda():
                local = local | _bound_names(node)
        function = getattr(node, "func", None)
        match mapped(functools.partial(named, local), node):
            case ast.Call() if isinstance(function, ast.Name):  # a column may have its name
                node.func = function
            case ast.Attribute(ast.Name(root)) if not root.startswith(COLUMN):
                return ast.Name(str(dotted), node.ctx)
        return node

    tree = ast.parse(plain.strip(), mode="eval")
    return named(_bound_names(tree) - names.keys(), tree)


def mapped(function: Callable[[PyTree], PyTree], node: PyTree) -> PyTree:
    """The node, with `function` of each child in the child's place."""
    transformer = ast.NodeTransformer()
    transformer.visit = function  # type: ignore[method-assign, assignment]
    return transformer.generic_visit(node)


def _bound_names(tree: ast.AST) -> set[str]:
    stored = (x for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
    return {x.id for x in stored} | {x.arg for x in ast.walk(tree) if isinstance(x, ast.arg)}


def free_names(tree: ast.AST) -> dict[str, bool]:
    """Each name that the code does not bind itself, and whether it is only ever called."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    called, bound = [call.func for call in calls(tree)], _bound_names(tree)
    read = {node.id for node in names if node not in called}
    return {node.id: node.id not in read for node in names if node.id not in bound}


def calls(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def called_name(call: ast.Call) -> str:
    """The last part of it: "log" for `np.log(x)`, and "fillna" for `x.fillna(0)`."""
    return (getattr(call.func, "id", None) or getattr(call.func, "attr", "")).rpartition(".")[2]


def columns_in(tree: ast.AST, skip: Callable[[ast.Call], bool] = lambda call: False) -> set[str]:
    """The columns that it reads, other than inside the calls to `skip`."""
    if isinstance(tree, ast.Name):
        return {tree.id[1:]} if tree.id.startswith(COLUMN) else set()
    if isinstance(tree, ast.Call) and skip(tree):
        return set()
    return {name for child in ast.iter_child_nodes(tree) for name in columns_in(child, skip)}


def branches(body: ast.expr) -> list[ast.expr]:
    """Those of an `np.where` that is the whole expression. The one not taken may be missing."""
    is_choice = isinstance(body, ast.Call) and ast.unparse(body.func) in ("np.where", "numpy.where")
    return body.args[1:] if is_choice else []  # type: ignore[attr-defined]


def first_unknown(tree: ast.AST, names: Container[str]) -> str | None:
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
