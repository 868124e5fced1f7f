"""The bootstraps, in which each draw gives every row or cluster a weight.

A draw's error is the sum of the influences times those weights; or, for a refit, it comes from
solving again with them as frequencies. A resample's root is a few standard errors from the
sample's, so Newton's plain steps reach nearly all of them, many at a time.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.random import Generator
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, epsilon
from jaxroot.core.checks import check_choice, check_count, check_level, refuse_wide
from jaxroot.core.control import Driver, in_float64, on_device
from jaxroot.core.devices import enable_x64, on_cpu, total_of
from jaxroot.core.shuffle import key_words
from jaxroot.core.tracing.programs import compiled, precisely
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.data.source import Rows
from jaxroot.data.sparse import dense
from jaxroot.equations.base import Refits
from jaxroot.equations.basis import in_basis
from jaxroot.equations.equation import Equation
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import correlations, transformed
from jaxroot.inference.clusters import Clusters, Grouping, read_clusters
from jaxroot.inference.covariance import covariance, spent
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.leverage import Leverage
from jaxroot.inference.remarks import Remarks, warning
from jaxroot.inference.result import Inference
from jaxroot.inference.root import Root, examine, set_up_at_root
from jaxroot.inference.wild import WEIGHTS, Wild
from jaxroot.solving.nearness import default_tol, margin
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.search import find_root

_HELD = 2**22  # numbers for the draws that are worked on at once
_DRAWS, _STEPS = 128, 8  # the most refits that are solved together, and Newton's steps for them
_LAST_STEP = 1e-4  # standard errors: Newton's method leaves an error of about its square
_FLATTER = 1e3  # a resample's A may be so many times flatter than the sample's in some direction
_INSTEAD = "`sandwich` with `parameters=` needs none."


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Bootstrap(Inference):
    """An `Inference` whose covariance is that of its replicates.

    Attributes:
        replicates: θ in each draw, along a new first axis. A failed refit is NaN.
        failed: How many refits found no root. They are left out of every figure.
    """

    replicates: PyTree
    failed: int

    def percentile_interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The (lower, upper) quantiles of the replicates, with the structure of θ."""
        check_level(level)

        def end(share: float) -> PyTree:
            def one(draws: Array, stderr: Array) -> Array:
                quantile = np.nanquantile(np.asarray(draws), share, axis=0)
                return on_device(np.where(np.isnan(stderr), np.nan, quantile), draws.dtype)

            return jax.tree.map(one, self.replicates, self.stderr)

        return end((1 - level) / 2), end((1 + level) / 2)

    def _notes(self) -> Remarks:
        draws = len(jax.tree.leaves(self.replicates)[0])
        own = warning(_failures(self.failed, draws)) if self.failed else [f"{draws:,} draws."]
        return super()._notes() + own


