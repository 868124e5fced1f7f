"""What the main paths compile to under `jit`: kernels, loops and temporary memory. Nothing is run.

The counts are for the device that JAX finds. With its CUDA plugin installed, no card is needed for
an H100's: python -m benchmarks.kernel_counts
"""

import unittest.mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxroot
from benchmarks.by_hand import logistic_H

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
    "solve": lambda data, start: jaxroot.solve(logistic_H, data, start),
    "20 gradient passes": lambda data, start: jaxroot.iterate(
        logistic_H, data, start, jaxroot.FixedPoint(1e-3), 20, every=20
    ),
    "SGD in blocks of 1,024": lambda data, start: jaxroot.iterate(
        logistic_H, data, start, jaxroot.SGD(1e-3, batch_size=1024, order="cycle"), 9999, every=9999
    ),
}


def count(path: str, n: int, d: int, device: jax.Device) -> dict:
    place = jax.sharding.SingleDeviceSharding(device)
    X, y, start = (
        jax.ShapeDtypeStruct(s, np.float32, sharding=place) for s in [(n, d), (n,), (d,)]
    )
    program = jax.jit(lambda *args: PATHS[path](*args).theta).lower((X, y), start).compile()
    text = program.as_text()
    return {
        "work": f"{path}, {n:,}×{d:,}",
        "kernels": text.count(" fusion(") + text.count(" custom-call("),
        "loops": text.count(" while("),
        "temporary MB": round(program.memory_analysis().temp_size_in_bytes / 1e6),
        "X MB": round(4 * n * d / 1e6),
    }


def run(quick: bool, device: jax.Device | None = None) -> list[dict]:
    jax.config.update("jax_enable_x64", False)
    jobs = [(path, 11_000_000, 28) for path in PATHS] + [("20 gradient passes", 400_000, 2000)]
    jobs = [("20 gradient passes", 1000, 5)] if quick else jobs
    return [count(*job, device or jax.devices()[0]) for job in jobs]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    card = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" gpu_device_info {{ {card} }} dnn_version_info {{ major: 9 }}'
    described = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    with unittest.mock.patch("jax.default_backend", lambda: "gpu"):
        print(*run(False, described.devices[0]), sep="\n")
