"""The public entry point for finding a root."""

import contextlib
import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxroot.data.sampler import Draws
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.methods.base import Method, check_count, check_positive
from jaxroot.methods.sgd import SGD
from jaxroot.numerics.control import is_traced
from jaxroot.solving import history
from jaxroot.solving.implicit import implicitly
from jaxroot.solving.messages import explain
from jaxroot.solving.plans import Automatic
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.routes import find_root
from jaxroot.solving.solution import DataError, Interrupted, Solution, SolveError
from jaxroot.solving.status import Outcome, Status


def solve(
    H: Any,
    data: Any,
    theta0: Any = None,
    method: Method | None = None,
    *,
    tol: float | None = None,
    max_steps: int | None = None,
    throw: bool = True,
    mesh: Any = None,
    progress: bool | None = None,
) -> Solution:
    """Find the θ at which the mean of `H(row, θ)` over the rows is zero, and check it.

    It works under `jit`, `vmap`, `grad` and `jacfwd`. There a failure is only a status, and the
    derivatives of a failed solve are NaN.

    Args:
        H: One row's equation, which returns the structure of θ; or a built-in model.
        data: A pytree of arrays with rows on the leading axis, or a `Weighted`, `Stream` or
            `Sampler`. With None, H is a deterministic function of θ alone.
        theta0: Where to start: any pytree, or an earlier `Solution`. Built-in models need none.
        method: How to search. None chooses from the problem's size and structure.
        tol: The largest residual to accept, in standard errors. By default 1e-8 in float64, about
            1e-4 in float32, and 1 for stochastic methods.
        max_steps: The most updates of θ to make.
        throw: Whether a failure raises `SolveError`, rather than being returned.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.
        progress: Whether to show a progress bar; by default, only when interactive and slow.

    >>> fit = jaxroot.solve(lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0]), 0.0)
    >>> print(fit.theta, fit.status)
    3.0 converged
    """
    check_positive(tol, "tol")
    if max_steps is not None and not is_traced(max_steps):
        check_count(max_steps, "max_steps", least=0)
    setup = set_up(H, data, theta0, mesh)
    method = _default_method(setup) if method is None else check_method(method)
    bound = method.bind(setup.layout)
    watch = Watch(progress)

    def find(problem: Problem, how: Any) -> Outcome:
        if not problem.source.compiled and is_traced((problem, how)):
            raise TypeError("A Stream, or data on several processes, cannot be under jit or vmap.")
        start, method, tol, max_steps = how
        return find_root(problem, start, method, Limits(tol, max_steps, watch))

    how = setup.theta, bound, tol, max_steps
    try:
        with contextlib.closing(watch):
            traced = is_traced((setup.problem, how))
            outcome = implicitly(find, setup.problem, how) if traced else find(setup.problem, how)
    except KeyboardInterrupt as error:
        raise Interrupted(_cut_off(setup, method, watch, "Interrupted")) from error
    except Exception as error:
        # Only a reader can fail part of the way, and before a step there is nothing to lose.
        if watch.last is None or setup.problem.source.compiled:
            raise
        solution = _cut_off(setup, method, watch, f"{type(error).__name__}: {error}".rstrip("."))
        if throw:
            raise (DataError if isinstance(error, ValueError) else SolveError)(solution) from error
        return solution
    return report(setup, method, bound, outcome, throw)


def check_method(method: Any) -> Method:
    if not isinstance(method, Method):
        raise TypeError(f"`method` must be an instance such as jaxroot.Newton(), not {method!r}.")
    return method


def _default_method(setup: Setup) -> Method:
    if isinstance(setup.problem.source, Draws):
        return SGD()
    return setup.model.default_method() or Automatic()


def report(setup: Setup, method: Method, bound: Method, outcome: Outcome, throw: bool) -> Solution:
    solution = _solution(setup, method, outcome)
    if is_traced((setup.problem, outcome)):
        return solution
    if solution.ok:
        _warn_of_doubts(outcome)
        return solution
    message, bad_data = explain(setup, bound, outcome)
    solution = replace(solution, _detail=message)
    if solution.status == Status.MAX_STEPS and bound.stochastic:
        warnings.warn(message, stacklevel=3)
    elif throw:
        raise (DataError if bad_data else SolveError)(solution)
    return solution


def _solution(setup: Setup, method: Method, outcome: Outcome) -> Solution:
    theta, status, residual, steps, passes, record, _, notes = outcome
    theta = setup.layout.unflatten(theta)
    residual, steps, passes = jax.device_put((residual, steps, passes))
    return Solution(theta, status, residual, steps, passes, record, notes, setup.names, method.name)


def _warn_of_doubts(outcome: Outcome) -> None:
    if not outcome._replace(notes=jax.device_get(outcome.notes)).may_be_minimum:
        warnings.warn(
            "This root is a maximum or a saddle of the loss, not a minimum. Try another theta0.",
            stacklevel=4,
        )


def _cut_off(setup: Setup, method: Method, watch: Watch, cause: str) -> Solution:
    theta, steps, passes, residual = watch.last or (setup.theta, 0, 0.0, np.inf)
    status = np.int32(Status.INTERRUPTED)
    outcome = Outcome(theta, status, residual, steps, passes, history.empty(), theta, {})
    detail = f"{cause}. To go on, pass this error's `.solution` to `solve` as theta0."
    return replace(_solution(setup, method, outcome), _detail=detail)
