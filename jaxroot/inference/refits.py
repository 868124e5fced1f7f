"""Solving again on resamples, which are the same rows with other frequency weights.

A resample's root is a few standard errors from the sample's, so Newton's plain steps reach nearly
all of them, many at a time. Any that they do not reach gets a solve of its own.
"""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.control import in_float64
from jaxroot.core.floats import epsilon
from jaxroot.data.memory import Arrays, table_of
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.data.tables.table import Table
from jaxroot.equations.equation import Equation
from jaxroot.equations.orthogonal import in_basis
from jaxroot.equations.setup import Setup
from jaxroot.inference.root import Root
from jaxroot.inference.variances.clusters import Grouping
from jaxroot.solving.nearness import default_tol, margin
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.search import find_root

_DRAWS = 128  # that are solved together, at most
_HELD = 2**24  # numbers of their frequencies and Jacobians
_STEPS = 8
_LAST_STEP = 1e-4  # standard errors: Newton's method leaves an error of about its square
# A resample's A may be this many times flatter than the sample's in some direction.
_FLATTER = 1e3


def refitted(
    setup: Setup, root: Root, groupings: list[Grouping], draws: int, generator: np.random.Generator
) -> Array:
    """The (draws, d) roots, with NaN where none was found."""
    problem, (table,) = root.problem, map(table_of, setup.problem.source.parts())
    size = min(power_of_two(_HELD // (len(table) + 20 * problem.size**2)), _DRAWS)
    resamples, found = _resamples(table, groupings, size, generator), []
    clusters = groupings[0].codes if groupings else None
    is_transformed = setup.resampling and setup.resampling.is_needed(clusters)
    is_ordinary = not (root.jumps or setup.problem.holds or is_transformed)
    for first in range(0, draws, size):
        counts = next(resamples).astype(root.theta.dtype)
        roots = np.full((size, problem.size), np.nan)
        roots = _by_newton(root, table, counts) @ root.readout().T if is_ordinary else roots
        for draw in np.flatnonzero(np.isnan(roots[: draws - first, 0])):
            roots[draw] = _refit(setup, root, counts[draw])
        found.append(roots)
    return np.concatenate(found)[:draws]


def _refit(setup: Setup, root: Root, counts: Array) -> Array:
    try:
        problem = setup.reweighted(counts)
    except ValueError:  # such a resample determines no root
        return np.nan
    problem = problem if root.basis is None else in_basis(problem, root.basis.astype(counts.dtype))
    outcome = enter(find_root, problem, root.theta, None, limits=Limits())
    return root.readout() @ outcome.theta if outcome.ok else np.nan


def _by_newton(root: Root, table: Table, counts: Array) -> Array:
    equation, dtype, n = root.problem.equation, root.theta.dtype, root.means.n
    source = Arrays(replace(table, leaves=[*table.leaves, counts.T], count=None), dtype)
    thetas = np.tile(root.theta, (len(counts), 1))
    # Steps are measured by the sample's own A and Σ, in which they are of order 1.
    inverse, units = root.jacobian.inverse, root.jacobian.units
    tol = max(default_tol(n, epsilon(root.theta)), _LAST_STEP)
    goal = tol * np.sqrt(np.abs(np.diagonal(root.check.cov)) / n)
    goal = goal + np.abs(inverse) @ margin(root.check)
    going = np.ones(len(counts), bool)
    reached = ~going
    for _ in range(_STEPS):
        width = len(counts) * max(equation.jacobian_width, equation.value_width) // 4
        values, slopes, mass = in_float64(
            source.total(_sums, equation, thetas, width=max(width, 1))
        )
        relative = inverse @ (slopes / mass[:, None, None]) * units / units[:, None]
        going &= np.isfinite(relative).all(axis=(1, 2))
        going[going] = np.abs(np.linalg.slogdet(relative[going])[1]) < np.inf
        undo = np.linalg.inv(relative[going])
        steps = -units * np.einsum(
            "bij,bj->bi", undo, (values / mass[:, None])[going] @ inverse.T / units
        )
        thetas[going] += steps.astype(dtype)
        usable, small = (
            np.abs(undo).max(axis=(1, 2)) < _FLATTER,
            (np.abs(steps) <= goal).all(axis=1),
        )
        reached[going] = usable & small
        going[going] = usable & ~small
        if not going.any():
            break
    return np.where(reached[:, None], in_float64(thetas), np.nan)


def _sums(batch: Batch, equation: Equation, thetas: Array) -> tuple[Array, Array, Array]:
    *leaves, counts = batch.leaves

    def one(count: Array, theta: Array) -> tuple[Array, Array, Array]:
        own = batch._replace(leaves=leaves, count=batch.count * count)
        return equation.value(own, theta), equation.jacobian(own, theta), own.weight.sum()

    return jax.vmap(one, (1, 0))(counts, thetas)


def _resamples(
    table: Table, groupings: list[Grouping], size: int, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    count = np.ones(len(table)) if table.count is None else in_float64(table.count)
    if groupings:
        codes = groupings[0].codes
        units, within = 1.0 * (np.bincount(codes, count) > 0), count
    elif np.any(count % 1):
        raise ValueError(
            "Resampling needs frequency weights that are whole. `refit=False` does not."
        )
    else:
        codes, units, within = np.arange(len(count)), count, np.ones(len(count))
    while True:
        yield _multinomial(units, size, generator)[:, codes] * within


def _multinomial(units: Array, size: int, generator: np.random.Generator) -> np.ndarray:
    if np.any(units != 1):
        return generator.multinomial(int(units.sum()), units / units.sum(), size)
    n = len(units)  # counting uniform picks is six times as fast
    return np.array([np.bincount(x, minlength=n) for x in generator.integers(n, size=(size, n))])
