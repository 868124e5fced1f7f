"""Solving a stack block by block, each after the ones that it reads."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, put, xp
from jaxroot.core.control import when
from jaxroot.core.pytrees import settings
from jaxroot.core.status import Status
from jaxroot.core.tracing.graph import Node, Traced, trace
from jaxroot.equations.base import Block, Structure
from jaxroot.equations.problem import Matrices, Problem
from jaxroot.methods.base import Method
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome, recorded


@settings
@dataclass(frozen=True)
class InOrder(Method):
    """What `method=None` stands for on a stack."""


def solve_in_order(
    find: Callable[..., Outcome], problem: Problem, start: Array, limits: Limits
) -> Outcome:
    """A is block triangular, so θ is a checked root of the whole once each stage has one."""

    def advance(stage: list[Block], whole: Outcome) -> Outcome:
        places = np.concatenate([block.places for block in stage])
        outward = functools.partial(put, whole.theta, places)
        observer = limits.observer.through(outward, whole.steps, whole.passes)
        own = limits.spending(whole.steps)._replace(observer=observer)
        part = find(_restricted(problem, stage, whole.theta), whole.theta[places], None, own)
        return _merged(whole, part, places)

    outcome = Outcome.unmade(start, Status.CONVERGED)
    for stage in _stages(problem.structure.blocks):
        outcome = when(outcome.ok, functools.partial(advance, stage, outcome), outcome)
    return outcome


def _stages(blocks: tuple[Block, ...]) -> Iterator[list[Block]]:
    """Blocks that read each other go together, as do hand-written ones that are ready at once."""
    reads = np.eye(len(blocks), dtype=bool)
    for i, block in enumerate(blocks):
        for places in _reads(block.equation).values():
            reads[i] |= [places.start in other.places for other in blocks]
    for _ in blocks:
        reads = reads @ reads
    left = np.ones(len(blocks), bool)
    alone = ((reads & reads.T).sum(axis=1) == 1) & [block.built_in for block in blocks]
    while left.any():
        ready = left & ~(reads & ~reads.T & left).any(axis=1)
        left &= ~ready
        yield from ([block] for block in itertools.compress(blocks, ready & alone))
        if together := list(itertools.compress(blocks, ready & ~alone)):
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
    row, _ = problem.equation.arguments

    def held(functions: list[Traced], theta: Array, row: list[Array], own: Array) -> PyTree:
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

    def traced(*functions: Traced) -> Traced:
        function = jax.tree_util.Partial(held, list(functions), theta)
        return trace(function, row, jax.ShapeDtypeStruct((len(places),), theta.dtype))

    return replace(
        problem.with_function(traced(*(block.equation for block in stage))),
        structure=Structure() if stage[1:] else stage[0].structure.map(traced),
        matrices=Matrices.for_size(len(places)),
    )


def _merged(whole: Outcome, part: Outcome, places: np.ndarray) -> Outcome:
    passes = whole.passes + part.passes
    return whole._replace(
        theta=put(whole.theta, places, part.theta),
        status=part.status,
        residual=xp.maximum(whole.residual, part.residual),
        steps=whole.steps + part.steps,
        passes=passes,
        history=recorded(whole.history, passes, part.residual),
        blame=put(xp.zeros_like(whole.theta), places, part.blame),
        may_be_minimum=whole.may_be_minimum & part.may_be_minimum,
    )
