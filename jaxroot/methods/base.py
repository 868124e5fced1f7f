"""What a method is.

A full-batch method is a state machine that never sees data. It proposes a point, the driver
evaluates G there, and the method reviews the result. So the same code runs inside a compiled loop
on arrays and from Python over a stream.
"""

from dataclasses import MISSING, field, fields
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxroot.equations.parameters import Layout
from jaxroot.numerics.arrays import Array
from jaxroot.numerics.control import is_traced
from jaxroot.numerics.scatter import Scatter


class Point(NamedTuple):
    theta: Array
    value: Array  # G
    loss: Any  # None if there is no loss


class View(NamedTuple):
    """What is known at the last accepted point. A and Σ may be from an earlier one."""

    point: Point
    jacobian: Any  # a `Jacobian`, or a `DiagonalJacobian` on wide problems
    scatter: Scatter
    steps: Array


class Review(NamedTuple):
    accept: Any
    refresh: Any = False  # have A formed at the accepted point before the next proposal
    stuck: Any = False  # nothing is left to try
    diverged: Any = False


class Method:
    """A pytree of settings. Its numbers are traced, so changing them compiles nothing."""

    stochastic: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def bind(self, layout: Layout) -> "Method":
        """Refuse settings that do not suit θ, and return the method to run on a flat θ."""
        return self


class FullBatch(Method):
    max_steps: ClassVar[int] = 1000
    # Passes without progress, at the level of rounding, after which no more can be expected.
    patience: ClassVar[int] = 10
    always_refreshes: ClassVar[bool] = False

    def start(self, view: View) -> Any:
        """The method's memory, from a view that has only the right shapes."""
        raise NotImplementedError

    def propose(self, memory: Any, view: View) -> tuple[Any, Array]:
        """New memory, and the next θ to evaluate."""
        raise NotImplementedError

    def review(self, memory: Any, view: View, trial: Point) -> tuple[Any, Review]:
        raise NotImplementedError


def static(default: Any = MISSING) -> Any:
    """A setting that shapes the compiled program."""
    return field(default=default, metadata={"static": True})


def settings(cls: Any) -> Any:
    """Register a frozen dataclass as a pytree that is checked only when a user builds it.

    JAX rebuilds pytrees around placeholders, which `__post_init__` must not see.
    """
    fixed = [f.name for f in fields(cls) if f.metadata.get("static")]
    traced = [f.name for f in fields(cls) if not f.metadata.get("static")]

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [vars(self)[name] for name in traced], tuple(vars(self)[name] for name in fixed)

    def unflatten(values: tuple[Any, ...], leaves: Any) -> Any:
        self = object.__new__(cls)
        vars(self).update(zip([*fixed, *traced], [*values, *leaves], strict=True))
        return self

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def check_positive(value: Any, name: str) -> None:
    if value is None or is_traced(value):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" or array.ndim:
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if not 0 < array < np.inf:
        raise ValueError(f"`{name}` must be positive and finite, not {value}.")


def check_level(level: Any) -> None:
    check_positive(level, "level")
    if not is_traced(level) and (level is None or level >= 1):
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level!r}.")


def check_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, not {value}.")
