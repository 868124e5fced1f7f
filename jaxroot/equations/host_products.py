"""The same sums as `products`, with the designs multiplied by SciPy or BLAS where they lie.

That is for designs that a kernel could only read from a copy: sparse ones, on which SciPy is twice
as fast as XLA, and large ones in column order, as frames are. Only the stages are compiled.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import add_up, on_host
from jaxroot.core.floats import or_one
from jaxroot.core.graph import Node
from jaxroot.core.programs import compiled
from jaxroot.data import cores
from jaxroot.data.slab import power_of_two
from jaxroot.data.table import Table, row_dtype
from jaxroot.equations.equation import Equation, Sums
from jaxroot.equations.factoring import Factoring
from jaxroot.equations.stages import Stages

_WINDOW = 2**14  # numbers of η for one call of the row stage
_BLOCK = 2**20  # numbers of a dense design that are still in cache when they are read again


class _Wanted(NamedTuple):
    loss: bool
    jacobian: bool
    scatter: bool


class _Terms(NamedTuple):
    """Sums over rows, before Λ."""

    n: Array
    mass: Array
    variance_mass: Array
    contagion: Array
    terms: list[Array]
    loss: Array
    own: PyTree
    squares: list[Array] | None


def suits(equation: Equation) -> bool:
    """Whether every design is a leaf of the row that is used in no other way."""
    if not (form := equation.form):
        return False
    designs = _designs(form)
    apart = all(node in form.row and form.only_in_products(node) for node in designs)
    sparse = (node for node, sparse in zip(form.row, equation.sparse, strict=True) if sparse)
    return apart and designs.issuperset(sparse)


def sums(equation: Equation, table: Table, theta: Array, parts: tuple[str, ...]) -> Sums:
    """The sums in `parts`, with only the diagonals of A and Σ."""
    wanted = _Wanted(*(part in parts for part in _Wanted._fields))
    betas, shared = _before(equation, theta)
    add = functools.partial(_add, equation, on_host(betas), shared, wanted)
    # Each block costs O(d) too, which a sparse design's would not repay.
    step = len(table) if any(equation.sparse) else max(_BLOCK // table.row_size, 1)

    def add_run(run: range) -> _Terms:
        starts = range(run.start, run.stop, step)
        return add_up(add(table[start : min(start + step, run.stop)]) for start in starts)

    terms = add_up(cores.in_parallel(add_run, cores.shares(len(table), table.row_size)))
    return on_host(_after(equation, theta, jax.tree.map(lambda x: _as(x, theta), terms)))


def _add(
    equation: Equation, betas: list[Array], shared: list[Array], wanted: _Wanted, table: Table
) -> _Terms:
    form = _form(equation)
    leaves = dict(zip(form.row, table.leaves, strict=True))
    etas = [_times(leaves[dot.design], b) for dot, b in zip(form.dots, betas, strict=True)]  # type: ignore[index]
    others = [leaves[node] for node in _others(form)]
    coefficients, loss, own = _in_windows(equation, shared, etas, others, wanted)

    count = np.ones(len(table)) if table.count is None else table.count
    weight = count if table.sampling is None else count * table.sampling
    variance_weight = weight if table.sampling is None else weight * table.sampling
    square = functools.cache(lambda node: leaves[node] ** 2 if node else None)

    def total(design: Array, weight: Array, values: Array) -> Array:
        values = weight[:, None] * values
        return values.sum(0, keepdims=True) if design is None else _times(design.T, values)

    terms = list(zip(form.terms, coefficients, strict=True))
    if wanted.jacobian:
        own = [
            [None if x is None else total(square(term.design), weight, x) for x in row]
            for term, row in zip(form.terms, own, strict=True)
        ]
    return _Terms(
        count.sum(),
        weight.sum(),
        variance_weight.sum(),
        sum((np.sum(0 * x) for x in others if x.dtype.kind == "f"), np.float64(0)),
        [total(leaves.get(term.design), weight, c) for term, c in terms],  # type: ignore[arg-type]
        np.sum(weight * loss) if wanted.loss else None,
        own,
        [total(square(t.design), variance_weight, c**2) for t, c in terms]
        if wanted.scatter
        else None,
    )


def _times(matrix: Array, other: Array) -> Array:
    if not scipy.sparse.issparse(matrix):
        other = other.astype(matrix.dtype, copy=False)
    return (matrix @ other[:, 0])[:, None] if other.shape[1] == 1 else matrix @ other


def _in_windows(
    equation: Equation, shared: list[Array], etas: list[Array], others: list[Array], wanted: _Wanted
) -> PyTree:
    """The row stage for any number of rows, by one program."""
    arrays = [*etas, *others]
    rows, size = len(arrays[0]), power_of_two(_WINDOW // max(x[0].size for x in arrays))

    def window(start: int) -> PyTree:
        def cut(array: Array) -> Array:
            part = array[start : start + size]
            return part if len(part) == size else np.resize(part, (size, *part.shape[1:]))

        return _on_rows(equation, shared, *jax.tree.map(cut, (etas, others)), wanted=wanted)

    found = on_host([window(start) for start in range(0, rows, size)])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *found)


@compiled
def _before(equation: Equation, theta: Array) -> tuple[list[Array], list[Array]]:
    form, stages = _form(equation), _stages(equation)
    return stages.betas(theta, form.dots), stages.shared(_handed_on(form), theta)


@compiled
def _on_rows(
    equation: Equation,
    shared: list[Array],
    etas: list[Array],
    others: list[Array],
    *,
    wanted: _Wanted,
) -> PyTree:
    form, stages = _form(equation), _stages(equation)

    def one_row(etas: list[Array], others: list[Array]) -> PyTree:
        given = dict(zip(_handed_on(form), shared, strict=True))
        given |= {
            n: x.astype(row_dtype(x.dtype)) for n, x in zip(_others(form), others, strict=True)
        }
        for (node, *_), eta in zip(form.dots, etas, strict=True):
            given[node] = eta.reshape(node.shape).astype(node.aval.dtype)
        loss = form.graph.evaluate(form.graph.outputs[1:], given)[0] if wanted.loss else None
        return (
            stages.coefficients(given),
            loss,
            stages.own_slopes(given) if wanted.jacobian else None,
        )

    return jax.vmap(one_row)(etas, others)


@compiled
def _after(equation: Equation, theta: Array, sums: _Terms) -> Sums:
    stages, mass = _stages(equation), sums.mass
    means, own = jax.tree.map(lambda total: total / or_one(mass), (sums.terms, sums.own))
    return Sums(
        sums.n,
        mass,
        mass * stages.assemble(theta, means) + sums.contagion,
        sums.loss,
        None if own is None else mass * stages.diagonal(theta, means, own),
        sums.squares and stages.squares(theta, sums.squares, sums.variance_mass),
    )


def _as(array: Array, like: Array) -> Array:
    return np.asarray(array, jnp.result_type(like))


def _form(equation: Equation) -> Factoring:
    assert equation.form
    return equation.form


def _stages(equation: Equation) -> Stages:
    return Stages(_form(equation), equation.function.constants)


def _designs(form: Factoring) -> set[Node]:
    return {part.design for part in (*form.terms, *form.dots) if part.design}  # type: ignore[attr-defined]


def _others(form: Factoring) -> list[Node]:
    """The leaves that the row stage reads."""
    return [node for node in form.row if node in form.row_stage]


def _handed_on(form: Factoring) -> list[Node]:
    """The values, the same in every row, that the row stage reads."""
    return sorted((n for n in form.row_stage if n not in form.on_row), key=lambda n: n.number)
