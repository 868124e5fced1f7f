"""GMM's steps: each chooses a weight W = RᵀR, and minimises ½·ḡᵀWḡ."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, Flag, Scalar, epsilon, or_one, xp
from jaxroot.core.control import (
    Driver,
    as_numbers,
    choose,
    following,
    frozen,
    in_float64,
    insist,
    repeat,
    when,
)
from jaxroot.data.slab import Batch
from jaxroot.equations.equation import UNASKED, Equation, Means
from jaxroot.equations.names import listed
from jaxroot.equations.problem import EVERYTHING, Problem
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import correlations
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.influence import Influence
from jaxroot.methods.newton import Newton
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.solve import report
from jaxroot.solving.status import Outcome
from jaxroot.solving.strategy import run_method

_SCALINGS = 21  # the most rounds that the default first step takes
_RESTING = 1e-4  # standard errors in its last round, for it to have a derivative
_ROUNDS = 200  # the most for steps="iterate"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Objective(Problem):
    """`equation` gives a row's moments g, and a loss of zero that marks this as a minimisation.

    DᵀW is no `Hold`: ḡ is not zero at the minimum, so the change in D has a first-order effect.
    """

    whiten: Array  # R

    def measure(self, theta: Array, *parts: str, once: bool = False) -> Means:
        """The means for H = −DᵀWg, where D = ∂ḡ/∂θ."""
        sums = self.sums(theta, "jacobian", *{"meat"}.intersection(parts))
        moments, jacobian, meat = sums.means(), UNASKED, UNASKED
        value, slopes = self.whiten @ moments.value, self.whiten @ moments.jacobian
        if "jacobian" in parts:
            width, multiplier = self.equation.rows_width * self.size, value @ self.whiten
            bend = self.source.total(_curvature, self.equation, theta, multiplier, width=width)
            jacobian = -slopes.T @ slopes - bend / sums.mass
        if moments.meat is not None:
            meat = slopes.T @ (self.whiten @ moments.meat @ self.whiten.T) @ slopes
            meat = meat - 2 * xp.diag(xp.minimum(xp.diagonal(meat), 0))  # by rounding
        return Means(moments.n, -value @ slopes, value @ value / 2, jacobian, meat)


class Moments(NamedTuple):
    theta: Array
    means: Means  # ḡ, D and the second moments of g
    mass: Array

    @classmethod
    def at(cls, objective: Problem, theta: Array) -> "Moments":
        sums = objective.sums(theta, *EVERYTHING)
        return cls(theta, *in_float64((sums.means(), sums.mass)))

    def influence(self, objective: Problem, bread: Array | None = None) -> Influence:
        """By default, on ḡ."""
        bread = np.eye(len(self.means.value), dtype=self.means.n.dtype) if bread is None else bread
        return Influence(objective, self.theta, bread, self.mass)

    def scaling(self, kept: Flag = True) -> Array:
        """The R that divides each moment by its root mean square."""
        return xp.diag(or_one(xp.diagonal(self.means.meat)) ** -0.5 * kept)


class Step(NamedTuple):
    at: Moments
    whiten: Array  # the R that gave its θ
    kept: Array  # the moments that R was not made to leave out
    moved: Array  # standard errors in the last round, beyond what rounding θ accounts for
    ok: Flag = np.True_
    steps: Array = np.int32(0)
    rounds: Array = np.int32(0)  # of the last step


@dataclass(frozen=True)
class Plan:
    setup: Setup
    dependence: Dependence
    center: bool
    first: Array | None  # the root of the user's first W, if any
    steps: int | Literal["iterate"]
    max_steps: int | None

    def run(self, start: Moments) -> Step:
        size, dtype = len(start.means.value), start.means.n.dtype
        state = Step(start, np.eye(size, dtype=dtype), np.ones(size, bool), dtype.type(0))
        steps = 2 if self.steps == "iterate" else self.steps
        end = self.setup.problem.driver.repeat(steps, self._step, state)
        message = (
            f"Iterated GMM has not settled after {_ROUNDS} steps, which suggests that the "
            "moments are weak or at odds. Use steps=2, and look at the J test."
        )
        is_settled = insist(_is_still(end) | (self.steps != "iterate"), lambda: ValueError(message))
        return end._replace(ok=end.ok & is_settled)

    def spread(self, at: Moments) -> tuple[Array, tuple[Scalar, ...]]:
        """S, the covariance of √n·ḡ; and the numbers of clusters."""
        if self.dependence.is_independent and not self.center:
            return at.means.meat, ()
        influence = replace(
            at.influence(self.setup.problem), centre=at.means.value if self.center else None
        )
        terms = self.dependence.terms(influence)
        return at.means.n * self.dependence.variance(terms), self.dependence.counts(terms)

    def _whiten(self, number: Array, at: Moments, kept: Array) -> Array:
        def efficient() -> Array:
            return inverse_root(self.spread(at)[0], kept, epsilon(at.theta))

        first = at.scaling(kept) if self.first is None else self.first
        return when(self.steps != 1 and number > 0, efficient, first).astype(at.means.n.dtype)

    def _step(self, number: Array, before: Step) -> Step:
        """One round of weighting and minimising; or, where W is renewed, rounds until θ rests."""
        objective, is_scaled = self.setup.problem, self.first is None
        is_scaled &= len(before.kept) > objective.size
        most = xp.where(
            number > 0, _ROUNDS - 1 if self.steps == "iterate" else 1, _SCALINGS if is_scaled else 1
        )
        # Differentiating the iterations would not give the derivative of their limit.
        fixed = replace(
            self, setup=replace(self.setup, problem=frozen(objective)), first=frozen(self.first)
        )
        found = objective.driver.do_while(
            lambda state: fixed._round(number, state),
            lambda state: state.ok & (state.rounds < most) & ~_is_still(state),
            frozen(before)._replace(rounds=np.int32(0)),
        )
        found = found._replace(steps=before.steps + xp.where(number > 0, found.rounds, 1)[()])
        if objective.driver is Driver.HOST:
            return found

        def whiten(at: Moments) -> Array:
            """A W that was renewed is that of the root itself."""
            return self._whiten(number, choose(most > 1, at, before.at), found.kept)

        def slope(theta: Array) -> Array:
            R = whiten(at := Moments.at(objective, theta))
            return ((R @ at.means.value) @ (R @ at.means.jacobian)).astype(theta.dtype)

        def undo(linear: Callable[[Array], Array], target: Array) -> Array:
            inverse = jnp.linalg.inv(jax.jacfwd(linear)(jnp.zeros_like(found.at.theta)))
            has_rested = (most == 1) | _is_still(found) | (found.moved <= _RESTING)
            return jnp.where(has_rested, inverse, jnp.nan) @ target

        at = Moments.at(objective, lax.custom_root(slope, found.at.theta, lambda _, x: x, undo))
        return found._replace(at=at, whiten=following(found.whiten, whiten(at)))

    def _round(self, number: Array, state: Step) -> Step:
        start, kept = state.at.theta, KeptMoments.of(state.at).kept
        whiten = self._whiten(number, state.at, kept)
        moments = self.setup.problem
        objective = Objective(moments.equation, moments.source, whiten=whiten.astype(start.dtype))
        outcome = enter(_by_newton, objective, start, self.max_steps)
        setup, method = replace(self.setup, problem=objective), Newton()
        message = "GMM stopped at a maximum or a saddle of its objective. Try another theta0."
        ok = insist(outcome.ok, lambda: report(setup, method, method, outcome, throw=True))  # type: ignore[arg-type, return-value]
        ok &= state.ok & insist(outcome.may_be_minimum, lambda: ValueError(message))
        theta, means, _ = at = Moments.at(objective, outcome.theta)

        rounding = 16 * epsilon(theta) * xp.abs(means.jacobian) @ xp.abs(in_float64(theta))
        moved = xp.abs(means.jacobian @ (in_float64(theta) - in_float64(start))) - rounding
        moved = xp.max(moved / or_one(xp.sqrt(xp.diagonal(means.meat) / means.n)))
        kept = kept | (number == 0) & (self.first is not None)
        return Step(at, whiten, kept, moved, ok, state.steps, state.rounds + 1)


def _is_still(state: Step) -> Array:
    return state.moved <= 10 * epsilon(state.at.theta) ** 0.55


def _by_newton(objective: Objective, start: Array, max_steps: int | None) -> Outcome:
    return run_method(Newton(), objective, start, Limits(None, max_steps))


def _curvature(batch: Batch, equation: Equation, theta: Array, multiplier: Array) -> Array:
    return jax.jacfwd(jax.jacfwd(lambda at: multiplier @ equation.value(batch, at)))(theta)


def given_weight(weight: ArrayLike, size: int) -> Array:
    """The root of the user's W. It may be singular, if what it keeps determines θ."""
    weight = as_numbers(weight).astype(float)
    if weight.shape != (size, size):
        raise ValueError(
            f"There are {size} moments, so `weight` must have shape {(size, size)}, not "
            f"{weight.shape}."
        )
    matrix, scale = correlations(weight)
    symmetric = xp.nan_to_num(matrix + matrix.T) / 2
    sizes, axes = xp.linalg.eigh(frozen(symmetric))
    valid = (xp.abs(matrix - matrix.T).max() < 1e-3) & (sizes[0] > -1e-6) & (sizes[-1] > 0)
    insist(
        valid, lambda: ValueError("`weight` must be finite, symmetric and positive semidefinite.")
    )
    # Eigenvectors have no derivative where eigenvalues repeat, so they only turn the axes. What is
    # left is then the identity on W's range, whose Cholesky factor carries the derivative.
    roots = xp.sqrt(xp.maximum(sizes, 0))
    inverse = axes / xp.where(sizes > 1e-12, roots, np.inf)
    rest = np.eye(size) + inverse.T @ (symmetric - frozen(symmetric)) @ inverse
    return xp.where(valid, xp.linalg.cholesky(rest).T @ (axes * roots).T * scale, np.nan)


