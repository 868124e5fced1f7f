"""Expressions, levels and ids see a table's own values, in the fit and in new rows alike."""

import datetime
from decimal import Decimal
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from formulaic.transforms import C as Factor
from test_formulas import design

from jaxroot import estimate, load, models

close, OLS = np.testing.assert_allclose, models.least_squares()
N, SCHOOL = 120, ["primary", "secondary", "college"]


def draw(rng):
    hours = pd.to_timedelta(rng.integers(0, 72, N), unit="h")
    return pd.DataFrame(
        {
            "y": rng.normal(size=N),
            "x": rng.normal(size=N),
            "u": rng.uniform(1, 5, N),
            "dose": rng.choice([0.1, 0.3, 0.7, 0.9], N).astype(np.float32),
            "k": rng.integers(1, 5, N).astype(rng.choice(["int8", "uint16", "int32", "int64"])),
            "id": 2**60 + rng.integers(0, 10**6, N),
            "flag": rng.random(N) < 0.4,
            "g": rng.choice(["b", "a", "c"], N),
            "school": pd.Categorical(rng.choice(SCHOOL, N), SCHOOL, ordered=True),
            "seen": pd.Timestamp("2021-03-13", tz="America/New_York") + hours,
            "wait": pd.to_timedelta(rng.choice([2, 10, 30], N), unit="D"),
        }
    )


def as_polars(frame):
    return pl.from_pandas(frame).with_columns(pl.col("school").cast(str).cast(pl.Enum(SCHOOL)))


def as_arrow(frame):
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return table.set_column(frame.columns.get_loc("g"), "g", table["g"].dictionary_encode())


TABLES = {
    "pandas": lambda frame: frame,
    "masked": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: as_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": as_polars,
    "arrow": as_arrow,
    "dict": dict,
}
PIECES = """x; g; flag; school; dose; k; C(k); np.log(u); center(u); scale(x); poly(u, 2);
    cr(u, df=3); C(g, contr.sum); C(school, contr.poly); C(k, contr.treatment(3)); C(wait);
    I(dose >= 0.7); I(dose * 10 > 3); I(dose == 0.1); I(id % 7);
    I(id & 3); I(k // 2); I(k ** 2); I(~flag); I(flag & (x > 0)); I(school >= 'secondary');
    I(school.cat.codes); I(g < 'c'); I(seen.dt.hour); C(seen.dt.day); I(seen >= '2021-03-14');
    I(wait.dt.days); I(wait > pd.Timedelta(days=5)); np.where(flag, x, 0); np.maximum(x, u - 3);
    bs(x, df=4); I(k.astype(str) == '2'); C(g, levels=['c', 'a', 'b'])"""
PIECES = [piece.strip() for piece in PIECES.split(";")]


@pytest.mark.parametrize("seed", range(60))
def test_random_formulas_on_random_types_give_formulaics_columns(seed):
    rng = np.random.default_rng(seed)
    frame, convert = draw(rng), list(TABLES.values())[seed % len(TABLES)]
    terms = [
        rng.choice([":", "*"]).join(rng.choice(PIECES, rng.integers(1, 3), replace=False))
        for _ in range(3)
    ]
    right = " + ".join([rng.choice(["0", "1"]), *terms])
    expected = formulaic.model_matrix(right, frame, context={"pd": pd})
    formula, X = design(f"y ~ {right}", convert(frame))
    assert formula.names == tuple(expected.columns)
    close(X, expected.to_numpy(float), 1e-6, 1e-12)  # formulaic multiplies float32 as it is
    # New rows may come from any library, or be typed in.
    other = list(TABLES.values())[rng.integers(len(TABLES))]
    for new in other(frame[5:8].reset_index(drop=True)), frame[5:8].to_dict("list"):
        (rows,) = formula.read(new, None)
        close(formula.encode(rows).X, X[5:8], atol=1e-12)


FRAME = draw(np.random.default_rng(0))


def column(text, table=FRAME, **scope):
    return design(f"y ~ 0 + {text}", table, **scope)[1][:, 0]


def test_flags_add_up_and_integers_never_wrap_round():
    frame = FRAME.assign(big=10**7 * FRAME.k.astype(int), small=FRAME.k.astype(np.uint8))
    flag, high, k = 1 * frame.flag, 1 * (frame.x > 0), frame.k.to_numpy(float)
    for text, expected in {
        "I(flag + (x > 0))": flag + high,
        "I((x > 0) - flag)": high - flag,
        "I(flag + (x > 0) > 1)": flag * high,
        "I(-flag)": -flag,
        "I(small - 3)": k - 3,
        "np.log(small)": np.log(k),
        "I(small ** -1)": 1 / k,
        "I(id - 2 ** 60)": frame.id - 2**60,
        "np.log(big ** 3)": 3 * np.log(1e7 * k),
        "np.power(big, 3)": 1e21 * k**3,
        "big.pow(3)": 1e21 * k**3,
        "cube(big)": 1e21 * k**3,
        "I(seen.dt.year ** 3 + k)": 2021.0**3 + k,
        "I(prices[k])": 10 * k,
    }.items():
        found = column(text, frame, cube=lambda x: x**3, prices=10 * np.arange(5))
        close(found, expected, 1e-14, err_msg=text)


