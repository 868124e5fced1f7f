"""Stochastic methods under `solve`: their answers, their failures and their intervals."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from problems import linear_H, logistic_H, poisson_H
from scipy.optimize import nnls
from scipy.special import expit

import jaxroot
from jaxroot import SGD, EpochGD, OnePass, Sampler, SolveError, Status, Stream, Weighted, solve
from jaxroot.core.counter import Counter
from jaxroot.methods.averaging import Average, random_scaling_quantile
from jaxroot.solving.status import Outcome

N, START = 100_000, np.zeros(4)


def raw(H, seed, sort=False):
    """Age in years, income in dollars and a rare dummy, with statsmodels' fit."""
    rng = np.random.default_rng(seed)
    columns = np.ones(N), rng.uniform(18, 80, N), rng.lognormal(10.8, 0.7, N), rng.random(N) < 0.004
    X = np.column_stack(columns)
    eta = X @ [-2, 0.02, 4e-6, 0.8]
    y = 1.0 * (rng.random(N) < expit(eta) if H is logistic_H else rng.poisson(np.exp(eta)))
    order = np.lexsort((X[:, 3], y)) if sort else np.arange(N)
    family = sm.families.Binomial() if H is logistic_H else sm.families.Poisson()
    return (X[order], y[order]), sm.GLM(y, X, family).fit(cov_type="HC0")


rng = np.random.default_rng(0)
X = np.column_stack([np.ones(N), rng.normal(size=(N, 3))])
y = X @ [1.0, -2.0, 0.5, 0.0] + rng.normal(size=N)
OLS = sm.OLS(y, X).fit(cov_type="HC0")


def decreasing(t):
    return 0.1 * (1 + t) ** -0.6


def error(fit, reference=OLS):
    """In standard errors, for the worst parameter."""
    return np.max(np.abs(np.asarray(fit.theta) - reference.params) / reference.bse)


@pytest.mark.long_except("logistic_H-True")
@pytest.mark.parametrize(
    ("H", "sort"), [(logistic_H, False), (logistic_H, True), (poisson_H, True)]
)
def test_no_tuning_is_needed_on_raw_data(H, sort):
    data, reference = raw(H, int(sort), sort)
    fit = solve(H, data, START, SGD())
    assert fit.ok and fit.passes <= 5 and error(fit, reference) < 1
    fit = solve(H, data, START, OnePass())
    assert fit.ok and fit.passes == 1 and error(fit, reference) < 0.25
    np.testing.assert_allclose(fit.stderr, reference.bse, rtol=0.1)


def test_self_tuning_does_not_depend_on_units():
    units = np.array([1, 1e-6, 1e3, 1e8])
    fit, scaled = (solve(linear_H, (X * u, y), START, SGD()) for u in (1, units))
    np.testing.assert_allclose(scaled.theta * units, fit.theta, atol=1e-6)


def test_one_pass_is_exact_for_an_affine_equation():
    np.testing.assert_allclose(
        solve(linear_H, (X, y), START, OnePass()).theta, OLS.params, atol=1e-12
    )


def test_one_averaged_epoch_brings_both_intervals():
    method = SGD(decreasing, average=True, burn_in=1000, epochs=1)
    fit = solve(linear_H, (X, y), START, method)
    assert fit.ok and fit.steps == N and fit.passes in (2, 3) and error(fit) < 1
    np.testing.assert_allclose(fit.cov, OLS.cov_params() * N / (N - 1000), atol=1e-8)
    lower, upper = fit.interval(0.9)
    np.testing.assert_allclose(upper - lower, 2 * 1.644854 * fit.stderr, rtol=1e-6)
    # The centre is as far from the root as the rows of the burn-in account for, at most.
    assert np.all(np.abs((lower + upper) / 2 - OLS.params) <= OLS.bse * (1000 / N) ** 0.5 * 1.02)

    path = np.asarray(jaxroot.iterate(linear_H, (X, y), START, SGD(decreasing), N).theta)[1000:]
    R = np.cumsum(path - path.mean(axis=0), axis=0)
    lower, upper = fit.interval(kind="random-scaling")
    np.testing.assert_allclose(fit.theta, path.mean(axis=0), rtol=1e-10)
    s, recent, near = np.arange(1.0, len(path) + 1), 0, 0
    for count, theta in zip(s, path, strict=True):
        recent = theta + (1 - 16 / (count + 15)) * (recent - theta)
        near += count * (theta - recent) ** 2
    far = s @ (path - np.cumsum(path, axis=0) / s[:, None]) ** 2
    lost = 0.6 * ((far / near - 1) / 16) ** 2 * far / s.sum()
    half = 6.747 * np.sqrt(np.sum(R**2, axis=0) / len(path) ** 3 + lost)
    np.testing.assert_allclose((upper - lower) / 2, half, rtol=1e-4)


