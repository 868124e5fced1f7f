"""Which runs make up a full-batch solve of a smooth equation."""

from dataclasses import dataclass, replace

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import choose, surely, when
from jaxroot.core.floats import all_finite
from jaxroot.core.pytrees import settings
from jaxroot.core.status import Status
from jaxroot.data.slab import on_cpu
from jaxroot.equations import orthogonal
from jaxroot.equations.problem import EVERYTHING, Matrices, Problem
from jaxroot.methods.anderson import Anderson
from jaxroot.methods.base import FullBatch, Method
from jaxroot.methods.lbfgs import LBFGS
from jaxroot.methods.levenberg import LevenbergMarquardt
from jaxroot.methods.newton import Newton
from jaxroot.methods.normal_equations import NormalEquations
from jaxroot.solving.certify import certify, is_lost_in_rounding
from jaxroot.solving.progress import Limits
from jaxroot.solving.refinement import polished
from jaxroot.solving.run import CERTAIN, HeadStart, Run, Task, begin, drive
from jaxroot.solving.status import CHOICES, Outcome

# From this many parameters on, a subsample's A and Σ are a large part of a solve.
_MANY_PARAMETERS = 64
# Up to this many, A from all the rows costs less than the passes that it saves a linear equation.
_DIRECT = 512
# From this many on, BLAS saves more by forming that A in float32 than the corrections cost.
_IN_SINGLE = 192
# Most problems that a diagonal suits are solved in fewer steps than this.
_LONG_SEARCH = 100


@settings
@dataclass(frozen=True)
class Automatic(Method):
    """What `method=None` stands for."""


def run_method(method: Method, problem: Problem, start: Array, limits: Limits) -> Outcome:
    """Solve with a bound method."""
    runners = {Automatic: _automatic, NormalEquations: _direct, LevenbergMarquardt: _gauss_newton}
    for kind, runner in runners.items():
        if isinstance(method, kind):
            return runner(method, problem, start, limits)  # type: ignore[operator]
    if not isinstance(method, FullBatch):
        raise TypeError(f"{method!r} is not a method that `solve` can run.")
    return _judged_run(method, problem, start, limits)[1]


def _judged_run(
    method: FullBatch, problem: Problem, start: Array, limits: Limits
) -> tuple[Run, Outcome]:
    steps = method.max_steps if limits.max_steps is None else limits.max_steps
    run = drive(
        problem,
        Task(method, start, limits.tol, steps, None if problem.region else 30.0),
        limits.observer,
    )
    return run, certify(problem, run, start)


def _automatic(_: Automatic, problem: Problem, start: Array, limits: Limits) -> Outcome:
    sparse = any(problem.equation.sparse)
    # On sparse rows a dense A would cost far more than all the passes together.
    if problem.diagonal or (problem.structure.unique and sparse and problem.size > 256):
        return _by_diagonal(problem.by_diagonal(), start, limits)
    if (steps := _steps_for_one_jacobian(problem)) < _LONG_SEARCH:
        return _by_jacobian(problem, start, limits)
    # Try without A for as long as A would take, which can at worst double the time.
    budget = steps if limits.max_steps is None else xp.minimum(limits.max_steps, steps)
    first = _by_diagonal(problem.by_diagonal(), start, limits._replace(max_steps=budget))
    return when(~first.ok, lambda: _by_jacobian(problem, start, limits).after(first.passes), first)


def _steps_for_one_jacobian(problem: Problem) -> int:
    """How many passes take as long as forming and factoring A, roughly. Costs are in ns."""
    equation, rows, d = problem.equation, problem.source.rows, problem.size
    if rows is None or problem.deterministic:
        return 0
    leaves = zip(equation.arguments[0], equation.sparse, strict=True)
    row = sum(100 if sparse else leaf.size for leaf, sparse in leaves) + 20 * equation.value_width
    forming = 0 if any(equation.sparse) else rows * d**2 / 20
    return int((forming + d**3 / 2) / (rows * row + 2e6))