@precisely
def bootstrap(
    H: Callable[..., PyTree],
    data: PyTree,
    theta: PyTree,
    *,
    draws: int = 1000,
    refit: bool = True,
    clusters: Clusters = None,
    key: ArrayLike | None = None,
    mesh: Mesh | None = None,
    wild: str | None = None,
) -> Bootstrap:
    """The covariance of a root over random draws.

    Args:
        H: The equation or model that was solved.
        data: The data that it was solved on.
        theta: The `Solution`, or its θ.
        draws: The number of replicates.
        refit: Whether to resample with replacement and solve again, many draws at a
            time. If not, each draw gives the influences standard normal multipliers: that solves
            nothing, and works on a `Stream` too.
        clusters: An id for each row, to draw whole clusters.
        key: A JAX key or a seed. The default is seed 0.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.
        wild: "rademacher" or "webb" for the wild cluster bootstrap with those weights, in place of
            refits. Its p values, intervals and Wald tests are bootstrap-t, for few clusters.
    """
    check_count(draws, "draws", least=2)
    if wild is not None:
        check_choice(wild, "wild", tuple(WEIGHTS))
        if clusters is None:
            raise ValueError("`wild` needs `clusters`. For independent rows, pass np.arange(n).")
    setup, solved = set_up_at_root(H, data, theta, mesh)
    layout, key = setup.layout, key_words(key)
    refuse_wide(layout.size, layout.dtype, "`bootstrap`", _INSTEAD)
    if refit and not wild and setup.problem.source.rows is None:
        raise ValueError("Refits need the data in memory. `refit=False` does not.")
    groupings = read_clusters(clusters, setup, data, mesh)
    if len(groupings) > 1:
        raise ValueError("`bootstrap` draws clusters one way. For several, use `sandwich`.")
    if setup.given(solved, key, [way.codes for way in groupings]).problem.driver is Driver.TRACED:
        raise TypeError("`bootstrap` batches its own draws, and cannot run under jit or vmap.")

    root, dependence = examine(setup), Dependence(groupings)
    found = covariance(setup, root, dependence, "HC0")
    (way,), reference, generator = dependence.units, None, np.random.default_rng(key.ravel())
    remarks = setup.nuisance.remarks + found.leverage_one.remarks(setup.names, [way])
    factor = spent(root.means.n, setup.nuisance.count(groupings), 0, dependence)
    if wild and way:
        leverage = Leverage.of(root.influence, root.jacobian, root.metric)
        leverage = setup.nuisance.as_columns(leverage, root, way)
        reference = Wild.drawn(root, leverage, way, WEIGHTS[wild], draws, generator)
        errors = reference.weights @ reference.influences[:, : root.theta.size]
        remarks += reference.remarks()
    elif refit:
        errors = _refitted(setup, root, way, draws, generator) - in_float64(root.theta)
        # No draw fits the absorbed effects again, so their part of the noise is put back.
        errors *= factor**0.5
    else:
        errors = _normal(found.matrix, draws, generator)
    replicates = in_float64(root.reported) + (
        errors if root.basis is None else errors @ root.basis.T
    )

    good = replicates[np.isfinite(replicates).all(axis=1)]
    failed, draws = len(replicates) - len(good), len(replicates)
    if len(good) < max(2, draws / 2):
        raise ValueError(f"{_failures(failed, draws)} Too few are left: use refit=False.")
    if failed:
        warnings.warn(_failures(failed, draws), stacklevel=4)
    if wild:  # its statistics are studentised by the variance that the replicates would settle on
        cov = transformed(root.readout(), in_float64(found.matrix) / factor, epsilon(root.theta))
    else:
        cov = np.atleast_2d(np.cov(good.T))
    kind = f"wild {wild.capitalize()} " if wild else "" if refit else "multiplier "
    return Bootstrap(
        theta=layout.unflatten(root.reported),
        cov=on_device(found.leverage_one.hide(cov), layout.dtype),
        n=root.means.n,
        df=found.df,
        n_clusters=found.counts,
        residual=root.distance,
        names=setup.names,
        remarks=remarks,
        correction=f"{kind}bootstrap",
        _own_reference=reference,
        replicates=layout.unflatten(replicates.astype(layout.dtype)),
        failed=failed,
    )


def _failures(failed: int, draws: int) -> str:
    return (
        f"{failed:,} of {draws:,} refits found no root and are left out, so the spread of the rest "
        "may understate the uncertainty."
    )


def _normal(cov: Array, draws: int, generator: Generator) -> Array:
    """A sum of influences times normal multipliers is itself normal, so needs no pass."""
    matrix, spread = correlations(cov)
    sizes, axes = np.linalg.eigh(matrix)
    root = (axes * np.sqrt(np.maximum(sizes, 0))) @ axes.T * spread * (cov.diagonal() > 0)
    return generator.standard_normal((draws, len(cov))) @ root


