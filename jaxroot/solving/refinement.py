"""The last digits of a badly conditioned least squares fit, from residuals in extended precision.

Rounding in G = Xᵀ(y − Xθ) costs as many digits as QR loses. Where the platform's `longdouble` is
only a float64, this gains nothing, and does no harm.
"""

import jax
import numpy as np

from jaxroot.core.arrays import Array, is_numpy
from jaxroot.core.tracing.graph import Traced
from jaxroot.data.slab import Batch
from jaxroot.data.sparse import dense
from jaxroot.equations.problem import Problem
from jaxroot.methods.base import View
from jaxroot.solving.nearness import rounding

_MOST_NUMBERS = 2**20  # NumPy takes 5 ms for a product of so many
_ENOUGH = 1e-9  # of each parameter


def polished(problem: Problem, theta: Array, ok: Array, view: View, basis: Array = None) -> Array:
    """`view` is of the finished run, which was in terms of φ if θ = `basis`·φ."""
    regression, rows = problem.structure.regression, problem.source.rows or np.inf
    is_double = is_numpy(theta) and theta.dtype == np.float64  # JAX has nothing longer
    if not (regression and is_double and rows * theta.size <= _MOST_NUMBERS):
        return theta
    doubt = abs(view.jacobian.inverse) @ rounding(view, view.point.theta)
    if not (ok and view.jacobian.full_rank):
        return theta
    if basis is None and not (doubt > _ENOUGH * abs(theta)).any():
        return theta

    read = jax.tree_util.Partial(_design, regression, theta)
    blocks = [block for _, block in problem.source.each_row(read, theta.size)]
    X, y, penalties, weight = (
        np.concatenate(x, dtype=np.longdouble) for x in zip(*blocks, strict=True)
    )
    W = np.eye(theta.size) if basis is None else basis
    exact = theta.astype(np.longdouble)
    for _ in range(3):
        value = (weight * (y - X @ exact)) @ X / weight.sum() - penalties[0] * exact
        exact += W @ view.jacobian.newton(value @ W)
    return exact.astype(theta.dtype)


def _design(regression: Traced, theta: Array, batch: Batch) -> tuple[Array, ...]:
    rows = [dense(leaf) for leaf in batch.leaves]
    return *jax.vmap(regression, (0, None))(rows, theta), batch.weight
