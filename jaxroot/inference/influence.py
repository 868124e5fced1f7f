"""Each row's influence on θ.

Rows come a block at a time, so that no source is ever held whole. A large block stays on an
accelerator, padded with rows whose count is 0 and whose index is −1.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, put, xp
from jaxroot.core.control import in_float64, on_device
from jaxroot.core.devices import fused, stays
from jaxroot.data.cpu import by_rows, in_parallel, shares
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.data.source import Source, fold_with
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table, row_dtype
from jaxroot.equations.equation import Equation
from jaxroot.equations.host.host_groups import row_products
from jaxroot.equations.problem import Problem
from jaxroot.inference.algebra import runs

HELD = 2**20  # numbers in each array of the units that are worked on at once
_FEW_NUMBERS = 2**21  # in a pass that takes NumPy less time than XLA takes to compile it
_ONCE = 64  # times as many rows are few for a pass that is made once as for a solver's


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Influence:
    """ψ = (bread·H − centre)·w/Σw in each row. With −A⁻¹ for bread, θ's error is about Σψ."""

    problem: Problem
    theta: Array
    bread: Array
    mass: Array  # Σw
    smooth: Equation | None = None  # the equation whose Jacobian is Ω, if H jumps
    centre: Array | None = None

    def rows(self) -> Iterator[Batch]:
        """Each row's ψ, in order. A row with a frequency has that of one of its copies."""
        return map(fetched, self.blocks())

    def blocks(self) -> Iterator[Batch]:
        """The same for sums, to which padding adds nothing."""
        problem, equation, bread = self.problem, self.problem.equation, self.bread
        is_wide, size = problem.diagonal, len(bread)
        width = equation.value_width * size if is_wide else max(equation.rows_width, size)

        def on_table(table: Table, among: int) -> list[Array]:
            return [on_each_row(_value, (equation, self.theta), table, width, among) @ bread.T]

        function = _pulled_back if is_wide else _times_bread
        on_batch = Partial(function, equation, self.theta, on_device(bread, self.theta.dtype))
        is_few = not is_wide and (problem.source.rows or np.inf) * width <= _FEW_NUMBERS
        for block in row_blocks(problem.source, on_table if is_few else None, on_batch, width):
            yield block._replace(leaves=[_weighted(block, self.centre, self.mass)])

    def products(self, left: Array, right: Array) -> Iterator[Batch]:
        """Each row's uᵀΩv, for each line u of `left` and v of `right`. No dense row is formed."""
        equation, theta = self.smooth or self.problem.equation, self.theta
        given = equation, theta, left.astype(theta.dtype), right.astype(theta.dtype)
        by_blas = equation.suits_blas and self.problem.source.tables()
        on_table = row_products(*given) if by_blas else None
        width = 4 * len(left) * equation.value_width
        return row_blocks(self.problem.source, on_table, Partial(_row_products, *given), width)

    def product(self, weights: Array, vector: Array) -> Array:
        """Σ weight·Ω·vector/Σw."""
        equation, dtype = self.smooth or self.problem.equation, self.theta.dtype
        step = Partial(_add_product, equation, self.theta, vector.astype(dtype))
        given = weights.astype(dtype), (self.theta.shape,), equation.value_width
        return fold_with(self.problem.source, step, *given)[0] / self.mass


def sampling_of(block: Batch) -> Array:
    """Each row's sampling weight, which is zero if the row is absent."""
    sampling = xp.ones_like(block.count) if block.sampling is None else block.sampling
    return xp.where(block.count > 0, sampling, 0)


def fetched(block: Batch) -> Batch:
    """On the host, and without its padding."""
    own = np.flatnonzero(block.index >= 0)
    return _trimmed(block[:3], slice(own[0], own[-1] + 1), block.index[own])


def _trimmed(found: PyTree, own: slice, index: Array) -> Batch:
    return Batch._make([*jax.tree.map(lambda x: x[own], in_float64(found)), index])


