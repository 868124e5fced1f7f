"""From any equation to smooth ones that a full-batch method can solve: stacks, starts and jumps."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, epsilon, solve_upper
from jaxroot.core.control import Driver, choose, when
from jaxroot.core.status import Status
from jaxroot.equations.base import Structure
from jaxroot.equations.basis import QR_PASSES, can_rebase, in_basis, rebase
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.jumps.probing import jumping
from jaxroot.equations.jumps.smoothing import broadly_smoothed
from jaxroot.equations.problem import Problem
from jaxroot.methods.base import FullBatch, Method
from jaxroot.methods.levenberg import LevenbergMarquardt
from jaxroot.methods.newton import Newton
from jaxroot.solving.blocks import InOrder, solve_in_order
from jaxroot.solving.continuation import narrow
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome
from jaxroot.solving.strategy import (
    LACKS_DIGITS,
    Attempt,
    Automatic,
    first_root,
    plainest,
    run_method,
)


def default_method(structure: Structure) -> Method:
    if structure.blocks:
        return InOrder()
    return Automatic() if structure.gauss_newton is None else LevenbergMarquardt()


def find_root(problem: Problem, start: Array, method: Method | None, limits: Limits) -> Outcome:
    """With a bound full-batch method, or None for the default."""
    method = method or default_method(problem.structure)
    if isinstance(method, InOrder):
        return solve_in_order(find_root, problem, start, limits)
    if problem.region:  # which has had its start
        return _attempt(method, problem, start, limits)
    warm = warm_up(problem, start, limits)

    def go_on() -> Outcome:
        if is_as_given(method):
            return run_method(method, problem, warm.theta, limits).after(warm.passes)
        search = _in_two_attempts if _can_restart(problem) else _attempt
        return search(method, problem, warm.theta, limits).after(warm.passes)

    # Data that separate the easier equations separate these. Any root that a working correlation
    # then leaves is an artefact.
    return when(warm.status != Status.SEPARATION, go_on, warm)


def is_as_given(method: Method) -> bool:
    """A step that the user gave asks for exactly that recursion."""
    return method.stochastic or getattr(method, "step", None) is not None


def warm_up(problem: Problem, start: Array, limits: Limits) -> Outcome:
    """Replace a start of zeros by the root of a model's easier equations."""

    def solve() -> Outcome:
        last, rough = Outcome.unmade(start), limits._replace(tol=1e-3, max_steps=None)
        for function in problem.structure.starts:
            easier = replace(problem.with_function(function), structure=Structure())
            found = _in_any_basis(run_method, plainest(problem), easier, last.theta, rough)
            last = found.after(last.passes)
        return last

    is_wanted = bool(problem.structure.starts) and (start == 0).all()
    return when(is_wanted, solve, Outcome.unmade(start))


def _can_restart(problem: Problem) -> bool:
    if not (restart := problem.structure.restart) or not restart.graph.outputs:
        return False
    # Smoothing a jump would take longer to compile than the solve itself.
    like = problem.with_function(restart)
    return problem.driver is Driver.HOST or not indicators_of(like.equation).steps


class _Attempts(NamedTuple):
    made: Array
    outcome: Outcome


def _in_two_attempts(method: Method, problem: Problem, start: Array, limits: Limits) -> Outcome:
    """From `start`; and if that is zero and fails, from the root of the model's `restart`."""
    like = replace(problem.with_function(problem.structure.restart), structure=Structure())
    rough = limits._replace(tol=1e-3, max_steps=None)

    def attempt(state: _Attempts) -> _Attempts:
        before, is_second = state.outcome, state.made > 0
        first = when(
            is_second,
            lambda: _attempt(plainest(problem), like, start, rough),
            Outcome.unmade(start),
        )
        found = _attempt(method, problem, first.theta, limits.spending(before.steps))
        found = found.after(before.passes + first.passes, before.steps)
        # A start that overflows says nothing of why there is no root.
        keeps = is_second & ~found.ok & (before.status != Status.NONFINITE)
        return _Attempts(state.made + 1, choose(keeps, before, found))

    def goes_on(state: _Attempts) -> Array:
        budget = limits.spending(state.outcome.steps).max_steps
        is_worthwhile = (start == 0).all() & (True if budget is None else budget > 0)
        return (state.made < 2) & ~state.outcome.ok & is_worthwhile

    # As a loop, the two attempts are compiled once.
    none = _Attempts(np.int32(0), Outcome.unmade(start))
    return problem.driver.do_while(attempt, goes_on, none).outcome


def _attempt(method: Method, problem: Problem, start: Array, limits: Limits) -> Outcome:
    search = _across_jumps if indicators_of(problem.equation).steps else run_method
    return _in_any_basis(search, method, problem, start, limits)


def _in_any_basis(
    search: Callable[..., Outcome], method: Method, problem: Problem, start: Array, limits: Limits
) -> Outcome:
    """Only the host tries again, since a second run would double what a trace compiles."""
    attempts = [Attempt(lambda _: search(method, problem, start, limits))]
    # Least squares has its own way into that basis.
    suits = isinstance(method, Automatic | Newton) and problem.structure.regression is None
    if suits and can_rebase(problem) and problem.driver is Driver.HOST:
        again = functools.partial(_orthogonally, search, problem, start, limits)
        attempts.append(Attempt(again, LACKS_DIGITS))
    return first_root(attempts, start)


def _orthogonally(
    search: Callable[..., Outcome], problem: Problem, start: Array, limits: Limits, last: Outcome
) -> Outcome:
    """The search in an orthogonal basis, if the last one failed for want of digits in A."""
    smooth = broadly_smoothed(problem, start)
    slope = problem.factor_jacobian(smooth.measure(start, "jacobian").jacobian)
    if slope.condition < epsilon(start) ** -0.5:
        return last.unspent
    _, basis, usable = rebase(smooth, start)
    if not usable:  # with a dispersion, say, A is definite only near the root
        _, basis, usable = rebase(smooth, start := last.theta)
    if not usable:
        return last.unspent
    # A direction that only a penalty holds has no noise of its own to measure G by.
    rebased = in_basis(problem, basis, floor=0.01 * problem.structure.unique)
    inner = limits.spending(last.steps)._replace(observer=limits.observer.through(basis.__matmul__))
    found = search(Newton(), rebased, solve_upper(basis, start), inner)
    found = found._replace(theta=basis @ found.theta, choice=last.choice)
    return found.after(1 + QR_PASSES, last.steps) if found.ok else last.unspent


def _across_jumps(method: Method, problem: Problem, start: Array, limits: Limits) -> Outcome:
    first = method if isinstance(method, FullBatch) else plainest(problem)
    plain = functools.partial(run_method, method, problem, start, limits)
    jumps = jumping(problem, start)
    outcome = when(~jumps.any(), plain, Outcome.unmade(start))
    if problem.driver is Driver.HOST and not (jumps.any() or outcome.ok):
        jumps = jumping(problem, outcome.theta)  # a jump may have no size at the start

    def smoothly() -> Outcome:
        found = narrow(problem, jumps, start, first, limits)._replace(may_be_minimum=np.True_)
        return found if first is method else found.by(first.name)

    return when(jumps.any(), smoothly, outcome)
