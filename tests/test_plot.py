import io
import sys
from dataclasses import replace

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.formula.api as smf
from matplotlib.figure import Figure

import jaxroot
from jaxroot import models, plot

NAMES = ("_cost in $ of $\\bad{", "<b>x</b>")
FORMULA = "y ~ `$x$` + I(`$x$`**2) + z + g"
A = np.array([[-1.0, 2], [-2, -1]])
DATA = np.random.default_rng(0).normal(size=(40, 2)) * [1, 3] + 1


def H(x, theta):
    return x + A @ theta


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def fit():
    return jaxroot.solve(H, DATA, np.zeros(2), jaxroot.FixedPoint(0.2), tol=1e-3)


@pytest.fixture(scope="module")
def result(fit):
    return replace(jaxroot.sandwich(H, DATA, fit), names=NAMES)


@pytest.fixture(scope="module")
def path():
    return replace(jaxroot.iterate(H, DATA, np.zeros(2), jaxroot.FixedPoint(0.2), 9), names=NAMES)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"$x$": rng.uniform(0, 4, 60), "z": rng.normal(size=60)})
    table["g"] = rng.choice(["_a", "$b\\$"], 60, p=[0.3, 0.7])
    table["y"] = table["$x$"] ** 2 + table.z + rng.normal(size=60)
    table["time"], table["event"] = rng.exponential(1, 60), rng.random(60) < 0.7
    return table.set_axis([f"${i}$" for i in range(60)])


@pytest.fixture(scope="module")
def regression(table):
    return jaxroot.estimate(models.least_squares(), table, formula=FORMULA, correction="HC0")


@pytest.fixture(scope="module")
def reference(table):
    return smf.ols("y ~ x + I(x**2) + z + g", table.assign(x=table["$x$"])).fit(cov_type="HC0")


@pytest.fixture(scope="module")
def lasso():
    """Orthonormal columns, whose slopes are those of least squares, less the penalty."""
    X = np.linalg.qr(np.column_stack([np.ones(40), np.random.default_rng(2).normal(size=(40, 12))]))
    X = pd.DataFrame(40**0.5 * X[0][:, 1:], columns=[*NAMES, *"cdefghijkl"])
    data = X, 5 + X @ np.arange(12.0, 0, -1)
    return jaxroot.lasso_path(models.least_squares(intercept=True), data, [11.5, 6, 0.5], folds=4)


def band(collection, x):
    """The lower and upper edges of a shaded band."""
    corners = collection.get_paths()[0].vertices
    return np.transpose([np.quantile(corners[corners[:, 0] == one, 1], [0, 1]) for one in x])


def as_svg(ax):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    return svg.getvalue().replace("\N{NO-BREAK SPACE}", " ")


def test_convergence_ends_where_the_solution_did(fit, ax):
    assert plot.convergence(fit, ax=ax) is ax
    passes, residual = ax.lines[0].get_data()
    assert (passes[-1], residual[-1]) == (fit.passes, fit.residual)
    assert np.all(np.diff(passes) >= 0) and len(passes) > 40


def test_paths_show_the_iterates_and_the_root(path, fit, ax):
    assert plot.trajectory(path, (NAMES[1], 0), root=fit, ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.asarray(path.theta)[:, ::-1])
    np.testing.assert_array_equal(ax.lines[-1].get_xydata()[0], np.asarray(fit.theta)[::-1])
    ax.clear()
    assert plot.iterates(path, 1, root=fit.theta, ax=ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_data(), [path.steps, path.theta[:, 1]])
    assert ax.lines[1].get_ydata()[0] == fit.theta[1]


def test_the_circle_is_the_edge_of_stability(fit, ax):
    assert plot.spectrum(jaxroot.stability(H, DATA, fit), 0.3, ax=ax) is ax
    np.testing.assert_allclose(np.abs(1 + 0.3 * ax.lines[0].get_xydata() @ [1, 1j]), 1)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[-1, 2], [-1, -2]])


def test_intervals_match_results_by_name(result, ax):
    results = {"one": result, "other": replace(result, names=NAMES[::-1])}
    assert plot.intervals(results, level=0.8, ax=ax) is ax
    first, second = (np.array(lines.get_segments()) for lines in ax.collections)
    np.testing.assert_allclose(first[:, :, 0].T, result.interval(0.8))
    assert first[:, 0, 1].round().tolist() == second[::-1, 0, 1].round().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("df", "square"), [(None, scipy.stats.chi2.ppf(0.9, 2)), (7, 2 * scipy.stats.f.ppf(0.9, 2, 7))]
)
def test_the_ellipse_is_a_contour_of_the_wald_statistic(result, ax, df, square):
    assert plot.ellipse(replace(result, df=df), level=0.9, ax=ax) is ax
    away = ax.lines[0].get_xydata() - np.asarray(result.theta)
    np.testing.assert_allclose(np.sum(away @ np.linalg.inv(result.cov) * away, axis=1), square)


