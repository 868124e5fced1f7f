"""What every full-batch method promises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose
from problems import (
    design,
    huber_H,
    logistic_data,
    logistic_H,
    mean_H,
    numpy_logistic,
    poisson_H,
    raw_data,
)

import jaxroot
from jaxroot import LBFGS, Anderson, FixedPoint, Newton, iterate, solve

self_tuned = pytest.mark.parametrize(
    "method", [None, Newton(), Anderson(), LBFGS(), FixedPoint()], ids=lambda m: m and m.name
)


@self_tuned
@pytest.mark.parametrize("seed", range(4))
def test_units_and_row_order_change_nothing(method, seed):
    X, y = raw_data(seed)
    expected = numpy_logistic(X, y)
    rng = np.random.default_rng(seed)
    units, order = 10 ** rng.uniform(-8, 8, 4), rng.permutation(len(y))
    fit = solve(logistic_H, (X, y), np.zeros(4), method)
    changed = solve(logistic_H, ((X * units)[order], y[order]), np.zeros(4), method)
    assert_allclose(fit.theta, expected, rtol=1e-6)
    assert_allclose(changed.theta * units, expected, rtol=1e-6)
    assert changed.steps == fit.steps


@pytest.mark.parametrize("method", [None, Anderson(), FixedPoint()])
@pytest.mark.parametrize("seed", range(6))
def test_rescaling_an_equation_changes_nothing(method, seed):
    X, y = raw_data(seed)
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-12, 12, 4) * rng.choice([-1, 1], 4)
    fit = solve(lambda row, theta: scales * logistic_H(row, theta), (X, y), np.zeros(4), method)
    assert_allclose(fit.theta, numpy_logistic(X, y), rtol=1e-6)


@self_tuned
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("distance", [3, 30])
def test_poor_starts(method, seed, distance):
    X, y = logistic_data(seed)
    start = distance * np.random.default_rng(seed).normal(size=4)
    assert_allclose(solve(logistic_H, (X, y), start, method).theta, numpy_logistic(X, y), atol=1e-7)
    assert_solves_large_counts(X, seed, start / 3, method)


def assert_solves_large_counts(X, seed, start, method):
    counts = np.random.default_rng(seed).poisson(1e3 * np.exp(X[:, 1] / 2)) * 1.0
    theta = solve(poisson_H, (X, counts), start, method).theta
    assert_allclose(X.T @ np.exp(X @ theta), X.T @ counts, rtol=1e-8)


@pytest.mark.parametrize(("seed", "distance"), [(76, 10), (268, 10), (149, 20), (174, 20)])
def test_lbfgs_does_not_leap_to_where_the_jacobian_underflows(seed, distance):
    X, _ = logistic_data(seed)
    start = distance * np.random.default_rng(seed).normal(size=4)
    assert_solves_large_counts(X, seed, start, LBFGS())


@self_tuned
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_regression_started_where_the_jacobian_is_zero(method, seed, sign):
    rng = np.random.default_rng(seed)
    X = design(rng)
    y = X @ [1000, 30, -50, 0] + rng.standard_t(3, len(X))
    theta = solve(
        lambda row, t: np.array(sign) * huber_H(row, t), (X, y), np.zeros(4), method
    ).theta
    assert_allclose(X.T @ np.clip(y - X @ theta, -1.345, 1.345), 0, atol=1e-5)


@self_tuned
def test_hard_scalar_problems(method):
    def root(H, data, start):
        return solve(H, data, start, method).theta

    assert_allclose(root(mean_H, [4e8, 5e8, 6e8], 0), 5e8, rtol=1e-12)
    assert_allclose(root(lambda x, t: jnp.clip(x - t, -1.345, 1.345), [99.0, 100, 101], 0), 100)
    assert_allclose(root(jnp.arctan, None, 2.0), 0, atol=1e-12)
    assert_allclose(root(lambda t: jnp.log(t) - 1, None, 50.0), np.e)  # a full step gives NaN
    assert_allclose(root(lambda t: jnp.exp(t) - 1, None, 300.0), 0, atol=1e-12)
    assert_allclose(root(lambda t: t**3 - 8, None, 0.0), 2)


@self_tuned
def test_a_loss_that_is_not_convex(method):
    rosenbrock = jaxroot.from_loss(lambda t: 100 * (t[1] - t[0] ** 2) ** 2 + (1 - t[0]) ** 2)
    for start in ([-1.2, 1.0], [0.0, 5.0], [30.0, -20.0]):
        assert_allclose(solve(rosenbrock, None, np.array(start), method).theta, 1, rtol=1e-8)


@pytest.mark.parametrize("method", [None, Anderson(), FixedPoint()])
def test_systems_without_symmetry(method):
    x = np.random.default_rng(0).gamma(2, 50, 200)

    def moments(x, theta):
        mean, deviation, ratio = theta
        return [x - mean, deviation**2 - (x - mean) ** 2, ratio * mean - deviation]

    for start in ([1.0, 1.0, 1.0], [0.0, 0.0, 0.0]):
        theta = solve(moments, x, start, method).theta
        assert_allclose(np.abs(theta), [x.mean(), x.std(), x.std() / x.mean()], rtol=1e-8)

    def helix(t):
        turn = jnp.arctan2(t[1], t[0]) / (2 * np.pi)
        return jnp.array([10 * (t[2] - 10 * turn), 10 * (jnp.hypot(t[0], t[1]) - 1), t[2]])

    assert_allclose(solve(helix, None, [-1.0, 0.1, 0.0], method).theta, [1, 0, 0], atol=1e-9)


def test_newton_leaves_a_cycle():
    expected = scipy.optimize.brentq(lambda t: t**3 - 2 * t + 2, -3, 0, xtol=1e-14)
    assert_allclose(solve(lambda t: t**3 - 2 * t + 2, None, 0.0, Newton()).theta, expected)


@pytest.mark.long_except("Newton")
@pytest.mark.parametrize("method", [Newton(), Anderson(), LBFGS()], ids=lambda m: m.name)
def test_compiled_and_eager_runs_agree(method):
    data, start = logistic_data(), np.array([4.0, -9, 3, 20])
    eager = solve(logistic_H, data, start, method)
    compiled = jax.jit(lambda data: solve(logistic_H, data, start, method))(data)
    assert compiled.ok and compiled.method == method.name
    assert_allclose(compiled.theta, eager.theta, atol=1e-8)


@self_tuned
def test_float32_on_badly_scaled_data(method, float32):
    X, y = (part.astype(np.float32) for part in raw_data())
    fit = solve(logistic_H, (X, y), jnp.zeros(4), method)
    assert fit.theta.dtype == np.float32 and fit.steps < 30
    assert_allclose(fit.theta, numpy_logistic(X.astype(float), y), rtol=2e-3)


MATRIX = np.eye(4) + 0.2 * np.random.default_rng(1).normal(size=(4, 4))
DIAGONAL = np.array([1.0, 0.5, 2.0, 0.7])


@pytest.mark.parametrize(
    ("Q", "matrix", "step"),
    [
        (None, np.eye(4), 0.5),
        (MATRIX, MATRIX, optax.linear_schedule(1.0, 0.25, 8)),
        (DIAGONAL, np.diag(DIAGONAL), 0.5),
        (lambda value: MATRIX @ value, MATRIX, 0.5),
    ],
)
def test_fixed_point_is_the_plain_recursion(Q, matrix, step):
    X, y = logistic_data()
    theta, expected = np.ones(4), []
    for count in range(12):
        size = float(step(count)) if callable(step) else step
        theta = theta + size * matrix @ X.T @ (y - scipy.special.expit(X @ theta)) / len(y)
        expected.append(theta)
    path = iterate(logistic_H, (X, y), np.ones(4), FixedPoint(step, Q), 12, every=3)
    assert_allclose(path.theta, expected[2::3], rtol=1e-12)
    assert list(path.steps) == [3, 6, 9, 12]


def test_fixed_point_solves_with_a_step_or_only_a_Q():
    X, y = logistic_data()
    for method in (FixedPoint(1.0), FixedPoint(Q=MATRIX)):
        assert_allclose(
            solve(logistic_H, (X, y), np.zeros(4), method).theta, numpy_logistic(X, y), atol=1e-7
        )


def test_iterate_gives_newtons_iterates():
    path = iterate(lambda t: t**2 - 2, None, 1.0, Newton(), 8)
    assert_allclose(path.theta[:3], [3 / 2, 17 / 12, 577 / 408])
    assert_allclose(path.theta[-1], np.sqrt(2), rtol=1e-15)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FixedPoint(0.0), "zero"),
        (lambda: FixedPoint(0.1, np.ones((4, 4))), "invertible"),
        (lambda: FixedPoint(0.1, np.ones(3)), r"\(4, 4\).*\(3,\)"),
        (lambda: LBFGS(memory=0), "at least 1"),
        (lambda: Newton, "instance"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(logistic_H, logistic_data(), np.zeros(4), make())
