"""Equations that are the score of a log density: a user's own, and a regression's."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, xp
from jaxroot.core.control import choose
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import Grouped
from jaxroot.data.stream import Stream
from jaxroot.data.tables.table import as_array
from jaxroot.data.weighted import Weighted
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.estimable import LogLikelihood
from jaxroot.equations.model import OfGroups, from_loss, keeping_loss
from jaxroot.equations.parts import Selectable
from jaxroot.equations.setup import set_up
from jaxroot.models.checks import check_each
from jaxroot.models.linear import Penalised

# A sum of log Γ loses its digits when an argument is large. The ratios below keep them, in float32
# too, by Stirling's series eight steps up. They have no branch, which the solver would have to
# search for a discontinuity.
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360


class Density(Selectable):
    """H = ∇`logpdf`, where a subclass's `logpdf(row, θ)` has all its constants."""

    def logpdf(self, row: PyTree, theta: PyTree) -> Array:
        raise NotImplementedError

    def with_loss(self, *args: PyTree) -> tuple[PyTree, Array | None]:  # type: ignore[override]
        return keeping_loss(from_loss(lambda *args: -self.logpdf(*args))).with_loss(*args)

    def likelihood(self) -> Likelihood:
        return Likelihood()

    def loglik(self, theta: PyTree, data: PyTree) -> Array:
        """The sum of `logpdf` over the rows, each times its weights. θ may be a `Solution`."""
        return -total_loss(self, theta, data)

    def aic(self, theta: PyTree, data: PyTree) -> Array:
        """Akaike's criterion, 2·(parameters − loglik)."""
        return 2 * (set_up(self, data, theta).layout.size - self.loglik(theta, data))

    def log_likelihood(
        self, theta: PyTree, data: Callable[[], PyTree], blocks: PyTree
    ) -> LogLikelihood:
        return LogLikelihood(float(self.loglik(theta, data())), 0)


@precisely
def total_loss(model: Model, theta: PyTree, data: PyTree) -> Array:
    """Over all the rows, without any penalty."""
    bare = replace(model, l1=None, l2=0.0) if isinstance(model, Penalised) else model
    setup = set_up(bare, data, theta)
    loss = setup.problem.sums(setup.theta, "loss", once=True).loss
    assert loss is not None  # only a density asks
    return loss


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Given(Density, OfGroups):
    function: Callable[..., Array]

    def logpdf(self, *args: PyTree) -> Array:  # type: ignore[override]
        value = jnp.asarray(self.function(*args))
        if value.size != 1:
            raise ValueError(f"`logpdf` must be one number for a row, but has shape {value.shape}.")
        return value


def from_likelihood(logpdf: Callable[..., Array]) -> Density:
    """The score equation of one row's log density, `logpdf(row, θ)`.

    The model has `loglik(θ, data)` and `aic(θ, data)`, and `sandwich` takes correction="model"
    for it: the inverse of the observed information.

    >>> H = jaxroot.from_likelihood(lambda x, rate: jnp.log(rate) - rate * x)
    >>> x = np.array([1.0, 2.0, 3.0])
    >>> fit = jaxroot.solve(H, x, 1.0)
    >>> print(fit.theta.round(6), H.loglik(fit, x).round(3))
    0.5 -5.079
    """
    if not callable(logpdf):
        raise TypeError(f"from_likelihood needs a function, not {type(logpdf).__name__}.")
    return _Given(logpdf)


@dataclass(frozen=True)
class Parametric(Density, Penalised):
    """A subclass gives `log_density`, and a `start`: an easier equation with a root near by."""

    _: KW_ONLY
    had_l1: bool = static(False)

    extras = ("scale",)

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        raise NotImplementedError

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array | None]:
        raise NotImplementedError

    def logpdf(self, row: PyTree, theta: PyTree) -> Array:
        return self.log_density(self.eta(row, theta["coef"]), row[1], theta)

    def with_loss(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array | None]:  # type: ignore[override]
        value, loss = super().with_loss(row, theta)
        gradient, penalty = self.ridge(theta["coef"])
        coef = value["coef"] - jnp.pad(gradient, (int(self.intercept), 0))
        return value | {"coef": coef}, loss + penalty

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    def without_l1(self) -> Model:
        return replace(self, l1=None, had_l1=True)

    def structure(self, layout: Layout) -> Structure:
        is_penalised = self.had_l1 or xp.any(self.l2 > 0)

        def flat(model: Parametric, row: PyTree, theta: PyTree) -> tuple[Array, ...]:
            # Under a penalty, a fit of all the columns may be exact, and leave no scale.
            l2, x = choose(is_penalised, (1.0, jnp.zeros_like(row[0])), (model.l2, row[0]))
            value, loss = replace(model, l2=l2).start((x, *row[1:]), theta)
            value = layout.flatten_equations(value)
            return (value,) if loss is None else (value, loss.astype(layout.dtype))

        return Structure((Partial(flat, self),))

    def least_squares(self, row: PyTree, theta: PyTree, target: Array) -> tuple[Array, Array]:
        """For a `start`: the equation that regresses `target` on x, and its residual."""
        residual = target - self.eta(row, theta["coef"])
        return self.along(row, theta["coef"], residual)[0], residual


