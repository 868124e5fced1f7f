"""Pictures of results. Needs matplotlib.

Each function draws on `ax`, or on a new figure, and returns the axes. To compare several results,
pass a dict from labels to results. `parameters` are names, or positions in `ravel_pytree` order.
"""

from jaxroot.plot.curves import margins, predictions, survival
from jaxroot.plot.estimates import ellipse, influence, intervals
from jaxroot.plot.over_time import event_study, schoenfeld
from jaxroot.plot.penalties import cross_validation, lasso_path
from jaxroot.plot.recursions import convergence, iterates, spectrum, trajectory

__all__ = [
    "convergence",
    "cross_validation",
    "ellipse",
    "event_study",
    "influence",
    "intervals",
    "iterates",
    "lasso_path",
    "margins",
    "predictions",
    "schoenfeld",
    "spectrum",
    "survival",
    "trajectory",
]
