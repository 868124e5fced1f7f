"""The one full-batch loop. Python runs it on the host, and `lax.while_loop` in a trace.

Each iteration evaluates one trial point. A and Σ are formed only when the method asks for them or
the run seems finished, so that a root is judged by its own A and Σ.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar, all_finite, xp
from jaxroot.core.control import (
    Driver,
    choose,
    on_host,
    once,
    possibly,
    select,
    surely,
    typed_as,
    when,
)
from jaxroot.core.devices import on_cpu
from jaxroot.core.matrices import distance
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.cpu import one_blas_thread
from jaxroot.data.memory import Whole
from jaxroot.equations.equation import Means
from jaxroot.equations.problem import Problem
from jaxroot.methods.base import FullBatch, Point, Review, View
from jaxroot.solving.certify import fades
from jaxroot.solving.nearness import Nearness, nearness, on_face
from jaxroot.solving.progress import Limits, Moment, Observer
from jaxroot.solving.status import (
    CERTAIN,
    DIVERGED,
    NONFINITE,
    RUNNING,
    SETTLED,
    SPENT,
    STUCK,
    Run,
    no_history,
    recorded,
)

T = TypeVar("T")
Parts: TypeAlias = tuple[str, ...]  # fields of `Means`

_MATRICES = "jacobian", "meat"
# A plain recursion on few rows may take 10⁵ iterations, each cheaper than Python's overhead.
# After this many, compiling the loop is likely to pay.
_LONG_RUN = 500
# With fewer products than this, A and Σ cost less than a second program would to compile. Beyond
# a hundred steps of H, compiling grows with their square.
_SLIGHT = 2e6
REACH = 30.0  # how far ahead to look when G seems to fade, in lengths of the way so far
_DRIFT = 0.7  # a move of G that explains half of Σ, as R² would
_THREADED = 1024  # parameters, above which factoring A gains more from BLAS's threads than it loses


class Task(NamedTuple):
    method: FullBatch
    start: Array
    tol: Scalar | None
    max_steps: Array | int
    reach: Scalar | None = REACH  # None for a run that never looks ahead
    # For a run from the root of a subsample: A and Σ go on coming from that.
    subsample: Problem | None = None

    @classmethod
    def of(cls, method: FullBatch, start: Array, limits: Limits, **options: PyTree) -> "Task":
        steps = method.max_steps if limits.max_steps is None else limits.max_steps
        return cls(method, start, limits.tol, steps, **options)

    def stride(self, problem: Problem) -> int:
        """The rows for each one that A and Σ come from."""
        return problem.source.rows // self.subsample.source.rows if self.subsample else 1  # type: ignore[operator]


class HeadStart(NamedTuple):
    """A and Σ from a subsample, and what they cost in passes of the run that begins with them."""

    jacobian: PyTree
    meat: PyTree
    passes: Array


def enter(function: Callable[..., T], problem: Problem, *args: PyTree, **static: object) -> T:
    """`function(problem, *args)`: in NumPy for the host driver, and as one program otherwise.

    Outside `jit`, `grad` works out its values from concrete inputs, which the host can do.
    """
    if problem.driver is Driver.TRACED and Driver.for_inputs(problem, args) is Driver.HOST:
        problem = replace(problem, source=problem.source.for_host(), region=on_host(problem.region))
    if problem.driver is Driver.TRACED:
        return on_host(compiled(function)(problem, *args, **static))
    # On an accelerator no threads of ours sum over rows, so BLAS may have them all.
    is_threaded = (problem.size > _THREADED and not problem.diagonal) or not on_cpu()
    with contextlib.nullcontext() if is_threaded else one_blas_thread():
        return function(problem, *on_host(args), **static)


def drive(problem: Problem, task: Task, observer: Observer, run: Run | None = None) -> Run:
    """Iterate until the run halts."""
    run = run or begin(problem, task)
    if problem.driver is Driver.TRACED:
        return _iterations(problem, task, run, np.iinfo(np.int32).max)
    is_plain = task.method.max_steps > 20 * _LONG_RUN and not observer.pauses
    while run.halt == RUNNING:
        if is_plain and run.iterations >= _LONG_RUN and (small := in_one_program(problem)):
            # It comes up for air now and then, to report and to hear Ctrl-C.
            run = on_host(compiled(_iterations)(small, task, run, run.iterations + 4 * _LONG_RUN))
        else:
            run = iteration(problem, task, run)
        observer.update(
            Moment(run.view.point.theta, run.view.steps, run.passes, run.residual), run.n
        )
    return run


def _iterations(problem: Problem, task: Task, run: Run, until: Array) -> Run:
    run = typed_as(run, jax.eval_shape(functools.partial(begin, problem, task)))
    step = functools.partial(iteration, problem, task)
    return Driver.TRACED.loop(
        lambda run: (run.halt == RUNNING) & (run.iterations < until), step, run
    )


def in_one_program(problem: Problem) -> Problem | None:
    """The problem for the traced driver, if its rows are one slab, whose shape is free of n."""
    if problem.source.rows is None or problem.diagonal or problem.holds:
        return None
    slabs = problem.source.slabs()
    first = next(slabs)
    return None if next(slabs, None) else replace(problem, source=Whole(first))


def begin(problem: Problem, task: Task, head_start: HeadStart | None = None) -> Run:
    theta = task.start if problem.region is None else problem.region.clip(task.start)
    zero, count = np.zeros((), theta.dtype)[()], np.int32(0)
    jacobian, meat, passes = head_start or _placeholders(problem, theta)
    point = Point(theta, xp.zeros_like(theta), zero if problem.equation.has_loss else None)
    view = View(point, jacobian, meat, count)
    return Run(
        view,
        task.method.start(view),
        n=zero,
        first_jacobian=jacobian.matrix,
        fresh=np.zeros(2, bool),
        residual=zero + np.inf,
        closest=zero + np.inf,
        stalls=count,
        iterations=count,
        passes=passes,
        history=no_history(),
        halt=np.int32(RUNNING),
        drift=zero,
    )


def continued(problem: Problem, task: Task, last: Run) -> Run:
    """A run on the same equation in another region, which needs no pass to know its start."""
    run = begin(problem, task)._replace(view=last.view._replace(steps=np.int32(0)), n=last.n)
    run = run._replace(
        memory=last.memory, first_jacobian=last.view.jacobian.matrix, drift=last.drift
    )
    near, said = _how_near(problem, task, run), Review(np.True_, np.False_, np.False_, np.False_)
    return _conclude(problem, task, run._replace(fresh=np.ones(2, bool)), said, near)


def iteration(problem: Problem, task: Task, old: Run) -> Run:
    """The method's next trial point, one pass there, and its review of that."""
    run = _iteration(problem, task, old, *_parts_of_a_pass(problem, task, old))
    if task.reach is None:
        return run
    is_new = run.fresh[0] & ((run.view.steps > old.view.steps) | ~old.fresh[0])
    is_asked = (old.halt == RUNNING) & (run.halt == RUNNING) & is_new & (run.view.steps > 0)
    look_ahead = functools.partial(fades, problem, run, task.start, task.reach, is_asked)
    has_faded = select(is_asked, look_ahead, np.False_)
    return run._replace(halt=choose(has_faded, np.int32(STUCK), run.halt))