def test_powers_of_float32_keep_their_digits():
    year = (2000 + FRAME.k.astype(int)).astype(np.float32)
    close(column("I(year ** 3)", FRAME.assign(year=year)), year.astype(float) ** 3, 1e-15)


@pytest.mark.parametrize("convert", [lambda t: t.to_pandas(), pl.from_arrow, lambda t: t])
def test_decimals_and_dates(convert):
    price = [Decimal(f"{dose:.1f}") for dose in FRAME.dose]
    firm = [Decimal(10**19 + k) for k in FRAME.k.tolist()]
    day = [datetime.date(2020, 1, k) for k in FRAME.k]
    table = convert(pa.table({"y": FRAME.y, "price": price, "firm": firm, "day": day}))
    scope = {"limit": Decimal("0.7"), "start": datetime.date(2020, 1, 3)}
    close(column("I(price >= limit)", table, **scope), FRAME.dose >= 0.7)
    close(column("I(day >= start)", table, **scope), FRAME.k >= 3)
    formula, X = design("y ~ 0 + C(firm) + C(day)", table)
    close(X, np.c_[pd.get_dummies(FRAME.k), pd.get_dummies(FRAME.k, drop_first=True)])
    (row,) = formula.read({"firm": [10**19 + 2], "day": ["2020-01-04"]}, None)
    close(formula.encode(row).X, [[0, 1, 0, 0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("text", "new", "group"),
    [
        ("I(school >= 'secondary')", {"school": ["college"]}, FRAME.school != "primary"),
        ("I(seen.dt.hour < 12)", {"seen": ["2021-03-13 14:00Z"]}, FRAME.seen.dt.hour < 12),
        ("I(~flag)", {"flag": [0]}, ~FRAME.flag),
        ("I(k & 1)", {"k": [3.0]}, FRAME.k % 2 == 1),
        ("C(dose, contr.treatment(0.3))", {"dose": [0.7]}, FRAME.dose == np.float32(0.7)),
        ("I(dose > 0.1)", {"dose": [0.1, float(np.float32(0.1))]}, FRAME.dose < 0.2),
        ("C(wait)", {"wait": ["240h"]}, FRAME.wait.dt.days == 10),
    ],
)
def test_typed_rows_and_saved_fits_get_the_fitted_types(text, new, group, tmp_path):
    fit = estimate(OLS, FRAME, formula=f"y ~ {text}")
    fit.save(tmp_path / "fit.npz")
    for one in fit, load(tmp_path / "fit.npz"):
        close(one.predict(new), FRAME.y[group].mean())


def test_a_fit_that_was_saved_with_its_columns_as_floats_predicts_as_it_did():
    fit = load(Path(__file__).parent / "stored" / "estimate-version-2-floats.npz")
    assert fit.names[1:] == ("I(a + b)", "I(dose > 0.1)", "C(size)[T.0.699999988079071]")
    new = pd.DataFrame({"a": [True], "b": [True], "dose": [0.1], "size": [0.7]})
    new = new.astype({"dose": np.float32, "size": np.float32})
    close(fit.predict(new), np.dot(fit.theta, [1, 1, 1, 1]))


def test_margins_follow_the_order_of_categories():
    fit = estimate(OLS, FRAME, formula="y ~ I(school >= 'secondary')")
    assert fit.margins().names == ("school[T.secondary]", "school[T.college]")
    close(fit.margins().theta, [fit.theta[1]] * 2)
    with pytest.raises(ValueError, match="'phd', a level that the fit has not seen"):
        fit.predict({"school": ["phd"]})


def test_formulaics_own_C_keeps_its_arguments_under_any_name():
    text = "y ~ Factor(g, contr.treatment('b'), levels=['c', 'b', 'a'])"
    _, X = design(text, FRAME, Factor=Factor)
    close(X[:, 1:], np.c_[FRAME.g == "c", FRAME.g == "a"])


def test_an_expression_cannot_write_to_the_table(tmp_path):
    def floored(x):
        x[x < 0] = 0
        return x

    frame, arrays = FRAME.copy(), {name: FRAME[name].to_numpy().copy() for name in "xyu"}
    for table in frame, arrays:
        close(design("y ~ floored(x) + x", table, floored=floored)[1][:, 2], FRAME.x)
        estimate(OLS, table, formula="y ~ np.log(u, out=u)").save(tmp_path / "fit.npz")
        load(tmp_path / "fit.npz").predict(table)
        assert all(np.array_equal(table[name], FRAME[name]) for name in "xyu")


SHARING = {
    "polars": lambda X: pl.DataFrame({"x": X[0], "y": X[1]}),
    "arrow": lambda X: pa.table({"x": X[0], "y": X[1]}),
    "dict": lambda X: {"x": X[0], "y": X[1]},
    "matrix": lambda X: pd.DataFrame(X.T, columns=["x", "y"], copy=False),
    "vectors": lambda X: pd.DataFrame({"x": X[0], "y": X[1]}, copy=False),
    "index": lambda X: pd.DataFrame({"y": X[1]}, pd.Index(X[0], name="x", copy=False)),
    "masked": lambda X: pd.DataFrame(
        {"x": pd.arrays.FloatingArray(X[0], np.zeros(N, bool)), "y": X[1]}, copy=False
    ),
}


@pytest.mark.parametrize("held", [0, 2**24])
@pytest.mark.parametrize("form", SHARING)
def test_a_fit_does_not_share_the_arrays_behind_its_table(form, held, monkeypatch):
    monkeypatch.setattr("jaxroot.estimation.formulas.sample._HELD", held)
    X = np.array([FRAME.x, FRAME.y])
    fit, same = (estimate(OLS, one, formula="y ~ x") for one in (SHARING[form](X), FRAME))
    X[:] = 0
    close(fit.predict(), np.polyval(np.polyfit(FRAME.x, FRAME.y, 1), FRAME.x))
    close(fit.aic, same.aic)


@pytest.mark.skipif(pd.__version__ < "3", reason="An older pandas writes to its columns in place.")
def test_a_frame_that_holds_its_own_memory_is_not_copied():
    frame = FRAME[["x", "y"]].copy()
    (kept,) = estimate(OLS, frame, formula="y ~ x")._fit.sample.frames
    assert np.shares_memory(kept["x"], frame.x)


def test_inner_scopes_strings_and_repeated_transforms(tmp_path):
    frame = FRAME.assign(name=np.where(FRAME.flag, "it's", 'a "`b`"'))
    for text, expected in {
        "seen.map(lambda t: t.hour + shift)": FRAME.seen.dt.hour + 2,
        "seen.dt.hour": FRAME.seen.dt.hour,
        "x.map(lambda x: np.exp(x))": np.exp(FRAME.x),
        "I(np.array([v * shift for v in x]))": 2 * FRAME.x,
        "I(sum(v * shift for v in (x, u)))": 2 * (FRAME.x + FRAME.u),
        "k.map(lambda v: float(f'{v}.5'))": FRAME.k + 0.5,
        'center(name == "it\'s")': FRAME.flag - FRAME.flag.mean(),
    }.items():
        close(column(text, frame, shift=2), expected, err_msg=text)
    fit = estimate(OLS, FRAME, formula="y ~ I(center(x) * center(x))")
    fit.save(tmp_path / "fit.npz")
    close(load(tmp_path / "fit.npz").predict(FRAME[:3]), fit.predict()[:3])


MONTHS = np.array(["Jan", "Feb", "Mar", "Apr"])
MESSY = FRAME.assign(
    cell=pd.Series([k if row % 2 else str(k) for row, k in enumerate(FRAME.k.tolist())]),
    age=pd.Categorical([18 + row % 40 if row else "90 or older" for row in range(N)]),
    pay=[f"{1000 + 7 * row:,}".replace(",", "\N{NO-BREAK SPACE}") for row in range(N)],
    month=pd.Categorical(MONTHS[np.arange(N) % 4]),
    person=np.arange(N) // 4,
    ages=((np.arange(N) // 4 + np.arange(N) % 4) / 12).astype(np.float32),
    thirds=(FRAME.k / 3).astype(np.float32),
)


@pytest.mark.parametrize(
    ("model", "text", "options", "message"),
    [
        (OLS, "y ~ x", {"clusters": "cell"}, r"number \d and the text '\d'"),
        (OLS, "y ~ C(cell)", {}, r"number \d and the text '\d'"),
        (OLS, "y ~ x | cell", {}, r"number \d and the text '\d'"),
        (OLS, "y ~ age", {}, "numbers beside text, such as '90 or older'"),
        (OLS, "y ~ pay", {}, "numbers saved as text"),
        (OLS, "y ~ k + thirds", {}, "`thirds`.*rounding in float32"),
        (OLS, "y ~ ages + C(person) + month", {}, "`ages`.*rounding in float32"),
        (OLS, "y ~ x + ages | person + month", {}, "`ages`.*rounding in float32"),
        (models.ordered(), "month ~ x", {}, "order is unknown"),
        (models.gee("gaussian"), "y ~ x", {"groups": "person", "time": "month"}, "is unknown"),
    ],
)
def test_types_that_would_mislead_are_refused(model, text, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimate(model, MESSY, formula=text, **options)
