"""Faults of a fit that only its model can see."""

import functools
from dataclasses import replace

from jax.sharding import Mesh

from jaxroot.core.arrays import PyTree
from jaxroot.core.tracing.programs import precisely
from jaxroot.equations.setup import cross_moments, set_up
from jaxroot.estimation.forms import form_of
from jaxroot.estimation.reading import Reading
from jaxroot.inference.result import Inference
from jaxroot.solving.solution import Solution


@precisely
def reviewed(
    inference: Inference, reading: Reading, rows: PyTree, solution: Solution, mesh: Mesh | None
) -> Inference:
    """With the model's own warnings, which take a pass over the rows."""
    H = reading.sample.H
    if not (form_of(H).is_built_in and hasattr(H, "diagnose")):
        return inference
    setup = set_up(H, rows, solution, mesh)
    moments = functools.partial(cross_moments, lambda _: setup.problem.source, setup.data.schema)
    remarks = H.diagnose(solution.theta, moments, float(inference.n))
    return replace(inference, remarks=inference.remarks + remarks)
