"""The rows of one fit: which are dropped, and what the effects leave of the others."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxroot.absorbed.counting import Counted
from jaxroot.absorbed.index import HandWritten, Index
from jaxroot.absorbed.levels import Levels, factors_of, orthonormal
from jaxroot.absorbed.profile import (
    Profile,
    Start,
    WithEffects,
    Within,
    like_kept,
    profiled,
    weights_of,
)
from jaxroot.absorbed.projection import AnyDummies, Projection, blocks, dummies_of, over_rows
from jaxroot.core.arrays import Array, DType, is_numpy, or_one, sum_by, xp
from jaxroot.core.checks import check_finite, refuse_wide
from jaxroot.core.control import (
    Driver,
    add_up,
    choose,
    following,
    frozen,
    insist,
    is_traced,
    loop,
    on_host,
    select,
    when,
)
from jaxroot.core.tracing.programs import compiled
from jaxroot.data.cpu import one_blas_thread
from jaxroot.data.memory import Arrays, fits_in_one_piece, place
from jaxroot.data.sharded import Sharded
from jaxroot.data.source import Source
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table, row_dtype
from jaxroot.equations.base import Model
from jaxroot.equations.names import listed
from jaxroot.inference.algebra import sum_of_squares, triangle
from jaxroot.models import families
from jaxroot.models.generalised import GLM
from jaxroot.models.instruments import TwoStage
from jaxroot.models.regression import LeastSquares

_FEW_ROWS = 50  # in a level. A logit's slopes are too large by about one part in so many.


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
    dropped: Array  # though they came with some weight
    penalty_scale: Array
    noise: Array  # the size at which each column of X is only rounding; None under a trace
    memory: dict[str, Any]  # the hold's

    def equation(self, given: Any) -> Model:
        """A penalty weighs against the mean loss of all the rows, as it would with dummies."""
        model: Any = self.model if isinstance(self.model, HandWritten) else given
        if self.noise is not None:  # in a compiled program such a column is zeros, and A singular
            self._check_columns(xp.all(getattr(model, "l2", 0) > 0))
        if not isinstance(model, TwoStage):
            l2 = choose(xp.all(model.l2 == 0), model.l2, model.l2 * self.penalty_scale)
            model = replace(model, l2=l2)
        hold = Within(tuple(map(len, self.counted.factors)))
        return model if is_linear(model) else WithEffects(model, self.counted.profile.slopes, hold)

    def place(self, mesh: Mesh | None, dtype: DType, driver: Driver) -> Source:
        table = self.table
        if driver is Driver.TRACED and "last" in self.memory:  # a program has no memory
            table = replace(table, leaves=[self._within.astype(dtype), *table.leaves[1:]])
        source = Sharded.of(table, dtype, driver, mesh) if mesh else place(table, dtype, driver)
        source = _SeldomRead(source.table, dtype) if isinstance(source, Arrays) else source
        # The next call, such as `sandwich`, then finds the effects where this one left them.
        source.memory["effects"] = self.memory
        return source

    def eta(self, beta: Array) -> Array:
        X, _, offset, *_ = self.table.leaves
        return profiled(self.counted.profile, Start(0 * beta, offset, X), self.memory, beta).eta

    @property
    def _within(self) -> Array:
        return self.memory["last"].X if "last" in self.memory else self.table.leaves[0]

    def _check_columns(self, is_penalised: Array) -> None:
        def refusal(lost: str) -> ValueError:
            factors, X = self.counted.factors, self.table.leaves[0]
            how = "a sum of terms that are each constant" if factors[1:] else "constant"
            hint = " If the columns are only nearly collinear, centre them or use float64."
            return ValueError(
                f"No coefficient can be estimated for {lost}, which is {how} within every group "
                f"of {_named(factors)}, so the effects absorb it. Leave it out of X, as you should "
                "an intercept; or absorb coarser groups." + hint * (X.dtype == np.float32)
            )

        names = self.model.names(self.table.schema.row[:2], self.table.schema.columns) or ()
        if (empty := np.isinf(self.noise)).any():
            raise refusal(listed(names, 1.0 * empty))
        is_whole = select(~is_penalised, lambda: self._lost is None, True) | is_penalised
        insist(is_whole, lambda: refusal(f"a combination of {listed(names, self._lost**2)}"))

    @functools.cached_property
    def _lost(self) -> Array:
        """Any combination of what is left of the columns that is only rounding."""
        X, weight = self._within, self.counted.profile.weight

        def scaled(run: slice) -> Iterator[np.ndarray]:
            return (X[rows] * np.sqrt(weight[rows, None]) for rows in blocks(run))

        if is_numpy(X):
            gram = add_up(over_rows(lambda run: add_up(x.T @ x for x in scaled(run)), *X.shape))
        else:
            gram = sum_of_squares(X, weight)
        norms = np.sqrt(or_one(gram.diagonal()))
        slight = max(1e-4, np.max(self.noise / norms))
        if np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > slight**2:
            return None
        # The weakest combination may be nothing but the errors of separate projections.
        axis = np.linalg.svd(triangle(scaled(slice(0, len(X)))) / norms)[2][-1]
        weakest = X @ (axis / norms)[:, None]
        left = Projection(self.counted.profile.dummies, weight).remove(weakest)[2]
        return axis if left[0] <= np.linalg.norm(axis / norms * self.noise) else None


def absorb(model: Any, table: Table, ids: dict[str, np.ndarray], driver: Driver) -> AbsorbedRows:
    """In NumPy's float64, unless the rows are traced or an accelerator has room for them."""
    schema = table.schema
    if not len(table):
        raise ValueError("The data has no rows.")
    model.complete(schema.row, None)
    floats = [x.dtype for x in schema.shapes if x.dtype.kind == "f"]
    dtype = np.result_type(*floats) if floats else jnp.result_type(float)
    refuse_wide(schema.shapes[0].size, dtype, "Absorbing effects", "Absorb X's large factors too.")

    present = np.ones(len(table), bool) if table.count is None else table.count > 0
    possible = np.ones(len(table), bool) if is_traced(present) else np.asarray(present)
    factors = factors_of(ids, possible)
    table = replace(table, leaves=[dense(leaf) for leaf in table.leaves])
    on_device = driver is Driver.TRACED or fits_in_one_piece(table)
    library, exact = (jnp, dtype) if on_device else (np, float)
    table, levels = table.map(library.asarray), [library.asarray(f.codes) for f in factors]
    for leaf, label, columns in zip(table.leaves, schema.labels, schema.columns, strict=True):
        if driver is Driver.HOST:
            check_finite(leaf, label, columns, possible)
    weight = library.ones(len(table), exact)
    for given in (table.count, table.sampling):
        weight = weight if given is None else weight * given.astype(exact)

    X, y, *rest = table.leaves
    slopes = [library.asarray(factor.entries, exact) for factor in factors if factor.slope]
    X, dummies = X.reshape(len(X), -1), dummies_of(levels, list(map(len, factors)), slopes)
    index = None if is_linear(model) else Index.of(model, [X, y, *rest], dtype)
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
        f"outcome perfectly. Absorb coarser groups than {_named(factors)}."
    )
    insist(kept.any(), lambda: ValueError(advice))

    names = {0: schema.columns[0]}
    if isinstance(model, TwoStage) and driver is Driver.HOST:
        empty = np.isinf(noises[2])
        leaves[2], names[2] = _instruments(leaves[2], empty, X.shape[1], schema.columns[2])
    if index:
        leaves = [*leaves, xp.stack(levels, 1), *slopes]
    else:
        leaves = [leaves[0], leaves[1][:, 0], *leaves[2:]]
    leaves = [x.astype(dtype, copy=False) if x.dtype.kind == "f" else x for x in leaves]
    count, dropped = table.count, present & ~kept
    remarks: tuple[str, ...] = (f"Absorbed: {', '.join(ids)}.",)
    if driver is Driver.HOST:  # where values can be looked at
        possible, remarks = np.asarray(kept), _remarks(model, factors, kept, alone, dropped)
        factors = orthonormal(factors, possible) if dropped.any() else factors
    if driver is Driver.TRACED or dropped.any():
        count = kept.astype(dtype) if count is None else kept * count
    profile = Profile(index and index.slopes, leaves[1], weights_of(kept, weight), dummies)  # type: ignore[arg-type]
    counted = Counted(factors, kept, possible, profile, remarks)
    n, used = kept.sum() if count is None else count.sum(), counted.count(())
    insist(n > X.shape[1] + used, lambda: _no_spare_rows(n, X.shape[1], used))
    memory: dict[str, Any] = {"profile": profile}
    if index and not on_device:  # the hold keeps the only x̃, and makes each new one from X itself
        memory["last"], leaves[0] = Start(np.full(X.shape[1], np.nan), None, leaves[0]), X
    table = Table(leaves, count, table.sampling, _schema(table, leaves, names))
    scale = on_host(weight.sum() / (weight * kept).sum())
    noise = None if driver is Driver.TRACED else noises[0]
    return AbsorbedRows(model, table, counted, dropped, scale, noise, memory)


