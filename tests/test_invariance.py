"""How rows are held, ordered or weighted changes neither an estimate nor its covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jaxroot
from jaxroot import Stream, Weighted, models

N = 150
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 2)) * (rng.random((N, 2)) < 0.8)
eta, noise = X @ [0.5, -0.3], rng.normal(size=N)
y, flags, counts = eta + noise, 1.0 * (eta > rng.logistic(size=N)), rng.poisson(np.exp(eta)) * 1.0
FREQUENCY = rng.integers(1, 4, N)

CASES = {
    "least squares": (models.least_squares(intercept=True), (X, y), None),
    "logistic": (models.logistic(intercept=True), (X, flags), None),
    "softmax": (models.softmax(3), (X, np.minimum(counts, 2)), None),
    "poisson": (models.poisson(), (X, counts, noise / 10), None),
    "gamma": (models.glm("gamma", "log"), (X, np.exp(y)), None),
    "huber": (models.huber(scale=1.0), (X, y), None),
    "tukey": (models.tukey(scale=1.0), (X, y), None),
    "quantile": (models.quantile(0.4), (X, y), None),
    "2sls": (models.two_stage_least_squares(), (X, y, np.c_[X + X**3, X[:, 0] ** 2]), None),
    "nonlinear": (
        models.nonlinear_least_squares(lambda x, theta: jnp.exp(x @ theta)),
        (X, counts),
        np.zeros(2),
    ),
    "ipw": (models.ipw(), (X, flags, y), None),
    "by hand": (lambda row, theta: jnp.tanh(row[1] - row[0] @ theta) * row[0], (X, y), np.zeros(2)),
}


def held(matrix, vector):
    def convert(array):
        if array.ndim == 1:
            return vector(array)
        return matrix({f"c{i}": column for i, column in enumerate(array.T)})

    return lambda data: tuple(map(convert, data))


def with_junk(data, kind):
    places = np.random.default_rng(1).integers(N, size=40)
    junk = tuple(np.insert(a, places, np.nan if a.ndim == 1 else 1e300, axis=0) for a in data)
    return Weighted(junk, **{kind: np.insert(np.ones(N), places, 0)})


CHANGES = {
    "jax": lambda data: tuple(map(jnp.asarray, data)),
    "pandas": held(pd.DataFrame, pd.Series),
    "nullable": held(lambda c: pd.DataFrame(c, dtype="Float64"), lambda a: pd.array(a, "Float64")),
    "polars": held(pl.DataFrame, pl.Series),
    "arrow": held(pa.table, pa.array),
    "sparse": lambda data: (scipy.sparse.csr_array(data[0]), *data[1:]),
    "stream": lambda data: Stream(lambda: zip(*(np.split(a, [1, 70]) for a in data), strict=True)),
    "order": lambda data: tuple(a[np.random.default_rng(2).permutation(N)] for a in data),
    "sampling of zero": lambda data: with_junk(data, "sampling"),
    "frequency of zero": lambda data: with_junk(data, "frequency"),
}
SLOW_TO_COMPILE, OWN_PROGRAM = {"quantile", "nonlinear", "ipw"}, {"sparse", "sampling of zero"}


def inferred(case, data):
    H, _, start = CASES[case]
    found = jaxroot.sandwich(H, data, jaxroot.solve(H, data, start), correction="HC1")
    return np.concatenate(jax.tree.leaves(found.theta), axis=None), np.asarray(found.cov), found.n


def assert_same(found, expected, change):
    (theta, cov, n), stderr = expected, np.sqrt(np.diagonal(expected[1]))
    # Roots are found to 1e-8 standard errors.
    assert np.abs((found[0] - theta) / stderr).max() < 1e-7, change
    assert np.abs((found[1] - cov) / np.outer(stderr, stderr)).max() < 1e-7, change
    assert found[2] == n, change


@pytest.mark.parametrize("case", CASES)
def test_the_same_observations_give_the_same_answer(case):
    data = CASES[case][1]
    expected = inferred(case, data)
    for name, change in CHANGES.items():
        if case not in SLOW_TO_COMPILE or name not in OWN_PROGRAM:
            assert_same(inferred(case, change(data)), expected, name)
    repeated = inferred(case, tuple(a.repeat(FREQUENCY, axis=0) for a in data))
    assert_same(inferred(case, Weighted(data, frequency=FREQUENCY)), repeated, "frequency")
