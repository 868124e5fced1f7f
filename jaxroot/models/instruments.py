"""Two-stage least squares.

ZᵀZ loses the digits that tell an uncentred instrument from a redundant one. Where it is badly
conditioned, further passes centre the instruments and make them orthogonal, row by row.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, DType, PyTree, all_finite, epsilon, or_one, xp
from jaxroot.core.checks import refuse_wide
from jaxroot.core.control import frozen, insist, on_host, repeat, select, when
from jaxroot.core.pytrees import settings
from jaxroot.data.cpu import one_blas_thread
from jaxroot.equations.base import Likelihood, Model, Refits
from jaxroot.equations.basis import orthogonalise
from jaxroot.equations.estimable import ONLY_LEAST_SQUARES
from jaxroot.models.checks import like
from jaxroot.models.linear import Regression

# A combination of instruments is left out if it is within so many roundings of zero.
_ROUNDINGS = 16
# It must then be under this share of their standard deviations too, or it may be a real one.
_NEGLIGIBLE = 2e-6
# In a resample, a slight ridge copes with instruments that it lacks. A column of X is undetermined
# if the others leave of it no more than the rounding which that lets through.
_RIDGE, _SINGULAR = 1e-12, 1e-9


class Recoding(NamedTuple):
    """z ↦ (z − centre)·matrix."""

    centre: Array
    matrix: Array

    def of(self, z: Array) -> Array:
        return (z - self.centre.astype(z.dtype)) @ self.matrix.astype(z.dtype)


@settings
@dataclass(frozen=True)
class TwoStage(Regression):
    """H = x̂·(y − x·θ), where x̂ is the projection of x on the instruments."""

    basis: Recoding | None = None  # well conditioned, with zeros for redundant instruments
    first: Recoding | None = None

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, None]:
        if self.first is None:
            raise TypeError("The first stage needs all the rows, so pass this model to `solve`.")
        error = self._error(row, theta)
        return self.first.of(self.instruments(row, error.dtype)) * error, None

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        if not isinstance(rows, tuple | list) or len(rows) != 3:
            raise TypeError("Two-stage least squares takes its data as (X, y, Z).")
        if rows[2].ndim > 2:
            raise ValueError(f"Z must be a matrix, but has shape {rows[2].shape}.")
        return like(rows, [*super().prepare(tuple(rows[:2]), whole), rows[2]])

    def by_name(self, rows: PyTree) -> Mapping[str, Array]:
        return dict(zip("XyZ", rows, strict=False))

    def joined(self, rows: PyTree, columns: Mapping[str, Array]) -> PyTree:
        if "offset" in columns:
            raise ValueError(ONLY_LEAST_SQUARES)
        return rows

    def with_instruments(self, are_given: bool) -> Model:
        if not are_given:
            raise ValueError('Two-stage least squares needs instruments: "y ~ w + [x ~ z]".')
        return self

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        theta = super().complete(row, theta)
        x, _, z = row
        if z.size < x.size:
            raise ValueError(
                f"X has {x.size} columns, so Z needs at least as many, not {z.size}. Z holds the "
                "exogenous columns of X as well as the instruments."
            )
        refuse_wide(z.size, z.dtype, "The first stage", "Use fewer instruments.")
        return theta

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        def read(row: PyTree) -> tuple[Array, Array]:
            dtype = jnp.result_type(*row, 1.0)
            return self._padded(row[2], dtype), self._padded(row[0], dtype)

        basis, first = _first_stage(moments, read, self.intercept)
        return replace(self, basis=basis, first=first)

    def refits(self) -> Refits | None:
        """Both stages. With no instrument to spare, the first has no effect on the root."""
        assert self.basis and self.first
        size = self.first.matrix.shape[1]
        if np.count_nonzero(self.basis.matrix.any(axis=0)) == size:
            return None
        return Refits(Partial(TwoStage._columns, self), functools.partial(_two_stages, size))

    def moments(self, row: PyTree, theta: Array) -> Array:
        """z·(y − x·θ), for `gmm` to weight."""
        error = self._error(row, theta)
        value = jnp.atleast_1d(row[2]).astype(error.dtype) * error  # a product that BLAS can sum
        return jnp.append(error, value) if self.intercept else value

    @property
    def first_stage(self) -> Array:
        """The matrix that takes the `moments` to H."""
        assert self.first
        centre, matrix = self.first
        return matrix.T - np.outer(centre @ matrix, np.arange(len(centre)) == 0)

    def instruments(self, row: PyTree, dtype: DType) -> Array:
        return self._padded(row[2], dtype)

    def side_by_side(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """[X y Z] for some rows on the host, with any intercept."""
        (X, y, Z), ones = rows, np.ones((len(rows[0]), int(self.intercept)))
        return np.column_stack([ones, X, y, ones, Z])

    def likelihood(self) -> Likelihood:
        return Likelihood(dispersion=Partial(TwoStage.dispersion, self))

    def dispersion(self, row: PyTree, theta: Array) -> Array:
        return self._error(row, theta) ** 2

    def _columns(self, row: PyTree) -> tuple[Array, Array]:
        """The recoded instruments q, and [x y q]."""
        assert self.basis
        x, y, z = row
        q = self.basis.of(self._padded(z, y.dtype))
        return q, jnp.hstack([self._padded(x, y.dtype), y, q])

    def _error(self, row: PyTree, theta: Array) -> Array:
        return row[1] - self.eta(row[:2], theta)

    def _padded(self, vector: Array, dtype: DType) -> Array:
        """The vector, after the intercept's 1."""
        vector = jnp.atleast_1d(vector).astype(dtype)
        return jnp.pad(vector, (int(self.intercept), 0), constant_values=1)


