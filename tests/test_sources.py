"""Rows in memory: chunks, subsamples, borrowed buffers and sparse windows give the rows given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxroot import Weighted
from jaxroot.data import borrowed, lanes, resident
from jaxroot.data.borrowed import Borrowed, aligned_empty
from jaxroot.data.resident import Resident, weigh
from jaxroot.data.sparse import Room, Sparse, dense, least_capacities
from jaxroot.data.table import read_table

rng = np.random.default_rng(0)


def place(data, dtype=np.float64):
    return Resident.of(read_table(data), np.dtype(dtype))


def gram(batch):
    x = dense(batch.leaves[0])
    return weigh(batch), (x.T * batch.weight) @ x


def uneven_rows(n, d):
    """Mostly short rows, with empty ones at both ends and one that is full."""
    matrix = rng.normal(size=(n, d)) * (rng.random((n, d)) < 2 / d)
    matrix[[0, -1]], matrix[n // 2] = 0, 1
    return matrix


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_chunks_count_every_row_once(monkeypatch, form, dtype):
    monkeypatch.setattr(resident, "_CPU_CHUNK", 2**12)
    monkeypatch.setattr(resident, "_BLOCK", 8)
    X, (count, sampling) = uneven_rows(1003, 5).astype(dtype), rng.integers(4, size=(2, 1003))
    source = place(Weighted(form(X), frequency=count, sampling=sampling), dtype)
    (n, mass), found = source.total(gram)
    assert (n, mass) == (count.sum(), count @ sampling)
    np.testing.assert_allclose(found, (X.T * count * sampling) @ X, atol=1e4 * np.finfo(dtype).eps)

    # A subsample has one row from each run of seven, with its own weight.
    def visited(batch):
        rows = dense(batch.leaves[0]) * batch.count[:, None]
        return jnp.zeros((1003, 5), dtype).at[batch.index].add(rows)

    full = place(form(np.abs(X) + 1), dtype).thinned(7).total(visited)
    (chosen,) = np.nonzero(full[:, 0])
    np.testing.assert_array_equal(chosen // 7, np.arange(1003 // 7))
    np.testing.assert_array_equal(full[chosen], np.abs(X[chosen]) + 1)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "width"), [(np.float64, 3), (np.float32, 20), (np.uint8, 2)])
def test_borrowed_rows_are_right_at_every_alignment(monkeypatch, order, dtype, width):
    monkeypatch.setattr(borrowed, "_WORTHWHILE_BYTES", 0)
    n, starts = 200, np.arange(192)

    @jax.jit
    def read(leaf):
        windows = jax.lax.map(lambda start: leaf.window(start, 9), starts)
        return leaf.take(jnp.arange(n)[::-1]), leaf.window(0, n), windows

    for offset in range(64 // np.dtype(dtype).itemsize):
        X = aligned_empty((n * width + offset,), dtype)[offset:].reshape((n, width), order=order)
        X[:] = rng.integers(200, size=X.shape)
        (leaf,) = place(X).leaves
        assert isinstance(leaf, Borrowed)
        assert 0 <= leaf.middle.unsafe_buffer_pointer() - X.ctypes.data < 64
        backwards, whole, windows = read(leaf)
        np.testing.assert_array_equal(backwards, X[::-1])
        np.testing.assert_array_equal(whole, X)
        np.testing.assert_array_equal(windows, X[starts[:, None] + np.arange(9)])


@pytest.mark.parametrize("roomy", [False, True])
def test_sparse_windows_and_products_match_dense_ones(roomy):
    X = uneven_rows(50, 30)
    matrix, v, c = scipy.sparse.csr_array(X), rng.normal(size=(30, 2)), rng.normal(size=(6, 2))
    capacities = Room().grant(0, least_capacities(matrix)) if roomy else None

    @jax.jit
    def products(leaf, v, c):
        def at(start):
            both = leaf.window(start, 6), leaf.take(start + jnp.arange(6))
            return [(dense(rows), rows @ v, rows.transposed_times(c)) for rows in both]

        return jax.lax.map(at, jnp.arange(45))

    windows = X[np.arange(45)[:, None] + np.arange(6)]
    for found in products(Sparse.of(matrix, capacities), v, c):
        for ours, exact in zip(found, (windows, windows @ v, windows.mT @ c), strict=True):
            np.testing.assert_allclose(ours, exact, atol=1e-12)


def test_one_long_row_does_not_inflate_memory():
    lengths = np.r_[np.full(20_000, 3), 3000]
    starts = np.r_[0, np.cumsum(lengths)]
    columns = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    matrix = scipy.sparse.csr_array((np.ones(starts[-1]), columns, starts), shape=(20_001, 10**6))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(place(matrix))) < 20 * matrix.nnz


def test_capacities_seldom_grow():
    room, granted = Room(), set()
    for _ in range(200):
        starts = np.r_[0, np.cumsum(rng.poisson(15, 4096))]
        parts = np.ones(starts[-1]), np.zeros(starts[-1], int), starts
        needed = least_capacities(scipy.sparse.csr_array(parts, shape=(4096, 99)))
        granted.add(capacities := room.grant(0, needed))
        assert np.all(np.greater_equal(capacities, needed)) and capacities[-1] < 1.4 * needed[-1]
    assert len(granted) <= 3


def moments(batch):
    x, y = batch.leaves
    weighted = batch.weight * y
    return weigh(batch)[0], weighted @ x if x.shape[1] == 3 else x.transposed_times(weighted)


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("width", [3, 4])
def test_float32_is_accurate_within_a_chunk_of_any_size(float32, monkeypatch, width, cores):
    # Equal terms are the worst case: added one by one, these lose 5%.
    monkeypatch.setattr(lanes, "worthwhile", lambda numbers: cores)
    monkeypatch.setattr(resident, "_CPU_CHUNK", resident._ACCELERATOR_CHUNK)
    n = 2**22 + 5
    X = np.full((n, width), 0.7, np.float32)
    X = X if width == 3 else scipy.sparse.csr_array(X)
    count, total = place((X, np.full(n, 0.1, np.float32)), np.float32).total(moments)
    assert count == n
    np.testing.assert_allclose(total, 0.07 * n, rtol=1e-5)


def test_float32_is_accurate_over_a_hundred_million_rows(float32):
    def sums(batch):
        x = batch.leaves[0][:, None] * jnp.float32([0.1, 1.7])
        return weigh(batch)[0], batch.weight @ x

    values = np.tile(np.arange(250, dtype=np.uint8), 400_000)
    count, total = place(values, np.float32).total(sums)
    assert count == 10**8
    np.testing.assert_allclose(total, 124.5e8 * np.array([0.1, 1.7]), rtol=1e-6)
