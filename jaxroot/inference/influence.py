"""What each row or cluster supplies to a covariance: its influence, and its part of the Jacobian.

Rows come a block at a time, so that no source is ever held whole. A large block stays on an
accelerator, padded with rows whose count is 0 and whose index is −1.

A row's Jacobian is Ω = UᵀV, where U and V have a line for each of its linear predictors. A small
cluster stacks those of its rows, and a large one adds them up. So the cost follows the rank.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, irregular, pick, put, xp
from jaxroot.core.control import in_float64, known, on_device
from jaxroot.core.devices import fused, stays
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.graph import Node
from jaxroot.core.tracing.interpreter import interpreted
from jaxroot.data.cpu import by_rows, in_parallel, shares
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.data.source import Source, fold_with
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table, row_dtype
from jaxroot.equations.equation import Equation
from jaxroot.equations.host.host_groups import row_products
from jaxroot.equations.problem import Problem
from jaxroot.inference.algebra import runs
from jaxroot.inference.clusters import Grouping, ranks_within

_HELD = 2**20  # numbers in each array of the units that are worked on at once
_FEW_NUMBERS = 2**21  # in a pass that takes NumPy less time than XLA takes to compile it
_ONCE = 64  # times as many rows are few for a pass that is made once as for a solver's
_FEW_PARAMETERS = 32  # up to which a penalty's part in each Ω is worth a rank of d


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Influence:
    """ψ = (bread·H − centre)·w/Σw in each row. With −A⁻¹ for bread, θ's error is about Σψ."""

    problem: Problem
    theta: Array
    bread: Array
    mass: Array  # Σw
    smooth: Equation | None = None  # the equation whose Jacobian is Ω, if H jumps
    centre: Array = None

    def rows(self) -> Iterator[Batch]:
        """Each row's ψ, in order. A row with a frequency has that of one of its copies."""
        return map(fetched, self.blocks())

    def blocks(self) -> Iterator[Batch]:
        """The same for sums, to which padding adds nothing."""
        problem, equation, bread = self.problem, self.problem.equation, self.bread
        is_wide, size = problem.diagonal, len(bread)
        width = equation.value_width * size if is_wide else max(equation.rows_width, size)

        def on_table(table: Table, among: int) -> list[Array]:
            return [_on_table(_value, (equation, self.theta), table, width, among) @ bread.T]

        function = _pulled_back if is_wide else _times_bread
        on_batch = Partial(function, equation, self.theta, on_device(bread, self.theta.dtype))
        is_few = not is_wide and (problem.source.rows or np.inf) * width <= _FEW_NUMBERS
        for block in _blocks(problem.source, on_table if is_few else None, on_batch, width):
            yield block._replace(leaves=[_weighted(block, self.centre, self.mass)])

    def products(self, left: Array, right: Array) -> Iterator[Batch]:
        """Each row's uᵀΩv, for each line u of `left` and v of `right`. No dense row is formed."""
        equation, theta = self.smooth or self.problem.equation, self.theta
        given = equation, theta, left.astype(theta.dtype), right.astype(theta.dtype)
        by_blas = equation.suits_blas and self.problem.source.tables()
        on_table = row_products(*given) if by_blas else None
        width = 4 * len(left) * equation.value_width
        return _blocks(self.problem.source, on_table, Partial(_row_products, *given), width)

    def product(self, weights: Array, vector: Array) -> Array:
        """Σ weight·Ω·vector/Σw."""
        equation, dtype = self.smooth or self.problem.equation, self.theta.dtype
        step = Partial(_add_product, equation, self.theta, vector.astype(dtype))
        given = weights.astype(dtype), (self.theta.shape,), equation.value_width
        return fold_with(self.problem.source, step, *given)[0] / self.mass


