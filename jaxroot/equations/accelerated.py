"""A pass that reads each row once from an accelerator's memory, where plain sums read it often.

There are two ways. XLA itself can fuse a simple G. The Pallas kernel serves much more, but takes
seconds to compile, and is trusted only after a trial on the device.
"""

import collections
import contextlib
import functools
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, all_finite, epsilon
from jaxroot.core.control import Driver, add_compensated, on_host, typed_as, when
from jaxroot.core.devices import on_cpu
from jaxroot.core.tracing.derivatives import jvp_along, moves_of
from jaxroot.core.tracing.graph import Graph, Node, Traced
from jaxroot.core.tracing.programs import KEPT, compiled
from jaxroot.data import slab as sizes
from jaxroot.data.sharded import Sharded
from jaxroot.data.slab import Batch, Slab, sum_over, weigh
from jaxroot.data.source import Source
from jaxroot.equations.equation import Equation, Sums, Wanted
from jaxroot.equations.predictors.moments import Moments, by_xla, xla_tile

CACHED = 2**24  # numbers in a slab, below which a second reading comes from the cache
# On this many numbers the kernel saves the few seconds that it costs. A traced pass is compiled
# to be run many times, so counts as many.
REPAYS, _TRACED_PASSES = 2**38, 2**10
_AGREES = 2**7  # rounding errors, which is far fewer than TF32 makes

_numbers_read: collections.Counter[int] = collections.Counter()  # for each kind of pass


@dataclass(frozen=True)
class Pass:
    """What `Source.total` takes to give `Sums`."""

    wanted: Wanted
    way: Literal["chunks", "fused", "kernel"] = "chunks"

    @classmethod
    def best(cls, equation: Equation, source: Source, wanted: Wanted) -> "Pass":
        form, function = equation.form, equation.function
        is_diagonal = wanted.diagonal and (wanted.jacobian or wanted.meat)
        if on_cpu() or not form or any(equation.sparse) or is_diagonal or not _is_local(source):
            return cls(wanted)
        numbers = (source.rows or 0) * sum(node.size for node in form.row)
        if source.driver is Driver.TRACED:
            numbers *= _TRACED_PASSES
        else:
            _numbers_read[key := hash((form.graph, wanted))] += numbers
            numbers = _numbers_read[key]
        has_kernel = numbers >= REPAYS and passes_trial(function.graph, len(form.row), wanted)
        return cls(wanted, "kernel" if has_kernel else "fused")

    def __call__(self, batch: Batch, equation: Equation, theta: Array) -> Sums:
        return equation.sums(batch, theta, self.wanted)

    def over_slab(self, slab: Slab, equation: Equation, theta: Array) -> Sums | None:
        """None if the slab is to be summed a chunk at a time."""
        if self.way == "chunks" or slab.rows * slab.row_size(1) < CACHED:
            return None
        if self.way == "fused" and not (
            _in_place(slab, equation) and not self._parts and xla_tile(equation.stages, slab.rows)
        ):
            return None
        ways = {platform() if self.way == "kernel" else "cuda": self.at_once}
        fast = functools.partial(jax.lax.platform_dependent, **ways, default=self.in_chunks)
        return _transformed_as(self.in_chunks, fast, slab, equation, theta)

    def in_chunks(self, slab: Slab, equation: Equation, theta: Array) -> Sums:
        width = equation.width(self.wanted)
        return sum_over(slab, equation, theta, kernel=Pass(self.wanted), width=width)

    def at_once(self, slab: Slab, equation: Equation, theta: Array) -> Sums:
        in_chunks = functools.partial(self.in_chunks, slab, equation, theta)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(in_chunks))

        def step(state: PyTree, batch: Batch) -> PyTree:
            count = jnp.where(batch.count != 0, batch.count + equation.nan_guard(batch), 0)
            moments = Moments(equation.stages, batch._replace(count=count), theta, self._parts)
            found, cancels = moments.assemble(
                (_by_kernel if self.way == "kernel" else by_xla)(moments)
            )
            sums = typed_as(Sums(*weigh(batch), **found), zeros)
            return add_compensated(state[0], sums), state[1] | cancels

        size = slab.rows if _in_place(slab, equation) else slab.chunk_rows(slab.row_size(1))
        (sums, _), cancels = slab.fold(step, ((zeros, zeros), False), size)
        return when(cancels, in_chunks, sums) if self.wanted.meat else sums

    @property
    def _parts(self) -> set[str]:
        return {part for part in ("loss", "jacobian", "meat") if getattr(self.wanted, part)}


def platform() -> str:
    return "tpu" if jax.default_backend() == "tpu" else "cuda"


