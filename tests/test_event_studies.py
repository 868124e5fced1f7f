"""Shifts, slopes for each unit, event studies, and the wild bootstrap under two-way effects."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pages
import pandas as pd
import pytest
from numpy.testing import assert_allclose as close

import jaxroot
from jaxroot import Absorbed, estimate, models

OLS, rng = models.least_squares(), np.random.default_rng(1)
PANEL = pd.DataFrame(
    {"firm": np.repeat(np.arange(8), 9), "year": np.tile(np.arange(2001, 2010), 8)}
)
PANEL = PANEL.assign(
    x=rng.normal(size=72),
    w=rng.uniform(0.5, 2, 72),
    t=PANEL.year - 2005,
    treated=PANEL.firm % 2,
    y=lambda d: d.x + d.firm * d.t / 9 + rng.normal(size=72),
    count=lambda d: 1 + rng.poisson(np.exp(1 + d.x / 3)),
).sample(66, random_state=0)


def test_leads_and_differences_follow_the_periods():
    x = PANEL.set_index(["firm", "year"]).x
    at = {k: x.reindex(zip(PANEL.firm, PANEL.year + k, strict=True)).to_numpy() for k in (1, -2)}
    by_hand = estimate(OLS, PANEL.assign(a=at[1], b=PANEL.x - at[-2]), formula="y ~ a + b")
    options = {"formula": "y ~ lead(x) + diff(x, 2)", "groups": "firm", "time": "year"}
    close(estimate(OLS, PANEL, **options).to_frame(), by_hand.to_frame())
    with pytest.raises(ValueError, match=r"`lead` needs one row .* repeated within `firm`, for \d"):
        estimate(OLS, pd.concat([PANEL, PANEL[:1]]), **options)


@pytest.mark.parametrize(
    ("model", "absorbed", "dummies", "options"),
    [
        (OLS, "y ~ x | firm[year]", "y ~ x + C(firm) * t", {}),
        (OLS, "y ~ x | firm[year] + year", "y ~ x + C(firm) * t + C(t)", {"clusters": "firm"}),
        (OLS, "y ~ x | firm[year, w]", "y ~ x + C(firm) * (t + w)", {"weights": "w"}),
        (models.poisson(), "count ~ x | t + firm[year]", "count ~ x + C(firm) * t + C(t)", {}),
    ],
)
def test_slopes_are_those_of_dummies(model, absorbed, dummies, options, tmp_path):
    fit, full = (estimate(model, PANEL, formula=text, **options) for text in (absorbed, dummies))
    close(fit["x"], full["x"], 1e-6)
    assert fit.aic == pytest.approx(full.aic)
    fit.save(tmp_path / "fit.npz")
    new = PANEL.assign(x=1.0, w=3.0)
    close(jaxroot.load(tmp_path / "fit.npz").predict(new), full.predict(new), 1e-6)


def test_slopes_on_many_units_count_by_their_rank(monkeypatch):
    monkeypatch.setattr("jaxroot.absorbed.levels._FACTORED", 0)
    fit = estimate(OLS, PANEL, formula="y ~ x | firm[year] + year", correction="HC1")
    assert fit.df == 66 - 1 - (8 + 8 + 9 - 2)
    trends = estimate(OLS, PANEL, formula="y ~ 1 | firm[year]").effects["firm[year]"]
    close(trends[3], np.polyfit(*PANEL[PANEL.firm == 3][["t", "y"]].to_numpy().T, 1)[0])


@pytest.mark.long
def test_slopes_under_jit():
    ids = {"firm": PANEL.firm, "trend": (PANEL.firm, PANEL.year), "year": PANEL.year}

    def fitted(X):
        data = Absorbed((X, PANEL["count"].to_numpy(float)), ids)
        found = jaxroot.sandwich(OLS, data, jaxroot.solve(OLS, data), correction="HC1")
        return found.theta, found.cov[0]

    X = PANEL[["x"]].to_numpy()
    close(jax.jit(fitted)(X), fitted(X), 1e-6)


@pytest.mark.parametrize("effects", ["| firm + t", "+ C(firm) + C(t)"])
def test_an_event_study_leaves_out_its_base(effects):
    pytest.importorskip("matplotlib").use("Agg")
    periods = [-4, -3, -2, 0, 1, 2, 3, 4]
    X = [(PANEL.t == k) * PANEL.treated for k in periods]
    X = np.column_stack([*X, pd.get_dummies(PANEL.firm), pd.get_dummies(PANEL.t)])
    text = "y ~ treated:C(t, contr.treatment({})) " + effects
    ax = jaxroot.plot.event_study(estimate(OLS, PANEL, formula=text.format(-1)))
    dots, base = (line.get_xydata() for line in ax.lines[:2])
    close(dots, np.c_[periods, np.linalg.lstsq(X.astype(float), PANEL.y)[0][:8]])
    close(base, [[-1, 0]])
    lengths = np.ptp(ax.collections[0].get_segments(), axis=1)[:, 1]
    assert np.all([bar.get_height() for bar in ax.patches] > 1.2 * lengths)
    jaxroot.extras.require("matplotlib.pyplot", "plot").close(ax.figure)
    with pytest.raises(ValueError, match="base level -9 is not"):
        estimate(OLS, PANEL, formula=text.format(-9))


def test_the_wild_bootstrap_fits_the_periods_effects_again():
    """Against all the 256 draws, each fitted with dummies, on a weighted panel with gaps."""
    D = np.column_stack([pd.get_dummies(PANEL.firm), pd.get_dummies(PANEL.t)]).astype(float)
    signs = np.array([*itertools.product([1, -1], repeat=8)])[:, PANEL.firm]
    root = np.sqrt(PANEL["count"].to_numpy())
    X = np.c_[PANEL.w, PANEL.x, D] * root[:, None]

    def pvalue(slope):
        y = PANEL.y.to_numpy() * root - slope * X[:, 0]
        pulls, null = np.linalg.pinv(X), X[:, 1:] @ np.linalg.lstsq(X[:, 1:], y)[0]
        drawn = null + signs * (y - null)
        sums = (pulls[0] * (drawn - drawn @ pulls.T @ X.T)) @ D[:, :8]
        t = np.abs(drawn @ pulls[0]) / np.linalg.norm(sums, axis=1)
        return np.mean(t >= t[0] * (1 - 1e-9))

    fit = estimate(OLS, PANEL, formula="y ~ w + x | firm + t", clusters="firm", weights="count")
    wild = fit.bootstrap(wild="rademacher")
    assert (wild.pvalue[0], wild.wald("w = 0.7").pvalue) == (pvalue(0), pvalue(0.7))
    for end, outwards in zip(wild.interval(0.9), (-1e-3, 1e-3), strict=True):
        assert pvalue(end[0] + outwards) <= 0.1 < pvalue(end[0] - outwards)


def test_the_recipe_for_staggered_adoption():
    found = pages.run(Path(__file__).parents[1] / "docs" / "panels.md")
    jaxroot.extras.require("matplotlib.pyplot", "plot").close("all")
    wide, first = found["wide"], found["first"]
    for since, effect in zip(found["since"], found["staggered"].theta["effect"], strict=True):
        changes = {g: wide[g + since] - wide[g - 1] for g in (4, 6)}
        each = [x[first == g] - x[first == np.inf].mean() for g, x in changes.items()]
        assert effect == pytest.approx(pd.concat(each).mean())
