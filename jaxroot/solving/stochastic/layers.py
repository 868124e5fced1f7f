"""Sums of the H of a network, with no row's own gradient ever formed.

Each layer's part of H is a product of two things that a row computes: the layer's input, and the
slope behind it. The sum of those over a batch is one larger product, as in backpropagation.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array
from jaxroot.core.pytrees import Layout
from jaxroot.core.tracing.graph import Node
from jaxroot.data.slab import Batch
from jaxroot.equations.equation import Equation
from jaxroot.equations.predictors.factoring import Factoring

_SMALL = 128
_PRODUCTS = "dot_general", "conv_general_dilated", "mul"
# Steps that a sum over rows can pass through.
_ADDING = "add", "add_any", "sub", "neg"
_MOVING = "concatenate", "reshape", "transpose", "squeeze", "rev", "optimization_barrier"
_PASSING = *_ADDING, *_MOVING, "convert_element_type"


def is_layered(equation: Equation) -> bool:
    """Whether an array of parameters multiplies something that a row computed from others."""
    return not equation.function.graph.holds and _is_layered(equation.factoring)


def is_network(equation: Equation) -> bool:
    """Layers, and so many parameters that A is slow to form, and nearly always singular."""
    return equation.size > _SMALL and is_layered(equation)


def suits(equation: Equation) -> bool:
    return not any(equation.sparse) and is_layered(equation)


def width(equation: Equation) -> int:
    """The most numbers that one row holds in a layer."""
    form = equation.factoring
    steps = (step for step in form.graph.steps if step.name in _PRODUCTS)
    return max(node.size for step in steps for node in step.inputs if node in form.on_row)


def leaves(equation: Equation) -> Layout:
    """θ as a list of the arrays that H joins to make its result."""

    def shapes(node: Node) -> list[tuple[int, ...]]:
        step = node.step
        if step and step.name in ("concatenate", "optimization_barrier"):
            return [shape for part in step.inputs for shape in shapes(part)]
        return [step.inputs[0].shape if step and step.name == "reshape" else node.shape]

    found = shapes(equation.function.graph.outputs[0])
    return Layout(jax.tree.structure([0] * len(found)), tuple(found), equation.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network(Equation):
    """An equation that `suits`, for which G and products with A go layer by layer."""

    form = None

    @classmethod
    def of(cls, equation: Equation) -> "Network":
        return cls(equation.function, equation.sparse)

    @functools.cached_property
    def value_width(self) -> int:
        return width(self)

    @property
    def jacobian_width(self) -> int:
        return self.value_width * self.size

    def value(self, batch: Batch, theta: Array) -> Array:
        return Layers(self, batch, theta).value()

    def loss(self, batch: Batch, theta: Array) -> Array:
        return Layers(self, batch, theta).loss()

    def meat_diagonal(self, batch: Batch, theta: Array) -> Array:
        return Layers(self, batch, theta).squares()


class Layers:
    """One batch of dense rows at one θ."""

    def __init__(self, equation: Equation, batch: Batch, theta: Array) -> None:
        form = equation.factoring
        self.batch, graph = batch, form.graph
        self.on_row, self.outputs = form.on_row, graph.outputs
        shared = dict(zip(graph.inputs, equation.function.constants, strict=False))
        shared[graph.inputs[-1]] = theta
        nodes = sorted(graph.needs(graph.outputs), key=lambda node: node.number)

        def evaluate(nodes: list[Node], *row: Array) -> list[Array]:
            return graph.evaluate(nodes, shared | dict(zip(form.row, row, strict=False)))

        # What no sum reads is never compiled.
        varying, common = ([n for n in nodes if (n in self.on_row) is on] for on in (True, False))
        rows = jax.vmap(functools.partial(evaluate, varying))(*batch.leaves)
        self.values = dict(zip(varying + common, rows + evaluate(common), strict=True))

    def value(self) -> Array:
        return self._sum(self.outputs[0], self.batch.weight, power=1)

    def loss(self) -> Array:
        """Of an equation that has one."""
        return self._sum(self.outputs[-1], self.batch.weight, power=1)

    def squares(self) -> Array:
        """Σ w·H². Where a weight is used twice in a row, the cross terms are left out."""
        return self._sum(self.outputs[0], self.batch.variance_weight, power=2)

    def _sum(self, node: Node, weight: Array, power: int) -> Array:
        if node not in self.on_row:
            return (jnp.sum(weight) * self.values[node] ** power).astype(node.aval.dtype)
        step = node.step
        if step and step.name in _PASSING and self._is_worth_entering(node):
            parts = [self._sum(part, weight, power) for part in step.inputs]
            if power == 2 and step.name in _ADDING:
                return functools.reduce(operator.add, parts)
            return step.apply(parts)[step.outputs.index(node)]
        if step and step.name in _PRODUCTS and self.on_row.issuperset(step.inputs):
            left, right = (self.values[part] ** power for part in step.inputs)
            if left.size < right.size:
                left = _weighted(left, weight)
            else:
                right = _weighted(right, weight)
            if step.name == "mul":
                return jnp.einsum("n...,n...->...", left, right)
            return _summed(lambda *pair: step.apply(pair)[0], left, right, node)
        return _weighted(self.values[node] ** power, weight).sum(axis=0)

    def _is_worth_entering(self, node: Node) -> bool:
        """Splitting a sum that holds no product gains nothing, and loses its cross terms."""
        step = node.step
        if step is None or node not in self.on_row or step.name in _PRODUCTS:
            return node in self.on_row and len(node.shape) > 1 and node.is_float
        return step.name in _PASSING and any(map(self._is_worth_entering, step.inputs))


@functools.lru_cache(maxsize=64)
def _is_layered(form: Factoring) -> bool:
    return any(
        all(node in form.on_theta and node.size > 1 for node in step.inputs)
        and sum(node in form.on_row for node in step.inputs) == 1
        for step in form.graph.steps
        if step.name in _PRODUCTS
    )


def _weighted(rows: Array, weight: Array) -> Array:
    return rows * weight.astype(rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))


def _summed(product: Callable[..., Array], left: Array, right: Array, like: Node) -> Array:
    """Σ product(leftᵢ, rightᵢ), as the transpose of the layer's own work on the whole batch."""

    def forward(weights: Array, one: Array) -> Array:
        return jax.linear_transpose(functools.partial(product, one), right[0])(weights)[0]

    def layer(weights: Array) -> Array:
        return jax.vmap(forward, in_axes=(None, 0))(weights, left)

    return jax.linear_transpose(layer, jax.ShapeDtypeStruct(like.shape, like.aval.dtype))(right)[0]
