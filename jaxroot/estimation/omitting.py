"""A formula whose columns are collinear is fitted without some, whose estimates are then NaN."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from jaxroot.core.arrays import PyTree
from jaxroot.core.control import on_device
from jaxroot.core.pytrees import Layout, theta_of
from jaxroot.core.tracing.programs import precisely
from jaxroot.equations.setup import set_up
from jaxroot.estimation.reading import Reading
from jaxroot.estimation.result import Estimate
from jaxroot.inference.algebra import without
from jaxroot.inference.remarks import Remarks
from jaxroot.solving.solution import Interrupted, SolveError

T = TypeVar("T", bound=Estimate)

_NAMED = 8  # columns in the note


def omitting(fit: Callable[[Reading], T], reading: Reading) -> T:
    """Such columns are looked for only once a fit has failed, so they cost the others nothing.

    A hand-written H may count on each column's place, so is left as it is.
    """
    try:
        return fit(reading)
    except (SolveError, ValueError) as error:
        H = reading.sample.H
        may_omit = reading.formula and H.is_built_in and not H.is_penalised
        if isinstance(error, Interrupted) or not may_omit:
            raise
        from jaxroot.estimation.formulas.collinear import without_collinear

        with reading.counting_rows():
            sample = without_collinear(reading.sample)
        if sample is None:
            raise
    names, formula = sample.formula.design.omitted, sample.formula
    shown = ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
    cause = "the other columns" + " or the effects" * bool(formula.effects)
    note = f"Left out, as collinear with {cause}: {shown}."
    start = _of_kept(theta_of(reading.theta0), np.isin(reading.sample.formula.names, formula.names))
    return fit(replace(reading, sample=sample, theta0=start, notes=reading.notes + Remarks([note])))


def _of_kept(theta: PyTree, is_kept: np.ndarray) -> PyTree:
    """A start without its entries for the other columns, if it has them."""
    if isinstance(theta, Mapping):
        return {**theta, "coef": _of_kept(theta["coef"], is_kept)} if "coef" in theta else theta
    return np.asarray(theta)[is_kept] if np.shape(theta)[:1] == is_kept.shape else theta


@precisely
def with_omitted(fit: T) -> T:
    """With a place in θ for each column that was left out, unless the result is for part of θ."""
    kept, sample = fit._fit.formula, fit._fit.sample
    if not (kept and kept.design.omitted and sample and fit._fit.is_whole):
        return fit
    formula = replace(kept, design=kept.design.whole)
    sample = replace(sample, formula=formula)  # type: ignore[type-var]
    names, layout = formula.names, Layout.of(np.zeros(len(formula.names)), fit.cov.dtype)
    if tuple(fit.names) != kept.names:
        setup = set_up(sample.H, sample.prepared(), None)
        names, layout = tuple(Reading(sample).names(setup.names)), setup.layout
    is_lost = ~np.isin(names, fit.names)
    embedding = np.eye(len(names))[:, ~is_lost]
    theta = np.where(is_lost, np.nan, embedding @ fit._flat()).astype(fit.cov.dtype)
    found = fit._linearised(layout.unflatten(theta), embedding, names)
    df = np.where(is_lost, np.nan, found.df) if np.ndim(found.df) else found.df
    found = replace(found, cov=on_device(without(found.cov, is_lost), theta.dtype), df=df)
    omitted = tuple(np.flatnonzero(is_lost).tolist())
    return replace(fit, **vars(found), _fitted=replace(fit._fit, omitted=omitted))
