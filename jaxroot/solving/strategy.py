"""Which runs make up a full-batch solve of a smooth equation: a list, tried until one finds a root.

The quick ways come first. Those that mend one kind of failure come last.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, Flag, all_finite, is_numpy, xp
from jaxroot.core.control import choose, when
from jaxroot.core.pytrees import settings
from jaxroot.core.status import Status
from jaxroot.core.tracing.graph import Traced
from jaxroot.data.slab import Batch, on_cpu
from jaxroot.equations.basis import QR_PASSES, rebase
from jaxroot.equations.problem import EVERYTHING, Matrices, Problem
from jaxroot.methods.anderson import Anderson
from jaxroot.methods.base import FullBatch, Method, View
from jaxroot.methods.lbfgs import LBFGS
from jaxroot.methods.levenberg import LevenbergMarquardt
from jaxroot.methods.newton import Newton
from jaxroot.methods.normal_equations import NormalEquations
from jaxroot.solving.certify import certify, is_lost_in_rounding
from jaxroot.solving.nearness import rounding
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import REACH, HeadStart, Task, begin, drive, is_fair
from jaxroot.solving.status import CERTAIN, Outcome, Run

# From this many parameters on, a subsample's A and Σ are a large part of a solve.
_MANY_PARAMETERS = 64
# Up to this many, A from all the rows costs less than the passes that it saves a linear equation.
_DIRECT = 512
# From this many on, BLAS saves more by forming that A in float32 than the corrections cost.
_IN_SINGLE = 192
# Up to this many, A costs BLAS about three passes.
_NARROW = 48
# Most problems that a diagonal suits are solved in fewer steps than this.
_LONG_SEARCH = 100

_FAILURES = tuple(status for status in Status if status != Status.CONVERGED)
LACKS_DIGITS = Status.SINGULAR, Status.NO_ROOT  # what a run may end in if its A is too rough
_MOST_NUMBERS = 2**20  # NumPy takes 5 ms for a product of so many
_ENOUGH = 1e-9  # of each parameter


@settings
@dataclass(frozen=True)
class Automatic(Method):
    """What `method=None` stands for."""


class Attempt(NamedTuple):
    """`run` is given the outcome of the attempt before, and counts only its own passes."""

    run: Callable[[Outcome], Outcome]
    mends: tuple[Status, ...] = _FAILURES  # those after which it is worth making

    def following(self, last: Outcome) -> Outcome:
        is_wanted = xp.any(last.status == np.array(self.mends))
        return when(is_wanted, lambda: self.run(last).after(last.passes), last)


def first_root(attempts: Iterable[Attempt], start: Array) -> Outcome:
    first, *fallbacks = attempts
    outcome = first.run(Outcome.unmade(start))
    for attempt in fallbacks:
        outcome = attempt.following(outcome)
    return outcome


def run_method(method: Method, problem: Problem, start: Array, limits: Limits) -> Outcome:
    """Solve with a bound method."""
    return first_root(_attempts(method, problem, limits), start)


def _attempts(method: Method, problem: Problem, limits: Limits) -> Iterator[Attempt]:
    if isinstance(method, Automatic):
        yield from _automatic(problem, limits)
    elif isinstance(method, NormalEquations):
        if problem.structure.regression is not None and _is_tall(problem):
            yield Attempt(lambda last: _after_one_step(problem, last.theta, limits))
        yield Attempt(lambda last: _refined(method, problem, problem, last.theta, limits))
        if problem.structure.regression is not None:
            unless_nan = tuple(set(_FAILURES) - {Status.NONFINITE})
            yield Attempt(functools.partial(_orthogonally, method, problem, limits), unless_nan)
    elif isinstance(method, LevenbergMarquardt):
        yield from _gauss_newton(method, problem, limits)
    elif isinstance(method, FullBatch):
        yield Attempt(lambda last: _judged_run(method, problem, last.theta, limits)[1])
    else:
        raise TypeError(f"{method!r} is not a method that `solve` can run.")


def _judged_run(
    method: FullBatch, problem: Problem, start: Array, limits: Limits
) -> tuple[Run, Outcome]:
    task = Task.of(method, start, limits, reach=None if problem.region else REACH)
    run = drive(problem, task, limits.observer)
    return run, certify(problem, run, start)


def _automatic(problem: Problem, limits: Limits) -> Iterator[Attempt]:
    # On sparse rows a dense A would cost far more than all the passes together.
    is_sparse = problem.structure.unique and any(problem.equation.sparse) and problem.size > 256
    if problem.diagonal or is_sparse:
        yield Attempt(lambda last: _by_diagonal(problem, last.theta, limits))
        return
    if (steps := _steps_for_one_jacobian(problem)) >= _LONG_SEARCH:
        # Try without A for as long as A would take, which can at worst double the time.
        def briefly(last: Outcome) -> Outcome:
            found = _by_diagonal(problem, last.theta, _at_most(limits, steps))
            return choose(found.ok, found, last.after(found.passes))

        yield Attempt(briefly)

    is_direct = problem.structure.regression is not None
    method = NormalEquations() if is_direct else Newton() if _is_cheap(problem) else Anderson()
    if _is_tall(problem) and not (is_direct and problem.size <= _DIRECT):
        yield Attempt(lambda last: _from_subsample(problem, last.theta, limits).by(Anderson().name))
    yield Attempt(lambda last: run_method(method, problem, last.theta, limits).by(method.name))


def _is_cheap(problem: Problem) -> bool:
    """A card multiplies so fast that a narrow A costs no more than reading the rows."""
    is_narrow = not on_cpu() and problem.size < _MANY_PARAMETERS
    return problem.is_cheap or is_narrow or problem.source.rows is None


def _is_tall(problem: Problem) -> bool:
    """Whether some of the work is better done on a subsample."""
    return not (_is_cheap(problem) or problem.diagonal) and _subsample_stride(problem) > 1


def _steps_for_one_jacobian(problem: Problem) -> int:
    """How many passes take as long as forming and factoring A, roughly. Costs are in ns."""
    equation, rows, d = problem.equation, problem.source.rows, problem.size
    if rows is None or problem.deterministic:
        return 0
    leaves = zip(equation.arguments[0], equation.sparse, strict=True)
    row = sum(100 if sparse else leaf.size for leaf, sparse in leaves) + 20 * equation.value_width
    forming = 0 if any(equation.sparse) else rows * d**2 / 20
    return int((forming + d**3 / 2) / (rows * row + 2e6))


def _by_diagonal(problem: Problem, start: Array, limits: Limits) -> Outcome:
    def run(method: FullBatch) -> Outcome:
        return run_method(method, problem.by_diagonal(), start, limits).by(method.name)

    is_gradient = np.True_ if problem.equation.has_loss else problem.is_symmetric(start)
    outcome = when(is_gradient, lambda: run(LBFGS()), Outcome.unmade(start))
    return when(~is_gradient, lambda: run(Anderson(20)), outcome)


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


def _from_subsample(problem: Problem, start: Array, limits: Limits) -> Outcome:
    """Solve a subsample; then, from its root and with its A, all the rows.

    A failure is not explained, but leaves the best θ for another run to go on from.
    """
    sample, head_start = problem.thinned(stride := _subsample_stride(problem)), None
    method = Newton() if problem.size < _MANY_PARAMETERS and sample.is_cheap else Anderson()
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
    theta, is_root = first.view.point.theta, is_root & first.view.jacobian.full_rank
    finish = _with_whole_jacobian if _jacobian_repays(problem) else _finish
    go_on = functools.partial(finish, problem, sample, theta, head_start, limits)
    return when(is_root, go_on, Outcome.unmade(start))


def _jacobian_repays(problem: Problem) -> bool:
    """Whether A from all the rows takes BLAS less time than the five passes that it saves."""
    equation = problem.equation
    is_narrow = problem.size * equation.value_width <= _NARROW
    return is_narrow and equation.suits_blas and bool(problem.source.tables()) and not problem.holds


def _with_whole_jacobian(
    problem: Problem, sample: Problem, start: Array, head_start: HeadStart, limits: Limits
) -> Outcome:
    """After one step with the subsample's A, that of all the rows gains three digits a pass."""
    means = _lean(problem).measure(start)
    stride, gap = problem.source.rows // sample.source.rows, head_start.meat.length(means.value)  # type: ignore[operator]
    if not (is_fair(gap * np.sqrt(means.n / problem.size), stride) and _has_room(limits, 2)):
        return _finish(problem, sample, start, head_start, limits).after(1)
    theta = start + head_start.jacobian.newton(means.value)
    found = _after_one_step(problem, theta, limits.spending(1), sample)
    found = found.after(1 + head_start.passes, 1)
    return found if found.ok else Outcome.unmade(start).after(found.passes)


