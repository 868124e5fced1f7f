"""Rows shared over devices: the sums are those of one device, checked against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxroot
from jaxroot import Stream, Weighted
from jaxroot.data import slab
from jaxroot.data.sharded import Sharded
from jaxroot.data.sparse import dense
from jaxroot.equations.setup import set_up

LINE = Mesh(jax.devices(), ("rows",))
GRID = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
THREE = Mesh(jax.devices()[:0:-1], ("rows",))

rng = np.random.default_rng(0)
X = rng.normal(size=(101, 3)) * (rng.random((101, 3)) < 0.7)
y = rng.random(101) + 0.5
count, sampling = rng.integers(1, 4, size=(2, 101))
theta, vector = rng.normal(size=(2, 3)) / 3


def loss(row, theta):
    # The logarithm would turn padding with zeros into NaN.
    x, y = row
    return jnp.exp(x @ theta) - jnp.log(y) * (x @ theta)


def H(row, theta):
    """A gradient is the trap: under `shard_map` it may be summed over devices too soon."""
    return -jnp.roll(jax.grad(loss, argnums=1)(row, theta), 1)


def in_batches(data):
    parts = [slice(0, 30), slice(30, None)]
    return Stream(lambda: (jax.tree.map(lambda leaf, s=s: leaf[s], data) for s in parts))


def on_grid(data):
    return jax.device_put(data, NamedSharding(GRID, PartitionSpec("b")))


CASES = {
    "dense": (101, np.asarray, lambda data: data, LINE),
    "fewer rows than devices": (2, np.asarray, lambda data: data, GRID),
    "sparse": (101, scipy.sparse.csr_array, lambda data: data, THREE),
    "already sharded": (10, np.asarray, on_grid, None),
    "streamed": (101, scipy.sparse.csr_array, in_batches, GRID),
}


@pytest.mark.parametrize("case", CASES)
def test_means_products_and_pieces(case, monkeypatch):
    monkeypatch.setattr(slab, "CPU_SLAB", 2**7)
    n, form, wrap, mesh = CASES[case]
    x, c, s = X[:n], count[:n], sampling[:n]
    data = wrap(Weighted((form(x), y[:n]), frequency=c, sampling=s))
    problem = set_up(H, data, theta, mesh).problem
    assert isinstance(problem.source, Sharded) or case == "streamed"

    mu, share = np.exp(x @ theta), c * s / (c @ s)
    rows = np.roll((np.log(y[:n]) - mu)[:, None] * x, 1, axis=1)
    jacobian = -np.roll((x.T * mu * share) @ x, 1, axis=0)
    means = problem.measure(theta, "value", "jacobian", "meat")
    assert means.n == c.sum()
    np.testing.assert_allclose(means.value, share @ rows, atol=1e-14)
    np.testing.assert_allclose(means.jacobian, jacobian, atol=1e-14)
    meat = (rows.T * share * s) @ rows * c.sum() / (c @ s)
    np.testing.assert_allclose(means.meat, meat, atol=1e-14)
    if case == "dense":
        np.testing.assert_allclose(problem.product(theta, vector), jacobian @ vector)
        np.testing.assert_allclose(problem.product(theta, vector, True), vector @ jacobian)

    blocks = problem.source.each_row(jax.tree_util.Partial(first_leaf), 3)
    np.testing.assert_array_equal(np.concatenate([rows for _, rows in blocks]), x)


def first_leaf(batch):
    return dense(batch.leaves[0])


def test_each_device_holds_only_its_share():
    placed, _ = set_up(
        H, (np.tile(X, (50, 1)), np.tile(y, 50)), theta, GRID
    ).problem.source.shares.leaves
    assert [shard.data.shape for shard in placed.addressable_shards] == [(1280, 3)] * 4


def test_thinning_reaches_every_share():
    source = set_up(mean, np.arange(1001.0), 0.0, LINE).problem.source.thinned(10)
    ((_, chosen),) = source.each_row(jax.tree_util.Partial(first_leaf), 1)
    np.testing.assert_array_equal(chosen // 10, np.arange(100))


def mean(x, theta):
    return x - theta


def test_root_is_differentiable_in_sharded_data_under_jit():
    def root(data):
        return jaxroot.solve(mean, data, 0.0, mesh=GRID).theta ** 2

    np.testing.assert_allclose(jax.jit(jax.grad(root))(on_grid(y[:10])), y[:10].mean() / 5)


def test_inside_set_mesh():
    with jax.set_mesh(GRID):
        fit = jaxroot.solve(mean, y, 0.0, mesh=GRID)
        stderr = jaxroot.sandwich(mean, y, fit, mesh=GRID).stderr
    np.testing.assert_allclose([fit.theta, stderr], [y.mean(), y.std() / np.sqrt(101)])


def test_faults_are_named():
    with pytest.raises(ValueError, match="nan in row 77"):
        jaxroot.solve(mean, np.where(np.arange(101) == 77, np.nan, y), 0.0, mesh=LINE)
    with pytest.raises(TypeError, match=r"must be a jax\.sharding\.Mesh"):
        jaxroot.solve(mean, y, 0.0, mesh=jax.devices())


@pytest.mark.long_except("rows")
@pytest.mark.parametrize("spread", ["studies", "rows", "shard_map"])
def test_a_batch_of_solves_on_explicit_axes_and_its_gradient(spread):
    mesh, values = jax.make_mesh((4,), ("a",)), rng.normal(size=(8, 12))
    spec = PartitionSpec(None, "a") if spread == "rows" else PartitionSpec("a")

    def total(l2, values):
        def shrunk(l2, x):
            def H(x, theta):
                return x - theta - l2 * theta

            fit = jaxroot.solve(H, x, 0.0)
            return fit.theta, jaxroot.sandwich(H, x, fit).stderr

        each = jax.vmap(shrunk, (None, 0))
        if spread == "shard_map":
            each = jax.shard_map(each, in_specs=(PartitionSpec(), spec), out_specs=spec)
        return (found := each(l2, values))[0].sum(), found

    with jax.set_mesh(mesh):
        slope, found = jax.jit(jax.grad(total, has_aux=True))(0.5, jax.device_put(values, spec))
    np.testing.assert_allclose(found[0], values.mean(axis=1) / 1.5)
    np.testing.assert_allclose(found[1], values.std(axis=1) / 12**0.5 / 1.5)
    np.testing.assert_allclose(slope, -values.mean(axis=1).sum() / 1.5**2)
