"""Rows in memory: slabs, chunks, subsamples and views give the rows that were given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.tree_util import Partial

from jaxroot import Weighted
from jaxroot.core.control import Driver
from jaxroot.core.shuffle import random_words
from jaxroot.data import cpu, memory, slab
from jaxroot.data.flat import aligned
from jaxroot.data.slab import weigh
from jaxroot.data.sparse import Room, Sparse, dense
from jaxroot.data.tables.table import read_table

rng = np.random.default_rng(0)
drivers = pytest.mark.parametrize("driver", Driver, ids=lambda driver: driver.name)


def place(data, dtype=np.float64, driver=Driver.HOST):
    return memory.place(read_table(data), np.dtype(dtype), driver)


def gram(batch):
    x = dense(batch.leaves[0])
    return weigh(batch), (x.T * batch.weight) @ x


def first_leaf(batch):
    return dense(batch.leaves[0])


def all_rows(source):
    return np.concatenate([rows for _, rows in source.each_row(Partial(first_leaf), 8)])


def uneven_rows(n, d):
    """Mostly short rows, with empty ones at both ends and one that is full."""
    matrix = rng.normal(size=(n, d)) * (rng.random((n, d)) < 2 / d)
    matrix[[0, -1]], matrix[n // 2] = 0, 1
    return matrix


@drivers
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_slabs_and_chunks_count_every_row_once(monkeypatch, form, dtype, driver):
    for name, size in [("CPU_SLAB", 2**12), ("CPU_CHUNK", 2**12), ("CORE_CHUNK", 2**10)]:
        monkeypatch.setattr(slab, name, size)
    monkeypatch.setattr(slab, "_BLOCK", 8)
    monkeypatch.setattr(memory, "_KEPT", 0)
    monkeypatch.setattr(cpu, "_LEAST_WORK", 2**10)
    X, (count, sampling) = uneven_rows(1003, 5).astype(dtype), rng.integers(4, size=(2, 1003))
    source = place(Weighted(form(X), frequency=count, sampling=sampling), dtype, driver)
    (n, mass), found = source.total(gram)
    assert (n, mass) == (count @ (sampling > 0), count @ sampling)
    np.testing.assert_allclose(found, (X.T * count * sampling) @ X, atol=1e4 * np.finfo(dtype).eps)
    present = count * sampling > 0
    np.testing.assert_array_equal(all_rows(source)[present], X[present])

    # A subsample has one row from each run of seven.
    X[:, 0] = np.arange(1003)
    sample = all_rows(place(form(X), dtype, driver).thinned(7))
    np.testing.assert_array_equal(sample[:, 0] // 7, np.arange(1003 // 7))
    np.testing.assert_array_equal(sample, X[sample[:, 0].astype(int)])


@pytest.mark.parametrize("n", [1, 63, 64, 65, 127, 128, 129, 300])
def test_any_number_of_rows_fits_one_program(monkeypatch, n):
    monkeypatch.setattr(slab, "CPU_SLAB", 2**10)
    x = 1 + rng.random(n)
    source = place(x)
    assert source.total(log_sum) == pytest.approx(np.log(x).sum())  # zeros would give NaN
    assert {(s.rows, s.leaves[0].values.shape) for s in source.slabs()} == {(64, (72,))}


def log_sum(batch):
    return batch.weight @ jnp.log(batch.leaves[0])


@pytest.mark.parametrize(("dtype", "width"), [(np.float64, 3), (np.float32, 20), (np.uint8, 2)])
def test_views_are_right_at_every_alignment(monkeypatch, dtype, width):
    monkeypatch.setattr(slab, "CPU_SLAB", 2**11)
    n = 256
    for offset in range(64 // np.dtype(dtype).itemsize):
        X = aligned(np.empty, n * width + offset, dtype)[offset:].reshape(n, width)
        X[:] = rng.integers(200, size=X.shape)
        source, first, last = place(X), X.ctypes.data, X.ctypes.data + X.nbytes - 1
        for part in source.slabs():
            view = part.leaves[0].values
            assert jax.device_put(view).unsafe_buffer_pointer() == view.ctypes.data
            assert first // 64 <= view.ctypes.data // 64
            assert (view.ctypes.data + view.nbytes - 1) // 64 <= last // 64
        np.testing.assert_array_equal(all_rows(source), X)


@pytest.mark.parametrize("roomy", [False, True])
def test_sparse_windows_and_products_match_dense_ones(roomy):
    X = uneven_rows(50, 30)
    matrix, v, c = scipy.sparse.csr_array(X), rng.normal(size=(30, 2)), rng.normal(size=(6, 2))
    leaf = Sparse.of(matrix, 64, Room().grant(0, matrix)) if roomy else Sparse.of(matrix)

    @jax.jit
    def products(leaf, v, c):
        def at(start):
            both = leaf.window(start, 6), leaf.take(start + jnp.arange(6)).window(0, 6)
            return [(dense(rows), rows @ v, rows.transposed_times(c)) for rows in both]

        return jax.lax.map(at, jnp.arange(45))

    windows = X[np.arange(45)[:, None] + np.arange(6)]
    for found in products(leaf, v, c):
        for ours, exact in zip(found, (windows, windows @ v, windows.mT @ c), strict=True):
            np.testing.assert_allclose(ours, exact, atol=1e-12)


def test_one_long_row_does_not_inflate_memory():
    lengths = np.r_[np.full(20_000, 3), 3000]
    starts = np.r_[0, np.cumsum(lengths)]
    columns = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    matrix = scipy.sparse.csr_array((np.ones(starts[-1]), columns, starts), shape=(20_001, 10**6))
    placed = place(matrix, driver=Driver.TRACED)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(placed)) < 20 * matrix.nnz


def test_room_seldom_changes():
    room, granted = Room(), set()
    for _ in range(200):
        starts = np.r_[0, np.cumsum(rng.poisson(15, 4096))]
        parts = np.ones(starts[-1]), np.zeros(starts[-1], int), starts
        granted.add(bounds := room.grant(0, scipy.sparse.csr_array(parts, shape=(4096, 99))))
        assert all(bounds.entries(k) >= np.max(starts[k:] - starts[:-k]) for k in (1, 9, 700, 4096))
        assert bounds.entries(4096) < 1.4 * starts[-1]
    assert len(granted) <= 3


def moments(batch):
    x, y = batch.leaves
    weighted = batch.weight * y
    return weigh(batch)[0], weighted @ x if x.shape[1] == 3 else x.transposed_times(weighted)


@pytest.mark.long_except("4-HOST")
@drivers
@pytest.mark.parametrize("width", [3, 4])
def test_float32_is_accurate_within_a_chunk_of_any_size(float32, monkeypatch, width, driver):
    # Equal terms are the worst case: added one by one, these lose 5%.
    monkeypatch.setattr(slab, "CPU_CHUNK", slab.ACCELERATOR_CHUNK)
    n = 2**22 + 5
    X = np.full((n, width), 0.7, np.float32)
    X = X if width == 3 else scipy.sparse.csr_array(X)
    count, total = place((X, np.full(n, 0.1, np.float32)), np.float32, driver).total(moments)
    assert count == n
    np.testing.assert_allclose(total, 0.07 * n, rtol=1e-5)


@pytest.mark.long
@drivers
def test_float32_is_accurate_over_a_hundred_million_rows(float32, driver):
    def sums(batch):
        x = batch.leaves[0][:, None] * jnp.float32([0.1, 1.7])
        return weigh(batch)[0], batch.weight @ x

    values = np.tile(np.arange(250, dtype=np.uint8), 400_000)
    count, total = place(values, np.float32, driver).total(sums)
    assert count == 10**8
    np.testing.assert_allclose(total, 124.5e8 * np.array([0.1, 1.7]), rtol=1e-6)


@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1])
def test_random_words_are_those_of_jax(seed):
    key = jax.random.key(seed)
    for fold, folded in [(0, key), (3, jax.random.fold_in(key, 3))]:
        expected = jax.random.bits(folded, (2,), np.uint32)
        for given in (seed, key):
            np.testing.assert_array_equal(random_words(given, fold), expected)
