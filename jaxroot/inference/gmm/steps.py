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
from jaxroot.solving.drivers import enter
from jaxroot.solving.progress import Limits
from jaxroot.solving.solve import report
from jaxroot.solving.status import Outcome
from jaxroot.solving.strategy import run_method

_SCALINGS = 20  # the most rounds that the default first step takes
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
        state = State(start, means, identity, np.ones(size, bool), zero, zero, no, ~no)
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
        total, counts = dependence.of_clusters(objective.source, self.groupings, found)
        return means.n * total, counts

    def _round(self, state: State) -> State:
        eps = epsilon(state.theta)
        whiten, kept = self.first, Selection.of(state.means, eps).kept
        if whiten is None:
            whiten = xp.diag(or_one(xp.diagonal(state.means.scatter)) ** -0.5 * kept)
        if self.steps != 1 and possibly(state.steps > 0):
            efficient = inverse_root(self.spread(state.theta, state.means)[0], kept, eps)
            whiten = xp.where(state.steps > 0, efficient, whiten)
        theta, ok = self._minimise(state.theta, whiten)
        means = measure_moments(self.objective, theta)

        # The move in standard errors, beyond what rounding θ accounts for.
        scale = or_one(xp.sqrt(xp.diagonal(means.scatter) / means.n))
        rounding = 16 * eps * xp.abs(means.jacobian) @ xp.abs(in_float64(theta))
        moved = xp.abs(means.jacobian @ (in_float64(theta) - in_float64(state.theta)))
        still = xp.all(moved <= 10 * eps**0.55 * scale + rounding)
        one_round = self.first is not None or len(whiten) == theta.size
        done = (state.steps > 0) | one_round | still | (state.rounds >= _SCALINGS)
        whiten = whiten.astype(state.whiten.dtype)
        kept = kept | (state.steps == 0) & (self.first is not None)
        return State(theta, means, whiten, kept, state.steps + done, state.rounds + 1, still, ok)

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
