"""One factor of a formula, such as `age` or `bs(np.log(income), df=4)`, and its values."""

import ast
import builtins
import copy
import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import pandas as pd
from formulaic.utils.stateful_transforms import stateful_eval, stateful_transform

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas import code, transforms
from jaxroot.estimation.formulas.code import COLUMN
from jaxroot.estimation.formulas.columns import (
    Values,
    any_in_row,
    as_values,
    refuse_numbers_as_text,
)
from jaxroot.estimation.formulas.frame import Frame, no_column
from jaxroot.estimation.formulas.transforms import FILLING, KNOWN, SHIFTING, SMOOTH, is_stateful

_PLAIN = np.float64, np.float32, np.int64
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow", ast.USub: "neg"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_OPERATORS |= {ast.Eq: "eq", ast.NotEq: "ne"}
_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub
_SCOPES = ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp
_LOGIC = "Write conditions as (a > 0) & ~(b < 1) | c.isin([...]), and max as np.maximum."
_CURES = {
    "strata": "Give strata as `strata=`, with the name of their column.",
    "cluster": "Give clusters as `clusters=`, with the name of their column.",
    "offset": "Give an offset as `offset=`, with the name of its column.",
    "factor": "Write C(...) for a factor.",
    "c": "Write a list as [...].",
}


@dataclass(eq=False)
class Expression:
    """The fit fills in `state`, which transforms such as `center` learn, and settles `reads`.

    Attributes:
        outside: The user's functions and values.
        optional: The columns in which a missing value need not drop the row, as with `fillna`.
        reads: Only its own "row"; all the "rows", as `x.mean()` does; or their "order" too.
        is_exact: Whether columns keep their types. Otherwise every number is a float64.
    """

    text: str
    columns: tuple[str, ...]
    is_column: bool
    outside: Mapping[str, PyTree] = field(default_factory=dict)
    state: dict[str, dict[str, PyTree]] = field(default_factory=dict)
    optional: tuple[str, ...] = ()
    reads: Literal["row", "rows", "order"] = "row"
    is_exact: bool = True

    @classmethod
    def of(
        cls, text: str, is_column: bool, available: Sequence[str], scope: Mapping[str, PyTree]
    ) -> Self:
        """Names are those of columns, or else of variables in the caller's `scope`."""
        if is_column:
            if text not in available:
                raise no_column(text, available)
            return cls(text, (text,), True)
        columns, outside, tree = [], {}, code.tree_of(text, available)
        for node in ast.walk(tree):
            match node:
                case ast.BinOp(op=ast.BitXor(), right=ast.Constant() | ast.UnaryOp()):
                    raise ValueError(
                        f"In `{text}`, ^ is Python's exclusive or. For a power, use **."
                    )
                case ast.Compare(_, _, [ast.BinOp(ast.Constant(), ast.BitAnd() | ast.BitOr()), *_]):
                    raise ValueError(f"In `{text}`, & and | go before comparisons. {_LOGIC}")
        for name, is_called in code.free_names(tree).items():
            if name.startswith(COLUMN):
                columns.append(cls.of(name[1:], True, available, scope).text)
            elif (value := _look_up(name, is_called, scope, available)) is not KNOWN.get(name, ...):
                outside[name] = value if callable(value) else copy.deepcopy(value)
        if not columns:
            raise ValueError(f"`{text}` uses no column of the data. Add its values as a column.")
        self = cls(text, tuple(columns), False, outside)
        self.optional = tuple(sorted(self._optional(tree.body)))
        self.reads = "order" if any(map(self._shifts, code.calls(tree))) else "row"
        return self

    @property
    def tree(self) -> ast.Expression:
        return code.tree_of(self.text, self.columns)

    @property
    def functions(self) -> list[PyTree]:
        return [] if self.is_column else list(map(self.function, code.free_names(self.tree)))

    @property
    def learns(self) -> bool:
        return self.reads == "rows" or any(map(is_stateful, self.functions))

    @property
    def is_elementwise(self) -> bool:
        """Whether its text alone shows that no row reads another."""
        tree = self.tree
        plain = ast.Name, ast.Constant, ast.Load, ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp
        is_plain = all(isinstance(node, plain + _ARITHMETIC) for node in ast.walk(tree.body))
        called = set(map(code.called_name, code.calls(tree)))
        return is_plain and not self.outside and called <= SMOOTH | {"C"}

    @property
    def own_row_columns(self) -> set[str]:
        return {self.text} if self.is_column else code.columns_in(self.tree, self._shifts)

    @property
    def labelled_column(self) -> str | None:
        """The column, if the expression is no more than that, or that inside C()."""
        if self.is_column:
            return self.text
        match self.tree.body:
            case ast.Call(ast.Name("C"), [ast.Name(name), *_]) | ast.Name(name):
                return name[1:]
        return None

    def is_plain_in(self, frame: Frame) -> bool:
        """Whether it is a column of numbers that can be read where it lies."""
        return self.is_column and frame.columns[self.text].dtype in _PLAIN

    def values(self, frame: Frame) -> Values:
        if self.text in frame.computed:
            return frame.computed[self.text]
        if self.is_plain_in(frame):
            return Values(frame.columns[self.text].to_numpy()[frame.rows])
        run = _Evaluation(self, frame)
        result = frame[self.text] if self.is_column else run.result()
        values = as_values(result, self.text)
        if len(values.data) != len(frame):
            raise ValueError(f"`{self.text}` must give one value for each row of the data.")
        is_marked = hasattr(result, "__formulaic_metadata__")  # as by C()
        if values.is_categorical and not is_marked and (self.is_column or not values.ordered):
            run.check_text()
        if run.undefined:
            values = values._replace(undefined=np.any(run.undefined, axis=0))
        if values.is_categorical or not self.is_column:
            frame.computed[self.text] = values
        return values

    def first_unsafe(self) -> str | None:
        """The first part, if any, that is not arithmetic on its columns, values and transforms."""
        names = {*KNOWN, *self.outside, *(COLUMN + name for name in self.columns)}
        return None if self.is_column else code.first_unknown(self.tree, names)

    def function(self, name: str) -> PyTree:
        """A user's `scale = 2` does not hide the transform, but their function does."""
        return found if callable(found := self.outside.get(name)) else KNOWN.get(name)

    def _shifts(self, call: ast.Call) -> bool:
        if isinstance(call.func, ast.Name):
            return self.function(call.func.id) is KNOWN["lag"]
        return code.called_name(call) in SHIFTING

    def _optional(self, body: ast.expr) -> set[str]:
        def fills(call: ast.Call) -> bool:
            function = self.outside.get(getattr(call.func, "id", ""))
            names = function.__code__.co_names if inspect.isfunction(function) else ()
            return not FILLING.isdisjoint([code.called_name(call), *names])

        chosen = [one for one in code.branches(body) if isinstance(one, ast.Name)]
        parts = (
            [one for one in ast.iter_child_nodes(body) if one not in chosen] if chosen else [body]
        )
        needed = {name for part in parts for name in code.columns_in(part, self._shifts)}
        filled = (code.columns_in(call) for call in code.calls(body) if fills(call))
        return set(self.columns) - needed.difference(*filled)


