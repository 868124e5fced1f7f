"""The rows of one fit once its effects are absorbed, and the checks on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxroot.absorbed.counting import Counted, is_linear, is_penalised
from jaxroot.absorbed.dummies import AnyDummies, dummies_of
from jaxroot.absorbed.index import HandWritten, Index
from jaxroot.absorbed.levels import Levels
from jaxroot.absorbed.profile import Profile, Start, WithEffects, Within, profiled
from jaxroot.absorbed.reduction import lost_combination, reduce, weights_of
from jaxroot.core.arrays import Array, DType, is_numpy, xp
from jaxroot.core.checks import check_finite, refuse_wide
from jaxroot.core.control import Driver, insist, known, surely
from jaxroot.core.tracing.programs import compiled
from jaxroot.data import cores
from jaxroot.data.memory import place
from jaxroot.data.sharded import Sharded
from jaxroot.data.slab import on_cpu
from jaxroot.data.source import Source
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table, row_dtype
from jaxroot.equations.base import Model
from jaxroot.equations.parameters import listed
from jaxroot.models.instruments import TwoStage


@dataclass(frozen=True, eq=False)
class AbsorbedRows:
    """For a linear model, (x̃, ỹ) and any z̃. For another, what `WithEffects` takes.

    A linear model's curvature is the same at every θ, so nothing is left for it to hold.
    """

    table: Table
    counted: Counted
    dummies: AnyDummies
    index: Index | None
    weight: Array  # with a mean of 1 over the rows that are kept
    penalty_scale: Array
    noise: Array  # the size at which each column of X is only rounding
    memory: dict[Any, Any] = field(default_factory=dict)

    def equation(self, given: Any) -> Model:
        """A penalty weighs against the mean loss of all the rows, as it would with dummies."""
        model: Any = self.counted.model if isinstance(self.counted.model, HandWritten) else given
        self._check_columns(model)
        if not isinstance(model, TwoStage) and not surely(xp.all(model.l2 == 0)):
            model = replace(model, l2=model.l2 * self.penalty_scale)
        sizes = tuple(map(len, self.counted.factors))
        return model if self.index is None else WithEffects(model, self.index.slopes, Within(sizes))

    def place(self, mesh: Mesh | None, dtype: DType, driver: Driver) -> Source:
        table = self.table
        source = Sharded.of(table, dtype, driver, mesh) if mesh else place(table, dtype, driver)
        if source.is_numpy and is_numpy(table.leaves):
            # The next call, such as `sandwich`, then finds the effects where this one left them.
            source.memory["effects"] = self.memory
            self.memory["dummies"] = self.dummies
        return source

    def eta(self, beta: Array) -> Array:
        X, y, offset, _ = self.table.leaves
        return profiled(self._profile(y), Start(0 * beta, offset, X), self.memory, beta).eta

    def curvature(self, beta: Array) -> Array:
        if self.index is None:
            return self.weight
        return self._profile(self.table.leaves[1]).at(self.eta(beta)).curvature

    def changes_with(self, clusters: Array) -> bool:
        """Whether drawing these clusters changes x̃. Drawing whole levels does not."""
        factors, kept = self.counted.factors, self.counted.kept
        return clusters is None or not all(factor.is_within(clusters, kept) for factor in factors)

    def _profile(self, y: Array) -> Profile:
        assert self.index
        return Profile(self.index.slopes, y, self.weight, self.dummies)

    def _check_columns(self, model: Any) -> None:
        """In a compiled program such a column is zeros, which makes A singular."""
        X, schema, factors = self.table.leaves[0], self.table.schema, self.counted.factors
        if not is_numpy(X) or "checked" in self.memory:
            return
        names, empty = model.names(schema.row[:2], schema.columns), ~X.any(axis=0)
        lost = listed(names, 1.0 * empty) if empty.any() else None
        if not (lost or is_penalised(model)):
            lost = lost_combination(X, self.noise, self.weight, self.dummies, names)
        if lost:
            how = "a sum of terms that are each constant" if factors[1:] else "constant"
            hint = " If the columns are only nearly collinear, centre them or use float64."
            raise ValueError(
                f"No coefficient can be estimated for {lost}, which is {how} within every group "
                f"of {_named(factors)}, so the effects absorb it. Leave it out of X, as you should "
                "an intercept; or absorb coarser groups." + hint * (X.dtype == np.float32)
            )
        self.memory.update({} if is_penalised(model) else {"checked": True})


def absorb(model: Any, table: Table, ids: dict[str, np.ndarray], driver: Driver) -> AbsorbedRows:
    """In NumPy's float64, unless the rows are traced or are on an accelerator."""
    schema = table.schema
    if not (len(table) and schema.shapes[0].size):
        raise ValueError("X needs at least one row and one column.")
    model.complete(schema.row, None)
    floats = [x.dtype for x in schema.shapes if x.dtype.kind == "f"]
    dtype = np.result_type(*floats) if floats else jnp.result_type(float)
    refuse_wide(schema.shapes[0].size, dtype, "Absorbing effects", "Absorb X's large factors too.")

    present = np.ones(len(table), bool) if table.count is None else table.count > 0
    checked = np.ones(len(table), bool) if known(present) is None else present
    factors = [Levels.of(name, own, checked) for name, own in ids.items()]
    table = replace(table, leaves=[dense(leaf) for leaf in table.leaves])
    on_device = driver is Driver.TRACED or not (on_cpu() or is_numpy(table.leaves))
    for leaf, label, columns in zip(table.leaves, schema.labels, schema.columns, strict=True):
        if not on_device:
            check_finite(np.asarray(leaf), label, columns, present)
    library, exact = (jnp, dtype) if on_device else (np, float)
    table, levels = table.map(library.asarray), [library.asarray(f.codes) for f in factors]
    weight = library.ones(len(table), exact)
    for given in (table.count, table.sampling):
        weight = weight if given is None else weight * given.astype(exact)

    X, y, *rest = table.leaves
    X, index = X.reshape(len(X), -1), None
    dummies = dummies_of(levels, list(map(len, factors)))
    with cores.one_blas_thread():
        if isinstance(model, TwoStage):
            leaves = [X, y[:, None], rest[0].reshape(len(X), -1)]
        elif is_linear(model):
            leaves = [X, (y.astype(exact) - rest[0] if rest else y)[:, None]]
        else:
            leaves = [X, y, rest[0].astype(exact) if rest else 0 * weight]
            index = Index.of(model, [X, y, *rest], dtype)
        found = (compiled(reduce) if on_device else reduce)(
            leaves, weight, table.count, dummies, index
        )

    kept, leaves = found.kept, found.leaves
    insist(kept.any(), lambda: _nothing_left(factors))
    if index is None:
        leaves[1] = leaves[1][:, 0]
        leaves[2:] = [_instruments(Z, X.shape[1], schema.columns[2]) for Z in leaves[2:]]
    else:
        leaves.append(xp.stack(levels, axis=1))
    leaves = [x.astype(dtype, copy=False) if x.dtype.kind == "f" else x for x in leaves]
    count = table.count
    if not surely(xp.all(kept == present)):
        count = kept.astype(dtype) if count is None else kept * count

    counted = Counted(factors, kept, present, found.alone, model, lambda beta: rows.curvature(beta))
    n, used = kept.sum() if count is None else count.sum(), counted.count(())
    insist(n > X.shape[1] + used, lambda: _no_spare_rows(n, X.shape[1], used))
    reduced = Table(leaves, count, table.sampling, _schema(table, leaves))
    scale = weight.sum() / (weight * kept).sum()
    rows = AbsorbedRows(
        reduced, counted, dummies, index, weights_of(kept, weight), scale, found.noise[0]
    )
    return rows


