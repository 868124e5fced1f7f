"""The steps of a traced H at which it might jump, and H with those steps smoothed.

An indicator is a comparison or a `sign` that depends on both the row and θ. It turns where its gap
g(row, θ) crosses zero. Smoothing takes it to be on with probability K(g/h), and averages what
follows over on and off. Whether H really jumps there is a question for `probing`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.tracing.derivatives import inner_jaxprs
from jaxroot.core.tracing.graph import Graph, Node, Step
from jaxroot.equations.equation import Equation

Kernel = Callable[[Array], Array]

# The sign of (first operand − second) on the side where the step is on.
_SIDES = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "sign": 1}
_STAIRS = {"floor", "ceil", "round", "rem", "sort", "top_k"}
_EXTREMES = {"max", "min", "reduce_max", "reduce_min"}
_POINTS = {"eq", "ne", "is_finite"}  # these differ only on a set of measure zero
# An array of indicators can be followed through these steps; a single one through any.
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"}
_ELEMENTWISE = {"select_n", "convert_element_type", "and", "or", "not", "xor", "eq", "ne", "copy"}
_ELEMENTWISE |= {"add", "sub", "mul", "neg", "abs", "max", "min", *_SIDES}
_MOST_AT_ONCE = 5  # a step is evaluated for every combination of the indicators that reach it


class _Undecided(NamedTuple):
    """A boolean or integer, for each way that some indicators could fall."""

    chances: dict[Hashable, Array]
    values: dict[tuple[bool, ...], Array]

    def given(self, fallen: Mapping[Hashable, bool]) -> PyTree:
        return self.values[tuple(fallen[key] for key in self.chances)]


class Indicators:
    """For a graph whose inputs end with a row's leaves and then θ.

    Attributes:
        steps: The indicators that can be smoothed.
        hidden: Whether H might also jump in a way that cannot be.
    """

    def __init__(self, graph: Graph, row_leaves: int) -> None:
        self.graph = graph
        on_theta = graph.reached_from(graph.inputs[-1:])
        on_row = graph.reached_from(graph.inputs[-1 - row_leaves : -1])
        live = graph.needs(graph.outputs[:1]) & on_theta & on_row
        self._live = [step for step in graph.steps if not live.isdisjoint(step.outputs)]
        moving = [s for s in self._live if any(n in on_theta and n.is_float for n in s.inputs)]
        found = [step for step in moving if _sides(step) and step.outputs[0].size]
        awkward = self._awkward(found)
        self.steps = [step for step in found if step not in awkward]
        after = graph.reached_from(step.outputs[0] for step in self.steps)
        # A test of a smoothed value would make it jump again.
        retested = any(
            step.name in (*_SIDES, "eq", "ne") and not after.isdisjoint(step.inputs)
            for step in moving
        )
        self.hidden = retested or any(_may_jump(s) for s in moving if s not in self.steps)

    @property
    def sizes(self) -> list[int]:
        return [step.outputs[0].size for step in self.steps]

    def gaps(self, inputs: Sequence[Array]) -> Array:
        """The gaps of all the indicators, end to end."""
        given = dict(zip(self.graph.inputs, inputs, strict=True))
        nodes = [node for step in self.steps for node in _sides(step)[1]]
        values = dict(zip(nodes, self.graph.evaluate(nodes, given), strict=True))
        gaps = [jnp.ravel(_gap(step, values)) for step in self.steps]
        return jnp.concatenate(gaps).astype(inputs[-1].dtype)

    def smooth(self, inputs: Sequence[Array], bandwidths: Array, kernel: Kernel) -> Array:
        """H, smoothed. An indicator whose bandwidth is zero stays sharp."""
        values: dict[Node, Array] = dict(zip(self.graph.inputs, inputs, strict=True))
        undecided: dict[Node, _Undecided] = {}
        parts = jnp.split(bandwidths, np.cumsum(self.sizes)[:-1])
        widths = dict(zip(self.steps, parts, strict=True))
        for step in self._live:
            wanted = [*step.inputs, *(_sides(step)[1] if step in widths else [])]
            values.update(zip(wanted, self.graph.evaluate(wanted, values), strict=True))
            operands = [values[node] for node in step.inputs]
            results, first = step.apply(operands), step.outputs[0]
            if step in widths:
                gap, width = _gap(step, values), widths[step].reshape(first.shape)
                chance = kernel(gap / jnp.where(width > 0, width, 1))
                if step.name == "sign":
                    results = [jnp.where(width > 0, 2 * chance - 1, *results).astype(gap.dtype)]
                else:
                    chance = jnp.where(width > 0, chance, *results)
                    sides: Any = {(on,): np.full(first.shape, on) for on in (False, True)}
                    chance = chance.reshape(()) if first.size == 1 else chance
                    undecided[first] = _Undecided({step: chance}, sides)
            elif not undecided.keys().isdisjoint(step.inputs):
                results = _branch(step, operands, results, undecided)
            values.update(zip(step.outputs, results, strict=True))
        return self.graph.evaluate(self.graph.outputs[:1], values)[0]

    def _awkward(self, found: list[Step]) -> set[Step]:
        """Those that `smooth` cannot follow as far as a float, or whose gap has no grad."""
        looped = self.graph.reached_from(
            node for step in self.graph.steps if step.name == "while" for node in step.outputs
        )
        awkward = {step for step in found if step.outputs[0] in looped}
        reaching = {step.outputs[0]: {step} for step in found if step.name != "sign"}
        for step in self._live:
            if step in found:
                continue
            indicators = set().union(*(reaching.get(node, ()) for node in step.inputs))
            if len(indicators) > _MOST_AT_ONCE:
                awkward |= indicators
            elif step.name not in _MOVES | _ELEMENTWISE:
                awkward |= {indicator for indicator in indicators if indicator.outputs[0].size > 1}
            reaching.update((node, indicators) for node in step.outputs if not node.is_float)
        return awkward


_find_indicators = functools.lru_cache(maxsize=64)(Indicators)


def indicators_of(equation: Equation) -> Indicators:
    return _find_indicators(equation.differentiated, len(equation.sparse))


def _branch(
    step: Step, operands: list[Array], sharp: list[Array], undecided: dict[Node, _Undecided]
) -> list[Array]:
    """Run a step each way. Floats are averaged; other outputs are added to `undecided`."""
    chances = {k: p for n in step.inputs if n in undecided for k, p in undecided[n].chances.items()}
    outcomes = {}
    for way in itertools.product((False, True), repeat=len(chances)):
        fallen = dict(zip(chances, way, strict=True))
        pairs = zip(step.inputs, operands, strict=True)
        outcomes[way] = step.apply(
            [undecided[n].given(fallen) if n in undecided else v for n, v in pairs]
        )
    if step.name in _MOVES:
        move = functools.partial(step.eqn.primitive.bind, **step.eqn.params)
        chances = dict(((step, k), move(p)) if p.ndim else (k, p) for k, p in chances.items())
    results = list(sharp)
    for index, node in enumerate(step.outputs):
        values = {way: outputs[index] for way, outputs in outcomes.items()}
        if node.is_float:
            results[index] = _average(values, list(chances.values()), sharp[index])
        else:
            undecided[node] = _Undecided(chances, values)
    return results


def _average(values: dict[tuple[bool, ...], Array], chances: list[Array], sharp: Array) -> Array:
    total: Scalar = 0
    for way, value in values.items():
        chance = math.prod(p if on else 1 - p for p, on in zip(chances, way, strict=True))
        # A branch may be undefined on the side where H does not use it.
        total += chance * jnp.where((chance > 0) & jnp.isfinite(value), value, sharp)
    return jnp.asarray(total, jnp.result_type(sharp))


def _sides(step: Step) -> PyTree:
    """For an indicator, its side as in `_SIDES` and the values that it compares; otherwise None."""
    if step.name in _SIDES:
        return _SIDES[step.name], step.inputs
    if step.name == "eq":  # the gradient of max(a, b) asks whether a == max(a, b)
        for own, best in (step.inputs, step.inputs[::-1]):
            if best.step and best.step.name in ("max", "min") and own in best.step.inputs:
                other = best.step.inputs[1 - best.step.inputs.index(own)]
                return 1 if best.step.name == "max" else -1, [own, other]
    return None


def _gap(step: Step, values: Mapping[Node, Array]) -> Array:
    side, (first, *second) = _sides(step)
    gap = jnp.subtract(values[first], values[second[0]]) if second else values[first]
    return jnp.broadcast_to(side * gap, step.outputs[0].shape)


def _may_jump(step: Step) -> bool:
    if not any(node.is_float for node in step.inputs):
        return False
    if step.name in _POINTS:
        makers = filter(None, (node.behind(_MOVES).step for node in step.inputs))
        return step.name == "eq" and any(maker.name in _EXTREMES for maker in makers)
    if inner_jaxprs(step.eqn):
        # JAX's own special functions select between formulas, but are continuous.
        if step.name == "custom_jvp_call" and not step.has_users_rule:
            return False
        return any(_may_jump(step) for graph in step.inner_graphs() for step in graph.steps)
    return step.name in (*_STAIRS, "sign") or not all(node.is_float for node in step.outputs)
