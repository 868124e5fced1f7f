"""Gaussian elimination on small matrices, or on stacks of them, in plain XLA.

A call of LAPACK needs its matrices transposed, and under `vmap` a loop over them. For a few rows
that takes longer to compile, and to run, than the elimination does.
"""

import jax
import jax.numpy as jnp
from jax import lax


@jax.jit
def inverse(matrix: jax.Array) -> jax.Array:
    """By Gauss and Jordan, with partial pivoting. A singular matrix gives NaN or infinity."""
    size = matrix.shape[-1]

    def eliminate(k: jax.Array, both: jax.Array) -> jax.Array:
        rows, column = _rows(size), _column(both, k)
        best = jnp.argmax(jnp.where(rows >= k, jnp.abs(column), -1), axis=-2, keepdims=True)
        pivot = jnp.where(rows == best, both, 0).sum(axis=-2, keepdims=True)
        pivot = pivot / _column(pivot, k)
        both = jnp.where(rows == best, _row(both, k), both)
        return jnp.where(rows == k, pivot, both - _column(both, k) * pivot)

    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype), matrix.shape)
    return lax.fori_loop(0, size, eliminate, jnp.concatenate([matrix, identity], -1))[..., size:]


@jax.jit
def cholesky(matrix: jax.Array) -> jax.Array:
    """From the lower triangle. It holds a NaN unless the matrix is positive definite."""
    size = matrix.shape[-1]

    def eliminate(k: jax.Array, rest: jax.Array) -> jax.Array:
        rows, column = _rows(size), _column(rest, k)
        column = jnp.where(rows >= k, column, 0) * lax.rsqrt(_row(column, k))
        return jnp.where(k == rows.T, column, rest - jnp.where(k < rows.T, column * column.mT, 0))

    return lax.fori_loop(0, size, eliminate, matrix)


@jax.jit
def solve_lower(factor: jax.Array, target: jax.Array) -> jax.Array:
    """By forward substitution, for each column of `target`."""
    size = factor.shape[-1]

    def substitute(k: jax.Array, rest: jax.Array) -> jax.Array:
        rows, column = _rows(size), _column(factor, k)
        found = _row(rest, k) / _row(column, k)
        return jnp.where(rows == k, found, rest - jnp.where(rows > k, column * found, 0))

    return lax.fori_loop(0, size, substitute, target.astype(jnp.result_type(factor, target)))


def _rows(size: int) -> jax.Array:
    return jnp.arange(size)[:, None]


def _row(matrix: jax.Array, k: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(matrix, k, matrix.ndim - 2, allow_negative_indices=False)


def _column(matrix: jax.Array, k: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(matrix, k, matrix.ndim - 1, allow_negative_indices=False)
