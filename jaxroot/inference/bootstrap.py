"""Influence values, and the bootstraps: by random multiples of those, or by solving again."""

import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_choice, check_count, check_level, refuse_wide
from jaxroot.core.control import Driver, in_float64, on_device
from jaxroot.core.shuffle import key_words
from jaxroot.core.tracing.programs import precisely
from jaxroot.inference.refits import refitted
from jaxroot.inference.result import Inference
from jaxroot.inference.root import Root, examine, set_up_at_root
from jaxroot.inference.rows import check_order
from jaxroot.inference.variances.clusters import read_clusters
from jaxroot.inference.variances.dependence import checked_blocks, cluster_sums
from jaxroot.inference.variances.rowwise import blind_at, influence_at, leverage_at
from jaxroot.inference.variances.wild import WEIGHTS, wild_law

_HELD = 2**22  # numbers for the draws that are worked on at once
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
    failed: Array

    def percentile_interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The (lower, upper) quantiles of the replicates, with the structure of θ."""
        check_level(level)

        def end(share: float) -> PyTree:
            def one(draws: Array, stderr: Array) -> Array:
                quantile = np.nanquantile(np.asarray(draws), share, axis=0)
                return on_device(np.where(np.isnan(stderr), np.nan, quantile), draws.dtype)

            return jax.tree.map(one, self.replicates, self.stderr)

        return end((1 - level) / 2), end((1 + level) / 2)

    def _notes(self) -> list[str]:
        draws = len(jax.tree.leaves(self.replicates)[0])
        note = f"Warning: {_failures(self.failed, draws)}" if self.failed else f"{draws:,} draws."
        return [*super()._notes(), note]


@precisely
def influence(
    H: Any, data: PyTree, theta: PyTree, *, correction: str = "HC0", mesh: Mesh | None = None
) -> PyTree:
    """Each row's influence −A⁻¹H on θ, along a new first axis of θ's structure.

    The estimate's error is about their mean, and the mean of their squares is n times its variance.
    With correction="HC3", leaving a row out moves θ by about −influence/n. Sampling weights are
    included, and a row with a frequency weight gets the influence of one of its copies.

    >>> print(jaxroot.influence(lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0]), 3.0))
    [-2. -1.  3.]
    """
    if correction not in ("HC0", "HC2", "HC3"):
        raise ValueError(f'`correction` must be "HC0", "HC2" or "HC3", not {correction!r}.')
    setup, solved = set_up_at_root(H, data, theta, mesh)
    refuse_wide(setup.layout.size, setup.layout.dtype, "`influence`", _INSTEAD)
    if correction != "HC0":
        setup.nuisance.check_leverage(f'correction="{correction}"', ())
    root = examine(setup)
    plain = influence_at(root)
    blocks = checked_blocks(root.problem.source, leverage_at(root, plain, correction) or plain)
    parts = [_in_theta(root, block.values) * root.means.n for block in blocks]
    values = xp.where(root.ok & solved, xp.concatenate(parts), np.nan)
    return setup.layout.unflatten(values.astype(setup.layout.dtype))


@precisely
def bootstrap(
    H: Any,
    data: PyTree,
    theta: PyTree,
    *,
    draws: int = 1000,
    refit: bool = True,
    clusters: Any = None,
    key: Array = None,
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
    refit = refit and not wild
    setup, solved = set_up_at_root(H, data, theta, mesh)
    layout, key = setup.layout, key_words(key)
    refuse_wide(layout.size, layout.dtype, "`bootstrap`", _INSTEAD)
    if refit and setup.problem.source.rows is None:
        raise ValueError("Refits need the data in memory. `refit=False` does not.")
    groupings = read_clusters(clusters, setup, data, mesh)
    if len(groupings) > 1:
        raise ValueError("`bootstrap` draws clusters one way. For several, use `sandwich`.")
    if wild:
        setup.nuisance.check_leverage("`wild`", [way.codes for way in groupings])
    root = examine(setup)
    if Driver.for_inputs(root, solved, key, [g.codes for g in groupings]) is Driver.TRACED:
        raise TypeError("`bootstrap` batches its own draws, and cannot run under jit or vmap.")

    generator = np.random.default_rng(key.ravel())
    source, plain, found = root.problem.source, influence_at(root), []
    counts: tuple[Array, ...] = ()
    units: Array = (b.values * np.sqrt(b.count)[:, None] for b in checked_blocks(source, plain))
    if groupings:
        check_order(source, plain, "`clusters`")
        found = cluster_sums(source, plain, groupings, apart=True)
        counts, units = (found[0].count,), [found[0].sums]
    blind = blind_at(root, zip(groupings, found, strict=True))
    law, remarks = None, setup.nuisance.remarks + blind.remarks(setup.names)
    if wild:
        law = wild_law(root, plain, groupings[0], found[0].sums, WEIGHTS[wild], draws, generator)
        draws, remarks = len(law.weights), remarks + law.remarks()
    if refit:
        replicates = refitted(setup, root, groupings, draws, generator)
    else:
        errors = law.weights @ law.influences if law else _multiplied(units, draws, generator)
        replicates = in_float64(root.reported) + _in_theta(root, errors)

    good = replicates[np.isfinite(replicates).all(axis=1)]
    if len(good) < max(2, draws / 2):
        raise ValueError(
            f"{_failures(draws - len(good), draws)} Too few are left: use refit=False."
        )
    if failed := draws - len(good):
        warnings.warn(_failures(failed, draws), stacklevel=4)
    # The wild statistics are studentised by the variance that the replicates would settle on.
    cov = _in_theta(root, _in_theta(root, found[0].squares).T) if law else np.cov(good.T)
    kind = f"wild {wild.capitalize()} " if wild else "" if refit else "multiplier "
    return Bootstrap(
        theta=layout.unflatten(root.reported),
        cov=on_device(blind.hide(np.atleast_2d(cov)), layout.dtype),
        n=root.means.n,
        df=np.float64(counts[0] - 1) if counts else None,
        n_clusters=counts,
        residual=root.distance,
        names=setup.names,
        remarks=remarks,
        correction=f"{kind}bootstrap",
        _own_law=law,
        replicates=layout.unflatten(replicates.astype(layout.dtype)),
        failed=failed,
    )


def _failures(failed: int, draws: int) -> str:
    return (
        f"{failed:,} of {draws:,} refits found no root and are left out, so the spread of the rest "
        "may understate the uncertainty."
    )


def _in_theta(root: Root, rows: PyTree) -> PyTree:
    return rows if root.basis is None else rows @ root.basis.T


def _multiplied(units: Array, draws: int, generator: np.random.Generator) -> PyTree:
    total, size = 0, max(_HELD // draws, 1)
    for block in units:
        for part in np.split(block, range(size, len(block), size)):
            total = total + generator.standard_normal((len(part), draws)).T @ part
    return total
