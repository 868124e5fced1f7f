"""Rows of A⁻¹ from products alone, for a few contrasts of more parameters than a matrix holds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, add_at, pick, xp
from jaxroot.core.control import frozen, in_float64, insist, possibly
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.slab import Batch, Slab
from jaxroot.equations.equation import Equation
from jaxroot.equations.parameters import listed
from jaxroot.equations.setup import Setup
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.influence import row_products, total_weight, weighted_product
from jaxroot.inference.leverage import NEARLY, LeverageOne, joined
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


def leverage_one_in_contrasts(root: Root, ways: Sequence[Grouping]) -> LeverageOne:
    """Which contrasts rest on a row or cluster of leverage near 1."""
    root, findings = frozen(root), []
    for place, row in enumerate(root.wide_bread):
        for way in ways or [None]:  # type: ignore[list-item]
            unit, leverage = _dominant(root, row.astype(root.theta.dtype), way)
            is_one = xp.abs(leverage - 1) < NEARLY
            touched = is_one & (np.arange(len(root.wide_bread)) == place)
            findings.append(LeverageOne(touched, 2 * is_one - 1, unit, way, nearly=True))
    return joined(findings)


def _dominant(root: Root, u: Array, way: Grouping | None) -> tuple[Array, Array]:
    """The unit on which a contrast c rests most, and the share of its noise that the fit absorbs.

    With u = A⁻ᵀc, a unit's part in the contrast is uᵀΩu. Its noise lies along z = Ωu, and the fit
    absorbs the share uᵀΩA⁻¹z / uᵀz of that, which takes one more solve with A.
    """
    problem, theta = root.smooth, root.theta
    source, equation = problem.source, problem.equation
    reader = jax.tree_util.Partial(_parts, equation, theta, u)
    blocks = [in_float64(block) for _, block in source.each_row(reader, equation.value_width)]
    parts, weights, counts = (xp.concatenate(column) for column in zip(*blocks, strict=True))
    # A penalty is in every row's Ω, but is no noise. The row with the least part has little else.
    rows, penalised = np.arange(len(parts)), problem.structure.unique
    least = xp.argmin(xp.where(weights > 0, parts, np.inf))
    # The copies of a row with a frequency are units of their own.
    weights = weights if way else weights / xp.maximum(counts, 1)
    parts = weights * (parts - penalised * pick(parts, least))
    codes = rows if way is None else way.codes
    unit = xp.argmax(add_at(np.zeros(len(rows)), codes, parts))
    members = weights * (codes == unit)

    def product(weights: Array, vector: Array) -> Array:
        total, vector = 0, vector.astype(theta.dtype)
        for slab, places in source.placed_slabs():
            own = xp.pad(weights[places], (slab.bounds[0], slab.rows - slab.bounds[1]))
            total += in_float64(_product(slab, equation, theta, vector, own.astype(theta.dtype)))
        return total / in_float64(total_weight(source))

    noise = product(members - penalised * members.sum() * (rows == least), u)
    moved = problem.invert(theta, noise, root.jacobian.units)[0]
    return unit, u @ product(members, moved) / (u @ noise)


def _parts(equation: Equation, theta: Array, u: Array, batch: Batch) -> tuple[Array, ...]:
    return jnp.abs(row_products(equation, theta, batch, u, u)), batch.weight, batch.count


@compiled
def _product(slab: Slab, equation: Equation, theta: Array, vector: Array, weights: Array) -> Array:
    def add(total: Array, batch: Batch) -> Array:
        own = jnp.where(batch.count > 0, weights[batch.index], 0)
        return total + weighted_product(equation, theta, batch, own, vector)

    return slab.fold(add, jnp.zeros_like(theta), slab.chunk_rows(equation.value_width, theta.size))
