"""What `solve` returns or raises."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import check_level
from jaxroot.core.control import frozen, known, on_host
from jaxroot.core.pytrees import HasTheta, Layout, static
from jaxroot.core.status import Status
from jaxroot.equations.setup import Setup
from jaxroot.methods.averaging import random_scaling_quantile
from jaxroot.solving.status import CHOICES, Intervals, Outcome

_SHOWN = 12
_SANDWICH = "Use jaxroot.sandwich(H, data, solution)."


class History(np.ndarray):
    """Rows of (passes, residual, loss, validation), NaN where unused or not measured."""

    passes = property(lambda self: self._column(0))
    residual = property(lambda self: self._column(1))
    loss = property(lambda self: self._column(2))
    validation = property(lambda self: self._column(3))

    def _column(self, place: int) -> np.ndarray:
        """Of a single run, only the rows in use."""
        table = np.asarray(self)
        return (table[~np.isnan(table[:, 0])] if table.ndim == 2 else table)[..., place]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Solution(HasTheta):
    """The end of a solve. It serves wherever a θ does.

    Attributes:
        theta: The root, or after a failure the last iterate, with the structure of θ₀.
        residual: The distance from the sample root, in standard errors.
        steps: The number of updates of θ.
        passes: The number of times that the data was read.
        history: Rows of (passes, residual, loss, validation) along the way; NaN where a row is
            unused or a value was not measured. Outside `jit` each column is also an attribute, with
            an entry for each row in use.
        names: The parameters' names, in `ravel_pytree` order.
    """

    theta: PyTree
    _status: Array
    residual: Array
    steps: Array
    passes: Array
    history: Array
    _intervals: Intervals | None
    _choice: Array
    names: Sequence[str] = static()
    _method: str = static()
    _detail: str = static("")
    _is_penalised: bool = static(False)
    _at_bound: Array | None = None  # for each parameter, if there were bounds
    _run: Mapping[str, Array] | None = None  # what `resume` goes on from

    @classmethod
    def _of(cls, layout: Layout, names: Sequence[str], method: str, outcome: Outcome) -> "Solution":
        theta = layout.parameters(outcome.theta.astype(layout.dtype))
        residual, steps, passes, intervals = jax.device_put(
            (outcome.residual, outcome.steps, outcome.passes, outcome.intervals)
        )
        found = theta, outcome.status, residual, steps, passes, outcome.history, intervals
        return cls(*found, outcome.choice, names, method)

    def __post_init__(self) -> None:
        # JAX also rebuilds a pytree round placeholders, and users map anything over its leaves.
        history = self.history
        is_table = isinstance(history, jax.Array | np.ndarray) and history.shape[-1:] == (4,)
        if is_table and known(history) is not None:
            vars(self)["history"] = np.asarray(history).view(History)

    @property
    def status(self) -> PyTree:
        """A `Status`; under `jit`, or for a batch from `vmap`, an array of their values."""
        return Status(int(self._status)) if self._is_single else self._status

    @property
    def ok(self) -> PyTree:
        """Whether `theta` is a checked root; under `bounds` or `l1`, a checked optimum."""
        return self.status == Status.CONVERGED

    @property
    def epochs(self) -> int | None:
        """The epochs that are done, over all the calls of a run that can be resumed; else None."""
        return None if self._run is None else int(self._run["epoch"])

    @property
    def at_bounds(self) -> tuple[str, ...]:
        """The names of the parameters that lie on one of their `bounds`."""
        return tuple(self.names[place] for place in self._places_at_bounds)

    @property
    def method(self) -> str:
        """The name of the method that ran."""
        if known(self._choice) is None or np.min(self._choice) < 0:
            return self._method
        return ", ".join(CHOICES[choice] for choice in np.unique(self._choice))

    @property
    def message(self) -> str:
        """What happened, and after a failure what to try."""
        if self._detail or known(self._status) is None:
            return self._detail
        found, counts = np.unique(self._status, return_counts=True)
        if self._is_single:
            return f"{self.status}".replace("_", " ").capitalize() + "."
        return ", ".join(f"{n} {Status(s)}" for s, n in zip(found, counts, strict=True)) + "."

    @property
    def cov(self) -> PyTree:
        """The covariance that a single pass brings, for independent rows. Or use `sandwich`."""
        return self._offered("cov")

    @property
    def stderr(self) -> PyTree:
        """The standard errors from `cov`, with the structure of θ."""
        return self._layout.unflatten(self._stderr())

    def interval(self, level: float = 0.95, kind: str | None = None) -> tuple[PyTree, PyTree]:
        """Each parameter's (lower, upper) limits from a single pass, with the structure of θ.

        `kind` is "plug-in" or "random-scaling". The first takes the rows to be independent, and
        allows for the lag of SGD's average behind their root. It is the default if the run offers
        it, unless SGD took them in their own order ("cycle"). Under `jit` or `vmap` a run that
        offers no interval gives NaN.
        """
        check_level(level)
        own = self._intervals
        if kind is None:  # Σ leaves out the covariances between rows, which the path takes in
            needs_path = own and (own.cov is None or own.in_order is not None)
            kind = "random-scaling" if needs_path else "plug-in"
        if kind == "plug-in":
            half = -NormalDist().inv_cdf((1 - float(level)) / 2) * self._stderr()
        elif kind == "random-scaling":
            half = random_scaling_quantile(float(level)) * on_host(self._offered("random_scale"))
        else:
            raise ValueError(f"`kind` must be 'plug-in' or 'random-scaling', not {kind!r}.")
        lag = on_host(own.lag) if own and own.lag is not None and kind == "plug-in" else 0
        ends = (on_host((self.theta, self._layout.unflatten(lag + x))) for x in (-half, half))
        return jax.device_put(tuple(jax.tree.map(operator.add, *pair) for pair in ends))

    @property
    def _places_at_bounds(self) -> list[int]:
        """In a batch from `vmap`, those that are at a bound in any member."""
        if self._at_bound is None:
            return []
        return np.flatnonzero(
            np.reshape(self._at_bound, (-1, len(self.names))).any(axis=0)
        ).tolist()

    def _offered(self, name: str) -> Array:
        """One part of the intervals, or an error that says why there is none."""
        if (intervals := self._intervals) is None:
            raise ValueError(
                f"Only OnePass and one averaged epoch of SGD bring their own intervals. {_SANDWICH}"
            )
        part = getattr(intervals, name)
        is_lost = part is None or (known(part) is not None and np.isnan(part).any())
        has_other = name == "cov" and part is None and intervals.random_scale is not None
        if self._is_single and not self.ok and is_lost and not has_other:
            raise ValueError(f"A run that found no root has no intervals. {self.message}")
        if part is None:
            raise ValueError(
                "Random scaling needs the iterates of averaged SGD. OnePass has plug-in intervals."
                if name == "random_scale"
                else "This run formed no A, or has too many parameters for a covariance. Use "
                "`interval(kind='random-scaling')`, or jaxroot.sandwich for chosen parameters."
            )
        if known(intervals) is None or np.ndim(intervals.single_pass):
            return part
        if not intervals.single_pass:
            raise ValueError(
                "This run used some rows more than once, and then plug-in and random-scaling "
                f"intervals are too narrow. {_SANDWICH} For a single pass, give SGD `epochs=1`."
            )
        if is_lost:
            raise ValueError(
                "This run kept too little of its path for an interval: nearly all of it was "
                f"burn-in, or its updates were sparse. {_SANDWICH} If rows depend on their "
                "neighbours, give it `lags`."
            )
        return part

    def _stderr(self) -> Array:
        return abs(on_host(self.cov).diagonal(axis1=-2, axis2=-1)) ** 0.5

    @property
    def _layout(self) -> Layout:
        return Layout.of(self.theta, batched=np.ndim(self.residual))

    @property
    def _is_single(self) -> bool:
        return known(self._status) is not None and np.ndim(self._status) == 0

    def __repr__(self) -> str:
        if not isinstance(self._status, jax.Array | np.generic | np.ndarray) or known(self) is None:
            return f"Solution(theta={self.theta!r}, status={self._status!r})"
        if not self._is_single:
            return f"Solutions by {self.method}: {self.message}"
        leaves = jax.tree.leaves(self.theta)
        values = np.concatenate([np.ravel(leaf).astype(float) for leaf in leaves])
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
        for place in self._places_at_bounds[:_SHOWN]:
            if place < _SHOWN:
                lines[1 + place] += "  (at a bound)"
        if len(values) > _SHOWN:
            lines.append(f"  … and {len(values) - _SHOWN:,} more")
        return "\n".join([*lines, self._detail]).rstrip()


def solution_of(setup: Setup, method: str, outcome: Outcome) -> Solution:
    region = setup.problem.region
    return replace(
        Solution._of(setup.layout, setup.names, method, outcome),
        _is_penalised=setup.problem.is_penalised,
        _at_bound=region and frozen(region).at_bound(frozen(outcome.theta)),
    )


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
