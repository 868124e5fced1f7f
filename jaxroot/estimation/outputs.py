"""What a result gives for each row: predictions, residuals and survival curves."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.groups import factorize
from jaxroot.estimation.fitted import Fitted, Segment
from jaxroot.estimation.prediction import Predictor, intervals, means
from jaxroot.estimation.sample import Encoded
from jaxroot.inference.algebra import Factored
from jaxroot.models.forms import Function, Mean

_OUT_OF_RANGE = (
    "Some predictions are 0 or infinite, since they are relative to a row of zeros, which is far "
    'from these rows. Centre columns such as a year, or ask for their logs with kind="linear".'
)
_WITH_LIMITS = "estimate", "stderr", "lower", "upper"


class Bands(NamedTuple):
    """What a fit's intervals are made from."""

    cov: np.ndarray
    factored: Factored | None
    critical: float  # which is safe for any prediction
    critical_for: Callable[[Array], Array]  # for each row of a matrix of contrasts
    is_robust: bool
    has_lags: bool


def predictions(
    fitted: Fitted, theta: PyTree, new: PyTree, kind: str | Function, offset: Array
) -> np.ndarray:
    predictor, mean = fitted.predictor, fitted.predictor.mean(kind)
    segments = fitted.segments("predict", new, offset)
    compute = functools.partial(_means, predictor, theta, mean)
    values, _ = _gather(predictor, segments, compute, mean)
    if predictor.is_relative and kind == "mean" and np.isin(values, (0, np.inf)).any():
        warnings.warn(_OUT_OF_RANGE, stacklevel=3)
    return values if predictor.outputs(values.shape[1]) else values[:, 0]


def with_intervals(
    fitted: Fitted, theta: PyTree, new: PyTree, kind: str | Function, offset: Array, bands: Bands
) -> PyTree:
    import pandas

    if fitted.is_absorbed:
        raise ValueError(
            "Absorbed effects have no standard errors, so a prediction has no interval. For one, "
            "give each level a coefficient with + C(name)."
        )
    predictor, mean = fitted.predictor, fitted.predictor.mean(kind)

    def compute(rows: Encoded) -> np.ndarray:
        eta, design = predictor.linear(theta, rows)
        spread = predictor.covariances(design, bands.cov, bands.factored)
        each = map(bands.critical_for, predictor.contrasts(design, len(bands.cov)))
        critical = np.concatenate(list(each)).reshape(len(eta), -1).max(axis=1, keepdims=True)
        return intervals(mean, eta, spread, critical)

    values, labels = _gather(predictor, fitted.segments("predict", new, offset), compute, mean, 4)
    index = labels[0].append(labels[1:]) if labels else None
    columns = list(_WITH_LIMITS)
    if classes := predictor.outputs(values.shape[1]):
        columns = pandas.MultiIndex.from_product([columns, classes])
    return pandas.DataFrame(
        values.mT.reshape(len(values), len(columns)), index, columns, copy=False
    )


def residuals(
    fitted: Fitted, theta: PyTree, new: PyTree, kind: str | Function, offset: Array
) -> np.ndarray:
    predictor = fitted.predictor
    if predictor.errors:
        sample = fitted.sample if new is None and offset is None and kind == "mean" else None
        if not (sample and hasattr(sample.H, "residuals")):
            raise ValueError(
                "This outcome has no mean to take from it. Only the fitted rows of a Cox model "
                "have residuals of another kind."
            )
        return sample.H.residuals(theta, sample.prepared())
    mean = predictor.mean(kind)

    def compute(rows: Encoded) -> np.ndarray:
        y, expected = np.reshape(rows.y, (len(rows.y), -1)), _means(predictor, theta, mean, rows)
        if predictor.classes and y.shape[1] == 1:
            y = y == np.arange(len(predictor.classes))
        if y.shape != expected.shape:
            raise ValueError("The outcome and its mean differ in shape, so have no residuals.")
        return y - expected

    segments = fitted.segments("residuals", new, offset, "outcome")
    values, _ = _gather(predictor, segments, compute, mean)
    return values if predictor.outputs(values.shape[1]) else values[:, 0]


