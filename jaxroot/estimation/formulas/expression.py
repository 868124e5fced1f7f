"""One factor of a formula, such as `age` or `bs(np.log(income), df=4)`, and its values."""

import ast
import builtins
import copy
import functools
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas.frame import (
    Frame,
    Values,
    as_series,
    no_column,
    refuse_numbers_as_text,
)
from jaxroot.estimation.formulas.transforms import KNOWN, Labels

_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_COLUMN = "`"  # before a column's name in a syntax tree, where it sets it apart from a function's
_CURES = {
    "strata": "Give strata as `strata=`, with the name of their column.",
    "cluster": "Give clusters as `clusters=`, with the name of their column.",
    "offset": "Give an offset as `offset=`, with the name of its column.",
    "factor": "Write C(...) for a factor.",
    "c": "Write a list as [...].",
}


@dataclass(frozen=True, eq=False)
class Expression:
    """`state` is what transforms such as `center` learn from the first rows that they see."""

    text: str
    columns: tuple[str, ...]
    is_column: bool
    outside: Mapping[str, PyTree] = field(default_factory=dict)  # the user's functions and values
    state: dict[str, dict[str, PyTree]] = field(default_factory=dict)

    @classmethod
    def of_column(cls, name: str, available: Sequence[str]) -> Self:
        if name not in available:
            raise no_column(name, available)
        return cls(name, (name,), True)

    @classmethod
    def of_code(cls, text: str, available: Sequence[str], scope: Mapping[str, PyTree]) -> Self:
        """Names are those of columns, or else of variables in the caller's `scope`."""
        columns, outside, tree = [], {}, _parse(text, available)
        for node in ast.walk(tree):
            match node:
                case ast.BinOp(op=ast.BitXor(), right=ast.Constant() | ast.UnaryOp()):
                    raise ValueError(
                        f"In `{text}`, ^ is Python's exclusive or. For a power, use **."
                    )
        for name in _free_names(tree):
            if name.startswith(_COLUMN):
                columns.append(cls.of_column(name[1:], available).text)
            elif (value := _look_up(name, scope, available)) is not KNOWN.get(name, KNOWN):
                outside[name] = value if callable(value) else copy.deepcopy(value)
        if not columns:
            raise ValueError(f"`{text}` uses no column of the data. Add its values as a column.")
        return cls(text, tuple(columns), False, outside)

    @property
    def tree(self) -> ast.Expression:
        return _parse(self.text, self.columns)

    @property
    def names(self) -> list[str]:
        """Those that `tree` may use, beside the known transforms."""
        return [*(_COLUMN + name for name in self.columns), *self.outside]

    @property
    def learns(self) -> bool:
        names = () if self.is_column else _free_names(self.tree)
        return any(_is_stateful(self.outside.get(name, KNOWN.get(name))) for name in names)

    @property
    def labelled_column(self) -> str | None:
        """The column, if the expression is no more than that, or that inside C()."""
        if self.is_column:
            return self.text
        match self.tree.body:
            case ast.Call(ast.Name("C"), [ast.Name(name), *_]) | ast.Name(name):
                return name[1:]
        return None

    def values(self, frame: Frame) -> Values:
        if self.text in frame.computed:
            return frame.computed[self.text]
        result = frame[self.text] if self.is_column else self._run(frame)
        values = _as_values(result, self.text)
        if len(values.data) != len(frame):
            raise ValueError(f"`{self.text}` must give one value for each row of the data.")
        if values.is_categorical and not isinstance(result, Labels) and not values.ordered:
            self._check_text(frame)
        if values.is_categorical or not self.is_column:
            frame.computed[self.text] = values
        return values

    def _check_text(self, frame: Frame) -> None:
        for name in self.columns:
            refuse_numbers_as_text(name, frame[name])

    def _run(self, frame: Frame) -> PyTree:
        def with_state(function: Callable[..., PyTree], key: str) -> Callable[..., PyTree]:
            if not _is_stateful(function):
                return function
            return functools.partial(function, _state=self.state.setdefault(key, {}))

        tree = self.tree
        calls = [(call, ast.unparse(call)) for call in ast.walk(tree) if isinstance(call, ast.Call)]
        for call, key in calls:
            given = [call.func, ast.Constant(key.replace(_COLUMN, ""))]
            call.func = ast.Call(ast.Name("with state", ast.Load()), given, [])
        makes_labels = self.text.startswith(("C(", "hashed("))
        columns = {_COLUMN + name: _widened(frame[name], makes_labels) for name in self.columns}
        names = {**KNOWN, **self.outside, **columns, "with state": with_state, "__builtins__": {}}
        try:
            with np.errstate(all="ignore"):
                return eval(compile(ast.fix_missing_locations(tree), "<formula>", "eval"), names)
        except Exception as error:
            self._check_text(frame)
            raise ValueError(f"`{self.text}` could not be computed: {error}") from error


