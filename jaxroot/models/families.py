"""Links and exponential families, as functions of one row's predictor η."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy import special

from jaxroot.core.arrays import Array, Scalar
from jaxroot.data.cpu import by_rows
from jaxroot.equations.estimable import Encoded, LogLikelihood


class Link(NamedTuple):
    mean: Callable[[Array], Array]  # μ(η)
    predictor: Callable[[Array], Array]  # η(μ)
    log_mean: Callable[[Array], Array]  # NaN where μ would be negative
    # For probabilities: log(1 − μ), and the slopes of log μ and −log(1 − μ), all kept accurate
    # in the tails, where their textbook forms are 0/0.
    log_rest: Any = None
    slopes: Any = None


def _probit_slopes(eta: Array) -> tuple[Array, Array]:
    log_density = -(eta**2 + float(np.log(2 * np.pi))) / 2
    above, below = (jnp.exp(log_density - special.log_ndtr(z)) for z in (eta, -eta))
    return above, below


def _hazard(eta: Array) -> Array:
    return jnp.exp(jnp.clip(eta, -30, 30))


def _cloglog_slopes(eta: Array) -> tuple[Array, Array]:
    hazard = _hazard(eta)
    return hazard * jnp.exp(-hazard) / -jnp.expm1(-hazard), jnp.exp(jnp.minimum(eta, 30))


def _identity_slopes(eta: Array) -> tuple[Array, Array]:
    # Beyond 0 and 1 the formulas have roots of their own, which are no probabilities.
    valid = jnp.where((eta > 0) & (eta < 1), 1, jnp.nan)
    return valid / eta, valid / (1 - eta)


def _log_slopes(eta: Array) -> tuple[Array, Array]:
    return jnp.ones_like(eta), jnp.where(eta < 0, 1, jnp.nan) * jnp.exp(eta) / -jnp.expm1(eta)


UNBOUNDED = "logit", "probit", "cloglog"  # the links that make a probability of every η
LINKS = {
    "identity": Link(
        lambda eta: eta, lambda mean: mean, jnp.log, lambda eta: jnp.log1p(-eta), _identity_slopes
    ),
    "log": Link(
        jnp.exp, jnp.log, lambda eta: eta, lambda eta: jnp.log(-jnp.expm1(eta)), _log_slopes
    ),
    "sqrt": Link(jnp.square, jnp.sqrt, lambda eta: 2 * jnp.log(eta)),
    "inverse": Link(jnp.reciprocal, jnp.reciprocal, lambda eta: -jnp.log(eta)),
    "inverse_squared": Link(jax.lax.rsqrt, lambda mean: mean**-2, lambda eta: -jnp.log(eta) / 2),
    "logit": Link(
        jax.nn.sigmoid,
        special.logit,
        jax.nn.log_sigmoid,
        lambda eta: jax.nn.log_sigmoid(-eta),
        lambda eta: (jax.nn.sigmoid(-eta), jax.nn.sigmoid(eta)),
    ),
    "probit": Link(
        special.ndtr,
        special.ndtri,
        special.log_ndtr,
        lambda eta: special.log_ndtr(-eta),
        _probit_slopes,
    ),
    "cloglog": Link(
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        lambda mean: jnp.log(-jnp.log1p(-mean)),
        lambda eta: jnp.log(-jnp.expm1(-_hazard(eta))) + jnp.minimum(eta + 30, 0),
        lambda eta: -jnp.exp(jnp.minimum(eta, 30)),
        _cloglog_slopes,
    ),
}
_RESPONSES: dict[str, Callable[[Array], Array]] = {
    "numbers": lambda y: y == y,
    "not negative": lambda y: y >= 0,
    "positive": lambda y: y > 0,
    "between 0 and 1": lambda y: (y >= 0) & (y <= 1),
}


class DensitySums(NamedTuple):
    """Over the observations. All but `n` and `log_weight` are weighted."""

    n: float
    log_weight: float
    weight: float
    loss: float
    constant: float
    log_y: float


def slope(function: Callable[[Array], Array], eta: Array) -> tuple[Array, Array]:
    """A function's value and derivative."""
    return jax.jvp(function, (eta,), (jnp.ones_like(eta),))


