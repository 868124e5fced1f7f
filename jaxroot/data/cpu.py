"""Passes on a CPU: shared among its cores, or by one small program for any number of rows.

XLA shares out each operation, so a chunk that one core has just read is then needed by another.
A thread for each core, with rows of its own that stay in its cache, is up to twice as fast.
"""

import contextlib
import contextvars
import functools
import importlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.core.control import add_up, on_host
from jaxroot.core.devices import enable_x64, on_cpu
from jaxroot.core.tracing.graph import Traced
from jaxroot.core.tracing.interpreter import in_numpy, over_rows, traced_for
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.slab import Batch, Kernel, power_of_two
from jaxroot.data.source import Source
from jaxroot.data.sparse import is_sparse
from jaxroot.data.tables.table import Table, row_dtype

T = TypeVar("T")

_LEAST_WORK = 2**19  # numbers for each thread: less does not repay starting it
_MOST_THREADS = 16  # more cannot read memory any faster

_lock = threading.Lock()
_limits: list[Any] = []  # an entry for each caller of `one_blas_thread`
# Up to so many rows, all the passes of a fit take NumPy less time than XLA takes to compile one.
FEW_ROWS = 2**14
_SELDOM = 4  # times as many are few, for a pass that a fit makes only once or twice
_NARROW = 32  # numbers of work in a row; one with more counts as several rows
_NUMPY_ROWS, _COMPILED_ROWS, _NUMBERS = 2**12, 2**14, 2**16  # in one call
_SUMMED_ROWS = 2**10  # that NumPy adds one after another, which is as many as float32 allows


def shares(rows: int, row_size: int) -> list[range]:
    """The rows of a pass, in a run for each thread that is worth having."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = max(1, min(rows * row_size // _LEAST_WORK, cores or 1, _MOST_THREADS, rows))
    return [
        range(*ends) for ends in itertools.pairwise(rows * k // count for k in range(count + 1))
    ]


def in_parallel(work: Callable[[Any], T], runs: list[Any]) -> list[T]:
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
    if _blas() is None:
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
    try:
        from threadpoolctl import ThreadpoolController  # it takes a while to find the libraries
    except ImportError:  # a checkout on a card's machine, where nothing can be installed
        return None
    importlib.import_module("scipy.linalg")  # which loads a BLAS of its own
    return ThreadpoolController().select(user_api="blas")


def by_rows(
    function: Callable[..., PyTree],
    shared: PyTree,
    arrays: PyTree,
    *,
    width: int = 1,
    among: int = 0,
    **static: object,
) -> PyTree:
    """`function(shared, row, **static)` for each row of `arrays`, which holds `width` numbers.

    Whether that is compiled goes by `among`, the rows of a usual pass; by default, by these.
    """
    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), arrays)
    traced, leaves = traced_for(function, shared, row, **static), jax.tree.leaves(arrays)
    rows, most = len(leaves[0]), power_of_two(_NUMBERS // max(width, *(x[0].size for x in leaves)))
    common = jax.tree.leaves(shared)
    # These rows are on the host, and an accelerator would not repay sending them there and back.
    is_few = _are_few(among or rows, width) or not on_cpu()
    program = over_rows(traced.graph, len(leaves)) if is_few else None
    size = min(most, _NUMPY_ROWS if program else _COMPILED_ROWS)

    def part(start: int) -> list[Array]:
        window = [x[start : start + size] for x in leaves]
        if program:
            return program(*traced.constants, *common, *window)
        return _each(traced, common, [_padded(x, size) for x in window])

    parts = zip(*on_host([part(start) for start in range(0, rows, size)]), strict=True)
    return traced.result.unflatten((np.concatenate(x) if x[1:] else x[0])[:rows] for x in parts)


def on_few_rows(function: Callable[..., PyTree], shared: PyTree, source: Source) -> PyTree | None:
    """`by_rows` for a pass that is seldom made. None where a kernel would do better."""
    if not source.rows or source.rows > _SELDOM * FEW_ROWS or not (tables := source.tables()):
        return None
    (table,) = tables
    if any(map(is_sparse, table.leaves)):
        return None
    return by_rows(function, shared, table.leaves, among=source.rows // _SELDOM)


def sum_in_numpy(
    table: Table, dtype: DType, kernel: Kernel[T], args: PyTree, width: int
) -> T | None:
    """The sum of `kernel(batch, *args)` with nothing compiled. None where that would be slower."""
    if not _are_few(len(table), width) or any(map(is_sparse, table.leaves)):
        return None
    size = min(power_of_two(_NUMBERS * 4 // max(width, table.row_size)), _SUMMED_ROWS)

    def batch(start: int) -> Batch:
        part, index = table[start : start + size], np.arange(size, dtype=np.int32)
        used, part = index < len(part), part.map(lambda x: _padded(np.asarray(x), size))
        leaves = [leaf.astype(row_dtype(leaf.dtype), copy=False) for leaf in part.leaves]
        count = used if part.count is None else used * part.count
        count, sampling = jax.tree.map(lambda x: x.astype(dtype), (count, part.sampling))
        return Batch._make([leaves, count, sampling, index])

    if not (program := in_numpy(kernel, first := batch(0), *args)):
        return None
    batches = itertools.chain([first], map(batch, range(size, len(table), size)))
    return add_up(program(each, *args) for each in batches)


def _are_few(rows: int, width: int) -> bool:
    return rows * max(width / _NARROW, 1) <= FEW_ROWS


@compiled
def _each(traced: Traced, common: list[Array], window: list[Array]) -> list[Array]:
    """Its program depends on the graph alone, so models that work alike on a row share it."""
    return jax.tree.leaves(jax.vmap(functools.partial(traced.inline, common))(window))


def _padded(part: Array, size: int) -> Array:
    if len(part) == size:
        return part
    whole = np.empty_like(part, shape=(size, *part.shape[1:]))
    whole[: len(part)], whole[len(part) :] = part, part[-1]
    return whole
