"""Cox regression, against R, statsmodels and the partial likelihood written out."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxroot
from jaxroot import Weighted, lasso_path, models, sandwich, solve

COX = models.cox()


def sample(n=60, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, 2))
    time = np.ceil(6 * rng.exponential(size=n) * np.exp(-X @ [0.6, -0.4]))
    return X, time, 1.0 * (rng.random(n) < 0.75)


def fitted(data, model=COX, **options):
    found = sandwich(model, data, solve(model, data), **options)
    return np.concatenate([found.theta, found.stderr])


def written_out(eta, weight, start, time, event, strata, efron=True):
    """The log partial likelihood, with a row of two matrices for each event."""
    dead = np.flatnonzero(event)
    at, alike = time[dead, None], strata[dead, None] == strata
    at_risk, tied = alike & (start < at) & (at <= time), alike & (at == time) & (event > 0)
    ties, before = tied.sum(axis=1), np.tril(tied[:, dead], -1).sum(axis=1)
    shares = at_risk - efron * tied * (before / ties)[:, None]
    logs = jax.nn.logsumexp(jnp.where(shares > 0, eta, -jnp.inf), 1, shares * weight)
    return (weight * event) @ eta - (tied @ weight / ties) @ logs


@pytest.mark.parametrize("name", ["cox_efron", "cox_breslow", "cox_strata", "cox_counting"])
def test_against_r(shared, name):
    folder = shared / "formula" / ("heart" if name == "cox_counting" else "lung")
    expected = json.loads((folder / "expected.json").read_text())["fits"][name]
    frame = pd.read_csv(folder / "data.csv").dropna(subset=expected["names"])
    frame, options = frame.rename(columns={"stop": "time"}), expected["options"]
    data = {"X": frame[expected["names"]], "time": frame.time, "event": frame.event}
    data |= {"start": frame.get("start"), "strata": frame.get(options.get("strata"))}
    model = models.cox(options["ties"])
    fit = solve(model, data)
    assert list(fit.names) == expected["names"]
    assert_allclose(fit.theta, expected["estimates"], 1e-7)
    robust = sandwich(model, data, fit, clusters=frame.get(options.get("clusters")))
    assert_allclose(robust.stderr, expected["stderr"], 1e-7)
    plain = sandwich(model, data, fit, correction="model")
    assert_allclose(plain.stderr, expected["model_stderr"], 1e-7)
    assert_allclose(model.loglik(fit, data), expected["loglik"], 1e-10)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_everything_at_once_against_the_likelihood(ties):
    (X, time, event), rng = sample(), np.random.default_rng(1)
    start, strata = np.floor(time * rng.random(60)), rng.integers(3, size=60)
    weight, offset = rng.uniform(0.5, 3, 60), rng.standard_normal(60)
    rows = {"X": X, "time": time, "event": event, "start": start, "offset": offset}
    data = Weighted(rows | {"strata": np.array(list("abc"))[strata]}, sampling=weight)
    model = models.cox(ties)
    fit = solve(model, data)

    def loglik(beta, weight):
        return written_out(X @ beta + offset, weight, start, time, event, strata, ties == "efron")

    slopes = jax.jit(jax.jacfwd(jax.grad(loglik), (0, 1)))
    hessian, by_weight = slopes(fit.theta, weight)
    moves = np.linalg.solve(hessian, by_weight) * weight  # the infinitesimal jackknife
    assert_allclose(moves.sum(axis=1), 0, atol=1e-8)
    assert_allclose(sandwich(model, data, fit).cov, moves @ moves.T, 1e-7)
    assert_allclose(model.loglik(fit, data), jax.jit(loglik)(fit.theta, weight), 1e-12)
    assert_allclose(jaxroot.influence(model, data, fit), -60 * moves.T, atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_hazards_far_beyond_the_range_of_floats(seed):
    """Late rows have risks of exp(1000) beside early ones, so no running sum may be subtracted."""
    (X, time, event), rng = sample(seed=seed), np.random.default_rng(seed)
    start, strata = np.floor(time * rng.random(60)), rng.integers(2, size=60)
    offset = 10.0 ** (seed - 2) * np.minimum(start, 9)
    data = {"X": X, "time": time, "event": event, "start": start, "strata": strata}
    expected = written_out(X @ [1, 2] + offset, np.ones(60), start, time, event, strata)
    assert_allclose(COX.loglik([1, 2], data | {"offset": offset}), expected, 1e-11)


def test_an_outlier_that_dies_first_changes_nothing():
    X, time, event = sample()
    more = np.vstack([X, [5000, 0]]), np.append(time, 0.5), np.append(event, 1)
    assert_allclose(fitted(more), fitted((X, time, event)), 1e-6)


def test_many_rows_against_statsmodels():
    X, time, event = sample(30_000)
    peer = sm.PHReg(time, X, event, ties="efron").fit()
    assert_allclose(fitted((X, time, event), correction="model"), [*peer.params, *peer.bse], 1e-7)


def test_curves_against_statsmodels_and_by_hand():
    X, time, event = sample()
    strata, model = np.arange(60) % 2, models.cox("breslow")
    data = {"X": X, "time": time, "event": event, "strata": strata}
    fit, peer = solve(model, data), sm.PHReg(time, X, event, strata=strata).fit()
    baseline = model.baseline_hazard(fit, data)
    for stratum, (times, before, _) in enumerate(peer.baseline_cumulative_hazard):
        assert_allclose(baseline.time[baseline.strata == stratum], times)
        assert_allclose(baseline.cumulative[baseline.strata == stratum][:-1], before[1:], 1e-6)
    curves = model.survival(fit, data, X, time, strata=strata)
    assert_allclose(event + np.log(np.diagonal(curves)), model.residuals(fit, data), atol=1e-12)
    assert np.all(model.survival(fit, data, X, [0.5], strata=strata) == 1)
    with pytest.raises(ValueError, match="stratum 7"):
        model.survival(fit, data, X[:1], strata=[7])
    tied = np.arange(4.0), [1, 1, 2, 3], [1, 1, 1, 0]
    assert_allclose(COX.baseline_hazard([0.0], tied).cumulative, [7 / 12, 13 / 12])


def log_hazards(beta, weight, X, start, time, event, strata, new, at, efron):
    """For the stratum 0, at each of the times `at`."""
    dead, risk = np.flatnonzero(event * (strata == 0)), weight * jnp.exp(X @ beta) * (strata == 0)
    when = time[dead, None]
    tied = (when == time) & (event > 0) & (strata == 0)
    ties, before = tied.sum(axis=1), np.tril(tied[:, dead], -1).sum(axis=1)
    shares = ((start < when) & (when <= time)) - efron * tied * (before / ties)[:, None]
    return jnp.log(tied @ weight / ties / (shares @ risk) @ (when <= at)) + new @ beta


def test_bands_against_the_jackknife():
    (X, time, event), rng = sample(), np.random.default_rng(1)
    start, strata = np.floor(time * rng.random(60)), np.arange(60) % 2
    weight, new, at = rng.uniform(0.5, 3, 60), np.array([0.5, -1]), np.array([2.0, 7.0])
    frame = pd.DataFrame({"a": X[:, 0] + 2000, "b": X[:, 1], "t0": start, "t": time, "e": event})
    frame = frame.assign(s=strata, w=weight, id=np.arange(60) // 3)
    options = {"formula": "Surv(t0, t, e) ~ a + b", "strata": "s", "weights": "w"}
    fit = jaxroot.estimate(COX, frame, clusters="id", correction="HC0", **options)
    bands = fit.survival({"a": [2000.5], "b": [-1], "s": [0]}, [0, 0.5, *at], level=0.9)

    def both(beta, weight):
        score = jax.grad(lambda beta: written_out(X @ beta, weight, start, time, event, strata))
        logs = log_hazards(beta, weight, X, start, time, event, strata, new, at, True)
        return (score(beta), logs), logs

    (score, curve), logs = jax.jit(jax.jacfwd(both, (0, 1), has_aux=True))(fit.theta, weight)
    moves = (curve[1] - curve[0] @ np.linalg.solve(*score)) * weight
    stderr = np.linalg.norm(moves.reshape(2, 20, 3).sum(axis=2), axis=1)
    critical = scipy.stats.t(19).ppf(0.95)
    for name, side in [("estimate", 0), ("lower", critical), ("upper", -critical)]:
        assert_allclose(bands[name][at], [np.exp(-np.exp(logs + side * stderr))], 1e-6)
    assert_allclose(bands["stderr"][at], [np.exp(logs - np.exp(logs)) * stderr], 1e-6)
    assert_allclose(bands["lower"][[0, 0.5]], [[1, np.nan]])
    with pytest.raises(ValueError, match="one column of `clusters`"):
        jaxroot.estimate(COX, frame, clusters=["id", "t"], **options).survival(level=0.9)


@pytest.mark.parametrize("correction", ["HC0", "model"])
def test_bands_count_frequencies_and_can_trust_the_model(correction):
    (X, time, event), count = sample(), np.arange(60) % 3
    model, rows = models.cox("breslow"), np.repeat(np.arange(60), count)
    fit = jaxroot.estimate(model, (X, time, event), frequency=count, correction=correction)
    X, time, event = X[rows], time[rows], event[rows]
    repeated = jaxroot.estimate(model, (X, time, event), correction=correction)
    bands = fit.survival(X[:1], [4], level=0.95)
    assert_allclose(bands, repeated.survival(X[:1], [4], level=0.95), 1e-7)
    if correction == "model":  # Tsiatis's variance
        risks = (time[(event > 0) & (time <= 4), None] <= time) * np.exp((X - X[0]) @ fit.theta)
        slope = risks.sum(axis=1) ** -2 @ risks @ (X - X[0])
        variance = np.sum(risks.sum(axis=1) ** -2) + slope @ fit.cov @ slope
        assert_allclose(bands["stderr"] / bands["estimate"], variance**0.5, 1e-7)


def test_a_lasso_and_its_cross_validation():
    (X, time, event), folds = sample(), np.arange(60) % 2
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "t": time, "e": event, "fold": folds})
    path = lasso_path(COX, frame, [0.25], formula="Surv(t, e) ~ a + b", folds="fold", tol=1e-8)

    def loglik(beta, rows):
        return sm.PHReg(time[rows], X[rows], event[rows], ties="efron").loglike(np.asarray(beta))

    score = sm.PHReg(time, X, event, ties="efron").score(np.asarray(path[0])) / 60
    assert path[0][1] == 0 and abs(score[1]) < 0.25 and score[0] == pytest.approx(0.25)
    gained = 0
    for rows in (folds == 0, folds == 1):
        beta = solve(models.cox(l1=0.25), (X[rows], time[rows], event[rows])).theta
        gained += loglik(beta, slice(None)) - loglik(beta, rows)
    assert path.loss[0] == pytest.approx(-gained / 60)


def test_split_intervals_clustered_by_subject_are_the_subjects():
    X, time, event = sample()
    ids = np.repeat(np.arange(60), time.astype(int))
    stop = np.concatenate([np.arange(1, t + 1) for t in time])
    split = X[ids], stop - 1, stop, event[ids] * (stop == time[ids])
    assert_allclose(fitted(split, clusters=ids), fitted((X, time, event)), 1e-8)


def test_invariances():
    (X, time, event), rng = sample(), np.random.default_rng(2)
    plain, order = fitted((X, time, event)), rng.permutation(60)
    rounded = np.where(rng.random(60) < 0.5, time / 10, [sum([0.1] * int(t)) for t in time])
    assert len(np.unique(rounded)) > len(np.unique(time))
    for times in (rounded, time + 1.7e9, time * 1e-12, time**9, time.astype(int)):
        assert_allclose(fitted((X, times, event)), plain, 1e-9)
    assert_allclose(fitted((X[order], time[order], event[order] > 0)), plain, 1e-9)
    assert_allclose(fitted((scipy.sparse.csr_array(X), time, event)), plain, 1e-9)
    moved = fitted((X * [1e6, 1] + [0, 1.7e9], time, event))
    assert_allclose(moved * [1e6, 1, 1e6, 1], plain, 1e-5)
    assert_allclose(fitted((X, time, event), pickle.loads(pickle.dumps(COX))), plain)


def test_frequencies_are_repeated_rows_and_zeros_are_absent():
    (X, time, event), count = sample(), np.random.default_rng(3).integers(3, size=60)
    repeated = fitted(tuple(np.repeat(x, count, axis=0) for x in (X, time, event)))
    spoiled = X, np.where(count > 0, time, -1), event
    assert_allclose(fitted(Weighted(spoiled, frequency=count)), repeated, 1e-8)
    with pytest.raises(ValueError, match="not whole, in row 0"):
        solve(COX, Weighted((X, time, event), frequency=np.full(60, 0.5)))


def test_float32(float32):
    X, time, event = sample(3000)
    peer = sm.PHReg(time, X, event, ties="efron").fit()
    found = fitted((np.float32(X + 2000), time + 1.7e9, event > 0), correction="model")
    assert found.dtype == np.float32
    assert_allclose(found, [*peer.params, *peer.bse], 2e-4)


def test_estimated_weights_and_regressors_count_in_a_stack():
    (X, time, event), rng = sample(), np.random.default_rng(4)
    treated = 1.0 * (rng.logistic(size=60) < X[:, 0])

    def parts(x, a, gamma):
        chance = jax.nn.sigmoid(gamma[0] + x @ gamma[1:])
        return jnp.stack([a, chance], -1), a / chance + (1 - a) / (1 - chance)

    def hazard(row, theta):
        x, weight = parts(row["X"], row["a"], theta["propensity"])
        return weight * COX((x, row["time"], row["event"]), theta["hazard"])

    H = jaxroot.stack(propensity=models.logistic(intercept=True).on("X", "a"), hazard=hazard)
    data = {"X": X, "a": treated, "time": time, "event": event}
    found = sandwich(H, data, solve(H, data, {"hazard": np.zeros(2)}))

    def total(theta, count):
        x, weight = parts(X, treated, theta[2:])
        rest = count * weight, 0 * time, time, event, 0 * time
        score = jax.grad(lambda beta: written_out(x @ beta, *rest))(theta[:2])
        errors = count * (treated - x[:, 1])
        return jnp.concatenate([score, errors.sum(keepdims=True), errors @ X])

    theta = np.concatenate([found.theta["hazard"], found.theta["propensity"]])
    moves = np.linalg.solve(*jax.jit(jax.jacfwd(total, (0, 1)))(theta, np.ones(60)))
    assert_allclose(moves.sum(axis=1), 0, atol=1e-7)
    assert_allclose(found.cov, moves @ moves.T, 1e-6, 1e-10)


def test_a_weight_from_the_row_weights_the_risk_sets():
    (X, time, event), weight = sample(), np.arange(60) % 4 / 2
    model = jaxroot.stack(cox=COX.on(0, 1, 2, weight=3))
    found = sandwich(model, (X, time, event, weight), solve(model, (X, time, event, weight)))
    expected = fitted(Weighted((X, time, event), sampling=weight))
    assert_allclose([*found.theta["cox"], *found.stderr["cox"]], expected, 1e-7)
    with pytest.raises(ValueError, match="one weight a row"):
        solve(lambda row, theta: row[0] * COX(row, theta), (X, time, event), np.zeros(2))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("time", -2.0, "negative, -2.0, in row 7"),
        ("time", np.nan, "nan in row 7"),
        ("start", 1e3, "not before the stop.* row 7"),
        ("event", 2.0, "event is 2.0 in row 7"),
        ("strata", np.nan, "(nan|missing) in row 7"),
        ("X", np.inf, "inf in row 7, column 0"),
    ],
)
def test_a_bad_row_is_named(key, value, message):
    data = dict(zip(("X", "time", "event"), sample(), strict=True))
    data |= {"start": np.zeros(60), "strata": np.zeros(60)}
    data[key][7] = value
    for H in (COX, lambda row, theta: COX(row, theta)):
        with pytest.raises(ValueError, match=message):
            solve(H, data, np.zeros(2))


def test_a_stream_gives_the_curves_and_residuals_of_its_table():
    X, time, event = sample()
    table = pd.DataFrame({"x": X[:, 0], "time": time, "event": event, "w": np.arange(60) % 4})
    table["site"] = np.where(np.arange(60) < 50, np.resize(["c", "b"], 60), "a")
    stream = jaxroot.Stream(lambda: (table[start : start + 25] for start in (0, 25, 50)))
    options = {"formula": "Surv(time, event) ~ x", "strata": "site", "frequency": "w"}
    whole, streamed = (jaxroot.estimate(COX, data, **options) for data in (table, stream))
    assert_allclose([*streamed.theta, streamed.bic], [*whole.theta, whole.bic])
    assert_allclose(streamed.residuals(), whole.residuals(), atol=1e-9)
    pd.testing.assert_frame_equal(streamed.baseline_hazard(), whole.baseline_hazard())
    pd.testing.assert_frame_equal(streamed.survival(table[::9]), whole.survival(table[::9]))
    with pytest.raises(ValueError, match="rows in memory"):
        streamed.survival(table[:1], level=0.95)

    arrays = jaxroot.Stream(lambda: [(X[:9], time[:9], event[:9]), (X[9:], time[9:], event[9:])])
    whole, streamed = (jaxroot.estimate(COX, data) for data in ((X, time, event), arrays))
    assert_allclose(streamed.survival(times=[2, 5]), whole.survival(times=[2, 5]))


def test_data_with_no_answer():
    X, time, event = sample()
    with pytest.raises(ValueError, match="no events"):
        solve(COX, (X, time, 0 * event))
    for column in (1.0 * (time < 3), -time, 1 - event):
        frame = pd.DataFrame({"age": X[:, 0], "culprit": column})
        with pytest.raises(jaxroot.SolveError, match=r"no finite root.*culprit"):
            solve(COX, (frame, time, event))
        assert solve(models.cox(l2=0.1), (frame, time, event)).ok
    days = np.ceil(100 * np.random.default_rng(0).exponential(3, 200))  # exp(η) leaves every range
    assert solve(COX, (-days, days, days % 4 > 0), throw=False).status == jaxroot.Status.SEPARATION
    with pytest.raises(ValueError, match=r"not near a root|singular"):
        sandwich(COX, (1.0 * (time < 3), time, event), [15.0])
    strata = np.arange(60) % 3
    shared = {"X": np.c_[X, strata / 3], "time": time, "event": event, "strata": strata}
    by_time = np.c_[X, np.sqrt(time)], time - 0.5, time, event
    for data in (shared, by_time, (np.c_[X, np.ones(60)], time, event)):
        with pytest.raises(jaxroot.SolveError, match=r"do not determine x\[2\]"):
            solve(COX, data)


def test_what_cannot_be_honoured_is_refused():
    data = sample()
    fit = solve(COX, data)
    for call in (
        lambda: solve(COX, data, method=jaxroot.SGD()),
        lambda: solve(COX, data, method=jaxroot.OnePass()),
        lambda: jaxroot.gmm(COX, data, np.zeros(2)),
        lambda: jaxroot.bootstrap(COX, data, fit, clusters=np.arange(60) // 3, wild="webb"),
    ):
        with pytest.raises((TypeError, ValueError), match="Cox model"):
            call()


def test_a_formula_on_a_stream_gives_the_fit_of_its_table():
    rng = np.random.default_rng(4)
    table = pd.DataFrame({"x": rng.normal(size=90), "event": rng.random(90) < 0.8})
    table["time"] = np.ceil(rng.exponential(5, 90))
    whole, streamed = (
        jaxroot.estimate(models.cox(), data, formula="Surv(time, event) ~ x")
        for data in (table, jaxroot.Stream(lambda: [table[:50], table[50:]]))
    )
    np.testing.assert_allclose(streamed.to_frame(), whole.to_frame(), rtol=1e-7)
    assert streamed.bic == pytest.approx(whole.bic)
