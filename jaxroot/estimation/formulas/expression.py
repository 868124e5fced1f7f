"""One factor of a formula, such as `age` or `bs(np.log(income), df=4)`, and its values."""

import ast
import builtins
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Literal, Self

import numpy as np
import pandas as pd
from formulaic.utils.stateful_transforms import stateful_transform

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
from jaxroot.estimation.formulas.transforms import FILLING, KNOWN, SHIFTING, is_stateful

_PLAIN = np.float64, np.float32, np.int64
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
        return [] if self.is_column else list(map(self._function, code.free_names(self.tree)))

    @property
    def learns(self) -> bool:
        return self.reads == "rows" or any(map(is_stateful, self.functions))

    @property
    def is_elementwise(self) -> bool:
        return not self.outside and code.is_elementwise(self.tree)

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
        undefined: list[np.ndarray] = []
        result = frame[self.text] if self.is_column else self._run(frame, undefined)
        values = as_values(result, self.text)
        if len(values.data) != len(frame):
            raise ValueError(f"`{self.text}` must give one value for each row of the data.")
        is_marked = hasattr(result, "__formulaic_metadata__")  # as by C()
        if values.is_categorical and not is_marked and (self.is_column or not values.ordered):
            self._check_text(frame)
        if undefined:
            values = values._replace(undefined=np.any(undefined, axis=0))
        if values.is_categorical or not self.is_column:
            frame.computed[self.text] = values
        return values

    def first_unsafe(self) -> str | None:
        """The first part, if any, that is not arithmetic on its columns, values and transforms."""
        names = {*KNOWN, *self.outside, *(COLUMN + name for name in self.columns)}
        return None if self.is_column else code.first_unknown(self.tree, names)

    def _function(self, name: str) -> PyTree:
        """A user's `scale = 2` does not hide the transform, but their function does."""
        return found if callable(found := self.outside.get(name)) else KNOWN.get(name)

    def _shifts(self, call: ast.Call) -> bool:
        if isinstance(call.func, ast.Name):
            return bool(transforms.shift_name(self._function(call.func.id)))
        return code.called_name(call) in SHIFTING

    def _optional(self, body: ast.expr) -> set[str]:
        def fills(call: ast.Call) -> bool:
            function = self.outside.get(getattr(call.func, "id", ""))
            names = function.__code__.co_names if inspect.isfunction(function) else ()
            return not FILLING.isdisjoint([code.called_name(call), *names])

        chosen = [one for one in code.branches(body) if isinstance(one, ast.Name)]
        parts = [x for x in ast.iter_child_nodes(body) if x not in chosen] if chosen else [body]
        needed = {name for part in parts for name in code.columns_in(part, self._shifts)}
        filled = (code.columns_in(call) for call in code.calls(body) if fills(call))
        return set(self.columns) - needed.difference(*filled)

    def _check_text(self, frame: Frame) -> None:
        for name in self.columns:
            refuse_numbers_as_text(name, frame[name])

    def _run(self, frame: Frame, undefined: list[np.ndarray]) -> PyTree:
        """`undefined` gains the rows for which a shift found no value."""

        def call(
            name: str, needs: PyTree, function: PyTree, /, *args: PyTree, **options: PyTree
        ) -> PyTree:
            """It `needs` a value in some columns; or None, if its own gaps are seen to."""
            if shift := transforms.shift_name(function):
                gaps = np.any([frame[column].isna() for column in needs or ()], axis=0)
                result = transforms.shifted(shift, frame, gaps, *args, **options)
            else:
                result = transforms.without_overflow(function, *args, **options)
            if (shift or name in (*SHIFTING, "diff")) and transforms.is_column(result, frame):
                undefined.extend([] if needs is None else [any_in_row(pd.isna(result))])
            given = getattr(function, "__self__", None), *args
            is_statistic = np.isscalar(result) and any(isinstance(x, pd.Series) for x in given)
            if is_statistic and self.reads == "row" and frame.counts is not None:
                self.reads = "rows"
            return result

        def stateful(name: str, text: str) -> PyTree:
            weighted = partial(transforms.apply_stateful, self._function(name), frame, text)
            return partial(stateful_transform(weighted), _state=self.state.setdefault(text, {}))

        makers: dict[str, Callable[..., PyTree]] = {
            "column": partial(self._column, frame),
            "variable": lambda name: self.outside.get(name, KNOWN.get(name)),
            "function": self._function,
            "operator": lambda function: partial(transforms.operate, function),
            "call": lambda name, needs: partial(call, name, needs),
            "stateful": stateful,
        }
        learners = frozenset(x for x in (*KNOWN, *self.outside) if is_stateful(self._function(x)))
        program = code.Program(self.text, self.columns, learners, self.is_exact)
        names = {alias: makers[kind](*rest) for alias, (kind, *rest) in program.aliases.items()}
        try:
            with np.errstate(all="ignore"):
                return eval(program.code, names)
        except Exception as error:
            self._check_text(frame)
            cause = f"a column is not one truth value. {_LOGIC}" if "truth" in str(error) else error
            raise ValueError(f"`{self.text}` could not be computed: {cause}") from error

    def _column(self, frame: Frame, name: str, is_smooth: bool) -> pd.Series:
        """A copy, which the expression may write to."""
        column = frame[name]
        kind = column.dtype.kind if isinstance(column.dtype, np.dtype) else "O"
        is_label = kind in "iu" and self.text.startswith(("C(", "hashed("))
        if kind in "iuf" and not (self.is_exact or is_label):
            column = column.astype(float)
        elif kind in "iu" and column.to_numpy().max(initial=0) < 2**63:
            column = column.astype(np.int64)  # NumPy takes the log of a short integer in float16
        return (transforms.widened(column) if is_smooth else column).copy()


def _look_up(
    name: str, is_called: bool, scope: Mapping[str, PyTree], available: Sequence[str]
) -> PyTree:
    if name in KNOWN and (name not in scope or (is_called and not callable(scope[name]))):
        return KNOWN[name]
    root, *path = name.split(".")
    for holder in scope, {"np": np, "pd": pd}, vars(builtins):
        if root in holder:
            try:
                return reduce(getattr, path, holder[root])
            except AttributeError as error:
                raise ValueError(f"The formula uses `{name}`, but {error}.") from error
    if name in _CURES:
        raise ValueError(f"The formula cannot use {name}(...). {_CURES[name]}")
    raise ValueError(
        f"`{name}` is neither a transform nor a variable. {no_column(name, available)}"
    )
