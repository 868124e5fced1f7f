"""Regressions for a response that is sometimes known only to lie beyond a point."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jax.scipy.stats import norm
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, xp
from jaxroot.core.checks import check_choice
from jaxroot.core.control import as_numbers, insist, known
from jaxroot.core.pytrees import settings, static, theta_of
from jaxroot.equations.estimable import MeanForm
from jaxroot.models.checks import check_each, is_flag
from jaxroot.models.parametric import Parametric

_FAR = 1e4  # stands for infinity, at which a log density would be NaN


class ErrorDistribution(NamedTuple):
    """That of ε in y = η + σ·ε."""

    log_density: Callable[[Array], Array]
    log_survival: Callable[[Array], Array]
    mean_of_exp: Callable[[Scalar], Array]  # E[exp(σ·ε)]

    def survival(self, z: np.ndarray) -> np.ndarray:
        return np.exp(np.asarray(self.log_survival(np.clip(z, -_FAR, _FAR)), float))

    def density(self, z: np.ndarray) -> np.ndarray:
        return np.exp(np.asarray(self.log_density(np.clip(z, -_FAR, _FAR)), float))

    def log_likelihood(self, z: Array, scale: Array, is_exact: Array) -> Array:
        return jnp.where(is_exact, self.log_density(z) - jnp.log(scale), self.log_survival(z))


ERRORS = {
    "weibull": ErrorDistribution(
        lambda z: z - jnp.exp(z), lambda z: -jnp.exp(z), lambda s: jnp.exp(special.gammaln(1 + s))
    ),
    "lognormal": ErrorDistribution(
        norm.logpdf, lambda z: special.log_ndtr(-z), lambda s: jnp.exp(s**2 / 2)
    ),
    "loglogistic": ErrorDistribution(
        lambda z: z - 2 * jax.nn.softplus(z),
        lambda z: -jax.nn.softplus(z),
        lambda s: jnp.where(s < 1, 1 / jnp.sinc(s), jnp.inf),
    ),
}


@settings
@dataclass(frozen=True)
class Tobit(Parametric):
    limits: tuple[float, float] = static((-np.inf, np.inf))

    mean_name, mean_needs = "tobit", "scale"

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        lower, upper = self.limits
        z = (jnp.clip(y, lower, upper) - eta) / theta["scale"] * jnp.where(y <= lower, -1, 1)
        return ERRORS["lognormal"].log_likelihood(z, theta["scale"], (y > lower) & (y < upper))

    def expected(self, eta: Array, scale: Scalar = 1.0) -> Array:
        def excess(gap: Array) -> Array:
            """E[max(gap + σ·ε, 0)]."""
            return gap * special.ndtr(gap / scale) + scale * norm.pdf(gap / scale)

        lower, upper = self.limits
        mean = eta if lower == -np.inf else lower + excess(eta - lower)
        return mean if upper == np.inf else mean - excess(eta - upper)

    def mean_form(self, theta: PyTree, names: Sequence[str], columns: Sequence[str]) -> MeanForm:
        return replace(super().mean_form(theta, names, columns), limits=self.limits)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        return _location_and_scale(self, row, theta, jnp.clip(row[1], *self.limits))

    def check(self, y: Array, whole: bool) -> None:
        (lower, upper), y = self.limits, np.asarray(y)
        if whole and np.all((y <= lower) | (y >= upper)):
            raise ValueError(
                f"Every y is censored: none lies between {lower} and {upper}. Check the limits, or "
                'fit models.glm("binomial", "probit") to the side that y is on.'
            )


@settings
@dataclass(frozen=True)
class AFT(Parametric):
    distribution: str = static("weibull")

    outcome, link, mean_needs, interval_scale = "times", "log", "scale", "log"

    @property
    def mean_name(self) -> str:
        return self.distribution

    @property
    def errors(self) -> ErrorDistribution:
        return ERRORS[self.distribution]

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        log_time, event = jnp.log(y[0].astype(eta.dtype)), y[1]
        z = (log_time - eta) / theta["scale"]
        return self.errors.log_likelihood(z, theta["scale"], event == 1) - event * log_time

    def expected(self, eta: Array, scale: Scalar = 1.0) -> Array:
        return jnp.exp(eta) * self.errors.mean_of_exp(scale)

    def survival(
        self, theta: PyTree, X: ArrayLike, times: ArrayLike, offset: ArrayLike | None = None
    ) -> Array:
        """The chance of outliving each of `times`, as a (rows, times) array."""
        times = xp.atleast_1d(as_numbers(times))
        insist(~xp.any(times < 0), lambda: ValueError(f"A time is negative: {times.min()}."))
        gaps = jnp.log(times) - self.linear_predictor(theta, X, offset)[:, None]
        return jnp.exp(self.errors.log_survival(gaps / theta_of(theta)["scale"]))

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        return _location_and_scale(self, row, theta, jnp.log(row[1][0].astype(theta["coef"].dtype)))

    def recode(self, y: Array, whole: bool) -> Array:
        if y.shape[1:] != (2,):
            raise ValueError(
                f"y must have the two columns (time, event), but has shape {y.shape}. Join them "
                "with np.column_stack. Intervals (start, stop] need a Cox model."
            )
        return y

    def check(self, y: Array, whole: bool) -> None:
        time, event = np.asarray(y).T
        check_each(time, lambda time: time > 0, "Times must be positive", "the time")
        check_each(event, is_flag, "An event is 1, and a censored time 0", "the event")
        if whole and not event.any():
            raise ValueError("There are no events: every time is censored. An event is marked 1.")

    def spoil(self, y: Array, whole: bool) -> Array:
        return jnp.where((y[:, :1] > 0) & is_flag(y[:, 1:]), y, jnp.nan)


def tobit(
    lower: float | None = None,
    upper: float | None = None,
    *,
    intercept: bool = False,
    l2: ArrayLike = 0.0,
    l1: Scalar = 0.0,
) -> Tobit:
    """Normal regression on data (X, y) or (X, y, offset), where y is censored at the limits.

    A y at or beyond a limit counts as censored there. θ is a dict of "coef" and of "scale", the
    standard deviation of the noise. `predict` gives the mean of the censored y.
    `l2` and `l1` penalise the slopes, as in `least_squares`.
    """
    low, high = -np.inf if lower is None else lower, np.inf if upper is None else upper
    if known((low, high)) is None or np.ndim(low) or np.ndim(high):
        raise TypeError("`lower` and `upper` must each be one plain number, or None.")
    if not low < high:
        raise ValueError(f"`lower` must be below `upper`, but they are {lower} and {upper}.")
    return Tobit((float(low), float(high)), intercept=intercept, l2=l2, l1=l1)


def aft(
    distribution: str = "weibull", *, intercept: bool = False, l2: ArrayLike = 0.0, l1: Scalar = 0.0
) -> AFT:
    """Accelerated failure time, log T = x·β + scale·ε, on data (X, y) or (X, y, offset).

    y has the columns (time, event), where the event is 0 if the time is censored. `distribution`
    is that of T: "weibull", "lognormal" or "loglogistic". θ is a dict of "coef" and "scale".
    `l2` and `l1` penalise the slopes, as in `least_squares`.
    """
    check_choice(distribution, "distribution", tuple(ERRORS))
    return AFT(distribution, intercept=intercept, l2=l2, l1=l1)


def _location_and_scale(
    model: Parametric, row: PyTree, theta: PyTree, target: Array
) -> tuple[PyTree, None]:
    """Least squares that takes no notice of censoring. Too wide a scale is the safer error."""
    value, residual = model.least_squares(row, theta, target)
    return {"coef": value, "scale": 1.5 * jnp.abs(residual) - theta["scale"]}, None
