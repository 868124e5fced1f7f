"""From the rows that were read to an `Estimate`, by `solve` and `sandwich`."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.checks import WIDE
from jaxroot.core.control import known, on_device
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.precision import for_caller
from jaxroot.data.slab import on_cpu
from jaxroot.data.weighted import Weighted, weights_of
from jaxroot.equations.model import split_l1
from jaxroot.equations.setup import Reused, cross_moments, set_up
from jaxroot.estimation.fitted import Deferred
from jaxroot.estimation.prediction import Predictor, flat
from jaxroot.estimation.reading import Reading
from jaxroot.estimation.reports import with_reports
from jaxroot.estimation.result import Estimate
from jaxroot.estimation.sample import Sample
from jaxroot.estimation.solved import Solved
from jaxroot.estimation.trials import by_trial
from jaxroot.inference.contrasts import positions
from jaxroot.inference.remarks import Remarks
from jaxroot.inference.result import Inference
from jaxroot.inference.root import why_no_errors
from jaxroot.inference.sandwich import sandwich
from jaxroot.methods.base import Method
from jaxroot.solving.solution import Solution
from jaxroot.solving.solve import solve

_FOR_THIS_FIT = "parameters", "contrasts", "mesh"  # options that a refit does not take over


def fit_with_errors(
    method: Method | None,
    tol: float | None,
    bounds: PyTree,
    covariance: dict[str, PyTree],
    reading: Reading,
) -> Estimate:
    sample, mesh = reading.sample, covariance.get("mesh")
    H, ids, start = sample.H, sample.ids, reading.start
    in_blocks = method is None and mesh is None and on_cpu() and known((H, start)) is not None

    with reading.counting_rows():
        rows = sample.prepared(lazily=in_blocks)
        if reading.formula and reading.formula.effects and not reading.formula.names:
            return _effects_alone(reading, rows)
        bounds = reading.bounds(bounds, rows, mesh)
        placed = Reused(rows)
        found = solve(H, placed, start, method, tol=tol, mesh=mesh, bounds=bounds)
        solution = replace(found, names=reading.names(found.names))
        predictor = reading.predictor(solution.theta, solution.names)
        chosen, notes = _parameters(reading, predictor, solution, covariance)
        is_solved = known(solution) is not None and solution.ok
        is_plain = covariance["correction"] == "auto" and not ids and covariance.get("lags") is None
        narrow, is_whole = None, not chosen and covariance.get("contrasts") is None
        if reason := why_no_errors(H, solution):
            inference = _without_errors(H, placed, solution, reason, chosen, mesh)
        elif H.has_curves and is_whole:
            options = covariance | {"correction": "HC0"} if is_plain else covariance
            inference = H.amended(sandwich(H, placed, found, **ids, **options), rows, is_plain)
        elif is_plain and is_solved and (trials := by_trial(sample, rows, predictor, found.theta)):
            units, n, remark = trials
            inference = sandwich(H, units, found, **covariance | chosen)
            inference = replace(inference, n=n, remarks=inference.remarks + Remarks([remark]))
        elif is_solved and (narrow := _narrowed(reading, covariance)):
            chosen, notes, inference = _of_other_terms(narrow, rows, solution, covariance)
            is_whole = False
        else:
            inference = sandwich(H, placed, found, **ids, **covariance | chosen)
    names = solution.names
    if not is_whole:
        names = tuple(names[i] for i in chosen["parameters"]) if chosen else inference.names
    faults = _diagnosis(H, placed, solution, inference.n, mesh) if is_solved else ()
    remarks = inference.remarks + Remarks.on("warning", *faults)
    inference = sample.renumbered(replace(inference, names=names, remarks=remarks))

    has_effects = reading.formula and isinstance(rows, Absorbed)
    places, labels = _left_out(H, rows) if has_effects else (None, None)
    del rows, placed  # the design goes before the table's columns are copied
    fitted = reading.fitted(predictor, places)
    if is_solved and (kept := fitted.sample):
        fitted, names = fitted.at(solution.theta, labels), solution.names
        options = {k: x for k, x in covariance.items() if k not in _FOR_THIS_FIT}
        solved = Solved(kept, for_caller(solution), options)
        fitted = with_reports(fitted, solved, inference, names, reading.covariates)
        if narrow and len(names) <= WIDE:
            whole = Deferred.of(_of_all_terms, kept, flat(solution.theta), covariance)
            fitted = replace(fitted, whole=whole)
    fitted = replace(fitted, notes=fitted.notes + notes, is_whole=is_whole)
    return Estimate(**vars(replace(inference, _triangle=None)), solution=solution, _fitted=fitted)


def _narrowed(reading: Reading, covariance: Mapping[str, PyTree]) -> PyTree:
    """Only the default errors are the same for absorbed effects as for their dummies."""
    asked = (covariance.get(option) is not None for option in ("parameters", "contrasts", "lags"))
    if reading.formula is None or covariance["correction"] != "auto" or any(asked):
        return None
    return reading.sample.with_large_factors_absorbed()


def _of_other_terms(
    narrow: PyTree, rows: PyTree, solution: Solution, covariance: Mapping[str, PyTree]
) -> tuple[dict[str, PyTree], tuple[str, ...], Inference]:
    """The parameters of the terms that `narrow` has not absorbed, a note, and their errors."""
    places, formula = positions(list(narrow.formula.names), solution.names), narrow.formula
    slopes = flat(solution.theta)[places]
    found = sandwich(narrow.H, narrow.prepared(lazily=True), slopes, **narrow.ids, **covariance)
    # The fit itself has absorbed nothing, and keeps the rows that are alone in a level.
    remarks = found.remarks.without("absorbed", "dropped")
    n = _observations(rows, np.ones(len(narrow.frames[0]), bool))
    factors = " and ".join(name for (name,) in formula.effects)
    note = f"The levels of {factors}, and any intercept, are in `.solution` and not in this table."
    return {"parameters": places}, Remarks.on("levels", note), replace(found, n=n, remarks=remarks)


def _of_all_terms(sample: Sample, theta: np.ndarray, covariance: Mapping[str, PyTree]) -> Inference:
    found = sandwich(sample.H, sample.prepared(), theta, **sample.ids, **covariance)
    return jax.device_get(sample.renumbered(found))


def _effects_alone(reading: Reading, rows: Absorbed) -> Estimate:
    """With no slopes there is nothing to solve for, and the table is empty."""
    H, theta = reading.sample.H, np.zeros(0, jax.numpy.result_type(float))
    counted, (places, ids) = rows._absorbed(H).counted, _left_out(H, rows)
    remark = "There are no slopes. The levels' values are in `.effects`."
    return Estimate(
        theta=on_device(theta, theta.dtype),
        cov=on_device(theta.reshape(0, 0), theta.dtype),
        n=_observations(rows.data, counted.kept),
        names=(),
        correction="no",
        remarks=counted.remarks + Remarks([remark]),
        _fitted=reading.fitted(reading.predictor(theta, ()), places).at(theta, ids),
    )


def _observations(rows: PyTree, kept: np.ndarray) -> np.float64:
    given = rows if isinstance(rows, Weighted) else Weighted(rows)
    kept = kept if given.sampling is None else kept & (given.sampling > 0)
    return np.sum(kept if given.frequency is None else kept * given.frequency, dtype=float)


def _left_out(H: PyTree, rows: Absorbed) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The rows that have no fitted effects, and their ids."""
    places = rows.dropped(H)
    if isinstance(rows.data, Weighted):
        weights = weights_of(rows.data).values()
        places = np.concatenate([places, *(np.flatnonzero(w == 0) for w in weights)])
    return places, {name: ids[places] for name, ids in rows.ids.items()}


