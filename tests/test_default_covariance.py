"""correction="auto", against hat matrices that are written out in full."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from scipy.special import expit

import jaxroot
from jaxroot import Absorbed, Stream, Weighted, estimate, models, sandwich, solve

LS = models.least_squares()


def textbook(X, errors, ids=None, contrasts=None):
    """Bell and McCaffrey's standard errors and degrees of freedom. X may be of any rank."""
    ids = np.arange(len(X)) if ids is None else np.asarray(ids)
    solver = np.linalg.pinv(X, 1e-11)
    maker = np.eye(len(X)) - X @ solver
    solver, lines = solver if contrasts is None else contrasts @ solver, []
    for rows in np.unique(ids)[:, None] == ids:
        sizes, axes = np.linalg.eigh(maker[rows][:, rows])
        scale = np.where(sizes > 1e-9, np.abs(sizes) + 1e-300, np.inf) ** -0.5
        lines.append(solver[:, rows] @ (axes * scale @ axes.T) @ maker[rows])
    lines = np.stack(lines, axis=1)
    gram = lines @ lines.mT
    df = np.trace(gram, axis1=1, axis2=2) ** 2 / np.sum(gram**2, axis=(1, 2))
    return np.linalg.norm(lines @ np.asarray(errors), axis=1), df


def skewed(n=60, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.lognormal(size=n), np.arange(n) < 4])
    return X, X[:, 1] + rng.normal(size=n)


