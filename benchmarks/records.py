"""The one form of result, and its Markdown.

A table's file is a list of runs. A run has a date, a machine, versions, a method and rows. A row
has a case, a size and figures.
"""

import datetime
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import jax

import jaxroot
from benchmarks import RESULTS
from benchmarks.tables import Table, shown

PACKAGES = ["jax", "numpy", "scipy", "optax", "scikit-learn", "statsmodels", "glum", "delicatessen"]
PACKAGES += ["optimistix", "lifelines", "pyfixest", "skglm", "torch", "cuml-cu12", "cuml-cu13"]
# Columns that are saved, but left out of the docs.
DETAILS = "Other peers", "Passes", "Reads", "Kernels", "Loops", "Temporary MB", "Largest error"


def machine() -> dict:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    packages = reversed([*importlib.metadata.distributions()])  # the first on the path counts
    installed = {package.name: package.version for package in packages}
    versions = {"Python": platform.python_version(), "jaxroot": jaxroot.__version__}
    return {
        "date": str(datetime.date.today()),
        "machine": {
            "cpu": f"{os.cpu_count()} cores of {models[0] if models else platform.machine()}",
            "accelerator": None if jax.default_backend() == "cpu" else jax.devices()[0].device_kind,
        },
        "versions": versions | {name: installed[name] for name in PACKAGES if name in installed},
    }


def load(table: Table) -> list[dict]:
    path = RESULTS / f"{table.name}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else []


def save(table: Table, run: dict) -> None:
    """Earlier runs keep the rows that this one has not measured again, if they are still cases."""
    others = {(case.name, case.size) for case in table.cases()} - set(map(_key, run["rows"]))
    earlier = [
        old | {"rows": rows}
        for old in load(table)
        if (rows := [row for row in old["rows"] if _key(row) in others])
    ]
    text = json.dumps([*earlier, run], indent=1, ensure_ascii=False, default=float)
    (RESULTS / f"{table.name}.json").write_text(text + "\n", "utf-8")


def _key(row: dict) -> tuple:
    return row["case"], tuple(row["size"])


def rows_of(table: Table, runs: list[dict]) -> list[dict]:
    """In the order of the table's cases."""
    places = {(case.name, case.size): place for place, case in enumerate(table.cases())}
    rows = [row for run in runs for row in run["rows"]]
    return sorted(rows, key=lambda row: places.get(_key(row), len(places)))


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value or "").replace("|", r"\|")


def cells(figures: dict) -> dict[str, str]:
    """Lists and dicts are for pictures, and are not shown."""
    return {name: cell(x) for name, x in figures.items() if not isinstance(x, list | dict)}


def markdown(table: Table, runs: list[dict], picture: str | None = None) -> str:
    """The method, the figures or else a `picture` of them, and where they were measured."""
    rows = [
        {"Case": cell(row["case"]), table.size: shown(row["size"])} | cells(row["figures"])
        for row in rows_of(table, runs)
    ]
    fullest_first = sorted(rows, key=len, reverse=True)
    columns = dict.fromkeys(name for row in fullest_first for name in row if name not in DETAILS)
    columns = [name for name in columns if any(row.get(name) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    methods = dict.fromkeys(run["method"] for run in runs)
    places = ", and on ".join(dict.fromkeys(map(described, runs)))
    source = f"Benchmark: `{table.name}` on {places}."
    return "\n\n".join([*methods, picture or grid, source])


def described(run: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{' and '.join(filter(None, run['machine'].values()))} ({versions})"
