"""Training as with a network: the cheap check, the loss, callbacks, validation and resuming."""

import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxroot
from jaxroot import SGD, SolveError, Status, Stream, Weighted, iterate, solve
from jaxroot.data.slab import Batch
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import set_up
from jaxroot.solving.stochastic import layers

STORED = Path(__file__).parent / "stored" / "checkpoint-version-1.npz"
N, K = 203, 8  # so that a batch runs on over the end of each epoch
rng = np.random.default_rng(0)
X = rng.normal(size=(2 * N, 6))
y = np.sin(X[:, 0]) + 0.7 * rng.normal(size=2 * N)
DATA, HELD = (X[:N], y[:N]), (X[N:], y[N:])
START = {"W": rng.normal(size=(6, 24)) / 2, "v": rng.normal(size=24) / 5}


def loss(row, theta):
    """Of one row, or the mean over several."""
    return jnp.mean((row[1] - jax.nn.relu(row[0] @ theta["W"]) @ theta["v"]) ** 2)


NETWORK, LINE = jaxroot.from_loss(loss), jaxroot.models.least_squares()


def adam(epochs, step=0.02, **settings):
    return SGD(optimizer=optax.adam(step), batch_size=K, epochs=epochs, **settings)


def train(epochs, data=DATA, start=START, **options):
    return solve(NETWORK, data, start, adam(epochs), **options)


def numpy_loss(data, theta):
    hidden = np.maximum(data[0] @ np.asarray(theta["W"]), 0)
    return np.mean((data[1] - hidden @ np.asarray(theta["v"])) ** 2)


def assert_same(one, other):
    jax.tree.map(np.testing.assert_array_equal, one.theta, other.theta)
    assert one.steps == other.steps


@pytest.fixture
def no_matrices(monkeypatch):
    sums = Problem.sums

    def checked(problem, theta, *parts, **options):
        assert problem.diagonal or not {"jacobian", "meat"} & set(parts)
        return sums(problem, theta, *parts, **options)

    monkeypatch.setattr(Problem, "sums", checked)


def test_a_network_trains_as_an_optax_loop_does_and_does_not_warn(no_matrices):
    fit = solve(NETWORK, DATA, START, adam(3, order="cycle"))
    assert "usual for a network" in fit.message

    def step(carry, rows):
        value, gradient = jax.value_and_grad(loss, 1)(rows, carry[0])
        move, state = optax.adam(0.02).update(gradient, carry[1])
        return (optax.apply_updates(carry[0], move), state), value

    batches = jax.tree.map(lambda leaf: leaf[np.arange(76 * K).reshape(-1, K) % N], DATA)
    (theta, _), losses = jax.lax.scan(step, (START, optax.adam(0.02).init(START)), batches)
    np.testing.assert_allclose(fit.theta["W"], theta["W"], atol=1e-10)
    assert fit.status == Status.MAX_STEPS and fit.epochs == 3 and fit.history.shape == (128, 4)
    expected = np.mean(losses[:25]), np.mean(losses[25:50]), numpy_loss(DATA, theta)
    np.testing.assert_allclose(fit.history.loss, expected, rtol=1e-6)


def test_parameters_keep_their_types_and_resume_exactly(tmp_path):
    def checked(row, theta):
        assert theta["W"].dtype == row[0].dtype == jnp.bfloat16
        return loss(row, theta)

    start = {"W": jnp.asarray(START["W"], jnp.bfloat16), "v": jnp.asarray(START["v"], "f4")}
    H, data = jaxroot.from_loss(checked), (jnp.asarray(X[:N], jnp.bfloat16), y[:N])
    solve(H, data, start, adam(1), checkpoint=tmp_path / "run")
    fit = solve(H, data, start, adam(3))
    assert_same(fit, solve(H, data, None, adam(2), resume=tmp_path / "run"))
    assert jax.tree.map(jnp.result_type, fit.theta) == {"W": jnp.bfloat16, "v": jnp.float32}
    assert fit.history.loss[-1] == pytest.approx(train(3).history.loss[-1], rel=0.03)


@pytest.mark.parametrize(("precision", "word"), [(None, "DEFAULT"), ("high", "HIGH")])
def test_a_networks_updates_follow_the_callers_matmul_precision(precision, word):
    with jax.default_matmul_precision(precision):
        run = jax.jit(lambda data: iterate(NETWORK, data, START, adam(None), 2).theta)
        lines = run.lower(DATA).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all(f"precision = [{word}, {word}]" in line for line in products)


