"""Generalised linear models."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.checks import check_positive
from jaxroot.core.control import known
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.estimable import Outcome
from jaxroot.models import families
from jaxroot.models.checks import average, check_each
from jaxroot.models.linear import LinearModel

# Each family, its default link, and the p of V = μᵖ where that is fixed.
_FAMILIES: dict[str, tuple[type[families.Family], str, float | None]] = {
    "gaussian": (families.Gaussian, "identity", None),
    "binomial": (families.Binomial, "logit", None),
    "poisson": (families.Poisson, "log", None),
    "negative_binomial": (families.NegativeBinomial, "log", None),
    "gamma": (families.Gamma, "inverse", 2.0),
    "inverse_gaussian": (families.InverseGaussian, "inverse_squared", 3.0),
    "tweedie": (families.Tweedie, "log", None),
}

_AT_BOUND = 1e-4  # how near to 0 or 1 a probability comes, where a search is stopped by it


@settings
@dataclass(frozen=True)
class GLM(LinearModel):
    family: type[families.Family] = static(families.Gaussian)
    link: str = static("identity")
    shape: Scalar | None = None  # the negative binomial's α, or the p of V = μᵖ
    level: Array | None = None  # the mean of y, where the start needs it

    @property
    def is_discrete(self) -> bool:
        return not self.family.free_dispersion

    @property
    def outcome(self) -> Outcome:  # type: ignore[override]
        return "shares" if self.family is families.Binomial else "numbers"

    @property
    def density(self) -> families.Family | None:
        return self._family if self.family.has_density else None

    @property
    def _family(self) -> families.Family:
        return self.family(families.LINKS[self.link], 1.0 if self.shape is None else self.shape)

    def score(self, eta: Array, y: Array) -> Array:
        # An impossible response that is traced cannot be refused, so must spoil the sum.
        return self._family.score(eta, jnp.where(self.family.allows(y), y, jnp.nan))

    def loss(self, eta: Array, y: Array) -> Array:
        return self._family.loss(eta, y.astype(eta.dtype))

    def check(self, y: Array, whole: bool) -> None:
        rule = f"The responses of this family must be {self.family.responses}"
        check_each(y, self.family.allows, rule)

    def has_unique_root(self) -> bool:
        return super().has_unique_root() and self.is_convex

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        if self.is_convex:
            return self
        return replace(self, level=average(moments, lambda row: row[1]))

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        def is_at_bound(row: PyTree) -> Array:
            mean = self.mean(row, theta)
            return ~((mean < 1 - _AT_BOUND) & ((mean > _AT_BOUND) | (self.link == "log")))

        if self.outcome != "shares" or self.is_convex or not average(moments, is_at_bound) > 0:
            return super().cause(theta, blame, moments)
        instead = "poisson()" if self.link == "log" else "least_squares()"
        return (
            f"No root was found: with the {self.link} link the search reaches a probability of 0 "
            f"or 1 in some row, and the best fit may lie there. models.{instead} estimates the "
            "same coefficients with no such bound, and its robust standard errors hold."
        )

    def structure(self, layout: Layout) -> Structure:
        if self.level is None:
            return super().structure(layout)
        return Structure((Partial(GLM._flat, self, self.level),), unique=self.has_unique_root())

    def likelihood(self) -> Likelihood:
        dispersion = Partial(GLM.dispersion, self) if self.family.free_dispersion else None
        return Likelihood(self.l2, dispersion, Partial(GLM.information, self))

    def dispersion(self, row: PyTree, theta: Array) -> Array:
        """The squared Pearson residual."""
        mean = self.mean(row, theta)
        return (row[1] - mean) ** 2 / self._family.variance(mean)

    def information(self, row: PyTree, theta: Array) -> Array:
        """A function like H whose Jacobian is minus the expected information."""
        eta = self.eta(row, theta)
        return self.along(row, theta, -lax.stop_gradient(self.expected_curvature(eta)) * eta)[0]

    def expected_curvature(self, eta: Array) -> Array:
        """The mean over y of −∂score/∂η."""
        per_response = families.slope(lambda y: self._family.score(eta, y), jnp.ones_like(eta))[1]
        return per_response * families.slope(self._family.link.mean, eta)[1]

    @property
    def is_convex(self) -> bool:
        """Whether the loss is defined and convex for every η, so that zero is a safe start."""
        if self.family is families.Gaussian:
            return self.link == "identity"
        if self.family is families.Binomial:
            return self.link in families.UNBOUNDED
        return self.link == "log" and self.family not in (families.Steep, families.InverseGaussian)

    def _flat(self, level: Array, row: PyTree, theta: Array) -> tuple[Array, Array]:
        """Least squares for the θ that predicts the mean of y in every row."""
        # A mean outside the link's range, as a Gaussian's may be, gives no better start than 1.
        target = self._family.link.predictor(level[0])
        target = jnp.where(jnp.isfinite(target), target, 1)
        error = target.astype(theta.dtype) - self.eta(row, theta)
        return self.along(row, theta, error, error**2 / 2)


def glm(
    family: str,
    link: str | None = None,
    *,
    l2: ArrayLike = 0.0,
    intercept: bool = False,
    alpha: float | None = None,
    power: float | None = None,
    l1: Scalar | None = 0.0,
) -> GLM:
    """A generalised linear model on data (X, y) or (X, y, offset).

    Args:
        family: "gaussian", "binomial", "poisson", "negative_binomial", "gamma",
            "inverse_gaussian" or "tweedie".
        link: For the binomial "logit", "probit", "cloglog", "log" or "identity"; otherwise
            "identity", "log", "sqrt", "inverse" or "inverse_squared". By default the canonical
            link, or "log" for the negative binomial and Tweedie.
        l2: Adds (l2/2)·‖θ‖² to the mean loss, which is half the mean deviance.
        intercept: Whether θ starts with an intercept, which is not penalised.
        alpha: The negative binomial's variance is μ + alpha·μ².
        power: The Tweedie variance is proportional to μ to this power: 0, or at least 1.
        l1: Adds l1·‖θ‖₁ to the mean loss.

    >>> X, y = np.ones((3, 1)), np.array([1.0, 2.0, 9.0])
    >>> model = jaxroot.models.glm("gamma", link="log")
    >>> print(model.predict(jaxroot.solve(model, (X, y)), X[:1]).round(6))
    [4.]
    """
    if family not in _FAMILIES:
        raise ValueError(f"`family` must be one of {', '.join(_FAMILIES)}, not {family!r}.")
    kind, default, shape = _FAMILIES[family]
    for name, value, owner in [("alpha", alpha, "negative_binomial"), ("power", power, "tweedie")]:
        if (value is None) == (family == owner):
            raise ValueError(f"`{name}` must be given for the {owner} family, and for no other.")
    if alpha is not None:
        check_positive(shape := alpha, "alpha")
    if power is not None:
        kind, shape = _tweedie(power), float(power)
    link = default if link is None else link
    if link not in kind.links:
        raise ValueError(
            f"The {family} family has the links {', '.join(kind.links)}: not {link!r}."
        )
    return GLM(kind, link, shape, l1=l1, l2=l2, intercept=intercept)


def poisson(l2: ArrayLike = 0.0, intercept: bool = False, *, l1: Scalar = 0.0) -> GLM:
    """Poisson regression with a log link, on data (X, y) or (X, y, log of exposure).

    `l1`, `l2` and `intercept` are as in `least_squares`.
    """
    return glm("poisson", l1=l1, l2=l2, intercept=intercept)


def _tweedie(power: float) -> type[families.Family]:
    if known(power) is None:
        raise TypeError("`power` decides which responses are possible, so cannot be traced.")
    if not (power == 0 or 1 <= power < np.inf):
        raise ValueError(f"`power` must be 0 or at least 1, not {power}.")
    named = families.Gaussian, families.QuasiPoisson, families.Gamma, families.InverseGaussian
    if power in (0, 1, 2, 3):
        return named[int(power)]
    return families.Tweedie if power < 2 else families.Steep