class Family:
    """`score` is (y − μ)·μ′/V(μ), which is affine in y, and `loss` its negative integral."""

    links: tuple[str, ...] = ("log", "identity", "sqrt", "inverse", "inverse_squared")
    canonical: str | None = None  # the link whose curvature does not depend on y
    responses = "not negative"
    free_dispersion = True
    has_density = True

    def __init__(self, link: Link = LINKS["identity"], shape: Scalar = 1.0) -> None:
        self.link, self.shape = link, shape

    @classmethod
    def allows(cls, y: Array) -> Array:
        return _RESPONSES[cls.responses](y)

    def variance(self, mean: Array) -> Array:
        raise NotImplementedError

    def loss(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError

    def score(self, eta: Array, y: Array) -> Array:
        return -slope(lambda eta: self.loss(eta, y), eta)[1]

    def constant(self, y: np.ndarray, trials: np.ndarray) -> Scalar:
        """The part of each row's log density that `loss` leaves out, for a dispersion of 1."""
        return 0

    def loglik(self, sums: DensitySums) -> float:
        """As R's `logLik` gives it, with any free dispersion estimated from the `sums`."""
        return sums.constant - sums.loss

    def fitted(
        self, loss: Callable[..., Array], blocks: Iterable[tuple[Array, Encoded]]
    ) -> LogLikelihood | None:
        """From each block's η and rows. None if there are none, or a count is not whole."""
        parts = [self._sums(loss, eta, rows) for eta, rows in blocks]
        value = self.loglik(DensitySums(*np.sum(parts, axis=0))) if parts else np.nan
        return None if np.isnan(value) else LogLikelihood(float(value), int(self.free_dispersion))

    def _sums(self, loss: Callable[..., Array], eta: np.ndarray, rows: Encoded) -> DensitySums:
        ones, y = np.ones(len(eta)), np.asarray(rows.y, float).reshape(-1)
        given = rows.weights, rows.frequency, rows.trials
        weight, count, trials = (ones if x is None else np.asarray(x, float) for x in given)
        losses = by_rows(_of_row, loss, (eta if eta.shape[1] > 1 else eta[:, 0], y))
        # R reads a binomial's weights as its trials, unless those are given.
        constant = self.constant(y, weight if rows.trials is None else trials)
        weight = weight * trials
        terms = ones, np.log(weight), *(weight * x for x in (1, losses, constant, np.log(y)))
        used = (weight > 0) & (count > 0)
        return DensitySums(*(np.sum(count * term, where=used) for term in terms))


def _of_row(loss: Callable[..., Array], row: tuple[Array, Array]) -> Array:
    return jnp.sum(loss(*row))


class Gaussian(Family):
    links = ("identity", "log", "inverse", "sqrt")
    canonical = "identity"
    responses = "numbers"

    def variance(self, mean: Array) -> Array:
        return jnp.ones_like(mean)

    def loss(self, eta: Array, y: Array) -> Array:
        return (y - self.link.mean(eta)) ** 2 / 2

    def loglik(self, sums: DensitySums) -> float:
        variance = 2 * sums.loss / sums.n
        return (sums.log_weight - sums.n * (np.log(2 * np.pi * variance) + 1)) / 2


class Binomial(Family):
    links = (*UNBOUNDED, "log", "identity")
    canonical = "logit"
    responses = "between 0 and 1"
    free_dispersion = False

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def loss(self, eta: Array, y: Array) -> Array:
        return -y * self.link.log_mean(eta) - (1 - y) * self.link.log_rest(eta)

    def score(self, eta: Array, y: Array) -> Array:
        up, down = self.link.slopes(eta)
        return y * up - (1 - y) * down

    def constant(self, y: np.ndarray, trials: np.ndarray) -> Array:
        mixed, ways = (y > 0) & (y < 1), np.zeros_like(y)
        y, trials = y[mixed], trials[mixed]
        failures = _log_factorial(trials - trials * y)
        ways[mixed] = (_log_factorial(trials) - _log_factorial(trials * y) - failures) / trials
        return ways


class Multinomial(Family):
    """A classifier has the loss, which is the whole of minus the log density."""

    free_dispersion = False


class Poisson(Family):
    canonical = "log"
    free_dispersion = False

    def variance(self, mean: Array) -> Array:
        return mean

    def loss(self, eta: Array, y: Array) -> Array:
        log_mean = self.link.log_mean(eta)
        return jnp.exp(log_mean) - y * log_mean

    def constant(self, y: np.ndarray, trials: np.ndarray) -> Array:
        return -_log_factorial(y)


class QuasiPoisson(Poisson):
    free_dispersion = True
    has_density = False


class NegativeBinomial(Family):
    free_dispersion = False

    def variance(self, mean: Array) -> Array:
        return mean + self.shape * mean**2

    def loss(self, eta: Array, y: Array) -> Array:
        odds = self.link.log_mean(eta) + jnp.log(self.shape)
        return y * jax.nn.softplus(-odds) + jax.nn.softplus(odds) / self.shape

    def constant(self, y: np.ndarray, trials: np.ndarray) -> Array:
        size = 1 / float(self.shape)
        return scipy.special.gammaln(y + size) - scipy.special.gammaln(size) - _log_factorial(y)


class Tweedie(Family):
    """V = μᵖ with 1 < p < 2."""

    has_density = False  # in closed form

    def variance(self, mean: Array) -> Array:
        return mean**self.shape

    def loss(self, eta: Array, y: Array) -> Array:
        log_mean, p = self.link.log_mean(eta), self.shape
        # Under separation the mean of some zeros underflows, which would give 0·∞.
        floored = jnp.maximum(log_mean, jnp.where(y == 0, -40, -np.inf))
        return jnp.exp((2 - p) * log_mean) / (2 - p) - y * jnp.exp((1 - p) * floored) / (1 - p)


class Steep(Tweedie):
    """V = μᵖ with p > 2, which puts no mass at zero."""

    responses = "positive"


class InverseGaussian(Steep):
    has_density = True

    def constant(self, y: np.ndarray, trials: np.ndarray) -> Array:
        return -0.5 / y

    def loglik(self, sums: DensitySums) -> float:
        dispersion = 2 * (sums.loss - sums.constant) / sums.weight
        return -(sums.weight * (np.log(2 * np.pi * dispersion) + 1) + 3 * sums.log_y) / 2


class Gamma(Steep):
    canonical = "inverse"
    has_density = True

    def loss(self, eta: Array, y: Array) -> Array:
        log_mean = self.link.log_mean(eta)
        return y * jnp.exp(-log_mean) + log_mean

    def loglik(self, sums: DensitySums) -> float:
        """R takes the dispersion to be the mean deviance."""
        half_deviance = sums.loss - sums.log_y - sums.weight
        shape = sums.weight / half_deviance / 2
        normaliser = shape * np.log(shape) - scipy.special.gammaln(shape)
        return sums.weight * normaliser - shape * (half_deviance + sums.weight) - sums.log_y


def _log_factorial(count: np.ndarray) -> np.ndarray:
    """NaN for a count that is not whole, which has no probability."""
    is_whole = np.isclose(count, np.round(count), rtol=1e-6, atol=1e-3)
    return np.where(is_whole, scipy.special.gammaln(np.round(count) + 1), np.nan)
