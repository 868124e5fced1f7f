"""The Python inside a formula: which names it uses, and a form of it that can be run."""

import ast
import functools
import keyword
import operator
import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas.transforms import FILLING, SMOOTH

COLUMN = "`"  # before a column's name in a syntax tree, where it sets it apart from a function's
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow", ast.USub: "neg"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_OPERATORS |= {ast.Eq: "eq", ast.NotEq: "ne"}
_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub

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
        match _mapped(functools.partial(named, local), node):
            case ast.Call() if isinstance(function, ast.Name):  # a column may have its name
                node.func = function
            case ast.Attribute(ast.Name(root)) if not root.startswith(COLUMN):
                return ast.Name(str(dotted), node.ctx)
        return node

    tree = ast.parse(plain.strip(), mode="eval")
    return named(_bound_names(tree) - names.keys(), tree)


def _mapped(function: Callable[[PyTree], ast.AST], node: ast.AST) -> ast.AST:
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


def is_elementwise(tree: ast.Expression) -> bool:
    """Whether the text alone shows that no row reads another."""
    plain = ast.Name, ast.Constant, ast.Load, ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp
    is_plain = all(isinstance(node, plain + _ARITHMETIC) for node in ast.walk(tree.body))
    return is_plain and set(map(called_name, calls(tree))) <= SMOOTH | {"C"}


def _fills(call: ast.Call) -> bool:
    return called_name(call) in FILLING


@functools.lru_cache(maxsize=1024)
class Program:
    """An expression as `code` in which each value and each call has an alias.

    So a column `C` is told from the transform, and one may be named `class`. `aliases` says what
    each stands for: a kind, and the particulars that `Expression` needs.
    """

    def __init__(
        self, text: str, columns: tuple[str, ...], stateful: frozenset[str], is_exact: bool
    ) -> None:
        tree = tree_of(text, columns)
        self._stateful, self._is_exact = stateful, is_exact
        self._free, self._branches = free_names(tree), branches(tree.body)
        self.aliases: dict[str, tuple[PyTree, ...]] = {}
        tree.body = self._rewritten(tree.body, is_smooth=is_exact)
        self.code = compile(ast.fix_missing_locations(tree), "<formula>", "eval")

    def _alias(self, *meaning: PyTree) -> ast.Name:
        like = (k for k, one in self.aliases.items() if one == meaning and one[0] == "column")
        self.aliases[name := next(like, f"_{len(self.aliases)}_")] = meaning
        return ast.Name(name, ast.Load())

    def _rewritten(self, node: PyTree, is_smooth: bool = False, is_filled: bool = False) -> PyTree:
        """`is_smooth` if the value reaches the result through no threshold or unknown function.

        `is_filled` if a call round it sees to its missing values.
        """
        match node:
            case ast.Name(name) if name.startswith(COLUMN):
                return ast.Name(self._alias("column", name[1:], is_smooth).id, node.ctx)
            case ast.Name(name) if name in self._free:
                return self._alias("variable", name)
            case ast.Call():
                return self._rewritten_call(node, is_smooth, is_filled or _fills(node))
        is_smooth = is_smooth and isinstance(getattr(node, "op", None), _ARITHMETIC)
        match _mapped(lambda child: self._rewritten(child, is_smooth, is_filled), node):
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                operands = [left, right]
            case ast.UnaryOp(op, operand):
                operands = [operand]
            case _:
                return node
        if not (self._is_exact and type(op) in _OPERATORS):
            return node
        function = getattr(operator, _OPERATORS[type(op)])
        return ast.Call(self._alias("operator", function), operands, [])

    def _rewritten_call(self, node: ast.Call, is_smooth: bool, is_filled: bool) -> ast.Call:
        text, name = ast.unparse(node).replace(COLUMN, ""), called_name(node)
        needs = None if is_filled or node in self._branches else columns_in(node, _fills)
        is_named = (function := ast.unparse(node.func)) in self._free
        is_smooth = is_smooth and is_named and name in SMOOTH
        inner = functools.partial(self._rewritten, is_filled=is_filled)
        args = [inner(one, is_smooth and place == 0) for place, one in enumerate(node.args)]
        options = list(map(inner, node.keywords))
        if function in self._stateful:
            return ast.Call(self._alias("stateful", function, text), args, options)
        called = self._alias("function", function) if is_named else inner(node.func)
        return ast.Call(self._alias("call", name, needs), [called, *args], options)