class _Evaluation:
    """formulaic runs an expression, once `_rewritten` has given each value in it an alias.

    By their own names, it could not tell a column `C` from the transform, nor read one named
    `class`; and of two like calls of `center`, only one would keep what it learnt.
    """

    def __init__(self, expression: Expression, frame: Frame) -> None:
        self.expression, self.frame = expression, frame
        self.undefined: list[np.ndarray] = []  # the rows for which a shift found no value
        self._aliased: dict[str, PyTree] = {}
        self._columns: dict[tuple[str, bool], ast.Name] = {}
        self._state: dict[str, PyTree] = {}

    def result(self) -> PyTree:
        tree = self.expression.tree
        self._free, self._branches = code.free_names(tree), code.branches(tree.body)
        source = ast.unparse(self._rewritten(tree.body, is_smooth=True))
        try:
            with np.errstate(all="ignore"):
                return stateful_eval(source, self._aliased, None, self._state, None)
        except Exception as error:
            self.check_text()
            cause = f"a column is not one truth value. {_LOGIC}" if "truth" in str(error) else error
            raise ValueError(f"`{self.expression.text}` could not be computed: {cause}") from error
        finally:
            self._aliased.clear()  # a cycle through `_call` would keep the columns' copies alive

    def check_text(self) -> None:
        for name in self.expression.columns:
            refuse_numbers_as_text(name, self.frame[name])

    def _alias(self, value: PyTree) -> ast.Name:
        self._aliased[name := f"_{len(self._aliased)}_"] = value
        return ast.Name(name)

    def _rewritten(self, node: PyTree, is_smooth: bool = False, is_filled: bool = False) -> PyTree:
        """`is_smooth` if the value reaches the result through no threshold or unknown function.

        `is_filled` if a call round it sees to its missing values.
        """
        inner = functools.partial(self._rewritten, is_filled=is_filled)
        match node:
            case ast.Name(name) if name.startswith(COLUMN):
                if (key := (name[1:], is_smooth)) not in self._columns:
                    self._columns[key] = self._alias(self._column(*key))
                return self._columns[key]
            case ast.Name(name) if name in self._free:
                return self._alias(self.expression.outside.get(name, KNOWN.get(name)))
            case ast.Constant(str() | bytes() as text):  # formulaic can misread quotes in it
                return self._alias(text)
            case ast.JoinedStr(parts):
                parts = [x if isinstance(x, ast.Constant) else inner(x) for x in parts]
                return ast.JoinedStr(parts)
            case ast.Call():
                return self._rewritten_call(node, is_smooth, is_filled or _fills(node))
            case _ if isinstance(node, _SCOPES):
                # formulaic gives the aliases as locals, which an inner scope cannot see.
                inside, names = ast.unparse(code.mapped(inner, node)), ", ".join(self._aliased)
                return ast.Name(f"(lambda {names}: {inside})({names})")
        is_smooth = is_smooth and isinstance(getattr(node, "op", None), _ARITHMETIC)
        match code.mapped(functools.partial(inner, is_smooth=is_smooth), node):
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                operands = [left, right]
            case ast.UnaryOp(op, operand):
                operands = [operand]
            case _:
                return node
        if not (self.expression.is_exact and type(op) in _OPERATORS):
            return node
        operate = functools.partial(transforms.operate, getattr(operator, _OPERATORS[type(op)]))
        return ast.Call(self._alias(operate), operands, [])

    def _rewritten_call(self, node: ast.Call, is_smooth: bool, is_filled: bool) -> ast.Call:
        text, name = ast.unparse(node).replace(COLUMN, ""), code.called_name(node)
        needs = None if is_filled or node in self._branches else code.columns_in(node, _fills)
        is_named = isinstance(node.func, ast.Name) and node.func.id in self._free
        function = self.expression.function(ast.unparse(node.func)) if is_named else None
        is_smooth = is_smooth and is_named and name in SMOOTH
        inner = functools.partial(self._rewritten, is_filled=is_filled)
        args = [inner(one, is_smooth and place == 0) for place, one in enumerate(node.args)]
        options = list(map(inner, node.keywords))
        if not is_stateful(function):
            called = inner(node.func) if function is None else self._alias(function)
            run = self._alias(functools.partial(self._call, name, needs))
            return ast.Call(run, [called, *args], options)
        weighted = functools.partial(transforms.apply_stateful, function, self.frame, text)
        call = ast.Call(self._alias(stateful_transform(weighted)), args, options)
        self._state[ast.unparse(call)] = self.expression.state.setdefault(text, {})
        return call

    def _call(
        self, name: str, needs: PyTree, function: PyTree, /, *args: PyTree, **options: PyTree
    ) -> PyTree:
        """`needs` are the columns that it needs a value in; None if its own gaps are seen to."""
        frame = self.frame
        if is_lag := function is KNOWN["lag"]:
            gaps = np.any([frame[column].isna() for column in needs or ()], axis=0)
            result = transforms.lag(frame, gaps, *args, **options)
        else:
            result = transforms.without_overflow(function, *args, **options)
        if (is_lag or name in (*SHIFTING, "diff")) and transforms.is_column(result, frame):
            self.undefined += [] if needs is None else [any_in_row(pd.isna(result))]
        given = getattr(function, "__self__", None), *args
        is_statistic = np.isscalar(result) and any(isinstance(x, pd.Series) for x in given)
        if is_statistic and self.expression.reads == "row" and frame.counts is not None:
            self.expression.reads = "rows"
        return result

    def _column(self, name: str, is_smooth: bool) -> pd.Series:
        """A copy, which the expression may write to."""
        column, text, is_exact = self.frame[name], self.expression.text, self.expression.is_exact
        kind = column.dtype.kind if isinstance(column.dtype, np.dtype) else "O"
        is_label = kind in "iu" and text.startswith(("C(", "hashed("))
        if kind in "iuf" and not (is_exact or is_label):
            column = column.astype(float)
        elif kind in "iu" and column.to_numpy().max(initial=0) < 2**63:
            column = column.astype(np.int64)  # NumPy takes the log of a short integer in float16
        return (transforms.widened(column) if is_smooth and is_exact else column).copy()


def _look_up(
    name: str, is_called: bool, scope: Mapping[str, PyTree], available: Sequence[str]
) -> PyTree:
    if name in KNOWN and (name not in scope or (is_called and not callable(scope[name]))):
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


def _fills(call: ast.Call) -> bool:
    return code.called_name(call) in FILLING
