"""The public entry point for finding a root."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import check_limit, check_positive
from jaxroot.core.control import Driver
from jaxroot.core.programs import precisely
from jaxroot.core.status import Status
from jaxroot.data.sampler import Draws
from jaxroot.equations.penalty import split_l1
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.equations.subspace import Subspace
from jaxroot.methods.base import Method
from jaxroot.methods.one_pass import OnePass
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.constrained.method import ActiveSet, constrained, find_optimum, resting
from jaxroot.solving.drivers import enter
from jaxroot.solving.implicit import implicitly
from jaxroot.solving.messages import explain
from jaxroot.solving.placing import ON_THE_HOST, narrowest, on_best_device, widened
from jaxroot.solving.progress import Limits, Progress, Watch, is_repeated_ctrl_c
from jaxroot.solving.search import default_method, find_root
from jaxroot.solving.solution import DataError, Interrupted, Solution, SolveError, solution_of
from jaxroot.solving.status import Outcome
from jaxroot.solving.stochastic.epochs import solve_in_epochs
from jaxroot.solving.stochastic.single_pass import solve_in_one_pass

_UNWATCHED = Watch()
# The first kind that a method is of decides how it is run.
_SEARCHES: dict[type, Callable[..., Outcome]] = {
    OnePass: solve_in_one_pass,
    Stochastic: solve_in_epochs,
    ActiveSet: find_optimum,
    Method: find_root,
}


@precisely
def solve(
    H: Any,
    data: PyTree,
    theta0: PyTree = None,
    method: Method | None = None,
    *,
    tol: float | None = None,
    max_steps: int | None = None,
    throw: bool = True,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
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
        bounds: (lower, upper), each like θ, a number or None. A parameter whose equation pulls it
            beyond a bound stays at that bound, and the other equations are solved.

    >>> fit = jaxroot.solve(lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0]), 0.0)
    >>> print(fit.theta, fit.status)
    3.0 converged
    """
    check_positive(tol, "tol")
    check_limit(max_steps, "max_steps", least=0)
    H, l1 = split_l1(H)
    setup = set_up(H, data, theta0, mesh)
    method = constrained(setup, method, bounds, l1)
    method = _default_method(setup.problem) if method is None else check_method(method)
    bound = method.bind(setup.layout)
    setup = setup.given(bound, tol, max_steps)
    if setup.problem.driver is Driver.TRACED:
        how = setup.theta, bound, tol, max_steps
        return _solution(setup, method, implicitly(_find, setup.problem, how))
    with contextlib.closing(Progress(progress)) as watch, on_best_device(setup, bound) as placed:
        narrow = narrowest(placed, bound)
        how = narrow.setup.theta, bound, tol, max_steps
        try:
            outcome = widened(enter(_find, narrow.setup.problem, *how, watch=watch), narrow)
        except KeyboardInterrupt as error:
            if is_repeated_ctrl_c():
                raise
            raise Interrupted(_cut_off(setup, method, watch, narrow, "Interrupted")) from error
        except Exception as error:
            # Only a reader can fail part of the way, and before a step there is nothing to lose.
            if watch.last is None or setup.problem.source.rows is not None:
                raise
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            solution = _cut_off(setup, method, watch, narrow, cause)
            if throw:
                kind = DataError if isinstance(error, ValueError) else SolveError
                raise kind(solution) from error
            return solution
    solution = report(setup, method, bound, outcome, throw)
    if placed is setup:
        return solution
    return replace(solution, _detail=f"{solution.message} {ON_THE_HOST}")


def check_method(method: object) -> Method:
    if not isinstance(method, Method):
        raise TypeError(f"`method` must be an instance such as jaxroot.Newton(), not {method!r}.")
    return method


def report(setup: Setup, method: Method, bound: Method, outcome: Outcome, throw: bool) -> Solution:
    """The solution of a run on the host, which warns or raises if it must."""
    solution = _solution(setup, method, outcome)
    if outcome.ok:
        if not outcome.may_be_minimum:
            doubt = "This root is a maximum or a saddle of the loss, not a minimum."
            warnings.warn(f"{doubt} Try another theta0.", stacklevel=4)
        return solution
    message, bad_data = explain(setup, bound, outcome)
    solution = replace(solution, _detail=message)
    if solution.status == Status.MAX_STEPS and bound.stochastic:
        warnings.warn(message, stacklevel=4)
    elif throw:
        raise (DataError if bad_data else SolveError)(solution)
    return solution


def _find(
    problem: Problem,
    start: Array,
    method: Method,
    tol: Array,
    max_steps: Array,
    watch: Watch = _UNWATCHED,
) -> Outcome:
    limits = Limits(tol, max_steps, watch)
    search = next(search for kind, search in _SEARCHES.items() if isinstance(method, kind))
    return search(problem, start, method, limits)


def _default_method(problem: Problem) -> Method:
    return SGD() if isinstance(problem.source, Draws) else default_method(problem.structure)


def _solution(setup: Setup, method: Method, outcome: Outcome) -> Solution:
    return solution_of(setup, method.name, outcome, resting(method, outcome.theta))


def _cut_off(
    setup: Setup, method: Method, watch: Progress, narrow: Subspace, cause: str
) -> Solution:
    theta, steps, passes, residual = watch.last or (narrow.setup.theta, 0, 0.0, np.inf)
    outcome = Outcome.unmade(narrow.widen(theta), Status.INTERRUPTED).after(passes, steps)
    detail = f"{cause}. To go on, pass this error's `.solution` to `solve` as theta0."
    return replace(_solution(setup, method, outcome._replace(residual=residual)), _detail=detail)
