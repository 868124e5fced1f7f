"""GMM's derivative. Each step's θ is a root of DᵀWḡ, whose W depends on the step before."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxroot.core.arrays import Array
from jaxroot.core.control import frozen
from jaxroot.equations.equation import Means
from jaxroot.inference.gmm.objective import measure_moments
from jaxroot.inference.gmm.steps import Plan, State

Weighting = Callable[[Array, Means], Array]  # the root of W, from a θ and the moments there


def attach_derivative(plan: Plan, start: Array, end: State) -> State:
    """`end`, which was found from frozen inputs, as a function of the plan's live ones."""
    measure = functools.partial(measure_moments, plan.objective)
    efficient = functools.partial(plan.efficient_weight, kept=end.kept)

    def scaled(_: Array, means: Means) -> Array:
        return plan.first_weight(means, end.kept)

    def step(weighting: Weighting, before: Array, root: Array, exact: Array) -> tuple[Array, Array]:
        """With no θ `before`, W was renewed until it was that of the root itself."""
        fixed = None if before is None else weighting(before, measure(before))

        def slope(theta: Array) -> Array:
            means = measure(theta)
            whiten = weighting(theta, means) if fixed is None else fixed
            return ((whiten @ means.value) @ (whiten @ means.jacobian)).astype(theta.dtype)

        def undo(linear: Callable[[Array], Array], target: Array) -> Array:
            inverse = jnp.linalg.inv(jax.jacfwd(linear)(jnp.zeros_like(root)))
            return jnp.where(exact, inverse, jnp.nan) @ target

        theta = lax.custom_root(slope, root, lambda _, known: known, undo)
        return theta, weighting(theta, measure(theta)) if fixed is None else fixed

    if plan.steps == "iterate":
        theta, whiten = step(efficient, None, end.theta, True)
    else:
        theta, whiten = step(scaled, start if plan.one_round else None, end.path[0], end.scaled)
        for root in end.path[1:]:
            theta, whiten = step(efficient, theta, root, True)
    whiten = end.whiten + (whiten - frozen(whiten))
    return end._replace(theta=theta, means=measure(theta), whiten=whiten)
