"""Faults of a fit that only the table, or the model, can show."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.stream import Stream
from jaxroot.equations.setup import cross_moments, set_up
from jaxroot.estimation.forms import form_of, linear_part
from jaxroot.estimation.prediction import flat
from jaxroot.estimation.reading import Reading
from jaxroot.inference.result import Inference
from jaxroot.inference.sandwich import sandwich
from jaxroot.models import least_squares
from jaxroot.solving.solution import DataError, Interrupted, Solution, SolveError
from jaxroot.solving.solve import solve

_WIDEST_OFFSET = 50  # exposures that differ by e⁵⁰ are more likely not to have been logged
_FLOAT32 = float(np.finfo(np.float32).eps)
_SOME = 2**12  # rows that show how large a column is
# Rounding that makes up so much of a column's standard error is worth a regression to look into.
_SUSPECT = 1e-4


@contextlib.contextmanager
def explaining(reading: Reading) -> Iterator[None]:
    """Add to a failed solve what the table shows of its cause."""
    try:
        yield
    except (DataError, Interrupted):
        raise
    except SolveError as error:
        if cause := _wide_offset(reading) or _lost_in_rounding(reading, _rounding(reading)):
            error.solution = replace(error.solution, _detail=f"{cause} {error}")
        raise


@precisely
def reviewed(
    inference: Inference, reading: Reading, rows: PyTree, solution: Solution, mesh: Mesh | None
) -> Inference:
    """With the model's own warnings. A coefficient that rests on rounding is refused."""
    if inference.names == solution.names and (rounding := _rounding(reading)).any():
        predictor = reading.predictor(solution.theta, solution.names)
        stderr = flat(inference.stderr)[predictor.places[: len(rounding), 0]]  # type: ignore[index]
        is_linear = predictor.link == "identity"
        scale = np.std(next(iter(reading.sample.batches() or ())).y) if is_linear else 1
        is_suspect = rounding * stderr * float(inference.n) ** 0.5 > _SUSPECT * scale
        if cause := _lost_in_rounding(reading, rounding * is_suspect):
            raise ValueError(cause)
    if not hasattr(H := reading.sample.H, "diagnose"):
        return inference
    setup = set_up(H, rows, solution, mesh)
    moments = functools.partial(cross_moments, lambda _: setup.problem.source, setup.data.schema)
    remarks = H.diagnose(solution.theta, moments, float(inference.n))
    return replace(inference, remarks=inference.remarks + remarks)


def _wide_offset(reading: Reading) -> str | None:
    link, batches = form_of(reading.sample.H).link, reading.sample.batches()
    if not (link and link(reading.sample.H) != "identity" and batches):
        return None
    if (offset := next(iter(batches)).offset) is None or not np.ptp(offset) > _WIDEST_OFFSET:
        return None
    return (
        f"The offset runs from {offset.min():.3g} to {offset.max():.3g}. It is added to the linear "
        "predictor as it is, so give the log of an exposure or a population."
    )


def _rounding(reading: Reading) -> np.ndarray:
    """The size of the float32 rounding in each column of a regression's float64 design.

    It is zero for whole numbers, which are exact, and for a variable with several columns, such as
    powers, which are all made from the same rounded values.
    """
    formula, H = reading.formula, reading.sample.H
    if not (formula and form_of(H).link) or np.any(getattr(linear_part(H) or H, "l2", 0)):
        return np.zeros(0)
    frame = next(iter(reading.sample.frames))  # type: ignore[attr-defined]
    rounding = np.zeros(len(formula.names))
    for name in formula.variables:
        if frame.columns[name].dtype == np.float32:
            some, (design, places) = frame.take(slice(0, _SOME)), formula.part_using(name)
            if len(places) == 1 and (some[name] % 1).any():
                column = design.matrix(formula.factors, some, float)
                rounding[places] = _FLOAT32 * np.sqrt((column * column).mean())
    return rounding


def _lost_in_rounding(reading: Reading, rounding: np.ndarray) -> str | None:
    """Rounding gives a collinear column full rank, and a coefficient that is all noise."""
    if not (reading.formula and rounding.any()):
        return None
    try:
        lost = np.flatnonzero(_unexplained(reading) < rounding)
    except (SolveError, ValueError):  # columns are collinear in float64 too, as the solver says
        return None
    if not lost.size:
        return None
    return (
        f"{', '.join(reading.formula.names[place] for place in lost)} is collinear with the other "
        "columns or the effects, up to the rounding of float32. Drop one of them."
    )


def _unexplained(reading: Reading) -> np.ndarray:
    """The root mean square of what the other columns and the effects leave of each column.

    Regressed on the design, noise of variance 1 gives each a standard error of 1/(√n·that).
    """
    formula: PyTree = reading.formula

    def batches() -> Iterator[tuple[Array, np.ndarray]]:
        generator = np.random.default_rng(2**61 - 1)  # a usual seed may have made the user's X
        for rows in reading.sample.batches() or ():
            yield rows.X, generator.standard_normal(rows.X.shape[0])

    data: PyTree = Stream(batches)
    if formula.effects:
        (frame,) = reading.sample.frames  # type: ignore[attr-defined]
        data = Absorbed(next(batches()), formula.effect_ids(frame))
    model = least_squares(intercept=formula.adds_intercept)
    found = sandwich(model, data, solve(model, data), correction="model")
    return 1 / (np.asarray(found.stderr) * float(found.n) ** 0.5)
