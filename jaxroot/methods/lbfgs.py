"""Limited-memory BFGS, for an H that is a gradient."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, or_one, overwrite, put, untouched, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import choose, select, when
from jaxroot.core.pytrees import settings, static
from jaxroot.methods.base import FullBatch, Point, Review, View
from jaxroot.methods.search import Line

# The longest first trial of a search, in lengths of θ.
_LEAP = 4


class LBFGSState(NamedTuple):
    moves: Array  # s: a ring of recent changes of θ
    changes: Array  # y: the changes of the gradient that they caused
    overlaps: Array  # sᵢ·yⱼ, where pair j is the newer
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

    def start(self, view: View) -> LBFGSState:
        theta, m = view.point.theta, self.memory
        shapes = (m, theta.size), (m, theta.size), (m, m), (m,)
        moves, changes, overlaps, weights = (untouched(theta, shape) for shape in shapes)
        line, zero = Line.along(theta, theta), np.int32(0)
        return LBFGSState(moves, changes, overlaps, weights, zero, line, np.False_, zero)

    def propose(self, memory: LBFGSState, view: View) -> tuple[LBFGSState, Array]:
        def aim() -> Line:
            downhill = _downhill(view, view.point.value)
            direction = _two_loops(memory, view, downhill)
            # Where A has all but underflowed, no search could shorten its step. Σ has units too.
            is_lost = ~(abs(direction @ downhill) < np.finfo(downhill.dtype).max ** 0.5)
            direction = select(
                is_lost & (memory.failures > 0),
                lambda: downhill / or_one(view.meat.spread) ** 2,
                direction,
            )
            # Where A is zero, nothing says which sign H was written with.
            direction = select(memory.failures > 1, lambda: -direction, direction)
            return Line.along(direction, direction, _first_step(memory, view, direction))

        line = when(~memory.searching, aim, memory.line)
        return memory._replace(line=line), line.trial(view.point)

    def review(self, memory: LBFGSState, view: View, trial: Point) -> tuple[LBFGSState, Review]:
        line, accept, failed = memory.line.judge(view.point, trial)
        move = trial.theta - view.point.theta
        change = _downhill(view, view.point.value - trial.value)
        keep = accept & ((curvature := move @ change) > 0)
        slot = (memory.newest + keep) % self.memory

        def store(ring: Array, new: Array) -> Array:
            return overwrite(ring, slot, choose(keep, new, ring[slot]))

        failures = xp.where(accept, 0, memory.failures + failed)
        weights = xp.where(failed, 0, store(memory.weights, 1 / curvature))
        moves, changes = store(memory.moves, move), store(memory.changes, change)
        overlaps = select(
            keep, lambda: put(memory.overlaps.T, slot, moves @ change).T, memory.overlaps
        )
        memory = LBFGSState(
            moves, changes, overlaps, weights, slot, line, ~accept & ~failed, failures
        )
        # Curvature changes most in the first steps: form A again after 4, 16, 64, … of them.
        due = accept & xp.any(view.steps + 1 == 4 ** np.arange(1, 8))
        return memory, Review(accept, refresh=due | failed, stuck=failures > 2)


def _downhill(view: View, value: Array) -> Array:
    return view.jacobian.sign * value if view.point.loss is None else value


def _first_step(memory: LBFGSState, view: View, direction: Array) -> Array:
    """1, unless that would throw θ many times its own size. The search can still lengthen it.

    Pairs that saw almost no curvature can leap to where A underflows, with no way back.
    """
    size, length = (xp.linalg.norm(v / view.jacobian.units) for v in (view.point.theta, direction))
    step = _LEAP * size / length
    return xp.where((memory.weights[memory.newest] > 0) & (step > 0) & (step < 1), step, 1)


def _two_loops(memory: LBFGSState, view: View, downhill: Array) -> Array:
    """The inverse Hessian that the stored pairs imply, times `downhill`.

    Each loop of Nocedal's recursion is a triangular system in the pairs' overlaps. Solving those
    leaves only four products with the long vectors.
    """
    moves, changes, overlaps, weights = memory[:4]
    age = (memory.newest - np.arange(len(weights))) % len(weights)
    newer = xp.where(age[:, None] > age, overlaps, 0)
    identity = np.eye(len(weights), dtype=weights.dtype)

    shares = xp.linalg.solve(identity + weights[:, None] * newer, weights * (moves @ downhill))
    last = changes[memory.newest]
    stiffness = or_one(weights[memory.newest] * (last @ view.jacobian.downhill(last)))
    vector = view.jacobian.downhill(downhill - shares @ changes) / stiffness
    target = shares - weights * (changes @ vector)
    return vector + xp.linalg.solve(identity + weights[:, None] * newer.T, target) @ moves
