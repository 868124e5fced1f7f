"""The terms of Cox's partial likelihood at one linear predictor.

Take a slot with d tied events, of total weight W. The rows that survive it have the risk
R = Σ w·exp(η), and those that do not have D. Its k-th event is compared with R + gD, where
g = k/d by Efron's rule and g = 1 by Breslow's, and counts for W/d.
"""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, epsilon, or_one, sum_by, xp
from jaxroot.core.control import by_blocks, frozen, select
from jaxroot.models.risk.sets import RiskSets

_ROUNDING = 500  # in multiples of eps


class Totals(NamedTuple):
    """Sums over rows at each slot. Risks are in units of exp(top)."""

    top: Array
    W: Array
    ties: Array  # d; None by Breslow's rule
    R: Array
    D: Array
    Rx: Array  # Σ w·exp(η)·x, like R; None if it is not needed
    Dx: Array

    def plus(self, other: "Totals") -> "Totals":
        top = np.maximum(self.top, other.top)
        counts = (None if a is None else a + b for a, b in zip(self[1:3], other[1:3], strict=True))
        scales = np.exp(self.top - top), np.exp(other.top - top)
        risks = (
            None if a is None else (a.T * scales[0] + b.T * scales[1]).T
            for a, b in zip(self[3:], other[3:], strict=True)
        )
        return Totals(top, *counts, *risks)


class Hazards(NamedTuple):
    """At each slot, Σ (W/d)·f(R + gD) over its events, for these f."""

    totals: Totals
    log: Array
    inverse: Array  # the step that Λ takes, in units of exp(−top)
    g_inverse: Array
    square: Array = None  # the inverse's, which G and the loss do not need
    g_square: Array = None
    g2_square: Array = None

    @classmethod
    def of(cls, totals: Totals, some: "Cohort", squares: bool = True) -> "Hazards":
        R, D = xp.where(totals.W > 0, totals.R, 1), totals.D
        terms = _with_squares if squares else _tie_terms
        if totals.ties is None:
            return cls(totals, *totals.W * terms(R, D, 1))
        return cls(totals, *totals.W * some.sets.over_ties(terms, R, D, totals.ties, some.copies))

    @property
    def log_steps(self) -> Array:
        """The log of the step that Λ takes at each slot, for η = 0."""
        return xp.log(self.inverse) - self.totals.top

    @property
    def step_variances(self) -> Array:
        """Of the log of each step at a known β, if the model is true."""
        return self.square / or_one(self.inverse) ** 2


def _tie_terms(R: Array, D: Array, g: Array) -> Array:
    inverse = 1 / (R + g * D)
    return xp.stack([-xp.log(inverse), inverse, g * inverse])


def _with_squares(R: Array, D: Array, g: Array) -> Array:
    square = 1 / (R + g * D) ** 2
    return xp.vstack([_tie_terms(R, D, g), square, g * square, g * g * square])


class Cohort:
    """Some rows at one η. `weight` includes the `count` of a row's copies, which may be None."""

    def __init__(self, sets: RiskSets, eta: Array, weight: Array, count: Array, ties: str) -> None:
        self.sets, self.eta, self.weight, present = sets, eta, weight, weight > 0
        self._risks = sets.risks(frozen(eta), present)
        # Only this factor of 1 carries a derivative, so the sums are linear in what moves.
        self._moving = xp.exp(eta - frozen(eta))
        self._dies = sets.event & present
        self._own = self._dies * xp.exp(xp.where(self._dies, eta - self._risks.top[sets.slot], 0))
        self.copies = None
        if ties == "efron":
            self.copies = self._dies * (xp.ones_like(eta) if count is None else sets.whole(count))

    def totals(self, X: Array = None) -> Totals:
        slot, size, weight = self.sets.slot, self.sets.size, self.weight
        R, D = self._risks.over_rows(weight * self._moving), sum_by(slot, weight * self._own, size)
        Rx = None if X is None else self._risks.over_rows(weight * self._moving, X)
        return Totals(
            top=xp.where(R + D == 0, np.finfo(R.dtype).min, self._risks.top),
            W=sum_by(slot, weight * self._dies, size),
            ties=None if self.copies is None else sum_by(slot, self.copies, size),
            R=R,
            D=D,
            Rx=Rx,
            Dx=None if X is None else sum_by(slot, X, size, weight * self._own),
        )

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
        R, D, slot = hazards.totals.Rx.T, hazards.totals.Dx.T, self.sets.slot
        means = ((hazards.inverse * R + hazards.g_inverse * D) / or_one(hazards.totals.W)).T
        survived = (hazards.square * R + hazards.g_square * D).T
        own = (hazards.g_square * R + hazards.g2_square * D).T

        def of_rows(accrued: Array, x: Array, expected: Array, dies: Array, slot: Array) -> Array:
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
