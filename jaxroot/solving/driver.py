"""The loop that runs every full-batch method.

Each turn evaluates one trial point. A and Σ are formed only when the method asks for them or the
run seems finished, so that a root is judged by its own A and Σ.
"""

import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxroot.data import lanes
from jaxroot.data.resident import Resident
from jaxroot.equations.problem import Means, Problem, staged
from jaxroot.methods.base import FullBatch, Point, Review, View
from jaxroot.numerics.arrays import Array, xp
from jaxroot.numerics.control import choose, is_traced, is_tracing, on_host, when
from jaxroot.numerics.floats import all_finite, epsilon
from jaxroot.numerics.jacobian import distance
from jaxroot.solving import history
from jaxroot.solving.progress import Limits
from jaxroot.solving.stopping import nearness

RUNNING, CERTAIN, SETTLED, STUCK, DIVERGED, SPENT, NONFINITE = range(7)

_EVERYTHING = "value", "loss", "jacobian", "scatter"


class Task(NamedTuple):
    method: FullBatch
    start: Array
    tol: Any
    max_steps: Any
    # Where A and Σ come from, if not from all the rows in full precision.
    guide: Problem | None = None
    # How far ahead to look, in lengths of the way so far, when G seems to fade; None for never.
    reach: Any = 30.0
    hopeless: Any = None  # a residual above which the run is given up


class Run(NamedTuple):
    view: View
    memory: Any
    trial: Array
    n: Array
    first_jacobian: Array
    fresh: Array  # whether A and Σ are from the accepted point
    begun: Array  # whether there is an accepted point
    residual: Array
    closest: Array  # the least distance to the root since nearing the level of rounding
    stalls: Array  # passes since `closest` fell
    turns: Array
    passes: Array
    history: Array
    halt: Array


class Loan(NamedTuple):
    """A and Σ from a subsample, for a run to begin with, and what they cost in the run's passes."""

    jacobian: Any
    scatter: Any
    passes: Any


def drive(problem: Problem, task: Task, limits: Limits, loan: Loan | None = None) -> Run:
    """Run to a halt."""
    run = begin(problem, task, loan)
    if not problem.hosted and (is_traced((problem, task, run)) or is_tracing()):
        return _advance(problem, task, run, np.iinfo(np.int32).max)
    # One call is enough for most solves. Long ones come up for air, to report and hear Ctrl-C.
    width = min(problem.size, 1024) if any(problem.equation.sparse) else problem.size
    turns = max(1, int(4e9 / ((problem.source.rows or 4e9) * max(width, 16))))
    task = on_host(task._replace(guide=None))._replace(guide=task.guide)
    in_lanes = _gains_from_lanes(problem)
    while True:
        began = time.perf_counter()
        if in_lanes:
            run = _staged_turn(problem, task, run, problem.measure(run.trial, *_EVERYTHING[:2]))
        else:
            run = _advance(problem, task, run, int(run.turns) + turns)
        limits.watch.update(run.view.point.theta, run.view.steps, run.passes, run.residual, run.n)
        if int(run.halt) != RUNNING:
            return run
        if time.perf_counter() - began < 0.25:
            turns = min(2 * turns, 2**24)


