"""The main paths lower for CUDA and TPU, with no host callbacks and at full matmul precision."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from problems import logistic_data, logistic_H, numpy_logistic

import jaxroot
from jaxroot import models
from jaxroot.data.slab import Batch
from jaxroot.data.streamed import digest

SPARSE = scipy.sparse.random_array((4096, 5000), density=1e-3, rng=0, dtype=np.float32)
CLUSTERED = {"groups": np.arange(1200) // 3, "use_correction": False}


def by_hand(X, y):
    fit = jaxroot.solve(logistic_H, (X, y), jnp.zeros(X.shape[1]))
    return jaxroot.sandwich(logistic_H, (X, y), fit).stderr


def ridge_path(X, y):
    return jax.grad(lambda l2: jaxroot.solve(models.least_squares(l2), (X, y)).theta[0])(0.1)


def wide(_, y):
    return jaxroot.solve(models.logistic(0.1), (SPARSE, y)).theta


def stochastic(X, y):
    method = jaxroot.SGD(0.1, batch_size=32)
    return jaxroot.iterate(models.softmax(3), (X, y), None, method, 100).theta


@pytest.mark.parametrize(
    ("path", "rows"), [(by_hand, 11_000_000), (ridge_path, 4096), (wide, 4096), (stochastic, 4096)]
)
def test_lowers_for_accelerators(path, rows, float32, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(rows, 28), (rows,)]]
    text = jax.export.export(jax.jit(path), platforms=["cuda", "tpu"])(*shapes).mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv|infeed|outfeed)", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize("store", [np.asarray, jnp.asarray, scipy.sparse.csr_array])
def test_the_host_driver_with_an_accelerators_slabs(store, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxroot.data.slab.ACCELERATOR_SLAB", 2**13)
    X, y = logistic_data(n=1200)
    data, expected = (store(X), y), numpy_logistic(X, y)
    fit = jaxroot.solve(logistic_H, data, np.zeros(4))
    np.testing.assert_allclose(fit.theta, expected, atol=1e-8)
    found = jaxroot.sandwich(logistic_H, data, fit, clusters=np.arange(1200) // 3)
    peer = sm.Logit(y, X).fit(disp=0, cov_type="cluster", cov_kwds=CLUSTERED)
    np.testing.assert_allclose(found.stderr, peer.bse, rtol=1e-6)

    monkeypatch.setattr("jaxroot.solving.placing._FILLS_A_CARD", 1)
    method = jaxroot.SGD(0.05, batch_size=4)
    path = jaxroot.iterate(logistic_H, data, np.zeros(4), method, 400, every=400)
    monkeypatch.undo()
    on_cpu = jaxroot.iterate(logistic_H, (X, y), np.zeros(4), method, 400, every=400)
    np.testing.assert_allclose(path.theta, on_cpu.theta, rtol=1e-10)


def test_data_that_a_card_has_no_room_for_is_sent_on_each_pass(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxroot.data.slab.ACCELERATOR_SLAB", 2**13)
    X, y = logistic_data(n=1200)
    put, sent = jax.device_put, []
    monkeypatch.setattr(
        jax, "device_put", lambda x: (sent.append(np.size(jax.tree.leaves(x)[0])), put(x))[1]
    )
    counts = []
    for room in (np.inf, 25_000):  # for all three slabs, and for one
        monkeypatch.setattr("jaxroot.core.devices.device_room", lambda room=room: room)
        sent.clear()
        fit = jaxroot.solve(logistic_H, (X, y), np.zeros(4))
        np.testing.assert_allclose(fit.theta, numpy_logistic(X, y), atol=1e-8)
        counts.append(sum(size >= 512 for size in sent))
    assert counts[0] == 6 and counts[1] > 3 * fit.steps


def test_a_design_with_no_room_stays_on_the_host_though_y_is_on_the_card(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jaxroot.data.slab.ACCELERATOR_SLAB", 2**13)
    monkeypatch.setattr("jaxroot.core.devices.device_room", lambda: 25_000)
    (X, y), put, sent = logistic_data(n=1200), jax.device_put, []
    monkeypatch.setattr(jax, "device_put", lambda x: (sent.extend(jax.tree.leaves(x)), put(x))[1])
    fit = jaxroot.solve(logistic_H, (X, jnp.asarray(y)), np.zeros(4))
    np.testing.assert_allclose(fit.theta, numpy_logistic(X, y), atol=1e-8)
    assert max(map(np.size, sent)) < X.size


def test_a_card_is_sent_the_rows_of_a_cox_model_once(monkeypatch):
    X, event = logistic_data(n=300)
    data, model = (
        (X[:, 1:], np.ceil(3 * np.exp(X[:, 1] / 3 + np.arange(300) % 3)), event),
        models.cox(),
    )
    expected = jaxroot.solve(model, data).theta
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    put, sent = jax.device_put, []
    monkeypatch.setattr(jax, "device_put", lambda x: (sent.extend(jax.tree.leaves(x)), put(x))[1])
    np.testing.assert_allclose(jaxroot.solve(model, data).theta, expected, atol=1e-7)
    assert sum(isinstance(x, np.ndarray) and x.size >= 900 for x in sent) == 1


def test_small_updates_run_on_the_host_and_say_so(monkeypatch):
    X, y = logistic_data(n=1200)
    expected = jaxroot.solve(logistic_H, (X, y), np.zeros(4), jaxroot.SGD())
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fit = jaxroot.solve(logistic_H, (jnp.asarray(X), y), np.zeros(4), jaxroot.SGD())
    assert fit.ok and "host's CPU" in fit.message and "CPU" not in expected.message
    np.testing.assert_allclose(fit.theta, expected.theta)


def test_a_tpu_gets_no_bit_cast_of_64_bits():
    def of_rows(X, labels):
        return digest(Batch([X, labels], jnp.ones(len(X)), None, None))

    traced = jax.jit(of_rows).trace(np.ones((8, 3)), np.arange(8))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    casts = re.findall(r"bitcast_convert.*", text)
    assert casts and not any("64>" in cast for cast in casts)
