import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
from jax.sharding import Mesh

import jaxroot
from jaxroot.theory.noise import _is_shared_plus_low_rank

LEAST_SQUARES = jaxroot.models.least_squares()


def normal_grid(d):
    """Points whose moments up to the fifth are exactly those of N(0, I)."""
    return np.array(list(itertools.product([-(3**0.5), 0, 0, 0, 0, 3**0.5], repeat=d)))


def gaussian_limit(variances, k):
    def excess(share):
        moves = share * variances / variances.max()
        return np.sum(moves / (2 - (k + 1) * moves)) - 1

    return scipy.optimize.brentq(excess, 0, 2 / (k + 1) - 1e-12, xtol=1e-15) / variances.max()


def by_kronecker(H, data, theta, Q, k, step):
    """The step limit and the stationary covariance, from d²×d² matrices."""
    B = Q @ np.asarray(jax.jit(jax.vmap(jax.jacfwd(H, 1), (0, None)))(data, theta))
    noise = np.asarray(jax.jit(jax.vmap(H, (0, None)))(data, theta)) @ Q.T
    M, identity = B.mean(0), np.eye(len(Q))
    S = np.kron(M, identity) + np.kron(identity, M)
    C = np.mean([np.kron(b, b) for b in B], 0) + (k - 1) * np.kron(M, M)
    P = np.linalg.solve(-S - step * C, step * np.cov(noise.T, bias=True).ravel())
    return 1 / np.abs(np.linalg.eigvals(np.linalg.solve(S, C))).max(), P.reshape(M.shape)


def last_iterates(H, data, theta, step, chains, steps, **options):
    def run(key):
        method = jaxroot.SGD(step, order="replace", key=key, **options)
        return jaxroot.iterate(H, data, theta, method, steps, every=steps).theta[-1]

    return np.asarray(jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), chains)))


@pytest.mark.parametrize("variances", [[1, 1, 1], [1, 2, 5], [1e-9, 1e12, 3e11]])
def test_gaussian_least_squares(variances):
    X = normal_grid(3) * np.sqrt(variances)
    report = jaxroot.stability(LEAST_SQUARES, (X, 0 * X[:, 0]), None)
    for k in (1, 4, 1000):
        limit = gaussian_limit(np.array(variances), k)
        assert report.max_sgd_step(k, "sum") / limit == pytest.approx(1, rel=1e-8)
        assert report.max_sgd_step(k) / limit == pytest.approx(k, rel=1e-8)
    if variances == [1, 2, 5]:
        assert report.max_sgd_step() == pytest.approx(0.1213095, abs=1e-7)
    whitened = jaxroot.stability(LEAST_SQUARES, (X, 0 * X[:, 0]), None, Q=report.suggested_Q)
    assert whitened.critical_batch_size() == pytest.approx(3 + 2)


def test_correlated_raw_columns_in_float32(float32):
    mixing = np.array([[1, 40, 5e9], [0, 15, 2e9], [0, 0, 4e9]])
    X = (normal_grid(3) @ mixing).astype(np.float32)
    report = jaxroot.stability(LEAST_SQUARES, (X, 0 * X[:, 0]), None)
    limit = gaussian_limit(scipy.linalg.svdvals(mixing) ** 2, 1)
    assert report.max_sgd_step() / limit == pytest.approx(1, rel=1e-4)


def test_two_hundred_parameters():
    # Each row corrects one of d orthogonal directions, so the limit is 2/(d + k − 1).
    X = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 200)))[0] * 200**0.5
    report = jaxroot.stability(LEAST_SQUARES, (X, 0 * X[:, 0]), None)
    assert report.max_sgd_step(8, "sum") == pytest.approx(2 / 207)


def instrumented(row, theta):
    x, z, y = row
    return z * (y - jnp.tanh(x @ theta)) - 0.1 * theta[::-1] - 0.2 * theta


def row_dependent_penalty(row, theta):
    x, z, y = row
    return z * (y - x @ theta) - y**2 * theta


def unstructured(row, theta):
    x, z, y = row
    return y - jnp.cumsum(x * z * theta) - jnp.sin(theta)


