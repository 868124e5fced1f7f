"""Faults of a fit that only the table, or the model, can show."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jax.sharding import Mesh

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import PyTree
from jaxroot.core.tracing.programs import precisely
from jaxroot.equations.setup import cross_moments, set_up
from jaxroot.estimation.forms import form_of, linear_part
from jaxroot.estimation.reading import Reading
from jaxroot.inference.result import Inference
from jaxroot.inference.sandwich import sandwich
from jaxroot.models import least_squares
from jaxroot.solving.solution import Solution
from jaxroot.solving.solve import solve

if TYPE_CHECKING:
    from jaxroot.estimation.formulas.formula import Formula
    from jaxroot.estimation.formulas.frame import Frame

_FLOAT32 = float(np.finfo(np.float32).eps)
_SOME = 2**12  # rows that show how large a column is
# A standard error that rounding could account for so much of is worth a regression to look into.
_SUSPECT = 1e-4


@precisely
def reviewed(
    inference: Inference, reading: Reading, rows: PyTree, solution: Solution, mesh: Mesh | None
) -> Inference:
    """With the model's own warnings. A coefficient that rests on rounding is refused."""
    H, formula = reading.sample.H, reading.formula
    is_plain = form_of(H).is_built_in and not np.any(getattr(linear_part(H), "l2", 0))
    if is_plain and formula and formula.effects and inference.names == formula.names:
        _refuse_rounding(inference, formula, reading.sample)
    if not hasattr(H, "diagnose"):
        return inference
    setup = set_up(H, rows, solution, mesh)
    moments = functools.partial(cross_moments, lambda _: setup.problem.source, setup.data.schema)
    remarks = H.diagnose(solution.theta, moments, float(inference.n))
    return replace(inference, remarks=inference.remarks + remarks)


def _refuse_rounding(inference: Inference, formula: "Formula", sample: PyTree) -> None:
    """Absorbed in float64, a float32 column that the effects explain leaves its rounding."""
    (frame,), root_n = sample.frames, float(inference.n) ** 0.5
    some = frame.take(slice(0, _SOME))
    if not (rounding := _rounding(formula, some)).any():
        return
    is_linear = form_of(sample.H).link(sample.H) == "identity"  # type: ignore[misc]
    scale = np.std(formula.responses(some)) if is_linear else 1
    if not np.any(rounding * np.asarray(inference.stderr) * root_n > _SUSPECT * scale):
        return
    # Regressed on the design, noise of variance 1 gives a column the standard error 1/(√n·s),
    # where s is what the rest leave of it. A usual seed may have made the user's X.
    noise = np.random.default_rng(2**61 - 1).standard_normal(len(frame))
    model = least_squares()
    data = Absorbed((formula.encode(frame).X, noise), formula.effect_ids(frame))
    stderr = np.asarray(sandwich(model, data, solve(model, data)).stderr)
    for place in np.flatnonzero(rounding * stderr * root_n > 1)[:1]:
        raise ValueError(
            f"No coefficient can be estimated for `{formula.names[place]}`, which the effects and "
            "the other columns explain but for its rounding in float32. Leave it out."
        )


def _rounding(formula: "Formula", frame: "Frame") -> np.ndarray:
    """The size of the float32 rounding in each column of the design.

    It is zero for whole numbers, which are exact, and for a variable with several columns, such as
    powers, which are all made from the same rounded values.
    """
    rounding = np.zeros(len(formula.names))
    for name in formula.variables:
        if frame[name].dtype == np.float32 and (frame[name] % 1).any():
            design, places = formula.part_using(name)
            if len(places) == 1:
                column = design.matrix(formula.factors, frame, float)
                rounding[places] = _FLOAT32 * np.sqrt((column * column).mean())
    return rounding
