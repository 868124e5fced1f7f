"""A Pallas kernel that sums `Moments` over tiles of rows, and reads each row once.

Each block of rows writes sums of its own, which XLA adds. So there are no atomics, and no float32
sum runs over many rows. What the kernel cannot serve raises an error, as it is traced or compiled.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.tracing.graph import Graph, Node
from jaxroot.core.tracing.primitives import rule_for
from jaxroot.data.slab import power_of_two
from jaxroot.equations.predictors.moments import Moments, Slot

# Numbers in a GPU's tile, and the most in its sums. Both must fit in the registers of 8 warps.
_TILE, _MOST_SUMS = 2**12, 2**14
_MOST_ENTRIES = 2**12  # that a row computes: each is an instruction to compile
_MOST_COLUMNS = 16  # that are computed beforehand, for all the rows
_PRODUCT_ROWS = 32  # in a tile with a matrix product, which passes through shared memory
_TPU_ROWS = 2**10  # in which a TPU stores a vector

_STRETCHES = "broadcast_in_dim", "reshape"
_MOVES = "concatenate copy pad slice split squeeze stack stop_gradient transpose unstack"
_ELEMENTWISE = """abs add add_any and asinh atan convert_element_type cos cosh digamma div eq erf
    erfc exp expm1 floor ge gt integer_pow le lgamma log log1p logistic lt mul ne neg not
    one_minus_square or polynomial pow rsqrt select_n sign sin sinh sqrt square sub tanh"""
_OWN: dict[str, Callable[..., Array]] = {  # Triton's `max` and `min` would drop a NaN
    "max": lambda x, y: jnp.where((x > y) | (x != x), x, y),
    "min": lambda x, y: jnp.where((x < y) | (x != x), x, y),
    "clamp": lambda low, x, high: _OWN["min"](_OWN["max"](x, low), high),
    "sum": lax.add,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
}


def by_kernel(moments: Moments, platform: str, interpret: bool = False) -> dict[Slot, Array]:
    graph, dtype, n = moments.function.graph, moments.theta.dtype, len(moments.weight)
    numbers = moments.function.result.unflatten(graph.outputs)
    pairs = [
        list(filter(None, moments.pair(key))) for key, u in numbers.items() for _ in range(u.size)
    ]
    dots = [dot.design for dot in moments.dots if dot.design]
    designs = sorted(set(dots).union(*pairs), key=lambda node: node.number)
    # Triton needs powers of two, and 16 at least in a matrix product. Masks hide the excess.
    padded = {
        x: x.size if platform == "tpu" else pl.next_power_of_2(max(x.size, 16)) for x in designs
    }
    shapes = [(1, 1, *(padded[x] for x in pair))[-2:] for pair in pairs]
    tile, block, options, load = _tiling(platform, interpret, sum(padded.values()), shapes)
    on_row, columns, shared = _besides_etas(moments)
    betas = [
        [jnp.pad(column, (0, padded[x] - x.size))[None].astype(dtype) for column in beta.T]
        for x, beta in zip(dots, moments.stages.betas(moments.theta, moments.dots), strict=True)
    ]

    def kernel(xs: PyTree, columns: PyTree, betas: PyTree, scalars: PyTree, *outs: Array) -> None:
        rows_left = n - pl.program_id(0) * block
        betas = jax.tree.map(lambda ref: ref[...], betas)

        def of_tile(start: Array | int) -> list[Array]:
            def read(ref: Array, width: int = 0) -> Array:
                iota = functools.partial(lax.broadcasted_iota, np.int32, (tile, *ref.shape[1:]))
                mask, part = iota(0) < rows_left - start, ref.at[pl.ds(start, tile)]
                return load(part, mask=mask & (iota(1) < width) if width else mask)

            given = dict(zip(on_row, jax.tree.map(read, columns), strict=True))
            (weight,) = given[on_row[0]]
            # Rows that do not count are selected away, since 0 × NaN is NaN.
            x = {
                node: jnp.where(weight[:, None] != 0, read(ref, node.size), 0).astype(dtype)
                for node, ref in zip(designs, xs, strict=True)
            }
            for node, ref in zip(shared, scalars, strict=True):
                given[node] = [jnp.full(tile, ref[i]) for i in range(node.size)]
            for eta, design, beta in zip(moments.etas, dots, betas, strict=True):
                given[eta] = [jnp.sum(x[design] * column, axis=1) for column in beta]
            return [
                _product(jnp.where(weight != 0, u, 0).astype(dtype), *(x[node] for node in pair))
                for u, pair in zip(_by_entries(graph, given, tile), pairs, strict=True)
            ]

        def add(number: Array, totals: list[Array]) -> list[Array]:
            return jax.tree.map(jnp.add, totals, of_tile(jnp.int32(number) * tile))

        zeros = [jnp.zeros(shape, dtype) for shape in shapes]
        totals = of_tile(0) if tile == block else lax.fori_loop(0, block // tile, add, zeros)
        for out, total in zip(outs, totals, strict=True):
            out[...] = total

    arguments = [moments.design(node) for node in designs], columns, betas, list(shared.values())
    partial_sums = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((pl.cdiv(n, block), *shape), dtype) for shape in shapes],
        grid=(pl.cdiv(n, block),),
        in_specs=[
            [_in_blocks(block, padded[node]) for node in designs],
            jax.tree.map(lambda _: _in_blocks(block), columns),
            *jax.tree.map(lambda whole: _in_blocks(*whole.shape, step=0), arguments[2:]),
        ],
        out_specs=[_in_blocks(None, *shape) for shape in shapes],
        compiler_params=options,
        interpret=interpret,
    )(*arguments)

    totals, found = (x.sum(axis=0) for x in partial_sums), {}
    for key, u in numbers.items():
        p, q = (node.size if node else 1 for node in moments.pair(key))
        own = np.s_[:p, :q] if all(moments.pair(key)) else np.s_[:, : p * q]
        found[key] = jnp.stack([next(totals)[own] for _ in range(u.size)]).reshape(*u.shape, p, q)
    return found


def _tiling(platform: str, interpret: bool, width: int, shapes: list[tuple[int, ...]]) -> PyTree:
    """The rows in a tile and in a block, the compiler's options, and a load under a mask."""
    sums, load = sum(p * q for p, q in shapes), lambda ref, mask: jnp.where(mask, ref[...], 0)
    if sums > _MOST_SUMS or width > _TILE:
        raise NotImplementedError("The sums would not fit in registers.")
    if platform == "tpu":
        return _TPU_ROWS, _TPU_ROWS, None, load
    tile = _PRODUCT_ROWS if any(p > 1 for p, _ in shapes) else power_of_two(_TILE // width)
    block = power_of_two(max(16 * _TILE, 64 * sums) // width)  # its sums are small beside its rows
    if interpret:
        return tile, block, None, load
    triton = importlib.import_module("jax.experimental.pallas.triton")  # not in jax 0.12.2 or later
    options = triton.CompilerParams(num_warps=4 if sums <= _TILE else 8, num_stages=2)
    return tile, block, options, functools.partial(triton.load, other=0)


def _in_blocks(*shape: int | None, step: int = 1) -> pl.BlockSpec:
    return pl.BlockSpec(shape, lambda i: (step * i, *np.zeros(len(shape) - 1, np.int32)))


def _product(u: Array, x: Array | None = None, z: Array | None = None) -> Array:
    scaled = u[:, None] if x is None else u[:, None] * x
    if z is None:
        return jnp.sum(scaled, axis=0, keepdims=True)
    return jnp.dot(scaled.T, z, precision="highest")  # not TF32


def _besides_etas(moments: Moments) -> tuple[list[Node], list[list[Array]], dict[Node, Array]]:
    """What else u needs, which XLA computes: the rows' own values, as columns; and shared ones.

    The first is the weight.
    """
    graph, constants = moments.function.graph, moments.function.constants
    row = graph.inputs[len(constants) + len(moments.etas) :]
    weight, on_row = row[len(moments.leaves)], graph.reached_from(row)
    stretched = {step.outputs[0] for step in graph.steps if step.name in _STRETCHES}
    outside = graph.needs(graph.outputs) - graph.reached_from(moments.etas) - stretched - {weight}
    read = [node for node in graph.needs(graph.outputs, outside) & outside if node.literal is None]
    read = [weight, *sorted(read, key=lambda node: node.number)]
    own, shared = [n for n in read if n in on_row], [n for n in read if n not in on_row]
    if sum(n.size for n in own) > _MOST_COLUMNS or sum(n.size for n in shared) > _MOST_ENTRIES:
        raise NotImplementedError("A row reads too much.")

    def evaluate(nodes: list[Node], *leaves: Array) -> list[Array]:
        given = chain(zip(graph.inputs, constants, strict=False), zip(row, leaves, strict=False))
        values = graph.evaluate(nodes, dict(given))
        return [jnp.ravel(x).astype(np.int32 if x.dtype == bool else x.dtype) for x in values]

    values = jax.vmap(functools.partial(evaluate, own))(*jax.tree.leaves(moments.rows))
    return own, [list(x.T) for x in values], dict(zip(shared, evaluate(shared), strict=True))


def _by_entries(graph: Graph, given: Mapping[Node, list[Array]], tile: int) -> list[Array]:
    """Each entry of the graph's outputs, as a vector over the tile's rows.

    A kernel's arrays cannot be sliced or joined, nor have just any shape. So each small array of a
    row is held as the places of its entries in a list, and NumPy moves those about.
    """
    entries: list[Array] = []

    def kept(entry: Array) -> int:
        entries.append(entry)
        if len(entries) > _MOST_ENTRIES:
            raise NotImplementedError("A row computes too much.")
        return len(entries) - 1

    def places(node: Node, vectors: list[Array]) -> Array:
        return np.reshape([kept(x.astype(node.aval.dtype)) for x in vectors], node.shape)

    def each(function: Callable[..., Array], arity: int) -> np.ufunc:
        apply = functools.cache(lambda *indices: kept(function(*(entries[i] for i in indices))))
        return np.frompyfunc(apply, arity, 1)

    def run(graph: Graph, values: dict[Node, Array]) -> list[Array]:
        needed = graph.needs(graph.outputs, values)
        for node in sorted((n for n in needed if n.literal is not None), key=lambda n: n.number):
            numbers = np.ravel(node.literal).tolist()
            values[node] = places(node, [jnp.full(tile, x, node.aval.dtype) for x in numbers])
        for step in graph.steps:
            if not any(node in needed and node not in values for node in step.outputs):
                continue
            operands = [values[node] for node in step.inputs]
            found: PyTree  # one result, or a list of them
            if step.name == "custom_jvp_call":
                inner = step.inner_graphs()[0]
                found = run(inner, dict(zip(inner.inputs, operands, strict=True)))
            elif step.name in (*_STRETCHES, *_MOVES.split()):
                found = rule_for(step)(*operands)  # type: ignore[misc]
            elif step.name in ("reduce_sum", "reduce_max", "reduce_min"):
                (found,) = operands
                for axis in sorted(step.eqn.params["axes"], reverse=True):
                    found = each(_OWN[step.name.removeprefix("reduce_")], 2).reduce(found, axis)
            elif step.name in (*_OWN, *_ELEMENTWISE.split()):
                function = _OWN.get(step.name, lambda *x, step=step: step.apply(x)[0])
                found = each(function, len(operands))(*operands)
            else:
                raise NotImplementedError(f"The kernel has no {step.name}.")
            found = found if step.eqn.primitive.multiple_results else [found]
            values |= zip(step.outputs, map(np.asarray, found), strict=True)
        return [values[node] for node in graph.outputs]

    outputs = run(graph, {node: places(node, vectors) for node, vectors in given.items()})
    return [entries[i] for output in outputs for i in output.ravel()]
