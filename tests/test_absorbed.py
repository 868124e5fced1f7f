"""Absorbed effects against regressions with a dummy for every level."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxroot
from jaxroot import Absorbed, Weighted, models

N = 360
rng = np.random.default_rng(0)
FIRM, YEAR = rng.permutation(np.arange(N) % 24), rng.integers(5, size=N)
EFFECT = rng.normal(size=24)[FIRM] / 2 + rng.normal(size=5)[YEAR] / 3
X = rng.normal(size=(N, 2)) + EFFECT[:, None]
ETA = X @ [0.3, -0.2] + EFFECT
Y, COUNTS = ETA + rng.normal(size=N), 1.0 * rng.poisson(np.exp(1 + ETA))
EVENTS, AMOUNTS = 1.0 * (rng.logistic(size=N) < ETA), rng.gamma(9, (2 + np.exp(ETA / 2)) / 9)
OFFSET, WEIGHTS = rng.normal(size=N) / 9, rng.uniform(0.5, 2, N)
OLS, POISSON = models.least_squares(), models.poisson()
FAMILIES, LINKS = sm.families, sm.families.links


def with_dummies(X, *effects):
    """Only as many as the design has room for."""
    D = np.hstack([np.unique(ids) == ids[:, None] for ids in effects]).astype(float)
    order = scipy.linalg.qr(D, mode="r", pivoting=True)[1]
    return np.hstack([X, D[:, order[: np.linalg.matrix_rank(D)]]])


def fitted(model, data, **options):
    return jaxroot.sandwich(model, data, jaxroot.solve(model, data), **options)


def assert_same(found, theta, cov, rtol=1e-7):
    size = len(found.theta)
    assert_allclose(found.theta, theta[:size], rtol)
    assert_allclose(found.cov, cov[:size, :size], rtol)


@pytest.mark.parametrize(("case", "model"), [("ols", OLS), ("poisson", POISSON)])
def test_trade_matches_fixest(shared, case, model):
    frame = pd.read_csv(shared / "formula/trade/data.csv")
    expected = json.loads((shared / "formula/trade/expected.json").read_text())["fits"]
    expected = expected[f"absorbed_{case}"]
    rows = frame[["log_dist"]], frame[expected["formula"].split()[0]]
    data = Absorbed(rows, frame[["Origin", "Destination", "Product", "Year"]])
    for correction, key in [("HC0", "stderr"), ("HC1", "stderr_HC1")]:
        found = fitted(model, data, clusters=frame["Origin"], correction=correction)
        assert_same(found, expected["estimates"], np.square([expected[key]]))
    assert list(found.names) == ["log_dist"]


@pytest.mark.parametrize("effects", [(FIRM,), (YEAR, FIRM), (FIRM, YEAR, np.arange(N) % 7)])
@pytest.mark.parametrize(("correction", "kind"), [("HC1", "HC1"), ("model", "nonrobust")])
def test_least_squares_matches_dummies(effects, correction, kind):
    data = Absorbed(Weighted((X, Y, OFFSET), sampling=WEIGHTS), effects)
    expected = sm.WLS(Y - OFFSET, with_dummies(X, *effects), WEIGHTS).fit(cov_type=kind)
    found = fitted(OLS, data, correction=correction)
    assert_same(found, expected.params, expected.cov_params())
    assert found.df == expected.df_resid
    assert_allclose(data.linear_predictor(OLS, found), expected.fittedvalues + OFFSET, atol=1e-8)
    predicted = OLS.predict(found, X, data.effects(OLS, found).at(effects))
    assert_allclose(predicted, expected.fittedvalues, atol=1e-8)


@pytest.mark.parametrize(
    ("model", "y", "family"),
    [
        (POISSON, COUNTS * (FIRM > 1), FAMILIES.Poisson()),
        (models.logistic(), np.maximum(EVENTS, FIRM < 2), FAMILIES.Binomial()),
        (models.glm("binomial", "probit"), EVENTS * (FIRM > 1), FAMILIES.Binomial(LINKS.Probit())),
        (models.glm("tweedie", power=1.5), COUNTS * (FIRM > 1), FAMILIES.Tweedie(var_power=1.5)),
        (models.glm("inverse_gaussian", "log"), AMOUNTS, FAMILIES.InverseGaussian(LINKS.Log())),
    ],
)
def test_glms_match_dummies(model, y, family):
    data = Absorbed(Weighted((X, y, OFFSET), sampling=WEIGHTS), (FIRM, YEAR))
    kept = (FIRM > 1) | (y is AMOUNTS)
    assert list(data.dropped(model)) == list(np.flatnonzero(~kept))
    design = with_dummies(X[kept], FIRM[kept], YEAR[kept])
    peer = sm.GLM(y[kept], design, family, offset=OFFSET[kept], var_weights=WEIGHTS[kept])
    expected = peer.fit(tol=1e-12, tol_criterion="params")
    influences = peer.score_obs(expected.params, 1) @ np.linalg.inv(
        peer.hessian(expected.params, 1)
    )
    sums = pd.DataFrame(influences).groupby(YEAR[kept]).sum().to_numpy()
    n, firms = kept.sum(), len(set(FIRM[kept]))
    cov = sums.T @ sums * (n - 1) / (n - firms)
    assert_same(fitted(model, data, clusters=YEAR), expected.params, cov, 1e-6)
    found = fitted(model, data, correction="model")
    assert_same(found, expected.params, expected.cov_params(), 1e-6)
    assert found.n == kept.sum()
    assert kept.all() or "Dropped 30 rows whose outcome" in found.summary()
    assert ("bias" in found.summary()) == (model is not POISSON)
    effects = data.effects(model, found).at((FIRM[kept], YEAR[kept]))
    assert_allclose(effects, design[:, 2:] @ expected.params[2:], atol=1e-6)


def test_instruments_match_dummies_and_may_be_absorbed():
    Z = np.column_stack([X + np.random.default_rng(1).normal(size=(N, 2)), OFFSET, FIRM**2])
    model, design, instruments = (
        models.two_stage_least_squares(),
        *(with_dummies(x, FIRM, YEAR) for x in (X, Z[:, :3])),
    )
    lever = np.linalg.pinv(instruments @ np.linalg.lstsq(instruments, design)[0])
    influences = lever * (Y - design @ lever @ Y)
    found = fitted(model, Absorbed((X, Y, Z), (FIRM, YEAR)))
    assert_same(found, lever @ Y, influences @ influences.T * N / (N - 28))
    with pytest.raises(ValueError, match=r"absorb z\[1\], which leaves fewer instruments"):
        jaxroot.solve(model, Absorbed((X, Y, Z[:, 2:]), FIRM))


def test_a_hand_written_equation_of_either_sign_follows_what_it_closes_over():
    y, scale = COUNTS * (FIRM > 1), [1.0]

    def H(row, theta):
        return row[0] * (jnp.exp(scale[0] * (row[0] @ theta + row[2])) - row[1])

    data = Absorbed((X, y, 0 * OFFSET), (FIRM, YEAR))
    expected = fitted(POISSON, data)
    assert_same(fitted(H, data), expected.theta, expected.cov)
    assert len(data.dropped(H)) == 30
    scale[0] = 2.0
    assert_allclose(jaxroot.solve(H, data).theta, expected.theta / 2)


def test_a_robust_loss_and_a_penalty_match_dummies():
    design = with_dummies(X, FIRM, YEAR)
    H = jaxroot.from_loss(lambda row, theta: jnp.sqrt(1 + (row[1] - row[0] @ theta) ** 2))
    root = scipy.optimize.root(
        lambda t: design.T @ ((e := Y - design @ t) / np.sqrt(1 + e**2)), 0 * design[0], tol=1e-12
    )
    assert_allclose(jaxroot.solve(H, Absorbed((X, Y), (FIRM, YEAR))).theta, root.x[:2], 1e-7)
    data, model = Absorbed((X, COUNTS), (FIRM, YEAR)), models.poisson(l2=0.5)
    fit = jaxroot.solve(model, data)
    scores = design.T @ (COUNTS - np.exp(data.linear_predictor(model, fit))) / N
    assert_allclose(scores, np.pad(0.5 * fit.theta, (0, 28)), atol=1e-9)


@pytest.mark.parametrize("penalty", [{"l2": 0.5}, {"l1": 0.1}])
def test_a_penalty_counts_the_rows_that_are_dropped(penalty):
    firm = np.where(np.arange(N) < 150, 100 + np.arange(N), FIRM)
    design = with_dummies(X, firm)
    beta = jaxroot.solve(models.least_squares(**penalty), Absorbed((X, Y), firm)).theta
    errors = Y - X @ beta
    errors -= design[:, 2:] @ np.linalg.lstsq(design[:, 2:], errors)[0]
    slope = penalty.get("l2", 0) * beta + penalty.get("l1", 0) * np.sign(beta)
    assert beta[0] != 0
    assert_allclose((errors @ X / N)[beta != 0], slope[beta != 0], 1e-7)


@pytest.mark.parametrize(
    ("effects", "clusters", "count"),
    [
        ((FIRM, YEAR), FIRM // 2, 1 + 4),
        ((FIRM,), FIRM, 1),
        ((FIRM, YEAR), np.arange(N) % 9, 1 + 23 + 4),
        ((FIRM, FIRM // 4), np.arange(N) % 9, 1 + 23),  # a redundant effect does not count
        ((FIRM, YEAR), (FIRM, YEAR), 1),
    ],
)
def test_degrees_of_freedom_follow_the_stated_rule(effects, clusters, count):
    data = Absorbed((X, Y), effects)
    found = fitted(OLS, data, clusters=clusters, correction="HC1")
    D = with_dummies(X, *effects)[:, 2:]
    within = [x - D @ np.linalg.lstsq(D, x)[0] for x in (X, Y)]
    plain = fitted(OLS, tuple(within), clusters=clusters)
    fewest = min(len(set(way)) for way in np.atleast_2d(clusters))
    assert_allclose(found.cov, plain.cov * fewest / (fewest - 1) * (N - 1) / (N - 2 - count))
    assert_allclose(found.theta, np.linalg.lstsq(with_dummies(X, *effects), Y)[0][:2])


def test_cr3_with_nested_effects_is_the_jackknife():
    found = fitted(OLS, Absorbed((X, Y), FIRM), clusters=FIRM // 2, correction="CR3")
    rests = [cluster != FIRM // 2 for cluster in range(12)]
    moves = [np.linalg.lstsq(with_dummies(X[k], FIRM[k]), Y[k])[0][:2] - found.theta for k in rests]
    assert_allclose(found.cov, np.transpose(moves) @ np.array(moves))


def test_singletons_go_in_turn():
    # Row 0 is alone in its firm, which leaves row 1 alone in its year.
    firm, year = np.r_[99, FIRM[1:]], np.r_[9, 9, YEAR[2:]]
    data = Absorbed((X, Y), (firm, year))
    found = fitted(OLS, data, correction="HC1")
    expected = sm.OLS(Y[2:], with_dummies(X[2:], firm[2:], year[2:])).fit(cov_type="HC1")
    assert_same(found, expected.params, expected.cov_params())
    assert list(data.dropped(OLS)) == [0, 1]
    assert "Dropped 2 rows alone in a level." in found.remarks


def test_rows_that_only_a_combination_of_effects_separates_are_dropped():
    # Two markets, joined only by rows with no trade.
    year = YEAR + 5 * (FIRM < 12)
    bridge = np.flatnonzero(FIRM < 12)[:3]
    year[bridge], y = 0, COUNTS.copy()
    y[bridge] = 0
    data, kept = Absorbed((X, y), (FIRM, year)), np.delete(np.arange(N), bridge)
    design = with_dummies(X[kept], FIRM[kept], year[kept])
    expected = sm.GLM(y[kept], design, FAMILIES.Poisson()).fit(cov_type="HC0", tol=1e-12)
    cov = expected.cov_params() * len(kept) / (len(kept) - design[0, 2:].size)
    assert_same(found := fitted(POISSON, data), expected.params, cov, 1e-6)
    assert list(data.dropped(POISSON)) == list(bridge)
    with pytest.raises(ValueError, match="in row 1, since no chain"):
        data.effects(POISSON, found).at(([0, 0], [5, 0]))
    with pytest.raises(ValueError, match="is 77 in row 0, a level that the fit lacked"):
        data.effects(POISSON, found).at(([77], [5]))


def test_a_long_chain_of_levels():
    worker, noise = np.arange(1800) // 6, np.random.default_rng(2).normal(size=(3, 1800))
    firm, x = (np.arange(1800) + 3) // 6, noise[:2].T + worker[:, None]
    y = x[:, 0] + np.sin(firm / 30) * 99 + noise[2]
    expected = sm.OLS(y, with_dummies(x, worker, firm)).fit(cov_type="HC1")
    found = fitted(OLS, Absorbed((x, y), (worker, firm)), correction="HC1")
    assert_same(found, expected.params, expected.cov_params())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("model", "y"), [(OLS, Y), (POISSON, COUNTS)])
def test_units_order_labels_and_repeats_do_not_matter(model, y, seed):
    rng = np.random.default_rng(seed)
    firm, count = np.r_[30, 31, FIRM[2:]], np.r_[1, 2, rng.integers(3, size=N - 2)]
    rows, units = rng.permutation(np.repeat(np.arange(N), count)), 10 ** rng.uniform(-6, 6, 2)
    moved = (X + 1e5)[rows] * units, y[rows], OFFSET[rows] + 700 * firm[rows]
    data = Absorbed(moved, {"year": YEAR[rows] * 2**40, "firm": firm[rows].astype(str)})
    found = fitted(model, data, correction="HC1")
    spoiled = np.where(count[:, None], X, np.nan), y, OFFSET
    data = Absorbed(Weighted(spoiled, frequency=count), (np.where(count, firm, np.nan), YEAR))
    expected = fitted(model, data, correction="HC1")
    assert_same(found, expected.theta / units, expected.cov / np.outer(units, units), 1e-6)
    assert found.df == expected.df


def test_float32(float32):
    x = (X + 2000).astype(np.float32)
    found = fitted(POISSON, Absorbed((x, COUNTS.astype(np.float32)), (FIRM, YEAR)))
    design = with_dummies(x - 2000, FIRM, YEAR)
    expected = sm.GLM(COUNTS, design, FAMILIES.Poisson()).fit(cov_type="HC0")
    assert found.theta.dtype == np.float32
    assert_same(found, expected.params, expected.cov_params() * N / (N - 28), 1e-4)
    age = (YEAR / 3 + FIRM / 7).astype(np.float32)
    with pytest.raises(ValueError, match="constant within every group"):
        jaxroot.solve(OLS, Absorbed((age, x[:, 0]), (FIRM, YEAR)))


def test_the_data_is_copied():
    x = X.copy()
    data = Absorbed((x, Y), FIRM)
    x *= 2
    assert_allclose(
        jaxroot.solve(OLS, data).theta, sm.OLS(Y, with_dummies(X, FIRM)).fit().params[:2]
    )


def test_a_separating_regressor_is_named():
    x = pd.DataFrame({"price": X[:, 0], "ban": 1.0 * ((COUNTS == 0) & (YEAR == 0))})
    failed = jaxroot.solve(POISSON, Absorbed((x, COUNTS), FIRM), throw=False)
    assert failed.status == jaxroot.Status.SEPARATION
    assert "runs to infinity in ban." in failed.message and failed.passes < 50
    with pytest.raises(jaxroot.SolveError, match="no finite root"):
        jaxroot.solve(models.logistic(), Absorbed((X, ETA > 0), (FIRM, YEAR)))


def solved(model, rows=(X, Y), effects=(FIRM, YEAR), **options):
    return jaxroot.solve(model, Absorbed(rows, effects), **options)


def beside(**columns):
    return pd.DataFrame({"price": X[:, 0], **columns}), Y


DATA = Absorbed((X, COUNTS), {"firm": FIRM, "year": YEAR})
REFUSED = {
    "for size, which is constant within every group of firm": lambda: solved(
        OLS, beside(size=FIRM / 7), {"firm": FIRM}
    ),
    "for age, which is a sum of terms": lambda: solved(OLS, beside(age=YEAR - FIRM / 7)),
    "a combination of price, cost": lambda: solved(OLS, beside(cost=np.sin(YEAR) - X[:, 0])),
    "include an intercept": lambda: solved(models.poisson(intercept=True)),
    "not in Quantile": lambda: solved(models.quantile(0.5)),
    "another form in row": lambda: solved(lambda r, t: r[0] * (r[1] - r[0] @ t) - t),
    "one number for each column": lambda: solved(lambda r, t: r[1] - r[0] @ t),
    "nan in row 5, column 'cost'": lambda: solved(OLS, beside(cost=np.insert(Y[1:], 5, np.nan))),
    "holds nan in row 1": lambda: solved(OLS, effects=["a", None] * (N // 2)),
    "359 ids, but the data has 360 rows": lambda: solved(OLS, effects=FIRM[1:]),
    "an id for each row": lambda: solved(OLS, effects="firm"),
    "No rows are left": lambda: solved(OLS, effects=np.arange(N)),
    "none shows the noise": lambda: solved(OLS, (X[:4], Y[:4]), [0, 0, 1, 1]),
    "different indexes": lambda: solved(OLS, beside(), pd.Series(FIRM)[::-1]),
    "cannot take this Stream": lambda: Absorbed(jaxroot.Stream(lambda: [(X, Y)]), FIRM),
    "they cannot be traced": lambda: jax.jit(lambda ids: Absorbed((X, Y), ids))(FIRM),
    "need a full-batch method": lambda: jaxroot.solve(POISSON, DATA, method=jaxroot.SGD()),
    "function as `clusters`": lambda: fitted(OLS, DATA, clusters=lambda row: row[1]),
    "`gmm` cannot absorb": lambda: jaxroot.gmm(OLS, DATA),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


def test_an_exposure_that_was_not_logged_is_named():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60, 2)), rng.poisson(3, 60), rng.uniform(5e3, 9e4, 60)
    with pytest.raises(jaxroot.SolveError, match="log of an exposure"):
        jaxroot.solve(models.poisson(), jaxroot.Absorbed(rows, np.arange(60) % 6))
