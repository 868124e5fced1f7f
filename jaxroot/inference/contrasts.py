"""Functions and combinations of parameters, and statements about several at once."""

import contextlib
import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.flatten_util import ravel_pytree

from jaxroot.core.arrays import Array, DType, PyTree, xp
from jaxroot.core.checks import WIDE, check_count, check_level, refuse_wide
from jaxroot.core.control import (
    as_numbers,
    in_float64,
    insist,
    known,
    on_device,
    on_host,
    surely,
)
from jaxroot.core.floats import all_finite
from jaxroot.core.programs import compiled
from jaxroot.core.shuffle import as_key
from jaxroot.equations.parameters import Names
from jaxroot.inference.algebra import correlations, least_eigenvalue
from jaxroot.inference.distributions import upper_tail

_HELD = 2**26  # numbers in a matrix of contrasts


class WaldTest(NamedTuple):
    """`pvalue` is from χ²(df), or where the inference uses t, from F at statistic/df."""

    statistic: Array
    df: int
    pvalue: Array

    def __repr__(self) -> str:
        return f"WaldTest(statistic={self.statistic}, df={self.df}, pvalue={self.pvalue})"


def positions(chosen: Array, names: Sequence[str]) -> list[int]:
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


def _likely_places(name: str, names: Array) -> Iterator[int]:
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


def checked_matrix(matrix: Array, size: int) -> PyTree:
    """One row for each linear combination of the parameters."""
    if scipy.sparse.issparse(matrix):
        _refuse_many(matrix.shape[0] if matrix.ndim == 2 else 1, size)
        matrix = matrix.toarray()
    matrix = xp.atleast_2d(as_numbers(matrix).astype(float))
    if matrix.ndim > 2 or matrix.shape[1] != size or not len(matrix):
        raise ValueError(
            f"A matrix of contrasts needs a column for each of the {size:,} parameters, but has "
            f"shape {matrix.shape}."
        )
    insist(all_finite(matrix), lambda: ValueError("The matrix of contrasts holds NaN or infinity."))
    _refuse_many(len(matrix), size)
    return matrix


def _refuse_many(count: int, size: int) -> None:
    if count > (most := min(WIDE, max(_HELD // size, 1))):
        raise ValueError(
            f"{count:,} contrasts of {size:,} parameters need {count * (size + count) * 8e-9:,.1f} "
            f"GB for each of several matrices. Ask for at most {most:,} at a time."
        )


def as_matrix(restriction: Array, names: Sequence[str]) -> PyTree:
    if known(restriction) is None or np.ndim(restriction) == 2:
        return checked_matrix(restriction, len(names))
    if np.asarray(restriction).dtype.kind == "f" and np.size(restriction):
        return checked_matrix(restriction, len(names))
    places = positions(restriction, names)
    if len(set(places)) < len(places):
        raise ValueError("A parameter is listed twice. To give one contrast, write it as [[…]].")
    return picking(places, len(names))


def linearised(function: Callable[[PyTree], PyTree], theta: PyTree) -> tuple[PyTree, Array]:
    """`function(θ)`, and its Jacobian in flat order."""
    if not callable(function):
        raise TypeError(f"`delta` needs a function of θ, not {type(function).__name__}.")

    def flat_function(flat: Array, unravel: Array) -> tuple[Array, PyTree]:
        value = jax.tree.map(jnp.asarray, function(unravel(flat)))
        flat_value = ravel_pytree(value)[0]
        real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(value))
        if not (real and flat_value.size):
            raise TypeError("The function must return real numbers that vary smoothly with θ.")
        refuse_wide(flat_value.size, flat.dtype, "The delta method", "Return fewer values.")
        return flat_value, jax.tree.map(lambda x: x.astype(flat.dtype), value)

    slopes, value = jax.jacfwd(flat_function, has_aux=True)(*ravel_pytree(theta))
    finite = xp.all(xp.array([all_finite(x) for x in jax.tree.leaves(on_host((value, slopes)))]))
    insist(finite, lambda: ValueError("The function or its derivative is NaN or infinite at θ."))
    return value, slopes


def wald(estimate: Array, cov: Array, value: PyTree, df: Array, dtype: DType) -> WaldTest:
    rank = len(estimate)
    value = xp.concatenate([xp.ravel(as_numbers(x).astype(float)) for x in jax.tree.leaves(value)])
    if value.size not in (1, rank):
        raise ValueError(f"`value` has {value.size} entries, but there are {rank} restrictions.")
    testable = least_eigenvalue(cov) > 10 * rank * jnp.finfo(dtype).eps
    if surely(~testable & all_finite(cov)):
        raise ValueError(
            f"The covariance of these {rank} restrictions is not positive definite. Some repeat "
            "others or do not vary, or there are too few clusters to test so many."
        )
    matrix, spread = correlations(cov)
    gap = (estimate - value) / spread
    statistic = xp.where(testable, gap @ xp.linalg.inv(matrix) @ gap, np.nan)
    return WaldTest(
        on_device(statistic, dtype), rank, on_device(upper_tail(statistic, rank, df), dtype)
    )


def sup_t(cov: Array, df: Array, level: float, key: Array, draws: int) -> Array:
    """The `level` quantile of the largest |t| statistic."""
    check_level(level)
    check_count(draws, "draws", least=100)
    matrix = correlations(in_float64(cov))[0]
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(matrix))
    factor = on_device(axes * xp.sqrt(xp.maximum(sizes, 0)), cov.dtype)
    return _simulate_sup_t(factor, df, level, as_key(key), thousands=-(-draws // 1000))


@compiled
def _simulate_sup_t(factor: Array, df: Array, level: float, key: Array, *, thousands: int) -> Array:
    def largest(key: Array) -> Array:
        top, bottom = jax.random.split(key)
        sizes = jnp.abs(jax.random.normal(top, (1000, len(factor)), factor.dtype) @ factor.T)
        if df is None:
            return sizes.max(axis=1)
        return sizes.max(axis=1) / jnp.sqrt(jax.random.chisquare(bottom, df, (1000,)) / df)

    return jnp.quantile(jax.lax.map(largest, jax.random.split(key, thousands)), level)