class _Naming(ast.NodeTransformer):
    """Makes one name of `np.log`, and marks the names of columns."""

    def __init__(self, columns: Container[str], quoted: Mapping[str, str]) -> None:
        self.columns, self.quoted = columns, quoted

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return ast.Name(_COLUMN + name, ast.Load())
        function = node.func
        self.generic_visit(node)
        if isinstance(function, ast.Name):  # a column may share its name with a transform
            node.func = function
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.quoted or node.id in self.columns:
            return ast.Name(_COLUMN + self.quoted.get(node.id, node.id), node.ctx)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (dotted := ast.unparse(node)) in self.columns:  # as in R's Sepal.Length
            return ast.Name(_COLUMN + dotted, node.ctx)
        self.generic_visit(node)
        if isinstance(node.value, ast.Name) and not node.value.id.startswith(_COLUMN):
            return ast.Name(dotted, node.ctx)
        return node


def _parse(text: str, columns: Container[str]) -> ast.Expression:
    quoted: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        quoted[name := f"_quoted_{len(quoted)}_"] = match[2]
        return name

    tree = ast.parse(_QUOTED.sub(alias, text).strip(), mode="eval")
    return _Naming(columns, quoted).visit(tree)


def _free_names(tree: ast.AST) -> list[str]:
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return list(dict.fromkeys(node.id for node in names if node.id not in bound))


def _look_up(name: str, scope: Mapping[str, PyTree], available: Sequence[str]) -> PyTree:
    # A user's `scale = 2` does not hide the transform, but their function of that name does.
    if name in KNOWN and not callable(scope.get(name)):
        return KNOWN[name]
    root, *path = name.split(".")
    for holder in scope, {"np": np, "pd": pd}, vars(builtins):
        if root in holder:
            try:
                return functools.reduce(getattr, path, holder[root])
            except AttributeError as error:
                raise ValueError(f"The formula uses `{name}`, but {error}.") from error
    if name in _CURES:
        raise ValueError(f"The formula cannot use {name}(...). {_CURES[name]}")
    raise ValueError(
        f"`{name}` is neither a transform nor a variable. {no_column(name, available)}"
    )


def _widened(column: pd.Series, makes_labels: bool) -> pd.Series:
    """Powers of integers wrap round, so they stay whole only where they will name levels."""
    if column.dtype.kind not in "iuf" or (makes_labels and column.dtype.itemsize == 8):
        return column
    return column.astype(np.int64 if makes_labels and column.dtype.kind != "f" else np.float64)


def _is_stateful(function: object) -> bool:
    return getattr(function, "__is_stateful_transform__", False)


def _as_values(result: PyTree, text: str) -> Values:
    described = getattr(result, "__formulaic_metadata__", None)
    spans = bool(described and described.spans_intercept)
    result = result.__wrapped__ if described else result
    if described and described.kind.value == "categorical":
        result = Labels(result, spans_intercept=spans)
    if isinstance(result, Labels):
        return _labels(result, text)
    if isinstance(result, Mapping | pd.DataFrame):
        matrix = np.array([result[key] for key in result], float).T
        return Values(matrix, tuple(map(str, result)), spans)
    if np.ndim(result) == 2:
        fields = (described and described.column_names) or range(np.shape(result)[1])
        return Values(np.asarray(result, float), tuple(map(str, fields)), spans)
    column = as_series(result, f"`{text}`")
    if column.dtype.kind in "mMc":
        raise TypeError(
            f"`{text}` holds {column.dtype} values. Make numbers of them, such as days since some "
            f"date, or write C({text}) to give each a coefficient."
        )
    if column.dtype.kind not in "biuf":
        return _labels(Labels(column), text)
    return Values(column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy())


def _labels(given: Labels, text: str) -> Values:
    column = as_series(given.data, f"`{text}`")
    ordered = given.levels is not None or isinstance(column.dtype, pd.CategoricalDtype)
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, found = column.array.codes, column.array.categories
    else:
        codes, found = pd.factorize(column)
    labels = pd.Categorical.from_codes(codes, pd.Index(list(map(as_level, found)), object))
    if given.levels is not None:
        levels = list(map(as_level, given.levels))
        if others := [level for level in labels.dropna().unique() if level not in levels]:
            raise ValueError(f"`{text}` meets {others[0]!r}, which is not among its `levels`.")
        labels = labels.set_categories(pd.Index(levels, object))
    return Values(labels, None, given.spans_intercept, given.contrasts, ordered)


def as_level(value: PyTree) -> str | float:
    """A label that can be saved: dates and intervals go by their text."""
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    return value if isinstance(value, str | int | float) else str(value)
