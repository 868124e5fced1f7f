"""What a covariance needs of single rows and of groups, by products where the designs lie."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import add_up, in_float64
from jaxroot.data.cpu import by_rows, in_parallel, one_blas_thread, shares
from jaxroot.data.slab import power_of_two
from jaxroot.data.sparse import is_sparse
from jaxroot.data.tables.table import Table
from jaxroot.equations.equation import Equation, Wanted
from jaxroot.equations.host import blas
from jaxroot.equations.host.host_products import affine, before_rows, predicted, row_stage
from jaxroot.equations.predictors.products import Stages

_BLOCK = 2**21  # numbers of the data that are worked on at a time
_MOST_TERMS = 512  # numbers in all the terms, for each of which Λ is evaluated


def sums_by_group(
    equation: Equation, table: Table, theta: Array, ways: Sequence[tuple[Array, int]]
) -> list[tuple[Array, Array]] | None:
    """Each group's Σ w and Σ w·H, for each way's codes and number of groups.

    None unless H has linear predictors, and the sums take less room than a block of rows.
    """
    if not equation.suits_blas:
        return None
    form = equation.stages.form
    width = sum(math.prod(term.shape) for term in form.terms)
    if width > _MOST_TERMS or width * sum(size for _, size in ways) > _BLOCK:
        return None
    betas, shared = before_rows(equation, theta)
    wanted = Wanted(False, False, False, False, equation.dtype)
    step = power_of_two(_BLOCK // max(table.row_size, equation.value_width))

    def add(rows: slice) -> list[Array]:
        part = table[rows]
        leaves, read = predicted(form, part, betas)
        found = row_stage(equation, shared, read, wanted, len(table))[0]
        ones = np.ones((len(part), 1))
        weight = blas.product(ones[:, 0], part.weight)[:, None]
        terms = [(leaves.get(t.design, ones), c) for t, c in zip(form.terms, found, strict=True)]
        return [
            np.hstack([_totals(x, weight * c, codes[rows], size) for x, c in [(ones, 1), *terms]])
            for codes, size in ways
        ]

    def add_run(run: range) -> list[Array]:
        return add_up(add(slice(start, min(start + step, run.stop))) for start in run[::step])

    with one_blas_thread():
        totals = add_up(in_parallel(add_run, shares(len(table), table.row_size)))
    h, times_L = affine(equation.stages, theta)
    matrix = np.vstack(in_float64([h, times_L(np.eye(width, dtype=theta.dtype))]))
    return [(total[:, 0], total @ matrix) for total in totals]


def row_products(
    equation: Equation, theta: Array, left: Array, right: Array
) -> Callable[[Table, int], list[Array]]:
    """A function that gives each row's uᵀΩv, for each line u of `left` and v of `right`."""
    form, (betas, shared) = equation.stages.form, before_rows(equation, theta)
    found = by_rows(_along, (equation.stages, theta), (left, right), among=1)
    direct, pulls, bends, moves = jax.tree.map(lambda x: np.moveaxis(x, 0, -1), found)
    wanted = Wanted(False, True, False, False, equation.dtype)

    def times(design: blas.Design, stack: Array) -> Array:
        """With the rows on the last axis, where NumPy's loops are quick."""
        flat = stack.reshape(len(stack), -1).T
        return (flat if design is None else flat @ design.T).reshape(*stack.shape[1:], -1)

    @one_blas_thread()
    def of_table(table: Table, among: int) -> list[Array]:
        leaves, rows = predicted(form, table, betas)
        coefficients, _, slopes = row_stage(equation, shared, rows, wanted, among)
        changes = [
            times(leaves.get(p.design), x) for p, x in zip(form.predictors, moves, strict=True)
        ]
        found = np.repeat(direct[:, None], len(table), axis=1)
        for term, c, own, pull, bend in zip(
            form.terms, coefficients, slopes, pulls, bends, strict=True
        ):
            pulled = times(design := leaves.get(term.design), pull)
            for slope, change in zip(own, changes, strict=True):
                if slope is not None:
                    found += np.einsum("mpn,nmk,kpn->pn", pulled, slope, change)
            if bend.any():
                found += np.einsum("mpn,nm->pn", times(design, bend), c)
        return [found.T]

    return of_table


def _along(at: tuple[Stages, Array], pair: tuple[Array, Array]) -> PyTree:
    """Where uᵀH = h + Σ pull·term: the slope of h along v, the pulls, their slopes, and β's."""
    (stages, theta), (u, v) = at, pair
    zeros = [np.zeros(term.shape, theta.dtype) for term in stages.form.terms]
    parts = jax.value_and_grad(lambda terms, at: u @ stages.assemble(at, terms))
    (_, pulls), (direct, bends) = jax.jvp(lambda at: parts(zeros, at), (theta,), (v,))
    return direct, pulls, bends, jax.jvp(stages.betas, (theta,), (v,))[1]


def _totals(design: Array, values: Array, codes: Array, size: int) -> Array:
    """Each group's Σ x ⊗ values, as a row."""
    starts = np.arange(len(codes) + 1)
    pickers = (scipy.sparse.csc_array((v, codes, starts), (size, len(codes))) for v in values.T)
    parts = (picker @ design for picker in pickers)
    dense = [part.toarray() if is_sparse(part) else part for part in parts]
    return np.stack(dense, axis=-1).reshape(size, -1)