def test_a_path_that_barely_moves_does_not_give_a_narrow_interval():
    """It starts 0.7 standard errors from the root, and would take ten runs to get there."""
    x = y[:1000] - y[:1000].mean()
    start, method = 0.7 * x.std() / 1000**0.5, SGD(1e-4, average=True, epochs=1)
    lower, upper = solve(lambda x, mean: x - mean, x, start, method).interval(kind="random-scaling")
    assert upper - lower > 4 * x.std() / 1000**0.5 and lower < 0 < upper


def test_intervals_are_refused_where_they_are_not_valid():
    fit = solve(linear_H, (X, y), START, SGD(decreasing, average=True, burn_in=1000, epochs=2))
    assert fit.ok and fit.steps == 2 * N
    for kind in ("plug-in", "random-scaling"):
        with pytest.raises(ValueError, match="more than once"):
            fit.interval(kind=kind)
    fit = solve(linear_H, (X, y), START, OnePass())
    for settings, cause in [
        ({"kind": "random-scaling"}, "averaged SGD"),
        ({"kind": "exact"}, "`kind`"),
        ({"level": 95}, "`level`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            fit.interval(**settings)


def test_random_scaling_quantiles_match_the_published_table():
    found = [random_scaling_quantile(level) for level in (0.8, 0.9, 0.95, 0.98, 0.99)]
    np.testing.assert_allclose(found, [3.875, 5.323, 6.747, 8.613, 10.017], atol=6e-4)


def test_the_average_keeps_its_digits_in_float32_past_two_billion_iterates(float32):
    def after(chunks, average):
        step = lambda average, chunk: (average.including(chunk, 0, len(chunk))[0], None)  # noqa: E731
        return jax.lax.scan(step, average, jnp.asarray(chunks, "f4")[..., None])[0]

    empty = Average.empty(jnp.zeros(1))
    small = after([[1], [2], [6]], empty)
    np.testing.assert_allclose([small.mean, small.squares / 9], [[3], [13 / 9]], 1e-6)

    # 2³¹ − 1000 iterates at exactly 1000, and then a million that are 1 higher on average.
    old = 2**31 - 1000
    new = (1001 + np.random.default_rng(0).normal(size=10**6)).astype("f4")
    large = after(
        new.reshape(1000, -1), empty._replace(count=Counter.of(old), mean=jnp.full(1, 1e3))
    )
    t, sums = old + len(new), np.cumsum(new.astype(float) - 1000)
    shift = sums[-1] / t
    squares = shift**2 * old**3 / 3 + np.sum((sums - shift * np.arange(old + 1, t + 1)) ** 2)
    assert large.count.whole() == t
    assert float(large.mean[0]) - float(large.error[0]) - 1000 == pytest.approx(shift, rel=1e-3)
    assert float(large.squares[0]) == pytest.approx(squares, rel=2e-3)


def test_divergence_stops_the_run_and_reports_the_largest_safe_step():
    with pytest.raises(SolveError, match=r"diverged.*largest safe step is about 0\.3") as failure:
        solve(linear_H, (X, y), START, SGD(2.0))
    fit = failure.value.solution
    assert fit.status == Status.DIVERGED and fit.steps < 2000 and np.isfinite(fit.theta).all()


def test_a_spent_budget_warns():
    with pytest.warns(UserWarning, match="residual"):
        fit = solve(linear_H, (X, y), START, SGD(0.01), max_steps=150_000)
    assert fit.status == Status.MAX_STEPS and fit.steps == 150_000 and fit.residual > 1
    assert fit.passes == 1.5 + 2 + 1  # the updates, two checks, and one at the start


@pytest.mark.long_except("method0")
@pytest.mark.parametrize("method", [SGD(), OnePass(), SGD(decreasing, average=True, epochs=3)])
def test_bad_problems_are_never_roots(method):
    def status(H, X, y):
        return solve(H, (X, y), START, method, tol=5.0, throw=False).status

    assert status(linear_H, np.column_stack([X[:, :3], X[:, 1] + X[:, 2]]), y) == Status.SINGULAR
    labels = 1.0 * (np.random.default_rng(0).random(N) < 0.5)
    labels[:3] = 1
    assert (
        status(logistic_H, np.column_stack([X[:, :3], np.arange(N) < 3]), labels)
        == Status.SEPARATION
    )
    with pytest.raises(ValueError, match="row 77777"):
        solve(linear_H, (X, np.where(np.arange(N) == 77_777, np.nan, y)), START, method)


@pytest.mark.long
def test_streams_give_the_same_run_and_count_their_passes(monkeypatch):
    monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**18)
    read = []

    def batches():
        for start in range(0, N, 7000):
            read.append(min(7000, N - start))
            yield X[start : start + 7000], y[start : start + 7000]

    method = SGD(
        decreasing, batch_size=7, reduction="sum", order="cycle", average=True, burn_in=500
    )
    streamed, resident = (
        solve(linear_H, data, START, method) for data in (Stream(batches), (X, y))
    )
    np.testing.assert_allclose(streamed.theta, resident.theta, rtol=1e-10)
    assert streamed.steps == resident.steps
    for method, slack in [(OnePass(), 0), (SGD(), 0.1)]:
        read.clear()
        fit = solve(linear_H, Stream(batches), START, method)
        assert fit.ok and error(fit) < 1 and abs(sum(read) / N - fit.passes) <= slack


def test_a_sorted_stream_too_long_to_hold_is_not_called_singular(monkeypatch):
    monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**18)
    monkeypatch.setattr("jaxroot.solving.stochastic.pilot.HELD_PARTS", 1)
    late = np.column_stack([X[:, :3], np.arange(N) >= 90_000])
    fit = solve(linear_H, Stream(lambda: [(late, y)]), START, SGD())
    assert error(fit, sm.OLS(y, late).fit()) < 1


