import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import statsmodels.api as sm

import jaxroot
from jaxroot import models
from jaxroot.equations.setup import set_up

rng = np.random.default_rng(0)
N = 300
W = rng.normal(size=(N, 8))
A = (rng.random(N) < 1 / (1 + np.exp(-W[:, 0]))).astype(float)
Y = 2 * A + W[:, 0] + W[:, 1] * A + rng.normal(size=N)


def test_a_block_at_a_maximum_of_its_loss_is_warned_of():
    H = jaxroot.stack(
        peak=jaxroot.from_loss(lambda x, theta: -((x - theta["peak"]) ** 2)),
        twice=lambda x, theta: 2 * theta["peak"] - x - theta["twice"],
    )
    with pytest.warns(UserWarning, match="maximum or a saddle"):
        jaxroot.solve(H, np.array([-1.0, 1.0]))


MOMENTS = jaxroot.stack(
    spread=lambda x, theta: jnp.log(theta["variance"]) / 2 - theta["spread"],
    variance=lambda x, theta: (x - theta["mean"]) ** 2 - theta["variance"],
    mean=lambda x, theta: x - theta["mean"],
)


def test_blocks_are_solved_in_the_order_that_they_read_each_other():
    # All at once, this would start at the logarithm of zero.
    fit = jaxroot.solve(MOMENTS, Y)
    expected = {"mean": Y.mean(), "spread": np.log(Y.std()), "variance": Y.var()}
    assert fit.theta == pytest.approx(expected)
    centred = Y - Y.mean()
    influence = [centred, (centred**2 / Y.var() - 1) / 2, centred**2 - Y.var()]
    np.testing.assert_allclose(jaxroot.sandwich(MOMENTS, Y, fit).cov, np.cov(influence, ddof=0) / N)


def test_a_stack_is_differentiable():
    slope = jax.grad(lambda unit: jaxroot.solve(MOMENTS, unit * Y).theta["spread"])(2.0)
    assert slope == pytest.approx(0.5)


def test_blocks_that_read_each_other_are_solved_together():
    H = jaxroot.stack(
        a=lambda x, theta: x - theta["a"] - theta["b"].sum(),
        b=lambda x, theta: [theta["a"] - theta["b"][0], 2 * theta["a"] - theta["b"][1]],
    )
    fit = jaxroot.solve(H, Y, {"b": [0.0, 0.0]})
    np.testing.assert_allclose(fit.theta["b"], [Y.mean() / 4, Y.mean() / 2])


def test_a_failure_names_its_block():
    H = jaxroot.stack(
        mean=lambda x, theta: x - theta["mean"],
        impossible=lambda x, theta: (theta["mean"] - theta["impossible"]) ** 2 + 1,
    )
    with pytest.raises(jaxroot.SolveError, match="impossible") as failure:
        jaxroot.solve(H, Y)
    assert failure.value.solution.theta["mean"] == pytest.approx(Y.mean())


def test_built_in_blocks_pick_their_parts_and_others_see_the_labels_as_given():
    H = jaxroot.stack(
        chance=models.logistic(intercept=True, classes=(2, 4)).on("W", "label"),
        label=lambda row, theta: row["label"] - theta["label"],
    )
    data = {"W": scipy.sparse.csr_array(W), "label": 2 + 2 * A}
    equation = set_up(H, data, None).problem.equation
    assert equation.form.only_in_products(equation.form.row[0])
    fit = jaxroot.solve(H, data)
    expected = sm.Logit(A, sm.add_constant(W)).fit(disp=0).params
    np.testing.assert_allclose(fit.theta["chance"], expected, rtol=1e-6)
    assert fit.theta["label"] == pytest.approx(2 + 2 * A.mean())


def test_a_block_may_jump():
    H = jaxroot.stack(
        median=lambda x, theta: jnp.sign(x - theta["median"]),
        deviation=jaxroot.from_loss(lambda x, t: (jnp.abs(x - t["median"]) - t["deviation"]) ** 2),
    )
    fit = jaxroot.solve(H, Y[1:])
    median = np.median(Y[1:])
    assert fit.theta == pytest.approx({"median": median, "deviation": abs(Y[1:] - median).mean()})


@pytest.mark.long_except("hajek_msm-True")
@pytest.mark.parametrize(("case", "normalise"), [("hajek_msm", True), ("horvitz_thompson", False)])
def test_ipw_matches_nhefs(shared, case, normalise):
    folder = shared / "reference" / "ipw_nhefs"
    frame = pd.read_csv(folder / "data.csv")
    expected = json.loads((folder / "expected.json").read_text())["models"][case]
    data = frame[expected["covariates"]], frame["qsmk"], frame["wt82_71"]
    model = models.ipw(normalise=normalise)
    assert set_up(model, data, None).problem.equation.form
    fit = jaxroot.solve(model, data)
    result = jaxroot.sandwich(model, data, fit)
    assert fit.theta["ate"] == pytest.approx(expected["ate"], rel=1e-6)
    assert result.stderr["ate"] == pytest.approx(expected["ate_se"], rel=1e-6)
    errors = expected["covariances"]["HC0"]["se"][-19:]
    np.testing.assert_allclose(result.stderr["propensity"], errors, rtol=1e-6)
    assert list(fit.names[:3]) == ["ate", "propensity.intercept", "propensity.sex"]


