"""The Jacobian of the mean of an H that jumps, which autodiff alone would miss."""

import warnings
from dataclasses import replace

import jax
import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import frozen, insist, possibly, surely
from jaxroot.core.tracing.graph import trace
from jaxroot.equations.equation import Equation
from jaxroot.equations.jumps.probing import indicators_of, jumping, jumps_anywhere
from jaxroot.equations.jumps.smoothing import (
    density_bandwidths,
    gaussian,
    induced,
    smoothed,
    survey,
)
from jaxroot.equations.problem import Problem

HIDDEN_JUMP = (
    " H jumps as θ moves, in a way that autodiff cannot see and jaxroot cannot smooth: through "
    "floor, round, argmax or an index, or inside a loop, branch or custom derivative. Write the "
    "jump with a comparison, `jnp.where` or `jnp.sign` in H itself, or replace it with a sigmoid."
)


def differentiable(problem: Problem, theta: Array) -> Problem:
    """The problem whose Jacobian at the root `theta` estimates that of E[H].

    That is `problem` itself unless H jumps. If it jumps in a way that cannot be smoothed, this
    raises, or under `jit` returns an equation of NaN.
    """
    return _differentiable(problem, theta, by_row=False)[0]


def differentiable_with_support(problem: Problem, theta: Array) -> tuple[Problem, Array]:
    """For a covariance, which repays the passes that give each row its own bandwidth.

    Also the fewest rows that lie on one side of a jump: infinite if there is no jump.
    """
    return _differentiable(problem, theta, by_row=not problem.diagonal)


def _differentiable(problem: Problem, theta: Array, by_row: bool) -> tuple[Problem, Array]:
    indicators, theta, fewest = indicators_of(problem.equation), frozen(theta), np.float64(np.inf)
    if indicators.steps and possibly((jumps := jumping(frozen(problem), theta)).any()):
        widths, tied, fewest = _bandwidths(frozen(problem), theta, jumps)
        problem = (
            induced(problem, theta, widths, tied) if by_row else smoothed(problem, widths, gaussian)
        )
    if not indicators.hidden or problem.structure.jumps is False:
        return problem, fewest
    seen = insist(
        ~jumps_anywhere(frozen(problem), theta),
        lambda: ValueError("The Jacobian of the mean of H cannot be found." + HIDDEN_JUMP),
    )
    return problem if surely(seen) else _scaled(problem, xp.where(seen, 1, np.nan)), fewest


def has_hidden_jump(problem: Problem, theta: Array) -> Array:
    """Whether H is found to jump, other than at the indicators that can be smoothed."""
    is_suspect = indicators_of(problem.equation).hidden and problem.structure.jumps is not False
    return is_suspect and jumps_anywhere(*frozen((broadly_smoothed(frozen(problem), theta), theta)))


def broadly_smoothed(problem: Problem, theta: Array) -> Problem:
    """Each indicator spread over its mean gap, so that most rows have a slope."""
    if not (indicators := indicators_of(problem.equation)).steps:
        return problem
    unit = survey(problem, theta, np.ones(sum(indicators.sizes), theta.dtype)).mean
    return replace(smoothed(problem, unit, gaussian), structure=problem.structure)


def _bandwidths(problem: Problem, theta: Array, jumps: Array) -> tuple[Array, Array, Array]:
    # Measuring in units of the mean gap makes the result the same in any units of the data.
    unit = survey(problem, theta, np.ones(len(jumps), theta.dtype)).mean
    spread = survey(problem, theta, unit)
    widths, tied = density_bandwidths(spread, theta.size)
    if surely((tied & jumps).any()):
        warnings.warn(
            "Many rows lie exactly on a jump of H, as with the quantile of whole numbers. Standard "
            "errors and derivatives assume continuous data there, so do not rely on them. Adding "
            "uniform noise to the responses (jittering) makes them continuous.",
            stacklevel=5,
        )
    beyond = xp.round(spread.n * xp.minimum(spread.on, 1 - spread.on))
    fewest = xp.where(jumps, beyond, np.inf).min()
    return xp.where(jumps, widths, 0).astype(theta.dtype), tied, fewest


def _scaled(problem: Problem, factor: Array) -> Problem:
    def H(equation: Equation, factor: Array, row: list[Array], theta: Array) -> tuple[Array]:
        return (factor.astype(theta.dtype) * equation(row, theta),)

    bound = jax.tree_util.Partial(H, problem.equation, factor)
    return problem.with_function(trace(bound, *problem.equation.arguments))
