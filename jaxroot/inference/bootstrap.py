"""Influence values, and the bootstraps: by random multiples of those, or by solving again."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_choice, check_count, check_level, refuse_wide
from jaxroot.core.control import Driver, in_float64, insist, on_device
from jaxroot.core.shuffle import key_words
from jaxroot.core.tracing.programs import precisely
from jaxroot.inference.clusters import read_clusters
from jaxroot.inference.covariance import corrected_rows, covariance, leverage_at, spent
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.influence import Influence, Influences, influence_blocks
from jaxroot.inference.leverage import POWERS, Leverage
from jaxroot.inference.refits import refitted
from jaxroot.inference.result import Inference
from jaxroot.inference.root import Root, examine, set_up_at_root
from jaxroot.inference.wild import WEIGHTS, wild_reference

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
    root = examine(setup)
    if power := POWERS.get(correction):
        blocks = _jackknifed(leverage_at(setup, root, None, 1), power)
    else:
        blocks = _plain_rows(root)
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
        setup.nuisance.check_nested("`wild`", [way.codes for way in groupings])
    root = examine(setup)
    if Driver.for_inputs(root, solved, key, [g.codes for g in groupings]) is Driver.TRACED:
        raise TypeError("`bootstrap` batches its own draws, and cannot run under jit or vmap.")

    generator = np.random.default_rng(key.ravel())
    dependence, reference = Dependence(groupings), None
    found = covariance(setup, root, dependence, "HC0", apart=True)
    counts, lone = dependence.counts(found.sums), found.leverage_one
    remarks = setup.nuisance.remarks + lone.remarks(setup.names)
    if wild:
        given = leverage_at(setup, root, groupings[0]), groupings[0], found.sums[0].sums
        reference = wild_reference(root, *given, WEIGHTS[wild], draws, generator)
        draws, remarks = len(reference.weights), remarks + reference.remarks()
    if refit:
        errors = refitted(setup, root, groupings, draws, generator) - in_float64(root.reported)
    elif reference:
        errors = _in_theta(root, reference.weights @ reference.influences)
    else:
        rows = (block.values * np.sqrt(block.count)[:, None] for block in _plain_rows(root))
        units = [found.sums[0].sums] if groupings else rows
        errors = _in_theta(root, _multiplied(units, draws, generator))
    # No draw fits the absorbed effects again, so their part of the noise is put back.
    factor = 1 if reference else spent(setup, root, dependence, 0)
    replicates = in_float64(root.reported) + errors * factor**0.5

    good = replicates[np.isfinite(replicates).all(axis=1)]
    if len(good) < max(2, draws / 2):
        raise ValueError(
            f"{_failures(draws - len(good), draws)} Too few are left: use refit=False."
        )
    if failed := draws - len(good):
        warnings.warn(_failures(failed, draws), stacklevel=4)
    # The wild statistics are studentised by the variance that the replicates would settle on.
    cov = _in_theta(root, _in_theta(root, found.sums[0].squares).T) if wild else np.cov(good.T)
    kind = f"wild {wild.capitalize()} " if wild else "" if refit else "multiplier "
    return Bootstrap(
        theta=layout.unflatten(root.reported),
        cov=on_device(lone.hide(np.atleast_2d(cov)), layout.dtype),
        n=root.means.n,
        df=np.float64(counts[0] - 1) if counts else None,
        n_clusters=counts,
        residual=root.distance,
        names=setup.names,
        remarks=remarks,
        correction=f"{kind}bootstrap",
        _own_reference=reference,
        replicates=layout.unflatten(replicates.astype(layout.dtype)),
        failed=failed,
    )


def _plain_rows(root: Root) -> Iterator[Influences]:
    return (block for _, block in influence_blocks(root.problem.source, Influence.at(root)))


def _jackknifed(leverage: Leverage, power: float) -> Iterator[Influences]:
    for block, lone in corrected_rows(leverage, power):
        exists = insist(~xp.any(lone.touched), lambda lone=lone: _no_jackknife(lone.culprit))  # type: ignore[misc]
        yield block._replace(values=xp.where(exists, block.values, np.nan))


def _no_jackknife(row: str) -> ValueError:
    return ValueError(
        f"{row} has leverage 1: it alone determines some combination of the parameters, so there "
        'is no fit without it. Drop it with the parameter that fits it, or use correction="HC0".'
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
