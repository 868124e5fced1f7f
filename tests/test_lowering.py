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

    method = jaxroot.SGD(0.05, batch_size=4)
    path = jaxroot.iterate(logistic_H, data, np.zeros(4), method, 400, every=400)
    monkeypatch.undo()
    on_cpu = jaxroot.iterate(logistic_H, (X, y), np.zeros(4), method, 400, every=400)
    np.testing.assert_allclose(path.theta, on_cpu.theta, rtol=1e-10)
