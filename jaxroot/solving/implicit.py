"""Derivatives of a root, by the implicit function theorem: dθ = −A⁻¹·∂G."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxroot.core.arrays import Array, PyTree, or_one, xp
from jaxroot.core.control import frozen
from jaxroot.core.members import in_turn
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.slab import on_cpu
from jaxroot.equations.jumps.smoothing import differentiable
from jaxroot.equations.problem import Problem
from jaxroot.solving.run import enter
from jaxroot.solving.status import Outcome

_BATCHED = 2e7  # products in A, up to which the members of a batch share one program


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicitly(find: Callable[..., Outcome], problem: Problem, how: PyTree) -> Outcome:
    """`find(problem, *how)`, differentiable in the problem. `how` does not move a root."""

    def run(inputs: PyTree) -> Outcome:
        return enter(find, inputs[0], *inputs[1])

    inputs = problem, how
    return jax.device_put(in_turn(run, inputs) if _suits_host(problem, how) else run(inputs))


def _suits_host(problem: Problem, how: PyTree) -> bool:
    """Whether a batch of solves is quicker one by one, with BLAS and SciPy and nothing to compile.

    One program gains only where Python's part in a step would count, as it does in SGD.
    """
    is_stochastic = any(getattr(part, "stochastic", False) for part in how)
    return on_cpu() and not (is_stochastic or problem.costs_under(_BATCHED))


@precisely
def _derivative(
    find: Callable[..., Outcome], primals: PyTree, tangents: PyTree
) -> tuple[Outcome, Outcome]:
    # Calling the decorated function again is what makes higher derivatives work.
    outcome = implicitly(find, *primals)
    theta = outcome.theta
    leaves, tree = jax.tree.flatten(primals[0])
    # Leaving out what does not move saves a tangent the size of the data.
    moves = {i: t for i, t in enumerate(jax.tree.leaves(tangents[0])) if _is_real(t)}

    def value(moved: dict[int, Array]) -> Array:
        problem = jax.tree.unflatten(tree, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])
        smooth = _smooth(problem, theta)
        if not (face := smooth.face):
            return smooth.value(theta)
        # A bound that moves takes its parameter along, which the free ones' equations feel.
        on_face = jnp.where(face.free, theta, face.kink)
        return jnp.where(face.free, smooth.value(on_face), face.kink - theta)

    # A failed solve's slopes may be NaN, and must not reach a gradient that masks that solve out.
    live = {i: jnp.where(outcome.ok, move, 0) for i, move in moves.items()}
    _, push = jax.jvp(value, ({i: leaves[i] for i in moves},), (live,))
    smooth = _smooth(primals[0], theta)
    shift = -_solve(
        smooth, theta, push, smooth.is_penalised or smooth.equation is not primals[0].equation
    )
    moved = jnp.full_like(theta, sum(jnp.sum(move) for move in moves.values()))
    shift = jnp.where(outcome.ok, shift, 0) + _nan_if_used(~outcome.ok, moved)
    return outcome, jax.tree.map(_no_tangent, outcome)._replace(theta=shift)


implicitly.defjvp(_derivative, symbolic_zeros=True)


def _smooth(problem: Problem, theta: Array) -> Problem:
    """In a region, the parameters at a kink stay there, and move only with their bounds."""
    problem = differentiable(problem, theta)
    return replace(problem, face=problem.region.face(frozen(theta))) if problem.region else problem


def _nan_if_used(failed: Array, tangent: Array) -> Array:
    """Zeros, or NaN where `failed`. In reverse mode, that is only for a cotangent that is not 0."""

    def forward(_: object, tangent: Array) -> Array:
        return jnp.where(failed, jnp.nan, jnp.zeros_like(tangent))

    def backward(_: object, cotangent: Array) -> Array:
        return jnp.where(failed & (cotangent != 0), jnp.nan, jnp.zeros_like(cotangent))

    return lax.custom_linear_solve(lambda vector: vector, tangent, forward, backward)


def _solve(problem: Problem, theta: Array, target: Array, is_unchecked: bool) -> Array:
    matrix = problem.measure(theta, "jacobian").jacobian
    if not (problem.diagonal or is_unchecked):
        # The root was certified with this A, so only its rows need scaling.
        rows = 1 / or_one(jnp.abs(frozen(matrix)).max(axis=1))
        return xp.linalg.inv(rows[:, None] * matrix) @ (rows * target)
    jacobian = problem.factor_jacobian(matrix)
    if not problem.diagonal:
        return -jacobian.newton(target) * jnp.where(jacobian.full_rank, 1, jnp.nan)

    def invert(transposed: bool, _: object, target: Array) -> Array:
        solution, converged = problem.invert(theta, target, jacobian.units, transposed)
        return jnp.where(converged, solution, jnp.nan)

    forward, backward = (functools.partial(invert, transposed) for transposed in (False, True))
    return lax.custom_linear_solve(lambda v: problem.product(theta, v), target, forward, backward)


def _is_real(tangent: Array) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _no_tangent(primal: Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(primal).to_tangent_aval())
