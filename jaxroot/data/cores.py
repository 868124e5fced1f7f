"""Sharing one pass among a CPU's cores.

XLA shares out each operation, so a chunk that one core has just read is then needed by another.
A thread for each core, with rows of its own that stay in its cache, is up to twice as fast.
"""

import contextlib
import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.experimental

from jaxroot.data.slab import on_cpu

T = TypeVar("T")

_LEAST_WORK = 2**19  # numbers for each thread: less does not repay starting it
_MOST_THREADS = 16  # more cannot read memory any faster

# Before jax 0.8 it is experimental.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # type: ignore[attr-defined]
_lock = threading.Lock()
_limits: list[Any] = []  # an entry for each caller of `one_blas_thread`


def shares(rows: int, row_size: int) -> list[range]:
    """The rows of a pass, in a run for each thread that is worth having."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    most = min(cores or 1, _MOST_THREADS) if on_cpu() else 1
    count = max(1, min(rows * row_size // _LEAST_WORK, most, rows))
    return [
        range(*ends) for ends in itertools.pairwise(rows * k // count for k in range(count + 1))
    ]


def in_parallel(work: Callable[[range], T], runs: list[range]) -> list[T]:
    """`work` on each of `runs`, all at once."""
    if len(runs) == 1:
        return [work(runs[0])]
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device

    def as_caller(run: range) -> T:
        with enable_x64(x64), jax.default_device(device):  # threads inherit neither
            return work(run)

    with ThreadPoolExecutor(len(runs) - 1) as pool:
        others = [pool.submit(contextvars.copy_context().run, as_caller, run) for run in runs[1:]]
        return [work(runs[0]), *(future.result() for future in others)]


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's own threads would fight ours, and they spin for a while after each product."""
    if not on_cpu():
        yield
        return
    with _lock:
        _limits.append(_blas().limit(limits=1) if not _limits else _limits[0])
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:  # the setting is the process's, so the last caller to leave restores it
                limit.restore_original_limits()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController  # it takes a while to find the libraries

    return ThreadpoolController().select(user_api="blas")