def test_a_network_whose_gradient_is_zero_is_not_called_converged():
    dead = jax.tree.map(np.zeros_like, START)
    fit = train(1, start=dead)
    assert fit.residual == 0 and fit.status == Status.MAX_STEPS


def test_epochs_with_no_step_lower_the_loss_of_a_network():
    fit = solve(NETWORK, DATA, START, SGD(batch_size=K, epochs=3))
    assert fit.status == Status.MAX_STEPS and numpy_loss(DATA, fit.theta) < numpy_loss(DATA, START)


def test_a_regression_forms_its_matrices_only_near_a_root(request):
    wide = np.random.default_rng(1).normal(size=(N, 40)), y[:N]
    root = np.linalg.lstsq(*wide)[0]
    assert solve(LINE, wide, root, SGD(1e-9, epochs=1)).ok
    repeated = wide[0][:, [0, *range(39)]], y[:N]
    with pytest.warns(UserWarning, match="singular"):
        fit = solve(LINE, repeated, np.linalg.lstsq(*repeated)[0], SGD(1e-9, epochs=1))
    assert fit.status == Status.SINGULAR
    request.getfixturevalue("no_matrices")
    assert solve(LINE, wide, root + 5 * np.eye(40)[0], SGD(1e-9, epochs=1)).residual > 3


def test_rows_that_are_picked_in_place_give_the_same_run(monkeypatch):
    weights = {"frequency": np.arange(N) % 3, "sampling": 1 + X[:N, 0] ** 2}
    data = Weighted((X[:N], np.column_stack([y, y])[:N, 0]), **weights)  # a view, and a copy
    copied = iterate(NETWORK, data, START, adam(None), 60, every=60).theta
    monkeypatch.setattr("jaxroot.solving.stochastic.updates._FEW", 0)
    picked = iterate(NETWORK, data, START, adam(None), 60, every=60).theta
    np.testing.assert_allclose(picked["W"], copied["W"], atol=1e-10)


def deep(row, theta):
    """An embedding, a convolution, a weight that is used twice and a penalty."""
    ids, y = row
    signal = theta["table"][ids].T[None]
    hidden = jnp.tanh(jax.lax.conv(signal, theta["kernel"], (1,), "SAME"))[0].sum(axis=1)
    hidden = jnp.tanh(jnp.tanh(hidden @ theta["twice"]) @ theta["twice"])
    return (y - jnp.sum(theta["last"] @ hidden)) ** 2 + 0.1 * jnp.sum(theta["last"] ** 2)


def by_hand(row, theta):
    hidden = jnp.tanh(row[0] @ theta["W"])
    error = row[1] - hidden @ theta["v"]
    return {"W": jnp.outer(row[0], error * theta["v"] * (1 - hidden**2)), "v": error * hidden}


@pytest.mark.parametrize("H", [deep, by_hand])
def test_sums_by_layers_are_the_sums_of_the_rows(H):
    rng, data, theta = np.random.default_rng(2), (X[:5], y[:5]), START
    if H is deep:
        shapes = {"table": (7, 2), "kernel": (3, 2, 2), "twice": (3, 3), "last": (2, 3)}
        theta = {name: rng.normal(size=shape) for name, shape in shapes.items()}
        H, data = jaxroot.from_loss(H), (rng.integers(7, size=(5, 4)), y[:5])
    setup, weight = set_up(H, data, theta), rng.random(5)
    equation, batch = setup.problem.equation, Batch(list(data), weight, None, None)

    @jax.jit
    def sums(theta):
        found = layers.Layers(equation, batch, theta)
        return found.value(), found.squares(), equation.rows(batch, theta)

    value, squares, rows = map(np.asarray, sums(setup.theta))
    assert layers.suits(equation)
    np.testing.assert_allclose(value, weight @ rows, atol=1e-12)
    if H is by_hand:
        np.testing.assert_allclose(squares, weight @ rows**2, atol=1e-12)


def test_a_callback_sees_each_epoch_and_stops_the_run():
    seen = []
    fit = train(9, callback=lambda now: seen.append(now) or now.epochs == 3)
    assert [now.epochs for now in seen] == [1, 2, 3] and fit.status == Status.INTERRUPTED
    np.testing.assert_allclose(fit.history.loss, [numpy_loss(DATA, s.theta) for s in seen], 1e-6)
    assert_same(fit, train(3))
    assert_same(train(2, resume=seen[0]), fit)
    assert train(2, callback=lambda _: 17).epochs == 2


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(SolveError, match=r"callback raised ZeroDivisionError.*`resume`") as caught:
        train(5, callback=lambda now: 1 / (now.epochs - 2))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert_same(train(1, resume=caught.value.solution), train(3))


