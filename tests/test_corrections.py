"""Leverage, clusters, lags and weights, on every kind of data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import statsmodels.api as sm
from jax.sharding import Mesh
from problems import design, linear_H

import jaxroot
from jaxroot import Stream, Weighted, models, sandwich

RNG = np.random.default_rng(1)
X = design(RNG)
IDS, PERIODS = RNG.integers(0, 12, 200), RNG.integers(0, 40, 200)
Y = X.sum(axis=1) + RNG.normal(size=12)[IDS] + RNG.normal(size=200)
THETA = np.linalg.lstsq(X, Y)[0]
OPTIONS = [
    {},
    {"correction": "HC3"},
    {"clusters": (IDS, PERIODS), "correction": "HC1"},
    {"clusters": IDS, "correction": "HC2"},
    {"lags": 150},
]


def cov(data=(X, Y), theta=THETA, **options):
    return sandwich(linear_H, data, theta, **options).cov


@pytest.mark.parametrize("ids", [None, IDS])
def test_hc3_is_the_jackknife_for_least_squares(ids):
    groups = np.arange(200) if ids is None else ids
    moves = [np.linalg.lstsq(X[groups != g], Y[groups != g])[0] - THETA for g in np.unique(groups)]
    np.testing.assert_allclose(
        cov(correction="HC3", clusters=ids), np.transpose(moves) @ moves, 1e-8
    )


def test_clustered_hc2_is_bell_and_mccaffreys(monkeypatch):
    monkeypatch.setattr("jaxroot.inference.jacobians.HELD", 5 * 16)  # three passes
    hat, errors = X @ np.linalg.pinv(X), Y - X @ THETA
    sums = []
    for rows in np.unique(IDS)[:, None] == IDS:
        root = scipy.linalg.sqrtm(np.eye(rows.sum()) - hat[rows][:, rows])
        sums.append(np.linalg.pinv(X)[:, rows] @ np.linalg.solve(root, errors[rows]))
    np.testing.assert_allclose(cov(correction="HC2", clusters=IDS), np.transpose(sums) @ sums, 1e-8)


@pytest.mark.parametrize(("correction", "power"), [("HC2", -0.5), ("HC3", -1)])
def test_leverage_of_an_equation_that_is_no_regression(correction, power):
    def H(row, theta):
        return row[0] + row[1] @ theta

    rng = np.random.default_rng(0)
    b, slopes = rng.normal(size=(30, 3)), np.eye(3) + rng.normal(size=(30, 3, 3))
    slopes[4] += np.diag([150, 20, 0])  # too much leverage for the series
    theta, inverse = np.linalg.solve(slopes.sum(0), -b.sum(0)), np.linalg.inv(slopes.sum(0))
    moves = [
        inverse @ scipy.linalg.fractional_matrix_power(np.eye(3) - S @ inverse, power) @ value
        for S, value in zip(slopes, b + slopes @ theta, strict=True)
    ]
    found = sandwich(H, (b, slopes), theta, correction=correction)
    np.testing.assert_allclose(found.cov, np.real(np.transpose(moves) @ moves), 1e-8)


@pytest.mark.long
def test_leverage_one_is_named():
    dummy = np.column_stack([X[:, :3], np.arange(200) == 4])
    theta = np.linalg.lstsq(dummy, Y)[0]
    others, ids = np.arange(200) != 4, np.array([f"g{i}" for i in IDS])
    for correction in ("HC0", "HC2", "HC3"):
        for clusters, unit in [(None, "Row 4"), (ids, f"Cluster 'g{IDS[4]}'")]:
            found = sandwich(linear_H, (dummy, Y), theta, correction=correction, clusters=clusters)
            assert f"theta[3] cannot be estimated, and is NaN. {unit} has" in found.summary()
            assert np.isnan(found.stderr[3])
            rest = None if clusters is None else ids[others]
            expected = cov(
                (X[others, :3], Y[others]), theta[:3], correction=correction, clusters=rest
            )
            np.testing.assert_allclose(found.cov[:3, :3], expected, 1e-8)
    with pytest.raises(ValueError, match="Row 4 has leverage 1"):
        jaxroot.influence(linear_H, (dummy, Y), theta, correction="HC3")


def test_any_kind_of_id():
    expected = cov(clusters=IDS)
    for ids in [
        IDS * 2**32,
        IDS + 2**62,
        [int(i) + 2**70 for i in IDS],
        IDS / 7,
        IDS.astype(str),
        pd.Series(IDS.astype(str), dtype="category"),
        pd.DataFrame({"firm": IDS}),
        IDS.astype("datetime64[D]"),
        (IDS,),
        (IDS, IDS),
        jnp.asarray(IDS),
    ]:
        np.testing.assert_allclose(cov(clusters=ids), expected, 1e-10)
    by_function = cov(clusters=lambda row: jnp.floor(row[1]))
    np.testing.assert_allclose(by_function, cov(clusters=np.floor(Y)), 1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": np.where(np.arange(200) == 3, np.nan, IDS)}, "nan in row 3"),
        ({"clusters": ["a", "b", np.nan, "c"] * 50}, "nan in row 2"),
        ({"clusters": pd.Series(["a", None] * 100, dtype="string")}, "in row 1"),
        ({"clusters": np.zeros(200)}, "one cluster"),
        ({"clusters": (IDS, IDS[1:])}, "199 ids, but the data has 200"),
        ({"clusters": IDS, "lags": 1}, "not both"),
        ({"lags": 200}, "less than"),
        ({"lags": -1}, "at least 0"),
        ({"lags": "many"}, "auto"),
        ({"correction": "HC4"}, "must be one of"),
        ({"correction": "model"}, "built-in likelihood"),
        ({"correction": "model", "lags": 1}, "independent"),
        ({"cluster_adjust": True}, "needs `clusters`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cov(**options)


def test_few_clusters_use_t_and_say_so():
    found = sandwich(linear_H, (X, Y), THETA, clusters=(PERIODS, IDS), correction="HC1")
    assert found.df == 11
    assert "40 × 12 clusters" in found.summary()
    assert "12 clusters are few" in found.summary()


def test_a_negative_variance_is_refused_or_repaired():
    rows, columns = np.arange(200) % 4, np.arange(200) // 4 % 4
    y = (-1.0) ** (rows + columns) + 0.1 * Y
    data, theta = (X, y), np.linalg.lstsq(X, y)[0]
    with pytest.raises(ValueError, match=r"negative variance for theta\[0\].*repair=True"):
        cov(data, theta, clusters=(rows, columns))
    one_way = [cov(data, theta, clusters=ids) for ids in (rows, columns, 4 * rows + columns)]
    sizes, axes = np.linalg.eigh(one_way[0] + one_way[1] - one_way[2])
    repaired = cov(data, theta, clusters=(rows, columns), repair=True)
    np.testing.assert_allclose(repaired, axes * np.maximum(sizes, 0) @ axes.T, 1e-8, 1e-14)


def test_automatic_lags():
    found = sandwich(linear_H, (X, Y), THETA, lags="auto")
    assert found.lags == 4
    np.testing.assert_allclose(
        found.cov, sm.stats.sandwich_covariance.cov_hac(sm.OLS(Y, X).fit(), use_correction=False)
    )


@pytest.mark.long
def test_frequencies_are_repeated_rows():
    counts = np.random.default_rng(0).multinomial(200, (IDS > 0) / np.sum(IDS > 0))
    rows = np.repeat(np.arange(200), counts)
    weights = np.random.default_rng(1).uniform(0.5, 2, 200)
    scale = np.sqrt(weights[rows])
    theta = np.linalg.lstsq(X[rows] * scale[:, None], Y[rows] * scale)[0]
    short = Weighted((X, Y), frequency=counts, sampling=weights)
    long = Weighted((X[rows], Y[rows]), frequency=np.ones(200), sampling=1e3 * weights[rows])
    for correction in ("HC0", "HC1", "HC2", "HC3"):
        for ours, theirs in [(None, None), (IDS, IDS[rows])]:
            np.testing.assert_allclose(
                cov(short, theta, correction=correction, clusters=ours),
                cov(long, theta, correction=correction, clusters=theirs),
                1e-8,
            )
    with pytest.raises(ValueError, match="frequency"):
        cov(short, theta, lags=2)


@pytest.mark.long_except("stream")
@pytest.mark.parametrize("kind", ["chunks", "sparse", "stream", "mesh"])
def test_every_source_agrees(kind, monkeypatch):
    expected = [cov(**options) for options in OPTIONS]
    data, mesh = (X, Y), None
    if kind == "chunks":
        monkeypatch.setattr("jaxroot.data.slab.CPU_CHUNK", 2**10)
    elif kind == "sparse":
        data = scipy.sparse.csr_array(X), Y
    elif kind == "stream":
        monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**11)
        data = Stream(lambda: zip(np.split(X, [7, 90]), np.split(Y, [7, 90]), strict=True))
    else:
        mesh = Mesh(jax.devices()[:3], ("rows",))
    for options, answer in zip(OPTIONS, expected, strict=True):
        np.testing.assert_allclose(cov(data, mesh=mesh, **options), answer, 1e-8)


def test_a_stream_must_keep_its_order_and_match_its_ids(monkeypatch):
    monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**11)
    rng = np.random.default_rng(0)
    shuffled = Stream(lambda: ((X[rows], Y[rows]) for rows in [rng.permutation(200)]))
    with pytest.raises(ValueError, match="one order"):
        cov(shuffled, clusters=IDS)
    for ids in (IDS[:150], np.tile(IDS, 2)):
        with pytest.raises(ValueError, match=f"has {len(ids)} ids"):
            cov(Stream(lambda: [(X, Y)]), clusters=ids)


@pytest.mark.long
def test_under_jit(monkeypatch):
    ways = IDS, PERIODS
    expected = cov(clusters=ways, correction="HC1"), cov(lags=3, correction="HC3")
    monkeypatch.setattr("jaxroot.data.slab.CPU_CHUNK", 2**10)

    @jax.jit
    def both(data, ways):
        return cov(data, clusters=ways, correction="HC1"), cov(data, lags=3, correction="HC3")

    np.testing.assert_allclose(both((X, Y), (IDS * 1.0, PERIODS)), expected, 1e-8)
    assert np.isnan(both((X, Y), (np.where(IDS, IDS, np.nan), PERIODS))[0]).all()


@pytest.mark.long
def test_wide_problems_give_chosen_standard_errors():
    rng = np.random.default_rng(0)
    n, d, l2 = 600, 5000, 0.01
    A = scipy.sparse.hstack(
        [rng.normal(size=(n, 2)), scipy.sparse.random(n, d - 2, 0.002, random_state=0)]
    ).tocsr()
    y, ids, model = (
        A[:, [0]].toarray()[:, 0] + rng.normal(size=n),
        np.arange(n) // 6,
        models.least_squares(l2),
    )
    kernel = np.linalg.inv((A @ A.T).toarray() + n * l2 * np.eye(n))
    theta, chosen = A.T @ (kernel @ y), [0, 1, 77]
    picks = np.eye(3) @ scipy.sparse.eye_array(d).tocsr()[chosen]
    bread = (picks - picks @ A.T @ kernel @ A) / (n * l2)  # by Woodbury's identity
    influences = (A @ bread.T) * (y - A @ theta)[:, None] - l2 * bread @ theta

    found = sandwich(model, (A, y), theta, parameters=[0, "x[1]", "x[77]"])
    np.testing.assert_allclose(found.cov, influences.T @ influences, 1e-6)
    sums = influences.reshape(-1, 6, 3).sum(axis=1)
    found = sandwich(model, (A, y), theta, contrasts=picks, clusters=ids)
    np.testing.assert_allclose(found.cov, sums.T @ sums, 1e-6)
    with pytest.raises(ValueError, match=r"0\.20 GB.*parameters="):
        sandwich(model, (A, y), theta)
    with pytest.raises(ValueError, match="not near a root"):
        sandwich(model, (A, y), 0 * theta, parameters=chosen)


def test_influence_values():
    errors = Y - X @ THETA
    found = jaxroot.influence(linear_H, (X, Y), THETA)
    np.testing.assert_allclose(found, 200 * (np.linalg.pinv(X) * errors).T, 1e-8)
    without_first = np.linalg.lstsq(X[1:], Y[1:])[0]
    found = jaxroot.influence(linear_H, (X, Y), THETA, correction="HC3")
    np.testing.assert_allclose(THETA - found[0] / 200, without_first, 1e-10)


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("clusters", [None, np.arange(200) // 2])
def test_the_bootstrap_agrees_with_the_sandwich(refit, clusters):
    found = jaxroot.bootstrap(linear_H, (X, Y), THETA, refit=refit, clusters=clusters, draws=2000)
    expected = sandwich(linear_H, (X, Y), THETA, clusters=clusters)
    assert found.failed == 0
    assert found.replicates.shape == (2000, 4)
    np.testing.assert_allclose(found.stderr, expected.stderr, 0.08)
    np.testing.assert_allclose(found.percentile_interval(), expected.interval(), atol=0.04)
    assert found.delta(jnp.sum).stderr == pytest.approx(np.sum(found.replicates, 1).std(ddof=1))


@pytest.mark.long
def test_the_bootstrap_counts_failed_refits():
    rare = np.column_stack([X[:, :3], np.arange(200) < 2])
    with pytest.warns(UserWarning, match="refits found no root"):
        found = jaxroot.bootstrap(linear_H, (rare, Y), np.linalg.lstsq(rare, Y)[0], key=3)
    assert found.failed == np.isnan(found.replicates[:, 0]).sum()
    assert found.failed == pytest.approx(1000 * 0.99**200, abs=35)  # both rows are missed
    assert f"{found.failed} of 1,000" in found.summary()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_screening_by_blas_finds_the_rows_that_a_kernel_does(is_sparse, monkeypatch):
    """Here θ also reaches H outside its linear predictor, through a scale and a penalty."""

    def H(row, theta):
        return jnp.exp(theta[0]) * row[0] * (row[1] - row[0] @ theta) - theta / 100

    rng = np.random.default_rng(0)
    X, y = np.column_stack([np.ones(3000), rng.lognormal(size=(3000, 2))]), rng.normal(size=3000)
    data = scipy.sparse.csr_array(X) if is_sparse else X, y
    given = H, data, jaxroot.solve(H, (X, y), np.zeros(3))
    monkeypatch.setattr("jaxroot.inference.leverage._SLIGHT", 0)
    found = sandwich(*given, correction="auto")
    monkeypatch.setattr("jaxroot.inference.influence.row_products", lambda *_: None)
    expected = sandwich(*given, correction="auto")
    assert found.correction == "HC2"
    np.testing.assert_allclose([found.stderr, found.df], [expected.stderr, expected.df], 1e-9)
