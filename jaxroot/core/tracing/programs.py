"""Compiling, with a bound on the programs that are kept.

`jax.jit` keeps every program of a function for as long as the function lives, at a few megabytes
and some forty memory maps each. So each program here gets a function of its own, which is dropped
when it has long gone unused.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree

T = TypeVar("T")
P = ParamSpec("P")

KEPT = 128

_lock = threading.Lock()
_callers_precision: ContextVar[str | None] = ContextVar("callers_precision")
# The process that holds XLA's threads. A forked child inherits the answer, but not the threads.
first_process = functools.cache(os.getpid)


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit` at full matmul precision. Keyword arguments are static, and must be hashable."""

    @functools.wraps(function)
    def call(*args: P.args, **static: P.kwargs) -> T:
        if first_process() != os.getpid():
            raise RuntimeError(
                "This process was forked after JAX had started, so would wait for ever for XLA's "
                'threads. Start workers with multiprocessing.get_context("spawn").'
            )
        leaves, tree = jax.tree.flatten(args)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        with _lock:  # or two threads would each compile it
            program = _program(function, tree, shapes, tuple(static.items()))
        # Set on each call, so that a worker thread finds the program that its caller compiled.
        with _settings():
            return program(*leaves)

    return call


@functools.lru_cache(maxsize=KEPT)
def _program(
    function: Callable[..., T], tree: PyTree, shapes: Hashable, static: PyTree
) -> Callable[..., T]:
    def flat(*leaves: Array) -> T:
        return function(*tree.unflatten(leaves), **dict(static))

    flat.__name__ = function.__name__
    return jax.jit(flat)


def precisely(function: Callable[P, T]) -> Callable[P, T]:
    """For entry points. NumPy overflows as JAX does, in silence: the code looks at its results."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        outer = _callers_precision.set(callers_precision())
        try:
            with _settings(), np.errstate(all="ignore"):
                return function(*args, **kwargs)
        finally:
            _callers_precision.reset(outer)

    return call


def callers_precision() -> str | None:
    """The matmul precision that was set outside jaxroot, if any was."""
    return _callers_precision.get(jax.config.jax_default_matmul_precision)


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    # Accelerators multiply float32 in fewer bits unless told not to. A user's stricter rules of
    # promotion are for their own code.
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
