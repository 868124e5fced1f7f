"""Groups as units, GEE and conditional logistic regression."""

import itertools
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.discrete.conditional_models import ConditionalLogit

import jaxroot
from jaxroot import Grouped, Weighted, models, sandwich, solve

EVEN = np.arange(80) % 4 + 1
UNEVEN = np.array([10_000, *EVEN])


def sample(sizes, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = np.column_stack([np.ones(len(ids)), rng.standard_normal(len(ids))])
    y = X @ [0.5, 1] + rng.standard_normal(len(sizes))[ids] + rng.standard_normal(len(ids))
    return X, y, ids


def averaged(group, theta):
    """Least squares in which every group counts alike."""
    (X, y), mask = group
    return (mask * (y - X @ theta)) @ X / mask.sum()


def fitted(H, data, theta0=None, **options):
    found = sandwich(H, data, solve(H, data, theta0), **options)
    return np.stack([found.theta, found.stderr])


@pytest.mark.parametrize("sizes", [EVEN, UNEVEN], ids=["even", "uneven"])
def test_a_group_is_a_cluster(sizes):
    X, y, ids = sample(sizes)
    data, start = Grouped((X, y), [f"id{i:03}" for i in ids]), np.zeros(2)
    rows, model = Weighted((X, y), sampling=1 / sizes[ids]), models.least_squares()
    assert_allclose(fitted(averaged, data, start), fitted(model, rows, clusters=ids), 1e-9)
    assert_allclose(
        fitted(averaged, data, start, clusters=data.per_group(ids // 3), correction="HC3"),
        fitted(model, rows, clusters=ids // 3, correction="HC3"),
        1e-9,
    )
    assert sandwich(averaged, data, solve(averaged, data, start)).n == len(sizes)


def test_uneven_groups_take_memory_by_their_rows_and_compile_once():
    from jaxroot.equations.setup import set_up

    X, y, ids = sample(np.array([10_000, *[1] * 20_000]))
    first, second = (set_up(averaged, Grouped((X, y), ids), np.zeros(2)) for _ in range(2))
    held = first.problem.equation, first.problem.source.table.leaves
    assert sum(np.size(leaf) for leaf in jax.tree.leaves(held)) < 6 * len(y)
    assert first.problem.equation.function.graph == second.problem.equation.function.graph


def test_weights_are_for_whole_groups():
    (X, y, ids), start = sample(EVEN), np.zeros(2)
    count = np.arange(80) % 3
    again = np.flatnonzero(count[ids] == 2)
    rows = np.concatenate([np.flatnonzero(count[ids]), again])
    copies = np.concatenate([ids[count[ids] > 0], 100 + ids[again]])
    expected = fitted(averaged, Grouped((X[rows], y[rows]), copies), start)
    data = Grouped((X, np.where(count[ids], y, np.nan)), ids)
    for frequency in (count, count[ids]):
        assert_allclose(fitted(averaged, Weighted(data, frequency=frequency), start), expected)
    kept = np.arange(len(y)) % 5 > 0
    assert_allclose(
        fitted(averaged, Weighted(Grouped((X, y), ids), sampling=1.0 * kept), start),
        fitted(averaged, Grouped((X[kept], y[kept]), ids[kept]), start),
    )


def test_bad_groups_are_named():
    (X, y, ids), start = sample(EVEN), np.zeros(2)
    gap = np.where(np.arange(len(y)) == 7, np.nan, 0)
    for data, message in [
        (Grouped((X, y), ids + gap), "`ids` holds nan in row 7"),
        (Grouped((X, y), [None, *"a" * 199]), "`ids` holds nan in row 0"),
        (Grouped((X, y + gap), ids), f"nan in row 7, which is in group {ids[7]}"),
        (Grouped((X, y), ids[1:]), "199 rows"),
        (Weighted(Grouped((X, y), ids), sampling=y**2), "same throughout a group"),
        (Grouped(Weighted((X, y), sampling=y**2), ids), "whole groups"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            solve(averaged, data, start)
    with pytest.raises(TypeError, match="one row at a time"):
        solve(models.least_squares(), Grouped((X, y), ids))
    for model in (models.gee("gaussian"), models.conditional_logistic()):
        with pytest.raises(TypeError, match="Grouped"):
            solve(model, (X, y))
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda data: solve(averaged, data, start).theta)(Grouped((X, y), ids))


def test_derivatives_pass_through_groups():
    X, y, ids = sample(EVEN)
    weighted = X.T / EVEN[ids]
    slope = jax.grad(lambda y: solve(averaged, Grouped((X, y), ids), np.zeros(2)).theta[1])(y)
    assert_allclose(slope, np.linalg.solve(weighted @ X, weighted)[1], atol=1e-12)


@pytest.mark.parametrize("correlation", ["exchangeable", "ar1"])
def test_gee_against_r(shared, correlation):
    folder = shared / "formula" / "ohio"
    expected = json.loads((folder / "expected.json").read_text())["fits"][f"gee_{correlation}"]
    frame = pd.read_csv(folder / "data.csv")
    model = models.gee("binomial", correlation=correlation, intercept=True)
    data = Grouped((frame[["age", "smoke"]], frame.resp), frame.id)
    found = sandwich(model, data, fit := solve(model, data))
    assert list(found.names) == ["intercept", "age", "smoke", "correlation", "scale"]
    if correlation == "ar1":  # geepack fits α to the pairs at every distance
        assert np.all(
            np.abs(found.theta[:3] - np.array(expected["estimates"])) < 0.1 * found.stderr[:3]
        )
        return
    assert_allclose(found.theta[:4], [*expected["estimates"], expected["alpha"]], 1e-7)
    assert_allclose(found.stderr[:3], expected["stderr"], 1e-7)
    chance = 1 / (1 + np.exp(-expected["estimates"][0]))
    assert_allclose(model.predict(fit, np.zeros((1, 2))), chance, 1e-7)


def test_gee_against_statsmodels():
    X, y, ids = sample(EVEN)
    offset = X[:, 1] ** 2 / 10
    y, family = 1e4 * np.exp(y / 3), sm.families.Gamma(sm.families.links.Log())
    peer = sm.GEE(y, X, ids, family=family, offset=offset).fit(ctol=1e-12)
    model = models.gee("gamma", "log", correlation="independence")
    assert_allclose(fitted(model, Grouped((X, y, offset), ids)), [peer.params, peer.bse], 1e-7)


@pytest.mark.parametrize("correlation", ["ar1", "unstructured"])
def test_gee_with_missed_times_against_dense_matrices(correlation):
    X, y, ids = sample(np.full(150, 4))
    waves = pd.Series(ids).groupby(ids).cumcount().to_numpy()
    kept = np.random.default_rng(1).permutation(600)[:480]
    X, y, ids, waves = X[kept], np.round(50 * np.exp(y[kept] / 4)), ids[kept], waves[kept]
    data = Grouped({"X": X, "y": y, "time": 2000 + 3 * waves}, ids)
    theta, stderr = fitted(models.gee("poisson", correlation=correlation), data)
    beta, alpha, scale = theta[:2], theta[2:-1], theta[-1]
    R = alpha[0] ** np.abs(np.arange(4) - np.arange(4)[:, None])
    if correlation == "unstructured":
        R[np.triu_indices(4, 1)] = R.T[np.triu_indices(4, 1)] = alpha
    mean = np.exp(X @ beta)
    pearson, scores, bread, excess = (y - mean) / mean**0.5, [], 0, np.zeros((4, 4))
    for rows in (np.flatnonzero(ids == one) for one in np.unique(ids)):
        rows = rows[np.argsort(waves[rows])]
        D, at = X[rows] * mean[rows, None] ** 0.5, np.ix_(waves[rows], waves[rows])
        scores.append(D.T @ np.linalg.solve(R[at], pearson[rows]))
        bread = bread + D.T @ np.linalg.solve(R[at], D)
        pairs = np.eye(len(rows), k=1) if correlation == "ar1" else 1
        excess[at] += pairs * (np.outer(pearson[rows], pearson[rows]) - scale * R[at])
    moves = np.linalg.solve(bread, np.transpose(scores))
    assert_allclose(moves.sum(axis=1), 0, atol=1e-8)
    assert_allclose(stderr[:2], np.linalg.norm(moves, axis=1), 1e-7)
    assert_allclose(scale, np.mean(pearson**2), 1e-7)
    assert_allclose(excess.sum() if correlation == "ar1" else np.triu(excess, 1), 0, atol=1e-4)


def test_gee_refusals():
    X, y, ids = sample(EVEN)
    rows = {"X": X, "y": y, "time": np.arange(200.0)}
    for correlation, data, message in [
        ("ar1", Grouped(rows | {"time": 5 + 0 * y}, ids), "Group 1 has the same time twice"),
        ("unstructured", Grouped(rows, ids), "200 times"),
        ("unstructured", Grouped(rows | {"time": np.arange(200) % 4}, np.arange(200) // 2), "both"),
        ("exchangeable", Grouped(rows, np.arange(200)), "Every group has one row"),
    ]:
        with pytest.raises(ValueError, match=message):
            solve(models.gee("gaussian", correlation=correlation), data)
    with pytest.raises(ValueError, match=f"in row {np.argmax(y < 0)}"):
        solve(models.gee("poisson"), Grouped(rows, ids))


@pytest.mark.long
def test_gee_in_float32_with_a_year_and_with_timestamps(float32):
    X, y, ids = sample(EVEN)
    wave = pd.Series(ids).groupby(ids).cumcount().to_numpy()
    X, y = np.float32(np.c_[X[:, 1], wave]), np.float32(np.round(20 * np.exp(y / 2)))
    model, rows = models.gee("poisson", correlation="ar1", intercept=True), {"X": X, "y": y}
    expected = fitted(model, Grouped(rows | {"time": np.float32(wave)}, ids))
    traced = jax.jit(lambda X: solve(model, Grouped((X, y), ids)).theta)(X + np.float32([0, 2015]))
    assert_allclose(traced[1:], expected[0, 1:], 5e-3)
    late = 2020 + wave / 1e5
    given = {"groups": ids, "time": late, "correction": "HC0"}
    fit = jaxroot.estimate(model, (X + np.float32([0, 2015]), y), **given)
    assert_allclose(np.stack([fit.theta, fit.stderr])[:, 1:], expected[:, 1:], 5e-3)
    with (
        pytest.raises(ValueError, match="no longer after"),
        warnings.catch_warnings(action="ignore"),
    ):
        solve(model, Grouped(rows | {"time": 1.7e9 + wave}, ids))


@pytest.mark.long
def test_large_matched_sets_against_a_recursion():
    sizes, rng = np.array([2000, 300, 40, 40, 3, 1]), np.random.default_rng(0)
    ids = np.repeat(np.arange(6), sizes)
    x = rng.standard_normal(len(ids))
    y = 1.0 * (rng.logistic(size=len(ids)) < x + np.array([0, 3, -3, 99, 0, 0])[ids])

    def loglik(beta):
        total = beta * x @ y
        for rows in (ids == one for one in range(6)):
            logs = np.r_[0, np.full(int(y[rows].sum()), -np.inf)]
            for eta in beta * x[rows]:
                logs[1:] = np.logaddexp(logs[1:], logs[:-1] + eta)
            total -= logs[-1]
        return total

    model, data = models.conditional_logistic(), Grouped((x, y), ids)
    (theta,), (stderr,) = fitted(model, data, correction="model")
    low, middle, high = (loglik(theta + side * stderr / 100) for side in (-1, 0, 1))
    assert abs(high - low) < 1e-7 and 2 * middle - low - high == pytest.approx(1e-4, 1e-4)
    for beta in (0.0, theta, 300.0):
        assert model.loglik([beta], data) == pytest.approx(loglik(beta), 1e-11)


def test_conditional_logistic():
    X, y, ids = sample(np.arange(80) % 6 + 1)
    X, y = np.column_stack([X[:, 1], X[:, 1] ** 2]), 1.0 * (y > 0.5)
    model, data = models.conditional_logistic(), Grouped((X + 1e6, y), ids)
    with pytest.warns(UserWarning, match="Dropped"):
        peer = ConditionalLogit(y, X, groups=ids).fit(method="newton", disp=0)
    theta, stderr = fitted(model, data, correction="model")
    assert_allclose([theta, stderr], [peer.params, peer.bse], 1e-5)
    loglik = 0
    for eta, cases in ((X[ids == i] @ theta, y[ids == i]) for i in range(80)):
        subsets = itertools.combinations(eta, int(cases.sum()))
        loglik += eta @ cases - np.log(sum(np.exp(sum(subset)) for subset in subsets))
    assert_allclose(model.loglik(theta, data), loglik, 1e-9)
    with pytest.raises(jaxroot.SolveError, match=r"do not determine x\[1\]"):
        solve(model, Grouped((np.column_stack([X[:, 0], ids / 7]), y), ids))
    with pytest.raises(jaxroot.SolveError, match=r"no finite root.*x\[1\]"):
        solve(model, Grouped((np.column_stack([X[:, 0], y]), y), ids))
    with pytest.raises(ValueError, match="control 0, but y is 2"):
        solve(model, Grouped((X, 2 * y), ids))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_gives_separated_sets_no_root(dtype):
    rng, ids = np.random.default_rng(0), np.arange(60) // 4
    x, flag, y = rng.normal(size=(100, 60)), *(rng.random((2, 100, 60)) < [[[0.2]], [[0.5]]])
    y = np.concatenate([y[:50] & ~flag[:50], y[50:] | flag[50:]])
    fit = jax.vmap(lambda X, y: solve(models.conditional_logistic(), Grouped((X, y), ids)))
    fits = jax.jit(fit)(np.stack([x, flag], axis=-1).astype(dtype), y.astype(dtype))
    assert (fits.status == jaxroot.Status.SEPARATION).all() and fits.passes.max() < 30


def test_one_case_in_each_set_is_a_stratified_cox_model(float32):
    X, y, ids = sample(EVEN + 1)
    x, case = np.float32(X[:, 1]), y == pd.Series(y).groupby(ids).transform("max").to_numpy()
    rows = {"X": x, "time": np.ones(len(y)), "event": case, "strata": ids}
    assert_allclose(
        fitted(models.conditional_logistic(), Grouped((x, case), ids)),
        fitted(models.cox(), rows, clusters=ids),
        1e-4,
    )


def test_a_stack_on_groups():
    X, y, ids = sample(EVEN)
    model, data = models.gee("gaussian", correlation="independence"), Grouped((X, y), ids)
    H = jaxroot.stack(fit=model, odds=lambda _, theta: jnp.exp(theta["fit"][1]) - theta["odds"])
    found = sandwich(H, data, solve(H, data))
    (_, slope), (_, stderr) = fitted(models.least_squares(), (X, y), clusters=ids)
    assert_allclose(
        [found.theta["odds"], found.stderr["odds"]], np.exp(slope) * np.array([1, stderr])
    )