@pytest.mark.parametrize("H", [instrumented, row_dependent_penalty, unstructured])
def test_any_H_and_Q_against_the_dense_operator(H):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 3))
    data = X, X + rng.normal(size=(50, 3)) / 2, rng.normal(size=50)
    Q, theta = np.eye(3) + rng.normal(size=(3, 3)) / 4, rng.normal(size=3) / 20
    report = jaxroot.stability(H, data, theta, Q=Q)
    for k in (1, 5):
        limit, P = by_kronecker(H, data, theta, Q, k, 0.05)
        assert report.max_sgd_step(k, "sum") == pytest.approx(limit, rel=1e-8)
        np.testing.assert_allclose(report.stationary_cov(0.05 * k, k), P, rtol=1e-6)


def test_softmax_takes_the_fast_path_and_is_right():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(60, 4)), rng.integers(3, size=60)
    model = jaxroot.models.softmax(3, l2=0.1, intercept=True)
    report = jaxroot.stability(model, data, None)
    assert _is_shared_plus_low_rank(report._problem.equation)

    def H(row, flat):
        return model(row, flat.reshape(5, 2)).ravel()

    limit, _ = by_kronecker(H, data, np.zeros(10), np.eye(10), 1, 0.01)
    assert report.max_sgd_step() == pytest.approx(limit, rel=1e-8)


def test_every_kind_of_data_agrees():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 3)) * (rng.random((30, 3)) < 0.7), rng.normal(size=30)
    counts = rng.integers(1, 4, 30)
    rows = X.repeat(counts, 0), y.repeat(counts)
    theta = np.linalg.lstsq(*rows)[0]
    limit, P = by_kronecker(LEAST_SQUARES, rows, theta, np.eye(3), 1, 0.05)
    for data, mesh in [
        (jaxroot.Weighted((scipy.sparse.csr_array(X), y), frequency=counts), None),
        (jaxroot.Stream(lambda: [(rows[0][s], rows[1][s]) for s in np.s_[:7, 7:]]), None),
        (rows, Mesh(np.array(jax.devices()), "rows")),
    ]:
        report = jaxroot.stability(LEAST_SQUARES, data, theta, mesh=mesh)
        np.testing.assert_allclose(report.jacobian, -rows[0].T @ rows[0] / counts.sum())
        assert report.max_sgd_step() == pytest.approx(limit)
        np.testing.assert_allclose(report.stationary_cov(0.05), P, rtol=1e-6)


def test_constant_jacobian():
    A, corners = np.array([[-1.0, 2], [0, -2]]), np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    report = jaxroot.stability(lambda x, theta: x + A @ theta, corners, np.zeros(2))
    assert report.max_sgd_step(4, "sum") == report.max_step / 4
    np.testing.assert_allclose(report.stationary_cov(0.1), [[106 / 1197, 1 / 63], [1 / 63, 1 / 36]])
    small = 1e7 * report.stationary_cov(1e-8)
    np.testing.assert_allclose(small, [[1 / 12, 1 / 60], [1 / 60, 1 / 40]], rtol=1e-6)
    np.testing.assert_array_equal(report.stationary_bias(0.1), 0)


@pytest.mark.long
def test_scalar_least_squares_and_its_simulation():
    x, y = normal_grid(2).T
    report = jaxroot.stability(LEAST_SQUARES, (x, y), None)
    for k in (1, 4):
        assert report.stationary_cov(0.1, k, "sum") == pytest.approx(0.1 / (2 - (k + 2) * 0.1))
    ends = last_iterates(LEAST_SQUARES, (x, y), None, 0.4, 20_000, 30, batch_size=4)
    assert ends.var() == pytest.approx(report.stationary_cov(0.4, 4).item(), rel=0.04)


