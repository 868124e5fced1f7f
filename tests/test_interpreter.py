"""NumPy's rules give what XLA does, at the edges too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose

import jaxroot
from jaxroot import models
from jaxroot.core.tracing.interpreter import in_numpy, interpreted
from jaxroot.data import cpu

EDGES = np.array([-np.inf, -1000, -7, -1, -0.3, 0, 1e-9, 0.5, 1, 2, 9, 1000, np.inf, np.nan])
SMOOTH = "tan sinh cosh ceil atan atanh "
SMOOTH += (
    "abs sqrt rsqrt square exp expm1 log log1p sign sin cos tanh floor asinh erf erfc logistic"
)
PLACES = np.array([2, 9, -1, 0, 2])
PAIRED = "add sub mul div rem pow max min eq ne lt le gt ge"


def log_gamma(x):
    return special.gammaln(0.1 + x**2)


def agree(function, *args, rtol=1e-13, atol=0):
    found, expected = in_numpy(function, *args)(*args), jax.jit(function)(*args)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours, theirs, rtol=rtol, atol=atol)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_elementwise_steps(dtype, rtol):
    def steps(x, y):
        found = {name: getattr(lax, name)(x) for name in SMOOTH.split()}
        found |= {name: getattr(lax, name)(x, y) for name in PAIRED.split()}
        found |= {f"power {k}": x**k for k in (-3, -1, 0, 2, 5)}
        flags = (x > 0) & ~jnp.isfinite(y) | (y == 1)
        return found, flags, lax.clamp(y - 1, x, y + 1), jnp.where(flags, x, y)

    x, y = np.meshgrid(EDGES.astype(dtype), EDGES.astype(dtype))
    agree(steps, x, y, rtol=rtol, atol=np.finfo(dtype).tiny)  # XLA takes subnormals for zero


@pytest.mark.parametrize(
    "function", [special.log_ndtr, jax.nn.softplus, jax.nn.relu, lax.erfc, log_gamma]
)
def test_special_functions_and_their_slopes(function):
    def with_slopes(x):
        return function(x), jax.grad(function)(x), jax.grad(jax.grad(function))(x)

    agree(jax.vmap(with_slopes), np.linspace(-25, 25, 41), rtol=1e-10)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.pad(x, 2.0, [(1, -1, 1), (-2, 3, 0)]),
        lambda x: lax.slice(lax.reshape(x, (2, 6), (1, 0)), (0, 1), (2, 5), (1, 2)).T,
        lambda x: jnp.einsum("ij,ik->ikj", x, x[:, :2]).sum(1) / x**2,
        lambda x: jnp.split(jnp.where(x > 0, x, -jnp.eye(3, 4)), [1], axis=1),
        lambda x: jnp.concatenate([x @ x.T, jnp.exp(x[:, :1])], axis=1),
        lambda x: (x[-1], lax.dynamic_slice(x, (2, -9), (2, 3))),
        lambda x: (lax.dynamic_update_slice(x, -x[:2, :2], (1, 7)), x),
        lambda x: lax.div(jnp.where(x > 0, 7, -7), 2),
        lambda x: (x.max(0), x.min(), (x > 1).any(1), (x > -1).all(0), (x > 0).sum(1)),
        lambda x: (jnp.stack([x, -x], 1), jnp.unstack(x, axis=1), (x > 0) @ (x > 0).T),
        lambda x: lax.select_n((x > 0).astype(np.int32) + (x > 1), x, -x, 2 * x),
        lambda x: (x.cumsum(1), lax.cumlogsumexp(x, 0, True), x.prod(0), x[::-1], x.argmax(1)),
        lambda x: (jnp.take(x, PLACES, axis=1), x[PLACES % 3, PLACES], x.at[PLACES, 1:3].get()),
        lambda x: jax.vmap(lambda row, i: (row[i], row.at[i].set(7)))(x, PLACES[:3]),
        lambda x: jax.vmap(lambda row, i: lax.dynamic_slice(row, (i,), (2,)))(x, PLACES[:3]),
        lambda x: (x.at[:, PLACES].add(2), x.at[PLACES].add(x[0], mode="clip")),
        lambda x: lax.scan(lambda a, b: (a * x[0] + b, a), x[1], x, reverse=True),
        lambda x: [lax.cond(side * x[0, 0] > 0, jnp.sin, jnp.cos, x) for side in (1, -1)],
        lambda x: lax.platform_dependent(x, tpu=jnp.sin, cpu=jnp.cos, default=jnp.exp),
        lambda x: jnp.hstack([jnp.broadcast_to(x[0, :0], (3, 0)), x]),
        jax.grad(lambda x: jnp.tanh(x).sum()),
        lambda x: (jnp.append(x, EDGES) * 1e7).astype(np.int32),
    ],
)
def test_steps_that_move_or_sum(function):
    agree(function, np.random.default_rng(0).normal(size=(3, 4)))
    rows = np.random.default_rng(1).normal(size=(5, 3, 4))
    found = cpu.by_rows(_shifted, np.ones((3, 4)), rows, then=function)
    expected = [in_numpy(function, row)(row + 1) for row in rows]
    jax.tree.map(lambda ours, *each: assert_allclose(ours, each, rtol=1e-12), found, *expected)


def _shifted(shift, row, *, then):
    return then(row + shift)


@pytest.mark.parametrize(
    "function", [jnp.sort, lambda x: lax.while_loop(lambda x: x[9] < 9, jnp.exp, x)]
)
def test_other_steps_are_compiled(function):
    assert in_numpy(function, EDGES) is None
    assert_allclose(interpreted(function)(EDGES), function(jnp.asarray(EDGES)))


def test_a_constant_result_is_the_callers_to_change():
    program = in_numpy(lambda x: jnp.arange(3.0) * 2, EDGES)
    program(EDGES)[:] = 0
    assert_allclose(program(EDGES), [0, 2, 4])


@pytest.mark.parametrize("rows", [1, 4096, 20_001])
@pytest.mark.parametrize("among", [1, 10**6])
def test_windows_cover_the_rows_once(rows, among):
    x = np.random.default_rng(rows).normal(size=(rows, 2))
    found = cpu.by_rows(_scaled_sum, np.float64(3), (x, np.arange(rows)), among=among)
    assert_allclose(found, 3 * x.sum(axis=1) + np.arange(rows), atol=1e-12)


def _scaled_sum(scale, row):
    return scale * row[0].sum() + row[1]


def test_a_quantile_is_the_same_when_compiled(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 2))
    data = jaxroot.Weighted((X, X.sum(1) + rng.normal(size=len(X))), sampling=rng.random(len(X)))
    ours = jaxroot.estimate(models.quantile(0.3), data)
    monkeypatch.setattr(cpu, "FEW_ROWS", 0)
    theirs = jaxroot.estimate(models.quantile(0.3), data)
    assert_allclose(ours.theta, theirs.theta, atol=1e-8)
    assert_allclose(ours.cov, theirs.cov, rtol=1e-6)


def test_the_log_gamma_function_at_its_poles_and_zeros():
    agree(lax.lgamma, EDGES, atol=1e-14)  # at the zeros, only an absolute error means anything
