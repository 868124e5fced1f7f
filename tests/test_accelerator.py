"""The main paths in float32 on whatever device JAX finds, against NumPy in float64.

These need only JAX and pytest, so they also run on a bare accelerator machine.
"""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from problems import logistic_data, logistic_H, numpy_logistic

import jaxroot


@pytest.fixture(scope="module")
def case():
    X, y = (part.astype(np.float32) for part in logistic_data(n=50_000, d=24))
    wide = X.astype(float)
    theta = numpy_logistic(wide, y)
    p = scipy.special.expit(wide @ theta)
    influence = (wide.T * (y - p)).T @ np.linalg.inv((wide.T * (p * (1 - p))) @ wide)
    return X, y, theta, np.linalg.norm(influence, axis=0)


HOLDERS = {
    "dense": lambda X, y: (X, y),
    "sparse": lambda X, y: (scipy.sparse.csr_array(X), y),
    "stream": lambda X, y: jaxroot.Stream.from_arrays((X, y)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_root_and_standard_errors(case, holder, float32):
    X, y, theta, stderr = case
    data = HOLDERS[holder](X, y)
    fit = jaxroot.solve(logistic_H, data, np.zeros(24, np.float32))
    assert np.max(np.abs(fit.theta - theta) / stderr) < 0.01
    np.testing.assert_allclose(jaxroot.sandwich(logistic_H, data, fit).stderr, stderr, rtol=1e-4)


def test_self_tuned_sgd(case, float32):
    X, y, theta, stderr = case
    fit = jaxroot.solve(logistic_H, (X, y), np.zeros(24, np.float32), jaxroot.SGD())
    assert np.max(np.abs(fit.theta - theta) / stderr) < 1
