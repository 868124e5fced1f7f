import pickle
import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from jax.tree_util import Partial
from problems import mean_H

import jaxroot
from jaxroot.core.checks import WIDE
from jaxroot.theory import spectrum


def linear(A, **options):
    A = np.asarray(A, float)
    return jaxroot.stability(Partial(jnp.matmul, A), None, np.zeros(len(A)), **options)


def regression(X, **options):
    return jaxroot.stability(jaxroot.models.least_squares(), (X, X[:, 0]), None, **options)


def raw_columns():
    rng = np.random.default_rng(0)
    age, income = rng.uniform(20, 70, 200), rng.lognormal(11, 0.5, 200)
    return np.column_stack([np.ones(200), income**2, age, income])


@pytest.mark.parametrize(
    ("eigenvalues", "limit", "best", "rate"),
    [
        ([-1, -9], 2 / 9, 1 / 5, 4 / 5),
        ([-1 + 2j, -1 - 2j], 2 / 5, 1 / 5, 2 / 5**0.5),
        ([-1 + 1j, -1 - 1j, -4], 1 / 2, 3 / 7, 5 / 7),
        ([-3], 2 / 3, 1 / 3, 0),
    ],
)
@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_closed_forms(eigenvalues, limit, best, rate, unit):
    values = unit * np.array(eigenvalues, complex)
    assert spectrum.max_step(values) * unit == pytest.approx(limit, rel=1e-13)
    assert spectrum.best_step(values) * unit == pytest.approx(best, rel=1e-13)
    assert spectrum.rate(values, best / unit) == pytest.approx(rate, abs=1e-13)


def test_no_step_beats_the_best():
    rng = np.random.default_rng(0)
    for _ in range(100):
        values = -rng.lognormal(size=5) + 1j * rng.normal(size=5)
        limit = spectrum.max_step(values)
        rates = spectrum.rate(values, np.linspace(0, limit, 2001))
        assert spectrum.rate(values, spectrum.best_step(values)) <= rates.min() + 1e-14
        assert rates[-1] == pytest.approx(1)


def test_the_limit_and_rate_are_those_of_the_recursion():
    A = np.array([[-1.0, 2], [-2, -1]])
    report = linear(A)
    np.testing.assert_array_equal(report.jacobian, A)
    np.testing.assert_allclose(report.eigenvalues, [-1 + 2j, -1 - 2j])
    assert "-1 ± 2i" in repr(report)
    for share in (0.5, 0.99, 1.01):
        step = share * report.max_step
        path = jaxroot.iterate(
            Partial(jnp.matmul, A), None, np.array([1.0, 0]), jaxroot.FixedPoint(step), 50
        )
        assert np.linalg.norm(path.theta[-1]) == pytest.approx(report.rate(step) ** 50)
        assert (report.rate(step) < 1) == (share < 1)


@pytest.mark.parametrize(
    ("A", "verdict", "words"),
    [
        ([[-1, 100], [0, -1]], "stable", "Stable"),
        ([[0, 1], [-1, -2]], "stable", "Stable"),
        ([[-1e-9, 1], [-1, -1e-9]], "stable", "slow"),
        ([[1, 0], [0, 2]], "unstable", "sign of H"),
        ([[1, 2], [0, -1]], "unstable", "suggested_Q"),
        ([[0, 1], [-1, 0]], "marginal", "imaginary axis"),
        ([[0.3, 0.7], [-1.1, -0.1 - 0.2]], "marginal", "imaginary axis"),
        ([[-1, 0], [0, 0]], "singular", "determine theta[1],"),
        ([[-0.1, -0.3], [-0.3, -0.9]], "singular", "theta[0], theta[1]"),
        ([[0, 0], [0, 0]], "singular", "theta[0], theta[1]"),
    ],
)
def test_verdicts_and_repair(A, verdict, words):
    report = linear(A)
    assert report.verdict == verdict
    assert report.stable == (report.max_step > 0) == (report.best_step > 0) == (verdict == "stable")
    assert words in " ".join(repr(report).split())
    if verdict == "singular":
        assert report.suggested_Q is None
    else:
        assert linear(A, Q=report.suggested_Q).rate(1) < 1e-6


def test_every_form_of_Q():
    A, Q = np.array([[1.0, 2], [0, -3]]), np.array([-2.0, 1])
    for form in (Q, np.diag(Q), lambda value: jnp.tanh(Q * value)):
        report = linear(A, Q=form)
        np.testing.assert_allclose(report.eigenvalues, [-2, -3])
        np.testing.assert_array_equal(report.jacobian, A)


def count_above(A, level):
    """How many eigenvalues of a symmetric A exceed `level`, by exact elimination."""
    rest = np.vectorize(Fraction)(A) - Fraction(level) * np.eye(len(A), dtype=int).astype(object)
    count = 0
    while len(rest):
        count += rest[0, 0] > 0
        rest = rest[1:, 1:] - np.outer(rest[1:, 0], rest[0, 1:]) / rest[0, 0]
    return count


