"""Which runs make up a full-batch solve."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.equations.problem import Problem, precisely, staged
from jaxroot.methods.anderson import Anderson
from jaxroot.methods.base import FullBatch, Method, settings
from jaxroot.methods.lbfgs import LBFGS
from jaxroot.methods.newton import Newton
from jaxroot.methods.normal_equations import NormalEquations
from jaxroot.numerics.arrays import Array, xp
from jaxroot.numerics.control import is_traced, is_tracing, on_host, when
from jaxroot.numerics.floats import epsilon, irregular
from jaxroot.solving import driver, history, orthogonal
from jaxroot.solving.driver import Loan, Run, Task, drive
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome, Status
from jaxroot.solving.verdict import verdict

# An outcome's "method" note indexes this.
CHOICES = ("Newton", "Anderson", "LBFGS", "NormalEquations")

# From this many parameters on, a pilot's A and Σ are a large part of a solve.
_DEAR = 64


@settings
@dataclass(frozen=True)
class Automatic(Method):
    """What `method=None` stands for."""


@functools.singledispatch
def run_method(method: Any, problem: Problem, start: Array, limits: Limits) -> Outcome:
    """Solve with a bound method. Each family of methods registers its own way."""
    raise TypeError(f"{method!r} is not a method that `solve` can run.")


@run_method.register
def _run_full_batch(method: FullBatch, problem: Problem, start: Array, limits: Limits) -> Outcome:
    return _judged_run(method, problem, start, limits)[1]


def _judged_run(
    method: FullBatch, problem: Problem, start: Array, limits: Limits
) -> tuple[Run, Outcome]:
    task = _task(method, start, limits)
    problem = placed(problem, task)
    run = drive(problem, task, limits)
    return run, verdict(problem, run, start)


def placed(problem: Problem, task: Task) -> Problem:
    """The problem, marked to be driven from the host if that is needed or is quicker."""
    if not problem.source.compiled:
        return replace(problem, hosted=True)
    brief = driver.is_small(problem) and task.method.max_steps < 10_000
    eager = not (is_traced((problem, task)) or is_tracing())
    return replace(problem, hosted=brief and eager and jax.default_backend() == "cpu")


@run_method.register
def _run_direct(method: NormalEquations, problem: Problem, start: Array, limits: Limits) -> Outcome:
    outcome = _refined(method, problem, start, limits)
    if "regression" not in problem.companions:
        return outcome

    def again() -> Outcome:
        rebased, basis, usable = orthogonal.rebase(problem, start)

        def solve() -> Outcome:
            found = _refined(method, rebased, jnp.zeros_like(start), limits)
            theta = jnp.matmul(basis, found.theta, precision="highest")
            return found._replace(theta=theta, passes=found.passes + outcome.passes + 3)

        return when(usable, solve, outcome)

    status = on_host(outcome.status)
    return when((status != Status.CONVERGED) & (status != Status.NONFINITE), again, outcome)


def _refined(method: NormalEquations, problem: Problem, start: Array, limits: Limits) -> Outcome:
    """A run, and the correction from its last residuals, which needs no further pass.

    With noisy data a step can be within `tol` standard errors and still lack digits that QR has.
    """
    run, outcome = _judged_run(method, problem, start, limits)
    view, halt = on_host((run.view, run.halt))
    step = precisely(view.jacobian.newton)(view.point.value)
    return outcome._replace(theta=view.point.theta + xp.where(halt == driver.CERTAIN, step, 0))


@run_method.register
def _run_automatic(_: Automatic, problem: Problem, start: Array, limits: Limits) -> Outcome:
    def plain(method: FullBatch, problem: Problem = problem) -> Outcome:
        return _named(run_method(method, problem, start, limits), method)

    def by_diagonal() -> Outcome:
        wide = replace(problem, diagonal=True)
        if problem.equation.has_loss:
            return plain(LBFGS(), wide)
        symmetric = on_host(_is_symmetric(wide, start))
        blank = _blank(start)
        outcome = when(symmetric, lambda: plain(LBFGS(), wide), blank)
        return when(~symmetric, lambda: plain(Anderson(memory=20), wide), outcome)

    direct = "regression" in problem.companions
    if problem.diagonal:
        return by_diagonal()
    if problem.unique and any(problem.equation.sparse) and problem.size > 256:
        return by_diagonal()  # a dense A would cost far more than all the passes together
    if problem.source.rows is None or not problem.source.compiled or driver.is_small(problem):
        return plain(NormalEquations() if direct else Newton())  # A costs little more than G
    method = NormalEquations() if direct else Anderson()
    if (stride := _pilot_stride(problem)) == 1:
        return plain(method)
    outcome = _named(_from_pilot(problem, start, limits, stride), Anderson())

    def again() -> Outcome:
        second = _named(run_method(method, problem, outcome.theta, limits), method)
        return second._replace(passes=second.passes + outcome.passes)

    return when(on_host(outcome.status) != Status.CONVERGED, again, outcome)


def _pilot_stride(problem: Problem) -> int:
    """One row in this many is enough for an A that gains a digit or so on each pass."""
    # A row with several linear predictors says more about A.
    form = problem.equation.form
    outputs = max((p.value.size for p in form.predictors), default=1) if form else 1
    enough = max(int(40 * problem.size / outputs**0.5), 4096)
    enough *= 4 if any(problem.equation.sparse) else 1  # a small sample would miss rare columns
    return max(1, min((problem.source.rows or 0) // enough, 64 if problem.size < _DEAR else 16))


def _from_pilot(problem: Problem, start: Array, limits: Limits, stride: int) -> Outcome:
    """Solve a subsample; then, from its root and with its A, all the rows.

    A failure is not explained, but leaves the best θ for another run to go on from.
    """
    rough = problem.size >= _DEAR and start.dtype == np.float64
    pilot = replace(problem.thinned(stride), rough=rough)
    # The pilot's first A and Σ are soon outdated, so where they are dear a quarter of it will do.
    glance = _glance(pilot.thinned(4 * stride), start) if problem.size >= _DEAR else None
    first = drive(pilot, Task(Anderson(), start, 0.3, 40, reach=None), limits, glance)
    root = first.view.point.theta

    def finish() -> Outcome:
        # A fair subsample's root is about √stride standard errors away, and easy to polish.
        steps = 30 if limits.max_steps is None else xp.minimum(limits.max_steps, 30)
        task = Task(Anderson(), root, limits.tol, steps, pilot, None, 10 * stride**0.5)
        loan = Loan(first.view.jacobian, first.view.scatter, on_host(first.passes) / stride)
        run = drive(replace(problem, lossless=True), task, limits, loan)
        failed = _blank(root, problem)._replace(passes=run.passes)
        return when(_found(run), lambda: verdict(problem, run, root), failed)

    return when(_found(first), finish, _blank(start, problem))


@staged
def _glance(quarter: Problem, theta: Array) -> Loan:
    means = quarter.measure(theta, "jacobian", "scatter")
    jacobian = quarter.factor_jacobian(means.jacobian)
    return Loan(jacobian, quarter.factor_scatter(means.scatter), np.float32(1 / 4))


def _found(run: Run) -> Array:
    halt, full_rank = on_host((run.halt, run.view.jacobian.full_rank))
    return full_rank & ((halt == driver.CERTAIN) | (halt == driver.SETTLED))


def _task(method: FullBatch, start: Array, limits: Limits) -> Task:
    steps = method.max_steps if limits.max_steps is None else limits.max_steps
    return Task(method, start, limits.tol, steps)


def _named(outcome: Outcome, method: Method) -> Outcome:
    return outcome._replace(notes=outcome.notes | {"method": np.int32(CHOICES.index(method.name))})


def _blank(start: Array, problem: Problem | None = None) -> Outcome:
    """An outcome that stands for a run that was not made."""
    zero = np.zeros((), start.dtype)
    notes: dict[str, Any] = {"method": np.int32(0)} if problem is None else {}
    if problem is not None and problem.equation.has_loss:
        notes = {"definite": np.False_, "sign": zero}
    return Outcome(
        start,
        np.int32(Status.MAX_STEPS),
        zero,
        np.int32(0),
        np.float32(0),
        history.empty(),
        start,
        notes,
    )


@staged
def _is_symmetric(problem: Problem, theta: Array) -> Array:
    vector = irregular(theta)
    forward, backward = problem.product(theta, vector), problem.product(theta, vector, True)
    return jnp.linalg.norm(forward - backward) <= epsilon(theta) ** 0.5 * jnp.linalg.norm(forward)
