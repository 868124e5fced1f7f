"""Rows with weights."""

from dataclasses import KW_ONLY, dataclass

import jax

from jaxroot.core.arrays import Array, PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weighted:
    """Data with a weight for each row, usable wherever data is, and as a batch of a `Stream`.

    Both kinds give the same root, but not the same standard errors. A `frequency` says how many
    identical observations a row stands for. A `sampling` weight (an inverse probability, say) says
    how much one observation matters; only ratios of them count.

    >>> data = jaxroot.Weighted(np.array([1.0, 4.0]), frequency=[2, 1])
    >>> print(jaxroot.solve(lambda x, theta: x - theta, data, 0.0).theta)
    2.0
    """

    data: PyTree
    _: KW_ONLY
    sampling: Array = None
    frequency: Array = None
