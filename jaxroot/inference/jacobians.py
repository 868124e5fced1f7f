"""What each row or cluster supplies to the Jacobian.

A row's Jacobian is Ω = UᵀV, where U and V have a line for each of its linear predictors. A small
cluster stacks those of its rows, and a large one adds them up. So the cost follows the rank.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, irregular, pick, put, xp
from jaxroot.core.control import known
from jaxroot.core.devices import fused
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.graph import Node
from jaxroot.core.tracing.interpreter import interpreted
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.data.source import fold_with
from jaxroot.data.tables.table import Table
from jaxroot.equations.equation import Equation
from jaxroot.inference.algebra import runs
from jaxroot.inference.clusters import Grouping, ranks_within
from jaxroot.inference.influence import HELD, Influence, on_each_row, row_blocks, sampling_of

_Shared: TypeAlias = tuple[Equation, Equation | None, Array]  # H, any smoothed H, and θ

_FEW_PARAMETERS = 32  # up to which a penalty's part in each Ω is worth a rank of d


class Shares(NamedTuple):
    """For each of some units: its sum of w·H, and of w·Ω = UᵀV.

    Under the working model its sum has the covariance UᵀN, up to one factor for all the units.
    """

    value: Array
    U: Array
    V: Array
    N: Array
    copies: Array  # of a row with a frequency, each of which is a unit
    sampling: Array  # a row's weight, which the others include; 1 for a cluster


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

    def of_rows(self, chosen: Array | None = None) -> Iterator[tuple[Array, Shares]]:
        """The places and shares of the `chosen` rows; by default of all, in order."""
        problem, shared = self.influence.problem, self._shared
        width = self.rank * problem.equation.rows_width

        def on_table(table: Table, among: int) -> list[Array]:
            return on_each_row(_factors, shared, table, width, among, rank=self.rank)

        on_batch = Partial(functools.partial(_each_factors, self.rank), shared)
        for block in row_blocks(problem.source, on_table, on_batch, width, chosen):
            yield block.index, fused(_shares)(self.steps, block)

    def of_clusters(
        self, way: Grouping, chosen: Array | None = None
    ) -> Iterator[tuple[Array, Shares]]:
        """The codes and shares of the `chosen` clusters, those of like size together."""
        chosen = np.arange(way.size) if chosen is None else chosen
        size = max(self.influence.bread.shape)
        if not self.influence.problem.source.tables():
            for some in runs(len(chosen), 16 * HELD // size**2):
                yield chosen[some], self._by_kernel(way, chosen[some])
        elif len(chosen):
            members, sizes = np.argsort(way.codes, kind="stable"), np.bincount(way.codes)
            ends, classes = np.cumsum(sizes), np.log2(sizes[chosen]).astype(int)
            for alike in (chosen[classes == one] for one in np.unique(classes)):
                lines = sizes[alike].max() * self.rank
                for some in runs(len(alike), HELD // size // min(lines, size)):
                    slots = way.slots(codes := alike[some])
                    rows = np.concatenate([members[ends[g] - sizes[g] : ends[g]] for g in codes])
                    blocks = ((slots[way.codes[at]], _repeated(x)) for at, x in self.of_rows(rows))
                    yield codes, (_of_small if lines < size else _of_large)(blocks, len(codes))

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
    def _shared(self) -> _Shared:
        return self.influence.problem.equation, self.influence.smooth, self.influence.theta


def _factors(shared: _Shared, row: list[Array], *, rank: int) -> list[Array]:
    """One row's H, U and V."""
    equation, smooth, theta = shared
    smooth = smooth or equation
    # An equation in another basis hides its predictors, which the plain one shows.
    plain, basis = getattr(smooth, "plain", smooth), getattr(smooth, "basis", None)
    if rank == theta.size or plain.form is None:
        slopes = jax.jacfwd(smooth, argnums=1)(row, theta)
        return [equation(row, theta), slopes.T, jnp.eye(rank, dtype=theta.dtype)]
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


def _each_factors(rank: int, shared: _Shared, batch: Batch) -> list[Array]:
    return jax.vmap(functools.partial(_factors, shared, rank=rank))(batch.dense)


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
    rank: int, shared: _Shared, steps: PyTree, totals: list[Array], batch: Batch, slots: Array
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
    return Shares(placed(rows.value).sum(axis=1), U, V, N, np.ones(count), np.ones(count))


def _summed(value: Array, V: Array, N: Array, used: Array) -> Shares:
    """Units whose matrices are zero but for the `used` rows, which V and N hold."""
    U = xp.zeros_like(value)[:, None] + np.eye(value.shape[1], dtype=value.dtype)[used]
    return Shares(value, U, V, N, ones := xp.ones_like(value[:, 0]), ones)


def _used(stack: np.ndarray) -> np.ndarray:
    """The columns that are not all zeros, or else the first. Dummies leave most of them so."""
    is_used = stack.any(axis=(0, 1))
    return np.flatnonzero(is_used) if is_used.any() else np.zeros(1, int)
