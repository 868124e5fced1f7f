"""The rows of one fit: which are dropped, and what the effects leave of the others."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxroot.absorbed.counting import Counted
from jaxroot.absorbed.index import HandWritten, Index
from jaxroot.absorbed.levels import Levels, dummies_for, factors_of
from jaxroot.absorbed.profile import (
    Profile,
    Roots,
    WarmRoots,
    WithEffects,
    Within,
    like_kept,
    normalised,
)
from jaxroot.absorbed.projection import AnyDummies, Projection
from jaxroot.core.arrays import Array, DType, sum_by, xp
from jaxroot.core.control import (
    Driver,
    choose,
    following,
    frozen,
    insist,
    is_traced,
    loop,
    on_host,
    when,
)
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.cpu import one_blas_thread
from jaxroot.data.memory import Arrays, place
from jaxroot.data.sharded import Sharded
from jaxroot.data.source import Source
from jaxroot.data.tables.table import Table, row_dtype
from jaxroot.equations.base import Model
from jaxroot.inference.remarks import Remarks
from jaxroot.models.classifiers import Logistic
from jaxroot.models.generalised import GLM
from jaxroot.models.instruments import TwoStage
from jaxroot.models.regression import LeastSquares


def is_linear(model: Model) -> bool:
    return isinstance(model, LeastSquares | TwoStage)


class _SeldomRead(Arrays):
    """A fit makes about three passes over these rows, which repay no compiling."""

    def tables(self, below: float = math.inf) -> Iterator[Table] | None:
        return super().tables()


@dataclass(frozen=True, eq=False)
class AbsorbedRows:
    """For a linear model, (x̃, ỹ) and any z̃. For another, what `WithEffects` takes.

    A linear model's curvature is the same at every θ, so nothing is left for it to hold.
    """

    model: Model
    table: Table  # rows that were dropped keep their places, with no weight
    counted: Counted
    roots: Roots | None
    dropped: Array  # though they came with some weight
    alone: Array  # those of them that were alone in a level
    noises: list[Array]  # the size at which each column of each matrix is only rounding
    penalty_scale: Array

    def equation(self, given: Any) -> Model:
        """A penalty weighs against the mean loss of all the rows, as it would with dummies."""
        model: Any = self.model if isinstance(self.model, HandWritten) else given
        if not isinstance(model, TwoStage):
            l2 = choose(xp.all(model.l2 == 0), model.l2, model.l2 * self.penalty_scale)
            model = replace(model, l2=l2)
        if not self.roots:
            return model
        hold = Within(tuple(map(len, self.counted.factors)))
        return WithEffects(model, self.roots.profile.slopes, hold)

    def place(self, mesh: Mesh | None, dtype: DType, driver: Driver) -> Source:
        table = self.table
        if driver is Driver.TRACED and isinstance(self.roots, WarmRoots):  # a program has no memory
            table = replace(table, leaves=[self.within.astype(dtype), *table.leaves[1:]])
        source = Sharded.of(table, dtype, driver, mesh) if mesh else place(table, dtype, driver)
        source = _SeldomRead(source.table, dtype) if isinstance(source, Arrays) else source
        # The next call, such as `sandwich`, then finds the effects where this one left them.
        source.memory["effects"] = self.roots
        return source

    @property
    def within(self) -> Array:
        """The latest x̃."""
        return self.roots.along if self.roots else self.table.leaves[0]


def absorb(model: Model, table: Table, ids: Mapping[str, Array], on_device: bool) -> AbsorbedRows:
    """For dense rows: in one program at their own precision, or else in NumPy's float64."""
    floats = [x.dtype for x in table.schema.shapes if x.dtype.kind == "f"]
    dtype = np.result_type(*floats) if floats else jnp.result_type(float)
    present = np.ones(len(table), bool) if table.count is None else table.count > 0
    possible = np.ones(len(table), bool) if is_traced(present) else np.asarray(present)
    factors = factors_of(ids, possible)
    library, exact = (jnp, dtype) if on_device else (np, float)
    table, weight = table.map(library.asarray), library.ones(len(table), exact)
    for given in (table.count, table.sampling):
        weight = weight if given is None else weight * given.astype(exact)

    X, y, *rest = table.leaves
    X, dummies = X.reshape(len(X), -1), dummies_for(factors, weight)
    index = None
    if isinstance(model, GLM | Logistic | HandWritten):
        index = Index.of(model, [X, y, *rest], dtype)
    if isinstance(model, TwoStage):
        leaves = [X, y[:, None], rest[0].reshape(len(X), -1)]
    elif index:
        leaves = [X, y, rest[0].astype(exact) if rest else 0 * weight]
    else:
        leaves = [X, (y.astype(exact) - rest[0] if rest else y)[:, None]]
    with one_blas_thread():
        run = compiled(_reduced) if on_device else _reduced
        leaves, *found = run(leaves, weight, table.count, dummies, index)
    kept, alone, noises = jax.tree.map(on_host, found)
    advice = (
        "No rows are left: each is alone in a level of an effect, or the effects predict its "
        f"outcome perfectly. Absorb coarser groups than {named(factors)}."
    )
    insist(kept.any(), lambda: ValueError(advice))

    if index:
        leaves += [library.stack([x.codes for x in factors], 1)]
        leaves += [library.asarray(x.slope.entries) for x in factors if x.slope]
    else:
        leaves[1] = leaves[1][:, 0]
    leaves = [x.astype(dtype, copy=False) if x.dtype.kind == "f" else x for x in leaves]
    shares, profile, roots = normalised(kept, weight), None, None
    if index:
        profile = Profile(index.slopes, leaves[1], shares, dummies)
        roots = Roots(profile, leaves[0], leaves[2])
        if not on_device:  # it keeps the only x̃, and makes each new one from X itself
            roots, leaves[0] = WarmRoots(profile, X, leaves[2], leaves[0]), X
    remarks = Remarks.on("absorbed", f"Absorbed: {', '.join(ids)}.")
    counted = Counted(factors, kept, possible, shares, profile, remarks)
    count = kept.astype(dtype) if table.count is None else kept * table.count
    table = table_of(leaves, count, table, {0: table.schema.columns[0]})
    scale = on_host(weight.sum() / (weight * kept).sum())
    return AbsorbedRows(model, table, counted, roots, present & ~kept, alone, noises, scale)