@pytest.mark.long
def test_g_formula_and_aipw_match_their_formulas():
    X = sm.add_constant(W)
    p = sm.Logit(A, X).fit(disp=0).predict()
    m1, m0 = (X @ np.linalg.lstsq(X[arm == A], Y[arm == A])[0] for arm in (1, 0))
    fit = jaxroot.solve(models.g_formula(), (W, A, Y))
    assert fit.theta["ate"] == pytest.approx(np.mean(m1 - m0))
    influence = m1 - m0 - np.mean(m1 - m0)
    for sign, arm, fitted in [(1, A, m1), (-1, 1 - A, m0)]:
        lever = X @ np.linalg.solve((X.T * arm) @ X, X.sum(0))
        influence += sign * lever * arm * (Y - fitted)
    stderr = jaxroot.sandwich(models.g_formula(), (W, A, Y), fit).stderr["ate"]
    assert stderr == pytest.approx(influence.std() / np.sqrt(N))

    expected = np.mean(m1 - m0 + A * (Y - m1) / p - (1 - A) * (Y - m0) / (1 - p))
    assert jaxroot.solve(models.aipw(), (W, A, Y)).theta["ate"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxroot.stack(), "at least one"),
        (lambda: jaxroot.stack(a=3), "function or a model"),
        (lambda: jaxroot.solve(MOMENTS, Y, {"maen": 0.0}), "maen"),
        (lambda: jaxroot.solve(MOMENTS, W), "block 'mean'"),
        (lambda: jaxroot.solve(models.poisson().on("W", "z"), {"W": W, "y": Y}), "not 'z'"),
        (lambda: jaxroot.solve(jaxroot.stack(a=models.poisson()), (W, Y)), "not negative"),
        (lambda: jaxroot.solve(models.ipw(), (W, 2 * A - 1, Y)), "0 or 1"),
        (lambda: jaxroot.solve(models.ipw(), (W, 0 * A, Y)), "same treatment"),
        (lambda: models.ipw(models.poisson()), "binomial"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_sandwich_takes_a_badly_conditioned_block():
    year = np.random.default_rng(0).integers(1990, 2021, 200).astype(float)
    y = (year - 2005) ** 2 / 100 + np.sin(np.arange(200))
    H = jaxroot.stack(
        trend=models.least_squares(), mean=lambda row, t: t["mean"] - (row[0] @ t["trend"]) ** 2
    )
    errors = []
    for centre in (0, 2005):
        data = (year[:, None] - centre) ** np.arange(4), y
        found = jaxroot.sandwich(H, data, jaxroot.solve(H, data)).stderr
        errors.append([found["mean"], found["trend"][3]])
    np.testing.assert_allclose(*errors, 1e-6)


Z, X = W[:, :2], W[:, 0]
SHOCK = rng.normal(size=N)
WORKS = (0.3 + Z @ [0.5, 1.0] + SHOCK > 0).astype(float)
WAGE = WORKS * (1 + 2 * X + 0.8 * SHOCK + 0.6 * rng.normal(size=N))
WAGES = {"Z": pd.DataFrame(Z, columns=["school", "kids"]), "works": WORKS, "x": X, "wage": WAGE}


def with_mills(row, theta):
    index = theta["selection"][0] + row["Z"] @ theta["selection"][1:]
    return jnp.append(row["x"], jax.scipy.stats.norm.pdf(index) / jax.scipy.stats.norm.cdf(index))


HECKMAN = jaxroot.stack(
    outcome=models.least_squares(intercept=True).on(with_mills, "wage", weight="works"),
    selection=models.glm("binomial", "probit", intercept=True).on("Z", "works"),
).named(outcome=["intercept", "school", "mills"])


def heckman_by_hand():
    """Each step by statsmodels, and the errors from the two steps' influence values."""
    design = sm.add_constant(Z)
    probit = sm.Probit(WORKS, design).fit(disp=0, tol=1e-12)
    index = design @ probit.params
    mills = scipy.stats.norm.pdf(index) / scipy.stats.norm.cdf(index)
    R = np.column_stack([np.ones(N), X, mills])
    beta = sm.OLS(WAGE[WORKS == 1], R[WORKS == 1]).fit().params
    first = probit.model.score_obs(probit.params) @ probit.cov_params()
    errors, moves = WORKS * (WAGE - R @ beta), -(mills * (mills + index))[:, None] * design
    cross = np.outer([0, 0, 1], errors @ moves) - beta[2] * (R.T * WORKS) @ moves
    second = (R * errors[:, None] + first @ cross.T) @ np.linalg.inv((R.T * WORKS) @ R)
    influence = np.column_stack([second, first])
    return np.append(beta, probit.params), influence.T @ influence


@pytest.fixture(scope="module")
def heckman():
    return jaxroot.estimate(HECKMAN, WAGES, correction="HC0")


def test_a_heckman_two_step_matches_a_calculation_by_hand(heckman):
    theta, cov = heckman_by_hand()
    np.testing.assert_allclose(heckman.to_frame()["estimate"], theta, rtol=1e-7)
    np.testing.assert_allclose(heckman.cov, cov, rtol=1e-6, atol=1e-10)
    assert heckman.names[2:5] == ("outcome.mills", "selection.intercept", "selection.school")


def test_a_blocks_name_stands_for_its_parameters_in_wald(heckman):
    theta, cov = heckman_by_hand()
    first, second = np.eye(6)[:3], np.eye(6)[3:]
    for restriction, R, r in [
        ("outcome", first, 0),
        (["selection", "outcome.mills"], np.eye(6)[2:], 0),
        ("2 * outcome = selection + 1", 2 * first - second, 1),
    ]:
        test, gap = heckman.wald(restriction), R @ theta - r
        assert test.df == len(R)
        assert test.statistic == pytest.approx(gap @ np.linalg.solve(R @ cov @ R.T, gap), 1e-5)
    assert heckman.wald("selection", value=theta[3:]).statistic < 1e-9
    with pytest.raises(KeyError, match="No parameter is named 'outcome'"):
        heckman["outcome"]
    with pytest.raises(ValueError, match="No parameter is named 'out'"):
        heckman.wald("out")


def test_built_in_blocks_that_read_each_other_are_solved_together():
    def on_rest(own, other):
        return models.least_squares().on(own, lambda row, t: row[2] - row[1 - own] @ t[other])

    H, data = jaxroot.stack(a=on_rest(0, "b"), b=on_rest(1, "a")), (W[:, :2], W[:, 2:5] + 1, Y)
    with pytest.raises(ValueError, match="give one of them a start"):
        jaxroot.solve(H, data)
    fit = jaxroot.solve(H, data, {"a": np.zeros(2)})
    expected = np.linalg.lstsq(np.hstack(data[:2]), Y)[0]
    np.testing.assert_allclose(np.append(fit.theta["a"], fit.theta["b"]), expected)
    with pytest.raises(ValueError, match="block of 2 parameters with one of 3"):
        jaxroot.sandwich(H, data, fit).wald("a = b")


def test_a_blocks_weights_may_come_from_another():
    def inverse_chance(row, theta):
        return row["a"] / jax.nn.sigmoid(row["W"] @ theta["propensity"])

    H = jaxroot.stack(
        mean=models.glm("gamma", "inverse").on(lambda row: 1.0, "y", weight=inverse_chance),
        propensity=models.logistic().on("W", "a"),
    )
    fit = jaxroot.solve(H, {"W": W, "a": A, "y": Y**2})
    weights = A / sm.Logit(A, W).fit(disp=0).predict()
    assert 1 / fit.theta["mean"][0] == pytest.approx(np.average(Y**2, weights=weights))


def reading(name):
    return models.least_squares().on(0, lambda row, theta: row[1] - theta[name].sum())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxroot.stack(a=models.poisson()), r"in row \d+\. This is in the block 'a'\.$"),
        (lambda: jaxroot.stack(a=models.poisson().on(0, 5)), "not 5. This is in the block 'a'"),
        (lambda: jaxroot.stack(a=lambda row, t: row[0] - t["a"]), "block 'a'. Its parameter is"),
        (lambda: jaxroot.stack(a=reading("a")), "only the other blocks.*block 'a'"),
        (lambda: jaxroot.stack(a=reading("c"), b=models.least_squares()), r"'c'.*\['b'\].*'a'"),
        (lambda: reading("a"), "only in a block of a stack"),
        (lambda: jaxroot.stack(a=models.least_squares()).named(a=["x"]), "8 parameters.*1 names"),
        (lambda: MOMENTS.named(maen="x"), "no block 'maen'"),
        (lambda: HECKMAN.named(outcome=["x", "x", "z"]), "must differ"),
        (
            lambda: jaxroot.stack(a=models.two_stage_least_squares().on(with_mills, 1, 2)),
            "block 'a' fits its first stage",
        ),
    ],
)
def test_an_errors_own_text_names_its_block(make, message):
    with pytest.raises((ValueError, TypeError)) as failure:
        jaxroot.solve(make(), (W, Y))
    assert re.search(message, str(failure.value))
