"""The effects that go with some slopes, by Newton's method on each row's predictor η."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.absorbed.index import Slopes
from jaxroot.absorbed.projection import AnyDummies, Projection, dummies_of
from jaxroot.core.arrays import Array, Flag, PyTree, or_one, pick, xp
from jaxroot.core.control import (
    choose,
    differentiable_root,
    following,
    frozen,
    in_float64,
    loop,
    select,
    when,
)
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.data.cpu import one_blas_thread
from jaxroot.equations.base import Likelihood, RowFunction, Structure
from jaxroot.equations.holding import Hold, Part, Site
from jaxroot.equations.parts import Selectable
from jaxroot.models.linear import Penalised, Regression

_STEPS, _HALVINGS, _STAGES = 100, 60, 8
_ROUGH = 1e-4  # the accuracy of a projection, which the next step improves on
_NEAR = 1e-8  # the squared length of the last step, in standard errors
_RUNNING, _STILL = 1e-2, 1e-5  # changes of η, under a link that saturates


class Predictors(NamedTuple):
    eta: Array
    score: Array  # this and the curvatures are times the row's weight
    curvature: Array
    expected: Array | None = None

    @property
    def information(self) -> Array:
        return self.curvature if self.expected is None else self.expected


class Settled(NamedTuple):
    at: Predictors
    ok: Array
    running: Array  # the rows whose η the effects take to infinity


class Profile(NamedTuple):
    """Rows whose score is s(η, y), where the effects are free."""

    slopes: Slopes
    y: Array
    weight: Array  # with a mean of 1 over the rows where it is not zero
    dummies: AnyDummies

    def at(self, eta: Array) -> Predictors:
        return Predictors(eta, *self.slopes(eta, self.y, self.weight))

    def towards(self, eta: Array, guess: Array) -> Array:
        """From a valid η towards the regression of a `guess`, which need not fit the model."""
        near = self.at(guess)
        change = self._step(near.score + near.information * (guess - eta), near.information)
        found, has_fallen = self._search(self.at(eta), change)
        return choose(has_fallen, found.eta, eta)

    def settle(self, eta: Array, edges: Array | None = None) -> Settled:
        """The root for the effects. Only rows at `edges`, as in `index`, can be running."""

        def step(state: tuple[Array, Array, Settled]) -> tuple[Array, Array, Settled]:
            steps, _, (now, _, _) = state
            change = self._step(now.score, curvature := _positive(now))
            is_near = now.score @ change <= self._enough(now, curvature)
            running = xp.zeros_like(change, bool) if edges is None else edges * change > _RUNNING
            running &= self.weight > 0

            def has_ended() -> Array:
                has_faded = xp.all(~running | (xp.abs(now.score) < 1e-8 * self.weight))
                # If the effects move these rows and no others, they can do so for ever.
                is_still = xp.all(running | (xp.abs(change) < _STILL) | (self.weight == 0))
                return (is_near & has_faded) | is_still

            ok = select(running.any(), has_ended, is_near)
            new, has_fallen = when(~ok, lambda: self._search(now, change, is_near), (now, np.True_))
            new = select(ok, lambda: now._replace(eta=now.eta + change), new)  # it needs no scores
            return steps + 1, has_fallen & ~ok, Settled(new, ok, running & ok)

        first = np.int32(0), np.True_, Settled(self.at(eta), np.False_, self.weight < 0)
        return loop(lambda state: state[1] & (state[0] < _STEPS), step, first)[2]

    def shifted(self, eta: Array, shift: Array) -> Array:
        """The root for η + `shift`, or NaN. It goes in stages if the link is undefined there."""

        def stage(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, eta, left, share = state
            found = self.settle(eta + share * shift)
            left = xp.where(found.ok, left - share, left)
            share = xp.where(found.ok, xp.minimum(2 * share, left), share / 2)
            return count + 1, choose(found.ok, found.at.eta, eta), left, share

        first: tuple[Array, ...] = np.int32(0), eta, eta.dtype.type(1), eta.dtype.type(1)
        _, eta, left, _ = loop(lambda state: (state[2] > 0) & (state[0] < _STAGES), stage, first)
        return select(left > 0, lambda: eta * np.nan, eta)

    def _step(self, score: Array, curvature: Array) -> Array:
        squares = score @ score / or_one(curvature.mean())
        totals = self.dummies.totals(score)[:, None]
        effects = Projection(self.dummies, curvature).fit(totals, squares[None], _ROUGH)
        return self.dummies.add(effects[:, 0], to=xp.zeros_like(score))

    def _search(
        self, now: Predictors, change: Array, is_near: Flag = False
    ) -> tuple[Predictors, Array]:
        """A convex loss has fallen if its slopes halfway and at the end are downhill on average."""

        def descent(at: Predictors) -> Array:
            found = at.score @ change
            return xp.where(xp.isfinite(found + at.curvature.sum()), found, np.nan)

        def halve(state: tuple[Array, Predictors, Array]) -> tuple[Array, Predictors, Array]:
            count, end, _ = state
            half = self.at(now.eta + change * 0.5 ** count.astype(change.dtype))
            has_fallen = descent(half) + descent(end) > 0
            return count + 1, choose(has_fallen, end, half), has_fallen | (descent(half) >= 0)

        end, most = self.at(now.eta + change), _HALVINGS * xp.isfinite(descent(now))
        first = np.int32(1), end, is_near | (descent(end) >= 0)
        return loop(lambda state: ~state[2] & (state[0] < most), halve, first)[1:]

    def _enough(self, now: Predictors, curvature: Array) -> Array:
        """A Newton decrement that is slight beside the noise of the data, or is rounding."""
        dispersion = now.score @ now.score / or_one(curvature @ self.weight)
        rounding = curvature @ now.eta**2 + len(curvature) * dispersion
        return _NEAR * dispersion + (4 * self.slopes.eps) ** 2 * rounding


def _positive(at: Predictors) -> Array:
    """Curvatures to steer by, where the loss is flat or concave in some rows."""

    def repaired() -> Array:
        if at.expected is not None:
            return at.expected
        return xp.where(flat, 0.1 * xp.abs(at.curvature).mean(), xp.maximum(at.curvature, 0))

    flat = (at.curvature <= 0) & (at.score != 0)
    return select(flat.any(), repaired, at.curvature)


def normalised(kept: Array, weight: Array) -> Array:
    """With a mean of 1 over the rows that are kept."""
    weight = kept * weight
    return weight * (kept.sum() / or_one(weight.sum()))


def like_kept(values: Array, kept: Array) -> Array:
    """The other rows take the value of one that is kept, so that H is finite there."""
    return select(~kept.all(), lambda: xp.where(kept, values, pick(values, kept.argmax())), values)


class Roots:
    """The predictors at any slopes, once the effects have their root. `origin` is that at zero.

    Predictors move `along` X or any x̃, which differ only by what the effects make up for.
    """

    def __init__(self, profile: Profile, X: Array, origin: Array) -> None:
        self.profile, self.X, self.along, self.origin = profile, X, X, origin

    def eta(self, beta: Array) -> Array:
        profile, dummies, shift = self.profile, self.profile.dummies, self.along @ beta
        eta = following(frozen(profile).shifted(*frozen((self.origin, shift))), self.origin + shift)
        inverse = Projection(dummies, frozen(profile.at(eta).curvature)).fit
        effects = differentiable_root(
            lambda effects: -dummies.totals(profile.at(dummies.add(effects, to=eta)).score),
            xp.zeros_like(eta, shape=dummies.size),
            lambda totals: inverse(totals[:, None], must_converge=False)[:, 0],
        )
        return dummies.add(effects, to=eta)

    def within(self, eta: Array, by_expected: bool) -> Array:
        """The x̃ of a root."""
        at = self.profile.at(eta)
        weight = at.information if by_expected else at.curvature
        left = Projection(self.profile.dummies, weight).residuals(self.X)
        left *= (self.profile.weight > 0)[:, None]
        return left


class WarmRoots(Roots):
    """In NumPy, a search starts from the last root if that is nearer, and moves along its x̃."""

    def __init__(self, profile: Profile, X: Array, origin: Array, within: Array) -> None:
        super().__init__(profile, X, origin)
        self.along, self._beta, self._eta = within, np.full(X.shape[1], np.nan), origin
        self._by_expected: bool | None = None  # if `along` is the x̃ of the last root

    def eta(self, beta: Array) -> Array:
        if np.array_equal(beta, self._beta):
            return self._eta
        sizes = np.abs(self.along[:: len(self.X) // 1000 + 1]).mean(axis=0)
        is_nearer = sizes @ np.abs(beta - self._beta) < sizes @ np.abs(beta)
        start, step = (self._eta, beta - self._beta) if is_nearer else (self.origin, beta)
        shift = self.along @ step.astype(np.result_type(self.along, np.float32))
        eta = self.profile.shifted(start.astype(float, copy=False), shift)
        if np.isfinite(eta[0]):
            self._beta, self._eta, self._by_expected = beta, eta, None
        return eta

    def within(self, eta: Array, by_expected: bool) -> Array:
        if eta is self._eta and by_expected != self._by_expected:  # any other η is NaN
            self.along, self._by_expected = self.X, None  # the old x̃ goes before the new is made
            if not np.isfinite((left := super().within(eta, by_expected))[0]).all():
                return left
            self.along, self._by_expected = left, by_expected
        return self.along


@dataclass(frozen=True)
class Within(Hold):
    """From a row (x, y, offset, levels, *slopes), the x̃ and offset that stand for the effects."""

    sizes: tuple[int, ...]
    by_expected: bool = False  # whether rows are weighted by their expected curvature

    allows_subsample = False  # which would leave few rows in a level
    refusal = (
        "Absorbed effects are found from all the rows of their levels, so in a nonlinear model "
        "they need a full-batch method. Leave `method` out, or give the levels dummies in X."
    )
    failure = (
        "No root was found for the effects. Check that some η makes s(η, y) sum to zero in every "
        "group, inside the range of the link: a log or logit link is the safest. A hand-written s "
        "must be smooth, and fall or rise with η throughout. An offset is on the scale of η, so "
        "under a log link it is the log of an exposure."
    )

    @one_blas_thread()
    def gather(self, site: Site, for_matrices: bool) -> Callable[[Part], tuple[Array, Array]]:
        (part,), (beta, slopes) = site.parts(), site.shared
        if not (roots := site.memory.get("effects")):
            X, y, offset, levels, *entries = part.rows
            weight = normalised(part.weight > 0, in_float64(part.weight))
            dummies = dummies_of(levels.T, self.sizes, entries, weight)
            roots = Roots(Profile(slopes, y, weight, dummies), X, offset)
        eta = roots.eta(beta)
        # The scores sum to zero in every level, so any x̃ gives the same G.
        X = roots.within(eta, self.by_expected) if for_matrices else roots.along
        held = X, like_kept(eta - X @ beta, part.weight > 0)
        return lambda _: held

    def row(self, inputs: PyTree, shared: PyTree, held: PyTree, held_at: PyTree) -> PyTree:
        return held


@settings
@dataclass(frozen=True)
class WithEffects(Selectable):
    """A model of a linear predictor, on rows (x, y, offset, levels)."""

    model: Penalised
    slopes_of_rows: Slopes
    hold: Within = static()

    def with_loss(self, row: PyTree, theta: Array) -> tuple[Array, Array | None]:
        return self._through(self.model.with_loss, row, theta)

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        return self.model.complete(row[:3], theta)

    def names(self, row: PyTree, columns: PyTree) -> PyTree:
        return self.model.names(row[:3], columns[:3])

    def slopes(self, layout: Layout) -> slice:
        return self.model.slopes(layout)

    def cause(self, theta: PyTree, blame: PyTree, moments: PyTree) -> str | None:
        return Regression.cause(self.model, theta, blame, moments)

    def structure(self, layout: Layout) -> Structure:
        return Structure(unique=self.model.has_unique_root(), jumps=False)

    def likelihood(self) -> Likelihood | None:
        def through(model: WithEffects, function: RowFunction) -> RowFunction:
            return function and jax.tree_util.Partial(WithEffects._through, model, function)

        if (own := self.model.likelihood()) is None:
            return None
        expected = replace(self, hold=replace(self.hold, by_expected=True))
        return Likelihood(
            own.penalty, through(self, own.dispersion), through(expected, own.information)
        )

    def _through(self, function: RowFunction, row: PyTree, theta: Array) -> PyTree:
        like = (jax.ShapeDtypeStruct(shape, theta.dtype) for shape in (theta.shape, ()))
        x, offset = self.hold(row, (theta, self.slopes_of_rows), *like)
        return function((x, row[1], offset), theta)
