"""Second moments of the data, for models that need some before they can state their equation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.data.source import Source
from jaxroot.data.sparse import dense
from jaxroot.data.table import Schema
from jaxroot.equations.graph import Traced, trace


def cross_moments(source: Source, schema: Schema, function: Callable[[Any], Any]) -> Array:
    """The weighted mean of u·vᵀ, where `function(row)` gives the vectors (u, v)."""
    traced = trace(lambda leaves: function(schema.tree.unflatten(leaves)), list(schema.shapes))
    width = max(node.size for node in traced.graph.inputs + traced.graph.outputs)
    return _mean(*source.total(_sums, traced, width=width))


def _sums(batch: Batch, function: Traced) -> tuple[Array, Array]:
    u, v = jax.vmap(function)([dense(leaf) for leaf in batch.leaves])
    return (u.T * batch.weight) @ v, jnp.sum(batch.weight)


_mean = jax.jit(jnp.divide)
