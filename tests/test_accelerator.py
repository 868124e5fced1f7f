"""The main paths in float32 on whatever device JAX finds, against NumPy in float64.

The last two are of what `make accelerator` measures with.
"""

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from problems import logistic_data, logistic_H, numpy_logistic

import jaxroot
from benchmarks.accelerator import answers, bandwidth
from benchmarks.workers import Session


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


@pytest.mark.parametrize(("factor", "is_fault"), [(1 + 1e-5, False), (1.01, True), (np.nan, True)])
def test_a_card_that_differs_from_the_cpu_is_at_fault(factor, is_fault):
    class Pretend:
        """Answers `factor` times the CPU's errors, but only from arrays on the device."""

        def __call__(self, _, case, on_device, cap):
            return 0.0, [np.ones(2), np.full(2, 1e-3 * (factor if on_device else 1))]

        def submit(self, *args, cap):
            return lambda: self(*args, cap)

    session = Session(kept={None: Pretend(), "cpu": Pretend()})
    figures = answers.against_the_cpu(answers.ANSWERS.cases()[0], session)
    assert ("Fault" in figures) == is_fault


def test_a_gradient_pass_does_not_outrun_the_bandwidth_at_a_quick_size(float32):
    X, y = jax.device_put(logistic_data(n=1000, d=24))
    assert 0 < X.nbytes / bandwidth.pass_seconds(X, y) < bandwidth.bandwidth(X.nbytes)
