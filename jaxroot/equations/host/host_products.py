"""The same sums as `products`, with the designs multiplied by BLAS or SciPy where they lie.

On a CPU those use symmetry and sparsity, read columns in any order, and need no compiling. On
many rows the row stage is compiled, which takes a sixth as long as a whole kernel does.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, all_finite, or_one
from jaxroot.core.control import add_up
from jaxroot.core.tracing.graph import Node
from jaxroot.core.tracing.interpreter import interpreted
from jaxroot.data.cpu import by_rows, in_parallel, one_blas_thread, shares
from jaxroot.data.slab import power_of_two
from jaxroot.data.tables.table import Table
from jaxroot.equations.equation import UNASKED, Equation, Sums, Wanted
from jaxroot.equations.host import blas
from jaxroot.equations.host.blas import Design
from jaxroot.equations.predictors.factoring import Factoring
from jaxroot.equations.predictors.products import PROBES, Stages, move_of_value

_BLOCK = 2**22  # numbers of the data that are worked on at a time
# Σ is put together from its terms only if it keeps this share of their size.
_KEPT = 0.01


class _Terms(NamedTuple):
    """Sums over rows, before Λ."""

    n: Array
    mass: Array
    variance_mass: Array
    nan_guard: Array
    terms: list[Array]
    loss: Array | None
    slopes: PyTree
    squares: PyTree


def sums(
    equation: Equation, tables: Iterable[Table], theta: Array, wanted: Wanted, usual_rows: int
) -> Sums | None:
    """For an equation whose `form.designs_are_leaves`. None if Σ would lose digits this way."""
    betas, shared = before_rows(equation, theta)

    def add_table(table: Table) -> _Terms:
        add = functools.partial(_add, equation, betas, shared, wanted, usual_rows or len(table))
        row_size = max(table.row_size, equation.width(wanted))
        # Each block costs O(d) too, which a sparse design's would not repay.
        step = power_of_two(max(_BLOCK, 16 * equation.size * any(equation.sparse)) // row_size)

        def add_run(run: range) -> _Terms:
            starts = range(run.start, run.stop, step)
            return add_up(add(table[start : min(start + step, run.stop)]) for start in starts)

        runs = shares(len(table), row_size if wanted.matrices else row_size // 2)
        return add_up(in_parallel(add_run, runs))

    with one_blas_thread():
        terms = add_up(map(add_table, tables))
    terms = jax.tree.map(lambda total: np.asarray(total, theta.dtype), terms)
    return _assembled(equation.stages, theta, terms, wanted.diagonal)


def _add(
    equation: Equation,
    betas: list[Array],
    shared: list[Array],
    wanted: Wanted,
    among: int,
    table: Table,
) -> _Terms:
    form = equation.stages.form
    leaves, rows = predicted(form, table, betas)
    coefficients, loss, slopes = row_stage(equation, shared, rows, wanted, among)

    weight = table.weight
    variance_weight = None if weight is None else blas.product(weight, table.sampling)
    terms = [(leaves.get(t.design), c) for t, c in zip(form.terms, coefficients, strict=True)]
    rights = [leaves.get(predictor.design) for predictor in form.predictors]

    designs = {id(x): x for x, _ in terms if wanted.diagonal and (wanted.jacobian or wanted.meat)}
    squared = {key: blas.squared(x) for key, x in designs.items()}

    def block(left: Design, slope: Array, right: Design) -> Array:
        if wanted.diagonal:
            return blas.total(squared[id(left)], weight, slope)
        return blas.block(left, weight, slope, right, wanted.dtype)

    def blocks(left: Design, row: list[Array]) -> list[Array]:
        return [
            x if x is None else block(left, x, right) for x, right in zip(row, rights, strict=True)
        ]

    def squares() -> PyTree:
        if wanted.diagonal:
            return [blas.total(squared[id(x)], variance_weight, c**2) for x, c in terms]
        first = [blas.total(x, variance_weight, c) for x, c in terms]
        return first, blas.gram(terms, variance_weight, wanted.dtype)

    def mass(weights: Array | None) -> Array:
        return np.float64(len(table)) if weights is None else weights.sum(dtype=np.float64)

    return _Terms(
        n=mass(table.count),
        mass=mass(weight),
        variance_mass=mass(variance_weight),
        nan_guard=np.float64(0 if all(map(all_finite, rows[1])) else np.nan),
        terms=[blas.total(x, weight, c) for x, c in terms],
        loss=mass(blas.product(loss, weight)) if wanted.loss else None,
        slopes=[blocks(x, row) for (x, _), row in zip(terms, slopes, strict=True)]
        if wanted.jacobian
        else None,
        squares=squares() if wanted.meat else None,
    )


def linearised(
    equation: Equation, table: Table, theta: Array, usual_rows: int
) -> Callable[[Array], Array]:
    """v ↦ A·v. Each row's slopes are found once, so a product only multiplies the designs."""
    form, (betas, shared) = equation.stages.form, before_rows(equation, theta)
    leaves, rows = predicted(form, table, betas)
    wanted = Wanted(False, True, False, False, theta.dtype)
    coefficients, _, slopes = row_stage(equation, shared, rows, wanted, usual_rows or len(table))
    weight = blas.product(np.ones(len(table)), table.weight)
    weight = (weight / weight.sum()).astype(theta.dtype)
    totals = [blas.totalling(leaves.get(term.design)) for term in form.terms]
    rights = [leaves.get(predictor.design) for predictor in form.predictors]
    slopes = jax.tree.map(lambda slope: weight[:, None, None] * slope, slopes)
    means = [total(weight[:, None] * c) for total, c in zip(totals, coefficients, strict=True)]

    def product(vector: Array) -> Array:
        pairs = zip(rights, _moves_of_betas(equation, theta, vector), strict=True)
        etas = [move.reshape(1, -1) if x is None else blas.times(x, move) for x, move in pairs]
        moves = []
        for total, mean, row in zip(totals, means, slopes, strict=True):
            own = [
                blas.each_times(s, eta) for s, eta in zip(row, etas, strict=True) if s is not None
            ]
            moves.append(total(functools.reduce(np.add, own)) if own else 0 * mean)
        return interpreted(move_of_value)((equation.stages, theta, means), (vector, moves))

    return product