def test_names_stay_text(path, result):
    for draw, shown in [
        (plot.iterates, path),
        (plot.trajectory, path),
        (plot.intervals, result),
        (plot.ellipse, result),
    ]:
        svg = as_svg(draw({"$a$": shown}, ax=Figure().subplots()))
        for text in ["$a$", NAMES[0], "&lt;b&gt;x&lt;/b&gt;"]:
            assert text in svg


def test_data_stays_text(regression, lasso):
    for draw, arguments, texts in [
        (plot.predictions, (regression, "$x$"), [">$x$<", "g = $b\\$"]),
        (plot.predictions, ({"_fit": regression}, "g"), ["_fit<", " _a<", ">$b\\$<", "$x$ = "]),
        (plot.margins, (regression,), [">$x$<", "g[T._a]"]),
        (plot.influence, (regression, "$x$"), ["change in $x$", "row $"]),
        (plot.lasso_path, (lasso,), [NAMES[0]]),
        (plot.cross_validation, ({"_$a$": lasso},), ["_$a$<", "_$a$ best"]),
    ]:
        svg = as_svg(draw(*arguments, ax=Figure().subplots()))
        assert [text for text in texts if text not in svg] == []


def test_batch_sizes_overlay_on_the_samples_from_theta0(ax):
    methods = {k: jaxroot.SGD(1e-3, batch_size=k, reduction="sum", order="cycle") for k in (1, 4)}
    start = np.array([3.0, -2.0])
    paths = {k: jaxroot.iterate(H, DATA, start, m, 80 // k, every=2) for k, m in methods.items()}
    plot.iterates(paths, 0, axis="samples", start=True, ax=ax)
    single, batched = (line.get_xydata() for line in ax.lines)
    assert batched[:, 0].tolist() == list(range(0, 81, 8)) and batched[0, 1] == 3
    np.testing.assert_allclose(single[::4], batched, atol=2e-3)
    assert plot.trajectory(paths[4], start=True, ax=ax).lines[2].get_xydata()[0].tolist() == [3, -2]


def test_a_huge_disc_leaves_the_eigenvalues_in_view(fit, ax):
    svg = as_svg(plot.spectrum(jaxroot.stability(H, DATA, fit), 1e-6, ax=ax))
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    assert -10 < left < -1 and 0 < right < 10 and -10 < bottom < -2 and 2 < top < 10
    assert "rate 1 − 1e-06" in svg


def test_a_covariance_is_drawn_round_the_root(fit, ax):
    cov = np.array([[2.0, -1.0], [-1.0, 3.0]])
    plot.ellipse(cov, (1, 0), level=0.9, root=fit, ax=ax)
    away = ax.lines[0].get_xydata()[:, ::-1] - np.asarray(fit.theta)
    squares = np.sum(away @ np.linalg.inv(cov) * away, axis=1)
    np.testing.assert_allclose(squares, scipy.stats.chi2.ppf(0.9, 2))


def test_a_missing_interval_is_marked(result, ax):
    plot.intervals(replace(result, cov=np.diag([1.0, np.nan])), ax=ax)
    assert [(note.get_text(), note.xy[1]) for note in ax.texts] == [("no interval", 1)]


def test_predictions_hold_the_rest_at_their_medians(table, regression, reference, ax):
    plot.predictions(regression, "$x$", at={"g": ["_a", "$b\\$"]}, level=0.9, ax=ax)
    for line, shade, g in zip(ax.lines, ax.collections, ["_a", "$b\\$"], strict=True):
        x, y = line.get_data()
        assert (x[0], x[-1]) == (table["$x$"].min(), table["$x$"].max())
        expected = reference.get_prediction(
            pd.DataFrame({"x": x, "z": sorted(table.z)[29], "g": g})
        )
        np.testing.assert_allclose(y, expected.predicted_mean, atol=1e-8)
        np.testing.assert_allclose(band(shade, x), expected.conf_int(alpha=0.1).T, atol=1e-8)


def test_frequency_weights_draw_as_repeated_rows(table):
    counts, model = np.where(table.z > 0, 3, np.arange(60) % 2), models.least_squares()
    fits = (
        jaxroot.estimate(model, table, formula=FORMULA, frequency=counts, offset=table.time),
        jaxroot.estimate(
            model, table.loc[table.index.repeat(counts)], formula=FORMULA, offset="time"
        ),
    )
    lines = (plot.predictions(fit, "$x$", ax=Figure().subplots()).lines[0] for fit in fits)
    np.testing.assert_allclose(*(line.get_xydata() for line in lines))


def test_margins_follow_the_derivative(regression, reference, ax):
    plot.margins(regression, ["z", "$x$"], along="$x$", ax=ax)
    x, slope = ax.lines[1].get_data()
    expected = reference.t_test([[0, 0, 1, 2 * one, 0] for one in x])
    np.testing.assert_allclose(slope, expected.effect, atol=1e-6)
    np.testing.assert_allclose(band(ax.collections[1], x), expected.conf_int().T, atol=1e-6)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), reference.params["z"])
    assert ax.get_legend_handles_labels()[1] == ["z", r"\$x\$"]


