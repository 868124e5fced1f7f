"""What a method is.

A full-batch method is a state machine that never sees data. It proposes a point, the driver
evaluates G there, and the method reviews the result. So the same code runs in NumPy on the
host, and inside `lax.while_loop` under `jit`.
"""

from typing import Any, ClassVar, NamedTuple

from jaxroot.core.arrays import Array, Flag, PyTree
from jaxroot.core.pytrees import Layout


class Point(NamedTuple):
    theta: Array
    value: Array  # G
    loss: Array | None  # None if there is no loss


class View(NamedTuple):
    """What is known at the last accepted point. A and Σ may be from an earlier one."""

    point: Point
    jacobian: Any  # a `Jacobian`, or on a wide problem a `DiagonalJacobian`
    meat: Any  # a `Meat`. In a region, both are `Unfactored`.
    steps: Array
    region: Any = None
    linearised: Any = None  # gives the product with A, which a wide problem does not form


class Review(NamedTuple):
    accept: Flag
    refresh: Flag = False  # have A formed at the accepted point before the next proposal
    stuck: Flag = False  # nothing is left to try
    diverged: Flag = False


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

    def start(self, view: View) -> PyTree:
        """The method's memory, from a view that has only the right shapes."""
        raise NotImplementedError

    def propose(self, memory: PyTree, view: View) -> tuple[PyTree, Array]:
        """New memory, and the next θ to evaluate."""
        raise NotImplementedError

    def review(self, memory: PyTree, view: View, trial: Point) -> tuple[Any, Review]:
        raise NotImplementedError
