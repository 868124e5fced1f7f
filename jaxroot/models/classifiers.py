"""Regressions for classes: two, several, or several in order."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar, pick, xp
from jaxroot.core.checks import RowError, check_choice
from jaxroot.core.control import insist, known, on_host
from jaxroot.core.pytrees import settings, static
from jaxroot.equations.base import Model
from jaxroot.models.checks import average, check_each
from jaxroot.models.families import LINKS, Multinomial
from jaxroot.models.generalised import glm
from jaxroot.models.linear import LinearModel, Penalised, Regression
from jaxroot.models.parametric import Parametric

_MOST_CLASSES = 100  # that are read off the data


@settings
@dataclass(frozen=True)
class Logistic(LinearModel):
    classes: tuple[Any, ...] | None = static(None)

    outcome, link, density = "events", "logit", Multinomial()

    def score(self, eta: Array, y: Array) -> Array:
        # Unlike y − sigmoid(η), this keeps its digits when the prediction is nearly certain.
        sign = _sign(y, eta)
        return sign * jax.nn.sigmoid(-sign * eta)

    def loss(self, eta: Array, y: Array) -> Array:
        return jax.nn.softplus(-_sign(y, eta) * eta)

    def for_outcome(self, kind: str, values: ArrayLike = ()) -> Model:
        if kind == "successes":
            return glm("binomial", l1=self.l1, l2=self.l2, intercept=self.intercept)
        return replace(self, classes=None) if kind == "labels" else self

    def recode(self, y: Array, whole: bool) -> Array:
        y = super().recode(y, whole)
        return _positions(y, self.classes) if self.classes else y

    def spoil(self, y: Array, whole: bool) -> Array:
        """−1 beside 0 is a third class, so becomes a label that gives NaN."""
        is_signed = whole and y.dtype.kind in "if"
        return jnp.where((y == -1) & jnp.any(y == 0), 2, y) if is_signed else y

    def check(self, y: Array, whole: bool) -> None:
        labels = np.asarray(y)
        ones = np.count_nonzero(labels == 1)
        if not any(ones + np.count_nonzero(labels == other) == len(labels) for other in (0, -1)):
            _refuse_missing(labels)
            raise ValueError(
                f"Logistic labels must be 0 and 1, or −1 and +1, but y holds {_some(labels)}. Name "
                "two others with `classes=(negative, positive)`; for more, use models.softmax."
            )
        if whole and len(labels) and ones in (0, len(labels)):
            raise ValueError("y holds only one class, and logistic regression needs both.")

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        return _empty_class(self, lambda y: jnp.stack([y != 1, y == 1]), moments)

    def predict_proba(self, theta: PyTree, X: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """The probability of the positive class, for each row of X."""
        return jax.nn.sigmoid(self.linear_predictor(theta, X, offset))

    def predict(self, theta: PyTree, X: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """The likelier class for each row: 0 or 1, unless the model has `classes`."""
        positive = (self.linear_predictor(theta, X, offset) > 0).astype(int)
        return _labels_at(positive, self.classes or (0, 1))


class _Multiclass(Regression):
    def predict_proba(self, theta: PyTree, X: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """The (rows, K) probabilities, with the classes in their order."""
        return super().predict(theta, X, offset)

    def predict(self, theta: PyTree, X: ArrayLike, offset: ArrayLike | None = None) -> Array:
        """The likeliest class for each row of X, from among the model's `classes`."""
        if not self.classes:
            raise ValueError("To predict labels, give the model `classes=`; or use predict_proba.")
        return _labels_at(jnp.argmax(self.predict_proba(theta, X, offset), axis=1), self.classes)


@settings
@dataclass(frozen=True)
class Softmax(_Multiclass, LinearModel):
    classes: tuple[Any, ...] = static(())
    reference: bool = static(True)

    outcome, interval_scale, density = "classes", "logit", Multinomial()

    @property
    def mean_name(self) -> str:
        return "softmax" if self.reference else "full_softmax"

    @property
    def outputs(self) -> tuple[Any, ...]:
        return self.classes[int(self.reference) :]

    def score(self, eta: Array, y: Array) -> Array:
        chosen = jnp.arange(len(self.classes)) == y
        chances = self.expected(eta)
        # Summing the other classes keeps digits that 1 − p would lose.
        missed = jnp.where(chosen.any(), jnp.sum(jnp.where(chosen, 0, chances)), jnp.nan)
        return (jnp.where(chosen, missed, -chances) + 0 * missed)[int(self.reference) :]

    def loss(self, eta: Array, y: Array) -> Array:
        logits, chosen = self._logits(eta), jnp.arange(len(self.classes)) == y
        return jax.nn.logsumexp(logits) - jnp.sum(jnp.where(chosen, logits, 0))

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array]:
        value, loss = super().with_loss(row, theta)
        if self.reference or not self.intercept:
            return value, loss
        # Unpenalised intercepts could all shift together. This picks the ones that sum to zero.
        drift = jnp.mean(theta[0])
        gradient = jnp.zeros_like(theta).at[0].set(drift)
        return value - gradient, loss + len(self.classes) * drift**2 / 2

    def expected(self, eta: Array, extra: Scalar = 0.0) -> Array:
        return jax.nn.softmax(self._logits(eta))

    def for_outcome(self, kind: str, values: ArrayLike = ()) -> Model:
        return replace(self, classes=values) if kind == "labels" else self

    def recode(self, y: Array, whole: bool) -> Array:
        return _positions(super().recode(y, whole), self.classes)

    def check(self, y: Array, whole: bool) -> None:
        counts = np.bincount(y, minlength=len(self.classes))
        if whole and np.count_nonzero(counts) == 1:
            raise ValueError("y holds only one class, and softmax regression needs more.")
        if whole and not counts.all() and (self.intercept or not self.has_unique_root()):
            raise ValueError(f"No row of y has the class {self.classes[counts.argmin()]!r}.")

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        return _empty_class(self, lambda y: jnp.arange(len(self.classes)) == y, moments)

    def _logits(self, eta: Array) -> Array:
        return jnp.pad(eta, [(0, 0)] * (eta.ndim - 1) + [(int(self.reference), 0)])


