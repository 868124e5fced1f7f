"""Dataclasses that can pass through JAX's transformations."""

from dataclasses import MISSING, field, fields
from typing import Any, TypeVar

import jax

from jaxroot.core.arrays import PyTree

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
