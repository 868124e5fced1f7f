"""A run's whole state as named arrays, in memory or as one NumPy archive with no pickle in it.

docs/reference/file-format.md describes it. A file of any earlier version must go on being read.
"""

import ast
import contextlib
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import TypeAlias

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import Layout
from jaxroot.core.shuffle import is_key
from jaxroot.data.io import archive
from jaxroot.methods.base import Method

_FORMAT = archive.Format(
    name="jaxroot.checkpoint",
    version=1,
    key="header",
    source="`checkpoint=`",
    cure="Copy it again, or start afresh without `resume`.",
)

Saved: TypeAlias = Mapping[str, np.ndarray]

_STORED_AS = {"step_multiplier": "caution"}  # the keys of the format are fixed
_ALWAYS = "origin", "steps", "history", "epoch", "state.theta"
_OPTIONAL = "state.average.recent", "state.average.far", "state.average.near"


def saved(run: PyTree, layout: Layout, method: Method) -> dict[str, np.ndarray]:
    """The leaves of `run` by their paths, and a header that says what θ and the optimizer are."""
    tree = repr(layout.tree.unflatten(range(len(layout.shapes))))
    arrays = {name: _plain(leaf) for name, leaf in _by_path(run).items()}
    return arrays | _FORMAT.header(tree=tree, **_described(layout), **_optimizer(method))


def restored(like: PyTree, run: Saved) -> PyTree:
    """The tree `like`, filled from a saved run."""
    wanted = _by_path(like)
    run = {name: _plain(wanted[name]) for name in _OPTIONAL if name in wanted} | dict(run)
    kept = {name for name in run if name.startswith(("state.", "caution"))}
    differing = (kept - wanted.keys()) | {
        name
        for name, leaf in wanted.items()
        if name not in run or run[name].shape != _plain(leaf).shape
    }
    if differing:
        raise ValueError(
            f"`resume` holds a run of another method: the two differ in `{min(differing)}`. Give "
            "the same kind of optimizer and the same `average`; a step may change."
        )
    # `optax.inject_hyperparams` keeps the step in its state, where it would outlast a new one.
    leaves = (x if ".hyperparams." in name else _typed(run[name], x) for name, x in wanted.items())
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def blank_theta(run: Saved) -> PyTree:
    """Zeros like the run's θ; None if that is built of the user's own classes."""
    header = _FORMAT.header_of(run)
    try:
        tree = jax.tree.structure(ast.literal_eval(header["tree"]))
    except (ValueError, SyntaxError):
        return None
    types = header.get("types") or [header["dtype"]] * len(header["shapes"])
    return jax.tree.unflatten(tree, map(np.zeros, header["shapes"].values(), types))


def check_layout(run: Saved, layout: Layout) -> None:
    header, own = _FORMAT.header_of(run), _described(layout)
    if header["shapes"] != own["shapes"]:
        pairs = header["shapes"].items(), own["shapes"].items()
        then, now = (
            {n: tuple(s) for n, s in a if (n, s) not in b} for a, b in (pairs, pairs[::-1])
        )
        raise ValueError(
            f"`resume` holds a run of another equation: its θ has {then}, where this one has {now}."
        )
    if header["dtype"] != own["dtype"]:
        raise ValueError(
            f"`resume` holds a run in {header['dtype']}, and this one is in {own['dtype']}. Set "
            "jax_enable_x64 as it was, and give the data and theta0 the same types."
        )


def check_optimizer(run: Saved, method: Method) -> None:
    """Adam's state fits Adamax and LAMB too. Names may change with optax's version."""
    header, own = _FORMAT.header_of(run), _optimizer(method)
    if "optimizer" not in header or header["optax"] != own["optax"]:
        return
    if differing := set(header["optimizer"]) ^ set(own["optimizer"]):
        raise ValueError(
            "`resume` holds a run of another method: the two optimizers differ in "
            f"{', '.join(sorted(differing))}. Give the same kind; a step may change. To start a "
            "fresh optimizer, pass the solution as theta0."
        )


def write(path: Path, run: Saved) -> None:
    # The same name each time replaces what a killed run left.
    archive.write(path, run, str(jax.process_index()), compressed=False)


def read(path: Path) -> Saved:
    with _FORMAT.reading(path) as run:
        if missing := [name for name in _ALWAYS if name not in run]:
            raise ValueError(f"it lacks {missing[0]!r}")
    return run


def _described(layout: Layout) -> dict[str, PyTree]:
    places = _by_path({"theta": layout.tree.unflatten(range(len(layout.shapes)))})
    shapes = {name: list(layout.shapes[place]) for name, place in places.items()}
    types = layout.types and [np.dtype(dtype).name for dtype in layout.types]
    return {"dtype": np.dtype(layout.dtype).name, "shapes": shapes, "types": types}


def _optimizer(method: Method) -> dict[str, PyTree]:
    version = getattr(sys.modules.get("optax"), "__version__", None)
    return {"optax": version, "optimizer": transformations(method)}


def transformations(method: Method) -> list[str]:
    """The optax transformations that its update closes over, apart from schedules.

    Behaviour would not tell them apart: LAMB is Adam with another step for each leaf.
    """
    seen = functions_within(getattr(getattr(method, "optimizer", None), "update", None))
    modules = {f: f"{f.__module__}".split(".") for f in seen}
    names = {
        f.__qualname__.split(".")[0]
        for f, module in modules.items()
        if module[0] == "optax" and "schedules" not in module
    }
    return sorted(names)


def functions_within(*holders: object) -> list[FunctionType]:
    """The functions among `holders`, and all that those wrap or close over."""
    pending, seen = list(holders[::-1]), []
    while pending:
        part = pending.pop()
        if isinstance(part, tuple | dict):
            pending.extend(part.values() if isinstance(part, dict) else part)
        elif isinstance(part, functools.partial):
            pending.append(part.func)
        elif isinstance(part, jax.stages.Wrapped):
            pending.append(getattr(part, "__wrapped__", None))
        elif isinstance(part, FunctionType) and part not in seen:
            seen.append(part)
            for cell in part.__closure__ or ():
                with contextlib.suppress(ValueError):  # a variable that was never assigned
                    pending.append(cell.cell_contents)
    return seen


def _by_path(tree: PyTree) -> dict[str, Array]:
    """The keys {"a.b": …} and {"a": {"b": …}} spell one path, so a repeat gets a prime."""
    named: dict[str, Array] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        name = _STORED_AS.get(name, name)
        while name in named:
            name += "'"
        named[name] = leaf
    return named


def _plain(leaf: Array) -> np.ndarray:
    """An optimizer may hold random keys, and bfloat16, which NumPy's files cannot name."""
    array = np.asarray(jax.random.key_data(leaf) if is_key(getattr(leaf, "dtype", int)) else leaf)
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _typed(array: Array, like: Array) -> Array:
    if is_key(like.dtype):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    # A stream counts its rows in 64 bits.
    return (array if array.dtype == np.int64 else array.astype(like.dtype))[()]
