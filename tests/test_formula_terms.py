"""The terms that are fitted are those that were written, or the formula is refused."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from test_formulas import design

from jaxroot import SolveError, estimate, load, models

close, OLS = np.testing.assert_allclose, models.least_squares()
RNG, N = np.random.default_rng(5), 180
FRAME = pd.DataFrame(RNG.uniform(1, 3, (N, 4)), columns=["y", "x", "z", "w"])
FRAME["z"] += FRAME.x
PANEL = FRAME.assign(unit=np.arange(N) // 6, t=np.arange(N) % 6, n=RNG.poisson(2 * FRAME.x))
PANEL = PANEL.assign(treated=1 * (PANEL.unit < 12), fate=np.where(PANEL.n > 3, "died", "lived"))


@pytest.mark.parametrize(
    "name", ["1", "0", ".", "class", "\N{MICRO SIGN}g", "m²", "a:b", "it's", "x_hat", "log", "a.b"]
)
def test_any_name_serves_anywhere(name, tmp_path):
    frame = FRAME[["y", "w"]].assign(**{name: FRAME.x})
    close(design("y ~ .", frame)[1][:, 1:], FRAME[["w", "x"]])
    assert design(f"np.log(`{name}`) ~ .", frame)[0].names == ("Intercept", "y", "w")
    close(design(f"y ~ 0 + `{name}` + `{name}`:w", frame)[1], np.c_[FRAME.x, FRAME.x * FRAME.w])
    estimate(OLS, frame, formula=f"y ~ center(log(`{name}`))").save(tmp_path / "fit.npz")
    line = np.polyfit(np.log(FRAME.x), FRAME.y, 1)
    close(load(tmp_path / "fit.npz").predict({name: [2.0]}), np.polyval(line, np.log(2)))


def test_a_variable_may_share_its_name_with_a_transform():
    _, X = design("y ~ 0 + I(center(x) - center)", FRAME, center=2.0)
    close(X[:, 0], FRAME.x - FRAME.x.mean() - 2)


def test_a_power_of_one_factor_is_a_power():
    formula, X = design("y ~ 0 + x**2 + np.log(z)^3 + (x + w)**2", FRAME)
    assert formula.names == ("I(x ** 2)", "I(np.log(z) ** 3)", "x", "w", "x:w")
    close(X[:, :2], np.c_[FRAME.x**2, np.log(FRAME.z) ** 3])


@pytest.mark.parametrize("right", [". + [x ~ z]", ". - z + [x ~ z]", "w + [x ~ .]"])
def test_a_dot_leaves_out_what_is_in_the_brackets(right):
    X, Z = (np.c_[np.ones(N), FRAME[["w", name]]] for name in "xz")
    fit = estimate(OLS, FRAME, formula=f"y ~ {right}")
    close(fit.theta, np.linalg.solve(Z.T @ X, Z.T @ FRAME.y), 1e-7)


@pytest.mark.parametrize("flag", ["treated", "C(treated)"])
def test_an_event_study_leaves_out_the_period_that_is_named(flag):
    fit = estimate(OLS, PANEL, formula=f"y ~ {flag}:C(t, contr.treatment(2)) | unit + t")
    leads = [PANEL.treated * (PANEL.t == period) for period in (0, 1, 3, 4, 5)]
    X = np.column_stack([*leads, pd.get_dummies(PANEL.unit), pd.get_dummies(PANEL.t)])
    close(fit.theta, np.linalg.lstsq(X, PANEL.y)[0][:5], 1e-7)
    assert len(estimate(OLS, PANEL, formula="y ~ x:C(t) | unit + t").names) == 6


@pytest.mark.parametrize("effects", [["unit"], ["unit", "t"]])
@pytest.mark.parametrize(("model", "peer"), [(OLS, smf.ols), (models.poisson(), smf.poisson)])
def test_effects_with_no_slopes(effects, model, peer, tmp_path):
    frame = PANEL.drop(index=[3, 20])
    fit = estimate(model, frame, formula=f"n ~ 1 | {' + '.join(effects)}", clusters="unit")
    expected = peer(f"n ~ {' + '.join(f'C({name})' for name in effects)}", frame).fit(disp=0)
    fit.save(tmp_path / "fit.npz")
    for one in fit, load(tmp_path / "fit.npz"):
        assert not one.names and one.to_frame().empty and "no slopes" in repr(one)
        assert list(one.effects) == effects and one.n == len(frame)
        close(one.predict(PANEL), expected.predict(PANEL), 1e-6)
        close(one.loglik, expected.llf)


def test_the_base_of_an_outcome_is_the_one_named():
    fit = estimate(models.logistic(), PANEL, formula="C(fate, contr.treatment('lived')) ~ x")
    close(fit.theta, smf.logit("I(1 * (n > 3)) ~ x", PANEL).fit(disp=0).params, 1e-6)
    assert "event is fate = 'died'" in repr(fit)


@pytest.mark.parametrize("name", ["x", "treated"])
def test_margins_move_a_column_that_is_the_offset_too(name):
    fit = estimate(models.poisson(), PANEL, formula="n ~ x + treated", offset=name)
    same = estimate(models.poisson(), PANEL, formula="n ~ x + treated")
    close(fit.margins().theta, same.margins().theta, 1e-6)
    close(fit.margins().cov, same.margins().cov, 1e-6)


def test_margins_of_many_variables_share_their_products_with_the_design(monkeypatch):
    monkeypatch.setattr("jaxroot.estimation.formulas.margins._HELD", 2 * N)
    text = "n ~ x + z + w + treated + y"
    found = estimate(models.poisson(), PANEL, formula=text, correction="model").margins()
    expected = smf.poisson(text, PANEL).fit(disp=0, tol=1e-12).get_margeff(dummy=True)
    close(found.theta, expected.margeff, 1e-6)
    close(found.stderr, expected.margeff_se, 1e-5)


def test_rows_that_are_split_at_every_event_may_use_their_times():
    rows = PANEL.assign(start=PANEL.t, stop=PANEL.t + 1, event=PANEL.n > 6)
    fits = [
        estimate(models.cox(), rows, formula=f"Surv(start, stop, event) ~ x + x:{time}")
        for time in ("start", "stop")
    ]
    close(fits[0].theta[1], fits[1].theta[1], 1e-6)


@pytest.mark.parametrize(
    ("model", "text", "options", "message"),
    [
        (OLS, "y - z ~ x", {}, r"arithmetic inside I\(...\)"),
        (OLS, "y ~ x - z", {}, r"write I\(... - z\)"),
        (OLS, "y ~ I(x > 2 & treated)", {}, r"go before comparisons.*\(a > 0\) &"),
        (OLS, "y ~ I(x > 2 and z > 3)", {}, r"Write conditions as \(a > 0\) &"),
        (OLS, "y ~ x * x", {}, r"write I\(x\*\*2\)"),
        (OLS, "y ~ . - zz", {}, "no column 'zz'"),
        (OLS, "y ~ x | .", {}, "A dot cannot stand for absorbed"),
        (OLS, "y ~ [x ~ [z ~ w]]", {}, "cannot be nested"),
        (OLS, "y ~ x:y", {}, "on both sides"),
        (OLS, "y ~ [x ~ y]", {}, "on both sides"),
        (OLS, "y ~ x + w + [x ~ z]", {}, "`x` stands outside the brackets"),
        (OLS, "y ~ I(x**2) + [x ~ z]", {}, "stands outside the brackets"),
        (OLS, "y ~ w + [x ~ x + z]", {}, "its own instrument"),
        (OLS, "y ~ x + Intercept", {}, "Two coefficients would be named 'Intercept'"),
        (OLS, "y ~ x", {"clusters": "unit:t"}, r"give a list: \['unit', 't'\]"),
        (models.logistic(), "C(fate, contr.sum) ~ x", {}, "cannot apply to this outcome"),
        (models.aipw(), "y ~ x + treated", {"treatment": "treated"}, "is the treatment"),
        (models.cox(), "Surv(y, treated) ~ x:np.log(y)", {}, "part of the outcome.*split each"),
        (models.cox(), "Surv(y, treated) ~ x", {"strata": ["unit", "t"]}, "is one column"),
    ],
)
def test_refusals_say_how_to_write_it(model, text, options, message):
    with pytest.raises(ValueError, match=message):
        estimate(model, PANEL.assign(Intercept=PANEL.w), formula=text, **options)


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (models.poisson(), "n ~ x | unit"),
        (models.poisson(), "n ~ x"),
        (models.negative_binomial(), "n ~ x"),
        (models.gee("poisson"), "n ~ x"),
    ],
)
def test_an_exposure_that_is_not_logged_is_blamed(model, text):
    groups = "unit" if model.needs else None
    with pytest.raises(SolveError, match="log of an exposure"):
        estimate(model, PANEL, formula=text, offset=1e4 * PANEL.w, groups=groups)
