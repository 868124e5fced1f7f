"""Defaults that must hold on awkward input, and failures that must name their cause."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import signal, stats

import jaxroot
from jaxroot import SGD, FixedPoint, Status, models, solve

pytestmark = pytest.mark.filterwarnings("ignore:No root within")

ROWS = np.random.default_rng(0).normal(size=(200, 2))


def mean(x, theta):
    return x - theta


def test_a_quantiles_errors_follow_noise_that_grows_with_x():
    """Against the sandwich with the true density. One bandwidth misses the rows of large x."""
    model, ratios = models.quantile(0.5), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.lognormal(sigma=1.5, size=1000)
        X = np.column_stack([np.ones_like(x), x])
        bread = np.linalg.inv(X.T * (stats.norm.pdf(0) / x) @ X)
        stderr = jaxroot.estimate(model, (X, x * rng.normal(size=1000))).stderr
        ratios.append(stderr / np.sqrt(np.diag(bread @ X.T @ X @ bread) / 4))
    assert np.sqrt(np.mean(np.log(ratios)[:, 1] ** 2)) < 0.4


def test_the_default_interval_allows_for_dependence_in_the_order_given():
    def fit(x, order="cycle"):
        method = SGD(lambda t: 0.5 * (t + 1.0) ** -0.6, order=order, average=True, epochs=1)
        return solve(mean, x, 0.0, method, tol=100)

    noise = np.random.default_rng(0).normal(size=(200, 5000))
    chains = signal.lfilter([1], [1, -0.9], noise)
    lower, upper = jax.jit(jax.vmap(fit))(chains).interval()
    assert 0.9 <= np.mean((lower < 0) & (upper > 0)) <= 0.99
    for order, kind in ("cycle", "random-scaling"), ("shuffle", "plug-in"):
        one = fit(chains[0], order)
        assert one.interval() == one.interval(kind=kind)


FORKS = """
import os, signal, jax
import numpy as np
import jaxroot

jax.config.update("jax_enable_x64", True)
x = np.arange(5.0)
by_hand = lambda: jaxroot.solve(lambda x, theta: x - theta, x.repeat(10**4), 0.0).theta
data = np.c_[x, x**0], np.sin(x)
built_in = lambda: jaxroot.solve(jaxroot.models.least_squares(), data).theta[0]

