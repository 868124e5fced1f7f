"""What each unit, a row or a cluster, supplies to the sums behind a covariance.

A row's Jacobian is Ω = UᵀV, where U and V have a line for each of its linear predictors. A small
cluster stacks those of its rows, and a large one adds them up. So the cost follows the rank.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, pick, put, xp
from jaxroot.core.control import in_float64, known
from jaxroot.core.floats import irregular
from jaxroot.core.tracing.graph import Node
from jaxroot.core.tracing.interpreter import interpreted
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.data.source import Rows, Source
from jaxroot.data.sparse import dense
from jaxroot.equations.equation import Equation
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.influence import on_table, sum_by

_HELD = 2**20  # numbers in each array of the units that are worked on at once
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
    sampling: Array = None  # a row's weight, which the others include


class Jacobians(NamedTuple):
    """The rows of a source, as `Shares`."""

    source: Source
    equation: Equation
    smooth: Equation  # the equation whose Jacobian is Ω
    theta: Array
    rank: int
    size: int  # of θ, with any columns that the steps add
    steps: tuple[Callable[[Array, Shares], Shares], ...] = ()  # for the rows at some places

    @classmethod
    def of(cls, source: Source, equation: Equation, smooth: Equation, theta: Array) -> "Jacobians":
        plain = getattr(smooth, "plain", smooth)
        is_exact = plain.form is None or plain.size > _FEW_PARAMETERS or _is_free_of_theta(plain)
        rank = sum(node.size for node in _bottleneck(plain)) if is_exact else plain.size
        return cls(source, equation, smooth, theta, rank, theta.size)

    def then(self, step: Callable[..., Shares], *arguments: PyTree) -> "Jacobians":
        """With `step(*arguments, places, shares)` done to each block of rows."""
        return self._replace(steps=(*self.steps, Partial(step, *arguments)))

    def of_rows(self, chosen: Array = None) -> Iterator[tuple[Array, Shares]]:
        """The places and shares of the `chosen` rows; by default of all, in order."""
        for places, rows in self._blocks(chosen):
            yield places, _after(self.steps, places, rows)

    def of_clusters(self, way: Grouping, chosen: Array = None) -> Iterator[tuple[Array, Shares]]:
        """The codes and shares of the `chosen` clusters, those of like size together."""
        chosen = np.arange(way.size) if chosen is None else chosen
        size = self.size
        if known((way.codes, chosen, self.theta)) is None or not self.source.tables():
            step = max(16 * _HELD // size**2, 1)
            for first in range(0, len(chosen), step):
                yield (some := chosen[first : first + step]), self._by_kernel(way, some)
            return
        if not len(chosen):
            return
        members = np.argsort(way.codes, kind="stable")
        sizes = np.bincount(way.codes, minlength=way.size)
        starts, classes = np.cumsum(sizes) - sizes, np.log2(sizes[chosen]).astype(int)
        for alike in (chosen[classes == one] for one in np.unique(classes)):
            step = max(_HELD // (min(sizes[alike].max() * self.rank, size) * size), 1)
            for some in np.split(alike, range(step, len(alike), step)):
                slots = np.repeat(np.arange(len(some)), sizes[some])
                rows = members[starts[some][slots] + _ranks(slots)]
                yield some, self._on_host(way.slots(some), way.codes, rows, sizes[some])

    def _blocks(self, chosen: Array) -> Iterator[tuple[Array, Shares]]:
        shared, source = (self.equation, self._other, self.theta), self.source
        width = self.rank * self.equation.rows_width
        if tables := source.tables():
            first, step = 0, power_of_two(_HELD // width)
            for table in tables:
                among = len(table if chosen is None else chosen)
                own = np.arange(len(table)) if chosen is None else chosen - first
                own = own[(own >= 0) & (own < len(table))]
                for start in range(0, len(own), step):
                    part = table[rows := own[start : start + step]]
                    found = on_table(_one_row, shared, part, width, among, rank=self.rank)
                    yield first + rows, _weighted(*in_float64(found))
                first += len(table)
            return
        is_picked = chosen is not None and isinstance(source, Rows)
        source = source.subset(chosen) if is_picked else source  # type: ignore[attr-defined]
        reader = Partial(functools.partial(_of_batch, self.rank), shared)
        for span, rows in source.each_row(reader, 4 * width):
            places = chosen[span] if is_picked else np.arange(span.start, span.stop)
            if chosen is not None and not is_picked:
                (kept,) = xp.nonzero(xp.isin(places, chosen), **_bound(chosen))
                places, rows = jax.tree.map(lambda x, i=kept: pick(x, i), (places, rows))
            yield places, in_float64(rows)

    def _on_host(self, slots: Array, codes: Array, rows: Array, sizes: Array) -> Shares:
        blocks = ((slots[codes[at]], _repeated(found)) for at, found in self.of_rows(rows))
        if sizes.max() * self.rank < self.size:
            own, found = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
            value, U, V, N, *_ = stacked = _stacked(own, found, len(sizes))
            if len(used := _used(U)) >= U.shape[1]:
                return stacked
            return _summed(value, U[:, :, used].mT @ V, U[:, :, used].mT @ N, used)
        totals: list[Array] = []
        for own, found in blocks:
            present, own = np.unique(own, return_inverse=True)
            value, U, V, N, *_ = _stacked(own, found, len(present))
            shapes = value.shape[1:], *((U.shape[2], x.shape[2]) for x in (V, N))
            totals = totals or [np.zeros((len(sizes), *shape)) for shape in shapes]
            used = _used(U)
            totals[0][present] += value
            for total, right in zip(totals[1:], (V, N), strict=True):
                total[np.ix_(present, used)] += _columns(U, used).mT @ right
        value, V, N = totals
        used = np.union1d(_used(V.mT), _used(N.mT))
        return _summed(value, V[:, used], N[:, used], used)

    def _by_kernel(self, way: Grouping, some: Array) -> Shares:
        shared = self.equation, self._other, self.theta
        term = Partial(functools.partial(_products, self.rank), shared, self.steps)
        width = 4 * self.equation.rows_width * self.size
        value, V, N = sum_by(self.source, term, pick(way.slots(some), way.codes), len(some), width)
        return _summed(value, V, N, np.arange(value.shape[1]))

    @property
    def _other(self) -> Equation | None:
        return None if self.smooth is self.equation else self.smooth


def _one_row(shared: PyTree, row: list[Array], *, rank: int) -> tuple[Array, Array, Array]:
    """H, U and V."""
    equation, smooth, theta = shared
    smooth = smooth or equation
    if rank == theta.size:
        slopes = jax.jacfwd(smooth, argnums=1)(row, theta)
        return equation(row, theta), slopes.T, jnp.eye(rank, dtype=theta.dtype)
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
    return equation(row, theta), U.astype(theta.dtype), V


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
    shapes = [[x.size if x else 1 for x in (t.design, t.base)] for t in stages.form.terms]
    terms = [np.ones(shape, equation.dtype) for shape in shapes]
    return stages.assemble(theta, terms) - stages.assemble(2 * theta, terms)


def _weighted(found: tuple[Array, Array, Array], count: Array, sampling: Array) -> Shares:
    """With N = V, to which the information's factor is proportional."""
    value, U, V = found
    if sampling is None:
        return Shares(value, U, V, V, count, xp.ones_like(count))
    scale = xp.where(count > 0, sampling, 0)[:, None, None]
    return Shares(value * scale[:, 0], U * scale, V, V * scale, count, scale[:, 0, 0])


