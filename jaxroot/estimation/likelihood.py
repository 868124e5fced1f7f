"""The log-likelihood of a built-in model with all its constants, as R's `logLik` gives it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from jaxroot.absorbed.effects import Effects
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import Grouped
from jaxroot.data.stream import Stream
from jaxroot.data.tables.table import as_array
from jaxroot.data.weighted import Weighted
from jaxroot.data.windows import by_rows
from jaxroot.estimation.forms import as_glm, form_of
from jaxroot.estimation.prediction import Predictor, flat
from jaxroot.estimation.sample import Encoded, Sample
from jaxroot.models import families
from jaxroot.models.classifiers import Softmax
from jaxroot.models.generalised import GLM
from jaxroot.models.nonlinear import NonlinearLeastSquares
from jaxroot.models.regression import LeastSquares


class _Sums(NamedTuple):
    """Over the observations. All but `n` and `log_weight` are weighted."""

    n: float
    log_weight: float
    weight: float
    loss: float
    constant: float
    log_y: float
    sampled: float  # the blocks of rows that have sampling weights


class Likelihood(NamedTuple):
    loglik: float
    free: int | None  # the parameters that AIC counts; None under sampling weights
    events: float | None = None  # which BIC takes for n, after a partial likelihood


@precisely
def likelihood_of(
    sample: Sample, theta: PyTree, predictor: Predictor, effects: Callable[[], Effects | None]
) -> Likelihood | None:
    H, free = sample.H, flat(theta).size
    if any(np.any(getattr(H, penalty, np.zeros(()))) for penalty in ("l1", "l2")):
        return None
    if hasattr(H, "loglik"):
        data = sample.prepared()
        events = _events(H, data) if predictor.link == "relative" else None
        return Likelihood(float(H.loglik(theta, data)), None if _is_sampled(data) else free, events)
    model = GLM() if isinstance(H, LeastSquares | NonlinearLeastSquares) else as_glm(H)
    if not isinstance(model, GLM | Softmax):
        return None
    family = getattr(model, "family", Softmax)
    if (family is families.Steep and model.shape != 3) or family not in _CONSTANTS:  # type: ignore[union-attr]
        return None
    if (batches := sample.batches()) is None:
        return None
    if absorbed := effects():
        (rows,), (frame,) = batches, sample.frames  # type: ignore[attr-defined]
        batches = [rows.shifted(absorbed.at(sample.formula.effect_ids(frame)))]  # type: ignore[attr-defined]
        free += 1 + sum(int(np.isfinite(values).sum()) - 1 for values in absorbed.values.values())
    blocks = (block for rows in batches for block in rows.blocks())
    sums = _Sums(*np.sum([_sums(model, predictor.eta(theta, rows), rows) for rows in blocks], 0))
    value = _PROFILED[family](sums) if family in _PROFILED else sums.constant - sums.loss
    counted = None if sums.sampled else free + (family in _PROFILED)
    return None if np.isnan(value) else Likelihood(float(value), counted)


def _is_sampled(data: PyTree) -> bool:
    batch = next(iter(data)) if isinstance(data, Stream) else data
    return isinstance(batch, Weighted) and batch.sampling is not None


def _events(H: PyTree, data: PyTree) -> float | None:
    given = data if isinstance(data, Weighted) else Weighted(data)
    rows = given.data.data if isinstance(given.data, Grouped) else given.data
    parts = form_of(H).keyed(rows)  # type: ignore[misc]
    events = np.ravel(as_array(parts.get("event", parts.get("y")), "events")).astype(float)
    count = 1 if given.frequency is None else np.asarray(given.frequency)
    count = count if given.sampling is None else count * (np.asarray(given.sampling) > 0)
    return float(np.nansum(events * count)) if np.size(count) in (1, len(events)) else None


def _sums(model: PyTree, eta: np.ndarray, rows: Encoded) -> np.ndarray:
    ones, y = np.ones(len(eta)), np.asarray(rows.y, float).reshape(-1)
    given = rows.weights, rows.frequency, rows.trials
    weight, count, trials = (ones if x is None else np.asarray(x, float) for x in given)
    losses = by_rows(_loss, model, (eta if model.outputs else eta[:, 0], y))
    # R reads a binomial's weights as its trials, unless those are given.
    sizes = weight if rows.trials is None else trials
    constant = _CONSTANTS[getattr(model, "family", Softmax)](y, sizes, getattr(model, "shape", 0))
    weight = weight * trials
    terms = ones, np.log(weight), weight, weight * losses, weight * constant, weight * np.log(y)
    used = (weight > 0) & (count > 0)
    sums = (np.sum(count * term, where=used) for term in terms)
    return np.array([*sums, rows.weights is not None])


def _loss(model: PyTree, row: tuple[Array, Array]) -> Array:
    return model.loss(*row)


def _log_factorial(count: np.ndarray) -> np.ndarray:
    """NaN for a count that is not whole, which has no probability."""
    is_whole = np.isclose(count, np.round(count), rtol=1e-6, atol=1e-3)
    return np.where(is_whole, scipy.special.gammaln(np.round(count) + 1), np.nan)


def _binomial(y: np.ndarray, trials: np.ndarray, shape: Array) -> np.ndarray:
    mixed, ways = (y > 0) & (y < 1), np.zeros_like(y)
    y, trials = y[mixed], trials[mixed]
    failures = _log_factorial(trials - trials * y)
    ways[mixed] = (_log_factorial(trials) - _log_factorial(trials * y) - failures) / trials
    return ways


def _negative_binomial(y: np.ndarray, trials: np.ndarray, alpha: Array) -> np.ndarray:
    size = 1 / float(alpha)
    return scipy.special.gammaln(y + size) - scipy.special.gammaln(size) - _log_factorial(y)


def _gaussian(sums: _Sums) -> float:
    variance = 2 * sums.loss / sums.n
    return (sums.log_weight - sums.n * (np.log(2 * np.pi * variance) + 1)) / 2


def _gamma(sums: _Sums) -> float:
    """R takes the dispersion to be the mean deviance."""
    half_deviance = sums.loss - sums.log_y - sums.weight
    shape = sums.weight / half_deviance / 2
    normaliser = shape * np.log(shape) - scipy.special.gammaln(shape)
    return sums.weight * normaliser - shape * (half_deviance + sums.weight) - sums.log_y


def _inverse_gaussian(sums: _Sums) -> float:
    dispersion = 2 * (sums.loss - sums.constant) / sums.weight
    return -(sums.weight * (np.log(2 * np.pi * dispersion) + 1) + 3 * sums.log_y) / 2


# For each family, the part of a row's log density that its loss leaves out.
_CONSTANTS: dict[type, Callable[[np.ndarray, np.ndarray, Array], Array]] = {
    Softmax: lambda y, trials, shape: 0,
    families.Gaussian: lambda y, trials, shape: 0,
    families.Gamma: lambda y, trials, shape: 0,
    families.Steep: lambda y, trials, shape: -0.5 / y,
    families.Poisson: lambda y, trials, shape: -_log_factorial(y),
    families.Binomial: _binomial,
    families.NegativeBinomial: _negative_binomial,
}
# The families with a dispersion, which is estimated from the sums.
_PROFILED: dict[type, Callable[[_Sums], float]] = {
    families.Gaussian: _gaussian,
    families.Gamma: _gamma,
    families.Steep: _inverse_gaussian,
}
