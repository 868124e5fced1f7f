"""The public entry point for finding a root."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any

from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.checks import check_limit, check_positive
from jaxroot.core.control import Driver
from jaxroot.core.devices import on_cpu
from jaxroot.core.status import Status
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.sampler import Draws
from jaxroot.equations.model import keeping_loss, split_l1
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.methods.base import Method
from jaxroot.methods.one_pass import OnePass
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.checkpoint import blank_theta
from jaxroot.solving.constrained import Constrained, constrained, find_optimum
from jaxroot.solving.implicit import implicitly
from jaxroot.solving.messages import explain
from jaxroot.solving.placing import ON_THE_HOST, narrowest, on_best_device, on_callers_mesh, widened
from jaxroot.solving.progress import Limits, Observer, is_repeated_ctrl_c
from jaxroot.solving.run import enter
from jaxroot.solving.search import default_method, find_root
from jaxroot.solving.solution import DataError, Interrupted, Solution, SolveError, solution_of
from jaxroot.solving.status import Outcome
from jaxroot.solving.stochastic.epochs import solve_in_epochs
from jaxroot.solving.stochastic.layers import is_network
from jaxroot.solving.stochastic.single_pass import solve_in_one_pass
from jaxroot.solving.training import Failed, Monitor, Stopped, Training, held_out

_UNOBSERVED = Observer()
# The first kind that a method is of decides how it is run.
_SEARCHES: dict[type, Callable[..., Outcome]] = {
    OnePass: solve_in_one_pass,
    Stochastic: solve_in_epochs,
    Constrained: find_optimum,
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
    callback: Callable[[Solution], object] | None = None,
    validation: PyTree = None,
    patience: int | None = None,
    resume: Solution | str | PathLike[str] | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> Solution:
    """Find the θ at which the mean of `H(row, θ)` over the rows is zero, and check it.

    It works under `jit`, `vmap`, `grad` and `jacfwd`. There a failure is only a status, and the
    derivatives of a failed solve are NaN.

    Args:
        H: One row's equation, which returns the structure of θ; or a built-in model.
        data: A pytree of arrays with rows on the leading axis, or a `Weighted`, `Stream` or
            `Sampler`. With None, H is a function of θ alone, or of θ and a key if it is `keyed`.
        theta0: Where to start: any pytree, an earlier `Solution` or a `Path`. Built-in models need
            none.
        method: How to search. None chooses from the problem's size and structure.
        tol: The largest residual to accept, in standard errors. By default 1e-8 in float64, about
            1e-4 in float32, and 1 for stochastic methods.
        max_steps: The most updates of θ to make.
        throw: Whether a failure raises `SolveError`, rather than being returned.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.
        progress: Whether to show a progress bar; by default, only when interactive and slow.
        bounds: (lower, upper), each like θ, a number or None. A parameter whose equation pulls it
            beyond a bound stays at that bound, and the other equations are solved.
        callback: Is called with the `Solution` so far after each epoch, or each step of a
            full-batch method, and stops the run by returning True.
        validation: Data on which the loss is measured as often. The result is the iterate at which
            that was lowest.
        patience: How many epochs or steps in a row it may fail to fall before the run stops; by
            default 5.
        resume: An earlier `Solution` of SGD, or the path of its checkpoint, to go on from exactly.
            `epochs` and `max_steps` then count from there.
        checkpoint: A file that is replaced, atomically, by the state of SGD after each epoch.

    >>> fit = jaxroot.solve(lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0]), 0.0)
    >>> print(fit.theta, fit.status)
    3.0 converged
    """
    check_positive(tol, "tol")
    check_limit(max_steps, "max_steps", least=0)
    training = Training.of(callback, validation, patience, resume, checkpoint)
    if theta0 is None and training.resume:
        theta0 = resume if isinstance(resume, Solution) else blank_theta(training.resume)
    H, l1 = split_l1(keeping_loss(H) if trains(method) else H)
    setup = set_up(H, data, theta0, mesh, trains(method))
    if bounds is not None or l1 is not None:
        setup, method = constrained(setup.given(tol, max_steps, l1, bounds), method, bounds, l1)
    method = _default_method(setup.problem) if method is None else method
    check_method(method, setup.problem)
    bound = method.bind(setup.layout)
    setup = training.suited(setup.given(bound, tol, max_steps), method)
    if setup.problem.driver is Driver.TRACED:
        return solution_of(
            setup, method.name, on_callers_mesh(_traced, setup, bound, tol, max_steps)
        )
    with on_best_device(setup, bound) as placed:
        judged_on = None if validation is None else held_out(H, validation, setup, mesh)
        narrow, is_on_cpu = narrowest(placed, bound), on_cpu()
        how = narrow.setup.theta, bound, tol, max_steps
        observer = Monitor(progress, training, judged_on, setup, narrow, method)
        try:
            with contextlib.closing(observer):
                outcome = widened(
                    enter(_find, narrow.setup.problem, *how, observer=observer), narrow
                )
        except Stopped as stop:
            return observer.stopped(str(stop))
        except Failed as failure:
            cause = failure.__cause__
            raise SolveError(observer.cut_off(f"{failure} {_named(cause)}")) from cause
        except KeyboardInterrupt as error:
            if is_repeated_ctrl_c():
                raise
            raise Interrupted(observer.cut_off("Interrupted")) from error
        except Exception as error:
            # Only a reader can fail part of the way, and before a step there is nothing to lose.
            if observer.last is None or not observer.has_reader:
                raise
            solution = observer.cut_off(_named(error))
            if throw:
                kind = DataError if isinstance(error, ValueError) else SolveError
                raise kind(solution) from error
            return solution
    if observer.has_better and outcome.status not in (Status.DIVERGED, Status.NONFINITE):
        return observer.stopped("The run went on past its best.")
    has_epochs, begun = getattr(method, "epochs", None) is not None, training.steps_made
    is_cut = max_steps is not None and outcome.steps >= begun + max_steps
    # A network has no root to reach, so `max_steps` too says only how long it is to train.
    is_done = (
        is_network(setup.problem.equation)
        if is_cut and trains(method)
        else has_epochs and not is_cut
    )
    asked = max_steps is not None or has_epochs
    solution = report(setup, method, bound, outcome, throw, observer.completed, asked, is_done)
    if is_on_cpu == on_cpu():
        return solution
    return replace(solution, _detail=f"{solution.message} {ON_THE_HOST}")


def trains(method: object) -> bool:
    """Whether it is SGD with a step or an optimizer of the user's, as in a loop of their own."""
    return isinstance(method, SGD) and not method.tunes_itself


