"""Tails and quantiles of the normal and t laws (`df=None` is the normal), traced or not."""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special as traced
import numpy as np
import scipy

from jaxroot.inference.algebra import fetched
from jaxroot.methods.base import check_level
from jaxroot.numerics.control import is_traced


def critical_value(level: Any, df: Any) -> Any:
    """The q with P(|T| ≤ q) = level."""
    check_level(level)
    tail = (1 - level) / 2
    if not is_traced((tail, df)):
        tail, df = fetched((tail, df))
        return -(scipy.special.ndtri(tail) if df is None else scipy.special.stdtrit(df, tail))
    if df is None:
        return -traced.ndtri(tail)
    df, tail = jax.lax.stop_gradient(jnp.broadcast_arrays(df, tail))
    return -jax.pure_callback(
        lambda df, tail: np.asarray(scipy.special.stdtrit(df, tail), df.dtype),
        jax.ShapeDtypeStruct(df.shape, df.dtype),
        df,
        tail,
        vmap_method="broadcast_all",
    )


def upper_tail(chi_square: Any, rank: int, df: Any) -> Any:
    """The p value of a Wald statistic: from χ²(rank), or from F(rank, df) at statistic/rank."""
    special: Any = traced if is_traced((chi_square, df)) else scipy.special
    if df is None:
        return special.gammaincc(rank / 2, chi_square / 2)
    return special.betainc(df / 2, rank / 2, df / (df + chi_square))
