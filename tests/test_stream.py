"""Streams: any batches give the same sums, and a stream that misbehaves is an error."""

import gc
import itertools
import sqlite3
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

import jaxroot
from jaxroot import Stream, Weighted
from jaxroot.core.control import Driver
from jaxroot.data import memory, slab, streamed
from jaxroot.data.opening import open_data
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import read_table

N = 700
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3)) * (rng.random((N, 3)) < 0.7)
y = X @ [1.0, -2.0, 0.5] + rng.normal(size=N)
ROOT = np.linalg.lstsq(X, y)[0]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(slab, "CPU_SLAB", 2**11)


def H(row, theta):
    x, y = row
    return (y - x @ theta) * x


def solve(data, **options):
    return jaxroot.solve(H, data, np.zeros(3), jaxroot.Newton(), **options)


def batches(data, seed=0, n=N):
    """Uneven batches, some of them empty."""
    ends = np.sort([0, 0, n, n, *np.random.default_rng(seed).integers(n, size=3 + 5 * seed)])
    for start, stop in itertools.pairwise(ends):
        yield jax.tree.map(lambda leaf, rows=slice(start, stop): leaf[rows], data)


def source_of(stream, dtype=np.float64):
    return open_data(stream, lambda rows, whole: rows).place(np.dtype(dtype), Driver.HOST)


def by_pass(*passes):
    """A stream that gives each of `passes` in turn, and then the last for ever."""
    remaining = itertools.chain(passes, itertools.repeat(passes[-1]))
    return Stream(lambda: next(remaining))


def column_sums(batch):
    return batch.weight @ dense(batch.leaves[0])


def test_order_and_batching_may_change_on_every_pass():
    seeds = itertools.count()

    def shuffled():
        order = np.random.default_rng(seed := next(seeds)).permutation(N)
        return batches((X[order], y[order]), seed)

    fit = solve(Stream(shuffled))
    np.testing.assert_allclose(fit.theta, ROOT, rtol=1e-12)
    assert next(seeds) == fit.passes


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_other_batches_and_other_streams_compile_nothing(form):
    traces = []

    def counted(batch):
        traces.append(batch.count.shape)
        return column_sums(batch)

    for seed in range(4):
        source = source_of(Stream(lambda seed=seed: batches(form(X), seed)))
        np.testing.assert_allclose(source.total(counted), X.sum(axis=0))
    assert traces == [(128,)]


def test_a_stream_is_not_kept():
    stream = Stream(lambda: [(X, y)])
    fit, held = solve(stream), weakref.ref(stream)
    del stream
    gc.collect()
    assert fit.ok and held() is None


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("size", [50, 350])
def test_reader_may_reuse_its_buffer(form, size):
    full = X + 5

    def read():
        buffer, weights = form(full[:size]), np.empty(size)
        values = buffer.data if scipy.sparse.issparse(buffer) else buffer.reshape(-1)
        for start in range(0, N, size):
            values[:], weights[:] = full[start : start + size].ravel(), y[start : start + size] ** 2
            yield Weighted(buffer, sampling=weights)
        values[:] = np.nan

    np.testing.assert_allclose(source_of(Stream(read)).total(column_sums), y**2 @ full)


