"""Judging the point at which a stochastic run ended, on all the rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.equations.problem import Means, Problem, precisely
from jaxroot.methods.base import Point, View
from jaxroot.methods.newton import Newton
from jaxroot.numerics.arrays import xp
from jaxroot.numerics.control import is_traced, on_host, when
from jaxroot.numerics.floats import all_finite, ratio
from jaxroot.solving.plans import Automatic
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.routes import differentiable, find_root
from jaxroot.solving.status import Status
from jaxroot.solving.stopping import nearness, rounding

# With more parameters than this, a sparse A costs far more than many epochs.
_SPARSE_WIDE = 1024
_HOSTED = 256
# G, in its spreads at the start, has grown this much in a run that is called diverged.
_GROWTH = 1e3


class Check(NamedTuple):
    """What one pass found at one point."""

    view: View
    n: Array
    cov: Any  # V = A⁻¹ΣA⁻ᵀ; None on a wide problem
    residual: Array
    within: Array  # the residual is within the tolerance
    certain: Array  # so near, with A of full rank, that a root is known to exist
    exact: Array  # some equation holds in every row

    @property
    def theta(self) -> Array:
        return self.view.point.theta


class Finding(NamedTuple):
    status: Any
    blame: Any
    passes: Any  # spent on finding it


def affordable(problem: Problem) -> Problem:
    wide = any(problem.equation.sparse) and problem.size > _SPARSE_WIDE
    return replace(problem, diagonal=problem.diagonal or wide)


def inspect(problem: Problem, theta: Array, start: Array, tol: Any) -> Check:
    means = problem.measure(theta, "value", "loss", "jacobian", "scatter")
    if (smooth := differentiable(problem, theta)) is not problem:
        means = means._replace(jacobian=smooth.measure(theta, "jacobian").jacobian)
    return judge(problem, means, theta, start, tol)


def judge(problem: Problem, means: Means, theta: Array, start: Array, tol: Any) -> Check:
    """Small algebra runs at once in NumPy, where XLA would first take a second to compile it."""
    arguments = means, theta, start, tol
    if problem.size <= _HOSTED and not is_traced(arguments):
        return _judge(problem, *jax.device_get(arguments))
    return _compiled_judge(replace(problem, source=None), *arguments)  # type: ignore[arg-type]


@precisely
def _judge(problem: Problem, means: Means, theta: Array, start: Array, tol: Any) -> Check:
    jacobian, scatter = (
        problem.factor_jacobian(means.jacobian),
        problem.factor_scatter(means.scatter),
    )
    view = View(Point(theta, means.value, None), jacobian, scatter, np.int32(0))
    # Without rows there is no noise to stop at, so the usual tolerance holds.
    limit = tol if problem.deterministic or tol is not None else 1.0
    near = nearness(view, means.n, start, limit, problem.deterministic)
    if problem.diagonal and not problem.deterministic:
        near = near._replace(residual=_undiluted(near.residual, view, means.n, start))
    within = near.within_tol if problem.deterministic else near.residual <= limit
    within = (within | near.at_rounding) & all_finite(means.value)
    plain = near.within_tol & ~near.exact & ~scatter.degenerate & (not problem.diagonal)
    certain = within & jacobian.full_rank & (plain | problem.unique)
    inverse = getattr(jacobian, "inverse", None)
    cov = None if inverse is None else inverse @ means.scatter @ inverse.T
    return Check(view, means.n, cov, near.residual, within, certain, near.exact)


_compiled_judge = jax.jit(_judge)


def _undiluted(residual: Array, view: View, n: Array, start: Array) -> Array:
    """A wide residual in which empty columns, or many solved equations, cannot hide one."""
    value, spread = xp.abs(view.point.value), view.scatter.spread
    used = xp.maximum(xp.sum(spread > 0, dtype=spread.dtype), 1)
    errors = xp.sqrt(n) * ratio(xp.where(value <= rounding(view, start), 0, value), spread)
    # The largest of that many standard normal errors is about √(2·ln used) by chance alone.
    excess = xp.max(errors) - xp.sqrt(2 * xp.log(used))
    return xp.fmax(residual * xp.sqrt(spread.size / used), excess).astype(residual.dtype)


def conclude(problem: Problem, check: Check, sound: Any, start: Array) -> Finding:
    """The status of a run that ended at `check`, and is `sound` if it stayed finite."""
    within = on_host(check.within) & on_host(sound)
    converged = np.int32(Status.CONVERGED), np.zeros(start.shape, start.dtype), np.float32(0)

    def look_again() -> Finding:
        # Separated data also has residuals below 1, so a Newton step must show that a root is near.
        # A run that fell short is compared with its start instead.
        other = inspect(problem, _second_point(check.view, within, start), start, None)
        finding, unclear, origin = _compare(check, other, within, sound, start)
        return when(unclear, lambda: _revised(finding, check, within, search(origin)), finding)

    def search(origin: Array) -> Finding:
        limits = Limits(None if problem.deterministic else 0.1, None, Watch())
        found = find_root(problem, origin, Automatic() if problem.diagonal else Newton(), limits)
        return Finding(found.status, found.blame, found.passes)

    return when(~(within & on_host(check.certain)), look_again, Finding(*converged))


@jax.jit
@precisely
def _second_point(view: View, within: Array, start: Array) -> Array:
    return jnp.where(within, view.point.theta + view.jacobian.newton(view.point.value), start)


@jax.jit
def _compare(
    check: Check, other: Check, within: Array, sound: Array, start: Array
) -> tuple[Finding, Array, Array]:
    """A finding, whether only a full solve can make sure of it, and where that should start."""
    value, full_rank = check.view.point.value, check.view.jacobian.full_rank
    broken, spread = ~jnp.isfinite(other.view.point.value), other.view.scatter.spread
    growth = jnp.where(spread > 0, jnp.abs(value) / spread, 0)
    diverged = ~sound | ~all_finite(value) | (jnp.max(growth) > _GROWTH)
    status = jnp.select(
        [within, jnp.any(broken), diverged],
        [int(Status.CONVERGED), int(Status.NONFINITE), int(Status.DIVERGED)],
        int(Status.MAX_STEPS),
    ).astype(jnp.int32)
    blame = jnp.where(diverged, growth, jnp.abs(ratio(value, check.view.scatter.spread)))
    finding = Finding(status, jnp.where(jnp.any(broken), broken, blame), jnp.float32(1))
    unclear = jnp.where(
        within, ~other.certain | ~full_rank, (status == Status.MAX_STEPS) & ~full_rank
    )
    return finding, unclear, jnp.where(within, check.theta, start)


@jax.jit
def _revised(finding: Finding, check: Check, within: Array, search: Finding) -> Finding:
    """If a root exists, then a run that ended where A has no rank has gone astray."""
    solved, astray = search.status == Status.CONVERGED, ~check.view.jacobian.full_rank
    lost = jnp.where(within, int(Status.SINGULAR), int(Status.DIVERGED))
    status = jnp.where(solved & astray, lost, search.status).astype(jnp.int32)
    blame = jnp.where(solved, finding.blame, search.blame)
    return Finding(status, blame, (finding.passes + search.passes).astype(jnp.float32))
