"""Regressions that compare rows with each other, so that any intercept drops out."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import surely
from jaxroot.core.layout import Layout
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.penalty import Shrinkable
from jaxroot.models.linear import LinearModel


@dataclass(frozen=True)
class Relative(Shrinkable):
    """θ is the slopes. A subclass gives `with_loss` by way of `penalised`, and `x_of`."""

    _: KW_ONLY
    l1: Array = None
    l2: Array = 0.0

    def x_of(self, unit: PyTree) -> Array:
        """Something as large as a row of X, from the shapes of what H sees."""
        raise NotImplementedError

    def penalised(self, theta: Array, value: Array, loss: Array) -> tuple[Array, Array]:
        self.refuse_l1()
        if surely(xp.all(self.l2 == 0)):
            return value, loss
        return value - self.l2 * theta, loss + (self.l2 * theta) @ theta / 2

    def complete(self, unit: PyTree, theta: PyTree) -> PyTree:
        return LinearModel(l2=self.l2).complete((self.x_of(unit),), theta)

    def names(self, unit: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        return LinearModel().names((self.x_of(unit),), columns)

    def structure(self, layout: Layout) -> Structure:
        return Structure(unique=surely(xp.all(self.l2 > 0)), jumps=False)

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    def without_l1(self) -> Model:
        return replace(self, l1=None)

    def slopes(self, layout: Layout) -> slice:
        return slice(0, None)

    def linear_predictor(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """η = x·θ + offset for each row of X. Only its differences mean anything."""
        return LinearModel().linear_predictor(theta, X, offset)
