"""What a paper reports beside its estimates, before and after saving."""

import functools
import json
import re

import jax
import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose as close

import jaxroot
from jaxroot import estimate, models, table

OLS, rng = models.least_squares(), np.random.default_rng(2)
FRAME = pd.DataFrame(rng.normal(size=(300, 4)), columns=["u", "w", "z", "v"]).assign(
    region=rng.choice(["north", "south", "far_east"], 300),
    firm=rng.integers(30, size=300),
    weight=rng.integers(1, 4, 300),
    x=lambda d: d.z + d.v / 2 + d.u * np.exp(d.z / 2),
    y=lambda d: d.x + d.w + d.u + rng.normal(size=300),
    a=lambda d: 1 * (d.w + rng.logistic(size=300) > 0),
    flag=lambda d: 1 * (d.w + d.a + rng.logistic(size=300) > 0),
)


@pytest.fixture
def reloaded(tmp_path):
    def again(fit):
        fit.save(tmp_path / "fit.npz")
        return jaxroot.load(tmp_path / "fit.npz")

    return again


@pytest.fixture
def lung(shared):
    folder = shared / "formula" / "lung"
    return pd.read_csv(folder / "data.csv"), json.loads((folder / "checks.json").read_text())


def cells(shown):
    rows = (re.split(r"  +", line) for line in str(shown).splitlines())
    return {name: rest for name, *rest in rows if name}


def test_a_table_for_a_paper(reloaded):
    fits = [
        estimate(OLS, FRAME, formula="y ~ x * C(region)", weights="weight"),
        estimate(OLS, FRAME, formula="y ~ x | firm", clusters="firm"),
        estimate(models.logistic(), FRAME, formula="flag ~ x + region"),
    ]
    labels = {"x": "R&D, 5%", "firm": "Firm"}
    shown = table(fits, keep=["x", "region"], drop="north", labels=labels)
    assert str(shown) == str(
        table(map(reloaded, fits), keep=["x", "region"], drop="north", labels=labels)
    )
    rows = cells(shown)
    assert [*rows][1:4] == ["R&D, 5%", "region: south", "R&D, 5% × region: south"]
    assert rows["Firm effects"] == ["no", "yes", "no"] and rows["clustered by"] == ["Firm"]
    full, bare = (smf.ols(text, FRAME).fit() for text in ("y ~ x + C(firm)", "y ~ C(firm)"))
    weighted = smf.wls("y ~ x * C(region)", FRAME, weights=FRAME.weight).fit()
    assert rows["R²"] == [f"{fit.rsquared:.3f}" for fit in (weighted, full)]
    assert rows["within R²"] == [f"{1 - full.ssr / bare.ssr:.3f}"]
    assert rows["pseudo-R²"] == [f"{smf.logit('flag ~ x + region', FRAME).fit().prsquared:.3f}"]
    latex = table(fits, labels=labels, statistics=["r2"]).to_latex()
    assert all(x in latex for x in (r"\toprule", r"\bottomrule", r"R\&D, 5\%", "R$^2$"))
    assert "observations" not in latex
    for option in "keep", "drop", "statistics":
        with pytest.raises(ValueError, match="wage"):
            table(fits, **{option: ["wage"]})


def test_parameters_with_one_label_share_a_row():
    values = np.arange(9.0)
    fits = [jaxroot.estimate(lambda x, t, k=k: {k: x - t[k]}, values, {k: 0.0}) for k in "ab"]
    lines = str(jaxroot.table(fits, labels={"a": "mean", "b": "mean"})).splitlines()
    assert [x.split() for x in lines if x.startswith("mean")] == [["mean", "4.000", "4.000"]]


