"""Least squares in a basis that makes the design orthogonal, for when XᵀX loses every digit.

Three rounds of shifted Cholesky QR (Fukaya and others, 2020) are as accurate as Householder's QR,
and need only sums over rows, so they work on any source of data.
"""

import jax
import numpy as np

from jaxroot.core.arrays import Array, solve_lower, xp
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.graph import Traced, trace
from jaxroot.equations.problem import Problem


def rebase(problem: Problem, theta: Array) -> tuple[Problem, Array, Array]:
    """The problem in φ, where θ = Wφ; W; and whether the design has full rank.

    The problem's structure must have a `regression`.
    """
    basis, sizes = np.eye(theta.size, dtype=theta.dtype), []
    for _ in range(3):
        gram = -_in_basis(problem, basis).measure(theta, "jacobian").jacobian
        basis, size = _orthogonalise(basis, gram)
        sizes.append(size)
    rebased = _in_basis(problem, basis)
    # Dependent columns would be "separated" by magnifying their rounding errors.
    condition = xp.linalg.norm(sizes[0][:, None] * basis, axis=0).max()
    return rebased, basis, condition * epsilon(theta) < 1e-3


def _orthogonalise(basis: Array, gram: Array) -> tuple[Array, Array]:
    size = xp.sqrt(or_one(xp.diagonal(gram)))
    shift = 10 * len(gram) * epsilon(gram) * np.eye(len(gram), dtype=gram.dtype)
    factor = xp.linalg.cholesky(gram / size / size[:, None] + shift)
    return solve_lower(factor, (basis / size).T).T, size


def _in_basis(problem: Problem, basis: Array) -> Problem:
    bound = jax.tree_util.Partial(_equation, problem.structure.regression, basis)
    return problem.with_function(trace(bound, *problem.equation.arguments))


def _equation(
    regression: Traced, basis: Array, row: list[Array], phi: Array
) -> tuple[Array, Array]:
    x, y, penalties = regression(row, phi)
    x, theta = x @ basis, basis @ phi
    error = y - x @ phi
    value = error * x - (penalties * theta) @ basis
    return value.astype(phi.dtype), ((error**2 + penalties @ theta**2) / 2).astype(phi.dtype)
