"""Ordered logit and probit."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_choice
from jaxroot.core.control import known
from jaxroot.core.layout import theta_of
from jaxroot.core.pytrees import settings, static
from jaxroot.models import classifiers
from jaxroot.models.families import LINKS
from jaxroot.models.forms import MEANS, Form, Mean
from jaxroot.models.parametric import Parametric, checked, is_all_seen
from jaxroot.models.regression import least_squares

_LINKS = "logit", "probit"
_MOST_CLASSES = 100  # that are read off the data


@settings
@dataclass(frozen=True)
class Ordered(Parametric):
    """y is recoded as a flag for each class, so that a row's shape tells how many there are."""

    link: str = static("logit")
    classes: tuple[Any, ...] | None = static(None)

    extras: ClassVar[tuple[str, ...]] = ("thresholds",)
    form = Form("none", "ranks", link=lambda model: f"ordered_{model.link}")

    def with_classes(self, y: Array) -> "Ordered":
        """With the whole numbers in y as its classes, unless it has some."""
        return self if self.classes else replace(self, classes=_classes_in(y, True))

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        log_cdf, thresholds = LINKS[self.link].log_mean, theta["thresholds"]
        above, below = (jnp.sum(jnp.where(side, thresholds, 0)) - eta for side in (y[:-1], y[1:]))
        # By symmetry the last class is a first one. Neither has a second end to take away.
        is_end = y[0] | y[-1]
        top = log_cdf(jnp.where(y[-1], -below, above))
        gap = jnp.where(is_end, -1, log_cdf(below) - top)
        value = top + jnp.where(is_end, 0, jnp.log(-jnp.expm1(gap)))
        return value * jnp.where(y.any(), 1, jnp.nan)  # a traced label cannot be refused

    def expected(self, eta: Array, theta: PyTree) -> Array:
        """The chance of each class, along a last axis."""
        cumulative = LINKS[self.link].mean(theta["thresholds"] - eta[..., None])
        return jnp.diff(cumulative, prepend=0, append=1)

    def predict_proba(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """The (rows, K) probabilities, from the lowest class to the highest."""
        return self.expected(self.linear_predictor(theta, X, offset), theta_of(theta))

    def predict(self, theta: PyTree, X: Array, offset: Array = None) -> PyTree:
        """The likeliest class for each row of X, from among the model's `classes`."""
        if not self.classes:
            raise ValueError("To predict labels, give the model `classes=`; or use predict_proba.")
        likeliest = jnp.argmax(self.predict_proba(theta, X, offset), axis=1)
        return classifiers.labels_at(likeliest, self.classes)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        """No slopes, and thresholds that match the share of each class."""
        chances = LINKS[self.link].mean(theta["thresholds"] - sum(row[2:]))
        return {"coef": -theta["coef"], "thresholds": jnp.cumsum(row[1][:-1]) - chances}, None

    def recode(self, y: Array, whole: bool) -> Array:
        y = super().recode(y, whole)
        classes = self.classes or _classes_in(y, whole)
        flags = classifiers.positions(y, classes)[:, None] == np.arange(len(classes))
        if is_all_seen(flags, whole) and not (seen := flags.any(axis=0)).all():
            raise ValueError(f"No row of y has the class {classes[seen.argmin()]!r}: leave it out.")
        return flags

    def shapes(self, row: PyTree) -> dict[str, tuple[int, ...]]:
        return {"thresholds": (row[1].size - 1,)}

    def labels(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        if not self.classes:
            return [f"threshold[{k}]" for k in range(row[1].size - 1)]
        return [f"threshold[{low}|{high}]" for low, high in itertools.pairwise(self.classes)]

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        shares = moments(lambda row: (row[1].astype(int), jnp.ones(1, int)))
        if not self.classes or shares.all():
            return None
        return f"No row with any weight has the class {self.classes[shares.argmin()]!r}."


def ordered(
    link: str = "logit", *, classes: Sequence[Any] | None = None, l2: float = 0.0, l1: float = 0.0
) -> Ordered:
    """P(y ≤ class k) = F(thresholdₖ − x·β), on data (X, y) or (X, y, offset).

    `link` is "logit" or "probit". `classes` lists the labels from lowest to highest; by default
    they are the whole numbers in y. θ is a dict of "coef" and "thresholds". Those take the place of
    an intercept, so X must have no constant column. `l2` and `l1` penalise the slopes.
    """
    check_choice(link, "link", _LINKS)
    named = None if classes is None else classifiers.distinct(classes)
    return Ordered(least_squares(l2, l1=l1), link, named)


def _chances(link: str) -> Mean:
    model = ordered(link)
    return Mean(lambda eta: model.expected(eta[0], {"thresholds": eta[1:]}), "logit", True)


MEANS.update({f"ordered_{link}": _chances(link) for link in _LINKS})


def _classes_in(y: Array, whole: bool) -> tuple[Any, ...]:
    cure = "List the labels from lowest to highest, as in ordered(classes=[1, 2, 3])."
    if known(y) is None or not whole:
        raise TypeError(f"In a Stream, in a stack or under jit, y cannot show its classes. {cure}")
    if y.dtype.kind not in "biuf":
        raise TypeError(f"y holds text, whose order is unknown. {cure}")
    y = np.asarray(checked(y, lambda y: y == xp.floor(y), "Without `classes=`, labels are whole"))
    if not 2 <= len(found := np.unique(y[np.isfinite(y)])) <= _MOST_CLASSES:
        raise ValueError(f"y must hold from 2 to {_MOST_CLASSES} classes, not {len(found)}. {cure}")
    return tuple(found.tolist())
