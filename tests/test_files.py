"""Files and columns as other tools write them, and results that outlive their inputs."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxroot
from jaxroot import Stream, Weighted, models

rng = np.random.default_rng(0)
X = rng.integers(1, 9, size=(40, 2)).astype(float)
y = X @ [1.0, 2.0] + rng.normal(size=40)
ROOT, OLS = np.linalg.lstsq(X, y)[0], models.least_squares()
frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y})
HOLE = np.arange(40) == 7


def coded(values):
    return pa.array(values, mask=HOLE).dictionary_encode()


def stored(table, folder, columns):
    pq.write_table(table, folder / "t.parquet")
    return Stream.from_parquet(folder / "t.parquet", columns)


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("form", ["parquet", "table", "batch", "pandas", "polars"])
def test_a_null_in_a_dictionary_is_no_category(form, kind, tmp_path):
    table = pa.table({"a": X[:, 0], "b": coded(X[:, 1].astype(kind))})
    data = {
        "parquet": lambda: stored(table.append_column("y", [y]), tmp_path, (["a", "b"], "y")),
        "table": lambda: (table, y),
        "batch": lambda: (table.to_batches()[0], y),
        "pandas": lambda: (table.to_pandas(types_mapper=pd.ArrowDtype), y),
        "polars": lambda: (pl.from_arrow(table), y),
    }[form]()
    with pytest.raises(ValueError, match="row 7, column 'b'"):
        jaxroot.solve(OLS, data)


FLAGS = pa.array(y > 13, mask=HOLE)
WORDS = coded(np.where(y > 13, "yes", "no"))


@pytest.mark.parametrize("model", [models.logistic(), models.poisson(), OLS])
@pytest.mark.parametrize(
    "flags", [FLAGS, pl.from_arrow(FLAGS), pd.Series(FLAGS.to_pylist(), dtype="boolean")]
)
def test_a_missing_flag_is_named(flags, model):
    with pytest.raises(ValueError, match="row 7"):
        jaxroot.solve(model, (X, flags))


@pytest.mark.parametrize("form", ["parquet", "arrow", "chunked", "categorical", "string", "polars"])
def test_a_missing_label_is_named(form, tmp_path):
    data = {
        "parquet": lambda: stored(pa.table({"x": y, "y": WORDS}), tmp_path, (["x"], "y")),
        "arrow": lambda: (X, WORDS),
        "chunked": lambda: (X, pa.chunked_array([WORDS[:5], WORDS[5:]])),
        "categorical": lambda: (X, WORDS.to_pandas()),
        "string": lambda: (X, pd.Series(WORDS.to_pylist(), dtype="string")),
        "polars": lambda: (X, pl.from_arrow(WORDS)),
    }[form]()
    with pytest.raises(ValueError, match="row 7"):
        jaxroot.solve(models.logistic(classes=("no", "yes")), data)


@pytest.mark.parametrize("name", ["nse", "column_names", "model_spec", "columns", "type"])
def test_a_column_may_have_any_name(name):
    fit = jaxroot.solve(OLS, (pd.DataFrame(X, columns=["a", name]), y))
    np.testing.assert_allclose(fit.theta, ROOT)
    assert list(fit.names) == ["a", name]


def test_a_folder_is_in_natural_order_and_a_list_in_its_own(tmp_path):
    for number in (10, 2, 1):
        pq.write_table(pa.table({"x": [number]}), tmp_path / f"part.{number}.parquet")

    def order(path):
        return [np.asarray(batch).item() for batch in Stream.from_parquet(path, "x")]

    assert order(tmp_path) == [1, 2, 10]
    assert order([tmp_path / f"part.{number}.parquet" for number in (2, 10, 1)]) == [2, 10, 1]


@pytest.mark.parametrize("scale", [1, 0.5])
def test_hive_partitions_are_columns(tmp_path, scale):
    frame.assign(b=frame.b.astype(int) * scale).to_parquet(tmp_path, partition_cols=["b"])
    fit = jaxroot.solve(OLS, Stream.from_parquet(tmp_path, (["a", "b"], "y")))
    np.testing.assert_allclose(fit.theta, ROOT / [1, scale])
    alone = np.concatenate(list(Stream.from_parquet(tmp_path, "b")))
    np.testing.assert_array_equal(np.sort(alone), np.sort(X[:, 1]) * scale)


def test_partitions_of_flags_and_long_ids_inside_a_folder_of_the_same_name(tmp_path):
    table = frame.assign(id=10**12 + frame.b.astype(int), high=frame.a > 4)
    table.to_parquet(folder := tmp_path / "id=1", partition_cols=["id", "high"])
    found = np.concatenate(list(Stream.from_parquet(folder, ["y", "id", "high"])))
    expected = table[["y", "id", "high"]].sort_values("y").astype(float)
    np.testing.assert_array_equal(found[found[:, 0].argsort()], expected)


@pytest.mark.parametrize("size", [0, 300])
@pytest.mark.parametrize("name", ["0.parquet", "2.parquet"])
def test_a_broken_file_is_named(tmp_path, name, size):
    frame.to_parquet(tmp_path / "1.parquet")
    (tmp_path / name).write_bytes((tmp_path / "1.parquet").read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{name} is empty, cut short"):
        jaxroot.solve(OLS, Stream.from_parquet(tmp_path, (["a", "b"], "y")))


def test_streams_can_be_pickled(tmp_path):
    np.save(tmp_path / "X.npy", X)
    frame.assign(w=2.0).to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.svm").write_text("".join(f"{c} 1:{a} 2:{b}\n" for a, b, c in frame.to_numpy()))
    for stream in (
        Stream.from_arrays((str(tmp_path / "X.npy"), y)),
        Stream.from_parquet(tmp_path / "t.parquet", Weighted((["a", "b"], "y"), frequency="w")),
        Stream.from_libsvm(tmp_path / "t.svm"),
    ):
        pickled = pickle.dumps(stream)
        assert X.tobytes() not in pickled
        np.testing.assert_allclose(jaxroot.solve(OLS, pickle.loads(pickled)).theta, ROOT)


def test_a_stability_can_be_pickled():
    report = jaxroot.stability(lambda x, theta: -x * theta, np.array([0.0, 2.0]), 0.0)
    assert report.max_sgd_step() == copy.deepcopy(report).max_sgd_step() == pytest.approx(1)
    loaded = pickle.loads(pickle.dumps(report))
    assert (str(loaded), loaded.max_step, loaded.jacobian.item()) == (str(report), 2, -1)
    assert loaded.solver_costs(1e-3) == report.solver_costs(1e-3)
    with pytest.raises(ValueError, match="pickled"):
        loaded.max_sgd_step()


def aligned(array):
    """A copy that JAX can share without copying it again."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    shared = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(float).reshape(array.shape)
    shared[:] = array
    return shared


def test_results_own_their_memory():
    inputs = rows, targets, theta, scale = [aligned(a) for a in (X, y, ROOT, np.ones(2))]

    def H(row, theta):
        return (row[1] - row[0] @ theta) * row[0] * scale

    data = rows, targets
    results = (
        jaxroot.solve(H, data, theta),
        jaxroot.solve(H, data, theta, max_steps=0),
        jaxroot.sandwich(H, data, theta),
        jaxroot.iterate(H, data, theta, jaxroot.FixedPoint(0.01), 2),
    )
    before, report = jax.tree.map(np.array, results), jaxroot.stability(H, data, theta)
    expected = jaxroot.stability(H, data, theta).stationary_cov(1e-3)
    for array in inputs:
        array *= 3
    jax.tree.map(np.testing.assert_array_equal, results, before)
    np.testing.assert_allclose(report.stationary_cov(1e-3), expected, rtol=1e-10)
