"""How a solve can end."""

import enum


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
