"""What the main paths compile to for an H100. That needs JAX's CUDA plugin, but no card."""

import importlib.util
import unittest.mock
from functools import partial

import jax
import numpy as np
from jax.experimental import topologies

import jaxroot
from benchmarks.memory.traffic import bytes_moved
from benchmarks.problems import logistic_H
from benchmarks.tables import Table
from benchmarks.workers import Absent

H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 }",
}
PATHS = {
    "sandwich": lambda data, start: jaxroot.sandwich(logistic_H, data, start).cov,
    "20 gradient passes": lambda data, start: (
        jaxroot.iterate(logistic_H, data, start, jaxroot.FixedPoint(1e-3), 20, every=20).theta
    ),
    "SGD in blocks of 1,024": lambda data, start: (
        jaxroot.iterate(
            logistic_H,
            data,
            start,
            jaxroot.SGD(1e-3, batch_size=1024, order="cycle"),
            9999,
            every=9999,
        ).theta
    ),
}


def count(path: str, device: jax.Device, n: int, d: int) -> dict:
    place = jax.sharding.SingleDeviceSharding(device)
    X, y, start = (
        jax.ShapeDtypeStruct(s, np.float32, sharding=place) for s in [(n, d), (n,), (d,)]
    )
    program = jax.jit(PATHS[path]).lower((X, y), start).compile()
    text = program.as_text()
    return {
        "X MB": round(4 * n * d / 1e6),
        "Moved / X": round(bytes_moved(text) / (4 * n * d), 2),
        "Kernels": text.count(" fusion(") + text.count(" custom-call("),
        "Loops": text.count(" while("),
        "Temporary MB": round(program.memory_analysis().temp_size_in_bytes / 1e6),
    }


def on_an_h100(path: str, has_kernel: bool, n: int, d: int) -> dict:
    if (n, d) == COUNTS.quick:  # a check of this code, which any device serves
        return count(path, jax.devices()[0], n, d)
    if not importlib.util.find_spec("jax_plugins"):
        raise Absent("JAX's CUDA plugin is not installed")
    card = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" gpu_device_info {{ {card} }} dnn_version_info {{ major: 9 }}'
    described = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    device = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
    jax.clear_caches()  # or the trace of the case before would be used again
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)),
        unittest.mock.patch("jax.default_backend", lambda: "gpu"),
        unittest.mock.patch("jaxroot.equations.accelerated.passes_trial", lambda *_: has_kernel),
    ):
        return count(path, described.devices[0], n, d)


COUNTS = Table(
    __name__,
    "kernel_counts",
    """Each path is compiled for an H100 under `jit`, in float32, and is not run. These are counts,
    not times. A kernel inside a loop counts once. "Moved" adds up each launch's operands and
    results, with a loop of unknown length run once and rare branches left out. The Pallas rows
    assume that the kernel has passed its trial.""",
    lambda case, session: session.worker("cpu")(case.build),
    quick_cases=1,
    x64=False,
)
HIGGS, EPSILON = (11_000_000, 28), (400_000, 2000)
for path, sizes in {"20 gradient passes": (HIGGS, EPSILON), "sandwich": (HIGGS,)}.items():
    COUNTS.add(f"{path}, XLA", partial(on_an_h100, path, False), *sizes)
    COUNTS.add(f"{path}, Pallas", partial(on_an_h100, path, True), *sizes)
COUNTS.add("SGD in blocks of 1,024", partial(on_an_h100, "SGD in blocks of 1,024", False), HIGGS)
