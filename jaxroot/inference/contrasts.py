"""Functions and combinations of parameters, and statements about several at once."""

import contextlib
import difflib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxroot.data.walk import as_key
from jaxroot.equations.parameters import Names
from jaxroot.equations.problem import WIDE, refuse_wide
from jaxroot.inference.algebra import fetched, namespace, placed
from jaxroot.inference.distributions import upper_tail
from jaxroot.methods.base import check_count, check_level
from jaxroot.numerics import arrays
from jaxroot.numerics.control import is_traced
from jaxroot.numerics.floats import or_one

_HELD = 2**26  # numbers in a matrix of contrasts


class WaldTest(NamedTuple):
    """`pvalue` is from χ²(df), or where the inference uses t, from F at statistic/df."""

    statistic: Array
    df: int
    pvalue: Array

    def __repr__(self) -> str:
        return f"WaldTest(statistic={self.statistic}, df={self.df}, pvalue={self.pvalue})"


def positions(chosen: Any, names: Sequence[str]) -> list[int]:
    """The flat positions of parameters that are given by name or position."""
    found = []
    for one in [chosen] if np.ndim(chosen) == 0 else chosen:
        if isinstance(one, str):
            found.append(_position(one, names))
        elif np.ndim(one) or np.asarray(one).dtype.kind not in "iu":
            raise TypeError(f"A parameter is chosen by its name or flat position, not by {one!r}.")
        elif not -len(names) <= one < len(names):
            raise ValueError(f"There is no parameter {one}: θ has {len(names):,} entries.")
        else:
            found.append(int(one) % len(names))
    if not found:
        raise ValueError("No parameter was chosen.")
    return found


def _position(name: str, names: Sequence[str]) -> int:
    wide = isinstance(names, Names) and len(names) > WIDE
    for place in _likely_places(name, names) if wide else range(len(names)):
        if names[place] == name:
            return place
    near = difflib.get_close_matches(name, names[:1000], cutoff=0)
    raise ValueError(f"No parameter is named {name!r}. The nearest names: {near}.")


def _likely_places(name: str, names: Any) -> Iterator[int]:
    """Read the labels back from a name, since writing out millions of names is slow."""
    first = 0
    for prefix, axes in names.blocks:
        labels = name[len(prefix) + 1 : -1] if prefix else name
        shape = tuple(map(len, axes))
        with contextlib.suppress(ValueError):
            position = [
                axis.index(int(label))
                if isinstance(axis, range)
                else [*map(str, axis)].index(label)
                for axis, label in zip(axes, labels.rsplit(", ", len(axes) - 1), strict=False)
            ]
            yield first + (int(np.ravel_multi_index(position, shape)) if axes else 0)
        first += math.prod(shape)


def picking(places: Sequence[int], size: int) -> np.ndarray:
    _refuse_many(len(places), size)
    matrix = np.zeros((len(places), size))
    matrix[np.arange(len(places)), places] = 1
    return matrix


def checked_matrix(matrix: Any, size: int) -> Any:
    """One row for each linear combination of the parameters."""
    if scipy.sparse.issparse(matrix):
        _refuse_many(matrix.shape[0] if matrix.ndim == 2 else 1, size)
        matrix = matrix.toarray()
    xp = namespace(matrix)
    matrix = xp.atleast_2d(xp.asarray(matrix, float))
    if matrix.ndim > 2 or matrix.shape[1] != size or not len(matrix):
        raise ValueError(
            f"A matrix of contrasts needs a column for each of the {size:,} parameters, but has "
            f"shape {matrix.shape}."
        )
    if xp is np and not np.isfinite(matrix).all():
        raise ValueError("The matrix of contrasts holds NaN or infinity.")
    _refuse_many(len(matrix), size)
    return matrix


