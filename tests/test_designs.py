"""Stacks of formulas, surveys, imputations, learners and predicted values."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import jaxroot
from jaxroot import CrossFitted, Predicted, Survey, estimate, models

OLS = models.least_squares()


def people(n=400, seed=0):
    rng = np.random.default_rng(seed)
    a, b, noise = rng.normal(size=(3, n))
    d = 1.0 * (rng.random(n) < expit(0.8 * a - 0.4 * b))
    table = {"a": a, "b": b, "d": d, "y": 1 + d + 2 * a - b + noise, "w": rng.uniform(1, 3, n)}
    table |= {"g": rng.choice(list("pqr"), n), "s": np.arange(n) % 4, "u": np.arange(n) // 4 % 10}
    return pd.DataFrame(table | {"fold": np.arange(n) // 40 % 2}, index=np.arange(n) * 2 + 100)


def mean(row, theta):
    return row["y"] - theta


def hajek(row, theta):
    return row["d"] / row["e"] * (row["y"] - theta)


def doubly_robust(row, theta):
    return row["m"] + row["d"] / jnp.maximum(row["e"], 0.02) * (row["y"] - row["m"]) - theta


def by_design(table, influences):
    """The textbook's variance of a total, for strata s of units u."""
    totals = pd.DataFrame(influences).groupby([table.s.to_numpy(), table.u.to_numpy()]).sum()
    return sum(len(own) * np.atleast_2d(own.cov()) for _, own in totals.groupby(level=0))


def test_a_stack_of_formulas_is_the_stack_of_their_matrices():
    table = people()
    table.loc[table.d == 0, "y"] = np.nan
    table.loc[[100, 104], "a"] = np.nan

    def mills(row, theta):
        index = row["select.X"] @ theta["select"]
        return jnp.exp(norm.logpdf(index) - norm.logcdf(index))

    probit = models.glm("binomial", "probit", intercept=True)
    H = jaxroot.stack(
        select=probit.on("d ~ a + b"),
        wage=OLS.on("y ~ a + mills + mills:b", mills=mills),
        level=lambda row, theta: row["y"] + 0 * row["a"] - theta["level"],
    )
    fit = estimate(H, table)

    def design(row, theta):
        ratio = mills(row, theta)
        return jnp.array([row["a"], ratio, ratio * row["b"]])

    rows = dict(table.dropna(subset="a").fillna(0).drop(columns="g"))
    rows["select.X"] = np.c_[np.ones(398), rows["a"], rows["b"]]
    by_hand = jaxroot.stack(
        select=models.glm("binomial", "probit").on("select.X", "d"),
        wage=models.least_squares(intercept=True).on(design, "y", weight="d"),
        level=lambda row, theta: row["d"] * (row["y"] - theta["level"]),
    )
    expected = estimate(by_hand, rows)
    assert_allclose(fit.to_frame(), expected.to_frame(), rtol=1e-6, atol=1e-12)
    assert fit.names[1:6] == (
        "select.Intercept",
        "select.a",
        "select.b",
        "wage.Intercept",
        "wage.a",
    )
    assert (fit.dropped.tolist(), fit.n) == ([100, 104], 398)


def level(row, theta):
    return row["y"] - theta["level"]


def test_a_stack_is_pickled_and_saved_with_any_labels_of_dropped_rows(tmp_path):
    table = people(40).set_index(["g", "u"])
    table.iloc[0, [0, 3]] = np.nan
    fit = estimate(jaxroot.stack(line=OLS.on("b ~ a"), level=level), table, correction="HC0")
    fit.save(tmp_path / "fit")
    assert jaxroot.load(tmp_path / "fit").dropped.tolist() == [str(table.index[:1].tolist()[0])]
    assert_allclose(pickle.loads(pickle.dumps(fit)).theta["level"], table.y.mean())


