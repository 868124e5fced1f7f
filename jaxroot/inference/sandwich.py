"""The covariance of a root: A⁻¹ΣA⁻ᵀ/n and its corrections."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import refuse_wide
from jaxroot.core.control import in_float64, known, on_device, surely
from jaxroot.core.floats import epsilon
from jaxroot.core.programs import precisely
from jaxroot.equations.parameters import listed
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import least_eigenvalue, transformed
from jaxroot.inference.hypotheses import contrasts as combinations
from jaxroot.inference.hypotheses.naming import positions
from jaxroot.inference.likelihood import checked_likelihood, model_based
from jaxroot.inference.result import Inference
from jaxroot.inference.root import Root, examine, set_up_at_root
from jaxroot.inference.rows import Influence, check_order, total_weight
from jaxroot.inference.variances import dependence
from jaxroot.inference.variances.blind import Blind, Probe, may_be_blind, scales
from jaxroot.inference.variances.clusters import Grouping, read_clusters
from jaxroot.inference.variances.lags import Lags, check_lags, read_lags
from jaxroot.inference.variances.leverage import POWERS, Leverage
from jaxroot.inference.wide import examine_wide, is_near_in_contrasts
from jaxroot.solving.roots import margin

CORRECTIONS = ("HC0", "HC1", "HC2", "HC3", "model")


@precisely
def sandwich(
    H: Any,
    data: PyTree,
    theta: PyTree,
    *,
    correction: str = "HC0",
    clusters: Any = None,
    lags: int | str | None = None,
    mesh: Mesh | None = None,
    cluster_adjust: bool | None = None,
    repair: bool = False,
    parameters: Array = None,
    contrasts: Array = None,
    time: Array = None,
    groups: Array = None,
) -> Inference:
    """Standard errors for a root of the mean of `H(row, θ)`, from A⁻¹ΣA⁻ᵀ/n.

    A θ that is not near an isolated root of this data is refused with a `ValueError`. Under `jit`
    or `vmap` its covariance is NaN instead.

    Args:
        H: The equation or model that was solved.
        data: The data that it was solved on.
        theta: The `Solution`, or its θ.
        correction: "HC0" for none; "HC1" for degrees of freedom; "HC2" or "HC3" for each row's or
            cluster's leverage; "model" to trust a built-in likelihood.
        clusters: An id for each row; a tuple of such arrays, for multiway clustering; or a
            function that gives one row's ids.
        lags: The Newey–West lags for rows in time order, or "auto".
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.
        cluster_adjust: Whether to multiply by G/(G − 1) for G clusters. By default, with "HC1".
        repair: Whether to set the negative eigenvalues of a multiway covariance to zero.
        parameters: Names or flat positions. The result is then for these alone, as a vector.
        contrasts: A matrix C. The result is then for C·θ.
        time: For `lags`, each row's number, date or period. Rows that share one are summed, which
            on a panel is Driscoll and Kraay's covariance.
        groups: For `lags`, each row's unit. Lags then stay within units, which are independent.

    >>> H, x = lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0, 7.0])
    >>> print(jaxroot.sandwich(H, x, 4.0, correction="HC1").stderr.round(4))
    1.472
    """
    _check_options(correction, clusters, lags, cluster_adjust)
    check_lags(lags, clusters, time, groups, data)
    setup, solved = set_up_at_root(H, data, theta, mesh)
    setup = setup.given(contrasts)
    dtype, eps = setup.layout.dtype, epsilon(setup.theta)
    chosen, names = _chosen(setup, parameters, contrasts, correction)
    groupings = read_clusters(clusters, setup, data, mesh)
    likelihood = checked_likelihood(setup) if correction == "model" else None

    wide = setup.problem.diagonal
    root, bread = examine_wide(setup, chosen) if wide else (examine(setup), None)
    n, spare = root.means.n, root.means.n - setup.layout.size
    timing = read_lags(lags, time, groups, setup, data, mesh, n)
    uses_spare = bool(likelihood.dispersion) if likelihood else correction != "HC0"
    if uses_spare and surely(spare <= 0):
        raise ValueError(
            f"correction={correction!r} needs more observations than parameters, but there are "
            f"{n:,.12g} and {setup.layout.size:,}."
        )

    counts: tuple[Array, ...] = ()
    if likelihood:
        cov, blind = model_based(setup, root, likelihood), Blind()
    elif wide or groupings or timing or correction in POWERS:
        adjust = correction == "HC1" if cluster_adjust is None else cluster_adjust
        cov, counts, blind = _by_rows(root, bread, chosen, correction, groupings, timing, adjust)
    else:
        cov = transformed(root.jacobian.inverse, root.means.scatter / n, eps)
        blind = blind_at(root, chosen=chosen)
    if correction == "HC1":
        cov = cov * (n - bool(groupings)) / spare

    ok = root.ok & solved & (spare > 0 if uses_spare else True)
    if wide:
        ok &= is_near_in_contrasts(setup, root, bread, cov)
    else:
        cov = cov if root.basis is None else transformed(root.basis, cov, eps)
        cov = cov if chosen is None else transformed(chosen, cov, eps)
    if len(counts) > 1:
        cov = _repaired(cov) if repair else _checked(blind.hide(cov), names)

    estimate = (
        root.reported if chosen is None else on_device(chosen @ in_float64(root.reported), dtype)
    )
    df = xp.min(xp.array(counts)) - 1 if counts else spare if uses_spare else None
    df = timing.df if timing and timing.df else df
    return Inference(
        theta=setup.layout.unflatten(estimate) if chosen is None else estimate,
        cov=on_device(xp.where(ok, blind.hide((cov + cov.T) / 2), np.nan), dtype),
        n=n,
        df=df if df is None else 1.0 * df,
        n_clusters=counts,
        residual=root.distance,
        remarks=_remarks(root) + (timing.remarks if timing else ()) + blind.remarks(names),
        names=names,
        correction=_described(correction, cluster_adjust, repair and len(counts) > 1),
        lags=timing.count if timing else None,
    )


def influence_at(root: Root, bread: Array = None) -> Influence:
    """Each row's influence on θ; on a wide problem, on the contrasts that `bread` is for."""
    problem = root.problem
    bread = on_device(-root.jacobian.inverse if bread is None else bread, root.theta.dtype)
    mass = total_weight(problem.source)
    return Influence(problem.equation, root.theta, bread, mass, wide=problem.diagonal)


