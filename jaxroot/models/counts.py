"""Counts that vary more than a Poisson's, or that have more zeros."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import gammaln

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_choice, check_count
from jaxroot.core.layout import theta_of
from jaxroot.core.pytrees import settings, static
from jaxroot.data.tables.table import as_array
from jaxroot.models.forms import MEANS, Form, Mean, with_extras
from jaxroot.models.generalised import poisson
from jaxroot.models.parametric import Parametric, checked, is_all_seen, log_negative_binomial


@settings
@dataclass(frozen=True)
class PoissonCounts(Parametric):
    extras: ClassVar[tuple[str, ...]] = ()
    form = Form(link=lambda model: "log")

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        return y * eta - jnp.exp(eta) - gammaln(y.astype(eta.dtype) + 1)

    def expected(self, eta: Array, theta: PyTree) -> Array:
        return jnp.exp(eta)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array]:
        """Poisson regression, with a dispersion of 1 and even odds of inflation."""
        value, loss = self.linear.with_loss(row, theta["coef"])
        assert loss is not None
        gaps = {name: (name == "dispersion") - theta[name] for name in theta if name != "coef"}
        return {"coef": value} | gaps, loss + sum(jnp.sum(gap**2) / 2 for gap in gaps.values())

    def recode(self, y: Array, whole: bool) -> Array:
        rule = "Counts must be whole and not negative"
        y = checked(super().recode(y, whole), lambda y: (y >= 0) & (y == xp.floor(y)), rule)
        if is_all_seen(y, whole) and not y.any():
            raise ValueError("Every count is 0, so there is no rate to estimate.")
        return y


@settings
@dataclass(frozen=True)
class NegativeBinomialCounts(PoissonCounts):
    extras: ClassVar[tuple[str, ...]] = ("dispersion",)

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        return log_negative_binomial(y.astype(eta.dtype), eta, theta["dispersion"])

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        def spread(row: PyTree) -> tuple[Array, Array]:
            return jnp.stack([row[1], (row[1] - self.mean(row, theta)) ** 2]), jnp.ones(1, int)

        mean, variance = moments(spread).ravel()
        if not 0 < theta["dispersion"] * mean < (0.1 if variance < mean else 1e-3):
            return None
        return (
            "The dispersion runs to 0: the counts vary no more than a Poisson's do. Fit the same "
            "model with the Poisson in place of the negative binomial."
        )


@settings
@dataclass(frozen=True)
class ZeroInflated(Parametric):
    """A row is an extra zero with log odds γ₀ + z·γ, where z is the `inflating` columns of x."""

    family: type[PoissonCounts] = static(PoissonCounts)
    inflating: tuple[int, ...] | None = static(())  # None for all

    form = Form(link=lambda model: "zero_inflated")

    @property
    def counts(self) -> PoissonCounts:
        return self.family(self.linear)

    def logpdf(self, row: PyTree, theta: PyTree) -> Array:
        odds, count = self._odds(row[0], theta), self.counts.logpdf(row, theta)
        return jnp.where(row[1] == 0, jnp.logaddexp(odds, count), count) - jax.nn.softplus(odds)

    def mean(self, row: PyTree, theta: PyTree) -> Array:
        return _deflated(self.eta(row, theta), self._odds(row[0], theta))

    def mean_places(self, places: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """The log odds are a second output, whose constant and slopes are the last of θ."""
        first = int(self.linear.intercept)
        columns = self._columns(len(places) - first)
        constant, *slopes = range(len(names) - len(columns) - 1, len(names))
        whole = with_extras(places, np.array([constant]))
        whole[first + columns, -1] = slopes
        return whole

    def predict(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """The mean count for each row of X, extra zeros included."""
        eta, gamma = self.linear_predictor(theta, X, offset), theta_of(theta)["inflation"]
        X = as_array(X, "X")
        X = X if scipy.sparse.issparse(X) else X.reshape(len(X), -1)
        Z = X[:, self._columns(X.shape[1])]
        return _deflated(eta, gamma[0] + Z @ gamma[1:])

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array]:
        return self.counts.start(row, theta)

    def recode(self, y: Array, whole: bool) -> Array:
        y = self.counts.recode(y, whole)
        if is_all_seen(y, whole) and y.all():
            raise ValueError("No count is 0, so no zeros are extra. Fit the plain model.")
        return y

    def shapes(self, row: PyTree) -> dict[str, tuple[int, ...]]:
        return self.counts.shapes(row) | {"inflation": (1 + len(self._columns(row[0].size)),)}

    def labels(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        slopes = self.linear.names(row, columns)[int(self.linear.intercept) :]
        own = "intercept", *(slopes[j] for j in self._columns(row[0].size))
        return (*self.family.extras, *(f"inflation.{name}" for name in own))

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        def chance(row: PyTree) -> tuple[Array, Array]:
            return jax.nn.sigmoid(self._odds(row[0], theta))[None], jnp.ones(1, int)

        if not moments(chance).item() < 1e-5:
            return self.counts.cause(theta, blame, moments)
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


def _deflated(eta: Array, odds: Array) -> Array:
    """The mean count, where `odds` are the log odds of an extra zero."""
    return jnp.exp(eta) * jax.nn.sigmoid(-odds)


MEANS["zero_inflated"] = Mean(lambda eta: _deflated(eta[0], eta[1]), "log", has_extras=True)


def negative_binomial(
    *, intercept: bool = False, l2: float = 0.0, l1: float = 0.0
) -> NegativeBinomialCounts:
    """Counts with mean μ = exp(x·β) and variance μ + dispersion·μ², on (X, y) or (X, y, offset).

    θ is a dict of "coef" and "dispersion". For a known dispersion, use `glm`. `l2` and `l1`
    penalise the slopes, as in `least_squares`.
    """
    return NegativeBinomialCounts(poisson(l2, intercept, l1=l1))


def zero_inflated(
    family: str = "poisson",
    *,
    inflation: Sequence[int] | str = (),
    intercept: bool = False,
    l2: float = 0.0,
    l1: float = 0.0,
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
    families = {"poisson": PoissonCounts, "negative_binomial": NegativeBinomialCounts}
    check_choice(family, "family", tuple(families))
    linear = poisson(l2, intercept, l1=l1)
    if isinstance(inflation, str) or np.ndim(inflation) != 1:
        if inflation != "all":
            raise ValueError(f'`inflation` is "all" or a list of columns, not {inflation!r}.')
        return ZeroInflated(linear, families[family], None)
    for column in inflation:
        check_count(column, "inflation", least=0)
    return ZeroInflated(linear, families[family], tuple(map(int, inflation)))
