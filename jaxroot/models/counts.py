"""Counts that vary more than a Poisson's, or that have more zeros."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, xp
from jaxroot.core.checks import check_choice, check_count
from jaxroot.core.pytrees import settings, static, theta_of
from jaxroot.data.sparse import is_sparse
from jaxroot.data.tables.table import as_array
from jaxroot.equations.estimable import MeanForm
from jaxroot.models.checks import average, check_each
from jaxroot.models.parametric import Parametric, log_negative_binomial

# Below these a search that failed was running to the simpler model: the share of extra zeros; and
# the variance beyond a Poisson's over that, if the counts vary less than a Poisson's and if more.
_NO_ZEROS, _SLIGHT_EXCESS, _NO_EXCESS = 1e-5, 0.1, 1e-3


@settings
@dataclass(frozen=True)
class Counts(Parametric):
    """Negative binomial counts; or Poisson ones, for a subclass that has other parameters."""

    is_dispersed: bool = static(True)

    link, extras, is_discrete = "log", ("dispersion",), True

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        if self.is_dispersed:
            return log_negative_binomial(y.astype(eta.dtype), eta, theta["dispersion"])
        return y * eta - jnp.exp(eta) - gammaln(y.astype(eta.dtype) + 1)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array]:
        """Poisson regression, with a dispersion of 1 and even odds of inflation."""
        mean = jnp.exp(eta := self.eta(row, theta["coef"]))
        value, loss = self.along(row, theta["coef"], row[1] - mean, mean - row[1] * eta)
        gaps = {name: (name == "dispersion") - theta[name] for name in theta if name != "coef"}
        return {"coef": value} | gaps, loss + sum(jnp.sum(gap**2) / 2 for gap in gaps.values())

    def check(self, y: Array, whole: bool) -> None:
        check_each(y, _is_count, "Counts must be whole and not negative")
        if whole and not np.asarray(y).any():
            raise ValueError("Every count is 0, so there is no rate to estimate.")

    def spoil(self, y: Array, whole: bool) -> Array:
        return jnp.where(_is_count(y), y, jnp.nan)

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        def spread(row: PyTree) -> Array:
            return jnp.stack([row[1], (row[1] - jnp.exp(self.eta(row, theta["coef"]))) ** 2])

        mean, variance = average(moments, spread)
        least = _SLIGHT_EXCESS if variance < mean else _NO_EXCESS
        if not 0 < theta.get("dispersion", 0) * mean < least:
            return super().cause(theta, blame, moments)
        return (
            "The dispersion runs to 0: the counts vary no more than a Poisson's do. Fit the same "
            "model with the Poisson in place of the negative binomial."
        )


@settings
@dataclass(frozen=True)
class ZeroInflated(Counts):
    """A row is an extra zero with log odds γ₀ + z·γ, where z is the `inflating` columns of x."""

    inflating: tuple[int, ...] | None = static(())  # None for all

    mean_name, mean_needs, interval_scale = "zero_inflated", "inflation", "log"

    def logpdf(self, row: PyTree, theta: PyTree) -> Array:
        odds, count = self._odds(row[0], theta), super().logpdf(row, theta)
        return jnp.where(row[1] == 0, jnp.logaddexp(odds, count), count) - jax.nn.softplus(odds)

    def expected(self, eta: Array, odds: Scalar = -np.inf) -> Array:
        return jnp.exp(eta) * jax.nn.sigmoid(-odds)

    def mean_form(self, theta: PyTree, names: Sequence[str], columns: Sequence[str]) -> MeanForm:
        """The log odds are one more output, whose constant and slopes are the last of θ."""
        form: Any = super().mean_form(theta, names, columns)
        places, first = form.places[:, :2].copy(), int(self.intercept)
        places[first + self._columns(len(places) - 1 - first), 1] = form.places[-1, 2:]
        return replace(form, places=places)

    def predict(self, theta: PyTree, X: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """The mean count for each row of X, extra zeros included."""
        eta, gamma = self.linear_predictor(theta, X, offset), theta_of(theta)["inflation"]
        X = as_array(X, "X")
        X = X if is_sparse(X) else X.reshape(len(X), -1)
        return self.expected(eta, gamma[0] + X[:, self._columns(X.shape[1])] @ gamma[1:])

    def check(self, y: Array, whole: bool) -> None:
        super().check(y, whole)
        if whole and np.asarray(y).all():
            raise ValueError("No count is 0, so no zeros are extra. Fit the plain model.")

    def shapes(self, row: PyTree) -> dict[str, tuple[int, ...]]:
        own: dict[str, tuple[int, ...]] = {"inflation": (1 + len(self._columns(row[0].size)),)}
        return super().shapes(row) | own if self.is_dispersed else own

    def labels(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        slopes = self.coef_names(row[0].size, columns[0])[int(self.intercept) :]
        own = "intercept", *(slopes[j] for j in self._columns(row[0].size))
        return (*self.extras * self.is_dispersed, *(f"inflation.{name}" for name in own))

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        if not average(moments, lambda row: jax.nn.sigmoid(self._odds(row[0], theta))) < _NO_ZEROS:
            return super().cause(theta, blame, moments)
        return (
            "The share of extra zeros runs to 0: the count model explains all the zeros that "
            "there are. Fit it without inflation."
        )

    def _columns(self, width: int) -> np.ndarray:
        if self.inflating and max(self.inflating) >= width:
            raise ValueError(
                f"`inflation` has the column {max(self.inflating)}, but X has {width}."
            )
        return np.arange(width) if self.inflating is None else np.array(self.inflating, int)

    def _odds(self, x: Array, theta: PyTree) -> Array:
        x, gamma = jnp.atleast_1d(x).astype(theta["coef"].dtype), theta["inflation"]
        if self.inflating == ():
            return gamma[0]
        if self.inflating is None:
            return gamma[0] + x @ gamma[1:]
        # Picking a single column of x crashes the compiler of jaxlib 0.7.2.
        return gamma[0] + x @ jnp.zeros_like(x).at[self._columns(len(x))].add(gamma[1:])


def _is_count(y: Array) -> Array:
    return (y >= 0) & (y == xp.floor(y))


def negative_binomial(*, intercept: bool = False, l2: ArrayLike = 0.0, l1: Scalar = 0.0) -> Counts:
    """Counts with mean μ = exp(x·β) and variance μ + dispersion·μ², on (X, y) or (X, y, offset).

    θ is a dict of "coef" and "dispersion". For a known dispersion, use `glm`. `l2` and `l1`
    penalise the slopes, as in `least_squares`.
    """
    return Counts(intercept=intercept, l2=l2, l1=l1)


def zero_inflated(
    family: str = "poisson",
    *,
    inflation: Sequence[int] | str = (),
    intercept: bool = False,
    l2: ArrayLike = 0.0,
    l1: Scalar = 0.0,
) -> ZeroInflated:
    """Counts mixed with extra zeros, on data (X, y) or (X, y, offset).

    Args:
        family: "poisson" or "negative_binomial", with a log link.
        inflation: The positions of the columns of X on which the log odds of an extra zero
            depend, or "all". They always have an intercept, which comes first in θ["inflation"].
        intercept: Whether θ["coef"] starts with an intercept.
        l2: Adds (l2/2)·‖β‖² to the mean loss, for the slopes β in θ["coef"].
        l1: Adds l1·‖β‖₁.
    """
    check_choice(family, "family", ("poisson", "negative_binomial"))
    is_listed = not isinstance(inflation, str) and np.ndim(inflation) == 1
    if not is_listed and inflation != "all":
        raise ValueError(f'`inflation` is "all" or a list of columns, not {inflation!r}.')
    for column in inflation if is_listed else ():
        check_count(column, "inflation", least=0)
    inflating = tuple(map(int, inflation)) if is_listed else None
    return ZeroInflated(family != "poisson", inflating, intercept=intercept, l2=l2, l1=l1)
