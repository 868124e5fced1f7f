"""GMM's rounds of choosing a weight and minimising."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.equations.problem import Means
from jaxroot.equations.setup import Setup
from jaxroot.inference import dependence
from jaxroot.inference.algebra import fetched, namespace, placed
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.objective import Objective, measure_moments
from jaxroot.inference.rows import Influence, check_order
from jaxroot.inference.weighting import inverse_root
from jaxroot.methods.newton import Newton
from jaxroot.numerics.control import is_traced, loop
from jaxroot.numerics.floats import epsilon, or_one
from jaxroot.solving.plans import run_method
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.solve import report
from jaxroot.solving.status import Status

_SCALINGS = 20  # the most rounds that the default first step takes
_ROUNDS = 200  # the most for steps="iterate"


class State(NamedTuple):
    theta: Array
    means: Means  # of the moments, at θ
    whiten: Any  # the root of the W that gave θ
    steps: Any  # those that are finished: the default first one takes several rounds
    rounds: Any
    still: Any  # whether the last round left θ where it was
    ok: Any


@dataclass(frozen=True)
class Plan:
    setup: Setup
    objective: Objective
    groupings: list[Grouping]
    lags: int | None
    center: bool
    first: Any  # the root of the user's first W, if any
    steps: Any
    max_steps: int | None

    def run(self, start: Array, means: Means) -> State:
        xp, size = namespace(means, self.first), len(means.value)
        most = _ROUNDS if self.steps == "iterate" else self.steps

        def settled(state: State) -> Any:
            return (state.steps > 1) & state.still & (self.steps == "iterate")

        zero, no = xp.zeros((), np.int32), xp.zeros((), bool)
        state = State(start, means, xp.eye(size, dtype=means.n.dtype), zero, zero, no, ~no)
        end = loop(lambda s: s.ok & (s.steps < most) & ~settled(s), self._round, state)
        finished = settled(end) | (self.steps != "iterate")
        if not is_traced(finished) and not finished:
            raise ValueError(
                f"Iterated GMM has not settled after {_ROUNDS} steps, which suggests that the "
                "moments are weak or at odds. Use steps=2, and look at the J test."
            )
        return end._replace(ok=end.ok & finished)

    def spread(self, theta: Array, means: Means) -> tuple[Any, tuple[Any, ...]]:
        """S, the covariance of √n·ḡ; and the numbers of clusters."""
        if not (self.groupings or self.lags or self.center):
            return means.scatter, ()
        objective, dtype = self.objective, theta.dtype
        identity, centre = np.eye(len(means.value), dtype=dtype), self.center * means.value
        rows = Influence(objective.equation, theta, identity, objective.mass, placed(centre, dtype))  # type: ignore[arg-type]
        if self.groupings or self.lags:
            check_order(objective.source, rows, "`clusters`" if self.groupings else "`lags`")
        if not self.groupings:
            return means.n * dependence.of_rows(objective.source, rows, self.lags), ()
        total, counts = dependence.of_clusters(objective.source, rows, self.groupings)
        return means.n * total, counts

    def _round(self, state: State) -> State:
        xp, eps = namespace(state), epsilon(state.theta)
        whiten = self.first
        if whiten is None:
            whiten = xp.diag(or_one(xp.diagonal(state.means.scatter)) ** -0.5)
        if self.steps != 1 and (xp is jnp or state.steps):
            efficient = inverse_root(self.spread(state.theta, state.means)[0], eps)
            whiten = xp.where(state.steps > 0, efficient, whiten)
        theta, ok = self._minimise(state.theta, whiten)
        means = measure_moments(self.objective, theta)

        # The move in standard errors, beyond what rounding θ accounts for.
        scale = or_one(xp.sqrt(xp.diagonal(means.scatter) / means.n))
        rounding = 16 * eps * xp.abs(means.jacobian) @ xp.abs(fetched(theta))
        moved = xp.abs(means.jacobian @ (fetched(theta) - fetched(state.theta)))
        still = xp.all(moved <= 10 * eps**0.55 * scale + rounding)
        one_round = self.first is not None or len(whiten) == theta.size
        done = (state.steps > 0) | one_round | still | (state.rounds >= _SCALINGS)
        whiten = whiten.astype(state.whiten.dtype)
        return State(theta, means, whiten, state.steps + done, state.rounds + 1, still, ok)

    def _minimise(self, start: Array, whiten: Any) -> tuple[Array, Any]:
        objective, method = replace(self.objective, whiten=placed(whiten, start.dtype)), Newton()
        outcome = run_method(method, objective, start, Limits(None, self.max_steps, Watch(False)))
        status, notes = fetched((outcome.status, outcome.notes))
        ok = (status == Status.CONVERGED) & (notes["definite"] > 0) & (notes["sign"] > 0)
        if not is_traced(ok) and not ok:
            if status == Status.CONVERGED:
                raise ValueError(
                    "GMM stopped at a maximum or a saddle of its objective. Try another theta0."
                )
            report(replace(self.setup, problem=objective), method, method, outcome, throw=True)
        return placed(outcome.theta, start.dtype), ok
