"""Checks of rows and settings that the models share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.checks import RowError
from jaxroot.core.control import as_numbers, known
from jaxroot.core.members import surely_all
from jaxroot.data.sparse import is_sparse


def like(rows: Any, parts: Sequence[Array]) -> PyTree:
    """The parts in the kind of tuple or list that `rows` is."""
    return getattr(rows, "_make", type(rows))(parts)


def as_vector(values: Array, what: str) -> Array:
    if is_sparse(values) or values.shape[1:] not in [(), (1,)]:
        raise ValueError(f"{what} must be one value for each row, but has shape {values.shape}.")
    return values if values.ndim == 1 else values.reshape(-1)


def check_each(values: Array, allows: Callable[..., Array], rule: str, what: str = "y") -> None:
    """Refuse the first number that breaks a rule. NaN is refused later, as it is for any H."""
    values = np.asarray(values)
    for row in np.flatnonzero(~allows(values) & np.isfinite(values))[:1]:
        raise RowError(f"{rule}, but {what} is {values[row]}", row, ".")


def is_flag(values: Array) -> Array:
    return (values == 0) | (values == 1)


def average(moments: Callable[..., Array], function: Callable[[PyTree], Array]) -> Array:
    """The weighted mean over the rows of `function(row)`, as a vector."""
    return moments(lambda row: (jnp.ravel(function(row)), jnp.ones(1, int))).ravel()


def checked_penalty(given: ArrayLike, name: str) -> Scalar:
    """One number, or a copy of a vector."""
    if hasattr(given, "keys"):
        raise TypeError(
            f"`{name}` is matched to X's columns by position, so give an array, not labels."
        )
    values = as_numbers(given)
    if values.ndim > 1 or values.dtype.kind not in "fiub":
        raise ValueError(
            f"`{name}` must be one number, or one for each column of X, not {given!r}."
        )
    if known(values) is None:  # it cannot be refused, so spoils the result
        is_fine = surely_all(lambda x: x >= 0, values)
        return values if is_fine else jnp.where(values < 0, jnp.nan, values)
    for place in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
        found = f"its entry {place} is {values[place]}" if values.ndim else f"it is {given}"
        raise ValueError(f"`{name}` must be finite and not negative, but {found}.")
    return values.astype(float) if values.ndim else float(values)
