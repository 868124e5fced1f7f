"""Tails and quantiles of the normal and t laws (`df=None` is the normal), traced or not."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_level
from jaxroot.core.control import in_float64, known


def critical_value(level: Array, df: Array) -> PyTree:
    """The q with P(|T| ≤ q) = level."""
    check_level(level)
    tail = (1 - level) / 2
    tail, df = in_float64((tail, df))
    if df is None:
        return -xp.special.ndtri(tail)
    if known((tail, df)):
        return -scipy.special.stdtrit(df, tail)
    df, tail = jax.lax.stop_gradient(jnp.broadcast_arrays(df, tail))
    return -jax.pure_callback(
        lambda df, tail: np.asarray(scipy.special.stdtrit(df, tail), df.dtype),
        jax.ShapeDtypeStruct(df.shape, df.dtype),
        df,
        tail,
        vmap_method="broadcast_all",
    )


def upper_tail(chi_square: Array, rank: Array, df: Array) -> PyTree:
    """The p value of a Wald statistic: from χ²(rank), or from F(rank, df) at statistic/rank."""
    chi_square, df = in_float64((chi_square, df))
    if df is None:
        return xp.special.gammaincc(rank / 2, chi_square / 2)
    return xp.special.betainc(df / 2, rank / 2, df / (df + chi_square))
