"""Regressions that resist outliers: a quantile's, Huber's and Tukey's."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, epsilon
from jaxroot.core.checks import check_positive
from jaxroot.core.control import insist
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.equations.base import Structure
from jaxroot.models.checks import average
from jaxroot.models.linear import LinearModel, Penalised

_HUBER = 1.345
_QUARTILE = 0.6745  # of the normal distribution, rounded as in R


@settings
@dataclass(frozen=True)
class Quantile(LinearModel):
    tau: Scalar = 0.5

    def score(self, eta: Array, y: Array) -> Array:
        return self.tau - (y < eta).astype(eta.dtype)

    def loss(self, eta: Array, y: Array) -> Array:
        return jnp.maximum(self.tau * (y - eta), (self.tau - 1) * (y - eta))

    def structure(self, layout: Layout) -> Structure:
        return Structure(unique=self.has_unique_root(), jumps=True)


def quantile(
    tau: Scalar = 0.5, l2: ArrayLike = 0.0, intercept: bool = False, *, l1: Scalar = 0.0
) -> Quantile:
    """Regression for the `tau` quantile of y, on data (X, y) or (X, y, offset).

    It minimises the mean check loss. `l1`, `l2` and `intercept` are as in `least_squares`. Standard
    errors use a kernel estimate of the density of y at the quantile.

    >>> X, y = np.ones((5, 1)), np.array([1.0, 2.0, 3.0, 4.0, 100.0])
    >>> print(jaxroot.solve(jaxroot.models.quantile(0.5), (X, y)).theta.round(6))
    [3.]
    """
    error = ValueError(f"`tau` must be one number strictly between 0 and 1, not {tau}.")
    insist(np.ndim(tau) == 0 and (tau > 0) & (tau < 1), lambda: error)
    return Quantile(tau, l1=l1, l2=l2, intercept=intercept)


@settings
@dataclass(frozen=True)
class Huber(LinearModel):
    k: Scalar = _HUBER
    scale: Scalar = 1.0

    def score(self, eta: Array, y: Array) -> Array:
        return jnp.clip(y - eta, -self.k * self.scale, self.k * self.scale)

    def loss(self, eta: Array, y: Array) -> Array:
        clipped = self.score(eta, y)
        return clipped * (y - eta - clipped / 2)

    def convex(self) -> "Huber":
        """The model that gives this one its start."""
        return self

    def structure(self, layout: Layout) -> Structure:
        return Structure(restart=Partial(Huber._median, self), unique=self.has_unique_root())

    def _median(self, row: PyTree, theta: Array) -> tuple[Array, Array]:
        """The limit of a small scale, at whose root enough rows are unclipped to give A a rank."""
        residual, bound = row[1] - self.eta(row, theta), self.k * self.scale
        score = bound * (1 - 2 * (residual < 0).astype(theta.dtype))
        value, loss = self.along(row, theta, score, bound * jnp.abs(residual))
        return value.astype(theta.dtype), jnp.asarray(loss, theta.dtype)


@settings
@dataclass(frozen=True)
class Tukey(Huber):
    def score(self, eta: Array, y: Array) -> Array:
        return (y - eta) * self._room(y - eta) ** 2

    def loss(self, eta: Array, y: Array) -> Array:
        return (self.k * self.scale) ** 2 * (1 - self._room(y - eta) ** 3) / 6

    def convex(self) -> Huber:
        return Huber(_HUBER, self.scale, l2=self.l2, intercept=self.intercept)

    def structure(self, layout: Layout) -> Structure:
        return Structure((Partial(Huber.with_loss, self.convex()),))

    def _room(self, residual: Array) -> Array:
        return 1 - jnp.clip(residual / (self.k * self.scale), -1, 1) ** 2


@settings
@dataclass(frozen=True)
class WithScale(Penalised):
    """θ is {"coef": β, "scale": σ}, so the standard errors allow for σ being estimated."""

    kind: type[Huber] = static(Huber)
    k: Scalar = _HUBER
    rule: str = static("mad")

    extras = ("scale",)

    def at(self, scale: Array) -> Huber:
        """The regression with a known scale."""
        return self.kind(self.k, scale, intercept=self.intercept, l2=self.l2, l1=self.l1)

    def with_loss(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        beta, model = theta["coef"], self.at(scale := _positive(theta["scale"]))
        residual = row[1] - self.eta(row, beta)
        if self.rule == "mad":
            balance = (jnp.abs(residual) > _QUARTILE * scale).astype(beta.dtype) - 0.5
        else:
            balance = _proposal_two(residual / scale, model.convex().k)
        return {"coef": model(row, beta), "scale": balance}, None

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        beta = theta["coef"]

        def is_exact(row: PyTree) -> Array:
            size = self.eta(jax.tree.map(jnp.abs, row), jnp.abs(beta))
            return jnp.abs(row[1] - self.eta(row, beta)) <= epsilon(beta) ** 0.75 * size

        if not (share := average(moments, is_exact).item()) >= 0.5:
            return None
        return (
            f"The scale is 0: {share:.0%} of the rows are fitted exactly, by the coefficients in "
            "this solution. That leaves no scale to estimate, so give `scale=` a number."
        )

    def structure(self, layout: Layout) -> Structure:
        starts = WithScale._least_squares, WithScale._jointly_convex
        jumps = True if self.rule == "mad" else None
        return Structure(tuple(Partial(start, self) for start in starts), jumps=jumps)

    def _least_squares(self, row: PyTree, theta: PyTree) -> tuple[Array]:
        residual = row[1] - self.eta(row, theta["coef"])
        value = self.along(row, theta["coef"], residual)[0]
        return (jnp.append(value, jnp.abs(residual) - theta["scale"]),)

    def _jointly_convex(self, row: PyTree, theta: PyTree) -> tuple[Array, Array]:
        """Huber's second proposal, whose loss σ·ρ(r/σ) + σ·E[ψ²]/2 has only one minimum."""
        beta, scale = theta["coef"], _positive(theta["scale"])
        huber = self.at(scale).convex()
        value, loss = huber.with_loss(row, beta)
        shrinkage = 2 * self.ridge(beta / scale)[1]
        balance = _proposal_two((row[1] - self.eta(row, beta)) / scale, huber.k) + shrinkage
        loss = loss / scale + scale * _mean_square(huber.k) / 2
        return jnp.append(value / scale, balance / 2).astype(beta.dtype), loss.astype(beta.dtype)