def _by_jacobian(problem: Problem, start: Array, limits: Limits) -> Outcome:
    direct = problem.structure.regression is not None
    # A card multiplies so fast that a narrow A costs no more than reading the rows.
    is_cheap = problem.is_cheap or (not on_cpu() and problem.size < _MANY_PARAMETERS)
    if problem.source.rows is None or is_cheap:
        return _chosen(NormalEquations() if direct else Newton(), problem, start, limits)
    method = NormalEquations() if direct else Anderson()
    if (stride := _subsample_stride(problem)) == 1:
        return _chosen(method, problem, start, limits)
    if direct and problem.size <= _DIRECT:
        first = _after_one_step(problem, start, limits)._replace(choice=choice_of(method))
    else:
        first = _from_subsample(problem, start, limits, stride)
        first = first._replace(choice=choice_of(Anderson()))
    return when(
        ~first.ok, lambda: _chosen(method, problem, first.theta, limits).after(first.passes), first
    )


def choice_of(method: Method) -> Array:
    return np.int32(CHOICES.index(method.name))


def _chosen(method: FullBatch, problem: Problem, start: Array, limits: Limits) -> Outcome:
    return run_method(method, problem, start, limits)._replace(choice=choice_of(method))


def _by_diagonal(problem: Problem, start: Array, limits: Limits) -> Outcome:
    if problem.equation.has_loss:
        return _chosen(LBFGS(), problem, start, limits)
    symmetric = problem.is_symmetric(start)
    outcome = when(
        symmetric, lambda: _chosen(LBFGS(), problem, start, limits), Outcome.unmade(start)
    )
    return when(~symmetric, lambda: _chosen(Anderson(20), problem, start, limits), outcome)


