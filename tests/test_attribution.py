"""Influences on a few functions of θ, with no d×d matrix and at any θ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxroot
from jaxroot import influence, models

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4))
y = X @ [1.0, -1.0, 0.5, 0.0] + rng.normal(size=60)
C = rng.normal(size=(2, 4))


def test_contrasts_and_damping_match_the_formula_for_either_sign_of_H():
    def H(row, theta):
        return (row[1] - row[0] @ theta) * (row[0] + 0.3 * row[0][::-1] ** 2)  # A is not symmetric

    Z, root = X + 0.3 * X[:, ::-1] ** 2, jaxroot.solve(H, (X, y), np.zeros(4)).theta
    for theta, damping in (root, 0.0), (np.ones(4), 0.7):
        expected = Z * (y - X @ theta)[:, None] @ np.linalg.inv(X.T @ Z / 60 + damping * np.eye(4))
        for equation in H, lambda *args: -H(*args):
            for contrasts, wanted in (None, expected), (C, expected @ C.T), (C[0], expected @ C[0]):
                found = influence(equation, (X, y), theta, contrasts=contrasts, damping=damping)
                np.testing.assert_allclose(found, wanted, atol=1e-8)


def test_a_network_that_is_at_no_root():
    def loss(row, theta):
        return jnp.mean((row[1] - jax.nn.relu(row[0] @ theta["W"]) @ theta["v"]) ** 2)

    theta = {"W": rng.normal(size=(4, 30)) / 4, "v": rng.normal(size=30) / 10}
    test = jax.tree.map(lambda x: rng.normal(size=x.shape), theta)
    both = jax.tree.map(lambda x: np.stack([x, -2 * x]), test)
    found, stacked = (
        influence(jaxroot.from_loss(loss), (X, y), theta, contrasts=given, damping=5.0)
        for given in (test, both)
    )
    np.testing.assert_allclose(stacked, np.outer(found, [1, -2]), atol=1e-8)

    @jax.jit
    def by_matrices(theta):
        flat, unflatten = ravel_pytree(theta)
        slope = jax.grad(lambda flat, rows: loss(rows, unflatten(flat)))
        damped = jax.jacfwd(slope)(flat, (X, y)) + 5.0 * jnp.eye(150)
        return -jax.vmap(slope, (None, 0))(flat, (X, y)) @ jnp.linalg.solve(
            damped, ravel_pytree(test)[0]
        )

    np.testing.assert_allclose(found, by_matrices(theta), atol=1e-8)


def test_a_wide_problem_needs_contrasts():
    wide, model = rng.normal(size=(60, 5000)) / 70, models.least_squares(l2=1.0)
    fit, contrast = jaxroot.solve(model, (wide, y)), wide[7]
    with pytest.raises(ValueError, match="`contrasts=`"):
        influence(model, (wide, y), fit)
    # By Woodbury's identity, with matrices of 60 × 60.
    hat = np.linalg.solve(wide @ wide.T + 60 * np.eye(60), wide)
    solved = contrast - wide.T @ (hat @ contrast)
    rows = wide * (y - wide @ (hat.T @ y))[:, None] - hat.T @ y
    found = influence(model, (wide, y), fit, contrasts=contrast)
    np.testing.assert_allclose(found, rows @ solved, atol=1e-7)


def test_a_fit_knows_its_own_rows():
    table = {"y": np.where(np.arange(60) == 3, np.nan, y), "x": X[:, 0]}
    fit = jaxroot.estimate(models.least_squares(), table, formula="y ~ x", correction="HC0")
    values = np.asarray(fit.influence())
    assert values.shape == (59, 2)
    np.testing.assert_allclose(values.T @ values / 59**2, fit.cov, rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"damping": -1.0}, "`damping` must be positive"),
        ({"damping": 1.0, "correction": "HC3"}, "no correction"),
        ({"damping": 1.0, "contrasts": np.ones(3)}, "each of the 4"),
        ({"contrasts": C}, "not near a root"),
    ],
)
def test_misuse_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        influence(models.least_squares(), (X, y), np.ones(4), **options)


@pytest.mark.parametrize("steps", [2000, 1])
def test_damping_need_not_outweigh_all_the_negative_curvature(steps, monkeypatch):
    monkeypatch.setattr("jaxroot.core.krylov._MAX_STEPS", steps)
    monkeypatch.setattr("jaxroot.core.krylov._INDEFINITE_STEPS", steps)
    curvature, contrast = np.array([2.0, 1.0, -0.5, -3.0]), C[0]
    H = jaxroot.from_loss(lambda x, theta: x @ theta + curvature @ theta**2 / 2)
    found = influence(H, X, np.zeros(4), contrasts=contrast, damping=0.1)
    np.testing.assert_allclose(found, -X @ (contrast / (curvature + 0.1)), rtol=1e-7)
