"""GMM's rounds of choosing a weight and minimising."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import in_float64, insist, possibly
from jaxroot.core.floats import epsilon, or_one
from jaxroot.equations.equation import Means
from jaxroot.equations.setup import Setup
from jaxroot.inference.gmm.objective import Objective, measure_moments
from jaxroot.inference.gmm.redundancy import Selection
from jaxroot.inference.gmm.weighting import inverse_root
from jaxroot.inference.rows import Influence, check_order
from jaxroot.inference.variances import dependence
from jaxroot.inference.variances.clusters import Grouping
from jaxroot.inference.variances.lags import Lags
from jaxroot.methods.newton import Newton
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.solve import report
from jaxroot.solving.status import Outcome
from jaxroot.solving.strategy import run_method

_SCALINGS = 20  # the most rounds that the default first step takes
_RESTING = 1e-4  # standard errors in its last round, for it to have a derivative
_ROUNDS = 200  # the most for steps="iterate"


class State(NamedTuple):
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
    groupings: list[Grouping]
    lags: Lags | None
    center: bool
    first: Array  # the root of the user's first W, if any
    steps: Any
    max_steps: int | None

    def run(self, start: Array, means: Means) -> State:
        size = len(means.value)
        most = _ROUNDS if self.steps == "iterate" else self.steps

        def settled(state: State) -> PyTree:
            return (state.steps > 1) & state.still & (self.steps == "iterate")

        zero, no = np.int32(0), np.False_
        identity = xp.eye(size, dtype=means.n.dtype)
        path = xp.tile(start, (1 if self.steps == "iterate" else most, 1))
        state = State(start, means, identity, np.ones(size, bool), zero, zero, no, ~no, path, ~no)
        end = self.objective.driver.do_while(
            self._round, lambda s: s.ok & (s.steps < most) & ~settled(s), state
        )
        finished = settled(end) | (self.steps != "iterate")
        if not possibly(finished):
            raise ValueError(
                f"Iterated GMM has not settled after {_ROUNDS} steps, which suggests that the "
                "moments are weak or at odds. Use steps=2, and look at the J test."
            )
        return end._replace(ok=end.ok & finished)

    def spread(self, theta: Array, means: Means) -> tuple[Array, tuple[Array, ...]]:
        """S, the covariance of √n·ḡ; and the numbers of clusters."""
        if not (self.groupings or self.lags or self.center):
            return means.scatter, ()
        objective, dtype = self.objective, theta.dtype
        identity, centre = np.eye(len(means.value), dtype=dtype), self.center * means.value
        rows = Influence(objective.equation, theta, identity, objective.mass, centre.astype(dtype))  # type: ignore[arg-type]
        if not self.groupings:
            variance = self.lags.variance if self.lags else dependence.of_rows
            return means.n * variance(objective.source, rows), ()
        check_order(objective.source, rows, "`clusters`")
        found = dependence.cluster_sums(objective.source, rows, self.groupings, apart=False)
        total, counts = dependence.of_clusters(self.groupings, found)
        return means.n * total, counts

    @property
    def one_round(self) -> bool:
        """Whether the first step's W is not renewed."""
        moments = self.objective.equation.function.graph.outputs[0].size
        return self.first is not None or moments == self.objective.size

    def first_weight(self, means: Means, kept: Array) -> Array:
        if self.first is not None:
            return self.first
        return xp.diag(or_one(xp.diagonal(means.scatter)) ** -0.5 * kept)

    def efficient_weight(self, theta: Array, means: Means, kept: Array) -> Array:
        return inverse_root(self.spread(theta, means)[0], kept, epsilon(theta))

    def _round(self, state: State) -> State:
        eps = epsilon(state.theta)
        kept = Selection.of(state.means, eps).kept
        whiten = self.first_weight(state.means, kept)
        if self.steps != 1 and possibly(state.steps > 0):
            efficient = self.efficient_weight(state.theta, state.means, kept)
            whiten = xp.where(state.steps > 0, efficient, whiten)
        theta, ok = self._minimise(state.theta, whiten)
        means = measure_moments(self.objective, theta)

        # The move in standard errors, beyond what rounding θ accounts for.
        scale = or_one(xp.sqrt(xp.diagonal(means.scatter) / means.n))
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
        return State(theta, means, whiten, kept, steps, rounds, still, ok, path, scaled)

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
