"""Solve estimating equations E[H(x, θ)] = 0 from data, with checked roots and standard errors.

Only the names exported here, and in `models`, `theory`, `plot` and `sklearn`, are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxroot import models, plot, theory
from jaxroot.core.status import Status
from jaxroot.data.groups import Grouped
from jaxroot.data.io.libsvm import read_libsvm
from jaxroot.data.sampler import Sampler
from jaxroot.data.stream import Stream
from jaxroot.data.weighted import Weighted
from jaxroot.equations.keyed import keyed
from jaxroot.equations.model import from_loss
from jaxroot.inference.attribution import influence
from jaxroot.inference.bootstrap import bootstrap
from jaxroot.inference.comparison import table
from jaxroot.inference.result import Inference
from jaxroot.inference.sandwich import sandwich
from jaxroot.methods.anderson import Anderson
from jaxroot.methods.epoch_gd import EpochGD
from jaxroot.methods.fixed_point import FixedPoint
from jaxroot.methods.lbfgs import LBFGS
from jaxroot.methods.newton import Newton
from jaxroot.methods.normal_equations import NormalEquations
from jaxroot.methods.one_pass import OnePass
from jaxroot.methods.sgd import SGD
from jaxroot.models.parametric import from_likelihood
from jaxroot.models.stacks import stack
from jaxroot.solving.iterate import Path, iterate
from jaxroot.solving.lasso_path import LassoPath
from jaxroot.solving.online import Online
from jaxroot.solving.solution import Solution, SolveError
from jaxroot.solving.solve import solve
from jaxroot.theory.stability import Stability, stability

if TYPE_CHECKING:
    from jaxroot.absorbed.data import Absorbed
    from jaxroot.estimation.designs.tables import CrossFitted, Predicted, Survey
    from jaxroot.estimation.entry import estimate, gmm, lasso_path
    from jaxroot.estimation.pooling import pool
    from jaxroot.estimation.result import Estimate, load

# These load on first use, to keep `import jaxroot` quick.
_LATER = {
    "Absorbed": "jaxroot.absorbed.data",
    "estimate": "jaxroot.estimation.entry",
    "gmm": "jaxroot.estimation.entry",
    "lasso_path": "jaxroot.estimation.entry",
    "Estimate": "jaxroot.estimation.result",
    "load": "jaxroot.estimation.result",
    "pool": "jaxroot.estimation.pooling",
    "Survey": "jaxroot.estimation.designs.tables",
    "CrossFitted": "jaxroot.estimation.designs.tables",
    "Predicted": "jaxroot.estimation.designs.tables",
}

__version__ = "0.1.0"

__all__ = [
    "LBFGS",
    "SGD",
    "Absorbed",
    "Anderson",
    "CrossFitted",
    "EpochGD",
    "Estimate",
    "FixedPoint",
    "Grouped",
    "Inference",
    "LassoPath",
    "Newton",
    "NormalEquations",
    "OnePass",
    "Online",
    "Path",
    "Predicted",
    "Sampler",
    "Solution",
    "SolveError",
    "Stability",
    "Status",
    "Stream",
    "Survey",
    "Weighted",
    "bootstrap",
    "estimate",
    "from_likelihood",
    "from_loss",
    "gmm",
    "influence",
    "iterate",
    "keyed",
    "lasso_path",
    "load",
    "models",
    "plot",
    "pool",
    "read_libsvm",
    "sandwich",
    "solve",
    "stability",
    "stack",
    "table",
    "theory",
]


def __getattr__(name: str) -> Any:
    if name == "sklearn":  # scikit-learn is optional
        return importlib.import_module("jaxroot.sklearn")
    if name not in _LATER:
        raise AttributeError(f"module 'jaxroot' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATER[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})