def _parts_of_a_pass(problem: Problem, task: Task, run: Run) -> tuple[Parts, Parts]:
    """Those of A and Σ that every accepted point needs, and those that cost little to bring."""
    # A diagonal Σ costs little beside a diagonal A.
    is_needed = task.method.always_refreshes and not task.subsample
    needed = _MATRICES[: 1 + problem.diagonal] * is_needed
    length = max(len(problem.equation.function.graph.steps) / 100, 1)
    is_slight = problem.costs_under(_SLIGHT * length**2)
    if problem.driver is Driver.TRACED:  # where a pass of its own for Σ is more to compile
        return _MATRICES if needed and (is_slight or problem.is_cheap) else needed, ()
    # On the host a call costs more than small sums do, so both may come with G unasked.
    spare = _MATRICES * bool(run.lacks_matrices or is_slight)
    return needed and (spare or needed), spare


def _iteration(problem: Problem, task: Task, old: Run, needed: Parts, spare: Parts) -> Run:
    propose = functools.partial(task.method.propose, old.memory, _shown(problem, old.view))
    memory, trial = select(old.iterations > 0, propose, (old.memory, old.view.point.theta))
    means = problem.measure(trial := xp.asarray(trial, task.start.dtype), "loss", *needed, *spare)
    run, said = _review(problem, task, old._replace(memory=memory), trial, means)
    # Under `vmap`, members that have halted still iterate.
    is_running = old.halt == RUNNING
    if needed:
        run = _with_matrices(problem, run, means, said.accept & is_running, needed)
    near = _how_near(problem, task, run)
    run = _with_stalls(problem, run, near)

    if others := _MATRICES[len(needed) :]:
        run, wanted = _wanted(problem, task, run, said, near)
        if possibly((wanted := wanted & is_running).any()):
            run = _refreshed(
                problem, task, run, wanted, others, means if surely(said.accept) else None
            )
            near = _how_near(problem, task, run)

    first = choose(old.lacks_matrices, run.view.jacobian.matrix, run.first_jacobian)
    return _conclude(
        problem, task, run._replace(first_jacobian=first, passes=run.passes + 1), said, near
    )