def survival(
    fitted: Fitted,
    theta: PyTree,
    new: PyTree,
    times: Array,
    offset: Array,
    bands: Bands | None = None,
) -> PyTree:
    import pandas

    predictor, baseline, errors = fitted.predictor, fitted.baseline(), fitted.predictor.errors
    if not errors or (predictor.is_relative and not baseline):
        raise ValueError("`survival` needs a fit of models.cox or models.aft.")
    if times is None and not baseline:
        raise ValueError("Give the `times` at which to read each row's curve.")
    if baseline and baseline.strata is not None:
        fitted.needs_formula("With strata, `survival`")
    times = (
        np.unique(baseline.time) if baseline and times is None else np.ravel(times).astype(float)
    )
    if not baseline and (times < 0).any():
        raise ValueError(f"A time cannot be negative, but `times` holds {times.min():g}.")

    columns = pandas.Index(times, name="time")
    if bands:
        columns = pandas.MultiIndex.from_product([_WITH_LIMITS, columns])
        cox_errors = baseline and _cox_errors(fitted, theta, bands)

    def of_rows(rows: Encoded) -> np.ndarray:
        """Each curve is the chance that an error exceeds some z. A Cox model's z is log Λ."""
        eta = predictor.eta(theta, rows)
        if baseline:
            z = baseline.logs(eta, times, rows.strata)
        else:
            z = (np.log(times) - eta[:, :1]) / eta[:, 1:]
        if not bands:
            return errors.survival(z)
        if cox_errors:
            stderr = cox_errors(rows.X, times, rows.strata)
        else:
            design = predictor.linear(theta, rows).design
            C = predictor.covariances(design, bands.cov, bands.factored)[..., None]
            stderr = np.sqrt(C[:, 0, 0] + 2 * z * C[:, 0, 1] + z**2 * C[:, 1, 1]) / eta[:, 1:]
        stderr = np.where((times <= 0) & (z == -np.inf), 0, stderr)  # all are alive at the start
        ends = (errors.survival(z + side * bands.critical * stderr) for side in (1, -1))
        return np.hstack([errors.survival(z), errors.density(z) * stderr, *ends])

    def curves(segment: Segment) -> PyTree:
        values = np.full((segment.size, len(columns)), np.nan)
        for places, rows in segment.blocks:
            values[places] = of_rows(rows)
        return pandas.DataFrame(values, segment.labels, columns)

    parts = [curves(segment) for segment in fitted.segments("survival", new, offset, "strata")]
    return pandas.concat(parts, ignore_index=len(parts) > 1 and not fitted.formula)


def _cox_errors(fitted: Fitted, theta: PyTree, bands: Bands) -> Callable[..., np.ndarray]:
    sample = fitted.training("level", "Find the bands before the fit is saved.")
    ways = sample.ids.get("clusters")
    ways = ways if isinstance(ways, tuple) else (ways,)
    if bands.has_lags or ways[1:] or callable(ways[0]):
        raise ValueError(
            "The bands of a Cox model's curves need independent rows, or one column of `clusters`."
        )
    codes = None if ways[0] is None else factorize(np.asarray(ways[0]), "The cluster")[1]
    return sample.H.curve_errors(theta, sample.prepared(), bands.cov, codes, bands.is_robust)


def baseline_hazard(fitted: Fitted) -> PyTree:
    import pandas

    if not (baseline := fitted.baseline()):
        raise ValueError("`baseline_hazard` needs a fit of models.cox.")
    strata = {} if baseline.strata is None else {"stratum": baseline.strata}
    return pandas.DataFrame({**strata, "time": baseline.time, "cumulative": baseline.cumulative})


def effects(fitted: Fitted) -> dict[str, PyTree]:
    import pandas

    if not (found := fitted.effects()):
        return {}
    pairs = found.levels.items()
    return {k: pandas.Series(found.values[k], ids, name=k, copy=True) for k, ids in pairs}


def _means(predictor: Predictor, theta: PyTree, mean: Mean, rows: Encoded) -> np.ndarray:
    return means(mean, predictor.eta(theta, rows))[0]


def _gather(
    predictor: Predictor,
    segments: Iterable[Segment],
    compute: Callable[[Encoded], Array],
    mean: Mean,
    *last: int,
) -> tuple[np.ndarray, list[PyTree]]:
    """The values of all the rows, with NaN for incomplete ones; and the segments' labels."""
    assert predictor.places is not None
    width = means(mean, np.ones_like(predictor.places[:1], float))[0].shape[1]
    parts, labels = [np.empty((0, width, *last))], []
    for segment in segments:
        parts.append(np.full((segment.size, width, *last), np.nan))
        labels += [] if segment.labels is None else [segment.labels]
        for places, rows in segment.blocks:
            parts[-1][places] = compute(rows)
    return parts[1] if len(parts) == 2 else np.concatenate(parts), labels
