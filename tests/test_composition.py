"""The table of model × transformation × storage × covariance.

Each cell must give what the plain call on NumPy's arrays gives, which other files compare with
other packages. Gradients are compared with finite differences of that call.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxroot
from jaxroot import Absorbed, Weighted, models, sandwich, solve

N = 60
rng = np.random.default_rng(0)
X, W = rng.normal(size=(N, 2)), rng.uniform(0.5, 2, N)
FIRM, YEAR, CLUSTERS = rng.integers(5, size=N), rng.integers(3, size=N), np.arange(N) % 12
y = X @ [1, 0.02] + FIRM / 3 + rng.normal(size=N) / 3
COUNTS = 1.0 * rng.poisson(np.exp(X @ [0.3, -0.2] + FIRM / 3)) * (FIRM > 0)
STOP = np.ceil(rng.exponential(5, N) / np.exp(X @ [0.5, -0.3]))
TIMES = {"time": STOP, "event": 1.0 * (rng.random(N) < 0.8), "strata": YEAR}
START = np.floor(STOP * rng.random(N))
SETTING = 0.1  # a penalty or a bound


class Case(NamedTuple):
    model: Any
    rows: Any
    effects: Any = None
    bounds: Any = None


MODELS = {
    "efron": lambda X, s: Case(models.cox(l2=s), {"X": X, **TIMES}),
    "breslow": lambda X, s: Case(
        models.cox(ties="breslow", l2=s), {"X": X, "start": START, **TIMES}
    ),
    "absorbed": lambda X, s: Case(models.least_squares(l2=s), (X, y), (FIRM, YEAR)),
    "absorbed counts": lambda X, s: Case(models.poisson(l2=s), (X, COUNTS), (FIRM, YEAR)),
    "l1": lambda X, s: Case(models.least_squares(intercept=True, l1=2 * s), (X, y)),
    "bounds": lambda X, s: Case(models.logistic(), (X, y > 0.7), bounds=(None, [9 * s, None])),
}
TRANSFORMS = ["plain", "jit", "vmap", "grad"]
STORAGES = ["numpy", "device", "mesh", "stream"]
COVARIANCES = {
    "HC0": {},
    "auto": {"correction": "auto"},
    "clusters": {"clusters": CLUSTERS},
    "CR2": {"clusters": CLUSTERS, "correction": "CR2"},
}


def cells():
    """Every storage with every covariance, and each transformation on the storages it can trace."""
    for model in MODELS:
        # An optimum on a kink or a bound has no sandwich.
        covariances = [None] if model in ("l1", "bounds") else list(COVARIANCES)
        for storage in STORAGES:
            yield from ((model, "plain", storage, one) for one in covariances)
        yield model, "jit", "mesh" if model in ("efron", "l1") else "device", covariances[0]
        yield model, "vmap", "device", None
        yield model, "grad", "device", covariances[0]
        yield model, "jit", "stream", None


def refusal(model, transform, storage):
    """The manual gives the reason for each."""
    if storage == "stream" and model.startswith("absorbed"):
        return "Stream"
    return "Stream" if storage == "stream" and transform != "plain" else None


def problem(model, storage, X, w, setting):
    case = MODELS[model](jnp.asarray(X) if storage == "device" else X, setting)
    data = whole = Weighted(case.rows, sampling=w)
    if storage == "stream":
        parts = [jax.tree.map(lambda x, i=i: x[i : i + 25], whole) for i in range(0, N, 25)]
        data = jaxroot.Stream(lambda: parts)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",)) if storage == "mesh" else None
    return case, Absorbed(data, case.effects) if case.effects else data, mesh


def results(model, storage, covariance, X, w, setting):
    case, data, mesh = problem(model, storage, X, w, setting)
    fit = solve(case.model, data, bounds=case.bounds, mesh=mesh)
    if covariance is None:
        return fit.theta
    found = sandwich(case.model, data, fit, mesh=mesh, **COVARIANCES[covariance])
    return jnp.concatenate([found.theta, found.stderr])


@functools.cache
def plain(model, covariance, shift=0.0):
    moved = (x + shift * move for x, move in zip(INPUTS, MOVES, strict=True))
    return np.asarray(results(model, "numpy", covariance, *moved))


INPUTS, MOVES = (X, W, SETTING), (rng.normal(size=X.shape), rng.normal(size=N) / 5, 0.3)


@pytest.mark.long_except(
    *(f"{model}-plain-stream-{one}" for model in MODELS for one in ("HC0", None)),
    "l1-grad-device-None",
)
@pytest.mark.parametrize(("model", "transform", "storage", "covariance"), list(cells()))
def test_table(model, transform, storage, covariance):
    function = functools.partial(results, model, storage, covariance)
    if cause := refusal(model, transform, storage):
        with pytest.raises((TypeError, ValueError), match=cause):
            (jax.jit if transform == "jit" else lambda f: f)(lambda s: function(X, W, s))(SETTING)
    elif transform == "vmap":
        shifts = 0.0, 0.1
        stacks = (
            np.array([x + s * move for s in shifts]) for x, move in zip(INPUTS, MOVES, strict=True)
        )
        expected = [plain(model, covariance, shift) for shift in shifts]
        assert_allclose(jax.vmap(function)(*stacks), expected, atol=1e-7)
    elif transform == "grad":
        mix = 1.0 + np.arange(len(plain(model, covariance)))
        slopes = jax.jit(jax.grad(lambda *inputs: function(*inputs) @ mix, (0, 1, 2)))(*INPUTS)
        for place, (slope, move) in enumerate(zip(slopes, MOVES, strict=True)):
            up, down = (
                results(
                    model,
                    "numpy",
                    covariance,
                    *INPUTS[:place],
                    INPUTS[place] + h * move,
                    *INPUTS[place + 1 :],
                )
                for h in (1e-4, -1e-4)
            )
            assert_allclose(np.sum(slope * move), (up - down) @ mix / 2e-4, rtol=1e-4)
    else:
        found = (jax.jit(function) if transform == "jit" else function)(*INPUTS)
        assert_allclose(found, plain(model, covariance), atol=1e-7)


def test_the_kink_and_the_bound_are_active():
    assert plain("l1", None)[2] == 0 and plain("bounds", None)[0] == 9 * SETTING


@pytest.mark.parametrize("model", MODELS)
def test_a_callback_sees_each_step(model):
    (case, data, _), seen = problem(model, "numpy", *INPUTS), []
    fit = solve(case.model, data, bounds=case.bounds, callback=lambda now: seen.append(now.theta))
    assert_allclose(fit.theta, plain(model, None), atol=1e-7)
    assert_allclose(seen[-1], fit.theta, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("model", ["efron", "absorbed", "absorbed counts"])
def test_a_refitting_bootstrap_is_near_the_sandwich(model):
    case, data, _ = problem(model, "numpy", *INPUTS)
    found = jaxroot.bootstrap(case.model, data, solve(case.model, data), draws=100, refit=True)
    assert_allclose(found.stderr, plain(model, "HC0")[2:], rtol=0.35)
