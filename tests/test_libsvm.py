import bz2
import gzip
import lzma
import sys
import threading
import tracemalloc

import numpy as np
import pyarrow
import pytest
import scipy.sparse
from sklearn.datasets import load_svmlight_file

from jaxroot import Stream, read_libsvm
from jaxroot.data.io.libsvm import libsvm_batches

CLEAN = b"1 1:0.001 3:2\n-1\n1 2:-4 4:0.5\n"
MATRIX = [[0.001, 0, 2, 0], [0, 0, 0, 0], [0, -4, 0, 0.5]]
LABELS = [1, -1, 1]

SPELLINGS = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "BOM": b"\xef\xbb\xbf" + CLEAN,
    "tabs": CLEAN.replace(b" ", b"\t"),
    "padding": b"  " + CLEAN.replace(b" ", b" \t ").replace(b"\n", b" \n "),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n\n \t\n"),
    "comments": b"# 1 1:1\n" + CLEAN.replace(b"\n", b"#a 9:9 # b\n"),
    "Latin-1 comment": b"# caf\xe9\n" + CLEAN,
    "no final newline": CLEAN.rstrip(),
    "signs and exponents": b"+1 1:1e-3 03:+2.\n-1.0\n1E0 2:-4 4:.5\n",
    "qid": b"1 qid:7 1:0.001 3:2\n-1 qid:7\n1 qid:8 2:-4 4:0.5\n",
    "unsorted": b"1 3:2 1:0.001\n-1\n1 4:0.5 2:-4\n",
}
COMPRESSORS = {".bz2": bz2.compress, ".gz": gzip.compress, ".xz": lzma.compress}


@pytest.fixture
def write(tmp_path):
    def write(content, suffix=".svm"):
        path = tmp_path / f"rows{suffix}"
        path.write_bytes(content)
        return path

    return write


def joined(batches):
    blocks, labels = zip(*batches, strict=True)
    assert all(len(y) for y in labels)
    return scipy.sparse.vstack(blocks, format="csr"), np.concatenate(labels)


def libsvm_width(path, **options):
    return next(iter(Stream.from_libsvm(path, **options)))[0].shape[1]


def as_lists(X, y):
    return X.toarray().tolist(), y.tolist()


def test_public_files_match_scikit_learn(shared):
    paths = sorted((shared / "libsvm").iterdir())
    assert paths
    for path in paths:
        expected_X, expected_y = load_svmlight_file(str(path), zero_based=False)
        batches = libsvm_batches(path, n_features=libsvm_width(path), block_size=100_000)
        for X, y in [read_libsvm(path), joined(batches)]:
            assert (X.format, X.shape, X.dtype) == ("csr", expected_X.shape, expected_X.dtype)
            for part in ["data", "indices", "indptr"]:
                assert np.array_equal(getattr(X, part), getattr(expected_X, part)), path.name
            assert np.array_equal(y, expected_y), path.name


def test_n_features_aligns_a_test_set_with_its_training_set(shared):
    train, test = shared / "libsvm" / "a9a", shared / "libsvm" / "a9a.t"
    assert (libsvm_width(train), libsvm_width(test)) == (123, 122)
    assert read_libsvm(test, n_features=123)[0].shape == (16_281, 123)
    with pytest.raises(ValueError, match=r"line \d+: index 123 does not fit in n_features=122"):
        read_libsvm(train, n_features=122)


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_matrix(write, content):
    path = write(content)
    X, y = read_libsvm(path)
    assert as_lists(X, y) == (MATRIX, LABELS)
    assert X.has_canonical_format
    for size in [1, 7, 15]:
        batches = libsvm_batches(path, n_features=4, block_size=size)
        assert as_lists(*joined(batches)) == (MATRIX, LABELS)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_directly(write, suffix):
    # Parallel compressors write several streams, one after the other.
    packed = COMPRESSORS[suffix](CLEAN[:9]) + COMPRESSORS[suffix](CLEAN[9:])
    assert as_lists(*read_libsvm(str(write(packed, suffix)))) == (MATRIX, LABELS)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damaged_or_misnamed_archives_are_refused(write, suffix):
    packed = COMPRESSORS[suffix](CLEAN)
    joined_badly = [packed + b"\1" + packed[1:], packed + bytes(4) + packed[4:] + packed]
    for content in [packed[:-5], CLEAN, *joined_badly, packed + packed[:3]]:
        with pytest.raises(ValueError, match="cut short, damaged or not a"):
            read_libsvm(write(content, suffix))