@functools.lru_cache(maxsize=KEPT)
def passes_trial(graph: Graph, leaves: int, wanted: Wanted) -> bool:
    """Whether the kernel agrees with XLA on one slab, and is faster.

    The slab is made up and is run at once, because under `jit` the real rows have no values yet.
    """
    kernel = compiled(Pass(wanted, "kernel").at_once)
    # A function, a device or a JAX that has no kernel is refused with errors of many kinds.
    with jax.core.eval_context(), contextlib.suppress(Exception):
        for is_binary in (True, False):
            _, equation, theta = given = jax.device_put(_made_up(graph, leaves, is_binary))
            width = equation.width(wanted)
            plain = functools.partial(sum_over, kernel=Pass(wanted, "fused"), width=width)
            found, expected = (jax.tree.leaves(on_host(f(*given))) for f in (kernel, plain))
            if all(map(all_finite, expected)):
                agrees = all(
                    np.abs(x - y).max() <= _AGREES * epsilon(theta) * np.abs(y).max()
                    for x, y in zip(found, expected, strict=True)
                )
                return agrees and seconds(kernel, given) < seconds(plain, given)
    return False


def seconds(function: Callable[..., Sums], args: PyTree) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(function(*args)), number=1, repeat=9))


def _made_up(graph: Graph, leaves: int, is_binary: bool) -> tuple[Slab, Equation, Array]:
    """What most equations accept: a rising θ, numbers between 0 and 1, and perhaps a binary y."""
    rng, row, theta = np.random.default_rng(0), graph.inputs[-1 - leaves : -1], graph.inputs[-1]
    rows = sizes.ACCELERATOR_SLAB // max(sum(node.size for node in row), sizes.LEAST_ROW) - 1 | 1

    def draw(node: Node, *rows: int) -> Array:
        values = rng.uniform(0.1, 0.9, (*rows, *node.shape))
        is_whole = not node.is_float or (is_binary and values.shape == rows != ())
        return np.asarray(np.round(values) if is_whole else values, node.aval.dtype)

    columns: list[Array] = [
        np.resize(draw(node, min(rows, 1021)), (rows, *node.shape)) for node in row
    ]
    count = (np.arange(rows) % 3).astype(dtype := theta.aval.dtype)
    count[-1] = rows // 64  # so that a fault in the last, ragged tile shows
    constants = [draw(node) for node in graph.inputs[: -1 - leaves]]
    function = Traced(constants, graph, jax.tree.structure((0,) * len(graph.outputs)))
    start = np.linspace(0.1, 1, theta.size, dtype=dtype) / theta.size
    return Slab(columns, count, None, rows, dtype), Equation(function, (False,) * leaves), start


def _by_kernel(moments: Moments) -> PyTree:
    from jaxroot.equations.predictors.kernel import by_kernel  # Pallas is slow to import

    return by_kernel(moments, platform())


def _is_local(source: Source) -> bool:
    """Whether a slab surely lies on one device. XLA would gather one that is spread over many."""
    is_whole = source.driver is Driver.HOST or jax.device_count() == 1
    is_plain = jax.process_count() == 1 and jax.sharding.get_abstract_mesh().empty
    return is_plain and (is_whole or isinstance(source, Sharded))


def _in_place(slab: Slab, equation: Equation) -> bool:
    """A design that is computed or cast is a copy, so must be made a chunk at a time.

    So is any design on a TPU, whose kernels need rows padded to 128 numbers.
    """
    if platform() == "tpu":
        return False
    pairs = zip(equation.stages.form.row, slab.leaves, strict=True)
    stored = {node for node, leaf in pairs if node.aval.dtype == leaf.dtype}
    return equation.stages.form.designs <= stored and slab.rows <= sizes.ACCELERATOR_SLAB


def _transformed_as(plain: Callable[..., Sums], fast: Callable[..., Sums], *args: PyTree) -> Sums:
    """`fast(*args)`, whose derivatives and batches are those of `plain`."""
    tree: PyTree
    leaves, tree = jax.tree.flatten(args)
    flat = jax.custom_batching.custom_vmap(lambda *leaves: fast(*tree.unflatten(leaves)))

    @flat.def_vmap
    def batched(size: int, is_batched: list[bool], *leaves: Array) -> tuple[Sums, Sums]:
        # JAX needs the same sums to be batched here as in `tangent`, so note which ones are.
        noted, note = [], jax.custom_batching.custom_vmap(lambda sums, _: sums)

        @note.def_vmap
        def noting(size: int, flags: PyTree, sums: Sums, _: PyTree) -> tuple[Sums, Sums]:
            noted.append(flags[0])
            return sums, flags[0]

        axes = [0 if flag else None for flag in is_batched]
        sums = jax.vmap(lambda x: note(plain(*tree.unflatten(x)), x), (axes,))(list(leaves))
        return jax.tree.map(lambda x, flag: x if flag else x[0], sums, noted[0]), noted[0]

    def tangent(leaves: PyTree, tangents: PyTree) -> tuple[Sums, Sums]:
        return jvp_along(plain, tree.unflatten(leaves), moves_of(tangents))

    function = jax.custom_jvp(lambda *leaves: flat(*leaves))
    function.defjvp(tangent, symbolic_zeros=True)
    return function(*leaves)
