"""From a halted run to a status: is it a root, and if not, why not?"""

import numpy as np

from jaxroot.equations.problem import Problem, staged
from jaxroot.numerics.arrays import Array, xp
from jaxroot.numerics.control import loop, on_host, when
from jaxroot.numerics.floats import all_finite, epsilon, irregular, or_one, ratio
from jaxroot.numerics.jacobian import distance, equilibrate
from jaxroot.solving import driver
from jaxroot.solving.driver import Run
from jaxroot.solving.status import Outcome, Status
from jaxroot.solving.stopping import rounding


def verdict(problem: Problem, run: Run, start: Array) -> Outcome:
    theta, start = run.view.point.theta, on_host(start)
    status, blame = when(
        on_host(run.halt) != driver.CERTAIN,
        lambda: _examine(problem, run, start),
        (np.int32(Status.CONVERGED), np.zeros(theta.shape, theta.dtype)),
    )
    jacobian = run.view.jacobian
    notes = {}
    if problem.equation.has_loss and not problem.diagonal:
        notes = {"definite": jacobian.definite, "sign": jacobian.sign}
    return Outcome(
        theta, status, run.residual, run.view.steps, run.passes, run.history, blame, notes
    )


def _examine(problem: Problem, run: Run, start: Array) -> tuple[Array, Array]:
    is_root = when(
        on_host(run.halt) == driver.SETTLED, lambda: _is_isolated(problem, run, start), np.False_
    )
    converged = np.int32(Status.CONVERGED), np.zeros(start.shape, start.dtype)
    return when(~on_host(is_root), lambda: _diagnose(problem, run, start), converged)


@staged
def _is_isolated(problem: Problem, run: Run, start: Array) -> Array:
    """Whether G passes through zero as A says, rather than fading away or only touching it."""
    view = run.view
    (theta, value, _), jacobian = view.point, view.jacobian
    if problem.diagonal:
        if problem.unique:
            return np.bool_(True)
        # A singular A cannot reach an arbitrary target.
        return problem.invert(theta, irregular(theta) / jacobian.units, jacobian.units)[1]
    push = 4 * (xp.abs(value) + 2 * rounding(view, start)) * xp.abs(irregular(theta))
    push = xp.where(value < 0, -push, push)

    def probe(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Each size is tried on both sides. Larger ones get above noise that H makes by itself.
        count, streak = state
        wanted = push * epsilon(theta) ** xp.asarray(-(count // 2) / 6).astype(theta.dtype)
        wanted = xp.where(count % 2, -wanted, wanted)
        moved = problem.value(theta + jacobian.newton(wanted)) - value
        linear = distance(jacobian, moved + wanted) <= 0.5 * distance(jacobian, wanted)
        return count + 1, xp.where(linear, 1 + streak * (count % 2), 0)

    _, streak = loop(
        lambda state: jacobian.full_rank & (state[0] < 10) & (state[1] < 2),
        probe,
        (np.int32(0), np.int32(0)),
    )
    return streak == 2


@staged
def _diagnose(problem: Problem, run: Run, start: Array) -> tuple[Array, Array]:
    view, halt = run.view, run.halt
    jacobian, value = view.jacobian, view.point.value
    escapes, escaping = _escape(problem, run, start)
    settled = (halt == driver.SETTLED) | (~jacobian.full_rank & (run.residual < 0.01))
    unsolved = xp.abs(value) * jacobian.units
    if not problem.deterministic:
        unsolved = xp.abs(ratio(value, view.scatter.spread))
    broken = ~xp.isfinite(jacobian.matrix).reshape(value.size, -1).all(axis=1)
    flat = flat_directions(jacobian.matrix)
    findings = [
        (halt == driver.NONFINITE, Status.NONFINITE, ~xp.isfinite(value)),
        (halt == driver.DIVERGED, Status.DIVERGED, unsolved),
        (escapes, Status.SEPARATION, escaping),
        (xp.any(broken), Status.NONFINITE, broken),
        (settled | (~jacobian.full_rank & (halt == driver.SPENT)), Status.SINGULAR, flat),
        (halt == driver.STUCK, Status.NO_ROOT, unsolved),
    ]
    status, blame = np.int32(Status.MAX_STEPS), unsolved
    for holds, finding, culprits in reversed(findings):
        status, blame = xp.where(holds, int(finding), status), xp.where(holds, culprits, blame)
    return status, blame


def _escape(problem: Problem, run: Run, start: Array) -> tuple[Array, Array]:
    """Whether θ is running off along a direction in which G fades, and each parameter's part.

    That direction is what remains of θ − θ₀ after removing the ones in which A has kept its size.
    """
    theta, value, _ = run.view.point
    first, last = run.first_jacobian, run.view.jacobian.matrix
    small = epsilon(theta) ** 0.25 * first
    if problem.diagonal:
        units = 1 / xp.sqrt(or_one(xp.abs(first)))
        rows, away = units, ratio(small, last + small) ** 2 * (theta - start)
    else:
        rows, units = equilibrate(first)
        small = xp.where(problem.factor_jacobian(first).full_rank, small, np.nan)
        keep = xp.linalg.solve(
            rows[:, None] * (last + small) * units, rows[:, None] * small * units
        )
        away = units * (keep @ (keep @ ((theta - start) / units)))
    here, beyond, behind = (
        xp.linalg.norm(rows * value)
        for value in (value, problem.value(theta + away), problem.value(theta - away))
    )
    fades = all_finite(away) & (xp.maximum(here, beyond) < 0.01 * behind)
    return fades, xp.abs(away / units)


def flat_directions(matrix: Array) -> Array:
    """Each parameter's share of the null space, or of the weakest direction."""
    if matrix.ndim == 1:
        return (matrix == 0).astype(matrix.dtype)
    rows, columns = equilibrate(matrix)
    scaled = xp.nan_to_num(rows[:, None] * matrix * columns, posinf=0, neginf=0)
    _, sizes, directions = xp.linalg.svd(scaled)
    flat = sizes <= xp.maximum(sizes[-1], 100 * epsilon(matrix) * sizes[0])
    return xp.sqrt(flat.astype(matrix.dtype) @ directions**2)
