"""From a table to a design: the same columns as formulaic's, on one set of rows."""

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jaxroot
from jaxroot import Stream, estimate, models
from jaxroot.data.tables.frames import Computed
from jaxroot.estimation.reading import Request

OLS, LOGIT = models.least_squares(), models.logistic()


def draw(n=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "u": rng.uniform(1, 5, n),
            "g": rng.choice(["b", "a", "c"], n),
            "k": rng.integers(1, 5, n),
            "flag": rng.random(n) < 0.4,
            "w": rng.uniform(0.5, 2, n),
            "firm": rng.choice([f"f{i}" for i in range(40)], n),
        }
    )
    return frame.assign(y=frame.x + (frame.g == "a") + rng.normal(size=n))


FRAME = draw()
SAME_WIDTH = "y ~ x + g"  # most fits here use it, so that they share one program


def design(text, table, **scope):
    request = Request(lambda row, theta: 0, table, None, text, {}, "drop", None, None, scope)
    sample = request.read().sample
    X = sample.prepared()[0]
    return sample.formula, X if scipy.sparse.issparse(X) else np.asarray(X)


def assert_same(fit, other):
    assert tuple(fit.names) == tuple(other.names)
    np.testing.assert_allclose(fit.theta, other.theta, 1e-9)
    np.testing.assert_allclose(fit.cov, other.cov, 1e-8, 1e-14)


PIECES = [
    *["x", "g", "flag", "C(k)", "np.log(u)", "I(x ** 2)", "center(u)", "I(x > 0)", "poly(u, 2)"],
    *["bs(x, df=4)", "cr(u, df=3)", "C(k, contr.sum)", "C(g, Treatment('c'))", "C(k, contr.poly)"],
    "bs(u, df=4, include_intercept=True)",
]


@pytest.mark.parametrize("seed", range(20))
def test_random_formulas_give_formulaics_columns_on_old_and_new_rows(seed):
    rng = np.random.default_rng(seed)
    terms = [
        rng.choice([":", "*"]).join(rng.choice(PIECES, rng.integers(1, 4), replace=False))
        for _ in range(rng.integers(1, 3))
    ]
    right = " + ".join([rng.choice(["0", "1"]), *terms])
    expected = formulaic.model_matrix(right, FRAME)
    formula, X = design(f"y ~ {right}", FRAME)
    assert formula.names == tuple(expected.columns)
    X = X.toarray() if scipy.sparse.issparse(X) else X
    np.testing.assert_allclose(X, expected.to_numpy(float), atol=1e-12)
    (row,) = formula.read(FRAME.iloc[[7]], None)
    np.testing.assert_allclose(formula.encode(row).X @ np.eye(X.shape[1]), X[[7]], atol=1e-12)


def test_many_levels_give_a_sparse_design():
    frame = draw(3000).assign(id=np.arange(3000) % 300)
    right = "x + C(id) + g:poly(u, 2) + C(id):u"
    formula, X = design(f"y ~ {right}", frame)
    expected = formulaic.model_matrix(right, frame)
    assert scipy.sparse.issparse(X) and formula.names == tuple(expected.columns)
    np.testing.assert_allclose(X.toarray(), expected.to_numpy(float), atol=1e-12)


def test_a_sparse_fit_is_the_within_estimator():
    frame = draw(2000).assign(id=np.arange(2000) % 250)
    fit = estimate(OLS, frame, formula="y ~ x + C(id)", correction="HC0")
    within = frame[["x", "y"]] - frame.groupby("id")[["x", "y"]].transform("mean")
    slope = within.x @ within.y / (within.x @ within.x)
    errors = within.y - slope * within.x
    stderr = np.linalg.norm(within.x * errors) / (within.x @ within.x)
    np.testing.assert_allclose(fit["x"][["estimate", "stderr"]], [slope, stderr], 1e-8)
    np.testing.assert_allclose(fit.residuals(), errors, atol=1e-8)
    np.testing.assert_allclose(fit.margins("x").stderr, stderr, 1e-6)


