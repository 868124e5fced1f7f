"""How a solve can end."""

import enum
from typing import Any, NamedTuple

from jaxroot.numerics.arrays import Array


class Status(enum.IntEnum):
    """Under `jit` or `vmap` a status is an integer array, which compares with these."""

    CONVERGED = 0
    MAX_STEPS = 1
    NO_ROOT = 2
    SEPARATION = 3
    SINGULAR = 4
    DIVERGED = 5
    NONFINITE = 6
    INTERRUPTED = 7

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class Outcome(NamedTuple):
    """A finished run, in flat parameters."""

    theta: Array
    status: Array
    residual: Array
    steps: Array
    passes: Array  # rows read, over the number of rows
    history: Array  # float32 rows of (passes, residual), NaN where unused
    blame: Array  # each parameter's part in a failure; only ratios matter
    notes: dict[str, Any]  # arrays that only some methods have

    @property
    def may_be_minimum(self) -> Array:
        """False where A shows the root to be a maximum or a saddle of the loss."""
        return self.notes.get("definite", True) & (self.notes.get("sign", 1) > 0)
