"""`estimate` and its results keep a table's digits for a user who never turned x64 on."""

import pickle
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxroot
from jaxroot import Stream, estimate, load, models, plot

pytestmark = pytest.mark.usefixtures("float32")

OLS = models.least_squares()
CUBIC = "y ~ year + I(year**2) + I(year**3)"


def table(n=600, first=2021, last=2023):
    rng = np.random.default_rng(n)
    year, age = rng.integers(first, last + 1, n), rng.uniform(20, 60, n)
    signal = 0.1 * (year - last) + 0.01 * age
    return pd.DataFrame(
        {
            "year": year,
            "age": age,
            "firm": np.arange(n) % 12,
            "y": signal + rng.normal(size=n),
            "count": rng.poisson(np.exp(signal / 2)),
            "time": rng.exponential(np.exp(-signal)),
            "event": 1,
        }
    )


FRAME = table()


@pytest.mark.parametrize("right", ["year + age", "year + I(year**2)"])
@pytest.mark.parametrize("form", ["pandas", "float32", "stream"])
def test_a_column_of_years_is_not_singular(right, form):
    frame = FRAME.astype(np.float32) if form == "float32" else FRAME
    data = Stream(lambda: [frame[:250], frame[250:]]) if form == "stream" else frame
    fit = estimate(OLS, data, formula=f"y ~ {right}", correction="HC0")
    centred = frame.astype(float).assign(year=frame.year - 2022.0)
    theirs = smf.ols(f"y ~ {right}", centred).fit(cov_type="HC0")
    assert_allclose([fit.theta[2], fit.stderr[2]], [theirs.params.iloc[2], theirs.bse.iloc[2]])
    found, wanted = fit.predict(frame, level=0.95), theirs.get_prediction(centred)
    assert_allclose(found.estimate, wanted.predicted_mean, atol=1e-8)
    assert_allclose(found.stderr, wanted.se_mean, 1e-6)
    assert not jax.config.jax_enable_x64


def everything(folder):
    """The numbers of many kinds of result."""
    counts = estimate(models.poisson(), FRAME, formula="count ~ year + age", clusters="firm")
    absorbed = estimate(OLS, FRAME, formula="y ~ year + age | firm")
    cox = estimate(models.cox(), FRAME, formula="Surv(time, event) ~ year + age")
    path = jaxroot.lasso_path(OLS, FRAME, 3, formula="y ~ year + age", tol=1e-9)
    moments = jaxroot.gmm(lambda row, t: row - t, FRAME[["y", "time"]], 0.0)
    by_hand = estimate(lambda r, t: r[0] * (r[1] - r[0] @ t), FRAME, formula="y ~ year + age")
    counts.save(folder / "fit")
    margins, drawn = counts.margins(), counts.bootstrap(draws=20, refit=False)
    ratio = counts.delta(lambda b: b["age"] / b["year"])
    lines = (plot.influence(counts, "age"), plot.predictions(counts, "age"), plot.survival(cox))
    return {
        "fit": (counts.theta, counts.cov, counts.stderr, counts.z, counts.pvalue, counts.aic),
        "solution": counts.solution.theta,
        "rows": (counts.predict(), counts.predict(level=0.9).to_numpy(), counts.residuals()),
        "tests": (counts.interval(), counts.wald("year = age")[::2], counts.wald(jnp.sum)[0]),
        "derived": (ratio.theta, ratio.stderr, margins.stderr, margins.delta(jnp.exp).stderr),
        "bootstrap": (drawn.stderr, drawn.percentile_interval()),
        "absorbed": (absorbed.effects["firm"].to_numpy(), absorbed.predict(), absorbed.loglik),
        "cox": (cox.survival(FRAME[:2], [1.0], level=0.9).to_numpy(), cox.residuals(), cox.bic),
        "others": (path[2], moments.theta, moments.j_statistic, by_hand.theta, by_hand.stderr),
        "loaded": load(folder / "fit").predict(FRAME, level=0.9).to_numpy(),
        "plots": [ax.lines[0].get_ydata() for ax in lines],
    }


def test_the_flag_changes_no_number(tmp_path):
    without = everything(tmp_path)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(without))
    jax.config.update("jax_enable_x64", True)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-11), without, everything(tmp_path))


def test_results_take_arithmetic_and_transformations():
    fit = estimate(OLS, FRAME, formula="y ~ age")
    assert (fit.theta / fit.stderr).dtype == (fit.cov @ fit.theta).dtype == np.float64
    assert_allclose(jnp.exp(fit.theta) @ jnp.ones(2), np.exp(fit.theta).sum(), 1e-6)
    assert_allclose(jax.jit(lambda fit: fit.stderr)(fit), fit.stderr, 1e-6)
    scaled = jax.jit(lambda a: fit.delta(lambda theta: a * theta).stderr)
    assert_allclose(scaled(2.0), 2 * fit.stderr, 1e-6)
    lower, upper = fit.band(key=3_000_000_000, draws=1000)
    assert (lower < fit.theta).all() and (fit.theta < upper).all()
    with pytest.raises(jaxroot.SolveError) as failure:
        estimate(jaxroot.models.logistic(), FRAME, formula="I(age > age.median()) ~ age")
    assert (2 * failure.value.solution.theta).dtype == np.float64


