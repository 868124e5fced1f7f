"""A user's function as a graph of JAX primitives that can be compared, inspected and run in parts.

Compiled programs are looked up by what a function computes, not by which Python object it is, so a
fresh lambda compiles nothing. A function is traced on every call unless all that it can reach is
known to be unchanged, so a global that changed since the last call is not missed.
"""

import copy
import functools
import os
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import is_traced, on_host
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.derivatives import (
    along_itself,
    contains,
    inner_jaxprs,
    refuse_unsupported,
    with_forward_mode,
    without_stop_gradient,
)
from jaxroot.core.tracing.identity import SMALL, Value, identity
from jaxroot.core.tracing.programs import KEPT, compiled


@dataclass(eq=False)
class Node:
    """One value: an input, a literal, or an output of `step`."""

    aval: Any
    number: int
    step: "Step | None" = None
    literal: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def size(self) -> int:
        return self.aval.size

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.aval.dtype, weak_type=self.aval.weak_type)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)

    def behind(self, moves: Container[str]) -> "Node":
        """What it comes from through steps of these names alone."""
        return self.step.inputs[0].behind(moves) if self.step and self.step.name in moves else self


@dataclass(eq=False)
class Step:
    eqn: Any
    inputs: list[Node]
    outputs: list[Node] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def inner_graphs(self) -> list["Graph"]:
        return [Graph(jaxpr, order=0) for jaxpr in inner_jaxprs(self.eqn)]

    @property
    def has_users_rule(self) -> bool:
        """Whether it has a custom derivative that is not one of JAX's own special functions."""
        if self.name != "custom_jvp_call":
            return self.name == _REVERSE_ONLY
        sources = inner_jaxprs(self.eqn)[0].debug_info.func_src_info, self._rule_source
        return not all(_JAX_FOLDER in (source or "") for source in sources)

    @property
    def may_have_users_rule(self) -> bool:
        """`defjvps` wraps the rules that it is given, which hides whose they are."""
        is_wrapped = self.name == "custom_jvp_call" and "custom_derivatives" in self._rule_source
        return is_wrapped or self.has_users_rule

    @property
    def _rule_source(self) -> str:
        return self.eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info or ""

    def apply(self, values: Sequence[Array]) -> list[Array]:
        if self.name == _REVERSE_ONLY:
            return with_forward_mode(self._bind, values)
        if self.name == "concatenate" and len(values) >= _LONG_JOIN:
            return jax.lax.optimization_barrier(self._bind(values))
        return self._bind(values)

    def _bind(self, values: Sequence[Array]) -> list[Array]:
        if not inner_jaxprs(self.eqn):
            found = self.eqn.primitive.bind(*values, **self.eqn.params)
            return found if self.eqn.primitive.multiple_results else [found]
        # Only a jaxpr knows how to run primitives that hold functions, so wrap the step in one.
        inputs = [core.Var(node.aval) for node in self.inputs]
        outputs = [core.Var(node.aval) for node in self.outputs]
        eqn = self.eqn.replace(invars=inputs, outvars=outputs)
        about = inner_jaxprs(self.eqn)[0].debug_info._replace(arg_names=None, result_paths=None)
        jaxpr = core.Jaxpr((), inputs, outputs, [eqn], eqn.effects, about)
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))(*values)


HOLD = "hold"  # the step that stands for something computed from all the rows
_REVERSE_ONLY = "custom_vjp_call"
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# JAX joins arrays this many at a time. XLA would fuse them all, which is very slow to compile.
_LONG_JOIN = 16
_ITERATIONS = 100  # a guess at the length of a `while_loop`


