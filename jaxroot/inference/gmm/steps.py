"""GMM's rounds of choosing a weight and minimising, their derivative, and the checks on them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import Driver, frozen, in_float64, insist, possibly
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.jacobian import Jacobian
from jaxroot.equations.equation import Means
from jaxroot.equations.jumps.probing import indicators_of, jumping, jumps_anywhere
from jaxroot.equations.parameters import listed
from jaxroot.equations.setup import Setup
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.gmm.objective import KeptMoments, Objective, inverse_root, measure_moments
from jaxroot.inference.influence import Influence
from jaxroot.inference.leverage import Leverage, LeverageOne, is_suspect, joined, search
from jaxroot.inference.shares import Jacobians
from jaxroot.methods.newton import Newton
from jaxroot.solving.nearness import centred_residual, judge, margin
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.solution import SolveError
from jaxroot.solving.solve import report
from jaxroot.solving.status import Outcome
from jaxroot.solving.strategy import run_method

_SCALINGS = 20  # the most rounds that the default first step takes
_RESTING = 1e-4  # standard errors in its last round, for it to have a derivative
_ROUNDS = 200  # the most for steps="iterate"


class GMMStep(NamedTuple):
    theta: Array
    means: Means  # of the moments, at θ
    whiten: Array  # the root of the W that gave θ
    kept: Array  # the moments that it was not made to leave out
    steps: Any  # those that are finished: the default first one takes several rounds
    rounds: Array
    still: Array  # whether the last round left θ where it was
    ok: Array
    path: Array  # θ after each step, if their number is fixed
    scaled: Array  # whether the first step's rounds came to rest


@dataclass(frozen=True)
class Plan:
    setup: Setup
    objective: Objective
    dependence: Dependence
    center: bool
    first: Array  # the root of the user's first W, if any
    steps: Any
    max_steps: int | None

    def run(self, start: Array, means: Means) -> GMMStep:
        size = len(means.value)
        most = _ROUNDS if self.steps == "iterate" else self.steps

        def settled(state: GMMStep) -> PyTree:
            return (state.steps > 1) & state.still & (self.steps == "iterate")

        zero, no = np.int32(0), np.False_
        identity = xp.eye(size, dtype=means.n.dtype)
        path = xp.tile(start, (1 if self.steps == "iterate" else most, 1))
        state = GMMStep(start, means, identity, np.ones(size, bool), zero, zero, no, ~no, path, ~no)
        end = self.objective.driver.do_while(
            self._round, lambda s: s.ok & (s.steps < most) & ~settled(s), state
        )
        finished = settled(end) | (self.steps != "iterate")
        insist(
            finished,
            lambda: ValueError(
                f"Iterated GMM has not settled after {_ROUNDS} steps, which suggests that the "
                "moments are weak or at odds. Use steps=2, and look at the J test."
            ),
        )
        return end._replace(ok=end.ok & finished)

    def spread(self, theta: Array, means: Means) -> tuple[Array, tuple[Array, ...]]:
        """S, the covariance of √n·ḡ; and the numbers of clusters."""
        dependence = self.dependence
        if not (dependence.groupings or dependence.lags or self.center):
            return means.meat, ()
        objective, dtype = self.objective, theta.dtype
        identity, centre = np.eye(len(means.value), dtype=dtype), self.center * means.value
        rows = Influence(objective.equation, theta, identity, objective.mass, centre.astype(dtype))  # type: ignore[arg-type]
        sums = dependence.sums(objective.source, rows)
        return means.n * dependence.variance(objective.source, rows, sums), dependence.counts(sums)

    @property
    def one_round(self) -> bool:
        """Whether the first step's W is not renewed."""
        moments = self.objective.equation.function.graph.outputs[0].size
        return self.first is not None or moments == self.objective.size

    def first_weight(self, means: Means, kept: Array) -> Array:
        if self.first is not None:
            return self.first
        return xp.diag(or_one(xp.diagonal(means.meat)) ** -0.5 * kept)

    def efficient_weight(self, theta: Array, means: Means, kept: Array) -> Array:
        return inverse_root(self.spread(theta, means)[0], kept, epsilon(theta))

    def _round(self, state: GMMStep) -> GMMStep:
        eps = epsilon(state.theta)
        kept = KeptMoments.of(state.means, eps).kept
        whiten = self.first_weight(state.means, kept)
        if self.steps != 1 and possibly(state.steps > 0):
            efficient = self.efficient_weight(state.theta, state.means, kept)
            whiten = xp.where(state.steps > 0, efficient, whiten)
        theta, ok = self._minimise(state.theta, whiten)
        means = measure_moments(self.objective, theta)

        # The move in standard errors, beyond what rounding θ accounts for.
        scale = or_one(xp.sqrt(xp.diagonal(means.meat) / means.n))
        rounding = 16 * eps * xp.abs(means.jacobian) @ xp.abs(in_float64(theta))
        moved = xp.abs(means.jacobian @ (in_float64(theta) - in_float64(state.theta)))
        still = xp.all(moved <= 10 * eps**0.55 * scale + rounding)
        rested = (state.steps > 0) | self.one_round | still
        done = rested | (state.rounds >= _SCALINGS)
        scaled = state.scaled & (~done | rested | xp.all(moved <= _RESTING * scale))
        path = xp.where((np.arange(len(state.path)) == state.steps)[:, None], theta, state.path)
        whiten = whiten.astype(state.whiten.dtype)
        kept = kept | (state.steps == 0) & (self.first is not None)
        steps, rounds = state.steps + done, state.rounds + 1
        return GMMStep(theta, means, whiten, kept, steps, rounds, still, ok, path, scaled)

    def _minimise(self, start: Array, whiten: Array) -> tuple[Array, Array]:
        objective = replace(self.objective, whiten=whiten.astype(start.dtype))
        outcome = enter(_by_newton, objective, start, self.max_steps)
        if not possibly(outcome.ok):
            report(replace(self.setup, problem=objective), Newton(), Newton(), outcome, throw=True)
        message = "GMM stopped at a maximum or a saddle of its objective. Try another theta0."
        return outcome.theta, outcome.ok & insist(
            outcome.may_be_minimum, lambda: ValueError(message)
        )


