"""Solve estimating equations E[H(x, θ)] = 0 from data, with checked roots and standard errors."""

from jaxroot import models, theory
from jaxroot._public.data import *  # noqa: F403
from jaxroot._public.inference import *  # noqa: F403
from jaxroot._public.models import *  # noqa: F403
from jaxroot._public.stochastic import *  # noqa: F403
from jaxroot._public.theory import *  # noqa: F403
from jaxroot.data.libsvm import read_libsvm
from jaxroot.data.weighted import Weighted
from jaxroot.equations.model import from_loss
from jaxroot.methods.anderson import Anderson
from jaxroot.methods.fixed_point import FixedPoint
from jaxroot.methods.lbfgs import LBFGS
from jaxroot.methods.newton import Newton
from jaxroot.methods.normal_equations import NormalEquations
from jaxroot.solving.iterate import Path, iterate
from jaxroot.solving.solution import Solution, SolveError
from jaxroot.solving.solve import solve
from jaxroot.solving.status import Status

__version__ = "0.1.0"

__all__ = [
    "LBFGS",
    "Anderson",
    "FixedPoint",
    "Newton",
    "NormalEquations",
    "Path",
    "Solution",
    "SolveError",
    "Status",
    "Weighted",
    "from_loss",
    "iterate",
    "models",
    "read_libsvm",
    "solve",
    "theory",
]
