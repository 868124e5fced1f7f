"""From a halted run to a status: is it a root, and if not, why not?"""

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import when
from jaxroot.core.floats import all_finite, epsilon, or_one, ratio
from jaxroot.core.jacobian import equilibrate
from jaxroot.core.status import Status
from jaxroot.equations.problem import Problem
from jaxroot.solving.roots import is_isolated
from jaxroot.solving.run import CERTAIN, DIVERGED, NONFINITE, SETTLED, SPENT, STUCK, Run
from jaxroot.solving.status import Outcome


def verdict(problem: Problem, run: Run, start: Array) -> Outcome:
    view = run.view
    settled = when(run.halt == SETTLED, lambda: is_isolated(problem, view, start), np.False_)
    converged = np.int32(Status.CONVERGED), xp.zeros_like(start)
    failed = (run.halt != CERTAIN) & ~settled
    status, blame = when(failed, lambda: _diagnose(problem, run, start), converged)
    outcome = Outcome(
        view.point.theta, status, run.residual, view.steps, run.passes, run.history, blame
    )
    if problem.equation.has_loss and not problem.diagonal:
        return outcome._replace(may_be_minimum=view.jacobian.definite & (view.jacobian.sign > 0))
    return outcome


def _diagnose(problem: Problem, run: Run, start: Array) -> tuple[Array, Array]:
    view, halt = run.view, run.halt
    jacobian, value = view.jacobian, view.point.value
    escapes, escaping = _escape(problem, run, start)
    settled = (halt == SETTLED) | (~jacobian.full_rank & (run.residual < 0.01))
    unsolved = xp.abs(value) * jacobian.units
    if not problem.deterministic:
        unsolved = xp.abs(ratio(value, view.scatter.spread))
    broken = ~xp.isfinite(jacobian.matrix).reshape(value.size, -1).all(axis=1)
    flat = flat_directions(jacobian.matrix)
    findings = [
        (halt == NONFINITE, Status.NONFINITE, ~xp.isfinite(value)),
        (halt == DIVERGED, Status.DIVERGED, unsolved),
        (escapes, Status.SEPARATION, escaping),
        (xp.any(broken), Status.NONFINITE, broken),
        (settled | (~jacobian.full_rank & (halt == SPENT)), Status.SINGULAR, flat),
        (halt == STUCK, Status.NO_ROOT, unsolved),
    ]
    status, blame = np.int32(Status.MAX_STEPS), unsolved
    for holds, finding, culprits in reversed(findings):
        status, blame = xp.where(holds, int(finding), status), xp.where(holds, culprits, blame)
    return status.astype(np.int32), blame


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
        away = units * (keep @ (keep @ (keep @ ((theta - start) / units))))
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