def test_a_block_predicts_and_saves_as_its_own_fit_does(tmp_path):
    table = people()
    H = jaxroot.stack(
        kind=models.softmax(3).on("g ~ a"),
        treated=OLS.on("y ~ a + C(g)", weight="d"),
        mean=lambda row, theta: row["treated.X"] @ theta["treated"] - theta["mean"],
    )
    fit = estimate(H, table, correction="HC0")
    alone = estimate(OLS, table, formula="y ~ a + C(g)", weights="d", correction="HC0")
    assert_allclose(fit.theta["mean"], alone.predict(table).mean())
    fit.block("treated").save(tmp_path / "fit")
    found = jaxroot.load(tmp_path / "fit").predict(table, level=0.9)
    assert_allclose(found, alone.predict(table, level=0.9))
    classes = estimate(models.softmax(3), table, formula="g ~ a")
    assert_allclose(fit.block("kind").predict(), classes.predict(), rtol=1e-6)
    assert fit.block("kind").names == classes.names


@pytest.mark.parametrize("name", ["apistrat", "apiclus1"])
def test_surveys_match_r(shared, name):
    table = pd.read_csv(shared / "survey" / name / "data.csv")
    for case in json.loads((shared / "survey" / name / "expected.json").read_text())[
        "fits"
    ].values():
        survey = Survey(table, **case["design"], subset=case.get("subset"))
        fit = estimate(OLS, survey, formula=case["formula"])
        assert_allclose(fit.theta, case["estimates"], rtol=1e-9)
        assert_allclose(fit.stderr, case["stderr"], rtol=1e-9)
        assert fit.df == case["design_df"]


def test_units_are_nested_and_count_though_their_rows_are_missing():
    table = people()
    table.loc[(table.s == 0) & (table.u == 3), "y"] = np.nan
    survey = Survey(table, weights="w", strata="s", psu="u", subset=table.a > -1)
    w = table.w * (table.a > -1) * table.y.notna()
    centre = (w * table.y).sum() / w.sum()
    expected = by_design(table, (w * (table.y - centre) / w.sum()).fillna(0).to_numpy())
    for fit in estimate(mean, survey, 0.0), jaxroot.gmm(mean, survey, 0.0):
        assert_allclose([fit.theta, fit.cov.item(), fit.df], [centre, expected.item(), 35])


def test_a_stratum_taken_whole_adds_no_variance_and_its_units_are_counted():
    table = people().assign(size=lambda table: np.where(table.s == 0, 10, 10**12))
    fit = estimate(mean, Survey(table, weights="w", strata="s", psu="u", fpc="size"), 0.0)
    influences = table.w * (table.y - float(fit.theta)) / table.w.sum() * (table.s > 0)
    assert_allclose(fit.cov, by_design(table, influences.to_numpy()))
    assert "40 clusters" in str(fit)


def test_a_survey_allows_for_weak_instruments():
    """At each end of the interval, Anderson and Rubin's regression has p = 0.05."""
    survey = Survey(people(), weights="w", strata="s", psu="u")
    for end in estimate(OLS, survey, formula="y ~ [d ~ a]")["d"][["lower", "upper"]]:
        assert_allclose(estimate(OLS, survey, formula=f"I(y - {end} * d) ~ a")["a"].pvalue, 0.05)


def test_replicates_are_refitted_in_a_domain_with_absorbed_effects():
    table = people()
    names = [f"r{k}" for k in range(4)]
    table = table.assign(**{name: table.w * (table.s != k) * 4 / 3 for k, name in enumerate(names)})
    survey = Survey(table, weights="w", replicates=names, scale=0.75, subset=table.b > 0)
    X = np.c_[table.a, pd.get_dummies(table.g)].astype(float)
    roots = (np.sqrt(table[name] * (table.b > 0)).to_numpy() for name in ["w", *names])
    whole, *slopes = (np.linalg.lstsq(X * w[:, None], table.y * w)[0][0] for w in roots)
    fit = estimate(OLS, survey, formula="y ~ a | g")
    assert_allclose(fit.cov, 0.75 * np.sum((slopes - whole) ** 2))
    assert_allclose(estimate(OLS, survey, formula="y ~ a + g", parameters=["a"]).cov, fit.cov)
    # `gmm` takes each replicate to first order, which is exact for a mean.
    whole, *means = (np.average(table.y, weights=table[k] * (table.b > 0)) for k in ["w", *names])
    found = jaxroot.gmm(OLS, survey, formula="y ~ 1")
    assert_allclose(found.cov, 0.75 * np.sum((means - whole) ** 2))


