"""Statements about several estimates at once: Wald tests, and simultaneous bands."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, DType, PyTree, Scalar, all_finite, xp
from jaxroot.core.checks import check_count, check_level
from jaxroot.core.control import as_numbers, in_float64, insist, on_device
from jaxroot.core.shuffle import as_key
from jaxroot.core.tracing.programs import compiled
from jaxroot.inference.algebra import correlations, least_eigenvalue
from jaxroot.inference.reference import Student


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

    f_statistic: Array | None = None
    f_df: Array | None = None

    def __repr__(self) -> str:
        figures = f"χ²={self.statistic}, df={self.df}"
        if self.f_df is not None:
            figures = f"f_statistic={self.f_statistic}, df={self.df}, f_df={self.f_df}"
        return f"{type(self).__name__}({figures}, pvalue={self.pvalue})"

    def tree_flatten(self) -> tuple[PyTree, None]:
        return (*self, self.f_statistic, self.f_df), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: PyTree) -> Self:
        test = cls(*parts[:3])
        test.f_statistic, test.f_df = parts[3:]
        return test


def wald(
    estimate: Array,
    cov: Array,
    value: PyTree,
    reference: Student,
    dtype: DType,
    mixing: Array | None = None,
) -> WaldTest:
    """With a `mixing`, `cov` is that of mixing·estimate."""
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
    miss = estimate - value
    gap = (miss if mixing is None else mixing @ miss) / spread
    statistic = xp.where(testable, gap @ xp.linalg.inv(matrix) @ gap, np.nan)
    found = statistic, *reference.joint_test(miss, statistic)
    statistic, *rest = jax.tree.map(lambda x: on_device(x, dtype), found)
    return WaldTest.tree_unflatten(None, (statistic, rank, *rest))


def sup_t(cov: Array, df: Scalar | None, level: float, key: ArrayLike | None, draws: int) -> Array:
    """The `level` quantile of the largest |t| statistic."""
    check_level(level)
    check_count(draws, "draws", least=100)
    matrix = correlations(in_float64(cov))[0]
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(matrix))
    factor = on_device(axes * xp.sqrt(xp.maximum(sizes, 0)), cov.dtype)
    return _simulate_sup_t(factor, df, level, as_key(key), thousands=-(-draws // 1000))


@compiled
def _simulate_sup_t(
    factor: Array, df: Scalar | None, level: float, key: Array, *, thousands: int
) -> Array:
    # A float is drawn by a bit cast, which a TPU lacks for float64.
    widest = np.float32 if jax.default_backend() == "tpu" else float
    dtype = np.float32 if widest is np.float32 else factor.dtype

    def largest(key: Array) -> Array:
        top, bottom = jax.random.split(key)
        sizes = jnp.abs(jax.random.normal(top, (1000, len(factor)), dtype) @ factor.T)
        if df is None:
            return sizes.max(axis=1)
        return sizes.max(axis=1) / jnp.sqrt(jax.random.chisquare(bottom, df, (1000,), widest) / df)

    return jnp.quantile(jax.lax.map(largest, jax.random.split(key, thousands)), level)
