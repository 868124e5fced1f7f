"""One factor of a formula, such as `age` or `bs(np.log(income), df=4)`, and its values."""

import ast
import builtins
import contextlib
import copy
import datetime
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, Self

import numpy as np
import pandas as pd

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.formulas import code, panel
from jaxroot.estimation.formulas.columns import (
    as_level,
    as_series,
    has_order,
    levels_of,
    refuse_numbers_as_text,
)
from jaxroot.estimation.formulas.frame import Frame, Values, any_in_row, no_column
from jaxroot.estimation.formulas.transforms import (
    FILLING,
    KNOWN,
    SHIFTING,
    apply_stateful,
    is_column,
    is_stateful,
)

_PLAIN = np.float64, np.float32, np.int64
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
        for name, is_called in code.free_names(tree).items():
            if name.startswith(code.COLUMN):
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
        values = _as_values(result, self.text)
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

    def _function(self, name: str) -> PyTree:
        return found if callable(found := self.outside.get(name)) else KNOWN.get(name)

    def _shifts(self, call: ast.Call) -> bool:
        if isinstance(call.func, ast.Name):
            return self._function(call.func.id) is KNOWN["lag"]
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

    def _check_text(self, frame: Frame) -> None:
        for name in self.columns:
            refuse_numbers_as_text(name, frame[name])

    def _run(self, frame: Frame, undefined: list[np.ndarray]) -> PyTree:
        """`undefined` gains the rows for which a shift found no value."""

        def shifted(result: PyTree, needs: tuple[str, ...] | None) -> PyTree:
            undefined.extend([] if needs is None else [any_in_row(pd.isna(result))])
            return result

        def call(function: PyTree, key: str, name: str, needs: PyTree) -> Callable[..., PyTree]:
            def run(*args: PyTree, **options: PyTree) -> PyTree:
                if is_stateful(function):
                    state = self.state.setdefault(key, {})
                    return apply_stateful(function, args, options, state, frame, key)
                if function is KNOWN["lag"]:
                    gaps = np.any([frame[column].isna() for column in needs or ()], axis=0)
                    return shifted(panel.lag(frame, gaps, *args, **options), needs)
                result = _without_overflow(function, *args, **options)
                if name in (*SHIFTING, "diff") and is_column(result, frame):
                    return shifted(result, needs)
                given = getattr(function, "__self__", None), *args
                is_statistic = np.isscalar(result) and any(isinstance(x, pd.Series) for x in given)
                if is_statistic and self.reads == "row" and frame.counts is not None:
                    self.reads = "rows"
                return result

            return run

        names = {code.COLUMN + name: self._given(frame, name) for name in self.columns}
        names |= {"call()": call, "transform()": self._function, "__builtins__": {}}
        names |= {"operate()": _operate, "widen()": _widened}
        program = code.compiled(self.text, self.columns, self.is_exact)
        try:
            with np.errstate(all="ignore"):
                return eval(program, {**KNOWN, **self.outside, **names})
        except Exception as error:
            self._check_text(frame)
            raise ValueError(f"`{self.text}` could not be computed: {error}") from error

    def _given(self, frame: Frame, name: str) -> PyTree:
        """A copy of a column, which the expression may write to."""
        column = frame[name]
        kind = column.dtype.kind if isinstance(column.dtype, np.dtype) else "O"
        is_label = kind in "iu" and self.text.startswith(("C(", "hashed("))
        if kind in "iuf" and not (self.is_exact or is_label):
            return column.astype(float).copy()
        # NumPy takes the log of a short integer in float16.
        is_short = kind in "iu" and column.to_numpy().max(initial=0) < 2**63
        return (column.astype(np.int64) if is_short else column).copy()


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


def _kind(value: PyTree) -> str:
    return getattr(getattr(value, "dtype", None), "kind", "O")


def _widened(value: PyTree, kinds: str = "bf") -> PyTree:
    return value.astype(float) if _kind(value) in kinds else value


