"""Columns of any library and results of expressions, as pandas' and NumPy's own types."""

import inspect
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxroot.core.arrays import PyTree
from jaxroot.data.tables.frames import check_one_spelling

Level: TypeAlias = str | float
# A column's type as plain data: pandas' name for it, or its categories and if they are ordered.
ColumnType: TypeAlias = str | tuple[tuple[Level, ...], bool]

_GAPS = "", ".", "?", "-", "na", "n/a", "nan", "null"
_NUMERAL = re.compile(r"\s*[-+−(]?[$€£¥₹]?\s*(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£)]?\s*")
_FEW_CODES = 10  # more numbers than this, beside a little text, are a measurement


class Values(NamedTuple):
    """What an expression gives: numbers, a matrix of them, or labels."""

    data: np.ndarray | pd.Categorical
    fields: tuple[str, ...] | None = None  # the names of a matrix's columns
    spans_intercept: bool = False
    contrasts: PyTree = None  # as given to C()
    ordered: bool = False  # whether the user chose the order of the labels
    undefined: np.ndarray | None = None  # rows whose value means nothing, as in `lag(x) > 0`

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.data, pd.Categorical)

    def take(self, rows: np.ndarray | slice) -> "Values":
        undefined = None if self.undefined is None else self.undefined[rows]
        return self._replace(data=self.data[rows], undefined=undefined)

    def missing(self) -> np.ndarray:
        missing = any_in_row(pd.isna(self.data))
        return missing if self.undefined is None else missing | self.undefined


def as_series(column: PyTree, what: str) -> pd.Series:
    """Whole numbers and flags stay so, though some are missing."""
    if isinstance(getattr(column, "dtype", None), pd.ArrowDtype):
        column = column.array.__arrow_array__()
    library = type(column).__module__.partition(".")[0]
    if library in ("polars", "pyarrow"):
        series = _from_polars(column) if library == "polars" else _from_arrow(column)
    elif library == "pandas" or np.ma.is_masked(column):
        series = pd.Series(column, copy=False).copy(deep=False)
        series.index = pd.RangeIndex(len(series))  # in pandas 2, `reset_index` copies the values
    else:
        array = np.array(column, object) if isinstance(column, list | tuple) else np.asarray(column)
        if array.size != len(array := np.atleast_1d(array)):
            raise ValueError(f"{what} must be one value a row, but has shape {array.shape}.")
        series = pd.Series(array.reshape(-1), copy=False)
    if isinstance(series.dtype, pd.SparseDtype):
        return series.sparse.to_dense()
    return _from_objects(series, what) if series.dtype == object else series


def _from_objects(series: pd.Series, what: str) -> pd.Series:
    kind = pd.api.types.infer_dtype(series)
    if kind == "decimal" and all(x == x.to_integral() for x in series.dropna() if x.is_finite()):
        # Databases hold long ids as decimals, which floats would merge.
        whole = [int(x) if pd.notna(x) and x.is_finite() else x for x in series]
        series = pd.Series(whole, dtype=object).mask(series.isna(), None)
        kind = pd.api.types.infer_dtype(series)
    if kind in ("boolean", "integer"):
        return series.convert_dtypes()
    if kind in ("floating", "mixed-integer-float", "decimal"):
        return series.mask(series.isna(), np.nan).astype(float)
    if kind.startswith("mixed"):
        check_one_spelling(series.to_numpy(), what)
    return series


def _from_polars(column: PyTree) -> pd.Series:
    """Polars' own conversion needs pyarrow, and its arrays have no categories, nulls or zones."""
    if type(column.dtype).__name__ == "Enum":
        codes = column.to_physical().cast(int).fill_null(-1).to_numpy()
        return pd.Series(pd.Categorical.from_codes(codes, column.dtype.categories.to_list(), True))
    if column.dtype.is_integer() and column.null_count():
        parts = column.fill_null(0).to_numpy(), column.is_null().to_numpy()
        return pd.Series(pd.arrays.IntegerArray(*parts))
    series = pd.Series(column.to_numpy(), copy=False)
    zone = getattr(column.dtype, "time_zone", None)
    return series.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else series


def _from_arrow(column: PyTree) -> pd.Series:
    if getattr(column.type, "ordered", None) is False:  # its order is that of first appearance
        column = column.cast(column.type.value_type)
    return column.to_pandas(integer_object_nulls=True, date_as_object=False)


def as_values(result: PyTree, text: str) -> Values:
    """From the result of the expression `text`."""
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


def any_in_row(mask: ArrayLike) -> np.ndarray:
    return np.any(np.asarray(mask), axis=tuple(range(1, np.ndim(mask))))


def as_level(value: PyTree) -> Level:
    """A label that can be saved: dates and intervals go by their text."""
    if isinstance(value, np.float32 | np.float16):
        return float(str(value))  # 0.7, and not 0.699999988
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    return value if isinstance(value, str | int | float) else str(value)


def levels_of(labels: pd.Index) -> list[Level]:
    return list(map(as_level, labels.to_numpy() if labels.dtype.kind == "f" else labels))


