"""Rows with weights.

Those of weight zero keep their places, but hold a copy of a row that counts. A weight alone cannot
remove a row, since 0 × NaN is NaN and models check every label.
"""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import frozen, known
from jaxroot.data.sparse import is_sparse

_CANDIDATES = 64  # rows among which a finite one is looked for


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
    sampling: ArrayLike | None = None
    frequency: ArrayLike | None = None


def weights_of(data: Weighted) -> dict[str, ArrayLike]:
    """Each kind that was given."""
    kinds = {"frequency": data.frequency, "sampling": data.sampling}
    return {kind: given for kind, given in kinds.items() if given is not None}


def has_weight(weights: Array) -> Array:
    """A weight that is being differentiated keeps its row, on which the derivative depends."""
    return weights != 0 if known(weights) is not None else _nonzero(weights) > 0


def stand_in(arrays: list[Array], rows: np.ndarray) -> int:
    """Which of `rows` to copy over those that are absent: a short one, and finite if possible."""
    if lengths := [np.diff(x.indptr)[rows] for x in arrays if is_sparse(x)]:
        rows = rows[np.argsort(sum(lengths), kind="stable")]
    # A search for a NaN must come upon the row that holds it, and not upon a copy.
    finite = (row for row in rows[:_CANDIDATES] if all(_is_finite(x, row) for x in arrays))
    return next(finite, rows[0])


def overwritten(array: Array, present: Array) -> Array:
    """With the first row that is present in place of the absent, under any sharding."""
    axes = tuple(range(1, array.ndim))
    keep, chosen = (jnp.expand_dims(x, axes) for x in _roles(present, frozen(array)))
    row = jnp.where(chosen, array, 0).sum(axis=0).astype(array.dtype)
    return jnp.where(keep, array, row)


def _is_finite(array: Array, row: int) -> bool:
    if array.dtype.kind != "f":
        return True
    values = array[[row]].data if is_sparse(array) else np.asarray(array[row])
    return bool(np.isfinite(values).all())


@jax.custom_jvp
def _nonzero(weights: Array) -> Array:
    return (weights != 0).astype(weights.dtype)


@_nonzero.defjvp
def _all_nonzero(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    return jnp.ones_like(primals[0]), jnp.zeros_like(tangents[0])


def _own_roles(present: Array, array: Array) -> tuple[Array, Array]:
    """Which rows stay as they are, and which one stands in for the rest."""
    return present, present & (jnp.arange(len(present)) == jnp.argmax(present))


_roles = jax.custom_batching.custom_vmap(_own_roles)


@_roles.def_vmap
def _batched_roles(size: int, batched: list[bool], present: Array, array: Array) -> PyTree:
    """Many weightings of one array share it, so only rows that are absent from all can go."""
    if not batched[1]:
        return _roles(present.any(axis=0), array), (False, False)
    if not batched[0]:
        return _roles(present, array[0]), (False, False)
    return jax.vmap(_own_roles)(present, array), (True, True)
