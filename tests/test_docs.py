"""Every example in the manual and the docstrings runs, and every public name has one."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pages
import pytest

import jaxroot

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
PAGES.remove(ROOT / "docs" / "migrating.md")  # test_recipes.py runs it, and checks its answers
DOCSTRINGS = [
    test
    for found in pkgutil.walk_packages(jaxroot.__path__, "jaxroot.")
    for test in doctest.DocTestFinder().find(importlib.import_module(found.name))
    if test.examples
]
LISTING = (ROOT / "tests" / "public_api.txt").read_text(encoding="utf-8")
PUBLIC = re.findall(r"^[\w.]+", LISTING, re.M)


@pytest.fixture(autouse=True)
def leave_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    with np.printoptions():
        yield
    plt.close("all")


def preamble():
    return pages.run(REFERENCE / "README.md")


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page):
    if page.name == "flax.md":  # flax imports private parts of JAX, so lags behind its releases
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    pages.run(page, **(preamble() if page.parent == REFERENCE else {}))


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(docstring):
    docstring.globs = preamble()
    assert pages.passes(docstring)


@pytest.mark.parametrize("example", ["python\nprint(1)\n```\n\n```text\n2", "pycon\n>>> 1\n2"])
def test_a_page_that_shows_the_wrong_output_fails(example, tmp_path):
    (tmp_path / "page.md").write_text(f"```{example}\n```\n")
    with pytest.raises(AssertionError):
        pages.run(tmp_path / "page.md")


def examples_by_entry():
    """For each entry of the reference, the examples in its docstrings and on the page below it."""
    text = "".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    entries = {}
    for name, below in re.findall(r"^::: (\S+)(.*?)(?=^::: |^# |\Z)", text, re.M | re.S):
        thing = pkgutil.resolve_name(name)
        own = f"{thing.__module__}.{thing.__qualname__}."
        entries[name] = "".join(code for _, code, _ in pages.EXAMPLE.findall(below))
        entries[name] += "".join(t.docstring for t in DOCSTRINGS if f"{t.name}.".startswith(own))
    return entries


def test_every_public_name_is_in_the_reference_with_an_example():
    entries = examples_by_entry()
    everything = "".join(entries.values())

    def is_shown(name):
        owner, _, member = name.rpartition(".")
        if owner == "jaxroot.Status":
            return member in entries[owner]
        return f".{member}" in everything if owner in entries else entries.get(name)

    assert [name for name in PUBLIC if not is_shown(name)] == []


def test_contributing_quotes_the_code():
    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    quotations = re.findall(r'^```python title="(.*?)"\n(.*?)^```', page, re.M | re.S)
    assert len(quotations) >= 3
    for path, code in quotations:
        source = (ROOT / path).read_text(encoding="utf-8")
        missing = [line for line in code.splitlines() if line not in source.splitlines()]
        assert missing == [], path