def test_one_pass_does_not_trust_a_stream_that_is_sorted_by_its_response(monkeypatch):
    monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**18)
    order = np.argsort(y)
    with pytest.warns(UserWarning):
        fit = solve(linear_H, Stream(lambda: [(X[order], y[order])]), START, OnePass())
    assert not fit.ok


def test_a_failing_reader_loses_nothing(monkeypatch):
    monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**18)

    def batches():
        yield X[:50_000], y[:50_000]
        raise KeyboardInterrupt

    with pytest.raises(SolveError) as failure:
        solve(linear_H, Stream(batches), START, SGD())
    np.testing.assert_allclose(failure.value.solution.theta, OLS.params, atol=0.05)


def test_a_mesh_gives_the_same_run():
    mesh = jax.sharding.Mesh(jax.devices()[:3], ("rows",))
    method = SGD(decreasing, average=True, burn_in=1000, epochs=1)
    sharded, resident = (solve(linear_H, (X, y), START, method, mesh=m) for m in (mesh, None))
    np.testing.assert_allclose(sharded.theta, resident.theta, rtol=1e-10)
    np.testing.assert_allclose(sharded.cov, resident.cov, rtol=1e-8)


@pytest.mark.parametrize("traced", [False, True])
def test_devices_share_a_batch_that_they_do_not_divide(traced, monkeypatch):
    def path(data, mesh=None):
        return jaxroot.iterate(linear_H, data, START, SGD(0.1, batch_size=10), 30, mesh=mesh).theta

    mesh, data = jax.make_mesh((4,), ("rows",)), (X[:200], y[:200])
    spread = jax.device_put(data, jax.NamedSharding(mesh, jax.P("rows")))
    expected = path(data)
    if not traced:  # accelerators are sent only their own rows
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr("jaxroot.solving.placing._FILLS_A_CARD", 1)
    found = jax.jit(path)(spread) if traced else path(spread, mesh)
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_one_pass_takes_frequencies_as_repeated_rows():
    frequency = np.tile([0, 1, 3, 0], N // 4)
    repeated = tuple(np.repeat(part, frequency, axis=0) for part in (X, y))
    weighted = Weighted((X, y), frequency=frequency)
    fits = [solve(linear_H, data, START, OnePass()) for data in (weighted, repeated)]
    np.testing.assert_allclose(fits[0].theta, fits[1].theta, rtol=1e-8)
    np.testing.assert_allclose(fits[0].cov, fits[1].cov, rtol=1e-8)


def test_a_binding_projection_gives_the_constrained_minimum():
    skewed = X + 0.5 * X[:, 1:2]
    method = SGD(projection=optax.projections.projection_non_negative, epochs=6)
    fit = solve(linear_H, (skewed, y), START, method)
    assert fit.status == Status.MAX_STEPS
    np.testing.assert_allclose(fit.theta, nnls(skewed, y)[0], atol=2e-3)


def mean(x, theta):
    return x - theta


@pytest.mark.long
def test_one_pass_never_certifies_an_equation_that_jumps(monkeypatch):
    """Autodiff sees only the smooth term's slope, which would make the errors a third too large."""

    def fit(x):
        return solve(lambda x, theta: x - theta + (x > theta) - 0.5, x, 0.0, OnePass())

    def at_start(problem, start, *_):
        """The pilot's root is near 0, and a search across jumps is slow to compile."""
        return Outcome.unmade(start, Status.CONVERGED)

    monkeypatch.setattr("jaxroot.solving.stochastic.pilot.find_root", at_start)
    with pytest.raises(ValueError, match="H jumps"):
        fit(X[:3000, 1])
    found = jax.jit(fit)(X[:3000, 1])
    assert found.status == Status.MAX_STEPS and abs(found.theta) < 0.1


NORMAL = Sampler(lambda key: 3 + 2 * jax.random.normal(key), rows=4000)


@pytest.mark.long
def test_intervals_from_a_sampler_cover_under_vmap():
    def run(key):
        fit = solve(mean, NORMAL, 0.0, SGD(key=key))
        return fit.interval(0.9), fit.stderr

    (lower, upper), stderr = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 400))
    assert np.mean((lower < 3) & (upper > 3)) == pytest.approx(0.9, abs=0.045)  # three deviations
    assert np.mean(np.asarray(stderr)) == pytest.approx(2 / 4000**0.5, rel=0.01)


