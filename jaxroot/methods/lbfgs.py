"""Limited-memory BFGS, for an H that is a gradient."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.methods.base import FullBatch, Point, Review, View, check_count, settings, static
from jaxroot.methods.search import Line
from jaxroot.numerics.arrays import Array, put, xp
from jaxroot.numerics.control import repeat, when
from jaxroot.numerics.floats import or_one


class Memory(NamedTuple):
    moves: Array  # s: a ring of recent changes of θ
    changes: Array  # y: the changes of the gradient that they caused
    weights: Array  # 1/(s·y), or 0 for an unused slot
    newest: Array
    line: Line
    searching: Array
    failures: Array  # searches in a row that found nothing


@settings
@dataclass(frozen=True)
class LBFGS(FullBatch):
    """For a loss, or any H with a symmetric Jacobian. A step costs one O(nd) pass.

    It is preconditioned by A, or on wide problems by A's diagonal, so units do not matter.
    """

    memory: int = static(10)

    max_steps: ClassVar[int] = 5000

    def __post_init__(self) -> None:
        check_count(self.memory, "memory")

    def start(self, view: View) -> Memory:
        zeros = xp.zeros_like(view.point.theta, shape=(self.memory, view.point.theta.size))
        line, zero = Line.along(zeros[0], zeros[0]), np.int32(0)
        return Memory(zeros, zeros, zeros[:, 0], zero, line, np.bool_(False), zero)

    def propose(self, memory: Memory, view: View) -> tuple[Memory, Array]:
        def aim() -> Line:
            direction = _two_loops(memory, view, _sign(view) * view.point.value)
            # Where A is zero, nothing says which sign H was written with.
            direction = xp.where(memory.failures > 1, -direction, direction)
            return Line.along(direction, direction)

        line = when(~memory.searching, aim, memory.line)
        return memory._replace(line=line), line.trial(view.point)

    def review(self, memory: Memory, view: View, trial: Point) -> tuple[Memory, Review]:
        line, accept, failed = memory.line.judge(view.point, trial)
        move = trial.theta - view.point.theta
        change = _sign(view) * (view.point.value - trial.value)
        keep = accept & (move @ change > 0)
        slot = (memory.newest + keep) % self.memory

        def store(ring: Array, new: Array) -> Array:
            return put(ring, slot, xp.where(keep, new, ring[slot]))

        failures = xp.where(accept, 0, memory.failures + failed)
        weights = xp.where(failed, 0, store(memory.weights, 1 / (move @ change)))
        moves, changes = store(memory.moves, move), store(memory.changes, change)
        memory = Memory(moves, changes, weights, slot, line, ~accept & ~failed, failures)
        # Curvature changes most in the first steps: form A again after 4, 16, 64, … of them.
        due = accept & xp.any(view.steps + 1 == 4 ** np.arange(1, 8))
        return memory, Review(accept, refresh=due | failed, stuck=failures > 2)


def _sign(view: View) -> Array | int:
    return view.jacobian.sign if view.point.loss is None else 1


def _two_loops(memory: Memory, view: View, downhill: Array) -> Array:
    """The inverse Hessian that the stored pairs imply, times `downhill` (Nocedal's recursion)."""
    moves, changes, weights = memory.moves, memory.changes, memory.weights
    size = len(weights)

    def strip(age: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        vector, shares = state
        slot = (memory.newest - age) % size
        share = weights[slot] * (moves[slot] @ vector)
        return vector - share * changes[slot], put(shares, slot, share)

    def restore(count: Array, vector: Array) -> Array:
        slot = (memory.newest + 1 + count) % size
        return vector + (shares[slot] - weights[slot] * (changes[slot] @ vector)) * moves[slot]

    vector, shares = repeat(size, strip, (downhill, xp.zeros_like(weights)))
    last = changes[memory.newest]
    stiffness = or_one(weights[memory.newest] * (last @ view.jacobian.downhill(last)))
    return repeat(size, restore, view.jacobian.downhill(vector) / stiffness)
