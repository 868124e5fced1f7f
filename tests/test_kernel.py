"""Passes that read an accelerator's rows once: XLA's fused G, and the Pallas kernel."""

import collections
import contextlib
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from problems import huber_H, linear_H, logistic_data, logistic_H, numpy_logistic
from test_shortcuts import EQUATIONS

import jaxroot
from jaxroot import models
from jaxroot.core.tracing.programs import _program, compiled
from jaxroot.data.slab import Slab, sum_over
from jaxroot.equations import accelerated
from jaxroot.equations.accelerated import Pass, passes_trial
from jaxroot.equations.equation import Wanted
from jaxroot.equations.predictors.kernel import by_kernel
from jaxroot.equations.setup import set_up

HAS_TRITON = bool(importlib.util.find_spec("jax.experimental.pallas.triton"))


@pytest.fixture
def card(monkeypatch):
    """The CPU plays a card that interprets the kernel, and on which few rows are many."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr("jaxroot.data.slab.ACCELERATOR_SLAB", 2**16)
    interpreted = functools.partial(by_kernel, platform="cuda", interpret=True)
    changes = {"CACHED": 0, "REPAYS": 1, "platform": lambda: "cpu", "_by_kernel": interpreted}
    for name, value in changes.items():
        monkeypatch.setattr(accelerated, name, value)
    yield
    passes_trial.cache_clear()
    _program.cache_clear()


def prepared(H, start, X, y, matrices=True):
    equation = set_up(H, (X[:30], y[:30]), start).problem.equation
    return equation, Wanted(equation.has_loss, matrices, matrices, False, equation.dtype)


def slab_of(X, y, count=None, sampling=None, span=None):
    return Slab([X, y], count, sampling, len(X), X.dtype, span)


def at_once(way, wanted, *args):
    return compiled(Pass(wanted, way).at_once)(*args)


@pytest.mark.parametrize(
    ("name", "tiles"), [("softmax model", "cuda"), ("two predictors", "cuda"), ("weighting", "tpu")]
)
def test_the_kernel_has_the_sums_of_vmap_and_jacfwd(name, tiles, card, monkeypatch):
    kernel = functools.partial(by_kernel, platform=tiles, interpret=True)
    monkeypatch.setattr(accelerated, "_by_kernel", kernel)
    monkeypatch.setattr(accelerated, "when", lambda flag, compute, sums: sums)  # no second opinion
    (H, start, _), rng, n = EQUATIONS[name], np.random.default_rng(0), 5003
    X, y = rng.normal(size=(n, 5)), rng.integers(2, size=n)
    count, sampling = 1.0 * rng.integers(3, size=n), rng.uniform(0.5, 2, n)
    (equation, wanted), (flat, unravel) = prepared(H, start, X, y), ravel_pytree(start)
    theta, kept = 0.3 * rng.normal(size=flat.size), np.flatnonzero(count[7:]) + 7

    @jax.jit
    def by_definition(X, y, weight, sampling):
        def rows(theta):
            return jax.vmap(lambda *row: ravel_pytree(H(row, unravel(theta)))[0])(X, y)

        values, jacobian = rows(theta), jax.jacfwd(lambda theta: weight @ rows(theta))(theta)
        return weight @ values, jacobian, (values.T * weight * sampling) @ values

    expected = by_definition(X[kept], y[kept], (count * sampling)[kept], sampling[kept])
    X[np.setdiff1d(np.arange(n), kept)] = np.nan  # in the rows that do not count
    slab = slab_of(X, y, count, sampling, np.array([7, n], np.int32))
    sums = at_once("kernel", wanted, slab, equation, theta)
    assert sums.n == count[kept].sum()
    for part, value in zip((sums.value, sums.jacobian, sums.meat), expected, strict=True):
        assert_allclose(part, value, rtol=1e-9, atol=1e-9)
    if wanted.loss:
        losses = jax.jit(jax.vmap(lambda *row: H.with_loss(row, unravel(theta))[1]))(X, y)
        assert_allclose(sums.loss, (count * sampling * losses)[kept].sum())


@pytest.mark.parametrize("way", ["fused", "kernel"])
def test_a_gradient_has_every_row_and_hides_no_nan(way, card):
    X, y = logistic_data(n=300)
    (equation, wanted), theta = prepared(huber_H, np.zeros(4), X, y, False), np.arange(4.0) / 3
    found = at_once(way, wanted, slab_of(X, y), equation, theta).value
    assert_allclose(found, np.clip(y - X @ theta, -1.345, 1.345) @ X, rtol=1e-12)
    infinite = np.append(y[:-1], np.inf)  # which the clip would hide
    for y_, theta_ in [(infinite, theta), (y, np.nan * theta)]:
        assert np.isnan(at_once(way, wanted, slab_of(X, y_), equation, theta_).value).all()


def test_terms_that_cancel_do_not_cost_the_meat_its_digits(card):
    X, noise = logistic_data()
    y = X @ np.arange(4.0) + 1e-7 * noise

    def H(row, theta):
        return row[0] * row[1] - row[0] * (row[0] @ theta)

    equation, wanted = prepared(H, np.zeros(4), X, y)
    meat = at_once("kernel", wanted, slab_of(X, y), equation, np.arange(4.0)).meat
    assert_allclose(meat, 1e-14 * (X.T * noise) @ X, rtol=1e-5)


def test_derivatives_and_batches_of_a_pass(card):
    X, y = logistic_data()
    equation, wanted = prepared(linear_H, np.zeros(4), X, y, False)

    def value(theta, y):
        return sum_over(
            slab_of(X, y), equation, theta, kernel=Pass(wanted, "kernel"), width=1
        ).value

    assert "pallas_call" in str(jax.make_jaxpr(value)(np.zeros(4), y))
    assert_allclose(jax.vmap(value, (0, None))(np.eye(4), y), y @ X - X.T @ X)
    slopes = jax.jit(jax.jacrev(value, (0, 1)))(np.zeros(4), y)
    assert_allclose(np.hstack(slopes), np.hstack([-X.T @ X, X.T]))
    batch = jax.jit(jax.vmap(value, (None, 0)))
    assert_allclose(jax.grad(lambda ys: batch(np.zeros(4), ys).sum())(y[None])[0], X.sum(axis=1))


@pytest.mark.parametrize("fault", [None, "slow", "inexact", "refused"])
def test_under_jit_the_kernel_is_used_only_if_it_passes_its_trial(
    fault, card, monkeypatch, float32
):
    honest, times = accelerated._by_kernel, iter([2, 1] if fault == "slow" else [1, 2])
    monkeypatch.setattr(accelerated, "seconds", lambda *_: next(times))
    if fault == "inexact":  # by as much as TF32 is
        spoiled = functools.partial(jax.tree.map, lambda total: total * (1 - 2**-11))
        monkeypatch.setattr(accelerated, "_by_kernel", lambda moments: spoiled(honest(moments)))
    elif fault == "refused":  # as a CPU does
        monkeypatch.setattr(accelerated, "_by_kernel", functools.partial(by_kernel, platform="tpu"))

    def path(X, y):
        return jaxroot.iterate(logistic_H, (X, y), jnp.zeros(4), jaxroot.FixedPoint(1.0), 3).theta

    program = jax.make_jaxpr(path)(np.ones((99, 4), np.float32), np.ones(99, np.float32))
    assert ("pallas_call" in str(program)) == (fault is None)


def test_the_host_turns_to_the_kernel_once_enough_rows_were_read(card, monkeypatch):
    X, y = logistic_data()
    monkeypatch.setattr(accelerated, "REPAYS", 2.5 * (X.size + y.size))
    monkeypatch.setattr(accelerated, "_numbers_read", collections.Counter())
    monkeypatch.setattr(accelerated, "passes_trial", lambda *_: True)
    problem = set_up(logistic_H, (X, y), np.zeros(4)).problem
    wanted = Wanted(False, False, False, False, np.float64)
    ways = [Pass.best(problem.equation, problem.source, wanted).way for _ in range(3)]
    assert ways == ["fused", "fused", "kernel"]
    assert_allclose(problem.value(numpy_logistic(X, y)), 0, atol=1e-10)


def test_a_mesh_runs_the_kernel_on_each_device(card, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    monkeypatch.setattr(accelerated, "passes_trial", lambda *_: True)
    (X, y), mesh = logistic_data(n=203), jax.make_mesh((4,), ("rows",))

    def value(X, y, mesh=None):
        return set_up(linear_H, (X, y), np.zeros(4), mesh).problem.value(np.zeros(4))

    assert "pallas_call" not in str(jax.make_jaxpr(value)(X, y))  # the rows might lie anywhere
    traced = jax.jit(functools.partial(value, mesh=mesh)).trace(X, y)
    assert "pallas_call" in str(traced.jaxpr)
    assert_allclose(traced.lower().compile()(X, y), y @ X / 203)


@pytest.mark.parametrize(
    ("platform", "kind", "call"),
    [("cuda", "NVIDIA H100", "triton"), ("tpu", "TPU v5e", "tpu_custom")],
)
def test_the_kernel_lowers(platform, kind, call, monkeypatch, float32):
    if platform == "cuda" and not HAS_TRITON:
        pytest.skip("this JAX has no Triton backend for Pallas")
    monkeypatch.setattr(accelerated, "platform", lambda: platform)
    rows = [np.ones((30, 28), np.float32), np.arange(30, dtype=np.float32) % 2]
    equation, wanted = prepared(models.logistic(intercept=True), None, *rows)
    shapes = (jax.ShapeDtypeStruct((11_000_000, *x.shape[1:]), x.dtype) for x in rows)
    slab = Slab(list(shapes), None, None, 11_000_000, np.dtype(np.float32))
    described = contextlib.nullcontext()
    if "platform" in jax.sharding.AbstractDevice.__annotations__:  # newer versions ask for one
        device = jax.sharding.AbstractDevice(kind, 1, platform)
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
        described = jax.sharding.use_abstract_mesh(mesh)
    with described:
        traced = jax.jit(Pass(wanted, "kernel").at_once).trace(slab, equation, jnp.zeros(29))
        assert call in traced.lower(lowering_platforms=(platform,)).as_text()
