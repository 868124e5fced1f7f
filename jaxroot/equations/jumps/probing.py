"""Numerical tests of whether H really jumps, which its graph alone cannot tell."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, DType, PyTree, epsilon, irregular, or_one, xp
from jaxroot.core.control import choose
from jaxroot.data.slab import Batch
from jaxroot.data.tables.table import row_dtype
from jaxroot.equations.equation import Equation
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.problem import Problem

# Each probe moves its own copy of θ, so rows are thinned to about this many numbers in all.
_BUDGET = 2**20
_WORK = 32  # evaluations of H for each probe, roughly
_PROBES = 16  # for each row, at most


def gaps(equation: Equation, row: list[Array], theta: Array) -> Array:
    row = [leaf.astype(row_dtype(leaf.dtype)) for leaf in row]
    return indicators_of(equation).gaps([*equation.function.constants, *row, theta])


def gap_errors(equation: Equation, theta: Array, root_of_cov: Array, row: list[Array]) -> Array:
    """The standard error of each gap, if θ has the covariance RRᵀ."""
    _, slope = jax.linearize(lambda theta: gaps(equation, row, theta), theta)
    return jnp.linalg.norm(jax.vmap(slope)(root_of_cov.T), axis=0)


def jumping(problem: Problem, theta: Array) -> Array:
    """For each gap, whether H jumps at its indicator in some row."""
    sizes = indicators_of(problem.equation).sizes
    if problem.structure.jumps:
        return np.ones(sum(sizes), bool)
    counts = _on_some_rows(problem, _count_jumps, theta, min(sum(sizes), _PROBES))
    by_indicator = xp.stack([part.sum() for part in xp.split(counts, np.cumsum(sizes)[:-1])])
    return by_indicator[np.repeat(np.arange(len(sizes)), sizes)] > 0


def jumps_anywhere(problem: Problem, theta: Array) -> Array:
    """Whether a search that knows nothing of the graph finds a jump near θ."""
    return _on_some_rows(problem, _count_breaks, theta, _PROBES) > 0


def _on_some_rows(
    problem: Problem, count: Callable[..., Array], theta: Array, probes: int
) -> PyTree:
    problem = problem.held(theta)
    source, width = problem.source, probes * max(problem.size, problem.equation.rows_width)
    if source.rows and (stride := source.rows // max(_BUDGET // width, 8)) > 1:
        source = source.thinned(stride)
    return source.total(
        count, problem.equation, theta.astype(problem.equation.dtype), width=_WORK * width
    )


def _count_jumps(batch: Batch, equation: Equation, theta: Array) -> Array:
    total = sum(indicators_of(equation).sizes)
    probes = min(total, _PROBES)
    which = (jnp.arange(len(batch.count))[:, None] * probes + jnp.arange(probes)) % total

    def probe(row: list[Array], which: Array) -> Array:
        return _jumps_at(lambda t: equation(row, t), lambda t: gaps(equation, row, t)[which], theta)

    found = jax.vmap(jax.vmap(probe, (None, 0)))(batch.dense, which)
    return jax.ops.segment_sum((found * batch.weight[:, None]).ravel(), which.ravel(), total)


def _jumps_at(H: Callable[[Array], Array], gap: Callable[[Array], Array], theta: Array) -> Array:
    """Move θ until the gap closes. A jump does not shrink with the step taken across it."""
    first, gradient = jax.value_and_grad(gap)(theta)
    way = gradient / or_one(jnp.max(jnp.abs(gradient)))

    def at(t: Array) -> tuple[Array, ...]:
        return t, *jax.jvp(lambda t: gap(theta + t * way), (t,), (jnp.ones_like(t),))

    def approach(_: int, state: PyTree) -> PyTree:
        (t, left, slope), damping = state
        trial = at(t - damping * left / slope)
        closer = jnp.abs(trial[1]) < jnp.abs(left)
        damping = jnp.where(closer, jnp.minimum(4 * damping, 1), damping / 8)
        return choose(closer, trial, (t, left, slope)), damping

    (t, _, slope), _ = lax.fori_loop(0, 30, approach, (at(0 * first), 1 + 0 * first))
    size = or_one(jnp.abs(t) + jnp.abs(way) @ jnp.abs(theta) / or_one(way @ way))
    near = max(16 * epsilon(theta), 1e-12)
    offsets = (
        size * np.array([near, 16 * near, 0.1], theta.dtype)[:, None] * np.array([-1, 1], np.int8)
    )
    points = theta + (t + offsets)[..., None] * way
    values = jax.vmap(jax.vmap(H))(points)
    before, after = jax.vmap(gap)(points[0])
    change, level = jnp.abs(values[:, 1] - values[:, 0]), jnp.abs(values).sum(axis=1)
    noise = 1e-4 * level[0] + 100 * epsilon(theta) * jnp.nan_to_num(level[2], posinf=0)
    crossed = (jnp.sign(before) * jnp.sign(after) < 0) & jnp.isfinite(slope)
    return crossed & jnp.any((change[0] > 0.5 * change[1]) & (change[0] > noise))


def _count_breaks(batch: Batch, equation: Equation, theta: Array) -> Array:
    numbers = jnp.arange(len(batch.count) * _PROBES).reshape(-1, _PROBES)

    def probe(row: list[Array], number: Array) -> Array:
        # One parameter at a time, over distances from a sixty-fourth of its size to 256 times it.
        axis = jnp.arange(theta.size) == (number // 8) % theta.size
        way = axis * or_one(jnp.abs(theta)) * irregular(theta) * 4.0 ** (number % 8 - 3)
        return _breaks(lambda t: equation(row, theta + t * way.astype(theta.dtype)), theta.dtype)

    found = jax.vmap(jax.vmap(probe, (None, 0)))(batch.dense, numbers)
    return batch.weight @ found.any(axis=1)


def _breaks(H: Callable[[Array], Array], dtype: DType) -> Array:
    """Bisect towards where H changes by more than its derivative explains, and see if it lasts."""

    def at(t: Array) -> tuple[Array, ...]:
        return t, *jax.jvp(H, (t,), (jnp.ones_like(t),))

    zero = 0 * jnp.nan_to_num(H(jnp.zeros((), dtype))[0])
    ends = at(zero - 0.43), at(zero + 0.57)
    level = jnp.abs(ends[0][1]) + jnp.abs(ends[1][1])

    def unexplained(low: PyTree, high: PyTree) -> Array:
        rest = high[1] - low[1] - (high[0] - low[0]) * (low[2] + high[2]) / 2
        return jnp.max(jnp.nan_to_num(jnp.abs(rest) / level, posinf=0))

    def halve(_: int, ends: Array) -> PyTree:
        low, high = ends
        middle = at((low[0] + high[0]) / 2)
        return choose(
            unexplained(low, middle) > unexplained(middle, high), (low, middle), (middle, high)
        )

    wider = lax.fori_loop(0, 26 if dtype == np.float64 else 11, halve, ends)
    before, after = unexplained(*wider), unexplained(*lax.fori_loop(0, 4, halve, wider))
    # What is left unexplained shrinks at a kink, and grows at a pole.
    return (after > 1e-3) & (after > 0.8 * before) & (after < 1.2 * before)