def _by_newton(objective: Objective, start: Array, max_steps: Array) -> Outcome:
    return run_method(Newton(), objective, start, Limits(None, max_steps))


Weighting = Callable[[Array, Means], Array]  # the root of W, from a θ and the moments there


def attach_derivative(plan: Plan, start: Array, end: GMMStep) -> GMMStep:
    """`end`, which was found from frozen inputs, as a function of the plan's live ones."""
    measure = functools.partial(measure_moments, plan.objective)
    efficient = functools.partial(plan.efficient_weight, kept=end.kept)

    def scaled(_: Array, means: Means) -> Array:
        return plan.first_weight(means, end.kept)

    def step(weighting: Weighting, before: Array, root: Array, exact: Array) -> tuple[Array, Array]:
        """With no θ `before`, W was renewed until it was that of the root itself."""
        fixed = None if before is None else weighting(before, measure(before))

        def slope(theta: Array) -> Array:
            means = measure(theta)
            whiten = weighting(theta, means) if fixed is None else fixed
            return ((whiten @ means.value) @ (whiten @ means.jacobian)).astype(theta.dtype)

        def undo(linear: Callable[[Array], Array], target: Array) -> Array:
            inverse = jnp.linalg.inv(jax.jacfwd(linear)(jnp.zeros_like(root)))
            return jnp.where(exact, inverse, jnp.nan) @ target

        theta = lax.custom_root(slope, root, lambda _, known: known, undo)
        return theta, weighting(theta, measure(theta)) if fixed is None else fixed

    if plan.steps == "iterate":
        theta, whiten = step(efficient, None, end.theta, True)
    else:
        theta, whiten = step(scaled, start if plan.one_round else None, end.path[0], end.scaled)
        for root in end.path[1:]:
            theta, whiten = step(efficient, theta, root, True)
    whiten = end.whiten + (whiten - frozen(whiten))
    return end._replace(theta=theta, means=measure(theta), whiten=whiten)