def _after_one_step(
    problem: Problem, start: Array, limits: Limits, sample: Problem | None = None
) -> Outcome:
    """Newton's step, and then more with the same A. They are checked by a Σ from a subsample."""
    is_large = problem.size >= _IN_SINGLE and problem.source.tables()
    for rough in [_in_single(problem), problem] if is_large else [problem]:
        means = rough.measure(start, "jacobian", once=True)
        jacobian = rough.factor_jacobian(means.jacobian)
        if rough is problem or jacobian.full_rank:
            break
    theta = start + jacobian.newton(means.value)

    def finish() -> Outcome:
        stride = max((problem.source.rows or 0) // (4096 + 4 * problem.size), 1)
        some = sample or rough.thinned(stride)
        meat = some.factor_meat(some.measure(theta, "meat").meat)
        head_start = HeadStart(jacobian, meat, np.float32(1))
        return _finish(problem, some, theta, head_start, limits.spending(1)).after(0, 1)

    usable = jacobian.full_rank & all_finite(theta) & _has_room(limits, 1)
    return when(usable, finish, Outcome.unmade(start).after(1))


def _has_room(limits: Limits, steps: int) -> Flag:
    return True if limits.max_steps is None else limits.max_steps >= steps


def _lean(problem: Problem) -> Problem:
    """So near the root, the loss is not worth its cost."""
    return replace(problem, equation=problem.equation.without_loss())


def _at_most(limits: Limits, steps: int) -> Limits:
    given = steps if limits.max_steps is None else limits.max_steps
    return limits._replace(max_steps=xp.minimum(given, steps))


def _in_single(problem: Problem) -> Problem:
    is_double = problem.equation.dtype == np.float64
    return replace(problem, matrices=Matrices.SINGLE) if is_double else problem


def _finish(
    problem: Problem, sample: Problem, start: Array, head_start: HeadStart, limits: Limits
) -> Outcome:
    """Steps on all the rows, from near their root. Any further A and Σ come from `sample`."""
    task = Task.of(Anderson(), start, _at_most(limits, 30), reach=None, subsample=sample)
    lean = _lean(problem)
    run = drive(lean, task, limits.observer, begin(lean, task, head_start))
    failed = Outcome.unmade(start).after(run.passes)
    is_found = run.found & run.view.jacobian.full_rank

    def judged() -> Outcome:
        # The next step is within `tol`, needs no pass, and gains as much as the others did.
        ahead = task.method.propose(run.memory, run.view)[1].astype(start.dtype)
        theta = choose(run.halt == CERTAIN, ahead, run.view.point.theta)
        return certify(problem, run, start)._replace(theta=theta)

    return when(is_found, judged, failed)


def _refined(
    method: NormalEquations,
    problem: Problem,
    solved: Problem,
    start: Array,
    limits: Limits,
    basis: Array | None = None,
) -> Outcome:
    """A run on `solved`, which is `problem` itself, or that in a `basis`."""
    # With noisy data a step can be within `tol` standard errors and still lack digits that QR has.
    # The correction from the last residuals needs no further pass.
    run, outcome = _judged_run(method, solved, start, limits)
    theta, value, _ = run.view.point
    theta = choose(run.halt == CERTAIN, theta + run.view.jacobian.newton(value), theta)
    theta = theta if basis is None else basis @ theta
    return outcome._replace(theta=polished(problem, theta, outcome.ok, run.view, basis))


def _orthogonally(
    method: NormalEquations, problem: Problem, limits: Limits, last: Outcome
) -> Outcome:
    rebased, basis, usable = rebase(problem, zeros := xp.zeros_like(last.theta))
    again = functools.partial(_refined, method, problem, rebased, zeros, limits, basis)
    return when(usable, again, last.unspent).after(QR_PASSES)


def _gauss_newton(
    method: LevenbergMarquardt, problem: Problem, limits: Limits
) -> Iterator[Attempt]:
    if problem.diagonal or problem.structure.gauss_newton is None:  # as once H has been smoothed
        yield from _attempts(plainest(problem), problem, limits)
        return
    linearised = problem.with_function(problem.structure.gauss_newton)
    yield Attempt(lambda last: _judged_run(method, linearised, last.theta, limits)[1])

    # With large residuals JᵀJ is not the slope of G, which the check of a doubtful root relies on.
    def exactly(last: Outcome) -> Outcome:
        found = run_method(Newton(), problem, last.theta, limits._replace(max_steps=10))
        return choose(found.ok, found.after(0, last.steps), last.unspent)

    yield Attempt(exactly, LACKS_DIGITS)


def plainest(problem: Problem) -> FullBatch:
    return LBFGS() if problem.diagonal else Newton()


def polished(
    problem: Problem, theta: Array, ok: Array, view: View, basis: Array | None = None
) -> Array:
    """The last digits of a badly conditioned least squares fit, from residuals in `longdouble`.

    Rounding in G = Xᵀ(y − Xθ) costs as many digits as QR loses. `view` is of the finished run,
    which was in terms of φ if θ = `basis`·φ.
    """
    regression, rows = problem.structure.regression, problem.source.rows or np.inf
    is_double = is_numpy(theta) and theta.dtype == np.float64  # JAX has nothing longer
    if not (regression and is_double and rows * theta.size <= _MOST_NUMBERS):
        return theta
    doubt = abs(view.jacobian.inverse) @ rounding(view, view.point.theta)
    if not (ok and view.jacobian.full_rank):
        return theta
    if basis is None and not (doubt > _ENOUGH * abs(theta)).any():
        return theta

    read = jax.tree_util.Partial(_design, regression, theta)
    blocks = [block for _, block in problem.source.each_row(read, theta.size)]
    X, y, penalties, weight = (
        np.concatenate(x, dtype=np.longdouble) for x in zip(*blocks, strict=True)
    )
    W = np.eye(theta.size) if basis is None else basis
    exact = theta.astype(np.longdouble)
    for _ in range(3):
        value = (weight * (y - X @ exact)) @ X / weight.sum() - penalties[0] * exact
        exact += W @ view.jacobian.newton(value @ W)
    return exact.astype(theta.dtype)


def _design(regression: Traced, theta: Array, batch: Batch) -> tuple[Array, ...]:
    return *jax.vmap(regression, (0, None))(batch.dense, theta), batch.weight
