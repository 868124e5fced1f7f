"""An accelerator's branches, taken on the CPU: their answers, and what crosses to and fro."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from problems import logistic_data
from test_programs import counting

import jaxroot
from jaxroot import Weighted, models

X, y = logistic_data(n=1300, d=8)
IDS, WEIGHTS = np.arange(1300) % 40, np.arange(1300) % 5 / 2
LOGIT = models.logistic()


def errors(data=(X, y), **options):
    def found():
        fit = jaxroot.estimate(LOGIT, data, **options)
        return fit.stderr, fit.interval()

    return found


def absorbed(model):
    effects = {"firm": IDS, "year": (year := np.arange(1300) // 100), "trend": (IDS, year)}
    data = jaxroot.Absorbed((X[:, 1:], y), effects)
    return jaxroot.estimate(model, data, clusters=IDS).stderr


def two_stages(model, data):
    data = Weighted(data, frequency=IDS % 3)  # with which the host makes the same draws for both
    return jaxroot.bootstrap(model, data, jaxroot.solve(model, data), draws=9).cov


JOBS = {
    "default": errors(),
    "zero weights": errors(Weighted((X, y), sampling=WEIGHTS), correction="HC3"),
    "two ways": errors(clusters=(IDS, np.arange(1300) // 37), correction="HC1"),
    "CR2": errors(clusters=IDS, correction="CR2"),
    "rounded": errors((X.astype(np.float32).astype(float), y), correction="HC0"),
    "lags": errors(lags=3),
    "influence": lambda: jaxroot.influence(
        LOGIT, (X, y), jaxroot.solve(LOGIT, (X, y)), correction="HC3"
    ),
    "folds": lambda: jaxroot.lasso_path(LOGIT, (X, y), 3, folds=3).loss,
    "uneven groups": lambda: (
        jaxroot.solve(
            models.gee("binomial"),
            jaxroot.Grouped(jax.device_put((X, y)), np.minimum(np.arange(1300) // 2, 600)),
        ).theta
    ),
    "two stages": lambda: two_stages(models.two_stage_least_squares(), (X[:, :2], y, X)),
    "absorbed counts": lambda: absorbed(models.poisson()),
}


@pytest.fixture
def pretend(monkeypatch):
    """Slabs of 512 rows, whose blocks are too large to fetch; and matrices that count as large."""

    def start():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr("jaxroot.data.slab.ACCELERATOR_SLAB", 2**13)
        monkeypatch.setattr("jaxroot.core.devices._FEW_NUMBERS", 2**11)

    return start


@pytest.mark.long_except("default", "lags")
@pytest.mark.parametrize("job", JOBS)
def test_an_accelerator_agrees_with_the_cpu(job, pretend):
    expected = JOBS[job]()
    pretend()
    for found, wanted in zip(*map(jax.tree.leaves, (JOBS[job](), expected)), strict=True):
        assert_allclose(found, wanted, rtol=1e-5, atol=1e-7)


def test_an_estimate_sends_each_row_once(pretend, monkeypatch):
    pretend()
    put, sent = jax.device_put, []
    monkeypatch.setattr(
        jax, "device_put", lambda x: (sent.extend(map(np.shape, jax.tree.leaves(x))), put(x))[1]
    )
    jaxroot.estimate(LOGIT, (X, y))
    assert sent.count((512, 8)) == 3


def test_rows_on_the_device_compile_no_kernel_for_another_number(pretend):
    pretend()
    first, second = (jax.device_put((X[:n], y[:n])) for n in (1300, 1100))
    jaxroot.solve(models.least_squares(), first)
    with counting() as compiles:
        fit = jaxroot.solve(models.least_squares(), second)
    assert_allclose(fit.theta, np.linalg.lstsq(X[:1100], y[:1100])[0])
    assert len(compiles) <= 2  # to cut X and y


@pytest.mark.long
def test_risk_sets_on_the_device_serve_a_nearby_number_of_rows(pretend, monkeypatch):
    first, second = ((X[:n, 1:3], 1.0 + IDS[:n], y[:n]) for n in (1300, 1290))
    expected = jaxroot.solve(models.cox(), second).theta
    pretend()
    jaxroot.solve(models.cox(), jax.device_put(first))
    monkeypatch.setattr("jaxroot.models.risk.score.DeviceRiskSets", None)  # a new trace would fail
    assert_allclose(jaxroot.solve(models.cox(), jax.device_put(second)).theta, expected, 1e-6)


@pytest.mark.long
def test_resamples_that_are_drawn_on_the_device_have_the_sandwichs_spread(pretend):
    fit = jaxroot.solve(LOGIT, (X, y))
    expected = jaxroot.sandwich(LOGIT, (X, y), fit).stderr
    pretend()
    assert_allclose(jaxroot.bootstrap(LOGIT, (X, y), fit, draws=512).stderr, expected, rtol=0.12)


@pytest.mark.long
def test_large_matrices_are_factored_on_the_device_in_float64(pretend, monkeypatch, float32):
    data = X.astype(np.float32), y.astype(np.float32)
    expected = jaxroot.estimate(LOGIT, data, correction="HC0").cov
    pretend()
    monkeypatch.setattr("jaxroot.core.devices._LARGE", 8)
    monkeypatch.setattr(np.linalg, "inv", None)
    assert_allclose(jaxroot.estimate(LOGIT, data, correction="HC0").cov, expected, atol=1e-7)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_a_traced_t_interval_needs_no_callback(dtype, rtol):
    def upper(df, level):
        unit = {"theta": jnp.zeros(1, dtype), "cov": jnp.ones((1, 1), dtype), "names": ("a",)}
        return jaxroot.Inference(**unit, n=9, df=df, correction="HC1").interval(level)[1][0]

    df = np.geomspace(1, 1e7, 60, dtype=dtype)
    for level in (0.3, 0.95, 0.9999)[dtype == np.float32 :]:
        program = jax.jit(jax.vmap(lambda df, level=level: upper(df, level)))
        assert "callback" not in program.lower(df).as_text()
        assert_allclose(program(df), scipy.stats.t.ppf((1 + level) / 2, df), rtol=rtol)