def in_child(fit):
    if not os.fork():
        signal.alarm(60)
        try:
            print(round(float(fit()), 3), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

in_child(by_hand)
built_in()
in_child(built_in)
in_child(by_hand)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_fits_or_names_spawn():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", FORKS], env=environment, text=True)
    before_jax, with_no_program, after_jax = output.splitlines()
    slope = np.polyfit(np.arange(5), np.sin(np.arange(5)), 1)[0]
    assert (before_jax, with_no_program) == ("2.0", f"{slope:.3f}") and "spawn" in after_jax


@pytest.mark.parametrize(("dtype", "epochs"), [(float, None), (float, 420), (np.float32, 60)])
def test_a_run_whose_squares_overflow_has_diverged(dtype, epochs):
    """Each update multiplies |θ| by √1.01."""

    def game(noise, theta):
        return jnp.array([-theta[1], theta[0]]) + noise

    fit = solve(game, ROWS.astype(dtype), np.ones(2, dtype), SGD(0.1, epochs=epochs), throw=False)
    assert fit.status == Status.DIVERGED and fit.residual > 1


def td_loss(row, theta):
    x, reward, after = row
    return (jax.lax.stop_gradient(reward + 0.9 * after @ theta) - x @ theta) ** 2 / 2


def transitions():
    rng = np.random.default_rng(0)
    states = np.eye(4)[np.cumsum(rng.integers(0, 3, 2001)) % 4]
    return states[:-1], states[:-1] @ np.arange(4.0) + rng.normal(size=2000), states[1:]


@pytest.mark.parametrize("how", ["default", "jit", "inner jit", "Newton", "tuned SGD"])
def test_a_semi_gradient_has_the_root_of_lstd(how):
    x, reward, after = data = transitions()
    H = jaxroot.from_loss(jax.jit(td_loss) if how == "inner jit" else td_loss)
    method = {"Newton": jaxroot.Newton(), "tuned SGD": SGD()}.get(how)

    def fit(data):
        return solve(H, data, np.zeros(4), method)

    found = (jax.jit(fit) if how == "jit" else fit)(data)
    assert found.ok
    expected = np.linalg.solve(x.T @ (x - 0.9 * after), x.T @ reward)
    np.testing.assert_allclose(found.theta, expected, 0.03 if how == "tuned SGD" else 1e-7)


def test_the_loss_of_a_semi_gradient_is_still_reported():
    x, reward, after = data = transitions()
    H = jaxroot.from_loss(td_loss)
    fit = solve(H, data, np.zeros(4), SGD(0.01, epochs=1), validation=data)
    expected = np.mean((reward + (0.9 * after - x) @ np.asarray(fit.theta)) ** 2) / 2
    np.testing.assert_allclose([fit.history.loss[-1], fit.history.validation[-1]], expected, 1e-6)
    assert np.isfinite(solve(H, data, np.zeros(4), validation=data).history.validation).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_softmax_keeps_its_loss_and_a_greedy_target_does_not(dtype):
    def softmax(row, W):
        return -jax.nn.log_softmax(row[0] @ W)[row[1]] + jax.nn.logsumexp(W)

    def greedy(row, W):
        target = 1 + jnp.where(row[2], 0, jax.lax.stop_gradient(jnp.max(row[0] @ W)))
        return (target - (row[0] @ W)[row[1]]) ** 2

    row, W = (np.ones(2, dtype), jnp.int32(1), np.True_), jnp.zeros((2, 3), dtype)
    np.testing.assert_allclose(jaxroot.from_loss(softmax).with_loss(row, W)[1], np.log(18), 1e-6)
    assert jax.eval_shape(jaxroot.from_loss(greedy).with_loss, row, W)[1] is None


def test_a_Q_may_have_one_number_for_each_part_of_theta():
    def step(Q):
        start = {"a": 1.0, "b": np.ones(2)}
        H = lambda theta: jax.tree.map(jnp.negative, theta)  # noqa: E731
        return jaxroot.iterate(H, None, start, FixedPoint(0.1, Q), 1).last

    np.testing.assert_allclose(np.hstack(jax.tree.leaves(step({"a": 1, "b": 2}))), [0.9, 0.8, 0.8])
    for Q in {"a": 1.0, "b": np.eye(2)}, {"a": 1.0}:
        with pytest.raises(ValueError, match=r"is a diagonal.*'b': \(2,\)"):
            step(Q)


@pytest.mark.parametrize("method", [SGD, FixedPoint])
def test_a_schedule_that_cannot_run_is_named(method):
    with pytest.raises(ValueError, match=r"inf at t = 0.*\(t \+ 1\)"):
        solve(mean, ROWS, np.zeros(2), method(lambda t: 0.1 / t))
    with pytest.raises(TypeError, match=r"jnp\.maximum"):
        solve(mean, ROWS, np.zeros(2), method(lambda t: 0.1 / max(t, 1)))
    path = jaxroot.iterate(mean, np.ones(3), 0.0, method(lambda t: t / 2), 2)
    np.testing.assert_allclose(path.theta, [0, 0.5])


def train(optimizer, **options):
    return solve(mean, ROWS, np.ones(2), SGD(optimizer=optimizer, epochs=1), **options)


@pytest.mark.parametrize("wrap", [lambda make: make, optax.inject_hyperparams])
def test_another_optimizer_with_a_like_state_is_refused(wrap):
    first = train(wrap(optax.adam)(0.01))
    for other in optax.adamax, optax.lamb, optax.adamw, optax.yogi:
        with pytest.raises(ValueError, match="optimizers differ"):
            train(wrap(other)(0.01), resume=first)
    np.testing.assert_array_equal(train(wrap(optax.adam)(0.0), resume=first).theta, first.theta)


def test_a_run_resumes_with_another_schedule_or_version_of_optax(tmp_path):
    file = tmp_path / "run.npz"
    first = train(optax.adam(optax.cosine_decay_schedule(0.1, 500)), checkpoint=file)
    np.testing.assert_array_equal(train(optax.adam(lambda t: 0.0), resume=file).theta, first.theta)
    with np.load(file) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].tobytes()) | {"optax": "0", "optimizer": ["renamed"]}
    np.savez(file, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    np.testing.assert_array_equal(train(optax.adam(lambda t: 0.0), resume=file).theta, first.theta)
