"""The state of an online learner, which crosses into a compiled program with every batch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import on_host
from jaxroot.core.counter import Counter
from jaxroot.core.pytrees import Layout, static
from jaxroot.methods.stochastic import State

_SMALL = 2**12  # numbers in an array that costs less to copy than to pass by itself


class Contents(NamedTuple):
    run: State
    samples: Counter = Counter()  # so far, by which keys are numbered
    skipped: Counter = Counter()  # batches
    overflows: Array = np.int32(0)  # the latest batches in a row that were finite, though H was not


class About(NamedTuple):
    layout: Layout
    types: PyTree  # the layout's, which tell two programs apart
    equation: str
    method: str


@jax.tree_util.register_dataclass
@dataclass(eq=False, slots=True)  # a frozen one takes longer to build than a small update does
class OnlineState:
    """All that a learner remembers. Small arrays of one type lie end to end."""

    _arrays: list[Array]
    _about: About = static()
    _plan: PyTree = static()  # the structure; and each leaf's array, its start there, and its shape

    @classmethod
    def of(cls, contents: Contents, about: About) -> "OnlineState":
        # In its own pieces, a large θ is never joined: XLA cancels that against the slices.
        run = contents.run._replace(theta=about.layout.unflatten(contents.run.theta))
        leaves, tree = jax.tree.flatten(on_host(contents._replace(run=run)))
        groups: dict[object, list[Array]] = {}
        places = []
        for number, leaf in enumerate(map(xp.asarray, leaves)):
            is_small = leaf.size <= _SMALL and isinstance(leaf.dtype, np.dtype)
            name = jax.dtypes.canonicalize_dtype(leaf.dtype).name if is_small else number
            group = groups.setdefault(name, [])
            start = sum(part.size for part in group) if is_small else None
            places.append((list(groups).index(name), start, leaf.shape))
            group.append(leaf.ravel() if is_small else leaf)
        arrays = [xp.concatenate(group) if group[1:] else group[0] for group in groups.values()]
        return cls(jax.device_put(arrays), about, (tree, tuple(places)))

    @property
    def theta(self) -> PyTree:
        """The latest iterate, with no averaging."""
        leaves, tree = jax.tree.flatten(on_host(self)._unpacked().run.theta)
        types = self._about.types or [leaf.dtype for leaf in leaves]
        return jax.device_put(jax.tree.unflatten(tree, map(xp.asarray, leaves, types)))

    @property
    def skipped(self) -> Array:
        """How many batches were left out, since they or their H were not finite."""
        return on_host(self)._unpacked().skipped.whole()

    def contents(self) -> Contents:
        """With a flat θ."""
        if self._arrays[self._plan[1][-1][0]].ndim > 1:
            raise ValueError("This is a batch of states. Make the call inside jax.vmap too.")
        found = self._unpacked()
        return found._replace(
            run=found.run._replace(theta=self._about.layout.flatten(found.run.theta))
        )

    def _unpacked(self) -> Contents:
        def leaf(number: int, start: int | None, shape: tuple[int, ...]) -> Array:
            array = self._arrays[number]
            if start is None:
                return array
            return array[..., start : start + math.prod(shape)].reshape(array.shape[:-1] + shape)[
                ()
            ]

        tree, places = self._plan
        return tree.unflatten(leaf(*place) for place in places)
