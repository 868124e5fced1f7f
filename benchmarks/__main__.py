"""Run benchmarks on whatever device JAX finds: python -m benchmarks [--quick] [name ...]"""

import argparse
import datetime
import importlib
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import jax

from benchmarks import RESULTS

SUITE = [
    "dense",
    "by_hand",
    "sparse",
    "first_call",
    "front_door",
    "groups",
    "absorbed",
    "lasso_path",
    "scaling",
    "many_solves",
    "sgd_epoch",
    "sgd_wide",
    "networks",
    "tuning",
    "traced",
    "crossover",
    "batch_sizes",
    "coverage",
    "default_coverage",
    "quantile_errors",
    "few_clusters",
    "groups_coverage",
    "effects_coverage",
    "likelihoods",
    "recipes",
    "sklearn_checks",
    "nist",
    "libsvm_reader",
    "stream_memory",
    "kernel_counts",
    "accelerator",
]
PACKAGES = "jax numpy scipy scikit-learn glum statsmodels delicatessen optimistix torch".split()  # noqa: SIM905


def machine() -> dict:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    return {
        "date": str(datetime.date.today()),
        "device": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "cpu": f"{os.cpu_count()} × {models[0] if models else platform.processor()}",
        "python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def show(rows: list[dict]) -> None:
    for row in rows:
        cells = (f"{k}: {v:.3g}" if isinstance(v, float) else f"{k}: {v}" for k, v in row.items())
        print("  " + " | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(SUITE))
    parser.add_argument("--quick", action="store_true", help="small sizes: a check, not a figure")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SUITE):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    RESULTS.mkdir(exist_ok=True)
    about = machine()
    show([about])
    for name in arguments.names or SUITE:
        print(name, flush=True)
        jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")
        try:
            rows = importlib.import_module(f"benchmarks.{name}").run(arguments.quick)
        except ImportError as error:
            if "jaxroot" in (error.name or ""):
                raise
            print(f"  passed over: {error}")
            continue
        show(rows)
        record = {"machine": about, "quick": arguments.quick, "rows": rows}
        (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1, default=float))
        jax.clear_caches()


if __name__ == "__main__":
    main()
