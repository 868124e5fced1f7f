"""Rubin's rules, for fits on multiply imputed tables."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree, or_one
from jaxroot.core.control import in_float64, on_device
from jaxroot.data.precision import for_caller, with_x64
from jaxroot.estimation.fitted import Deferred, Fitted
from jaxroot.estimation.prediction import Predictor
from jaxroot.estimation.result import Estimate
from jaxroot.inference.algebra import Factored
from jaxroot.inference.instruments import WeakInstruments
from jaxroot.inference.ratios import Ratios
from jaxroot.inference.remarks import Remarks, warning
from jaxroot.inference.result import Inference

_NORMAL = 1e9  # degrees of freedom that stand for infinity
_WEAK = "the instruments are weak in some of the fits, so pooled intervals may not cover."
_NO_PREDICTIONS = (
    "Effects, a baseline or transforms differ between the fits, so this result does not predict. "
    "Average their predictions, or pool their margins."
)


def pool(fits: Iterable[Inference]) -> Inference:
    """Combine the fits of one model on several imputed tables, by Rubin's rules.

    The estimate is their mean. Its covariance is the mean of theirs, plus (1 + 1/m) times the
    covariance between the m estimates. Each parameter has Barnard and Rubin's degrees of freedom.

    Args:
        fits: Two or more results with the same parameters: from `estimate`, `gmm`, `sandwich`,
            `delta` or `margins`.

    >>> tables = [{"y": [1.0, 2.0, 3.0, imputed]} for imputed in (2.0, 6.0)]
    >>> model = jaxroot.models.least_squares()
    >>> print(jaxroot.pool(jaxroot.estimate(model, t, formula="y ~ 1") for t in tables).theta)
    [2.5]
    """
    fits = _checked([fits] if isinstance(fits, Inference) else list(fits))
    first, count = fits[0], len(fits)
    if isinstance(first, Ratios):  # whose logarithms are nearer to normal
        return Ratios(**vars(pool(fit.delta(jax.numpy.log) for fit in fits).delta(jax.numpy.exp)))
    thetas = np.array([fit._flat() for fit in fits])
    spread = (thetas - thetas.mean(axis=0)).T * np.sqrt((1 + 1 / count) / (count - 1))
    cov = sum(in_float64(fit.cov) for fit in fits) / count + spread @ spread.T
    lost = np.sum(spread**2, axis=1) / or_one(cov.diagonal())  # the share that imputing adds

    own = sum(_NORMAL if fit.df is None else in_float64(fit.df) for fit in fits) / count
    observed = (own + 1) / (own + 3) * own * np.maximum(1 - lost, 1 / _NORMAL)
    remarks = Remarks(x for x in first.remarks.records if all(str(x) in f.remarks for f in fits))
    for fit in fits:
        remarks += fit.remarks.about("warning")
    if any(isinstance(fit._own_reference, WeakInstruments) for fit in fits):
        remarks += warning(_WEAK)
    pooled = (
        f"Pooled over {count} imputations, which give up to {np.nanmax(lost):.0%} of a variance."
    )
    with with_x64():
        result = Estimate(
            theta=first._layout.unflatten(thetas.mean(axis=0).astype(first.cov.dtype)),
            cov=on_device(cov, first.cov.dtype),
            n=np.mean([fit.n for fit in fits]).round(),
            df=1 / (lost**2 / (count - 1) + 1 / observed),
            n_clusters=first.n_clusters,
            names=first.names,
            correction=f"pooled {first.correction}",
            lags=first.lags,
            remarks=Remarks([pooled]) + remarks,
            _factored=_factored(fits, spread),
            _fitted=_shared([getattr(fit, "_fit", Fitted()) for fit in fits]),
        )
    return for_caller(result)


def _checked(fits: list[PyTree]) -> list[Inference]:
    for fit in (fit for fit in fits if not isinstance(fit, Inference)):
        raise TypeError(f"`pool` takes results that have a covariance, not a {type(fit).__name__}.")
    if len(fits) < 2:
        raise ValueError(f"`pool` needs the fits of two or more imputations, not {len(fits)}.")
    for place, fit in enumerate(fits):
        if (names := list(fit._single("pool").names)) != (expected := list(fits[0].names)):
            odd = sorted({*names} ^ {*expected})
            fault = f"only one has {', '.join(odd[:5])}" if odd else "they are in another order"
            raise ValueError(f"Fits 0 and {place} have different parameters: {fault}.")
        if _model(fit) != _model(fits[0]):
            raise ValueError(f"Fits 0 and {place} have different outcomes or links.")
    return fits


def _model(fit: Inference) -> tuple[PyTree, ...]:
    fitted = getattr(fit, "_fit", Fitted())
    outcomes = fitted.formula.outcome.factors if fitted.formula else ()
    return fitted.predictor.link, [(one.expression.text, one.levels) for one in outcomes]


def _factored(fits: Sequence[Inference], spread: Array) -> Factored | None:
    """Badly conditioned covariances would lose their digits in a sum."""
    if not any(fit._factored for fit in fits):
        return None
    parts = in_float64([fit._factored or (np.eye(len(spread)), fit.cov) for fit in fits])
    inner = scipy.linalg.block_diag(*(x / len(fits) for _, x in parts), np.eye(len(fits)))
    return Factored(np.hstack([*(basis for basis, _ in parts), np.nan_to_num(spread)]), inner)


def _shared(fits: Sequence[Fitted]) -> Fitted:
    """What predicts for new rows, if the fits all encode those alike."""

    def learnt(fit: Fitted) -> list[PyTree]:
        factors = fit.formula.factors.values() if fit.formula else ()
        return jax.tree.leaves([factor.expression.state for factor in factors])

    first = fits[0]
    has_more = first.predictor.is_relative or (first.formula and first.formula.effects)
    is_alike = all(all(map(np.array_equal, learnt(fit), learnt(first))) for fit in fits)
    return replace(
        first,
        predictor=first.predictor if is_alike and not has_more else Predictor(None),
        notes=Remarks([] if is_alike and not has_more else [_NO_PREDICTIONS]),
        blocks={name: _shared([fit.blocks[name] for fit in fits]) for name in first.blocks},
        sample=None,
        solved=None,
        reports={name: one for name, one in first.reports.items() if name == "clusters"},
        whole=Deferred(),
        likelihood=Deferred(),
        effects=Deferred(),
        baseline=Deferred(),
    )
