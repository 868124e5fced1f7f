"""Inputs that have no checked root, and inputs that only look as if they had none."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from problems import linear_H, logistic_data, logistic_H, mean_H, numpy_logistic, poisson_H

import jaxroot
from jaxroot import LBFGS, Anderson, FixedPoint, SolveError, Status, models, solve

methods = pytest.mark.parametrize(
    "method", [None, Anderson(), LBFGS(), FixedPoint()], ids=lambda m: m and m.name
)


def failure(*args, **kwargs):
    with pytest.raises(SolveError) as caught:
        solve(*args, **kwargs)
    assert not caught.value.solution.ok
    return caught.value.solution


@pytest.fixture(params=["one slab", "several slabs"])
def slabs(request, monkeypatch):
    """With several, every sum is by a compiled kernel, as on large data."""
    if request.param == "several slabs":
        monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 64 * 16)
        monkeypatch.setattr("jaxroot.data.memory.Arrays.tables", lambda *_: None)


def separated(seed):
    X, y = logistic_data(seed)
    rng = np.random.default_rng(seed)
    X[:, 3] = np.arange(len(y)) < [1, 3, 20, 200][seed % 4]
    if seed % 4 == 3:
        X[:, 3] = (2 * y - 1) * rng.random(len(y))
    else:
        y[X[:, 3] == 1] = seed % 2
    mixed = (
        X @ (np.eye(4) + (seed > 3) * np.triu(np.ones((4, 4)), 1).T) * 10 ** rng.uniform(-3, 3, 4)
    )
    return mixed, y


def collinear(seed):
    X, y = logistic_data(seed)
    X[:, 3] = 0.3 * X[:, 0] - 1.7 * X[:, 2]
    X *= 10 ** np.random.default_rng(seed).uniform(-4, 4, 4)
    return X, y


@methods
@pytest.mark.parametrize("start", [0.0, 2.0, -1e3])
def test_no_root(method, start):
    fit = failure(lambda x, t: {"a": (x - t["a"]) ** 2 + 1}, [1.0, 2.0, 3.0], {"a": start}, method)
    assert fit.status == Status.NO_ROOT and "equation for a." in fit.message


@methods
def test_every_H_being_zero_is_not_a_root(method):
    def tukey(x, theta):
        return jnp.where(
            jnp.abs(x - theta) < 4.685, (x - theta) * (1 - ((x - theta) / 4.685) ** 2) ** 2, 0
        )

    assert failure(tukey, [99.0, 100.0, 101.0], 0.0, method).status == Status.SINGULAR


@methods
@pytest.mark.parametrize("H", [models.logistic(), logistic_H], ids=["model", "by hand"])
@pytest.mark.parametrize("tol", [None, 1.0])
def test_separation_names_the_column(method, H, tol):
    X = pd.DataFrame({"one": 1.0, "treated": [0.0, 0, 0, 0, 1, 1, 1, 1]})
    y = np.array([0.0, 1, 0, 1, 1, 1, 1, 1])
    fit = failure(H, (X, y), np.zeros(2), method, tol=tol)
    assert fit.status == Status.SEPARATION and "in treated." in fit.message


@methods
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_separation_in_any_direction_and_units(method, seed, dtype, slabs):
    X, y = separated(seed)
    data = X.astype(dtype), y.astype(dtype)
    fit = failure(logistic_H, data, np.zeros(4, dtype), method)
    assert fit.status == Status.SEPARATION


@methods
def test_poisson_with_a_group_of_zeros(method):
    X, y = np.array([[1.0, 0], [1, 0], [1, 1], [1, 1]]), np.array([0.0, 0, 3, 5])
    assert failure(poisson_H, (X, y), np.zeros(2), method).status == Status.SEPARATION


@methods
def test_roots_that_only_fade_or_touch(method):
    assert failure(jnp.exp, None, 0.0, method).status == Status.SEPARATION
    assert failure(lambda t: (t - 1) ** 2, None, 3.0, method).status == Status.SINGULAR


@methods
def test_exact_fits_converge(method):
    fit = solve(poisson_H, (np.eye(2), np.array([2.0, 5.0])), np.zeros(2), method)
    assert_allclose(fit.theta, np.log([2, 5]), rtol=1e-12)
    X, truth = logistic_data()[0] * [1, 1e6, 1e-6, 1], np.array([3, 0, 2e6, -1])
    assert_allclose(solve(linear_H, (X, X @ truth), np.zeros(4), method).theta, truth, atol=1e-12)
    assert solve(mean_H, np.zeros(3), 0.0, method).theta == 0
    assert_allclose(solve(mean_H, np.full(3, 0.1), 7.0, method).theta, 0.1, rtol=1e-13)


@methods
@pytest.mark.parametrize("H", [models.least_squares(), models.logistic(), logistic_H])
@pytest.mark.parametrize("seed", range(3))
def test_collinear_columns_are_named(method, H, seed, slabs):
    X, y = collinear(seed)
    fit = failure(H, (pd.DataFrame(X, columns=list("abcd")), y), np.zeros(4), method)
    assert fit.status == Status.SINGULAR and "determine a, c, d." in fit.message


@pytest.mark.long_except("None")
@methods
def test_the_traced_driver_finds_the_same_faults(method, monkeypatch):
    monkeypatch.setattr("jaxroot.data.slab.CPU_CHUNK", 64 * 16)
    X, y = logistic_data()
    cases = {
        Status.CONVERGED: [(X, y), (X * [1, 1e6, 1e-6, 1], y)],
        Status.SEPARATION: [separated(seed) for seed in range(8)],
        Status.SINGULAR: [collinear(seed) for seed in range(3)],
        Status.NONFINITE: [(np.where(X[17, 2] == X, bad, X), y) for bad in (np.nan, np.inf)],
    }
    data = jax.tree.map(lambda *x: np.stack(x), *itertools.chain(*cases.values()))
    fits = jax.vmap(lambda data: solve(logistic_H, data, np.zeros(4), method))(data)
    assert list(fits.status) == [status for status, some in cases.items() for _ in some]
    assert_allclose(fits.theta[0], numpy_logistic(X, y), atol=1e-8)


def test_the_traced_driver_tells_roots_from_what_only_looks_like_one():
    def tukey(x, theta):
        return (x - theta) * jnp.maximum(1 - ((x - theta) / 4.685) ** 2, 0) ** 2

    cases = [
        (lambda x, t: (x - t) ** 2 + 1, Status.NO_ROOT),
        (lambda x, t: tukey(x + 100, t), Status.SINGULAR),
        (lambda x, t: jnp.exp(t), Status.SEPARATION),
        (lambda x, t: (t - 1) ** 2, Status.SINGULAR),
        (lambda x, t: 0.1 - t, Status.CONVERGED),
    ]

    def status(number):
        H = jax.tree_util.Partial(lambda k, x, t: jnp.stack([H(x, t) for H, _ in cases])[k], number)
        return solve(H, np.array([1.0, 2.0, 3.0]), 3.0).status

    assert list(jax.vmap(status)(np.arange(len(cases)))) == [status for _, status in cases]


def test_an_outlying_x_keeps_the_loss_finite():
    x, y = np.array([3.0, 4, 5, 6, 7, 8, 1000]), np.array([1, 1, 0, 1, 0, 0, 0])
    expected = numpy_logistic(np.column_stack([np.ones(6), x[:6]]), y[:6])
    model = models.logistic(intercept=True)
    for method in (None, LBFGS(), Anderson()):
        assert_allclose(solve(model, (x, y), method=method).theta, expected, rtol=1e-7)
    value, loss = model.with_loss((x[6:], 1), jnp.asarray(expected))
    assert_allclose(loss, -expected @ [1, 1000])
    assert_allclose(value, [1, 1000])


def test_divergence_gives_the_largest_step():
    fit = failure(mean_H, [1.0, 2.0], 0.0, FixedPoint(2.5))
    assert fit.status == Status.DIVERGED and "largest stable step at theta0 is 2." in fit.message
    fit = failure(lambda x, theta: theta - x, [1.0, 2.0], 0.0, FixedPoint(0.5))
    assert fit.status == Status.DIVERGED and "no step is stable" in fit.message


def test_a_spent_budget_can_be_resumed():
    data = logistic_data()
    fit = solve(logistic_H, data, np.zeros(4), max_steps=1, throw=False)
    assert fit.status == Status.MAX_STEPS and fit.steps == 1
    assert_allclose(solve(logistic_H, data, fit).theta, numpy_logistic(*data), atol=1e-8)
    error = pickle.loads(pickle.dumps(SolveError(fit)))
    assert error.solution.status == Status.MAX_STEPS and str(error) == fit.message


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_values_name_their_row(bad, slabs):
    X, y = logistic_data()
    X[17, 2] = bad
    for H in (logistic_H, models.logistic()):
        with pytest.raises(ValueError, match=rf"data\[0\] holds {bad} in row 17, column 2"):
            solve(H, (X, y), np.zeros(4))
    # A clip would hide an infinity from the mean.
    fit = failure(lambda x, t: jnp.clip(x - t, -1, 1), np.array([0.0, 0.5, bad, 1.0]), 0.0)
    assert fit.status == Status.NONFINITE and "row 2" in fit.message


def test_an_undefined_H_names_its_row():
    fit = failure(lambda x, theta: jnp.log(x) - theta, [1.0, 2.0, -3.0], 0.0)
    assert fit.status == Status.NONFINITE and "row 2" in fit.message


def test_a_maximum_of_a_loss_is_pointed_out():
    with pytest.warns(UserWarning, match="not a minimum"):
        solve(jaxroot.from_loss(jnp.cos), None, 0.0)


def test_a_separated_sample_does_not_hold_up_its_batch(float32):
    X = np.random.default_rng(0).normal(size=(20, 30, 3)).astype(np.float32)
    y = np.float32(X @ np.array([1.0, -1.0, 0.5]) > 0)
    fits = jax.jit(jax.vmap(lambda *data: solve(logistic_H, data, jnp.zeros(3))))(X, y)
    assert (fits.status == Status.SEPARATION).all()
    assert fits.passes.max() < 50


@pytest.mark.long
def test_one_failure_among_a_thousand():
    x = np.random.default_rng(0).gamma(3, size=(1000, 20))
    x[123] *= -1
    fits = jax.vmap(lambda x: solve(lambda x, theta: x - jnp.exp(theta), x, 0.0))(x)
    assert list(np.flatnonzero(~fits.ok)) == [123]
    assert_allclose(fits.theta[fits.ok], np.log(np.delete(x, 123, 0).mean(axis=1)), atol=1e-8)
    assert "999 converged" in repr(fits)


@pytest.mark.parametrize(
    ("H", "data", "start", "message"),
    [
        (linear_H, (np.ones((5, 2)), np.ones(4)), np.zeros(2), "4 rows.* has 5"),
        (mean_H, np.zeros(0), 0.0, "no rows"),
        (mean_H, np.ones((5, 3)), 0.0, r"\(\).*\(3,\)"),
        (mean_H, np.ones(5), None, "theta0"),
        (mean_H, np.ones(5), np.nan, "NaN"),
        (mean_H, np.ones(5), 1j, "real"),
        (models.logistic, logistic_data(), None, r"logistic\(\)"),
        ("H", np.ones(5), 0.0, "function"),
    ],
)
def test_bad_input(H, data, start, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(H, data, start)


def test_untidy_input_is_read_as_meant():
    X, y = logistic_data()
    for data, start in [((X, y[:, None]), np.zeros(4, int)), ((X.tolist(), list(y)), [0, 0, 0, 0])]:
        assert_allclose(solve(logistic_H, data, start).theta, numpy_logistic(X, y), atol=1e-8)


def test_float64_input_is_not_cut_in_silence(float32):
    with pytest.warns(UserWarning, match="cut to float32"):
        solve(mean_H, np.array([1.0, 2.0]), 0.0)
