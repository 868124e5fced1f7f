"""What a paper reports beside the estimates. Each is plain data, which a saved fit keeps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxroot.absorbed.data import Absorbed
from jaxroot.absorbed.rows import is_linear
from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.control import on_host
from jaxroot.core.pytrees import theta_of
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import read_table
from jaxroot.data.weighted import Weighted
from jaxroot.equations.estimable import Encoded
from jaxroot.equations.setup import set_up
from jaxroot.estimation.fitted import Deferred, Fitted
from jaxroot.estimation.prediction import Predictor, flat
from jaxroot.estimation.sample import Sample
from jaxroot.estimation.solved import Solved
from jaxroot.inference.algebra import runs
from jaxroot.inference.instruments import Projected, can_factor, first_stages
from jaxroot.inference.result import Inference
from jaxroot.solving.solution import SolveError
from jaxroot.solving.solve import solve

_HELD = 2**20  # numbers in a block of rows


def with_reports(
    fitted: Fitted,
    solved: Solved,
    result: Inference,
    names: Sequence[str],
    covariates: Sample | None,
) -> Fitted:
    """`covariates` has a treatment's confounders, if the fit's own rows do not."""
    sample, found = solved.sample, dict[str, Deferred]()
    H, theta = sample.H, on_host(theta_of(solved.root))
    if fitted.formula:
        found["clusters"] = Deferred([x for x in sample.roles.get("clusters", ()) if x[0] != "`"])
    if sample.in_memory and H.is_built_in:
        found["fit"] = Deferred.of(_goodness, fitted, sample, theta)
        if hasattr(H, "instruments"):
            given = Solved(sample, theta, solved.options), names, result.n, result._triangle
            found["instruments"] = Deferred.of(_instruments, *given)
        if H.has_baseline and not (H.is_penalised or H.has_curves):
            found["hazards"] = Deferred.of(_hazards, fitted, sample, theta, names)
        if H.has_weights:
            found["balance"] = Deferred.of(_balance, sample, theta, covariates or sample)
    return replace(fitted, solved=solved, reports=found)


@precisely
def _goodness(fitted: Fitted, sample: Sample, theta: PyTree) -> dict[str, float]:
    if sample.assembly.taken or sample.H.is_keyed or (batches := sample.batches()) is None:
        return {}
    if is_linear(sample.H):
        return _r2(fitted, sample, next(iter(batches)), theta)
    return _pseudo_r2(fitted, sample, next(iter(batches))) if sample.H.is_discrete else {}


def _r2(fitted: Fitted, sample: Sample, rows: Encoded, theta: PyTree) -> dict[str, float]:
    """As in R, the outcome is centred only if the fit has a constant."""
    weight, found = np.ones(rows.X.shape[0]), {}
    for given in (x for x in (rows.weights, rows.frequency) if x is not None):
        weight = weight * np.ravel(given)
    y = np.nan_to_num(np.ravel(rows.y).astype(float))
    y = y if rows.offset is None else y - np.nan_to_num(np.ravel(rows.offset))
    if is_absorbed := bool(fitted.formula and fitted.formula.effects):
        X, within = on_host(sample.prepared(lazily=True)._absorbed(sample.H).table.leaves[:2])
        errors = within - X @ flat(theta)
        found["within_r2"] = 1 - weight @ errors**2 / (weight @ within**2)
    else:
        blocks = rows._replace(offset=None).blocks()
        errors = y - np.concatenate([fitted.predictor.eta(theta, x)[:, 0] for x in blocks])
    X = np.asarray(dense(rows.X[:1000])).reshape(min(len(y), 1000), -1)
    has_ones = not fitted.formula and np.any((X[0] == X).all(axis=0) & (X[0] != 0))
    y = y - np.average(y, weights=weight) * (is_absorbed or fitted.predictor.intercept or has_ones)
    return {"r2": 1 - weight @ np.where(weight > 0, errors, 0) ** 2 / (weight @ y**2), **found}


def _pseudo_r2(fitted: Fitted, sample: Sample, rows: Encoded) -> dict[str, float]:
    """McFadden's, for classes and counts. The null model has an intercept, and any offset."""
    H = sample.H.with_intercept(True) if sample.H.constant == "own" else sample.H
    if not (own := fitted.likelihood()):
        return {}
    rows = rows._replace(X=np.zeros((rows.X.shape[0], 1)))
    data = _with_design(sample.prepared(lazily=True), rows.X)
    try:
        null = solve(replace(H, l2=1.0), data)  # which fixes the slope on a column of zeros
    except SolveError:  # as when a dispersion is zero without the covariates
        return {}
    predictor = Predictor(**vars(H.mean_form(null.theta, null.names, ())))
    blocks = ((predictor.eta(null.theta, block), block) for block in rows.blocks())
    base = H.log_likelihood(null.theta, lambda: data, blocks)
    return {"pseudo_r2": 1 - own.loglik / base.loglik}


