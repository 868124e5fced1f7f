"""The terms of Cox's partial likelihood at one linear predictor.

Take a slot with d tied events, of total weight W. The rows that survive it have the risk
R = Σ w·exp(η), and those that do not have D. Its k-th event is compared with R + gD, where
g = k/d by Efron's rule and g = 1 by Breslow's, and counts for W/d.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, Scalar, epsilon, or_one, sum_by, xp
from jaxroot.core.control import by_blocks, frozen, select
from jaxroot.models.risk.sets import RiskSets

_ROUNDING = 500  # in multiples of eps


class Totals(NamedTuple):
    """Sums over rows at each slot. Risks are in units of exp(top)."""

    top: Array
    W: Array
    ties: Array  # d
    R: Array
    D: Array
    moments: tuple[Array, ...] = ()  # Σ w·exp(η)·x over the rows of R and of D, if X was given

    def plus(self, other: "Totals") -> "Totals":
        top = np.maximum(self.top, other.top)
        scales = np.exp(self.top - top), np.exp(other.top - top)
        risks = jax.tree.map(
            lambda a, b: (a.T * scales[0] + b.T * scales[1]).T, self[3:], other[3:]
        )
        return Totals(top, self.W + other.W, self.ties + other.ties, *risks)


class Hazards(NamedTuple):
    """At each slot, Σ (W/d)·f(R + gD) over its events, for these f."""

    totals: Totals
    log: Array
    inverse: Array  # the step that Λ takes, in units of exp(−top)
    g_inverse: Array
    square: Array  # of the inverse
    g_square: Array
    g2_square: Array

    @classmethod
    def of(cls, totals: Totals, some: "Cohort") -> "Hazards":
        R, D = xp.where(totals.W > 0, totals.R, 1), totals.D
        if some.rule == "breslow":
            return cls(totals, *totals.W * _tie_terms(R, D, 1))
        means = some.sets.over_ties(_tie_terms, R, D, totals.ties, some.copies)
        return cls(totals, *totals.W * means)

    @property
    def log_steps(self) -> Array:
        """The log of the step that Λ takes at each slot, for η = 0."""
        return xp.log(self.inverse) - self.totals.top

    @property
    def step_variances(self) -> Array:
        """Of the log of each step at a known β, if the model is true."""
        return self.square / or_one(self.inverse) ** 2


def _tie_terms(R: Array, D: Array, g: Scalar) -> Array:
    inverse = 1 / (R + g * D)
    square = inverse**2
    return xp.stack([-xp.log(inverse), inverse, g * inverse, square, g * square, g * g * square])


class Cohort:
    """Some rows at one η. `weight` includes the `count` of a row's copies, if there is one."""

    def __init__(
        self, sets: RiskSets, eta: Array, weight: Array, count: Array | None, rule: str
    ) -> None:
        self.sets, self.eta, self.weight, present = sets, eta, weight, weight > 0
        self._risks = sets.risks(frozen(eta), present)
        # Only this factor of 1 carries a derivative, so the sums are linear in what moves.
        self._moving = xp.exp(eta - frozen(eta))
        self._dies = sets.event & present
        self._own = self._dies * xp.exp(xp.where(self._dies, eta - self._risks.top[sets.slot], 0))
        self.rule, self._count = rule, eta.dtype.type(1)
        if rule == "efron" and count is not None:
            self._count = sets.whole(count)

    @property
    def copies(self) -> Array:
        """How many of the tied events at its slot each row is."""
        return self._dies * self._count

    def totals(self, X: Array | None = None) -> Totals:
        slot, size = self.sets.slot, self.sets.size
        survivors, deaths = self.weight * self._moving, self.weight * self._own
        R, D = self._risks.over_rows(survivors), sum_by(slot, deaths, size)
        top = xp.where(R + D == 0, np.finfo(R.dtype).min, self._risks.top)
        W, ties = sum_by(slot, self.weight * self._dies, size), sum_by(slot, self.copies, size)
        if X is None:
            return Totals(top, W, ties, R, D)
        moments = self._risks.over_rows(survivors, X), sum_by(slot, X, size, deaths)
        return Totals(top, W, ties, R, D, moments)

    def expected(self, hazards: Hazards) -> Array:
        """Each row's expected number of events, exp(η)·ΔΛ."""
        return self._accrued(hazards, hazards.inverse, hazards.g_inverse)

    def residuals(self, hazards: Hazards) -> Array:
        """The martingale residuals: events less their expected number."""
        return self._dies - self.expected(hazards)

    def loss(self, hazards: Hazards) -> Array:
        """Each row's part of minus the log partial likelihood."""
        mean_log, top = hazards.log / or_one(hazards.totals.W), hazards.totals.top
        return xp.where(self._dies, top[self.sets.slot] - self.eta + mean_log[self.sets.slot], 0)

    def scores(self, hazards: Hazards, X: Array) -> tuple[Array, ...]:
        """Each row's ∫(x − x̄)(dN − exp(η)dΛ), the ∫(x − x̄)exp(η)dΛ within it, and x."""
        (R, D), slot = (x.T for x in hazards.totals.moments), self.sets.slot
        means = ((hazards.inverse * R + hazards.g_inverse * D) / or_one(hazards.totals.W)).T
        survived = (hazards.square * R + hazards.g_square * D).T
        own = (hazards.g_square * R + hazards.g2_square * D).T

        def of_rows(
            accrued: Array, x: Array, expected: Array, dies: Array, slot: Array
        ) -> tuple[Array, Array]:
            exposure = expected * x - accrued
            return dies * (x - means[slot]) - exposure, exposure

        expected, accrued = self.expected(hazards), self._accrued(hazards, survived, own)
        score, exposure = by_blocks(
            of_rows, accrued, X, expected[:, None], self._dies[:, None], slot
        )

        # A column that is the same throughout each risk set must not be fitted to its rounding.
        def sizes(first: Array, second: Array, weight: Array) -> Array:
            return xp.einsum("n,nd,nd->d", weight, first, second)

        left = sizes(exposure, exposure, self.weight / or_one(expected))
        varies = left > (_ROUNDING * epsilon(X)) ** 2 * sizes(X, X, self.weight * expected)
        found = score, exposure, X
        return select(~varies.all(), lambda: tuple(x * varies for x in found), found)

    def parts_in(self, hazards: Hazards, shares: Array) -> tuple[Array, Array]:
        """Each row's influence on Σ share·log(step), for each column of `shares`, as a difference.

        Its event makes a step larger, and its risk makes each that it is at risk for smaller.
        """
        per_step, per_event = (shares.T / or_one(x) for x in (hazards.inverse, hazards.totals.W))
        expected = self._accrued(
            hazards, (hazards.square * per_step).T, (hazards.g_square * per_step).T
        )
        return (per_event[:, self.sets.slot] * self._dies).T, expected

    def _accrued(self, hazards: Hazards, survived: Array, own: Array) -> Array:
        """exp(η) times the sum of a table over the slots that a row survives, and at its event."""
        units = xp.exp(xp.minimum(self._risks.top - hazards.totals.top, 0))
        survived, own = (survived.T * units).T, (own.T * units).T

        def of_rows(accrued: Array, moving: Array, risk: Array, slot: Array) -> Array:
            return (accrued.T * moving + own[slot].T * risk).T

        given = self._risks.over_slots(survived), self._moving, self._own, self.sets.slot
        return by_blocks(of_rows, *given)
