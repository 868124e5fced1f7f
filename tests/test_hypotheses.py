"""Results by name, hypotheses as text, and tables."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats

from jaxroot import Inference, table

NAMES = (
    *("a", "b", "C(region)[T.a b]", "I(age ** 2)", "rating:gender[T.male]"),
    *("bs(x, df=3)[1]", "a-b", "2020", "C(band)[T.(0, 5]]", "<b>x_1</b> & $5%"),
)
RNG = np.random.default_rng(0)
THETA, ROOT = RNG.normal(size=10), RNG.normal(size=(10, 30)) / 10
COV = ROOT @ ROOT.T
FIT = Inference(theta=jnp.array(THETA), cov=jnp.array(COV), n=50, names=NAMES, correction="HC0")
E = np.eye(10)


def statistic(matrix, value):
    gap = np.atleast_2d(matrix) @ THETA - value
    return gap @ np.linalg.solve(np.atleast_2d(matrix) @ COV @ np.atleast_2d(matrix).T, gap)


def test_rows_by_name():
    pd.testing.assert_series_equal(FIT["I(age**2)"], FIT.to_frame().loc["I(age ** 2)"])
    assert FIT[["b", "a"]].estimate.tolist() == THETA[[1, 0]].tolist()
    assert "a" in FIT and "c" not in FIT
    for error in (KeyError, ValueError):
        with pytest.raises(error, match=r"^No parameter.*nearest names: \['rating:gender"):
            FIT["rating:gendre"]


def test_a_result_is_no_sequence():
    assert np.ndim(FIT) == 0 and not np.iterable(FIT) and np.array([FIT, FIT]).shape == (2,)
    with pytest.raises(TypeError, match="by name"):
        FIT[0]


def test_delta_keeps_and_takes_names():
    assert FIT.delta(jnp.exp).names == NAMES
    assert FIT.delta(lambda b: 2 * b[1:3]).names == NAMES[1:3]
    assert FIT.delta(lambda b: b[::-1]).names == NAMES[::-1]
    assert FIT.delta(lambda b: -b[["b", "a"]]).names == ("b", "a")
    assert not set(FIT.delta(jnp.cumsum).names) & set(NAMES)
    found = FIT.delta(lambda b: {"product": b["a"] * b["I(age ** 2)"]})
    slopes = THETA[3] * E[0] + THETA[0] * E[3]
    assert found["product"].stderr == pytest.approx((slopes @ COV @ slopes) ** 0.5)
    nested = replace(FIT, theta={"first": FIT.theta[:4], "rest": FIT.theta[4:]})
    assert nested.delta(lambda b: jax.tree.map(jnp.exp, b)).names == NAMES
    assert nested.delta(lambda b: b["first"][0] * b["I(age ** 2)"]).cov == pytest.approx(found.cov)
    with pytest.raises(ValueError, match="named 'aa'"):
        FIT.delta(lambda b: b["aa"])
    with pytest.raises(TypeError, match="shapes"):
        FIT.delta(lambda b: b + jnp.ones(3))


@pytest.mark.parametrize(
    ("text", "matrix", "value"),
    [
        ("a = 0, b = 0", E[:2], 0),
        (["a = 1", "b"], E[:2], [1, 0]),
        ("a = b = -1e-1", E[:2], -0.1),
        ("a - 2*b = 1", E[0] - 2 * E[1], 1),
        ("-(a + 1)/2 == b*3 - .5", E[0] / 2 + 3 * E[1], 0),
        ("I(age**2) = C(region)[T.a b]", E[3] - E[2], 0),
        ("bs(x, df=3)[1], (C(band)[T.(0, 5]]) = 2", E[[5, 8]], [0, 2]),
        ("a-b = 1", E[6], 1),
        ("a - b = 1", E[0] - E[1], 1),
        ("`a`-b = `2020` + 2020", E[0] - E[1] - E[7], 2020),
    ],
)
def test_wald_by_text(text, matrix, value):
    found, expected = FIT.wald(text), statistic(matrix, value)
    assert found.statistic == pytest.approx(expected)
    assert found.pvalue == pytest.approx(scipy.stats.chi2.sf(expected, len(np.atleast_2d(matrix))))


def test_random_equations_read_back():
    rng, names = np.random.default_rng(1), [f"`{n}`" if n == "2020" else n for n in NAMES]
    for _ in range(6):
        matrix, value = rng.normal(size=(3, 10)) * 10.0 ** rng.integers(-6, 2, 10), rng.random(3)
        sums = [" ".join(f"{c:+} * {n}" for c, n in zip(r, names, strict=True)) for r in matrix]
        text = ", ".join(f"{left} = {right}" for left, right in zip(sums, value, strict=True))
        assert FIT.wald(text).statistic == pytest.approx(statistic(matrix, value))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 0, I(agee ** 2) = 0", r"named 'I\(agee \*\* 2\)'.*\['I\(age"),
        ("a * b = 1", "not linear"),
        ("a ** 2 = 1", "not linear"),
        ("a = ", "at its end"),
        ("(a + b", "at its end"),
        ("", "at its end"),
        ("a + * b", r"at '\* b'"),
        ("a) + (b", "Cannot read"),
        ("(a = b) + 1", "Cannot read"),
        ("a / 0", "divides by zero"),
        ("2020 = 0", "backticks"),
        ("a = 0, a = 1", "repeat"),
        ("print(1) = 0", "No parameter is named"),
    ],
)
def test_bad_text(text, message):
    with pytest.raises(ValueError, match=message):
        FIT.wald(text)


def test_exponentiated():
    plain, odds = FIT.to_frame(0.9), FIT.to_frame(0.9, exponentiate=True)
    moved = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(odds[moved], np.exp(plain[moved]))
    np.testing.assert_allclose(odds.stderr, FIT.delta(jnp.exp).stderr)
    np.testing.assert_array_equal(odds.pvalue, plain.pvalue)
    assert f"{np.exp(THETA[0]):.6g}" in FIT.summary(exponentiate=True)


def test_fits_side_by_side():
    other = replace(FIT.delta(lambda b: {"b": b[1], "sum": b.sum()}), n_clusters=(5,))
    both = table({"<i>all</i>": FIT, "50% _a": other}, stars=True)
    frame = both.to_frame()
    assert list(frame.index) == [*NAMES, "sum"]
    np.testing.assert_allclose(frame["50% _a"].estimate.dropna(), [THETA[1], THETA.sum()])
    assert re.search(rf"\nsum +{THETA.sum():.4g}\**\n +\({COV.sum() ** 0.5:.4g}\)", str(both))
    assert "50% _a: Warning: 5 clusters are few" in str(both)
    assert "<b>" not in both.to_html() and "&lt;i&gt;all" in both.to_html()
    latex = both.to_latex()
    assert r"x\_1\textless{}/b\textgreater{} \& \$5\%" in latex and r"50\% \_a" in latex
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    assert {line.count(" & ") for line in rows} == {2}
    assert str(table([FIT, FIT])).split()[:2] == ["(1)", "(2)"]
    with pytest.raises(TypeError, match=r"\(2\) is a ndarray"):
        table([FIT, THETA])
