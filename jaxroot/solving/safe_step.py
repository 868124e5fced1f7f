"""The largest step at which a run of SGD that diverged would not have."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from jaxroot.data.source import open_data
from jaxroot.data.walk import walks_over
from jaxroot.equations.model import Model
from jaxroot.equations.parameters import Layout
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.methods.newton import Newton
from jaxroot.methods.recursion import times_Q
from jaxroot.methods.sgd import SGD
from jaxroot.solving.pilot import Prefix
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.routes import find_root
from jaxroot.solving.status import Status
from jaxroot.theory.linearised import Linearised
from jaxroot.theory.noise import Noise

# The exact limit is found for this many parameters, from about this many numbers of the data.
_EXACT, _NUMBERS = 256, 2**20


def safe_step(method: Any, problem: Problem, start: Array, walk: Any = None) -> dict[str, float]:
    """A note of the mean-square limit: the lesser of those at `start` and at a sample's root."""
    if not isinstance(method, SGD) or method.optimizer:
        return {}
    if problem.size > _EXACT:
        # For one sample the limit is about 2/trace, and summing k of them divides it by k at most.
        diagonal = replace(problem, diagonal=True).measure(start, "jacobian").jacobian
        trace = np.abs(times_Q(method.Q, diagonal)).sum()
        return {"max_step": 2 * method.divisor / (method.batch_size * trace)} if trace > 0 else {}
    with contextlib.closing(walks_over(problem.source, "shuffle", method.key)) as walks:
        sample = Prefix(iter([walk]) if walk else walks).split(np.int32(_NUMBERS // problem.size))
    part = replace(problem, source=sample[0])
    root = find_root(part, start, Newton(), Limits(0.1, 50, Watch()))
    points = [start, root.theta] if root.status == Status.CONVERGED else [start]
    limits = [limit for theta in points if (limit := _limit(method, part, theta)) is not None]
    return {"max_step": min(limits)} if limits else {}


def _limit(method: SGD, problem: Problem, theta: Array) -> float | None:
    nameless = open_data(None, lambda rows, whole: rows)
    setup = Setup(problem, theta, Layout.of(theta, theta.dtype), Model(), nameless)
    try:
        linear = Linearised.of(setup, problem, method.Q)
        eigenvalues = linear.eigenvalues()
        if np.any(eigenvalues.real >= 0):
            return 0.0 if np.any(eigenvalues.real > 0) else None
        noise = Noise(setup, problem, linear, eigenvalues)
        return method.divisor * noise.max_step(method.batch_size)
    except ValueError:  # H is not finite here, and the solve has a failure of its own to report
        return None
