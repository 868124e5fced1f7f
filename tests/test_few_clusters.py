"""CR2, CR3 and the wild bootstrap, against the n×n formulas and against refitting."""

import itertools

import jax
import numpy as np
import pytest
import scipy.stats
from problems import design, linear_H

from jaxroot import Stream, Weighted, bootstrap, models, sandwich, solve

RNG = np.random.default_rng(3)
IDS = RNG.choice(8, 200, p=np.arange(1, 9) / 36)
X = design(RNG)
X[:, 1] = IDS % 3 == 0
Y = X @ [1, 0.5, 0.1, 0] + RNG.normal(size=8)[IDS] + RNG.normal(size=200)
THETA = np.linalg.lstsq(X, Y)[0]
C = np.array([[0, 1, -2, 0], [1, 0, 0, 1.0]])


def textbook(C, power, X=X, Z=X, ids=IDS, noise=1.0):
    """The variance of C·θ and Hotelling's η, where Zᵀ(y − Xθ) = 0 and y has variances `noise`."""
    solver = np.linalg.solve(Z.T @ X, Z.T)
    maker, parts = np.eye(200) - X @ solver, []
    for rows in np.unique(ids)[:, None] == ids:
        sizes, axes = (np.linalg.eigh if X is Z else np.linalg.eig)(maker[rows][:, rows])
        scale = np.power(sizes, -power, where=abs(sizes) > 1e-9, out=np.zeros_like(sizes))
        parts.append(C @ solver[:, rows] @ (axes * scale @ np.linalg.inv(axes)).real @ maker[rows])
    moves, p = np.array(parts) @ Y, np.array(parts) * np.sqrt(noise)
    p = np.linalg.inv(np.linalg.cholesky(np.einsum("gsn,gtn->st", p, p))) @ p
    P = np.einsum("gsn,htn->ghst", p, p)
    spread = np.einsum("ghst,ghts->", P, P) + np.einsum("ghss,ghtt->", P, P)
    return moves.T @ moves, len(C) * (len(C) + 1) / spread


def check(found, C, power, **given):
    cov, eta = textbook(C, power, **given)
    derived = found.delta(lambda theta: C @ theta)
    np.testing.assert_allclose(derived.cov, cov, 1e-7)
    each = [textbook(row[None], power, **given)[1] for row in C]
    np.testing.assert_allclose(derived.df, each, 1e-7)
    np.testing.assert_allclose(derived.pvalue, 2 * scipy.stats.t.sf(abs(derived.z), each), 1e-7)
    test, q = found.wald(C), len(C)
    expected = scipy.stats.f.sf(test.statistic * (eta - q + 1) / (eta * q), q, eta - q + 1)
    assert test.pvalue == pytest.approx(expected, 1e-7)


@pytest.mark.parametrize(("correction", "power"), [("CR2", 0.5), ("CR3", 1)])
@pytest.mark.parametrize("ids", [IDS, RNG.integers(0, 40, 200)])
def test_least_squares(correction, power, ids):
    found = sandwich(linear_H, (X, Y), THETA, correction=correction, clusters=ids)
    check(found, C, power, ids=ids)
    each = [textbook(row[None], power, ids=ids)[1] for row in np.eye(4)]
    frame = found.to_frame(0.9)
    np.testing.assert_allclose(frame.df, each, 1e-7)
    np.testing.assert_allclose(frame.upper, THETA + scipy.stats.t.isf(0.05, each) * frame.stderr)
    assert "Satterthwaite" in found.summary() and "are few" not in found.summary()


@pytest.mark.parametrize(
    ("correction", "stderr", "df", "pvalue"),
    [
        ("CR2", [0.505265997, 0.699953577], [3.220636931, 2.089541037], 0.01534387324),
        ("CR3", [0.593287826, 0.956529718], [3.076920662, 1.596565578], 0.04935008021),
    ],
)
def test_against_r(correction, stderr, df, pvalue):
    """The values are from `coef_test` and `Wald_test` in clubSandwich 0.5.8."""
    i = np.arange(1, 61)
    ids = np.floor(np.sqrt(i))
    X, y = np.column_stack([i**0, ids % 3 == 0, np.sin(i)]), np.cos(i**2) + np.sin(i) + np.sin(ids)
    found = sandwich(
        linear_H, (X, y), np.linalg.lstsq(X, y)[0], correction=correction, clusters=ids
    )
    np.testing.assert_allclose([found.stderr[:2], found.df[:2]], [stderr, df], 1e-8)
    assert found.wald([1, 2]).pvalue == pytest.approx(pvalue, 1e-8)


def test_contrasts_streams_and_several_passes(monkeypatch):
    expected = sandwich(linear_H, (X, Y), THETA, correction="CR2", clusters=IDS)
    monkeypatch.setattr("jaxroot.inference.jacobians.HELD", 5 * 16)
    halves = Stream(lambda: zip(np.split(X, 2), np.split(Y, 2), strict=True))
    found = sandwich(linear_H, halves, THETA, correction="CR2", clusters=IDS, contrasts=C)
    assert found.wald().pvalue == pytest.approx(expected.wald(C).pvalue)