def test_a_weighted_imputed_doubly_robust_effect_is_three_calls(tmp_path):
    fits, effects, variances = [], [], []
    for seed in range(3):
        table = people()
        table.loc[:200, "y"] += np.random.default_rng(seed).normal(size=51)
        table["fold"] = table.u % 2
        survey = Survey(CrossFitted(table, folds="fold"), weights="w", strata="s", psu="u")
        model = models.aipw(LogisticRegression(), LinearRegression())
        fits.append(estimate(model, survey, formula="y ~ a + b", treatment="d"))

        X, (y, d, w), score = (
            table[["a", "b"]].to_numpy(),
            table[["y", "d", "w"]].to_numpy().T,
            0 * table.y,
        )
        for own in (table.fold == k for k in (0, 1)):
            chance = LogisticRegression().fit(X[~own], d[~own], w[~own] / w[~own].mean())
            e = chance.predict_proba(X[own])[:, 1]
            arms = (~own & (d == arm) for arm in (1, 0))
            m1, m0 = (LinearRegression().fit(X[k], y[k], w[k]).predict(X[own]) for k in arms)
            score[own] = m1 - m0 + np.where(d[own], (y[own] - m1) / e, (m0 - y[own]) / (1 - e))
        effects.append(np.average(score, weights=w))
        variances.append(by_design(table, w * (score.to_numpy() - effects[-1]) / w.sum()).item())

    jaxroot.pool(fits).save(tmp_path / "fit")
    found, between = jaxroot.load(tmp_path / "fit")["ate"], 4 / 3 * np.var(effects, ddof=1)
    total = np.mean(variances) + between
    df = 1 / ((between / total) ** 2 / 2 + 39 / (37 * 36 * (1 - between / total)))
    assert_allclose([found.estimate, found.stderr**2, found.df], [np.mean(effects), total, df])


def test_a_pooled_fit_predicts_the_mean_prediction():
    fits = [estimate(OLS, people(seed=seed), formula="y ~ a + g") for seed in range(3)]
    expected = np.mean([fit.predict(people()) for fit in fits], axis=0)
    assert_allclose(jaxroot.pool(fits).predict(people()), expected)
    ratios = [fit.margins("g", contrast="ratio") for fit in fits]
    logs = jaxroot.pool(ratio.delta(jnp.log) for ratio in ratios)
    assert_allclose(jaxroot.pool(ratios).interval(), np.exp(logs.interval()))
    with pytest.raises(ValueError, match=r"different parameters: only one has a"):
        jaxroot.pool([fits[0], estimate(OLS, people(), formula="y ~ g")])
    with pytest.raises(ValueError, match="different outcomes"):
        jaxroot.pool([fits[0], estimate(OLS, people(), formula="b ~ a + g")])


