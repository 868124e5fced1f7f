"""Pytrees: settings that pass through JAX's transformations, and θ as one flat vector."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.core.control import is_traced, placed

T = TypeVar("T")


def static(default: Any = MISSING) -> Any:
    """A field that shapes the compiled program."""
    return field(default=default, metadata={"static": True})


def settings(cls: type[T]) -> type[T]:
    """Register a frozen dataclass as a pytree that is checked only when a user builds it.

    JAX rebuilds pytrees around placeholders, which `__post_init__` must not see.
    """
    described = fields(cls)  # type: ignore[arg-type]
    fixed = [f.name for f in described if f.metadata.get("static")]
    traced = [f.name for f in described if not f.metadata.get("static")]

    def flatten(self: T) -> tuple[list[PyTree], tuple[object, ...]]:
        return [vars(self)[name] for name in traced], tuple(vars(self)[name] for name in fixed)

    def unflatten(values: tuple[object, ...], leaves: PyTree) -> T:
        self = object.__new__(cls)
        vars(self).update(zip([*fixed, *traced], [*values, *leaves], strict=True))
        return self

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def has_any(kind: type, tree: PyTree) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(leaf, kind) for leaf in leaves)


def map_each(kind: type[T], change: Callable[[T], PyTree], tree: PyTree) -> PyTree:
    """`tree`, with `change` applied to its parts of one class."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda part: isinstance(part, kind))
    changed = [change(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, changed) if has_any(kind, leaves) else tree


class HasTheta:
    """A result with a `theta`, which can be passed wherever a θ can."""

    theta: PyTree

    @property
    def _point(self) -> PyTree:
        return self.theta


def theta_of(given: PyTree) -> PyTree:
    """A θ, or the one that a result stands for."""
    return given._point if isinstance(given, HasTheta) else given


@dataclass(frozen=True)
class Layout:
    """`ravel_pytree`'s order. Concrete values go through NumPy, which compiles nothing."""

    tree: PyTree
    shapes: tuple[tuple[int, ...], ...]
    dtype: DType
    # Each leaf's own type, if it is to keep that. The flat θ then holds the master weights.
    types: tuple[DType, ...] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, theta: PyTree, dtype: DType = None, batched: int = 0) -> "Layout":
        """A result of `vmap` has `batched` axes in front of those of one θ."""
        leaves, tree = jax.tree.flatten(theta)
        shapes = tuple(np.shape(leaf)[batched:] for leaf in leaves)
        return cls(tree, shapes, leaves[0].dtype if dtype is None else dtype)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def flatten(self, theta: PyTree) -> Array:
        leaves = jax.tree.leaves(theta)
        library = jnp if is_traced(leaves) else np
        parts = [library.asarray(leaf, self.dtype).reshape(-1) for leaf in leaves]
        # NumPy's copy also cuts a result loose from the caller's θ.
        return parts[0] if len(parts) == 1 and library is jnp else library.concatenate(parts)

    def parameters(self, flat: Array) -> PyTree:
        """`unflatten` for a θ itself, whose leaves may keep their own types."""
        return self.unflatten(flat, self.types)

    def unflatten(self, flat: Array, types: Sequence[DType] | None = None) -> PyTree:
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
        if types:
            leaves = [leaf.astype(kind) for leaf, kind in zip(leaves, types, strict=True)]
        return self.tree.unflatten(leaves if traced else placed(leaves, self.dtype))

    def flatten_equations(self, value: PyTree) -> Array:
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

    def part(self, key: str) -> "Layout":
        """The layout of one entry of a θ that is a dict."""
        shapes = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]
        return Layout.of(self.tree.unflatten(shapes)[key], self.dtype)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
