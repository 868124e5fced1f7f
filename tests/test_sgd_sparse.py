"""SGD on wide sparse rows, whose updates touch only their own columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax

from jaxroot import SGD, Stream, Weighted, iterate, models, solve
from jaxroot.equations.separable import Separable
from jaxroot.equations.setup import set_up

N, D = 300, 5000
rng = np.random.default_rng(0)
DENSE = rng.normal(size=(N, D)) * (rng.random((N, D)) < 0.001)
DENSE[7] = rng.normal(size=D) / 30  # a thousand times as long as the rest
DENSE[8] = 0
X, y = scipy.sparse.csr_array(DENSE), 1.0 * (rng.random(N) < 0.3)


def plain_loop(H, shape, steps, step, k=1, weight=None):
    theta, path = np.zeros(shape), []
    weight = np.ones(N) if weight is None else weight / weight.mean()
    for t in range(steps):
        rows = np.arange(t * k, (t + 1) * k) % N
        theta = theta + step(t) * sum(weight[i] * H(i, theta) for i in rows) / k
        path.append(theta)
    return np.array(path)


def penalised_logistic(l2):
    def H(i, theta):
        score = y[i] - expit(theta[0] + DENSE[i] @ theta[1:])
        return np.append(score, score * DENSE[i] - l2 * theta[1:])

    return H


def has_form(H, data, theta=None):
    return Separable.of(set_up(H, data, theta).problem.equation) is not None


def test_a_schedule_that_wipes_out_theta_with_averaging():
    model, step = models.logistic(l2=0.5, intercept=True), lambda t: 2 / (1 + t) ** 0.5
    assert has_form(model, (X, y))
    path = iterate(
        model, (X, y), None, SGD(step, order="cycle", average=True, burn_in=50), 700, every=350
    )
    expected = plain_loop(penalised_logistic(0.5), D + 1, 700, step)
    means = [expected[50:350].mean(axis=0), expected[50:].mean(axis=0)]
    np.testing.assert_allclose(path.theta, means, atol=1e-10)


def test_weighted_batches_from_a_stream(monkeypatch):
    monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**11)
    weight, model = np.linspace(1, 9, N), models.logistic(l2=0.01, intercept=True)
    stream = Stream(lambda: [Weighted((X, y), sampling=weight)])
    path = iterate(model, stream, None, SGD(0.3, batch_size=7, order="cycle"), 100, every=50)
    expected = plain_loop(penalised_logistic(0.01), D + 1, 100, lambda t: 0.3, 7, weight)
    np.testing.assert_allclose(path.theta, expected[49::50], atol=1e-13)


def test_softmax():
    labels = np.arange(N) % 3

    def H(i, theta):
        score = (np.eye(3)[labels[i]] - softmax(np.append(0, theta[0] + DENSE[i] @ theta[1:])))[1:]
        return np.vstack([score, np.outer(DENSE[i], score) - 0.1 * theta[1:]])

    model = models.softmax(3, l2=0.1, intercept=True)
    assert has_form(model, (X, labels))
    path = iterate(model, (X, labels), None, SGD(0.2, batch_size=40, order="cycle"), 20, every=20)
    np.testing.assert_allclose(
        path.theta[0], plain_loop(H, (D + 1, 2), 20, lambda t: 0.2, 40)[-1], atol=1e-13
    )


def test_a_hand_written_equation_with_a_diagonal_Q():
    def H(row, theta):
        x, y = row
        residual = y - x @ theta["w"] - theta["z"]
        return {"w": 2 * (x * residual), "z": residual - theta["z"]}

    start, Q = {"w": np.zeros(D), "z": 0.0}, np.linspace(0.5, 1.5, D + 1)
    assert has_form(H, (X, y), start)
    sparse, dense = (
        iterate(H, (matrix, y), start, SGD(0.02, Q=Q), 400, every=400).theta
        for matrix in (X, DENSE)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-13), sparse, dense)


@pytest.mark.parametrize(
    "penalty",
    [jnp.sign, lambda t: jnp.clip(t, -100, 100), lambda t: t - jnp.roll(t, 1), lambda t: t + 1],
)
def test_other_penalties_are_not_mistaken_for_l2(penalty):
    def H(row, theta):
        return (row[1] - row[0] @ theta) * row[0] - 0.1 * penalty(theta)

    assert not has_form(H, (X, y), np.zeros(D))


@pytest.mark.parametrize("others", ["empty", "solved"])
def test_other_columns_do_not_hide_an_unsolved_one(others):
    labels = np.arange(N) % 2
    matrix = np.zeros((N, D))
    matrix[:2] = others == "solved"  # two rows with opposite labels cancel at θ = 0
    matrix[:, 0] = 2 * labels - 1
    data = scipy.sparse.csr_array(matrix), labels
    fit = solve(models.logistic(l2=0.01), data, method=SGD(1e-9, epochs=1))
    assert not fit.ok and "x[0]" in fit.message
    allowance = np.sqrt(2 * np.log(D)) if others == "solved" else 0
    np.testing.assert_allclose(fit.residual, np.sqrt(N) - allowance, rtol=1e-4)


def test_a_wide_problem_tunes_itself():
    model = models.logistic(l2=0.01, intercept=True)
    fit, exact = solve(model, (X, y), None, SGD(epochs=30)), solve(model, (X, y))
    assert fit.ok
    assert np.linalg.norm(fit.theta - exact.theta) < 0.1 * np.linalg.norm(exact.theta)
