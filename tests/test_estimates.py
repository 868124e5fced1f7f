"""`estimate` against R, statsmodels and marginaleffects."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf

import jaxroot
from jaxroot import estimate, models

OLS, LOGIT = models.least_squares(), models.logistic()
FAIR = sm.datasets.fair.load_pandas().data.iloc[::8].reset_index(drop=True)
FAIR = FAIR.assign(
    any=1 * (FAIR.affairs > 0),
    faith=FAIR.religious.map({1: "none", 2: "some", 3: "some", 4: "much"}),
    town=np.arange(len(FAIR)) % 45,
)
# One width of design for nearly all, so that programs are shared.
RIGHT = "age + I(age ** 2) + educ + C(faith) + age:educ"


def close(found, expected, rtol=1e-6):
    np.testing.assert_allclose(found, expected, rtol, 1e-10)


def assert_like(fit, theirs):
    names = list(fit.names)
    close(fit.theta, theirs.params[names])
    close(fit.stderr, theirs.bse[names], 1e-5)


def logit_H(row, theta):
    x, y = row
    return (y - jax.nn.sigmoid(x @ theta)) * x


def test_affairs_against_r(shared):
    folder = shared / "formula" / "affairs"
    expected = json.loads((folder / "expected.json").read_text())["fits"]["logit_margins"]
    text = "any ~ age + I(age**2) + rating * gender + children"
    fit = estimate(LOGIT, pd.read_csv(folder / "data.csv"), formula=text, correction="HC0")
    assert fit.names[4:] == ("gender[T.male]", "children[T.yes]", "rating:gender[T.male]")
    close(fit.theta, expected["estimates"])
    close(fit.stderr, expected["stderr"], 1e-5)
    close([fit.loglik, fit.aic], [expected["loglik"], expected["aic"]], 1e-10)
    margins = fit.margins(expected["margins"]["variable"])
    assert margins.names == ("age", "children[T.yes]", "gender[T.male]", "rating")
    close(margins.theta, expected["margins"]["estimate"])
    close(margins.stderr, expected["margins"]["stderr"], 1e-5)


def test_least_squares_against_statsmodels():
    text = f"affairs ~ {RIGHT}"
    fit = estimate(OLS, FAIR, formula=text, clusters="town", correction="HC1")
    theirs = smf.ols(text, FAIR).fit(cov_type="cluster", cov_kwds={"groups": FAIR.town}, use_t=True)
    assert_like(fit, theirs)
    # R counts the variance as a parameter, and statsmodels does not.
    close([fit.loglik, fit.aic, fit.bic], [theirs.llf, theirs.aic + 2, theirs.bic + np.log(796)])
    close(fit.residuals(), theirs.resid)
    expected = theirs.get_prediction(FAIR[:9]).summary_frame()
    mean, stderr = expected["mean"], expected["mean_se"]
    half = scipy.stats.t.ppf(0.95, 45 - 1) * stderr
    close(fit.predict(FAIR[:9], level=0.9).T, [mean, stderr, mean - half, mean + half])
    for term in "C(faith)", "educ:age":
        test = theirs.wald_test_terms(scalar=True).table.loc[term.replace("educ:age", "age:educ")]
        close(fit.wald(term=term).pvalue, test.pvalue)
    assert fit.wald(term="faith") == fit.wald(term="C(faith)")
    with pytest.raises(ValueError, match=r"no term 'fate'.*C\(faith\)"):
        fit.wald(term="fate")

    weighted = estimate(OLS, FAIR, formula=text, weights="occupation", correction="model")
    theirs = smf.wls(text, FAIR, weights=FAIR.occupation).fit()
    assert_like(weighted, theirs)
    close(weighted.loglik, theirs.llf)


def test_poisson_with_an_offset_and_frequencies_against_statsmodels():
    frame = FAIR.assign(count=FAIR.children.round(), exposure=np.log(FAIR.yrs_married))
    text, options = f"count ~ {RIGHT}", {"offset": "exposure", "frequency": "occupation"}
    fit = estimate(models.poisson(), frame, formula=text, correction="model", **options)
    family, given = sm.families.Poisson(), {"freq_weights": frame.occupation}
    theirs = smf.glm(text, frame, family=family, offset=frame.exposure, **given).fit(tol=1e-12)
    assert_like(fit, theirs)
    close([fit.loglik, fit.aic], [theirs.llf, theirs.aic])
    expected = theirs.get_prediction(frame[:9], offset=frame.exposure[:9]).summary_frame()
    close(fit.predict(frame[:9], level=0.95), expected, 1e-5)
    close(
        fit.predict(frame[:9], offset=np.zeros(9), kind="linear"), np.log(theirs.predict(frame[:9]))
    )
    assert (
        estimate(models.poisson(), frame, formula=f"children ~ {RIGHT}", **options).loglik is None
    )


@pytest.mark.parametrize("family", ["gamma", "inverse_gaussian", "negative_binomial"])
def test_likelihoods_are_those_of_r(family):
    alpha = {"alpha": 0.5} if family == "negative_binomial" else {}
    fit = estimate(models.glm(family, "log", **alpha), FAIR, formula="occupation ~ 1")
    y, mean = FAIR.occupation, FAIR.occupation.mean()
    close(fit.predict(FAIR[:1]), mean)
    if family == "gamma":
        dispersion = 2 * np.mean(y / mean - 1 - np.log(y / mean))
        density = scipy.stats.gamma.logpdf(y, 1 / dispersion, scale=mean * dispersion)
    elif family == "inverse_gaussian":
        dispersion = np.mean((y - mean) ** 2 / (y * mean**2))
        density = scipy.stats.invgauss.logpdf(y, mean * dispersion, scale=1 / dispersion)
    else:
        density = scipy.stats.nbinom.logpmf(y, 2, 2 / (2 + mean))
    close([fit.loglik, fit.aic], [density.sum(), 2 * (2 - len(alpha)) - 2 * density.sum()])


def test_successes_out_of_trials_against_statsmodels():
    frame = sm.datasets.star98.load_pandas().data.eval("total = NABOVE + NBELOW")
    right, family = "LOWINC + PERASIAN", sm.families.Binomial()
    theirs = smf.glm(f"NABOVE + NBELOW ~ {right}", frame, family=family).fit(tol=1e-12)
    for left, trials in [
        ("cbind(NABOVE, NBELOW)", None),
        ("NABOVE + NBELOW", None),
        ("NABOVE", "total"),
    ]:
        fit = estimate(LOGIT, frame, formula=f"{left} ~ {right}", trials=trials, correction="model")
        assert_like(fit, theirs)
        close([fit.loglik, fit.aic], [theirs.llf, theirs.aic])
        close(fit.residuals(), frame.NABOVE / frame.total - theirs.fittedvalues)


def test_outcomes_name_their_event():
    plain = estimate(LOGIT, FAIR, formula=f"any ~ {RIGHT}")
    frame = FAIR.assign(word=FAIR["any"].map({0: "no", 1: "yes"}), flag=FAIR["any"] == 1)
    for model, left, sign, event in [
        (LOGIT, "word", 1, "word = 'yes', against 'no'"),
        (LOGIT, "flag", 1, "flag = True"),
        (models.logistic(classes=["yes", "no"]), "word", -1, "word = 'no', against 'yes'"),
    ]:
        fit = estimate(model, frame, formula=f"{left} ~ {RIGHT}")
        close(fit.theta, sign * plain.theta)
        close(fit.residuals(), sign * plain.residuals())
        assert f"The event is {event}" in repr(fit)


def test_the_formula_decides_the_intercept_and_leaves_it_unpenalised():
    fit = estimate(models.least_squares(l2=50.0), FAIR, formula=f"affairs ~ {RIGHT}")
    assert abs(fit.residuals().mean()) < 1e-10 and fit.loglik is None and fit.aic is None
    means = estimate(models.least_squares(intercept=True), FAIR, formula="affairs ~ 0 + faith")
    close(means.theta, FAIR.groupby("faith").affairs.mean())


def test_softmax_on_text_against_statsmodels():
    fit = estimate(models.softmax(3), FAIR, formula="faith ~ age", correction="model")
    codes = FAIR.assign(faith=FAIR.faith.astype("category").cat.codes)
    theirs = smf.mnlogit("faith ~ age", codes).fit(disp=0, tol=1e-12)
    assert fit.names == ("Intercept, none", "Intercept, some", "age, none", "age, some")
    close(fit.theta, theirs.params)
    close(fit.stderr, theirs.bse, 1e-5)
    close([fit.loglik, fit.bic], [theirs.llf, theirs.bic])
    close(
        fit.predict(FAIR[:4], level=0.95)["estimate"][["much", "none", "some"]],
        theirs.predict()[:4],
    )
    close(fit.residuals(), np.eye(3)[codes.faith] - theirs.predict())
    margins, expected = fit.margins(), theirs.get_margeff()
    assert margins.names == ("age, much", "age, none", "age, some") and fit.wald(term="age").df == 2
    close(margins.theta, expected.margeff[0])
    close(margins.stderr, expected.margeff_se[0], 1e-5)


def test_margins_against_marginaleffects():
    """From `avg_slopes` of marginaleffects 0.6.1, on statsmodels' fit of this formula.

    Its errors for slopes are second differences that move in the fourth digit with its step.
    """
    fit = estimate(LOGIT, FAIR, formula="any ~ age + I(age**2) + educ * faith", correction="model")
    margins = fit.margins()
    assert margins.names == ("age", "educ", "faith[T.none]", "faith[T.some]")
    close(margins.theta, [0.0130382419, -0.0186155871, 0.317712748, 0.1975866353])
    close(margins.stderr[2:], [0.0604680185, 0.0435168267], 1e-5)


def test_margins_are_the_derivative_that_jax_finds():
    frame = FAIR.assign(young=1 * (FAIR.yrs_married < 5))
    text = "any ~ center(age) * young + np.log(age) + scale(educ) + I(educ > 14)"
    fit = estimate(LOGIT, frame, formula=text, weights="occupation")
    educ = (frame.educ - frame.educ.mean()) / frame.educ.std()
    weight = (frame.occupation / frame.occupation.sum()).to_numpy()

    def average(b, shift, young):
        age = frame.age.to_numpy() + shift
        eta = b[0] + (b[1] + b[6] * young) * (age - frame.age.mean()) + b[2] * young
        eta += b[3] * jax.numpy.log(age) + b[4] * educ.values + b[5] * (frame.educ.values > 14)
        return weight @ jax.nn.sigmoid(eta)

    @jax.jit
    def effects(b):
        slopes = [jax.grad(average, 1)(b, 0.0, young) for young in (frame.young.values, 0, 1)]
        return jax.numpy.array([slopes[0], average(b, 0, 1) - average(b, 0, 0), *slopes[1:]])

    expected, found = fit.delta(effects), fit.margins()
    assert found.names == ("age", "young") and "No effect is given for educ" in repr(found)
    close(found.theta, expected.theta[:2])
    close(found.cov, expected.cov[:2, :2])
    at = fit.margins("age", at={"young": [0, 1]})
    assert at.names == ("age, young=0", "age, young=1")
    close(at.cov, expected.cov[2:, 2:])
    with pytest.raises(ValueError, match=r"`I\(educ > 14\)` jumps"):
        fit.margins("educ")


def test_a_splines_margin_reaches_the_ends_of_its_range():
    cubic = estimate(OLS, FAIR, formula="affairs ~ age + I(age**2) + I(age**3)")
    spline = estimate(OLS, FAIR, formula="affairs ~ bs(age, df=3)")
    _, a, b, c = np.asarray(cubic.theta)
    close(spline.margins().theta, np.mean(a + 2 * b * FAIR.age + 3 * c * FAIR.age**2))
    with pytest.raises(ValueError, match="jumps"):
        estimate(OLS, FAIR, formula="affairs ~ np.floor(educ / 2) + age + children").margins("educ")


def test_a_hand_written_equation_gets_the_same_result():
    built_in, own = (estimate(H, FAIR, formula=f"any ~ {RIGHT}") for H in (LOGIT, logit_H))
    assert own.names == built_in.names and own.loglik is None
    close(own.cov, built_in.cov)
    close(own.wald(term="faith").statistic, built_in.wald(term="faith").statistic)
    close(own.predict(kind="linear"), built_in.predict(kind="linear"))
    close(own.margins(kind=jax.nn.sigmoid).cov, built_in.margins().cov)
    with pytest.raises(ValueError, match=r"kind=jax\.nn\.sigmoid"):
        own.predict()


def test_instruments_for_two_stages_and_for_gmm():
    frame = FAIR.assign(age=FAIR.age.mask(FAIR.index == 3))
    text, kept = "affairs ~ age + [educ ~ occupation + occupation_husb]", frame.dropna()
    X = sm.add_constant(kept[["age", "educ"]]).to_numpy()
    Z = sm.add_constant(kept[["age", "occupation", "occupation_husb"]]).to_numpy()
    projected = Z @ np.linalg.lstsq(Z, X)[0]
    fit = estimate(OLS, frame, formula=text)
    assert fit.names == ("Intercept", "age", "educ") and fit.loglik is None
    close(fit.theta, np.linalg.lstsq(projected, kept.affairs)[0])
    close(fit.residuals(), kept.affairs - X @ np.asarray(fit.theta))

    def moments(row, theta):
        x, y, z = row
        return z * (y - x @ theta)

    found = jaxroot.gmm(moments, frame, formula=text, clusters="town")
    expected = jaxroot.gmm(moments, (X, kept.affairs.values, Z), np.zeros(3), clusters=kept.town)
    assert isinstance(found, jaxroot.Estimate) and isinstance(expected, jaxroot.Estimate)
    assert found.names == fit.names and list(found.dropped) == [3] and "J = " in repr(found)
    close(found.cov, expected.cov)
    close(found.j_statistic, expected.j_statistic)


def test_panels_and_bootstraps_are_reached_by_name():
    frame = sm.datasets.grunfeld.load_pandas().data.sample(frac=1, random_state=0)
    text, panel = "invest ~ value + capital", frame.set_index(["firm", "year"])
    fit = estimate(OLS, panel, formula=text, groups="firm", time="year", lags=2, correction="HC0")
    ordered = frame.sort_values(["firm", "year"])
    options = {"groups": pd.factorize(ordered.firm)[0], "maxlags": 2, "use_correction": False}
    assert_like(fit, smf.ols(text, ordered).fit(cov_type="nw-panel", cov_kwds=options))
    with pytest.raises(ValueError, match="as a panel does"):
        estimate(OLS, panel, formula=text, lags=2)

    fit = estimate(OLS, frame, formula=text, clusters="firm")
    model, data = models.least_squares(intercept=True), (frame[["value", "capital"]], frame.invest)
    expected = jaxroot.bootstrap(model, data, fit, clusters=frame.firm, wild="webb")
    assert fit.bootstrap(wild="webb").names == fit.names
    close(fit.bootstrap(wild="webb").pvalue, expected.pvalue)
