"""Intervals that a single pass brings with it: by plug-in, and by random scaling."""

import functools
import math

import numpy as np
import scipy

from jaxroot.core.arrays import Array, xp
from jaxroot.core.control import known
from jaxroot.methods.averaging import Average
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.nearness import Check
from jaxroot.solving.status import Intervals

_SANDWICH = "Use jaxroot.sandwich(H, data, solution)."


@functools.lru_cache
def random_scaling_quantile(level: float) -> float:
    """The q that the statistic exceeds in size with probability 1 − level.

    That probability is (2/π)·∫ √(u/sinh u) dφ from 0 to π/2, with u = q/sin φ.
    """
    nodes, weights = np.polynomial.legendre.leggauss(400)
    sines = np.sin((nodes + 1) * math.pi / 4)

    def tail(q: float) -> float:
        u = q / sines
        return weights @ (np.sqrt(2 * u / -np.expm1(-2 * u)) * np.exp(-u / 2)) / 2

    return scipy.optimize.brentq(lambda q: tail(q) - (1 - level), 1e-100, 100)


def from_average(
    average: Average | None, method: Stochastic, check: Check, once: Array, ok: Array
) -> Intervals | None:
    """What is kept of a run of SGD. It read its rows `once`, or else nothing is valid."""
    if average is None:
        return None
    updates, V = average.count.real(average.mean.dtype), check.cov
    valid = xp.where(once & ok & (updates > 1), 1, np.nan).astype(updates.dtype)
    cov = None if V is None else valid * V / xp.minimum(method.batch_size * updates, check.n)
    in_order = np.True_ if method.order == "cycle" else None
    return Intervals(np.True_ & once, cov, valid * average.random_scale(), in_order)


def default_kind(intervals: Intervals | None) -> str:
    """Σ leaves out the covariances between rows, which the path of the iterates takes in."""
    needs_path = intervals and (intervals.cov is None or intervals.in_order is not None)
    return "random-scaling" if needs_path else "plug-in"


def offered(intervals: Intervals | None, name: str, failure: str) -> Array:
    """One part of `intervals`, or an error that says why there is none."""
    if intervals is None:
        raise ValueError(
            f"Only OnePass and one averaged epoch of SGD bring their own intervals. {_SANDWICH}"
        )
    if failure:
        raise ValueError(f"A run that found no root has no intervals. {failure}")
    if (part := getattr(intervals, name)) is None:
        raise ValueError(
            "Random scaling needs the iterates of averaged SGD. OnePass has plug-in intervals."
            if name == "random_scale"
            else "There are too many parameters for a covariance matrix. Use "
            "`interval(kind='random-scaling')`, or jaxroot.sandwich for chosen parameters."
        )
    if known(intervals) is None or np.ndim(intervals.single_pass):
        return part
    if not intervals.single_pass:
        raise ValueError(
            "This run used some rows more than once, and then plug-in and random-scaling intervals "
            f"are too narrow. {_SANDWICH} For a single pass, give SGD `epochs=1`."
        )
    if np.isnan(part).any():
        raise ValueError(
            "This run kept too little of its path for an interval: nearly all of it was burn-in, "
            f"or its updates were sparse. {_SANDWICH} If rows depend on their neighbours, give it "
            "`lags`."
        )
    return part