def two_stage_least_squares(intercept: bool = False) -> TwoStage:
    """Instrumental-variable regression on data (X, y, Z).

    Z holds the instruments and every exogenous column of X. An `intercept` is added to both, and
    comes first in θ. Covariances treat the first stage as fixed, as is the convention.
    """
    return TwoStage(intercept=bool(intercept))


@one_blas_thread()
def _two_stages(size: int, sums: np.ndarray) -> np.ndarray:
    """A root for each of the `sums` of q·[x y q], or NaN. x has `size` entries."""
    count = sums.shape[1]
    gram = sums[..., -count:]
    ridge = _RIDGE * or_one(gram.diagonal(axis1=1, axis2=2))[:, None] * np.eye(count)
    fitted = np.linalg.solve(np.linalg.cholesky(gram + ridge), sums[..., :-count])
    R = np.linalg.qr(fitted, "r")[:, :size]
    own = np.abs(R.diagonal(axis1=1, axis2=2))
    found = np.all(own > _SINGULAR * np.linalg.norm(R[..., :size], axis=1), axis=1)
    roots = np.full((len(sums), size), np.nan)
    roots[found] = np.linalg.solve(R[found, :, :size], R[found, :, size:])[..., 0]
    return roots


def _first_stage(
    moments: Callable[..., Array], read: Callable[[PyTree], tuple[Array, Array]], intercept: bool
) -> tuple[Recoding, Recoding]:
    """A basis of the instruments, and what turns z into x̂. `read(row)` gives (z, x)."""

    def sums(recoding: Recoding | None) -> Array:
        """The means of q·[q, x, 1], for the recoded instruments q."""

        def pair(row: PyTree) -> tuple[Array, Array]:
            z, x = read(row)
            q = z if recoding is None else recoding.of(z)
            return q, jnp.concatenate([q, x, jnp.ones(1, q.dtype)])

        return on_host(moments(pair))

    found = sums(None)
    count, plain = len(found), frozen(found)
    correlations = _correlations(plain[:, :count])[0]
    doubtful = all_finite(plain) & (xp.linalg.eigvalsh(correlations)[0] < epsilon(plain) ** 0.4)
    zeros = np.zeros(count, plain.dtype)
    # The span of the instruments is all that matters, so the recoding needs no derivative.
    recoding, kept, limit = when(
        doubtful,
        lambda: _orthogonal(lambda recoding: frozen(sums(recoding)), plain, intercept),
        (Recoding(zeros, np.diag(zeros + 1)), zeros == 0, zeros),
    )
    found = select(doubtful, lambda: sums(recoding), found)
    held = insist(~xp.any(~kept & (xp.diagonal(found) > limit**2)), _too_coarse)
    gram, units = _correlations(
        xp.where(kept & kept[:, None], found[:, :count], np.diag(zeros + 1))
    )
    slopes = units * xp.linalg.solve(gram, units * kept[:, None] * found[:, count:-1])
    first = recoding._replace(matrix=xp.where(held, recoding.matrix @ slopes, np.nan))
    return recoding._replace(matrix=recoding.matrix * kept), first


def _orthogonal(
    sums: Callable[[Recoding], Array], plain: Array, intercept: bool
) -> tuple[Recoding, Array, Array]:
    """Orthogonal instruments, which to keep, and how large each of the others may be."""
    count, eps = len(plain), epsilon(plain)
    identity, size = np.eye(count, dtype=plain.dtype), xp.sqrt(or_one(xp.diagonal(plain)))
    centred = sums(Recoding(plain[:, -1], identity))
    variance = xp.diagonal(centred) - centred[:, -1] ** 2
    spread = xp.where(variance > 1e-4 * xp.diagonal(centred), xp.sqrt(xp.abs(variance)), size)
    # Without an intercept, centring would change the span.
    centre = xp.where(intercept & (np.arange(count) > 0), plain[:, -1], 0)

    def rounding(matrix: Array) -> Array:
        scaled = _ROUNDINGS * eps * size[:, None] * matrix
        return scaled.T @ scaled

    def improve(_: object, matrix: Array) -> Array:
        gram = sums(Recoding(centre, matrix))[:, :count]
        return orthogonalise(matrix, gram + rounding(matrix))[0]

    # Each combination's own square and its rounding's now add up to 1.
    matrix = repeat(4, improve, xp.diag(1 / size))
    shares, axes = xp.linalg.eigh(rounding(matrix))
    matrix = matrix @ axes
    limit = _NEGLIGIBLE * xp.linalg.norm(spread[:, None] * matrix, axis=0)
    return Recoding(centre, matrix), shares < 0.5, limit


def _correlations(gram: Array) -> tuple[Array, Array]:
    units = 1 / xp.sqrt(or_one(xp.diagonal(gram)))[:, None]
    return units * gram * units.T, units


def _too_coarse() -> ValueError:
    return ValueError(
        "Some instruments are so far from zero, beside their spread, that rounding hides whether "
        "they are redundant. Centre the columns of Z before taking powers or products, or use "
        "float64."
    )
