"""The loop that runs every full-batch method.

Each turn evaluates one trial point. A and Σ are formed only when the method asks for them or the
run seems finished, so a root is always judged by the A and Σ at that root.
"""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxroot.equations.problem import Means, Problem, precisely, staged
from jaxroot.methods.base import FullBatch, Point, Review, View
from jaxroot.numerics.control import choose, is_traced, when
from jaxroot.numerics.floats import all_finite
from jaxroot.numerics.jacobian import distance
from jaxroot.solving import history
from jaxroot.solving.progress import Limits
from jaxroot.solving.stopping import nearness

RUNNING, CERTAIN, SETTLED, STUCK, DIVERGED, SPENT, NONFINITE = range(7)


class Task(NamedTuple):
    method: FullBatch
    start: Array
    tol: Any
    max_steps: Any
    # Where A and Σ come from, if not from all the rows in full precision.
    guide: Problem | None = None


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


def drive(problem: Problem, task: Task, limits: Limits, earlier: Run | None = None) -> Run:
    """Run to a halt. An `earlier` run, on a subsample, lends its A and Σ and its counts."""
    run = begin(problem, task, earlier)
    if is_traced((problem, run)):
        return _advance(problem, task, run, np.iinfo(np.int32).max)
    # One call is enough for most solves. Long ones come up for air, to report and hear Ctrl-C.
    turns = max(1, int(4e9 / ((problem.source.rows or 4e9) * max(problem.size, 16))))
    while True:
        began = time.perf_counter()
        run = _advance(problem, task, run, int(run.turns) + turns)
        limits.watch.update(run.view.point.theta, run.view.steps, run.passes, run.residual, run.n)
        if int(run.halt) != RUNNING:
            return run
        if problem.source.compiled and time.perf_counter() - began < 0.25:
            turns *= 2


@jax.jit
def begin(problem: Problem, task: Task, earlier: Run | None = None) -> Run:
    theta, d = task.start, task.start.size
    zero, count = jnp.zeros((), theta.dtype), jnp.int32(0)
    matrix = jnp.zeros((d,) if problem.diagonal else (d, d), theta.dtype)
    factored = jax.eval_shape(
        lambda m: (problem.factor_jacobian(m), problem.factor_scatter(m)), matrix
    )
    point = Point(theta, jnp.zeros_like(theta), zero if problem.equation.has_loss else None)
    view = View(point, *jax.tree.map(jnp.zeros_like, factored), count)
    run = Run(
        view,
        task.method.start(view),
        trial=theta,
        n=zero,
        first_jacobian=matrix,
        fresh=jnp.zeros(2, bool),
        begun=jnp.bool_(False),
        residual=zero + jnp.inf,
        closest=zero + jnp.inf,
        stalls=count,
        turns=count,
        passes=jnp.float32(0),
        history=history.empty(),
        halt=jnp.int32(RUNNING),
    )
    if earlier is None:
        return run
    view = view._replace(jacobian=earlier.view.jacobian, scatter=earlier.view.scatter)
    passes = earlier.passes / _stride(problem, task)
    return run._replace(view=view, first_jacobian=view.jacobian.matrix, passes=passes)


@staged
def _advance(problem: Problem, task: Task, run: Run, until: Array) -> Run:
    if not problem.source.compiled:
        return turn(problem, task, run)
    return lax.while_loop(
        lambda run: (run.halt == RUNNING) & (run.turns < until),
        functools.partial(turn, problem, task),
        run,
    )