def check_method(method: object, problem: Problem) -> Method:
    if not isinstance(method, Method):
        raise TypeError(f"`method` must be an instance such as jaxroot.Newton(), not {method!r}.")
    if method.stochastic and problem.holds:
        raise TypeError(problem.holds[0].refusal)
    return method


def report(
    setup: Setup,
    method: Method,
    bound: Method,
    outcome: Outcome,
    throw: bool,
    completed: Callable[[Solution], Solution] = lambda solution: solution,
    asked: bool = False,
    is_done: bool = False,
) -> Solution:
    """The solution of a run on the host, which warns or raises if it must.

    A stochastic run that was `asked` for so many epochs or steps needs no A of full rank. One that
    `is_done` has run as long as it was meant to, which calls for no warning.
    """
    solution = completed(solution_of(setup, method.name, outcome))
    if outcome.ok:
        if not outcome.may_be_minimum:
            doubt = "This root is a maximum or a saddle of the loss, not a minimum."
            warnings.warn(f"{doubt} Try another theta0.", stacklevel=4)
        return solution
    message, bad_data = explain(setup, bound, outcome)
    solution = replace(solution, _detail=message)
    is_flat = solution.status == Status.SINGULAR and asked and throw
    if bound.stochastic and (solution.status == Status.MAX_STEPS or is_flat):
        if is_flat or not is_done:
            warnings.warn(message, stacklevel=4)
    elif throw:
        raise (DataError if bad_data else SolveError)(solution)
    return solution


def _find(
    problem: Problem,
    start: Array,
    method: Method,
    tol: Scalar | None,
    max_steps: Array | int | None,
    observer: Observer = _UNOBSERVED,
) -> Outcome:
    limits = Limits(tol, max_steps, observer)
    search = next(search for kind, search in _SEARCHES.items() if isinstance(method, kind))
    return search(problem, start, method, limits)


def _traced(setup: Setup, *how: PyTree) -> Outcome:
    return implicitly(_find, setup.problem, (setup.theta, *how))


def _default_method(problem: Problem) -> Method:
    return SGD() if isinstance(problem.source, Draws) else default_method(problem.structure)


def _named(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".")
