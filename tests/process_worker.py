"""One of the two processes of test_processes.py: `process_worker.py NUMBER PORT`."""

import functools
import json
import sys
import warnings

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxroot

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 3)) * (rng.random((300, 3)) < 0.7)
y = X @ [1.0, -2.0, 0.5] + rng.normal(size=300)
CLUSTERS = np.arange(300) % 60


def H(row, theta):
    x, y = row
    return (y - x @ theta) * x


def join(number, port):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    # The collectives would listen on the host's name, and JAX has no setting to change that.
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    return Mesh(jax.devices(), ("rows",))


def main(number, port):
    mesh = join(number, port)
    mine = slice(0, 41) if number == 0 else slice(41, 300)
    jaxroot.data.slab.CPU_SLAB = 2**9

    def fit(data):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                found = jaxroot.solve(H, data, np.zeros(3), mesh=mesh)
                cov = jaxroot.sandwich(H, data, found, mesh=mesh).cov
        except Exception as error:
            return str(error)
        return [np.asarray(found.theta).tolist(), np.asarray(cov).tolist()]

    def failing():
        yield X[mine], y[mine]
        if number == 1:
            raise OSError("the disk has gone")

    def spanning(array):
        sharding = NamedSharding(mesh, PartitionSpec("rows"))
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    holed = np.where(np.arange(300) == 250, np.nan, y)
    cases = {
        "dense": (X[mine], y[mine]),
        "sparse stream": jaxroot.Stream.from_arrays((scipy.sparse.csr_array(X[mine]), y[mine])),
        "one part empty": (X[: 300 * number], y[: 300 * number]),
        "global arrays": (spanning(X), spanning(y)),
        "missing value": (X[mine], holed[mine]),
        "failing reader": jaxroot.Stream(failing),
        "other widths": (X[mine, number:], y[mine]),
        "same rows": (X[:41], y[:41]),
    }
    results = {name: fit(data) for name, data in cases.items()}
    # Clusters span the processes, so here the rows themselves have to travel.
    data, theta = cases["dense"], np.array(results["dense"][0])
    clustered = jaxroot.sandwich(H, data, theta, clusters=CLUSTERS[mine], mesh=mesh)
    print(json.dumps(results | {"clustered": np.asarray(clustered.cov).tolist()}))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
