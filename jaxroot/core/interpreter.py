"""Running a small traced function in NumPy.

What comes before and after the rows in most equations is a few slices and sums. XLA would take a
quarter of a second to compile them. A function with a step that is not known here is compiled.
"""

import functools
import string
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import on_host
from jaxroot.core.graph import Graph, Step
from jaxroot.core.programs import KEPT, compiled

T = TypeVar("T")
P = ParamSpec("P")


def interpreted(function: Callable[P, T]) -> Callable[P, T]:
    """Like `compiled`, for concrete arguments. Results are NumPy's, and may be views of them."""

    @functools.wraps(function)
    def call(*args: P.args, **static: P.kwargs) -> T:
        leaves, tree = jax.tree.flatten(args)
        kinds: PyTree = tuple(
            (x.shape, x.dtype) if hasattr(x, "shape") else type(np.asarray(x).item())
            for x in leaves
        )
        if program := _program(function, tree, kinds, tuple(static.items())):
            return program(leaves)
        return on_host(compiled(function)(*args, **static))

    return call


@functools.lru_cache(maxsize=KEPT)
def _program(
    function: Callable[..., T], tree: PyTree, kinds: PyTree, static: PyTree
) -> Callable[[list[Array]], T] | None:
    def flat(*leaves: Array) -> T:
        return function(*tree.unflatten(leaves), **dict(static))

    examples = (
        jax.ShapeDtypeStruct(*kind) if isinstance(kind, tuple) else kind() for kind in kinds
    )
    closed, result = jax.make_jaxpr(flat, return_shape=True)(*examples)
    graph = Graph(closed.jaxpr)
    needed = graph.needs(graph.outputs)
    steps = [step for step in graph.steps if not needed.isdisjoint(step.outputs)]
    if any(step.name not in _RULES for step in steps):
        return None
    literals = {n: np.asarray(n.literal, n.aval.dtype) for n in needed if n.literal is not None}
    last_use = {node: step for step in steps for node in step.inputs if node not in graph.outputs}

    def run(leaves: list[Array]) -> T:
        given = zip(graph.inputs, [*closed.consts, *leaves], strict=True)
        values = literals | {n: np.asarray(x, n.aval.dtype) for n, x in given if n in needed}
        for step in steps:
            found = _RULES[step.name](step, *(values[node] for node in step.inputs))
            found = found if step.eqn.primitive.multiple_results else [found]
            for node, value in zip(step.outputs, found, strict=True):
                values[node] = np.asarray(value, node.aval.dtype)
            for node in step.inputs:
                if last_use.get(node) is step:
                    values.pop(node, None)
        return jax.tree.unflatten(
            jax.tree.structure(result), [values[n][()] for n in graph.outputs]
        )

    return run


def _broadcast(step: Step, x: Array) -> Array:
    shape, sizes = (
        step.outputs[0].shape,
        dict(zip(_param(step, "broadcast_dimensions"), x.shape, strict=True)),
    )
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(step: Step, x: Array, y: Array) -> Array:
    contracted, batched = _param(step, "dimension_numbers")
    left, right = list(string.ascii_lowercase[: x.ndim]), list(string.ascii_uppercase[: y.ndim])
    for i, j in [*zip(*contracted, strict=True), *zip(*batched, strict=True)]:
        right[j] = left[i]
    free = [axis for axis in left + right if (left + right).count(axis) == 1]
    subscripts = "{},{}->{}".format(
        *map("".join, (left, right, [left[i] for i in batched[0]] + free))
    )
    return np.einsum(subscripts, x, y, optimize=x.size * y.size > 2**20)


def _iota(step: Step) -> Array:
    shape = step.outputs[0].shape
    return np.broadcast_to(np.indices(shape, sparse=True)[_param(step, "dimension")], shape)


def _pad(step: Step, x: Array, fill: Array) -> Array:
    lows, highs, gaps = np.reshape(_param(step, "padding_config"), (-1, 3)).T
    before = np.maximum(lows, 0)
    shape = step.outputs[0].shape + before - lows + np.maximum(-highs, 0)
    whole = np.full(shape, fill)
    whole[tuple(map(slice, before, before + x.shape * (gaps + 1), gaps + 1))] = x
    return whole[tuple(map(slice, before - lows, before - lows + step.outputs[0].shape))]


def _reshape(step: Step, x: Array) -> Array:
    order = step.eqn.params.get("dimensions") if step.name == "reshape" else None
    return (x if order is None else x.transpose(order)).reshape(step.outputs[0].shape)


def _slice(step: Step, x: Array) -> Array:
    ends = _param(step, "start_indices"), _param(step, "limit_indices")
    return x[tuple(map(slice, *ends, _param(step, "strides") or [1] * x.ndim))]


def _divide(step: Step, x: Array, y: Array) -> Array:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _param(step: Step, name: str) -> Any:
    return step.eqn.params[name]


_UFUNCS = {
    **{name: getattr(np, name) for name in ["add", "abs", "sqrt", "square", "exp", "log", "sign"]},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"eq": np.equal, "gt": np.greater, "lt": np.less, "and": np.bitwise_and},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite},
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], np.asarray),
}
_RULES: dict[str, Callable[..., Array]] = {
    **{name: lambda step, *operands: _UFUNCS[step.name](*operands) for name in _UFUNCS},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda step, *parts: np.concatenate(parts, _param(step, "dimension")),
    "div": _divide,
    "dot_general": _dot,
    "integer_pow": lambda step, x: x ** _param(step, "y"),
    "iota": _iota,
    "optimization_barrier": lambda step, *values: values,
    "pad": _pad,
    "reduce_sum": lambda step, x: x.sum(tuple(_param(step, "axes"))),
    "reshape": _reshape,
    "select_n": lambda step, which, *cases: np.choose(which, cases),
    "slice": _slice,
    "split": lambda step, x: np.split(
        x, np.cumsum(_param(step, "sizes"))[:-1], _param(step, "axis")
    ),
    "squeeze": _reshape,
    "transpose": lambda step, x: x.transpose(_param(step, "permutation")),
}