class Graph(Value):
    """A jaxpr with nested `jit` calls inlined and repeated steps merged.

    Its inputs are the jaxpr's constants followed by its arguments. With `unblock_gradients`, it has
    no `stop_gradient`. Two graphs are equal only if their custom derivatives are, to `order`.
    """

    _key: Hashable
    _hash: int

    def __init__(self, jaxpr: Any, unblock_gradients: bool = False, order: int = 2) -> None:
        self.steps: list[Step] = []
        self._unblock_gradients, self._order = unblock_gradients, order
        self._seen: dict[Hashable, list[Node]] = {}
        self._needs: dict[Hashable, frozenset[Node]] = {}
        self._count = 0
        self.inputs = [self._node(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
        self.outputs = self._inline(jaxpr, self.inputs)
        self._identify()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph) or self._hash != other._hash:
            return False
        if same := self._key is other._key or self._key == other._key:
            self._key = other._key  # every pass asks again, and is then answered at once
        return same

    def with_outputs(self, outputs: list[Node]) -> "Graph":
        graph = copy.copy(self)
        graph.outputs = outputs
        graph._identify()
        return graph

    @functools.cached_property
    def work(self) -> int:
        """Roughly how many numbers the graph's loops handle, whose results do not show it."""
        total = 0
        for step in self.steps:
            times = step.eqn.params.get("length") or (_ITERATIONS if step.name == "while" else 0)
            for inner in step.inner_graphs():
                sizes = [node.size for each in inner.steps for node in each.outputs]
                total += times * max(sizes, default=0) + max(times, 1) * inner.work
        return total

    @functools.cached_property
    def holds(self) -> list[Step]:
        """The steps that stand for something of all the rows, and that the outputs need."""
        steps = [step for step in self.steps if step.name == HOLD]
        needed = self.needs(self.outputs) if steps else frozenset()
        return [step for step in steps if not needed.isdisjoint(step.outputs)]

    def needs(self, wanted: Iterable[Node], given: Iterable[Node] = ()) -> frozenset[Node]:
        """Every node that `wanted` is computed from, not looking behind the `given` ones."""
        if (key := (frozenset(wanted), frozenset(given))) not in self._needs:
            needed, stops = set(key[0]), key[1]
            for step in reversed(self.steps):
                if any(node in needed and node not in stops for node in step.outputs):
                    needed.update(step.inputs)
            self._needs[key] = frozenset(needed)
        return self._needs[key]

    def reached_from(self, sources: Iterable[Node]) -> set[Node]:
        """`sources` and every node computed from them."""
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def evaluate(self, wanted: Sequence[Node], given: Mapping[Node, Array]) -> list[Array]:
        needed = self.needs(wanted, given)
        values = {node: node.literal for node in needed if node.literal is not None} | dict(given)
        for step in self.steps:
            if any(node in needed and node not in values for node in step.outputs):
                results = step.apply([values[node] for node in step.inputs])
                for node, result in zip(step.outputs, results, strict=True):
                    values.setdefault(node, result)
        return [values[node] for node in wanted]

    def _identify(self) -> None:
        avals, outputs = (n.aval for n in self.inputs), (n.number for n in self.outputs)
        self._key = tuple(avals), tuple(self._seen), tuple(outputs)
        self._hash = hash(self._key)

    def _node(self, aval: Any, step: Step | None = None, literal: Any = None) -> Node:
        self._count += 1
        return Node(aval, self._count, step, literal)

    def _literal(self, aval: Any, value: PyTree) -> Node:
        key = (aval, _fingerprint(np.asarray(value)))
        if key not in self._seen:
            self._seen[key] = [self._node(aval, literal=value)]
        return self._seen[key][0]

    def _inline(self, jaxpr: Any, inputs: Sequence[Node]) -> list[Node]:
        nodes = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any) -> Node:
            is_literal = isinstance(atom, core.Literal)
            return self._literal(atom.aval, atom.val) if is_literal else nodes[atom]

        for eqn in jaxpr.eqns:
            results = self._add(eqn, [read(atom) for atom in eqn.invars])
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add(self, eqn: Any, inputs: list[Node]) -> list[Node]:
        if eqn.primitive.name == "stop_gradient" and self._unblock_gradients:
            return inputs
        if eqn.primitive.name == "jit":
            inner = eqn.params["jaxpr"]
            constants = zip(inner.jaxpr.constvars, inner.consts, strict=True)
            literals = [self._literal(var.aval, value) for var, value in constants]
            return self._inline(inner.jaxpr, literals + inputs)
        if eqn.primitive.name.startswith(("remat", "checkpoint")) and contains(eqn, HOLD):
            return self._inline(inner_jaxprs(eqn)[0], inputs)
        step = Step(without_stop_gradient(eqn) if self._unblock_gradients else eqn, inputs)
        step.outputs = [self._node(var.aval, step) for var in eqn.outvars]
        numbers, params = tuple(node.number for node in inputs), step.eqn.params
        key = eqn.primitive, numbers, _fingerprint(params, self._order), self._rule_of(step)
        if key not in self._seen:
            self._seen[key] = step.outputs
            self.steps.append(step)
        return self._seen[key]

    def _rule_of(self, step: Step) -> Hashable:
        """A rule may close over a value that the function does not, so it is traced as well."""
        if not (self._order and step.may_have_users_rule):
            return None
        examples = [jax.ShapeDtypeStruct(node.shape, node.aval.dtype) for node in step.inputs]
        closed_over = step.eqn.params.get("num_consts", 0)
        slopes = jax.make_jaxpr(functools.partial(along_itself, step.apply, closed_over))(examples)
        return _fingerprint(slopes, self._order - 1 if step.name != _REVERSE_ONLY else 0)


