"""What absorbed effects mean for a covariance: degrees of freedom, remarks and refusals."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxroot.absorbed import leverage
from jaxroot.absorbed.levels import Levels
from jaxroot.core.arrays import Array, sum_by, xp
from jaxroot.core.control import frozen, known, possibly, surely
from jaxroot.equations.base import Model
from jaxroot.equations.nuisance import Nuisance, NuisanceLeverage
from jaxroot.models import families
from jaxroot.models.generalised import GLM
from jaxroot.models.instruments import TwoStage
from jaxroot.models.regression import LeastSquares

_FEW_ROWS = 50  # in a level. A logit's slopes are too large by about one part in so many.
# Effects become columns, which makes degrees of freedom exact, up to so many of each.
_COLUMNS, _PRODUCTS = 320, 2**27


def is_linear(model: Model) -> bool:
    return isinstance(model, LeastSquares | TwoStage)


def is_penalised(model: Model) -> bool:
    return possibly(xp.all(getattr(model, "l2", 0) > 0))


@dataclass(frozen=True, eq=False)
class Counted(Nuisance):
    factors: list[Levels]
    kept: np.ndarray
    present: np.ndarray  # the rows that came with any weight
    alone: np.ndarray  # those that were dropped as singletons
    model: Model
    curvature: Callable[[Array], Array]  # from the slopes to each row's weight in the projection

    by_fewest_clusters = True

    @functools.cached_property
    def sizes(self) -> list[Array]:
        return [factor.used(self.kept).sum() for factor in self.factors]

    def count(self, ways: Sequence[Array]) -> int:
        """Their rank. As in fixest, those that are nested in clusters count as one intercept."""
        if any(known(way) is None for way in ways):
            # Only the largest effect that is nested is then left out.
            within = [[f.is_within(way, self.kept) for way in ways] for f in self.factors]
            return self._rank - xp.max(xp.array(within).any(axis=1) * (xp.array(self.sizes) - 1))
        nested = [factor for factor in self.factors if self._is_nested(factor, ways)]
        return self._rank - (self._rank_of(nested) - 1 if nested else 0)

    def leverage(
        self, theta: Array, design: Callable[[], Array], way: Any, may_add_columns: bool
    ) -> NuisanceLeverage | None:
        # A cluster that holds whole levels takes their effects with it, and moves no others.
        nested = [f for f in self.factors if way and self._is_nested(f, [way.codes])]
        if not (crossed := [f for f in self.factors if not any(f is one for one in nested)]):
            return None
        weight = frozen(self.curvature(theta) / self.kept.sum())
        width = theta.size + sum(map(len, crossed))
        if may_add_columns and width <= _COLUMNS and len(weight) * width**2 <= _PRODUCTS:
            return NuisanceLeverage(leverage.basis(crossed, nested, weight), weight)
        if way:
            each = leverage.of_clusters(crossed, weight, frozen(design()), way.codes, way.size)
            return NuisanceLeverage(each=each, is_exact=False)
        each, is_exact = leverage.of_rows(crossed, weight, self._rank)
        return NuisanceLeverage(each=each, is_exact=is_exact)

    def check_nested(self, option: str, ways: Sequence[Array]) -> None:
        for factor in self.factors:
            if not self._is_nested(factor, ways):
                raise ValueError(
                    f"With absorbed effects, {option} needs clusters in which every effect is "
                    f"nested, and {factor.name} is not. Give it dummies in X instead, or use "
                    'correction="auto".'
                )

    def check_rows(self, option: str) -> None:
        raise TypeError(
            f"{option} cannot be used with absorbed effects, which mix the rows of each level. "
            "Give the levels dummies in X; or for clusters, pass an array of ids."
        )

    @property
    def remarks(self) -> tuple[str, ...]:  # type: ignore[override]
        if known(self.kept) is None:
            return (f"Absorbed: {', '.join(factor.name for factor in self.factors)}.",)
        pairs = zip(self.factors, self.sizes, strict=True)
        remarks = [f"Absorbed: {', '.join(f'{f.name} ({size:,} levels)' for f, size in pairs)}."]
        reasons = {
            "alone in a level": self.alone,
            "whose outcome the effects predict perfectly": self.present & ~self.kept & ~self.alone,
        }
        for reason, rows in reasons.items():
            if count := int(rows.sum()):
                remarks.append(f"Dropped {count:,} row{'s' * (count > 1)} {reason}.")
        if self._is_biased and (each := self.kept.sum() / max(self.sizes)) < _FEW_ROWS:
            remarks.append(
                f"Warning: with {each:.1f} rows a level, the noise in the effects can bias this "
                "model's slopes by more than their standard errors. Least squares, Poisson and "
                "conditional logistic regression have no such bias."
            )
        return tuple(remarks)

    @property
    def _is_biased(self) -> bool:
        """Whether the model has the problem of incidental parameters."""
        model = self.model
        if isinstance(model, GLM) and model.link == model.family.canonical:
            return not issubclass(model.family, families.Gaussian | families.Poisson)
        return not is_linear(model)

    @functools.cached_property
    def _rank(self) -> Array:
        return self._rank_of(self.factors)

    def _rank_of(self, factors: Sequence[Levels]) -> Array:
        if len(factors) == 1:
            return factors[0].used(self.kept).sum()
        if known(self.kept) is not None:
            return leverage.rank(factors, np.asarray(self.kept))
        # A dropped level takes a parameter with it, unless all that it was linked to went too.
        count, sets = leverage.sets_of_levels(factors)
        gone = count - xp.sum(sum_by(sets, self.kept.astype(np.int32), count) > 0)
        lost = sum(len(factor) - factor.used(self.kept).sum() for factor in factors)
        return leverage.rank(factors, np.ones(len(sets), bool)) - lost + gone * (len(factors) - 1)

    def _is_nested(self, factor: Levels, ways: Sequence[Array]) -> bool:
        """Traced ids are not known to be."""
        kept = np.ones(len(factor.codes), bool) if known(self.kept) is None else self.kept
        return any(surely(factor.is_within(way, np.asarray(kept))) for way in ways)
