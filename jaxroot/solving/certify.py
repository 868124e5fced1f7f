"""From a halted run to a status: is it a root, and if not, why not?

A small G is not enough. It must pass through zero, rather than fade away as it does under
separation, or only touch zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import (
    Array,
    Scalar,
    all_finite,
    epsilon,
    irregular,
    or_one,
    pick,
    ratio,
    xp,
)
from jaxroot.core.control import choose, loop, select, surely, when
from jaxroot.core.matrices import Jacobian, distance, equilibrate
from jaxroot.core.status import Status
from jaxroot.equations.problem import Problem
from jaxroot.methods.base import View
from jaxroot.solving.nearness import Check, is_reached, nearness, on_face, rounding
from jaxroot.solving.status import CERTAIN, DIVERGED, NONFINITE, SETTLED, SPENT, STUCK, Outcome, Run

# Where a doubtful equation is looked at, in lengths of the way from θ₀: back along it, and near by.
_BEHIND, _BESIDE = (-1, -1 / 2, -3 / 4, -7 / 8), (1e-2, -1e-2, 1e-4, -1e-4, 1e-6, -1e-6)
# G, in its spreads at the start, has grown this much in a stochastic run that is called diverged.
_GROWTH = 1e3
# A variance that a single pass has to correct by more than this share is not trusted.
_DRIFT = 0.25


def certify(problem: Problem, run: Run, start: Array) -> Outcome:
    if problem.region:
        problem, run, start = _on_its_face(problem, run, start)
    view = run.view
    is_root = when(
        run.halt == SETTLED, lambda: _is_isolated(problem, view, start), run.halt == CERTAIN
    )
    doubtful = _doubtful(problem, run, start, ~is_root)
    converged = np.int32(Status.CONVERGED), xp.zeros_like(start)
    status, blame = when(
        ~is_root | doubtful.any(),
        lambda: _diagnose(problem, run, start, ~is_root, doubtful),
        converged,
    )
    outcome = Outcome(
        view.point.theta, status, run.residual, view.steps, run.passes, run.history, blame
    )
    if (
        problem.equation.has_loss
        and isinstance(view.jacobian, Jacobian)
        and not problem.is_penalised
    ):
        return outcome._replace(may_be_minimum=view.jacobian.definite & (view.jacobian.sign > 0))
    return outcome


def near_a_root(run: Run) -> Array:
    """The status of a run that follows a certified root as its equation changes a little.

    A may lose its rank on the way, as between the two middle values of an even number of rows.
    """
    failure = xp.where(run.halt == SPENT, int(Status.MAX_STEPS), int(Status.NO_ROOT))
    return xp.where(run.found, int(Status.CONVERGED), failure).astype(np.int32)


def fades(problem: Problem, run: Run, start: Array, reach: Scalar, is_asked: Array) -> Array:
    """Whether some equations have all but vanished, and far ahead vanish without crossing zero.

    Such a run could otherwise creep on for a thousand passes, and under `vmap` hold up the rest.
    """
    (theta, value, _), matrices = run.view.point, (run.first_jacobian, run.view.jacobian.matrix)
    first, now = (xp.abs(A if problem.diagonal else xp.diagonal(A)) for A in matrices)
    way, eps = theta - start, epsilon(theta)
    faded = (now < eps * first) & (xp.abs(value) < eps**0.5 * first * xp.abs(way))

    def look(far: Array) -> tuple[Array, Array]:
        return far / 5, problem.value(theta + far * xp.where(faded, way, 0))

    def vanishes() -> Array:
        # Where a mean underflows H is often 0·∞, so the look is shortened until it sees a number.
        _, ahead = problem.driver.loop(
            lambda last: (last[0] > 1) & ~all_finite(last[1]),
            lambda last: look(last[0]),
            (theta.dtype.type(1) * reach, value * np.nan),
        )
        left = ratio(ahead, value)  # centring on absorbed effects can leave a trace of rounding
        return xp.all(((left >= 0) & (left <= eps**0.5)) | ~faded)

    return when(is_asked & faded.any(), vanishes, np.False_)


def is_lost_in_rounding(problem: Problem, run: Run, start: Array) -> Array:
    """Whether a G that is small has only faded away."""
    doubtful = _doubtful(problem, run, start, np.False_)

    def diagnose() -> Array:
        return _diagnose(problem, run, start, np.False_, doubtful)[0] != Status.CONVERGED

    return when(doubtful.any(), diagnose, np.False_)


def _on_its_face(problem: Problem, run: Run, start: Array) -> tuple[Problem, Run, Array]:
    """The parameters that are not at a kink must pass as any other root does."""
    view, halt = run.view, run.halt
    is_known = problem.is_penalised and surely(halt == CERTAIN)  # so A need not be factored
    problem, view = on_face(problem, view, factored=not is_known)
    is_certain = nearness(problem, view, run.n, start, run.residual).certain
    halt = choose((halt == SETTLED) & is_certain, np.int32(CERTAIN), halt)
    run = run._replace(
        view=view, halt=halt, first_jacobian=problem.face.restricted(run.first_jacobian, -1)
    )
    return problem, run, xp.where(problem.face.free, start, view.point.theta)


def _is_isolated(problem: Problem, view: View, start: Array) -> Array:
    """Where G is down to rounding: whether it passes through zero as A says."""
    (theta, value, _), jacobian = view.point, view.jacobian
    if problem.diagonal:
        if problem.structure.unique or problem.is_penalised:
            return np.True_
        # A singular A cannot reach an arbitrary target.
        return problem.invert(theta, irregular(theta) / jacobian.units, jacobian.units)[1]

    push = 4 * (xp.abs(value) + 2 * rounding(view, start)) * xp.abs(irregular(theta))
    push = xp.where(value < 0, -push, push)
    step, length = jacobian.newton(push), distance(jacobian, push)
    # Each size is tried on both sides. Larger ones get above noise that H makes by itself.
    sizes = np.outer(epsilon(theta) ** (-np.arange(5) / 6), [1, -1]).ravel().astype(theta.dtype)

    def probe(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, streak = state
        signed = pick(sizes, count)
        moved = problem.value(theta + signed * step) - value
        linear = distance(jacobian, moved + signed * push) <= 0.5 * abs(signed) * length
        return count + 1, xp.where(linear, 1 + streak * (count % 2), 0)

    def is_open(state: tuple[Array, Array]) -> Array:
        return jacobian.full_rank & (state[0] < len(sizes)) & (state[1] < 2)

    return loop(is_open, probe, (np.int32(0), np.int32(0)))[1] == 2


def _doubtful(problem: Problem, run: Run, start: Array, failed: Array) -> Array:
    """The equations that may have faded until only H's own rounding is left, which crosses zero."""
    (theta, value, _), none = run.view.point, np.zeros(start.shape, bool)
    if problem.diagonal:
        return none
    first, now = (xp.abs(xp.diagonal(A)) for A in (run.first_jacobian, run.view.jacobian.matrix))
    doubtful = failed | (now < epsilon(theta) ** 0.25 * first)
    if not problem.deterministic:
        doubtful |= run.view.meat.spread == 0
    return doubtful & (theta != start) & all_finite(value) & (run.halt != DIVERGED)