@settings
@dataclass(frozen=True)
class Ordered(_Multiclass, Parametric):
    """y is recoded as a flag for each class, so that a row's shape tells how many there are."""

    link: str = static("logit")
    classes: tuple[Any, ...] | None = static(None)

    outcome, constant, extras = "ranks", "none", ("thresholds",)
    mean_needs, interval_scale = "thresholds", "logit"

    @property
    def mean_name(self) -> str:
        return f"ordered_{self.link}"

    def for_outcome(self, kind: str, values: ArrayLike = ()) -> Model:
        labels = values if kind == "labels" else self.classes or _classes_in(values, True)
        return replace(self, classes=labels)

    def log_density(self, eta: Array, y: Array, theta: PyTree) -> Array:
        log_cdf, thresholds = LINKS[self.link].log_mean, theta["thresholds"]
        above, below = (jnp.sum(jnp.where(side, thresholds, 0)) - eta for side in (y[:-1], y[1:]))
        # By symmetry the last class is a first one. Neither has a second end to take away.
        is_end = y[0] | y[-1]
        top = log_cdf(jnp.where(y[-1], -below, above))
        gap = jnp.where(is_end, -1, log_cdf(below) - top)
        value = top + jnp.where(is_end, 0, jnp.log(-jnp.expm1(gap)))
        return value * jnp.where(y.any(), 1, jnp.nan)  # a traced label cannot be refused

    def expected(self, eta: Array, thresholds: Scalar = 0.0) -> Array:
        """The chance of each class, along a last axis."""
        return jnp.diff(LINKS[self.link].mean(thresholds - eta[..., None]), prepend=0, append=1)

    def start(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        """No slopes, and thresholds that match the share of each class."""
        chances = LINKS[self.link].mean(theta["thresholds"] - sum(row[2:]))
        return {"coef": -theta["coef"], "thresholds": jnp.cumsum(row[1][:-1]) - chances}, None

    def recode(self, y: Array, whole: bool) -> Array:
        y = super().recode(y, whole)
        classes = self.classes or _classes_in(y, whole)
        return _positions(y, classes)[:, None] == np.arange(len(classes))

    def check(self, y: Array, whole: bool) -> None:
        if whole and self.classes and not (seen := y.any(axis=0)).all():
            absent = self.classes[seen.argmin()]
            raise ValueError(f"No row of y has the class {absent!r}: leave it out.")

    def shapes(self, row: PyTree) -> dict[str, tuple[int, ...]]:
        return {"thresholds": (row[1].size - 1,)}

    def labels(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        if not self.classes:
            return [f"threshold[{k}]" for k in range(row[1].size - 1)]
        return [f"threshold[{low}|{high}]" for low, high in itertools.pairwise(self.classes)]

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        return _empty_class(self, lambda y: y, moments) if self.classes else None


def logistic(
    l2: ArrayLike = 0.0,
    intercept: bool = False,
    *,
    classes: Sequence[Any] | None = None,
    l1: Scalar = 0.0,
) -> Logistic:
    """Logistic regression on data (X, y) or (X, y, offset).

    Labels are 0 and 1, or −1 and +1, or else the two `classes`, negative first. `l1`, `l2` and
    `intercept` are as in `least_squares`.

    >>> X, y = np.ones((4, 1)), np.array([0, 1, 1, 1])
    >>> model = jaxroot.models.logistic()
    >>> print(model.predict_proba(jaxroot.solve(model, (X, y)), X[:1]).round(6))
    [0.75]
    """
    named = None if classes is None else _distinct(classes)
    if named and len(named) != 2:
        raise ValueError(f"Logistic regression has two classes, not {len(named)}: use softmax.")
    return Logistic(named, l1=l1, l2=l2, intercept=intercept)


def softmax(
    classes: int | Sequence[Any],
    l2: ArrayLike = 0.0,
    intercept: bool = False,
    *,
    reference: bool = True,
    l1: Scalar = 0.0,
) -> Softmax:
    """Multinomial logistic regression on data (X, y) or (X, y, offset).

    `classes` is a count K, for labels 0 to K − 1, or the labels. θ is (d, K − 1), with the first
    class as the reference. With `reference=False` it is (d, K), which needs a penalty `l2`. An
    offset has one value for each column of θ, or one for them all.
    """
    named = _distinct(range(classes) if isinstance(classes, int | np.integer) else classes)
    model = Softmax(named, bool(reference), l1=l1, l2=l2, intercept=intercept)
    message = "With reference=False, θ is only determined if `l2` or `l1` is positive."
    insist(reference or model.l1 is not None or xp.all(model.l2 > 0), lambda: ValueError(message))
    return model


def ordered(
    link: str = "logit",
    *,
    classes: Sequence[Any] | None = None,
    l2: ArrayLike = 0.0,
    l1: Scalar = 0.0,
) -> Ordered:
    """P(y ≤ class k) = F(thresholdₖ − x·β), on data (X, y) or (X, y, offset).

    `link` is "logit" or "probit". `classes` lists the labels from lowest to highest; by default
    they are the whole numbers in y. θ is a dict of "coef" and "thresholds". Those take the place of
    an intercept, so X must have no constant column. `l2` and `l1` penalise the slopes.
    """
    check_choice(link, "link", ("logit", "probit"))
    return Ordered(link, None if classes is None else _distinct(classes), l2=l2, l1=l1)


def _empty_class(
    model: Penalised, flags: Callable[[Array], Array], moments: Callable[..., Array]
) -> str | None:
    """`check` sees neither the weights nor the whole of a stream, so can miss an empty class."""
    if model.has_unique_root() and not (model.intercept or model.extras):
        return None
    shares, classes = average(moments, lambda row: flags(row[1])), model.classes or (0, 1)
    if not (empty := np.flatnonzero(shares == 0)).size:
        return None
    return (
        f"There is no finite root: no row with any weight has the class {classes[empty[0]]!r}. "
        "Leave that class out, or give its rows some weight."
    )


def _sign(y: Array, like: Array) -> Array:
    """±1, or NaN for a bad label that could not be refused because it was traced."""
    return jnp.where(y == 1, 1, jnp.where((y == 0) | (y == -1), -1, jnp.nan)).astype(like.dtype)


def _distinct(classes: Any) -> tuple[Any, ...]:
    labels = tuple(label.item() if hasattr(label, "item") else label for label in classes)
    if isinstance(classes, str | set) or len(labels) < 2 or len(set(labels)) < len(labels):
        raise ValueError(f"`classes` must list two or more different labels, not {classes!r}.")
    return labels


def _positions(y: Array, classes: tuple[Any, ...]) -> Array:
    """Each label's place among `classes`. Under jit an unknown one gets a place past the end."""
    if known(y) is None:
        matches = y[:, None] == jnp.asarray(classes)
        return jnp.where(matches.any(axis=1), matches.argmax(axis=1), len(classes))
    y = np.asarray(y)
    if y.dtype.kind == "O":
        _refuse_missing(y)
    places = np.full(len(y), -1, np.int32)
    for place, label in enumerate(classes):
        places[y == label] = place
    if (unknown := np.flatnonzero(places < 0)).size:
        _refuse_missing(y)
        raise RowError(
            f"y holds {y[unknown[:1]].tolist()[0]!r}",
            unknown[0],
            f", which is not among the classes {list(classes)}. Give the labels as `classes=`.",
        )
    return places


def _refuse_missing(y: np.ndarray) -> None:
    if y.dtype.kind == "O":
        missing = np.array([not isinstance(v, str | int | float | np.generic) or v != v for v in y])
    else:
        missing = ~np.isfinite(y) if y.dtype.kind == "f" else np.zeros(0, bool)
    if missing.any():
        raise RowError(f"y holds {y[missing.argmax()]}", missing.argmax(), ", not a label.")


def _labels_at(places: Array, classes: tuple[Any, ...]) -> Array:
    if classes == tuple(range(len(classes))):
        return places
    return pick(np.asarray(classes), on_host(places))


def _some(labels: np.ndarray) -> str:
    found = list(dict.fromkeys(labels[:10_000].tolist()))
    found += [v for v in labels[~np.isin(labels, [0, 1])][:1].tolist() if v not in found]
    return ", ".join(map(repr, found[:5])) + (", …" if len(found) > 5 else "")


def _classes_in(y: Array, whole: bool) -> tuple[Any, ...]:
    cure = "List the labels from lowest to highest, as in ordered(classes=[1, 2, 3])."
    if known(y) is None or not whole:
        raise TypeError(f"In a Stream, in a stack or under jit, y cannot show its classes. {cure}")
    if y.dtype.kind not in "biuf":
        raise TypeError(f"y holds text, whose order is unknown. {cure}")
    y = np.asarray(y)
    check_each(y, lambda y: y == np.floor(y), "Without `classes=`, labels are whole")
    if not 2 <= len(found := np.unique(y[np.isfinite(y)])) <= _MOST_CLASSES:
        raise ValueError(f"y must hold from 2 to {_MOST_CLASSES} classes, not {len(found)}. {cure}")
    return tuple(found.tolist())
