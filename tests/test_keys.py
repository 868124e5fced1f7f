"""Random keys for H: under SGD, in full-batch passes, and with no data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxroot
from jaxroot import SGD, Sampler, Stream, Weighted, iterate, keyed, solve
from jaxroot.core.counter import Counter

x = np.random.default_rng(0).normal(3, 1, 400)


def uniform(x, theta, key):
    """With a step of 1, each iterate is the sample's own draw."""
    return jax.random.uniform(key) + 0 * x - theta


def simulated(x, theta, key):
    return x - theta - 2 * jax.random.normal(key)


def draws(data, steps, seed=0, **settings):
    return np.asarray(iterate(keyed(uniform, seed), data, 0.0, SGD(1.0, **settings), steps).theta)


def decreasing(t):
    return (1.0 + t) ** -0.6


@pytest.mark.parametrize("order", ["cycle", "shuffle", "replace"])
def test_every_sample_of_every_step_has_a_new_key(order):
    found = draws(x[:7], 3000, order=order)
    assert len(np.unique(found.round(13))) == 3000
    assert scipy.stats.kstest(found, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(found[7:], found[:-7])[0, 1]) < 0.06
    np.testing.assert_allclose(draws(Stream(lambda: [x[:3], x[3:7]]), 40, order=order), found[:40])
    assert abs(np.corrcoef(found, draws(x[:7], 3000, seed=1, order=order))[0, 1]) < 0.06


def test_a_sample_has_its_key_however_it_is_batched_or_traced():
    single = draws(x[:7], 30, order="cycle")
    batched = jax.jit(
        lambda x: iterate(keyed(uniform), x, 0.0, SGD(1.0, order="cycle", batch_size=3), 10).theta
    )
    np.testing.assert_allclose(batched(x[:7]), single.reshape(-1, 3).mean(axis=1))


def test_a_resumed_run_goes_on_with_the_same_keys():
    def run(epochs, **options):
        return solve(keyed(simulated), x, 0.0, SGD(0.1, batch_size=7, epochs=epochs), **options)

    assert run(2, resume=run(1)).theta == run(3).theta


def test_each_row_keeps_its_key_so_the_errors_count_the_simulation():
    own = iterate(keyed(simulated), x, 0.0, SGD(1.0, order="cycle"), len(x)).theta
    own = np.asarray(own)
    for data in x, Stream(lambda: [x[:150], x[150:]]):
        fit = solve(keyed(simulated), data, 0.0)
        assert fit.theta == pytest.approx(np.mean(own), rel=1e-10)
        stderr = jaxroot.sandwich(keyed(simulated), data, fit).stderr
        assert stderr == pytest.approx(np.std(own) / 20, rel=1e-10)
    assert stderr == pytest.approx(5**0.5 / 20, rel=0.1)


def test_keyed_functions_serve_in_losses_stacks_and_gmm():
    root = float(solve(keyed(simulated), x, 0.0).theta)
    loss = jaxroot.from_loss(keyed(lambda *args: simulated(*args) ** 2))
    assert solve(loss, x, 0.0).theta == pytest.approx(root)
    H = jaxroot.stack(
        a=keyed(lambda row, theta, key: simulated(row[1], theta["a"], key)),
        b=jaxroot.models.least_squares(),
    )
    theta = solve(H, (np.ones((400, 1)), x)).theta
    assert (theta["a"], theta["b"][0]) == pytest.approx((root, x.mean()))
    moments = keyed(lambda *args: jnp.stack([simulated(*args), args[0] - args[1]]))
    assert jaxroot.gmm(moments, x, 0.0).theta == pytest.approx(x.mean(), abs=0.02)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_keys_work_as_rows(make):
    keys = jax.random.split(make(1), 400)
    fit = solve(lambda row, theta: simulated(row[0], theta, row[1]), (x, keys), 0.0)
    assert fit.theta == pytest.approx(np.mean(x - 2 * jax.vmap(jax.random.normal)(keys)))


def test_robbins_monro_needs_no_derivative():
    def H(rate, key):
        """A Poisson count is zero a fifth of the time."""
        opaque = jax.pure_callback(np.asarray, rate, rate, vmap_method="expand_dims")
        return (jax.random.uniform(key) < jnp.exp(-opaque)) - 0.2

    method = SGD(lambda t: 3 * decreasing(t), average=True)
    fit = solve(keyed(H), None, 1.0, method, max_steps=4000)
    lower, upper = fit.interval()
    stderr = 0.4 / 0.2 / 4000**0.5
    assert fit.ok and lower < np.log(5) < upper and stderr < upper - lower < 12 * stderr

    noise = keyed(lambda theta, key: jax.random.normal(key))
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="no root"):
        solve(noise, None, 1.0, method, max_steps=4000).interval()


def test_sgd_tunes_itself_on_a_simulator_that_counts():
    """E⌊u + z⌋ is u − 1/2, to eight digits. The first differences are too narrow to see a slope."""
    H = keyed(lambda theta, key: 2.3 - jnp.floor(theta / 1000 + jax.random.normal(key)))
    lower, upper = solve(H, None, 0.0, max_steps=10_000).interval()
    assert lower < 2800 < upper < lower + 150


def test_stability_takes_a_sampler_or_a_keyed_equation():
    # For least squares on one standard normal regressor, the limits are 2 and 2/3.
    for H, data in [
        (lambda x, theta: -(x**2) * theta, Sampler(jax.random.normal)),
        (keyed(lambda theta, key: -(jax.random.normal(key) ** 2) * theta), None),
    ]:
        report = jaxroot.stability(H, data, 0.0)
        assert (report.max_step, report.max_sgd_step()) == pytest.approx((2, 2 / 3), rel=0.03)


def test_sgd_takes_a_stream_that_augments_its_rows():
    rng = np.random.default_rng(0)
    stream, H = Stream(lambda: [x + rng.normal(size=400)]), lambda x, theta: x - theta
    method = SGD(decreasing, average=True, epochs=3)
    fit = solve(H, stream, 0.0, method, resume=solve(H, stream, 0.0, method))
    assert fit.epochs == 6 and fit.theta == pytest.approx(x.mean(), abs=0.08)
    with pytest.raises(ValueError, match="different values"):
        solve(H, stream, 0.0)
    with pytest.raises(ValueError, match="another equation"):
        solve(lambda x, theta: x + 1 - theta, stream, 0.0, method, resume=fit)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: solve(simulated, x, 0.0), "jaxroot.keyed"),
        (lambda: solve(jaxroot.from_loss(simulated), x, 0.0), "jaxroot.keyed"),
        (lambda: solve(lambda *args: keyed(simulated)(*args), x, 0.0), "given no key"),
        (lambda: keyed(jaxroot.from_loss(simulated)), r"from_loss\(keyed"),
        (lambda: solve(keyed(simulated), None, 0.0), r"\(theta, key\), with no data"),
        (lambda: keyed(simulated, 0.5), "`key`"),
        (lambda: solve(keyed(simulated), Weighted(x, frequency=x**2), 0.0), "Repeat the rows"),
    ],
)
def test_misuse_is_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@pytest.mark.parametrize("size", [1, 1000, 4097, 2**20 + 3])
def test_samples_are_numbered_past_two_billion(size):
    for steps in 0, 2**20 - 1, 2**29 + 12345:
        assert Counter.of(steps).times(size).whole() == steps * size