def predicted(
    form: Factoring, table: Table, betas: list[Array]
) -> tuple[dict[Node | None, Array], PyTree]:
    """The table's leaves by node; and what the row stage reads: each η, and the other leaves."""
    leaves: dict[Node | None, Array] = dict(zip(form.row, table.leaves, strict=True))
    etas = [blas.predictor(leaves[x.design], b) for x, b in zip(form.dots, betas, strict=True)]
    return leaves, (etas, [leaves[node] for node in form.row_leaves])


@interpreted
def _moves_of_betas(equation: Equation, theta: Array, vector: Array) -> list[Array]:
    return jax.jvp(equation.stages.betas, (theta,), (vector,))[1]


def row_stage(
    equation: Equation, shared: list[Array], rows: PyTree, wanted: Wanted, among: int
) -> PyTree:
    """Each row's c, loss and slopes, where `rows` are its predictors and its other leaves."""
    # A loss beside the slopes, or one slope for each row, costs less than another program would.
    loss = wanted.loss or (equation.has_loss and wanted.jacobian)
    slopes = wanted.jacobian or len(equation.stages.form.terms) == equation.value_width <= 2
    width = max(equation.value_width, *(x[0].size for x in jax.tree.leaves(rows)))
    directions = sum(predictor.value.size for predictor in equation.stages.form.predictors)
    width *= min(directions, PROBES if wanted.diagonal else directions) if slopes else 1
    parts = {"form": equation.form, "loss": loss, "slopes": slopes, "diagonal": wanted.diagonal}
    return by_rows(_one_row, shared, rows, width=width, among=among, **parts)


@interpreted
def before_rows(equation: Equation, theta: Array) -> tuple[list[Array], list[Array]]:
    stages = equation.stages
    return stages.betas(theta, stages.form.dots), stages.shared(stages.form.handed_on, theta)


def _one_row(
    shared: list[Array], row: PyTree, *, form: Factoring, loss: bool, slopes: bool, diagonal: bool
) -> PyTree:
    """It has no design in it, so designs of any width share one program."""
    stages, nodes = Stages([], form), [*(dot.value for dot in form.dots), *form.row_leaves]
    given = dict(zip(form.handed_on, shared, strict=True))
    for node, leaf in zip(nodes, jax.tree.leaves(row), strict=True):
        given[node] = leaf.reshape(node.shape).astype(node.aval.dtype)
    return (
        stages.coefficients(given),
        form.graph.evaluate(form.graph.outputs[1:], given)[0] if loss else None,
        (stages.own_slopes if diagonal else stages.slopes)(given) if slopes else None,
    )


def _assembled(stages: Stages, theta: Array, sums: _Terms, diagonal: bool) -> Sums | None:
    """The terms' sums, taken through Λ."""
    mass, jacobian, meat = sums.mass, UNASKED, UNASKED
    share = 1 / or_one(mass)
    means, slopes = jax.tree.map(lambda total: total * share, (sums.terms, sums.slopes))
    if slopes is not None and diagonal:
        jacobian = mass * interpreted(Stages.diagonal)(stages, theta, means, slopes)
    elif slopes is not None:
        jacobian = mass * stages.jacobian(theta, means, slopes, _each)
    if sums.squares and diagonal:
        meat = interpreted(Stages.squares)(stages, theta, sums.squares, sums.variance_mass)
    elif sums.squares:
        meat, size = _meat(stages, theta, sums.variance_mass, *sums.squares)
        if np.any(meat.diagonal() < _KEPT * size):
            return None
    value = (mass + sums.nan_guard) * _assemble(stages, theta, means)
    return Sums(sums.n[()], mass[()], value, sums.loss, jacobian, meat)


def _meat(
    stages: Stages, theta: Array, weight: Array, first: list[Array], gram: Array
) -> tuple[Array, Array]:
    """Σ w·HHᵀ for H = h + Lz, from Σ w·z and Σ w·zzᵀ; and its diagonal if nothing cancelled."""
    flat, (h, times_L) = np.concatenate([total.ravel() for total in first]), affine(stages, theta)
    columns = times_L(np.eye(len(flat), dtype=flat.dtype))
    cross = np.outer(h, flat @ columns + weight / 2 * h)
    sizes = gram.diagonal() @ columns**2 + weight * h**2
    return times_L(times_L(gram).T) + cross + cross.T, sizes


def affine(stages: Stages, theta: Array) -> tuple[Array, Callable[[Array], Array]]:
    """h, and L times each of some rows, where H = h + Lz and z holds the terms end to end."""
    zeros = [np.zeros(term.shape, theta.dtype) for term in stages.form.terms]

    def times_L(rows: Array) -> Array:
        parts = np.split(rows, np.cumsum([term.size for term in zeros])[:-1], axis=1)
        moves = [x.reshape(-1, *term.shape) for x, term in zip(parts, zeros, strict=True)]
        still = np.broadcast_to(np.zeros_like(theta), (len(rows), theta.size))
        return _each(move_of_value, (stages, theta, zeros), (still, moves))

    return _assemble(stages, theta, zeros), times_L


_assemble = interpreted(Stages.assemble)
_each = functools.partial(by_rows, among=1)  # a few slices and sums never repay compiling