def inverse_root(S: Array, kept: Array, eps: float) -> Array:
    """The root of S⁻¹ for the `kept` moments, from correlations so that units do not matter."""
    S = xp.where(kept & kept[:, None], S, np.eye(len(S), dtype=S.dtype))
    matrix, scale = correlations(S)
    sizes, axes = xp.linalg.eigh(xp.nan_to_num(frozen(matrix)))
    flat = ~(sizes > 20 * eps * sizes[-1])
    message = (
        "The moments' covariance is not positive definite, so gives no weight: see {}. Drop "
        "moments that never vary. There must also be more rows, and more clusters, than moments."
    )
    insist(~flat.any(), lambda: ValueError(message.format(_listed(np.sqrt(axes**2 @ flat)))))
    root = xp.linalg.inv(xp.linalg.cholesky(matrix)) / scale * kept
    return xp.where(flat.any() | ~xp.isfinite(S).all(), np.nan, root)


class KeptMoments(NamedTuple):
    kept: Array
    remainders: Array  # each row takes from a moment its regression on those kept before it

    @classmethod
    def of(cls, at: Moments) -> "KeptMoments":
        """A moment with no noise is kept if it has a slope of its own, since it constrains θ."""
        means, eps = at.means, epsilon(at.theta)
        size, spread = len(means.value), or_one(xp.sqrt(xp.diagonal(means.meat)))
        slopes = means.jacobian / spread[:, None]
        slopes = spread[:, None] * slopes / or_one(xp.linalg.norm(slopes, axis=0))
        gram, scale = correlations(means.meat + slopes @ slopes.T)
        whole = cls(np.ones(size, bool), np.eye(size, dtype=gram.dtype))
        if size == slopes.shape[1]:
            return whole

        def eliminate(j: Array, state: tuple[Array, KeptMoments]) -> tuple[Array, KeptMoments]:
            rest, (kept, mix) = state
            new, places = rest[j, j] > 20 * eps * xp.abs(mix[j]).sum() ** 2, np.arange(size)
            shares = xp.where(new & (places > j), rest[:, j] / rest[j, j], 0)[:, None]
            return rest - shares * rest[j], cls(kept & (new | (places != j)), mix - shares * mix[j])

        sizes = xp.linalg.eigvalsh(xp.nan_to_num(gram))
        flat = (sizes[0] <= 20 * eps * sizes[-1]) & xp.isfinite(gram).all()
        kept, mix = when(flat, lambda: repeat(size, eliminate, (gram, whole))[1], whole)
        return cls(kept, mix / scale)

    def confirm(self, objective: Problem, at: Moments) -> Flag:
        """Look at the rows, since Σ cannot tell an uncentred moment from a repeated one."""
        (theta, means, _), mix = at, self.remainders

        def look() -> Array:
            S = means.n * Dependence().terms(at.influence(objective, mix))[0].squares
            left = xp.diagonal(S) - S**2 @ (self.kept / or_one(xp.diagonal(S)))
            sizes = xp.sqrt(xp.diagonal(means.meat)) + abs(means.jacobian) @ abs(in_float64(theta))
            nothing = left <= (8 * epsilon(theta) * xp.abs(mix) @ sizes) ** 2
            return ~self.kept & ~(nothing & (means.n > self.kept.sum()))

        doubtful = when(~self.kept.all(), look, xp.zeros_like(self.kept))
        message = (
            "The moments' covariance is not positive definite to this precision, though {} may "
            "hold something that the others do not. Centre the instruments, or use float64. There "
            "must also be more rows than moments."
        )
        return insist(~doubtful.any(), lambda: ValueError(message.format(_listed(doubtful))))

    def remarks(self) -> tuple[str, ...]:
        text = "Left out as a combination of earlier moments: {}."
        return () if self.kept.all() else (text.format(_listed(~self.kept)),)


def _listed(blame: Array) -> str:
    return listed([f"moment {i}" for i in range(len(blame))], 1.0 * blame)
