"""Running a small traced function in NumPy.

XLA takes a tenth of a second to compile a few slices and sums, which NumPy does in a thousandth of
that. A function with a step that has no rule is compiled instead.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import on_host
from jaxroot.core.tracing.graph import Graph, Node, Step, Traced
from jaxroot.core.tracing.primitives import Rule, rule_for, rule_for_rows
from jaxroot.core.tracing.programs import KEPT, compiled, precisely

T = TypeVar("T")
P = ParamSpec("P")

_FOLDED = 2**13  # numbers in a constant that is worked out once, and kept
_LONGEST = 128  # iterations of a loop, beyond which Python would be slower than compiling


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
    return _program(function, *_signature(args, static))


def traced_for(function: Callable[..., PyTree], /, *args: PyTree, **static: object) -> Traced:
    """A function of the package's own, traced once for arguments of these shapes."""
    return _traced(function, *_signature(args, static))


@functools.lru_cache(maxsize=KEPT)
def over_rows(graph: Graph, leaves: int) -> Rule | None:
    """Like `vmap` in the last so many inputs, but with nothing traced again.

    In between, the rows lie along the last axis, so that NumPy's inner loop is the long one.
    """
    if not (run := _run(graph, (), [False] * (len(graph.inputs) - leaves) + [True] * leaves)):
        return None

    def call(*given: Array) -> list[Array]:
        rows = [np.asarray(x).transpose(*range(1, x.ndim), 0).copy() for x in given[-leaves:]]
        with np.errstate(all="ignore"):
            found = run(*given[:-leaves], *rows)
        return [x.transpose(-1, *range(x.ndim - 1)).copy() for x in found]

    return call


def _signature(args: PyTree, static: dict[str, object]) -> tuple[PyTree, ...]:
    leaves, tree = jax.tree.flatten(args)
    kinds = tuple(
        (x.shape, x.dtype) if hasattr(x, "shape") else type(np.asarray(x).item()) for x in leaves
    )
    return tree, kinds, tuple(static.items()), jax.config.jax_enable_x64


@functools.lru_cache(maxsize=KEPT)
@precisely
def _traced(
    function: Callable[..., PyTree], tree: PyTree, kinds: PyTree, static: PyTree, x64: bool
) -> Traced:
    def flat(*leaves: Array) -> PyTree:
        return function(*tree.unflatten(leaves), **dict(static))

    def example(kind: PyTree) -> jax.ShapeDtypeStruct | float:
        if not isinstance(kind, tuple):
            return kind()
        return jax.ShapeDtypeStruct(kind[0], jax.dtypes.canonicalize_dtype(kind[1]))

    closed, result = jax.make_jaxpr(flat, return_shape=True)(*map(example, kinds))
    return Traced(list(closed.consts), Graph(closed.jaxpr, order=0), jax.tree.structure(result))


@functools.lru_cache(maxsize=KEPT)
def _program(function: Callable[..., T], *signature: PyTree) -> Callable[..., T] | None:
    traced = _traced(function, *signature)
    if not (run := _run(traced.graph, traced.constants)):
        return None

    def call(*args: PyTree) -> T:
        with np.errstate(all="ignore"):
            return traced.result.unflatten(x[()] for x in run(*jax.tree.leaves(args)))

    return call


def _runner(closed: PyTree, mapped: Sequence[bool] = ()) -> Rule | None:
    return _run(Graph(closed.jaxpr, order=0), closed.consts, mapped)


def _run(graph: Graph, constants: Sequence[Array], mapped: Sequence[bool] = ()) -> Rule | None:
    """From the other inputs to a list of the results. If any input is `mapped`, all those are."""
    needed = graph.needs(graph.outputs)
    if not all(isinstance(n.aval.dtype, np.dtype) and n.aval.dtype.kind in "biuf" for n in needed):
        return None
    fixed = dict(zip(graph.inputs, constants, strict=False))
    arguments = [node if node in needed else None for node in graph.inputs[len(fixed) :]]
    fixed |= {node: node.literal for node in needed if node.literal is not None}
    fixed = {node: np.asarray(x, node.aval.dtype) for node, x in fixed.items() if node in needed}
    on_rows = graph.reached_from(itertools.compress(graph.inputs[len(constants) :], mapped))
    rules: dict[Step, Rule] = {}
    for step in (step for step in graph.steps if not needed.isdisjoint(step.outputs)):
        if not (rule := _rule(step, [node in on_rows for node in step.inputs])):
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
        if not on_rows:
            return [values[x].copy() if x in fixed else values[x] for x in graph.outputs]
        rows = given[mapped.index(True)].shape[-1]
        return [
            values[x] if x in on_rows else np.broadcast_to(values[x][..., None], (*x.shape, rows))
            for x in graph.outputs
        ]

    return run


def _rule(step: Step, mapped: list[bool]) -> Rule | None:
    if step.name == "custom_jvp_call":
        return _runner(step.eqn.params["call_jaxpr"], mapped)
    if any(mapped) and (rule := rule_for_rows(step, mapped)):
        return rule
    rule = _WITH_BODIES.get(step.name, rule_for)(step)
    return _by_vmap(step, mapped) if rule and any(mapped) else rule


def _by_vmap(step: Step, mapped: list[bool]) -> Rule:
    """JAX knows how to batch a gather, a scatter, a branch or a loop."""
    axes = tuple(-1 if own else None for own in mapped)
    batched = jax.vmap(lambda *values: step.apply(values), axes, -1)
    # A cache for each step, of which a graph may have more than the common one could hold.
    program = functools.lru_cache(maxsize=4)(functools.partial(_program.__wrapped__, batched))

    def rule(*given: Array) -> PyTree:
        found = (program(*_signature(given, {})) or interpreted(batched))(*given)
        return found if step.eqn.primitive.multiple_results else found[0]

    return rule


def _apply(step: Step, rule: Rule, values: dict[Node, Array]) -> None:
    found = rule(*[values[node] for node in step.inputs])
    found = found if step.eqn.primitive.multiple_results else [found]
    for node, value in zip(step.outputs, found, strict=True):
        values[node] = np.asarray(value, node.aval.dtype)


def _branch(step: Step) -> Rule | None:
    branches: PyTree = [_runner(branch) for branch in step.eqn.params["branches"]]
    return (lambda which, *given: branches[which](*given)) if all(branches) else None


def _scan(step: Step) -> Rule | None:
    closed, length = step.eqn.params["jaxpr"], step.eqn.params["length"]
    if not 0 < length <= _LONGEST or not (body := _runner(closed)):
        return None
    way = -1 if step.eqn.params["reverse"] else 1
    # What is neither scanned over nor stacked has the same shape in the body as outside it.
    carried, whole = (
        sum(node.shape == aval.shape for node, aval in zip(*pair, strict=True))
        for pair in ((step.outputs, closed.out_avals), (step.inputs, closed.in_avals))
    )
    fixed = whole - carried

    def scan(*given: Array) -> list[Array]:
        carry, outputs = list(given[fixed : fixed + carried]), []
        for k in range(length)[::way]:
            found = body(*given[:fixed], *carry, *(x[k] for x in given[fixed + carried :]))
            carry = found[:carried]
            outputs.append(found[carried:])
        return carry + [np.stack(parts) for parts in zip(*outputs[::way], strict=True)]

    return scan


_WITH_BODIES: dict[str, Callable[[Step], Rule | None]] = {"cond": _branch, "scan": _scan}