def _review(
    problem: Problem, task: Task, run: Run, theta: Array, means: Means
) -> tuple[Run, Review]:
    trial, begun = Point(theta, means.value, means.loss), run.iterations > 0
    # θ₀ is accepted unseen. It is shown as a move of zero, which leaves a method's tables of past
    # moves as they were: on a wide problem, choosing between two of those costs more than a pass.
    before = run.view._replace(point=choose(begun, run.view.point, trial))
    memory, said = task.method.review(run.memory, _shown(problem, before), trial)
    memory = jax.tree.map(
        lambda new, old: new if np.ndim(new) == 2 else choose(begun, new, old), memory, run.memory
    )
    said = once(Review(*(np.True_ & flag for flag in choose(begun, said, Review(True)))))
    view = run.view._replace(
        point=choose(said.accept, trial, run.view.point),
        steps=run.view.steps + (said.accept & begun),
    )
    return run._replace(view=view, memory=memory, n=means.n, fresh=run.fresh & ~said.accept), said


def _with_matrices(problem: Problem, run: Run, means: Means, flag: Array, parts: Parts) -> Run:
    """With these `parts` of the means factored, if `flag`."""

    def factored() -> dict[str, PyTree]:
        factors = {"jacobian": problem.factor_jacobian, "meat": problem.factor_meat}
        return {part: factors[part](getattr(means, part)) for part in parts}

    view = run.view._replace(
        **select(flag, factored, {part: getattr(run.view, part) for part in parts})
    )
    drift = run.drift * ~flag if "meat" in parts else run.drift
    return run._replace(
        view=view, fresh=run.fresh | (flag & np.isin(_MATRICES, parts)), drift=drift
    )


def _with_stalls(problem: Problem, run: Run, near: Nearness) -> Run:
    def count() -> tuple[Array, Array]:
        gap = near.residual if problem.region else distance(run.view.jacobian, run.view.point.value)
        return xp.where(gap < run.closest, 0, run.stalls + 1), xp.minimum(gap, run.closest)

    afresh = np.int32(0), np.full((), np.inf, run.view.point.theta.dtype)
    stalls, closest = select(near.near_rounding & (run.iterations > 0), count, afresh)
    return run._replace(stalls=stalls, closest=closest)


def _wanted(
    problem: Problem, task: Task, run: Run, said: Review, near: Nearness
) -> tuple[Run, Array]:
    """Which of A and Σ are to be formed. Those that would add nothing come to count as fresh."""
    halt, structure = _halt(problem, task, run, said, near), problem.structure
    if task.subsample:
        # This θ is within a few of the subsample's standard errors of where A and Σ were formed.
        run = run._replace(fresh=run.fresh | (halt == CERTAIN) | (halt == STUCK))
    # A new A would add nothing to the verdict, or would be the same.
    is_known = structure.unique or structure.regression is not None
    if problem.is_penalised:  # nor would a new Σ, unless it has had room to shrink
        is_done = (halt == CERTAIN) & (run.iterations > 0)
        run = run._replace(fresh=run.fresh | (is_done & xp.array([True, run.drift < _DRIFT])))
    elif is_known and not task.method.always_refreshes:
        run = run._replace(fresh=run.fresh | ((halt == CERTAIN) & np.array([True, False])))

    audit = run.lacks_matrices | ((halt != RUNNING) & ~_is_early(task, run, near))
    # With its own Σ no residual can exceed √n, so this Σ no longer measures anything.
    outdated = False if problem.deterministic else near.residual**2 > 4 * run.n
    is_renewed = said.refresh & (problem.is_penalised and not task.method.always_refreshes)
    return run, xp.array([audit | said.refresh, audit | outdated | is_renewed]) & ~run.fresh


