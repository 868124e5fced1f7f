"""SGD under `iterate`, against plain loops and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxroot
from jaxroot import SGD, Weighted, iterate

rng = np.random.default_rng(0)
X = rng.normal(size=(23, 3))
y = X @ [1.0, -2.0, 0.5] + rng.normal(size=23)
START = np.array([0.1, 0.2, 0.3])
MATRIX = np.array([[1.0, 0.3, 0.0], [-0.2, 0.8, 0.1], [0.0, 0.4, 1.2]])


def H(row, theta):
    x, y = row
    return (y - x @ theta) * x


def plain_loop(steps, step, Q=None, k=1, divisor=1, weight=None):
    theta, path = START, []
    weight = np.ones(len(y)) if weight is None else weight / weight.mean()
    for t in range(steps):
        rows = np.arange(t * k, (t + 1) * k) % len(y)
        value = (weight[rows] * (y[rows] - X[rows] @ theta)) @ X[rows] / divisor
        theta = theta + (step(t) if callable(step) else step) * (value if Q is None else Q @ value)
        path.append(theta)
    return np.array(path)


def visits(data, steps, **settings):
    """With H = x − θ and a step of 1, each iterate is the sample that made it."""
    return np.asarray(iterate(lambda x, t: x - t, data, 0.0, SGD(1.0, **settings), steps).theta)


@pytest.mark.parametrize(
    ("Q", "matrix", "k", "reduction", "steps", "every"),
    [
        (None, None, 1, "mean", 2500, 1),
        (MATRIX, MATRIX, 4, "sum", 2500, 1100),
        (np.diag(MATRIX), np.diag(np.diag(MATRIX)), 5, "mean", 2500, 7),
        (lambda value: MATRIX @ value, MATRIX, 30, "mean", 20, 1),
    ],
)
def test_matches_a_plain_loop(Q, matrix, k, reduction, steps, every):
    method = SGD(0.02, Q=Q, batch_size=k, reduction=reduction, order="cycle")
    path = iterate(H, (X, y), START, method, steps, every=every)
    expected = plain_loop(steps, 0.02, matrix, k, k if reduction == "mean" else 1)
    np.testing.assert_allclose(path.theta, expected[every - 1 :: every], rtol=1e-11)


def test_schedule_with_averaging_after_a_burn_in():
    method = SGD(lambda t: 0.1 / (1 + t) ** 0.6, order="cycle", average=True, burn_in=10)
    path = iterate(H, (X, y), START, method, 60, every=5).theta
    expected = plain_loop(60, lambda t: 0.1 / (1 + t) ** 0.6)
    expected[10:] = np.cumsum(expected[10:], axis=0) / np.arange(1, 51)[:, None]
    np.testing.assert_allclose(path, expected[4::5], rtol=1e-11)


def test_optimizer_and_projection_see_the_users_pytree():
    def by_name(row, theta):
        value = H(row, jnp.append(theta["slopes"], theta["last"]))
        return {"slopes": value[:2], "last": value[2]}

    def project(theta):
        return theta | {"slopes": optax.projections.projection_non_negative(theta["slopes"])}

    start = {"slopes": START[:2], "last": START[2]}
    method = SGD(optimizer=optax.sgd(0.05, momentum=0.5), projection=project, order="cycle")
    path = iterate(by_name, (X, y), start, method, 30).theta
    theta, velocity = START, 0
    for t in range(30):
        velocity = 0.5 * velocity + H((X[t % 23], y[t % 23]), theta)
        theta = np.maximum(theta + 0.05 * velocity, [0, 0, -np.inf])
    np.testing.assert_allclose([*path["slopes"][-1], path["last"][-1]], theta, rtol=1e-11)


def test_shuffle_visits_each_row_once_an_epoch_in_uniform_orders():
    epochs = visits(np.arange(7.0), 14_000, key=1).reshape(-1, 7).astype(int)
    assert (np.sort(epochs) == np.arange(7)).all()
    pairs = np.bincount(7 * epochs[:, 0] + epochs[:, 1], minlength=49).reshape(7, 7)
    counts = pairs[~np.eye(7, dtype=bool)]
    assert np.sum((counts - counts.mean()) ** 2 / counts.mean()) < 75  # χ²(41), at 0.1%
    assert not np.array_equal(visits(np.arange(7.0), 14_000, key=2), epochs.ravel())


def test_replace_draws_independent_rows():
    drawn = visits(np.arange(7.0), 14_000, order="replace").astype(int)
    counts = np.bincount(7 * drawn[::2] + drawn[1::2], minlength=49)
    assert np.sum((counts - counts.mean()) ** 2 / counts.mean()) < 84  # χ²(48), at 0.1%


@pytest.mark.parametrize("order", ["cycle", "shuffle", "replace"])
def test_frequencies_are_repeated_rows(order):
    x, frequency = np.arange(5.0), np.array([2, 0, 1, 4, 0])
    repeated = visits(np.repeat(x, frequency), 14_000, order=order, key=1)
    weighted = visits(Weighted(x, frequency=frequency), 14_000, order=order, key=1)
    np.testing.assert_array_equal(weighted, repeated)


def test_sparse_rows_with_sampling_weights():
    weight = np.linspace(10, 50, 23)
    data = Weighted((scipy.sparse.csr_array(X), y), sampling=weight)
    path = iterate(H, data, START, SGD(0.02, batch_size=2, order="cycle"), 40).theta
    np.testing.assert_allclose(path, plain_loop(40, 0.02, None, 2, 2, weight), rtol=1e-11)


def test_differentiates_in_the_step_and_maps_over_keys():
    def last(step, key):
        return iterate(H, (X, y), START, SGD(step, key=key), 30).theta[-1, 0]

    keys = jax.random.split(jax.random.key(0), 3)
    values, slopes = jax.vmap(jax.value_and_grad(last), (None, 0))(0.05, keys)
    for key, value, slope in zip(keys, values, slopes, strict=True):
        assert value == pytest.approx(float(last(0.05, key)), rel=1e-12)
        difference = (last(0.05 + 1e-6, key) - last(0.05 - 1e-6, key)) / 2e-6
        assert slope == pytest.approx(float(difference), rel=1e-6)
    assert len(np.unique(values)) == 3


def micro_batch_gap(step, k, samples):
    """The largest distance between the summed-block path and the one-sample path."""
    single = iterate(H, (X, y), START, SGD(step, order="cycle"), 2500).theta
    method = SGD(step, batch_size=k, reduction="sum", order="cycle")
    blocks = iterate(H, (X, y), START, method, 2500).theta
    return np.abs(
        np.asarray(single)[k - 1 : samples : k] - np.asarray(blocks)[: samples // k]
    ).max()


def test_summed_blocks_follow_the_one_sample_path_to_first_order():
    over_one_batch = [micro_batch_gap(step, 8, 8) for step in (1e-3, 5e-4)]
    assert np.log2(over_one_batch[0] / over_one_batch[1]) == pytest.approx(2, abs=0.05)
    over_the_transient = [micro_batch_gap(step, 8, int(1 / step)) for step in (1e-3, 5e-4)]
    assert np.log2(over_the_transient[0] / over_the_transient[1]) == pytest.approx(1, abs=0.05)


def test_summed_blocks_end_where_k_steps_pass_the_deterministic_limit():
    def after_100_samples(step, k):
        method = SGD(step, batch_size=k, reduction="sum")
        return iterate(lambda x, theta: -theta, np.zeros(5), 1.0, method, 100 // k).theta[-1]

    assert after_100_samples(0.01, 1) == pytest.approx(0.99**100)
    assert after_100_samples(0.01, 10) == pytest.approx(0.9**10)
    assert abs(after_100_samples(0.19, 10)) < 1 < abs(after_100_samples(0.21, 10))
    assert abs(after_100_samples(0.21, 1)) < 1e-10


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"step": 0.0}, "step"),
        ({"batch_size": 0}, "batch_size"),
        ({"reduction": "max"}, "reduction"),
        ({"order": "random"}, "order"),
        ({"key": 0.5}, "key"),
        ({"epochs": 1.5}, "epochs"),
        ({"average": 10}, "burn_in"),
        ({"step": 0.1, "burn_in": 5}, "average=True"),
        ({"projection": 1.0}, "projection"),
        ({"optimizer": optax.adam}, "optax transformation"),
        ({"step": 0.1, "optimizer": optax.adam(0.1)}, "not both"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jaxroot.SGD(**settings)


def test_a_negative_step_suits_an_equation_of_the_other_sign():
    def gradient(row, theta):
        return -H(row, theta)

    for step in -0.02, lambda t: -0.02:
        path = iterate(gradient, (X, y), START, SGD(step, order="cycle"), 2500).theta
        np.testing.assert_allclose(path, plain_loop(2500, 0.02), rtol=1e-11)
    fit = jaxroot.solve(gradient, (X, y), START, jaxroot.FixedPoint(-0.5))
    np.testing.assert_allclose(fit.theta, np.linalg.lstsq(X, y)[0], rtol=1e-6)

    limit = -2 / np.linalg.eigvalsh(X.T @ X / 23).max()
    with pytest.raises(jaxroot.SolveError, match=f"stable step at theta0 is {limit:.3g}"):
        jaxroot.solve(gradient, (X, y), START, jaxroot.FixedPoint(-5.0))
    report = jaxroot.stability(lambda x, theta: theta - x, np.array([-1.0, 1.0]), 0.0)
    assert report.rate(-0.4) == pytest.approx(0.6) and "down to -2." in " ".join(
        str(report).split()
    )
    np.testing.assert_allclose(report.stationary_cov(-0.4), 0.4 / (2 - 0.4))
