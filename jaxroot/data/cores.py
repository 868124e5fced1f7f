"""Sharing one pass among a CPU's cores.

XLA shares out each operation, so a chunk that one core has just read is then needed by another.
A thread for each core, with rows of its own that stay in its cache, is up to twice as fast.
"""

import contextvars
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

from jaxroot.data.slab import on_cpu

T = TypeVar("T")

_LEAST_WORK = 2**18  # numbers for each thread: less does not repay starting it
_MOST_THREADS = 16  # more cannot read memory any faster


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
    x64 = jax.config.jax_enable_x64

    def as_caller(run: range) -> T:
        with jax.enable_x64(x64):  # threads do not inherit it
            return work(run)

    with ThreadPoolExecutor(max(len(runs) - 1, 1)) as pool:
        others = [pool.submit(contextvars.copy_context().run, as_caller, run) for run in runs[1:]]
        return [work(runs[0]), *(future.result() for future in others)]