def test_every_eigenvalue_is_right_whatever_the_units():
    rng = np.random.default_rng(0)
    designs = [rng.normal(1, 1, (200, 4)) * 10 ** rng.uniform(-6, 6, 4) for _ in range(10)]
    for X in [raw_columns(), *designs]:
        report = regression(X)
        assert report.stable
        assert 0 < report.best_step < report.max_step
        for rank, value in enumerate(report.eigenvalues):
            assert count_above(report.jacobian, value * (1 - 1e-6)) == rank
            assert count_above(report.jacobian, value * (1 + 1e-6)) == rank + 1
        assert regression(X, Q=report.suggested_Q).rate(1) < 1e-8


def test_raw_columns_in_float32(float32):
    X = raw_columns()
    report = regression(X.astype(np.float32))
    expected = -(scipy.linalg.lapack.dgejsv(X)[0] ** 2)[::-1] / len(X)
    np.testing.assert_allclose(report.eigenvalues, expected, rtol=1e-3)


def test_collinear_columns_are_named():
    X = raw_columns()
    X[:, 3] = 3.1 * X[:, 2] + 20.7
    report = regression(X)
    assert report.verdict == "singular"
    assert "x[0], x[2], x[3]" in " ".join(repr(report).split())


def test_bad_input():
    X = raw_columns()
    X[17, 2] = np.nan
    with pytest.raises(ValueError, match="row 17, column 2"):
        regression(X)
    with pytest.raises(ValueError, match="NaN or infinite in the equation for theta"):
        jaxroot.stability(jnp.sqrt, None, 0.0)
    with pytest.raises(ValueError, match="invertible"):
        linear(-np.eye(2), Q=np.ones((2, 2)))
    with pytest.raises(ValueError, match="must be finite"):
        linear(-np.eye(2)).rate(np.inf)
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda theta: jaxroot.stability(jnp.sin, None, theta))(0.0)


def block_diagonal(blocks):
    count = len(blocks)
    return scipy.sparse.bsr_array((blocks, np.arange(count), np.arange(count + 1))).tocsr()


@pytest.mark.long
def test_wide_and_badly_scaled():
    # Two columns at a time share rows, so the spectrum is that of 2×2 blocks.
    rng = np.random.default_rng(0)
    pairs = WIDE // 2 + 2
    blocks = rng.normal(size=(pairs, 6, 2)) * 10 ** rng.uniform(-2, 2, (pairs, 1, 2))
    model, y = jaxroot.models.least_squares(), np.zeros(6 * pairs)
    report = jaxroot.stability(model, (block_diagonal(blocks), y), None)
    values = -(np.linalg.svd(blocks, compute_uv=False) ** 2) / len(y)
    np.testing.assert_allclose(report.eigenvalues, [values.max(), values.min()], rtol=1e-5)
    assert report.stable
    with pytest.raises(ValueError, match="GB"):
        _ = report.jacobian
    blocks[5, :, 1] = 2 * blocks[5, :, 0]
    report = jaxroot.stability(model, (block_diagonal(blocks), y), None)
    assert report.verdict == "singular"


