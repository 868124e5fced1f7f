"""Reference distributions: what a t or Wald statistic is compared with."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_level
from jaxroot.core.control import in_float64, known


class JointTest(NamedTuple):
    pvalue: Array
    f_statistic: Array = None  # these two, if the p value is from an F distribution
    f_df: Array = None


class Reference(ABC):
    """The distribution of some estimates' statistics. Arrays are flat, with an entry for each."""

    @property
    @abstractmethod
    def df(self) -> Array:
        """As `Inference.df`."""

    @property
    @abstractmethod
    def name(self) -> str:
        """For a table's title."""

    def least_df(self) -> Array:
        """One number that is safe for every estimate."""
        return None if self.df is None else xp.nanmin(self.df)

    def df_of(self, matrix: Array) -> Array:
        """Degrees of freedom that are safe for each of many linear combinations."""
        return self.least_df()

    @abstractmethod
    def of(self, matrix: Array) -> "Reference":
        """The distribution for these linear combinations of the estimates."""

    @abstractmethod
    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        """For each being zero."""

    @abstractmethod
    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        """How far each interval goes below and above its estimate."""

    @abstractmethod
    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        """For the Wald `statistic` of a hypothesis that is `gap` below the estimates."""


@dataclass(frozen=True)
class Student(Reference):
    """t and F, or with no `df` the normal and χ². Estimates may each have a `df` of their own."""

    df: Array = None
    batched: int = 0  # the axes that `vmap` has put in front

    @property
    def name(self) -> str:
        if self.df is None:
            return "normal"
        df = "each row's" if self._differs else f"{round(float(self.df), 1):,.12g}"
        return f"t with {df} degrees of freedom"

    def of(self, matrix: Array) -> Reference:
        return Student(self.df_of(matrix)) if self._differs else self

    def df_of(self, matrix: Array) -> Array:
        if not self._differs:
            return self.df
        return xp.min(xp.where(matrix != 0, self.df, xp.nanmax(self.df)), axis=1)

    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        return upper_tail((estimate / stderr) ** 2, 1, self._each)

    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        half = critical_value(level, self._each) * stderr
        return half, half

    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        df = self.df.min() if self._differs else self.df
        pvalue = upper_tail(statistic, len(gap), df)
        return JointTest(pvalue) if df is None else JointTest(pvalue, statistic / len(gap), df)

    @property
    def _differs(self) -> bool:
        return self.df is not None and self.df.ndim > self.batched

    @property
    def _each(self) -> Array:
        return self.df if self.df is None or self._differs else self.df[..., None]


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
