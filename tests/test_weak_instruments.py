"""The first-stage F and the score test, against regressions in statsmodels."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.formula.api as smf

import jaxroot
from jaxroot import estimate, models

LS = models.least_squares()


def drawn(strength, n=400, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 6)), columns=["a", "b", "c", "w", "u", "v"])
    table["x"] = strength * (table.a + table.b / 2) + table.w + 0.8 * table.u + 0.6 * table.v
    return table.assign(y=1 + table.x + table.w + table.u, firm=np.arange(n) // 4)


def anderson_rubin(table, value, rest="w"):
    """The t statistic of the instrument, in a regression of what the hypothesis leaves of y."""
    fit = smf.ols(f"I(y - {value} * x) ~ a + {rest}", table).fit(cov_type="HC2")
    return fit.tvalues["a"]


def first_stage_f(fit):
    (remark,) = (text for text in fit.remarks if text.startswith("First-stage F for x: "))
    return float(remark.split()[4].rstrip(".").replace(",", ""))


@pytest.mark.parametrize(("effects", "rest"), [("", "w"), (" | firm", "w + C(firm)")])
def test_one_weak_instrument(effects, rest):
    table = drawn(0.25)
    fit = estimate(LS, table, formula=f"y ~ w + [x ~ a]{effects}")
    first = smf.ols(f"x ~ a + {rest}", table).fit(cov_type="HC2")
    assert first_stage_f(fit) == pytest.approx(first.tvalues["a"] ** 2, abs=0.05)
    df = estimate(LS, table, formula=f"x ~ a + w{effects}")["a"].df
    row, critical = fit["x"], scipy.stats.t.isf(0.025, df)
    assert row.pvalue == pytest.approx(
        2 * scipy.stats.t.sf(abs(anderson_rubin(table, 0, rest)), df)
    )
    ends = [anderson_rubin(table, end, rest) for end in (row.lower, row.upper)]
    np.testing.assert_allclose(ends, [critical, -critical], 1e-6)
    assert fit.wald(f"x = {row.upper}").pvalue == pytest.approx(0.05)
    assert fit["w"].upper - fit["w"].estimate == pytest.approx(fit["w"].estimate - fit["w"].lower)


def test_a_useless_instrument_bounds_nothing(tmp_path):
    fit = estimate(LS, drawn(0), formula="y ~ w + [x ~ a]", clusters="firm")
    assert fit["x"][["lower", "upper"]].tolist() == [-np.inf, np.inf]
    assert "score test" in fit.summary()
    fit.save(tmp_path / "fit.npz")
    assert jaxroot.load(tmp_path / "fit.npz").summary() == fit.summary()


def test_strong_instruments_keep_the_t_interval():
    fit = estimate(LS, drawn(2), formula="y ~ w + [x ~ a + b]")
    half = scipy.stats.t.isf(0.025, fit.df) * fit.stderr
    np.testing.assert_allclose(fit.interval(), [fit.theta - half, fit.theta + half])
    assert first_stage_f(fit) > 100 and "score test" not in fit.summary()


def test_several_instruments_have_moreiras_test():
    """With even noise it is near the classical test, whose p value is simulated here."""
    table, rng = drawn(0.04, n=6000), np.random.default_rng(0)
    fit = estimate(LS, table, formula="y ~ w + [x ~ a + b + c]")
    left = [smf.ols(f"{name} ~ w", table).fit().resid for name in "yxabc"]
    Y, Q = np.column_stack(left[:2]), np.linalg.qr(np.column_stack(left[2:]))[0]
    noise, null, other = np.cov((Y - Q @ Q.T @ Y).T), np.array([1, -0.4]), np.array([0.4, 1])
    other = np.linalg.solve(noise, other)
    S, T = (Q.T @ Y @ v / np.sqrt(v @ noise @ v) for v in (null, other))
    S = np.vstack([S, rng.normal(size=(100_000, 3))])
    gap = np.sum(S**2, axis=1) - T @ T
    ratios = gap + np.sqrt(gap**2 + 4 * (S @ T) ** 2)
    assert fit.wald("x = 0.4").pvalue == pytest.approx(np.mean(ratios > ratios[0]), 0.1)


def test_gmm_weights_the_instruments_efficiently():
    table = drawn(1).assign(y=lambda table: table.y + table.u * table.a)
    fit = jaxroot.gmm(LS, table, formula="y ~ [x ~ a + b + c]")
    X, Z = (np.column_stack([table.y**0, table[list(names)]]) for names in ("x", "abc"))
    S = Z.T @ Z
    for _ in range(2):
        W, moved = np.linalg.inv(S), Z.T @ X
        theta = np.linalg.solve(moved.T @ W @ moved, moved.T @ W @ Z.T @ table.y)
        each = Z * (table.y - X @ theta).to_numpy()[:, None]
        S = each.T @ each
    np.testing.assert_allclose(fit.theta, theta, 1e-7)
    assert fit.j_df == 2
    assert fit.j_statistic == pytest.approx(each.sum(axis=0) @ W @ each.sum(axis=0))


def test_the_bootstrap_fits_the_first_stage_again():
    rng = np.random.default_rng(0)
    Z, noise, weight = rng.normal(size=(60, 3)), rng.normal(size=60), rng.uniform(1, 2, 60)
    x = Z.sum(axis=1) / 3 + noise
    y, ids = x + noise + rng.normal(size=60), np.arange(60) // 20
    model = jaxroot.models.two_stage_least_squares(intercept=True)

    def data(count):
        return jaxroot.Weighted((x, y, np.c_[Z + 1e6, Z[:, 0]]), sampling=weight * count)

    drawn = jaxroot.bootstrap(model, data(1), jaxroot.solve(model, data(1)), draws=9, clusters=ids)
    resamples = [np.array([a, b, 3 - a - b])[ids] for a in range(4) for b in range(4 - a)]
    roots = np.array([jaxroot.solve(model, data(count)).theta for count in resamples])
    gaps = np.abs(np.asarray(drawn.replicates)[:, None] - roots).max(axis=2)
    assert gaps.min(axis=1).max() < 1e-7 and len(set(gaps.argmin(axis=1))) > 3
