"""Columns of a formula that the others determine."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose as close

import jaxroot
from jaxroot import estimate, models

OLS, rng = models.least_squares(), np.random.default_rng(0)
FRAME = pd.DataFrame(rng.normal(size=(240, 4)), columns=["x", "w", "z", "noise"]).assign(
    firm=np.repeat(np.arange(20), 12),
    year=np.tile(np.arange(2001, 2013), 20),
    y=lambda d: d.x + d.noise,
    flag=lambda d: 1 * (d.y > 0),
    time=lambda d: np.exp(d.y),
    both=lambda d: 0.1 * d.x - d.w / 3 + 7,
    born=lambda d: 1900 + d.firm**2 % 17,
    age=lambda d: d.year - d.born,
    one=1,
)


def reloaded(fit, folder):
    fit.save(folder / "fit.npz")
    return jaxroot.load(folder / "fit.npz")


@pytest.mark.parametrize(
    ("model", "text", "extra", "options"),
    [
        (OLS, "y ~ x + w {} + z", ["both", "one"], {}),
        (OLS, "y ~ x {} | firm + year", ["born", "age"], {"clusters": "firm"}),
        (OLS, "y ~ x {} | firm[year]", ["age"], {}),
        (OLS, "y ~ [x ~ noise] + z {}", ["I(2 * z)"], {}),
        (models.logistic(), "flag ~ x + w {}", ["both"], {}),
        (models.cox(), "Surv(time, one) ~ x {}", ["born"], {"strata": "firm"}),
    ],
)
def test_the_fit_is_that_without_them(model, text, extra, options, tmp_path):
    plain = estimate(model, FRAME, formula=text.format(""), **options)
    fit = estimate(model, FRAME, formula=text.format("+ " + " + ".join(extra)), **options)
    for one in fit, reloaded(fit, tmp_path):
        frame = one.to_frame()
        assert frame.loc[extra, ["estimate", "stderr"]].isna().all(axis=None)
        close(frame.drop(extra), plain.to_frame(), 1e-7)
        close(one.predict(FRAME), plain.predict(), 1e-7)
        close(one.wald("x = 1").pvalue, plain.wald("x = 1").pvalue, 1e-7)
        close(one.wald().statistic, plain.wald().statistic, 1e-7)
        assert f"{', '.join(extra)}." in str(one).partition("Left out")[2]


def test_what_depends_on_them_is_refused(tmp_path):
    fit = estimate(OLS, FRAME, formula="y ~ x + w + both + age + z | firm + year")
    plain = estimate(OLS, FRAME, formula="y ~ x + w + z | firm + year")
    close(fit.score_interval(4), plain.score_interval("z"))
    for one in fit, reloaded(fit, tmp_path):
        close(one.predict(FRAME.assign(z=9.0)), plain.predict(FRAME.assign(z=9.0)))
        assert one.margins(data=FRAME).names == ("z",)
        for column in "x", "age":
            moved = FRAME.assign(**{column: FRAME[column] + 1e-3 * (FRAME.index == 5)})
            with pytest.raises(ValueError, match=r"row 5 depends.*'both', 'age'"):
                one.predict(moved)
            with pytest.raises(ValueError, match=f"effect of {column} depends"):
                one.margins(column, data=FRAME)
        for test in {"restriction": "x = both"}, {"term": "both"}:
            with pytest.raises(ValueError, match="both was left out"):
                one.wald(**test)
        with pytest.raises(ValueError, match=r"function depends.*'both'"):
            one.delta(lambda b: b["x"] / b["both"])
    with pytest.raises(jaxroot.SolveError):
        jaxroot.solve(OLS, (FRAME[["one", "x", "w", "both"]].to_numpy(float), FRAME.y))


def test_they_are_left_out_with_a_start_and_with_missing_rows():
    frame = FRAME.assign(z=FRAME.z.mask(FRAME.index < 9))
    plain = estimate(OLS, frame, formula="y ~ x + z")
    fit = estimate(OLS, frame, np.ones(4), formula="y ~ x + I(x / 7) + z")
    close(fit.theta, np.insert(plain.theta, 2, np.nan))
    close(fit.margins().theta, plain.theta[1:], 1e-6)


def test_a_column_that_is_only_far_from_zero_stays():
    text = "y ~ year + I(year**2) + I(year**3) + I((year - 2006)**2) + I(x + 1e9) + x"
    fit = estimate(OLS, FRAME, formula=text)
    assert [*np.flatnonzero(np.isnan(fit.theta))] == [4, 6]
    centred = estimate(OLS, FRAME, formula="y ~ poly(year, 3) + x")
    close(fit.predict(), centred.predict(), atol=1e-5)


def test_an_empty_cell_has_no_prediction():
    frame = FRAME.assign(a=FRAME.firm % 2, b=FRAME.year % 3)
    seen = (frame.a == 0) | (frame.b < 2)
    fit = estimate(OLS, frame[seen], formula="y ~ C(a) * C(b)")
    close(fit.predict(frame[seen]), frame[seen].groupby(["a", "b"]).y.transform("mean"))
    with pytest.raises(ValueError, match=r"C\(a\)\[T.1\]:C\(b\)\[T.2\]"):
        fit.predict(frame)


def test_a_stored_fit_of_version_4():
    stored = jaxroot.load(Path(__file__).with_name("stored") / "estimate-version-4-trends.npz")
    fit = estimate(OLS, FRAME, formula="y ~ [x ~ w + noise] + age | firm[year]", clusters="firm")
    assert str(jaxroot.table(stored)) == str(jaxroot.table(fit))
    close(stored.predict(FRAME), fit.predict())
    with pytest.raises(ValueError, match="'age'"):
        stored.predict(FRAME.assign(age=0))
