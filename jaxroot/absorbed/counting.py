"""What absorbed effects mean for a covariance: degrees of freedom, remarks and refusals."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxroot.absorbed.levels import Factor
from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import known, possibly
from jaxroot.equations.base import Model
from jaxroot.equations.nuisance import Nuisance
from jaxroot.models import families
from jaxroot.models.generalised import GLM
from jaxroot.models.instruments import TwoStage
from jaxroot.models.regression import LeastSquares

_FEW_ROWS = 50  # in a level. A logit's slopes are too large by about one part in so many.


def is_linear(model: Model) -> bool:
    return isinstance(model, LeastSquares | TwoStage)


def is_penalised(model: Model) -> bool:
    return possibly(xp.all(getattr(model, "l2", 0) > 0))


@dataclass(frozen=True, eq=False)
class Counted(Nuisance):
    factors: list[Factor]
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
        """fixest's rule: 1, and the other levels of each effect that is not nested in clusters."""
        pairs = zip(self.factors, self.sizes, strict=True)
        return 1 + sum((size - 1) * ~self._is_nested(factor, ways) for factor, size in pairs)

    def check_leverage(self, option: str, ways: Sequence[Array]) -> None:
        # A cluster that holds whole levels takes their effects with it, and moves no others.
        for factor in self.factors:
            if len(ways) != 1 or not possibly(self._is_nested(factor, ways)):
                raise ValueError(
                    f"With absorbed effects, {option} needs one way of clustering in which every "
                    f"effect is nested, and {factor.name} is not. Give it dummies in X instead, or "
                    'use `sandwich` with correction="HC1".'
                )

    def check_rows(self, option: str) -> None:
        raise TypeError(f"{option} cannot read rows whose effects are absorbed. Pass an array.")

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

    def _is_nested(self, factor: Factor, ways: Sequence[Array]) -> Array:
        return xp.any(xp.array([factor.is_within(way, self.kept) for way in ways], bool))