def _diagnose(
    problem: Problem, run: Run, start: Array, failed: Array, doubtful: Array
) -> tuple[Array, Array]:
    """The status, and each parameter's part in it."""
    (theta, value, _), jacobian, halt = run.view.point, run.view.jacobian, run.halt
    rows, units, away = select(
        failed, lambda: _escape_route(problem, run, start), (start, start, 0 * start)
    )
    shares = np.array(() if problem.diagonal else _BEHIND + _BESIDE, theta.dtype)
    moves = xp.concatenate([xp.stack([away, -away]), shares[:, None] * doubtful * (theta - start)])
    values = problem.driver.on_demand(problem.value, theta + moves)

    def is_escaping() -> Array:
        here, beyond, behind = xp.linalg.norm(rows * xp.vstack([value, values(0, 2)]), axis=1)
        return all_finite(away) & (xp.maximum(here, beyond) < 0.01 * behind)

    escapes, lost = select(failed, is_escaping, np.False_), doubtful
    if not problem.diagonal:
        lost = select(
            ~escapes & doubtful.any(),
            lambda: _lost(run, failed, doubtful, moves, values),
            doubtful & False,
        )

    settled = (halt == SETTLED) | (~jacobian.full_rank & (run.residual < 0.01))
    unsolved = xp.abs(
        value * jacobian.units if problem.deterministic else ratio(value, run.view.meat.spread)
    )
    broken = ~xp.isfinite(jacobian.matrix).reshape(value.size, -1).all(axis=1)
    singular = settled | (~jacobian.full_rank & (halt == SPENT))
    findings = [
        (lost.any(), Status.SEPARATION, lost),
        (~failed, Status.CONVERGED, 0 * start),
        (halt == NONFINITE, Status.NONFINITE, ~xp.isfinite(value)),
        (halt == DIVERGED, Status.DIVERGED, unsolved),
        (escapes, Status.SEPARATION, xp.abs(away / units)),
        (broken.any(), Status.NONFINITE, broken),
        (
            singular,
            Status.SINGULAR,
            select(failed & singular, lambda: flat_directions(jacobian.matrix), start),
        ),
        (halt == STUCK, Status.NO_ROOT, unsolved),
    ]
    return _first_that_holds(findings, unsolved)


