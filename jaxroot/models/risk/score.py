"""A row's score in Cox's model, which holds what the risk sets give.

The sum Σ w·∫(x − x̄)(dN − exp(η)dΛ) has no slope in x̄ or in Λ. So with those held fixed each row
has an equation of its own, whose mean has the true value and the true Jacobian in every parameter,
those of its weight included.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeVar

import jax

from jaxroot.core.arrays import Array, PyTree, is_numpy, xp
from jaxroot.equations.holding import Hold, Part, Site
from jaxroot.equations.nuisance import Nuisance
from jaxroot.models.risk.hazards import Cohort, Hazards, Totals
from jaxroot.models.risk.sets import DeviceRiskSets, HostRiskSets, RiskSets, Timeline
from jaxroot.models.risk.times import Times

T = TypeVar("T")


class Subject(NamedTuple):
    """A row has η = x·β + offset."""

    x: Array
    offset: Array | None
    times: Times


class _Held(NamedTuple):
    """H = scale·score − exposure·(the change in η). It has x and the offset if θ moves them."""

    scale: Array
    score: Array
    exposure: Array
    centred: Array
    loss: Array
    x_and_residual: tuple[Array, Array] | None = None
    offset: Array | None = None


class Baseline(Nuisance):
    """The baseline hazard, which every row moves."""

    def as_columns(self, leverage: object, root: object, way: object) -> NoReturn:
        raise ValueError(
            "`wild` is not available for a Cox model or a Kaplan–Meier curve, since each cluster's "
            'outcomes change the risk sets of others. Use correction="auto", or `bootstrap` '
            "without it."
        )


@dataclass(frozen=True)
class PartialScore(Hold):
    """Its outputs are a row's score residual, and its part of minus the log partial likelihood."""

    ties: str

    nuisance = Baseline()
    takes_weight_from_H = allows_padding = True
    refusal = (
        "A Cox model or a Kaplan–Meier curve compares each row with all the rows at risk, so it "
        "cannot be worked out from some rows alone. Use `solve` with a full-batch method, and "
        "`sandwich`: not SGD or `gmm`. "
        "In its block of a stack, keep it out of loops and branches, and bound weights with "
        "`jnp.clip` rather than by a comparison that depends on θ."
    )

    def of(self, subject: Subject, beta: Array) -> list[Array]:
        return self(subject, beta, *(jax.ShapeDtypeStruct(x, beta.dtype) for x in (beta.shape, ())))

    def gather(self, site: Site, for_matrices: bool) -> Callable[[Part], PyTree]:
        cohort, hazards = self.risk_sets(site, with_X=for_matrices)

        def held(part: Part) -> _Held:
            (rows, X), (x, offset, _) = cohort(part), part.rows
            residual = rows.residuals(hazards)
            # The scores have the same sum as x times the residual, which needs no x̄.
            scale = xp.ones_like(residual) if for_matrices else residual
            score, exposure, centred = rows.scores(hazards, X) if for_matrices else (X, X, X)
            fixed = _Held(scale, score, exposure, centred, rows.loss(hazards))
            moved = fixed._replace(x_and_residual=(x, residual)) if site.moves.x else fixed
            return moved._replace(offset=offset) if site.moves.offset else moved

        return held

    def risk_sets(
        self, site: Site, with_X: bool
    ) -> tuple[Callable[[Part], tuple[Cohort, Array]], Hazards]:
        """A function that gives a part's cohort and centred X; and the hazards of all the rows."""
        arrange = _arranger(site)

        def cohort(part: Part) -> tuple[Cohort, Array]:
            (sets, X), offset = arrange(part), part.rows.offset
            eta = X @ site.shared if offset is None else X @ site.shared + offset
            return Cohort(sets, eta, part.weight.astype(eta.dtype), part.count, self.ties), X

        totals = None
        for last in map(cohort, site.parts()):
            own = last[0].totals(last[1] if with_X else None)
            totals = own if totals is None else Totals.plus(totals, own)
        assert totals is not None
        return cohort if site.is_streamed else lambda _: last, Hazards.of(totals, last[0])

    def row(self, now: Subject, beta: Array, held: _Held, held_at: Array) -> tuple[Array, Array]:
        score, change = held.scale * held.score, held.centred @ (beta - held_at)
        if held.x_and_residual:
            x, residual = held.x_and_residual
            score, change = score + residual * (now.x - x), change + (now.x - x) @ held_at
        if now.offset is not None and held.offset is not None:
            change += now.offset - held.offset
        return score - held.exposure * change, held.loss


def _arranger(site: Site) -> Callable[[Part], tuple[RiskSets, Array]]:
    """A function that gives a part's risk sets and centred X. What θ does not move is kept."""
    memory = {} if any(site.moves.times) else site.own_memory

    def kept(key: str, make: Callable[[], T], can_keep: bool = True) -> T:
        if not can_keep:
            return make()
        return memory[key] if key in memory else memory.setdefault(key, make())

    def timeline() -> Timeline:
        return Timeline(lambda: ((part.rows.times, part.rows.x) for part in site.parts()))

    def arrange(part: Part) -> tuple[RiskSets, Array]:
        x, _, times = part.rows
        if not is_numpy(x):
            return (sets := DeviceRiskSets(times)), sets.centred(x)
        make = functools.partial(HostRiskSets, times, kept("timeline", timeline))
        own = kept("sets", make, not site.is_streamed)
        return own, kept("X", lambda: own.centred(x), not (site.is_streamed or site.moves.x))

    return arrange
