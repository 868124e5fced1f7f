"""θ as users hold it, a pytree, and as solvers do, one flat vector."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.numerics.control import is_traced


@dataclass(frozen=True)
class Layout:
    """`ravel_pytree`'s order. Concrete values go through NumPy, which compiles nothing."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    dtype: Any

    @classmethod
    def of(cls, theta: Any, dtype: Any) -> "Layout":
        leaves, tree = jax.tree.flatten(theta)
        return cls(tree, tuple(np.shape(leaf) for leaf in leaves), dtype)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def flatten(self, theta: Any) -> Array:
        leaves = jax.tree.leaves(theta)
        xp: Any = jnp if is_traced(leaves) else np
        parts = [xp.asarray(leaf, self.dtype).reshape(-1) for leaf in leaves]
        flat = parts[0] if len(parts) == 1 else xp.concatenate(parts)
        return flat if xp is jnp else jax.device_put(flat)

    def unflatten(self, flat: Any) -> Any:
        """The pytree for the last axis of `flat`. Other axes come first in each leaf."""
        traced = is_traced(flat)
        flat = flat if traced else np.asarray(flat)
        ends = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        leaves = [
            (flat[..., start:end] if len(self.shapes) > 1 else flat).reshape(
                flat.shape[:-1] + shape
            )
            for (start, end), shape in zip(itertools.pairwise(ends), self.shapes, strict=True)
        ]
        return self.tree.unflatten(leaves if traced else jax.device_put(leaves))

    def flatten_equations(self, value: Any) -> Array:
        """What H returned, in the order of θ. Axes of length 1 do not have to match."""
        leaves, tree = jax.tree.flatten(value)
        if isinstance(value, list | tuple) and tree != self.tree:
            if self.tree.num_nodes == 1 and leaves and all(np.ndim(x) <= 1 for x in leaves):
                leaves, tree = [jnp.hstack(leaves)], self.tree
            elif jax.tree.structure(list(value)) == self.tree or (
                jax.tree.structure(tuple(value)) == self.tree
            ):
                tree = self.tree
        shapes = tuple(np.shape(leaf) for leaf in leaves)
        if tree != self.tree or list(map(_squeezed, shapes)) != list(map(_squeezed, self.shapes)):
            extra = sum(map(math.prod, shapes)) > self.size
            raise ValueError(
                f"H must return the shape of θ, {self.tree.unflatten(self.shapes)}, "
                f"but returned {jax.tree.unflatten(tree, shapes)}."
                + (" For more equations than parameters, use jaxroot.gmm." if extra else "")
            )
        if any(jnp.iscomplexobj(leaf) for leaf in leaves):
            raise TypeError("H must return real numbers: split it into real and imaginary parts.")
        return self.flatten(leaves)

    def names(self) -> "Names":
        paths = jax.tree.leaves_with_path(self.tree.unflatten(range(len(self.shapes))))
        blocks = []
        for (path, _), shape in zip(paths, self.shapes, strict=True):
            named = path and not isinstance(path[0], jax.tree_util.SequenceKey)
            key = jax.tree_util.keystr(path, simple=True, separator=".")
            prefix = key if named else "theta" + jax.tree_util.keystr(path)
            blocks.append((prefix, tuple(map(range, shape))))
        return Names(tuple(blocks))


@dataclass(frozen=True)
class Names(Sequence[str]):
    """Parameter names, written out only when asked for, since there may be millions.

    A block is a prefix and the labels along each axis: ("beta", (range(2),)) gives beta[0] and
    beta[1]. With no prefix the labels stand alone.
    """

    blocks: tuple[tuple[str, tuple[Sequence[Any], ...]], ...]

    def __len__(self) -> int:
        return sum(math.prod(map(len, axes)) for _, axes in self.blocks)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[i] for i in index]
        for prefix, axes in self.blocks:
            shape = tuple(map(len, axes))
            if index < math.prod(shape):
                position = np.unravel_index(index, shape)
                labels = ", ".join(str(axis[i]) for axis, i in zip(axes, position, strict=True))
                return f"{prefix}[{labels}]" if prefix and axes else prefix or labels
            index -= math.prod(shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
