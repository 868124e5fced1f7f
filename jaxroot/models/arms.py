"""The blocks of a treatment effect, on rows (W, a, y) or (W, a, y, observed)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax.numpy as jnp

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import settings, static
from jaxroot.equations.parts import OnParts
from jaxroot.models import families
from jaxroot.models.checks import is_flag
from jaxroot.models.generalised import GLM


@settings
@dataclass(frozen=True)
class Member:
    """1 for a row of this arm whose outcome was observed, and 0 for any other."""

    arm: str = static()

    def __call__(self, row: PyTree) -> Array:
        member = _flag(row[1]) if self.arm == "treated" else 1 - _flag(row[1])
        return member * _flag(row[3]) if len(row) > 3 else member


@settings
@dataclass(frozen=True)
class Learnt:
    """It stands for a model whose predictions are a column of W."""

    place: int = static()

    def mean(self, row: PyTree, _: None) -> Array:
        return row[0][self.place]


Nuisance: TypeAlias = GLM | Learnt


@settings
@dataclass(frozen=True)
class ArmMean:
    """The equation for the mean outcome, had everyone `among` some rows been in one arm.

    It is (fitted − mean) + weight·(y − fitted). With no model of the outcome, `fitted` is the mean
    if the weights are normalised, and otherwise 0. With no propensity, the weight is 0.
    """

    propensity: Nuisance | None
    outcome: Nuisance | None
    censoring: Nuisance | None
    member: Member
    normalise: bool = static()
    among: str = static()

    def __call__(self, row: PyTree, theta: PyTree) -> Array:
        mean, y = theta[self.member.arm], jnp.reshape(row[2], ())
        fitted = mean if self.normalise else 0
        if self.outcome:
            fitted = self.outcome.mean((row[0], None), theta.get(f"{self.member.arm}_outcome"))
        counts = _flag(row[1]) if self.among == "treated" else 1
        if self.propensity and self.among == "overlap":
            # The square has the mean e(1 − e), and errors in e move that only to second order.
            chance = self.propensity.mean((row[0], None), theta.get("propensity"))
            counts = (_flag(row[1]) - chance) ** 2
        terms = [] if fitted is mean else [counts * (fitted - mean)]
        if self.propensity:
            terms.append(self.weight(self.propensity, row, theta) * (y - fitted))
        return sum(terms[1:], terms[0])

    def weight(self, propensity: Nuisance, row: PyTree, theta: PyTree) -> Array:
        treated, member = propensity.mean((row[0], None), theta.get("propensity")), self.member(row)
        chance = treated if self.member.arm == "treated" else 1 - treated
        if self.censoring:
            chance *= self.censoring.mean((with_treatment(row), None), theta.get("censoring"))
        # A row of the other arm may have no chance at all of being in this one.
        weight = member / (chance + (1 - member))
        return (
            weight * {"all": 1, "treated": treated, "overlap": treated * (1 - treated)}[self.among]
        )


@settings
@dataclass(frozen=True)
class Contrast:
    name: str = static()
    link: str = static()

    def __call__(self, _: PyTree, theta: PyTree) -> Array:
        scale = families.LINKS[self.link].predictor
        return scale(theta["treated"]) - scale(theta["untreated"]) - theta[self.name]


@settings
@dataclass(frozen=True)
class Censoring(OnParts):
    """A model of `observed` given the covariates and then the treatment."""

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str] | None:
        covariates = columns[0] or [f"x[{i}]" for i in range(row[0].size)]
        return self.model.names(self._described(row, columns)[0], [(*covariates, "treatment")])


def with_treatment(row: PyTree) -> Array:
    return jnp.append(row[0], row[1])


def _flag(value: Array) -> Array:
    """A traced flag that is neither 0 nor 1 could not be refused, so must spoil the sum."""
    value = jnp.reshape(value, ())
    return jnp.where(is_flag(value), value == 1, jnp.nan)
