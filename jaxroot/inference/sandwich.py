"""The public entry point for standard errors."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, Flag, PyTree, Scalar, epsilon, xp
from jaxroot.core.checks import check_choice, refuse_wide
from jaxroot.core.control import Driver, in_float64, insist, on_device
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.cpu import one_blas_thread
from jaxroot.equations.names import listed
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import Factored, least_eigenvalue, transformed
from jaxroot.inference.clusters import Clusters, Grouping
from jaxroot.inference.contrasts import checked_matrix, picking, positions
from jaxroot.inference.covariance import (
    CORRECTIONS,
    Covariance,
    checked_likelihood,
    covariance,
    model_based,
)
from jaxroot.inference.dependence import Dependence, check_lags, read_dependence, read_lags
from jaxroot.inference.instruments import Projected, can_factor, with_score_tests
from jaxroot.inference.remarks import Remarks, warning
from jaxroot.inference.result import Inference
from jaxroot.inference.root import Root, examine, is_near_in_contrasts, set_up_at_root
from jaxroot.solving.placing import on_callers_mesh

_FEW_DF = 5  # below which t's tails depend on those of the noise


@precisely
def sandwich(
    H: Callable[..., PyTree],
    data: PyTree,
    theta: PyTree,
    *,
    correction: str = "HC0",
    clusters: Clusters = None,
    lags: int | str | None = None,
    mesh: Mesh | None = None,
    cluster_adjust: bool | None = None,
    repair: bool = False,
    parameters: ArrayLike | None = None,
    contrasts: ArrayLike | None = None,
    time: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Inference:
    """Standard errors for a root of the mean of `H(row, θ)`, from A⁻¹ΣA⁻ᵀ/n.

    A θ that is not near an isolated root of this data is refused with a `ValueError`. Under `jit`
    or `vmap` its covariance is NaN instead. A `Solution` that lies on one of its `bounds`, or that
    an `l1` penalty chose, is refused too.

    Args:
        H: The equation or model that was solved.
        data: The data that it was solved on.
        theta: The `Solution`, or its θ.
        correction: "HC0" for none; "auto" for the one that suits the design, as `estimate` uses;
            "HC1" for degrees of freedom; "HC2" or "HC3" for each row's or cluster's leverage; "CR2"
            or "CR3" for the same with Satterthwaite's degrees of freedom, for few clusters; "model"
            to trust a built-in likelihood.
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
    check_options(correction, clusters, lags, cluster_adjust)
    check_lags(lags, clusters, time, groups, data)
    setup, solved = set_up_at_root(H, data, theta, mesh)
    chosen, names = _chosen(setup, parameters, contrasts, correction)
    dependence = read_dependence(clusters, setup, data, mesh)
    setup = setup.given(chosen, [way.codes for way in dependence.groupings])
    if correction == "model":
        checked_likelihood(setup)

    def errors(
        setup: Setup, solved: Flag, chosen: Array | None, groupings: list[Grouping]
    ) -> Inference:
        root = examine(setup, chosen)
        root = root._replace(ok=root.ok & solved)
        in_time = read_lags(lags, time, groups, setup, data, mesh, root.means.n)
        among = in_time or replace(dependence, groupings=groupings)
        if correction == "model":
            found = model_based(setup, root)
        else:
            found = covariance(setup, root, among, correction, chosen, cluster_adjust)
        result = _reported(setup, root, among, found, chosen, names, correction, repair)
        is_repaired = repair and len(found.counts) > 1
        return replace(result, correction=_described(found.correction, cluster_adjust, is_repaired))

    # Waking BLAS's threads for a small product takes longer than it does, and far longer if they
    # must wait for a core.
    with one_blas_thread() if setup.problem.is_cheap else contextlib.nullcontext():
        return on_callers_mesh(errors, setup, solved, chosen, dependence.groupings)


def _reported(
    setup: Setup,
    root: Root,
    dependence: Dependence,
    found: Covariance,
    chosen: Array | None,
    names: Sequence[str],
    correction: str,
    repair: bool,
) -> Inference:
    """In terms of θ or of the `chosen` combinations, with NaN for what the data cannot show."""
    dtype = setup.layout.dtype
    cov, lone, ok, factored = found.matrix, found.leverage_one, root.ok, None
    is_multiway = len(found.counts) > 1
    if correction == "auto":
        ok &= xp.logical_not(root.is_at_edge)
    if setup.problem.diagonal:
        ok &= is_near_in_contrasts(setup, root, cov)
    elif root.basis is not None or chosen is not None:
        cov = transformed(readout := root.readout(chosen), cov, epsilon(root.theta))
        if root.basis is not None and not is_multiway:
            factored = Factored(readout, found.matrix)
    if is_multiway:
        cov = _repaired(cov) if repair else _checked(lone.hide(cov), names)

    remarks, reference, triangle = dependence.remarks, found.reference, None
    if setup.problem.driver is Driver.HOST:  # where values can be looked at
        remarks = _warnings(root) + remarks + lone.remarks(names, dependence.units)
        if correction == "auto":
            remarks += _on_few_units(found.df, names)
        if correction == "auto" and can_factor(setup):
            rows = Projected.of(replace(setup, theta=root.reported), dependence)
            reference, strengths = with_score_tests(rows, root, found, chosen)
            remarks, triangle = remarks + strengths, rows.R
    estimate = root.reported
    return Inference(
        theta=setup.layout.unflatten(estimate)
        if chosen is None
        else on_device(chosen @ in_float64(estimate), dtype),
        cov=on_device(xp.where(ok, lone.hide((cov + cov.T) / 2), np.nan), dtype),
        n=root.means.n,
        df=found.df,
        n_clusters=found.counts,
        residual=root.distance,
        remarks=setup.nuisance.remarks + remarks,
        names=names,
        correction=found.correction,
        lags=dependence.lags.count if dependence.lags else None,
        _own_reference=reference,
        _factored=factored,
        _triangle=triangle,
    )


