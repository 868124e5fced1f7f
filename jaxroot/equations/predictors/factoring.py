"""Finding the linear predictors in a traced H.

Most equations meet θ through a few dot products and return a few rows of data, each times a number:

    ηⱼ = xⱼ·βⱼ(θ)        cₜ = cₜ(row, η)        H = Λ(θ; x₁⊗c₁, x₂⊗c₂, …)

where Λ is affine in its terms and the same for every row. Then a mean over rows passes through Λ,
and every sum is a matrix product. This module only reads the graph; `products` does the sums.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from jaxroot.core.arrays import Array
from jaxroot.core.tracing.graph import Graph, Node, Step

# The operands in which a primitive is jointly linear; None for all of them.
_LINEAR: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(["add", "add_any", "sub", "neg", "concatenate", "stack", "pad", "rev", "copy"]),
    **dict.fromkeys(["reshape", "transpose", "squeeze", "slice", "split", "convert_element_type"]),
    "optimization_barrier": None,
    **dict.fromkeys(["broadcast_in_dim", "div", "gather", "dynamic_slice"], (0,)),
    **dict.fromkeys(["scatter", "scatter-add"], (0, 2)),
    "dynamic_update_slice": (0, 1),
}
_PICKS = "slice", "dynamic_slice", "gather", "split", "reshape", "squeeze"
# A long chain of additions is not worth following, and can branch without end.
_MAX_VISITS = 200


class LinearPredictor(NamedTuple):
    """`value` = `design` · `coefficients`; with no design, a function of θ that rows use as is."""

    value: Node
    design: Node | None
    coefficients: Node
    transposed: bool = False


class Multiplier(NamedTuple):
    """A number for each row that multiplies or divides a term."""

    node: Node
    divides: bool = False


class Term(NamedTuple):
    """`design` ⊗ (`base` × `factors`), where a missing part is 1."""

    design: Node | None
    base: Node | None
    factors: tuple[Multiplier, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.design.size if self.design else 1, self.base.size if self.base else 1

    @property
    def parts(self) -> list[Node]:
        return [factor.node for factor in self.factors] + ([self.base] if self.base else [])


# A part of Λ: from the values that all rows share, and the means of the terms.
Assemble = Callable[[Mapping[Node, Array], Sequence[Array]], Array]


class Factoring:
    """The predictors and terms of a graph whose inputs end with a row's leaves and then θ."""

    def __init__(self, graph: Graph, row_leaves: int) -> None:
        self.graph = graph
        self.row = graph.inputs[-1 - row_leaves : -1]
        self.on_row = graph.reached_from(self.row)
        self.on_theta = graph.reached_from(graph.inputs[-1:])
        self._shared = graph.reached_from(graph.inputs) - self.on_row
        self._visits = 0
        self.terms: list[Term] = []
        self.shared: list[Node] = []  # what Λ reads besides the terms
        self.assemble = self._expand(graph.outputs[0], ())
        self.dots = [dot for step in graph.steps if (dot := self._as_dot(step.outputs))]
        parts = [node for term in self.terms for node in term.parts]
        self.predictors = self._predictors_of(parts)
        # Slopes pass through whatever lies between the predictors and c, so rows compute that.
        cut = {predictor.value for predictor in self.predictors}
        between = (graph.needs(parts, cut) - cut) & self.on_theta
        self._shared -= {node for node in between if node.is_float}

    @functools.cached_property
    def row_stage(self) -> frozenset[Node]:
        """What c and the loss are computed from, given each η and what all the rows share."""
        wanted = [node for term in self.terms for node in term.parts] + self.graph.outputs[1:]
        return self.graph.needs(wanted, self._shared | {dot.value for dot in self.dots})

    @functools.cached_property
    def row_leaves(self) -> list[Node]:
        """The leaves that the row stage reads."""
        return [node for node in self.row if node in self.row_stage]

    @functools.cached_property
    def handed_on(self) -> list[Node]:
        """The shared values that the row stage reads, or takes slopes in."""
        wanted = self.row_stage | {predictor.value for predictor in self.predictors}
        return sorted(wanted & self._shared, key=lambda node: node.number)

    @functools.cached_property
    def designs(self) -> set[Node]:
        return {part.design for part in (*self.terms, *self.dots) if part.design}  # type: ignore[attr-defined]

    @functools.cached_property
    def designs_are_leaves(self) -> bool:
        """Whether the designs are arrays of the data, which H uses in no other way."""
        plain = all(node in self.row and self.only_in_products(node) for node in self.designs)
        return plain and bool(self.dots)

    def depends(self, term: Term, predictor: LinearPredictor) -> bool:
        return predictor.value in self.graph.needs(term.parts, (p.value for p in self.predictors))

    def only_in_products(self, leaf: Node) -> bool:
        """Whether a leaf of the row is used as a design and in no other way, so can be sparse."""
        wanted = [design for design in self.designs if design is not leaf]
        wanted += [node for term in self.terms for node in term.parts] + self.graph.outputs[1:]
        return leaf not in self.graph.needs(wanted, (dot.value for dot in self.dots))

    def _is_design(self, node: Node) -> bool:
        is_data = node in self.on_row and node not in self.on_theta
        return is_data and len(node.shape) == 1 and node.size > 1 and node.is_float

    def _as_dot(self, outputs: list[Node]) -> LinearPredictor | None:
        """Recognise `x @ β` and `sum(x * β)`."""
        if len(outputs) != 1 or (step := outputs[0].step) is None:
            return None
        product = step.inputs[0].step if step.inputs else None
        if step.name == "dot_general":
            (left, right), (batch, _) = step.eqn.params["dimension_numbers"]
            if batch or len(left) != 1:
                return None
            operands, axes = step.inputs, (left[0], right[0])
        elif step.name == "reduce_sum" and product and product.name == "mul":
            operands, axes = product.inputs, (0, 0)
            if operands[0].shape != operands[1].shape or outputs[0].shape:
                return None
        else:
            return None
        for x, beta, axis in [(*operands, axes[1]), (*operands[::-1], axes[0])]:
            if self._is_design(x) and beta not in self.on_row and len(beta.shape) <= 2:
                return LinearPredictor(outputs[0], x, beta, transposed=axis == 1)
        return None

    def _predictors_of(self, parts: list[Node]) -> list[LinearPredictor]:
        """Every way in which θ reaches `parts`.

        Those with no design are what the rows read; or, if that is less, the entries of θ that it
        is made from, as when a density takes several functions of one scale.
        """
        dots, entries = {dot.value: dot for dot in self.dots}, {self.graph.inputs[-1]}
        varying = self.on_theta | self.on_row
        for step in (step for step in self.graph.steps if step.name in _PICKS):
            if step.inputs[0] in entries and varying.isdisjoint(step.inputs[1:]):
                entries.update(step.outputs)
        # A boolean or an integer has no slope, so the floats that it comes from stand in for it.
        read = {node for node in self.on_theta - self.on_row if node.is_float}
        ends = dots.keys() | read, dots.keys() | entries
        cuts = (self.graph.needs(parts, end) & end & self.on_theta for end in ends)
        found = min(cuts, key=lambda cut: sum(node.size for node in cut))
        return [
            dots.get(node) or LinearPredictor(node, None, node)
            for node in sorted(found, key=lambda node: node.number)
        ]

    def _expand(self, node: Node, factors: tuple[Multiplier, ...]) -> Assemble:
        """Write `node` × `factors` as Λ of some terms, which are added to `self.terms`."""
        if node not in self.on_row:
            return self._shared_times(node, factors)
        self._visits += 1
        before = len(self.terms)
        if node.size > 1 and node.is_float and self._visits < _MAX_VISITS:
            assemble = (
                self._as_scaled(node, factors)
                or self._as_outer(node, factors)
                or self._as_linear(node, factors)
                or self._as_design(node, factors)
            )
            if assemble and any(term.design for term in self.terms[before:]):
                return assemble
        # Splitting a sum that holds no design gains nothing, and loses digits.
        del self.terms[before:]
        return self._term(Term(None, node, factors), node.shape)

    def _term(self, term: Term, shape: tuple[int, ...], transposed: bool = False) -> Assemble:
        index = len(self.terms)
        self.terms.append(term)
        return lambda _, means: (means[index].T if transposed else means[index]).reshape(shape)

    def _shared_times(self, node: Node, factors: tuple[Multiplier, ...]) -> Assemble:
        self.shared.append(node)
        if not factors:
            return lambda shared, _: shared[node]
        scale = self._term(Term(None, None, factors), ())
        return lambda shared, means: shared[node] * scale(shared, means)

    def _as_design(self, node: Node, factors: tuple[Multiplier, ...]) -> Assemble | None:
        if factors and self._is_design(node):
            return self._term(Term(node, None, factors), node.shape)
        return None

    def _as_scaled(self, node: Node, factors: tuple[Multiplier, ...]) -> Assemble | None:
        """Recognise an array times, or over, one number of the row."""
        orders = [(0, 1), (1, 0)] if _is_product(node) else [(0, 1)] if _is(node, "div") else []
        for i, j in orders:
            assert node.step
            array, number = node.step.inputs[i], _unstretched(node.step.inputs[j])
            if number.size == 1 and number in self.on_row and array.size == node.size:
                inner = self._expand(array, (*factors, Multiplier(number, _is(node, "div"))))
                return lambda shared, means: inner(shared, means).reshape(node.shape)
        return None

    def _as_outer(self, node: Node, factors: tuple[Multiplier, ...]) -> Assemble | None:
        """Recognise the outer product of a design and a short vector."""
        if not (node.step and _is_product(node) and len(node.shape) == 2):
            return None
        first, second = node.step.inputs
        if _is(node, "mul"):
            if first.shape == (1, node.shape[1]):
                first, second = second, first
            if (first.shape, second.shape) != ((node.shape[0], 1), (1, node.shape[1])):
                return None
        first, second = _unstretched(first), _unstretched(second)
        if (first.size, second.size) != node.shape:
            return None
        for x, other in sorted([(first, second), (second, first)], key=lambda pair: -pair[0].size):
            if self._is_design(x):
                return self._term(Term(x, other, factors), node.shape, transposed=x is not first)
        return None

    def _as_linear(self, node: Node, factors: tuple[Multiplier, ...]) -> Assemble | None:
        """Pass through a step that is linear in everything that differs between rows."""
        step = node.step
        # Centred or otherwise derived data is better used as a design than taken apart.
        if step is None or (self._is_design(node) and step.name != "neg"):
            return None
        varying = [i for i, operand in enumerate(step.inputs) if operand in self.on_row]
        if step.name in ("mul", "dot_general") and len(varying) == 1:
            linear: Sequence[int] = varying
        elif step.name in _LINEAR:
            linear = _LINEAR[step.name] or range(len(step.inputs))
        else:
            return None
        if factors and not _maps_zero_to_zero(step):
            return None
        if not set(varying) <= set(linear) or not all(step.inputs[i].is_float for i in linear):
            return None
        parts = [self._expand(n, factors if i in linear else ()) for i, n in enumerate(step.inputs)]

        def assemble(shared: Mapping[Node, Array], means: Sequence[Array]) -> Array:
            operands = [
                jnp.asarray(part(shared, means), operand.aval.dtype)
                for part, operand in zip(parts, step.inputs, strict=True)
            ]
            return step.apply(operands)[step.outputs.index(node)]

        return assemble


factor = functools.lru_cache(maxsize=64)(Factoring)


def _is(node: Node, name: str) -> bool:
    return node.step is not None and node.step.name == name


def _maps_zero_to_zero(step: Step) -> bool:
    """A gather that fills is only affine, so a row's factor cannot move inside it."""
    fills = step.name == "gather" and step.eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP
    return (
        not fills
        or step.eqn.params["fill_value"] in (0, None)
        or math.isnan(step.eqn.params["fill_value"])
    )


def _is_product(node: Node) -> bool:
    """A multiplication, or the dot product over no axis that `grad` writes for one."""
    if node.step and node.step.name == "dot_general":
        (contracted, _), (batch, _) = node.step.eqn.params["dimension_numbers"]
        return not contracted and not batch
    return _is(node, "mul")


def _unstretched(node: Node) -> Node:
    """Look behind steps that add axes of length 1 to a vector, or that repeat a single number."""
    while node.step and node.step.name in ("broadcast_in_dim", "reshape"):
        source = node.step.inputs[0]
        if source.size != 1 and source.shape != (node.size,):
            break
        node = source
    return node
