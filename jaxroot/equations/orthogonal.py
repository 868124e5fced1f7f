"""An equation in a basis that makes its design orthogonal, for when A = −XᵀDX loses every digit.

Three rounds of shifted Cholesky QR (Fukaya and others, 2020) are as accurate as Householder's QR,
and need only sums over rows, so they work on any source of data.
"""

from dataclasses import KW_ONLY, dataclass, replace

import jax
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, DType, put, solve_lower, solve_upper, xp
from jaxroot.core.control import select, surely
from jaxroot.core.floats import all_finite, epsilon, or_one
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.data.slab import Batch
from jaxroot.data.sparse import dense
from jaxroot.equations.base import Structure
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem

# Without a design to transform, a pass holds each row's whole Jacobian.
_MOST_PARAMETERS = 256
# Putting each of those in the basis costs d³, which up to this many is worth a digit more.
_FEW_PARAMETERS = 32
PASSES = 3  # one for each round


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Rebased(Equation):
    """With many parameters its A is Wᵀ(XᵀD(XW)), at a cost of d² for each row."""

    _: KW_ONLY
    plain: Equation
    basis: Array
    floor: Array

    @property
    def jacobian_width(self) -> int:
        return (self.rows_width if self._is_small else self.plain.value_width) * self.size

    def value(self, batch: Batch, theta: Array) -> Array:
        if self._is_small:
            return super().value(batch, theta)
        return self.plain.value(batch, self.basis @ theta) @ self.basis

    def jacobian(self, batch: Batch, theta: Array, dtype: DType = None) -> Array:
        # With d directions at once, a matrix product is far quicker than gathering entries.
        batch = batch._replace(leaves=[dense(leaf) for leaf in batch.leaves])
        return jax.jacfwd(self.value, argnums=1)(batch, theta)

    def meat(self, batch: Batch, theta: Array, dtype: DType = None) -> Array:
        own = super().meat(batch, theta, dtype)
        return own + self.floor * xp.trace(own) / self.size * xp.eye(self.size, dtype=own.dtype)

    @property
    def _is_small(self) -> bool:
        return self.size <= _FEW_PARAMETERS


def can_rebase(problem: Problem) -> bool:
    is_small = problem.size <= _MOST_PARAMETERS and not problem.deterministic
    return not problem.diagonal and (problem.structure.regression is not None or is_small)


def rebase(problem: Problem, theta: Array) -> tuple[Problem, Array, Array]:
    """The problem in φ, where θ = Wφ; W, which is upper triangular; and whether it can be used.

    It can if A is definite at `theta`, by more than rounding in the data could account for.
    """
    basis, sizes = np.eye(theta.size, dtype=theta.dtype), []
    for _ in range(PASSES):
        rebased = in_basis(problem, basis)
        slope = rebased.measure(solve_upper(basis, theta), "jacobian").jacobian
        basis, size = orthogonalise(basis, _gram(slope, problem.structure))
        sizes.append(size)
        if surely(~all_finite(basis)):
            return problem, basis, np.False_
    # Dependent columns would be "separated" by magnifying their rounding errors.
    condition = xp.linalg.norm(sizes[0][:, None] * basis, axis=0).max()
    return in_basis(problem, basis), basis, condition * epsilon(theta) < 1e-3


def _gram(slope: Array, structure: Structure) -> Array:
    """±A, made symmetric. The blocks of a stack are taken apart, since each has its own sign."""
    if not structure.blocks:
        return xp.sign(xp.trace(slope)) * (slope + slope.T) / 2
    gram = xp.zeros_like(slope)
    for block in structure.blocks:
        own = np.ix_(block.places, block.places)
        part, identity = _gram(slope[own], block.structure), np.eye(len(block.places))
        is_definite = xp.isfinite(orthogonalise(identity, part)[0]).all()
        gram = put(gram, own, xp.where(is_definite, part, identity))
    return gram


def orthogonalise(basis: Array, gram: Array) -> tuple[Array, Array]:
    """One round: a better basis from the Gram matrix in this one, and the sizes of its columns."""
    size = xp.sqrt(or_one(xp.diagonal(gram)))
    shift = 10 * len(gram) * epsilon(gram) * np.eye(len(gram), dtype=gram.dtype)
    scaled = gram / size / size[:, None]
    factor = xp.linalg.cholesky(scaled + shift)
    # The rounding in a sum over many rows can exceed that shift.
    factor = select(~all_finite(factor), lambda: xp.linalg.cholesky(scaled + 100 * shift), factor)
    return solve_lower(factor, (basis / size).T).T, size


def in_basis(problem: Problem, basis: Array, floor: float = 0.0) -> Problem:
    """Σ gains a `floor`, as a share of its mean diagonal. Only a search can do with that."""
    if problem.structure.regression is not None:
        bound = jax.tree_util.Partial(_least_squares, problem.structure.regression, basis)
    else:
        # θ = Wφ is rounded before H sees it.
        magnified = np.abs(solve_upper(basis, np.eye(len(basis)))) @ np.abs(basis)
        problem = replace(problem, noise=float(np.nan_to_num(magnified.max(), nan=1)))
        bound = jax.tree_util.Partial(_any_equation, problem.equation.function, basis)
    rebased = problem.with_function(function := trace(bound, *problem.equation.arguments))
    if problem.structure.regression is None:
        plain, least = problem.equation, basis.dtype.type(floor)
        equation = _Rebased(function, plain.sparse, plain=plain, basis=basis, floor=least)
        rebased = replace(rebased, equation=equation)
    # Hidden jumps are looked for before rebasing. Here, rounding in Wφ could pass for one.
    unique, jumps = problem.structure.unique, bool(problem.structure.jumps)
    return replace(rebased, structure=Structure(unique=unique, jumps=jumps))


def _any_equation(
    function: Traced, basis: Array, row: list[Array], phi: Array
) -> tuple[Array, ...]:
    """WᵀH(row, Wφ). The barriers keep H from being factored, which would form XᵀDX first."""
    row, phi = lax.optimization_barrier((row, phi))
    value, *loss = function.inline(row, basis @ phi)
    return lax.optimization_barrier(value @ basis), *loss


def _least_squares(
    regression: Traced, basis: Array, row: list[Array], phi: Array
) -> tuple[Array, Array]:
    x, y, penalties = regression(row, phi)
    x, theta = x @ basis, basis @ phi
    error = y - x @ phi
    value = error * x - (penalties * theta) @ basis
    return value.astype(phi.dtype), ((error**2 + penalties @ theta**2) / 2).astype(phi.dtype)
