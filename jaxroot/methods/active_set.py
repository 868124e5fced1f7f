"""Newton's method under bounds or an l1 penalty. A step stays where the penalty is linear."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, all_finite, epsilon, or_one, ratio, solve_definite, xp
from jaxroot.core.control import choose, loop, select, when
from jaxroot.core.krylov import conjugate_gradients
from jaxroot.core.pytrees import settings, static
from jaxroot.core.region import Region
from jaxroot.methods.base import FullBatch, Point, Review, View
from jaxroot.methods.search import Line

_SLOW = 0.3  # if a step leaves this share of the subgradient, an old A is formed again
_HOPELESS = 1e6  # damping
# Conjugate gradients stop at this share of their first error, or after so many products.
_ROUGH, _PRODUCTS = 0.1, 300
_ROUNDS = 10  # of such solves in one step
_RIDGE = 1e-2  # which keeps them from running along the null directions of B


class ActiveSetState(NamedTuple):
    line: Line
    searching: Array
    box: Region
    slope: Array  # of the penalty in the box; or, for an H that is no gradient, where G should end
    damping: Array
    curvature: Array | None  # B = −A after BFGS's updates; None if A is formed at every step
    is_updated: Array
    first: Array  # the size of the first subgradient


@settings
@dataclass(frozen=True)
class ActiveSet(FullBatch):
    """What `method=None` stands for under bounds or an l1 penalty."""

    # A lasso keeps at most n columns, so far more than it has are not let in at once.
    entering: int = 10
    always_refreshes: bool = static(True)  # type: ignore[misc]

    max_steps: ClassVar[int] = 1000
    patience: ClassVar[int] = 1

    def start(self, view: View) -> ActiveSetState:
        zeros, no = xp.zeros_like(view.point.theta), np.False_
        curvature = None if self.always_refreshes else xp.zeros_like(view.jacobian.matrix)
        line, box = Line.along(zeros, zeros), Region(zeros, zeros)
        return ActiveSetState(line, no, box, zeros, zeros[0], curvature, no, zeros[0])

    def propose(self, memory: ActiveSetState, view: View) -> tuple[ActiveSetState, Array]:
        memory = select(~memory.searching, lambda: self._aim(memory, view), memory)
        (lower, upper, *_), theta = memory.box, view.point.theta
        move = memory.line.step * memory.line.direction
        # Rounding must not leave a parameter a hair's breadth from its kink.
        inside = xp.where(move <= lower - theta, lower, theta + move)
        return memory, xp.where(move >= upper - theta, upper, inside)

    def review(
        self, memory: ActiveSetState, view: View, trial: Point
    ) -> tuple[ActiveSetState, Review]:
        def in_box(point: Point) -> Point:
            loss = None if point.loss is None else point.loss + memory.slope @ point.theta
            return Point(point.theta, region.oriented(point.value) - memory.slope, loss)

        region, point = view.region, view.point
        line, accept, failed = memory.line.judge(in_box(point), in_box(trial))
        is_blocked = xp.any(memory.box.at_bound(trial.theta) & (line.direction != 0))
        accept |= is_blocked & (line.short == memory.line.step)
        failed = ~accept & (failed | ~xp.any(line.direction != 0) | ~all_finite(line.direction))

        damping = xp.where(accept, memory.damping / 100 * (memory.damping > 1e-2), memory.damping)
        damping = xp.where(failed & ~memory.is_updated, xp.maximum(100 * damping, 1e-2), damping)
        memory = memory._replace(line=line, searching=~accept & ~failed, damping=damping)
        refresh = accept | failed
        if (B := memory.curvature) is not None:
            left, before = (_size(view, at) for at in (trial, point))
            keeps = accept & (left <= _SLOW * before) & (damping == 0)
            updated = select(keeps, lambda: _bfgs(B, point, trial), B)
            memory = memory._replace(
                curvature=updated, is_updated=choose(refresh, keeps, memory.is_updated)
            )
            refresh &= ~keeps
        return memory, Review(accept, refresh, stuck=damping > _HOPELESS)

    def _aim(self, memory: ActiveSetState, view: View) -> ActiveSetState:
        region, (theta, value, loss) = view.region, view.point
        descent = self._admitted(region, theta, region.descent(theta, value))
        free, slope = ~region.at_kink(theta) | (descent != 0), region.slope(theta, descent)
        box, matrix = region.box(slope), -region.oriented(view.jacobian.matrix)
        if memory.curvature is not None:
            memory = memory._replace(
                curvature=(matrix := choose(memory.is_updated, memory.curvature, matrix))
            )

        diagonal = matrix if matrix.ndim == 1 else xp.diagonal(matrix)
        sizes = or_one(xp.where(diagonal == 0, view.meat.spread**2, xp.abs(diagonal)))
        # Regularise B, so that a step along a null direction ends at a bound.
        share = memory.damping + epsilon(theta) ** 0.8
        if matrix.ndim == 1:
            first = xp.where(memory.first > 0, memory.first, size := _size(view, view.point))
            ridge, memory = (
                (share + _RIDGE * ratio(size, first)) * sizes,
                memory._replace(first=first),
            )
            times_A = view.linearised()
            model = _by_products(lambda vector: -region.oriented(times_A(vector)), sizes, ridge)
        else:
            model = _formed(matrix, share * sizes, free, loss is not None)
        step = _step_within(model, descent, free, box.lower - theta, box.upper - theta)

        covector = step
        if loss is None:  # if the step climbs, look for the change of G that B promised
            promised = model.times(step) - share * sizes * step
            is_downhill = (model.is_symmetric | (memory.damping > 0)) & (step @ descent > 0)
            covector = xp.where(is_downhill, step, free * promised / sizes)
            slope = xp.where(is_downhill, slope, region.oriented(value) - promised)
        return memory._replace(
            line=Line.along(step, covector), searching=np.True_, box=box, slope=slope
        )

    def _admitted(self, region: Region, theta: Array, descent: Array) -> Array:
        """With zeros for the penalised parameters that must wait to leave their kinks."""
        if region.l1 is None:
            return descent
        at_kink = region.at_kink(theta)
        urges = xp.where(at_kink & (region.l1 > 0), xp.abs(descent), 0)
        most = xp.minimum(xp.maximum(self.entering, xp.sum(~at_kink)), theta.size)
        return xp.where((urges > 0) & (urges < xp.sort(urges)[theta.size - most]), 0, descent)


def _size(view: View, point: Point) -> Array:
    """Of the subgradient, in the parameters' natural units."""
    return xp.linalg.norm(view.region.descent(point.theta, point.value) * view.jacobian.units)


