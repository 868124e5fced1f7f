"""Weighted products of designs on the host. A design is dense, SciPy's CSR, or None for ones."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import scipy

from jaxroot.core.arrays import Array, DType
from jaxroot.data.sparse import CSR, is_sparse
from jaxroot.data.tables.table import rows_of, sparse_view

Design: TypeAlias = "Array | CSR | None"
Outer: TypeAlias = tuple[Design, Array | None]  # x ⊗ c, where None stands for ones

# Rows are multiplied a tile at a time: it stays in cache, and float32 keeps its digits.
_TILE_NUMBERS, _TILE_ROWS = 2**16, (1024, 4096)
# OpenBLAS multiplies up to a million pairs without packing them, and then three times as fast.
_SHORT, _UNPACKED = 512, 10**6
# With a larger share of entries, a sparse design is multiplied by itself faster once dense.
_SPARSE = 0.08


def predictor(design: Array, beta: Array) -> Array:
    """Most solves start at zero, where the design need not be read."""
    if beta[:1].any() or beta.any():
        return times(design, beta)
    return np.zeros((design.shape[0], beta.shape[1]), beta.dtype)


def times(design: Array, beta: Array) -> Array:
    return (design @ beta[:, 0])[:, None] if beta.shape[1] == 1 else design @ beta


def product(first: Array, second: Array | None) -> Array:
    """Of two vectors, where None stands for ones."""
    return first if second is None else first * second


def squared(design: Design) -> Design:
    if not is_sparse(design):
        return None if design is None else design**2
    return sparse_view(type(design), (design.data**2, design.indices, design.indptr), design.shape)


def total(design: Design, weight: Array | None, values: Array) -> Array:
    """Σ w·x ⊗ values, as a (p, m) matrix in float64."""
    return totalling(design)(_weighted(weight, values))


def totalling(design: Design) -> Callable[[Array], Array]:
    """values ↦ Σ x ⊗ values."""
    if design is None:
        return lambda values: values.sum(axis=0, dtype=np.float64, keepdims=True)
    if is_sparse(design):
        parts = design.data, design.indices, design.indptr
        transposed = sparse_view(scipy.sparse.csc_array, parts, design.shape[::-1])
        return lambda values: times(transposed, values.astype(np.float64, copy=False))
    if design.dtype == np.float64:
        return functools.partial(times, design.T)
    tiles, zero = list(_tiles(len(design), 1)), np.float64(0)
    return lambda values: sum((times(design[i].T, values[i]).astype(float) for i in tiles), zero)


def each_times(matrices: Array, vectors: Array) -> Array:
    """Each row's matrix times its vector."""
    if matrices.shape[2] == 1:
        return matrices[..., 0] * vectors
    return np.einsum("...mk,...k->...m", matrices, vectors)


def block(left: Design, weight: Array | None, slope: Array, right: Design, dtype: DType) -> Array:
    """Σ w·xₜ ⊗ slope ⊗ xⱼ, as a (p·m, q, k) array."""
    n, m, k = slope.shape
    if right is None:
        return total(left, weight, slope.reshape(n, -1)).reshape(-1, 1, k)
    if left is None:
        return total(right, weight, slope.reshape(n, -1)).reshape(-1, m, k).transpose(1, 0, 2)
    slope = _weighted(weight, slope.reshape(n, -1))
    if left is right and m * k == 1:
        found = _square(left, slope, dtype)
    else:
        found = _cross([(left, None)], [(right, slope)], dtype)
    p, q = left.shape[1], right.shape[1]
    return found.reshape(p, q, m, k).transpose(0, 2, 1, 3).reshape(p * m, q, k)


def gram(terms: Sequence[tuple[Design, Array]], weight: Array | None, dtype: DType) -> Array:
    """Σ w·zzᵀ, where z holds each term's x ⊗ c end to end. BLAS forms only one triangle."""
    if weight is not None:
        root = np.sqrt(weight)[:, None]
        terms = [(design, root * c) for design, c in terms]
    return _cross(terms, terms, dtype)