def _reduced(
    leaves: list[Array], weight: Array, count: Array, dummies: AnyDummies, index: Index | None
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

    projection, found, noises = Projection(dummies, weights_of(kept, weight)), [], []
    for X in matrices:
        left, before, after = projection.remove(X)
        noise = max(4 * np.finfo(X.dtype).eps if X.dtype.kind == "f" else 0, 1e-13) * before
        left = projection.differentiable(left, X)
        left *= kept[:, None] & (after > noise)
        found.append(left)
        noises.append(xp.where(after > noise, noise, np.inf))
    return found + rest, kept, alone, noises


def informative(
    dummies: AnyDummies, kept: Array, count: Array, edges: Array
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
    y: Array, offset: Array, weight: Array, count: Array, dummies: AnyDummies, index: Index
) -> tuple[Array, Array, Array]:
    """Each row's η for slopes of zero, and the rows that have a finite one at any slopes."""
    edges = index.edges(y)
    kept, alone = informative(dummies, weight > 0, count, edges)
    profile = Profile(index.slopes, y, weights_of(kept, weight), dummies)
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
        found = profile._replace(weight=weights_of(kept, weight)).settle(eta, edges)
        rest = functools.partial(informative, dummies, kept & ~found.running, count, edges)
        kept, more = when(found.running.any(), rest, (kept, alone))
        return found.at.eta, kept, alone | more, found.running.any()

    return loop(lambda state: state[3] & state[1].any(), settle, (eta, kept, alone, np.True_))[:3]


def _instruments(Z: Array, empty: Array, regressors: int, names: Sequence[str] | None) -> Array:
    """Z and its names, less those that the effects absorb, which a program keeps as zeros."""
    names = names or [f"z[{i}]" for i in range(len(empty))]
    if empty.any() and np.sum(~empty) < regressors:
        raise ValueError(
            f"The effects absorb {', '.join(np.array(names)[empty])}, which leaves fewer "
            "instruments than regressors. An instrument must vary within the groups."
        )
    return Z[:, ~empty] if empty.any() else Z, tuple(np.array(names)[~empty].tolist())


def _remarks(
    model: Model, factors: Sequence[Levels], kept: Array, alone: Array, dropped: Array
) -> tuple[str, ...]:
    sizes = {factor.name: int(factor.used(kept).sum()) for factor in factors}
    remarks = [f"Absorbed: {', '.join(f'{name} ({n:,} levels)' for name, n in sizes.items())}."]
    reasons = "alone in a level", "whose outcome the effects predict perfectly"
    for reason, rows in zip(reasons, (alone, dropped & ~alone), strict=True):
        if count := int(rows.sum()):
            remarks.append(f"Dropped {count:,} row{'s' * (count > 1)} {reason}.")
    is_biased = not is_linear(model)  # by the problem of incidental parameters
    if isinstance(model, GLM) and model.link == model.family.canonical:
        is_biased = not issubclass(model.family, families.Gaussian | families.Poisson)
    if is_biased and (each := kept.sum() / max(sizes.values())) < _FEW_ROWS:
        remarks.append(
            f"Warning: with {each:.1f} rows a level, the noise in the effects can bias this "
            "model's slopes by more than their standard errors. Least squares, Poisson and "
            "conditional logistic regression have no such bias."
        )
    return tuple(remarks)


def _schema(table: Table, leaves: list[Array], columns: dict[int, Any]) -> Any:
    places = range(len(leaves))
    return replace(
        table.schema,
        tree=jax.tree.structure(tuple(places)),
        shapes=tuple(jax.ShapeDtypeStruct(x.shape[1:], row_dtype(x.dtype)) for x in leaves),
        sparse=(False,) * len(leaves),
        labels=tuple(f"data[{i}]" for i in places),
        columns=tuple(map(columns.get, places)),
    )


def _named(factors: Sequence[Levels]) -> str:
    return " and ".join(factor.name for factor in factors)


def _no_spare_rows(n: Array, slopes: int, effects: Array) -> ValueError:
    return ValueError(
        f"There are {n:,.12g} observations for {slopes:,} slopes and {effects:,} effects, so none "
        "shows the noise. Absorb fewer levels, and leave out any effect that is redundant given "
        "another."
    )
