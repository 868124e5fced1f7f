"""Sharing one pass among a CPU's cores.

XLA shares out each operation, so a chunk that one core has just read is then needed by another.
A thread for each core, with rows of its own that stay in its cache, is up to twice as fast.
"""

import functools
import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")

_LEAST_WORK = 2**18  # numbers for each lane: less does not repay starting a thread
_MOST_LANES = 16  # more cannot read memory any faster


def worthwhile(numbers: int) -> int:
    """How many lanes suit a pass over so many numbers."""
    if jax.default_backend() != "cpu":
        return 1
    return max(1, min(numbers // _LEAST_WORK, os.cpu_count() or 1, _MOST_LANES))


def add_up(part: Callable[[int], T], count: int) -> T:
    """The sum of `part(k)` for k below `count`, all computed at once."""
    x64 = jax.config.jax_enable_x64

    def compute(k: int) -> T:
        with jax.enable_x64(x64):  # threads do not inherit the caller's setting
            return jax.device_get(part(k))

    with ThreadPoolExecutor(count - 1) as pool:
        others = pool.map(compute, range(1, count))
        parts = [compute(0), *others]
    total = jax.tree.map(lambda *sums: functools.reduce(operator.add, sums), *parts)
    return jax.device_put(total)