def test_effects_for_clusters_leave_the_slopes():
    fixed = np.column_stack([X[:, 2] + 1e4, X[:, 3], np.eye(8)[IDS]])
    given = models.least_squares(), (fixed, Y), np.linalg.lstsq(fixed, Y)[0]
    found = sandwich(*given, correction="CR2", clusters=IDS)
    assert np.isnan(found.df).tolist() == np.isnan(found.stderr).tolist() == [0, 0] + [1] * 8
    centred = fixed - 1e4 * np.eye(10)[0]
    check(found, np.eye(10)[:2], 0.5, X=centred, Z=centred)
    drawn = bootstrap(*given, clusters=IDS, wild="webb", draws=100).to_frame()
    assert drawn.pvalue.isna().tolist() == drawn.lower.isna().tolist() == [0, 0] + [1] * 8


def test_sampling_weights_are_not_precisions():
    w = np.random.default_rng(0).lognormal(size=200)
    theta = np.linalg.solve(X.T * w @ X, X.T * w @ Y)
    found = sandwich(linear_H, Weighted((X, Y), sampling=w), theta, correction="CR3", clusters=IDS)
    check(found, C, 1, Z=X * w[:, None])


def test_an_equation_that_is_no_score():
    def H(row, theta):
        z, x, y = row
        return z * (y - x @ theta)

    Z = X + np.random.default_rng(0).normal(size=X.shape) / 4
    theta = np.linalg.solve(Z.T @ X, Z.T @ Y)
    found = sandwich(H, (Z, X, Y), theta, correction="CR2", clusters=IDS)
    check(found, C, 0.5, Z=Z, noise=(Y - X @ theta) ** 2)


def by_refitting(C, value):
    """The restricted wild cluster bootstrap's p value, over every choice of signs."""
    B, solver, members = np.linalg.inv(X.T @ X), np.linalg.pinv(X), np.eye(8)[IDS]
    null = THETA - B @ C.T @ np.linalg.solve(C @ B @ C.T, C @ THETA - value)
    found = []
    for signs in itertools.product([1, -1], repeat=8):
        y = X @ null + (members @ signs) * (Y - X @ null)
        gap, moves = C @ solver @ y - value, C @ solver * (y - X @ solver @ y) @ members
        found.append(gap @ np.linalg.solve(moves @ moves.T, gap))
    return np.mean(np.array(found) >= found[0] * (1 - 1e-9))


def test_the_wild_bootstrap_is_exact_for_least_squares():
    found = bootstrap(linear_H, (X, Y), THETA, clusters=IDS, wild="rademacher")
    assert len(found.replicates) == 256 and 'wild="webb"' in found.summary()
    np.testing.assert_allclose(found.cov, sandwich(linear_H, (X, Y), THETA, clusters=IDS).cov)
    assert found.pvalue.tolist() == [by_refitting(row[None], 0) for row in np.eye(4)]
    assert found.wald(C, value=[0.5, 1]).pvalue == by_refitting(C, [0.5, 1])
    lower, upper = found.delta(lambda theta: C[0] @ theta).interval(0.9)
    for end, outwards in [(lower, -1e-5), (upper, 1e-5)]:
        assert by_refitting(C[:1], end + outwards) <= 0.1 < by_refitting(C[:1], end - outwards)
    assert np.isinf(found.interval(0.999)).all()  # no p value is below 2/256


def test_webb_weights_agree_with_t_on_many_clusters():
    ids = np.arange(200) // 2
    found = bootstrap(linear_H, (X, Y), THETA, clusters=ids, wild="webb", draws=4000, key=1)
    expected = sandwich(linear_H, (X, Y), THETA, clusters=ids, correction="CR2")
    np.testing.assert_allclose(found.pvalue, expected.pvalue, atol=0.02)
    np.testing.assert_allclose(np.std(found.replicates, axis=0), found.stderr, 0.04)


def test_refusals():
    def errors(y=Y, **options):
        return sandwich(linear_H, (X, y), THETA, correction="CR2", **options)

    with pytest.raises(ValueError, match="needs `clusters`"):
        errors()
    with pytest.raises(ValueError, match="needs `clusters`"):
        bootstrap(linear_H, (X, Y), THETA, wild="webb")
    with pytest.raises(ValueError, match="no `band`"):
        bootstrap(linear_H, (X, Y), THETA, wild="webb", clusters=IDS).band()


@pytest.mark.long_except("3")
@pytest.mark.parametrize("classes", [2, 3])
def test_cluster_sums_by_products_are_those_of_each_rows_influence(classes):
    rng = np.random.default_rng(classes)
    X = rng.normal(size=(300, 4)) * (rng.random((300, 4)) < 0.6)
    y, ids = rng.integers(classes, size=300), rng.integers(60, size=300)
    model = models.softmax(classes, l2=0.01, intercept=True)
    weights = {"sampling": rng.random(300)}
    fit = solve(model, data := Weighted((X, y), **weights))
    rows = jax.vmap(lambda *row: model(row, fit.theta).ravel())(X, y) * weights["sampling"][:, None]
    A = jax.jacfwd(lambda t: weights["sampling"] @ jax.vmap(lambda *r: model(r, t).ravel())(X, y))
    sums = np.linalg.solve(A(fit.theta).reshape(rows.shape[1], -1), rows.T @ np.eye(60)[ids])
    for given in data, Weighted((scipy.sparse.csr_array(X), y), **weights):
        found = sandwich(model, given, fit, clusters=ids)
        np.testing.assert_allclose(found.cov, sums @ sums.T, 1e-7, 1e-12)