def check_options(
    correction: str, clusters: Clusters, lags: int | str | None, cluster_adjust: bool | None
) -> None:
    check_choice(correction, "correction", ("auto", *CORRECTIONS, "model"))
    if correction == "model" and (clusters is not None or lags is not None):
        raise ValueError(
            'correction="model" takes the rows to be independent, so has no `clusters` or `lags`.'
        )
    if correction in ("CR2", "CR3") and clusters is None:
        raise ValueError(
            f'correction="{correction}" needs `clusters`. For independent rows use '
            f'"auto" or "HC{correction[-1]}".'
        )
    if cluster_adjust is not None and correction == "auto":
        raise ValueError('correction="auto" chooses its own factor, so takes no `cluster_adjust`.')
    if cluster_adjust and clusters is None:
        raise ValueError("`cluster_adjust` needs `clusters`.")


def _chosen(
    setup: Setup, parameters: ArrayLike | None, contrasts: ArrayLike | None, correction: str
) -> tuple[Array | None, Sequence[str]]:
    """The matrix of the combinations that are wanted, or None for θ itself; and their names."""
    size, dtype = setup.layout.size, setup.layout.dtype
    if correction not in ("auto", "HC0", "HC1"):
        instead = 'Use "HC0" or "HC1", with `parameters=` or `contrasts=`.'
        refuse_wide(size, dtype, f"correction={correction!r}", instead)
    if parameters is not None and contrasts is not None:
        raise ValueError("Give `parameters` or `contrasts`, not both.")
    if parameters is not None:
        places = positions(parameters, setup.names)
        return picking(places, size), tuple(setup.names[i] for i in places)
    if contrasts is not None:
        matrix = checked_matrix(contrasts, size)
        return matrix, tuple(f"contrast[{i}]" for i in range(len(matrix)))
    instead = "Ask for a few standard errors with `parameters=[…]` or `contrasts=`."
    refuse_wide(size, dtype, "A full covariance", instead)
    return None, setup.names


def _checked(cov: Array, names: Sequence[str]) -> Array:
    negative = xp.diagonal(cov) < 0
    insist(
        ~negative.any(),
        lambda: ValueError(
            f"The multiway covariance gives a negative variance for {listed(names, 1.0 * negative)}"
            ", as it can with few clusters. `repair=True` sets its negative eigenvalues to zero; "
            "or cluster one way."
        ),
    )
    return xp.where(negative.any(), np.nan, cov)


def _repaired(cov: Array) -> Array:
    """Only the negative part is taken away, so that small variances keep their digits."""
    sizes, axes = xp.linalg.eigh(cov)
    repaired = cov - (axes * xp.minimum(sizes, 0)) @ axes.T
    return xp.where(least_eigenvalue(cov) < 0, repaired, cov)


def _warnings(root: Root) -> Remarks:
    if root.problem.diagonal:
        return Remarks()
    remarks = {
        "too few rows lie beyond a jump of H to show its variance.": root.is_at_edge,
        "there are no more observations than parameters, so none shows the noise.": (
            root.means.n <= root.theta.size and not root.problem.structure.unique
        ),
        "A is so badly conditioned that standard errors may be good to only two digits. "
        "Centre the columns, or use float64.": root.error > 1e-3,
    }
    return warning(*(remark for remark, applies in remarks.items() if applies))


def _on_few_units(df: Scalar | None, names: Sequence[str]) -> tuple[str, ...]:
    if not (few := np.broadcast_to(np.less(df, _FEW_DF), len(names))).any():
        return ()
    return (
        f"Only a few independent observations bear on {listed(names, 1.0 * few)}, so the "
        "degrees of freedom are low, and count on noise that is roughly normal.",
    )


def _described(correction: str, cluster_adjust: bool | None, repaired: bool) -> str:
    if cluster_adjust is not None and cluster_adjust != (correction == "HC1"):
        correction += f" {'with' if cluster_adjust else 'without'} G/(G−1)"
    return f"repaired {correction}" if repaired else correction
