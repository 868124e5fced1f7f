"""What the regressions with a log density share, and the simplest of them: beta regression."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import RowError
from jaxroot.core.control import as_numbers, known, surely
from jaxroot.core.layout import HasTheta, Layout, theta_of
from jaxroot.core.pytrees import settings, static
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.density import Density
from jaxroot.equations.penalty import Shrinkable
from jaxroot.models.forms import MEANS, Form, with_extras
from jaxroot.models.linear import LinearModel, as_vector, ridge
from jaxroot.models.regression import least_squares

# A sum of log Γ loses its digits when an argument is large. The ratios below keep them, in float32
# too, by Stirling's series eight steps up. They have no branch, which the solver would have to
# search for a discontinuity.
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360


@dataclass(frozen=True)
class Parametric(Density, Shrinkable):
    """On data (X, y) or (X, y, offset). θ is a dict of "coef" and of the entries in `extras`.

    A subclass gives `log_density`, and a `start`: an easier equation whose root is near its own.
    """

    linear: LinearModel  # for its predictor and its penalties
    _: KW_ONLY
    had_l1: bool = static(False)

    # They sort after "coef", so follow it in a table.
    extras: ClassVar[tuple[str, ...]] = ("scale",)
    form: ClassVar[Form]

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        raise NotImplementedError

    def expected(self, eta: Array, theta: PyTree) -> Array:
        """The mean of y."""
        raise NotImplementedError

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array | None]:
        raise NotImplementedError

    def recode(self, y: Array, whole: bool) -> Array:
        """Check the responses, and return them as `log_density` wants them."""
        return as_vector(y, "y")

    def labels(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        """The names of the parameters that follow the coefficients."""
        return self.extras

    def shapes(self, row: PyTree) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.extras, ())

    def logpdf(self, row: PyTree, theta: PyTree) -> Array:
        return self.log_density(self.eta(row, theta), row[1], theta)

    def with_loss(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array | None]:  # type: ignore[override]
        value, loss = super().with_loss(row, theta)
        self.refuse_l1()
        first = int(self.linear.intercept)
        gradient, penalty = ridge(self.l2, theta["coef"][first:])
        return value | {"coef": value["coef"] - jnp.pad(gradient, (first, 0))}, loss + penalty

    def loglik(self, theta: PyTree, data: PyTree) -> Array:
        """The sum of the log densities, each times its weights. θ may be a `Solution`."""
        return Density.loglik(self._with(l1=0.0, l2=0.0), theta, data)

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    @property
    def l1(self) -> float:  # type: ignore[override]
        return self.linear.l1

    @property
    def l2(self) -> Array:
        return self.linear.l2

    def without_l1(self) -> Model:
        return replace(self._with(l1=0.0), had_l1=True)

    def slopes(self, layout: Layout) -> slice:
        return slice(int(self.linear.intercept), layout.shapes[0][0])

    def eta(self, row: PyTree, theta: PyTree) -> Array:
        return self.linear._eta(row, theta["coef"])

    def mean(self, row: PyTree, theta: PyTree) -> Array:
        """The mean of y in one row, whose own y is not read."""
        return self.expected(self.eta(row, theta), theta)

    def mean_places(self, places: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """The coefficients' `places` in θ, and the others' if the mean depends on those."""
        has_extras = MEANS[self.form.link(self)].has_extras  # type: ignore[misc]
        return with_extras(places, np.arange(len(places), len(names))) if has_extras else places

    def linear_predictor(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """η for each row of X. `theta` may be a `Solution`."""
        if isinstance(theta, HasTheta):
            names = getattr(theta, "names", ())
            self.linear._check_columns(names[: theta_of(theta)["coef"].size], X)
        return self.linear.linear_predictor(theta_of(theta)["coef"], X, offset)

    def predict(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """The mean of y for each row of X."""
        return self.expected(self.linear_predictor(theta, X, offset), theta_of(theta))

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        return self.linear.checked_rows(rows, lambda y: self.recode(y, whole))

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        coef, shapes = self.linear.complete(row, None), self.shapes(row)
        if theta is None:
            return {"coef": coef} | {name: np.zeros(shape) for name, shape in shapes.items()}
        if isinstance(theta, Mapping) and set(theta) == {"coef", *shapes}:
            extras = {name: as_numbers(theta[name]) for name in shapes}
            if {name: value.shape for name, value in extras.items()} == shapes:
                return {"coef": self.linear.complete(row, theta["coef"])} | extras
        raise ValueError(f"θ must be a dict with the shapes { ({'coef': coef.shape} | shapes) }.")

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        return (*self.linear.names(row, columns), *self.labels(row, columns))

    def structure(self, layout: Layout) -> Structure:
        is_penalised = self.had_l1 or surely(xp.any(self.l2 > 0))

        def flat(model: Parametric, row: PyTree, theta: PyTree) -> tuple[Array, ...]:
            if is_penalised:  # a fit of all the columns may be exact, and leave no scale
                model, row = model._with(l2=1.0), (jnp.zeros_like(row[0]), *row[1:])
            value, loss = model.start(row, theta)
            value = layout.flatten_equations(value)
            return (value,) if loss is None else (value, loss.astype(layout.dtype))

        return Structure((Partial(flat, self),))

    def least_squares(self, row: PyTree, theta: PyTree, target: Array) -> tuple[Array, Array]:
        """For a `start`: the equation that regresses `target` on x, and its residual."""
        residual = target - self.eta(row, theta)
        return self.linear._penalised(row, theta["coef"], residual, None)[0], residual

    def _with(self, **penalties: float) -> "Parametric":
        return replace(self, linear=replace(self.linear, **penalties))  # type: ignore[arg-type]


def checked(values: Array, allows: PyTree, rule: str, what: str = "y") -> Array:
    """Refuse the first value that `allows` does not. A traced one can only spoil the sum."""
    if known(values) is None:
        return jnp.where(allows(values), values, jnp.nan)
    if values.dtype.kind in "biuf":  # text and NaN are refused later, as they are for any H
        numbers = np.asarray(values)
        if (bad := np.flatnonzero(~allows(numbers) & np.isfinite(numbers))).size:
            raise RowError(f"{rule}, but {what} is {numbers[bad[0]]}", bad[0], ".")
    return values


def is_all_seen(y: Array, whole: bool) -> bool:
    """Whether these are all the responses, as numbers that can be looked at."""
    return whole and known(y) is not None and y.dtype.kind in "biuf"


@settings
@dataclass(frozen=True)
class Beta(Parametric):
    extras: ClassVar[tuple[str, ...]] = ("precision",)
    form = Form(link=lambda model: "logit")

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        a, b = (theta["precision"] * jax.nn.sigmoid(side) for side in (eta, -eta))
        return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - log_beta(a, b)

    def expected(self, eta: Array, theta: PyTree) -> Array:
        return jax.nn.sigmoid(eta)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        """Least squares on the logits, whose variance is about 1/(precision·y·(1 − y))."""
        y = row[1].astype(theta["coef"].dtype)
        value, residual = self.least_squares(row, theta, logit(y))
        return {
            "coef": value,
            "precision": 1 - theta["precision"] * residual**2 * y * (1 - y),
        }, None

    def recode(self, y: Array, whole: bool) -> Array:
        rule = 'y must lie strictly between 0 and 1 (models.glm("binomial") takes both ends)'
        return checked(super().recode(y, whole), lambda y: (y > 0) & (y < 1), rule)


def beta(*, intercept: bool = False, l2: float = 0.0, l1: float = 0.0) -> Beta:
    """Regression for a share strictly between 0 and 1, on data (X, y) or (X, y, offset).

    Its mean is μ = sigmoid(x·β), and its variance μ·(1 − μ)/(1 + precision). θ is a dict of "coef"
    and "precision". `l2` and `l1` penalise the slopes, as in `least_squares`.
    """
    return Beta(least_squares(l2, intercept, l1=l1))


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
    below, j = (1 / mean + alpha) * (y + 1), jnp.arange(8, dtype=y.dtype)
    odds, excess = (1 + (y + 8) * alpha) / below, (1 + 7 * alpha - (y + 1) / mean) / below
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


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    return coefficients[0] + (x * _polynomial(coefficients[1:], x) if coefficients[1:] else 0)