def _refreshed(
    problem: Problem,
    task: Task,
    run: Run,
    wanted: Array,
    parts: Parts,
    at_hand: Means | None,
) -> Run:
    """With the `wanted` ones among `parts` formed at the accepted point, in one pass."""
    source = task.subsample or problem
    # A fresh diagonal Σ costs little more, and spares too early an audit.
    flags = {"jacobian": wanted[0], "meat": wanted[1] | (wanted[0] & problem.diagonal)}
    parts = tuple(part for part in parts if possibly(flags[part]))
    is_at_hand = (
        at_hand and not task.subsample and all(getattr(at_hand, x) is not None for x in parts)
    )

    def formed() -> Run:
        means = at_hand if at_hand and is_at_hand else source.measure(run.view.point.theta, *parts)
        # On the host a pass may bring a Σ that was not asked for.
        own = {*parts, *["meat"] * (means.meat is not None)}
        found = _with_matrices(source, run, means, np.True_, tuple(sorted(own)))
        return found._replace(
            passes=run.passes + np.float32((not is_at_hand) / task.stride(problem))
        )

    return when(wanted.any(), formed, run)


def _conclude(problem: Problem, task: Task, run: Run, said: Review, near: Nearness) -> Run:
    """Record the iteration, and whether the run halts. A verdict needs a fresh A and Σ."""
    halt = _halt(problem, task, run, said, near)
    halt = choose(run.fresh.all() | (halt == STUCK), halt, np.int32(RUNNING))
    return run._replace(
        residual=near.residual,
        iterations=run.iterations + 1,
        history=recorded(
            run.history, run.passes, near.residual, run.iterations, run.view.point.loss
        ),
        halt=halt,
        drift=run.drift + near.square**0.5 if problem.is_penalised else run.drift,
    )


def _shown(problem: Problem, view: View) -> View:
    """With the parts that a method may ask for, and that no loop can carry."""
    linearised = functools.partial(problem.linearised, view.point.theta)
    return view._replace(region=problem.region, linearised=linearised)


def _how_near(problem: Problem, task: Task, run: Run) -> Nearness:
    view = run.view
    if problem.region:
        problem, view = on_face(problem, view, factored=False)
    return nearness(problem, view, run.n, task.start, task.tol, task.stride(problem))


def _is_early(task: Task, run: Run, near: Nearness) -> Array:
    """Whether a fresh Σ may well undo a narrow success, which one more quick step would widen."""
    is_narrow = near.within_tol & (near.residual > near.limit / 4)
    is_quick = (3 * near.residual < run.residual) & (not task.method.always_refreshes)
    return is_narrow & is_quick & (run.view.steps < task.max_steps)


def _halt(problem: Problem, task: Task, run: Run, said: Review, near: Nearness) -> Array:
    view, patience = run.view, task.method.patience
    is_singular = ~view.jacobian.full_rank & (problem.region is None)
    settled = (
        near.within_tol
        | (near.at_rounding & ((run.stalls >= patience) | is_singular))
        | (near.near_rounding & ((run.stalls >= 5 * patience) | said.stuck))
    )
    unfair = task.subsample is not None and ~is_fair(near.residual, task.stride(problem))
    reasons = {
        NONFINITE: ~all_finite(view.point.value),
        CERTAIN: near.certain,
        SETTLED: settled,  # and `certify` takes a closer look
        DIVERGED: said.diverged,
        STUCK: said.stuck | unfair,
        SPENT: (view.steps >= task.max_steps) | (run.iterations / 50 > task.max_steps),
    }
    halt = np.int32(RUNNING)
    for reason, holds in reversed(reasons.items()):
        halt = choose(holds, np.int32(reason), halt)
    return halt


def is_fair(residual: Array, stride: int) -> Array:
    """A fair subsample's root is about √stride standard errors from that of all the rows."""
    return residual <= 10 * stride**0.5


def _placeholders(problem: Problem, theta: Array) -> HeadStart:
    """Ones in place of A and Σ, shaped after those of a single parameter."""
    one = np.ones((1,) if problem.diagonal else (1, 1), theta.dtype)
    jacobian, meat = jax.tree.map(
        lambda part: xp.ones_like(theta, part.dtype, shape=theta.shape * part.ndim),
        (problem.factor_jacobian(one), problem.factor_meat(one)),
    )
    return HeadStart(jacobian, meat, np.float32(0))
