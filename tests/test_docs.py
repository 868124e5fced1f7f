"""Every example in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxroot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(jaxroot.__path__, "jaxroot.")
]
NAMESPACE = {"jax": jax, "jnp": jnp, "np": np, "jaxroot": jaxroot}
DOCSTRINGS = [
    test
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, globs=NAMESPACE)
    if test.examples
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(compile(block, page.name, "exec"), namespace)
    links = re.findall(r"\]\((?!http|#)([^)#]+)", re.sub(r"`[^`]*`", "", text))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(docstring).failed == 0