@fused
def _weighted(block: Batch, centre: Array | None, mass: Array) -> Array:
    values = block.leaves[0] if centre is None else block.leaves[0] - centre
    return values * (sampling_of(block) / mass)[:, None]


def row_blocks(
    source: Source,
    on_table: Callable[[Table, int], list[Array]] | None,
    on_batch: Callable[[Batch], list[Array]],
    width: int,
    chosen: Array | None = None,
) -> Iterator[Batch]:
    """A function of the `chosen` rows, or of all, as batches whose `index` is among all the rows.

    `on_table` serves rows that are NumPy's, and is told how many it will be given.
    """

    def block(whole: Table, own: Array, first: int, span: slice) -> Batch:
        assert on_table
        table = whole[span if chosen is None else own[span]]
        count = np.ones(len(table)) if table.count is None else table.count
        found = on_table(table, len(own)), count, table.sampling
        return Batch._make([*in_float64(found), first + own[span]])

    first = 0
    for part in source.parts():
        own = np.arange(part.rows) if chosen is None else chosen - first
        own = own if source.rows else own[(own >= 0) & (own < part.rows)]
        if on_table and part.tables():
            spans = list(runs(len(own), power_of_two(HELD // width)))
            work = functools.partial(block, part.table, own, first)
            for some in runs(len(spans), len(shares(len(own), width))):
                yield from in_parallel(work, spans[some])
        elif len(own):
            rows = part if chosen is None else part.subset(own)
            for span, used, found in rows.blocks(Partial(_with_weights, on_batch), width):
                if chosen is None and stays(found):
                    index = put(np.full(len(found[1]), -1), used, first + own[span])
                    yield Batch(found[0], found[1] * (index >= 0), found[2], index)
                else:
                    yield _trimmed(found, used, first + own[span])
        first += part.rows


def on_each_row(
    function: Callable[..., PyTree],
    shared: PyTree,
    table: Table,
    width: int,
    among: int,
    **fixed: int,
) -> PyTree:
    """`function(shared, row)` for each row. NumPy runs it unless compiling would be repaid."""
    rows = [np.asarray(dense(x)) for x in table.leaves]
    rows = [x.astype(row_dtype(x.dtype), copy=False) for x in rows]
    return by_rows(function, shared, rows, width=width, among=1 + among // _ONCE, **fixed)


def _with_weights(function: Callable[[Batch], PyTree], batch: Batch) -> PyTree:
    return function(batch), batch.count, batch.sampling


def _value(shared: tuple[Equation, Array], row: list[Array]) -> Array:
    return shared[0](row, shared[1])


def _times_bread(equation: Equation, theta: Array, bread: Array, batch: Batch) -> list[Array]:
    return [equation.rows(batch, theta) @ bread.T]


def _total(equation: Equation, batch: Batch, weights: Array, theta: Array) -> Array:
    """Σ weight·H. Its derivative in a row's weight is that row's H, with no dense row formed."""
    return equation.value(batch._replace(count=weights, sampling=None), theta)


def _pulled_back(equation: Equation, theta: Array, bread: Array, batch: Batch) -> list[Array]:
    pull_back = jax.vjp(lambda w: _total(equation, batch, w, theta), jnp.ones_like(batch.count))[1]
    return list(jax.vmap(pull_back, out_axes=1)(bread))


def _product(equation: Equation, theta: Array, v: Array, batch: Batch, weights: Array) -> Array:
    return jax.jvp(functools.partial(_total, equation, batch, weights), (theta,), (v,))[1]


def _row_products(
    equation: Equation, theta: Array, U: Array, V: Array, batch: Batch
) -> list[Array]:
    each = jax.grad(lambda weights, u, v: u @ _product(equation, theta, v, batch, weights))
    return [jax.vmap(each, (None, 0, 0), 1)(jnp.ones_like(batch.count), U, V)]


def _add_product(
    equation: Equation, theta: Array, v: Array, totals: list[Array], batch: Batch, weights: Array
) -> list[Array]:
    return [totals[0] + _product(equation, theta, v, batch, jnp.where(batch.count > 0, weights, 0))]
