"""Features that meet: corners, groups and risk sets with columns far from zero, in float32."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from sklearn.linear_model import Lasso

import jaxroot
from jaxroot import models

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore:float64 data")]

N = 2000
rng = np.random.default_rng(0)
X = np.column_stack([rng.normal(size=N), rng.integers(2015, 2021, N)]).astype(np.float32)
y = (0.5 * X[:, 0] + 0.1 * (X[:, 1] - 2018) + rng.normal(size=N)).astype(np.float32)


def lasso():
    fit = Lasso(0.01, tol=1e-10).fit(X.astype(float), y.astype(float))
    return np.append(fit.intercept_, fit.coef_)


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray, scipy.sparse.csr_array])
def test_lasso_on_a_year(kind):
    fit = jaxroot.solve(models.least_squares(intercept=True, l1=0.01), (given := kind(X), y))
    np.testing.assert_allclose(fit.theta, lasso(), rtol=1e-4)
    assert given.max() == 2020


def test_path_on_a_year():
    model = models.least_squares(intercept=True)
    path, near = (
        jaxroot.lasso_path(model, (A, y), [1, 0.01], folds=2)
        for A in (X, X - np.float32([0, 2018]))
    )
    np.testing.assert_allclose(path[1], lasso(), rtol=1e-4)
    np.testing.assert_allclose(path.loss, near.loss, rtol=1e-5)


@pytest.mark.parametrize("level", [0, 1e5, 1e6])
def test_streamed_lasso_on_a_year(level):
    model = models.least_squares(intercept=True, l1=0.01)
    fit = jaxroot.solve(model, jaxroot.Stream(lambda: [(X, y + level)]))
    errors = 1 / (X.std(axis=0) * N**0.5)
    np.testing.assert_array_less(np.abs(fit.theta[1:] - lasso()[1:]) / errors, 0.2)


def test_bounds_beside_a_year():
    model = models.least_squares(intercept=True)
    fit = jaxroot.solve(model, (X, y), bounds=(None, [None, 0.25, None]))
    slope, intercept = np.polyfit(X[:, 1].astype(float), y - 0.25 * X[:, 0].astype(float), 1)
    np.testing.assert_allclose(fit.theta, [intercept, 0.25, slope], rtol=1e-4)


def test_gee_takes_unix_times_a_minute_apart():
    visit, group = np.arange(N) % 4, np.arange(N) // 4
    table = {"x": X[:, 0], "y": y, "visit": visit, "unix": 1.7e9 + 60 * visit, "group": group}
    model = models.gee("gaussian", correlation="ar1")
    first, second = (
        jaxroot.estimate(model, table, formula="y ~ x", groups="group", time=time)
        for time in ("visit", "unix")
    )
    np.testing.assert_allclose(second.theta, first.theta, atol=1e-6)


def test_relative_hazards_out_of_range_warn():
    table = {"year": X[:, 1] + 20_000, "time": np.exp(-y), "event": np.ones(N, bool)}
    fit = jaxroot.estimate(models.cox(), table, formula="Surv(time, event) ~ year")
    with pytest.warns(UserWarning, match="relative to a row of zeros"):
        fit.predict({"year": [22_018]})


def test_absorbed_columns_that_float32_merges_name_the_cure():
    data = jaxroot.Absorbed((X[:, 1:] ** np.float32([1, 2]), y), np.arange(N) // 4)
    with pytest.raises(ValueError, match="centre them or use float64"):
        jaxroot.solve(models.least_squares(), data)