def _refuse_many(count: int, size: int) -> None:
    if count > (most := min(WIDE, max(_HELD // size, 1))):
        raise ValueError(
            f"{count:,} contrasts of {size:,} parameters need {count * (size + count) * 8e-9:,.1f} "
            f"GB for each of several matrices. Ask for at most {most:,} at a time."
        )


def as_matrix(restriction: Any, names: Sequence[str]) -> Any:
    if is_traced(restriction) or np.ndim(restriction) == 2:
        return checked_matrix(restriction, len(names))
    if np.asarray(restriction).dtype.kind == "f" and np.size(restriction):
        return checked_matrix(restriction, len(names))
    places = positions(restriction, names)
    if len(set(places)) < len(places):
        raise ValueError("A parameter is listed twice. To give one contrast, write it as [[…]].")
    return picking(places, len(names))


def linearised(function: Callable[[Any], Any], theta: Any) -> tuple[Any, Array]:
    """`function(θ)`, and its Jacobian in flat order."""
    if not callable(function):
        raise TypeError(f"`delta` needs a function of θ, not {type(function).__name__}.")

    def flat_function(flat: Array, unravel: Any) -> tuple[Array, Any]:
        value = jax.tree.map(jnp.asarray, function(unravel(flat)))
        flat_value = ravel_pytree(value)[0]
        real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(value))
        if not (real and flat_value.size):
            raise TypeError("The function must return real numbers that vary smoothly with θ.")
        refuse_wide(flat_value.size, flat.dtype, "The delta method", "Return fewer values.")
        return flat_value, jax.tree.map(lambda x: x.astype(flat.dtype), value)

    slopes, value = jax.jacfwd(flat_function, has_aux=True)(*ravel_pytree(theta))
    if not is_traced(slopes) and not all(
        np.isfinite(np.asarray(x)).all() for x in jax.tree.leaves((value, slopes))
    ):
        raise ValueError("The function or its derivative is NaN or infinite at θ.")
    return value, slopes


def correlations(cov: Any) -> tuple[Any, Any]:
    """The correlation matrix, and the standard deviations."""
    xp = namespace(cov)
    spread = or_one(xp.sqrt(xp.diagonal(cov)))
    return cov / spread / spread[:, None], spread


def least_eigenvalue(cov: Any) -> Any:
    """Of the correlations, so that units do not matter."""
    xp = namespace(cov)
    return xp.linalg.eigvalsh(xp.nan_to_num(correlations(cov)[0]))[0]


def wald(estimate: Any, cov: Any, value: Any, df: Any, dtype: Any) -> WaldTest:
    xp, rank = namespace(estimate, cov, value), len(estimate)
    value = xp.concatenate([xp.ravel(xp.asarray(x, float)) for x in jax.tree.leaves(value)])
    if value.size not in (1, rank):
        raise ValueError(f"`value` has {value.size} entries, but there are {rank} restrictions.")
    testable = least_eigenvalue(cov) > 10 * rank * jnp.finfo(dtype).eps
    if not is_traced(testable) and not testable and np.isfinite(cov).all():
        raise ValueError(
            f"The covariance of these {rank} restrictions is not positive definite. Some repeat "
            "others or do not vary, or there are too few clusters to test so many."
        )
    matrix, spread = correlations(cov)
    gap = (estimate - value) / spread
    statistic = xp.where(testable, gap @ arrays.xp.linalg.inv(matrix) @ gap, xp.nan)
    return WaldTest(placed(statistic, dtype), rank, placed(upper_tail(statistic, rank, df), dtype))


def sup_t(cov: Array, df: Any, level: float, key: Any, draws: int) -> Array:
    """The `level` quantile of the largest |t| statistic."""
    check_level(level)
    check_count(draws, "draws", least=100)
    xp, matrix = namespace(cov), correlations(fetched(cov))[0]
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(matrix))
    factor = placed(axes * xp.sqrt(xp.maximum(sizes, 0)), cov.dtype)
    return _simulate_sup_t(factor, df, level, as_key(key), -(-draws // 1000))


@functools.partial(jax.jit, static_argnames="thousands")
def _simulate_sup_t(factor: Array, df: Any, level: float, key: Array, thousands: int) -> Array:
    def largest(key: Array) -> Array:
        top, bottom = jax.random.split(key)
        sizes = jnp.abs(jax.random.normal(top, (1000, len(factor)), factor.dtype) @ factor.T)
        if df is None:
            return sizes.max(axis=1)
        return sizes.max(axis=1) / jnp.sqrt(jax.random.chisquare(bottom, df, (1000,)) / df)

    return jnp.quantile(jax.lax.map(largest, jax.random.split(key, thousands)), level)