def test_the_padding_between_xz_streams_hides_no_rows(write):
    packed = lzma.compress(CLEAN[:9]) + bytes(2**17) + lzma.compress(CLEAN[9:]) + bytes(4)
    assert as_lists(*read_libsvm(write(packed, ".xz"))) == (MATRIX, LABELS)


@pytest.mark.parametrize(
    "content", [gzip.compress(CLEAN, mtime=0), CLEAN.decode().encode("utf-16")]
)
def test_other_encodings_are_refused(write, content):
    with pytest.raises(ValueError, match="line 1: this is not UTF-8 text"):
        read_libsvm(write(content))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0:1 2:1", "found index 0.*zero_based=True"),
        ("1 2:1 3:1 2:5", "index 2 appears more than once"),
        ("1 1:1 2:0,5", "the value '0,5' is not a number. Write decimals with a point"),
        ("1 3000000000:1", "index 3000000000 is too large"),
        (f"1 {10**30}:1", f"index {10**30} is too large"),
        ("1 2:", "the value '' is not a number"),
        ("1 :2", "the index of ':2'"),
        ("1 -2:1", "the index of '-2:1'"),
        ("1 0x2:1", "the index of '0x2:1'"),
        ("1 qid:7,2:1", "the index of 'qid:7,2:1'"),
        ("1 2 3:4:5", "expected index:value, but found '2'"),
        ("1 3:4:5", "the value '4:5' is not a number"),
        ("1:1 2:1", "the line must start with a numeric label, but starts with '1:1'"),
        ("1,2 3:1", ".*multiple labels"),
    ],
)
def test_errors_give_the_first_bad_line_and_its_cause(write, line, cause):
    path = write(b"# header\r\n\r\n" + CLEAN * 3 + f"{line}\n".encode() + CLEAN + b"also bad\n")
    with pytest.raises(ValueError, match=f"rows.svm, line 12: {cause}"):
        read_libsvm(path)
    with pytest.raises(ValueError, match=f"rows.svm, line 12: {cause}"):
        list(libsvm_batches(path, n_features=4, block_size=20))


def test_the_index_base_is_the_callers_choice(write):
    path = write(CLEAN)
    assert read_libsvm(path, zero_based=True)[0].toarray().tolist() == [[0, *r] for r in MATRIX]
    assert libsvm_width(path, zero_based=True) == 5
    assert as_lists(*read_libsvm(write(b"1 0:3\n"), zero_based=True)) == ([[3]], [1])


def test_widths_at_both_extremes(write):
    assert read_libsvm(write(b"1\n2\n"))[0].shape == (2, 0)
    path = write(b"1 2147483647:1\n")
    assert read_libsvm(path)[0].indices.tolist() == [2**31 - 2]
    with pytest.raises(ValueError, match="too large"):
        read_libsvm(path, zero_based=True)


@pytest.mark.parametrize("content", [b"", b"\n \n", b"# nothing\n"])
def test_a_file_without_rows_is_refused(write, content):
    with pytest.raises(ValueError, match="has no rows"):
        read_libsvm(write(content))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n_features": 0}, ValueError),
        ({"n_features": 4.5}, TypeError),
        ({"zero_based": "auto"}, TypeError),
    ],
)
def test_bad_options_are_refused(write, options, error):
    with pytest.raises(error, match=f"`{next(iter(options))}` must be"):
        read_libsvm(write(CLEAN), **options)


def test_missing_pyarrow_is_explained(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        read_libsvm(write(CLEAN))


def test_streaming_holds_a_small_part_of_the_file(write, monkeypatch):
    monkeypatch.setattr(pyarrow, "cpu_count", lambda: 2)
    row = b"1 " + b" ".join(b"%d:0.123456789" % index for index in range(1, 51)) + b"\n"
    path = write(row * 10_000)
    batches = libsvm_batches(path, n_features=50, block_size=20_000)
    rows, arrow_before, arrow_peak = len(next(batches)[1]), pyarrow.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _, y in batches:
            rows += len(y)
            arrow_peak = max(arrow_peak, pyarrow.total_allocated_bytes() - arrow_before)
        _, python_peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows == 10_000
    assert python_peak + arrow_peak < path.stat().st_size / 5


def test_an_abandoned_stream_leaves_no_threads(write):
    before = set(threading.enumerate())
    batches = libsvm_batches(write(CLEAN * 100), n_features=4, block_size=20)
    next(batches)
    del batches
    assert set(threading.enumerate()) <= before