def _refitted(
    setup: Setup, root: Root, way: Grouping | None, draws: int, generator: Generator
) -> Array:
    """The (draws, d) roots, with NaN where none was found."""
    size, (rows,) = root.theta.size, setup.problem.source.parts()
    step = min(power_of_two(4 * _HELD // (rows.rows + 20 * size**2)), _DRAWS)
    # Drawing whole levels of the effects leaves the rows without them as they are.
    is_transformed = setup.resampled and not (way and all(way.nested))
    is_ordinary = not (root.jumps or setup.problem.holds or is_transformed)
    found, own = [], is_ordinary and setup.model.refits()
    for first in range(0, draws, step):
        counts = _resamples(rows, way, step, generator).astype(root.theta.dtype)
        if own:
            found.append(np.linalg.solve(root.readout(), _by_sums(own, rows, counts).T).T)
            continue
        roots = _by_newton(root, rows, counts) if is_ordinary else np.full((step, size), np.nan)
        for draw in np.flatnonzero(np.isnan(roots[: draws - first, 0])):
            roots[draw] = _refit(setup, root, counts[draw])
        found.append(roots)
    return np.concatenate(found)[:draws]


def _resamples(rows: Rows, way: Grouping | None, draws: int, generator: Generator) -> Array:
    """Each row's frequency in so many draws."""
    count = np.ones(rows.rows) if rows.count is None else in_float64(rows.count)
    if not way and np.any(count % 1):
        raise ValueError(
            "Resampling needs frequency weights that are whole. `refit=False` does not."
        )
    units = 1.0 * (np.bincount(way.codes, count) > 0) if way else count
    if np.any(units != 1):
        drawn = generator.multinomial(int(units.sum()), units / units.sum(), draws)
    elif on_cpu():  # counting uniform picks is six times as fast
        picks = generator.integers(len(units), size=(draws, len(units)))
        drawn = np.array([np.bincount(x, minlength=len(units)) for x in picks])
    else:
        drawn = _picks(generator.integers(2**31, dtype=np.int32), draws=draws, units=len(units))
    return drawn[:, way.codes] * count if way else drawn


@compiled
def _picks(seed: Array, *, draws: int, units: int) -> Array:
    """How often each unit is picked. The host could not draw as fast as an accelerator refits."""
    picks = jax.random.randint(jax.random.key(seed), (draws, units), 0, units)
    return jax.vmap(lambda own: jnp.bincount(own, length=units))(picks)


def _refit(setup: Setup, root: Root, counts: Array) -> Array:
    try:
        problem = setup.reweighted(counts)
    except ValueError:  # such a resample determines no root
        return np.nan
    problem = problem if root.basis is None else in_basis(problem, root.basis.astype(counts.dtype))
    outcome = enter(find_root, problem, root.theta, None, limits=Limits())
    return outcome.theta if outcome.ok else np.nan


def _with_counts(rows: Rows, counts: Array) -> Rows:
    """With each row's frequencies in the draws as a last leaf."""
    return rows.map(lambda table: replace(table, leaves=[*table.leaves, counts.T], count=None))


def _by_sums(own: Refits, rows: Rows, counts: Array) -> Array:
    """In float64, since the sums must show whether a resample has lost a column."""
    with enable_x64(True):
        width = rows.table.row_size**2
        return own.roots(_with_counts(rows, counts).total(_cross_sums, own.pair, width=width))


def _cross_sums(batch: Batch, pair: PyTree) -> Array:
    *leaves, counts = (dense(leaf).astype(np.float64) for leaf in batch.leaves)
    u, v = jax.vmap(pair)(leaves)
    return jnp.tensordot(counts.T * batch.weight, u[:, :, None] * v[:, None], 1)


def _by_newton(root: Root, rows: Rows, counts: Array) -> Array:
    equation, dtype, n = root.problem.equation, root.theta.dtype, root.means.n
    source, thetas = _with_counts(rows, counts), np.tile(root.theta, (len(counts), 1))
    # Steps are measured by the sample's own A and Σ, in which they are of order 1.
    inverse, units = root.jacobian.inverse, root.jacobian.units
    tol = max(default_tol(n, epsilon(root.theta)), _LAST_STEP)
    goal = tol * np.sqrt(np.abs(np.diagonal(root.check.cov)) / n)
    goal = goal + np.abs(inverse) @ margin(root.check)
    going = np.ones(len(counts), bool)
    reached = ~going
    width = max(len(counts) * max(equation.jacobian_width, equation.value_width) // 4, 1)
    for _ in range(_STEPS):
        # So many passes repay a kernel, however few the rows.
        parts = source.subtotals(_sums, (equation, thetas), width)
        values, slopes, mass = in_float64(total_of(parts))
        relative = inverse @ (slopes / mass[:, None, None]) * units / units[:, None]
        going &= np.isfinite(relative).all(axis=(1, 2))
        going[going] = np.abs(np.linalg.slogdet(relative[going])[1]) < np.inf
        undo = np.linalg.inv(relative[going])
        chords = (values / mass[:, None])[going] @ inverse.T / units
        steps = -units * np.einsum("bij,bj->bi", undo, chords)
        thetas[going] += steps.astype(dtype)
        usable = np.abs(undo).max(axis=(1, 2)) < _FLATTER
        reached[going] = usable & (np.abs(steps) <= goal).all(axis=1)
        going[going] = usable & ~reached[going]
        if not going.any():
            break
    return np.where(reached[:, None], in_float64(thetas), np.nan)


def _sums(batch: Batch, equation: Equation, thetas: Array) -> tuple[Array, Array, Array]:
    *leaves, counts = batch.leaves

    def one(count: Array, theta: Array) -> tuple[Array, Array, Array]:
        own = batch._replace(leaves=leaves, count=batch.count * count)
        return equation.value(own, theta), equation.jacobian(own, theta), own.weight.sum()

    return jax.vmap(one, (1, 0))(counts, thetas)