@pytest.mark.parametrize("seed", range(5))
def test_parts_hold_every_sparse_row_in_order_and_stay_small(seed):
    rng = np.random.default_rng(seed)
    density = np.repeat(rng.permutation([0, 0.002, 0.02, 0.9]), N // 4)[:, None]
    matrix = scipy.sparse.csr_array(rng.normal(size=(N, 400)) * (rng.random((N, 400)) < density))
    tables = (read_table(batch) for batch in batches(matrix, seed) if batch.shape[0])
    parts = [scipy.sparse.vstack([t.leaves[0] for t in run]) for run in streamed.cut(tables)]
    assert (scipy.sparse.vstack(parts) != matrix).nnz == 0
    assert max(part.nnz for part in parts) <= 8 * slab.CPU_SLAB


def test_padding_repeats_a_real_row():
    source = source_of(Stream(lambda: batches(np.exp(y))))
    total = source.total(lambda batch: batch.weight @ jnp.log(batch.leaves[0]))
    assert total == pytest.approx(y.sum())
    assert [part.rows for part in source.parts()] == [128] * 5 + [60]


def test_first_pass_carries_on_from_the_peek_on_the_callers_thread():
    database = sqlite3.connect(":memory:")  # which refuses any other thread
    database.execute("create table t (y)")
    database.executemany("insert into t values (?)", y[:, None].tolist())
    queries, threads = [], threading.active_count()

    def read():
        queries.append(cursor := database.execute("select y from t"))
        return iter(lambda: cursor.fetchmany(90), [])

    assert source_of(Stream(read)).total(column_sums) == pytest.approx(y.sum())
    assert len(queries) == 1 and threading.active_count() == threads
    database.close()


def test_reading_overlaps_computing_but_keeps_only_one_piece_ahead(monkeypatch):
    monkeypatch.setattr(slab, "CPU_SLAB", 2**8)
    results, seen = [], []

    def slow(batch):
        matrix = jnp.full((400, 400), batch.count[0] / 400)
        return jax.lax.fori_loop(0, 12, lambda _, m: m @ matrix, matrix).sum()

    def spy(*args, **kwargs):
        found = slab.sum_over(*args, **kwargs)
        results.extend([found] * (kwargs["kernel"] is slow))
        return found

    def read():
        for _ in range(10):
            seen.append(sum(not result.is_ready() for result in results))
            yield y[:16]

    monkeypatch.setattr(memory, "sum_over", spy)
    source_of(Stream(read)).total(slow)
    assert max(seen) == 1


def test_float32_totals_are_compensated(float32, monkeypatch):
    monkeypatch.setattr(slab, "CPU_SLAB", 16)
    values = np.float32([2**24, *[1] * 500])
    assert source_of(Stream(lambda: [values]), np.float32).total(column_sums) == 2**24 + 500


def test_observations_are_counted_past_two_to_the_31(float32):
    counts = np.full(4, 2**29, np.int32)
    batches = [jaxroot.Weighted(np.float32([1, 2, 3, 4]) + i, frequency=counts) for i in range(5)]
    fit = jaxroot.estimate(lambda x, theta: x - theta, Stream(lambda: batches), np.float32(0))
    assert fit.n == 5 * 2**31 and fit.theta == pytest.approx(4.5)
    assert fit.stderr == pytest.approx((3.25 / fit.n) ** 0.5, rel=1e-4)


def nudged():
    changed = X.copy()
    changed[N - 1, 2] = np.nextafter(changed[N - 1, 2], 9)
    return changed, y


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([], "700 rows, then none.*fresh iterable"),
        ([(X[1:], y[1:])], "700 rows at first, then 699"),
        (itertools.repeat((X, y)), "700 rows at first, then more"),
        ([nudged()], "different values"),
        ([(-X, -y)], "different values"),
        ([(X[:, ::-1], y)], "different values"),
        ([(X, y[::-1])], "different values"),
        ([(X[:, :2], y)], r"shape \(2,\) in data\[0\], but the first batch had .* \(3,\)"),
    ],
)
def test_a_different_second_pass_is_never_a_root(second, message):
    with pytest.raises(ValueError, match=message):
        solve(by_pass([(X, y)], second))


def test_changed_sparse_entries_and_weights_are_noticed():
    S, w = scipy.sparse.csr_array(X), y**2
    for second in (Weighted(S[:, ::-1], sampling=w), Weighted(S, sampling=w[::-1])):
        first, shuffled = Weighted(S, sampling=w), Weighted(S[::-1], sampling=w[::-1])
        source = source_of(by_pass([first], [shuffled], [second]))
        np.testing.assert_allclose(source.total(column_sums), source.total(column_sums))
        with pytest.raises(ValueError, match="different values"):
            source.total(column_sums)


def test_empty_and_exhausted_streams_are_refused():
    for nothing in ([], [(X[:0], y[:0])], [([], [])]):
        with pytest.raises(ValueError, match="no rows"):
            solve(by_pass(nothing))
    once = batches((X, y))
    with pytest.raises(ValueError, match="fresh iterable"):
        solve(Stream(lambda: once))
    with pytest.raises(TypeError, match="needs a function"):
        Stream(batches((X, y)))


frame = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (frame, frame[["b", "a", "c"]], r"columns \('b', 'a', 'c'\).*batch 1.*row 700"),
        (X, scipy.sparse.csr_array(X), "sparse rows.*had dense rows"),
        (X, Weighted(X, frequency=np.ones(N)), "frequency weights.*had no weights"),
        (X, (X, y), "structure"),
        (frame, frame.assign(b=[0, 0, "?", *y[3:]]), "'b' of data holds text in row 702"),
        (frame.astype(int), frame.round().mask(frame == X[5, 0]), "nan in row 705, column 'a'"),
        (np.arange(5), np.array([1, 2.5]), "2.5 in row 6, but was int64"),
        (Weighted(y, sampling=y**2), Weighted(y[:2], sampling=[1, -1]), "-1.0 in row 701"),
    ],
)
def test_a_bad_batch_is_named_with_its_row_in_the_whole_stream(first, later, message):
    with pytest.raises(ValueError, match=message):
        list(source_of(by_pass([first, later])).parts())


