"""What is compiled does not depend on the number of rows, and only so much of it is kept."""

import contextlib
import gc

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from problems import logistic_data, logistic_H

import jaxroot
from jaxroot import SGD, Stream, Weighted, models, sandwich, solve
from jaxroot.core.tracing import programs
from jaxroot.solving import progress

X, y = logistic_data(n=12_000, d=3)
START, IDS = np.zeros(3), np.arange(12_000) % 40


@contextlib.contextmanager
def counting():
    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    progress._compile_listeners().append(listen)
    try:
        yield compiles
    finally:
        progress._compile_listeners().remove(listen)


def tangled_H(row, theta):
    """It has no linear predictor, so is summed by a kernel."""
    x, y = row
    return x * y - jnp.tanh(theta) * (1 + x**2)


def with_errors(H, wrap=lambda data: data, start=START, **options):
    def work(data):
        ids = {"clusters": IDS[: len(data[1])]} if options.get("clusters") else {}
        sandwich(H, wrap(data), solve(H, wrap(data), start), **options | ids)

    return work


def moments(row, theta):
    x, y = row
    return jnp.append(x, x[1] ** 2) * (y - x @ theta)


JOBS = {
    "sandwich": with_errors(logistic_H),
    "any H": with_errors(tangled_H),
    "clusters": with_errors(logistic_H, clusters=True, correction="HC3"),
    "lags": with_errors(logistic_H, lags=3),
    "weights": with_errors(logistic_H, lambda data: Weighted(data, sampling=1 + data[1])),
    "stream": with_errors(logistic_H, Stream.from_arrays),
    "sparse": with_errors(models.logistic(), lambda d: (scipy.sparse.csr_array(d[0]), d[1])),
    "quantile": with_errors(models.quantile(), lambda d: (d[0][:, :2], d[0][:, 2]), None),
    "stability": lambda data: jaxroot.stability(logistic_H, data, START).max_sgd_step(),
    "gmm": lambda data: jaxroot.gmm(moments, data, START),
    "bootstrap": lambda d: jaxroot.bootstrap(logistic_H, d, solve(logistic_H, d, START), draws=4),
    "SGD": lambda data: solve(logistic_H, data, START, SGD()),
}


def test_a_median_that_mostly_reads_few_rows_compiles_nothing():
    X, _ = logistic_data(n=40_000, d=12)
    with counting() as compiles:
        with_errors(models.quantile(), start=None)((X[:, :-1], X[:, -1]))
    assert not compiles


@pytest.mark.parametrize(("job", "most"), [("sandwich", 1), ("any H", 3)])
def test_rows_that_are_not_few_share_their_programs_too(job, most, monkeypatch):
    monkeypatch.setattr("jaxroot.data.cpu.FEW_ROWS", 100)
    programs._program.cache_clear()
    with counting() as compiles:
        for n in (12_000, 5000, 200):
            JOBS[job]((X[:n], y[:n]))
    assert 1 <= len(compiles) <= most


@pytest.mark.parametrize("job", JOBS)
def test_subgroups_of_any_size_share_a_handful_of_programs(job):
    programs._program.cache_clear()
    sizes = np.geomspace(12_000, 200, 50 if job == "sandwich" else 6).astype(int)
    with counting() as compiles:
        for n in sizes:
            JOBS[job]((X[:n], y[:n]))
    assert len(compiles) <= 6
    # On so few rows NumPy does it all, but for a stream, refits together and SGD's updates.
    assert (not compiles) == (job not in ("stream", "bootstrap", "SGD"))


def test_large_data_compiles_nothing_for_other_rows():
    X, y = logistic_data(n=150_000, d=20)
    work = with_errors(logistic_H, start=np.zeros(20))
    work((X, y))
    with counting() as compiles:
        for n in (135_001, 99_999, 60_000):
            work((X[-n:], y[-n:]))
    assert not compiles


@pytest.mark.long
def test_old_programs_are_let_go(monkeypatch):
    few = programs.functools.lru_cache(maxsize=2)(programs._program.__wrapped__)
    monkeypatch.setattr(programs, "_program", few)

    def alive_after(shifts):
        for shift in shifts:
            solve(lambda x, theta, shift=shift: x + shift - theta, y[:50], 0.0)
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    assert alive_after([0.5, 1.5]) >= alive_after([2.5, 3.5, 4.5, 5.5])


def test_a_long_plain_recursion_is_handed_to_a_compiled_loop():
    fit = solve(lambda x, theta: x - theta, y[:50], 0.0, jaxroot.FixedPoint(2e-3))
    assert fit.steps > 5000 and fit.theta == pytest.approx(y[:50].mean(), abs=1e-9)


SHIFTS = {"by": np.zeros(1)}


class Settings:
    shift = 0.0


def _shifted_by_global(x):
    return x + SHIFTS["by"][0] * 1.0


def test_a_function_is_traced_again_only_if_something_that_it_reaches_has_changed(monkeypatch):
    x, scale, traces, trace = np.arange(5.0), 1.0, [], jax.make_jaxpr

    def H(x, theta):
        return scale * _shifted_by_global(x) + H.shift - theta

    def root(H):
        traces.clear()
        return jaxroot.solve(H, x, 0.0).theta

    monkeypatch.setattr(jax, "make_jaxpr", lambda *a, **k: (traces.append(1), trace(*a, **k))[1])
    H.shift = 0.0
    assert root(H) == 2 and traces
    assert root(H) == 2 and not traces
    scale = 2.0
    assert root(H) == 4
    monkeypatch.setitem(SHIFTS, "by", np.ones(1))
    assert root(H) == 6
    SHIFTS["by"][0] = 2
    assert root(H) == 8
    H.shift = 1.0
    assert root(H) == 9
    for shift in (0.0, 3.0):
        monkeypatch.setattr(Settings, "shift", shift)
        assert root(lambda x, theta: x + Settings.shift - theta) == 2 + shift
