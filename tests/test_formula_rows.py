"""What a formula learns, it learns from the rows that count; and lags stay within units."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from formulaic.transforms import stateful_transform

from jaxroot import Stream, estimate, load, models
from jaxroot.estimation.reading import Request

close, OLS = np.testing.assert_allclose, models.least_squares()
RNG, N = np.random.default_rng(3), 120
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=N),
        "x": RNG.normal(size=N),
        "u": RNG.uniform(1, 5, N),
        "g": RNG.choice(["a", "b", "c"], N),
        "count": RNG.integers(0, 5, N),
        "firm": np.arange(N) // 6,
        "year": 2000 + np.arange(N) % 6,
    }
)


@stateful_transform
def less_median(x, _state):
    return x - _state.setdefault("median", np.median(x))


def read(text, table, H=OLS, lags=None, **roles):
    """The design of the rows that are kept, by their labels; and all that was read."""
    reading = Request(H, table, None, text, roles, "drop", lags, None, globals()).read()
    parts = [(reading.formula.encode(frame).X, frame.labels) for frame in reading.sample.frames]
    return pd.concat(pd.DataFrame(*part) for part in parts), reading


def formulaics(right, rows):
    X = formulaic.model_matrix(right, rows, context=globals()).iloc[:, 1:]
    return X[~X.index.duplicated()]


def in_batches(frame):
    return Stream(lambda: (frame[start:stop] for start, stop in [(0, 1), (1, 50), (50, N)]))


LEARNERS = [
    *["center(x) * g", "scale(x)", "scale(x, center=2)", "standardize(x)", "poly(u, 3)"],
    *["bs(u, df=6)", "cr(u, df=4, constraints='center')", "cc(u, df=3)", "less_median(x)"],
]
STATISTICS = ["I(x - x.mean())", "I(x > np.median(x))", "x.rank(pct=True)", "C(pd.qcut(u, 3))"]


@pytest.mark.parametrize("right", LEARNERS + STATISTICS)
def test_constants_are_those_of_the_repeated_and_remaining_rows(right):
    frame = FRAME.assign(y=FRAME.y.mask(FRAME.x > 1), z=np.where(FRAME.u > 4.5, -1, FRAME.u))
    left = frame[frame.y.notna() & (frame.z > 0)]
    text = f"{right} + np.log(z)"
    expected = formulaics(text, left.loc[left.index.repeat(left["count"])])
    for table in [frame, in_batches(frame)][: 1 + (right in LEARNERS)]:
        X, _ = read(f"y ~ {text}", table, frequency="count")
        close(X.loc[expected.index], expected, atol=1e-12)
    expected = formulaics(text, left[left["count"] > 0])
    close(read(f"y ~ {text}", frame, weights="count")[0].loc[expected.index], expected, atol=1e-12)


def test_counts_that_cannot_be_written_out():
    counts = 1e9 * FRAME.u + 0.5
    X, _ = read("y ~ center(x)", FRAME, frequency=counts)
    close(X[0], FRAME.x - np.average(FRAME.x, weights=counts))
    with pytest.raises(ValueError, match="as often as it counts"):
        read("y ~ less_median(x)", FRAME, frequency=counts)


def test_trials_count_as_rows():
    frame = FRAME.assign(wins=FRAME["count"] // 2, losses=FRAME["count"] - FRAME["count"] // 2)
    expected = frame.x - np.average(frame.x, weights=frame["count"])
    close(read("cbind(wins, losses) ~ center(x)", frame, models.logistic())[0][0], expected)
    close(read("wins ~ center(x)", frame, models.logistic(), trials="count")[0][0], expected)


@pytest.mark.parametrize("right", ["scale(np.log(x))", "cr(np.log(x), df=3, constraints='center')"])
def test_a_value_that_is_undefined_spoils_only_its_row(right):
    expected = formulaics(right, FRAME[FRAME.x > 0])
    for table in FRAME, in_batches(FRAME):
        X, reading = read(f"y ~ {right}", table)
        close(X, expected, atol=1e-12)
        assert list(reading.sample.missing_rows.dropped) == list(FRAME.index[FRAME.x <= 0])


@pytest.mark.parametrize("convert", [lambda frame: frame, in_batches])
def test_a_level_with_no_weight_has_no_coefficient(convert):
    frame = FRAME.assign(w=FRAME.u * (FRAME.g != "a") * (FRAME.x < 1))
    fit = estimate(OLS, convert(frame), formula="y ~ g + x", weights="w", clusters="firm")
    rest = estimate(OLS, frame[frame.w > 0], formula="y ~ g + x", weights="w", clusters="firm")
    assert fit.names == rest.names == ("Intercept", "g[T.c]", "x") and fit.n == rest.n
    close(fit.cov, rest.cov)
    close(fit.margins().theta, rest.margins().theta)
    # The other rows of weight zero keep their places.
    assert list(fit.dropped) == list(frame.index[frame.g == "a"])
    close(fit.predict(), rest.predict(frame[frame.g != "a"]))
    assert "for having no weight" in repr(fit) and "missing" not in repr(fit)


@pytest.mark.parametrize(("model", "y"), [(OLS, "y"), (models.poisson(), "count")])
def test_rows_that_the_effects_drop_teach_nothing(model, y):
    frame = FRAME.copy()
    frame.loc[:2, "firm"], frame.loc[0, "g"] = [100, 101, 102], "A"
    frame.loc[frame.firm == 5, "count"] = 0
    rest = frame[3:] if y == "y" else frame[3:].query("firm != 5")
    fit, other = (estimate(model, t, formula=f"{y} ~ scale(x) + g | firm") for t in (frame, rest))
    assert fit.names == other.names and set(fit.dropped) == set(frame.index) - set(rest.index)
    close(fit.theta, other.theta, 1e-7)
    assert "1 row dropped for having no weight" in repr(fit) and "missing" not in repr(fit)


def filled(x):
    return x.fillna(0)


def test_a_formula_may_fill_in_its_own_missing_values(tmp_path):
    frame = FRAME.assign(x=FRAME.x.mask(FRAME.u < 2), g=FRAME.g.mask(FRAME.u > 4))
    for text in (
        *["x.fillna(0)", "np.nan_to_num(x)", "np.where(x.isna(), 0, x)", "filled(x)"],
        "np.where(u < 2, 0, x)",
    ):
        close(read(f"y ~ {text}", frame)[0][0], frame.x.fillna(0), err_msg=text)
    close(read("y ~ C(g.fillna('z'))", frame)[0][2], frame.u > 4)
    for text in "I(x > 0)", "I(g.fillna('a').eq('a') * (x > 0))":  # neither can tell
        assert list(read(f"y ~ {text}", frame)[0].index) == list(frame.index[frame.u >= 2])
    (fit := estimate(OLS, frame, formula="y ~ x.fillna(0) + x.isna()")).save(tmp_path / "fit.npz")
    close(load(tmp_path / "fit.npz").predict({"x": [None]}), frame.y[frame.u < 2].mean())
    close(fit.margins().theta, fit.theta[1] * (frame.u >= 2).mean())


def capped(x):
    return x.clip(upper=x.mean() + 6 * x.std())  # which changes no fitted row


def lumped(g):
    return g.where(g.map(g.value_counts()) > 2, "rare")


@pytest.mark.parametrize(
    "right",
    [
        *["np.where(x > x.quantile(0.99), 0, x)", "x.fillna(x.mean())", "capped(x)", "lumped(g)"],
        *["I(x.groupby(g).transform('mean'))", "x.cumsum()", "C(pd.cut(x, 3, labels=False))"],
    ],
)
def test_new_rows_never_use_their_own_statistics(right):
    with pytest.raises(ValueError, match="depends on other rows"):
        read(f"y ~ {right}", FRAME)[1].formula.read(FRAME, None)
    with pytest.raises(ValueError, match="depends on other rows"):
        read(f"y ~ {right}", in_batches(FRAME))


PANEL = FRAME.drop(index=[8, 27]).assign(x=FRAME.x.mask(FRAME.index == 40))
PANEL = PANEL.sample(frac=1, random_state=0)
DATED = PANEL.assign(year=pd.to_datetime(PANEL.year.astype(str), format="%Y"))


def earlier(column, periods):
    values = dict(zip(zip(PANEL.firm, PANEL.year + periods, strict=True), column, strict=True))
    return np.array([values.get(key, np.nan) for key in zip(PANEL.firm, PANEL.year, strict=True)])


@pytest.mark.parametrize(
    ("table", "effects", "options"),
    [
        (PANEL, "", {"groups": "firm", "time": "year"}),
        (PANEL, "", {"groups": "firm", "time": "year", "lags": 1}),
        (PANEL, "", {"groups": PANEL.firm.to_numpy(), "time": PANEL.year.to_numpy()}),
        (PANEL, "| firm + year", {"time": "year", "lags": 1}),
        (DATED, "", {"clusters": "firm", "time": "year"}),
        (PANEL.set_index(["firm", "year"]), "| firm", {}),
        (PANEL.set_index(["year", "firm"]), "", {"groups": "firm"}),
        (DATED.set_index(["year", "firm"]), "", {}),
    ],
)
def test_lags_follow_units_and_periods(table, effects, options):
    X, reading = read(f"y ~ lag(x) + lag(u, -2) + I(lag(x) > 0) {effects}", table, **options)
    expected = np.c_[earlier(PANEL.x, 1), earlier(PANEL.u, -2), earlier(PANEL.x, 1) > 0]
    close(X, expected[~np.isnan(expected).any(axis=1)])
    assert "lag() runs within each" in reading.notes[-1]


def test_a_lag_in_a_fit():
    fit = estimate(
        OLS, PANEL, formula="y ~ center(lag(x)) + lag(x > 0)", groups="firm", time="year"
    )
    x = earlier(PANEL.x, 1)
    x, y = x[~np.isnan(x)], PANEL.y[~np.isnan(x)]
    close(fit.theta, np.linalg.lstsq(np.c_[np.ones(len(x)), x - x.mean(), x > 0], y)[0])


@pytest.mark.parametrize(
    ("table", "text", "options", "message"),
    [
        (FRAME, "y ~ lag(x) | firm", {}, "from one unit into the next.*`groups=`"),
        (FRAME, "y ~ lag(x)", {"clusters": "firm"}, "from one unit into the next"),
        (FRAME.set_index(["year", "firm"]), "y ~ lag(x)", {}, "from one unit into the next"),
        (FRAME, "y ~ lag(x)", {"time": "year"}, "2000 is repeated"),
        (FRAME, "y ~ lag(x)", {"time": "year", "groups": "g"}, "repeated within `g`"),
    ],
)
def test_a_lag_in_a_panel_that_is_not_described(table, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, table, **options)
