import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxroot
from benchmarks.accuracy import nist
from jaxroot.models import nonlinear_least_squares

X = np.linspace(0.1, 5, 40)
Y = 3 * np.exp(-0.7 * X) + 0.3 * np.random.default_rng(0).normal(size=40)
DECAY = nonlinear_least_squares(lambda x, theta: theta["size"] * jnp.exp(-theta["rate"] * x))
START = {"size": 0.0, "rate": 0.0}


def scipys(x, y):
    return optimize.curve_fit(lambda x, r, s: s * np.exp(-r * x), x, y, xtol=1e-14, ftol=1e-14)[0]


@pytest.mark.long_except("BoxBOD", "Hahn1")
@pytest.mark.parametrize("name", ["BoxBOD", "Hahn1", "Lanczos1", "MGH10", "MGH17"])
def test_nist_from_both_starts(shared, name):
    data, starts, certified, _ = nist.read(shared / "nist" / "nonlinear" / f"{name}.dat")
    for start in starts:
        fit = jaxroot.solve(nonlinear_least_squares(nist.CURVES[name]), data, start)
        assert nist.digits(fit.theta, certified) >= 7.6


def test_nist_standard_deviations(shared):
    data, _, certified, deviations = nist.read(shared / "nist" / "nonlinear" / "BoxBOD.dat")
    model = nonlinear_least_squares(nist.CURVES["BoxBOD"])
    result = jaxroot.sandwich(model, data, certified, correction="model")
    np.testing.assert_allclose(result.stderr, deviations, rtol=1e-6)


def test_a_pytree_from_a_start_where_the_rate_has_no_effect():
    fit = jaxroot.solve(DECAY, (X, Y[:, None]), START)
    rate, size = scipys(X, Y)
    np.testing.assert_allclose(DECAY.predict(fit, X), size * np.exp(-rate * X), rtol=1e-6)


@pytest.mark.long
def test_float32_under_vmap(float32):
    x, ys = X.astype(np.float32), np.stack([Y, 1e4 * Y, np.nan * Y]).astype(np.float32)
    fits = jax.vmap(lambda y: jaxroot.solve(DECAY, (x, y), START))(ys)
    assert list(fits.ok) == [True, True, False]
    np.testing.assert_allclose(fits.theta["rate"][:2], scipys(X, Y)[0], rtol=1e-4)


def test_parameters_that_cannot_be_told_apart_are_no_root():
    model = nonlinear_least_squares(lambda x, theta: theta[0] * jnp.exp(theta[1] - x))
    with pytest.raises(jaxroot.SolveError, match=r"theta\[0\], theta\[1\]"):
        jaxroot.solve(model, (X, Y), np.ones(2))


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="theta0"):
        jaxroot.solve(DECAY, (X, Y))
    with pytest.raises(ValueError, match="one row of y"):
        jaxroot.solve(DECAY, (np.ones((40, 2)), Y), START)


def test_estimate_takes_a_pytree_for_x_and_several_outcomes():
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    by_name = nonlinear_least_squares(lambda x, slope: x["a"] * slope)
    twice = nonlinear_least_squares(lambda x, slope: x * slope * np.ones(2))
    for model, data in (by_name, ({"a": x}, y)), (twice, (x, np.c_[y - x, y + x])):
        fit = jaxroot.estimate(model, data, 1.0)
        np.testing.assert_allclose(fit.theta, x @ y / (x @ x))
        with pytest.raises(ValueError, match="cannot predict"):
            fit.predict()