@pytest.mark.long
def test_the_mean_square_turns_from_shrinking_to_growing_at_the_limit():
    H, x = lambda x, theta: -x * theta, np.array([0.0, 2.0])
    limit = jaxroot.stability(H, x, 0.0).max_sgd_step(3, "sum")
    assert limit == pytest.approx(2 / 4)
    ends = [
        last_iterates(H, x, 1.0, share * limit, 20_000, 2, batch_size=3, reduction="sum")
        for share in (0.95, 1.05)
    ]
    assert np.mean(ends[0] ** 2) < 0.8 and np.mean(ends[1] ** 2) > 1.2


@pytest.mark.long
def test_bias_and_its_simulation():
    H, x = lambda x, theta: x - jnp.exp(theta), np.array([0.0, 2.0])
    report = jaxroot.stability(H, x, 0.0)
    assert report.stationary_bias(1e-6) == pytest.approx(-1e-6 / 4, rel=1e-5)
    ends = last_iterates(H, x, 0.0, 0.2, 50_000, 50)
    assert ends.mean() == pytest.approx(float(report.stationary_bias(0.2)), rel=0.1)


def test_bias_in_several_dimensions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2)) @ [[1, 0.5], [0, 1]] + 0.5
    y = 1 + np.linalg.qr(X, "complete")[0][:, 2:] @ rng.normal(size=38)  # so the root is 0

    def H(row, theta):
        return {"b": row[0] * (row[1] - jnp.exp(row[0] @ theta["b"]))}

    report = jaxroot.stability(H, (X, y), {"b": np.zeros(2)})
    g = -np.einsum("ni,nj,nk,jk->i", X, X, X, report.stationary_cov(0.01)) / 40
    expected = -np.linalg.solve(report.jacobian, g) / 2
    np.testing.assert_allclose(report.stationary_bias(0.01)["b"], expected)


def test_gradient_descent_from_the_data():
    X = normal_grid(3) * [1, 3, 2]
    data = X, 0 * X[:, 0]
    report = jaxroot.stability(LEAST_SQUARES, data, None)
    assert report.curvature == pytest.approx((9, 1))
    assert jaxroot.theory.gd_rate(*report.curvature) == pytest.approx(report.rate(report.best_step))
    assert report.gd_steps(1e-6, distance=2**0.5) == 36
    method = jaxroot.FixedPoint(report.best_step)
    path = jaxroot.iterate(LEAST_SQUARES, data, np.array([1.0, 1, 0]), method, 36)
    losses = np.mean((np.asarray(path.theta) @ X.T) ** 2, axis=1) / 2
    assert path.steps[np.argmax(losses <= 1e-6)] == 35
    assert report.solver_costs(1e-6).gd == jaxroot.theory.solver_costs(len(X), 3, 9, 1e-6).gd


def test_refusals():
    X = normal_grid(3)
    data = X, 0 * X[:, 0]
    report = jaxroot.stability(LEAST_SQUARES, data, None)
    with pytest.raises(ValueError, match=r"limit for this batch size is 0\.4"):
        report.stationary_cov(0.5)
    with pytest.raises(ValueError, match="batch_size"):
        report.max_sgd_step(0)
    with pytest.raises(ValueError, match="reduction"):
        report.max_sgd_step(2, "average")
    with pytest.raises(ValueError, match="not one"):
        jaxroot.stability(LEAST_SQUARES, data, np.ones(3)).stationary_cov(0.1)
    flipped = jaxroot.stability(LEAST_SQUARES, data, None, Q=-1.0)
    assert flipped.max_sgd_step() == 0
    with pytest.raises(ValueError, match="does not settle"):
        flipped.stationary_bias(0.1)
    with pytest.raises(ValueError, match="plain gradient descent"):
        flipped.gd_steps(1e-6)


@pytest.mark.parametrize("model", [jaxroot.models.poisson(), jaxroot.models.softmax(3)])
def test_a_row_of_weight_zero_has_its_own_prediction(model):
    X, y = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 3
    fit = jaxroot.estimate(model, (X, y), weights=1.0 * (np.arange(30) != 7))
    np.testing.assert_allclose(fit.predict(), fit.predict(X))
    assert np.isnan(fit.residuals()).reshape(30, -1).all(axis=1).nonzero()[0].tolist() == [7]
