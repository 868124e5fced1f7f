"""Saying what went wrong, to which parameter or row, and what to try."""

import contextlib
import functools

import numpy as np

from jaxroot.core.matrices import Jacobian
from jaxroot.core.preconditioner import slope_times
from jaxroot.core.status import Status
from jaxroot.data.sampler import Draws
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.jumps.smoothing import HIDDEN_JUMP, has_hidden_jump
from jaxroot.equations.names import listed
from jaxroot.equations.setup import Setup, cross_moments
from jaxroot.methods.base import Method
from jaxroot.methods.fixed_point import FixedPoint
from jaxroot.methods.one_pass import OnePass
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.search import is_as_given
from jaxroot.solving.status import Outcome
from jaxroot.solving.stochastic.checking import has_only_keys
from jaxroot.solving.stochastic.layers import is_layered
from jaxroot.solving.stochastic.tuning import safe_step
from jaxroot.theory import spectrum

_ADVICE = {
    Status.MAX_STEPS: "No root within {steps} steps: the residual is {residual:.3g}, mostly in the "
    "equation for {names}. Raise max_steps, go on from this solution, or try method=None.",
    Status.NO_ROOT: "No root was found: the mean of H stopped shrinking at a residual of "
    "{residual:.3g}, mostly in the equation for {names}. There may be none. If there is one, try "
    "another theta0.",
    Status.SEPARATION: "There is no finite root: H only fades as θ runs to infinity in {names}. "
    "In a regression this is separation: these columns predict some rows perfectly. Drop or merge "
    "them, or add a penalty (l2=). If it is the log of a variance or a dispersion, the data shows "
    "none: fit the model without it.",
    Status.SINGULAR: "The Jacobian is singular, so the equations do not determine {names}. Either "
    "columns are collinear or unused (drop one, or add a penalty), or H is flat here (start closer "
    "to the root).",
    Status.DIVERGED: "The iteration diverged, most of all in {names}.",
    Status.NONFINITE: "H or its Jacobian is NaN or infinite in the equation for {names}. Start "
    "where H is defined and differentiable.",
}


_SPENT = (
    "No root within {steps} steps: the residual is {residual:.3g}, mostly in the equation for "
    "{names}. For more epochs, pass this solution to `solve` as `resume`."
)
_NETWORK = (
    " That is usual for a network, whose Jacobian is singular: judge the run by `history.loss`, or "
    "by `validation` data."
)


def explain(setup: Setup, method: Method, outcome: Outcome) -> tuple[str, bool]:
    """The message for a failure, and whether the data is at fault."""
    status = Status(int(outcome.status))
    names = listed(setup.names, np.asarray(outcome.blame))
    message = _ADVICE[status].format(names=names, steps=outcome.steps, residual=outcome.residual)
    has_epochs = isinstance(method, Stochastic) and not isinstance(setup.problem.source, Draws)
    if status == Status.MAX_STEPS and has_epochs:
        message = _SPENT.format(names=names, steps=outcome.steps, residual=outcome.residual)
    if status == Status.NONFINITE:
        fault = find_bad_row(setup, outcome.theta)
        if fault and (fault.in_data or not _known_cause(setup, outcome)):
            in_block = bool(setup.problem.structure.blocks) and not fault.in_data
            return (
                fault.message + f" This is in the equation for {names}." * in_block,
                fault.in_data,
            )
    if not method.stochastic and (cause := _known_cause(setup, outcome)):
        return cause, False
    if status in (Status.DIVERGED, Status.MAX_STEPS):
        message += _method_advice(setup, method, outcome)
    if status == Status.SINGULAR and setup.layout.dtype == np.float32:
        message += " Centring the columns, or float64, tells nearly collinear ones apart."
    has_step = isinstance(method, Stochastic) and not getattr(method, "tunes_itself", False)
    if has_only_keys(setup.problem) and status != Status.DIVERGED and not has_step:
        message += " SGD with a `step` needs no pilot, so may find a root that this did not."
    jumps = not is_as_given(method) and has_hidden_jump(setup.problem, setup.theta)
    return message + (HIDDEN_JUMP if jumps else ""), False


def _known_cause(setup: Setup, outcome: Outcome) -> str | None:
    moments = functools.partial(cross_moments, lambda _: setup.problem.source, setup.data.schema)
    theta, blame = (setup.layout.unflatten(x) for x in (outcome.theta, outcome.blame))
    return setup.model.cause(theta, blame, moments)


def _method_advice(setup: Setup, method: Method, outcome: Outcome) -> str:
    spent = outcome.status == Status.MAX_STEPS
    if isinstance(method, OnePass):
        return " OnePass needs the rows in a random order: shuffle them, or use another method."
    if method.stochastic and spent and is_layered(setup.problem.equation):
        return _NETWORK
    advice = ""
    is_constant = isinstance(method, SGD) and not callable(method.step)
    if spent and is_constant and method.averages_from is None:  # type: ignore[attr-defined]
        advice = " A constant step never settles: let it decrease, average, or give no step."
    limit = _largest_step(setup, method) if isinstance(method, FixedPoint) else None
    if isinstance(method, SGD) and method.step is not None and not spent:
        with contextlib.suppress(ValueError):  # an H that calls back to Python has no derivative
            limit = safe_step(setup, method)
    if limit is None or np.isnan(limit):
        return advice
    if limit > 0:
        kind = "safe step is about" if method.stochastic else "stable step at theta0 is"
        return f"{advice} The largest {kind} {method.direction * limit:.3g}."  # type: ignore[attr-defined]
    return (
        " At theta0 no step is stable with this sign, since step·QA has an eigenvalue that is not "
        "in the left half-plane: change the sign of H or of the step, take a Q from "
        "jaxroot.stability, or give no step."
    )


def _largest_step(setup: Setup, method: FixedPoint) -> float | None:
    if setup.problem.diagonal:
        return None
    means = setup.problem.measure(setup.theta, "jacobian")
    matrix = method.direction * slope_times(method.Q, means.jacobian.T)
    if not (jacobian := Jacobian.of(matrix)).full_rank:
        return None
    return spectrum.max_step(spectrum.eigenvalues_of(matrix, jacobian.inverse))