def test_types_may_differ_where_nothing_is_lost():
    stream = by_pass([np.array([0.5]), [1, 2], np.float32([4]), jnp.ones(1), np.array([True])])
    assert source_of(stream).total(column_sums) == 9.5


def test_missing_value_is_named_by_row_and_column():
    broken = frame.mask(frame == X[640, 1])
    with pytest.raises(ValueError, match="nan in row 640, column 'b'"):
        solve(Stream.from_arrays((broken, y)))


@pytest.mark.parametrize("labels", [(0, -1), (-1, 0)])
def test_three_classes_are_refused_though_no_batch_has_them_all(labels):
    stream = by_pass([(X, np.where(y > 0, 1, label)) for label in labels])
    with pytest.raises(ValueError, match="Logistic labels"):
        list(
            open_data(stream, jaxroot.models.logistic().prepare).place(X.dtype, Driver.HOST).parts()
        )


def test_stream_under_jit_is_refused():
    stream = by_pass([(X, y)])
    with pytest.raises(TypeError, match="jit"):
        jax.jit(lambda: solve(stream).theta)()


def test_memory_mapped_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxroot.data.stream.BATCH_NUMBERS", 1000)
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", y)
    stream = Stream.from_arrays((np.load(tmp_path / "X.npy", mmap_mode="r"), tmp_path / "y.npy"))
    assert [len(y) for _, y in stream] == [250, 250, 200]
    np.testing.assert_allclose(solve(stream).theta, ROOT)
    with pytest.raises(ValueError, match=r"699 rows, but data\[0\] has 700"):
        Stream.from_arrays((X, y[1:]))


def test_libsvm_file(tmp_path):
    dump_svmlight_file(X, y, str(tmp_path / "data"), zero_based=False)
    threads = threading.active_count()
    np.testing.assert_allclose(solve(Stream.from_libsvm(tmp_path / "data")).theta, ROOT)
    assert threading.active_count() == threads
    with pytest.raises(FileNotFoundError):
        Stream.from_libsvm(tmp_path / "other", n_features=3)


def test_libsvm_file_without_x64(tmp_path, float32):
    (tmp_path / "data").write_text("1 1:0.1\n")
    ((rows, labels),) = Stream.from_libsvm(tmp_path / "data")
    assert rows.dtype == labels.dtype == np.float32 and rows[0, 0] == np.float32(0.1)


def test_parquet_files_folders_and_list_columns(tmp_path):
    whole = frame.assign(y=y, note="unused", rest=X[:, 1:].tolist(), w=np.arange(N) % 3)
    whole[:300].to_parquet(tmp_path / "0.parquet", row_group_size=77)
    whole[:0].to_parquet(tmp_path / "1.parquet")
    whole[300:][whole.columns[::-1]].to_parquet(tmp_path / "2.parquet")
    fit = solve(Stream.from_parquet(tmp_path, (["a", "b", "c"], "y")))
    np.testing.assert_allclose(fit.theta, ROOT)
    assert list(fit.names) == ["a", "b", "c"]
    fit = solve(Stream.from_parquet(sorted(tmp_path.iterdir()), (["a", "rest"], "y")))
    np.testing.assert_allclose(fit.theta, ROOT)
    weighted = Stream.from_parquet(tmp_path / "0.parquet", Weighted("rest", frequency="w"))
    expected = (np.arange(300) % 3) @ X[:300, 1:]
    np.testing.assert_allclose(source_of(weighted).total(column_sums), expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("absent", "no column 'absent'"),
        ("text", "'text' of data holds text in row 0"),
        ("flag", "nan in row 1, column 'flag'"),
        ("day", "'day' .* not real numbers"),
        ("ragged", "'ragged' holds lists that"),
    ],
)
def test_parquet_faults_name_the_column(tmp_path, column, message):
    days = np.array([1, 2], "datetime64[ns]")
    table = {"x": [1.0, 2], "text": ["1", "2"], "flag": [True, None], "ragged": [[1], [1, 2]]}
    pq.write_table(pa.table(table | {"day": days}), tmp_path / "t.parquet")
    with pytest.raises((TypeError, ValueError), match=message):
        stream = Stream.from_parquet(tmp_path / "t.parquet", ["x", column])
        jaxroot.solve(lambda x, theta: x - theta, stream, np.zeros(2))