def test_only_an_orthogonal_equation_gets_a_standard_error():
    table, tree = people(), DecisionTreeRegressor(min_samples_leaf=10)
    data = CrossFitted(table, my=(tree, "y ~ a + b"), md=(LogisticRegression(), "d ~ a + b"))
    u, v = table.y - data.table.my, table.d - data.table.md

    def partialled(row, theta):
        return (row["y"] - row["my"] - theta * (row["d"] - row["md"])) * (row["d"] - row["md"])

    fit, slope = estimate(partialled, data, 0.0, correction="HC0"), u @ v / (v @ v)
    assert_allclose([fit.theta, fit.stderr], [slope, np.linalg.norm((u - slope * v) * v) / (v @ v)])
    # An intercept moves with the mean of each column, and the slope does not.
    assert np.isnan(estimate(OLS, data, formula="I(y - my) ~ I(d - md)").stderr).tolist() == [1, 0]
    for formula in "I(y - my) ~ d", "y ~ I(d - md)":
        fit = estimate(OLS, data, formula=formula)
        assert np.isnan(fit.stderr[1])
        assert "is not orthogonal to the learnt column m" in str(fit)


@pytest.mark.parametrize("seed", range(3))
def test_with_a_rare_treatment_inverse_weights_fail_and_a_doubly_robust_score_passes(seed):
    table = people(seed=seed)
    table["d"] = 1.0 * (np.random.default_rng(seed).random(400) < expit(0.7 * table.a - 3.2))
    stump = DecisionTreeRegressor(max_depth=1)
    data = CrossFitted(table, e=(LogisticRegression(), "d ~ a + b"), m=(stump, "y ~ a + b", "d"))
    assert np.isnan(estimate(hajek, data, 0.0).stderr)
    assert estimate(doubly_robust, data, 0.0).stderr > 0