def _first_that_holds(
    findings: list[tuple[Array, Status, Array]], unsolved: Array
) -> tuple[Array, Array]:
    status, blame = np.int32(Status.MAX_STEPS), unsolved
    for holds, finding, culprits in reversed(findings):
        status, blame = xp.where(holds, int(finding), status), xp.where(holds, culprits, blame)
    return status.astype(np.int32), blame


def _escape_route(problem: Problem, run: Run, start: Array) -> tuple[Array, Array, Array]:
    """Scales for G and θ, and the direction in which θ would be running off under separation.

    That is what remains of θ − θ₀ after removing the directions in which A has kept its size.
    """
    theta, first, last = run.view.point.theta, run.first_jacobian, run.view.jacobian.matrix
    small = epsilon(theta) ** 0.25 * first
    if problem.diagonal:
        units = 1 / xp.sqrt(or_one(xp.abs(first)))
        return units, units, ratio(small, last + small) ** 2 * (theta - start)
    rows, units = equilibrate(first)
    last, small = (rows[:, None] * matrix * units for matrix in (last, small))
    # Where the first A was singular too, the sum is.
    inverse = xp.linalg.inv(last + small)
    is_regular = xp.max(xp.abs(inverse)) * xp.max(xp.abs(last + small)) * epsilon(theta) < 0.1
    keep = inverse @ small
    away = units * (keep @ (keep @ (keep @ ((theta - start) / units))))
    return rows, units, xp.where(is_regular, away, np.nan)


def _lost(
    run: Run, failed: Array, doubtful: Array, moves: Array, values: Callable[[int, int], Array]
) -> Array:
    """Such a G had all but vanished by halfway from θ₀, and at no distance moves as A says."""
    value, jacobian, first = run.view.point.value, run.view.jacobian, 2 + len(_BEHIND)
    behind = xp.abs(values(2, first))
    vanished = xp.sum(behind < 0.05 * behind[0], axis=0)
    # Once one term of H has been rounded away, the rest is smooth, and far from zero.
    is_rounded_away = failed & (vanished > 1) & xp.any(behind < 0.01 * xp.abs(value), axis=0)

    def beside(doubtful: Array) -> Array:
        errors = xp.abs(values(first, len(moves)) - value - moves[first:] @ jacobian.matrix.T)
        linear = errors <= 0.25 * xp.abs(moves[first:]) @ xp.abs(jacobian.matrix.T)
        on_both_sides = linear.reshape(-1, 2, value.size).all(axis=1).any(axis=0)
        return doubtful & (is_rounded_away | ~on_both_sides)

    doubtful = doubtful & (vanished > 0)
    return select(doubtful.any(), lambda: beside(doubtful), doubtful)