@pytest.mark.parametrize(
    ("model", "text", "options"),
    [
        (OLS, "y ~ x + C(id) + g", {"frequency": "k"}),
        (OLS, "y ~ 0 + C(id) + x", {"clusters": "id"}),
        (models.poisson(), "k ~ x + C(id)", {"weights": "w"}),
    ],
)
def test_a_large_factor_waits_for_its_covariance(model, text, options, monkeypatch, tmp_path):
    frame = FRAME.assign(id=np.r_[np.arange(299) % 40, 40])  # the last is alone in its level
    whole = estimate(model, frame, formula=text, **options)
    monkeypatch.setattr("jaxroot.estimation.formulas.sample._MANY", 30)
    fit = estimate(model, frame, formula=text, **options)
    others = [name for name in whole.names if not name.startswith(("C(id)", "Intercept"))]
    assert list(fit.names) == others and fit.n == whole.n and fit.bic == whole.bic
    pd.testing.assert_frame_equal(fit.to_frame(), whole[others], rtol=1e-6)
    np.testing.assert_allclose(fit.wald(term="x").pvalue, whole.wald(term="x").pvalue, 1e-5)
    assert "levels of id" in repr(fit) and fit._fit.whole.pending
    fit.save(tmp_path / "fit.npz")
    for one in fit, jaxroot.load(tmp_path / "fit.npz"):
        assert_same(one.margins("x", data=frame[:-1]), whole.margins("x", data=frame[:-1]))
        np.testing.assert_allclose(one.predict(frame, level=0.9), whole.predict(frame, level=0.9))
        np.testing.assert_allclose(one[whole.names[2]], whole[whole.names[2]])


def with_gaps():
    frame = FRAME.set_axis([f"row {i // 2}" for i in range(300)]).assign(unused=np.nan)
    frame = frame.astype({"g": object, "firm": object})
    frame.iloc[0, frame.columns.get_loc("g")] = "only here"
    for column, rows in {"x": [0, 5], "g": [5, 9], "w": [11], "firm": [20], "y": [299]}.items():
        frame.iloc[rows, frame.columns.get_loc(column)] = np.nan
    return frame, [0, 5, 9, 11, 20, 299]


def as_dict(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def batches(frame):
    return Stream(lambda: (frame.iloc[part] for part in np.split(np.arange(300), [1, 1, 3, 120])))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"g": "category", "firm": "category"}),
        lambda frame: pl.DataFrame(as_dict(frame)),
        lambda frame: pl.DataFrame(as_dict(frame)).cast({"g": pl.Categorical}),
        lambda frame: pa.table(as_dict(frame)),
        as_dict,
        batches,
    ],
)
def test_one_mask_serves_every_column_of_every_kind_of_table(convert):
    frame, lost = with_gaps()
    table = convert(frame)
    fit = estimate(OLS, table, formula=SAME_WIDTH, weights="w", clusters="firm")
    kept = FRAME.drop(index=lost)
    X = np.column_stack([kept.g == "b", kept.g == "c"])
    data = jaxroot.Weighted((np.c_[kept.x, X], kept.y.to_numpy()), sampling=kept.w.to_numpy())
    model = models.least_squares(intercept=True)
    by_hand = jaxroot.sandwich(
        model, data, jaxroot.solve(model, data), clusters=kept.firm, correction="auto"
    )
    assert fit.names == ("Intercept", "x", "g[T.b]", "g[T.c]")
    np.testing.assert_allclose(fit.theta, by_hand.theta, 1e-9)
    np.testing.assert_allclose(fit.cov, by_hand.cov, 1e-8)
    has_labels = isinstance(table, pd.DataFrame | Stream)
    assert list(fit.dropped) == (list(frame.index[lost]) if has_labels else lost)
    assert "6 rows dropped" in repr(fit) and "x (2), g (2)" in repr(fit)


def test_arrays_beside_a_table_share_its_mask():
    frame, _ = with_gaps()
    by_name = estimate(OLS, frame, formula=SAME_WIDTH, weights="w", clusters=["firm", "k"])
    arrays = {"weights": frame.w.to_numpy(), "clusters": (frame.firm, list(frame.k))}
    assert_same(estimate(OLS, frame, formula=SAME_WIDTH, **arrays), by_name)
    with pytest.raises(ValueError, match="different indexes"):
        estimate(OLS, FRAME, formula=SAME_WIDTH, weights=FRAME.w.sort_values())
    with pytest.raises(ValueError, match=r"`y` is missing in row 'row 149'.*drop"):
        estimate(OLS, frame, formula=SAME_WIDTH, missing="raise")


def test_with_no_formula_rows_are_dropped_too():
    frame, _ = with_gaps()
    X, model = frame[["x", "u", "k"]], models.least_squares(intercept=True)
    fit = estimate(model, (X, frame.y), weights=frame.w, clusters=frame.firm)
    expected = estimate(OLS, frame, formula="y ~ x + u + k", weights="w", clusters="firm")
    assert fit.names[1:] == ["x", "u", "k"] and list(fit.dropped) == list(expected.dropped)
    np.testing.assert_allclose(fit.cov, expected.cov, 1e-9)
    np.testing.assert_allclose(fit.loglik, expected.loglik)
    np.testing.assert_allclose(fit.residuals(), expected.residuals(), atol=1e-10)
    pd.testing.assert_frame_equal(fit.predict(X, level=0.9), expected.predict(frame, level=0.9))
    with pytest.raises(ValueError, match="X has the columns"):
        fit.predict(X[["u", "x", "k"]])