def has_order(column: pd.Series) -> bool:
    """Whether someone chose the order of its categories. `astype("category")` only sorts them."""
    kind = column.dtype
    is_categorical = isinstance(kind, pd.CategoricalDtype)
    return is_categorical and (kind.ordered or not kind.categories.is_monotonic_increasing)


def type_of(column: pd.Series) -> ColumnType:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return tuple(levels_of(column.dtype.categories)), bool(column.dtype.ordered)
    if column.dtype == object or isinstance(column.dtype, pd.StringDtype):
        return "date" if pd.api.types.infer_dtype(column[:1]) == "date" else "object"
    return str(column.dtype)


def as_fitted(column: pd.Series, kind: ColumnType, name: str) -> pd.Series:
    """New values in the type that the fitted ones had, wherever that changes none of them."""
    if not isinstance(kind, str):
        return _as_categories(column, *kind, name)
    if str(column.dtype) == kind != "object":
        return column
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = as_series(np.asarray(column), name)
    try:
        if kind == "date":
            return pd.to_datetime(column).dt.date
        if kind.startswith(("datetime", "timedelta", "period")):
            return _as_times(column, pd.api.types.pandas_dtype(kind))
    except (ValueError, TypeError) as error:
        raise TypeError(f"`{name}` was fitted as {kind}, which new rows lack: {error}") from error
    column = pd.Series(np.nan, column.index) if kind != "object" and column.isna().all() else column
    if kind.startswith(("bool", "int", "uint", "float")) and column.dtype.kind in "biuf":
        dtype, values = kind.removesuffix("ean"), column.dropna().to_numpy()
        with np.errstate(all="ignore"):
            changed = values[values.astype(dtype) != values]
            # A 0.7 that is typed in means the 0.7 of a float32 column.
            is_typed = (
                dtype == "float32" and float(str(np.float32(x))) == x for x in pd.unique(changed)
            )
            is_exact = all(is_typed)
        if is_exact and column.hasnans and not kind.startswith("float"):
            return column.astype("boolean" if dtype == "bool" else "Int64")
        return column.astype(dtype) if is_exact else column
    return column


def _as_categories(
    column: pd.Series, levels: tuple[Level, ...], ordered: bool, name: str
) -> pd.Series:
    codes, found = pd.factorize(column)
    labels = levels_of(pd.Index(np.asarray(found)))
    others = [label for label in labels if label not in set(levels)]
    if others and ordered:
        raise ValueError(
            f"`{name}` is {others[0]!r}, a level that the fit has not seen, so has no place in the "
            f"order {listing(levels)}."
        )
    categories = pd.Index([*levels, *others])
    places = np.append(categories.get_indexer(labels), -1)
    return pd.Series(pd.Categorical.from_codes(places[codes], categories, ordered))


def _as_times(column: pd.Series, dtype: PyTree) -> pd.Series:
    if column.dtype.kind in "biuf" and column.notna().any():
        raise TypeError("they hold numbers.")
    if isinstance(dtype, pd.PeriodDtype):
        return column.astype(dtype)
    times = pd.to_timedelta(column) if dtype.kind == "m" else pd.to_datetime(column)
    if zone := getattr(dtype, "tz", None):
        times = times.dt.tz_convert(zone) if times.dt.tz else times.dt.tz_localize(zone)
    return cast if (cast := times.astype(dtype)).eq(times).sum() == times.count() else times


def refuse_numbers_as_text(name: str, column: pd.Series) -> None:
    """Whole numbers alone are taken for ids. Others would become a factor of countless levels."""
    if column.dtype.kind not in "OUT":
        return
    values = list(column[:10_000].dropna().unique())
    if (words := [one for one in values if isinstance(one, str)]) and (
        sum(map(pd.api.types.is_number, values)) > max(_FEW_CODES, len(words))
    ):
        raise TypeError(
            f"Column {name!r} holds numbers beside text, such as {words[0]!r}. To use them as "
            "numbers, recode that text, or read a Stata file with convert_categoricals=False. If "
            f"they are labels, write C({name})."
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        return
    texts = list(map(str, values))
    numerals = [text for text in texts if _NUMERAL.fullmatch(text)]
    marked = [text for text in numerals if not text.strip().isdecimal()]
    strays = [text for text in texts if not _NUMERAL.fullmatch(text)]
    gaps = [text for text in strays if text.strip().lower() in _GAPS]
    is_numeric = numerals and len(numerals) >= 0.8 * (len(texts) - len(gaps))
    if not (is_numeric and (marked or gaps or (strays and len(numerals) > _FEW_CODES))):
        return
    if commas := [text for text in marked if "," in text]:
        example, cure = commas[0], 'read the file with decimal="," or thousands=","'
    elif strays:
        example, cure = numerals[0], f"read the file with na_values=[{strays[0]!r}]"
    else:
        example, cure = marked[0], "strip any signs and spaces, and call pandas.to_numeric"
    raise TypeError(
        f"Column {name!r} holds numbers saved as text, such as {example!r}. To use them as "
        f"numbers, {cure}. If they are labels, write C({name})."
    )


def listing(levels: tuple[Level, ...]) -> str:
    return ", ".join(map(repr, levels[:8])) + f" and {len(levels) - 8:,} more" * (len(levels) > 8)
