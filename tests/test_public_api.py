"""The public names and signatures, which later releases must keep.

After adding to them, run this file to list them again.
"""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import jaxroot
from jaxroot.extras import require

LISTING = Path(__file__).with_name("public_api.txt")
# Classes that users receive. The others are built by users, and only that is public.
RESULTS = {
    "Solution",
    "Path",
    "Inference",
    "Estimate",
    "LassoPath",
    "Stability",
    "Status",
    "SolverCosts",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    own = getattr(cls, "__members__", None) or getattr(cls, "_fields", None) or vars(cls)
    return sorted(name for name in {*own, *fields} if not name.startswith("_"))


def describe(module):
    for name in sorted(module.__all__):
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(thing):
            yield from describe(thing)
            continue
        yield path + ("" if name in RESULTS else signature(thing))
        if name in RESULTS or name == "Stream":
            for member in members(thing):
                value = getattr(thing, member, None)
                yield f"{path}.{member}" + (signature(value) if inspect.isroutine(value) else "")


def interface():
    return [*describe(jaxroot), *describe(jaxroot.sklearn)]


def test_the_listing_is_the_interface():
    assert interface() == LISTING.read_text().splitlines()


def test_a_plain_solve_loads_no_extra_and_leaves_x64_alone():
    extras = "{'formulaic', 'matplotlib', 'pandas', 'pyarrow', 'tqdm', 'scipy.stats', 'sklearn'}"
    extras += ".union(['jax.experimental.pallas', 'scipy.sparse'])"
    before = "import sys, scipy.linalg; before = set(sys.modules)"  # older ones load scipy.sparse
    check = f"assert not {extras} & set(sys.modules) - before and not jax.config.jax_enable_x64"
    fit = "jaxroot.solve(lambda x, mean: x - mean, [1, 2, 6], 0.0)"
    command = [sys.executable, "-c", f"{before}; import jax, jaxroot; {fit}; {check}"]
    assert subprocess.run(command, cwd=LISTING.parents[1]).returncode == 0


def test_the_first_solve_of_a_process_holds_every_blas_to_one_thread():
    """SciPy has a BLAS of its own, which it loads on first use."""
    code = """
import jaxroot, numpy, threadpoolctl
def check(_):
    assert {x["num_threads"] for x in threadpoolctl.threadpool_info()} == {1}
jaxroot.solve(lambda x, t: x - t**3, numpy.arange(9, dtype="f"), 1.0, callback=check)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=LISTING.parents[1]).returncode == 0


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        require("pyarrow", "io")


if __name__ == "__main__":
    LISTING.write_text("\n".join(interface()) + "\n")