def test_float32_arrays_and_traced_calls_follow_the_flag():
    x = FRAME.y.to_numpy(np.float32)
    fit = estimate(lambda x, t: x - t, x, 0.0)
    assert isinstance(fit.theta, jax.Array) and fit.cov.dtype == np.float32

    def root(scale):
        return estimate(lambda x, t: scale * x - t, x.tolist(), 0.0).theta

    with pytest.warns(UserWarning, match="cut to float32"):
        assert_allclose(jax.grad(root)(2.0), x.mean(), 1e-4)
        assert_allclose(jax.jit(root)(2.0), 2 * x.mean(), 1e-4)


def test_a_pickle_keeps_its_digits_where_the_flag_is_off():
    jax.config.update("jax_enable_x64", True)
    fit = estimate(OLS, FRAME, formula="y ~ year + age")
    pickled, wanted = pickle.dumps(fit), (np.asarray(fit.cov), fit.predict(level=0.9))
    assert isinstance(pickle.loads(pickled).theta, jax.Array)
    jax.config.update("jax_enable_x64", False)
    again = pickle.loads(pickled)
    np.testing.assert_array_equal(again.cov, wanted[0])
    pd.testing.assert_frame_equal(again.predict(level=0.9), wanted[1], check_exact=True)


@pytest.mark.parametrize("n", [500, 2000, 3000])
def test_a_cubic_in_the_year_is_as_with_the_year_centred(n, tmp_path):
    frame = table(n, 2000, 2023)
    centred = frame.assign(year=frame.year - 2012)
    theirs = smf.ols(CUBIC, centred).fit(cov_type="HC0")
    fit = estimate(OLS, frame, formula=CUBIC, correction="HC0")
    fit.save(tmp_path / "fit")
    slope = np.array([0, 1, 2 * centred.year.mean(), 3 * (centred.year**2).mean()])
    for found in fit, load(tmp_path / "fit"):
        stderr = found.predict(frame, level=0.95).stderr
        assert_allclose(stderr, theirs.get_prediction(centred).se_mean, 1e-5)
        assert_allclose(found.margins(data=frame).stderr, theirs.t_test(slope).sd[0], 1e-5)
        level = found.wald(np.array([[2012.0**k for k in range(4)]]))
        assert_allclose(level.statistic, theirs.tvalues.iloc[0] ** 2, 1e-5)


@pytest.mark.parametrize("n", [2000, 3000])
def test_a_logistic_cubic_over_five_years_and_its_joint_test(n):
    frame = table(n, 2018, 2022).eval("y = y > 0").astype(float)
    theirs = smf.logit(CUBIC, frame.assign(year=frame.year - 2020)).fit(cov_type="HC0", disp=0)
    fit = estimate(models.logistic(), frame, formula=CUBIC, correction="HC0")
    assert_allclose(fit.predict(), theirs.predict(), 1e-4)
    joint = theirs.wald_test(np.eye(4)[1:], scalar=True).statistic
    assert_allclose(fit.wald([1, 2, 3]).statistic, joint, 1e-3)
    with pytest.raises(ValueError, match="repeat"):
        fit.wald(np.array([[0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 1, 0.0]]))


def test_predictions_take_memory_for_their_result_alone():
    rows = FRAME.sample(600_000, replace=True, random_state=0, ignore_index=True)[["age", "firm"]]
    fit = estimate(OLS, FRAME, formula="y ~ age * C(firm)")
    wanted = fit.predict(rows[-5:], level=0.9)
    tracemalloc.start()
    found = fit.predict(rows, level=0.9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pd.testing.assert_frame_equal(found[-5:], wanted)
    assert peak < 8 * len(rows) * len(fit.names)  # which is the size of the design


def test_a_column_from_the_names_of_folders_keeps_its_digits(tmp_path):
    frame = FRAME.assign(date=FRAME.year + 0.1)
    frame.to_parquet(tmp_path, partition_cols=["date"])
    fit = estimate(lambda date, mean: date - mean, Stream.from_parquet(tmp_path, "date"), 0.0)
    assert_allclose(fit.theta, frame.date.mean(), 1e-12)


def test_stored_fits_open_in_float64():
    stored = Path(__file__).with_name("stored")
    assert {load(path).cov.dtype for path in stored.glob("estimate-*")} == {np.dtype(float)}
    fit, frame = load(stored / "estimate-version-3-cubic.npz"), table(500, 2000, 2023)
    centred = frame.assign(year=frame.year - 2012)
    theirs = smf.wls(CUBIC, centred, weights=frame.age).fit(cov_type="HC0").get_prediction(centred)
    found = fit.predict(frame, level=0.95)
    assert_allclose(found[["estimate", "stderr"]].T, [theirs.predicted_mean, theirs.se_mean], 1e-5)
    assert fit.aic is None and fit.loglik < 0


def test_a_penalty_for_each_column_keeps_its_digits():
    each, one = (models.least_squares(l2) for l2 in ([0.1, 0.1], 0.1))
    thetas = (estimate(model, FRAME, formula="y ~ year + age").theta for model in (each, one))
    assert_allclose(*thetas, 1e-11)
