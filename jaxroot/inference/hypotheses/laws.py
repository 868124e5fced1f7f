"""What a t or Wald statistic is compared with."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from jaxroot.core.arrays import Array, xp
from jaxroot.inference.hypotheses.distributions import critical_value, upper_tail


class Law(ABC):
    """The law of the statistics for some estimates. Arrays are flat, with an entry for each."""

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

    @abstractmethod
    def of(self, matrix: Array) -> "Law":
        """The law for these linear combinations of the estimates."""

    @abstractmethod
    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        """For each being zero."""

    @abstractmethod
    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        """How far each interval goes below and above its estimate."""

    @abstractmethod
    def joint_pvalue(self, gap: Array, statistic: Array) -> Array:
        """For the Wald `statistic` of a hypothesis that is `gap` below the estimates."""


@dataclass(frozen=True)
class Student(Law):
    """t and F, or with no `df` the normal and χ². Estimates may each have a `df` of their own."""

    df: Array = None
    batched: int = 0  # the axes that `vmap` has put in front

    @property
    def name(self) -> str:
        if self.df is None:
            return "normal"
        df = "each row's" if self._differs else f"{float(self.df):,.12g}"
        return f"t with {df} degrees of freedom"

    def of(self, matrix: Array) -> Law:
        if not self._differs:
            return self
        return Student(xp.min(xp.where(matrix != 0, self.df, xp.nanmax(self.df)), axis=1))

    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        return upper_tail((estimate / stderr) ** 2, 1, self._each)

    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        half = critical_value(level, self._each) * stderr
        return half, half

    def joint_pvalue(self, gap: Array, statistic: Array) -> Array:
        return upper_tail(statistic, len(gap), self.df.min() if self._differs else self.df)

    @property
    def _differs(self) -> bool:
        return self.df is not None and self.df.ndim > self.batched

    @property
    def _each(self) -> Array:
        return self.df if self.df is None or self._differs else self.df[..., None]