def panel(seed=0, states=12, years=6):
    """Unbalanced, with three states that are treated from the middle on."""
    rng = np.random.default_rng(seed)
    state, year = np.divmod(np.arange(states * years), years)
    table = pd.DataFrame({"state": state, "year": year, "x": rng.normal(size=len(year))})
    table = table[rng.random(len(table)) < 0.9].reset_index(drop=True)
    table["d"] = 1.0 * ((table.state < 3) & (table.year >= years // 2))
    table["y"] = table.x + rng.normal(size=states)[table.state] + rng.normal(size=len(table))
    return table.assign(visits=1 + rng.poisson(np.exp(1 + table.x / 2)))


def with_dummies(table, *effects):
    dummies = [pd.get_dummies(table[name]) for name in effects]
    return np.column_stack([table.d, table.x, *dummies]).astype(float)


def agree(fit, expected, rtol=1e-7):
    count = len(fit.names)
    np.testing.assert_allclose([fit.stderr, fit.df], np.array(expected)[:, :count], rtol)


@pytest.mark.parametrize("ids", [None, np.arange(60) % 7, np.arange(60) // 2])
def test_least_squares(ids):
    X, y = skewed()
    fit = estimate(LS, (X, y), clusters=ids)
    stderr, df = textbook(X, y, ids)
    agree(fit, (stderr, df))
    np.testing.assert_allclose(fit.interval()[1], fit.theta + scipy.stats.t.isf(0.025, df) * stderr)
    assert f"{'HC2' if ids is None else 'CR2'} covariance, t with Satterthwaite" in fit.summary()
    assert fit.wald([2]).pvalue == pytest.approx(fit.pvalue[2])


def test_a_factor_for_clusters_is_not_added_to_the_default():
    (X, y), ids = skewed(), np.arange(60) % 7
    expected = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": ids}).cov_params()
    fit = estimate(LS, (X, y), clusters=ids, cluster_adjust=True)
    np.testing.assert_allclose(fit.cov, expected * 57 / 59)
    with pytest.raises(ValueError, match="chooses its own factor"):
        estimate(LS, (X, y), clusters=ids, cluster_adjust=True, correction="auto")


def test_a_glm_is_its_weighted_regression():
    X, y = skewed()
    fit = estimate(models.poisson(), (X, counts := np.round(np.abs(y))))
    mean = np.exp(X @ fit.theta)
    agree(fit, textbook(X * mean[:, None] ** 0.5, (counts - mean) / mean**0.5), 1e-6)


def test_frequencies_are_repeated_rows():
    (X, y), counts = skewed(), np.arange(60) % 3 + 1
    rows = np.repeat(np.arange(60), counts)
    agree(estimate(LS, (X, y), frequency=counts), textbook(X[rows], y[rows]))


def test_a_mean_has_students_interval():
    x = skewed(9)[1]
    fit = estimate(lambda x, mean: x - mean, x, 0.0)
    np.testing.assert_allclose(fit.interval(), scipy.stats.ttest_1samp(x, 0).confidence_interval())


@pytest.mark.parametrize("ids", [None, np.arange(60) % 7])
def test_streams_and_jit_agree(ids):
    X, y = skewed()
    theta = np.linalg.lstsq(X, y)[0]

    def errors(data):
        return sandwich(LS, data, theta, correction="auto", clusters=ids)

    halves = Stream(lambda: zip(np.split(X, 2), np.split(y, 2), strict=True))
    agree(errors(halves), textbook(X, y, ids))
    agree(jax.jit(errors)((X, y)), textbook(X, y, ids))


def test_no_batched_lapack_call_is_compiled():
    """Several of those in one program can deadlock on two cores."""
    X, y = np.split(np.random.default_rng(0).normal(size=(60, 18)), [17], axis=1)

    def errors(y):
        return sandwich(LS, (X, y), np.zeros(17), correction="auto", clusters=np.arange(60) % 7).cov

    calls = [line for line in jax.jit(errors).lower(y).as_text().splitlines() if "lapack" in line]
    assert calls and all('num_batch_dims = "0"' in line for line in calls if "num_batch" in line)


@pytest.mark.parametrize("clusters", [None, 400])
def test_screening_finds_the_few_units_that_matter(clusters, monkeypatch):
    rng = np.random.default_rng(0)
    ids = clusters and np.arange(4000) % clusters
    treated = np.arange(4000) % (clusters or 4000) < 5
    X, y = np.column_stack([np.ones(4000), rng.normal(size=4000), treated]), rng.normal(size=4000)
    exact = estimate(LS, (X, y), clusters=ids)
    monkeypatch.setattr("jaxroot.inference.leverage._SLIGHT", 0)
    screened = estimate(LS, (X, y), clusters=ids)
    assert screened.df[2] == pytest.approx(4, 0.03)
    widths = (np.diff(fit.interval(), axis=0) for fit in (screened, exact))
    np.testing.assert_allclose(*widths, 0.005)


def test_negligible_leverage_is_hc1(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=(20_000, 3)), rng.normal(size=20_000)
    exact = estimate(LS, (X, y))
    monkeypatch.setattr("jaxroot.inference.leverage._SLIGHT", 0)
    fit = estimate(LS, (X, y))
    assert (exact.correction, fit.correction, fit.df) == ("HC2", "HC1", 19_997)
    np.testing.assert_allclose(fit.stderr, sm.OLS(y, X).fit(cov_type="HC1").bse)
    np.testing.assert_allclose(*(np.diff(one.interval(), axis=0) for one in (fit, exact)), 2e-4)
    # A result keeps nothing for each row.
    assert len(pickle.dumps(sandwich(LS, (X, y), fit.theta, correction="auto"))) < 5000


def test_a_contrast_is_not_held_to_a_rare_base_level():
    level = np.minimum(np.arange(123) // 3, 1) + (np.arange(123) > 62)
    X, y = np.column_stack([level >= 0, level == 1, level == 2]) * 1.0, skewed(123)[1]
    contrast = np.array([[0, 1, -1.0]])
    fit = estimate(LS, (X, y))
    (stderr,), (df,) = textbook(X, y, contrasts=contrast)
    gap = fit.delta(lambda theta: contrast @ theta)
    assert fit.df.max() < 3 and gap.stderr == pytest.approx(stderr)
    assert df / 2.1 < gap.df <= df


@pytest.mark.parametrize(
    ("effects", "clusters"),
    [
        (["state"], None),
        (["state", "year"], None),
        (["state"], "state"),
        (["year"], "state"),
        (["state", "year"], "state"),
    ],
)
def test_absorbed_effects_are_dummies(effects, clusters):
    table = panel()
    X, ids, formula = with_dummies(table, *effects), table.get(clusters), " + ".join(effects)
    fit = estimate(LS, table, formula=f"y ~ d + x | {formula}", clusters=clusters)
    agree(fit, textbook(X, table.y, ids, np.eye(2, X.shape[1])), 1e-6)

    fit = estimate(
        models.poisson(), table, formula=f"visits ~ d + x | {formula}", clusters=clusters
    )
    root = np.sqrt(mean := fit.predict())
    expected = textbook(X * root[:, None], (table.visits - mean) / root, ids, np.eye(2, X.shape[1]))
    agree(fit, expected, 1e-5)


@pytest.mark.parametrize("clusters", [None, "state"])
def test_many_dummies_are_absorbed_effects(clusters):
    table = panel(states=260, years=4).groupby("state").filter(lambda rows: len(rows) > 1)
    fits = (
        estimate(LS, table, formula=f"y ~ x {f}", clusters=clusters)
        for f in ("+ C(state)", "| state")
    )
    np.testing.assert_allclose(*(fit["x"].stderr for fit in fits), 1e-7)


def test_effects_too_many_for_columns(monkeypatch):
    table = panel(states=30)
    X, given = with_dummies(table, "state", "year"), {"formula": "y ~ d + x | state + year"}
    monkeypatch.setattr("jaxroot.absorbed.counting._COLUMNS", 0)
    for clusters, rtol in (None, 1e-7), ("state", 0.01):
        fit = estimate(LS, table, clusters=clusters, **given)
        stderr, df = textbook(X, table.y, table.get(clusters), np.eye(2, X.shape[1]))
        np.testing.assert_allclose(fit.stderr, stderr, rtol)
        np.testing.assert_allclose(*(scipy.stats.t.isf(0.025, x) for x in (fit.df, df)), 0.03)
    expected = estimate(LS, table, **given).stderr
    monkeypatch.setattr("jaxroot.absorbed.counting._HELD", 0)
    monkeypatch.setattr("jaxroot.inference.leverage._SLIGHT", 0)
    np.testing.assert_allclose(estimate(LS, table, **given).stderr, expected, 0.01)


def test_absorbed_effects_under_jit():
    table = panel()
    X, ids = with_dummies(table, "state", "year"), table.state.to_numpy()

    def errors(X, y, theta):
        data = Absorbed((X, y), table[["state", "year"]])
        return sandwich(LS, data, theta, correction="auto", clusters=ids)

    fit = jax.jit(errors)(X[:, :2], table.y.to_numpy(), np.linalg.lstsq(X, table.y)[0][:2])
    agree(fit, textbook(X, table.y, ids, np.eye(2, X.shape[1])), 1e-6)


def test_two_rows_a_level_are_a_regression_of_differences():
    x, y = np.random.default_rng(0).normal(size=(2, 2000, 2))
    data = Absorbed((x.reshape(-1, 1), y.ravel()), np.arange(4000) // 2)
    expected = sm.OLS(np.diff(y), np.diff(x)).fit(cov_type="HC0").bse
    given = LS, data, solve(LS, data)
    np.testing.assert_allclose(sandwich(*given).stderr, expected)
    np.testing.assert_allclose(estimate(LS, data).stderr, expected, 0.002)
    np.testing.assert_allclose(jaxroot.bootstrap(*given, refit=False).stderr, expected, 0.06)


@pytest.mark.parametrize("correction", ["auto", "HC0", "HC1"])
@pytest.mark.parametrize("columns", [320, 0])
def test_one_treated_state_has_no_variance(correction, columns, monkeypatch):
    monkeypatch.setattr("jaxroot.absorbed.counting._COLUMNS", columns)
    table = panel(states=20).assign(d=lambda table: table.d * (table.state == 1))
    fit = estimate(
        LS, table, formula="y ~ d + x | state + year", clusters="state", correction=correction
    )
    assert np.isnan(fit.stderr).tolist() == [True, False]
    assert "Cluster 1 has leverage" in fit.summary()


@pytest.mark.parametrize("effects", ["worker + job", "worker + year", "job + year + age"])
def test_effects_count_by_their_rank(effects):
    rows, rng = np.arange(240), np.random.default_rng(0)
    table = pd.DataFrame({"worker": rows // 8, "job": rows // 4, "x": rng.normal(size=240)})
    # Half of the workers share no year with the others, and age is year less year of birth.
    table["year"] = rows % 4 + 10 * (rows >= 120)
    table = table.assign(age=table.year - table.job % 3, y=rng.normal(size=240), d=rows**2 % 7)
    X = with_dummies(table, *effects.split(" + "))
    axes, sizes, _ = np.linalg.svd(X[:, 2:], full_matrices=False)
    expected = sm.OLS(table.y, np.hstack([X[:, :2], axes[:, sizes > 1e-8]])).fit(cov_type="HC1")
    fit = estimate(LS, table, formula=f"y ~ d + x | {effects}", correction="HC1")
    assert fit.df == expected.df_resid
    assert fit.aic == pytest.approx(expected.aic + 2)  # which counts the dispersion too
    np.testing.assert_allclose(fit.stderr, expected.bse[:2], 1e-7)


def test_groups_are_clusters():
    table = panel(states=5)
    model = models.gee("gaussian", correlation="independence")
    fit = estimate(model, table, formula="y ~ x", groups="state")
    agree(fit, textbook(np.column_stack([table.x**0, table.x]), table.y, table.state), 1e-6)
    assert "Only a few independent observations bear on" in fit.summary()


def test_sampling_weights_of_any_scale():
    (X, y), weights = skewed(), np.random.default_rng(0).lognormal(size=60)
    fit, scaled = (estimate(LS, Weighted((X, y), sampling=w)) for w in (weights, 1e6 * weights))
    np.testing.assert_allclose(fit.stderr, sm.WLS(y, X, weights).fit(cov_type="HC2").bse)
    np.testing.assert_allclose(fit.df, scaled.df)


@pytest.mark.parametrize("given", ["cbind", "trials", "weights", "stream"])
@pytest.mark.parametrize("won", [[12, 13, 6, 9, 4, 9], [12, 13, 6, 9, 0, 30]])
def test_each_trial_is_an_observation_unless_the_rows_vary_more(given, won):
    table = pd.DataFrame({"a": [0, 1] * 3, "b": [0, 0, 1, 1, 2, 2], "won": won})
    table = table.assign(n=30, lost=30 - table.won, share=table.won / 30)
    options = {
        "trials": {"formula": "won ~ a + b", "trials": "n"},
        "weights": {"formula": "share ~ a + b", "weights": "n"},
    }.get(given, {"formula": "cbind(won, lost) ~ a + b"})
    data = Stream(lambda: [table[:4], table[4:]]) if given == "stream" else table
    fit = estimate(models.glm("binomial"), data, **options)
    X, y = np.column_stack([table.n / 30, table.a, table.b]), table.share.to_numpy()
    pearson = sm.GLM(table[["won", "lost"]], X, sm.families.Binomial()).fit().pearson_chi2
    if is_by_trial := 30 not in won:
        X, y = X.repeat(30, axis=0), np.ravel(np.arange(30) < table.won.to_numpy()[:, None])
    mean = expit(X @ fit.theta)
    spread = np.sqrt(mean * (1 - mean))
    agree(fit, textbook(X * spread[:, None], (y - mean) / spread), 1e-6)
    assert fit.n == 6 and f"Each {'trial' if is_by_trial else 'row'} is one" in fit.remarks[-1]
    assert f"{pearson:.1f} on 3 df" in fit.remarks[-1]


@pytest.mark.parametrize("noise", [0, 1])
def test_absorbed_effects_count_in_the_test_of_overdispersion(noise):
    rng, site = np.random.default_rng(2), np.arange(24) // 4
    x = rng.normal(size=24)
    won = rng.binomial(50, expit(x / 2 + site / 5 + noise * rng.normal(size=24)))
    table = pd.DataFrame({"x": x, "site": site, "won": won, "n": 50})
    within, dummies = (
        estimate(models.logistic(), table, formula=text, trials="n")
        for text in ("won ~ x | site", "won ~ x + C(site)")
    )
    assert within.remarks[-1] == dummies.remarks[-1] and "on 17 df" in within.remarks[-1]
    assert ("Each row" in within.remarks[-1]) == noise
    np.testing.assert_allclose(within.stderr[0], dummies.stderr[1], 1e-5)


@pytest.mark.parametrize("clusters", [None, "state"])
def test_a_saved_fit_keeps_its_degrees_of_freedom(clusters, tmp_path):
    fit = estimate(LS, table := panel(), formula="y ~ d * x", clusters=clusters)
    fit.save(tmp_path / "fit.npz")
    loaded = jaxroot.load(tmp_path / "fit.npz")
    assert loaded.wald("d + x = 1, d:x = 0") == fit.wald("d + x = 1, d:x = 0")
    assert loaded.margins(data=table).summary() == fit.margins().summary()
    pd.testing.assert_frame_equal(*(one.predict(table, level=0.9) for one in (loaded, fit)))


def test_a_joint_test_says_which_distribution_it_used():
    X, y = skewed()
    expected = sm.OLS(y, X).fit(cov_type="HC1", use_t=True).f_test(np.eye(3)[1:])
    test = estimate(LS, (X, y), correction="HC1").wald([1, 2])
    assert (test.f_statistic, test.f_df) == pytest.approx((expected.fvalue, expected.df_denom))
    assert repr(test).startswith(f"WaldTest(f_statistic={test.f_statistic}, df=2, f_df=57.0")
    assert repr(estimate(LS, (X, y), correction="HC0").wald([1, 2])).startswith("WaldTest(χ²=")


def test_a_prediction_has_degrees_of_freedom_of_its_own():
    table = pd.DataFrame({"g": ["rare"] * 3 + ["common"] * 57, "y": skewed()[1]})
    found = estimate(LS, table, formula="y ~ g").predict(table.iloc[[0, -1]], level=0.95)
    groups = table.y[:3], table.y[3:]
    expected = [scipy.stats.ttest_1samp(y, 0).confidence_interval() for y in groups]
    np.testing.assert_allclose(found.iloc[1][["lower", "upper"]], expected[1])
    # The rare level's mean is no parameter, so its 2 degrees of freedom are approximated.
    critical = (found.upper - found.estimate) / found.stderr
    assert scipy.stats.t.isf(0.025, 2.25) < critical.iloc[0] < scipy.stats.t.isf(0.025, 2)


@pytest.mark.long
def test_a_quantile_at_the_edge_of_the_data_has_no_variance():
    X, y = skewed()
    with pytest.warns(UserWarning, match="Too few rows"):
        fit = estimate(models.quantile(0.98), (X[:, :1], y))
    assert np.isnan(fit.stderr).all() and "beyond a jump" in fit.summary()


def test_degrees_of_freedom_do_not_depend_on_centring(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": rng.integers(-10, 11, 300), "y": rng.normal(size=300)})
    given = {"formula": "y ~ t + I(t**2) + I(t**3)", "clusters": np.arange(300) % 15}
    centred, years = (estimate(LS, table.assign(t=table.t + at), **given) for at in (0, 2010.0))
    years.save(tmp_path / "fit.npz")
    for fit in years, jaxroot.load(tmp_path / "fit.npz"):
        for tested in None, [1, 2, 3]:
            np.testing.assert_allclose(fit.wald(tested).f_df, centred.wald(tested).f_df, 1e-6)


def test_the_order_of_the_blocks_does_not_choose_the_rows_that_count(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.uniform(1, 1.05, (1500, 1)), rng.normal(size=1500)
    X, theta = np.column_stack([X, np.arange(1500) % 2]), np.zeros(2)
    y = y - X @ np.linalg.lstsq(X, y)[0]
    whole = sandwich(LS, (X, y), theta, correction="auto")
    monkeypatch.setattr("jaxroot.inference.jacobians.HELD", 2**10)
    np.testing.assert_allclose(sandwich(LS, (X, y), theta, correction="auto").df, whole.df, 1e-10)


def test_a_quantile_has_the_degrees_of_freedom_of_its_density():
    y = np.random.default_rng(0).normal(size=400)
    fit = estimate(models.quantile(0.9), (np.ones((400, 1)), y))
    assert fit.df == pytest.approx(2 * np.sqrt(400 * 0.9 * 0.1), 0.02)