_ROOT = 0.01  # the largest residual of a just-identified estimate


def is_smooth(objective: Objective, theta: Array) -> PyTree:
    """Autodiff sees no jump, so would give the wrong D."""
    indicators = indicators_of(objective.equation)
    jumps: Array = np.False_
    if indicators.steps:
        jumps = jumping(objective, theta).any()
    if indicators.hidden:
        jumps = jumps | jumps_anywhere(objective, theta)
    insist(
        ~jumps,
        lambda: ValueError(
            "The moments jump as θ moves, and `gmm` needs their derivative. Replace each step with "
            "a sigmoid; or keep as many moments as parameters, and use `solve` and `sandwich`, "
            "which allow jumps."
        ),
    )
    return ~jumps


def leverage_one(
    plan: Plan, end: GMMStep, cov: Array, bread: Array, information: Jacobian
) -> LeverageOne:
    """Which parameters rest on a single row or cluster. `cov` is that of ḡ."""
    means, eps, ways = end.means, epsilon(end.theta), _ways(plan)
    rounding = 128 * eps * xp.abs(means.jacobian) @ xp.abs(in_float64(end.theta))
    cov = cov if len(ways) == 1 else means.meat / means.n
    suspected = is_suspect(cov, means.value, rounding, eps) | (len(ways) > 1)
    suspected &= means.n > len(bread)
    return _search(plan, end.theta, bread, information, [*ways] or [None], suspected)


def is_root(objective: Objective, end: GMMStep, kept: Array) -> Array:
    """With no spare moments, a minimum above zero is no answer."""
    some, means = xp.argsort(~kept, stable=True)[: end.theta.size], end.means
    means = means._replace(
        value=means.value[some], jacobian=means.jacobian[some], meat=means.meat[some][:, some]
    )
    check = judge(objective, means, end.theta, end.theta)
    return insist(
        (centred_residual(check, means.value) <= _ROOT) | (abs(means.value) <= margin(check)).all(),
        lambda: ValueError(
            "There are as many moments as parameters, but their mean is not zero at the minimum "
            "that was found. There may be no root. If there is one, try another theta0."
        ),
    )


@contextlib.contextmanager
def blaming_lone_rows(plan: Plan, start: Array, means: Means) -> Iterator[None]:
    """A row that has a parameter to itself fits it exactly, and then gets an unbounded weight."""
    try:
        yield
    except (ValueError, SolveError) as error:
        if plan.objective.driver is Driver.HOST and plan.objective.source.rows is not None:
            whiten = replace(plan, first=None).first_weight(means, np.True_)
            slopes = whiten @ means.jacobian
            information = Jacobian.of(slopes.T @ slopes, epsilon(start))
            if information.full_rank and len(slopes) > start.size:
                bread = -information.inverse @ slopes.T @ whiten
                if (lone := _search(plan, start, bread, information, [None, *_ways(plan)])).found:
                    raise ValueError(
                        f"{lone.culprit} alone determines "
                        f"{listed(plan.setup.names, 1.0 * lone.touched)}, as with a dummy that "
                        "nothing else has. It is fitted exactly, so a moment has no variance to "
                        "weight it by. Drop it together with that parameter and moment."
                    ) from error
        raise


def _ways(plan: Plan) -> list[Grouping]:
    return [way for way in plan.dependence.cells if len(way.ids) == 1]


def _search(
    plan: Plan,
    theta: Array,
    bread: Array,
    information: Jacobian,
    ways: Sequence[Grouping | None],
    suspected: Array = np.True_,
) -> LeverageOne:
    source, equation = plan.objective.source, plan.objective.equation
    influence = Influence(equation, theta, bread, plan.objective.mass)
    leverage = Leverage.of(Jacobians.of(source, equation, equation, theta), influence, information)
    return joined(search(leverage, way, suspected, np.eye(theta.size)) for way in ways)