def _reduced(
    leaves: list[Array],
    weight: Array,
    count: Array | None,
    dummies: AnyDummies,
    index: Index | None,
) -> tuple[list[Array], Array, Array, list[Array]]:
    """`leaves` are matrices from which the effects are removed, and with an `index`, y and offset.

    That offset gains the effects that go with slopes of zero. Also the rows that are kept, those
    that were alone, and each column's rounding, which is infinite if it has nothing else left.
    """
    present, rest = frozen(weight) > 0, []
    if index is None:
        matrices, (kept, alone) = leaves, informative(dummies, present, count, present * np.int8(0))
    else:
        *matrices, y, offset = leaves
        eta, kept, alone = _start(*frozen((y, offset, weight, count)), dummies, frozen(index))
        # Where no start was found, the solver is to blame the effects, and not the data.
        eta = following(xp.where(xp.isfinite(eta), eta, frozen(offset)), offset)
        rest = [like_kept(y, kept), like_kept(eta, kept)]

    projection, found, noises = Projection(dummies, normalised(kept, weight)), [], []
    for X in matrices:
        left, before, after = projection.remove(X)
        noise = max(4 * np.finfo(X.dtype).eps if X.dtype.kind == "f" else 0, 1e-13) * before
        left = projection.differentiable(left, X)
        left *= kept[:, None] & (after > noise)
        found.append(left)
        noises.append(xp.where(after > noise, noise, np.inf))
    return found + rest, kept, alone, noises


def informative(
    dummies: AnyDummies, kept: Array, count: Array | None, edges: Array
) -> tuple[Array, Array]:
    """The rows that stay; and which of the others went as the only observation of a level.

    A level also goes if all its rows have `edges` of +1, or all −1: its effect is then infinite.
    Dropping a level of one effect can leave a level of another in either state.
    """
    sizes = np.int8(1) if count is None else np.int8(1) + (frozen(count) > 1)

    def drop(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        kept, alone, going = state[0], state[1], xp.zeros_like(state[0])
        for levels in dummies.columns:
            cells = levels + dummies.size * (edges.astype(np.int32) + 1)
            low, middle, high = sum_by(
                cells, (kept * sizes).astype(np.int32), 3 * dummies.size
            ).reshape(3, -1)
            total = low + middle + high
            going |= kept & ((total == 1) | (total == xp.maximum(low, high)))[levels]
            alone = alone | kept & (total == 1)[levels]
        return kept & ~going, alone, going.any()

    return loop(lambda state: state[2], drop, (kept, xp.zeros_like(kept), np.True_))[:2]


def _start(
    y: Array, offset: Array, weight: Array, count: Array | None, dummies: AnyDummies, index: Index
) -> tuple[Array, Array, Array]:
    """Each row's η for slopes of zero, and the rows that have a finite one at any slopes."""
    edges = index.edges(y)
    kept, alone = informative(dummies, weight > 0, count, edges)
    profile = Profile(index.slopes, y, normalised(kept, weight), dummies)
    level, guess = index.guess(y, profile.weight)
    # The effects can take whatever part of the offset would overflow the link.
    offset = when(
        xp.any(offset != 0),
        lambda: Projection(dummies, profile.weight).remove(offset[:, None])[0][:, 0],
        offset,
    )
    eta = level + offset
    eta = eta if guess is None else profile.towards(eta, guess)

    def settle(state: tuple[Array, ...]) -> tuple[Array, ...]:
        eta, kept, alone, _ = state
        found = profile._replace(weight=normalised(kept, weight)).settle(eta, edges)
        rest = functools.partial(informative, dummies, kept & ~found.running, count, edges)
        kept, more = when(found.running.any(), rest, (kept, alone))
        return found.at.eta, kept, alone | more, found.running.any()

    first: tuple[Array, ...] = eta, kept, alone, np.True_
    eta, kept, alone, _ = loop(lambda state: state[3] & state[1].any(), settle, first)
    return eta, kept, alone


def table_of(
    leaves: list[Array], count: Array | None, old: Table, columns: Mapping[int, Any]
) -> Table:
    """With the sampling weights of an `old` one. `columns` names those of some leaves."""
    places = range(len(leaves))
    schema = replace(
        old.schema,
        tree=jax.tree.structure(tuple(places)),
        shapes=tuple(jax.ShapeDtypeStruct(x.shape[1:], row_dtype(x.dtype)) for x in leaves),
        sparse=(False,) * len(leaves),
        labels=tuple(f"data[{i}]" for i in places),
        columns=tuple(map(columns.get, places)),
    )
    return Table(leaves, count, old.sampling, schema)


def named(factors: Sequence[Levels]) -> str:
    return " and ".join(factor.name for factor in factors)