def turn(problem: Problem, task: Task, run: Run) -> Run:
    guide = task.guide or problem
    if problem.source.compiled:
        means = problem.measure(run.trial, "value", "loss")
    else:
        # Reading is the cost, so sums that may be needed are taken on the same pass.
        likely = task.method.always_refreshes or not run.begun
        extras = ("jacobian", "scatter") if likely else ()
        means = problem.measure(run.trial, "value", "loss", *extras)
    run, review, wanted = _review(problem, task, run, means)

    theta, view = run.view.point.theta, run.view
    if problem.source.compiled:
        jacobian = when(
            wanted[0],
            lambda: guide.factor_jacobian(guide.measure(theta, "jacobian").jacobian),
            view.jacobian,
        )
        scatter = when(
            wanted[1],
            lambda: guide.factor_scatter(guide.measure(theta, "scatter").scatter),
            view.scatter,
        )
        view = view._replace(jacobian=jacobian, scatter=scatter)
        extra = jnp.sum(wanted, dtype=jnp.float32) / _stride(problem, task)
    elif np.any(wanted):
        extra = np.float32(means.jacobian is None or not review.accept)
        means = problem.measure(theta, "jacobian", "scatter") if extra else means
        view, wanted = _refactor(problem, view, means), np.ones(2, bool)
    else:
        extra = np.float32(0)
    return _conclude(problem, task, run._replace(view=view), review, wanted, extra)


def _small(function: Any) -> Any:
    """Work on d-sized arrays, compiled by itself where Python drives the passes."""
    compiled = jax.jit(precisely(function))
    return lambda problem, *args: (function if problem.source.compiled else compiled)(
        problem, *args
    )


@_small
def _refactor(problem: Problem, view: View, means: Means) -> View:
    jacobian = problem.factor_jacobian(means.jacobian)
    return view._replace(jacobian=jacobian, scatter=problem.factor_scatter(means.scatter))


@_small
def _review(problem: Problem, task: Task, run: Run, means: Means) -> tuple[Run, Review, Array]:
    """Show the method its trial, and decide which of A and Σ to form."""
    trial = Point(run.trial, means.value, means.loss if problem.equation.has_loss else None)
    memory, review = task.method.review(run.memory, run.view, trial)
    memory, review = choose(run.begun, (memory, review), (run.memory, Review(True)))
    review = Review(*(jnp.asarray(flag, bool) for flag in review))
    view = run.view._replace(
        point=choose(review.accept, trial, run.view.point),
        steps=run.view.steps + (review.accept & run.begun),
    )
    run = run._replace(view=view, memory=memory, n=means.n, fresh=run.fresh & ~review.accept)

    near = _nearness(problem, task, run)
    gap = distance(view.jacobian, view.point.value)
    counting = near.near_rounding & run.begun
    run = run._replace(
        stalls=jnp.where(counting & ~(gap < run.closest), run.stalls + 1, 0),
        closest=jnp.where(counting, jnp.minimum(gap, run.closest), jnp.inf),
    )
    audit = (run.passes == 0) | (_halt(problem, task, run, review)[0] != RUNNING)
    return run, review, jnp.stack([audit | review.refresh, audit]) & ~run.fresh


@_small
def _conclude(
    problem: Problem, task: Task, run: Run, review: Review, formed: Array, extra: Array
) -> Run:
    first = jnp.where(run.passes == 0, run.view.jacobian.matrix, run.first_jacobian)
    run = run._replace(fresh=run.fresh | formed, passes=run.passes + 1 + extra)
    halt, residual = _halt(problem, task, run, review)
    memory, trial = task.method.propose(run.memory, run.view)
    return run._replace(
        memory=memory,
        trial=trial,
        first_jacobian=first,
        begun=jnp.bool_(True),
        residual=residual,
        turns=run.turns + 1,
        history=history.record(run.history, run.turns, run.passes, residual),
        halt=jnp.where(jnp.all(run.fresh), halt, RUNNING),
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
        STUCK: review.stuck,
        SPENT: (view.steps >= task.max_steps) | (run.turns / 100 > task.max_steps),
    }
    halt = jnp.int32(RUNNING)
    for reason, holds in reversed(reasons.items()):
        halt = jnp.where(holds, reason, halt)
    return halt, near.residual


def _nearness(problem: Problem, task: Task, run: Run) -> Any:
    stride = _stride(problem, task)
    return nearness(run.view, run.n, task.start, task.tol, problem.deterministic, stride)


def _stride(problem: Problem, task: Task) -> int:
    rows = task.guide.source.rows if task.guide else None
    return (problem.source.rows or 1) // rows if rows else 1