def huber(
    k: Scalar = _HUBER,
    scale: Scalar | str = "mad",
    l2: ArrayLike = 0.0,
    intercept: bool = False,
    *,
    l1: Scalar = 0.0,
) -> Huber | WithScale:
    """Huber's regression on data (X, y) or (X, y, offset): residuals are clipped at ±k·scale.

    `scale` is a known number, and then θ is a vector. Or it is estimated, and θ is a dict of
    "coef" and "scale": by "mad", the median absolute residual over 0.6745, or by "huber", his
    second proposal. `l1`, `l2` and `intercept` are as in `least_squares`.
    """
    return _robust(Huber, k, scale, l1, l2, intercept)


def tukey(
    k: Scalar = 4.685,
    scale: Scalar | str = "mad",
    l2: ArrayLike = 0.0,
    intercept: bool = False,
    *,
    l1: Scalar = 0.0,
) -> Huber | WithScale:
    """Tukey's biweight regression, which ignores residuals beyond ±k·scale. See `huber`.

    It has many roots. With no theta0, the search starts from Huber's estimate.
    """
    return _robust(Tukey, k, scale, l1, l2, intercept)


def _robust(
    kind: type[Huber], k: Scalar, scale: Scalar | str, l1: Scalar, l2: ArrayLike, intercept: bool
) -> Huber | WithScale:
    check_positive(k, "k")
    if scale is None or isinstance(scale, str):
        if scale not in ("mad", "huber"):
            raise ValueError(f'`scale` must be a positive number, "mad" or "huber", not {scale!r}.')
        return WithScale(kind, k, scale, l1=l1, l2=l2, intercept=intercept)
    check_positive(scale, "scale")
    return kind(k, scale, l1=l1, l2=l2, intercept=intercept)


def _positive(scale: Array) -> Array:
    # Unlike a comparison, this leaves nothing in the graph that might be a jump.
    return scale + 0 * jnp.log(scale)


def _proposal_two(standardised: Array, k: Scalar) -> Array:
    return jnp.clip(standardised, -k, k) ** 2 - _mean_square(k)


def _mean_square(k: Scalar) -> Array:
    """E[ψ²] for a standard normal residual."""
    tails = 2 * ndtr(-1.0 * k)
    return 1 + (k**2 - 1) * tails - k * jnp.exp(-(k**2) / 2) * (2 / jnp.pi) ** 0.5