def _of_batch(rank: int, shared: PyTree, batch: Batch) -> Shares:
    row = functools.partial(_one_row, shared, rank=rank)
    found = jax.vmap(row)([dense(leaf) for leaf in batch.leaves])
    return _weighted(found, batch.count, batch.sampling)


def _products(rank: int, shared: PyTree, steps: PyTree, batch: Batch) -> tuple[Array, ...]:
    value, U, V, N, *_ = _repeated(_after(steps, batch.index, _of_batch(rank, shared, batch)))
    return value, U.mT @ V, U.mT @ N


def _after(steps: PyTree, places: Array, rows: Shares) -> Shares:
    return functools.reduce(lambda rows, step: step(places, rows), steps, rows)


def _repeated(rows: Shares) -> Shares:
    """Within a cluster, the copies of a row add up."""
    copies = rows.copies[:, None]
    return rows._replace(value=rows.value * copies, U=rows.U * copies[:, :, None])


def _stacked(slots: Array, rows: Shares, count: int) -> Shares:
    """Each slot's rows as one unit, padded with zeros."""
    ranks = _ranks(slots)

    def placed(part: Array) -> Array:
        return put(np.zeros((count, ranks.max() + 1, *part.shape[1:])), (slots, ranks), part)

    U, V, N = (placed(part).reshape(count, -1, part.shape[2]) for part in rows[1:4])
    return Shares(placed(rows.value).sum(axis=1), U, V, N, np.ones(count))


def _summed(value: Array, V: Array, N: Array, used: Array) -> Shares:
    """Units whose matrices are zero but for the `used` rows, which V and N hold."""
    U = xp.zeros_like(value)[:, None] + np.eye(value.shape[1], dtype=value.dtype)[used]
    return Shares(value, U, V, N, xp.ones_like(value[:, 0]))


def _ranks(slots: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same slot."""
    order = np.argsort(slots, kind="stable")
    return put(
        slots * 0, order, np.arange(len(slots)) - np.searchsorted(slots[order], slots[order])
    )


def _used(stack: np.ndarray) -> np.ndarray:
    """The columns that are not all zeros, or else the first. Dummies leave most of them so."""
    is_used = stack.any(axis=(0, 1))
    return np.flatnonzero(is_used) if is_used.any() else np.zeros(1, int)


def _columns(stack: np.ndarray, used: np.ndarray) -> np.ndarray:
    return stack if len(used) == stack.shape[2] else stack[:, :, used]


def _bound(chosen: Array) -> dict[str, int]:
    """Traced rows come as one block, which holds all that were chosen."""
    return {"size": len(chosen)} if known(chosen) is None else {}