@dataclass(frozen=True)
class Relative(Penalised):
    """A regression that compares rows with each other, so that any intercept drops out.

    It has no mean. `predict` gives exp(η): a hazard or odds, against that of a row of zeros.
    """

    constant, is_keyed, link, mean_name = "none", True, "log", "relative"

    def penalised(self, theta: Array, value: Array, loss: Array) -> tuple[Array, Array]:
        gradient, penalty = self.ridge(theta)
        return value - gradient, loss + penalty

    def structure(self, layout: Layout) -> Structure:
        return Structure(unique=self.has_unique_root(), jumps=False)

    def likelihood(self) -> Likelihood | None:
        return Likelihood(self.l2)

    def loglik(self, theta: PyTree, data: PyTree) -> float:
        """The log of the partial, or conditional, likelihood."""
        return -float(total_loss(self, theta, data))

    def log_likelihood(
        self, theta: PyTree, data: Callable[[], PyTree], blocks: PyTree
    ) -> LogLikelihood:
        batches = rows if isinstance(rows := data(), Stream) else [rows]
        return LogLikelihood(self.loglik(theta, rows), 0, sum(map(self._events, batches)) or None)

    def _events(self, data: PyTree) -> float:
        """Their number, or zero if the frequencies are not those of rows."""
        given = data if isinstance(data, Weighted) else Weighted(data)
        parts = self.by_name(given.data.data if isinstance(given.data, Grouped) else given.data)
        events = np.ravel(as_array(parts.get("event", parts.get("y")), "events")).astype(float)
        count = 1 if given.frequency is None else np.asarray(given.frequency)
        return float(np.nansum(events * count)) if np.size(count) in (1, len(events)) else 0


@settings
@dataclass(frozen=True)
class Beta(Parametric):
    link, extras = "logit", ("precision",)

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        a, b = (theta["precision"] * jax.nn.sigmoid(side) for side in (eta, -eta))
        return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - log_beta(a, b)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        """Least squares on the logits, whose variance is about 1/(precision·y·(1 − y))."""
        y = row[1].astype(theta["coef"].dtype)
        value, residual = self.least_squares(row, theta, logit(y))
        balance = 1 - theta["precision"] * residual**2 * y * (1 - y)
        return {"coef": value, "precision": balance}, None

    def check(self, y: Array, whole: bool) -> None:
        rule = 'y must lie strictly between 0 and 1 (models.glm("binomial") takes both ends)'
        check_each(y, lambda y: (y > 0) & (y < 1), rule)

    def spoil(self, y: Array, whole: bool) -> Array:
        return jnp.where((y > 0) & (y < 1), y, jnp.nan)


def beta(*, intercept: bool = False, l2: ArrayLike = 0.0, l1: Scalar = 0.0) -> Beta:
    """Regression for a share strictly between 0 and 1, on data (X, y) or (X, y, offset).

    Its mean is μ = sigmoid(x·β), and its variance μ·(1 − μ)/(1 + precision). θ is a dict of "coef"
    and "precision". `l2` and `l1` penalise the slopes, as in `least_squares`.
    """
    return Beta(intercept=intercept, l2=l2, l1=l1)


def log_beta(a: Array, b: Array) -> Array:
    """log B(a, b), which is NaN unless both are positive."""
    A, B, j = a + 8, b + 8, jnp.arange(8, dtype=jnp.result_type(a, b))
    shift = jnp.log((a + b + 2 * j) / (a + j) * ((a + b + 2 * j + 1) / (b + j))).sum()
    leading = (0.5 - A) * jnp.log1p(B / A) + (0.5 - B) * jnp.log1p(A / B)
    series = _remainder(1 / jnp.stack([A, B, A + B]))
    value = leading - jnp.log((A + B) / (2 * np.pi)) / 2 + series[0] + series[1] - series[2]
    return value + shift + 0 * jnp.log(b)


def log_negative_binomial(y: Array, eta: Array, alpha: Array) -> Array:
    """For the mean exp(η). Nothing is divided by α, so it tends smoothly to the Poisson's."""
    small, mean = alpha / (1 + 8 * alpha), jnp.exp(eta)
    inverse = 1 / jnp.where(y > 0, mean, 1)  # a zero has no use for it, and its mean may underflow
    below, j = (inverse + alpha) * (y + 1), jnp.arange(8, dtype=y.dtype)
    odds, excess = (1 + (y + 8) * alpha) / below, (1 + 7 * alpha - (y + 1) * inverse) / below
    # For large counts the odds are near 1, and for a tiny mean near 0. This holds digits at both.
    log_odds = 2 * jnp.arcsinh(excess / (2 * jnp.sqrt(odds)))
    shares = _log1p_over(jnp.stack([y * small, alpha * mean]))
    series = _remainder(jnp.stack([small / (1 + y * small), small]))
    shift = jnp.log1p(y * alpha / (1 + j * alpha)).sum()
    value = y * (log_odds + shares[0] * (1 - small / 2)) - mean * shares[1]
    # y·log(1 + y) − y − log y!
    constant = 9 - y * jnp.log1p(8 / (y + 1)) + jnp.log((y + j + 1) / (y + 9)).sum()
    constant -= jnp.log(2 * np.pi * (y + 9)) / 2 + _remainder(1 / (y + 9))
    return value + series[0] - series[1] - shift + constant + 0 * jnp.log(alpha)


def _remainder(inverse: Array) -> Array:
    """log Γ(z) less Stirling's formula, from 1/z."""
    return inverse * _polynomial(_STIRLING, inverse**2)


def _log1p_over(x: Array) -> Array:
    """log(1 + x)/x. Square roots bring 1 + x near to 1, where the series of artanh is short."""
    z, value = 1 + x, jnp.ones_like(x)
    for _ in range(6):
        z = jnp.sqrt(z)
        value *= 2 / (1 + z)
    odd = tuple(1 / k for k in range(1, 17, 2))
    return value * 2 / (1 + z) * _polynomial(odd, ((z - 1) / (z + 1)) ** 2)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Scalar:
    return coefficients[0] + (x * _polynomial(coefficients[1:], x) if coefficients[1:] else 0)
