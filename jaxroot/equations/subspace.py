"""A regression on another design, whose root gives that of the one in hand.

With a ridge penalty the root lies in the span of the rows. So for any orthonormal basis B that
holds that span, the same model on the design X·B has a root φ with θ = B·φ. A lasso needs only the
columns that it keeps, and an intercept makes up for moving any column.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, solve_lower, xp
from jaxroot.core.checks import WIDE
from jaxroot.core.control import frozen, in_float64, possibly
from jaxroot.core.floats import all_finite, epsilon
from jaxroot.data.memory import Arrays
from jaxroot.data.opening import Opened
from jaxroot.data.slab import power_of_two
from jaxroot.data.sparse import Sparse, round_up
from jaxroot.data.tables.table import Table, row_dtype, sparse_view
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up_opened

_FEW_ROWS = 1024  # for which a dense solve takes under a second
_GAIN = 0.8  # the largest share of the columns that is worth copying out
_FEW_COLUMNS = 200  # of a sparse design, whose Gram matrix is quicker to factor than to iterate on
_FAR = 16  # standard deviations from zero
_SAMPLE = 256  # rows to judge that by


class Subspace(NamedTuple):
    setup: Setup
    widen: Callable[[Array], Array]  # from a flat φ to a flat θ


def used_columns(setup: Setup) -> Subspace | None:
    """B picks out the columns of a wide sparse design that some row, or the start, uses."""
    if not scipy.sparse.issparse(X := _design(setup)) or not setup.problem.diagonal:
        return None
    theta = setup.theta.reshape(setup.layout.shapes[0])
    first = len(theta) - X.shape[1]
    used = theta[first:].reshape(X.shape[1], -1).any(axis=1)
    used[X.indices] = True
    kept = np.flatnonzero(used)
    # A round width lets other rows share the programs.
    if (width := round_up(max(len(kept), WIDE + 1))) > _GAIN * len(used):
        return None
    places = np.empty(len(used), X.indices.dtype)
    places[kept] = np.arange(len(kept))
    narrow = sparse_view(type(X), (X.data, places.take(X.indices), X.indptr), (X.shape[0], width))
    start = np.zeros_like(theta, shape=(first + width, *theta.shape[1:]))
    start[:first], start[first:][: len(kept)] = theta[:first], theta[first:][kept]

    def slopes(phi: Array) -> Array:
        wide = np.zeros((len(used), *phi.shape[1:]), phi.dtype)
        wide[kept] = phi[: len(kept)]
        return wide

    return _on_design(setup, narrow, start, slopes)


def row_span(setup: Setup) -> Subspace | None:
    """B = XᵀL⁻ᵀ, where XXᵀ = LLᵀ. That squares the condition, so its root is only a start."""
    X = _design(setup)
    if X is None or X.ndim != 2 or X.shape[0] > _FEW_ROWS or X.shape[1] < max(4 * X.shape[0], 256):
        return None
    X, n = X.astype(setup.layout.dtype, copy=False), X.shape[0]
    gram = (X @ X.T).toarray() if scipy.sparse.issparse(X) else X @ X.T
    sizes = np.diagonal(gram)
    factor = xp.linalg.cholesky(gram + np.diag(np.where(sizes > 0, 8 * epsilon(gram) * sizes, 1)))
    if not all_finite(factor):
        return None

    def slopes(phi: Array) -> Array:
        # The transposed factor is lower triangular too when read backwards.
        return X.T @ solve_lower(factor.T[::-1, ::-1], phi[:n][::-1])[::-1]

    design = np.pad(factor * (sizes > 0), [(0, 0), (0, round_up(max(n, 32)) - n)])
    return _on_design(setup, design, None, slopes)


@dataclass(frozen=True, eq=False)
class Columns:
    """Picks working sets from the design of a lasso that has many columns, or more than rows."""

    setup: Setup

    @classmethod
    def of(cls, setup: Setup) -> "Columns | None":
        problem = setup.problem
        if not isinstance(problem.source, Arrays) or not setup.model.on_columns(np.arange(0), 0):
            return None
        most = _FEW_COLUMNS if problem.equation.sparse[0] else min(problem.source.rows, WIDE)
        return cls(setup) if problem.size > max(most, _FEW_COLUMNS) else None

    def restricted(
        self, problem: Problem, working: Array
    ) -> tuple[Problem, Array, Callable[[Array], Array]]:
        """On the columns that the `working` parameters have: the problem; each of its parameters'
        places in θ, or −1 for padding; and the way back to θ."""
        X, shape = problem.source.arrays.leaves[0], self.setup.layout.shapes[0]  # type: ignore[attr-defined]
        first = shape[0] - X.shape[1]
        kept = np.flatnonzero(working.reshape(shape[0], -1)[first:].any(axis=1))
        # A few round widths share the work of tracing.
        is_sparse, width = scipy.sparse.issparse(X), round_up(max(len(kept), 32))
        if is_sparse:
            width = power_of_two(2 * max(len(kept), 64) - 1)
            if (by_columns := problem.source.memory.get("columns")) is None:
                by_columns = problem.source.memory["columns"] = X.tocsc()
            design = by_columns[:, kept].tocsr()
            design.resize(X.shape[0], width)
        else:
            design = np.pad(X[:, kept], [(0, 0), (0, width - len(kept))])
        model = self.setup.model.on_columns(kept, width)
        assert model is not None
        setup = replace(self.setup, problem=problem, model=model)
        narrow = _on_design(setup, design, None, lambda phi: phi).setup.problem
        # Each width would be a program of its own, so the rows' terms are left to NumPy.
        narrow = replace(narrow, usual_rows=1)
        narrow = narrow.by_diagonal() if is_sparse and narrow.size > 2 * _FEW_COLUMNS else narrow

        outputs, rows = math.prod(shape[1:]), np.concatenate([np.arange(first), first + kept])
        own = (rows[:, None] * outputs + np.arange(outputs)).ravel()

        def widen(values: Array) -> Array:
            whole = np.zeros(problem.size, values.dtype)
            whole[own] = values[: len(own)]
            return whole

        return narrow, np.pad(own, (0, narrow.size - len(own)), constant_values=-1), widen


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
            if not scipy.sparse.issparse(X):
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
    n, some = X.shape[0], X[:: max(X.shape[0] // _SAMPLE, 1)]
    if scipy.sparse.issparse(X):  # only a full column can move and leave X as sparse
        shift, full = (
            np.zeros(X.shape[1], row_dtype(X.dtype)),
            np.flatnonzero(np.bincount(X.indices) == n),
        )
        shift[full] = _far(some[:, full].toarray())
        return shift
    some = some.reshape(len(some), -1).astype(row_dtype(X.dtype))
    return xp.where(xp.abs(some[0]) > _FAR * xp.std(in_float64(some), axis=0), some[0], 0)


def _design(setup: Setup) -> Array:
    source = setup.problem.source
    suits = isinstance(source, Arrays) and setup.model.first_slope() is not None
    return source.arrays.leaves[0] if suits else None  # type: ignore[attr-defined]


def _on_design(
    setup: Setup, design: Array, start: Array, slopes: Callable[[Array], Array]
) -> Subspace:
    table = setup.problem.source.arrays  # type: ignore[attr-defined]
    first = setup.layout.shapes[0][0] - setup.data.schema.shapes[0].size
    old, dtype = table.schema, setup.layout.dtype
    schema = replace(
        old,
        shapes=(jax.ShapeDtypeStruct(design.shape[1:], design.dtype), *old.shapes[1:]),
        sparse=(scipy.sparse.issparse(design), *old.sparse[1:]),
        columns=(None, *old.columns[1:]),
    )
    source = Arrays(replace(table, leaves=[design, *table.leaves[1:]], schema=schema), dtype)
    narrow = set_up_opened(setup.model, Opened(schema, lambda *_: source), start)

    def widen(flat: Array) -> Array:
        phi = np.asarray(flat).reshape(narrow.layout.shapes[0])
        rest = slopes(phi[first:])
        return (np.concatenate([phi[:first], rest]) if first else rest).reshape(-1)

    return Subspace(narrow, widen)
