"""Running Levenberg and Marquardt's method on a model's Gauss–Newton equation."""

from dataclasses import replace

from jax import Array

from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.methods.base import FullBatch
from jaxroot.methods.levenberg import LevenbergMarquardt
from jaxroot.methods.newton import Newton
from jaxroot.numerics.control import on_host, when
from jaxroot.solving.plans import run_method
from jaxroot.solving.progress import Limits
from jaxroot.solving.status import Outcome, Status


@run_method.register
def _run(method: LevenbergMarquardt, problem: Problem, start: Array, limits: Limits) -> Outcome:
    """The "gauss_newton" companion has the value and loss of H, and the Jacobian −JᵀJ."""
    if "gauss_newton" not in problem.companions:  # H has been smoothed
        return run_method(Newton(), problem, start, limits)
    equation = Equation(problem.companions["gauss_newton"], problem.equation.sparse)
    first = run_method.dispatch(FullBatch)(
        method, replace(problem, equation=equation), start, limits
    )

    # With large residuals JᵀJ is not the slope of G, which the check of a doubtful root relies on.
    def exactly() -> Outcome:
        second = run_method(Newton(), problem, first.theta, limits._replace(max_steps=10))
        second = second._replace(
            steps=on_host(first.steps) + on_host(second.steps),
            passes=on_host(first.passes) + on_host(second.passes),
        )
        return when(on_host(second.status) == Status.CONVERGED, lambda: second, first)

    status = on_host(first.status)
    return when((status == Status.SINGULAR) | (status == Status.NO_ROOT), exactly, first)