def _fingerprint(value: PyTree, order: int = 0) -> Hashable:
    """A primitive's parameter in a form that is equal from one trace to the next."""
    if isinstance(value, core.ClosedJaxpr):
        return Graph(value.jaxpr, order=order), _fingerprint([np.asarray(c) for c in value.consts])
    if isinstance(value, core.Jaxpr):
        return Graph(value, order=order)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return _fingerprint(sorted(value.items()), order)
    if isinstance(value, tuple | list):
        return tuple(_fingerprint(part, order) for part in value)
    if hasattr(value, "debug_info"):  # a custom derivative rule, wrapped anew by each trace
        return value.debug_info.func_src_info
    return value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function that can be passed through `jit`: its arrays are leaves, its graph is static."""

    constants: list[Array]
    graph: Graph = static()
    result: PyTree = static()

    def __call__(self, *args: PyTree) -> PyTree:
        # Run step by step, each primitive would be compiled by itself.
        return self.inline(*args) if is_traced(args) else on_host(_run(self, *args))

    def inline(self, *args: PyTree) -> PyTree:
        given = dict(zip(self.graph.inputs, self.constants + jax.tree.leaves(args), strict=True))
        return self.result.unflatten(self.graph.evaluate(self.graph.outputs, given))


_run = compiled(Traced.inline)


def trace(
    function: Callable[..., PyTree],
    *examples: PyTree,
    unblock_gradients: bool = False,
    order: int = 2,
    precision: str | None = "highest",
) -> Traced:
    """Trace `function` on arguments like `examples`.

    If it is a pytree, such as a `jax.tree_util.Partial`, its numbers become leaves of the result.
    An equation needs `unblock_gradients`: its root depends on its values alone, so A must be their
    true slope, whatever it holds under `stop_gradient`. `order` is that of the highest derivative
    that will be taken. `precision` is that of its matrix products; None leaves it to the device.
    """
    leaves, tree = jax.tree.flatten(function)
    numbers = {i: leaf for i, leaf in enumerate(leaves) if _is_number(leaf)}

    def call(numbers: dict[int, Array], *args: PyTree) -> PyTree:
        return jax.tree.unflatten(tree, [numbers.get(i, x) for i, x in enumerate(leaves)])(*args)

    def key() -> Hashable:
        others = [leaf for i, leaf in enumerate(leaves) if i not in numbers]
        known = identity((tree, others, structure, unblock_gradients, order, precision))
        return known and (known, kinds, tuple(numbers), jax.config.jax_enable_x64)

    given, structure = jax.tree.flatten((list(numbers.values()), examples))
    kinds = tuple(x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in given)
    kept = _traces(before) if (before := key()) else []
    if not kept:
        # A graph that recorded the caller's mesh could not run on one device's share of the rows.
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with jax.default_matmul_precision(precision), no_mesh:
            closed, result = jax.make_jaxpr(call, return_shape=True)(numbers, *examples)
        refuse_unsupported(closed.jaxpr)
        graph, constants = Graph(closed.jaxpr, unblock_gradients, order), list(closed.consts)
        # If tracing changed what the function reaches, its caller counts on that happening again.
        is_light = not is_traced(constants) and sum(map(np.size, constants)) <= SMALL
        kept = kept if is_light and before == key() else []
        kept.append(Traced(constants, graph, jax.tree.structure(result)))
    return replace(kept[0], constants=[*kept[0].constants, *numbers.values()])


@functools.lru_cache(maxsize=KEPT)
def _traces(key: Hashable) -> list[Traced]:
    """A place for the trace of the function that has this key."""
    return []


def _is_number(leaf: PyTree) -> bool:
    kinds = jax.Array | np.ndarray | np.number | float | int
    return isinstance(leaf, kinds) and not isinstance(leaf, bool)
