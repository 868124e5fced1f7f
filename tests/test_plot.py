import io
import sys
from dataclasses import replace

import jax
import matplotlib
import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure

import jaxroot
from jaxroot import plot

NAMES = ("_cost in $ of $\\bad{", "<b>x</b>")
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
        ax, svg = draw({"$a$": shown}, ax=Figure().subplots()), io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(svg, format="svg")
        for text in ["$a$", NAMES[0], "&lt;b&gt;x&lt;/b&gt;"]:
            assert text in svg.getvalue()


def test_bad_input(path, result, fit, monkeypatch):
    with pytest.raises(TypeError, match="Inference"):
        plot.intervals(fit)
    with pytest.raises(ValueError, match="no parameter 'age'"):
        plot.iterates(path, "age")
    with pytest.raises(ValueError, match="two parameters"):
        plot.ellipse(result, [0])
    with pytest.raises(ValueError, match="batch"):
        plot.ellipse(jax.tree.map(lambda x: np.stack([x, x]), result))
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.convergence(fit)