def test_poor_learners_may_partial_out_with_absorbed_effects():
    stump = DecisionTreeRegressor(max_depth=1)
    table = people(1200).assign(firm=np.arange(1200) // 6)
    data = CrossFitted(table, my=(stump, "y ~ a + b"), md=(stump, "d ~ a + b"))
    assert estimate(OLS, data, formula="I(y - my) ~ I(d - md) | firm").stderr > 0
    assert np.isnan(estimate(OLS, data, formula="I(y - my) ~ d | firm").stderr)


def test_a_poor_learner_may_adjust_a_randomised_trial():
    table = people().assign(d=np.random.default_rng(1).integers(2, size=400))
    data = CrossFitted(table, m=(DecisionTreeRegressor(max_depth=1), "y ~ a + b"))
    assert estimate(OLS, data, formula="I(y - m) ~ d")["d"].stderr > 0


def test_a_pipeline_gets_the_weights_that_its_last_step_takes():
    survey = Survey(people(), weights="w")
    learners = LinearRegression(), make_pipeline(StandardScaler(), LinearRegression())
    found = [CrossFitted(survey, folds="fold", m=(x, "y ~ a")).table["m"] for x in learners]
    other = people().query("fold == 1")
    line = np.polyfit(other.a, other.y, 1, w=np.sqrt(other.w))
    assert_allclose(found[1], found[0])
    assert_allclose(found[1].iloc[0], np.polyval(line, people().a.iloc[0]))


def test_a_learner_never_sees_a_row_or_its_cluster():
    table = people().assign(y=lambda t: 1.0 * t.u, a=lambda t: 1.0 * t.u)
    columns = {"my": (DecisionTreeRegressor(), "y ~ a")}
    assert (CrossFitted(table, **columns).table.my == table.y).all()
    for data in (
        CrossFitted(table, clusters="u", **columns),
        Survey(CrossFitted(table, **columns), psu="u"),
    ):
        assert (data.table.my != table.y).all()


@pytest.mark.parametrize("column", ["y", "a"])
def test_predicted_values_are_the_regression_of_influences(column):
    table = people(1000)
    table["guess"] = 0.5 + 0.8 * table[column] + 0.2 * np.random.default_rng(1).normal(size=1000)
    seen = np.arange(1000) < 200

    def fitted(table, rows):
        X, y = np.c_[np.ones(1000), table.a] * rows[:, None], table.y.to_numpy() * rows
        beta = np.linalg.lstsq(X, y)[0]
        return beta, X * (y - X @ beta)[:, None] @ np.linalg.inv(X.T @ X)

    guessed = table.assign(**{column: table.guess})
    (theta, own), some, every = (
        fitted(table, seen),
        fitted(guessed, seen),
        fitted(guessed, seen | True),
    )
    slopes = np.linalg.lstsq(gap := every[1] - some[1], own)[0]
    stderr = np.linalg.norm(own - gap @ slopes, axis=0) * np.sqrt(199 * 198 / (197 * 196))

    table[column] = table[column].where(seen)
    fit = estimate(OLS, Predicted(table, **{column: "guess"}), formula="y ~ a", correction="HC0")
    assert_allclose(fit.theta, theta - (every[0] - some[0]) @ slopes)
    assert_allclose(fit.stderr, stderr)
    assert_allclose(
        pickle.loads(pickle.dumps(fit)).predict({"a": [2.0]}), np.dot(fit.theta, [1, 2])
    )
    assert (fit.n, len(fit.dropped)) == (1000, 0)


def test_with_absorbed_effects_the_guesses_keep_those_of_all_the_rows():
    table, seen = people(), np.arange(400) < 120
    table = table.assign(guess=0.8 * table.y + 0.2 * table.b, y=table.y.where(seen))

    def fitted(rows, outcome):
        both = table.loc[rows, ["a", outcome]]
        x, y = (both - both.groupby(table.u).transform("mean")).to_numpy().T
        slope = x @ y / (x @ x)
        return slope, np.pad(x * (y - slope * x) / (x @ x), (0, 400 - len(x)))

    (theta, own), gap = fitted(seen, "y"), fitted(seen | True, "guess")[1] * (1 - seen / 0.3)
    centred = gap - gap.mean()
    fit = estimate(OLS, Predicted(table, y="guess"), formula="y ~ a | u")
    assert_allclose(fit.theta, theta - own @ centred / (centred @ centred) * gap.sum())
    left = (table.y - fit.theta * table.a).groupby(table.u).mean()
    assert_allclose(fit.effects["u"].sort_index(), left)


def test_guesses_serve_groups_and_gmm_as_they_do_clusters():
    table = people().assign(guess=lambda t: t.y + t.b, family=np.arange(400) // 4)
    few = Predicted(table.assign(y=table.y.where(table.family < 40)), y="guess")

    def of_group(group, theta):
        return jnp.sum(group[1] * mean(group[0], theta))

    expected = estimate(mean, few, 0.0, clusters="family", correction="HC0")
    grouped = estimate(of_group, few, 0.0, groups="family", correction="HC0")
    assert_allclose([grouped.theta, grouped.stderr], [expected.theta, expected.stderr])
    fit = jaxroot.gmm(mean, few, 0.0, clusters="family")  # which agrees to first order
    assert_allclose([fit.theta, fit.stderr], [expected.theta, expected.stderr], rtol=1 / 400)
    with pytest.raises(ValueError, match="both checked and unchecked rows"):
        estimate(of_group, few, 0.0, groups="u")


@pytest.mark.parametrize(("model", "guess"), [(OLS, "a / 3"), (models.logistic(), "a > 0")])
def test_guesses_that_the_model_fits_exactly_add_nothing(model, guess):
    table = people().eval(f"guess = {guess}").assign(d=lambda t: t.d.where(t.fold > 0))
    fit = estimate(model, Predicted(table, d="guess"), formula="d ~ a")
    assert_allclose(fit.to_frame(), estimate(model, table, formula="d ~ a").to_frame())
    assert "random sample" not in str(fit)


@pytest.mark.parametrize("labels", [("cured", "ailing"), (0.9, 0.1)])
def test_the_event_is_that_of_the_checked_rows_whatever_the_guesses_call_it(labels):
    table = people()
    outcome = pd.Series(np.where(table.d, "ill", "well"), table.index).where(table.index < 500)
    table = table.assign(outcome=outcome, guess=np.where(table.d, *labels))
    fit = estimate(models.logistic(), Predicted(table, outcome="guess"), formula="outcome ~ a")
    assert "The event is outcome = 'well', against 'ill'." in str(fit)
    assert fit["a"].upper < 0


def test_a_useless_guess_costs_nothing_and_a_biased_check_is_noticed():
    table = people().assign(guess=np.cos(np.arange(400)), close=lambda t: t.y + t.b)
    few = table.assign(y=table.y.where(np.arange(400) < 60))
    alone = estimate(mean, dict(few), 0.0)
    assert estimate(mean, Predicted(few, y="guess"), 0.0).stderr <= alone.stderr * (1 + 1e-9)
    chosen = Predicted(table.assign(y=table.y.where(table.a > 0.5)), y="close")
    assert "random sample" in str(estimate(mean, chosen, 0.0))


def effect(table):
    return estimate(models.ipw(), table, formula="y ~ a", treatment="d", weights="w")


def test_numbers_may_be_stored_as_categories():
    table = people()
    stored = table.astype({"d": "category", "w": "category"})
    assert_allclose(effect(stored).to_frame(), effect(table).to_frame())


def learnt(table, **options):
    return CrossFitted(table, md=(LogisticRegression(), "d ~ a"), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: Survey(t, weights="a"), "cannot be negative, but `a` is -0.13.* in row 102"),
        (lambda t: Survey(t.assign(w=t.w.shift()), weights="w"), "`w` is missing in row 100"),
        (lambda t: Survey(t, strata="s", fpc=t.s + 99), "Stratum 0 has 100 .* smaller population"),
        (lambda t: Survey(t, strata="s", fpc=t.u + 999), "more than one value of `fpc`"),
        (lambda t: Survey(t, strata="g", psu=t.u * (t.g != "q")), "Stratum 'q' has only one"),
        (lambda t: Survey(t, weights="w", replicates=["s", "u"]), "need their `scale`"),
        (lambda t: Survey(t, weights="u", replicates=["d", "fold"], scale=1), "are factors"),
        (lambda t: Survey(t, psu=["s", "u"]), "`psu` takes one column"),
        (lambda t: CrossFitted(t, m=(LinearRegression, "y ~ a")), "is a class"),
        (lambda t: CrossFitted(t, m=(LogisticRegression(), "y ~ a")), "needs a regressor"),
        (lambda t: effect(t.assign(d=np.where(t.d, "drug", "none"))), r"table\['d'\] == '"),
        (lambda t: Survey(t, subset="g"), "must be true or false"),
        (lambda t: estimate(mean, Survey(t), 0.0, clusters="u"), "takes no `clusters`"),
        (lambda t: estimate(mean, Survey(t), 0.0).bootstrap(), "survey's design"),
        (lambda t: estimate(lambda r, m: r["yy"] - m, Survey(t), 0.0), "Did you mean 'y'"),
        (lambda t: estimate(lambda r, m: (r["g"] == "p") - m, Survey(t), 0.0), "holds text"),
        (lambda t: estimate(lambda r, m: (r["g"] == "p") - m, dict(t), 0.0), "holds text"),
        (lambda t: learnt(t, folds="d"), "no row has the class . to learn `md`"),
        (lambda t: learnt(t, folds="s", clusters="u"), "rows in several folds"),
        (lambda t: Predicted(t.assign(y=np.nan), y="a"), "no checked rows"),
        (lambda t: Predicted(t.assign(a=t.a.shift()), y="a"), "`a` is missing in row 100"),
        (lambda t: estimate(jaxroot.stack(m=OLS.on("y ~ exp(z)", z=mean)), t), "its bare name"),
        (lambda t: jaxroot.solve(jaxroot.stack(m=OLS.on("y ~ a")), dict(t)), "needs a table"),
        (lambda t: models.ipw(LogisticRegression()), "Only `aipw` takes learners"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(people())
