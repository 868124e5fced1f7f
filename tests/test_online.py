"""Learning from batches as they arrive."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm

import jaxroot
from jaxroot import SGD, EpochGD, OnePass, Online, Status, Weighted, iterate, keyed

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(4000), rng.normal(size=(4000, 2))])
y = X @ [1.0, -1.0, 0.5] + rng.normal(size=4000)
START = np.zeros(3)
BATCHES = X.reshape(-1, 8, 3), y.reshape(-1, 8)


def H(row, theta):
    return (row[1] - row[0] @ theta) * row[0]


def dropped_out(row, theta, key):
    return H((row[0] * jax.random.bernoulli(key, 0.9, (3,)), row[1]), theta)


def fed(learner, batches, state=None):
    state = learner.init(START) if state is None else state
    for batch in batches:
        state = learner.update(state, batch)
    return state


def scanned(learner, state, batches, length=None):
    return jax.lax.scan(
        lambda state, batch: (learner.update(state, batch), None), state, batches, length
    )[0]


def test_it_gives_the_iterates_of_one_epoch_and_an_interval_that_is_no_narrower():
    method = SGD(
        lambda t: 0.5 * (1 + t) ** -0.6, batch_size=8, order="cycle", average=True, epochs=1
    )
    learner = Online(keyed(dropped_out), method)
    found = learner.result(fed(learner, zip(*BATCHES, strict=True)))
    fit = jaxroot.solve(keyed(dropped_out), (X, y), START, method)
    np.testing.assert_allclose(found.theta, fit.theta, rtol=1e-10)
    own, checked = (upper - lower for lower, upper in (found.interval(), fit.interval()))
    assert np.all(checked[:2] < own[:2])
    np.testing.assert_allclose(own[2], checked[2], rtol=1e-9)  # its memory is long enough to show
    assert found.steps == 500


def test_it_is_an_optax_loop_under_vmap_and_scan():
    learner, adam = Online(H, SGD(optimizer=optax.adam(0.05))), optax.adam(0.05)

    def by_hand(carry, batch):
        move, state = adam.update(-jax.vmap(H, (0, None))(batch, carry[0]).mean(0), carry[1])
        return (carry[0] + move, state), None

    def both(start):
        found = learner.result(scanned(learner, learner.init(start), BATCHES)).theta
        return found, jax.lax.scan(by_hand, (start, adam.init(start)), BATCHES)[0][0]

    np.testing.assert_allclose(*jax.jit(jax.vmap(both))(X[:2]), rtol=1e-9)


def test_with_no_data_it_draws_the_keys_that_iterate_does():
    noisy = keyed(lambda theta, key: jax.random.normal(key) - theta)
    method = EpochGD(1.0, lambda theta: jnp.clip(theta, -1, 1), batch_size=2, key=3)
    learner = Online(noisy, method)
    found = learner.result(scanned(learner, learner.init(0.5), None, 30)).theta
    np.testing.assert_allclose(found, iterate(noisy, None, 0.5, method, 30).last, rtol=1e-10)


def test_frames_sparse_rows_and_weights_are_batches_too():
    learner = Online(H, SGD(0.1))
    for batch in (pd.DataFrame(X[:5]), list(y[:5])), (scipy.sparse.csr_array(X[:5]), y[:5]):
        np.testing.assert_allclose(fed(learner, [batch]).theta, 0.1 * y[:5] @ X[:5] / 5)
    state = fed(learner, [Weighted((X[:5], y[:5]), sampling=np.arange(5)), (X[:0], y[:0])])
    np.testing.assert_allclose(state.theta, 0.1 * (np.arange(5) * y[:5]) @ X[:5] / 5)


def test_one_pass_renews_its_estimate_from_batches_of_any_size():
    labels = 1.0 * (y > 1)
    learner = Online(jaxroot.models.logistic(), OnePass(pilot=500))
    state, first = learner.init(START), 0
    shapes = jax.tree.map(np.shape, state)
    for last in 1, 4, 300, 301, 1500, 1507, 4000:
        state = learner.update(state, (X[first:last], labels[first:last]))
        state, first = pickle.loads(pickle.dumps(state)), last
        fit = learner.result(state)
        assert fit.ok == (last > 4)
        if fit.ok:
            exact = sm.Logit(labels[:last], X[:last]).fit(disp=0, cov_type="HC0")
            assert np.all(abs(fit.theta - exact.params) < (0.1 if last > 500 else 1e-4) * exact.bse)
            np.testing.assert_allclose(fit.stderr, exact.bse, rtol=0.02)
    assert jax.tree.leaves(shapes) == jax.tree.leaves(jax.tree.map(np.shape, state))


@pytest.mark.long
def test_one_pass_is_exact_for_an_affine_equation_in_a_scan():
    learner = Online(H, OnePass(pilot=100))
    fit = learner.result(scanned(learner, learner.init(START), BATCHES))
    assert fit.status == Status.CONVERGED
    np.testing.assert_allclose(fit.theta, np.linalg.lstsq(X, y)[0], rtol=1e-10)


@pytest.mark.parametrize(
    "method", [SGD(optimizer=optax.adam(0.1), average=True), OnePass(pilot=20)]
)
def test_a_batch_with_nan_is_only_counted(method):
    learner, good = Online(H, method), list(zip(*BATCHES, strict=True))[:5]
    bad = X[:8], np.where(np.arange(8) == 7, np.nan, y[:8])
    clean, state = fed(learner, good), fed(learner, [bad, *good[:4], bad, good[4]])
    np.testing.assert_array_equal(learner.result(state).theta, learner.result(clean).theta)
    assert (clean.skipped, state.skipped) == (0, 2) and "finite: 2" in learner.result(state).message


def test_iterates_that_still_drift_give_no_interval():
    learner = Online(H, SGD(1e-4, average=True))
    with pytest.raises(ValueError, match="settled"):
        learner.result(fed(learner, zip(*BATCHES, strict=True))).interval()


def test_a_step_that_is_too_long_is_named_and_gives_no_interval():
    learner = Online(lambda x, theta: x - theta, SGD(1e20, average=True))
    state = learner.init(0.0)
    for _ in range(20):
        state = learner.update(state, np.ones(2))
    fit = learner.result(state)
    assert fit.status == jaxroot.Status.DIVERGED and "smaller step" in fit.message
    with pytest.raises(ValueError, match="no intervals"):
        fit.interval()


def test_misuse_is_named_and_loses_nothing():
    def wrapped(function):
        return Online(jax.jit(functools.partial(jax.grad(function))), SGD(1.0))

    learner = Online(lambda x, theta: x - theta, SGD(1.0, batch_size=4))
    state = fed(learner, [X[:4]])
    for call, cause in [
        (lambda: learner.update(state, X[:4, :1]), r"parts \(1,\), but .* had \(3,\)"),
        (lambda: learner.update(state, X[:8]), "`batch_size` is 4"),
        (lambda: learner.update(state), "needs a batch"),
        (lambda: learner.update(state, (X[0], 1.0)), "first axis"),
        (lambda: learner.update(START, X[:4]), "must come from `init`"),
        (lambda: Online(lambda x, theta: x + theta, SGD(1.0)).update(state, X), "another equation"),
        (lambda: wrapped(H).result(wrapped(dropped_out).init(START)), "another equation"),
        (lambda: learner.update(jax.tree.map(lambda x: x[None], state), X), "batch of states"),
        (lambda: Online(lambda x, theta: x - theta, OnePass()).result(state), "another method"),
        (lambda: fed(Online(dropped_out, SGD(1.0)), [(X, y)]), "jaxroot.keyed"),
        (lambda: fed(Online(H, SGD(1.0)), [(X[:, :2], y)]), r"parts are \(2,\)"),
        (lambda: Online(H, SGD()), "`step` or"),
        (lambda: Online(H, jaxroot.Newton()), "OnePass"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    np.testing.assert_allclose(state.theta, X[:4].mean(axis=0))
