"""Refusing bad arguments before any work. A traced value cannot be looked at, so passes."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, Flag, Scalar
from jaxroot.core.control import is_traced
from jaxroot.core.devices import is_finite_on_device

# With more parameters than this, nothing forms a d×d matrix.
WIDE = 4096


class RowError(ValueError):
    """A fault in one row. Its `args` are the words before "in row", the row, and those after."""

    def __str__(self) -> str:
        return "{} in row {}{}".format(*self.args)

    def within(self, first_row: int, remark: str) -> "RowError":
        """The same fault, for a check that saw only the rows from `first_row` on."""
        before, row, after = self.args
        return RowError(before, first_row + row, after + remark)


def check_finite(
    values: Array,
    label: str,
    columns: Sequence[str] | None = None,
    present: Flag = True,
    remark: Callable[[int], str] = lambda row: "",
) -> Array:
    """Name the first value that is not, among the rows that are `present`."""
    if is_finite_on_device(values):
        return values
    if (fine := np.isfinite(values := np.asarray(values))).all():
        return values
    table, faulty = values.reshape(len(values), -1), ~fine.reshape(len(values), -1)
    for row, column in np.argwhere(faulty & np.reshape(present, (-1, 1)))[:1].tolist():
        where = f", column {repr(columns[column]) if columns else column}" * (table.shape[1] > 1)
        after = f"{where}{remark(row)}. Drop or fill in missing and infinite values first."
        raise RowError(f"{label} holds {table[row, column]}", row, after)
    return values


def number(value: object, name: str) -> float | None:
    """None if there is no value to look at."""
    if value is None or is_traced(value):
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" or array.ndim:
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    return array.item()


def check_positive(value: object, name: str) -> None:
    if (given := number(value, name)) is not None and not 0 < given < np.inf:
        raise ValueError(f"`{name}` must be positive and finite, not {value}.")


def check_level(level: Scalar) -> None:
    check_positive(level, "level")
    if not is_traced(level) and (level is None or level >= 1):
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level!r}.")


def check_count(value: object, name: str, least: int = 1) -> None:
    """For a count that shapes the work, and so cannot be traced."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, not {value}.")


def check_limit(value: object, name: str, least: int = 1) -> None:
    """For a count that may be None or traced."""
    if value is not None and not is_traced(value):
        check_count(value, name, least)


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def refuse_wide(size: int, dtype: DType, what: str, instead: str) -> None:
    if size > WIDE:
        gigabytes = size**2 * jnp.dtype(dtype).itemsize / 1e9
        raise ValueError(
            f"{what} needs {size:,} × {size:,} matrices of {gigabytes:,.2f} GB each, and the limit "
            f"is {WIDE:,} parameters. {instead}"
        )
