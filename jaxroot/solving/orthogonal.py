"""Least squares in a basis that makes the design orthogonal, for when XᵀX loses every digit.

Three rounds of shifted Cholesky QR (Fukaya and others, 2020) are as accurate as Householder's QR,
and need only sums over rows, so they work on any source of data.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxroot.equations.equation import Equation
from jaxroot.equations.graph import Traced, trace
from jaxroot.equations.problem import Problem, precisely
from jaxroot.equations.smoothing import equation_arguments
from jaxroot.numerics.floats import epsilon, or_one


@precisely
def rebase(problem: Problem, theta: Array) -> tuple[Problem, Array, Array]:
    """The problem in φ, where θ = Wφ; W; and whether the design has full rank.

    The problem needs a "regression" companion, which gives a row's (x, y, penalties).
    """
    basis, sizes = jnp.eye(theta.size, dtype=theta.dtype), []
    for _ in range(3):
        gram = -_in_basis(problem, basis).measure(theta, "jacobian").jacobian
        basis, size = _orthogonalise(basis, gram)
        sizes.append(size)
    rebased = _in_basis(problem, basis)
    # Dependent columns would be "separated" by magnifying their rounding errors.
    condition = jnp.linalg.norm(sizes[0][:, None] * basis, axis=0).max()
    return rebased, basis, condition * epsilon(theta) < 1e-3


@jax.jit
def _orthogonalise(basis: Array, gram: Array) -> tuple[Array, Array]:
    size = jnp.sqrt(or_one(jnp.diagonal(gram)))
    shift = 10 * len(gram) * epsilon(gram) * jnp.eye(len(gram), dtype=gram.dtype)
    factor = jnp.linalg.cholesky(gram / size / size[:, None] + shift)
    return solve_triangular(factor, (basis / size).T, lower=True).T, size


def _in_basis(problem: Problem, basis: Array) -> Problem:
    regression = problem.companions["regression"]
    row, theta = equation_arguments(problem.equation)
    function = trace(jax.tree_util.Partial(_equation, regression, basis), row, theta)
    return replace(problem, equation=Equation(function, problem.equation.sparse))


def _equation(
    regression: Traced, basis: Array, row: list[Array], phi: Array
) -> tuple[Array, Array]:
    x, y, penalties = regression(row, phi)
    x, theta = x @ basis, basis @ phi
    error = y - x @ phi
    value = error * x - (penalties * theta) @ basis
    return value.astype(phi.dtype), ((error**2 + penalties @ theta**2) / 2).astype(phi.dtype)