def test_validation_stops_early_with_the_best_iterate():
    seen = []
    train(40, callback=seen.append)
    losses = [numpy_loss(HELD, now.theta) for now in seen]
    last = next(i for i in range(40) if i - np.argmin(losses[: i + 1]) == 3)
    fit = train(40, validation=HELD, patience=3)
    assert fit.epochs == last + 1 and not fit.ok and "Stopped early" in fit.message
    np.testing.assert_allclose(fit.history.validation, losses[: last + 1], rtol=1e-6)
    np.testing.assert_array_equal(fit.theta["W"], seen[last - 3].theta["W"])
    assert fit.residual == seen[last - 3].residual

    halfway = train(last, validation=HELD, patience=3)
    np.testing.assert_array_equal(halfway.theta["W"], fit.theta["W"])
    assert_same(train(40, validation=HELD, patience=3, resume=halfway), fit)


def test_a_full_batch_method_is_watched_step_by_step():
    method, seen, path = jaxroot.FixedPoint(0.2), [], np.zeros((61, 6))
    for step in range(60):
        path[step + 1] = path[step] + 0.2 * (DATA[1] - DATA[0] @ path[step]) @ DATA[0] / N
    solve(LINE, DATA, None, method, callback=lambda now: seen.append(now) or now.steps == 20)
    np.testing.assert_allclose([now.theta for now in seen], (path := path[1:])[:20], atol=1e-13)
    losses = np.mean((HELD[1] - path @ HELD[0].T) ** 2, axis=1)
    fit = solve(LINE, DATA, None, method, validation=HELD)
    np.testing.assert_allclose(fit.theta, path[losses.argmin()], atol=1e-13)
    assert fit.steps == losses.argmin() + 6 and not fit.ok

    fit = solve(LINE, DATA)
    least = np.linalg.lstsq(*DATA)[1][0] / (2 * N)
    np.testing.assert_allclose(fit.history.loss[[0, -1]], [np.mean(y[:N] ** 2) / 2, least], 1e-6)


def in_parts(data):
    return Stream(
        lambda: (jax.tree.map(lambda x, i=i: x[i : i + 50], data) for i in range(0, N, 50))
    )


