"""The way from a problem to its root."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.equations.equation import Equation
from jaxroot.equations.graph import trace
from jaxroot.equations.probing import jumping, jumps_anywhere, switches_of
from jaxroot.equations.problem import Problem
from jaxroot.equations.smoothing import (
    density_bandwidths,
    equation_arguments,
    gaussian,
    smoothed,
    survey,
)
from jaxroot.methods.base import FullBatch, Method
from jaxroot.methods.lbfgs import LBFGS
from jaxroot.methods.newton import Newton
from jaxroot.numerics.control import frozen, is_traced, on_host, when
from jaxroot.solving.blocks import InOrder, solve_in_order
from jaxroot.solving.narrowing import narrow
from jaxroot.solving.plans import Automatic, run_method
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome

HIDDEN_JUMP = (
    " H jumps as θ moves, in a way that autodiff cannot see and jaxroot cannot smooth: through "
    "floor, round, argmax or an index, or inside a loop, branch or custom derivative. Write the "
    "jump with a comparison, `jnp.where` or `jnp.sign` in H itself, or replace it with a sigmoid."
)


def find_root(problem: Problem, start: Array, method: Method, limits: Limits) -> Outcome:
    if isinstance(method, InOrder):
        return solve_in_order(find_root, problem, start, method, limits)
    # A stochastic method may have a pilot to warm up on, so it decides for itself.
    start, passes = (start, 0) if method.stochastic else warm_up(problem, start, limits)
    switches = switches_of(problem.equation)
    # A step that the user gave asks for exactly that recursion.
    as_given = method.stochastic or getattr(method, "step", None) is not None
    if switches.steps and not as_given:
        outcome = _across_jumps(problem, start, method, limits)
    else:
        outcome = run_method(method, problem, start, limits)
    unexplained = switches.hidden and not switches.steps and not as_given
    if unexplained and not is_traced(outcome) and outcome.status:
        outcome = outcome._replace(notes=outcome.notes | {"jumps": jumps_anywhere(problem, start)})
    return outcome._replace(passes=on_host(outcome.passes) + passes)


def differentiable(problem: Problem, theta: Array) -> Problem:
    """The problem whose Jacobian at the root `theta` estimates that of E[H].

    That is `problem` itself unless H jumps. If it jumps in a way that cannot be smoothed, this
    raises, or under `jit` returns an equation of NaN.
    """
    switches = switches_of(problem.equation)
    if not switches.steps and not switches.hidden:
        return problem
    theta = frozen(theta)
    if switches.steps:
        fixed = frozen(problem)
        jumps = on_host(jumping(fixed, theta))
        if is_traced(jumps) or jumps.any():
            problem = smoothed(problem, _bandwidths(fixed, theta, jumps), gaussian)
    if not switches.hidden:
        return problem
    unseen = jumps_anywhere(frozen(problem), theta)
    if is_traced(unseen):
        return _scaled(problem, jnp.where(unseen, jnp.nan, 1).astype(theta.dtype))
    if unseen:
        raise ValueError("The Jacobian of the mean of H cannot be found." + HIDDEN_JUMP)
    return problem


def easier_equations(problem: Problem) -> list[str]:
    return sorted(name for name in problem.companions if name.startswith("start "))


def warm_up(problem: Problem, start: Array, limits: Limits) -> tuple[Array, Any]:
    """Replace a start of zeros by the root of a model's easier equations, and count the passes."""
    if not (names := easier_equations(problem)):
        return start, 0

    def solve() -> tuple[Array, Any]:
        theta, passes = start, np.float32(0)
        for name in names:
            equation = Equation(problem.companions[name], problem.equation.sparse)
            easier = replace(problem, equation=equation, companions={}, unique=False)
            rough = limits._replace(tol=1e-3, max_steps=None)
            outcome = run_method(_plainest(problem), easier, theta, rough)
            theta, passes = outcome.theta, passes + on_host(outcome.passes)
        return theta, passes

    return when((on_host(start) == 0).all(), solve, (start, np.float32(0)))


def _across_jumps(problem: Problem, start: Array, method: Method, limits: Limits) -> Outcome:
    plain = functools.partial(run_method, method, problem, start, limits)
    first = method if isinstance(method, FullBatch) else _plainest(problem)
    smoothly = functools.partial(narrow, problem, start=start, method=first, limits=limits)
    jumps = on_host(jumping(problem, start))
    if is_traced((jumps, problem, start, method, limits.tol, limits.max_steps)):
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(plain))
        outcome = when(~jumps.any(), plain, blank)
        return when(jumps.any(), lambda: _like(blank, smoothly(jumps)), outcome)
    if not jumps.any():
        # A jump may have no size at the start.
        outcome = plain()
        if not outcome.status or not (jumps := on_host(jumping(problem, outcome.theta))).any():
            return outcome
    named = {"method": np.int32(2 * problem.diagonal)} if isinstance(method, Automatic) else {}
    return smoothly(jumps)._replace(notes=named)


def _like(blank: Outcome, outcome: Outcome) -> Outcome:
    return outcome._replace(notes=blank.notes)


def _plainest(problem: Problem) -> FullBatch:
    return LBFGS() if problem.diagonal else Newton()


def _bandwidths(problem: Problem, theta: Array, jumps: Any) -> Any:
    # Measuring in units of the mean gap makes the result the same in any units of the data.
    unit = survey(problem, theta, np.ones(len(jumps), theta.dtype)).mean
    widths, tied = density_bandwidths(survey(problem, theta, unit), theta.size)
    if is_traced((jumps, tied)):
        return jnp.where(jumps, widths, 0)
    if (tied & jumps).any():
        warnings.warn(
            "Many rows lie exactly on a jump of H, as with the quantile of whole numbers. Standard "
            "errors and derivatives assume continuous data there, so do not rely on them. Adding "
            "uniform noise to the responses (jittering) makes them continuous.",
            stacklevel=4,
        )
    return np.where(jumps, widths, 0)


def _scaled(problem: Problem, factor: Array) -> Problem:
    def H(equation: Equation, factor: Array, row: list[Array], theta: Array) -> tuple[Array]:
        return (factor * equation(row, theta),)

    equation = problem.equation
    function = trace(jax.tree_util.Partial(H, equation, factor), *equation_arguments(equation))
    return replace(problem, equation=Equation(function, equation.sparse))
