"""How far G is from zero: in standard errors, and beside its own rounding."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, Flag, Scalar, all_finite, epsilon, matvec, ratio, xp
from jaxroot.core.control import in_blocks, loop
from jaxroot.core.devices import offloaded
from jaxroot.core.matrices import Meat, distance
from jaxroot.equations.equation import UNASKED, Means
from jaxroot.equations.jumps.smoothing import differentiable
from jaxroot.equations.problem import EVERYTHING, Problem
from jaxroot.methods.base import Point, View

_CHORD_STEPS = 6
# A θ that comes from elsewhere may have been summed in another order, or rounded once more.
_MARGIN = 32


class Nearness(NamedTuple):
    residual: Array
    square: Array  # GᵀΣ⁻¹G
    limit: Scalar
    within_tol: Array
    at_rounding: Array  # no θ that floats can hold would do better
    near_rounding: Array  # good enough, if H turns out too noisy to do better
    exact: Array  # some equation holds in every row, so standard errors cannot measure it
    certain: Array  # so near, with A of full rank, that a root is known to exist


def nearness(
    problem: Problem, view: View, n: Array, start: Array, tol: Scalar | None, stride: int = 1
) -> Nearness:
    """The residual is √(n·GᵀΣ⁻¹G/d), or with no data the Newton step relative to θ.

    Σ may come from one row in every `stride`.
    """
    (theta, value, _), jacobian = view.point, view.jacobian
    eps, d = epsilon(theta), theta.size
    if problem.face:
        d = xp.maximum(xp.sum(problem.face.free, dtype=theta.dtype), 1)
    given = view, start, problem.noise
    tally = in_blocks(_tally, *given) if problem.diagonal else _tally(*given)
    near_rounding = tally.unknown + tally.far == 0
    if problem.deterministic:
        residual = xp.max(ratio(xp.abs(jacobian.newton(value)), _size(theta, start)))
        limit = eps**0.75 if tol is None else tol
    else:
        residual = xp.sqrt(n / d * tally.square)
        # A single separated row keeps the residual above 1/√d, however far θ runs.
        cap = 0.5 / (d * stride) ** 0.5
        limit = xp.minimum(default_tol(n, eps) if tol is None else tol, cap)
        near_rounding &= (residual <= xp.minimum(0.01, cap)) | (tally.well_above == 0)
    within_tol, exact = residual <= limit, (tally.exact > 0) | problem.deterministic
    measured = jacobian.full_rank & ~exact & (problem.structure.unique | ~view.meat.degenerate)
    measured &= problem.structure.unique or not problem.diagonal
    if problem.is_penalised:  # of two equal columns, a lasso may keep either
        measured = ~exact
    return Nearness(
        residual.astype(theta.dtype),
        tally.square,
        limit,
        within_tol,
        at_rounding=tally.unknown + tally.above == 0,
        near_rounding=near_rounding,
        exact=exact,
        certain=within_tol & measured,
    )


class _Tally(NamedTuple):
    """GᵀΣ⁻¹G, and how many equations are in each state beside their rounding."""

    square: Array
    exact: Array
    unknown: Array
    above: Array
    well_above: Array
    far: Array


def _tally(view: View, start: Array, noisier: float) -> _Tally:
    value, noise = view.point.value, rounding(view, start)
    error = xp.abs(value)
    rounded = error <= noise
    exact = rounded & (view.meat.spread <= 4 * noise) & xp.isfinite(noise)  # Σ may overflow
    far = max(0.25 / epsilon(view.point.theta) ** 0.5, 64 * noisier)
    states = exact, ~xp.isfinite(noise), ~rounded, ~(error <= 64 * noise), ~(error <= far * noise)
    square = view.meat.length(value * ~exact) ** 2
    return _Tally(square, *(np.int32(0) + xp.count_nonzero(state) for state in states))


def default_tol(n: Array, eps: float) -> Array:
    return xp.maximum(1e-8 if eps < 1e-10 else 1e-4, 4 * eps * xp.sqrt(n))


def rounding(view: View, start: Array) -> Array:
    """How much of each G is rounding: of θ itself, and of the sum over rows."""
    theta = view.point.theta
    return 4 * epsilon(theta) * (view.jacobian.bound(_size(theta, start)) + view.meat.spread)


class Check(NamedTuple):
    """What one pass found at a θ that no full-batch run has led to."""

    view: View
    means: Means
    residual: Array
    within: Array  # the residual is within the tolerance
    certain: Array
    exact: Array
    loss: Array | None = None

    @property
    def theta(self) -> Array:
        return self.view.point.theta

    @property
    def n(self) -> Array:
        return self.means.n

    @property
    def cov(self) -> Array:
        """V = A⁻¹ΣA⁻ᵀ; None if only their diagonals were asked for."""
        is_whole = self.means.meat.ndim == 2
        return _sandwich(self.view.jacobian.inverse, self.means.meat) if is_whole else UNASKED


@offloaded
def _sandwich(bread: Array, meat: Array) -> Array:
    return bread @ meat @ bread.T


def inspect(problem: Problem, theta: Array, start: Array, tol: Scalar | None = None) -> Check:
    means = problem.measure(theta, *EVERYTHING)
    if (smooth := differentiable(problem, theta)) is not problem:
        means = means._replace(jacobian=smooth.measure(theta, "jacobian").jacobian)
    return judge(problem, means, theta, start, tol)


def judge(
    problem: Problem, means: Means, theta: Array, start: Array, tol: Scalar | None = None
) -> Check:
    """By default `tol` is one standard error. Without rows there is no noise to stop at."""
    matrices = problem.factor_jacobian(means.jacobian), problem.factor_meat(means.meat)
    view = View(Point(theta, means.value, None), *matrices, np.int32(0))
    limit = tol if problem.deterministic or tol is not None else 1.0
    near = nearness(problem, view, means.n, start, limit)
    residual = near.residual
    if problem.diagonal and not problem.deterministic:
        residual = _undiluted(residual, view, means.n, start)
    within = near.within_tol if problem.deterministic else residual <= limit
    within = (within | near.at_rounding) & all_finite(means.value)
    certain = within & (near.certain | (view.jacobian.full_rank & problem.structure.unique))
    loss = means.loss if problem.equation.has_loss else None
    return Check(view, means._replace(loss=None), residual, within, certain, near.exact, loss)


def margin(check: Check) -> Array:
    """How much of each G is forgiven."""
    return _MARGIN * rounding(check.view, check.theta)


def centred_residual(check: Check, *values: Array) -> Array:
    """The least for any of these Gs, with Σ centred: otherwise it is at most √(n/d) for any θ."""
    if check.means.meat.ndim == 1:
        return xp.sqrt(xp.mean(errors(check) ** 2))
    meat = _meat_with_rounding(check)
    share = xp.min(xp.stack([meat.length(value) ** 2 for value in values]))
    return xp.sqrt(check.n * share / xp.maximum(1 - share, 1e-12) / check.theta.size)


def errors(check: Check) -> Array:
    """Each G by itself, in standard errors."""
    value, variance = check.means.value, check.view.meat.spread**2
    stderr = xp.sqrt(xp.maximum(variance - value**2, 0) / check.n + margin(check) ** 2)
    return ratio(xp.abs(value), stderr)


class _Chord(NamedTuple):
    steps: Array
    theta: Array
    value: Array
    is_near: Array


def is_reached(problem: Problem, check: Check, counted: Flag = True) -> tuple[Array, Array]:
    """Whether steps θ ← θ − A⁻¹G close in on a zero of the `counted` equations; and how many.

    Separated rows keep G at least 1/(k + 2) standard errors long after k steps. A θ from a
    full-batch solve passes with no step, unless Σ has a direction too faint to measure by.
    """
    if problem.diagonal:
        return problem.structure.unique | (xp.max(errors(check)) < 0.375), np.int32(0)
    jacobian, meat, value = (
        check.view.jacobian,
        _meat_with_rounding(check),
        counted * check.means.value,
    )
    assert meat.factor is not None
    measurable = xp.min(xp.diagonal(meat.factor)) ** 2 > 1e4 * epsilon(check.theta)
    first = distance(jacobian, value)
    noise = matvec(xp.abs(jacobian.inverse), rounding(check.view, check.theta))

    def judged(steps: Array, theta: Array, value: Array) -> _Chord:
        limit, step = 0.75 / (steps + 2), distance(jacobian, value)
        shrinks = (step <= limit * first) | (step <= xp.linalg.norm(noise / jacobian.units))
        is_near = (measurable | shrinks) & (xp.sqrt(check.n) * meat.length(value) <= limit)
        return _Chord(steps, theta, value, is_near)

    def advance(last: _Chord) -> _Chord:
        theta = last.theta + jacobian.newton(last.value)
        return judged(last.steps + 1, theta, counted * problem.value(theta))

    start = judged(np.int32(0), check.theta, value)
    end = loop(lambda last: ~last.is_near & (last.steps < _CHORD_STEPS), advance, start)
    return end.is_near, end.steps


def on_face(problem: Problem, view: View, factored: bool) -> tuple[Problem, View]:
    """A point in a region, as one of the smooth equation for the parameters that are free there."""
    (theta, value, loss), region = view.point, problem.region
    face = region.face(theta, value)
    smooth = replace(problem, face=face)
    jacobian = (smooth if factored else problem).factor_jacobian(
        face.restricted(view.jacobian.matrix, -1)
    )
    meat = smooth.factor_meat(face.restricted(view.meat.matrix, 1))
    return smooth, View(Point(theta, face.value(theta, value), loss), jacobian, meat, view.steps)


def _meat_with_rounding(check: Check) -> Meat:
    """Σ, widened by what is forgiven."""
    widened = check.means.meat + check.n * xp.diag(margin(check) ** 2)
    return Meat.of(widened, epsilon(check.theta))


def _undiluted(residual: Array, view: View, n: Array, start: Array) -> Array:
    """A wide residual in which empty columns, or many solved equations, cannot hide one."""
    value, spread = xp.abs(view.point.value), view.meat.spread
    used = xp.maximum(xp.sum(spread > 0, dtype=spread.dtype), 1)
    each = xp.sqrt(n) * ratio(xp.where(value <= rounding(view, start), 0, value), spread)
    # The largest of that many standard normal errors is about √(2·ln used) by chance alone.
    excess = xp.max(each) - xp.sqrt(2 * xp.log(used))
    return xp.fmax(residual * xp.sqrt(spread.size / used), excess).astype(residual.dtype)


def _size(theta: Array, start: Array) -> Array:
    # A root at zero has no size of its own.
    return xp.abs(theta) + epsilon(theta) ** 0.5 * xp.abs(start)
