"""The equations of a treatment effect, on a row (W, a, y) or (W, a, y, observed)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import settings, static
from jaxroot.equations.parts import OnParts
from jaxroot.models import families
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
class Mean:
    """The equation for the mean outcome, had everyone `among` some rows been in one arm."""

    propensity: GLM | None
    outcome: GLM | None
    censoring: GLM | None
    member: Member
    equation: Callable[..., Array] = static()
    among: str = static()

    def __call__(self, row: PyTree, theta: PyTree) -> Array:
        arm, fitted = self.member.arm, None
        if self.outcome:
            fitted = self.outcome.mean((row[0], None), theta[f"{arm}_outcome"])
        weight = self.propensity and self.weight(self.propensity, row, theta)
        counts = _flag(row[1]) if self.among == "treated" else 1
        return self.equation(jnp.reshape(row[2], ()), theta[arm], counts, weight, fitted)

    def weight(self, propensity: GLM, row: PyTree, theta: PyTree) -> Array:
        treated, member = propensity.mean((row[0], None), theta["propensity"]), self.member(row)
        chance = treated if self.member.arm == "treated" else 1 - treated
        if self.censoring:
            chance *= self.censoring.mean((with_treatment(row), None), theta["censoring"])
        # A row of the other arm may have no chance at all of being in this one.
        weight = member / (chance + (1 - member))
        return weight * treated if self.among == "treated" else weight


def weighted(y: Array, mean: Array, counts: Array, weight: Array, fitted: None) -> Array:
    return weight * (y - mean)


def unnormalised(y: Array, mean: Array, counts: Array, weight: Array, fitted: None) -> Array:
    return weight * y - counts * mean


def predicted(y: Array, mean: Array, counts: Array, weight: None, fitted: Array) -> Array:
    return counts * (fitted - mean)


def augmented(y: Array, mean: Array, counts: Array, weight: Array, fitted: Array) -> Array:
    return counts * (fitted - mean) + weight * (y - fitted)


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
    return jnp.where((value == 0) | (value == 1), value == 1, jnp.nan)
