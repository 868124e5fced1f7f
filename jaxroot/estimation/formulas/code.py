"""The Python inside a formula: which names it uses, and a form of it that can be run."""

import ast
import functools
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas.transforms import FILLING, KNOWN, SMOOTH

COLUMN = "`"  # before a column's name in a syntax tree, where it sets it apart from a function's
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow", ast.USub: "neg"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_OPERATORS |= {ast.Eq: "eq", ast.NotEq: "ne"}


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
    plain, quoted = with_aliases(text)
    names = {unicodedata.normalize("NFKC", name): name for name in columns}
    names |= {name: name for name in columns} | quoted
    return _Naming(names).visit(ast.parse(plain.strip(), mode="eval"))


class _Naming(ast.NodeTransformer):
    """Makes one name of `np.log`, and marks the names of columns."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.columns = columns

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return ast.Name(COLUMN + name, ast.Load())
        function = node.func
        self.generic_visit(node)
        if isinstance(function, ast.Name):  # a column may share its name with a transform
            node.func = function
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        is_column = node.id in self.columns
        return ast.Name(COLUMN + self.columns[node.id], node.ctx) if is_column else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (dotted := ast.unparse(node)) in self.columns:  # as in R's Sepal.Length
            return ast.Name(COLUMN + self.columns[dotted], node.ctx)
        self.generic_visit(node)
        if isinstance(node.value, ast.Name) and not node.value.id.startswith(COLUMN):
            return ast.Name(dotted, node.ctx)
        return node


def free_names(tree: ast.AST) -> dict[str, bool]:
    """Each name that the code does not bind itself, and whether it is only ever called."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    called = [call.func for call in calls(tree)]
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


def _fills(call: ast.Call) -> bool:
    return called_name(call) in FILLING


@functools.lru_cache(maxsize=1024)
def compiled(text: str, columns: tuple[str, ...], is_exact: bool) -> CodeType:
    """Each call goes through "call". If `is_exact`, operators go through "operate" as well."""
    tree = tree_of(text, columns)
    # A transform's state is kept under the text of its call, so that is taken before any change.
    keys = {call: ast.unparse(call).replace(COLUMN, "") for call in calls(tree)}
    filled = {keys[one] for call in keys if _fills(call) for one in calls(call)}
    filled |= {keys[one] for one in branches(tree.body) if isinstance(one, ast.Call)}
    # The columns that each call needs a value in; or None if its own missing values are seen to.
    needs = {call: None if keys[call] in filled else (*columns_in(call, _fills),) for call in keys}
    widened = set(_smooth_columns(tree.body))

    def through(hook: str, *args: PyTree) -> ast.Call:
        given = [one if isinstance(one, ast.expr) else ast.Constant(one) for one in args]
        return ast.Call(ast.Name(f"{hook}()", ast.Load()), given, [])

    class Hooks(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            match self.generic_visit(node):
                case ast.Call(function, args, keywords):
                    # A user's `scale = 2` does not hide the transform, but their function does.
                    if isinstance(function, ast.Name) and function.id in KNOWN:
                        function = through("transform", function.id)
                    about = keys[node], called_name(node), needs[node]  # type: ignore
                    return ast.Call(through("call", function, *about), args, keywords)
                case ast.Name() as name if is_exact and node in widened:
                    return through("widen", name)
                case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                    is_exact and type(op) in _OPERATORS
                ):
                    return through("operate", _OPERATORS[type(op)], left, right)
                case ast.UnaryOp(ast.USub(), operand) if is_exact:
                    return through("operate", "neg", operand)
            return node

    Hooks().visit(tree)
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")


def _smooth_columns(node: ast.AST) -> Iterator[ast.AST]:
    """The columns whose values reach the result through no comparison or function of the user's."""
    match node:
        case ast.Name(name) if name.startswith(COLUMN):
            yield node
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow(), right):
            yield from (*_smooth_columns(left), *_smooth_columns(right))
        case ast.UnaryOp(ast.USub(), operand):
            yield from _smooth_columns(operand)
        case ast.Call(ast.Name(), [first, *_]) if called_name(node) in SMOOTH:
            yield from _smooth_columns(first)
