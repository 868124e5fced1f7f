"""`solve` under JAX's transformations, and what it compiles."""

import gc
import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from problems import logistic_data, logistic_H, mean_H, numpy_logistic

import jaxroot
from jaxroot import FixedPoint, models, solve


@pytest.mark.parametrize(
    "H",
    [
        lambda x, theta: x + 0.5 * jax.lax.stop_gradient(theta) - theta,
        jax.jit(lambda x, theta: x + 0.5 * jax.lax.stop_gradient(theta) - theta),
    ],
)
def test_stop_gradient_does_not_change_the_jacobian(H):
    x = np.array([1.0, 2.0, 6.0])
    fit = solve(H, x, 0.0)
    assert_allclose(fit.theta, 2 * x.mean())
    assert_allclose(jaxroot.sandwich(H, x, fit).stderr, 2 * x.std() / 3**0.5)
    assert_allclose(jax.grad(lambda x: solve(H, x, 0.0).theta)(x), 2 / 3)


def test_stop_gradient_in_a_block_or_in_moments():
    def error(x, theta):
        return x - jax.lax.stop_gradient(theta)

    x = np.array([1.0, 2.0, 6.0])
    stack = jaxroot.stack(mean=lambda x, theta: error(x, theta["mean"]))
    assert_allclose(solve(stack, x).theta["mean"], 3)
    assert_allclose(jaxroot.gmm(error, x, 0.0, steps=1).stderr, x.std() / 3**0.5)


@pytest.mark.long
def test_a_loop_of_solves_keeps_no_arrays():
    def arrays_after(seeds):
        for seed in seeds:
            solve(logistic_H, logistic_data(seed), np.zeros(4))
        gc.collect()
        return len(jax.live_arrays())

    assert arrays_after(range(2)) >= arrays_after(range(2, 12))


@pytest.mark.long
def test_derivatives_in_a_hyperparameter():
    def root(power):
        H = Partial(lambda power, x, theta: x - theta**power, power)
        return solve(H, np.array([2.0, 6.0]), 1.0).theta

    first = jax.grad(lambda power: 4 ** (1 / power))
    assert_allclose(jax.grad(root)(2.0), first(2.0), rtol=1e-8)
    assert_allclose(jax.jacfwd(jax.grad(root))(2.0), jax.grad(first)(2.0), rtol=1e-7)
    powers = jnp.array([2.0, 3.0])
    assert_allclose(jax.jit(jax.vmap(jax.grad(root)))(powers), jax.vmap(first)(powers), rtol=1e-7)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_derivatives_in_the_data_and_the_penalty(derivative):
    X, y = logistic_data()
    by_y, by_l2 = derivative(
        lambda y, l2: solve(models.least_squares(l2), (X, y)).theta, argnums=(0, 1)
    )(y, 0.3)
    inverse = np.linalg.inv(X.T @ X / len(y) + 0.3 * np.eye(4))
    assert_allclose(by_y, inverse @ X.T / len(y), atol=1e-12)
    assert_allclose(by_l2, -inverse @ inverse @ X.T @ y / len(y), atol=1e-12)


def test_derivatives_in_a_closed_over_value_and_the_start():
    def root(a, start):
        return solve(lambda theta: theta**2 - a, None, start).theta

    assert_allclose(jax.grad(root, argnums=(0, 1))(9.0, 1.0), [1 / 6, 0])


def test_a_failed_solve_has_no_derivative():
    def root(a):
        return solve(lambda theta: theta**2 - a, None, 1.0, throw=False).theta

    assert np.isnan(jax.grad(root)(-1.0))


def test_pytrees_of_data_and_parameters():
    X, y = logistic_data()

    def loss(row, theta):
        eta = theta["bias"] + row["x"] @ theta["layer"]["weights"]
        return jax.nn.softplus(eta) - row["y"] * eta

    start = {"layer": {"weights": np.zeros(3)}, "bias": 0}
    fit = solve(jaxroot.from_loss(loss), {"x": X[:, 1:], "y": y}, start)
    expected = numpy_logistic(X, y)
    chex.assert_trees_all_equal_structs(fit.theta, start)
    chex.assert_shape([fit.theta["bias"], fit.theta["layer"]["weights"]], [(), (3,)])
    assert_allclose(fit.theta["bias"], expected[0], atol=1e-8)
    assert_allclose(fit.theta["layer"]["weights"], expected[1:], atol=1e-8)
    assert list(fit.names[:2]) == ["bias", "layer.weights[0]"]


def test_a_second_call_compiles_nothing(caplog, monkeypatch):
    monkeypatch.setattr("jaxroot.data.cpu.FEW_ROWS", 0)

    def work(seed):
        data = logistic_data(seed, n=203)
        solve(lambda row, theta: logistic_H(row, theta), data, np.zeros(4))
        solve(models.logistic(l2=0.1 * seed), data, None, FixedPoint(1 / seed), tol=1e-4 * seed)

    def compiles(seed):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            work(seed)
        return sum("Compiling" in record.message for record in caplog.records)

    jax.clear_caches()
    assert compiles(1) > 0
    assert compiles(2) == 0


def test_a_solve_traces_H_once_however_many_steps_it_takes():
    chex.clear_trace_counter()
    H = chex.assert_max_traces(logistic_H, n=1)
    assert solve(H, logistic_data(), np.zeros(4)).steps > 2


def test_a_changed_global_is_noticed():
    shift = 1.0

    def H(x, theta):
        return mean_H(x + shift, theta)

    assert solve(H, np.array([1.0, 3.0]), 0.0).theta == 3
    shift = 5.0
    assert solve(H, np.array([1.0, 3.0]), 0.0).theta == 7
