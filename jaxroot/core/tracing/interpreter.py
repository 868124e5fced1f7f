"""Running a small traced function in NumPy.

XLA takes a tenth of a second to compile a few slices and sums, which NumPy does in a thousandth of
that. A function with a step that has no rule is compiled instead.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree, put
from jaxroot.core.control import on_host
from jaxroot.core.tracing.graph import Graph, Node, Step
from jaxroot.core.tracing.programs import KEPT, compiled, precisely

T = TypeVar("T")
P = ParamSpec("P")

_FOLDED = 2**13  # numbers in a constant that is worked out once, and kept
Rule: TypeAlias = Callable[..., Array]  # from a step's operands to its result

_SAME_NAME = "add abs sqrt square exp expm1 log log1p sign sin cos tanh floor"
_PLAIN: dict[str, Rule] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"eq": np.equal, "gt": np.greater, "ge": np.greater_equal},
    **{"ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite},
    **{"pow": np.power, "asinh": np.arcsinh},
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], np.asarray),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,
    "erf": lambda x: scipy.special.erf(x),  # which is slow to import
    "erfc": lambda x: scipy.special.erfc(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "optimization_barrier": lambda *values: values,
    "polynomial": lambda x, *c: functools.reduce(lambda total, one: total * x + one, c[::-1]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_REDUCTIONS: dict[str, np.ufunc] = {
    **{"reduce_sum": np.add, "reduce_and": np.bitwise_and, "reduce_or": np.bitwise_or},
    **{"reduce_max": np.maximum, "reduce_min": np.minimum},
}


def interpreted(function: Callable[P, T]) -> Callable[P, T]:
    """Like `compiled`, for concrete arguments. Results are NumPy's, and may be views of them."""

    @functools.wraps(function)
    def call(*args: P.args, **static: P.kwargs) -> T:
        if program := in_numpy(function, *args, **static):
            return program(*args)
        return on_host(compiled(function)(*args, **static))

    return call


def in_numpy(
    function: Callable[..., T], /, *args: PyTree, **static: object
) -> Callable[..., T] | None:
    """`function` for arguments of these shapes, if every step has a rule."""
    leaves, tree = jax.tree.flatten(args)
    kinds: PyTree = tuple(
        (x.shape, x.dtype) if hasattr(x, "shape") else type(np.asarray(x).item()) for x in leaves
    )
    return _program(function, tree, kinds, tuple(static.items()), jax.config.jax_enable_x64)


@functools.lru_cache(maxsize=KEPT)
@precisely
def _program(
    function: Callable[..., T], tree: PyTree, kinds: PyTree, static: PyTree, x64: bool
) -> Callable[..., T] | None:
    def flat(*leaves: Array) -> T:
        return function(*tree.unflatten(leaves), **dict(static))

    def example(kind: PyTree) -> Array:
        if not isinstance(kind, tuple):
            return kind()
        return jax.ShapeDtypeStruct(kind[0], jax.dtypes.canonicalize_dtype(kind[1]))

    closed, result = jax.make_jaxpr(flat, return_shape=True)(*map(example, kinds))
    if not (run := _runner(closed)):
        return None
    structure = jax.tree.structure(result)

    def call(*args: PyTree) -> T:
        with np.errstate(all="ignore"):
            return jax.tree.unflatten(structure, [x[()] for x in run(*jax.tree.leaves(args))])

    return call


def _runner(closed: PyTree) -> Rule | None:
    """From a closed jaxpr's arguments to a list of its results."""
    graph = Graph(closed.jaxpr, order=0)
    needed = graph.needs(graph.outputs)
    if not all(isinstance(n.aval.dtype, np.dtype) and n.aval.dtype.kind in "biuf" for n in needed):
        return None
    fixed = dict(zip(graph.inputs, closed.consts, strict=False))
    arguments = [node if node in needed else None for node in graph.inputs[len(fixed) :]]
    fixed |= {node: node.literal for node in needed if node.literal is not None}
    fixed = {node: np.asarray(x, node.aval.dtype) for node, x in fixed.items() if node in needed}
    rules: dict[Step, Rule] = {}
    for step in (step for step in graph.steps if not needed.isdisjoint(step.outputs)):
        is_call = step.name == "custom_jvp_call"
        if not (rule := _runner(step.eqn.params["call_jaxpr"]) if is_call else rule_for(step)):
            return None
        if fixed.keys() >= set(step.inputs) and all(n.size <= _FOLDED for n in step.outputs):
            _apply(step, rule, fixed)
        else:
            rules[step] = rule
    last_use = {node: step for step in rules for node in step.inputs if node not in graph.outputs}
    spent = {step: {node for node in step.inputs if last_use.get(node) is step} for step in rules}

    def run(*given: Array) -> list[Array]:
        pairs = zip(arguments, given, strict=True)
        values = fixed | {node: np.asarray(x, node.aval.dtype) for node, x in pairs if node}
        for step, rule in rules.items():
            _apply(step, rule, values)
            for node in spent[step]:
                del values[node]
        return [values[node].copy() if node in fixed else values[node] for node in graph.outputs]

    return run


def _apply(step: Step, rule: Rule, values: dict[Node, Array]) -> None:
    found = rule(*[values[node] for node in step.inputs])
    found = found if step.eqn.primitive.multiple_results else [found]
    for node, value in zip(step.outputs, found, strict=True):
        values[node] = np.asarray(value, node.aval.dtype)


