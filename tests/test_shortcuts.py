"""Sums by matrix products equal their definition: `vmap` and `jacfwd` of H."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from problems import huber_H, logistic_H

import jaxroot
from jaxroot import models
from jaxroot.equations.setup import set_up

D = 5
MIX = np.random.default_rng(0).normal(size=(D, D))


def multinomial(row, theta):
    x, y = row
    return jnp.outer(x, jax.nn.one_hot(y, 3) - jax.nn.softmax(x @ theta))


def transposed(row, theta):
    x, y = row
    return (y - jnp.tanh(theta @ x))[:, None] * x[None, :]


def weighting(row, theta):
    x, y = row
    chance = jax.nn.sigmoid(jnp.dot(theta["beta"], x))
    return {"beta": x * (y - chance), "mean": x[0] * y / chance - theta["mean"]}


def location_and_scale(row, theta):
    x, y = row
    error = (y - jnp.sum(x * theta[:-1])) / jnp.exp(theta[-1])
    return jnp.append(error * x / jnp.exp(theta[-1]), error**2 - 1)


def many_of_one_scale(row, theta):
    """Rows read more functions of the scale than there are parameters."""
    x, y = row
    powers = jnp.exp(theta[-1] * jnp.arange(8) / 4)
    error = jnp.tanh(y - x @ theta[:-1]) * jnp.sum(jnp.sin(y + powers)) * (1 + (powers[1] > 1))
    return jnp.append(error * x, error**2 - powers[2])


def instrumented(row, theta):
    x, y = row
    return jnp.cos(x) * (y - (x - 1) @ theta**2) + MIX @ theta


def two_predictors(row, theta):
    x, y = row
    a, b = x[:2] @ theta[:2], x[2:] @ theta[2:]
    return MIX @ jnp.concatenate([x[:2] * (y - a * b), (x[2:] + 1) * jnp.sin(a - b)])


def tangled(row, theta):
    x, y = row
    return jnp.tanh(x * theta) * (y - x @ theta) * theta[::-1]


def gated(row, theta):
    x, y = row
    return (jnp.where(theta[0] > 0, y, 0.0) - x @ theta * (1 + (theta[1] > 0))) * x


def rotated(row, theta):
    x, y = row
    z = x @ MIX
    return (y - z @ theta) * z


def penalised_loss(row, theta):
    x, y = row
    return jnp.logaddexp(0, x @ theta) - y * (x @ theta) + jnp.sum(jnp.cosh(theta))


# An equation, the shape of its θ, and whether it should be found to have linear predictors.
EQUATIONS = {
    "logistic": (logistic_H, np.zeros(D), True),
    "huber": (huber_H, np.zeros(D), True),
    "multinomial": (multinomial, np.zeros((D, 3)), True),
    "transposed": (transposed, np.zeros((2, D)), True),
    "weighting": (weighting, {"beta": np.zeros(D), "mean": 0.0}, True),
    "location and scale": (location_and_scale, np.zeros(D + 1), True),
    "many of one scale": (many_of_one_scale, np.zeros(D + 1), True),
    "instrumented": (instrumented, np.zeros(D), True),
    "two predictors": (two_predictors, np.zeros(D), True),
    "tangled": (tangled, np.zeros(D), False),
    "gated": (gated, np.zeros(D), True),
    "rotated": (rotated, np.zeros(D), True),
    "loss": (jaxroot.from_loss(penalised_loss), np.zeros(D), True),
    "softmax model": (models.softmax(2, 0.3, True, reference=False), np.zeros((D + 1, 2)), True),
}


@pytest.mark.long_except(
    "logistic", "softmax model", "two predictors", "instrumented", "many of one scale"
)
@pytest.mark.parametrize("name", EQUATIONS)
def test_sums_match_autodiff(name, monkeypatch):
    H, start, has_predictors = EQUATIONS[name]
    unravel = ravel_pytree(start)[1]

    @jax.jit
    def by_definition(X, y, w, theta):
        def rows(theta):
            return jax.vmap(lambda *row: ravel_pytree(H(row, unravel(theta)))[0])(X, y)

        share, values = w / w.sum(), rows(theta)
        jacobian = jax.jacfwd(lambda theta: share @ rows(theta))(theta)
        return share @ values, jacobian, (values.T * share) @ values

    ways = [
        (np.asarray, "blas"),
        (np.asfortranarray, "blas"),
        (scipy.sparse.csr_array, "blas"),
        (scipy.sparse.csr_array, "sparse products"),
        (np.asarray, "compiled rows"),
        (np.asarray, "kernel"),
        (scipy.sparse.csr_array, "kernel"),
    ]
    for seed, (store, way) in enumerate(ways):
        monkeypatch.setattr("jaxroot.equations.host.blas._SPARSE", 1.0 * (way == "sparse products"))
        monkeypatch.setattr("jaxroot.data.cpu.FEW_ROWS", 100 * (way != "compiled rows"))
        if way == "kernel":
            monkeypatch.setattr("jaxroot.data.memory.Arrays.tables", lambda *_: None)
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(30, D)) * (np.random.default_rng(0).random((30, D)) < 0.7)
        y, w = rng.integers(2, size=30), rng.integers(4, size=30)
        setup = set_up(H, jaxroot.Weighted((store(X), y), frequency=w), start)
        theta = 0.5 * rng.normal(size=setup.layout.size)
        means = setup.problem.measure(theta, "value", "jacobian", "meat")
        found = means.value, means.jacobian, means.meat
        for part, expected in zip(found, by_definition(X, y, w, theta), strict=True):
            assert_allclose(part, expected, rtol=1e-10, atol=1e-12)
    assert (setup.problem.equation.form is not None) == has_predictors


# Steps from a vector to another, of which some are linear, some only affine and some neither.
STEPS = [
    lambda v, x: v[::-1],
    lambda v, x: v + 0.3,
    lambda v, x: v * x[0],
    lambda v, x: v / (2 + x[1] ** 2),
    lambda v, x: v * x,
    lambda v, x: MIX @ v,
    lambda v, x: jnp.tanh(v),
    lambda v, x: jnp.cumsum(v),
    lambda v, x: jnp.pad(v[1:], (0, 1), constant_values=0.7),
    lambda v, x: jnp.append(v[1:], 1.5),
    lambda v, x: jnp.take(v, np.array([0, 1, 9, 2, 2]), fill_value=0.5),
    lambda v, x: v.at[np.array([1, 1])].add(0.2),
    lambda v, x: v.at[2].set(x[0]),
    lambda v, x: v.at[1].multiply(x[2]),
    lambda v, x: v.at[np.array([0, 3])].max(0.1),
    lambda v, x: jax.lax.dynamic_update_slice(v, jnp.ones(2), (1,)),
    lambda v, x: v + (3 * x).astype(int).astype(float),
    lambda v, x: jax.lax.broadcast_in_dim(jnp.outer(x, v), (D, D), (1, 0))[:, 0],
]


@pytest.mark.long_except(*map(str, range(8)))
@pytest.mark.parametrize("seed", range(36))
def test_random_equations_have_the_sums_of_vmap_and_jacfwd(seed):
    rng = np.random.default_rng(seed)
    steps = [STEPS[i] for i in (seed % len(STEPS), *rng.integers(len(STEPS), size=seed // 18 * 2))]

    def H(row, theta):
        x, y, w = row
        value = score = x * (y - x @ theta)
        for step in steps:
            value = step(value, x)
        return w * (score + value)

    rows, theta = (rng.normal(size=(20, D)), *rng.normal(size=(2, 20))), rng.normal(size=D)

    @jax.jit
    def by_definition(theta):
        values = jax.vmap(H, (0, None))(rows, theta)
        slopes = jax.vmap(jax.jacfwd(H, 1), (0, None))(rows, theta)
        return values.mean(axis=0), slopes.mean(axis=0), values.T @ values / 20

    means = set_up(H, rows, theta).problem.measure(theta, "value", "jacobian", "meat")
    found = means.value, means.jacobian, means.meat
    for part, expected in zip(found, by_definition(theta), strict=True):
        assert_allclose(part, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("form", ["defjvp", "defjvps"])
def test_rules_round_one_of_jaxs_functions_are_told_apart(form):
    x = np.linspace(-1, 1, 30)

    def stderr(slope):
        squash = jax.custom_jvp(jnp.tanh)
        if form == "defjvp":
            squash.defjvp(lambda p, t: (squash(p[0]), slope * t[0]))
        else:
            squash.defjvps(lambda t, *_: slope * t)
        return jaxroot.sandwich(lambda x, theta: squash(x - theta), x, 0.0).stderr

    for slope in (1.0, 1.3):
        assert stderr(slope) == pytest.approx(np.linalg.norm(np.tanh(x)) / 30 / slope)


def test_terms_that_cancel_do_not_cost_the_covariance_its_digits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, D))
    y = X @ np.arange(D) + 1e-7 * rng.normal(size=200)

    def H(row, theta):
        x, y = row
        return x * y - x * (x @ theta)

    fit = jaxroot.solve(H, (X, y), np.zeros(D))
    rows = np.linalg.pinv(X) * (y - X @ np.asarray(fit.theta))
    assert_allclose(jaxroot.sandwich(H, (X, y), fit).cov, rows @ rows.T, atol=1e-22)
