"""The one rule that says when G is zero."""

from typing import Any, NamedTuple

import numpy as np

from jaxroot.methods.base import View
from jaxroot.numerics.arrays import Array, xp
from jaxroot.numerics.floats import epsilon, ratio


class Nearness(NamedTuple):
    residual: Array
    within_tol: Array
    at_rounding: Array  # no θ that floats can hold would do better
    near_rounding: Array  # good enough, if H turns out too noisy to do better
    exact: Array  # some equation holds in every row, so standard errors cannot measure it


def nearness(
    view: View, n: Array, start: Array, tol: Any, deterministic: bool, stride: int = 1
) -> Nearness:
    """The residual is √(n·GᵀΣ⁻¹G/d), or with no data the Newton step relative to θ.

    Σ may come from one row in every `stride`.
    """
    theta, value, _ = view.point
    eps, d = epsilon(theta), theta.size
    noise, error = rounding(view, start), xp.abs(value)
    exact = (view.scatter.spread <= 4 * noise) & (error <= noise)
    if deterministic:
        residual = xp.max(ratio(xp.abs(view.jacobian.newton(value)), _size(theta, start)))
        limit, plausible = eps**0.75 if tol is None else tol, np.bool_(True)
    else:
        residual = xp.sqrt(n / d) * view.scatter.length(xp.where(exact, 0, value))
        # A single separated row keeps the residual above 1/√d, however far θ runs.
        cap = 0.5 / (d * stride) ** 0.5
        limit = xp.minimum(default_tol(n, eps) if tol is None else tol, cap)
        plausible = (residual <= min(0.01, cap)) | xp.all(error <= 64 * noise)
    known = xp.all(xp.isfinite(noise))
    return Nearness(
        residual,
        within_tol=residual <= limit,
        at_rounding=known & xp.all(error <= noise),
        near_rounding=known & plausible & xp.all(error <= noise / (4 * eps**0.5)),
        exact=xp.any(exact) | deterministic,
    )


def default_tol(n: Array, eps: float) -> Array:
    return xp.maximum(1e-8 if eps < 1e-10 else 1e-4, 4 * eps * xp.sqrt(n))


def rounding(view: View, start: Array) -> Array:
    """How much of each G is rounding: of θ itself, and of the sum over rows."""
    theta = view.point.theta
    return 4 * epsilon(theta) * (view.jacobian.bound(_size(theta, start)) + view.scatter.spread)


def _size(theta: Array, start: Array) -> Array:
    # A root at zero has no size of its own.
    return xp.abs(theta) + epsilon(theta) ** 0.5 * xp.abs(start)
