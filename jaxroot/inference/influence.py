"""Each row's influence on θ, a block at a time, so that no source is ever held whole."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import in_float64, on_device
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.memory import Arrays
from jaxroot.data.slab import Batch, Slab, weigh
from jaxroot.data.source import Source
from jaxroot.data.tables.table import Table, row_dtype
from jaxroot.data.windows import by_rows
from jaxroot.equations.equation import Equation
from jaxroot.inference.root import Root

_FEW_NUMBERS = 2**21  # in a pass that takes NumPy less time than XLA takes to compile it
_ONCE = 64  # times as many rows are few for a pass that is made once as for a solver's


class Influences(NamedTuple):
    """Neighbouring rows. The estimate's error is about the sum of count·values over all blocks."""

    values: Array
    count: Array
    weight: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Influence:
    """bread·H for each row, times its share of the total weight."""

    equation: Equation
    theta: Array
    bread: Array  # −A⁻¹, or some combinations of its rows
    mass: Array  # the total weight
    centre: Array = 0.0  # taken from bread·H
    wide: bool = static(False)

    @classmethod
    def at(cls, root: Root) -> "Influence":
        """On θ in the root's basis; on a wide problem, on the contrasts that its bread is for."""
        problem = root.problem
        bread = root.wide_bread if problem.diagonal else -root.jacobian.inverse
        bread, mass = on_device(bread, root.theta.dtype), total_weight(problem.source)
        return cls(problem.equation, root.theta, bread, mass, wide=problem.diagonal)

    @property
    def width(self) -> int:
        if self.wide:
            return self.equation.value_width * len(self.bread)
        return max(self.equation.rows_width, len(self.bread))

    def __call__(self, batch: Batch) -> Influences:
        if self.wide:
            # H is the derivative of Σ w·H in its row's weight, which needs no dense row.
            def total(weight: Array) -> Array:
                return self.equation.value(batch._replace(count=weight, sampling=None), self.theta)

            _, pull_back = jax.vjp(total, jnp.ones_like(batch.count))
            (values,) = jax.vmap(pull_back, out_axes=1)(self.bread)
        else:
            values = self.equation.rows(batch, self.theta) @ self.bread.T
        return self.scaled(values, batch)

    def scaled(self, values: Array, batch: Batch) -> Influences:
        """From each row's bread·H."""
        present = (batch.count != 0).astype(batch.count.dtype)
        shares = (present if batch.sampling is None else present * batch.sampling) / self.mass
        return Influences((values - self.centre) * shares[:, None], batch.count, batch.weight)


def total_weight(source: Source) -> Array:
    if not isinstance(source, Arrays):
        return source.total(weigh)[1]
    # A pass would copy every row into a slab, only to read its weight.
    weights = [np.asarray(x, float) for x in (source.count, source.sampling) if x is not None]
    return np.asarray(np.prod(weights, axis=0).sum() if weights else source.rows, source.dtype)


def influence_blocks(source: Source, influence: Influence) -> Iterator[tuple[slice, Influences]]:
    """All the rows in order, with their places. Few rows compile nothing."""
    is_few = not influence.wide and source.rows and source.rows * influence.width <= _FEW_NUMBERS
    if not (tables := is_few and source.tables()):
        blocks = source.each_row(influence, influence.width)
        return ((span, in_float64(block)) for span, block in blocks)
    (table,), shared = tables, (influence.equation, influence.theta)
    values, count, sampling = in_float64(
        on_table(_value, shared, table, influence.width, len(table))
    )
    batch, influence = Batch([], count, sampling, None), replace(influence, equation=None)  # type: ignore[arg-type]
    found = in_float64(influence).scaled(values @ in_float64(influence.bread).T, batch)
    return iter([(slice(0, len(table)), found)])


def on_table(
    function: Callable[..., PyTree],
    shared: PyTree,
    table: Table,
    width: int,
    among: int,
    **fixed: PyTree,
) -> tuple[PyTree, Array, Array]:
    """`function(shared, row)` for each row, with the rows' counts and sampling weights.

    NumPy runs it unless the pass that these rows are `among` is long enough to repay compiling.
    """
    rows = [x.toarray() if scipy.sparse.issparse(x) else np.asarray(x) for x in table.leaves]
    rows = [x.astype(row_dtype(x.dtype), copy=False) for x in rows]
    found = by_rows(function, shared, rows, width=width, among=1 + among // _ONCE, **fixed)
    return found, np.ones(len(table)) if table.count is None else table.count, table.sampling


def sum_by(
    source: Source, term: Callable[[Batch], PyTree], slots: Array, count: int, width: int
) -> PyTree:
    """Each slot's sum of `term(batch)`, which has an entry for each row, where the rows lie.

    `term` is a pytree. Rows whose slot is not below `count` are passed over.
    """
    size, totals = max(2 ** (count - 1).bit_length(), 16), []
    for slab, places in source.placed_slabs():
        own = xp.pad(slots[places], (slab.bounds[0], slab.rows - slab.bounds[1]))
        totals.append(in_float64(_sum_by(slab, term, own, size=size, width=width)))
        totals = [jax.tree.map(lambda *parts: sum(parts), *totals)]
    return jax.tree.map(lambda total: total[:count], totals[0])


def row_products(equation: Equation, theta: Array, batch: Batch, u: Array, v: Array) -> Array:
    """Each row's uᵀΩv. It is a derivative in the row's weight, so needs no dense row."""
    each = jax.grad(lambda weights: u @ weighted_product(equation, theta, batch, weights, v))
    return each(jnp.ones_like(batch.count))


def weighted_product(
    equation: Equation, theta: Array, batch: Batch, weights: Array, v: Array
) -> Array:
    """Σ weights·Ωv."""
    value = functools.partial(equation.value, batch._replace(count=weights, sampling=None))
    return jax.jvp(value, (theta,), (v,))[1]


def check_order(source: Source, influence: Influence, option: str) -> None:
    """A Stream may shuffle its rows on each pass, which a use of their order cannot allow."""
    if source.rows is not None:
        return
    first, second = (next(influence_blocks(source, influence))[1].values for _ in range(2))
    if not np.allclose(first[: len(second)], second[: len(first)], 1e-3, 1e-3 * abs(first).max()):
        raise ValueError(f"`{option}` needs a Stream that gives its rows in one order each pass.")


def _value(shared: tuple[Equation, Array], row: list[Array]) -> Array:
    return shared[0](row, shared[1])


@compiled
def _sum_by(
    slab: Slab, term: Callable[[Batch], PyTree], slots: Array, *, size: int, width: int
) -> PyTree:
    def add(totals: PyTree, batch: Batch) -> PyTree:
        own = slots[batch.index]
        return jax.tree.map(lambda t, x: t.at[own].add(x, mode="drop"), totals, term(batch))

    chunk = slab.chunk_rows(width)
    shapes = jax.eval_shape(lambda slab: term(slab.window(np.int32(0), chunk)), slab)
    zeros = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
    return slab.fold(add, zeros, chunk)
