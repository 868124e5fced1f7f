"""What `estimate` says of a fit that only looks sound, and of tables with more than it needs."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxroot
from jaxroot import Absorbed, Stream, Weighted, estimate, models

rng, OLS = np.random.default_rng(0), models.least_squares()
ROWS = np.arange(600)
FRAME = pd.DataFrame(
    {
        "person": ROWS // 10,
        "year": 2000 + ROWS % 10,
        "x": rng.normal(size=600),
        "z": rng.normal(size=600),
        "y": rng.normal(size=600),
        "count": rng.poisson(3, 600),
        "people": rng.uniform(5e3, 9e4, 600),
    }
)


def test_an_offset_that_was_not_logged_is_named():
    with pytest.raises(jaxroot.SolveError, match=r"offset whose mean is 4.*give the log"):
        estimate(models.poisson(), (FRAME[["x"]], FRAME["count"]), offset=FRAME.people)


@pytest.mark.parametrize("model", [models.ipw(), models.aipw()])
def test_a_lack_of_overlap_is_reported_with_the_effective_size(model):
    def fit(odds):
        treated = np.random.default_rng(1).random(600) < scipy.special.expit(odds)
        return estimate(model, FRAME, formula="y ~ x", treatment=treated), treated

    poor, treated = fit(4 * FRAME.x)
    chance = sm.Logit(treated, sm.add_constant(FRAME.x)).fit(disp=0).predict()
    kish = [w.sum() ** 2 / (w @ w) for w in (treated / chance, ~treated / (1 - chance))]
    found = re.search(r"overlap fails.*size is (\d+) of .* and (\d+) of", " ".join(poor.remarks))
    assert list(map(int, found.groups())) == list(np.round(kish)) and "overlap" in str(poor)
    assert "overlap" not in str(fit(FRAME.x)[0]) + str(fit(0 * FRAME.x - 3.5)[0])


@pytest.mark.parametrize("model", [OLS, models.poisson(), models.tobit(lower=0), models.cox()])
def test_sampling_weights_give_no_aic(model, tmp_path):
    frame = FRAME.assign(w=1 + ROWS % 3, event=1, time=FRAME.people)
    formula = "Surv(time, event) ~ x" if hasattr(model, "ties") else "count ~ x"
    estimate(model, frame, formula=formula, weights="w").save(tmp_path / "fit")
    for fit in estimate(model, frame, formula=formula, weights="w"), jaxroot.load(tmp_path / "fit"):
        assert fit.aic is None and fit.bic is None and fit.loglik < 0
    repeated = estimate(model, frame.loc[frame.index.repeat(frame.w)], formula=formula)
    assert_allclose(estimate(model, frame, formula=formula, frequency="w").aic, repeated.aic)


def test_sampling_weights_inside_the_data_give_no_aic():
    data = Weighted((FRAME[["x"]], FRAME["count"]), sampling=FRAME.people)
    assert estimate(models.poisson(), data).aic is None
    assert estimate(models.negative_binomial(), Stream(lambda: [data])).aic is None


def test_absorbed_data_takes_weights_but_no_groups():
    data = Absorbed((FRAME[["x"]], FRAME.y), FRAME.person)
    X = np.column_stack([FRAME.x, pd.get_dummies(FRAME.person)]).astype(float)
    wanted = sm.WLS(FRAME.y, X, FRAME.people).fit().params.iloc[:1]
    assert_allclose(estimate(OLS, data, weights=FRAME.people).theta, wanted)
    for groups in None, FRAME.person:
        with pytest.raises(TypeError, match="cannot be absorbed in a fit with groups"):
            estimate(models.gee("gaussian"), data, groups=groups)


def test_columns_that_h_never_reads_are_ignored():
    table = dict(FRAME.assign(note="text", gaps=FRAME.z.where(FRAME.y > 0), firm=ROWS % 7))
    table["firm"] = table["firm"].astype(str)
    for call in estimate, jaxroot.gmm:
        fit = call(lambda row, mean: row["y"] - mean, table, 0.0, clusters="firm")
        assert_allclose([fit.theta, fit.n, *fit.n_clusters], [FRAME.y.mean(), 600, 7])
    used = estimate(lambda row, mean: row["gaps"] - mean, table, 0.0)
    assert_allclose(used.theta, table["gaps"].mean())
    first = estimate(lambda group, mean: group[0]["y"][0] - mean, table, 0.0, groups="person")
    assert_allclose(first.theta, FRAME.y[::10].mean())