def test_a_sampler_is_refused_by_what_needs_fixed_rows():
    with pytest.raises(TypeError, match="Sampler has no fixed rows"):
        solve(mean, NORMAL, 0.0, jaxroot.Newton())
    with pytest.raises(TypeError, match="Sampler has no fixed rows"):
        jaxroot.sandwich(mean, NORMAL, 3.0)


def test_epoch_gd_takes_the_published_steps():
    method = EpochGD(1.0, lambda theta: jnp.clip(theta, -1, 1))
    with pytest.warns(UserWarning):
        found = [solve(jnp.negative, None, 1.0, method, max_steps=T).theta for T in (3, 4, 11, 12)]
    np.testing.assert_allclose(found, [1, 1 / 4, 1 / 4, 255 / 4096])
    path = jaxroot.iterate(jnp.negative, None, 1.0, method, 12).theta
    np.testing.assert_allclose(np.asarray(path)[[2, 3, 10, 11]], found)


@pytest.mark.long
def test_epoch_gd_keeps_under_its_bound():
    # The loss ‖θ − x‖²/2 on the unit ball, with x = centre ± 1 in each coordinate.
    centre = np.array([0.3, -0.4])
    rows = Sampler(lambda key: centre + jax.random.rademacher(key, (2,)))
    gamma = np.sqrt(1.5**2 + 2)

    def run(key):
        method = EpochGD(1.0, optax.projections.projection_l2_ball, key=key)
        return jaxroot.iterate(mean, rows, np.array([-1.0, 0.0]), method, 4092, every=4).theta

    paths = np.asarray(jax.vmap(run)(jax.random.split(jax.random.key(0), 200)))
    T = 4 * (2 ** np.arange(1, 11) - 1)
    excess = np.mean(np.sum((paths[:, T // 4 - 1] - centre) ** 2, axis=-1) / 2, axis=0)
    assert np.all(excess < [jaxroot.theory.epoch_gd_bound(gamma, 1.0, int(t)) for t in T])
    assert np.polyfit(np.log(T[3:]), np.log(excess[3:]), 1)[0] == pytest.approx(-1, abs=0.1)


def test_small_updates_that_cannot_leave_an_accelerator_say_so(monkeypatch):
    def path():
        return jaxroot.iterate(linear_H, (X[:200], y[:200]), START, SGD(0.1), 30).theta

    expected = path()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxroot.solving.placing._has_cpu", lambda: False)
    with pytest.warns(UserWarning, match="JAX_PLATFORMS"):
        np.testing.assert_allclose(path(), expected, rtol=1e-10)


def test_a_tuned_run_needs_no_data():
    fit = solve(lambda theta: np.array([1.0, 2.0]) - theta, None, np.zeros(2), SGD())
    np.testing.assert_allclose(fit.theta, [1, 2])