def rule_for(step: Step) -> Rule | None:
    """A primitive in NumPy. `_apply` casts each result to its type."""
    kinds = [node.aval.dtype.kind for node in (*step.inputs, *step.outputs)]
    # NumPy does not widen before it multiplies, or saturate a float that it makes whole.
    saturates = step.name == "convert_element_type" and kinds[0] == "f" and kinds[1] in "iu"
    if saturates or step.eqn.params.get("out_dtype") is not None:
        return None
    if step.name in _REDUCTIONS and step.inputs[0].size:
        return lambda x: _REDUCTIONS[step.name].reduce(x, tuple(step.eqn.params["axes"]))
    if step.name in _SHAPED:
        return _SHAPED[step.name](step)
    rule, shape = _PLAIN.get(step.name), step.outputs[0].shape
    if isinstance(rule, np.ufunc) and shape[1:] and shape[0] > shape[-1]:
        return functools.partial(rule, order="F")  # its inner loop is then the long one
    return rule


def _bitcast(step: Step) -> Rule:
    (result,) = step.outputs
    return lambda x: np.ravel(x).view(result.aval.dtype).reshape(result.shape)


def _broadcast(step: Step) -> Rule:
    (source,), (result,) = step.inputs, step.outputs
    axes = step.eqn.params["broadcast_dimensions"]
    sizes, order = dict(zip(axes, source.shape, strict=True)), np.argsort(axes)
    thin = [sizes.get(axis, 1) for axis in range(len(result.shape))]
    if source.size == result.size:
        return lambda x: x.transpose(order).reshape(thin)
    return lambda x: np.broadcast_to(x.transpose(order).reshape(thin), result.shape)


def _dot(step: Step) -> Rule:
    (x, y), (contracted, batched) = step.inputs, step.eqn.params["dimension_numbers"]
    left = list(string.ascii_lowercase[: len(x.shape)])
    right = list(string.ascii_uppercase[: len(y.shape)])
    for i, j in [*zip(*contracted, strict=True), *zip(*batched, strict=True)]:
        right[j] = left[i]
    free = [axis for axis in left + right if (left + right).count(axis) == 1]
    subscripts = "{},{}->{}".format(
        *map("".join, (left, right, [left[i] for i in batched[0]] + free))
    )
    dtype, by_blas = step.outputs[0].aval.dtype, x.size * y.size > 2**19 and not batched[0]
    return lambda *pair: np.einsum(
        subscripts, *(np.asarray(one, dtype) for one in pair), optimize=by_blas
    )


def _window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    """XLA moves one that would reach past an end."""
    firsts = [max(min(int(i), n - k), 0) for i, n, k in zip(starts, x.shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_slice(step: Step) -> Rule:
    return lambda x, *starts: x[_window(x, starts, step.outputs[0].shape)]


def _dynamic_update_slice(step: Step) -> Rule:
    return lambda x, part, *starts: put(x, _window(x, starts, part.shape), part)


def _integer_pow(step: Step) -> Rule:
    """By products, as XLA does it. NumPy's `**` is many times slower, but for a square."""

    def power(x: Array, count: int) -> Array:
        if count < 0:
            return 1 / power(x, -count)
        return x**count if count < 3 else power(x * x, count // 2) * x ** (count % 2)

    return lambda x: power(x, step.eqn.params["y"])


def _iota(step: Step) -> Rule:
    shape, axis = step.outputs[0].shape, step.eqn.params["dimension"]
    return lambda: np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)


def _pad(step: Step) -> Rule:
    lows, highs, gaps = np.reshape(step.eqn.params["padding_config"], (-1, 3)).T
    before, wanted = np.maximum(lows, 0), step.outputs[0].shape
    shape = wanted + before - lows + np.maximum(-highs, 0)
    own = tuple(map(slice, before, before + step.inputs[0].shape * (gaps + 1), gaps + 1))
    kept = tuple(map(slice, before - lows, before - lows + wanted))

    def pad(x: Array, fill: Array) -> Array:
        whole = np.full(shape, fill)
        whole[own] = x
        return whole[kept]

    return pad


def _reshape(step: Step) -> Rule:
    order = step.eqn.params.get("dimensions") if step.name == "reshape" else None
    shape = step.outputs[0].shape
    return lambda x: (x if order is None else x.transpose(order)).reshape(shape)


def _select(step: Step) -> Rule:
    if step.inputs[0].aval.dtype == bool and len(step.inputs) == 3:
        return lambda flag, no, yes: np.where(flag, yes, no)
    return lambda which, *cases: np.choose(which, cases, mode="clip")


def _slice(step: Step) -> Rule:
    starts, stops, strides = map(step.eqn.params.get, ["start_indices", "limit_indices", "strides"])
    index = tuple(map(slice, starts, stops, strides or [1] * len(starts)))
    return lambda x: x[index]


def _split(step: Step) -> Rule:
    ends = np.cumsum(step.eqn.params["sizes"])[:-1]
    return lambda x: np.split(x, ends, step.eqn.params["axis"])


_SHAPED: dict[str, Callable[[Step], Rule]] = {
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda step: lambda *parts: np.concatenate(parts, step.eqn.params["dimension"]),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": lambda step: lambda *parts: np.stack(parts, step.eqn.params["axis"]),
    "transpose": lambda step: lambda x: x.transpose(step.eqn.params["permutation"]),
    "unstack": lambda step: lambda x: np.moveaxis(x, step.eqn.params["axis"], 0),
}
