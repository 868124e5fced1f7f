"""`bounds=` on `solve`, against SciPy and against trying every set of bounds in turn."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy import optimize
from scipy.special import expit

import jaxroot
from jaxroot import Status, from_loss, models, solve

RNG, N = np.random.default_rng(0), 120
X = RNG.normal(size=(N, 4)) + RNG.normal(size=(N, 1))
Y = X @ [1, -1, 0.5, 0] + RNG.normal(size=N)
LINEAR = models.least_squares()


def moments(x, theta):
    return {"mean": x - theta["mean"], "variance": (x - theta["mean"]) ** 2 - theta["variance"]}


@pytest.mark.parametrize("seed", range(8))
def test_least_squares_in_any_units(seed):
    rng = np.random.default_rng(seed)
    units, (lower, upper) = 10 ** rng.uniform(-4, 4, 4), np.sort(rng.normal(size=(2, 4)), axis=0)
    fit = solve(LINEAR, (X * units, Y), bounds=(lower / units, upper / units))
    peer = optimize.lsq_linear(X, Y, (lower, upper), method="bvls")
    np.testing.assert_allclose(fit.theta * units, peer.x, atol=1e-8)
    assert fit.at_bounds == tuple(f"x[{j}]" for j in np.flatnonzero(peer.active_mask))


@pytest.mark.parametrize("seed", range(6))
def test_an_equation_that_is_no_gradient(seed):
    rng = np.random.default_rng(seed)
    Z, found = X + rng.normal(size=X.shape) + X @ rng.normal(size=(4, 4)) / 8, []
    for free in map(np.array, itertools.product([False, True], repeat=4)):
        theta = np.zeros(4)
        theta[free] = np.linalg.solve(Z[:, free].T @ X[:, free], Z[:, free].T @ Y)
        if (theta >= 0).all() and (Z.T @ (Y - X @ theta) < 1e-9).all():
            found.append(theta)
    sign = (-1.0) ** seed
    H = lambda row, theta: sign * row[2] * (row[1] - row[0] @ theta)  # noqa: E731
    np.testing.assert_allclose([solve(H, (X, Y, Z), np.zeros(4), bounds=(0, None)).theta], found)


def test_an_exact_fit_and_float32(float32):
    design, truth = np.float32(X), np.float32([1, 0, 2, 0])
    np.testing.assert_allclose(
        solve(LINEAR, (design, design @ truth), bounds=(0, None)).theta, truth, atol=1e-5
    )
    fit = solve(LINEAR, (design, np.float32(Y)), bounds=(-0.1, 0.3))
    np.testing.assert_allclose(
        fit.theta, optimize.lsq_linear(X, Y, (-0.1, 0.3), "bvls").x, atol=1e-5
    )
    assert "x[1]" in fit.at_bounds


def test_wide_sparse_ridge():
    design = scipy.sparse.random_array((N, 5000), density=0.004, format="csr", rng=1)
    theta = np.asarray(solve(models.least_squares(0.01), (design, Y), bounds=(0, None)).theta)
    slope = design.T @ (Y - design @ theta) / N - 0.01 * theta
    assert theta.min() == 0 and np.where(theta > 0, abs(slope), slope).max() < 1e-8


def test_a_loss_with_no_data():
    H = from_loss(lambda t: 100 * (t[1] - t[0] ** 2) ** 2 + (1 - t[0]) ** 2)
    fit = solve(H, None, np.array([-1.2, 1]), bounds=(-2, [0.5, None]))
    np.testing.assert_allclose(fit.theta, [0.5, 0.25])


def test_a_likelihood_that_is_infinite_at_a_bound():
    H = jaxroot.from_likelihood(lambda y, p: y * jnp.log(p) + (1 - y) * jnp.log1p(-p))
    y = 1.0 * (np.arange(100) < 3)
    assert solve(H, y, 0.9, bounds=(0, 1)).theta == pytest.approx(0.03)
    assert solve(H, y, 0.9, bounds=(0.1, 1)).theta == 0.1


@pytest.mark.long
def test_a_score_that_rises_far_from_its_root_is_not_held_there():
    H = lambda x, theta: (x - theta) / (1 + (x - theta) ** 2)  # noqa: E731
    root = optimize.brentq(lambda theta: H(Y, theta).sum(), -2, 2)
    assert solve(H, Y, -50.0, bounds=(-20, 20)).theta == pytest.approx(root)
    with pytest.raises(ValueError, match=r"its sign does not say .*from_loss"):
        solve(H, Y, 25.0, bounds=(20, 30))


def test_an_equation_that_jumps():
    costs, rows = np.r_[np.zeros(4), np.repeat([0.3, 0.7], N)], np.c_[X, np.eye(N), -np.eye(N)]
    peer = optimize.linprog(costs, A_eq=rows, b_eq=Y, bounds=[(-0.5, 2)] * 4 + [(0, None)] * 2 * N)
    fit = solve(models.quantile(0.3), (X, Y), bounds=(-0.5, 2))
    np.testing.assert_allclose(fit.theta, peer.x[:4], atol=1e-5)


@pytest.mark.long
def test_separation_ends_at_a_bound_or_is_reported():
    design, y = np.column_stack([X[:, :3], np.arange(N) < 3]), np.maximum(Y > 0, np.arange(N) < 3)
    theta = solve(models.logistic(), (design, y), bounds=(-9, 9)).theta
    assert theta[3] == 9
    np.testing.assert_allclose(design[:, :3].T @ (y - expit(design @ theta)), 0, atol=1e-6)
    fit = solve(models.logistic(), (design, y), bounds=(-9, None), throw=False)
    assert fit.status == Status.SEPARATION and "x[3]" in fit.message


def test_collinear_columns_are_still_singular():
    fit = solve(LINEAR, (X[:, [0, 0, 1, 2]], Y), bounds=(0, None), throw=False)
    assert fit.status == Status.SINGULAR and "x[0], x[1]." in fit.message


def test_errors_are_given_only_inside_the_bounds():
    start = {"mean": 0.0, "variance": 1.0}
    inside = solve(moments, Y, start, bounds=({"variance": 0}, None))
    assert jaxroot.sandwich(moments, Y, inside).stderr["mean"] == pytest.approx(Y.std() / N**0.5)
    held = solve(moments, Y, start, bounds=({"mean": Y.mean() + 0.01}, None))
    assert held.theta["variance"] == pytest.approx(Y.var() + 1e-4)
    assert "(at a bound)" in repr(held)
    for errors in (jaxroot.sandwich, jaxroot.influence, jaxroot.bootstrap):
        with pytest.raises(ValueError, match=r"on a bound for mean\..* write it into H"):
            errors(moments, Y, held)


@pytest.mark.parametrize(
    "bounds, message",
    [
        (0, r"pair \(lower, upper\)"),
        (([0, 2, 0, 0], 1), r"no value for x\[1\]:"),
        ((np.nan, 1), "not NaN"),
        ((np.zeros(3), None), r"lower bound .* shape is \(4,\)"),
        ((None, {"slope": 1}), "upper bound"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(LINEAR, (X, Y), bounds=bounds)


def test_bounds_are_never_ignored():
    with pytest.raises(ValueError, match=r"SGD\(projection"):
        solve(LINEAR, (X, Y), method=jaxroot.SGD(), bounds=(0, None))
