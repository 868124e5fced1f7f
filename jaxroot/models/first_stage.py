"""The projection of regressors on instruments, from sums over rows.

ZᵀZ loses the digits that tell an uncentred instrument from a redundant one. Where it is badly
conditioned, further passes centre the instruments and make them orthogonal, row by row.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import frozen, insist, on_host, possibly, repeat, when
from jaxroot.core.floats import all_finite, epsilon, or_one
from jaxroot.equations.orthogonal import orthogonalise

# A combination of instruments is left out if it is within so many roundings of zero.
_ROUNDINGS = 16
# It must then be under this share of their standard deviations too, or it may be a real one.
_NEGLIGIBLE = 2e-6


class Recoding(NamedTuple):
    """z ↦ (z − centre)·matrix."""

    centre: Array
    matrix: Array

    def of(self, z: Array) -> Array:
        return (z - self.centre.astype(z.dtype)) @ self.matrix.astype(z.dtype)


def first_stage(
    moments: Callable[..., Array], read: Callable[[PyTree], tuple[Array, Array]], intercept: bool
) -> Recoding:
    """What turns z into x̂. `read(row)` gives (z, x), each after a 1 if there is an `intercept`."""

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
    found = sums(recoding) if possibly(doubtful) else found
    held = insist(~xp.any(~kept & (xp.diagonal(found) > limit**2)), _too_coarse)
    gram, units = _correlations(
        xp.where(kept & kept[:, None], found[:, :count], np.diag(zeros + 1))
    )
    slopes = units * xp.linalg.solve(gram, units * kept[:, None] * found[:, count:-1])
    return recoding._replace(matrix=xp.where(held, recoding.matrix @ slopes, np.nan))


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

    def improve(_: int, matrix: Array) -> Array:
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
