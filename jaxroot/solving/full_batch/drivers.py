"""The two loops that turn a full-batch method: Python's, and `lax.while_loop`."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import Driver, is_traced, on_host, typed_as, when
from jaxroot.core.jacobian import AnyJacobian
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.cores import one_blas_thread
from jaxroot.data.memory import Whole
from jaxroot.equations.problem import EVERYTHING, Problem
from jaxroot.solving.full_batch.run import (
    RUNNING,
    HeadStart,
    Run,
    Task,
    begin,
    conclude,
    how_near,
    review,
)
from jaxroot.solving.progress import Watch

T = TypeVar("T")

# A plain recursion on few rows may take 10⁵ turns that each cost less than Python's part in them.
# After this many, compiling the loop is likely to pay.
_LONG_RUN = 500
# With fewer products than this, A and Σ cost less than a second program would to compile. Beyond
# a hundred steps of H, compiling grows with their square.
_SLIGHT = 2e6
_THREADED = 1024  # parameters, above which factoring A gains more from BLAS's threads than it loses


def drive(problem: Problem, task: Task, watch: Watch, head_start: HeadStart | None = None) -> Run:
    """Run to a halt."""
    run = begin(problem, task, head_start)
    if problem.driver is Driver.TRACED:
        return _traced_turns(problem, task, run, np.iinfo(np.int32).max)
    is_plain = task.method.max_steps > 20 * _LONG_RUN and not watch.pauses
    while run.halt == RUNNING:
        if is_plain and run.turns >= _LONG_RUN and (small := in_one_program(problem)):
            # It comes up for air now and then, to report and to hear Ctrl-C.
            run = on_host(_compiled_turns(small, task, run, run.turns + 4 * _LONG_RUN))
        else:
            run = _host_turn(problem, task, run)
        watch.update(run.view.point.theta, run.view.steps, run.passes, run.residual, run.n)
    return run


def turn(problem: Problem, task: Task, run: Run) -> Run:
    return (_host_turn if problem.driver is Driver.HOST else _traced_turn)(problem, task, run)


def enter(function: Callable[..., T], problem: Problem, *args: PyTree, **static: object) -> T:
    """`function(problem, *args)`: in NumPy for the host driver, and as one program otherwise.

    Outside `jit`, `grad` works out its values from concrete inputs, which the host can do.
    """
    if problem.driver is Driver.TRACED and Driver.for_inputs(problem, args) is Driver.HOST:
        problem = replace(problem, source=problem.source.for_host())
    if problem.driver is Driver.HOST:
        has_large_matrices = problem.size > _THREADED and not problem.diagonal
        with contextlib.nullcontext() if has_large_matrices else one_blas_thread():
            return function(problem, *on_host(args), **static)
    found = compiled(function)(problem, *args, **static)
    return found if is_traced(found) else on_host(found)


def in_one_program(problem: Problem) -> Problem | None:
    """The problem for the traced driver, if its rows are one slab, whose shape is free of n."""
    if problem.source.rows is None or problem.diagonal or problem.holds:
        return None
    slabs = problem.source.slabs()
    first = next(slabs)
    return None if next(slabs, None) else replace(problem, source=Whole(first))


def _host_turn(problem: Problem, task: Task, run: Run) -> Run:
    """A call costs more than its sums do, so A comes with G where it is likely to be wanted."""
    parts = EVERYTHING[:2]
    length = max(len(problem.equation.function.graph.steps) / 100, 1)
    if run.passes == 0 or problem.costs_under(_SLIGHT * length**2):
        parts = EVERYTHING
    elif task.method.always_refreshes:
        parts = EVERYTHING[:3]
    means = problem.measure(run.trial, *parts)
    run, said, near, wanted = review(problem, task, run, means)
    formed, cost = wanted, np.float32(0)
    if wanted.any():
        source, parts = task.subsample or problem, EVERYTHING[: 4 if wanted[1] else 3]
        if run.fresh[0]:
            parts = "loss", "scatter"
        elif problem.diagonal:  # a fresh Σ costs little more, and spares too early an audit
            parts = EVERYTHING
        if task.subsample or not said.accept or getattr(means, parts[-1]) is None:
            means = source.measure(run.view.point.theta, *parts)
            cost = np.float32(1 / task.stride(problem))
        view, formed = run.view, np.array([True, means.scatter is not None])
        if not run.fresh[0]:
            view = view._replace(jacobian=source.factor_jacobian(means.jacobian))
        if formed[1]:
            view = view._replace(scatter=source.factor_scatter(means.scatter))
        run = run._replace(view=view)
        near = how_near(problem, task, run)
    return conclude(problem, task, run, said, near, formed, cost)


def _traced_turn(problem: Problem, task: Task, old: Run) -> Run:
    with_jacobian = task.method.always_refreshes and not task.subsample
    means = problem.measure(old.trial, *EVERYTHING[: 3 if with_jacobian else 2])
    run, said, _, wanted = review(problem, task, old, means)
    wanted &= old.halt == RUNNING  # under `vmap`, members that have halted still take turns
    source, view = task.subsample or problem, run.view
    form = functools.partial(source.measure, view.point.theta)

    def jacobian() -> AnyJacobian:
        return source.factor_jacobian((means if with_jacobian else form("jacobian")).jacobian)

    view = view._replace(
        jacobian=when(wanted[0], jacobian, view.jacobian),
        scatter=when(
            wanted[1], lambda: source.factor_scatter(form("scatter").scatter), view.scatter
        ),
    )
    passes = xp.sum(wanted[int(with_jacobian) :], dtype=np.float32)
    run, cost = run._replace(view=view), passes / task.stride(problem)
    return typed_as(
        conclude(problem, task, run, said, how_near(problem, task, run), wanted, cost), old
    )


def _traced_turns(problem: Problem, task: Task, run: Run, until: Array) -> Run:
    like = jax.eval_shape(functools.partial(begin, problem, task))
    return lax.while_loop(
        lambda run: (run.halt == RUNNING) & (run.turns < until),
        functools.partial(_traced_turn, problem, task),
        typed_as(run, like),
    )


_compiled_turns = compiled(_traced_turns)
