"""A solve under bounds or an l1 penalty, and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import Driver, known
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.pytrees import settings, static
from jaxroot.data.sampler import Draws
from jaxroot.equations.jumps.probing import jumping, switches_of
from jaxroot.equations.jumps.slope import HIDDEN_JUMP, has_hidden_jump
from jaxroot.equations.jumps.smoothing import barrier, smoothed, survey, with_bandwidths
from jaxroot.equations.parameters import listed
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.methods.base import Method
from jaxroot.methods.newton import Newton
from jaxroot.solving.constrained.centring import Centred
from jaxroot.solving.constrained.descent import descend
from jaxroot.solving.constrained.face import judged
from jaxroot.solving.constrained.objectives import Objective, objective_for
from jaxroot.solving.constrained.region import Region
from jaxroot.solving.full_batch.search import find_root, warm_up
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.solution import Resting
from jaxroot.solving.status import Outcome


@settings
@dataclass(frozen=True, eq=False)
class ActiveSet(Method):
    """What `method=None` stands for under bounds or an l1 penalty."""

    projection: Region
    setup: Setup = static()


def find_optimum(problem: Problem, start: Array, method: ActiveSet, limits: Limits) -> Outcome:
    centred = Centred.of(method.setup, problem, method.projection)
    if centred.problem is not problem:  # a watch would be shown another intercept
        limits = limits._replace(watch=Watch())
    found = optimum(centred.problem, centred.inward(start), method, limits)
    return found._replace(theta=centred.outward(found.theta))


def optimum(problem: Problem, start: Array, method: ActiveSet, limits: Limits) -> Outcome:
    region, setup = method.projection, method.setup
    start, passes = warm_up(problem, start, limits)
    start = region.clip(start)
    jumps = (
        jumping(problem, start.astype(setup.layout.dtype))
        if switches_of(problem.equation).steps
        else np.False_
    )
    if jumps.any():
        outcome = _across_jumps(problem, jumps, region, start, limits, setup.names)
    elif problem.equation.has_loss:
        outcome = judged(objective_for(setup, problem), region, start, limits)
    else:
        outcome = _either_way(problem, region, start, limits, setup.names)[1]
    return outcome.after(passes)


def resting(method: Method, theta: Array) -> Resting:
    if not isinstance(method, ActiveSet):
        return Resting()
    region = method.projection
    return Resting(tuple(np.flatnonzero(region.at_bound(theta)).tolist()), bool(region.l1.any()))


def constrained(setup: Setup, method: Method | None, bounds: PyTree, l1: float) -> Method | None:
    """The method for these bounds and this penalty. If there are none, the one that was given."""
    if bounds is None and not l1:
        return method
    option = "`l1`" if l1 else "`bounds`"
    if setup.problem.driver is Driver.TRACED or (bounds is not None and known(bounds) is None):
        raise TypeError(f"{option} needs Python's loop, so cannot be used under jit, vmap or grad.")
    if isinstance(setup.problem.source, Draws):
        raise TypeError(
            f"{option} needs the same rows on each pass, which a Sampler does not give."
        )
    if method is not None and not isinstance(method, Newton):
        raise ValueError(
            f"{option} has a Newton method of its own: leave `method` out. For stochastic steps "
            "within bounds, use SGD(projection=...)."
        )
    if has_hidden_jump(setup.problem, setup.theta):
        raise ValueError(f"{option} needs the Jacobian of the mean of H.{HIDDEN_JUMP}")
    return ActiveSet(Region.of(setup, bounds, l1), setup)


def _either_way(
    problem: Problem, region: Region, start: Array, limits: Limits, names: Sequence[str]
) -> tuple[Array, Outcome]:
    """With no loss, only the sign of H says which way θ is pulled, and H may be written either way.

    An equation falls as its parameter rises if it is like a score. One that rises is turned round,
    but is believed at a bound only if it also rises at the root beyond that bound.
    """
    if problem.diagonal and not problem.is_symmetric(start):
        raise ValueError("With so many parameters, `bounds` needs an H that is a gradient.")

    def rising(theta: Array) -> Array:
        slope = problem.measure(theta, "jacobian").jacobian
        return (slope if problem.diagonal else slope.diagonal()) > 0

    if (turned := rising(start) & (region.l1 == 0)).any():
        found = judged(Objective(problem, 1.0 - 2 * turned), region, start, limits)
        held = turned & region.at_bound(found.theta)
        if found.ok and not held.any():
            return 1.0 - 2 * turned, found
        beyond = find_root(problem, found.theta, None, Limits(1e-3)) if found.ok else found
        if (
            beyond.ok
            and rising(beyond.theta)[held].all()
            and (region.clip(beyond.theta) != beyond.theta).any()
        ):
            return 1.0 - 2 * turned, found.after(beyond.passes)
    found = judged(Objective(problem), region, start, limits)
    held = region.at_bound(found.theta) & (region.lower < region.upper)
    if found.ok and held.any() and (doubtful := held & rising(found.theta)).any():
        raise ValueError(
            f"At its bound, the equation for {listed(names, 1.0 * doubtful)} rises with its "
            "parameter, so its sign does not say whether the bound holds it. Give the loss to "
            "jaxroot.from_loss; or write H as a score, which falls through its root."
        )
    return 1.0, found


def _across_jumps(
    problem: Problem,
    jumps: Array,
    region: Region,
    start: Array,
    limits: Limits,
    names: Sequence[str],
) -> Outcome:
    """The limit of smooth solutions as the bandwidth shrinks, as `narrowing` finds it."""
    dtype, rough = problem.equation.dtype, limits._replace(tol=1e-4)
    widths = jumps * or_one(survey(problem, start.astype(dtype), np.ones(len(jumps), dtype)).mean)
    smooth = smoothed(problem, widths, barrier)
    signs, outcome = _either_way(smooth, region, start, rough, names)
    while outcome.ok:
        spread = survey(problem, outcome.theta, widths)
        floor = epsilon(widths) * (4 * spread.size + spread.quantile(0.95))
        if np.all(widths <= np.maximum(1e-7 * spread.quantile(0.5), floor)):
            break
        objective = Objective(with_bandwidths(smooth, widths / 10), signs)
        found = descend(objective, region, objective.at(outcome.theta.astype(float)), rough)[1]
        if not found.ok and np.all(widths <= np.maximum(1e-4 * spread.quantile(0.5), 10 * floor)):
            break
        outcome, widths = found.after(outcome.passes + 1, outcome.steps), widths / 10
    return outcome