def test_survival_steps_down_at_the_events(table, ax):
    cox = jaxroot.estimate(models.cox(), table, formula="Surv(time, event) ~ z")
    plot.survival(cox, at={"z": 1.0}, until=99, ax=ax)
    times, chance = ax.lines[0].get_data()
    risk = np.exp(float(cox.theta[0]) * (table.z - 1))
    jumps = pd.Series({t: 1 / risk[table.time >= t].sum() for t in table.time[table.event]})
    np.testing.assert_allclose(chance, [np.exp(-jumps[jumps.index <= t].sum()) for t in times])
    assert set(times) == {0, *jumps.index, table.time.max()}
    assert ax.lines[0].get_drawstyle() == "steps-post"
    last = cox.survival({"z": [1.0]}, times[-1:], level=0.95)
    lower, upper = band(ax.collections[0], times[-1:])
    assert lower == pytest.approx(last["lower"].iloc[0, 0]) and upper >= last["upper"].iloc[0, 0]


def test_influence_is_the_change_without_each_row(table, ax):
    table = table.assign(y=table.y.mask(table.index == "$3$"))
    fit = jaxroot.estimate(models.least_squares(), table, formula=FORMULA, correction="HC0")
    plot.influence(fit, "z", named=1, correction="HC3", ax=ax)
    peer = smf.ols("y ~ x + I(x**2) + g + z", table.assign(x=table["$x$"])).fit(cov_type="HC0")
    X, y = peer.model.exog, peer.model.endog
    without = [np.linalg.lstsq(np.delete(X, i, 0), np.delete(y, i))[0][-1] for i in range(59)]
    moves = (np.array(without) - peer.params["z"]) / peer.bse["z"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), moves, atol=1e-8)
    label = peer.resid.index[np.abs(moves).argmax()]
    assert ax.get_legend_handles_labels()[1] == [f"row {label}".replace("$", r"\$")]


def test_the_lasso_names_the_first_slopes_to_enter(lasso, ax):
    plot.lasso_path(lasso, ax=ax)
    labels = ax.get_legend_handles_labels()[1]
    assert labels[1:11] == [NAMES[1], *"cdefghij", "the next 2 to enter"]
    expected = np.maximum(np.arange(12.0, 0, -1)[:, None] - lasso.l1, 0)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[:12]], expected, atol=1e-6)
    ax = plot.cross_validation(lasso, ax=Figure().subplots())
    ends = band(ax.collections[0], lasso.l1)
    np.testing.assert_allclose(ends, [lasso.loss - lasso.stderr, lasso.loss + lasso.stderr])
    assert ax.lines[-1].get_xdata()[0] == lasso.l1[lasso.best]


def test_bad_requests(path, regression, lasso, fit, table):
    for message, draw in {
        "counts its samples": lambda: plot.iterates(path, axis="samples"),
        "no centre": lambda: plot.ellipse(np.eye(2)),
        "matrix is": lambda: plot.ellipse(np.eye(3), root=fit),
        "symmetric": lambda: plot.ellipse(np.array([[1.0, 2.0], [2.0, 1.0]]), root=fit),
        "column 'age'": lambda: plot.predictions(regression, "age"),
        "column 'Z'": lambda: plot.predictions(regression, "g", at={"Z": 1}),
        "11 curves": lambda: plot.predictions(regression, "g", at={"z": range(11)}),
        "no complete row": lambda: plot.predictions(regression, "z", data=table[:0]),
        "models.cox": lambda: plot.survival(regression),
        "folds=5": lambda: plot.cross_validation(replace(lasso, loss=None)),
    }.items():
        with pytest.raises(ValueError, match=message):
            draw()


def test_bad_input(path, result, fit, monkeypatch):
    with pytest.raises(TypeError, match="Inference"):
        plot.intervals(fit)
    with pytest.raises(ValueError, match="No parameter is named 'age'"):
        plot.iterates(path, "age")
    with pytest.raises(ValueError, match="two parameters"):
        plot.ellipse(result, [0])
    with pytest.raises(ValueError, match="batch"):
        plot.ellipse(jax.tree.map(lambda x: np.stack([x, x]), result))
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"pip install .*(matplotlib|plot)"):
        plot.convergence(fit)
