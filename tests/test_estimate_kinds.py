"""Survival times, groups, absorbed effects, likelihoods and penalties, from a table."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.formula.api as smf

import jaxroot
from jaxroot import estimate, load, models

close = np.testing.assert_allclose
STORED = Path(__file__).with_name("stored")
RNG = np.random.default_rng(14)
N = 240
FRAME = pd.DataFrame(
    {
        "x": RNG.normal(size=N),
        "g": RNG.choice(["a", "b"], N),
        "firm": [f"f{i}" for i in np.arange(N) // 6],
        "year": 2000 + np.arange(N) % 6,
        "event": RNG.random(N) < 0.7,
    },
    index=1000 + np.arange(N),
)
FRAME["y"] = FRAME.x + (FRAME.g == "b") + RNG.normal(size=N) + RNG.normal(size=40).repeat(6)
FRAME["t"] = np.ceil(20 * RNG.exponential(np.exp(-FRAME.x / 2)))
FRAME["k"] = RNG.poisson(np.exp(1 + FRAME.x / 2)) * (RNG.logistic(size=N) > FRAME.x - 1)
FRAME["grade"] = pd.cut(FRAME.y, [-9, 0, 1, 9], labels=["low", "middle", "high"])
FRAME = FRAME.sample(frac=1, random_state=0)
GAPPY = FRAME.assign(x=FRAME.x.mask(FRAME.index == 1007))

MAKERS = {"cox": models.cox, "aft": models.aft, "tobit": models.tobit, "gee": models.gee}
MAKERS |= {"absorbed_ols": models.least_squares, "absorbed_poisson": models.poisson}


def reloaded(fit, tmp_path):
    fit.save(tmp_path / "fit.npz")
    again = load(tmp_path / "fit.npz")
    assert repr(again) == repr(fit) and (again.aic, again.bic) == (fit.aic, fit.bic)
    return again


@pytest.mark.parametrize("name", ["lung", "heart", "ohio", "trade", "affairs"])
def test_against_r(shared, name):
    frame = pd.read_csv(shared / "formula" / name / "data.csv")
    cases = json.loads((shared / "formula" / name / "expected.json").read_text())["fits"]
    for label, case in cases.items():
        if not (make := MAKERS.get(label, MAKERS.get(label.partition("_")[0]))):
            continue
        options = dict(case["options"])
        columns = {key: options.pop(key) for key in {"strata", "clusters", "groups"} & set(options)}
        given = {"H": make(**options), "data": frame, "formula": case["formula"], **columns}
        fit = estimate(**given, correction="HC0")
        found = fit[case["names"]]
        assert list(fit.names[: len(found)]) == case["names"] and fit.n == case.get("n", fit.n)
        if label == "gee_ar1":
            assert np.all(abs(found.estimate - case["estimates"]) < 0.1 * found.stderr)
            continue
        close(found.estimate, case["estimates"], 1e-5)
        close(found.stderr, case["stderr"], 1e-4)
        for key, own in ("scale", "scale"), ("alpha", "correlation"):
            if key in case:
                close(fit[own].estimate, case[key], 1e-5)
        if "loglik" in case:
            close(fit.loglik, case["loglik"], 1e-9)
        if "stderr_HC1" in case:
            close(estimate(**given, correction="HC1").stderr, case["stderr_HC1"], 1e-4)


def test_cox_curves_against_statsmodels(tmp_path):
    fit = estimate(models.cox("breslow"), GAPPY, formula="Surv(t, event) ~ 0 + x", strata="g")
    rows = GAPPY.dropna()
    theirs = smf.phreg("t ~ x", rows, status=1 * rows.event, strata=rows.g).fit()
    close([fit.theta[0], fit.loglik], [theirs.params[0], theirs.llf])
    close(fit.bic, np.log(rows.event.sum()) - 2 * theirs.llf)
    # Their hazard at an event's time leaves that event out.
    times, before, _ = theirs.baseline_cumulative_hazard[1]
    close(fit.baseline_hazard().query("stratum == 'b'").cumulative[:-1], before[1:])
    new = {"x": [0.5, None], "g": ["b", "a"]}
    curves = fit.survival(new, times[:-1])
    close(curves.loc[0], np.exp(-before[1:] * np.exp(0.5 * theirs.params[0])))
    assert curves.loc[1].isna().all() and list(fit.dropped) == [1007]
    expected = -np.log(np.diagonal(fit.survival(times=rows.t)))
    close(fit.residuals(), rows.event - expected, atol=1e-9)
    stored = load(STORED / "estimate-version-2-cox.npz")
    for again in stored, reloaded(fit, tmp_path), pickle.loads(pickle.dumps(fit)):
        pd.testing.assert_frame_equal(again.survival(new, times[:-1]), curves)
    with pytest.raises(ValueError, match="stratum 'c'"):
        fit.survival({"x": [0], "g": ["c"]})

    arrays = estimate(models.cox("breslow"), (GAPPY[["x"]], GAPPY.t, GAPPY.event), strata=GAPPY.g)
    close([arrays.stderr[0], arrays.bic], [fit.stderr[0], fit.bic])
    close(arrays.predict(), fit.predict())


@pytest.mark.long
def test_groups_against_statsmodels(tmp_path):
    given = {"formula": "y ~ x + g", "groups": "firm"}
    model = models.gee("gaussian", correlation="independence")
    fit = estimate(model, GAPPY, **given, correction="HC0")
    theirs = smf.gee("y ~ x + g", "firm", GAPPY.dropna()).fit()
    close(fit.to_frame().stderr, theirs.bse[list(fit.names)])
    close(fit.residuals(), theirs.resid)

    def H(group, theta):
        (X, y), mask = group
        return (mask * (y - X @ theta)) @ X

    sectors = GAPPY.firm.str[-1]
    own = estimate(H, GAPPY, **given, clusters=sectors)
    by_rows = estimate(models.least_squares(), GAPPY, formula="y ~ x + g", clusters=sectors)
    close(own.cov, by_rows.cov)
    assert own.names == fit.names and own.n == 40

    def logpdf(group, theta):
        (X, y), mask = group
        return mask @ jax.scipy.stats.norm.logpdf(y - X @ theta)

    joint = estimate(jaxroot.from_likelihood(logpdf), GAPPY, **given)
    close(joint.loglik, scipy.stats.norm.logpdf(theirs.resid).sum())

    # The rows are shuffled, so only their times can say which are neighbours.
    model = models.gee("gaussian", correlation="ar1")
    dated = estimate(model, GAPPY, **given, time=pd.to_datetime(GAPPY.year.astype(str)))
    close(dated.theta, estimate(model, GAPPY.sort_index(), **given, time="year").theta)
    assert dated.names[3:] == ("correlation", "scale")
    close(reloaded(dated, tmp_path).predict({"x": [1], "g": "b"}), dated.theta[:3].sum())
    close(dated.margins().stderr, dated.stderr[1:3])


def test_conditional_logistic_is_logistic_on_differences():
    pairs = FRAME.sort_index().assign(pair=np.arange(N) // 2, case=["yes", "no"] * (N // 2))
    fit = estimate(models.conditional_logistic(), pairs, formula="case ~ x + g", groups="pair")
    X = np.column_stack([pairs.x, pairs.g == "b"])
    differences = X[::2] - X[1::2]
    scores = differences * scipy.special.expit(-differences @ fit.theta)[:, None]
    close(scores.sum(axis=0), 0, atol=1e-6)
    close(fit.loglik, scipy.special.log_expit(differences @ fit.theta).sum())
    assert fit.names == ("x", "g[T.b]")


@pytest.mark.parametrize(("model", "y"), [(models.least_squares(), "y"), (models.poisson(), "k")])
def test_absorbed_effects_are_dummies(model, y, tmp_path):
    frame = GAPPY.assign(firm=GAPPY.firm.mask(GAPPY.index == 1004, "alone"))
    frame["w"] = 1.0 * (frame.index != 1050) * (1 + frame.index % 2)
    frame.loc[frame.firm == "f5", "k"] = 0
    frame["exposure"], given = frame.t / 50, {"frequency": "w", "offset": "exposure"}
    fit = estimate(model, frame, formula=f"{y} ~ x + event | firm + year:g", **given)
    assert set(fit.dropped) == {1004, 1007, 1050, *(range(1030, 1036) if y == "k" else ())}
    assert list(fit.dropped) == [label for label in frame.index if label in fit.dropped]
    rest = frame.drop(fit.dropped).assign(cell=lambda f: f.g + f.year.astype(str))
    dummies = estimate(model, rest, formula=f"{y} ~ x + event + firm + cell", **given)
    close(fit.to_frame().iloc[:, :2], dummies[list(fit.names)].iloc[:, :2], 1e-6)
    close([fit.loglik, fit.aic, fit.bic], [dummies.loglik, dummies.aic, dummies.bic])
    close(fit.residuals(), dummies.residuals(), atol=1e-6)
    predicted = pd.Series(reloaded(fit, tmp_path).predict(frame), frame.index)
    close(predicted[rest.index], dummies.predict(), 1e-6, 1e-6)
    assert predicted[[1004, 1007]].isna().all()
    close(
        fit.effects["firm"]["f1"] - fit.effects["firm"]["f0"], dummies["firm[T.f1]"].estimate, 1e-5
    )
    with pytest.raises(ValueError, match="`firm` is 'new' in row 1011"):
        fit.predict(frame.loc[[1010, 1011]].assign(firm=["f1", "new"]))
    with pytest.raises(ValueError, match="no interval"):
        fit.predict(level=0.9)


@pytest.mark.long
def test_absorbed_instruments_and_a_hand_written_equation():
    frame = FRAME.assign(z=FRAME.x + np.cos(np.arange(N)))
    fit = estimate(models.least_squares(), frame, formula="y ~ g + [x ~ z] | firm")
    dummies = estimate(models.least_squares(), frame, formula="y ~ g + [x ~ z] + firm")
    close(fit.to_frame().iloc[:, :2], dummies[list(fit.names)].iloc[:, :2], 1e-6)
    close(fit.predict(), dummies.predict(), atol=1e-6)
    close(load(STORED / "estimate-version-2-absorbed.npz").predict(frame), fit.predict(), atol=1e-6)

    def H(row, theta):
        return (row[1] - row[0] @ theta) * row[0]

    own = estimate(H, frame[["y", "x", "firm"]], formula="y ~ . | firm")
    close(own["x"].estimate, smf.ols("y ~ x + firm", frame).fit().params["x"])


def tobit_mean(X, theta):
    z = X @ theta[:3] / theta[3]
    return theta[3] * (z * jax.scipy.stats.norm.cdf(z) + jax.scipy.stats.norm.pdf(z))


def ordered_mean(X, theta):
    below = jax.nn.sigmoid(theta[2:] - (X[:, 1:] @ theta[:2])[:, None])
    return jnp.diff(below, prepend=0, append=1)


@pytest.mark.long_except("aft")
@pytest.mark.parametrize(
    ("model", "y", "extras", "mean"),
    [
        (models.tobit(0), "y", ("scale",), tobit_mean),
        (
            models.ordered(),
            "grade",
            ("threshold[low|middle]", "threshold[middle|high]"),
            ordered_mean,
        ),
        (
            models.aft("lognormal"),
            "Surv(t, event)",
            ("scale",),
            lambda X, theta: jnp.exp(X @ theta[:3] + theta[3] ** 2 / 2),
        ),
        (
            models.zero_inflated(inflation=[0]),
            "k",
            ("inflation.intercept", "inflation.x"),
            lambda X, theta: jnp.exp(X @ theta[:3]) * jax.nn.sigmoid(-X[:, :2] @ theta[3:]),
        ),
    ],
    ids=["tobit", "ordered", "aft", "zero_inflated"],
)
def test_a_mean_with_parameters_of_its_own(model, y, extras, mean, tmp_path):
    fit = reloaded(estimate(model, FRAME, formula=f"{y} ~ x + g"), tmp_path)
    assert fit.names[-2 - len(extras) :] == ("x", "g[T.b]", *extras)
    X, theta = (
        np.column_stack([np.ones(N), FRAME.x, FRAME.g == "b"]),
        fit.to_frame().estimate.values,
    )

    def check(function, estimates, stderr):
        slopes = jax.jit(jax.jacfwd(lambda theta: function(theta).ravel()))(theta)
        close(np.ravel(estimates), jax.jit(function)(theta).ravel(), 1e-6)
        close(np.ravel(stderr), np.sqrt(np.diagonal(slopes @ fit.cov @ slopes.T)), 1e-6)

    found = fit.predict(FRAME[:5], level=0.999999)
    check(lambda theta: mean(X[:5], theta), found["estimate"], found["stderr"])
    assert np.all(found["lower"] < found["estimate"]) and (y == "y" or np.all(found["lower"] > 0))
    effect, along_x = fit.margins("x", data=FRAME), np.tile([0.0, 1, 0], (N, 1))

    def slope(theta):
        return jax.jvp(lambda X: mean(X, theta).mean(axis=0), (X,), (along_x,))[1]

    check(slope, effect.theta, effect.stderr)
    close(fit.predict({"x": [1], "g": "a"}, kind="linear"), [theta[: 2 - (y == "grade")].sum()])
    if y == "grade":
        arrays = estimate(model, (X[:, 1:], 1 + FRAME.grade.cat.codes.to_numpy()))
        close(arrays.predict(X[:5, 1:], level=0.9)["estimate"][1], found["estimate"]["low"], 1e-6)
    if y.startswith("Surv"):
        expected = scipy.stats.lognorm.sf(
            [3, 30], theta[3], scale=np.exp(X[:2] @ theta[:3])[:, None]
        )
        close(fit.survival(FRAME[:2], [3, 30]), expected)


def test_a_users_likelihood_and_a_column_called_scale():
    def logpdf(row, theta):
        return jax.scipy.stats.poisson.logpmf(row[1], rate * jnp.exp(row[0] @ theta))

    rate = 1
    fit = estimate(jaxroot.from_likelihood(logpdf), FRAME, formula="k ~ x", correction="model")
    rate = 2  # which the result must not see
    theirs = smf.poisson("k ~ x", FRAME).fit(disp=0)
    close([*fit.stderr, fit.aic], [*theirs.bse, theirs.aic], 1e-6)
    named = estimate(models.tobit(0), FRAME.assign(scale=FRAME.x), formula="y ~ scale + g")
    assert named.names == ("Intercept", "scale", "g[T.b]", "(scale)")


def test_penalties_and_bounds_give_no_errors_at_a_corner(tmp_path):
    lasso = estimate(models.least_squares(l1=0.3), FRAME, formula="y ~ x")
    centred = FRAME.x - FRAME.x.mean()
    close(lasso["x"].estimate, (np.mean(centred * FRAME.y) - 0.3) / np.mean(centred**2), 1e-6)
    assert np.isnan(lasso.cov).all() and "`l1`" in repr(lasso) and lasso.loglik is None

    given = {"H": models.least_squares(), "data": FRAME, "formula": "y ~ x"}
    held = reloaded(estimate(**given, bounds=(None, {"x": 0.5})), tmp_path)
    close(held.theta, [np.mean(FRAME.y - FRAME.x / 2), 0.5])
    assert np.isnan(held.cov).all() and held.solution.at_bounds == ("x",) and held.n == N
    close(estimate(**given, bounds=({"x": 0}, None)).cov, estimate(**given).cov, 1e-6)


@pytest.mark.long
def test_a_treatment_effect_keeps_the_rows_whose_outcome_is_censored():
    frame = GAPPY.assign(seen=GAPPY.k < 4, y=GAPPY.y.where(GAPPY.k < 4))
    fit = estimate(models.g_formula(), frame, formula="y ~ x", treatment="event", observed="seen")
    rows = frame.drop(1007)
    arms = [smf.ols("y ~ x", rows[rows.event == arm]).fit().predict(rows) for arm in (True, False)]
    close(fit["ate"].estimate, np.mean(arms[0] - arms[1]))
    arrays = estimate(models.g_formula(), (frame[["x"]], frame.event, frame.y, frame.seen))
    close(arrays.cov, fit.cov, 1e-6, 1e-12)
    assert list(fit.dropped) == list(arrays.dropped) == [1007]


@pytest.mark.parametrize(
    ("model", "text", "options", "message"),
    [
        (models.cox(), "t ~ x", {}, r"Surv\(time, event\) ~ x"),
        (models.cox(), "Surv(t, g) ~ x", {}, 'status == "dead"'),
        (models.cox(), "Surv(t, event) ~ 1", {}, "at least one term"),
        (models.cox(), "Surv(t, event) ~ x + strata(g)", {}, "`strata=`"),
        (models.cox(), "Surv(t, event) ~ x | g", {}, "`strata=`"),
        (models.cox(), "Surv(t, t < 0) ~ x", {}, "no events"),
        (models.poisson(), "Surv(t, event) ~ x", {}, "needs a survival model"),
        (models.poisson(), "k ~ x", {"strata": "g"}, "takes no `strata`.*C.name"),
        (models.poisson(), "k ~ x", {"groups": "g"}, "use `clusters=`"),
        (models.poisson(), "k ~ x | firm^year", {}, "a \\+ b:c"),
        (models.poisson(), "k ~ x | np.log(t)", {}, "Add `np.log\\(t\\)` as a column"),
        (models.least_squares(), "y ~ year | year", {}, "year"),
        (models.gee("gaussian"), "y ~ x", {}, "needs `groups=`"),
        (models.gee("gaussian"), "y ~ x", {"groups": "firm", "lags": 1}, "no `lags`"),
        (models.gee("gaussian"), "y ~ x", {"groups": "firm", "time": "g"}, "order is unknown"),
        (
            models.gee("gaussian"),
            "y ~ x",
            {"groups": "firm", "clusters": "g"},
            "throughout a group",
        ),
        (models.ordered(), "g ~ x", {}, "order is unknown"),
        (models.ordered(), "y ~ x", {}, "too many for classes"),
        (models.aipw(), "y ~ x", {}, "needs `treatment=`"),
        (lambda row, theta: row[0] @ theta * row[0], "y ~ x", {"groups": "firm"}, "`clusters=`"),
    ],
)
def test_refusals(model, text, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate(model, FRAME, formula=text, **options)


def test_an_error_gives_the_row_of_the_table():
    frame = GAPPY.sort_index().reset_index(drop=True)
    frame.loc[20, "t"] = -1
    with pytest.raises(ValueError, match="in row 20"):
        estimate(models.cox(), frame, formula="Surv(t, event) ~ x")
