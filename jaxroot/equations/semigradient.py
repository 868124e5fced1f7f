"""Whether `stop_gradient` changes the gradient of a loss.

Round a temporal-difference target it does. Round the largest logit of a softmax it does not. Only
values tell the two apart, and a traced solve has none, so both gradients are found at fixed probes.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.tracing.graph import Graph, Node, trace
from jaxroot.core.tracing.interpreter import interpreted

_PROBES = 8


def is_semigradient(loss: Callable[[PyTree], Array], theta: PyTree) -> bool:
    """True if in doubt: a solver can do without a loss, but is misled by a wrong one."""
    graph = trace(loss, theta).graph
    if not _uses(graph, "stop_gradient"):
        return False
    # A loop might never end on a probe.
    return _uses(graph, "while") or _gradients_differ(graph, len(jax.tree.leaves(theta)))


def _uses(graph: Graph, name: str) -> bool:
    return any(
        step.name == name or any(_uses(inner, name) for inner in step.inner_graphs())
        for step in graph.steps
    )


@functools.lru_cache(maxsize=64)
def _gradients_differ(graph: Graph, leaves: int) -> bool:
    rng, verdicts = np.random.default_rng(0), []
    for number in range(_PROBES):
        with jax.core.eval_context():
            inputs = [_probe(node, rng, number) for node in graph.inputs]
            given, true = _gradients(inputs[:-leaves], inputs[-leaves:], graph=graph)
        if np.isfinite([given, true]).all():
            eps = np.finfo(given.dtype).eps
            verdicts.append(abs(given - true).max() > eps**0.5 * abs(true).max() + 100 * eps)
    return any(verdicts) or not verdicts


def _probe(node: Node, rng: np.random.Generator, number: int) -> Array:
    """Half of the probes are in (0, 1), where logarithms are defined. Flags take both values."""
    dtype, values = node.aval.dtype, rng.uniform(size=node.shape)
    if not isinstance(dtype, np.dtype):  # a random key
        return jnp.zeros(node.shape, dtype)
    if not node.is_float:
        return np.asarray(values < 0.5 if number > 1 else np.full(node.shape, number), dtype)
    # Small weights keep a network's units from saturating.
    return np.asarray(values if number % 2 else (4 * values - 2) / node.size**0.5, dtype)


@interpreted
def _gradients(others: list[Array], theta: list[Array], *, graph: Graph) -> list[Array]:
    def loss(theta: list[Array]) -> Array:
        given = dict(zip(graph.inputs, others + theta, strict=True))
        return graph.evaluate(graph.outputs, given)[0]

    slopes = (jax.grad(f)(theta) for f in (loss, trace(loss, theta, unblock_gradients=True).inline))
    return [jnp.concatenate([leaf.ravel() for leaf in slope]) for slope in slopes]
