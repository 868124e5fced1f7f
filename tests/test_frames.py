"""Data as users type it or hold it gives one answer, and a fault in it names the column."""

import decimal
import tracemalloc

import formulaic
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxroot
from jaxroot.data.tables.table import read_table

rng = np.random.default_rng(0)
X = np.c_[rng.integers(200, size=(40, 2)), rng.integers(2, size=40)].astype(float)
y = rng.integers(250, size=40).astype(float)
ROOT = np.linalg.lstsq(X, y)[0]
NAMES = ["age", "pay", "urban"]
frame = pd.DataFrame(X, columns=NAMES)
mixed = frame.astype({"age": "int16", "urban": "bool"})
polars = pl.DataFrame({name: column.to_numpy() for name, column in mixed.items()})


def solve(X, y=y):
    return jaxroot.solve(jaxroot.models.least_squares(), (X, y))


def duplicated(X):
    """Unsorted coordinates, with each entry given as two halves."""
    coo = scipy.sparse.coo_array(X)
    values, rows, columns = (np.tile(a, 2)[::-1] for a in (coo.data / 2, coo.row, coo.col))
    return scipy.sparse.coo_array((values, (rows, columns)), shape=X.shape)


ARRAYS = {
    "lists": lambda a: a.tolist(),
    "list of tuples": lambda a: [tuple(row) if a.ndim > 1 else row for row in a],
    "fortran": np.asfortranarray,
    "view": lambda a: np.repeat(a[::-1], 2, axis=0)[::-2],
    "uint8": lambda a: a.astype(np.uint8),
    "uint64": lambda a: a.astype(np.uint64),
    "big-endian float": lambda a: a.astype(">f8"),
    "big-endian int": lambda a: a.astype(">i4"),
    "long double": lambda a: a.astype(np.longdouble),
    "objects": lambda a: np.vectorize(decimal.Decimal, otypes=[object])(a),
    "matrix": lambda a: a.reshape(40, -1).view(np.matrix),
    "masked": np.ma.masked_invalid,
    "jax": jnp.asarray,
}


@pytest.mark.parametrize("form", ARRAYS)
def test_arrays_of_any_kind_give_the_same_root(form):
    np.testing.assert_allclose(solve(ARRAYS[form](X), ARRAYS[form](y)).theta, ROOT, rtol=1e-10)


def test_read_only_memory_map(tmp_path):
    np.save(tmp_path / "X.npy", X)
    np.testing.assert_allclose(solve(np.load(tmp_path / "X.npy", mmap_mode="r")).theta, ROOT)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_every_sparse_format(layout, kind):
    matrix = getattr(scipy.sparse, f"{layout}_{kind}")(X.astype(np.uint8))
    np.testing.assert_allclose(solve(matrix).theta, ROOT, rtol=1e-10)


def test_untidy_sparse_input_is_summed_and_left_as_it_was():
    np.testing.assert_allclose(solve(duplicated(X), scipy.sparse.coo_array(y)).theta, ROOT)
    matrix = scipy.sparse.csr_array(([1.0, 2, 3], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert read_table(matrix).leaves[0].data.tolist() == [2, 4]
    assert matrix.indices.tolist() == [1, 0, 1]


FRAMES = {
    "pandas": frame,
    "mixed": mixed,
    "nullable": mixed.convert_dtypes(),
    "arrow-backed": mixed.convert_dtypes(dtype_backend="pyarrow"),
    "categorical flags": mixed.astype({"urban": "category"}),
    "dictionary": pa.table({name: pa.array(frame[name]).dictionary_encode() for name in NAMES}),
    "polars": polars,
    "arrow": pa.Table.from_pandas(mixed),
    **{
        f"formulaic {output}": formulaic.model_matrix("0 + age + pay + urban", frame, output=output)
        for output in ("pandas", "numpy", "sparse")
    },
}


@pytest.mark.parametrize("form", FRAMES)
def test_frames_go_in_as_they_are_and_name_the_parameters(form):
    fit = solve(
        FRAMES[form], pl.Series("y", y) if form == "polars" else pd.Series(y, dtype="Int64")
    )
    np.testing.assert_allclose(fit.theta, ROOT, rtol=1e-10)
    assert list(fit.names) == NAMES


def test_a_plain_frame_is_not_copied():
    assert np.shares_memory(read_table(frame).leaves[0], frame.to_numpy())


def test_a_survey_does_not_copy_its_replicate_weights():
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (20_000, 41))).add_prefix("w")
    design = {"weights": "w0", "replicates": list(table)[1:], "scale": 1}
    jaxroot.Survey(table[:50], **design)
    tracemalloc.start()
    jaxroot.Survey(table, **design)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.to_numpy().nbytes / 4


