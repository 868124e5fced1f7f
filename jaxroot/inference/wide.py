"""Rows of A⁻¹ from products alone, for a few contrasts of more parameters than a matrix holds."""

from typing import Any

import numpy as np
from jax import Array

from jaxroot.equations.problem import Problem, staged
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import fetched, namespace, placed
from jaxroot.inference.root import (
    NEAR,
    Root,
    find_exact_root,
    not_a_root,
    one_pass,
    refuse_nonfinite,
)
from jaxroot.numerics.floats import epsilon, or_one
from jaxroot.solving.messages import listed
from jaxroot.solving.routes import differentiable

_FARTHEST = 4.0  # standard errors from the root, for any one contrast


def examine_wide(setup: Setup, contrasts: Any) -> tuple[Root, Any]:
    """The root, with only the diagonals of A and Σ, and −contrasts·A⁻¹."""
    problem, theta = setup.problem, setup.theta
    smooth = differentiable(problem, theta)
    means, smoothed = one_pass(problem, smooth, theta)
    n, value, _, slopes, squares = means
    xp = namespace(means, contrasts)
    if xp is np:
        refuse_nonfinite(setup, value, slopes, squares)
    floor = 128 * epsilon(theta) * (xp.abs(slopes * fetched(theta)) + xp.sqrt(squares))
    errors = xp.abs(value) / or_one(xp.sqrt(xp.maximum(squares - value**2, 0) / n + floor**2))
    residual = xp.sqrt(xp.mean(errors**2))
    # A separated column's G never falls below one standard error.
    isolated = problem.unique | (xp.max(errors) < 0.375)
    if xp is np and residual > NEAR:
        raise not_a_root(setup, residual, errors)
    if xp is np and not isolated:
        find_exact_root(setup)
        isolated = True

    ok = isolated & (residual <= NEAR)
    rows: list[Any] = []
    units = or_one(xp.abs(slopes)) ** -0.5
    # A singular A cannot reach an arbitrary target.
    arbitrary = [] if problem.unique else [np.random.default_rng(0).normal(size=theta.size) / units]
    for target in [*arbitrary, *contrasts]:
        row, converged = _invert(smooth, theta, *(placed(x, theta.dtype) for x in (target, units)))
        if xp is np and not converged:
            unused = f" No row moves {listed(setup.names, 1.0 * (slopes == 0))}."
            raise ValueError(
                "The Jacobian is singular or too badly conditioned to solve with at this θ."
                f"{'' if slopes.all() else unused} Drop redundant columns, or add a penalty."
            )
        ok, rows = ok & (xp is np or converged), [*rows, -fetched(row)]
    root = Root(problem, smooth, theta, theta, means, smoothed, None, None, residual, ok)
    return root, xp.stack(rows[len(arbitrary) :])


def is_near_in_contrasts(setup: Setup, root: Root, bread: Any, cov: Any) -> Any:
    """A mean over a million equations says little of a few parameters, so look at those too."""
    xp = namespace(bread, cov, root.means)
    rounding = (
        epsilon(root.theta) ** 0.5
        * xp.abs(bread)
        @ xp.abs(root.means.jacobian * fetched(root.theta))
    )
    gap = xp.abs(bread @ root.means.value) / or_one(xp.sqrt(xp.abs(xp.diagonal(cov))) + rounding)
    if xp is np and gap.max() > _FARTHEST:
        raise not_a_root(setup, gap.max(), np.abs(bread[gap.argmax()] * root.means.value))
    return gap.max() <= _FARTHEST


@staged
def _invert(problem: Problem, theta: Array, target: Array, units: Array) -> tuple[Array, Array]:
    return problem.invert(theta, target, units, transposed=True)
