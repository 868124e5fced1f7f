"""Linear and other functions of the parameters, and statements about several at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.flatten_util import ravel_pytree

from jaxroot.core.arrays import Array, DType, PyTree, xp
from jaxroot.core.checks import check_count, check_level, refuse_wide
from jaxroot.core.control import (
    as_numbers,
    in_float64,
    insist,
    known,
    on_device,
    on_host,
)
from jaxroot.core.floats import all_finite
from jaxroot.core.layout import Layout
from jaxroot.core.shuffle import as_key
from jaxroot.core.tracing.programs import compiled
from jaxroot.equations.parameters import names_of
from jaxroot.inference.algebra import correlations, least_eigenvalue
from jaxroot.inference.naming import Directory, picking, positions, refuse_many
from jaxroot.inference.reference import Reference


class _Test(NamedTuple):
    statistic: Array
    df: int
    pvalue: Array


@jax.tree_util.register_pytree_node_class
class WaldTest(_Test):
    """The tuple (statistic, df, pvalue), with the statistic on the scale of χ²(df).

    Where the inference uses t, `pvalue` is that of `f_statistic` in F(df, `f_df`). Elsewhere those
    two are None.
    """

    f_statistic: Array = None
    f_df: Array = None

    def __repr__(self) -> str:
        if self.f_df is None:
            return f"WaldTest(χ²={self.statistic}, df={self.df}, pvalue={self.pvalue})"
        return f"WaldTest(F={self.f_statistic}, df=({self.df}, {self.f_df}), pvalue={self.pvalue})"

    def tree_flatten(self) -> tuple[PyTree, None]:
        return (*self, self.f_statistic, self.f_df), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: PyTree) -> "WaldTest":
        test = cls(*parts[:3])
        test.f_statistic, test.f_df = parts[3:]
        return test


def checked_matrix(matrix: Array, size: int) -> PyTree:
    """One row for each linear combination of the parameters."""
    if scipy.sparse.issparse(matrix):
        refuse_many(matrix.shape[0] if matrix.ndim == 2 else 1, size)
        matrix = matrix.toarray()
    matrix = xp.atleast_2d(as_numbers(matrix).astype(float))
    if matrix.ndim > 2 or matrix.shape[1] != size or not len(matrix):
        raise ValueError(
            f"A matrix of contrasts needs a column for each of the {size:,} parameters, but has "
            f"shape {matrix.shape}."
        )
    insist(all_finite(matrix), lambda: ValueError("The matrix of contrasts holds NaN or infinity."))
    refuse_many(len(matrix), size)
    return matrix


def as_matrix(restriction: Array, names: Sequence[str]) -> PyTree:
    if known(restriction) is None or np.ndim(restriction) == 2:
        return checked_matrix(restriction, len(names))
    if np.asarray(restriction).dtype.kind == "f" and np.size(restriction):
        return checked_matrix(restriction, len(names))
    places = positions(restriction, names, blocks=True)
    if len(set(places)) < len(places):
        raise ValueError("A parameter is listed twice. To give one contrast, write it as [[…]].")
    return picking(places, len(names))


def wald(
    estimate: Array,
    cov: Array,
    value: PyTree,
    reference: Reference,
    dtype: DType,
    mixing: Array = None,
) -> WaldTest:
    """With a `mixing`, `cov` and `reference` are those of mixing·estimate."""
    rank = len(estimate)
    value = xp.concatenate([xp.ravel(as_numbers(x).astype(float)) for x in jax.tree.leaves(value)])
    if value.size not in (1, rank):
        raise ValueError(f"`value` has {value.size} entries, but there are {rank} restrictions.")
    testable = least_eigenvalue(cov) > 10 * rank * jnp.finfo(dtype).eps
    insist(
        ~(~testable & all_finite(cov)),
        lambda: ValueError(
            f"The covariance of these {rank} restrictions is not positive definite. Some repeat "
            "others or do not vary, or there are too few clusters to test so many."
        ),
    )
    matrix, spread = correlations(cov)
    miss = estimate - value if mixing is None else mixing @ (estimate - value)
    gap = miss / spread
    statistic = xp.where(testable, gap @ xp.linalg.inv(matrix) @ gap, np.nan)
    found = statistic, *reference.joint_test(miss, statistic)
    statistic, *rest = jax.tree.map(lambda x: on_device(x, dtype), found)
    return WaldTest.tree_unflatten(None, (statistic, rank, *rest))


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


def linearised(
    function: Callable[[PyTree], PyTree], theta: PyTree, names: Sequence[str]
) -> tuple[PyTree, Array]:
    """`function(θ)`, and its Jacobian in flat order."""
    if not callable(function):
        raise TypeError(f"`delta` needs a function of θ, not {type(function).__name__}.")

    def flat_function(flat: Array, unravel: Array) -> tuple[Array, PyTree]:
        value = jax.tree.map(jnp.asarray, _call(function, _ByName(unravel(flat), flat, names)))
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


def derived_names(
    value: Layout, slopes: Array, theta: Layout, names: Sequence[str]
) -> Sequence[str]:
    """Entries that each transform one parameter keep its name, unless they have new keys."""
    if known(slopes) is not None:
        uses = np.asarray(slopes) != 0
        if value == theta and not (uses & ~np.eye(len(uses), dtype=bool)).any():
            return names
        one_to_one = (uses.sum(axis=1) == 1).all() and uses.sum(axis=0).max() == 1
        if one_to_one and value.tree.num_nodes == 1:
            return tuple(names[place] for place in uses.argmax(axis=1))
    return names_of(value)


class _ByName:
    """A stand-in for θ that can also be indexed by the parameters' names."""

    def __init__(self, theta: PyTree, flat: Array, names: Sequence[str]) -> None:
        self.theta, self._flat, self._names = theta, flat, names
        self.was_used = False

    def __getitem__(self, key: PyTree) -> PyTree:
        keys = key if isinstance(key, list) else [key]
        is_own = isinstance(key, str) and isinstance(self.theta, Mapping) and key in self.theta
        if is_own or not all(isinstance(one, str) for one in keys):
            return self.theta[key]
        self.was_used, directory = True, Directory(self._names)
        places = np.array([directory[name] for name in keys])
        return self._flat[places if keys is key else places[0]]


def _call(function: Callable[[PyTree], PyTree], by_name: _ByName) -> PyTree:
    """Nothing can be a JAX array and take names too, so a function gets θ itself if it can."""
    try:
        return function(by_name.theta)
    except (TypeError, LookupError, ValueError) as error:
        first = error
    try:
        return function(by_name)
    except Exception as error:
        if by_name.was_used:
            raise
        if "string" in str(first) and "_ByName" in str(error):
            first.add_note("A function that picks parameters by name cannot also use θ whole.")
    raise first
