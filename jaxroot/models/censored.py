"""Regressions for a response that is sometimes known only to lie beyond a point."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jax.scipy.stats import norm

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_choice
from jaxroot.core.control import known
from jaxroot.core.layout import theta_of
from jaxroot.core.pytrees import settings, static
from jaxroot.models.families import ERRORS
from jaxroot.models.forms import MEANS, Form, Mean
from jaxroot.models.parametric import Parametric, checked, is_all_seen
from jaxroot.models.regression import least_squares


@settings
@dataclass(frozen=True)
class Tobit(Parametric):
    lower: float = static(-np.inf)
    upper: float = static(np.inf)

    form = Form(link=lambda model: "tobit")

    @property
    def limits(self) -> tuple[float, float]:
        return self.lower, self.upper

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        z = (jnp.clip(y, self.lower, self.upper) - eta) / theta["scale"]
        z = z * jnp.where(y <= self.lower, -1, 1)
        is_exact = (y > self.lower) & (y < self.upper)
        return ERRORS["lognormal"].log_likelihood(z, theta["scale"], is_exact)

    def expected(self, eta: Array, theta: PyTree) -> Array:
        def excess(gap: Array) -> Array:
            """E[max(gap + σ·ε, 0)]."""
            z = gap / theta["scale"]
            return gap * special.ndtr(z) + theta["scale"] * norm.pdf(z)

        mean = eta if self.lower == -np.inf else self.lower + excess(eta - self.lower)
        return mean if self.upper == np.inf else mean - excess(eta - self.upper)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        return _location_and_scale(self, row, theta, jnp.clip(row[1], self.lower, self.upper))

    def recode(self, y: Array, whole: bool) -> Array:
        y = super().recode(y, whole)
        if is_all_seen(y, whole) and np.all((y <= self.lower) | (y >= self.upper)):
            raise ValueError(
                f"Every y is censored: none lies between {self.lower} and {self.upper}. Check the "
                'limits, or fit models.glm("binomial", "probit") to the side that y is on.'
            )
        return y


@settings
@dataclass(frozen=True)
class AFT(Parametric):
    distribution: str = static("weibull")

    form = Form(outcome="times", link=lambda model: model.distribution)

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        log_time, event = jnp.log(y[0].astype(eta.dtype)), y[1]
        z = (log_time - eta) / theta["scale"]
        value = ERRORS[self.distribution].log_likelihood(z, theta["scale"], event == 1)
        return value - event * log_time

    def expected(self, eta: Array, theta: PyTree) -> Array:
        return jnp.exp(eta) * ERRORS[self.distribution].mean_of_exp(theta["scale"])

    def survival(self, theta: PyTree, X: Array, times: Array, offset: Array = None) -> Array:
        """The chance of outliving each of `times`, as a (rows, times) array."""
        times = checked(xp.atleast_1d(times), lambda t: t >= 0, "No time is negative", "one")
        gaps = jnp.log(times) - self.linear_predictor(theta, X, offset)[:, None]
        scale = theta_of(theta)["scale"]
        return jnp.exp(ERRORS[self.distribution].log_survival(gaps / scale))

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        return _location_and_scale(self, row, theta, jnp.log(row[1][0].astype(theta["coef"].dtype)))

    def recode(self, y: Array, whole: bool) -> Array:
        if y.shape[1:] != (2,):
            raise ValueError(
                f"y must have the two columns (time, event), but has shape {y.shape}. Join them "
                "with np.column_stack. Intervals (start, stop] need a Cox model."
            )
        time = checked(y[:, 0], lambda t: t > 0, "Times must be positive", "the time")
        rule = "An event is 1, and a censored time 0"
        event = checked(y[:, 1], lambda e: (e == 0) | (e == 1), rule, "the event")
        if is_all_seen(y, whole) and not event.any():
            raise ValueError("There are no events: every time is censored. An event is marked 1.")
        return jnp.column_stack([time, event]) if known(y) is None else y


def tobit(
    lower: float | None = None,
    upper: float | None = None,
    *,
    intercept: bool = False,
    l2: float = 0.0,
    l1: float = 0.0,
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
    return Tobit(least_squares(l2, intercept, l1=l1), float(low), float(high))


def aft(
    distribution: str = "weibull", *, intercept: bool = False, l2: float = 0.0, l1: float = 0.0
) -> AFT:
    """Accelerated failure time, log T = x·β + scale·ε, on data (X, y) or (X, y, offset).

    y has the columns (time, event), where the event is 0 if the time is censored. `distribution`
    is that of T: "weibull", "lognormal" or "loglogistic". θ is a dict of "coef" and "scale".
    `l2` and `l1` penalise the slopes, as in `least_squares`.
    """
    check_choice(distribution, "distribution", tuple(ERRORS))
    return AFT(least_squares(l2, intercept, l1=l1), distribution)


def _location_and_scale(
    model: Parametric, row: PyTree, theta: PyTree, target: Array
) -> tuple[PyTree, None]:
    """Least squares that takes no notice of censoring. Too wide a scale is the safer error."""
    value, residual = model.least_squares(row, theta, target)
    return {"coef": value, "scale": 1.5 * jnp.abs(residual) - theta["scale"]}, None


def _expected(model: Parametric, eta: Array) -> Array:
    return model.expected(eta[0], {"scale": eta[1]})


@functools.cache  # so that equal limits share a compiled program
def _tobit_mean(lower: float, upper: float) -> Mean:
    function = functools.partial(_expected, tobit(lower, upper))
    return Mean(function, has_extras=True, between=_tobit_mean)


MEANS["tobit"] = _tobit_mean(-np.inf, np.inf)
for _name, _errors in ERRORS.items():
    MEANS[_name] = Mean(functools.partial(_expected, aft(_name)), "log", True, errors=_errors)
