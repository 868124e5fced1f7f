"""The way from a problem to its root."""

from jax import Array

from jaxroot.equations.problem import Problem
from jaxroot.methods.base import Method
from jaxroot.solving.plans import run_method
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome


def find_root(problem: Problem, start: Array, method: Method, limits: Limits) -> Outcome:
    return run_method(method, problem, start, limits)


def differentiable(problem: Problem, theta: Array) -> Problem:
    """The problem whose Jacobian at the root `theta` estimates that of E[H]."""
    return problem
