"""What `solve` returns or raises."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxroot.equations.setup import Estimate
from jaxroot.numerics.control import is_traced
from jaxroot.solving import online
from jaxroot.solving.plans import CHOICES
from jaxroot.solving.status import Status

_SHOWN = 12


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Solution(Estimate):
    """The end of a solve. It serves wherever a θ does.

    Attributes:
        theta: The root, or after a failure the last iterate, with the structure of θ₀.
        residual: The distance from the sample root, in standard errors.
        steps: The number of updates of θ.
        passes: The number of times that the data was read.
        history: Rows of (passes, residual) along the way; unused rows are NaN.
        names: The parameters' names, in `ravel_pytree` order.
    """

    theta: Any
    _status: Any
    residual: Array
    steps: Array
    passes: Array
    history: Array
    _notes: dict[str, Any]
    names: Sequence[str] = field(metadata={"static": True})
    _method: str = field(metadata={"static": True})
    _detail: str = field(default="", metadata={"static": True})

    @property
    def status(self) -> Any:
        """A `Status`; under `jit`, or for a batch from `vmap`, an array of their values."""
        return Status(int(self._status)) if self._is_single else self._status

    @property
    def ok(self) -> Any:
        """Whether `theta` is a checked root."""
        return self.status == Status.CONVERGED

    @property
    def method(self) -> str:
        """The name of the method that ran."""
        if "method" not in self._notes or is_traced(self._notes):
            return self._method
        return ", ".join(CHOICES[choice] for choice in np.unique(self._notes["method"]))

    @property
    def message(self) -> str:
        """What happened, and after a failure what to try."""
        if self._detail or is_traced(self._status):
            return self._detail
        found, counts = np.unique(self._status, return_counts=True)
        if self._is_single:
            return f"{self.status}".replace("_", " ").capitalize() + "."
        return ", ".join(f"{n} {Status(s)}" for s, n in zip(found, counts, strict=True)) + "."

    @property
    def cov(self) -> Any:
        """The covariance that a single-pass method brings. Otherwise, use `sandwich`."""
        return online.cov(self)

    @property
    def stderr(self) -> Any:
        """The standard errors from `cov`, with the structure of θ."""
        return online.stderr(self)

    def interval(self, level: float = 0.95, kind: str | None = None) -> tuple[Any, Any]:
        """(lower, upper) from a single pass. `kind` is "plug-in" or "random-scaling"."""
        return online.interval(self, level, kind)

    @property
    def _is_single(self) -> bool:
        return not is_traced(self._status) and np.ndim(self._status) == 0

    def __repr__(self) -> str:
        if not isinstance(self._status, Array | np.generic | np.ndarray) or is_traced(self):
            return f"Solution(theta={self.theta!r}, status={self._status!r})"
        if not self._is_single:
            return f"Solutions by {self.method}: {self.message}"
        values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(self.theta)])
        names = self.names[:_SHOWN]
        width = max(map(len, names))
        lines = [
            f"Solution by {self.method}: {self.status}, residual {self.residual:.2g}, "
            f"{self.steps} steps, {self.passes:.3g} passes",
            *(
                f"  {name:<{width}}  {value: .6g}"
                for name, value in zip(names, values, strict=False)
            ),
        ]
        if len(values) > _SHOWN:
            lines.append(f"  … and {len(values) - _SHOWN:,} more")
        return "\n".join([*lines, self._detail]).rstrip()


class SolveError(RuntimeError):
    """A solve found no checked root. `solution` holds its status and last iterate."""

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.solution = solution

    def __str__(self) -> str:
        return self.solution.message


class DataError(SolveError, ValueError):
    """Bad data, such as a NaN, that was found by a pass of the solve to save reading it twice."""


class Interrupted(SolveError, KeyboardInterrupt):
    """Ctrl-C during a solve."""
