"""Equations and data that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special


def mean_H(x, theta):
    return x - theta


def linear_H(row, theta):
    x, y = row
    return (y - x @ theta) * x


def logistic_H(row, theta):
    x, y = row
    return (y - jax.nn.sigmoid(x @ theta)) * x


def poisson_H(row, theta):
    x, y = row
    return (y - jnp.exp(x @ theta)) * x


def huber_H(row, theta):
    x, y = row
    return jnp.clip(y - x @ theta, -1.345, 1.345) * x


def design(rng, n=200, d=4):
    """An intercept and correlated columns."""
    columns = rng.normal(size=(n, d - 1)) + 0.7 * rng.normal(size=(n, 1))
    return np.column_stack([np.ones(n), columns])


def logistic_data(seed=0, n=200, d=4):
    rng = np.random.default_rng(seed)
    X = design(rng, n, d)
    chance = scipy.special.expit(X @ rng.normal(size=d) / np.sqrt(d))
    return X, (rng.random(n) < chance).astype(float)


def raw_data(seed=0, n=200):
    """Age in years, income in dollars and its square, with a binary response."""
    rng = np.random.default_rng(seed)
    age, income = rng.uniform(20, 70, n), rng.lognormal(10.8, 0.5, n)
    chance = scipy.special.expit(-2 + 0.03 * age + 1e-5 * income)
    return np.column_stack([np.ones(n), age, income, income**2]), (rng.random(n) < chance) * 1.0


def numpy_logistic(X, y, l2=0.0):
    """Textbook Newton, as an independent answer."""
    scale = np.abs(X).max(axis=0)
    Z, theta, ridge = X / scale, np.zeros(X.shape[1]), len(y) * l2 / scale**2
    for _ in range(25):
        p = scipy.special.expit(Z @ theta)
        hessian = (Z.T * (p * (1 - p))) @ Z + np.diag(ridge)
        theta += np.linalg.solve(hessian, Z.T @ (y - p) - ridge * theta)
    return theta / scale