def leverage_at(
    root: Root, influence: Influence, correction: str, excused: Array = np.False_
) -> Leverage | None:
    if correction not in POWERS:
        return None
    units, nearest = scales(root.jacobian, root.theta.dtype)
    return Leverage(influence, root.smooth.equation, units, nearest, excused, POWERS[correction])


def blind_at(
    root: Root,
    clustered: Iterable[tuple[Grouping, dependence.ClusterSums]] = (),
    chosen: Array = None,
) -> Blind:
    """Which entries of θ, or of chosen·θ, rest on a single row or cluster."""
    problem, means, eps = root.problem, root.means, epsilon(root.theta)
    # A wide problem has no A⁻¹ to find leverages by, and a penalty holds them all below 1.
    if problem.diagonal or problem.structure.unique:
        return Blind()
    inverse, rounding = root.jacobian.inverse, margin(root.check)
    suspects: list[tuple[Grouping | None, Array]] = [
        (way, may_be_blind(sums.squares, inverse @ means.value, xp.abs(inverse) @ rounding, eps))
        for way, sums in clustered
        if len(way.ids) == 1
    ]
    if not suspects:
        # With no rows to spare the fit is exact, which has a remark of its own.
        suspected = may_be_blind(means.scatter / means.n, means.value, rounding, eps)
        suspects = [(None, suspected & (means.n > root.theta.size))]
    if root.basis is not None:
        chosen = root.basis if chosen is None else chosen @ root.basis
    rows = replace(influence_at(root), equation=root.smooth.equation)
    probe = Probe(rows, *scales(root.jacobian, root.theta.dtype))
    return probe.search(problem.source, suspects, chosen)


