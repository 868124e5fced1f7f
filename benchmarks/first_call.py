"""What someone in a notebook waits for: the import, and a first small fit with its compilation."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import json, time
import jax, numpy as np, optax
jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")
jax.config.update("jax_enable_compilation_cache", False)
began = time.perf_counter()
import jaxroot
imported = time.perf_counter()
from benchmarks.by_hand import logistic_H, with_errors
from benchmarks.racing import regression
data = regression("logistic", 1000, 10)
times = [time.perf_counter()]
for _ in range(2):
    jax.block_until_ready(with_errors(logistic_H, data, np.zeros(10)).stderr)
    times.append(time.perf_counter())
print(json.dumps([imported - began, *np.diff(times)]))
"""


def run(quick: bool) -> list[dict]:
    checkout = Path(__file__).parents[1]
    runs = [
        json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=checkout))
        for _ in range(1 if quick else 3)
    ]
    labels = "import s", "first solve and sandwich s", "second s"
    return [dict(zip(labels, map(min, zip(*runs, strict=True)), strict=True))]