class Shares(NamedTuple):
    """For each of some units: its sum of w·H, and of w·Ω = UᵀV.

    Under the working model its sum has the covariance UᵀN, up to one factor for all the units.
    """

    value: Array
    U: Array
    V: Array
    N: Array
    copies: Array  # of a row with a frequency, each of which is a unit
    sampling: Array = None  # a row's weight, which the others include


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Jacobians:
    """Rows and clusters, as `Shares`."""

    influence: Influence
    rank: int = static()
    steps: tuple[Callable[[Array, Shares], Shares], ...] = ()  # for the rows at some places

    @classmethod
    def of(cls, influence: Influence) -> "Jacobians":
        smooth = influence.smooth or influence.problem.equation
        plain = getattr(smooth, "plain", smooth)
        is_exact = plain.form is None or plain.size > _FEW_PARAMETERS or _is_free_of_theta(plain)
        return cls(influence, sum(x.size for x in _bottleneck(plain)) if is_exact else plain.size)

    def then(self, step: Callable[..., Shares], *arguments: PyTree) -> "Jacobians":
        """With `step(*arguments, places, shares)` done to each block of rows."""
        return replace(self, steps=(*self.steps, Partial(step, *arguments)))

    def of_rows(self, chosen: Array = None) -> Iterator[tuple[Array, Shares]]:
        """The places and shares of the `chosen` rows; by default of all, in order."""
        problem, shared = self.influence.problem, self._shared
        width = self.rank * problem.equation.rows_width

        def on_table(table: Table, among: int) -> list[Array]:
            return _on_table(_factors, shared, table, width, among, rank=self.rank)

        on_batch = Partial(functools.partial(_each_factors, self.rank), shared)
        for block in _blocks(problem.source, on_table, on_batch, width, chosen):
            yield block.index, fused(_shares)(self.steps, block)

    def of_clusters(self, way: Grouping, chosen: Array = None) -> Iterator[tuple[Array, Shares]]:
        """The codes and shares of the `chosen` clusters, those of like size together."""
        chosen = np.arange(way.size) if chosen is None else chosen
        size = max(self.influence.bread.shape)
        if not self.influence.problem.source.tables():
            for some in runs(len(chosen), 16 * _HELD // size**2):
                yield chosen[some], self._by_kernel(way, chosen[some])
        elif len(chosen):
            members, sizes = np.argsort(way.codes, kind="stable"), np.bincount(way.codes)
            ends, classes = np.cumsum(sizes), np.log2(sizes[chosen]).astype(int)
            for alike in (chosen[classes == one] for one in np.unique(classes)):
                lines = sizes[alike].max() * self.rank
                for some in (alike[x] for x in runs(len(alike), _HELD // size // min(lines, size))):
                    rows = np.concatenate([members[ends[g] - sizes[g] : ends[g]] for g in some])
                    slots = way.slots(some)
                    blocks = ((slots[way.codes[at]], _repeated(x)) for at, x in self.of_rows(rows))
                    yield some, (_of_small if lines < size else _of_large)(blocks, len(some))

    def _by_kernel(self, way: Grouping, some: Array) -> Shares:
        problem, (size, equations) = self.influence.problem, self.influence.bread.shape
        step = Partial(functools.partial(_add_shares, self.rank), self._shared, self.steps)
        room = max(power_of_two(2 * len(some) - 1), 16)  # so that other counts share the program
        shapes = (room, equations), *[(room, equations, size)] * 2
        slots, width = pick(way.slots(some), way.codes), 4 * problem.equation.rows_width * size
        value, V, N = (
            x[: len(some)] for x in fold_with(problem.source, step, slots, shapes, width)
        )
        return _summed(value, V, N, np.arange(equations))

    @property
    def _shared(self) -> PyTree:
        return self.influence.problem.equation, self.influence.smooth, self.influence.theta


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
def _weighted(block: Batch, centre: Array, mass: Array) -> Array:
    values = block.leaves[0] if centre is None else block.leaves[0] - centre
    return values * (sampling_of(block) / mass)[:, None]


def _blocks(
    source: Source,
    on_table: Callable[[Table, int], list[Array]] | None,
    on_batch: Callable[[Batch], list[Array]],
    width: int,
    chosen: Array = None,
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
            spans = list(runs(len(own), power_of_two(_HELD // width)))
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


def _on_table(
    function: Callable[..., PyTree],
    shared: PyTree,
    table: Table,
    width: int,
    among: int,
    **fixed: int,
) -> PyTree:
    """`function(shared, row)` for each row. NumPy runs it unless compiling would be repaid."""
    rows = [x.toarray() if scipy.sparse.issparse(x) else np.asarray(x) for x in table.leaves]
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


def _row_products(equation: Equation, theta: Array, U: Array, V: Array, batch: Batch) -> PyTree:
    each = jax.grad(lambda weights, u, v: u @ _product(equation, theta, v, batch, weights))
    return [jax.vmap(each, (None, 0, 0), 1)(jnp.ones_like(batch.count), U, V)]


def _add_product(
    equation: Equation, theta: Array, v: Array, totals: list[Array], batch: Batch, weights: Array
) -> list[Array]:
    return [totals[0] + _product(equation, theta, v, batch, jnp.where(batch.count > 0, weights, 0))]


def _factors(shared: PyTree, row: list[Array], *, rank: int) -> list[Array]:
    """One row's H, U and V."""
    equation, smooth, theta = shared
    smooth = smooth or equation
    if rank == theta.size:
        slopes = jax.jacfwd(smooth, argnums=1)(row, theta)
        return [equation(row, theta), slopes.T, jnp.eye(rank, dtype=theta.dtype)]
    # An equation in another basis hides its predictors, which the plain one shows.
    plain, basis = getattr(smooth, "plain", smooth), getattr(smooth, "basis", None)
    graph, nodes = plain.form.graph, _bottleneck(plain)

    def inputs(at: Array) -> dict[Node, Array]:
        values = *plain.function.constants, *row, at if basis is None else basis @ at
        return dict(zip(graph.inputs, values, strict=True))

    def after(predictors: list[Array]) -> Array:
        given = inputs(theta) | dict(zip(nodes, predictors, strict=True))
        value = graph.evaluate(graph.outputs[:1], given)[0]
        return value if basis is None else value @ basis

    def before(at: Array) -> list[Array]:
        return graph.evaluate(nodes, inputs(at))

    U = jnp.concatenate([x.reshape(len(x), -1).T for x in jax.jacfwd(after)(before(theta))])
    V = jnp.concatenate([x.reshape(-1, theta.size) for x in jax.jacrev(before)(theta)])
    return [equation(row, theta), U.astype(theta.dtype), V]


def _each_factors(rank: int, shared: PyTree, batch: Batch) -> list[Array]:
    return jax.vmap(functools.partial(_factors, shared, rank=rank))([*map(dense, batch.leaves)])


def _bottleneck(equation: Equation) -> list[Node]:
    """The fewest values through which θ reaches a row's terms."""
    if not (form := equation.form):
        return equation.function.graph.inputs[-1:]
    found = [predictor.value for predictor in form.predictors]
    parts, predictors = [node for term in form.terms for node in term.parts], set(found)
    between = form.graph.needs(parts, predictors) & form.graph.reached_from(predictors)
    for node in sorted(between - predictors, key=lambda node: node.number):
        is_smaller = node.is_float and node.size < sum(one.size for one in found)
        if is_smaller and predictors.isdisjoint(form.graph.needs(parts, [node])):
            found = [node]
    return found or equation.function.graph.inputs[-1:]


def _is_free_of_theta(equation: Equation) -> bool:
    """Whether H is known to use θ through its predictors alone, which a penalty does not."""
    return known(equation) is not None and not np.any(_moved_outside_terms(equation))


@interpreted
def _moved_outside_terms(equation: Equation) -> Array:
    stages, theta = equation.stages, irregular(np.ones(equation.size, equation.dtype))
    shapes = [term.shape for term in stages.form.terms]
    terms = [np.ones(shape, equation.dtype) for shape in shapes]
    return stages.assemble(theta, terms) - stages.assemble(2 * theta, terms)


def _shares(steps: PyTree, block: Batch) -> Shares:
    """From rows of `_factors`. N is V, to which the information's factor is proportional."""
    (value, U, V), scale = block.leaves, sampling_of(block)[:, None, None]
    rows = Shares(value, U, V, V, block.count, scale[:, 0, 0])
    if block.sampling is not None:
        rows = rows._replace(value=value * scale[:, 0], U=U * scale, N=V * scale)
    return functools.reduce(lambda rows, step: step(block.index, rows), steps, rows)


def _repeated(rows: Shares) -> Shares:
    """Within a cluster, the copies of a row add up."""
    copies = rows.copies[:, None]
    return rows._replace(value=rows.value * copies, U=rows.U * copies[:, :, None])


def _add_shares(
    rank: int, shared: PyTree, steps: PyTree, totals: list[Array], batch: Batch, slots: Array
) -> list[Array]:
    factors = batch._replace(leaves=_each_factors(rank, shared, batch))
    value, U, V, N, *_ = _repeated(_shares(steps, factors))
    terms = zip(totals, (value, U.mT @ V, U.mT @ N), strict=True)
    return [total.at[slots].add(term, mode="drop") for total, term in terms]


def _of_small(blocks: Iterator[tuple[Array, Shares]], count: int) -> Shares:
    """Clusters with fewer lines than θ has entries, from their rows and those rows' slots."""
    slots, rows = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
    value, U, V, N, *_ = stacked = _stacked(slots, rows, count)
    if len(used := _used(U)) >= U.shape[1]:
        return stacked
    return _summed(value, U[:, :, used].mT @ V, U[:, :, used].mT @ N, used)


def _of_large(blocks: Iterator[tuple[Array, Shares]], count: int) -> Shares:
    totals: list[Array] = []
    for slots, rows in blocks:
        present, slots = np.unique(slots, return_inverse=True)
        value, U, V, N, *_ = _stacked(slots, rows, len(present))
        shapes = value.shape[1:], *[(U.shape[2], V.shape[2])] * 2
        totals, used = totals or [np.zeros((count, *shape)) for shape in shapes], _used(U)
        totals[0][present] += value
        left = U.mT if len(used) == U.shape[2] else U[:, :, used].mT
        for total, right in zip(totals[1:], (V, N), strict=True):
            total[np.ix_(present, used)] += left @ right
    value, V, N = totals
    used = np.union1d(_used(V.mT), _used(N.mT))
    return _summed(value, V[:, used], N[:, used], used)


def _stacked(slots: Array, rows: Shares, count: int) -> Shares:
    """Each slot's rows as one unit, padded with zeros."""
    ranks = ranks_within(slots)

    def placed(part: Array) -> Array:
        return put(np.zeros((count, ranks.max() + 1, *part.shape[1:])), (slots, ranks), part)

    U, V, N = (placed(part).reshape(count, -1, part.shape[2]) for part in rows[1:4])
    return Shares(placed(rows.value).sum(axis=1), U, V, N, np.ones(count))


def _summed(value: Array, V: Array, N: Array, used: Array) -> Shares:
    """Units whose matrices are zero but for the `used` rows, which V and N hold."""
    U = xp.zeros_like(value)[:, None] + np.eye(value.shape[1], dtype=value.dtype)[used]
    return Shares(value, U, V, N, xp.ones_like(value[:, 0]))


def _used(stack: np.ndarray) -> np.ndarray:
    """The columns that are not all zeros, or else the first. Dummies leave most of them so."""
    is_used = stack.any(axis=(0, 1))
    return np.flatnonzero(is_used) if is_used.any() else np.zeros(1, int)
