"""Survival curves, as tables."""

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.estimation.fitted import Fitted, Span
from jaxroot.models.likelihoods.censored import NOISES


def survival(fitted: Fitted, theta: PyTree, new: PyTree, times: Array, offset: Array) -> PyTree:
    import pandas

    baseline, noise = fitted.baseline(), NOISES.get(fitted.predictor.link or "")
    if not (baseline or noise):
        raise ValueError("`survival` needs a fit of models.cox or models.aft.")
    if times is None and not baseline:
        raise ValueError("Give the `times` at which to read each row's curve.")
    if baseline and baseline.strata is not None:
        fitted.needs_formula("With strata, `survival`")
    times = (
        np.unique(baseline.time) if baseline and times is None else np.ravel(times).astype(float)
    )
    if noise and (times < 0).any():
        raise ValueError(f"A time cannot be negative, but `times` holds {times.min():g}.")

    def curves(span: Span) -> PyTree:
        values = np.full((span.size, len(times)), np.nan)
        if span.rows:
            eta = fitted.predictor.eta(theta, span.rows)
            if baseline:
                values[span.places] = baseline.survival(eta, times, span.strata)
            elif noise:
                z = (np.log(times) - eta[:, :1]) / eta[:, 1:]
                values[span.places] = np.exp(noise.log_survival(z))
        return pandas.DataFrame(values, span.labels, pandas.Index(times, name="time"))

    parts = [curves(span) for span in fitted.spans("survival", new, offset, "strata")]
    return pandas.concat(parts, ignore_index=len(parts) > 1 and not fitted.formula)


def baseline_hazard(fitted: Fitted) -> PyTree:
    import pandas

    if not (baseline := fitted.baseline()):
        raise ValueError("`baseline_hazard` needs a fit of models.cox.")
    strata = {} if baseline.strata is None else {"stratum": baseline.strata}
    return pandas.DataFrame({**strata, "time": baseline.time, "cumulative": baseline.cumulative})
