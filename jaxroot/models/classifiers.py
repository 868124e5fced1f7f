"""Logistic and softmax regression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, pick, xp
from jaxroot.core.checks import RowError
from jaxroot.core.control import known, on_host, surely
from jaxroot.core.pytrees import settings, static
from jaxroot.equations.base import Likelihood
from jaxroot.models import families
from jaxroot.models.forms import MEANS, Form, Mean
from jaxroot.models.generalised import GLM, glm
from jaxroot.models.linear import LinearModel


@settings
@dataclass(frozen=True)
class Logistic(LinearModel):
    classes: tuple[Any, ...] | None = static(None)

    form = Form(link=lambda model: "logit", is_binary=True)

    @property
    def glm(self) -> GLM:
        """The same regression in the form that takes shares of successes too."""
        return glm("binomial", l1=self.l1, l2=self.l2, intercept=self.intercept)

    def score(self, eta: Array, y: Array) -> Array:
        # Unlike y − sigmoid(η), this keeps its digits when the prediction is nearly certain.
        sign = _sign(y, eta)
        return sign * jax.nn.sigmoid(-sign * eta)

    def loss(self, eta: Array, y: Array) -> Array:
        return jax.nn.softplus(-_sign(y, eta) * eta)

    def recode(self, y: Array, whole: bool) -> PyTree:
        if self.classes:
            y = positions(y, self.classes)
        if known(y) is None:
            # −1 beside 0 is a third class. It cannot be refused, so becomes a label that gives NaN.
            signed = whole and y.dtype.kind in "if"
            return jnp.where((y == -1) & jnp.any(y == 0), 2, y) if signed else y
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
        return y

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        labels = self.classes or (0, 1)
        return _empty_class(self, labels, lambda y: (y == 1).astype(int), moments)

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    def predict_proba(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """The probability of the positive class, for each row of X."""
        return jax.nn.sigmoid(self.linear_predictor(theta, X, offset))

    def predict(self, theta: PyTree, X: Array, offset: Array = None) -> PyTree:
        """The likelier class for each row: 0 or 1, unless the model has `classes`."""
        positive = (self.linear_predictor(theta, X, offset) > 0).astype(int)
        return labels_at(positive, self.classes or (0, 1))


@settings
@dataclass(frozen=True)
class Softmax(LinearModel):
    classes: tuple[Any, ...] = static(())
    reference: bool = static(True)

    form = Form(
        "own", "classes", link=lambda model: "softmax" if model.reference else "full_softmax"
    )
    density = families.Multinomial()

    @property
    def outputs(self) -> tuple[Any, ...]:
        return self.classes[int(self.reference) :]

    def score(self, eta: Array, y: Array) -> Array:
        chosen = jnp.arange(len(self.classes)) == y
        chances = jax.nn.softmax(self._logits(eta))
        # Summing the other classes keeps digits that 1 − p would lose.
        missed = jnp.where(chosen.any(), jnp.sum(jnp.where(chosen, 0, chances)), jnp.nan)
        return (jnp.where(chosen, missed, -chances) + 0 * missed)[int(self.reference) :]

    def loss(self, eta: Array, y: Array) -> Array:
        logits, chosen = self._logits(eta), jnp.arange(len(self.classes)) == y
        return jax.nn.logsumexp(logits) - jnp.sum(jnp.where(chosen, logits, 0))

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array | None]:
        value, loss = super().with_loss(row, theta)
        if self.reference or not self.intercept:
            return value, loss
        # Unpenalised intercepts could all shift together. This picks the ones that sum to zero.
        assert loss is not None
        drift = jnp.mean(theta[0])
        gradient = jnp.zeros_like(theta).at[0].set(drift)
        return value - gradient, loss + len(self.classes) * drift**2 / 2

    def recode(self, y: Array, whole: bool) -> PyTree:
        y = positions(y, self.classes)
        if whole and len(y) and known(y) is not None:
            counts = np.bincount(y, minlength=len(self.classes))
            if np.count_nonzero(counts) == 1:
                raise ValueError("y holds only one class, and softmax regression needs more.")
            if not counts.all() and (self.intercept or not self.has_unique_root()):
                raise ValueError(f"No row of y has the class {self.classes[counts.argmin()]!r}.")
        return y

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        return _empty_class(self, self.classes, lambda y: y, moments)

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    def predict_proba(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """The (rows, K) probabilities, with the classes in their given order."""
        return jax.nn.softmax(self._logits(self.linear_predictor(theta, X, offset)))

    def predict(self, theta: PyTree, X: Array, offset: Array = None) -> PyTree:
        """The likeliest class for each row of X."""
        return labels_at(jnp.argmax(self.predict_proba(theta, X, offset), axis=1), self.classes)

    def _logits(self, eta: Array) -> Array:
        return jnp.pad(eta, [(0, 0)] * (eta.ndim - 1) + [(int(self.reference), 0)])


MEANS["softmax"] = Mean(lambda eta: jax.nn.softmax(Softmax()._logits(eta)), "logit")
MEANS["full_softmax"] = Mean(jax.nn.softmax, "logit")


def logistic(
    l2: float = 0.0,
    intercept: bool = False,
    *,
    classes: Sequence[Any] | None = None,
    l1: float = 0.0,
) -> Logistic:
    """Logistic regression on data (X, y) or (X, y, offset).

    Labels are 0 and 1, or −1 and +1, or else the two `classes`, negative first. `l1`, `l2` and
    `intercept` are as in `least_squares`.

    >>> X, y = np.ones((4, 1)), np.array([0, 1, 1, 1])
    >>> model = jaxroot.models.logistic()
    >>> print(model.predict_proba(jaxroot.solve(model, (X, y)), X[:1]).round(6))
    [0.75]
    """
    named = None if classes is None else distinct(classes)
    if named and len(named) != 2:
        raise ValueError(f"Logistic regression has two classes, not {len(named)}: use softmax.")
    return Logistic(named, l1=l1, l2=l2, intercept=bool(intercept))


def softmax(
    classes: int | Sequence[Any],
    l2: float = 0.0,
    intercept: bool = False,
    *,
    reference: bool = True,
    l1: float = 0.0,
) -> Softmax:
    """Multinomial logistic regression on data (X, y) or (X, y, offset).

    `classes` is a count K, for labels 0 to K − 1, or the labels. θ is (d, K − 1), with the first
    class as the reference. With `reference=False` it is (d, K), which needs a penalty `l2`. An
    offset has one value for each column of θ, or one for them all.
    """
    named = distinct(range(classes) if isinstance(classes, int | np.integer) else classes)
    model = Softmax(named, bool(reference), l1=l1, l2=l2, intercept=bool(intercept))
    if not reference and surely(xp.any(model.l2 == 0)) and not l1:
        raise ValueError("With reference=False, θ is only determined if `l2` or `l1` is positive.")
    return model


def _empty_class(
    model: LinearModel,
    classes: tuple[Any, ...],
    place: Callable[[Array], Array],
    moments: Callable[..., Array],
) -> str | None:
    """`recode` sees neither the weights nor the whole of a stream, so can miss an empty class."""
    if model.has_unique_root() and not model.intercept:
        return None
    shares = moments(lambda row: (jax.nn.one_hot(place(row[1]), len(classes)), jnp.ones(1)))
    if not (empty := np.flatnonzero(shares == 0)).size:
        return None
    return (
        f"There is no finite root: no row with any weight has the class {classes[empty[0]]!r}. "
        "Leave that class out, or give its rows some weight."
    )


def _sign(y: Array, like: Array) -> Array:
    """±1, or NaN for a bad label that could not be refused because it was traced."""
    return jnp.where(y == 1, 1, jnp.where((y == 0) | (y == -1), -1, jnp.nan)).astype(like.dtype)


def distinct(classes: Any) -> tuple[Any, ...]:
    labels = tuple(label.item() if hasattr(label, "item") else label for label in classes)
    if isinstance(classes, str | set) or len(labels) < 2 or len(set(labels)) < len(labels):
        raise ValueError(f"`classes` must list two or more different labels, not {classes!r}.")
    return labels


def positions(y: Array, classes: tuple[Any, ...]) -> PyTree:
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


def labels_at(places: Array, classes: tuple[Any, ...]) -> PyTree:
    if classes == tuple(range(len(classes))):
        return places
    return pick(np.asarray(classes), on_host(places))


def _some(labels: np.ndarray) -> str:
    found = list(dict.fromkeys(labels[:10_000].tolist()))
    found += [v for v in labels[~np.isin(labels, [0, 1])][:1].tolist() if v not in found]
    return ", ".join(map(repr, found[:5])) + (", …" if len(found) > 5 else "")
