"""The state of an online learner, which crosses into a compiled program with every batch."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, DType, PyTree, xp
from jaxroot.core.control import choose, on_host
from jaxroot.core.counter import Counter
from jaxroot.core.pytrees import Layout, map_each, static
from jaxroot.methods.stochastic import State

_SMALL = 2**12  # numbers in an array that costs less to copy than to pass by itself
_FUSED = 2**12  # additions that take less time than starting a few kernels


class Contents(NamedTuple):
    run: State
    samples: Counter = Counter()  # so far, by which keys are numbered
    skipped: Counter = Counter()  # batches
    overflows: Counter = Counter()  # the latest batches in a row that were finite, though H was not

    def in_pieces(self, layout: Layout) -> "Contents":
        """So a large θ is never joined: XLA cancels that against the slices."""
        return self._replace(run=self.run._replace(theta=layout.unflatten(self.run.theta)))


class About(NamedTuple):
    layout: Layout
    types: tuple[DType, ...] | None  # the layout's, which tell two programs apart
    equation: str
    method: str


class Form(NamedTuple):
    about: About
    tree: PyTree
    # Each leaf's array, its start there, and its shape.
    places: tuple[tuple[int, int | None, tuple[int, ...]], ...]


@jax.tree_util.register_dataclass
@dataclass(eq=False, slots=True)  # a frozen one takes longer to build than a small update does
class OnlineState:
    """All that a learner remembers. Small arrays of one type lie end to end."""

    _arrays: list[Array]
    _form: Form = static()

    @classmethod
    def of(cls, contents: Contents, about: About) -> "OnlineState":
        return cls._packed(contents.in_pieces(about.layout), about)

    def then(self, flag: Array, yes: Contents, no: Contents) -> "OnlineState":
        """The next state, which holds `yes` if `flag`, else `no`."""
        either = (contents.in_pieces(self._about.layout) for contents in (yes, no))
        return self._packed(choose(flag, *either), self._about)

    @classmethod
    def _packed(cls, contents: Contents, about: About) -> "OnlineState":
        leaves, tree = jax.tree.flatten(_counted_in(about.layout.dtype, on_host(contents)))
        groups: dict[object, list[Array]] = {}
        places = []
        for number, leaf in enumerate(map(xp.asarray, leaves)):
            is_small = leaf.size <= _SMALL and isinstance(leaf.dtype, np.dtype)
            name = str(jax.dtypes.canonicalize_dtype(leaf.dtype)) if is_small else number
            group = groups.setdefault(name, [])
            start = sum(part.size for part in group) if is_small else None
            places.append((list(groups).index(name), start, leaf.shape))
            group.append(leaf.ravel() if is_small else leaf)
        arrays = [_joined(group) if group[1:] else group[0] for group in groups.values()]
        return cls(jax.device_put(arrays), Form(about, tree, tuple(places)))

    @property
    def _about(self) -> About:
        return self._form.about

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

    @property
    def _is_batch(self) -> bool:
        return self._arrays[self._form.places[-1][0]].ndim > 1

    def contents(self) -> Contents:
        """With a flat θ."""
        found = self._unpacked()
        return found._replace(
            run=found.run._replace(theta=self._about.layout.flatten(found.run.theta))
        )

    def _unpacked(self) -> Contents:
        def leaf(number: int, start: int | None, shape: tuple[int, ...]) -> Array:
            array = self._arrays[number]
            if start is None:
                return array
            part = array[..., start : start + math.prod(shape)]
            return part.reshape(array.shape[:-1] + shape)[()]

        _, tree, places = self._form
        return _counted_in(np.int32, tree.unflatten(leaf(*place) for place in places))


def _joined(parts: list[Array]) -> Array:
    """`concatenate`. XLA gives each part of that a kernel, but fuses a sum of padded parts."""
    ends = np.cumsum([part.size for part in parts]).tolist()
    if len(parts) * ends[-1] > _FUSED:
        return xp.concatenate(parts)
    padded = (xp.pad(x, (end - x.size, ends[-1] - end)) for x, end in zip(parts, ends, strict=True))
    return functools.reduce(xp.add, padded)


def _counted_in(dtype: DType, contents: Contents) -> Contents:
    """Floats hold the halves of a `Counter` exactly, and so counts need no array of their own."""
    return map_each(
        Counter, lambda count: Counter(*(xp.asarray(x, dtype) for x in count)), contents
    )