def test_first_stages(reloaded, monkeypatch):
    fit = estimate(OLS, FRAME, formula="y ~ w + [x ~ z + v]", correction="HC0")
    first = smf.ols("x ~ w + z + v", FRAME).fit(cov_type="HC0")
    p, V, Q = first.params[2:], first.cov_params().iloc[2:, 2:], first.normalized_cov_params
    Q = np.linalg.inv(Q.iloc[2:, 2:])
    two_step = jaxroot.gmm(OLS, FRAME, formula="y ~ w + [x ~ z + v]")
    for one in fit, reloaded(fit), two_step:
        stage = one.first_stage()["x"]
        close(stage.to_frame().loc[first.params.index].iloc[:, :2], np.c_[first.params, first.bse])
        close(stage.robust_f, first.f_test("z = 0, v = 0").fvalue)
        close(stage.effective_f, p @ Q @ p / np.trace(V @ Q))
        rows = cells(table(one))
        assert rows["first-stage F, x"] == [f"{stage.effective_f:.1f}"]
        assert rows["over-identification J"][0].startswith(f"{two_step.j_statistic:.3f} (p")
    options = {"formula": "y ~ [x ~ z + v] | region", "clusters": "firm"}
    fit = estimate(OLS, FRAME, **options)
    monkeypatch.delattr("jaxroot.inference.instruments._triangle")  # the fit has factored the rows
    stage = fit.first_stage()["x"]
    direct = estimate(OLS, FRAME, **options | {"formula": "x ~ z + v | region"})
    close(stage.to_frame(), direct.to_frame(), 1e-6)
    with pytest.raises(ValueError, match="needs least squares with instruments"):
        direct.first_stage()


def test_kaplan_meier_as_in_r(lung, reloaded):
    frame, expected = lung[0], lung[1]["kaplan_meier"]
    fit = estimate(models.kaplan_meier(expected["times"]), frame, formula=expected["formula"])
    curve = reloaded(fit).survival(frame[:1], expected["times"], level=0.95)
    for found in (fit.theta, fit.stderr), (curve["estimate"].iloc[0], curve["stderr"].iloc[0]):
        close(found, [expected["survival"], expected["stderr"]], 1e-10)


def test_kaplan_meier_by_group_and_on_split_rows(lung):
    frame, model = lung[0].assign(start=0.0, id=range(228)), models.kaplan_meier([100, 365])
    frame = frame.assign(event=frame.event * (frame.age < 75), old=frame.age >= 75)
    fit = estimate(model, frame, formula="Surv(time, event) ~ old")
    young = estimate(model, frame[~frame.old], formula="Surv(time, event) ~ 1")
    close(fit.theta, [*young.theta, 1, 1])
    close(fit.cov, np.pad(young.cov, (0, 2)))
    halves = frame.assign(time=frame.time / 2, event=0), frame.assign(start=frame.time / 2)
    split = functools.partial(
        estimate, model, pd.concat(halves), formula="Surv(start, time, event) ~ old"
    )
    for one in split(), split(clusters="id", correction="HC0"):
        close(one.cov, fit.cov, atol=1e-14)
        close(*(x.survival(frame[:9], [200], level=0.9)["stderr"] for x in (one, fit)))


def test_greenwoods_errors_with_late_entry():
    rows = {"start": [0, 0, 0, 1.5, 1.5], "stop": [1, 2, 4, 3, 4], "event": [1, 1, 0, 1, 0]}
    fit = estimate(models.kaplan_meier([3]), rows, formula="Surv(start, stop, event) ~ 1")
    at_risk = np.array([3, 4, 3])
    S = np.prod(1 - 1 / at_risk)
    close([fit.theta, fit.cov[0]], [[S], [S**2 * np.sum(1 / at_risk / (at_risk - 1))]])


@pytest.mark.long
def test_kaplan_meier_traces_and_has_no_error_at_zero():
    time, event = np.array([1.0, 2, 2, 3, 4, 6]), np.array([1, 1, 0, 1, 0, 1])
    model, weight = models.kaplan_meier([0.5, 3, 6]), np.array([1.0, 2, 3, 1, 2, 1])

    def by_hand(weight):
        steps = [1 - weight @ ((time == t) * event) / (weight @ (time >= t)) for t in (1, 2, 3)]
        return steps[0] * steps[1] * steps[2]

    def solved(weight):
        return jaxroot.solve(model, jaxroot.Weighted((time, event), sampling=weight)).theta[1]

    value, slopes = jax.value_and_grad(by_hand)(weight)
    traced = jax.jit(jax.value_and_grad(solved))(weight)
    close(np.append(*traced), np.append(value, slopes), atol=1e-12)
    fit = estimate(model, (time, event), weights=weight)
    close([fit.theta, fit.stderr], [[1, value, 0], [0, np.linalg.norm(weight * slopes), np.nan]])


