"""Intervals that a single pass brings with it: by plug-in, and by random scaling."""

import functools
import math
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxroot.equations.parameters import Layout
from jaxroot.methods.base import check_level
from jaxroot.numerics.control import is_traced, on_host

if TYPE_CHECKING:
    from jaxroot.solving.solution import Solution

_SANDWICH = "Use jaxroot.sandwich(H, data, solution)."


def cov(solution: "Solution") -> Array:
    """The plug-in covariance of the estimate, in `ravel_pytree` order."""
    return _note(solution, "cov")


def stderr(solution: "Solution") -> Any:
    """The plug-in standard errors, with the structure of θ."""
    return _layout(solution).unflatten(_stderr(solution))


def interval(solution: "Solution", level: float = 0.95, kind: str | None = None) -> tuple[Any, Any]:
    """Each parameter's lower and upper limits, as two pytrees with the structure of θ.

    `kind` is "plug-in" or "random-scaling"; by default the first, if the run offers it. Under `jit`
    or `vmap` a run that offers no interval gives NaN.
    """
    check_level(level)
    if kind is None:
        only_scale = "random_scale" in solution._notes and "cov" not in solution._notes
        kind = "random-scaling" if only_scale else "plug-in"
    if kind == "plug-in":
        half = -NormalDist().inv_cdf((1 - float(level)) / 2) * _stderr(solution)
    elif kind == "random-scaling":
        half = random_scaling_quantile(float(level)) * on_host(_note(solution, "random_scale"))
    else:
        raise ValueError(f"`kind` must be 'plug-in' or 'random-scaling', not {kind!r}.")
    halves = _layout(solution).unflatten(half)
    lower = jax.tree.map(lambda theta, half: on_host(theta) - on_host(half), solution.theta, halves)
    upper = jax.tree.map(lambda theta, half: on_host(theta) + on_host(half), solution.theta, halves)
    return jax.device_put((lower, upper))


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


def interval_notes(method: Any, state: Any, check: Any, once: Any, ok: Any) -> dict[str, Any]:
    """What a solution keeps of a run of SGD. It read its rows `once`, or else nothing is valid."""
    if state.average is None:
        return {}
    return _notes(state.average, check.cov, check.n, method.batch_size, once, ok)


@jax.jit
def _notes(average: Any, V: Any, n: Array, k: int, once: Array, ok: Array) -> dict[str, Any]:
    updates = average.count.real(average.mean.dtype)
    valid = jnp.where(once & ok & (updates > 1), 1, jnp.nan)
    notes = {"single_pass": once, "random_scale": valid * average.random_scale()}
    return notes if V is None else notes | {"cov": valid * V / jnp.minimum(k * updates, n)}


def _note(solution: "Solution", name: str) -> Array:
    notes = solution._notes
    if "single_pass" not in notes:
        raise ValueError(
            f"Only OnePass and one averaged epoch of SGD bring their own intervals. {_SANDWICH}"
        )
    if name not in notes:
        raise ValueError(
            "Random scaling needs the iterates of averaged SGD. OnePass has plug-in intervals."
            if name == "random_scale"
            else "There are too many parameters for a covariance matrix. Use "
            "`interval(kind='random-scaling')`, or jaxroot.sandwich for chosen parameters."
        )
    if is_traced(notes) or np.ndim(notes["single_pass"]):
        return notes[name]
    if not solution.ok:
        raise ValueError(f"A run that found no root has no intervals. {solution.message}")
    if not notes["single_pass"]:
        raise ValueError(
            "This run used some rows more than once, and then plug-in and random-scaling intervals "
            f"are too narrow. {_SANDWICH} For a single pass, give SGD `epochs=1`."
        )
    if np.isnan(notes[name]).any():
        raise ValueError(
            "This run kept too little of its path for an interval: nearly all of it was burn-in, "
            f"or its updates were sparse. {_SANDWICH}"
        )
    return notes[name]


def _stderr(solution: "Solution") -> Any:
    matrix = on_host(cov(solution))
    return abs(matrix.diagonal(axis1=-2, axis2=-1)) ** 0.5


def _layout(solution: "Solution") -> Layout:
    """Of one θ, though the solution may be a batch from `vmap`."""
    leaves, tree = jax.tree.flatten(solution.theta)
    batched = np.ndim(solution.residual)
    return Layout(tree, tuple(leaf.shape[batched:] for leaf in leaves), leaves[0].dtype)