def _by_rows(
    root: Root,
    bread: Array,
    chosen: Array,
    correction: str,
    groupings: list[Grouping],
    timing: Lags | None,
    adjust: bool,
) -> tuple[Array, tuple[Array, ...], Blind]:
    source, influence, found = root.problem.source, influence_at(root, bread), []
    # A period of a panel can have leverage 1 just as a cluster can.
    units = [timing.cells] if timing and timing.cells else groupings
    if groupings:
        check_order(source, influence, "`clusters`")
    if units:
        found = dependence.cluster_sums(source, influence, units, apart=correction in POWERS)
    blind = blind_at(root, zip(units, found, strict=True), chosen)
    leverage = leverage_at(root, influence, correction, blind.found)
    if groupings:
        return *dependence.of_clusters(source, groupings, found, leverage, adjust), blind
    variance = timing.variance if timing else dependence.of_rows
    return variance(source, leverage or influence), (), blind


def _check_options(correction: Any, clusters: Any, lags: Any, cluster_adjust: Any) -> None:
    if not isinstance(correction, str) or correction not in CORRECTIONS:
        raise ValueError(f"`correction` must be one of {CORRECTIONS}, not {correction!r}.")
    if correction == "model" and (clusters is not None or lags is not None):
        raise ValueError(
            'correction="model" takes the rows to be independent, so has no `clusters` or `lags`.'
        )
    if cluster_adjust and clusters is None:
        raise ValueError("`cluster_adjust` needs `clusters`.")


def _chosen(
    setup: Setup, parameters: Array, contrasts: Array, correction: str
) -> tuple[Array, Sequence[str]]:
    """The matrix of the combinations that are wanted, or None for θ itself; and their names."""
    size, dtype = setup.layout.size, setup.layout.dtype
    if correction not in ("HC0", "HC1"):
        instead = 'Use "HC0" or "HC1", with `parameters=` or `contrasts=`.'
        refuse_wide(size, dtype, f"correction={correction!r}", instead)
    if parameters is not None and contrasts is not None:
        raise ValueError("Give `parameters` or `contrasts`, not both.")
    if parameters is not None:
        places = positions(parameters, setup.names)
        return combinations.picking(places, size), tuple(setup.names[i] for i in places)
    if contrasts is not None:
        matrix = combinations.checked_matrix(contrasts, size)
        return matrix, tuple(f"contrast[{i}]" for i in range(len(matrix)))
    instead = "Ask for a few standard errors with `parameters=[…]` or `contrasts=`."
    refuse_wide(size, dtype, "A full covariance", instead)
    return None, setup.names


def _checked(cov: Array, names: Sequence[str]) -> PyTree:
    negative = xp.diagonal(cov) < 0
    if surely(negative.any()):
        raise ValueError(
            f"The multiway covariance gives a negative variance for {listed(names, 1.0 * negative)}"
            ", as it can with few clusters. `repair=True` sets its negative eigenvalues to zero; "
            "or cluster one way."
        )
    return xp.where(negative.any(), np.nan, cov)


def _repaired(cov: Array) -> PyTree:
    """Only the negative part is taken away, so that small variances keep their digits."""
    sizes, axes = xp.linalg.eigh(cov)
    repaired = cov - (axes * xp.minimum(sizes, 0)) @ axes.T
    return xp.where(least_eigenvalue(cov) < 0, repaired, cov)


def _remarks(root: Root) -> tuple[str, ...]:
    if known(root.means) is None or root.problem.diagonal:
        return ()
    remarks = {
        "Warning: there are no more observations than parameters, so none shows the noise.": (
            root.means.n <= root.theta.size and not root.problem.structure.unique
        ),
        "Warning: A is so badly conditioned that standard errors may be good to only two digits. "
        "Centre the columns, or use float64.": root.error > 1e-3,
    }
    return tuple(remark for remark, applies in remarks.items() if applies)


def _described(correction: str, cluster_adjust: bool | None, repaired: bool) -> str:
    if cluster_adjust is not None and cluster_adjust != (correction == "HC1"):
        correction += f" {'with' if cluster_adjust else 'without'} G/(G−1)"
    return f"repaired {correction}" if repaired else correction
