"""From any equation to smooth ones that a full-batch method can solve: stacks, starts and jumps."""

import functools
from dataclasses import replace

import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.control import select, surely, when
from jaxroot.equations.base import Structure
from jaxroot.equations.jumps.probing import jumping, switches_of
from jaxroot.equations.problem import Problem
from jaxroot.methods.base import FullBatch, Method
from jaxroot.methods.lbfgs import LBFGS
from jaxroot.methods.levenberg import LevenbergMarquardt
from jaxroot.methods.newton import Newton
from jaxroot.solving.blocks import InOrder, solve_in_order
from jaxroot.solving.narrowing import narrow
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome
from jaxroot.solving.strategy import Automatic, choice_of, run_method


def default_method(structure: Structure) -> Method:
    if structure.blocks:
        return InOrder()
    return Automatic() if structure.gauss_newton is None else LevenbergMarquardt()


def find_root(problem: Problem, start: Array, method: Method | None, limits: Limits) -> Outcome:
    """With a bound full-batch method, or None for the default."""
    method = method or default_method(problem.structure)
    if isinstance(method, InOrder):
        return solve_in_order(find_root, problem, start, limits)
    start, passes = warm_up(problem, start, limits)
    if switches_of(problem.equation).steps and not is_as_given(method):
        return _across_jumps(problem, start, method, limits).after(passes)
    return run_method(method, problem, start, limits).after(passes)


def is_as_given(method: Method) -> bool:
    """A step that the user gave asks for exactly that recursion."""
    return method.stochastic or getattr(method, "step", None) is not None


def warm_up(problem: Problem, start: Array, limits: Limits) -> tuple[Array, Array]:
    """Replace a start of zeros by the root of a model's easier equations, and count the passes."""

    def solve() -> tuple[Array, Array]:
        theta, passes = start, np.float32(0)
        for function in problem.structure.starts:
            easier = replace(problem.with_function(function), structure=Structure())
            rough = limits._replace(tol=1e-3, max_steps=None)
            outcome = run_method(_plainest(problem), easier, theta, rough)
            theta, passes = outcome.theta, passes + outcome.passes
        return theta, passes

    is_wanted = bool(problem.structure.starts) and (start == 0).all()
    return when(is_wanted, solve, (start, np.float32(0)))


def _across_jumps(problem: Problem, start: Array, method: Method, limits: Limits) -> Outcome:
    first = method if isinstance(method, FullBatch) else _plainest(problem)
    plain = functools.partial(run_method, method, problem, start, limits)
    jumps = jumping(problem, start)
    outcome = when(~jumps.any(), plain, Outcome.unmade(start))
    if surely(~jumps.any() & ~outcome.ok):  # a jump may have no size at the start
        jumps = jumping(problem, outcome.theta)

    def smoothly() -> Outcome:
        found = narrow(problem, jumps, start, first, limits)._replace(may_be_minimum=np.True_)
        return select(first is not method, lambda: found._replace(choice=choice_of(first)), found)

    return when(jumps.any(), smoothly, outcome)


def _plainest(problem: Problem) -> FullBatch:
    return LBFGS() if problem.diagonal else Newton()
