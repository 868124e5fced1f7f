"""Where a run stands, and what it leaves: its status, its counts and its history."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar, put, xp
from jaxroot.core.status import Status
from jaxroot.methods.base import View

# What `method=None` may choose. An outcome's `choice` indexes this.
CHOICES = ("Newton", "Anderson", "LBFGS", "NormalEquations")

_EVERY_ITERATION, _PER_DOUBLING, _SLOTS = 48, 6, 128

# Why a run has halted. `certify` turns that into a status.
RUNNING, CERTAIN, SETTLED, STUCK, DIVERGED, SPENT, NONFINITE = range(7)


class Run(NamedTuple):
    view: View
    memory: PyTree
    n: Array
    first_jacobian: Array
    fresh: Array  # whether A, and whether Σ, is from the accepted point
    residual: Array
    closest: Array  # the least distance to the root since nearing the level of rounding
    stalls: Array  # passes since `closest` fell
    iterations: Array
    passes: Array
    history: Array
    halt: Array
    drift: Array  # a bound on G's move since Σ was formed, in units of Σ

    @property
    def lacks_matrices(self) -> Array:
        """Whether A and Σ are placeholders, as they are unless another run has handed them on."""
        return (self.passes == 0) & (self.iterations == 0)

    @property
    def found(self) -> Array:
        """Whether G became small, which `certify` has yet to confirm as a root."""
        return (self.halt == CERTAIN) | (self.halt == SETTLED)


class Intervals(NamedTuple):
    """What a single pass brings with it. Parts that it does not offer are None."""

    single_pass: Array  # whether no row was used twice, without which nothing here is valid
    cov: Array | None = None
    random_scale: Array | None = None
    in_order: Array | None = None  # true if the rows were not shuffled, so may depend on each other
    lag: Array | None = None  # what takes θ to the centre of a plug-in interval


class Outcome(NamedTuple):
    """A finished run, in flat parameters."""

    theta: Array
    status: Array
    residual: Array
    steps: Array
    passes: Array  # rows read, over the number of rows
    history: Array  # float32 rows of (passes, residual, loss, validation loss), NaN where unused
    blame: Array  # each parameter's part in a failure; only ratios matter
    choice: Array = np.int32(-1)  # −1 if the method ran as it was given
    may_be_minimum: Array = np.True_  # false where A shows a maximum or a saddle of the loss
    intervals: Intervals | None = None

    @classmethod
    def unmade(cls, theta: Array, status: Status = Status.MAX_STEPS) -> "Outcome":
        """Stands for a run that has not been made."""
        counts = np.zeros((), theta.dtype), np.int32(0), np.float32(0)
        return cls(theta, np.int32(status), *counts, no_history(), xp.zeros_like(theta))

    @property
    def ok(self) -> Array:
        return xp.equal(self.status, int(Status.CONVERGED))

    @property
    def unspent(self) -> "Outcome":
        """For an attempt that hands on the outcome before it, whose passes are counted already."""
        return self._replace(passes=np.float32(0))

    def by(self, method: str) -> "Outcome":
        """With the name of the method that `method=None` chose."""
        return self._replace(choice=np.int32(CHOICES.index(method)))

    def after(self, passes: Scalar, steps: Scalar = 0) -> "Outcome":
        """With the work that came before it counted in."""
        total = xp.asarray(self.passes + passes, np.float32)
        return self._replace(passes=total, steps=self.steps + steps)


def no_history() -> Array:
    return np.full((_SLOTS, 4), np.nan, np.float32)


def history_of(rows: list[Array]) -> Array:
    """One that was kept on the host, where there is room for every row."""
    return np.concatenate([np.array(rows, np.float32), no_history()[len(rows) :]])


def recorded(
    history: Array,
    passes: Array,
    residual: Array,
    iteration: Array | None = None,
    loss: Array | None = None,
) -> Array:
    """Every early iteration has a slot. Later ones share slots, evenly spaced on a log scale."""
    iteration = xp.sum(~xp.isnan(history[:, 0])) if iteration is None else iteration
    late = _EVERY_ITERATION + _PER_DOUBLING * xp.log2(xp.maximum(iteration / _EVERY_ITERATION, 1))
    slot = xp.minimum(xp.minimum(iteration, late), _SLOTS - 1).astype(np.int32)
    row = [passes, residual, np.nan if loss is None else loss, np.nan]
    return put(history, slot, xp.array(row, np.float32))