def test_proportional_hazards_as_in_r(lung, reloaded):
    frame, expected = lung[0], lung[1]["proportional_hazards"]
    fit = estimate(models.cox(), frame, formula=expected["formula"])
    pvalues = scipy.stats.chi2.sf(expected["statistic"], expected["df"])
    for one in fit, reloaded(fit):
        close(one.proportional_hazards().T, [expected["statistic"], expected["df"], pvalues], 1e-6)
    # From lifelines 0.30's compute_residuals.
    close(fit.residuals(kind="schoenfeld").abs().sum(), [1185.619278, 70.665764], 1e-6)
    halves = frame.assign(start=0, time=frame.time / 2, event=0), frame.assign(start=frame.time / 2)
    fit = estimate(models.cox(), pd.concat(halves), formula="Surv(start, time, event) ~ age + sex")
    close(fit.proportional_hazards().statistic, expected["statistic"], 1e-6)
    # Two like strata hold the same evidence twice.
    twice = pd.concat([frame.assign(part=0), frame.assign(part=1, age=frame.age + 50)])
    fit = estimate(models.cox(), twice, formula=expected["formula"], strata="part")
    close(fit.proportional_hazards().statistic / 2, expected["statistic"], 1e-6)


def test_margins_by_group_and_as_ratios():
    fit = estimate(models.logistic(), FRAME, formula="flag ~ a * w + region")
    south = FRAME[FRAME.region == "south"]
    close(fit.margins(by="region")["w, region=south"], fit.margins("w", data=south)["w"])

    def means(beta):
        etas = (beta[0] + a * beta[1] + (beta[2] + a * beta[5]) * south.w.values for a in (0, 1))
        return [(1 / (1 + np.e ** -(eta + beta[4]))).mean() for eta in etas]

    close(fit.margins("a", data=south, contrast="mean").to_frame(), fit.delta(means).to_frame())
    ratio = fit.margins("a", by="region", contrast="ratio")["a, region=south"]
    plain = fit.delta(lambda beta: means(beta)[1] / means(beta)[0]).to_frame().iloc[0]
    close(ratio[["estimate", "stderr"]], plain[["estimate", "stderr"]])
    close(ratio.lower * ratio.upper, ratio.estimate**2)
    ratios = fit.margins("a", by="region", contrast="ratio")
    close(ratios.to_frame(exponentiate=True), ratios.to_frame())
    close(fit.margins(contrast="mean").theta, FRAME.flag.mean())
    with pytest.raises(ValueError, match="did not use `firm`"):
        fit.margins(by="firm")


@pytest.mark.parametrize("among", ["all", "overlap"])
def test_weights_and_balance(among, reloaded):
    fit = estimate(models.ipw(among=among), FRAME, formula="y ~ w + z", treatment="a")
    e, arms = smf.logit("a ~ w + z", FRAME).fit().predict(), [FRAME.a == 1, FRAME.a == 0]
    weights = np.where(FRAME.a, 1 / e, 1 / (1 - e)) * (1 if among == "all" else e * (1 - e))
    close(fit.weights, weights, 1e-6)
    y, w = ([np.average(FRAME[k][arm], weights=weights[arm]) for arm in arms] for k in "yw")
    close(fit.theta["ate" if among == "all" else "ato"], y[0] - y[1], 1e-6)
    by_arm = FRAME.groupby("a").w
    gaps = np.array([by_arm.mean().diff()[1], w[0] - w[1]]) / by_arm.var().mean() ** 0.5
    size = weights[arms[0]].sum() ** 2 / np.sum(weights[arms[0]] ** 2)
    for one in fit, reloaded(fit):
        close(one.balance().loc["w"], [*w, *gaps], atol=1e-6)
        assert f"effective sample size is {size:.0f} of {FRAME.a.sum()} treated" in str(one)
