"""Rows of A⁻¹ from products alone, for a few contrasts of more parameters than a matrix holds."""

import numpy as np

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import in_float64, insist, possibly
from jaxroot.core.floats import epsilon, or_one
from jaxroot.equations.parameters import listed
from jaxroot.equations.setup import Setup
from jaxroot.inference.root import (
    NEAR,
    Root,
    find_exact_root,
    not_a_root,
    refuse_nonfinite,
    supported,
)
from jaxroot.solving.nearness import errors

_FARTHEST = 4.0  # standard errors from the root, for any one contrast


def examine_wide(setup: Setup, contrasts: Array) -> Root:
    """The root, with only the diagonals of A and Σ, and −contrasts·A⁻¹."""
    problem, theta = setup.problem, setup.theta
    root = Root.at(problem, theta)
    refuse_nonfinite(setup, root.means)
    root, slopes, units = root.judged(), root.means.jacobian, root.jacobian.units
    ok = insist(root.residual <= NEAR, lambda: not_a_root(setup, root.residual, errors(root.check)))
    if possibly(reached := root.is_reached()):
        ok &= reached
    else:
        find_exact_root(setup)

    def refusal() -> ValueError:
        unused = f" No row moves {listed(setup.names, 1.0 * (slopes == 0))}."
        return ValueError(
            "The Jacobian is singular or too badly conditioned to solve with at this θ."
            f"{'' if slopes.all() else unused} Drop redundant columns, or add a penalty."
        )

    # A singular A cannot reach an arbitrary target.
    arbitrary = np.random.default_rng(0).normal(size=theta.size) / units
    rows = []
    for target in [*([] if problem.structure.unique else [arbitrary]), *contrasts]:
        row, converged = root.smooth.invert(theta, target, units, transposed=True)
        ok &= insist(converged, refusal)
        rows.append(-in_float64(row))
    return supported(root._replace(ok=ok, wide_bread=xp.stack(rows[-len(contrasts) :])))


def is_near_in_contrasts(setup: Setup, root: Root, cov: Array) -> Array:
    """A mean over a million equations says little of a few parameters, so look at those too."""
    bread, value = root.wide_bread, root.means.value
    moved = xp.abs(root.means.jacobian * root.theta)
    rounding = epsilon(root.theta) ** 0.5 * xp.abs(bread) @ moved
    gap = xp.abs(bread @ value) / or_one(xp.sqrt(xp.abs(xp.diagonal(cov))) + rounding)
    return insist(
        gap.max() <= _FARTHEST,
        lambda: not_a_root(setup, gap.max(), np.abs(bread[gap.argmax()] * value)),
    )