def _with_design(data: PyTree, X: np.ndarray) -> PyTree:
    """With another X, and no effects."""
    if isinstance(data, Absorbed):
        return _with_design(data.data, X)
    if isinstance(data, Weighted):
        return replace(data, data=_with_design(data.data, X))
    return X, *data[1:]


@precisely
def _instruments(solved: Solved, names: Sequence[str], n: Scalar, R: Array | None) -> dict | None:
    setup = set_up(solved.sample.H, data := solved.sample.prepared(), solved.root)
    if not can_factor(setup):
        return None
    rows = Projected.of(setup, solved.dependence(setup, data, n), R)
    return first_stages(rows, solved.options, names)


@precisely
def _hazards(
    fitted: Fitted, sample: Sample, theta: PyTree, names: Sequence[str]
) -> dict[str, list]:
    found = sample.H.schoenfeld(theta, sample.prepared(), sample.cluster_codes)
    terms = [(name, [place]) for place, name in enumerate(names)]
    if fitted.formula:
        terms = [(":".join(term), own) for term, own in fitted.formula.terms.items() if own]
    terms.append(("overall", list(range(len(names)))))
    return {
        "term": [name for name, _ in terms],
        "statistic": [found.statistic(places) for _, places in terms],
        "df": [len(places) for _, places in terms],
    }


@precisely
def _balance(sample: Sample, theta: PyTree, covariates: Sample) -> dict[str, PyTree]:
    """The arms are the treated and then the untreated, first as sampled and then as weighted."""
    weights = sample.H.weights(theta, sample.prepared())
    prepare: Callable = functools.partial(sample.H.prepare, whole=True)
    table = read_table(covariates.prepared(), prepare, warn=False).on_host()
    ones = np.ones(len(table))
    count, sampling = (ones if x is None else x for x in (table.count, table.sampling))
    W, is_treated = table.leaves[0], np.ravel(table.leaves[1]) == 1
    W, arms = W.reshape(len(table), -1), np.array([is_treated, ~is_treated])
    each = np.vstack([arms, arms * weights]) * sampling
    totals, origin = each @ count, np.asarray(dense(W[:1]), float)
    shares, sums = each * count / totals[:, None], np.zeros((2, 4, W.shape[1]))
    for rows in runs(len(table), _HELD // max(W.shape[1], 1) + 1):
        X = dense(W[rows]) - origin
        sums += shares[:, rows] @ np.array([X, X**2])
    means, effective = sums[0], totals**2 / (each**2 @ count)
    variances = (sums[1] - means**2)[:2] / (1 - 1 / effective[:2, None])
    used = weights[(weights > 0) & (count * sampling > 0)]
    return {
        "names": tuple(table.schema.columns[0] or (f"x[{i}]" for i in range(W.shape[1]))),
        "means": means[2:] + origin,
        "differences": (means[::2] - means[1::2]) / np.sqrt(variances.mean(axis=0)),
        "sizes": (arms & (sampling > 0)) @ count,
        "effective": effective[2:],
        "range": np.array([used.min(), used.max()]),
    }
