"""From encoded rows and θ to means, with their derivatives and standard errors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import in_float64, on_host
from jaxroot.core.programs import compiled
from jaxroot.data.slab import power_of_two
from jaxroot.estimation.regressions import linear_part, link_of
from jaxroot.estimation.sample import Encoded
from jaxroot.models.families import LINKS
from jaxroot.models.nonlinear import NonlinearLeastSquares

Mean: TypeAlias = Callable[[Array], Array]  # of one row's vector η

_WINDOW = 2**14  # rows in one call of a compiled function, so that it serves any number
_HELD = 2**22  # numbers in a product of a design and a covariance


def _softmax(eta: Array) -> Array:
    return jax.nn.softmax(jnp.pad(eta, (1, 0)))


MEANS: dict[str, Mean] = {name: link.mean for name, link in LINKS.items()}
MEANS |= {"softmax": _softmax, "full_softmax": jax.nn.softmax}


class Linear(NamedTuple):
    """Some rows' η, and the design, which is the derivative of each column of η."""

    eta: np.ndarray
    design: Array


@dataclass(frozen=True, eq=False)
class Predictor:
    """η = x·β + offset, where β is the entries `places` of θ, with a column for each output."""

    places: np.ndarray | None  # None if no one knows how H uses x
    link: str | None = None
    intercept: bool = False  # whether β starts with one, that X has no column for
    classes: tuple[str | float, ...] = ()
    curve: Callable[[PyTree, PyTree], Array] | None = None  # f(x, θ), which stands in for x·β

    @classmethod
    def of(cls, H: PyTree, names: Sequence[str], columns: Sequence[str] | None) -> Self:
        """`names` are θ's, and `columns` a formula's."""
        if isinstance(H, NonlinearLeastSquares):
            return cls(np.arange(len(names))[:, None], "identity", curve=H.f)
        if model := linear_part(H):
            size = len(names) - (model is not H and hasattr(H, "rule"))  # less a scale
            places = np.arange(size).reshape(-1, len(model.outputs or [None]))
            classes = getattr(model, "classes", ()) if model.outputs else ()
            return cls(places, link_of(model), model.intercept, classes)
        # A hand-written H's coefficients are named "age", or "beta[age]" in a pytree.
        found = {name.partition("[")[2][:-1]: place for place, name in enumerate(names)}
        found |= {name: place for place, name in enumerate(names)}
        if not columns or not set(columns) <= set(found):
            return cls(None)
        return cls(np.array([[found[column]] for column in columns]))

    def mean(self, kind: str | Mean) -> Mean:
        if self.places is None:
            raise ValueError(
                "This fit does not know how its H depends on a row, so cannot predict. Work from "
                "`.theta`, with `.delta` for standard errors."
            )
        if callable(kind):
            return kind
        if kind not in ("mean", "linear"):
            raise ValueError(f'`kind` must be "mean", "linear" or a function, not {kind!r}.')
        if kind == "mean" and self.link is None:
            raise ValueError(
                "A hand-written H does not say what its mean is. Give the mean as a function of "
                'x·θ, such as kind=jax.nn.sigmoid, or ask for x·θ itself with kind="linear".'
            )
        return MEANS[self.link if kind == "mean" and self.link else "identity"]

    def outputs(self, count: int) -> tuple[str | float, ...]:
        """The classes that `count` columns of means stand for; none for a single mean."""
        return self.classes[-count:]

    def eta(self, theta: PyTree, rows: Encoded) -> np.ndarray:
        if self.curve:
            curve = jax.tree_util.Partial(self.curve)
            return by_rows(_on_curve, (curve, theta), rows.X)[0].reshape(len(rows.X), 1)
        beta = flat(theta)[self.places]
        X = rows.X[:, None] if rows.X.ndim == 1 else rows.X
        if X.shape[1] != (width := len(beta) - self.intercept):
            raise ValueError(f"The fit has {width} columns, but the new rows have {X.shape[1]}.")
        eta = X @ beta[int(self.intercept) :] + beta[0] * self.intercept
        return eta if rows.offset is None else eta + np.reshape(rows.offset, (len(eta), -1))

    def linear(self, theta: PyTree, rows: Encoded) -> Linear:
        eta, X = self.eta(theta, rows), rows.X
        if self.curve:
            return Linear(eta, by_rows(_on_curve, (jax.tree_util.Partial(self.curve), theta), X)[1])
        ones = np.ones((len(eta), int(self.intercept)))
        if scipy.sparse.issparse(X):
            return Linear(eta, scipy.sparse.hstack([ones, X], format="csr"))
        return Linear(eta, np.column_stack([ones, X]))

    def covariances(self, design: Array, cov: np.ndarray) -> np.ndarray:
        """Each row's covariance of η. It is NaN if it needs a variance that is unknown."""
        assert self.places is not None
        unknown = np.isnan(cov.diagonal())[self.places].any(axis=1)
        cov, outputs = np.nan_to_num(cov), list(self.places.T)
        blocks = [[cov[np.ix_(left, right)] for left in outputs] for right in outputs]
        step, parts = max(_HELD // design.shape[1], 1), []
        for start in range(0, design.shape[0], step):
            X = design[start : start + step]
            parts.append(np.array([[(X * (X @ C)).sum(axis=1) for C in row] for row in blocks]).T)
        return np.where((abs(design) @ unknown > 0)[:, None, None], np.nan, np.concatenate(parts))


def flat(theta: PyTree) -> np.ndarray:
    return np.concatenate([leaf.ravel() for leaf in in_float64(jax.tree.leaves(theta))])


def means(mean: Mean, eta: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's means, and their Jacobian in η."""
    return along(mean, eta, np.zeros_like(eta))[:2]


def along(mean: Mean, eta: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, ...]:
    """The same, and the derivative of that Jacobian as η moves by `change`."""
    return by_rows(_along, jax.tree_util.Partial(mean), eta, change)


def intervals(
    predictor: Predictor, mean: Mean, linear: Linear, cov: np.ndarray, critical: float
) -> np.ndarray:
    """Estimates, standard errors and limits, on a last axis.

    Limits are taken on the scale of η, or of the log odds, so that they stay in the mean's range.
    """
    value, slopes = means(mean, linear.eta)
    spread = predictor.covariances(linear.design, cov)
    stderr = np.sqrt(np.maximum(np.einsum("nkj,njl,nkl->nk", slopes, spread, slopes), 0))
    ends = np.array([value - critical * stderr, value + critical * stderr])
    bent = ends
    if mean in (_softmax, jax.nn.softmax):
        half = critical * stderr / (value * (1 - value))
        bent = scipy.special.expit(scipy.special.logit(value) + np.array([-half, half]))
    elif value.shape[1] == linear.eta.shape[1] == 1:
        half = critical * np.sqrt(np.maximum(spread[:, 0], 0))
        bent = np.sort([means(mean, linear.eta + side * half)[0] for side in (-1, 1)], axis=0)
    # A mean that turns, or has a pole, within the interval keeps the symmetric one.
    ends = np.where((bent[0] <= value) & (value <= bent[1]), bent, ends)
    return np.stack([value, stderr, *ends], axis=-1)


def by_rows(function: Callable[..., PyTree], shared: PyTree, *arrays: Array) -> PyTree:
    """`function(shared, *row)` for each row, by a program that does not depend on their number."""
    rows = len(arrays[0])
    size = min(power_of_two(2 * max(rows, 512) - 1), _WINDOW)

    def windows() -> Iterator[Iterable[Array]]:
        for start in range(0, rows, size):
            stop = start + size
            index = slice(start, stop) if stop <= rows else np.arange(start, stop).clip(0, rows - 1)
            yield (np.asarray(array)[index] for array in arrays)

    parts = on_host([_each_row(shared, *window, function=function) for window in windows()])
    return jax.tree.map(lambda *some: np.concatenate(some, dtype=float)[:rows], *parts)


@compiled
def _each_row(shared: PyTree, *arrays: Array, function: Callable[..., PyTree]) -> PyTree:
    return jax.vmap(lambda *row: function(shared, *row))(*arrays)


def _along(mean: Mean, eta: Array, change: Array) -> tuple[Array, Array, Array]:
    def vector(eta: Array) -> Array:
        return jnp.ravel(mean(eta))

    return vector(eta), *jax.jvp(jax.jacfwd(vector), (eta,), (change,))


def _on_curve(shared: tuple[Callable[..., Array], PyTree], x: Array) -> tuple[Array, Array]:
    curve, theta = shared
    value, slopes = jax.value_and_grad(lambda theta: jnp.squeeze(curve(x, theta)))(theta)
    return value, jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(slopes)])
