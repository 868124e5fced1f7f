"""Solving a stack block by block, each after the ones that it reads."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.equations.equation import Equation
from jaxroot.equations.graph import Node, Traced, trace
from jaxroot.equations.parameters import Layout
from jaxroot.equations.problem import WIDE, Problem
from jaxroot.equations.smoothing import equation_arguments
from jaxroot.methods.base import Method, settings, static
from jaxroot.numerics.arrays import put, xp
from jaxroot.numerics.control import is_traced, on_host, when
from jaxroot.solving import history
from jaxroot.solving.plans import Automatic
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome, Status


class Block(NamedTuple):
    """Its equation is the companion "/name/", and its own companions follow that prefix."""

    name: str
    built_in: bool
    unique: bool
    places: range = range(0)  # in the flat θ


@settings
@dataclass(frozen=True)
class InOrder(Method):
    methods: tuple[Any, ...] = ()  # for each block; None leaves the choice open
    blocks: tuple[Block, ...] = static(())

    def bind(self, layout: Layout) -> Method:
        layouts = [layout_of(layout, block.name) for block in self.blocks]
        ends = itertools.pairwise([0, *itertools.accumulate(own.size for own in layouts)])
        return InOrder(
            tuple(m and m.bind(own) for m, own in zip(self.methods, layouts, strict=True)),
            tuple(b._replace(places=range(*e)) for b, e in zip(self.blocks, ends, strict=True)),
        )


def layout_of(layout: Layout, name: str) -> Layout:
    shapes = [jax.ShapeDtypeStruct(shape, layout.dtype) for shape in layout.shapes]
    return Layout.of(layout.tree.unflatten(shapes)[name], layout.dtype)


def solve_in_order(
    find: Callable[..., Outcome], problem: Problem, start: Array, method: InOrder, limits: Limits
) -> Outcome:
    """A is block triangular, so θ is a checked root of the whole once each stage has one."""

    def advance(stage: list[Block], outcome: Outcome) -> Outcome:
        places = np.concatenate([block.places for block in stage])
        own = method.methods[method.blocks.index(stage[0])] or Automatic()
        budget = None if limits.max_steps is None else limits.max_steps - on_host(outcome.steps)
        watch: Any = _Within(limits.watch, outcome, places)
        part = _restricted(problem, stage, outcome.theta)
        theta = on_host(outcome.theta)[places]
        return _merged(outcome, find(part, theta, own, Limits(limits.tol, budget, watch)), places)

    zero, record = np.zeros((), start.dtype), history.empty()
    notes = {"definite": np.True_}
    outcome = Outcome(start, np.int32(0), zero, np.int32(0), np.float32(0), record, start, notes)
    for stage in _stages(problem, method.blocks):
        going = on_host(outcome.status) == Status.CONVERGED
        outcome = when(going, functools.partial(advance, stage, outcome), outcome)
    return outcome


def _stages(problem: Problem, blocks: tuple[Block, ...]) -> Iterator[list[Block]]:
    """Hand-written blocks that are ready at the same time, or that read each other, go together."""
    reads = np.eye(len(blocks), dtype=bool)
    for i, block in enumerate(blocks):
        for places in _reads(problem.companions[f"/{block.name}/"]).values():
            reads[i] |= [places.start in other.places for other in blocks]
    for _ in blocks:
        reads = reads @ reads
    left = np.ones(len(blocks), bool)
    while left.any():
        ready = left & ~(reads & ~reads.T & left).any(axis=1)
        left &= ~ready
        chosen = list(itertools.compress(blocks, ready))
        yield from ([block] for block in chosen if block.built_in)
        if together := [block for block in chosen if not block.built_in]:
            yield together


def _reads(function: Traced) -> dict[Node, range]:
    """The leaves of θ that a function uses: `Layout.unflatten` cuts each one out as a slice."""
    graph = function.graph
    theta, needed = graph.inputs[-1], graph.needs(graph.outputs)
    steps = [step for step in graph.steps if theta in step.inputs and step.outputs[0] in needed]
    if any(step.name != "slice" for step in steps) or theta in graph.outputs:
        return {theta: range(theta.size)}
    cuts = [(step.outputs[0], step.eqn.params) for step in steps]
    return {node: range(*p["start_indices"], *p["limit_indices"]) for node, p in cuts}


def _restricted(problem: Problem, stage: list[Block], theta: Array) -> Problem:
    """The problem in one stage's parameters, with the others held at `theta`."""
    places = [place for block in stage for place in block.places]
    row, _ = equation_arguments(problem.equation)

    def held(functions: list[Traced], theta: Array, row: list[Array], own: Array) -> Any:
        def cut(span: range) -> Array:
            if not span or span.start not in places:
                return theta[span.start : span.stop]
            return own[places.index(span.start) :][: len(span)]

        results = []
        for function in functions:
            given = dict(zip(function.graph.inputs, function.constants + row, strict=False))
            given |= {node: cut(span) for node, span in _reads(function).items()}
            outputs = function.graph.evaluate(function.graph.outputs, given)
            results.append(function.result.unflatten(outputs))
        return results[0] if len(results) == 1 else (jnp.concatenate([r[0] for r in results]),)

    def traced(*names: str) -> Traced:
        function = jax.tree_util.Partial(held, [problem.companions[n] for n in names], theta)
        return trace(function, row, jax.ShapeDtypeStruct((len(places),), theta.dtype))

    prefixes = [f"/{block.name}/" for block in stage]
    own = [n for n in problem.companions if n.startswith(prefixes[0]) and n != prefixes[0]]
    return replace(
        problem,
        equation=Equation(traced(*prefixes), problem.equation.sparse),
        companions={name.removeprefix(prefixes[0]): traced(name) for name in own},
        unique=stage[0].unique,
        diagonal=len(places) > WIDE,
    )


def _merged(whole: Outcome, part: Outcome, places: np.ndarray) -> Outcome:
    whole, part = on_host((whole, part))
    passes, notes = whole.passes + part.passes, {"jumps": True} if part.notes.get("jumps") else {}
    return Outcome(
        theta=put(whole.theta, places, part.theta),
        status=part.status.astype(np.int32),
        residual=xp.maximum(whole.residual, part.residual),
        steps=whole.steps + part.steps,
        passes=passes,
        history=history.append(whole.history, passes, part.residual),
        blame=put(xp.zeros_like(whole.theta), places, part.blame),
        notes=notes | {"definite": whole.may_be_minimum & part.may_be_minimum},
    )


@dataclass(frozen=True)
class _Within:
    """Shows a `Watch` the whole θ while one stage moves."""

    watch: Any
    before: Outcome
    places: np.ndarray

    def update(self, theta: Any, steps: Any, passes: Any, residual: Any, rows: Any) -> None:
        if not is_traced((theta, self.before)):
            whole = np.array(self.before.theta)
            whole[self.places] = theta
            steps, passes = (
                int(self.before.steps) + int(steps),
                float(self.before.passes) + float(passes),
            )
            self.watch.update(whole, steps, passes, residual, rows)