def test_a_stream_has_one_set_of_levels_and_one_mean():
    frame = FRAME.sort_values(["g", "x"])
    text = "y ~ scale(x) + g"
    options = {"formula": text, "correction": "HC0"}
    streamed, whole = (estimate(OLS, data, **options) for data in (batches(frame), frame))
    assert_same(streamed, whole)
    assert_same(streamed.margins(), whole.margins())
    np.testing.assert_allclose(streamed.loglik, whole.loglik)
    np.testing.assert_allclose(streamed.predict(), whole.predict(), atol=1e-10)


def test_a_stream_that_reorders_its_clusters_is_refused():
    rng = np.random.default_rng(0)
    shuffled = Stream(lambda: [FRAME.sample(frac=1, random_state=rng)])
    with pytest.raises(ValueError, match="same order"):
        estimate(OLS, shuffled, formula=SAME_WIDTH, clusters="firm")


def test_terms_that_look_at_other_rows_fit_but_do_not_predict():
    frame, _ = with_gaps()
    fit = estimate(OLS, frame, formula="y ~ lag(u) + g")
    lagged = estimate(OLS, frame.assign(last=frame.u.shift()), formula="y ~ last + g")
    np.testing.assert_allclose(fit.theta, lagged.theta)
    np.testing.assert_allclose(fit.predict(), lagged.predict())
    centred = estimate(OLS, FRAME, formula="y ~ I(x - x.mean()) + g")
    for refused in (
        lambda: centred.predict(FRAME[:5]),
        lambda: centred.margins("x"),
        lambda: estimate(OLS, batches(FRAME), formula="y ~ I(x / x.max())"),
    ):
        with pytest.raises(ValueError, match="depends on other rows"):
            refused()


def test_awkward_names_and_the_callers_variables():
    def shifted(values):
        return values + scale

    scale = 2.0
    frame = FRAME.rename(columns={"x": "my x", "u": "Sepal.Length", "g": "C"})
    fit = estimate(OLS, frame, formula="y ~ shifted(`my x`) + np.log(Sepal.Length) + I(C == 'a')")
    X = np.column_stack([np.ones(300), FRAME.x + 2, np.log(FRAME.u), FRAME.g == "a"])
    np.testing.assert_allclose(fit.theta, np.linalg.lstsq(X, FRAME.y)[0])
    assert design("y ~ .", FRAME[["x", "y", "g"]])[0].names == design(SAME_WIDTH, FRAME)[0].names


def test_whole_numbers_do_not_wrap_round():
    frame = FRAME.assign(small=(50 + FRAME.k).astype(np.int8), large=10**7 * FRAME.k)
    _, X = design("y ~ 0 + I(small**2) + I(large**3) + small:large", frame)
    k = FRAME.k.to_numpy(float)
    np.testing.assert_allclose(X.T, [(50 + k) ** 2, 1e21 * k**3, (50 + k) * 1e7 * k])


@pytest.mark.parametrize("weights", [None, np.arange(300) % 7])
def test_a_large_design_is_encoded_in_blocks_to_the_same_end(monkeypatch, weights):
    options = {"formula": SAME_WIDTH, "clusters": "firm", "weights": weights}
    for frame in FRAME, with_gaps()[0]:
        whole = estimate(OLS, frame, **options)
        with monkeypatch.context() as patch:
            patch.setattr("jaxroot.estimation.formulas.sample._HELD", 0)
            in_blocks = estimate(OLS, frame, **options)
        assert_same(in_blocks, whole)
        np.testing.assert_allclose(in_blocks.loglik, whole.loglik)


def test_a_computed_matrix_is_kept_only_once_that_pays():
    matrix, asked = np.arange(20.0).reshape(10, 2), []
    computed = Computed(lambda rows: asked.append(rows) or matrix[rows], 10, ("a", "b"), float)
    np.testing.assert_array_equal(computed.astype(np.float32)[np.array([7, 2])], matrix[[7, 2]])
    for _ in range(100):
        np.testing.assert_array_equal(computed[0:5], matrix[:5])
    assert 30 < len(asked) < 40 and computed.sum() == matrix.sum()


