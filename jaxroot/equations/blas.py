"""Weighted products of designs on the host. A design is dense, SciPy's CSR, or None for ones."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import scipy

from jaxroot.core.arrays import Array, DType
from jaxroot.data.table import sparse_view

Design: TypeAlias = Array

# Rows are multiplied a tile at a time: it stays in cache, and float32 keeps its digits.
_TILE_NUMBERS, _TILE_ROWS = 2**16, (512, 4096)
# With a larger share of entries, a sparse design is multiplied by itself faster once dense.
_SPARSE = 0.08


def times(design: Array, beta: Array) -> Array:
    return (design @ beta[:, 0])[:, None] if beta.shape[1] == 1 else design @ beta


def product(first: Array, second: Array) -> Array:
    """Of two vectors, where None stands for ones."""
    return second if first is None else first if second is None else first * second


def squared(design: Design) -> Design:
    if not scipy.sparse.issparse(design):
        return None if design is None else design**2
    return sparse_view(type(design), (design.data**2, design.indices, design.indptr), design.shape)


def total(design: Design, weight: Array, values: Array) -> Array:
    """Σ w·x ⊗ values, as a (p, m) matrix in float64."""
    values = _weighted(weight, values)
    if design is None:
        return values.sum(axis=0, dtype=np.float64, keepdims=True)
    if scipy.sparse.issparse(design):
        parts = design.data, design.indices, design.indptr
        transposed = sparse_view(scipy.sparse.csc_array, parts, design.shape[::-1])
        return times(transposed, values.astype(np.float64, copy=False))
    if design.dtype == np.float64:
        return times(design.T, values)
    tiles = _tiles(len(values), 1)
    return sum(times(design[rows].T, values[rows]).astype(np.float64) for rows in tiles)


def block(left: Design, weight: Array, slope: Array, right: Design, dtype: DType) -> Array:
    """Σ w·xₜ ⊗ slope ⊗ xⱼ, as a (p·m, q, k) array."""
    n, m, k = slope.shape
    if right is None:
        return total(left, weight, slope.reshape(n, -1)).reshape(-1, 1, k)
    if left is None:
        return total(right, weight, slope.reshape(n, -1)).reshape(-1, m, k).transpose(1, 0, 2)
    slope = _weighted(weight, slope.reshape(n, -1))
    if (
        left is right
        and m * k == 1
        and (sign := 1 if slope.min() >= 0 else -1 * (slope.max() <= 0))
    ):
        found = sign * gram([(left, np.sqrt(sign * slope))], None, dtype)
    else:
        found = _cross([(left, None)], [(right, slope)], dtype)
    p, q = left.shape[1], right.shape[1]
    return found.reshape(p, q, m, k).transpose(0, 2, 1, 3).reshape(p * m, q, k)


def gram(terms: list[tuple[Design, Array]], weight: Array, dtype: DType) -> Array:
    """Σ w·zzᵀ, where z holds each term's x ⊗ c end to end. BLAS forms only one triangle."""
    if weight is not None:
        root = np.sqrt(weight)[:, None]
        terms = [(design, root * c) for design, c in terms]
    return _cross(terms, terms, dtype)


def _cross(
    left: list[tuple[Design, Array]], right: list[tuple[Design, Array]], dtype: DType
) -> Array:
    designs = [design for design, _ in (*left, *right) if design is not None]
    n = right[0][1].shape[0]
    if any(scipy.sparse.issparse(x) and x.nnz < _SPARSE * n * x.shape[1] for x in designs):
        other = _sparse_rows(right)
        return ((other if left is right else _sparse_rows(left)).T @ other).toarray()
    found = np.float64(0)
    for rows in _tiles(n, sum(x.shape[1] * c.shape[1] for x, c in right if x is not None)):
        other = _dense_rows(right, rows, dtype)
        found += (other if left is right else _dense_rows(left, rows, dtype)).T @ other
    return found


def _dense_rows(terms: list[tuple[Design, Array]], rows: slice, dtype: DType) -> Array:
    def outer(design: Design, c: Array) -> Array:
        if design is None:
            return c[rows].astype(dtype, copy=False)
        x = design[rows].toarray() if scipy.sparse.issparse(design) else design[rows]
        if c is None:
            return x.astype(dtype, copy=False)
        if c.shape[1] == 1:
            return np.multiply(x, c[rows], dtype=dtype)
        return np.multiply(x[:, :, None], c[rows, None], dtype=dtype).reshape(len(x), -1)

    parts = [outer(*term) for term in terms]
    return np.hstack(parts) if parts[1:] else parts[0]


def _sparse_rows(terms: list[tuple[Design, Array]]) -> Array:
    def outer(design: Design, c: Array) -> Array:
        x = scipy.sparse.csr_array(np.ones((len(c), 1)) if design is None else design, dtype=float)
        if c is None:
            return x
        m = c.shape[1]
        values = x.data[:, None] * np.repeat(c, np.diff(x.indptr), axis=0)
        columns = x.indices[:, None] * m + np.arange(m, dtype=x.indices.dtype)
        parts = values.ravel(), columns.ravel(), x.indptr * m
        return scipy.sparse.csr_array(parts, shape=(len(c), x.shape[1] * m))

    return scipy.sparse.hstack([outer(*term) for term in terms], format="csr")


def _weighted(weight: Array, values: Array) -> Array:
    return values if weight is None else weight[:, None] * values


def _tiles(n: int, width: int) -> Iterator[slice]:
    size = int(np.clip(_TILE_NUMBERS // max(width, 1), *_TILE_ROWS))
    return (slice(start, start + size) for start in range(0, n, size))
