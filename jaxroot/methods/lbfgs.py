"""Limited-memory BFGS, for an H that is a gradient."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxroot.methods.base import FullBatch, Point, Review, View, check_count, settings, static
from jaxroot.methods.search import Line
from jaxroot.numerics.control import when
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
        zeros = jnp.zeros((self.memory, view.point.theta.size), view.point.theta.dtype)
        line, zero = Line.along(zeros[0], zeros[0]), jnp.int32(0)
        return Memory(zeros, zeros, zeros[:, 0], zero, line, jnp.bool_(False), zero)

    def propose(self, memory: Memory, view: View) -> tuple[Memory, Array]:
        def aim() -> Line:
            direction = _two_loops(memory, view, _sign(view) * view.point.value)
            # Where A is zero, nothing says which sign H was written with.
            direction = jnp.where(memory.failures > 1, -direction, direction)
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
            return ring.at[slot].set(jnp.where(keep, new, ring[slot]))

        failures = jnp.where(accept, 0, memory.failures + failed)
        weights = jnp.where(failed, 0, store(memory.weights, 1 / (move @ change)))
        moves, changes = store(memory.moves, move), store(memory.changes, change)
        memory = Memory(moves, changes, weights, slot, line, ~accept & ~failed, failures)
        # Curvature changes most in the first steps: form A again after 4, 16, 64, … of them.
        steps = view.steps + 1
        due = accept & (steps > 1) & (lax.population_count(steps) == 1) & (lax.clz(steps) % 2 == 1)
        return memory, Review(accept, refresh=due | failed, stuck=failures > 2)


def _sign(view: View) -> Array | int:
    return view.jacobian.sign if view.point.loss is None else 1


def _two_loops(memory: Memory, view: View, downhill: Array) -> Array:
    """The inverse Hessian that the stored pairs imply, times `downhill` (Nocedal's recursion)."""
    moves, changes, weights = memory.moves, memory.changes, memory.weights
    order = (memory.newest - jnp.arange(len(weights))) % len(weights)

    def strip(vector: Array, slot: Array) -> tuple[Array, Array]:
        share = weights[slot] * (moves[slot] @ vector)
        return vector - share * changes[slot], share

    def restore(vector: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        slot, share = pair
        return vector + (share - weights[slot] * (changes[slot] @ vector)) * moves[slot], None

    vector, shares = lax.scan(strip, downhill, order)
    last = changes[memory.newest]
    stiffness = or_one(weights[memory.newest] * (last @ view.jacobian.downhill(last)))
    vector = view.jacobian.downhill(vector) / stiffness
    return lax.scan(restore, vector, (order, shares), reverse=True)[0]