def _gains_from_lanes(problem: Problem) -> bool:
    """Whether to make each pass from Python, which alone can give each core rows of its own."""
    source = problem.source
    if problem.hosted or problem.diagonal or not isinstance(source, Resident):
        return False
    # A call from Python must be a small part of the pass.
    return source.stride == 1 and lanes.worthwhile(source.rows * problem.size // 16) > 1


def begin(problem: Problem, task: Task, loan: Loan | None = None) -> Run:
    theta = on_host(task.start)
    zero, count = np.zeros((), theta.dtype), np.int32(0)
    jacobian, scatter, passes = loan or _placeholders(problem, theta)
    point = Point(theta, xp.zeros_like(theta), zero if problem.has_loss else None)
    view = View(point, jacobian, scatter, count)
    return Run(
        view,
        task.method.start(view),
        trial=theta,
        n=zero,
        first_jacobian=jacobian.matrix,
        fresh=np.zeros(2, bool),
        begun=np.False_,
        residual=zero + np.inf,
        closest=zero + np.inf,
        stalls=count,
        turns=count,
        passes=passes,
        history=history.empty(),
        halt=np.int32(RUNNING),
    )


def _placeholders(problem: Problem, theta: Array) -> Loan:
    """Ones in place of A and Σ, shaped after those of a single parameter."""
    one = np.ones((1,) if problem.diagonal else (1, 1), theta.dtype)
    jacobian, scatter = jax.tree.map(
        lambda part: xp.ones_like(theta, part.dtype, shape=theta.shape * part.ndim),
        (problem.factor_jacobian(one), problem.factor_scatter(one)),
    )
    return Loan(jacobian, scatter, np.float32(0))


@staged
def _advance(problem: Problem, task: Task, run: Run, until: Array) -> Run:
    if problem.hosted:
        return turn(problem, task, run)
    return lax.while_loop(
        lambda run: (run.halt == RUNNING) & (run.turns < until),
        functools.partial(turn, problem, task),
        run,
    )


def turn(problem: Problem, task: Task, run: Run, means: Means | None = None) -> Run:
    # Where a pass, or its compilation, costs more than its sums, they are all taken together.
    together = problem.hosted
    likely = together and (task.method.always_refreshes or not run.begun)
    means = means or problem.measure(run.trial, *(_EVERYTHING if likely else _EVERYTHING[:2]))
    run, review, wanted = _review(problem, task, run, means)

    guide, view, extra = task.guide or problem, run.view, np.float32(0)
    if together and np.any(wanted):
        if not (likely and review.accept):
            means, extra = problem.measure(view.point.theta, *_EVERYTHING), np.float32(1)
        wanted = np.ones(2, bool)
    elif not together:
        extra = xp.sum(wanted, dtype=np.float32) / _stride(problem, task)

    def form(part: str) -> Array:
        return getattr(means if together else guide.measure(view.point.theta, part), part)

    view = view._replace(
        jacobian=when(wanted[0], lambda: guide.factor_jacobian(form("jacobian")), view.jacobian),
        scatter=when(wanted[1], lambda: guide.factor_scatter(form("scatter")), view.scatter),
    )
    run = run._replace(view=view)
    if task.reach is not None:
        review = review._replace(stuck=review.stuck | _fades(problem, task, run, wanted[0]))
    return _conclude(problem, task, run, review, wanted, extra)


_staged_turn = staged(turn)


def _fades(problem: Problem, task: Task, run: Run, formed: Array) -> Array:
    """Whether some equations have all but vanished, and far ahead vanish without crossing zero.

    Such a run could otherwise creep on until it underflows, a thousand passes later.
    """
    (theta, value, _), matrices = run.view.point, (run.first_jacobian, run.view.jacobian.matrix)
    first, now = (xp.abs(A if problem.diagonal else xp.diagonal(A)) for A in matrices)
    way, eps = theta - task.start, epsilon(theta)
    faded = (now < eps * first) & (xp.abs(value) < eps**0.5 * first * xp.abs(way))

    def look() -> Array:
        ahead = problem.value(theta + task.reach * xp.where(faded, way, 0))
        return xp.all(~faded | (ahead == 0))

    return when(formed & (run.view.steps > 0) & xp.any(faded), look, np.False_)


def is_small(problem: Problem) -> bool:
    """Whether forming A takes only a few milliseconds."""
    rows = problem.source.rows
    return rows is not None and rows * problem.size**2 < 2e7


def _review(problem: Problem, task: Task, run: Run, means: Means) -> tuple[Run, Review, Array]:
    """Show the method its trial, and decide which of A and Σ to form."""
    trial = Point(run.trial, means.value, means.loss)
    # θ₀ is accepted unseen. It is shown as a move of zero, which leaves a method's tables of past
    # moves as they were: on a wide problem, choosing between two of those costs more than a pass.
    before = run.view._replace(point=choose(run.begun, run.view.point, trial))
    memory, review = task.method.review(run.memory, before, trial)
    memory = jax.tree.map(
        lambda new, old: new if np.ndim(new) == 2 else choose(run.begun, new, old),
        memory,
        run.memory,
    )
    review = choose(run.begun, review, Review(True))
    review = Review(*(xp.asarray(flag, bool) for flag in review))
    view = run.view._replace(
        point=choose(review.accept, trial, run.view.point),
        steps=run.view.steps + (review.accept & run.begun),
    )
    run = run._replace(view=view, memory=memory, n=means.n, fresh=run.fresh & ~review.accept)

    near = _nearness(problem, task, run)
    gap = distance(view.jacobian, view.point.value)
    counting = near.near_rounding & run.begun
    run = run._replace(
        stalls=xp.where(counting & ~(gap < run.closest), run.stalls + 1, 0),
        closest=xp.where(counting, xp.minimum(gap, run.closest), np.inf),
    )
    halt, _ = _halt(problem, task, run, review)
    if task.hopeless is not None:
        # This θ is within a few of the guide's standard errors of where A and Σ were formed.
        run = run._replace(fresh=run.fresh | (halt == CERTAIN) | (halt == STUCK))
    if problem.unique and problem.diagonal:  # A has nothing to add to the verdict
        run = run._replace(fresh=run.fresh | ((halt == CERTAIN) & np.array([True, False])))
    audit = (run.passes == 0) | (halt != RUNNING)
    # With its own Σ no residual can exceed √n, so this Σ no longer measures anything.
    outdated = False if problem.deterministic else near.residual**2 > 4 * run.n
    return run, review, xp.stack([audit | review.refresh, audit | outdated]) & ~run.fresh


def _conclude(
    problem: Problem, task: Task, run: Run, review: Review, formed: Array, extra: Array
) -> Run:
    first = xp.where(run.passes == 0, run.view.jacobian.matrix, run.first_jacobian)
    run = run._replace(fresh=run.fresh | formed, passes=run.passes + 1 + extra)
    halt, residual = _halt(problem, task, run, review)
    memory, trial = task.method.propose(run.memory, run.view)
    memory, trial = on_host((memory, trial))
    return run._replace(
        memory=memory,
        trial=trial.astype(task.start.dtype),
        first_jacobian=first,
        begun=np.bool_(True),
        residual=residual,
        turns=run.turns + 1,
        history=history.record(run.history, run.turns, run.passes, residual),
        halt=xp.where(xp.all(run.fresh) | (halt == STUCK), halt, RUNNING),
    )


def _halt(problem: Problem, task: Task, run: Run, review: Review) -> tuple[Array, Array]:
    near, view, patience = _nearness(problem, task, run), run.view, task.method.patience
    settled = (
        near.within_tol
        | (near.at_rounding & ((run.stalls >= patience) | ~view.jacobian.full_rank))
        | (near.near_rounding & ((run.stalls >= 5 * patience) | review.stuck))
    )
    # Otherwise the verdict takes a closer look.
    certain = near.within_tol & view.jacobian.full_rank & ~near.exact & ~view.scatter.degenerate
    reasons = {
        NONFINITE: ~all_finite(view.point.value),
        CERTAIN: certain & (problem.unique or not problem.diagonal),
        SETTLED: settled,
        DIVERGED: review.diverged,
        STUCK: review.stuck | (task.hopeless is not None and near.residual > task.hopeless),
        SPENT: (view.steps >= task.max_steps) | (run.turns / 50 > task.max_steps),
    }
    halt = np.int32(RUNNING)
    for reason, holds in reversed(reasons.items()):
        halt = xp.where(holds, reason, halt)
    return halt, near.residual


def _nearness(problem: Problem, task: Task, run: Run) -> Any:
    stride = _stride(problem, task)
    return nearness(run.view, run.n, task.start, task.tol, problem.deterministic, stride)


def _stride(problem: Problem, task: Task) -> int:
    rows = task.guide.source.rows if task.guide else None
    return (problem.source.rows or 1) // rows if rows else 1