def _instruments(Z: Array, regressors: int, names: Sequence[str] | None) -> Array:
    """Less those that the effects absorb, which a compiled program keeps as zeros."""
    if not is_numpy(Z) or not (empty := ~Z.any(axis=0)).any():
        return Z
    if np.sum(~empty) < regressors:
        names = names or [f"z[{i}]" for i in range(len(empty))]
        raise ValueError(
            f"The effects absorb {', '.join(np.array(names)[empty])}, which leaves fewer "
            "instruments than regressors. An instrument must vary within the groups."
        )
    return Z[:, ~empty]


def _schema(table: Table, leaves: list[Array]) -> Any:
    places = range(len(leaves))
    return replace(
        table.schema,
        tree=jax.tree.structure(tuple(places)),
        shapes=tuple(jax.ShapeDtypeStruct(x.shape[1:], row_dtype(x.dtype)) for x in leaves),
        sparse=(False,) * len(leaves),
        labels=tuple(f"data[{i}]" for i in places),
        columns=(table.schema.columns[0], *[None] * (len(leaves) - 1)),
    )


def _named(factors: Sequence[Levels]) -> str:
    return " and ".join(factor.name for factor in factors)


def _nothing_left(factors: Sequence[Levels]) -> ValueError:
    return ValueError(
        "No rows are left: each is alone in a level of an effect, or the effects predict its "
        f"outcome perfectly. Absorb coarser groups than {_named(factors)}."
    )


def _no_spare_rows(n: Array, slopes: int, effects: Array) -> ValueError:
    return ValueError(
        f"There are {n:,.12g} observations for {slopes:,} slopes and {effects:,} effects, so none "
        "shows the noise. Absorb fewer levels, and leave out any effect that is redundant given "
        "another."
    )