SPARSE = scipy.sparse.random_array((N, 6000), density=1e-3, format="csr", rng=0), y[:N]
RUNS = {
    "adam": (NETWORK, DATA, START, adam),
    "stream": (NETWORK, in_parts(DATA), START, adam),
    "average": (
        LINE,
        in_parts(Weighted(DATA, sampling=1 + X[:N, 0] ** 2)),
        None,
        lambda epochs: SGD(
            lambda t: 0.1 / (1 + t) ** 0.6, batch_size=K, average=True, epochs=epochs
        ),
    ),
    "tuned": (LINE, DATA, None, lambda epochs: SGD(epochs=epochs)),
    "sparse": (
        jaxroot.models.least_squares(l2=0.1),
        SPARSE,
        None,
        lambda epochs: SGD(0.1, order="replace", average=True, epochs=epochs),
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_one_epoch_and_two_more_are_three_bit_for_bit(name, tmp_path, monkeypatch):
    if name in ("stream", "average"):
        monkeypatch.setattr("jaxroot.data.slab.CPU_SLAB", 2**10)
    (H, data, start, method), file = RUNS[name], tmp_path / "run"
    whole, first = (
        solve(H, data, start, method(3)),
        solve(H, data, start, method(1), checkpoint=file),
    )
    for earlier in (file, pickle.loads(pickle.dumps(first))):
        resumed = solve(H, data, method=method(2), resume=earlier)
        assert_same(resumed, whole)
        assert resumed.epochs == 3 and resumed.residual == whole.residual
    if name in ("adam", "stream"):
        part = solve(H, data, start, method(3), max_steps=31)
        assert_same(solve(H, data, start, method(2), resume=part), whole)


KILLED = """
import os, signal, sys, zipfile
import conftest, numpy as np
from test_sgd_training import train

def dying(member, array, **options):
    if member_names.count("epoch.npy") == 3:  # part of the way through the third checkpoint
        os.kill(os.getpid(), signal.SIGKILL)
    save(member, array, **options)

def opening(archive, name, *args, **options):
    member_names.append(name)
    return open_member(archive, name, *args, **options)

member_names, save, open_member = [], np.save, zipfile.ZipFile.open
np.save, zipfile.ZipFile.open = dying, opening
train(9, checkpoint=sys.argv[1])
"""


def test_a_process_that_is_killed_while_it_writes_leaves_the_checkpoint_before(tmp_path):
    file, tests = tmp_path / "run.npz", Path(__file__).parent
    script = f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}\n{KILLED}"
    assert subprocess.run([sys.executable, "-c", script, file]).returncode == -signal.SIGKILL
    assert_same(train(2, resume=file, checkpoint=file), train(4))
    assert list(tmp_path.iterdir()) == [file]


def test_a_checkpoint_of_version_1_is_still_read():
    """It was written by `train(2, checkpoint=STORED, validation=HELD)`."""
    resumed, whole = train(1, resume=STORED, validation=HELD), train(3, validation=HELD)
    np.testing.assert_allclose(resumed.theta["W"], whole.theta["W"], atol=1e-10)
    np.testing.assert_allclose(resumed.history.validation, whole.history.validation, rtol=1e-6)


def test_an_injected_step_may_change_and_keys_may_spell_one_path():
    def H(row, theta):
        return jax.tree.map(lambda leaf: row[1] - leaf, theta)

    def two_epochs(make):
        first, second = (SGD(optimizer=make(x, 0.5), batch_size=K, epochs=1) for x in (0.1, 0.001))
        start = {"a.b": 0.0, "a": {"b": 5.0}}
        return solve(H, DATA, method=second, resume=solve(H, DATA, start, first)).theta

    injected, plain = two_epochs(optax.inject_hyperparams(optax.sgd)), two_epochs(optax.sgd)
    jax.tree.map(np.testing.assert_allclose, injected, plain)
    assert plain["a.b"] != plain["a"]["b"]


def test_a_bad_checkpoint_is_refused(tmp_path):
    file, good = tmp_path / "run.npz", STORED.read_bytes()
    for bad in (good[: len(good) // 2], good[:1000] + b"\0" * 8 + good[1008:], b""):
        file.write_bytes(bad)
        with pytest.raises(ValueError, match="damaged"):
            train(1, resume=file)
    header = json.dumps({"format": "jaxroot.checkpoint", "version": 2})
    np.savez(file, header=np.frombuffer(header.encode(), np.uint8))
    with pytest.raises(ValueError, match="version 2"):
        train(1, resume=file)
    narrower = {"W": START["W"][:, :9], "v": START["v"][:9]}
    with pytest.raises(ValueError, match=r"another equation.*theta.v.: \(24,\).*\(9,\)"):
        train(1, start=narrower, resume=STORED)
    with pytest.raises(ValueError, match="another equation, or on other data"):
        train(1, HELD, resume=STORED)
    with pytest.raises(ValueError, match="another method"):
        solve(NETWORK, DATA, START, SGD(0.1, batch_size=K), resume=STORED)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"validation": (X[:, :5], y)}, r"`validation` must have rows like.*\(6,\)"),
        ({"validation": (X, np.column_stack([y, y]))}, r"Its own are \(6,\), \(2,\)"),
        ({"validation": (X, np.where(np.arange(2 * N) == 7, np.nan, y))}, "`validation`.*row 7"),
        ({"validation": HELD, "H": by_hand}, "`validation` needs a loss"),
        ({"patience": 3}, "`validation`"),
        ({"callback": 3}, "`callback`"),
        ({"checkpoint": "no/such/folder"}, "`checkpoint`"),
        ({"resume": START}, "`resume`"),
        ({"resume": STORED, "method": jaxroot.LBFGS()}, "`resume` is for SGD"),
        ({"callback": print, "method": jaxroot.OnePass()}, "`callback` works between epochs"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        solve(**{"H": NETWORK, "data": DATA, "theta0": START, "method": adam(1)} | options)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_the_options_are_refused_by_name_when_traced(transform):
    options = {"callback": print, "validation": HELD, "resume": STORED, "checkpoint": "unwritten"}
    for name, value in options.items():
        with pytest.raises(TypeError, match=f"`{name}` needs Python's loop"):
            transform(lambda y, given={name: value}: train(1, (DATA[0], y * DATA[1]), **given))(
                np.ones(1)
            )


def test_a_path_serves_as_a_theta():
    path = iterate(NETWORK, DATA, START, adam(None), 25, every=25)
    jax.tree.map(np.testing.assert_allclose, path.last, train(1).theta)
    assert_same(train(1, start=path), train(1, start=path.last))