def test_a_fit_is_not_changed_by_later_writes_to_its_table():
    table = pd.DataFrame({"a": np.arange(6.0), "y": np.arange(6.0) ** 2}, index=list("uvwxyz"))
    fit = jaxroot.estimate(jaxroot.models.least_squares(), table, formula="y ~ a")
    before = np.array(fit.residuals())
    assert list(table.a.index) == list("uvwxyz")
    table.iloc[:3] = 9.0
    np.testing.assert_array_equal(fit.residuals(), before)


def holed(column, dtype=None):
    return pd.Series(column, dtype=dtype).mask(np.arange(40) == 7)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (frame.assign(pay=holed(y)), "row 7, column 'pay'"),
        (frame.assign(pay=holed(y, "Int64")), "row 7, column 'pay'"),
        (frame.assign(urban=holed(y > 99, "boolean")), "row 7, column 'urban'"),
        (frame.astype({"urban": "category"}), "'urban'.*categorical"),
        (frame.assign(pay="12"), "'pay'.*text"),
        (frame.assign(pay=pd.Categorical(["a", "b"] * 20)), "'pay'.*text"),
        (frame.assign(pay=pd.Timestamp("2020-01-01")), "'pay'.*datetime"),
        (frame.assign(pay=pd.Timestamp("2020-01-01", tz="UTC")), "'pay'.*non-numeric"),
        (polars.with_columns(pay=pl.Series([*range(7), None, *range(32)])), "row 7, column 'pay'"),
        (polars.with_columns(pay=pl.lit("12")), "'pay'.*text"),
        (polars.with_columns(pay=pl.date(2020, 1, 1)), "'pay'.*datetime"),
        (np.ma.masked_where(np.arange(120).reshape(40, 3) == 22, X), "row 7, column 1"),
        (X.astype(complex), "complex128"),
        (BCOO.fromdense(X), "SciPy"),
        ([*X[1:].tolist(), [1.0]], "rows differ in length"),
        (X[1:], "40 rows, but data.0. has 39"),
        (scipy.sparse.csr_array((y, np.full(40, 3), np.arange(41)), shape=X.shape), "outside"),
    ],
)
def test_faults_are_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(data)


def test_faults_in_a_series_name_it():
    with pytest.raises(ValueError, match="row 7, column 'wage'"):
        solve(frame, holed(y).rename("wage"))
    with pytest.raises(ValueError, match=r"'wage'.*text"):
        solve(frame, pl.Series("wage", ["low"] * 40))
    with pytest.raises(ValueError, match="different indexes"):
        solve(frame, pd.Series(y).sort_values())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (holed(y, "Int64"), "nan in row 7"),
        (holed(y > 99, "boolean"), "nan in row 7"),
        (["1"] * 40, "text"),
        (np.zeros(40), "weight of zero"),
        (y[1:], "39 rows"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        jaxroot.solve(jaxroot.models.least_squares(), jaxroot.Weighted((X, y), sampling=weights))


def test_short_integers_do_not_wrap_round():
    fit = jaxroot.solve(lambda x, theta: 2 * x - 1 - theta, np.uint8([0, 0, 200]), 0.0)
    assert fit.theta == pytest.approx(397 / 3)


def test_without_x64_only_real_losses_are_reported(float32):
    with pytest.warns(UserWarning, match="cut to float32"):
        read_table(frame)
    assert (
        read_table(mixed.astype({"age": "int64", "pay": "float32"})).leaves[0].dtype == np.float32
    )
    with pytest.raises(ValueError, match="beyond int32"):
        read_table(np.array([2**31]))
    read_table((np.array([46_340, -46_340]), np.int32([60_000, 0])))
    with pytest.warns(UserWarning, match="wrap round"):
        read_table(np.array([0, -46_341]))
    with pytest.warns(UserWarning, match="cut to float32"):
        read_table(pd.DataFrame({"id": [2**24, 2**24 + 1], "pay": np.float32([1, 2])}))


@pytest.mark.parametrize("convert", [jnp.asarray, np.asarray])
def test_long_unsigned_integers_stay_unsigned(float32, convert):
    bits = np.random.default_rng(0).integers(2**32, size=40, dtype=np.uint32)
    fit = jaxroot.solve(lambda x, theta: x / 2.0**32 - theta, convert(bits), 0.0)
    assert fit.theta == pytest.approx(np.mean(bits / 2**32), 1e-5)


def test_a_row_of_a_frame_has_no_names():
    with pytest.raises(TypeError, match=r"by name.*dict\(frame\)"):
        jaxroot.solve(lambda row, theta: row["pay"] - theta, frame, 0.0)