def flat_directions(matrix: Array) -> Array:
    """Each parameter's share of the null space, or of the weakest direction."""
    if matrix.ndim == 1:
        return (matrix == 0).astype(matrix.dtype)
    rows, columns = equilibrate(matrix)
    scaled = xp.nan_to_num(rows[:, None] * matrix * columns, posinf=0, neginf=0)
    _, sizes, directions = xp.linalg.svd(scaled)
    flat = sizes <= xp.maximum(sizes[-1], 100 * epsilon(matrix) * sizes[0])
    return xp.sqrt(flat.astype(matrix.dtype) @ directions**2)


class Verdict(NamedTuple):
    """On a stochastic estimate, which comes with a `Check` and not with a run."""

    status: Array
    blame: Array
    passes: Array = np.float32(0)  # that it took


def certify_estimate(
    problem: Problem,
    check: Check,
    shortfall: Callable[[], Verdict],
    solve: Callable[[], Outcome] | None,
    needs_root: bool,
) -> Verdict:
    """A doubtful case is settled by a full `solve`, if there is one.

    A run that `needs_root` is not content to have spent its budget where A has no rank.
    """
    within, full_rank = check.within, check.view.jacobian.full_rank
    verdict = when(
        ~within, shortfall, Verdict(np.int32(Status.CONVERGED), xp.zeros_like(check.theta))
    )

    # Separated data also has residuals below 1, so it takes more to show that a root is near.
    testable = within & ~check.certain & full_rank & ~check.exact
    reached, steps = when(testable, lambda: is_reached(problem, check), (np.False_, np.int32(0)))
    doubtful, passes = within & ~check.certain & ~reached, verdict.passes + steps.astype(np.float32)
    verdict = verdict._replace(passes=passes)
    if solve is None:
        spent = Verdict(np.int32(Status.MAX_STEPS), _unsolved(check), passes)
        return choose(doubtful, spent, verdict)

    def settled() -> Verdict:
        """If there is a root, a run that ended where A has no rank is lost."""
        found, lost = solve(), xp.where(within, int(Status.SINGULAR), int(Status.DIVERGED))
        status = xp.where(found.ok & ~full_rank, lost, found.status).astype(np.int32)
        blame = choose(found.ok, _unsolved(check), found.blame)
        return Verdict(status, blame, passes + found.passes)

    def flat() -> Verdict:
        blame = flat_directions(check.view.jacobian.matrix)
        return Verdict(np.int32(Status.SINGULAR), blame, passes)

    if needs_root:
        is_adrift = (verdict.status == Status.MAX_STEPS) & ~full_rank
        return when(doubtful | is_adrift, settled, verdict)
    return when(doubtful & full_rank, settled, when(doubtful & ~full_rank, flat, verdict))


def diagnose_estimate(check: Check, sound: Array, first: Array, spread: Array) -> Verdict:
    """Of one that is no root, from G and its `spread` at θ₀. A `sound` run stayed finite."""
    value, broken = check.means.value, ~xp.isfinite(first)
    growth = xp.where(spread > 0, abs(value) / spread, 0)
    findings = [
        (broken.any(), Status.NONFINITE, broken),
        (~sound | ~all_finite(value) | (xp.max(growth) > _GROWTH), Status.DIVERGED, growth),
    ]
    return Verdict(*_first_that_holds(findings, _unsolved(check)))


def certify_single_pass(check: Check, drift: Array) -> Verdict:
    """No row can be read again. Each variance in `check` was corrected by a share `drift`."""
    broken, unsolved = ~xp.isfinite(check.means.value), _unsolved(check)
    findings = [
        (broken.any(), Status.NONFINITE, broken),
        (~check.view.jacobian.full_rank, Status.SINGULAR, unsolved),
        (check.within & (check.exact | xp.all(drift <= _DRIFT)), Status.CONVERGED, unsolved),
    ]
    return Verdict(*_first_that_holds(findings, unsolved))


def _unsolved(check: Check) -> Array:
    return xp.abs(ratio(check.view.point.value, check.view.meat.spread))