@pytest.mark.parametrize("rightmost", [-0.2, 0.2])
def test_wide_with_a_limit_set_by_an_inner_eigenvalue(rightmost):
    values = np.linspace(-1, -3, WIDE // 2 + 2).astype(complex)
    values[:3] = rightmost, -10, -0.3 + 4j

    def G(values, theta):
        image = values * (theta[0] + 1j * theta[1])
        return jnp.stack([image.real, image.imag])

    report = jaxroot.stability(Partial(G, values), None, np.zeros((2, len(values))))
    assert report.stable == (rightmost < 0)
    assert report.eigenvalues[0] == pytest.approx(rightmost)
    assert report.max_step == pytest.approx(spectrum.max_step(values))
    assert report.best_step == pytest.approx(spectrum.best_step(values))


def test_wide_and_crowded():
    def G(scales, theta):
        return -scales * theta

    theta = np.zeros(WIDE + 1)
    report = jaxroot.stability(Partial(G, np.linspace(1, 10, len(theta))), None, theta)
    assert report.curvature == pytest.approx((10, 1), rel=1e-4)
    assert jaxroot.stability(Partial(G, np.ones(len(theta))), None, theta).rate(1) < 1e-12
    with pytest.warns(UserWarning, match="Unresolved"):
        report = jaxroot.stability(Partial(G, np.geomspace(1e-9, 1, len(theta))), None, theta)
    assert not report.stable


FEATURES = np.array([[1.0, 1], [1, -1], [-1, 1], [-0.5, -1]])
REWARDS = np.array([2.0, -1, -1, 1])
MOVES = 0.6 * np.eye(4) + 0.1


def td_H(row, theta):
    here, reward, there = row
    return here * (reward + 0.5 * there @ theta - here @ theta)


def td_rows(n):
    """A chain that keeps its state with chance 0.6, and otherwise draws it afresh."""
    rng = np.random.default_rng(0)
    last_draw = np.maximum.accumulate(np.arange(n + 1) * (rng.random(n + 1) > 0.6))
    states = rng.integers(0, 4, n + 1)[last_draw]
    return FEATURES[states[:-1]], REWARDS[states[:-1]], FEATURES[states[1:]]


def test_the_report_labels_both_step_limits():
    here, _, there = rows = td_rows(500)
    B = here[:, :, None] * (0.5 * there - here)[:, None]
    M, identity = B.mean(0), np.eye(2)
    S, C = np.kron(M, identity) + np.kron(identity, M), np.mean([np.kron(b, b) for b in B], 0)
    report = jaxroot.stability(td_H, rows, np.zeros(2))
    found = dict(re.findall(r"largest step, (\w+ \w+) +([\d.]+)", repr(report)))
    values = np.linalg.eigvals(M)
    assert float(found["full batch"]) == pytest.approx(np.min(-2 * (1 / values).real), 1e-5)
    limit = 1 / np.abs(np.linalg.eigvals(np.linalg.solve(S, C))).max()
    assert float(found["one sample"]) == pytest.approx(limit, 1e-5)
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


def test_printing_reads_no_stream():
    passes = []
    stream = jaxroot.Stream(lambda: passes.append(1) or iter([td_rows(500)]))
    report = jaxroot.stability(td_H, stream, np.zeros(2))
    passes.clear()
    assert "max_sgd_step() reads the data" in repr(report)
    assert not passes
    assert f"one sample  {report.max_sgd_step():.6g}" in repr(report)


def test_lags_predict_the_noise_of_td_on_a_markov_chain():
    rows, step = td_rows(n := 400_000), 0.02
    root = np.asarray(jaxroot.solve(td_H, rows, np.zeros(2)).theta)
    report = jaxroot.stability(td_H, rows, root)
    predicted = report.stationary_cov(step, lags=80)
    path = jaxroot.iterate(td_H, rows, root, jaxroot.SGD(step, order="cycle"), n, every=10)
    simulated = np.cov(np.asarray(path.theta).T)
    np.testing.assert_allclose(predicted, simulated, atol=0.08 * simulated.max())
    assert np.all(np.diag(simulated) > 2.5 * np.diag(report.stationary_cov(step)))

    # The chain's own long-run Σ, from its fundamental matrix over the 16 moves.
    start, end = np.indices((4, 4)).reshape(2, -1)
    h = np.array(jax.vmap(td_H, (0, None))((FEATURES[start], REWARDS[start], FEATURES[end]), root))
    share = MOVES.ravel() / 4
    h -= share @ h
    onward = (end[:, None] == start) * MOVES.ravel()
    half = (h.T * share) @ (np.linalg.inv(np.eye(16) - onward + share) - np.eye(16) / 2) @ h
    exact = scipy.linalg.solve_continuous_lyapunov(report.jacobian, -step * (half + half.T))
    np.testing.assert_allclose(predicted, exact, atol=0.06 * exact.max())
    with pytest.warns(UserWarning, match="stay correlated"):
        report.stationary_cov(0.5, lags=80)


def test_lags_have_bartletts_weights_and_skip_rows_of_weight_zero():
    x, weights = np.random.default_rng(0).normal(size=(2, 40))
    weights = np.exp(weights)
    h = weights / weights.mean() * (x - (mean := np.average(x, weights=weights)))
    long_run = h @ scipy.linalg.toeplitz(np.maximum(1 - np.arange(40) / 4, 0)) @ h / 40
    expected = 0.01 * long_run / (2 - 0.01 * np.mean(weights**2) / weights.mean() ** 2)
    data = jaxroot.Weighted(np.insert(x, 7, 1e3), sampling=np.insert(weights, 7, 0))
    assert jaxroot.stability(mean_H, data, mean).stationary_cov(0.01, lags=3) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("wrap", "lags", "message"),
    [
        (np.asarray, 4, "less than the 4 rows"),
        (np.asarray, -1, "lags"),
        (lambda x: jaxroot.Weighted(x, frequency=np.full(4, 2)), 1, "no frequency weights"),
        (lambda x: pd.Series(x, pd.Index([3, 1, 2, 4], name="year")), 1, "not sorted"),
    ],
)
def test_bad_lags_are_refused(wrap, lags, message):
    report = jaxroot.stability(mean_H, wrap(np.array([1.0, -1, 2, -2])), 0.0)
    with pytest.raises(ValueError, match=message):
        report.stationary_cov(0.1, lags=lags)
