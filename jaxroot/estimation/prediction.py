"""From encoded rows and θ to means, with their derivatives and standard errors."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import in_float64
from jaxroot.data.cpu import by_rows
from jaxroot.data.sparse import is_sparse
from jaxroot.equations.estimable import Encoded, MeanForm
from jaxroot.inference.result import Inference
from jaxroot.models.means import model_with_mean

Function: TypeAlias = Callable[[Array], Array]

_HELD = 2**22  # numbers in a product of a design and a covariance


class Mean(NamedTuple):
    function: Function  # of one row's vector η
    scale: str | None = None  # the link on whose scale intervals are taken, if not on that of η


class Predictor(MeanForm):
    @property
    def model(self) -> PyTree:
        """One that has this mean."""
        return model_with_mean(self.link or "identity", tuple(self.limits))

    @property
    def has_extras(self) -> bool:
        return self.model.mean_needs is not None

    @property
    def is_relative(self) -> bool:
        return self.link == "relative"

    def mean(self, kind: str | Function) -> Mean:
        if self.places is None:
            raise ValueError(
                "This fit does not know how its H depends on a row, so cannot predict. Work from "
                "`.theta`, with `.delta` for standard errors."
            )
        if kind == "linear" or callable(kind):
            function = kind if callable(kind) else _expected(model_with_mean("identity"))
            return Mean(_of_first(function) if self.has_extras else function)
        if kind != "mean":
            raise ValueError(f'`kind` must be "mean", "linear" or a function, not {kind!r}.')
        if self.link is None:
            raise ValueError(
                "A hand-written H does not say what its mean is. Give the mean as a function of "
                'x·θ, such as kind=jax.nn.sigmoid, or ask for x·θ itself with kind="linear".'
            )
        return Mean(_expected(self.model), self.model.interval_scale)

    def width(self, mean: Mean) -> int:
        """How many means a row has."""
        return means(mean, np.ones((1, np.asarray(self.places).shape[1])))[0].shape[1]

    def outputs(self, count: int) -> tuple[str | float, ...]:
        """The classes that `count` columns of means stand for; none for a single mean."""
        return () if self.has_extras and count == 1 else self.classes[-count:]

    def beta(self, theta: PyTree) -> np.ndarray:
        return np.append(flat(theta), 0)[self.places]

    def eta(self, theta: PyTree, rows: Encoded) -> np.ndarray:
        if self.curve:
            return self._on_curve(theta, rows.X)[0].reshape(len(rows.X), 1)
        beta, X = self.beta(theta), rows.X[:, None] if rows.X.ndim == 1 else rows.X
        slopes = beta[int(self.intercept) : len(beta) - self.has_extras]
        if X.shape[1] != len(slopes):
            raise ValueError(f"The fit has {len(slopes)} columns, but the rows have {X.shape[1]}.")
        constants = beta[: int(self.intercept)], beta[len(beta) - self.has_extras :]
        eta = X @ slopes + np.vstack(constants).sum(axis=0)
        if rows.offset is not None:
            eta[:, : 1 if self.has_extras else None] += np.reshape(rows.offset, (len(eta), -1))
        return eta

    def design(self, theta: PyTree, X: Array) -> Array:
        """The derivative of each column of η in its coefficients."""
        if self.curve:
            return self._on_curve(theta, X)[1]
        first, last = (np.ones((X.shape[0], int(has))) for has in (self.intercept, self.has_extras))
        if is_sparse(X):
            return scipy.sparse.hstack([first, X, last], format="csr")
        return np.column_stack([first, X, last])

    def covariances(self, design: Array, whole: Inference) -> np.ndarray:
        """Each row's covariance of η. It is NaN if it needs a variance that is unknown."""
        assert self.places is not None
        cov, factored = in_float64((whole.cov, whole._factored))
        unknown = np.append(np.isnan(cov.diagonal()), False)[self.places].any(axis=1)
        outputs = list(self.places.T)
        if factored:  # x·W is taken first, since x·cov·x would cancel away every digit
            basis, inner = np.pad(factored.basis, [(0, 1), (0, 0)]), np.nan_to_num(factored.inner)
            blocks = [[inner] * len(outputs)] * len(outputs)
        else:
            cov = np.nan_to_num(np.pad(cov, (0, 1)))
            blocks = [[cov[np.ix_(left, right)] for right in outputs] for left in outputs]
        step, parts = max(_HELD // (len(cov) * len(outputs)), 1), []
        for start in range(0, design.shape[0], step):
            X = design[start : start + step]
            sides = list(enumerate(X @ basis[own] if factored else X for own in outputs))
            sums = [[(R * (L @ blocks[j][k])).sum(axis=1) for k, R in sides] for j, L in sides]
            parts.append(np.array(sums).T)
        return np.where((abs(design) @ unknown > 0)[:, None, None], np.nan, np.concatenate(parts))

    def contrasts(self, design: Array, size: int) -> Iterator[np.ndarray]:
        """In blocks of rows, the derivative of each η in θ, with a row's outputs together."""
        assert self.places is not None
        step = max(_HELD // (size * self.places.shape[1]), 1)
        pickers = np.eye(size + 1, size)[self.places].reshape(len(self.places), -1)
        for start in range(0, design.shape[0], step):
            yield (design[start : start + step] @ pickers).reshape(-1, size)

    def _on_curve(self, theta: PyTree, X: Array) -> tuple[Array, Array]:
        shared = jax.tree_util.Partial(self.curve), theta
        return in_float64(by_rows(_with_slopes, shared, np.asarray(X)))


@functools.lru_cache(maxsize=64)  # so that equal means share a compiled program
def _expected(model: PyTree) -> Function:
    return (lambda eta: model.expected(eta[0], eta[1:])) if model.mean_needs else model.expected


@functools.lru_cache(maxsize=16)
def _of_first(function: Function) -> Function:
    """A function of x·β alone, for an η with further entries."""
    return lambda eta: function(eta[:1])


def flat(theta: PyTree) -> np.ndarray:
    return np.concatenate([leaf.ravel() for leaf in in_float64(jax.tree.leaves(theta))])


def means(mean: Mean, eta: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's means, and their Jacobian in η."""
    return along(mean, eta, np.zeros_like(eta))[:2]


def along(mean: Mean, eta: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, ...]:
    """The same, and the derivative of that Jacobian as η moves by `change`."""
    return in_float64(by_rows(_along, jax.tree_util.Partial(mean.function), (eta, change)))


def intervals(mean: Mean, eta: np.ndarray, spread: np.ndarray, critical: Array) -> np.ndarray:
    """Estimates, standard errors and limits, side by side. `spread` is each η's covariance.

    Limits are taken on the scale of η, of logs or of log odds, so as to stay in the mean's range.
    """
    value, slopes = means(mean, eta)
    stderr = np.sqrt(np.maximum(np.einsum("nkj,njl,nkl->nk", slopes, spread, slopes), 0))
    ends = np.array([value - critical * stderr, value + critical * stderr])
    bent = ends
    if mean.scale == "log":
        bent = value * np.exp(np.array([-stderr, stderr]) * critical / value)
    elif mean.scale == "logit":
        half = critical * stderr / (value * (1 - value))
        bent = scipy.special.expit(scipy.special.logit(value) + np.array([-half, half]))
    elif value.shape[1] == 1 and not slopes[:, :, 1:].any():
        variance = np.maximum(spread[:, 0], 0)
        half = critical * variance**0.5 * (np.arange(spread.shape[-1]) == 0)
        bent = np.sort([means(mean, eta + side * half)[0] for side in (-1, 1)], axis=0)
    # A mean that turns, or has a pole, within the interval keeps the symmetric one.
    ends = np.where((bent[0] <= value) & (value <= bent[1]), bent, ends)
    return np.hstack([value, stderr, *ends])


def _along(mean: Function, row: tuple[Array, Array]) -> tuple[Array, ...]:
    eta, change = row

    def vector(eta: Array) -> Array:
        return jnp.ravel(mean(eta))

    return vector(eta), *jax.jvp(jax.jacfwd(vector), (eta,), (change,))


def _with_slopes(shared: tuple[Callable[..., Array], PyTree], x: Array) -> tuple[Array, Array]:
    curve, theta = shared
    value, slopes = jax.value_and_grad(lambda theta: jnp.squeeze(curve(x, theta)))(theta)
    return value, jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(slopes)])
