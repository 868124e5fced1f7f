"""The largest step at which a run of SGD that diverged would not have."""

import contextlib
from dataclasses import replace

import numpy as np

from jaxroot.core.preconditioner import times_Q
from jaxroot.data.row_order import row_orders_over
from jaxroot.data.sampler import Draws
from jaxroot.equations.setup import Setup
from jaxroot.methods.newton import Newton
from jaxroot.methods.sgd import SGD
from jaxroot.solving.progress import Limits
from jaxroot.solving.search import find_root, warm_up
from jaxroot.solving.stochastic.pilot import Prefix
from jaxroot.theory.linearised import Linearised
from jaxroot.theory.noise import Noise

# The exact limit is found for this many parameters, from about this many numbers of the data.
_EXACT, _NUMBERS = 256, 2**20


def safe_step(setup: Setup, method: SGD) -> float | None:
    """The mean-square limit: the lesser of those at the start and at a sample's root."""
    problem = setup.problem
    if isinstance(draws := problem.source, Draws):
        problem = replace(problem, source=draws.first(draws.wanted, method.key))
    start, _ = warm_up(problem, setup.theta, Limits())
    if problem.size > _EXACT:
        # For one sample the limit is about 2/trace, and summing k of them divides it by k at most.
        diagonal = problem.by_diagonal().measure(start, "jacobian").jacobian
        trace = np.abs(times_Q(method.Q, diagonal)).sum()
        return 2 * method.divisor / (method.batch_size * trace) if trace > 0 else None
    with contextlib.closing(row_orders_over(problem.source, "shuffle", method.key)) as row_orders:
        sample = Prefix(row_orders).split(np.int32(_NUMBERS // problem.size))[0]
    part = replace(problem, source=sample)
    root = find_root(part, start, Newton(), Limits(0.1, 50))
    points = [start, root.theta] if root.ok else [start]
    limits = (_limit(method, replace(setup, problem=part, theta=theta)) for theta in points)
    return min((limit for limit in limits if limit is not None), default=None)


def _limit(method: SGD, setup: Setup) -> float | None:
    try:
        linear = Linearised.of(setup, setup.problem, method.Q)
        eigenvalues = linear.eigenvalues()
        if np.any(eigenvalues.real >= 0):
            return 0.0 if np.any(eigenvalues.real > 0) else None
        noise = Noise(setup, setup.problem, linear, eigenvalues)
        return method.divisor * noise.max_step(method.batch_size)
    except ValueError:  # H is not finite here, and the solve has a failure of its own to report
        return None