def test_the_result_owns_its_rows():
    frame = draw()
    fit = estimate(OLS, frame, formula="y ~ I(x) + g")
    before = fit.residuals()
    frame.loc[:, "x"], frame.loc[:, "y"] = 0.0, 1.0
    np.testing.assert_array_equal(fit.residuals(), before)


def test_new_rows_keep_their_places_and_unseen_levels_are_named():
    fit = estimate(OLS, FRAME, formula=SAME_WIDTH)
    a, x, _, c = np.asarray(fit.theta)
    new = pl.DataFrame({"x": [1.0, None, 2.0], "g": ["c", "c", None]})
    np.testing.assert_allclose(fit.predict(new), [a + x + c, np.nan, np.nan])
    with pytest.raises(ValueError, match=r"`g` is 'z' in row 1, a level that.*'a', 'b', 'c'"):
        fit.predict({"x": [0, 0], "g": ["a", "z"]})
    with pytest.raises(TypeError, match="`x` was fitted as numbers"):
        fit.predict({"x": ["high"], "g": ["a"]})


BAD = FRAME.assign(
    one=1.0,
    only="same",
    empty=np.nan,
    price=[f"{v:.2f}".replace(".", ",") for v in FRAME.u],
    power=["?", *map(str, range(299))],
    grade=["1", "2", "NA"] * 100,
    day=pd.date_range("2020", periods=300),
)


@pytest.mark.parametrize(
    ("model", "text", "options", "message"),
    [
        (OLS, "y ~ flg", {}, "no column 'flg'. Did you mean 'flag'"),
        (OLS, "y ~ np.log(Price)", {}, "no column 'Price'. Did you mean 'price'"),
        (OLS, "y ~ x", {"clusters": "frim"}, "no column 'frim'. Did you mean 'firm'"),
        (models.least_squares(l2=0.1), "y ~ x + one", {}, "`one` is constant.*Take it out"),
        (OLS, "y ~ x + only", {}, "`only` is constant: it is 'same'"),
        (OLS, "y ~ x + empty", {}, "`empty` is missing in every row"),
        (LOGIT, "g ~ x", {}, r"`g` has 3 levels: 'a', 'b', 'c'.*softmax\(3\)"),
        (OLS, "y ~ price", {}, "'price' holds numbers saved as text.*decimal=\",\""),
        (OLS, "price ~ x", {}, "'price' holds numbers saved as text"),
        (OLS, "y ~ np.log(price)", {}, "'price' holds numbers saved as text"),
        (OLS, "y ~ x", {"weights": "price"}, "'price' holds numbers saved as text"),
        (OLS, "y ~ power", {}, r"na_values=\['\?'\]"),
        (OLS, "y ~ grade", {}, r"na_values=\['NA'\]"),
        (OLS, "y ~ I(k^2)", {}, r"For a power, use \*\*"),
        (OLS, "y ~ day", {}, "`day` holds datetime"),
        (OLS, "y ~ np.log(k - 1)", {}, r"`np.log\(k - 1\)` is infinite in row \d"),
        (OLS, "x + g", {}, "needs an outcome"),
        (OLS, "y ~ x +", {}, "cannot be read"),
        (OLS, "y + u ~ x", {}, "one outcome"),
        (OLS, "y ~ [x + u ~ w]", {}, "fewer instruments"),
        (OLS, "y ~ [x ~ w]:u", {}, "inside the brackets"),
        (LOGIT, "flag ~ [x ~ w]", {}, "only least squares"),
        (LOGIT, "k ~ x", {"trials": np.full(300, 3)}, "4 successes in 3 trials"),
        (OLS, "y ~ x", {"weights": "x"}, r"cannot be negative, but `x` is -.* in row \d"),
        (
            lambda row, theta: (row[1] - row[0] @ theta) * row[0],
            "y ~ x + g:C(g == 'a')",
            {},
            r"No row has g\[.*Merge rare levels",
        ),
        (OLS, "y ~ x", {"cluster": "firm"}, "no argument `cluster`"),
        (OLS, "y ~ x", {"weights": np.ones(3)}, "3 values, but the data has 300 rows"),
    ],
)
def test_bad_input_is_named_with_its_cure(model, text, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate(model, BAD, formula=text, **options)


def test_an_error_counts_the_dropped_rows():
    frame = FRAME.assign(x=FRAME.x.mask(FRAME.index < 4), k=FRAME.k.mask(FRAME.index == 10, -1))
    with pytest.raises(ValueError, match=r"y is -1\.0 in row 10\."):
        estimate(models.poisson(), frame, formula="k ~ x")