def _subsample_stride(problem: Problem) -> int:
    """One row in this many is enough for an A that gains a digit or so on each pass."""
    if not all(hold.allows_subsample for hold in problem.holds):
        return 1
    # A row with several linear predictors says more about A.
    form = problem.equation.form
    outputs = max((p.value.size for p in form.predictors), default=1) if form else 1
    enough = max(int(28 * problem.size / outputs**0.5), 4096)
    enough *= 4 if any(problem.equation.sparse) else 1  # a small sample would miss rare columns
    most = 64 if problem.size < _MANY_PARAMETERS else 16
    return max(1, min((problem.source.rows or 0) // enough, most))


def _from_subsample(problem: Problem, start: Array, limits: Limits, stride: int) -> Outcome:
    """Solve a subsample; then, from its root and with its A, all the rows.

    A failure is not explained, but leaves the best θ for another run to go on from.
    """
    sample, method, head_start = problem.thinned(stride), Newton(), None
    if problem.size >= _MANY_PARAMETERS or not sample.is_cheap:
        method = Anderson()  # type: ignore[assignment]
    if problem.size >= _MANY_PARAMETERS:
        sample = _in_single(sample)
        # The first A and Σ are soon outdated, so half of the subsample will do for them.
        means = sample.thinned(2).measure(start, *EVERYTHING[2:])
        matrices = sample.factor_jacobian(means.jacobian), sample.factor_meat(means.meat)
        head_start = HeadStart(*matrices, np.float32(1 / 2))
    task = Task(method, start, 0.3, 40, reach=None)
    first = drive(sample, task, limits.observer, begin(sample, task, head_start))
    head_start = HeadStart(first.view.jacobian, first.view.meat, first.passes / stride)
    is_root = first.found & ~is_lost_in_rounding(sample, first, start)
    return when(
        is_root & first.view.jacobian.full_rank,
        lambda: _finish(problem, sample, first.view.point.theta, head_start, limits),
        Outcome.unmade(start),
    )


def _after_one_step(problem: Problem, start: Array, limits: Limits) -> Outcome:
    """The normal equations, checked by a Σ from a subsample, which would cost as much as A."""
    is_large = problem.size >= _IN_SINGLE and problem.source.tables()
    for rough in [_in_single(problem), problem] if is_large else [problem]:
        means = rough.measure(start, "jacobian", once=True)
        jacobian = rough.factor_jacobian(means.jacobian)
        if surely(jacobian.full_rank) or rough is problem:
            break
    theta = start + jacobian.newton(means.value)

    def finish() -> Outcome:
        sample = rough.thinned(max((problem.source.rows or 0) // (4096 + 4 * problem.size), 1))
        meat = sample.factor_meat(sample.measure(theta, "meat").meat)
        head_start = HeadStart(jacobian, meat, np.float32(1))
        return _finish(problem, sample, theta, head_start, limits.spending(1)).after(0, 1)

    has_room = True if limits.max_steps is None else limits.max_steps > 0
    usable = jacobian.full_rank & all_finite(theta) & has_room
    return when(usable, finish, Outcome.unmade(start).after(1))


def _in_single(problem: Problem) -> Problem:
    is_double = problem.equation.dtype == np.float64
    return replace(problem, matrices=Matrices.SINGLE) if is_double else problem


def _finish(
    problem: Problem, sample: Problem, start: Array, head_start: HeadStart, limits: Limits
) -> Outcome:
    """Steps on all the rows, from near their root. Any further A and Σ come from `sample`."""
    steps = 30 if limits.max_steps is None else xp.minimum(limits.max_steps, 30)
    task = Task(Anderson(), start, limits.tol, steps, reach=None, subsample=sample)
    # So near the root, the loss is not worth its cost.
    lean = replace(problem, equation=problem.equation.without_loss())
    run = drive(lean, task, limits.observer, begin(lean, task, head_start))
    failed = Outcome.unmade(start).after(run.passes)
    is_found = run.found & run.view.jacobian.full_rank

    def judged() -> Outcome:
        # The next step is within `tol`, needs no pass, and gains as much as the others did.
        ahead = task.method.propose(run.memory, run.view)[1].astype(start.dtype)
        theta = choose(run.halt == CERTAIN, ahead, run.view.point.theta)
        return certify(problem, run, start)._replace(theta=theta)

    return when(is_found, judged, failed)


def _direct(method: NormalEquations, problem: Problem, start: Array, limits: Limits) -> Outcome:
    def refined(solved: Problem, start: Array, basis: Array = None) -> Outcome:
        # With noisy data a step can be within `tol` standard errors and still lack digits that QR
        # has. The correction from the last residuals needs no further pass.
        run, outcome = _judged_run(method, solved, start, limits)
        theta, value, _ = run.view.point
        theta = choose(run.halt == CERTAIN, theta + run.view.jacobian.newton(value), theta)
        theta = theta if basis is None else basis @ theta
        if surely(outcome.ok):
            theta = polished(problem, theta, run.view, basis)
        return outcome._replace(theta=theta)

    outcome = refined(problem, start)
    if problem.structure.regression is None:
        return outcome

    def again() -> Outcome:
        rebased, basis, usable = orthogonal.rebase(problem, start)
        zeros, spent = xp.zeros_like(start), outcome.passes + 3
        return when(usable, lambda: refined(rebased, zeros, basis).after(spent), outcome)

    return when(~outcome.ok & (outcome.status != Status.NONFINITE), again, outcome)


def _gauss_newton(
    method: LevenbergMarquardt, problem: Problem, start: Array, limits: Limits
) -> Outcome:
    if problem.diagonal:
        return run_method(LBFGS(), problem, start, limits)
    if problem.structure.gauss_newton is None:  # H has been smoothed
        return run_method(Newton(), problem, start, limits)
    linearised = problem.with_function(problem.structure.gauss_newton)
    first = _judged_run(method, linearised, start, limits)[1]

    # With large residuals JᵀJ is not the slope of G, which the check of a doubtful root relies on.
    def exactly() -> Outcome:
        second = run_method(Newton(), problem, first.theta, limits._replace(max_steps=10))
        return choose(second.ok, second.after(first.passes, first.steps), first)

    doubtful = (first.status == Status.SINGULAR) | (first.status == Status.NO_ROOT)
    return when(doubtful, exactly, first)
