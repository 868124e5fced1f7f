"""What counts as an observation, where the outcome is a share of trials: a trial, or a row.

A few rows may hold very many trials, and then say little about a variance by themselves. But trials
are observations only if they are independent, which the spread of the rows can disprove.
"""

from collections.abc import Callable, Iterable

import numpy as np
import scipy

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.sparse import is_sparse
from jaxroot.data.stream import Stream
from jaxroot.data.weighted import Weighted
from jaxroot.equations.estimable import Encoded
from jaxroot.estimation.prediction import Predictor, flat, means
from jaxroot.estimation.sample import Sample

# Rows are the observations if Pearson's χ² exceeds its degrees of freedom by this much. With one
# of those that is a 5% test. It gets less strict with more, since rows then cost little precision.
_EXCESS = 3


@precisely
def by_trial(
    sample: Sample, data: PyTree, predictor: Predictor, theta: PyTree
) -> tuple[PyTree, Scalar, str] | None:
    """Data for `sandwich`, the number of the user's rows, and a remark; if there are trials."""
    if sample.H.outcome != "shares" or (found := sample.batches()) is None:
        return None
    if not (role := _role_of_trials(first := next(iter(found)))):
        return None

    def batches() -> Iterable[Encoded]:
        return (sample.batches() or ()) if isinstance(data, Stream) else [first]

    def fitted(rows: Encoded) -> np.ndarray:
        if isinstance(data, Absorbed):
            return means(predictor.mean("mean"), data.linear_predictor(sample.H, theta)[:, None])[0]
        parts = [predictor.eta(theta, block) for block in rows.blocks()]
        return means(predictor.mean("mean"), np.concatenate(parts))[0]

    n, df, pearson = sum(_pearson(rows, role, fitted(rows)[:, 0]) for rows in batches())  # type: ignore[misc]
    df -= flat(theta).size
    if isinstance(data, Absorbed):
        kept = [np.delete(ids, data.dropped(sample.H)).tolist() for ids in data.ids.values()]
        df -= 1 + sum(len(set(ids)) - 1 for ids in kept)
    is_overdispersed = df > 0 and pearson > df + _EXCESS
    split: Callable[..., Weighted] = _each_row if is_overdispersed else _each_trial
    remark = "Each row is one observation" if is_overdispersed else "Each trial is one observation"
    remark += f": Pearson's χ² for the rows is {pearson:,.1f} on {max(df, 0):,.0f} df."
    if isinstance(data, Stream):
        return Stream(lambda: (split(rows, role) for rows in batches())), n, remark
    units: PyTree = split(first, role)
    if isinstance(data, Absorbed):
        copies = 1 if is_overdispersed else 2
        units = Absorbed(units, {name: np.tile(ids, copies) for name, ids in data.ids.items()})
    return units, n, remark


def _role_of_trials(rows: Encoded) -> str | None:
    """As in R, a share's weights are its trials, if that makes all the counts whole."""
    if rows.trials is not None:
        return "trials"
    y = np.nan_to_num(np.ravel(rows.y))
    for role in ("weights", "frequency") if np.any(y % 1) else ():
        if (sizes := getattr(rows, role)) is not None:
            counts = np.array([sizes, sizes * y], float)
            if np.allclose(counts, counts.round(), 1e-6, 1e-6):
                return role
    return None


def _pearson(rows: Encoded, role: str, mean: np.ndarray) -> np.ndarray:
    """The user's observations, the rows that have a fitted mean, and Pearson's χ² for those."""
    weights = (x for x in (rows.trials, rows.weights, rows.frequency) if x is not None)
    present = np.all([weight > 0 for weight in weights], axis=0)
    count = present * (1.0 if rows.frequency is None else rows.frequency)
    copies, variance = present if role == "frequency" else count, mean * (1 - mean)
    squares = copies * getattr(rows, role) * (np.ravel(rows.y) - mean) ** 2 / variance
    used = present & (variance > 0)
    return np.array([count.sum(dtype=float), copies.sum(where=used), squares.sum(where=used)])


def _by_kind(rows: Encoded, role: str) -> tuple[Array, Array | None, Array | None]:
    """The trials, and any other sampling and frequency weights."""
    weights = None if role == "weights" else rows.weights
    return getattr(rows, role), weights, None if role == "frequency" else rows.frequency


def _each_row(rows: Encoded, role: str) -> Weighted:
    trials, weights, frequency = _by_kind(rows, role)
    parts = (rows.X, rows.y, rows.offset)[: 2 + (rows.offset is not None)]
    sampling = trials if weights is None else trials * weights
    return Weighted(parts, sampling=sampling, frequency=frequency)


def _each_trial(rows: Encoded, role: str) -> Weighted:
    """A row of successes and one of failures. A single trial keeps its place, for messages."""
    (trials, weights, frequency), y = _by_kind(rows, role), np.ravel(rows.y)
    trials = trials if frequency is None else trials * frequency
    first = (y > 0).astype(y.dtype)
    shares = np.concatenate([np.where(y > 0, y, 1), np.where(y > 0, 1 - y, 0)])

    def twice(part: Array | None) -> Array | None:
        if is_sparse(part):
            return scipy.sparse.vstack([part, part], format="csr")
        return None if part is None else np.concatenate([np.asarray(part)] * 2)

    outcome = np.concatenate([first, 1 - first])
    parts = (twice(rows.X), outcome, twice(rows.offset))[: 2 + (rows.offset is not None)]
    frequency = (np.tile(trials, 2) * shares).astype(y.dtype)
    return Weighted(parts, sampling=twice(weights), frequency=frequency)