def _parameters(
    reading: Reading, predictor: Predictor, solution: Solution, covariance: Mapping[str, PyTree]
) -> tuple[dict[str, PyTree], tuple[str, ...]]:
    """The parameters to find errors for, unless that is all of them; and a note if we chose."""
    if covariance.get("parameters") is not None:
        return {"parameters": positions(covariance["parameters"], solution.names)}, ()
    places = predictor.places
    if len(solution.names) <= WIDE or covariance.get("contrasts") is not None:
        return {}, ()
    if why_no_errors(reading.sample.H, solution):
        kept = np.flatnonzero(flat(solution.theta))[:WIDE].tolist() or [0]
        note = (
            f"This shows {len(kept):,} of the parameters, and none that is zero. See `.solution`."
        )
        return {"parameters": kept}, (note,)
    if reading.formula is None or places is None:
        return {}, ()
    widest = max(reading.formula.terms.items(), key=lambda item: len(item[1]))
    if not (rest := np.setdiff1d(np.arange(len(solution.names)), places[widest[1]])).size:
        return {}, ()
    note = f"The {len(widest[1]):,} columns of {':'.join(widest[0])} are in `.solution` alone."
    return {"parameters": rest.tolist()}, (note,)


@precisely
def _without_errors(
    H: PyTree,
    rows: PyTree,
    solution: Solution,
    reason: str,
    chosen: Mapping[str, list[int]],
    mesh: Mesh | None,
) -> Inference:
    """The estimates, or those of the `chosen` parameters, with a covariance of NaN."""
    setup = set_up(split_l1(H)[0], rows, solution.theta, mesh)
    some = setup.theta[chosen.get("parameters", slice(None))]
    return Inference(
        theta=on_device(some, some.dtype) if chosen else solution.theta,
        cov=on_device(np.full((len(some), len(some)), np.nan), some.dtype),
        n=setup.problem.measure(setup.theta, once=True).n,
        names=solution.names,
        correction="no",
        remarks=setup.nuisance.remarks + Remarks([reason]),
    )


@precisely
def _diagnosis(
    H: PyTree, rows: PyTree, solution: Solution, n: Scalar, mesh: Mesh | None
) -> tuple[str, ...]:
    """The model's own warnings. Most have none, and so set nothing up."""
    setup = functools.cache(lambda: set_up(H, rows, solution, mesh))

    def moments(function: PyTree) -> Array:
        return cross_moments(lambda _: setup().problem.source, setup().data.schema, function)

    return H.diagnose(solution.theta, moments, float(n))