def _bfgs(B: Array, old: Point, new: Point) -> Array:
    move, drop = new.theta - old.theta, old.value - new.value
    image, observed = B @ move, move @ drop
    is_plausible = (0.1 * (move @ image) < observed) & (observed < 10 * (move @ image))

    def updated() -> Array:
        return B + xp.outer(drop, drop / observed) - xp.outer(image, image / (move @ image))

    return select(is_plausible, updated, B)


class _Quadratic(NamedTuple):
    """B with its ridge."""

    times: Callable[[Array], Array]
    solve: Callable[[Array, Array], Array]  # among the parameters that are free, and 0 elsewhere
    is_symmetric: Array
    rounds: int


def _formed(B: Array, ridge: Array, free: Array, has_loss: bool) -> _Quadratic:
    """Where G is a gradient, a direction of negative curvature is turned round."""
    units = or_one(xp.abs(xp.diagonal(B) + ridge)) ** -0.5
    scaled = units[:, None] * (B + xp.diag(ridge)) * units
    is_symmetric = is_downhill = np.True_
    if not has_loss:
        among = xp.where(free & free[:, None], scaled, 0)
        is_symmetric = xp.max(xp.abs(among - among.T)) <= epsilon(B) ** 0.5
        is_downhill = is_symmetric & (xp.min(xp.diagonal(among)) < 0)

    def solve(free: Array, target: Array) -> Array:
        matrix, target = (
            xp.where(free & free[:, None], scaled, xp.diag(units**0)),
            free * units * target,
        )

        def by_axes() -> Array:
            sizes, axes = xp.linalg.eigh(xp.nan_to_num(matrix))
            return axes @ (target @ axes / xp.maximum(xp.abs(sizes), 1e-12))

        found = solve_definite(matrix, target) if has_loss else xp.linalg.solve(matrix, target)
        is_turned = ~all_finite(found) | (is_downhill & (not has_loss))
        return free * units * when(is_turned, by_axes, found)

    return _Quadratic(lambda vector: scaled @ (vector / units) / units, solve, is_symmetric, len(B))


def _by_products(product: Callable[[Array], Array], sizes: Array, ridge: Array) -> _Quadratic:
    def times(vector: Array) -> Array:
        return product(vector) + ridge * vector

    def solve(free: Array, target: Array) -> Array:
        gains = free / (sizes + ridge)
        goal = _ROUGH**2 * (gains @ target**2)

        def is_met(residual: Array) -> Array:
            return gains @ residual**2 <= goal

        found = conjugate_gradients(times, target, lambda x: gains * x, is_met, _PRODUCTS)[0]
        return xp.where(xp.any(found != 0), found, gains * target)

    return _Quadratic(times, solve, np.True_, _ROUNDS)


class _Progress(NamedTuple):
    step: Array
    left: Array  # what the step leaves of the subgradient
    free: Array
    rounds: Array


def _step_within(
    model: _Quadratic, descent: Array, free: Array, lower: Array, upper: Array
) -> Array:
    """Newton's step, where a parameter that meets a bound stays there and the rest go on.

    Every round gains, so stopping early costs only a later pass.
    """

    def advance(now: _Progress) -> _Progress:
        move = model.solve(now.free, now.left)
        bound = xp.where(move > 0, upper, lower)
        room = xp.where(move == 0, np.inf, (bound - now.step) / move)
        nearest = xp.minimum(room.min(), 1)

        def gain(length: Array) -> Array:
            change = xp.clip(now.step + length * move, lower, upper) - now.step
            return change @ (now.left - model.times(change) / 2)

        def further() -> Array:
            """Going on past the nearest bound stops many parameters in one round."""
            least, shortest = xp.maximum(gain(nearest), 0), xp.maximum(nearest, 1e-3)
            first = xp.asarray(model.is_symmetric, move.dtype)
            length = loop(
                lambda t: select(t > shortest, lambda: ~(gain(t) > least), np.False_),
                lambda t: t / 2,
                first,
            )
            return xp.where(length > shortest, length, nearest)

        length = when(nearest < 1, further, nearest)
        step = xp.where(room <= length, bound, xp.clip(now.step + length * move, lower, upper))
        free = now.free & (room > length) & (nearest < 1)
        left = select(free.any(), lambda: descent - model.times(step), now.left)
        return _Progress(step, left, free, now.rounds + 1)

    first = _Progress(xp.zeros_like(descent), descent, free, np.int32(0))
    return loop(lambda now: now.free.any() & (now.rounds < model.rounds), advance, first).step
