"""Equations that are the score of a log density."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.tracing.programs import precisely
from jaxroot.equations.base import Likelihood
from jaxroot.equations.model import OfGroups, from_loss, keeping_loss
from jaxroot.equations.parts import Selectable
from jaxroot.equations.setup import set_up


class Density(Selectable):
    """H = ∇`logpdf`, where a subclass's `logpdf(row, θ)` has all its constants."""

    def logpdf(self, row: PyTree, theta: PyTree) -> Array:
        raise NotImplementedError

    def with_loss(self, *args: PyTree) -> tuple[PyTree, Array | None]:  # type: ignore[override]
        return keeping_loss(from_loss(lambda *args: -self.logpdf(*args))).with_loss(*args)

    def likelihood(self) -> Likelihood:
        return Likelihood()

    @precisely
    def loglik(self, theta: PyTree, data: PyTree) -> Array:
        """The sum of `logpdf` over the rows, each times its weights. θ may be a `Solution`."""
        setup = set_up(self, data, theta)
        return -setup.problem.sums(setup.theta, "loss", once=True).loss

    def aic(self, theta: PyTree, data: PyTree) -> Array:
        """Akaike's criterion, 2·(parameters − loglik)."""
        return 2 * (set_up(self, data, theta).layout.size - self.loglik(theta, data))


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