def _operate(name: str, *operands: PyTree) -> PyTree:
    """An operator as in mathematics: flags add up, and integers do not wrap round."""
    has_times = "M" in map(_kind, operands)

    def plain(value: PyTree) -> PyTree:
        if has_times and isinstance(value, datetime.date):
            return pd.Timestamp(value)
        if _kind(value) == "b" and name in ("add", "sub", "neg"):
            return value * 1
        return (float if value % 1 else int)(value) if isinstance(value, Decimal) else value

    if name == "pow" and np.any(np.less(operands[1], 0)):
        operands = _widened(operands[0], "biu"), operands[1]
    return _without_overflow(getattr(operator, name), *map(plain, operands))


def _without_overflow(function: PyTree, /, *args: PyTree, **options: PyTree) -> PyTree:
    """The function's result; or the same in floats, if its integers have wrapped round."""
    result = function(*args, **options)
    if _kind(result) not in "iu" or not np.size(result):
        return result
    with contextlib.suppress(Exception):  # it takes only integers, as indexing does
        if isinstance(owner := getattr(function, "__self__", None), pd.Series):
            function = getattr(_widened(owner, "iu"), function.__name__)
        floats = function(*(_widened(one, "iu") for one in args), **options)
        limits = np.iinfo(getattr(result.dtype, "numpy_dtype", result.dtype))
        if np.nanmin(floats) < limits.min or np.nanmax(floats) > limits.max:
            return floats
    return result


def _as_values(result: PyTree, text: str) -> Values:
    described = getattr(result, "__formulaic_metadata__", None)
    spans = bool(described and described.spans_intercept)
    result = result.__wrapped__ if described else result
    if isinstance(result, Mapping | pd.DataFrame):
        matrix = np.array([result[key] for key in result], float).T
        return Values(matrix, tuple(map(str, result)), spans)
    if np.ndim(result) == 2:
        fields = (described and described.column_names) or range(np.shape(result)[1])
        return Values(np.asarray(result, float), tuple(map(str, fields)), spans)
    column = as_series(result, f"`{text}`")
    if described and described.encoder:
        # formulaic keeps the arguments of C() and hashed() only in the closure of their encoder.
        if not described.encoder.__module__.startswith("formulaic.transforms"):
            raise ValueError(f"`{text}` has an encoder of its own. Return its columns instead.")
        given = inspect.getclosurevars(described.encoder).nonlocals
        levels = None if isinstance(given["levels"], int) else given["levels"]
        return _labels(column, text, levels)._replace(
            spans_intercept=spans, contrasts=given["contrasts"]
        )
    if described and described.kind.value == "categorical":
        return _labels(column, text)._replace(spans_intercept=spans)
    if column.dtype.kind in "mMc":
        raise TypeError(
            f"`{text}` holds {column.dtype} values. Make numbers of them, such as days since some "
            f"date, or write C({text}) to give each a coefficient."
        )
    if column.dtype == object and pd.api.types.infer_dtype(column) == "integer":  # beyond 64 bits
        column = column.astype(float)
    if column.dtype.kind not in "biuf":
        return _labels(column, text)
    return Values(column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy())


def _labels(column: pd.Series, text: str, levels: PyTree = None) -> Values:
    if isinstance(column.dtype, pd.CategoricalDtype):
        labels = column.array.copy()
    else:
        labels = pd.Categorical.from_codes(*pd.factorize(column))
    if levels is not None:
        labels = labels.rename_categories(pd.Index(levels_of(labels.categories), object))
        levels = list(map(as_level, levels))
        if others := [level for level in labels.dropna().unique() if level not in levels]:
            raise ValueError(f"`{text}` meets {others[0]!r}, which is not among its `levels`.")
        labels = labels.set_categories(pd.Index(levels, object))
    return Values(labels, None, True, None, levels is not None or has_order(column))