def _square(design: Array, slope: Array, dtype: DType) -> Array:
    """Σ slope·xxᵀ, by one triangle unless the slopes differ in sign."""
    least, most = slope.min(), slope.max()
    if least == most:
        return least * _cross(plain := [(design, None)], plain, dtype)
    if np.count_nonzero(slope) < len(slope) / 4:  # as round a jump
        rows = np.flatnonzero(slope)
        design, slope = design[rows], slope[rows]
    if sign := 1 if least >= 0 else -1 * (most <= 0):
        return sign * gram([(design, np.sqrt(sign * slope))], None, dtype)
    return _cross([(design, None)], [(design, slope)], dtype)


def _cross(left: Sequence[Outer], right: Sequence[Outer], dtype: DType) -> Array:
    designs = [design for design, _ in (*left, *right) if design is not None]
    n = next(part.shape[0] for term in right for part in term if part is not None)
    if any(is_sparse(x) and x.nnz < _SPARSE * n * x.shape[1] for x in designs):
        other = _sparse_rows(right)
        return ((other if left is right else _sparse_rows(left)).T @ other).toarray()
    found = np.float64(0)
    width = sum(x.shape[1] * (1 if c is None else c.shape[1]) for x, c in right if x is not None)
    # SciPy's cost for each call is such that the longest tiles are best.
    for rows in _tiles(n, 1 if any(map(is_sparse, designs)) else width):
        other = _dense_rows(right, rows, dtype)
        found += _tile_product(other if left is right else _dense_rows(left, rows, dtype), other)
    return found


def _tile_product(left: Array, right: Array) -> Array:
    """leftᵀ·right."""
    (n, p), q = left.shape, right.shape[1]
    if left is right or n % _SHORT or _SHORT * p * q > _UNPACKED:
        return left.T @ right
    return (left.reshape(-1, _SHORT, p).mT @ right.reshape(-1, _SHORT, q)).sum(axis=0)


def _dense_rows(terms: Sequence[Outer], rows: slice, dtype: DType) -> Array:
    def outer(x: Design, c: Array | None) -> Array:
        if is_sparse(x):  # which is multiplied before it is made dense
            return _sparse_outer(x, c, dtype).toarray()
        if x is None or c is None:
            return np.asarray(c if x is None else x, dtype)
        if c.shape[1] == 1:
            return np.multiply(x, c, dtype=dtype)
        return np.multiply(x[:, :, None], c[:, None], dtype=dtype).reshape(len(x), -1)

    parts = [outer(*(x if x is None else rows_of(x, rows) for x in term)) for term in terms]
    return np.hstack(parts) if parts[1:] else parts[0]


def _sparse_rows(terms: Sequence[Outer]) -> CSR:
    parts = [
        scipy.sparse.csr_array(c, dtype=float)
        if design is None
        else _sparse_outer(design, c, float)
        for design, c in terms
    ]
    return scipy.sparse.hstack(parts, format="csr")


def _sparse_outer(x: CSR, c: Array | None, dtype: DType) -> CSR:
    """Each row's x ⊗ c."""
    values, columns, m = x.data, x.indices, 1 if c is None else c.shape[1]
    if c is not None:
        values = values[:, None] * np.repeat(c, np.diff(x.indptr), axis=0)
    if m > 1:
        columns = columns[:, None] * m + np.arange(m, dtype=columns.dtype)
    parts = values.ravel().astype(dtype, copy=False), columns.ravel(), x.indptr * m
    return sparse_view(scipy.sparse.csr_array, parts, (x.shape[0], x.shape[1] * m))


def _weighted(weight: Array | None, values: Array) -> Array:
    return values if weight is None else weight[:, None] * values


def _tiles(n: int, width: int) -> Iterator[slice]:
    size = _SHORT * int(np.clip(_TILE_NUMBERS // max(width, 1), *_TILE_ROWS) // _SHORT)
    return (slice(start, start + size) for start in range(0, n, size))
