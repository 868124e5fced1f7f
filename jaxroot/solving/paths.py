"""Stochastic methods under `iterate`."""

from jax import Array

from jaxroot.data.walk import walk_over
from jaxroot.equations.problem import Problem
from jaxroot.methods.sgd import SGD
from jaxroot.solving import sweep
from jaxroot.solving.iterate import run_path


@run_path.register
def _path(method: SGD, problem: Problem, start: Array, kept: int, every: int) -> Array:
    walk = walk_over(problem.source, method.order, method.key)
    return sweep.path(method, problem.equation, walk, start, kept, every)
