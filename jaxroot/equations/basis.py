"""A problem in other parameters, θ = B·φ, whose root gives that of the one in hand.

With a ridge penalty the root lies in the span of the rows, and a lasso needs only the columns that
it keeps. An intercept makes up for moving any column. Where A = −XᵀDX loses every digit, B makes
the design orthogonal.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jax import lax

from jaxroot.core.arrays import (
    Array,
    DType,
    all_finite,
    epsilon,
    or_one,
    put,
    solve_lower,
    solve_upper,
    xp,
)
from jaxroot.core.checks import WIDE
from jaxroot.core.control import Driver, frozen, in_float64, possibly, select, surely
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.data.memory import Arrays, place
from jaxroot.data.opening import Opened
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.data.source import Rows
from jaxroot.data.sparse import CSR, Sparse, dense, is_sparse, round_up
from jaxroot.data.tables.table import Table, row_dtype, sparse_view
from jaxroot.equations.base import Structure
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up_opened

_FEW_ROWS = 1024  # for which a dense solve takes under a second
_GAIN = 0.8  # the largest share of the columns that is worth copying out
# Within these, a sparse design's Gram matrix is quicker to form and factor than to iterate on.
_FEW_COLUMNS, _FEW_PRODUCTS = 200, 2e6
_FAR = 16  # standard deviations from zero
_SAMPLE = 256  # rows to judge that by
# Without a design to transform, a pass holds each row's whole Jacobian.
_MOST_PARAMETERS = 256
# Putting each of those in the basis costs d³, which up to this many is worth a digit more.
_FEW_PARAMETERS = 32
QR_PASSES = 3  # one for each round


class Subspace(NamedTuple):
    setup: Setup
    widen: Callable[[Array], Array] = lambda flat: flat  # from a flat φ to a flat θ
    places: Array = np.arange(0)  # in θ of the entries of φ, if B only picks columns

    def narrow(self, flat: Array) -> Array:
        """Those entries of a flat θ. Any others of φ are padding."""
        return np.pad(flat[self.places], (0, self.setup.theta.size - len(self.places)))


def used_columns(setup: Setup) -> Subspace | None:
    """B picks out the columns of a wide sparse design that some row, or the start, uses."""
    if not is_sparse(X := _design(setup)) or not setup.problem.diagonal:
        return None
    used = by_column(setup, setup.theta).any(axis=1)
    used[X.indices] = True
    kept = np.flatnonzero(used)
    # A round width lets other rows share the programs.
    if (width := round_up(max(len(kept), WIDE + 1))) > _GAIN * len(used):
        return None
    places = np.empty(len(used), X.indices.dtype)
    places[kept] = np.arange(len(kept))
    parts = X.data, places.take(X.indices), X.indptr
    return _on_columns(setup, sparse_view(type(X), parts, (X.shape[0], width)), kept)


def has_many_columns(setup: Setup) -> bool:
    """Whether a lasso gains by working on a few of them at a time."""
    problem = setup.problem
    if not isinstance(source := problem.source, Rows) or source.driver is Driver.TRACED:
        return False
    if isinstance(source.table.leaves[0], Sparse) or not setup.model.on_columns(np.arange(0), 0):
        return False
    most = _FEW_COLUMNS if problem.equation.sparse[0] else min(source.rows, WIDE)
    return problem.size > max(most, _FEW_COLUMNS)


def working_set(setup: Setup, scores: Array, least: int) -> Subspace:
    """B picks out at `least` so many columns: those whose parameters have the highest scores."""
    X, memory = next(setup.problem.source.parts()).table.leaves[0], setup.problem.source.memory
    # Each width is traced anew, which costs more than a few hundred spare columns do.
    width = min(power_of_two(2 * least - 1) if least < 512 else round_up(least), X.shape[1])
    kept = np.sort(np.argpartition(by_column(setup, scores).max(axis=1), -width)[-width:])
    if not is_sparse(X):
        design = X[:, kept]
    elif "columns" in memory:
        design = memory["columns"][:, kept].tocsr()
    else:
        design = memory.setdefault("columns", X.tocsc())[:, kept].tocsr()
    model = setup.model.on_columns(kept, width)
    assert model is not None
    found = _on_columns(replace(setup, model=model), design, kept)
    if is_sparse(design) and (width > 2 * _FEW_COLUMNS or width * design.nnz > _FEW_PRODUCTS):
        return found._replace(setup=replace(found.setup, problem=found.setup.problem.by_diagonal()))
    return found


def by_column(setup: Setup, flat: Array) -> Array:
    """The entries of a flat θ that are slopes, with a row for each column of the design."""
    rows = flat.reshape(setup.layout.shapes[0][0], -1)
    return rows[len(rows) - setup.data.schema.shapes[0].size :]


def row_span(setup: Setup) -> Subspace | None:
    """B = XᵀL⁻ᵀ, where XXᵀ = LLᵀ. That squares the condition, so its root is only a start."""
    X = _design(setup)
    if X is None or X.ndim != 2 or X.shape[0] > _FEW_ROWS or X.shape[1] < max(4 * X.shape[0], 256):
        return None
    X, n = X.astype(setup.layout.dtype, copy=False), X.shape[0]
    gram = dense(X @ X.T)
    sizes = np.diagonal(gram)
    factor = xp.linalg.cholesky(gram + np.diag(np.where(sizes > 0, 8 * epsilon(gram) * sizes, 1)))
    if not all_finite(factor):
        return None

    design = np.pad(factor * (sizes > 0), [(0, 0), (0, round_up(max(n, 32)) - n)])
    narrow = _on_design(setup, design)

    def widen(phi: Array) -> Array:
        own = by_column(narrow, phi)
        slopes = X.T @ solve_upper(factor.T, own[:n])
        return np.append(phi[: phi.size - own.size], slopes)

    return Subspace(narrow, widen)


class Centring(NamedTuple):
    """The problem with its far columns, such as a year, moved to zero.

    Beside an intercept, such a column leaves A too few digits to step by. Moving it changes only
    the intercept, so the penalties and the bounds of the slopes stay as they are.
    """

    problem: Problem
    shift: Array
    slopes: slice

    @classmethod
    def of(cls, problem: Problem, slopes: tuple[int, int | None] | None) -> "Centring | None":
        """None if no column is far."""
        if not slopes:
            return None
        X = next(problem.source.parts()).table.leaves[0]
        if (
            isinstance(X, Sparse)
            or X.dtype == bool
            or not possibly((shift := _far(frozen(X))).any())
        ):
            return None

        def moved(table: Table) -> Table:
            X, *rest = table.leaves
            if not is_sparse(X):
                return replace(table, leaves=[X[:] - shift, *rest])
            ones = scipy.sparse.csr_array(np.ones((len(table), 1), shift.dtype))
            return replace(table, leaves=[X - ones @ scipy.sparse.csr_array(shift[None]), *rest])

        return cls(replace(problem, source=problem.source.map(moved)), shift, slice(*slopes))

    def inward(self, theta: Array) -> Array:
        return self._moved(theta, 1)

    def outward(self, theta: Array) -> Array:
        return self._moved(theta, -1)

    def _moved(self, theta: Array, sign: int) -> Array:
        outputs, exact = self.slopes.start, in_float64(theta)
        change = sign * (self.shift @ exact[self.slopes].reshape(-1, outputs))
        return (exact + xp.pad(change, (0, len(theta) - outputs))).astype(theta.dtype)


def _far(X: Array) -> Array:
    """A typical value of each far column, and zero for the others."""
    n, stride = X.shape[0], max(X.shape[0] // _SAMPLE, 1)
    if is_sparse(X):  # only a full column can move and leave X as sparse
        shift, full = (
            np.zeros(X.shape[1], row_dtype(X.dtype)),
            np.flatnonzero(np.bincount(X.indices) == n),
        )
        shift[full] = _far(X[::stride][:, full].toarray())
        return shift
    some = (some := X[::stride]).reshape(len(some), -1).astype(row_dtype(X.dtype))
    return xp.where(xp.abs(some[0]) > _FAR * xp.std(in_float64(some), axis=0), some[0], 0)


def _design(setup: Setup) -> "Array | CSR | None":
    source, is_linear = setup.problem.source, setup.model.first_slope() is not None
    return source.table.leaves[0] if is_linear and isinstance(source, Arrays) else None


def _on_columns(setup: Setup, design: Array, kept: Array) -> Subspace:
    """`design` holds the `kept` columns, and then perhaps columns of zeros."""
    inner, slopes = _on_design(setup, design), by_column(setup, setup.theta)
    first, outputs = setup.theta.size - slopes.size, slopes.shape[1]
    places = np.append(np.arange(first), first + outputs * kept[:, None] + np.arange(outputs))

    def widen(flat: Array) -> Array:
        whole = np.zeros(setup.theta.size, flat.dtype)
        whole[places] = flat[: len(places)]
        return whole

    found = Subspace(inner, widen, places)
    return found._replace(setup=replace(inner, theta=found.narrow(setup.theta)))


def _on_design(setup: Setup, design: Array) -> Setup:
    table, old = next(setup.problem.source.parts()).table, setup.data.schema
    schema = replace(
        old,
        shapes=(jax.ShapeDtypeStruct(design.shape[1:], design.dtype), *old.shapes[1:]),
        sparse=(is_sparse(design), *old.sparse[1:]),
        columns=(None, *old.columns[1:]),
    )
    table = replace(table, leaves=[design, *table.leaves[1:]], schema=schema)
    source = place(table, setup.layout.dtype, Driver.HOST)
    rows, *outputs = setup.layout.shapes[0]
    start = np.zeros((rows - old.shapes[0].size + design.shape[1], *outputs), setup.layout.dtype)
    return set_up_opened(setup.model, Opened(schema, lambda *_: source), start)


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
        batch = batch._replace(leaves=batch.dense)
        return jax.jacfwd(self.value, argnums=1)(batch, theta)

    def meat(self, batch: Batch, theta: Array, dtype: DType = None) -> Array:
        own = super().meat(batch, theta, dtype)
        return own + self.floor * xp.trace(own) / self.size * xp.eye(self.size, dtype=own.dtype)

    @property
    def _is_small(self) -> bool:
        return self.size <= _FEW_PARAMETERS


def can_rebase(problem: Problem) -> bool:
    is_small = problem.size <= _MOST_PARAMETERS and not problem.deterministic
    has_matrix = not problem.diagonal and bool(problem.equation.differentiated.outputs)
    return has_matrix and (problem.structure.regression is not None or is_small)


def rebase(problem: Problem, theta: Array) -> tuple[Problem, Array, Array]:
    """The problem in φ, where θ = Wφ; W, which is upper triangular; and whether it can be used.

    It can if A is definite at `theta`, by more than rounding in the data could account for. Three
    rounds of shifted Cholesky QR (Fukaya and others, 2020) are as accurate as Householder's QR, and
    need only sums over rows, so they work on any source of data.
    """
    basis, sizes = np.eye(theta.size, dtype=theta.dtype), []
    for _ in range(QR_PASSES):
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
